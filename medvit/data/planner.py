"""Makes a plan from the training cases."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import ValidationError

from medvit.data.body import AIR_HU
from medvit.data.case import Manifest, Split
from medvit.data.mirroring import mirror_pairs, safe_mirror_axes
from medvit.data.plan import Channel, Plan
from medvit.data.survey import Facts
from medvit.errors import MedvitError, abridge, check_choice, describe_invalid
from medvit.networks.factory import MAX_HALVINGS
from medvit.networks.grids import halvings, product

ROI_LENGTH = 96
THICK = 3  # an axis this many times coarser than the finest counts as thick slices
TISSUE_HU = 8000  # the most
MAX_BODY_SHARE = 0.8  # of a scan; cropping to a larger body gains too little
MIN_VOXELS_ACROSS = 4  # the thinnest structure, where the budget coarsens the spacing


@dataclass(frozen=True)
class Wishes:
    """What the user has fixed. None leaves it to the planner.

    Attributes:
        positive_class: which of two classes comes second, and so is the one that scores call positive.
        size_multiple: what the network needs each axis to be a multiple of, given the longest.
        follows_strides: whether that need shrinks along an axis that is halved less often.
        scan_voxels: the most that the budget affords for one scan. The spacing is coarsened towards that.
    """

    spacing: Sequence[float] | None = None
    roi_size: Sequence[int] | None = None
    normalization: Sequence[str] | None = None
    mirror_axes: Sequence[int] | None = None
    positive_class: str | None = None
    size_multiple: Callable[[int], Sequence[int]] = lambda longest: (8, 8, 8)
    follows_strides: bool = True
    crop: bool | None = None
    scan_voxels: float = math.inf


def make_plan(manifest: Manifest, split: Split, facts: Mapping[str, Facts], wishes: Wishes) -> Plan:
    """Statistics come from the training cases alone. Only the list of classes looks at the others."""
    by_id = {case.id: case for case in manifest.cases}
    cases = [facts[name] for name in split.train]
    classes = [by_id[name].class_name for name in split.train]
    spacings = np.array([case.spacing for case in cases])
    extents = spacings * [case.shape for case in cases]
    segments = manifest.task == "segmentation"
    labels = _mask_labels(manifest, facts, cases) if segments else _class_labels(manifest, classes, wishes)
    crop = segments and (_crop_pays(cases) if wishes.crop is None else wishes.crop)
    spacing = np.array(wishes.spacing or _typical_spacing(spacings))
    if segments and wishes.spacing is None:
        spacing = _affordable_spacing(spacing, cases, crop, wishes.scan_voxels)
    spacing, roi_size = (_patch_grid if segments else _whole_grid)(extents, spacing, wishes)
    named = dict(zip(labels.get("label_values", [])[1:], labels["classes"][1:], strict=False))
    mirror_axes, pairs = wishes.mirror_axes, [] if manifest.regions else mirror_pairs(cases, named)
    if mirror_axes is None:
        mirror_axes = [0] if pairs else safe_mirror_axes(cases, [*labels["classes"], *manifest.regions], classes)
    try:
        return Plan.model_validate(
            {
                "task": manifest.task,
                "spacing": spacing.round(5).tolist(),
                "roi_size": roi_size,
                "strides": halvings(roi_size, spacing.tolist(), MAX_HALVINGS),
                "mirror_axes": mirror_axes,
                "channels": _channels(cases, manifest, wishes.normalization),
                "seen_spacing": (spacings.min(0).tolist(), spacings.max(0).tolist()),
                "oriented": all(case.oriented for case in cases),
                "seen_extent": (extents.min(0).tolist(), extents.max(0).tolist()),
                "crop": crop,
                "mirror_pairs": pairs if 0 in mirror_axes else [],
                **labels,
            }
        )
    except ValidationError as error:
        raise MedvitError(" ".join(describe_invalid(error, Plan.model_fields))) from None


def _mask_labels(manifest: Manifest, facts: Mapping[str, Facts], training: Sequence[Facts]) -> dict[str, Any]:
    if not {value for case in training for value in case.centres} - {manifest.ignore_label}:
        raise MedvitError(f"Every training mask in {manifest.source} is empty. There is nothing to learn.")
    found = {value for case in facts.values() for value in case.voxels}
    if manifest.region_values:  # a data set may declare a value that no mask happens to hold
        found |= {value for members in manifest.regions.values() for value in members}
    values = [0, *sorted(found - {0, manifest.ignore_label})]
    names = [manifest.label_names.get(value, f"label {value}" if value else "background") for value in values]
    counts = Counter(names)
    return {
        "classes": [n if counts[n] == 1 else f"{n} {value}" for n, value in zip(names, values, strict=True)],
        "label_values": values,
        "regions": {name: list(members) for name, members in manifest.regions.items()},
        "region_values": list(manifest.region_values),
        "ignore_label": manifest.ignore_label,
    }


def _class_labels(manifest: Manifest, training: Sequence[str | None], wishes: Wishes) -> dict[str, Any]:
    def natural(name: str) -> list[Any]:
        return [int(part) if i % 2 else part.casefold() for i, part in enumerate(re.split(r"(\d+)", name))]

    names = sorted(sorted({str(case.class_name) for case in manifest.cases}), key=natural)
    if numbers := {name.casefold(): value for value, name in manifest.label_names.items()}:
        # A class that the manifest left unnamed goes by its number.
        numbers = {name: int(name) for name in names if re.fullmatch(r"-?[0-9]{1,9}", name)} | numbers
        names.sort(key=lambda name: numbers.get(name.casefold(), math.inf))
    if len(names) < 2:
        raise MedvitError(f"Every case in {manifest.source} has the class {names[0]!r}. Two classes are the least.")
    if missing := sorted(set(names) - set(training)):
        raise MedvitError(f"No training case has the class {abridge(missing)}. Add cases, or leave that class out.")
    if wishes.positive_class is not None:
        if len(names) > 2:
            raise MedvitError(
                f"positive_class needs two classes, and {manifest.source} has {len(names)}. Leave it out."
            )
        check_choice("positive_class", wishes.positive_class, names)
        names.sort(key=lambda name: name == wishes.positive_class)
    return {"classes": names}


def _typical_spacing(spacings: np.ndarray) -> list[float]:
    """The median. Along a thick axis the 10th percentile, so that the finer scans keep their slices."""
    median = np.median(spacings, axis=0)
    return np.where(median > THICK * median.min(), np.percentile(spacings, 10, axis=0), median).tolist()


def _crop_pays(cases: Sequence[Facts]) -> bool:
    """Not where any training label lies outside the body, as one that is drawn in the air around it does."""
    share = np.mean([math.prod(case.body or case.shape) / math.prod(case.shape) for case in cases])
    return bool(share < MAX_BODY_SHARE) and not any(case.outside_body for case in cases)


def kept_extent(case: Facts, crop: bool) -> np.ndarray:
    """In mm, of the part of a scan that the network sees."""
    return np.multiply(case.spacing, (crop and case.body) or case.shape)


def _affordable_spacing(spacing: np.ndarray, cases: Sequence[Facts], crop: bool, most: float) -> np.ndarray:
    """Coarser, the finest axes first, until a scan has at most `most` voxels or a structure would get too thin."""
    volume = np.median([kept_extent(case, crop).prod() for case in cases])
    values = {value for case in cases for value in case.thickness_mm}
    sides = [np.median([case.thickness_mm[v] for case in cases if v in case.thickness_mm]) for v in values]
    limit, least = min(sides, default=0) / MIN_VOXELS_ACROSS, spacing.min()
    # In steps, so that runs with nearly the same budget share a plan and a cache.
    while volume / np.maximum(spacing, least).prod() > most and least * 2 ** (1 / 3) <= limit:
        least *= 2 ** (1 / 3)
    return np.maximum(spacing, least)


def _multiples(size: np.ndarray, spacing: np.ndarray, wishes: Wishes) -> np.ndarray:
    multiple = np.array(wishes.size_multiple(int(size.max())))
    if not wishes.follows_strides:
        return multiple
    # A thick axis skips the first halvings, so it can come in smaller steps.
    skipped = product(halvings([1024] * 3, spacing.tolist(), int(np.log2(multiple.max()))), 3)
    return np.minimum(multiple, np.maximum(skipped, 2))


def _patch_grid(extents: np.ndarray, spacing: np.ndarray, wishes: Wishes) -> tuple[np.ndarray, list[int]]:
    """A patch of up to 96³ voxels that is near a cube in millimetres, and no larger than the median scan."""
    if wishes.roi_size is not None:
        return spacing, list(wishes.roi_size)
    shape = np.median(extents, axis=0) / spacing
    size = np.minimum(shape, ROI_LENGTH)
    if spacing.max() >= 2 * spacing.min():
        sizes = [np.minimum(shape, side / spacing) for side in np.geomspace(spacing.min(), extents.max(), 400)]
        size = [each for each in sizes if each.prod() <= ROI_LENGTH**3 and each.max() <= 2 * ROI_LENGTH][-1]
    multiple = _multiples(size, spacing, wishes)
    steps = np.maximum(np.round(size / multiple), 1)
    if steps.max() == 1:  # a norm needs more than one voxel on the network's coarsest grid
        steps[size.argmax()] = 2
    return spacing, (steps * multiple).astype(int).tolist()


def _whole_grid(extents: np.ndarray, spacing: np.ndarray, wishes: Wishes) -> tuple[np.ndarray, list[int]]:
    """A grid that holds nearly every scan whole at one spacing. The few larger ones are shrunk to fit."""
    extent = np.percentile(extents, 95, axis=0)
    if wishes.roi_size is not None:
        roi_size = np.array(wishes.roi_size)
    else:
        size = np.minimum(np.round(extent / spacing), ROI_LENGTH)
        multiple = _multiples(size, np.maximum(spacing, extent / size), wishes)
        roi_size = (np.ceil(size / multiple) * multiple).astype(int)
    return spacing if wishes.spacing else np.maximum(spacing, extent / roi_size), roi_size.tolist()


def _channels(cases: Sequence[Facts], manifest: Manifest, wished: Sequence[str] | None) -> list[Channel]:
    ranges = np.array([case.ranges for case in cases])
    count = ranges.shape[1]
    kinds = list(wished or [""])
    kinds *= count if len(kinds) == 1 else 1
    if len(kinds) != count:
        raise MedvitError(f"normalization has {len(kinds)} entries and the scans have {count} channel(s). Match them.")
    labelled = [case for case in cases if set(case.centres) - {manifest.ignore_label} or not case.voxels]
    channels = []
    for i, kind in enumerate(kinds):
        name = manifest.modalities[i] if i < len(manifest.modalities) else f"channel {i}"
        low, high = ranges[:, i, 0], ranges[:, i, 2]
        hounsfield = -4100 < np.median(low) < AIR_HU and np.median(high) < TISSUE_HU
        named = name.upper() in ("CT", "CTA", "CBCT")
        kind = kind or ("ct" if named or (hounsfield and not name.upper().startswith("MR")) else "zscore")
        entry: dict[str, Any] = {"seen_low": (low.min(), low.max()), "seen_high": (high.min(), high.max())}
        if kind == "ct":
            values = np.concatenate([case.foreground[i] for case in labelled])
            clip = np.percentile(values, [0.5, 99.5]).round(2)
            # Structures of one flat value would clip the whole scan to a constant.
            clip = clip if clip[0] < clip[1] else np.array([low.min(), high.max()])
            values = values.clip(*clip)
            spread = round(values.std(), 2) or max(clip[1] - clip[0], 1.0)
            entry |= {"clip": clip.tolist(), "mean": round(values.mean(), 2), "std": spread}
        channels.append(Channel.model_validate({"name": name, "normalization": kind, **entry}))
    return channels
