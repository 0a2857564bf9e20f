"""Whether the scans at the top of `to_label/` teach more than random ones.

For each seed: draw five scans, train with the others' masks hidden, add five chosen or five random ones, fine-tune,
and score. Both fine-tunings take the same steps, and learn from their ten masks alone, so that only the choice differs.
"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import medvit
from benchmarks.common import store, summary_of
from medvit.datasets.case import Case
from medvit.datasets.manifests import read_manifest
from medvit.datasets.splits import make_split
from medvit.io.tables import read_own_table, write_table
from medvit.training import to_label

DRAWN = 5


def train(folder: Path, labelled: Sequence[Case], hidden: Sequence[Case], val: Sequence[Case], **settings: Any) -> Path:
    rows = [{"image": str(case.images[0]), "label": str(case.mask), "split": "train"} for case in labelled]
    rows += [{"image": str(case.images[0]), "label": "", "split": "train"} for case in hidden]
    rows += [{"image": str(case.images[0]), "label": str(case.mask), "split": "val"} for case in val]
    write_table(folder / "cases.csv", rows)
    return medvit.train(dataset_dir=folder / "cases.csv", output_dir=folder / "run", **settings)


def compare(args: argparse.Namespace, seed: int) -> dict[str, float]:
    """The mean Dice of the first model, and after each way of adding scans."""
    manifest = read_manifest(args.data)
    cases = {case.id: case for case in manifest.cases}
    split = make_split(manifest, 0, 5)
    val = [cases[name] for name in split.val[: args.scored]]
    shuffled = [cases[name] for name in np.random.default_rng(seed).permutation(split.train)]
    drawn = shuffled[:DRAWN]
    pool = shuffled[DRAWN:][: args.pool]
    folder = args.runs.resolve() / f"choosing_{args.data.name}_{args.steps}_{seed}"
    settings = {"max_epochs": 1, "iterations_per_epoch": args.steps, "val_interval": 2, "seed": seed, "tta": False}

    # A short run would have time to rank only a few scans, and it is the rule that is measured here.
    with patch.object(to_label, "TIME_SHARE", math.inf):
        first = train(folder / "first", drawn, pool, val, model=args.model, roi_size=args.roi_size, **settings)
    ranking = read_own_table(first / "to_label" / to_label.TABLE)
    additions = {"chosen": [cases[row["case"]] for row in ranking[:DRAWN]], "random": pool[:DRAWN]}
    scores = {"first": summary_of(first)["mean_dice"]}
    for name, added in additions.items():
        run = train(folder / name, [*drawn, *added], [], val, pretrained=str(first), **settings)
        scores[name] = summary_of(run)["mean_dice"]
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve(), help="a set with one image and one mask a case")
    parser.add_argument("--runs", type=Path, required=True, help="finished runs in this folder are used again")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=1000, help="of each training")
    parser.add_argument("--model", default="iformer_nano")
    parser.add_argument("--roi_size", default="auto")
    parser.add_argument("--pool", type=int, help="how many scans there are to choose from; by default all")
    parser.add_argument("--scored", type=int, help="how many of fold 0's validation cases are scored; by default all")
    args = parser.parse_args()
    for seed in args.seeds:
        store("choosing", f"{args.data.name}, {args.steps} steps, seed {seed}", compare(args, seed))


if __name__ == "__main__":
    main()
