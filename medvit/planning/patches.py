"""Planning for tasks that train on patches: the classes in the masks, the crop, the spacing and the patch size."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from medvit.datasets.case import Manifest
from medvit.errors import MedvitError
from medvit.networks.grids import halvings
from medvit.planning.context import context_window, median_shape
from medvit.planning.mirroring import mirror_pairs, safe_mirror_axes
from medvit.planning.planner import (
    MIN_VOXELS_ACROSS,
    ROI_LENGTH,
    PlanOverrides,
    kept_extent,
    size_steps,
    typical_spacing,
)
from medvit.volumes.organs import single_organs
from medvit.volumes.survey import CaseStats

MAX_BODY_SHARE = 0.8  # of a scan; cropping to a larger body gains too little
MAX_BORDERED_SHARE = 0.25  # of the training scans; with more, the network learns what padding is


def plan_masks(
    manifest: Manifest,
    cases: Sequence[CaseStats],
    stats: Mapping[str, CaseStats],
    overrides: PlanOverrides,
    crop: bool | None,
) -> dict[str, Any]:
    """The plan's grid, classes and mirrors, for labels that are masks.

    Args:
        cases: the training cases. Only the list of classes looks at all the `stats`.
        crop: None leaves it to the training cases.
    """
    if not {value for case in cases for value in case.centres} - {manifest.ignore_label}:
        raise MedvitError(f"Every training mask in {manifest.source} is empty. There is nothing to learn.")
    values, classes = _mask_classes(manifest, stats)
    if crop is None:
        crop = crop_pays(cases)
    trim_border = not crop and sum(case.has_border for case in cases) <= MAX_BORDERED_SHARE * len(cases)
    spacing = typical_spacing(cases, overrides)
    names = dict(zip(values[1:], classes[1:], strict=True))
    if overrides.spacing is None:
        spacing = _affordable_spacing(spacing, cases, crop, overrides, single_organs(cases, names))
    pairs = [] if manifest.regions else mirror_pairs(cases, names)
    axes = overrides.mirror_axes
    if axes is None:
        axes = [0] if pairs else safe_mirror_axes(cases, [*classes, *manifest.regions], [None])
    if overrides.context_voxels:
        roi_size, context_halvings = context_window(median_shape(cases, spacing, crop), spacing, overrides)
    else:
        roi_size = patch_size(cases, spacing, overrides)
        context_halvings = 0
    return {
        "spacing": spacing,
        "roi_size": roi_size,
        "context_halvings": context_halvings,
        "crop": crop,
        "trim_border": trim_border,
        "air_padding": True,
        "mirror_axes": axes,
        "mirror_pairs": pairs if 0 in axes else [],
        "classes": classes,
        "label_values": values,
        "ignore_label": manifest.ignore_label,
    }


def _mask_classes(manifest: Manifest, stats: Mapping[str, CaseStats]) -> tuple[list[int], list[str]]:
    """The mask values, starting with the background's, and a different name for each."""
    present = {value for case in stats.values() for value in case.voxels}
    if manifest.region_values:  # a data set may declare a value that no mask happens to hold
        present |= {value for members in manifest.regions.values() for value in members}
    values = [0, *sorted(present - {0, manifest.ignore_label})]
    names = {value: manifest.label_names.get(value, f"label {value}" if value else "background") for value in values}
    counts = Counter(names.values())
    return values, [name if counts[name] == 1 else f"{name} {value}" for value, name in names.items()]


def crop_pays(cases: Sequence[CaseStats]) -> bool:
    """Whether cropping to the body saves enough, and loses no training label that is drawn in the air around it."""
    share = np.mean([math.prod(case.body or case.shape) / math.prod(case.shape) for case in cases])
    return bool(share < MAX_BODY_SHARE) and not any(case.outside_body for case in cases)


def _affordable_spacing(
    spacing: np.ndarray, cases: Sequence[CaseStats], crop: bool, overrides: PlanOverrides, organs: Sequence[int]
) -> np.ndarray:
    """The spacing, coarsened from its finest axes until the budget affords it or a structure would get too thin."""
    volume = np.median([kept_extent(case, crop).prod() for case in cases])
    values = {value for case in cases for value in case.thickness_mm}
    sides = {v: np.median([case.thickness_mm[v] for case in cases if v in case.thickness_mm]) for v in values}
    thinnest = min(sides.values(), default=0)
    widest = [side / (overrides.least_across if v in organs else MIN_VOXELS_ACROSS) for v, side in sides.items()]
    finest_mm = spacing.min()

    def is_expensive(mm: float) -> bool:
        coarser = np.maximum(spacing, mm)
        voxels = volume / coarser.prod()
        if overrides.context_voxels:  # such a network's cost is that of its first halving's cells
            voxels *= 8 / math.prod(halvings([ROI_LENGTH] * 3, coarser.tolist(), 1)[0])
        return voxels > overrides.scan_voxels or thinnest / mm > overrides.structure_voxels

    # In steps, so that runs with nearly the same budget share a plan and a cache.
    while is_expensive(finest_mm) and finest_mm * 2 ** (1 / 3) <= min(widest, default=0):
        finest_mm *= 2 ** (1 / 3)
    return np.maximum(spacing, finest_mm)


def patch_size(cases: Sequence[CaseStats], spacing: np.ndarray, overrides: PlanOverrides) -> list[int]:
    """A patch of up to 96³ voxels that is near a cube in millimetres, and no larger than the median scan."""
    if overrides.roi_size is not None:
        return list(overrides.roi_size)
    extents = np.array([kept_extent(case, False) for case in cases])
    shape = np.median(extents, axis=0) / spacing
    size = np.minimum(shape, ROI_LENGTH)
    if spacing.max() >= 2 * spacing.min():
        cubes = [np.minimum(shape, side_mm / spacing) for side_mm in np.geomspace(spacing.min(), extents.max(), 400)]
        size = [cube for cube in cubes if cube.prod() <= ROI_LENGTH**3 and cube.max() <= 2 * ROI_LENGTH][-1]
    multiple = size_steps(size, spacing, overrides)
    steps = np.maximum(np.round(size / multiple), 1)
    if steps.max() == 1:  # a norm needs more than one voxel on the network's coarsest grid
        steps[size.argmax()] = 2
    return (steps * multiple).astype(int).tolist()
