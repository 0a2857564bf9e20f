"""Classes, spacing and patch size for segmentation."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from medvit.data.case import Manifest
from medvit.data.mirroring import mirror_pairs, safe_mirror_axes
from medvit.data.planner import ROI_LENGTH, Wishes, kept_extent, size_steps, typical_spacing
from medvit.data.survey import Facts
from medvit.errors import MedvitError

MAX_BODY_SHARE = 0.8  # of a scan; cropping to a larger body gains too little
MIN_VOXELS_ACROSS = 4  # the thinnest structure, where the budget coarsens the spacing


def plan_segmentation(
    manifest: Manifest, cases: Sequence[Facts], facts: Mapping[str, Facts], wishes: Wishes, crop: bool | None
) -> dict[str, Any]:
    """`cases` are those for training. Only the list of classes looks at all the `facts`."""
    labels = _mask_labels(manifest, facts, cases)
    crop = crop_pays(cases) if crop is None else crop
    spacing = typical_spacing(cases, wishes)
    if wishes.spacing is None:
        spacing = _affordable_spacing(spacing, cases, crop, wishes)
    spacing, roi_size = patch_grid(np.array([kept_extent(case, False) for case in cases]), spacing, wishes)
    named = dict(zip(labels["label_values"][1:], labels["classes"][1:], strict=True))
    axes, pairs = wishes.mirror_axes, [] if manifest.regions else mirror_pairs(cases, named)
    if axes is None:
        axes = [0] if pairs else safe_mirror_axes(cases, [*labels["classes"], *manifest.regions], [None])
    mirrors = {"mirror_axes": axes, "mirror_pairs": pairs if 0 in axes else []}
    return {"spacing": spacing, "roi_size": roi_size, "crop": crop, **mirrors, **labels}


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


def crop_pays(cases: Sequence[Facts]) -> bool:
    """Not where any training label lies outside the body, as one that is drawn in the air around it does."""
    share = np.mean([math.prod(case.body or case.shape) / math.prod(case.shape) for case in cases])
    return bool(share < MAX_BODY_SHARE) and not any(case.outside_body for case in cases)


def _affordable_spacing(spacing: np.ndarray, cases: Sequence[Facts], crop: bool, wishes: Wishes) -> np.ndarray:
    """Coarser, the finest axes first, until the budget affords it or a structure would get too thin."""
    volume = np.median([kept_extent(case, crop).prod() for case in cases])
    values = {value for case in cases for value in case.thickness_mm}
    sides = [np.median([case.thickness_mm[v] for case in cases if v in case.thickness_mm]) for v in values]
    thinnest, least = min(sides, default=0), spacing.min()

    def is_dear(mm: float) -> bool:
        return volume / np.maximum(spacing, mm).prod() > wishes.scan_voxels or thinnest / mm > wishes.structure_voxels

    # In steps, so that runs with nearly the same budget share a plan and a cache.
    while is_dear(least) and least * 2 ** (1 / 3) <= thinnest / MIN_VOXELS_ACROSS:
        least *= 2 ** (1 / 3)
    return np.maximum(spacing, least)


def patch_grid(extents: np.ndarray, spacing: np.ndarray, wishes: Wishes) -> tuple[np.ndarray, list[int]]:
    """A patch of up to 96³ voxels that is near a cube in millimetres, and no larger than the median scan."""
    if wishes.roi_size is not None:
        return spacing, list(wishes.roi_size)
    shape = np.median(extents, axis=0) / spacing
    size = np.minimum(shape, ROI_LENGTH)
    if spacing.max() >= 2 * spacing.min():
        sizes = [np.minimum(shape, side / spacing) for side in np.geomspace(spacing.min(), extents.max(), 400)]
        size = [each for each in sizes if each.prod() <= ROI_LENGTH**3 and each.max() <= 2 * ROI_LENGTH][-1]
    multiple = size_steps(size, spacing, wishes)
    steps = np.maximum(np.round(size / multiple), 1)
    if steps.max() == 1:  # a norm needs more than one voxel on the network's coarsest grid
        steps[size.argmax()] = 2
    return spacing, (steps * multiple).astype(int).tolist()
