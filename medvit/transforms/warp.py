"""Affine resampling of a patch. Coordinates run from -1 to 1 across a volume, and its border values extend outwards."""

import functools
import math
from collections.abc import Sequence
from importlib.util import find_spec

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

MAX_BLENDED_CLASSES = 8  # on a GPU; with more, a label is its nearest voxel's
MIN_UPRIGHT = 0.5  # the cosine of the tilt past which two passes would smear
MIN_COMPILED_VOXELS = 2**18  # smaller patches would never repay the seconds of compiling


def warp(volume: Tensor, matrix: np.ndarray, shape: Sequence[int], mode: str = "bilinear") -> Tensor:
    """(channels, x, y, z) to (channels, *shape). `matrix`, 3×4, takes an output's coordinates to its source's."""
    if mode == "bilinear" and _compiles(volume, shape):
        from medvit.transforms.compiled_warp import interpolate

        return interpolate(volume, _between_indices(matrix, volume.shape[1:], shape), shape)
    if volume.device.type == "cpu" and mode == "bilinear" and _is_upright(matrix, volume.shape[1:], shape):
        return _warp_by_planes(volume, matrix, shape)
    grid = _grid(matrix[::-1], shape, volume.device)  # grid_sample lists coordinates from the last axis to the first
    return F.grid_sample(volume[None], grid[None], mode, "border", align_corners=False)[0]


def warp_labels(labels: Tensor, matrix: np.ndarray, shape: Sequence[int], classes: range) -> Tensor:
    """`warp` for (1, x, y, z) indices. Each voxel takes the class with the largest share, for smooth borders."""
    if _compiles(labels, shape):
        from medvit.transforms.compiled_warp import vote

        return vote(labels, _between_indices(matrix, labels.shape[1:], shape), shape)
    if labels.device.type == "cpu":
        return _vote_at_borders(labels[0], matrix, shape)[None]
    if len(classes) > MAX_BLENDED_CLASSES:
        return warp(labels.float(), matrix, shape, "nearest").to(labels.dtype)
    shares = warp(torch.cat([labels == index for index in classes]).float(), matrix, shape)
    return (shares.max(0, keepdim=True).indices + classes.start).to(labels.dtype)


@functools.cache
def _has_numba() -> bool:
    return find_spec("numba") is not None


def _compiles(volume: Tensor, shape: Sequence[int]) -> bool:
    return volume.is_cpu and math.prod(shape) >= MIN_COMPILED_VOXELS and min(volume.shape[1:]) > 1 and _has_numba()


def _between_indices(matrix: np.ndarray, source: Sequence[int], shape: Sequence[int]) -> np.ndarray:
    """`matrix` for voxel indices on both sides."""
    size, half = np.array(shape), np.array(source)[:, None] / 2
    from_indices = np.vstack([np.column_stack([np.diag(2 / size), 1 / size - 1]), [0, 0, 0, 1]])
    return matrix @ from_indices * half + (half - 0.5) * [0, 0, 0, 1]


def _vote_at_borders(labels: Tensor, matrix: np.ndarray, shape: Sequence[int]) -> Tensor:
    """The nearest voxel's class, except beside another class. Finding those places would stall a GPU."""
    sizes, flat = labels.shape, labels.flatten()
    if flat.min() == flat.max():
        return labels.new_full(tuple(shape), int(flat[0]))
    half = np.array(sizes)[:, None] / 2
    to_voxels = matrix * half + (half - 0.5) * [0, 0, 0, 1]
    places = [
        _grid(row[None], shape, labels.device)[..., 0].clamp_(0, size - 1)
        for row, size in zip(to_voxels, sizes, strict=True)
    ]
    x, y, z = (place.round().int() for place in places)
    result = flat.index_select(0, z.add_(y.add_(x, alpha=sizes[1]), alpha=sizes[2]).flatten()).numpy().reshape(shape)
    border = np.zeros(shape, bool)
    for axis in range(3):
        before, after = ((*[slice(None)] * axis, part) for part in (slice(None, -1), slice(1, None)))
        differs = result[before] != result[after]
        border[before] |= differs
        border[after] |= differs
    where = np.flatnonzero(border)
    corners, weights = np.zeros((1, len(where)), int), np.ones((1, len(where)), np.float32)
    for place, size in zip(places, sizes, strict=True):
        exact = place.numpy().ravel()[where]
        low, fraction = exact.astype(int), exact - np.floor(exact)
        corners = np.concatenate([corners * size + low, corners * size + np.minimum(low + 1, size - 1)])
        weights = np.concatenate([weights * (1 - fraction), weights * fraction])
    found = flat.numpy()[corners]
    votes = np.stack([((found == each) * weights).sum(0) for each in found])
    result.flat[where] = found[votes.argmax(0), np.arange(len(where))]
    return torch.from_numpy(result)


def _is_upright(matrix: np.ndarray, source: Sequence[int], shape: Sequence[int]) -> bool:
    """Whether the output's planes of equal x lie near the source's, in voxels."""
    normal = np.cross(*(matrix[:, 1:3] * np.array(source)[:, None] / shape[1:]).T)
    return bool(abs(normal[0]) > MIN_UPRIGHT * np.linalg.norm(normal))


def _warp_by_planes(volume: Tensor, matrix: np.ndarray, shape: Sequence[int]) -> Tensor:
    """On a CPU only the 2D grid_sample is vectorised. So slide each line along x first, then warp each plane."""
    to_planes = np.vstack([[1, 0, 0, 0], matrix[1:], [0, 0, 0, 1]])
    x, y, z, shift = matrix[0] @ np.linalg.inv(to_planes)
    _, _, height, width = volume.shape
    grid = _grid(np.array([[0, 0, 1, 0], [y, x, z, shift]]), (height, shape[0], width), volume.device)
    planes = F.grid_sample(volume.permute(2, 0, 1, 3), grid, "bilinear", "border", align_corners=False)
    grid = _grid(matrix[:0:-1], shape, volume.device)
    return F.grid_sample(planes.transpose(0, 2), grid, "bilinear", "border", align_corners=False).transpose(0, 1)


def _grid(matrix: np.ndarray, shape: Sequence[int], device: torch.device) -> Tensor:
    """(*shape, rows of the matrix): the matrix applied to each voxel's centre."""
    columns = torch.tensor(matrix.T.copy(), dtype=torch.float32).to(device, non_blocking=True)
    x, y, z = (torch.linspace(1 / n - 1, 1 - 1 / n, n, device=device)[:, None] for n in shape)
    # Adding whole planes is several times quicker than adding along a last axis of 2 or 3.
    plane = ((y * columns[1])[:, None] + z * columns[2]).flatten(1)
    return ((x * columns[0] + columns[3]).repeat(1, shape[2])[:, None] + plane).unflatten(2, (shape[2], -1))
