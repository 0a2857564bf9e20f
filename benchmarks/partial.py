"""What `missing_structures` changes. Both runs are scored on other patients, who have every contour."""

from pathlib import Path

import nibabel as nib
import numpy as np

import medvit
from benchmarks.accuracy import OPENKBP
from benchmarks.common import parser_for, store
from medvit.atomic import write_json
from medvit.datasets.manifests import read_manifest
from medvit.datasets.splits import make_split
from medvit.io.documents import read_json
from medvit.runs.folder import RunFolder

MINUTES = 2


def renumber(source: Path, names: dict[int, str], folder: Path) -> Path:
    """Fold 2 of OpenKBP with the run's mask values. Its "left parotid" is the run's "parotid_left"."""
    values = {frozenset(name.split("_")): value for value, name in names.items()}
    labels = read_json(source / "dataset.json")["labels"]
    lookup = np.array([0] + [values[frozenset(labels[str(old)].split())] for old in range(1, len(labels))], np.uint8)
    manifest = read_manifest(source)
    scored, listed = set(make_split(manifest, 2, 5).val), []
    folder.mkdir(parents=True, exist_ok=True)
    for case in (case for case in manifest.cases if case.id in scored):
        mask, path = nib.Nifti1Image.load(str(case.mask)), folder / f"{case.id}.nii.gz"
        nib.save(nib.Nifti1Image(lookup[np.asarray(mask.dataobj, np.uint8)], mask.affine), path)
        listed.append({"image": str(case.images[0]), "label": str(path)})
    write_json(folder / "dataset.json", {"labels": {0: "background", **names}, "training": listed})
    return folder


def main() -> None:
    args = parser_for(__doc__, ["unlabelled", "absent"]).parse_args()
    for meaning in args.only:
        runs = args.runs.resolve() / f"partial_{meaning}"
        settings = {"missing_structures": meaning, "fold": "all", "max_minutes": MINUTES}
        run = medvit.train(dataset_dir=args.data / "openkbp_partial", output_dir=runs / "run", **settings)
        complete = renumber(args.data / OPENKBP, RunFolder(run).plan.named_values, runs / "complete")
        summary = read_json(medvit.evaluate(run, complete, runs / "scores", overwrite=True) / "summary.json")
        classes = {name: each["dice"] for name, each in summary["classes"].items()}
        store("partial", meaning, {"cases": summary["cases"], "mean_dice": summary["mean_dice"], "classes": classes})


if __name__ == "__main__":
    main()
