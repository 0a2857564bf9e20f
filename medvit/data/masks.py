"""Reading a label file onto its image's grid."""

from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage

from medvit.data.case import Case
from medvit.data.marks import paint_marks
from medvit.data.parts import label_parts, structures
from medvit.errors import MedvitError, abridge, check_choice
from medvit.io.geometry import grid_difference, reorder_like, same_places
from medvit.io.slicer import list_segments, merge_segments
from medvit.io.volumes import read_file
from medvit.io.voxels import Volume

LABEL_GRIDS = ("strict", "resample", "voxels")
_ROUNDING = 0.01
_MAX_SCALED_ROUNDING = 0.45
_SQUEEZED_STEPS = 100  # a writer that chose the scale factor has spread the labels over its type's range
_BY_VOXEL = "It has its image's size: if it was drawn on those voxels, set label_grid: voxels."


def read_mask(case: Case, image: Volume, label_grid: str = "strict") -> Volume:
    """The user's own label values, (1, x, y, z) on the image's grid, in the smallest integer type that holds them."""
    check_choice("label_grid", label_grid, LABEL_GRIDS)
    if case.marks is not None:
        return paint_marks(case, image)
    path = case.mask
    if path is None:
        raise MedvitError(f"{case.id} has no label file.")
    mask = read_file(path)
    if named := bool(list_segments(path)):
        mask = merge_segments(mask, path, dict(case.segments))
    if len(mask.data) > 1:
        raise MedvitError(f"{path} has {len(mask.data)} channels. Save it as one volume with a value for each class.")
    stored = replace(mask, data=_as_integers(mask.data, path, mask.step))
    mask = reorder_like(stored, image, path)
    data, warnings, difference = mask.data, mask.warnings, grid_difference(mask, image)
    if named and difference and _on_one_lattice(mask, image):  # Slicer crops its files to what was drawn
        data, warnings = _resample_checked(mask, image, path, difference)
    elif label_grid == "voxels":
        data, warnings = _by_voxel(stored, image, path, None if difference else mask)
    elif difference and label_grid == "strict":
        raise MedvitError(f"{path} is on another grid than its image ({difference}). {_advice(stored, image)}")
    elif difference:
        data, warnings = _resample_checked(mask, image, path, difference)
        if _lost_header(stored, image):
            warnings += (f"{path} was moved by its header ({difference}), which looks damaged. {_BY_VOXEL}",)
    # torch cannot take the negative strides of a flipped view.
    return Volume(data.copy("K") if min(data.strides) < 0 else data, image.affine, image.oriented, warnings)


def label_type(low: int, high: int) -> type:
    """The smallest integer type for these values that both torch and common viewers handle."""
    fits = (kind for kind in (np.uint8, np.int16, np.int32) if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max)
    return next(fits, np.int64)


def _as_integers(data: np.ndarray, path: Path, step: float = 0.0) -> np.ndarray:
    """Integers that were squeezed through a scale factor come back up to one `step` off."""
    if data.dtype.kind == "f":
        tolerance = _ROUNDING
        found = np.unique(data) if step else np.zeros(0)
        apart = len(found) == len(np.unique(np.rint(found)))  # in a probability map, several round to one label
        if step and np.ptp(found) >= _SQUEEZED_STEPS * step:
            tolerance = max(min(1.001 * step, _MAX_SCALED_ROUNDING), _ROUNDING) if apart else _ROUNDING
        elif step and not (apart and np.allclose(found, np.rint(found), atol=_ROUNDING, rtol=0)):
            raise MedvitError(
                f"{path} holds fractional values, since its scl_slope is {step:.4g}, perhaps from its image's header. "
                "Save it with a slope of 1."
            )
        for plane in np.moveaxis(data, -1, 0):
            if not np.isfinite(plane).all():
                raise MedvitError(f"{path} holds NaN or infinite values. Labels must be whole numbers.")
            whole = np.rint(plane)
            if (fractional := np.abs(plane - whole) > tolerance).any():
                raise MedvitError(
                    f"{path} holds fractional values such as {plane[fractional][0]:.6g}. Labels must be whole "
                    "numbers: resample them with nearest-neighbour interpolation, or threshold them."
                )
            plane[...] = whole
    low, high = int(data.min()), int(data.max())
    if max(-low, high) > np.iinfo(np.int64).max:
        raise MedvitError(f"{path} holds values from {low:.3g} to {high:.3g}, which are too large for labels.")
    return data.astype(label_type(low, high), copy=False)


