"""Makes the synthetic samples beside this file: `python data_samples/make_samples.py [FOLDER]`.

Each is a 96³ phantom of a body with one organ. In every second one the organ holds a lesion.
"""

import json
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

SIZE, CASES, SEED = 96, 16, 0
VALIDATION, LARGE_ML = 4, 270
GREY_STEP = 12  # few grey levels keep the files small


def ellipsoid(centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
    offsets = (np.indices([SIZE] * 3).T - centre) / radii
    return (offsets**2).sum(-1).T <= 1


def phantom(rng: np.random.Generator, with_lesion: bool) -> tuple[np.ndarray, np.ndarray]:
    middle = np.full(3, SIZE / 2)
    body = ellipsoid(middle, rng.uniform(36, 44, 3))
    centre = middle + rng.uniform(-9, 9, 3)
    organ = ellipsoid(centre, rng.uniform(16, 24, 3))
    lesion = ellipsoid(centre + rng.uniform(-5, 5, 3), rng.uniform(7, 10, 3)) & organ & with_lesion
    texture = ndimage.gaussian_filter(rng.normal(size=body.shape), 5)
    image = ndimage.gaussian_filter(body * (80 + 8 * texture / texture.std()) + 50 * organ + 80 * lesion, 0.8)
    grey = (np.round(image / GREY_STEP) * GREY_STEP).clip(0, 255)
    return grey.astype(np.uint8), organ.astype(np.uint8)


def main(folder: Path) -> None:
    rng = np.random.default_rng(SEED)
    entries, rows = [], ["image,label,split,lesion,large,organ_ml,organ"]
    for i in range(CASES):
        entry = {"image": f"images/phantom_{i:02d}.nii.gz", "label": f"labels/phantom_{i:02d}.nii.gz"}
        image, organ = phantom(rng, i % 2 == 1)
        for name, volume in zip(entry.values(), (image, organ), strict=True):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            nib.save(nib.Nifti1Image(volume, np.diag([2.0, 2.0, 2.0, 1.0])), folder / name)
        entries.append(entry)
        ml, words = organ.sum() * 8 / 1000, ["no", "yes"]
        cells = entry["image"], ["healthy", "lesion"][i % 2], "val" if i < VALIDATION else "train", words[i % 2]
        rows.append(",".join([*cells, words[int(ml > LARGE_ML)], f"{ml:.1f}", entry["label"]]))
    description = {
        "description": "Synthetic phantoms, made by make_samples.py",
        "labels": {"0": "background", "1": "organ"},
        "validation": entries[:VALIDATION],
        "training": entries[VALIDATION:],
    }
    (folder / "dataset.json").write_text(json.dumps(description, indent=1) + "\n")
    (folder / "classes.csv").write_text("\n".join(rows) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
