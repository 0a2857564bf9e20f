"""Scaling a channel's intensities. An export's predict.py runs this code too, so it needs only NumPy and SciPy."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from medvit.volumes.padding import MAX_SAMPLED_VOXELS, intensity_range, subsample

AIR_SHARE = 0.2  # of the tissue's level, below which a voxel is air
TRIMMED_SHARE = 0.1  # of the tissue's voxels at either end, which have no say in its level
MAX_ROUNDS = 20
# How far past the body's range a value may lie, in lengths of that range. A lesion may be much brighter than the rest.
REACH_BELOW = 0.5
REACH_ABOVE = 2.0
END_SHARE = 0.05  # of a scan's range at either end, where air may lie
RANKS = np.linspace(0.1, 0.9, 9)  # what evenly spaced quantiles of all between those ends become
HOT_SHARE = 0.1  # of a PET scan's activity, which lies in its hot voxels
NOISE_SHARE = 0.02  # of the coolest of those, below which a voxel may be air
LINEAR_LEVELS = 3.0  # times its level, up to which its curve is about linear
# A voxel past the first of these many levels, among neighbours within the second, is sharper than any PET lesion.
SPIKE_LEVELS, NEIGHBOUR_LEVELS = 80.0, 8.0
SOFT_TISSUE_HU, SOFT_TISSUE_REACH_HU = 40, 100
FACES = np.concatenate([np.eye(3, dtype=int), -np.eye(3, dtype=int)])


class BodyLevels(NamedTuple):
    """A scan's own intensities, in figures that neither the amount of air nor a few extreme voxels can move.

    Attributes:
        zero: where no signal is. That is 0, unless the scan has been shifted below it.
        tissue: the trimmed mean of all that is clearly brighter than that. It is always above `zero`.
        low, high: the scan's 0.5th percentile and the tissue's 99.5th.
    """

    zero: float
    tissue: float
    low: float
    high: float


def body_levels(channel: np.ndarray) -> BodyLevels:
    values = np.ascontiguousarray(subsample(channel), np.float32)
    step = (values.size // MAX_SAMPLED_VOXELS) | 1
    smooth = ndimage.uniform_filter(values, 3).ravel()[::step]
    values = values.ravel()[::step]
    zero = min(float(np.percentile(np.maximum(values, smooth), 0.5)), 0.0)
    low = float(np.percentile(values, 0.5))
    # Noise in the air is bright in a voxel, and the air beside the skin in a neighbourhood. Tissue is bright in both.
    brightness = np.minimum(values, smooth)
    level = float(np.percentile(brightness, 99.9))
    if level <= zero:  # all that the scan shows is smaller than that percentile
        level = float(brightness.max())
    if level <= zero:
        return BodyLevels(zero, zero + 1, low, zero + 1)

    order = np.argsort(values)
    ordered = values[order]
    brightness = brightness[order]
    tissue = ordered
    for _ in range(MAX_ROUNDS):  # downwards from the brightest part, so that air cannot be taken for tissue
        above = ordered[brightness > zero + AIR_SHARE * (level - zero)]
        if not len(above):  # the structures are so thin that smoothing has dimmed them all
            break
        tissue = above
        trim = int(TRIMMED_SHARE * len(tissue))
        level, earlier = float(tissue[trim : len(tissue) - trim].mean(dtype=np.float64)), level
        if level == earlier:
            break
    return BodyLevels(zero, level, low, float(tissue[int(0.995 * len(tissue))]))


def compress_bone(hounsfield: np.ndarray) -> None:
    """In place, apply a curve that is linear across soft tissue, and logarithmic beyond it."""
    hounsfield -= SOFT_TISSUE_HU
    hounsfield /= SOFT_TISSUE_REACH_HU
    np.arcsinh(hounsfield, out=hounsfield)


def scale_by_body(channel: np.ndarray, levels: BodyLevels) -> None:
    """In place, bring no signal to 0 and the tissue's level to 1. Extreme values are limited."""
    span = levels.high - min(levels.low, levels.zero)
    lowest = min(levels.low, levels.zero) - REACH_BELOW * span
    highest = levels.high + REACH_ABOVE * span
    if channel.min() < lowest or channel.max() > highest:
        _remove_spikes(channel, (channel < lowest) | (channel > highest), lowest, levels.high + REACH_BELOW * span)
        np.clip(channel, lowest, highest, out=channel)
    channel -= np.float32(levels.zero)
    channel /= np.float32(levels.tissue - levels.zero)


