"""A detector's boxes, beside those of a segmentation run of the same length, scored against the same objects."""

from pathlib import Path
from typing import Any

from scipy.stats import spearmanr

import medvit
from benchmarks.accuracy import OPENKBP
from benchmarks.common import parser_for, store, summary_of
from benchmarks.lesions import write_lesions
from medvit.datasets.case import Columns
from medvit.io.documents import read_json
from medvit.io.tables import read_own_table, write_table
from medvit.metrics.segmentation import ScoreTable
from medvit.runs.folder import RunFolder
from medvit.tasks import Results

KEYS = ("map", "map_50", "froc", "sensitivity", "sensitivity_interval", "top_box", "objects", "cases")
SCANS = 100


def measure(masks: Path, runs: Path, fold: int, minutes: float) -> dict[str, Any]:
    shared = {"dataset_dir": masks, "fold": fold, "max_minutes": minutes}
    detector = RunFolder(medvit.train(task="detection", output_dir=runs / "detection", **shared))
    segmenter = RunFolder(medvit.train(task="segmentation", output_dir=runs / "segmentation", **shared))
    scored = set(read_json(detector.configs / "splits.json")["val"])
    if scored != set(read_json(segmenter.configs / "splits.json")["val"]):
        raise SystemExit("The two runs were validated on different scans.")
    cases = [case for case in detector.task.read(masks, Columns(), detector.plan).cases if case.id in scored]
    write_table(table := runs / "tables" / "scored.csv", [{"image": str(case.images[0])} for case in cases])
    predicted = medvit.predict(segmenter.root, table, runs / "boxes" / "predictions", overwrite=True)
    found = {
        "detection": summary_of(detector.root),
        "segmentation": detector.task.score(Results(predicted.parent, cases, detector.plan))[1],
    }
    dice = ScoreTable(read_own_table(segmenter.eval / "cases.csv"))
    doubt = {row["case"]: float(row["uncertainty"]) for row in read_own_table(predicted / "results.csv")}
    correlation = spearmanr([doubt[case] for case in dice.cases], dice.case_dice(), nan_policy="omit")[0]
    return {
        "minutes": minutes,
        "boxes": {task: {key: summary[key] for key in KEYS} for task, summary in found.items()},
        "mean_dice": summary_of(segmenter.root)["mean_dice"],
        "uncertainty_correlation": float(correlation),
    }


def main() -> None:
    parser = parser_for(__doc__, ["openkbp", "lesions"])
    parser.add_argument("--fold", type=int, default=2)
    parser.add_argument("--minutes", type=float, default=5)
    args = parser.parse_args()
    for name in args.only:
        masks, runs = args.data / OPENKBP, args.runs.resolve() / f"{name}_{args.fold}"
        if name == "lesions" and not (masks := args.runs.resolve() / name / "masks").exists():
            write_lesions(masks.parent, SCANS, seed=0)
        store("detection", f"{name}, fold {args.fold}", measure(masks, runs, args.fold, args.minutes))


if __name__ == "__main__":
    main()
