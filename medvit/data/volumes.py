"""Reading a case's image from any supported format, and writing NIfTI."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np

from medvit.atomic import atomic_path
from medvit.data.case import Case, Volume
from medvit.data.dicom import dicom_files, read_dicom
from medvit.data.files import (
    FORMATS,
    ITK_SUFFIXES,
    NIBABEL_SUFFIXES,
    describe_missing,
    exists,
    is_dicom_file,
    volume_suffix,
)
from medvit.data.grids import check_shape, grid_difference, is_invertible, reorder_like
from medvit.data.itk import itk_files, read_itk
from medvit.data.nifti import nifti_files, read_nifti
from medvit.data.npz import open_array
from medvit.errors import MedvitError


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


def read_file(path: Path, dtype: type | None = None) -> Volume:
    """One file or DICOM folder, as `dtype` or else in a type that holds its values exactly."""
    for file in _files_of(path):
        if not exists(file):
            raise MedvitError(describe_missing(file) if file == path else f"{path} needs {file}, which is missing.")
    suffix = volume_suffix(path.name)
    try:
        if path.is_dir() or is_dicom_file(path):
            volume = read_dicom(path, dtype)
        elif suffix in NIBABEL_SUFFIXES:
            volume = read_nifti(path, dtype)
        elif suffix in ITK_SUFFIXES:
            volume = read_itk(path, dtype)
        else:
            raise MedvitError(f"{path} is not in a format that medvit reads: {FORMATS}.")
    except MedvitError:
        raise
    except (MemoryError, PermissionError) as error:
        raise MedvitError(f"{path} cannot be read: {error}.") from error
    except Exception as error:  # Each library has its own exceptions for a damaged file.
        reason = (str(error).strip().splitlines() or [type(error).__name__])[-1].rstrip(".")
        raise MedvitError(f"{path} is truncated or damaged ({reason}). Copy or export it again.") from error
    if not is_invertible(volume.affine):
        raise MedvitError(f"{path} has a singular affine: an axis has no length or direction. Repair its header.")
    return volume


def source_files(case: Case) -> list[Path]:
    """Every file whose change would alter the case's image or mask."""
    return [file for path in (*case.images, case.mask) if path for file in _files_of(path)]


def write_volume(
    path: Path,
    data: np.ndarray,
    affine: np.ndarray,
    oriented: bool = True,
    forms: Mapping[str, np.ndarray] | None = None,
) -> None:
    """Write (x, y, z) or (channels, x, y, z) as NIfTI in millimetres. One channel makes a 3D file.

    Without an orientation only the spacing is written, so that each reader guesses as it does for the scan. With a
    scan's `forms`, both its transforms are written, so that each reader prefers the one that it does for the scan.
    """
    if data.ndim == 4:
        data = data[0] if len(data) == 1 else np.moveaxis(data, 0, -1)
    if data.dtype in (np.bool_, np.float16):  # NIfTI has neither.
        data = data.astype(np.uint8 if data.dtype == np.bool_ else np.float32)
    if forms is not None:
        image = nibabel.Nifti1Image(data, None, dtype=data.dtype)
        for key, value in forms.items():
            image.header[key] = value
        image.header["pixdim"][4:], image.header["xyzt_units"] = 1, int(forms["xyzt_units"]) % 8  # no time axis
    # A MetaImage can give an origin without directions. ITK then takes the axes for LPS, and the origin must stay.
    elif oriented or ((np.diag(affine)[:2] < 0).all() and affine[:3, 3].any()):
        image = nibabel.Nifti1Image(data, affine, dtype=data.dtype)
        # Readers differ in which of the two they prefer.
        image.set_qform(affine, code="scanner")
        image.set_sform(affine, code="scanner")
    else:
        image = nibabel.Nifti1Image(data, None, dtype=data.dtype)
        image.header.set_zooms([*np.linalg.norm(affine[:3, :3], axis=0), 1][: data.ndim])
    if image.header["xyzt_units"] not in (1, 3):  # metres and microns
        image.header.set_xyzt_units("mm")
    with atomic_path(path) as partial:
        nibabel.save(image, partial)


def _files_of(path: Path) -> list[Path]:
    if not exists(path):
        return [path]
    if path.is_dir():
        return dicom_files(path)
    try:
        return itk_files(path) if volume_suffix(path.name) in ITK_SUFFIXES else nifti_files(path)
    except OSError as error:
        raise MedvitError(f"{path} cannot be read: {error.strerror}.") from error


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
