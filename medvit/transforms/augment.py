"""Augmentation of a batch on the training device. Choices are drawn on the host, so nothing is read back."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from medvit.data.plan import Plan
from medvit.data.planner import THICK
from medvit.errors import check_choice
from medvit.transforms.warp import warp, warp_labels


@dataclass(frozen=True)
class Strength:
    """Each range is sampled uniformly.

    Attributes:
        warp: the chance of a rotation, zoom and shift, which happen together.
        degrees: about each axis, either way. Thick slices turn only within their plane.
        zoom, gain, gamma: the most by which a factor differs from 1, on a log scale.
        shift: of the patch's length, either way.
        intensity: the chance of each of gain with offset, gamma and noise, per channel.
        offset, noise: in standard deviations of the normalised image.
    """

    warp: float
    degrees: float
    zoom: float
    shift: float
    intensity: float
    gain: float
    offset: float
    gamma: float
    noise: float


STRENGTHS = {
    "light": Strength(0.2, 10, 0.1, 0.03, 0.15, 0.1, 0.1, 0.2, 0.05),
    "standard": Strength(0.4, 15, 0.15, 0.05, 0.25, 0.2, 0.15, 0.3, 0.1),
    "strong": Strength(0.8, 30, 0.25, 0.1, 0.4, 0.3, 0.25, 0.4, 0.15),
}


class Augment:
    """Trims samples to `roi_size`, and varies them in space and intensity.

    Args:
        level: `none`, or one of `STRENGTHS`. `changes` replaces single fields of it.
        transpose: also swap axes that may be mirrored and have the same size and spacing.
        mixup: without masks, the α of the Beta(α, α) weight with which samples are blended in pairs.
    """

    def __init__(
        self,
        plan: Plan,
        level: str = "standard",
        changes: dict[str, float] | None = None,
        transpose: bool = False,
        mixup: float = 0.0,
    ) -> None:
        check_choice("augmentation", level, ["none", *STRENGTHS])
        for key in changes or {}:
            check_choice("changes", key, Strength.__dataclass_fields__)
        self.plan, self.mixup = plan, mixup
        self.strength = None if level == "none" else replace(STRENGTHS[level], **(changes or {}))
        spacing = np.array(plan.spacing)
        self.half_extent = spacing * plan.roi_size / 2
        thick = spacing.max() > THICK * spacing.min()
        self.turns = np.arange(3) == spacing.argmax() if thick else np.ones(3, bool)
        grids = {(plan.roi_size[axis], plan.spacing[axis]) for axis in plan.mirror_axes}
        self.swappable = [axis + 1 for axis in plan.mirror_axes] if transpose and len(grids) == 1 else []

    def __call__(
        self, images: Tensor, labels: Tensor, seeds: Sequence[int], size: Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor]:
        """`labels` is (batch, 1, x, y, z) masks, (batch,) classes or (batch, outputs) targets.

        `size` takes the place of `roi_size`.
        """
        rngs = [np.random.default_rng(seed) for seed in seeds]
        sources = [images, labels] if labels.ndim == images.ndim else [images]
        results = [
            source.new_empty(*source.shape[:2], *(size or self.plan.roi_size), dtype=dtype)
            for source, dtype in zip(sources, (images.dtype, torch.long), strict=False)
        ]
        for i, rng in enumerate(rngs):
            self._vary([source[i] for source in sources], [result[i] for result in results], rng)
        images = results[0]
        if len(results) > 1:
            return images, results[1]
        if not self.mixup:
            return images, labels
        weight = float(rngs[0].beta(self.mixup, self.mixup))
        targets = labels
        if labels.ndim == 1:
            targets = (labels[:, None] == torch.arange(self.plan.num_classes, device=labels.device)).float()
        return images.lerp(images.roll(1, 0), weight), targets.lerp(targets.roll(1, 0), weight)

    def _vary(self, volumes: list[Tensor], results: list[Tensor], rng: np.random.Generator) -> None:
        """Each list holds a sample's image and perhaps its mask."""
        strength, flips, swapped = self.strength, [], self.swappable
        if strength is not None:
            flips = [axis + 1 for axis in self.plan.mirror_axes if rng.random() < 0.5]
            swapped = rng.permutation(self.swappable).astype(int).tolist()
        size, changes_sides = tuple(results[0].shape[1:]), 1 in flips
        if strength is not None and rng.random() < strength.warp:
            volumes, flips = self._warp(volumes, size, flips, strength, rng), []
        start = np.subtract(volumes[0].shape[1:], size) // 2
        for volume, result in zip(volumes, results, strict=True):
            volume = volume[:, *map(slice, start, start + size)]
            result.copy_((volume.flip(flips) if flips else volume).movedim(self.swappable, swapped))
        if changes_sides and self.plan.mirror_pairs:
            # The last entry is for ignored voxels, which are -1.
            results[1].copy_(_table((*self.plan.mirrored_classes, -1), results[1].device)[results[1]])
        if strength is not None:
            for channel in results[0]:
                _vary_intensity(channel, strength, rng)

    def _warp(
        self, volumes: list[Tensor], size: Sequence[int], flips: list[int], strength: Strength, rng: np.random.Generator
    ) -> list[Tensor]:
        image, *masks = volumes
        half_extent = self.half_extent * np.divide(size, self.plan.roi_size)
        angles = rng.uniform(-strength.degrees, strength.degrees, 3) * self.turns
        # Built in millimetres, so that a rotation is rigid whatever the spacing and the patch's shape.
        matrix = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * _factor(strength.zoom, rng)
        shift = rng.uniform(-2 * strength.shift, 2 * strength.shift, 3) * half_extent
        source_half = np.multiply(self.plan.spacing, image.shape[1:]) / 2
        signs = np.where(np.isin([1, 2, 3], flips), -1, 1)
        to_source = np.column_stack([matrix * half_extent * signs, shift]) / source_half[:, None]
        classes = range(0 if self.plan.ignore_label is None else -1, len(self.plan.classes))
        return [warp(image, to_source, size), *(warp_labels(mask, to_source, size, classes) for mask in masks)]


@functools.lru_cache(maxsize=1)
def _table(values: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, device=device)


def _factor(most: float, rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(-most, most)))


def _vary_intensity(channel: Tensor, strength: Strength, rng: np.random.Generator) -> None:
    gain, gamma, noise = rng.random(3) < strength.intensity
    if gamma:
        low, high = channel.aminmax()
        mean = channel.mean()
        spread = channel.sub_(mean).norm()
        # A power by its logarithm is several times quicker on a CPU.
        channel.sub_(low - mean).div_((high - low).clamp_min(1e-6)).clamp_min_(1e-12)
        channel.log_().mul_(_factor(strength.gamma, rng)).exp_()
        channel.sub_(channel.mean()).mul_(spread / channel.norm().clamp_min(1e-6)).add_(mean)
    if gain:
        channel.mul_(_factor(strength.gain, rng)).add_(rng.uniform(-strength.offset, strength.offset))
    if noise:
        count = channel.numel()
        grain = _gaussian_noise(2 * count, channel.device).narrow(0, int(rng.integers(count)), count)
        channel.add_(grain.view(channel.shape), alpha=rng.uniform(0, strength.noise))


@functools.lru_cache(maxsize=1)
def _gaussian_noise(count: int, device: torch.device) -> Tensor:
    """A random stretch of this costs far less than fresh noise."""
    return torch.randn(count, generator=torch.Generator().manual_seed(0)).to(device)
