"""What differs between scanners and sequences: the contrast, a bias field, blur, slice thickness and noise.

The choices are drawn on the host. They are applied on any device, to only those channels that have one, and in a number
of operations that does not depend on the size of the batch.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from medvit.planning.plan import Channel, Plan
from medvit.planning.planner import THICK
from medvit.transfer import to_device, upload
from medvit.transforms.variation import BiasField, Blur, ScannerEffects, Strength, Variation
from medvit.volumes.body import AIR_HU

# The normalised intensities at which a map is given. They span a `quantile` channel, whose air lies below the second.
KNOTS = np.linspace(-2, 2, 11)
CONTROL_POINTS = 5  # of a random curve; more would turn noise into stripes
INVERTED_SHARE = 0.4  # of the curves
DARK_AIR_SHARE = 0.7  # of the maps, since air is dark in every sequence
ZSCORE_AIR = -0.7  # where air lies in a standardised scan, two thirds of which are air


def draw_effects(
    variation: Variation, strength: Strength, plan: Plan, noise_only: Sequence[int], rng: np.random.Generator
) -> Variation:
    """The variation with each channel's effects. An effect whose chance is 0 takes nothing from `rng`."""

    def happens(chance: float) -> bool:
        return chance > 0 and rng.random() < chance

    spacing = np.array(plan.spacing)
    is_thick = spacing > THICK * spacing.min()
    # A map for each structure would draw scribbles, or the few annotated slices, into the image.
    structures = len(plan.label_values[1:]) if plan.ignore_label is None else 0
    jitters = list(variation.jitters)
    effects = [ScannerEffects()] * len(jitters)
    for i, channel in enumerate(plan.channels):
        if happens(strength.heavy_noise_chance):
            noise_start = int(rng.integers(math.prod(plan.roi_size)))
            jitters[i] = jitters[i]._replace(noise_start=noise_start, noise=rng.uniform(0, strength.heavy_noise))
        if i in noise_only:
            continue
        maps = bias = blur = None
        if happens(strength.remap_chance):
            maps = _draw_maps(structures if happens(strength.structure_chance) else 0, rng)
        if (plan.any_contrast or _may_have_bias(channel)) and happens(strength.bias_chance):
            bias = _draw_bias(strength.bias, channel, plan, rng)
        sigmas = np.zeros(3)
        thickness = np.ones(3)
        if happens(strength.blur_chance):
            sigmas = np.where(is_thick, 0, rng.uniform(0, strength.blur) * spacing.min() / spacing)
        if not is_thick.any() and happens(strength.slices_chance):
            thickness[rng.integers(3)] += rng.uniform(0, strength.slices)
        if sigmas.any() or thickness.max() > 1:
            blur = Blur(sigmas, thickness, (channel.mean, channel.std) if channel.compresses_bone else None)
        effects[i] = ScannerEffects(maps, bias, blur)
    return replace(variation, jitters=jitters, effects=effects)


def _may_have_bias(channel: Channel) -> bool:
    """Whether a channel may be MRI, rather than CT or PET, which have no coils."""
    is_ct = channel.modality == "CT" or channel.normalization == "ct" or channel.seen_low[1] < AIR_HU
    is_pet = channel.modality == "PET" or (channel.normalization in ("suv", "uptake") and channel.modality != "MR")
    return not (is_ct or is_pet)


def _draw_bias(most: float, channel: Channel, plan: Plan, rng: np.random.Generator) -> BiasField:
    """Waves that are 1 to 3 times as long as a scan."""
    air = ZSCORE_AIR if channel.normalization == "zscore" else -channel.mean / channel.std
    scan_voxels = np.divide(plan.seen_extent[0], plan.spacing) if plan.seen_extent else np.array(plan.roi_size)
    wavelengths = rng.uniform(1, 3, 3) * scan_voxels
    return BiasField(air, rng.uniform(0, most, 3), wavelengths, rng.uniform(0, 2 * np.pi, 3))


def _draw_maps(structures: int, rng: np.random.Generator) -> np.ndarray:
    """One map for the background, and for each structure a blend of that and another, as in SLAug (Su et al. 2023)."""
    curves = _draw_curves(1 + structures, rng)
    weights = rng.random((len(curves), 1))
    curves = weights * curves + (1 - weights) * curves[0]
    if rng.random() < DARK_AIR_SHARE:
        curves[:, 0] = 0
    return KNOTS[0] + curves * (KNOTS[-1] - KNOTS[0])


def _draw_curves(count: int, rng: np.random.Generator) -> np.ndarray:
    """(count, knots) curves that fill 0 to 1. Each blends a rising one with an arbitrary one, and some are inverted."""
    rising = np.sort(rng.random((count, CONTROL_POINTS)))
    weights = rng.random((count, 1))
    points = weights * rng.random(rising.shape) + (1 - weights) * rising
    points = np.where(rng.random((count, 1)) < INVERTED_SHARE, -points, points)
    curves = points @ _linear_weights(np.linspace(0, CONTROL_POINTS - 1, len(KNOTS)), CONTROL_POINTS).T
    return (curves - curves.min(1, keepdims=True)) / np.ptp(curves, axis=1, keepdims=True)


def _linear_weights(places: np.ndarray, count: int) -> np.ndarray:
    """The (places, count) matrix that interpolates linearly between values at 0, 1, ..., count - 1."""
    return np.maximum(1 - np.abs(places.clip(0, count - 1)[:, None] - np.arange(count)), 0)


