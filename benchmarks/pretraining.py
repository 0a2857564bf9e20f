"""What pretraining gains with few labels. It sees the training scans of fold 0, and the other scans are scored."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import medvit
from benchmarks.accuracy import HIPPOCAMPUS, IXI, OPENKBP, SEEDS
from benchmarks.common import parser_for, store, summary_of, write_split
from medvit.datasets.manifests import read_manifest
from medvit.datasets.splits import make_split


@dataclass(frozen=True)
class Setup:
    """`scratch` are the minutes of the runs without pretraining. No `labelled` means all."""

    data: str
    labelled: int | None
    pretraining: float
    training: float
    scratch: tuple[float, ...]
    score: str = "mean_dice"
    task: str = "segmentation"


SETUPS = {
    "hippocampus": Setup(HIPPOCAMPUS, 3, 10, 1, (1,)),
    "openkbp": Setup(OPENKBP, 5, 2, 0.5, (0.5, 2.5)),
    "ixi_age": Setup(IXI, None, 1, 0.5, (0.5, 1.5), "mae", "regression"),
}


def measure(setup: Setup, data: Path, runs: Path) -> dict[str, Any]:
    manifest = read_manifest(data / setup.data)
    split, cases = make_split(manifest, 0, 5), {case.id: case for case in manifest.cases}
    train, val = ([cases[name] for name in names] for names in (split.train, split.val))
    scans = write_split(runs / "tables" / "scans.csv", train, [])
    base = medvit.pretrain(dataset_dir=scans, output_dir=runs / "base", fold="all", max_minutes=setup.pretraining)
    arms: dict[str, Any] = {"pretrained": {"pretrained": base, "max_minutes": setup.training}}
    arms |= {f"scratch_{minutes:g}": {"max_minutes": minutes} for minutes in setup.scratch}
    scores: dict[str, list[float]] = {arm: [] for arm in arms}
    for seed in SEEDS:
        few = [train[i] for i in np.random.default_rng(seed).permutation(len(train))[: setup.labelled]]
        shared = {"dataset_dir": write_split(runs / "tables" / f"{seed}.csv", few, val), "task": setup.task}
        for arm, own in arms.items():
            run = medvit.train(output_dir=runs / f"{arm}_{seed}", seed=seed, **shared, **own)
            scores[arm].append(summary_of(run)[setup.score])
    return {**vars(setup), "labelled": len(few), "scans": len(train), "cases": len(val), "scores": scores}


def main() -> None:
    args = parser_for(__doc__, list(SETUPS)).parse_args()
    for name in args.only:
        store("pretraining", name, measure(SETUPS[name], args.data, args.runs.resolve() / name))


if __name__ == "__main__":
    main()
