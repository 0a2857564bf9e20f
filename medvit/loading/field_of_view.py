"""Showing a sample as if its scan ended sooner, as a slab or a crop around one organ does."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

# For each kind of view, the axes along which it is shorter. Most are slabs of axial slices.
SHORTENED_AXES = ((2,), (2,), (2,), (0, 1), (0, 1, 2))
KEPT_SHARES = (0.25, 0.75)  # of such an axis


@dataclass(frozen=True)
class FieldOfView:
    """A box from voxel `low` up to `high`."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def around(
        cls, centre: np.ndarray, shape: Sequence[int], block: Sequence[int], rng: np.random.Generator
    ) -> "FieldOfView":
        """A random part of a scan that holds `centre`. It consists of whole blocks of voxels."""
        counts = np.ceil(np.divide(shape, block))
        axes = SHORTENED_AXES[rng.integers(len(SHORTENED_AXES))]
        shares = np.where(np.isin(range(3), axes), rng.uniform(*KEPT_SHARES, 3), 1)
        lengths = np.ceil(shares * counts)
        first = np.clip(centre // block - np.floor(rng.random(3) * lengths), 0, counts - lengths)
        return cls((first * block).astype(int), ((first + lengths) * block).astype(int))

    def pooled(self, stride: Sequence[int]) -> "FieldOfView":
        return FieldOfView(self.low // stride, self.high // stride)

    def fill_outside(self, patch: Tensor, start: np.ndarray, fill: Sequence[float]) -> None:
        """Give each channel of (channels, x, y, z) its value of `fill` outside the box. `start` is its first voxel."""
        spans = np.column_stack([self.low - start, self.high - start]).clip(min=0).tolist()
        for channel, value in zip(patch, fill, strict=True):
            for axis, (low, high) in enumerate(spans):
                planes = channel.movedim(axis, 0)
                planes[:low] = value
                planes[high:] = value