def apply_effects(
    images: Tensor,
    variations: Sequence[Variation],
    masks: Tensor | None = None,
    coarseness: Sequence[float] = (1, 1, 1),
) -> Tensor:
    """Apply the effects to (batch, channels, x, y, z), in place. The arguments are those of `vary_intensities`."""
    channels = images.shape[1]
    effects = {
        sample * channels + channel: effect
        for sample, variation in enumerate(variations)
        for channel, effect in enumerate(variation.effects)
    }
    volumes = images.flatten(0, 1)
    if maps := {i: effect.maps for i, effect in effects.items() if effect.maps is not None}:
        index = to_device(torch.tensor(list(maps)), images.device)
        classes = None if masks is None else masks[:, 0][index // channels]
        volumes[index] = _remap(volumes[index], list(maps.values()), classes)
    if fields := {i: effect.bias for i, effect in effects.items() if effect.bias is not None}:
        index = to_device(torch.tensor(list(fields)), images.device)
        volumes[index] = _shade(volumes[index], list(fields.values()), coarseness)
    if blurs := {i: effect.blur for i, effect in effects.items() if effect.blur is not None}:
        index = to_device(torch.tensor(list(blurs)), images.device)
        volumes[index] = _blur(volumes[index], list(blurs.values()), coarseness)
    return volumes.view_as(images)


def _remap(volumes: Tensor, maps: Sequence[np.ndarray], classes: Tensor | None) -> Tensor:
    """Look each of (count, x, y, z) up in its class's map. Past the last knots, a value is only shifted."""
    rows = max(map(len, maps))
    shifts = upload([np.broadcast_to(table - KNOTS, (rows, len(KNOTS))) for table in maps], volumes.device)
    place = ((volumes - KNOTS[0]) / (KNOTS[1] - KNOTS[0])).clamp_(0, len(KNOTS) - 1).flatten(1)
    knot = place.floor().clamp_max_(len(KNOTS) - 2)
    index = knot.long()
    if classes is not None and rows > 1:
        index += classes.flatten(1).long().clamp(0, rows - 1) * len(KNOTS)
    shifts = shifts.flatten(1)
    shift = shifts.gather(1, index).lerp_(shifts[:, 1:].gather(1, index), place.sub_(knot))
    return volumes + shift.view_as(volumes)


def _shade(volumes: Tensor, fields: Sequence[BiasField], coarseness: Sequence[float]) -> Tensor:
    """Multiply the signal above air in each of (count, x, y, z) by its field."""
    air, amplitudes, wavelengths, phases = (np.array(values) for values in zip(*fields, strict=True))
    factors = []
    for axis, length in enumerate(volumes.shape[1:]):
        places = (np.arange(length) - (length - 1) / 2) * coarseness[axis]
        angles = 2 * np.pi * places / wavelengths[:, axis, None] + phases[:, axis, None]
        factors.append(upload(np.exp(amplitudes[:, axis, None] * np.sin(angles)), volumes.device))
    along_x, along_y, along_z = factors
    field = (along_x[:, :, None] * along_y[:, None])[..., None] * along_z[:, None, None]
    air_level = upload(air, volumes.device)[:, None, None, None]
    return torch.addcmul(air_level, volumes - air_level, field)


def _blur(volumes: Tensor, blurs: Sequence[Blur], coarseness: Sequence[float]) -> Tensor:
    """Blur each of (count, x, y, z)."""
    if not any(blur.compression for blur in blurs):
        return _smooth(volumes, blurs, coarseness)
    # A scanner blurs Hounsfield units, in which bone and air reach much further into soft tissue.
    rows = [(True, *blur.compression) if blur.compression else (False, 0, 1) for blur in blurs]
    is_compressed, mean, std = upload(rows, volumes.device).T[..., None, None, None]
    linear = torch.where(is_compressed > 0, torch.addcmul(mean, volumes, std).sinh_(), volumes)
    blurred = _smooth(linear, blurs, coarseness)
    return torch.where(is_compressed > 0, (blurred.asinh() - mean) / std, blurred)


def _smooth(volumes: Tensor, blurs: Sequence[Blur], coarseness: Sequence[float]) -> Tensor:
    """Apply one matrix for each axis, which on a CPU is far quicker than a convolution."""
    for axis, length in enumerate(volumes.shape[1:]):
        scale = coarseness[axis]
        matrices = [_blur_matrix(length, blur.sigmas[axis] / scale, blur.thickness[axis] / scale) for blur in blurs]
        # The first axis becomes the last, so after three rounds all are back in place.
        blurred = volumes.flatten(2).mT @ upload(matrices, volumes.device).mT
        volumes = blurred.unflatten(1, volumes.shape[2:])
    return volumes


def _blur_matrix(length: int, sigma: float, thickness: float) -> np.ndarray:
    """A Gaussian blur along one axis, then the means of slices `thickness` voxels thick, interpolated to each voxel."""
    voxels = np.arange(length)
    matrix = np.eye(length)
    if sigma > 0:
        distances = np.abs(voxels[:, None] - voxels) / sigma
        matrix = np.exp(-(distances**2) / 2) * (distances <= 4)  # Further out are subnormal numbers, which are slow.
        matrix /= matrix.sum(1, keepdims=True)
    if thickness > 1:
        starts = np.arange(0, length - 0.5, thickness)[:, None]
        overlaps = np.maximum(np.minimum(starts + thickness, voxels + 1) - np.maximum(starts, voxels), 0)
        slices = overlaps / overlaps.sum(1, keepdims=True) @ matrix
        matrix = _linear_weights((voxels + 0.5) / thickness - 0.5, len(starts)) @ slices
    return matrix
