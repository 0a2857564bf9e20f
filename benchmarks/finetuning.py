"""What a short fine-tuning does to a run: six of its validation cases are trained on, and the others are scored."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from fire.parser import DefaultParseValue

import medvit
from benchmarks.common import store
from medvit.atomic import write_json
from medvit.datasets.manifests import read_manifest
from medvit.io.documents import read_json, read_yaml
from medvit.runs.folder import RunFolder
from medvit.settings.arguments import split_settings

CASES = STEPS = 6


def fine_tune(parent: RunFolder, seed: int, scored: int, **settings: Any) -> dict[str, Any]:
    """The seed also draws the cases. Returns the summary's `parent`."""
    manifest = read_manifest(Path(read_yaml(parent.configs / "train.yaml")["dataset_dir"]))
    unseen = set(read_json(parent.configs / "splits.json")["val"])
    listed = [{"image": list(map(str, c.images)), "label": str(c.mask)} for c in manifest.cases if c.id in unseen]
    np.random.default_rng(seed).shuffle(listed)
    names = {"0": "background", **{str(value): name for value, name in parent.plan.named_values.items()}}
    with tempfile.TemporaryDirectory() as folder:
        data, run = Path(folder) / "data" / "dataset.json", Path(folder) / "run"
        write_json(data, {"labels": names, "training": listed[:CASES], "validation": listed[CASES:][:scored]})
        budget = (
            {} if "max_minutes" in settings else {"max_epochs": 1, "iterations_per_epoch": STEPS, "val_interval": 2}
        )
        medvit.train(dataset_dir=data, output_dir=run, pretrained=parent.root, seed=seed, **budget | settings)
        return read_json(run / "eval" / "summary.json")["parent"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are settings of the fine-tuning.")
    parser.add_argument("parent", type=RunFolder.trained, help="a finished segmentation run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--scored", type=int, default=1000, help="the most cases to score")
    own, rest = parser.parse_known_args()
    settings = {key: DefaultParseValue(str(value)) for key, value in split_settings(rest)[1].items()}
    found = {seed: fine_tune(own.parent, seed, own.scored, **settings) for seed in own.seeds}
    name = Path(read_yaml(own.parent.configs / "train.yaml")["dataset_dir"]).name
    store("finetuning", " ".join([name, *rest]), {"seeds": list(found.values())})


if __name__ == "__main__":
    main()
