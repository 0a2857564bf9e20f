"""The strengths of augmentation, and the random choices for one sample."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from medvit.errors import check_choice
from medvit.transfer import to_device


@dataclass(frozen=True)
class Strength:
    """The chances and ranges of augmentation. Each range is sampled uniformly.

    Attributes:
        warp: the chance of a rotation, zoom and shift, which happen together.
        degrees: about each axis, either way. Thick slices turn only within their plane.
        slice_degrees: above 0, the turn of thick slices in place of `degrees`. They then keep their depth and place.
        zoom, gain, gamma: the most by which a factor differs from 1, on a log scale.
        shift: of the patch's length, either way.
        intensity: the chance of each of gain with offset, gamma and noise, per channel.
        offset, noise, heavy_noise: in standard deviations of the normalised image.
        bias: the amplitude along each axis of an MRI's smooth bias field, on a log scale.
        blur: a Gaussian's deviation, in voxels of the finest axis. Thick slices are blurred only within their plane.
        slices: the voxels by which the slices along one axis thicken, unless they are thick already.
        bias_chance, blur_chance, slices_chance, heavy_noise_chance: the chances of those, per channel.
        remap_chance: that of a random intensity map, which need not rise, per channel.
        structure_chance: that with which such a map differs between the structures of the mask.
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
    bias_chance: float = 0.0
    bias: float = 0.25
    blur_chance: float = 0.0
    blur: float = 1.0
    slices_chance: float = 0.0
    slices: float = 2.0
    heavy_noise_chance: float = 0.0
    heavy_noise: float = 0.3
    remap_chance: float = 0.0
    structure_chance: float = 0.0
    slice_degrees: float = 0.0


STRENGTHS = {
    "light": Strength(0.2, 10, 0.1, 0.03, 0.15, 0.1, 0.1, 0.2, 0.05),
    "standard": Strength(0.4, 15, 0.15, 0.05, 0.25, 0.2, 0.15, 0.3, 0.1),
    "strong": Strength(0.8, 30, 0.25, 0.1, 0.4, 0.3, 0.25, 0.4, 0.15),
}


def scaled_strength(amount: float) -> Strength:
    """The strength of an amount. 1 is `standard` and 2 about `strong`, each with what differs between scanners."""
    slowly = amount**0.65
    return Strength(
        warp=min(0.4 * amount, 1),
        degrees=15 * slowly,
        slice_degrees=min(30 * amount**1.5, 90),
        zoom=0.15 * slowly,
        shift=0.05 * amount,
        intensity=min(0.25 * slowly, 1),
        gain=0.2 * slowly,
        offset=0.15 * slowly,
        gamma=0.3 * slowly,
        noise=0.1 * slowly,
        bias_chance=min(0.25 * amount, 1),
        bias=0.25 * slowly,
        blur_chance=min(0.15 * amount, 1),
        blur=1.0 * slowly,
        slices_chance=min(0.1 * amount, 1),
        slices=2.0 * slowly,
        heavy_noise_chance=min(0.15 * amount, 1),
        heavy_noise=0.3 * slowly,
    )


def strength_of(level: str | float) -> Strength | None:
    """The strength that a value of the setting `augmentation` stands for, or None if it is no augmentation."""
    if level in ("none", 0):
        return None
    if not isinstance(level, str):
        return scaled_strength(level)
    check_choice("augmentation", level, ["none", *STRENGTHS, "any_contrast"])
    if level == "any_contrast":
        return replace(scaled_strength(1), bias_chance=0.5, remap_chance=0.8, structure_chance=0.4)
    return STRENGTHS[level]


class IntensityJitter(NamedTuple):
    """One channel's change of intensity. `gamma` is 0 for none; `noise` scales a stretch of `gaussian_noise`."""

    gamma: float = 0.0
    gain: float = 1.0
    offset: float = 0.0
    noise_start: int = 0
    noise: float = 0.0


class BiasField(NamedTuple):
    """A factor on the signal above `air`. Its logarithm is a sum of one sine wave along each axis.

    The wavelengths are in voxels of the plan, and the phases are those at the sample's centre.
    """

    air: float
    amplitudes: np.ndarray
    wavelengths: np.ndarray
    phases: np.ndarray


class Blur(NamedTuple):
    """For each axis, a Gaussian's deviation and the thickness of the slices, in voxels of the plan.

    Attributes:
        compression: the `mean` and `std` of a channel that `compresses_bone`.
    """

    sigmas: np.ndarray
    thickness: np.ndarray
    compression: tuple[float, float] | None = None


class ScannerEffects(NamedTuple):
    """How one channel would look from another scanner. `maps` is (1 or classes, knots): what each knot becomes."""

    maps: np.ndarray | None = None
    bias: BiasField | None = None
    blur: Blur | None = None


@dataclass(frozen=True)
class Variation:
    """The random choices for one sample. Axes count from 1, after the channels.

    Attributes:
        swaps: the axes to move, and where they go.
        to_source: 3×4, if the sample is warped: from the result's coordinates to the source's, flips included.
        jitters, effects: one for each channel. The effects are applied first.
    """

    flips: list[int]
    swaps: tuple[list[int], list[int]]
    to_source: np.ndarray | None
    jitters: list[IntensityJitter]
    effects: Sequence[ScannerEffects] = ()


def flip_signs(flips: list[int]) -> np.ndarray:
    """For each axis, -1 if it is flipped and 1 if not."""
    return np.where(np.isin([1, 2, 3], flips), -1, 1)


def log_uniform(most: float, rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(-most, most)))


def draw_jitter(strength: Strength, voxels: int, rng: np.random.Generator) -> IntensityJitter:
    has_gain, has_gamma, has_noise = rng.random(3) < strength.intensity
    gamma = log_uniform(strength.gamma, rng) if has_gamma else 0.0
    gain = log_uniform(strength.gain, rng) if has_gain else 1.0
    offset = rng.uniform(-strength.offset, strength.offset) if has_gain else 0.0
    noise_start = int(rng.integers(voxels)) if has_noise else 0
    noise = rng.uniform(0, strength.noise) if has_noise else 0.0
    return IntensityJitter(gamma, gain, offset, noise_start, noise)


@functools.lru_cache(maxsize=2)
def gaussian_noise(count: int, device: torch.device) -> Tensor:
    """Fixed Gaussian noise. Taking a random stretch of it costs far less than drawing fresh noise."""
    return to_device(torch.randn(count, generator=torch.Generator().manual_seed(0)), device)
