"""Where in a scan the body is."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np

VoxelBox = tuple[slice, ...]

AIR_HU = -800  # a scan whose darkest voxels are below this is in Hounsfield units
BODY_HU = -900  # between air and an inflated lung
TISSUE_SHARE = 0.03  # of the range of any other scan
BLOCK_MM = 6.0  # means over blocks of this size are free of noise
MARGIN_BLOCKS = 1


def find_body(image: np.ndarray, spacing: Sequence[float], ranges: Sequence[Sequence[float]]) -> VoxelBox:
    """The box around all that is denser than air in any channel, so air within the body stays inside it.

    Args:
        image: (channels, x, y, z).
        ranges: each channel's 0.5th percentile, median and 99.5th percentile.
    """
    shape = image.shape[1:]
    block = _block(shape, spacing)
    box = bounding_box(_tissue_blocks(image, block, ranges))
    if box[0].stop == 0:
        return tuple(slice(0, size) for size in shape)
    return tuple(
        slice(max(span.start - MARGIN_BLOCKS, 0) * step, min((span.stop + MARGIN_BLOCKS) * step, size))
        for span, step, size in zip(box, block, shape, strict=True)
    )


def _block(shape: Sequence[int], spacing: Sequence[float]) -> list[int]:
    return [min(max(round(BLOCK_MM / mm), 1), size) for mm, size in zip(spacing, shape, strict=True)]


def _tissue_blocks(image: np.ndarray, block: Sequence[int], ranges: Sequence[Sequence[float]]) -> np.ndarray:
    """For each block of voxels, whether it is denser than air in any channel."""
    tissue = []
    for channel, (low, _, high) in zip(image, ranges, strict=True):
        threshold = BODY_HU if low < AIR_HU else low + TISSUE_SHARE * (high - low)
        tissue.append(block_means(channel, block) > threshold)
    return np.any(tissue, axis=0)


def tight_body(image: np.ndarray, spacing: Sequence[float], ranges: Sequence[Sequence[float]]) -> VoxelBox:
    """The box of `find_body` without its margin, to the voxel."""
    outer = find_body(image, spacing, ranges)
    body = image[:, *outer]
    inner: VoxelBox = ()
    for axis, length in enumerate(body.shape[1:]):
        block = _block(body.shape[1:], spacing)
        block[axis] = 1
        span = bounding_box(_tissue_blocks(body, block, ranges))[axis]
        inner += (span if span.stop else slice(0, length),)
    return nested_box(outer, inner)


def kept_box(
    image: np.ndarray, spacing: Sequence[float], ranges: Sequence[Sequence[float]], plan: Any
) -> VoxelBox | None:
    """The part of a scan that a plan keeps, or None for all. `plan` is a `Plan`, or an export's copy of its fields."""
    if plan.trim_air:
        return trim_air(image, spacing, ranges, np.multiply(plan.spacing, plan.roi_size))
    if plan.crop:
        return find_body(image, spacing, ranges)
    return trim_border(image) if plan.trim_border else None


def trim_air(
    image: np.ndarray, spacing: Sequence[float], ranges: Sequence[Sequence[float]], extent: Sequence[float] | np.ndarray
) -> VoxelBox | None:
    """The box of `extent` mm that is centred on the body, or larger where the body is. None if the scan fits anyway."""
    shape = np.array(image.shape[1:])
    held = np.ceil(np.divide(extent, spacing) - 1e-3).astype(int)
    if (shape <= held).all():
        return None
    # A margin could make a body that just fits too large. It would be shrunk, and its size may be what counts.
    starts, stops = np.array([(span.start, span.stop) for span in tight_body(image, spacing, ranges)]).T
    lengths = np.minimum(np.maximum(stops - starts, held), shape)
    starts = np.clip((starts + stops - lengths) // 2, 0, shape - lengths)
    return tuple(map(slice, starts.tolist(), (starts + lengths).tolist()))


def trim_border(image: np.ndarray) -> VoxelBox | None:
    """The box inside the planes of one value that pad a scan. None if there are none, or no others."""
    box: VoxelBox = ()
    for axis in (1, 2, 3):
        planes = np.moveaxis(image, axis, 0)
        start = _count_flat(planes)
        if start == len(planes):
            return None
        box += (slice(start, len(planes) - _count_flat(planes[::-1])),)
    return None if box_shape(box) == image.shape[1:] else box


def _count_flat(planes: np.ndarray) -> int:
    """How many of the first (channels, height, width) planes have one value in each channel."""
    return sum(1 for _ in takewhile(lambda plane: (plane == plane[:, :1, :1]).all(), planes))


def block_means(channel: np.ndarray, block: Sequence[int]) -> np.ndarray:
    """The float32 mean of each block of this size. A partial block at an edge counts as a block."""
    sums = channel
    # The axis with the longest stride goes first, so that the largest sums run over contiguous memory.
    for axis in np.argsort(np.abs(channel.strides))[::-1]:
        planes = np.moveaxis(sums, axis, 0)
        total = planes[:: block[axis]].astype(np.float32, order="K")
        for offset in range(1, block[axis]):
            addend = planes[offset :: block[axis]]
            total[: len(addend)] += addend
        sums = np.moveaxis(total, 0, axis)
    sides = [np.bincount(np.arange(size) // step) for size, step in zip(channel.shape, block, strict=True)]
    return sums / np.einsum("x,y,z->xyz", *sides).astype(np.float32)


def bounding_box(mask: np.ndarray) -> VoxelBox:
    """The box around a mask's voxels. It is empty along every axis if the mask is."""
    box: VoxelBox = ()
    for axis in range(mask.ndim):
        filled = np.flatnonzero(mask[box].any(axis=tuple(other for other in range(mask.ndim) if other != axis)))
        box += (slice(int(filled[0]), int(filled[-1]) + 1) if len(filled) else slice(0, 0),)
    return box


def nested_box(outer: VoxelBox, inner: VoxelBox) -> VoxelBox:
    """Where `volume[outer][inner]` lies in the volume."""
    return tuple(slice(a.start + b.start, a.start + b.stop) for a, b in zip(outer, inner, strict=True))


def enclosing_box(boxes: Sequence[VoxelBox]) -> VoxelBox:
    """The smallest box that holds all of one or more boxes."""
    axes = zip(*boxes, strict=True)
    return tuple(slice(min(span.start for span in spans), max(span.stop for span in spans)) for spans in axes)


def box_shape(box: VoxelBox) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in box)
