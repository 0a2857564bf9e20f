"""DICOM series: one folder of slices, ordered by their positions."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from medvit.data.case import Volume
from medvit.data.files import entries, is_dicom_file
from medvit.data.grids import TOLERANCE_VOXELS, check_shape
from medvit.data.itk import affine_of, read_header, read_voxels
from medvit.errors import MedvitError, abridge

_SERIES_UID, _SERIES_NAME, _POSITION, _ORIENTATION = "0020|000e", "0008|103e", "0020|0032", "0020|0037"


def dicom_files(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if is_dicom_file(path)]


def read_dicom(path: Path, dtype: type | None) -> Volume:
    """A folder with one file for each slice."""
    files = dicom_files(path) if path.is_dir() else [path]
    if not files:
        raise MedvitError(f"{path} is a folder without DICOM files. Give a volume file or the folder of one series.")
    readers = []
    for file in files:
        with _naming(file):
            readers.append(read_header(file, "GDCMImageIO"))
        # ITK takes the frames to be evenly spaced and in order, and does not show their own positions.
        if readers[-1].GetSize()[2] > 1:
            raise MedvitError(
                f"{file} is a multi-frame DICOM file, whose slice order and gaps medvit cannot check. "
                "Convert it to NIfTI with dcm2niix."
            )
    if len(readers) == 1:
        raise MedvitError(f"{files[0]} is a single DICOM slice. Give the folder that holds the whole series.")
    _check_one_stack(path, readers)
    x, y, z, channels = check_shape(path, (*readers[0].GetSize()[:2], len(readers), readers[0].GetNumberOfComponents()))
    order, affine, warnings = _stack_geometry(path, np.array([affine_of(reader) for reader in readers]))
    # Each slice has its own scale factor, so the first one's type may not hold the others.
    data: np.ndarray = np.empty((channels, z, y, x), dtype or np.float32).transpose(0, 3, 2, 1)
    for depth, index in enumerate(order):
        with _naming(files[index]):
            data[..., depth : depth + 1] = read_voxels(readers[index], dtype)
        readers[index] = None  # A reader keeps its slice's buffers.
    return Volume(data, affine, warnings=warnings)


@contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise MedvitError(f"{file} is damaged, or is a DICOM file without an image. Replace or remove it.") from error


def _tag(reader: Any, key: str) -> str:
    return reader.GetMetaData(key).encode(errors="replace").decode().strip() if reader.HasMetaDataKey(key) else ""


def _check_one_stack(folder: Path, readers: list[Any]) -> None:
    series = Counter(_tag(reader, _SERIES_UID) for reader in readers)
    if len(series) > 1:
        names = {_tag(reader, _SERIES_UID): _tag(reader, _SERIES_NAME) for reader in readers}
        found = abridge([f"{names[uid] or uid} ({count} files)" for uid, count in series.items()])
        raise MedvitError(f"{folder} holds {len(series)} DICOM series: {found}. Put each in a folder of its own.")
    first = readers[0]
    plane = affine_of(first)[:3, :2]
    for reader in readers:
        name = Path(reader.GetFileName()).name
        if not (_tag(reader, _POSITION) and _tag(reader, _ORIENTATION)):
            raise MedvitError(f"{folder}: {name} has no position or orientation, so the slices cannot be ordered.")
        if reader.GetSize() != first.GetSize() or not np.allclose(affine_of(reader)[:3, :2], plane, atol=1e-3):
            raise MedvitError(
                f"{folder}: {name} and {Path(first.GetFileName()).name} differ in size, spacing or direction. "
                "Remove localisers and other slices that are not part of the volume."
            )


def _stack_geometry(folder: Path, affines: np.ndarray) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """The order of the slices, the volume's affine, and any warning."""
    normal = np.cross(affines[0, :3, 0], affines[0, :3, 1])
    normal /= np.linalg.norm(normal)
    order = np.argsort(affines[:, :3, 3] @ normal)
    positions = affines[order, :3, 3]
    gaps_mm = np.diff(positions @ normal)
    if gaps_mm.min() < 1e-3:
        raise MedvitError(
            f"{folder} has several slices at one position: copies, echoes or time points. Keep one volume in a folder."
        )
    affine = affines[order[0]].copy()
    affine[:3, 2] = (positions[-1] - positions[0]) / len(gaps_mm)
    step_mm = np.linalg.norm(affine[:3, 2])
    even = np.linspace(positions[0], positions[-1], len(positions))
    if np.linalg.norm(positions - even, axis=1).max() > TOLERANCE_VOXELS * step_mm:
        raise MedvitError(
            f"{folder} has uneven gaps between its slices, from {gaps_mm.min():.2f} to {gaps_mm.max():.2f} mm. "
            "Add the missing slices, or resample the series to an even grid."
        )
    tilt = np.degrees(np.arccos(min(affine[:3, 2] @ normal / step_mm, 1)))
    warning = f"{folder} has a gantry tilt of {tilt:.1f} degrees, which its affine keeps as a shear."
    return order, affine, (warning,) if tilt > 0.5 else ()
