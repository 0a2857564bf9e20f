"""Tiny data sets, and settings that train on them in a moment."""

import nibabel as nib
import numpy as np

SHAPE = (20, 18, 16)
IFORMER = {
    "stem_widths": [8, 16],
    "stem_strides": [1, 2],
    "depths": [1, 1],
    "widths": [16, 32],
    "heads": [1, 2],
    "head_dim": 8,
    "strides": [2],
    "pool_sizes": [2, 1],
}
VIT = {"stem_widths": [8, 16], "stem_strides": [1, 2], "width": 24, "depth": 1, "heads": 2, "mlp_width": 32}
QUICK = {
    "model": "iformer_tiny",
    "model_args": IFORMER,
    "roi_size": 16,
    "batch_size": 2,
    "max_epochs": 2,
    "iterations_per_epoch": 4,
    "val_interval": 1,
    "device": "cpu",
    "precision": "fp32",
}


def save(path, data, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(data, np.eye(4) if affine is None else affine), path)


def scan(rng, values=(1, 2), shape=SHAPE):
    """Noise with a box for each mask value: bright for the first, dark for the second."""
    image, mask = rng.normal(100, 5, shape).astype(np.float32), np.zeros(shape, np.int16)
    for value, brightness in zip(values, (180, 20), strict=False):
        box = tuple(slice(start, start + 6) for start in rng.integers(0, np.array(shape) - 6))
        image[box], mask[box] = brightness, value
    return image, mask


def segmentation_data(folder, cases=10, values=(1, 2), shape=SHAPE):
    rng = np.random.default_rng(0)
    for i in range(cases):
        image, mask = scan(rng, values, shape)
        save(folder / "images" / f"case_{i:02d}.nii.gz", image)
        save(folder / "labels" / f"case_{i:02d}.nii.gz", mask)
    return folder


def classification_data(folder, cases=20, names=("healthy", "lesion")):
    rng = np.random.default_rng(0)
    for i in range(cases):
        index = i % len(names)
        save(folder / names[index] / f"case_{i:02d}.nii.gz", scan(rng, (1, 2)[:index])[0])
    return folder


def table_data(folder, cases=20):
    """Scans with a bright box of varying height, and on every second one a dark box. Returns their table.

    `level` is the first box's brightness, and `dark` and `bright` are yes or no. Some cells are empty.
    """
    rng, rows = np.random.default_rng(0), [["image", "Level", "size", "dark", "bright", "mask", "Site", "note"]]
    for i in range(cases):
        image, mask, level = rng.normal(100, 2, SHAPE).astype(np.float32), np.zeros(SHAPE, np.uint8), 130 + 6 * i
        image[3:11, 4:12, 4:12], mask[3:11, 4:12, 4:12] = level, 1
        image[13:18, 4:12, 4:12] -= 90 * (i % 2)
        save(folder / "images" / f"case_{i:02d}.nii.gz", image)
        save(folder / "regions" / f"case_{i:02d}.nii.gz", mask)
        dark = "" if i == 4 else [("no", "N", "0", "FALSE"), ("yes", "Y", "1.0", "True")][i % 2][i // 2 % 4]
        bright = "Yes" if i >= cases / 2 else "no"
        cells = [
            "n/a" if i == 7 else level,
            level / 1e6,
            dark,
            bright,
            f"regions/case_{i:02d}.nii.gz",
            f"{i:03d}",
            "=1+1",
        ]
        rows.append([f"images/case_{i:02d}.nii.gz", *map(str, cells)])
    (folder / "table.csv").write_text("".join(",".join(row) + "\n" for row in rows))
    return folder / "table.csv"
