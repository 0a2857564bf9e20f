"""Reading a label file onto its image's grid."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from medvit.data.case import Case, Volume
from medvit.data.grids import grid_difference, reorder_like
from medvit.data.volumes import read_file
from medvit.errors import MedvitError, check_choice

LABEL_GRIDS = ("strict", "resample")
# Whole numbers that were stored with a scale factor come back slightly off.
_ROUNDING = 0.01


def read_mask(case: Case, image: Volume, label_grid: str = "strict") -> Volume:
    """The user's own label values, (1, x, y, z) on the image's grid, in the smallest integer type that holds them."""
    check_choice("label_grid", label_grid, LABEL_GRIDS)
    path = case.mask
    if path is None:
        raise MedvitError(f"{case.id} has no label file.")
    mask = read_file(path)
    if len(mask.data) > 1:
        raise MedvitError(f"{path} has {len(mask.data)} channels. Save it as one volume with a value for each class.")
    mask = reorder_like(replace(mask, data=_as_integers(mask.data, path)), image, path)
    data, warnings = mask.data, mask.warnings
    if difference := grid_difference(mask, image):
        problem = f"{path} is on another grid than its image ({difference})"
        if label_grid == "strict":
            raise MedvitError(f"{problem}. Set label_grid: resample if both are in the same space.")
        if not _resample(replace(mask, data=np.ones(data.shape, np.uint8)), image).any():
            raise MedvitError(f"{problem}, and the two do not overlap. Check that the label belongs to this image.")
        data = _resample(mask, image)
        if mask.data.any() and not data.any():
            warnings += (f"{path} has no labelled voxel left on its image's grid.",)
    # torch cannot take the negative strides of a flipped view.
    return Volume(data.copy("K") if min(data.strides) < 0 else data, image.affine, image.oriented, warnings)


def label_type(low: int, high: int) -> type:
    """The smallest integer type for these values that both torch and common viewers handle."""
    fits = (kind for kind in (np.uint8, np.int16, np.int32) if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max)
    return next(fits, np.int64)


def _as_integers(data: np.ndarray, path: Path) -> np.ndarray:
    if data.dtype.kind == "f":
        for plane in np.moveaxis(data, -1, 0):
            if not np.isfinite(plane).all():
                raise MedvitError(f"{path} holds NaN or infinite values. Labels must be whole numbers.")
            whole = np.rint(plane)
            if (fractional := np.abs(plane - whole) > _ROUNDING).any():
                raise MedvitError(
                    f"{path} holds fractional values such as {plane[fractional][0]:.6g}. Labels must be whole "
                    "numbers: resample them with nearest-neighbour interpolation, or threshold them."
                )
            plane[...] = whole
    low, high = int(data.min()), int(data.max())
    if max(-low, high) > np.iinfo(np.int64).max:
        raise MedvitError(f"{path} holds values from {low:.3g} to {high:.3g}, which are too large for labels.")
    return data.astype(label_type(low, high), copy=False)


def _resample(mask: Volume, image: Volume) -> np.ndarray:
    from scipy.ndimage import affine_transform

    to_mask = np.linalg.inv(mask.affine) @ image.affine
    return affine_transform(mask.data[0], to_mask, output_shape=image.data.shape[1:], order=0, mode="grid-constant")[
        None
    ]
