"""Sliding windows: their size, their places, and how their outputs are blended."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from medvit.standalone.grids import box_within_padding, pad_to

# These two make MONAI's Gaussian importance map.
SIGMA_SHARE = 0.125  # of the window's size
MIN_WEIGHT = 1e-3


def window_size(
    shape: Sequence[int],
    roi_size: Sequence[int],
    stretch: float,
    steps: Sequence[int] | None,
    thinnest: Sequence[int] = (1, 1, 1),
) -> tuple[int, ...]:
    """The window for a scan. Along an axis of up to `stretch` times `roi_size`, one window spans it.

    Args:
        steps: those in which the network takes other sizes than `roi_size`. None if it takes no other.
        thinnest: a scan that is shorter than this along an axis is padded to it.
    """
    if steps is None:
        return tuple(roi_size)
    return tuple(
        math.ceil(max(length, least) / step) * step if length <= stretch * size else size
        for length, size, step, least in zip(shape, roi_size, steps, thinnest, strict=True)
    )


def window_starts(shape: Sequence[int], window: Sequence[int], overlap: float) -> list[list[int]]:
    """Where the windows start along each axis. The last one ends with the scan."""
    return [
        [*range(0, length - size, max(int(size * (1 - overlap)), 1)), length - size]
        for length, size in zip(shape, window, strict=True)
    ]


def window_weights(window: Sequence[int]) -> np.ndarray:
    """How much each voxel of a window counts: most at its centre."""
    offsets = np.ix_(*((np.arange(size) - (size - 1) / 2) / (SIGMA_SHARE * size) for size in window))
    return np.maximum(np.exp(-sum(offset**2 for offset in offsets) / 2), MIN_WEIGHT).astype(np.float32)


def blend_windows(
    image: np.ndarray, network: Callable[[np.ndarray], np.ndarray], window: Sequence[int], overlap: float, in_air: bool
) -> np.ndarray:
    """The weighted mean of the network's outputs over an image. Both are (channels, x, y, z).

    Args:
        in_air: whether an image that is smaller than the window is padded with its lowest value, rather than zeros.
    """
    inside = box_within_padding(image.shape[1:], window)
    image = pad_to(image, window, in_air)
    weights = window_weights(window)
    weight_sums = np.zeros(image.shape[1:], np.float32)
    sums = np.zeros(0, np.float32)
    for corner in itertools.product(*window_starts(image.shape[1:], window, overlap)):
        box = tuple(slice(start, start + size) for start, size in zip(corner, window, strict=True))
        output = network(image[:, *box])
        if not sums.size:  # the first output tells the number of channels
            sums = np.zeros((len(output), *image.shape[1:]), np.float32)
        sums[:, *box] += output * weights
        weight_sums[box] += weights
    sums /= weight_sums
    return sums[:, *inside]
