"""Synthetic scans with 0 to 10 small lesions among look-alikes, labelled both by a table of boxes and by masks.

A lesion is a solid blob, 3 to 10 mm across. Vessels, short rods, flat plates and hollow shells have its brightness and
its widths, and each is a blob in some plane, so only its shape in three dimensions tells it from them. Lesions may
touch any of them.
"""

from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from medvit.io.tables import write_table

SHAPE, SPACING = np.array([112, 112, 64]), np.array([1.0, 1.0, 1.5])
EXTENT = SHAPE * SPACING
CONTRAST, NOISE, TEXTURE = (60, 120), 20, 15
VESSELS, OF_EACH_SHAPE = 8, 6
DIAMETER_MM = (3, 10)


def _ellipsoid(centre: np.ndarray, radii: np.ndarray, turn: np.ndarray) -> tuple[tuple[slice, ...], np.ndarray]:
    """A box of voxels around it, and how many mm each lies inside its surface, roughly."""
    low, high = (np.clip((centre + side * (radii.max() + 2)) / SPACING, 0, SHAPE).astype(int) for side in (-1, 1))
    box = tuple(map(slice, low, high))
    offsets = (np.moveaxis(np.mgrid[box], 0, -1) * SPACING - centre) @ turn
    return box, (1 - np.linalg.norm(offsets / radii, axis=-1)) * radii.min()


def make_scan(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, list[tuple[np.ndarray, np.ndarray]]]:
    """The image, the mask, and each lesion's centre and size in mm from the first voxel."""
    bright, mask, lesions = np.zeros(SHAPE, np.float32), np.zeros(SHAPE, np.uint8), []

    def add(box: tuple[slice, ...], depth: np.ndarray, contrast: float) -> None:
        bright[box] = np.maximum(bright[box], contrast * np.clip(depth + 0.5, 0, 1))

    def radius() -> float:
        return float(np.exp(rng.uniform(*np.log(DIAMETER_MM)))) / 2

    def turn() -> np.ndarray:
        return Rotation.from_quat(rng.normal(size=4)).as_matrix()

    for _ in range(VESSELS):
        at, heading, width, contrast = rng.uniform(0, EXTENT), turn()[0], 0.75 * radius(), rng.uniform(*CONTRAST)
        for _ in range(100):
            add(*_ellipsoid(at, np.full(3, width), np.eye(3)), contrast)
            heading = heading + rng.normal(0, 0.15, 3)
            at = at + (heading := heading / np.linalg.norm(heading))
    for _ in range(OF_EACH_SHAPE):
        for radii in (0.75 * radius() * np.array([1, 1, 3.5]), np.array([1.0, *[radius() + 2.5] * 2])):
            add(*_ellipsoid(rng.uniform(0, EXTENT), radii, turn()), rng.uniform(*CONTRAST))
        box, depth = _ellipsoid(rng.uniform(0, EXTENT), np.full(3, rng.uniform(3.5, 5.5)), np.eye(3))
        add(box, np.minimum(depth, 1.5 - depth), rng.uniform(*CONTRAST))
    count = rng.integers(0, 10, endpoint=True)
    while len(lesions) < count:
        centre, radii, axes = rng.uniform(5, EXTENT - 6), radius() * rng.uniform(0.85, 1.15, 3), turn()
        box, depth = _ellipsoid(centre, radii, axes)
        if not mask[box].any():
            add(box, depth, rng.uniform(*CONTRAST))
            mask[box] = depth >= 0
            lesions.append((centre, 2 * np.linalg.norm(axes * radii, axis=1)))
    texture = ndimage.gaussian_filter(rng.normal(size=SHAPE), 3 / SPACING)
    image = 100 + bright + TEXTURE * texture / texture.std() + rng.normal(0, NOISE, SHAPE)
    return image.round().astype(np.int16), mask, lesions


def write_lesions(folder: Path, count: int, seed: int) -> Path:
    """Returns the table, which is in LPS. `folder/masks` is the same scans as a data set for segmentation."""
    rows, affine = [], np.diag([-SPACING[0], -SPACING[1], SPACING[2], 1])
    for i in range(count):
        image, mask, lesions = make_scan(np.random.default_rng([seed, i]))
        name = f"case_{seed}_{i:03d}.nii.gz"
        for kind, data in (("images", image), ("labels", mask)):
            (folder / "masks" / kind).mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(data, affine), folder / "masks" / kind / name)
        columns = ("x", "y", "z", "size_x", "size_y", "size_z")
        boxes = [dict(zip(columns, np.concatenate(box).round(2), strict=True)) for box in lesions]
        rows += [{"image": f"masks/images/{name}", "class": "lesion" if box else "", **box} for box in boxes or [{}]]
    write_table(folder / "boxes.csv", rows)
    return folder / "boxes.csv"
