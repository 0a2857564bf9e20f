"""The values that the data package hands out: cases, manifests, splits and volumes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Case:
    """One scan and what is known about it.

    Attributes:
        images: one file or DICOM folder, or one for each channel.
        mask: the label file of a segmentation case.
        class_name: the label of a classification case.
        split: `train`, `val` or `test`, where the user's manifest says so.
        row: the array's name and the index in it, for a case inside an `.npz`.
        segments: the mask value of each segment's name, in lower case, for a mask that names its segments.
    """

    id: str
    images: tuple[Path, ...]
    mask: Path | None = None
    class_name: str | None = None
    patient: str | None = None
    fold: int | None = None
    split: str | None = None
    row: tuple[str, int] | None = None
    segments: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class Split:
    """Sorted case ids. `test` cases are never trained on or validated with."""

    train: tuple[str, ...]
    val: tuple[str, ...]
    test: tuple[str, ...] = ()


@dataclass(frozen=True)
class Manifest:
    """A labelled data set, its cases sorted by id.

    Attributes:
        label_names: the name of each mask value or class number, where the manifest gives them.
        label_values: every mask value that the manifest declares, alone or in a region.
        regions: overlapping structures, each a name and its mask values, from the outermost inwards.
        modalities: each channel's name, such as `CT`, where the manifest gives them.
        folds: the manifest's own folds, if it lists any.
        problems: one sentence for each case that had to be left out. Training refuses a manifest that has any.
        warnings: one sentence for each thing that the user may have meant to count, and that does not.
        region_values: the mask value that is written for each region, where the manifest says.
    """

    source: Path
    task: str
    cases: tuple[Case, ...]
    label_names: Mapping[int, str] = field(default_factory=dict)
    label_values: tuple[int, ...] = ()
    regions: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    ignore_label: int | None = None
    modalities: tuple[str, ...] = ()
    folds: tuple[Split, ...] = ()
    problems: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    region_values: tuple[int, ...] = ()


@dataclass(frozen=True)
class Volume:
    """Voxels in their file's own axis order.

    Attributes:
        data: (channels, x, y, z). Finite float32 for an image; one channel of integers for a mask.
        affine: from voxel indices to RAS millimetres.
        oriented: whether the file says where left and right are.
        warnings: what was odd about the file, each a sentence that names it.
        forms: a NIfTI header's fields for its qform and sform, which results repeat.
        step: the scale factor of integers that were stored with one, or 0.
    """

    data: np.ndarray
    affine: np.ndarray
    oriented: bool = True
    warnings: tuple[str, ...] = ()
    forms: Mapping[str, np.ndarray] | None = None
    step: float = 0.0

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(np.linalg.norm(self.affine[:3, :3], axis=0).tolist())

    @property
    def voxel_mm3(self) -> float:
        """Less than the product of the spacings where a gantry tilt shears the grid."""
        return abs(float(np.linalg.det(self.affine[:3, :3])))
