"""Augmentation of a batch on the training device. Choices are drawn on the host, so nothing is read back."""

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
        mixup: for classification, the α of the Beta(α, α) weight with which samples are blended in pairs.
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

    def __call__(self, images: Tensor, labels: Tensor, seeds: Sequence[int]) -> tuple[Tensor, Tensor]:
        """`labels` is (batch, 1, x, y, z) for segmentation and (batch,) for classification."""
        rngs = [np.random.default_rng(seed) for seed in seeds]
        masks = labels if self.plan.segments else [None] * len(images)
        samples = [self._vary(image, mask, rng) for image, mask, rng in zip(images, masks, rngs, strict=True)]
        images = torch.stack([image for image, _ in samples])
        if self.plan.segments:
            return images, torch.stack([mask for _, mask in samples if mask is not None]).long()
        if not self.mixup:
            return images, labels
        weight = float(rngs[0].beta(self.mixup, self.mixup))
        targets = (labels[:, None] == torch.arange(self.plan.num_classes, device=labels.device)).float()
        return images.lerp(images.roll(1, 0), weight), targets.lerp(targets.roll(1, 0), weight)

    def _vary(self, image: Tensor, mask: Tensor | None, rng: np.random.Generator) -> tuple[Tensor, Tensor | None]:
        if self.strength is not None and rng.random() < self.strength.warp:
            image, mask = self._warp(image, mask, self.strength, rng)
        else:
            start = np.subtract(image.shape[1:], self.plan.roi_size) // 2
            box = (slice(None), *map(slice, start, start + self.plan.roi_size))
            image, mask = image[box], None if mask is None else mask[box]
        if self.strength is None:
            return image, mask
        flips = [axis + 1 for axis in self.plan.mirror_axes if rng.random() < 0.5]
        swapped = rng.permutation(self.swappable).astype(int).tolist()

        def turn(volume: Tensor) -> Tensor:
            return volume.flip(flips).movedim(self.swappable, swapped)

        image = turn(image)  # a copy, so the changes below leave the batch alone
        for channel in image:
            _vary_intensity(channel, self.strength, rng)
        return image, None if mask is None else turn(mask)

    def _warp(
        self, image: Tensor, mask: Tensor | None, strength: Strength, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor | None]:
        angles = rng.uniform(-strength.degrees, strength.degrees, 3) * self.turns
        # Built in millimetres, so that a rotation is rigid whatever the spacing and the patch's shape.
        matrix = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * _factor(strength.zoom, rng)
        shift = rng.uniform(-2 * strength.shift, 2 * strength.shift, 3) * self.half_extent
        source_half = np.multiply(self.plan.spacing, image.shape[1:]) / 2
        to_source = np.column_stack([matrix * self.half_extent, shift]) / source_half[:, None]
        size, classes = self.plan.roi_size, range(0 if self.plan.ignore_label is None else -1, len(self.plan.classes))
        return warp(image, to_source, size), None if mask is None else warp_labels(mask, to_source, size, classes)


def _factor(most: float, rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(-most, most)))


def _vary_intensity(channel: Tensor, strength: Strength, rng: np.random.Generator) -> None:
    gain, gamma, noise = rng.random(3) < strength.intensity
    if gamma:
        low, high = channel.aminmax()
        span, mean, std = (high - low).clamp_min(1e-6), channel.mean(), channel.std()
        channel.sub_(low).div_(span).pow_(_factor(strength.gamma, rng))
        channel.sub_(channel.mean()).mul_(std / channel.std().clamp_min(1e-6)).add_(mean)
    if gain:
        channel.mul_(_factor(strength.gain, rng)).add_(rng.uniform(-strength.offset, strength.offset))
    if noise:
        generator = torch.Generator(channel.device).manual_seed(int(rng.integers(2**62)))
        grain = torch.randn(channel.shape, generator=generator, device=channel.device)
        channel.add_(grain, alpha=rng.uniform(0, strength.noise))