def _remove_spikes(channel: np.ndarray, extreme: np.ndarray, low: float, high: float) -> None:
    """An extreme voxel whose neighbours all lie between `low` and `high` is no anatomy, and takes their median."""
    places = np.argwhere(extreme)
    # At the scan's edge, the neighbour on the other side stands in for the missing one.
    around = np.abs(places[:, None] + FACES)
    last = np.subtract(channel.shape, 1)
    around = np.maximum(last - np.abs(last - around), 0)
    neighbours = channel[around[..., 0], around[..., 1], around[..., 2]]
    alone = ((neighbours >= low) & (neighbours <= high)).all(1)
    channel[tuple(places[alone].T)] = np.median(neighbours[alone], axis=1)


def uptake_level(channel: np.ndarray) -> float:
    """The geometric mean of a PET scan's uptake, in which each voxel counts by its activity, and air not at all."""
    values = np.ascontiguousarray(subsample(channel), np.float32)
    uptake = np.minimum(values, ndimage.uniform_filter(values, 3))  # dims a lone spike
    uptake = np.sort(uptake[uptake > 0]).astype(np.float64)
    if not len(uptake):
        return 1.0
    activity = uptake.cumsum()
    hot = uptake[activity.searchsorted((1 - HOT_SHARE) * activity[-1])]
    uptake = uptake[uptake > NOISE_SHARE * hot]
    return math.exp(np.average(np.log(uptake), weights=uptake))


def scale_by_uptake(channel: np.ndarray) -> None:
    """In place, bring no uptake to 0 and its level to 1, on a curve that flattens what is far hotter."""
    level = uptake_level(channel)
    _remove_spikes(channel, np.abs(channel) > SPIKE_LEVELS * level, -NEIGHBOUR_LEVELS * level, NEIGHBOUR_LEVELS * level)
    channel /= np.float32(LINEAR_LEVELS * level)
    np.arcsinh(channel, out=channel)
    channel /= np.float32(math.asinh(1 / LINEAR_LEVELS))


def scale_by_quantiles(channel: np.ndarray) -> None:
    """In place, spread the tissue's values evenly from 0 to 1, whatever the modality or its contrast.

    Both ends of the range have no say, so it matters little how much air there is, and whether it is dark or bright.
    """
    values = subsample(channel).ravel()
    low, _, high = intensity_range(channel)
    margin = END_SHARE * (high - low)
    tissue = values[(values > low + margin) & (values < high - margin)]
    knots = np.array([low, high])
    ranks = np.array([0.0, 1.0])
    if len(tissue):
        quantiles, ties = np.unique(np.quantile(tissue, np.linspace(0, 1, len(RANKS))), return_inverse=True)
        knots = np.r_[low, quantiles, high]
        ranks = np.r_[0, np.bincount(ties, RANKS) / np.bincount(ties), 1]
    for plane in channel:  # np.interp answers in float64, which for a whole scan is large
        plane[...] = np.interp(plane, knots, ranks) if high > low else 0


def normalize(voxels: np.ndarray, channel: Mapping[str, Any]) -> None:
    """Scale one float32 channel in place, as its entry in a plan's `channels` says."""
    kind = channel["normalization"]
    if kind == "none":
        return
    if kind == "zscore":
        voxels -= np.float32(voxels.mean(dtype=np.float64))
        planes = np.moveaxis(voxels, int(np.argmax(voxels.strides)), 0)
        energy = sum(np.square(plane, dtype=np.float64).sum() for plane in planes)
        voxels /= np.float32(math.sqrt(energy / voxels.size) or 1.0)
        return
    if kind == "body":
        scale_by_body(voxels, body_levels(voxels))
    elif kind == "uptake":
        scale_by_uptake(voxels)
    elif kind == "quantile":
        scale_by_quantiles(voxels)
    elif kind == "suv":
        np.log1p(np.maximum(voxels, 0, out=voxels), out=voxels)
    elif channel.get("clip"):
        np.clip(voxels, *map(np.float32, channel["clip"]), out=voxels)
        if channel.get("compresses_bone"):
            compress_bone(voxels)
    voxels -= np.float32(channel.get("mean", 0.0))
    voxels /= np.float32(channel.get("std", 1.0))