def _lost_header(mask: Volume, image: Volume) -> bool:
    """Whether the mask has the image's voxels, under a header that is plainer than the image's, or turned from it."""
    if mask.data.shape[1:] != image.data.shape[1:]:
        return False
    same_spacing = np.allclose(mask.spacing, image.spacing, rtol=0.01)
    turned = not np.allclose(mask.affine[:3, :3] / mask.spacing, image.affine[:3, :3] / image.spacing, atol=1e-3)
    return bool(turned or not mask.affine[:3, 3].any() if same_spacing else np.allclose(mask.spacing, 1))


def _advice(mask: Volume, image: Volume) -> str:
    if _lost_header(mask, image):
        return _BY_VOXEL
    same = mask.data.shape[1:] == image.data.shape[1:] and np.allclose(mask.spacing, image.spacing, rtol=0.01)
    return f"{f'{_BY_VOXEL} ' * same}Set label_grid: resample if both are in the same space."


def _by_voxel(mask: Volume, image: Volume, path: Path, aligned: Volume | None) -> tuple[np.ndarray, tuple[str, ...]]:
    """`aligned` is the mask in the image's axis order, if its header puts it on the image's grid."""
    if mask.data.shape[1:] != image.data.shape[1:]:
        sizes = [" x ".join(map(str, volume.data.shape[1:])) for volume in (mask, image)]
        raise MedvitError(
            f"{path} has {sizes[0]} voxels and its image {sizes[1]}, so label_grid: voxels cannot fit it."
        )
    if aligned is None or np.array_equal(aligned.data, mask.data):
        return mask.data, mask.warnings
    return mask.data, (
        *mask.warnings,
        f"{path} is matched voxel by voxel, though its header puts it on the image's grid in another axis order. "
        "If that header is right, the mask is now mirrored or turned. Check it with medvit inspect.",
    )


def _on_one_lattice(mask: Volume, image: Volume) -> bool:
    steps = np.linalg.inv(image.affine) @ mask.affine
    shifted = nibabel.affines.from_matvec(np.eye(3), np.rint(steps[:3, 3]))
    return same_places(mask.affine, image.affine @ shifted, mask.data.shape[1:])


def _resample_checked(mask: Volume, image: Volume, path: Path, difference: str) -> tuple[np.ndarray, tuple[str, ...]]:
    covered = _resample(replace(image, data=np.ones((1, *image.data.shape[1:]), np.uint8)), mask).view(bool)
    data, labels = _resample(mask, image), mask.data[0]
    if not covered.any() and not _resample(replace(mask, data=np.ones(mask.data.shape, np.uint8)), image).any():
        raise MedvitError(
            f"{path} is on another grid than its image ({difference}), and the two do not overlap. "
            "Check that the label belongs to this image."
        )
    if labels.any() and not data.any():
        return data, (*mask.warnings, f"{path} has no labelled voxel left on its image's grid.")
    losses = []
    if outside := np.count_nonzero(labels[~covered[0]]):
        losses.append(f"{outside:,} of its {np.count_nonzero(labels):,} labelled voxels lie outside the image")
    returned = _resample(replace(image, data=data), mask)[0]
    for value, box, inside in structures(labels, np.unique(labels[labels != 0]).tolist()):
        parts, sizes = label_parts(inside & covered[0][box])
        if lost := len(sizes) - np.count_nonzero(np.unique(parts[returned[box] == value])):
            losses.append(f"{lost} part(s) of the value {value} fall between the image's voxels")
    warning = f"{path} loses labelled voxels in resampling: {abridge(losses)}."
    return data, (*mask.warnings, warning) if losses else mask.warnings


def _resample(volume: Volume, onto: Volume) -> np.ndarray:
    matrix, shape = np.linalg.inv(volume.affine) @ onto.affine, onto.data.shape[1:]
    return ndimage.affine_transform(volume.data[0], matrix, output_shape=shape, order=0, mode="grid-constant")[None]
