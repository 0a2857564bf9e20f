"""Chooses how each channel's intensities are scaled, from the training cases alone."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from medvit.datasets.case import Manifest
from medvit.datasets.channel_names import name_words
from medvit.datasets.patterns import channel_name
from medvit.errors import MedvitError
from medvit.io.voxels import ChannelKind
from medvit.planning.plan import SCALED_BY_SCAN, Channel
from medvit.volumes.body import AIR_HU, BODY_HU
from medvit.volumes.intensity import SOFT_TISSUE_HU, SOFT_TISSUE_REACH_HU, compress_bone
from medvit.volumes.survey import QUANTILES, CaseStats

TISSUE_HU = 8000  # no CT's 99.5th percentile lies above this
PADDING_HU = -4100  # nor its 0.5th below this
PURE_AIR_HU = -1000.0
BONE_HU = 600
MIN_SOFT_SHARE = 0.2  # of the labelled voxels
HOT_SPOT = 6  # times the tissue's level, which an MRI's 99.5th percentile does not reach


def plan_channels(
    cases: Sequence[CaseStats],
    manifest: Manifest,
    normalization: Sequence[str] | None,
    in_units: Collection[int],
    any_contrast: bool = False,
) -> list[Channel]:
    """Each channel's entry in the plan. `normalization` is the user's choice, for all channels or for each."""
    ranges = np.array([case.ranges for case in cases])
    count = ranges.shape[1]
    kinds = list(normalization or [""])
    if len(kinds) == 1:
        kinds *= count
    if len(kinds) != count:
        raise MedvitError(f"normalization has {len(kinds)} entries and the scans have {count} channel(s). Match them.")
    names = list(manifest.modalities)
    if not names and count == 1:
        names = [channel_name(pattern) for pattern in manifest.image_files]
    channels = []
    for i, kind in enumerate(kinds):
        name = names[i] if i < len(names) else f"channel {i}"
        lows, _, highs = ranges[:, i].T
        if not kind and i in in_units:
            kind = "fixed"
        kind = kind or ("quantile" if any_contrast else _usual_normalization(name, cases, i))
        if any_contrast and count == 1 and kind in SCALED_BY_SCAN:
            name = "image"  # A name such as CT would choose among a study's series, and contradict a data set's MRI.
        entry: dict[str, Any] = {"seen_low": (lows.min(), lows.max()), "seen_high": (highs.min(), highs.max())}
        declared = {case.kinds[i] if i < len(case.kinds) else ChannelKind() for case in cases}
        if len(declared) == 1:
            entry |= {"modality": next(iter(declared)).modality, "is_suv": next(iter(declared)).suv}
        entry |= _scaling(kind, cases, i, manifest.ignore_label)
        channels.append(Channel.model_validate({"name": name, "normalization": kind, **entry}))
    return channels


def _usual_normalization(name: str, cases: Sequence[CaseStats], channel: int) -> str:
    """`ct` or `uptake` for a channel whose name or values are those of CT or PET, and otherwise `body`.

    A tumour's uptake differs tenfold between patients. The level of a scan's activity follows it, and that of its
    tissue does not.
    """
    if name.upper() in ("CT", "CTA", "CBCT"):
        return "ct"
    if name.upper().startswith("MR"):
        return "body"
    low, _, high = np.median([case.ranges[channel] for case in cases], axis=0)
    if PADDING_HU < low < AIR_HU and high < TISSUE_HU:
        return "ct"
    return "uptake" if "pet" in name_words(name) or _shows_uptake(cases, channel) else "body"


def _shows_uptake(cases: Sequence[CaseStats], channel: int) -> bool:
    """Whether most scans say that they are PET, or have hot spots as it does."""
    count = 0
    for case in cases:
        low, _, high = case.ranges[channel]
        is_pet = channel < len(case.kinds) and case.kinds[channel].modality == "PET"
        has_hot_spots = bool(case.profiles) and high - low > HOT_SPOT * (case.profiles[channel].tissue - low)
        count += is_pet or has_hot_spots
    return count > len(cases) / 2


def _scaling(kind: str, cases: Sequence[CaseStats], channel: int, ignore_label: int | None) -> dict[str, Any]:
    """The `clip`, `mean` and `std` that this kind of normalization needs."""
    lows, medians, highs = np.array([case.ranges[channel] for case in cases]).T
    profiles = [case.profiles[channel] for case in cases if case.profiles]
    labelled = [case for case in cases if set(case.centres) - {ignore_label} or not case.voxels]
    foreground = [case.foreground[channel] for case in labelled]
    if kind == "ct":
        has_masks = any(case.voxels for case in cases)
        return _ct_scaling(np.concatenate(foreground), (lows.min(), highs.max()), has_masks)
    if kind == "quantile":
        return {"mean": 0.5, "std": 0.25}
    if kind == "uptake":
        return {"mean": 0.4, "std": 0.5}
    if kind == "suv":
        # From the background and the labelled tissue alike, so that both ends of the scale count.
        values = np.log1p(np.concatenate([np.repeat(medians, QUANTILES), *foreground]).clip(0))
        return {"mean": round(values.mean(), 3), "std": round(values.std(), 3) or 1.0}
    if kind == "body" and profiles:
        mean, std = _mean_and_std([profile.scaled_moments for profile in profiles])
        return {"mean": round(mean, 1), "std": float(f"{std:.1g}")}  # so coarse that folds mostly share a cache
    if kind == "fixed" and profiles:
        lowest = min(profile.trough for profile in profiles)
        highest = max(profile.peak for profile in profiles)
        span = highest - lowest
        mean, std = _mean_and_std([profile.moments for profile in profiles])
        return {"clip": (lowest - span, highest + span), "mean": mean, "std": std}
    return {}


def _mean_and_std(moments: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """The mean and deviation of all scans together, from each one's mean and mean square."""
    mean, mean_square = np.mean(moments, axis=0)
    return float(mean), math.sqrt(max(mean_square - mean**2, 0)) or 1.0


def _ct_scaling(values: np.ndarray, whole_range: tuple[float, float], has_masks: bool) -> dict[str, Any]:
    """The window that holds 99% of the foreground's values, with their mean and deviation in it.

    Without masks the foreground is the scan. Its air stays in the window, but has no say in the rest.
    """
    floor = np.percentile(values, 0.5)
    if not has_masks and (values > BODY_HU).any():
        values = values[values > BODY_HU]
    clip = np.array([floor, np.percentile(values, 99.5)]).round(2)
    if clip[0] >= clip[1]:  # structures of one flat value would clip the whole scan to a constant
        clip = np.array(whole_range)
    values = values.clip(*clip)
    soft_share = np.mean(np.abs(values - SOFT_TISSUE_HU) < SOFT_TISSUE_REACH_HU)
    if has_masks and clip[1] > BONE_HU and soft_share > MIN_SOFT_SHARE:
        # Scaled by the bone's spread, the organs would differ by less than augmentation's noise.
        compress_bone(values)
        return {
            "clip": [min(clip[0], PURE_AIR_HU), clip[1]],  # The curve has room for air, so augmentation can blur it.
            "compresses_bone": True,
            "mean": round(values.mean(), 2),
            "std": round(values.std(), 2),
        }
    std = round(values.std(), 2) or max(clip[1] - clip[0], 1.0)
    return {"clip": clip.tolist(), "mean": round(values.mean(), 2), "std": std}
