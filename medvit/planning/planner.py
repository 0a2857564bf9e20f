"""What every task's plan shares: spacing, sizes, strides and intensities, from the training cases alone."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import ValidationError

from medvit.datasets.case import Manifest
from medvit.errors import MedvitError, describe_invalid
from medvit.networks.grids import MAX_HALVINGS, halvings, product
from medvit.planning.channels import plan_channels
from medvit.planning.plan import PlanT
from medvit.volumes.survey import CaseStats

ROI_LENGTH = 96
MIN_VOXELS_ACROSS = 4  # the thinnest structure, where the budget coarsens the spacing
THICK = 3  # an axis this many times coarser than the finest counts as thick slices


@dataclass(frozen=True)
class PlanOverrides:
    """What the user has fixed. None leaves it to the planner.

    Attributes:
        size_multiple: what the network needs each axis to be a multiple of, given the longest.
        follows_strides: whether that need shrinks along an axis that is halved less often.
        any_contrast: whether the model is to work on sequences and modalities that it never saw.
        scan_voxels: the most that the budget affords for one scan. The spacing is coarsened towards that.
        structure_voxels: likewise, the most that it affords across the thinnest structure.
        least_across: the fewest voxels across an organ that a coarser spacing may leave. All else keeps the default.
        context_voxels: the most for a coarse view of the whole scan. 0 plans for patches without one.
    """

    spacing: Sequence[float] | None = None
    roi_size: Sequence[int] | None = None
    normalization: Sequence[str] | None = None
    mirror_axes: Sequence[int] | None = None
    size_multiple: Callable[[int], Sequence[int]] = lambda longest: (8, 8, 8)
    follows_strides: bool = True
    any_contrast: bool = False
    scan_voxels: float = math.inf
    structure_voxels: float = math.inf
    least_across: float = MIN_VOXELS_ACROSS
    context_voxels: float = 0


def assemble_plan(
    plan_type: type[PlanT],
    manifest: Manifest,
    cases: Sequence[CaseStats],
    overrides: PlanOverrides,
    *,
    in_units: Collection[int] = (),
    **decided: Any,
) -> PlanT:
    """Complete what a task has decided with the strides, the channels, and what the training `cases` were like.

    Args:
        in_units: the channels whose brightness is to be learnt, so that no value may be rescaled or clipped away.
        decided: the plan's `task`, `spacing`, `roi_size`, `mirror_axes` and outputs.
    """
    spacings = np.array([case.spacing for case in cases])
    extents = np.array([kept_extent(case, False) for case in cases])
    shared = {
        "spacing": np.round(decided["spacing"], 5).tolist(),
        "strides": halvings(decided["roi_size"], list(decided["spacing"]), MAX_HALVINGS),
        "channels": plan_channels(cases, manifest, overrides.normalization, in_units, overrides.any_contrast),
        "any_contrast": overrides.any_contrast,
        "seen_spacing": (spacings.min(0).tolist(), spacings.max(0).tolist()),
        "seen_extent": (extents.min(0).tolist(), extents.max(0).tolist()),
        "oriented": all(case.oriented for case in cases),
    }
    try:
        return plan_type.model_validate(decided | shared)
    except ValidationError as error:
        raise MedvitError(" ".join(describe_invalid(error, plan_type.model_fields))) from None


def typical_spacing(cases: Sequence[CaseStats], overrides: PlanOverrides) -> np.ndarray:
    """The median spacing. Along a thick axis it is the 10th percentile, so that the finer scans keep their slices."""
    spacings = np.array([case.spacing for case in cases])
    median = np.median(spacings, axis=0)
    typical = np.where(median > THICK * median.min(), np.percentile(spacings, 10, axis=0), median)
    return np.array(overrides.spacing or typical)


def kept_extent(case: CaseStats, crop: bool) -> np.ndarray:
    """The size in mm of the part of a scan that the network sees."""
    return np.multiply(case.spacing, case.body if crop and case.body else case.shape)


def size_steps(size: np.ndarray, spacing: np.ndarray, overrides: PlanOverrides) -> np.ndarray:
    """What each axis of an input of about this size must be a multiple of."""
    multiple = np.array(overrides.size_multiple(int(size.max())))
    if not overrides.follows_strides:
        return multiple
    # A thick axis skips the first halvings, so it can come in smaller steps.
    skipped = product(halvings([1024] * 3, spacing.tolist(), int(np.log2(multiple.max()))), 3)
    return np.minimum(multiple, np.maximum(skipped, 2))
