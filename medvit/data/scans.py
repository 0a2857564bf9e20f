"""A case's image, from its file or files."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from medvit.data.case import Case
from medvit.errors import MedvitError
from medvit.io.geometry import check_shape, grid_difference, reorder_like
from medvit.io.npz import open_array
from medvit.io.paths import is_dicom_file
from medvit.io.volumes import files_of, read_file
from medvit.io.voxels import Volume


def read_image(case: Case) -> Volume:
    """All channels of a case as finite float32, on the grid and in the axis order of its first file."""
    path = case.images[0]
    first = _make_finite(_read_row(path, *case.row) if case.row else read_file(path, np.float32), path)
    if len(case.images) == 1:
        return first
    check_shape(path, (*first.data.shape[1:], len(case.images)))
    data = np.empty((len(case.images), *first.data.shape[:0:-1]), np.float32).transpose(0, 3, 2, 1)
    warnings: list[str] = []
    for index, other in enumerate(case.images):
        channel = reorder_like(_make_finite(read_file(other, np.float32), other), first, other) if index else first
        if len(channel.data) > 1:
            raise MedvitError(f"{other} holds {len(channel.data)} channels, but each file of {case.id} must hold one.")
        if difference := grid_difference(channel, first):
            raise MedvitError(f"{other} is on another grid than {path.name} ({difference}). Resample it to that grid.")
        data[index] = channel.data[0]
        warnings += channel.warnings
        first = replace(first, data=data[:1])  # Frees the first file's own copy.
    return Volume(data, first.affine, first.oriented, tuple(warnings), first.forms)


def dicom_source(case: Case) -> list[Path]:
    """The files of the case's first channel, if that is DICOM."""
    path = case.images[0]
    if case.series:
        return list(case.series[0])
    return files_of(path) if path.is_dir() or is_dicom_file(path) else []


def source_files(case: Case) -> list[Path]:
    """Every file whose change would alter the case's image or mask."""
    return [file for path in (*case.images, case.mask, case.region) if path for file in files_of(path)]


def _read_row(path: Path, name: str, index: int) -> Volume:
    row = open_array(path, name)[index]
    if row.dtype.kind not in "biuf":
        raise MedvitError(f"{path}: {name} holds {row.dtype}, not real numbers.")
    data = np.moveaxis(row.reshape(check_shape(path, row.shape)), -1, 0)
    return Volume(np.array(data, np.float32), np.eye(4), oriented=False)


def _make_finite(volume: Volume, path: Path) -> Volume:
    """Replace NaN, in place, with its channel's lowest value: the background of CT and MR alike."""
    count = 0
    for channel in volume.data:
        if np.isfinite(channel.min()) and np.isfinite(channel.max()):
            continue
        finite = np.isfinite(channel)
        if not finite.any():
            raise MedvitError(f"{path} has a channel in which every voxel is NaN or infinite.")
        count += finite.size - int(np.count_nonzero(finite))
        low, high = channel.min(where=finite, initial=np.inf), channel.max(where=finite, initial=-np.inf)
        np.fmin(np.fmax(channel, low, out=channel), high, out=channel)
    warning = f"{path} has {count} NaN or infinite voxels; they are replaced with its lowest or highest value."
    return replace(volume, warnings=(*volume.warnings, warning)) if count else volume
