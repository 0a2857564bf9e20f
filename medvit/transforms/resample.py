"""Linear resampling, one axis at a time. The volume keeps its extent, so the inverse is the same operation."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

ROWS = 8  # per piece of a stream


def _weights(source: int, target: int) -> Tensor:
    """(target, source). The triangular kernel widens when shrinking, against aliasing."""
    scale = source / target
    centres = (torch.arange(target, dtype=torch.float64) + 0.5) * scale - 0.5
    weights = (1 - (torch.arange(source) - centres[:, None]).abs() / max(scale, 1)).clamp_min(0)
    return (weights / weights.sum(1, keepdim=True)).float()


def _along(x: Tensor, weights: Tensor, axis: int) -> Tensor:
    weights = weights.to(x.device, non_blocking=True)
    if not x.is_cuda:
        return _multiply(x, weights, axis)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")  # TF32 would differ from the volumes that were trained on
    try:
        return _multiply(x, weights, axis)
    finally:
        torch.set_float32_matmul_precision(before)


def _multiply(x: Tensor, weights: Tensor, axis: int) -> Tensor:
    if axis == x.ndim - 1:
        return x @ weights.T
    return (weights @ x.flatten(axis + 1)).unflatten(-1, x.shape[axis + 1 :])


def resize(image: Tensor, shape: Sequence[int]) -> Tensor:
    """(channels, x, y, z) to (channels, *shape)."""
    # Shrinking first keeps the intermediate volumes small.
    for axis in sorted(range(3), key=lambda axis: shape[axis] / image.shape[axis + 1]):
        if image.shape[axis + 1] != shape[axis]:
            image = _along(image, _weights(image.shape[axis + 1], shape[axis]), axis + 1)
    return image


def resize_labels(labels: Tensor, shape: Sequence[int], abstaining: int | None = None) -> Tensor:
    """(x, y, z) class indices, -1 or more. Each but `abstaining` is resized as a map, and the strongest wins."""
    if tuple(labels.shape) == tuple(shape):
        return labels
    weights = [_weights(source, target) for source, target in zip(labels.shape, shape, strict=True)]
    result, strongest = labels.new_zeros(tuple(shape)), torch.zeros(tuple(shape))
    for index, box in enumerate(ndimage.find_objects(labels.numpy().astype(np.int16) + 2), start=-1):
        if box is None or index == abstaining:
            continue
        share, reach = (labels[box] == index).float(), []
        for axis, (matrix, span) in enumerate(zip(weights, box, strict=True)):
            rows = matrix[:, span].any(1).nonzero()
            reach.append(slice(int(rows[0]), int(rows[-1]) + 1))
            share = _along(share, matrix[reach[-1], span], axis)
        target = tuple(reach)
        result[target].masked_fill_(share > strongest[target], index)
        strongest[target] = torch.maximum(strongest[target], share)
    return result


def resize_stream(pieces: Iterable[Tensor], length: int, shape: Sequence[int]) -> Iterator[Tensor]:
    """`resize` for a volume, `length` long in x, that arrives and leaves in pieces along x."""
    if length == shape[0]:
        yield from (resize(piece, (piece.shape[1], *shape[1:])) for piece in pieces)
        return
    weights = _weights(length, shape[0])
    used = (weights > 0).int()
    first, last = used.argmax(1).tolist(), length - 1 - used.flip(1).argmax(1)
    held, offset, done = None, 0, 0
    for piece in pieces:
        held = piece if held is None else torch.cat([held, piece], dim=1)
        end = offset + held.shape[1]
        ready = int((last < end).sum())
        for start in range(done, ready, ROWS):
            rows = _along(held, weights[start : min(start + ROWS, ready), offset:end], 1)
            yield resize(rows, (rows.shape[1], *shape[1:]))
        keep = min(first[ready], end) if ready < shape[0] else end
        held, offset, done = held[:, keep - offset :], keep, ready


def pad(volume: Tensor, pads: Sequence[int], with_air: bool) -> Tensor:
    """`F.pad` for (..., x, y, z), with zeros or with each channel's lowest value."""
    if not any(pads):
        return volume
    if not with_air:
        return F.pad(volume, pads)
    padded = torch.stack([F.pad(channel, pads, value=float(channel.min())) for channel in volume.flatten(0, -4)])
    return padded.unflatten(0, volume.shape[:-3])
