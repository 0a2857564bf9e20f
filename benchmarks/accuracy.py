"""Scores on public data, through the commands that users type: `python -m benchmarks.accuracy DATA`.

DATA holds `Task04_Hippocampus`, `ixi` (scans and a `labels.csv`) and `medmnist/vesselmnist3d.npz`.
"""

import argparse
import fnmatch
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks import timing
from medvit.atomic import write_json

ROOT = Path(__file__).parents[1]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HIPPOCAMPUS, IXI, VESSEL = "Task04_Hippocampus", "ixi", "medmnist/vesselmnist3d.npz"
BACKBONES = ("iformer", "vit")
DEFAULTS = {"iformer": "--model iformer_tiny", "vit": "hippocampus_vit"}  # the iFormer's experiment suits long runs
SEEDS = (0, 1, 2)
PEERS = {
    "dynunet": "--model_args {filters:[16,32,64,128]}",
    "segresnet": "--model_args {init_filters:8}",
    "unetr": "--model_args {hidden_size:192,mlp_dim:768,num_heads:3,feature_size:8}",
    "swinunetr": "--model_args {feature_size:12} --roi_size 32,64,32",
}
PEER_RATES = (1e-3, 3e-3, 1e-2)
CLOSEST_PEER = "dynunet"
# The baselines cannot train in bf16 on a CPU, so no contender does.
SAME_PRECISION = " --precision fp32" * (DEVICE == "cpu")


@dataclass(frozen=True)
class Trial:
    """`command` is `train` or `cv`. With `test`, the score is that of the data set's test split."""

    name: str
    data: str
    arguments: str
    command: str = "train"
    test: bool = False


def peer_arguments(peer: str, rate: float = max(PEER_RATES)) -> str:
    return f"--model {peer} {PEERS[peer]} --optimizer_type muon --learning_rate {rate} --max_minutes 3"


def trials() -> Iterator[Trial]:
    for model in BACKBONES:
        for minutes in (0.25, 1, 3):
            arguments = f"{DEFAULTS[model]} --max_minutes {minutes}{SAME_PRECISION}"
            yield Trial(f"hippocampus/{model}/{minutes}", HIPPOCAMPUS, arguments)
        fine = f"hippocampus_{model} --spacing 0.5 --roi_size 96 --max_minutes 6 --val_interval 100 --tta false"
        yield Trial(f"hippocampus_96/{model}", HIPPOCAMPUS, fine)
        yield Trial(f"ixi/{model}", IXI, f"ixi_{model}", "cv")
        for seed in SEEDS:
            yield Trial(f"vessel/{model}/{seed}", VESSEL, f"vessel_{model} --seed {seed}", test=True)
    for seed in SEEDS:
        yield Trial(f"vessel/default/{seed}", VESSEL, f"--model iformer_tiny --max_minutes 1 --seed {seed}", test=True)
    yield Trial("hippocampus_experiment/3", HIPPOCAMPUS, f"hippocampus_iformer --max_minutes 3{SAME_PRECISION}")
    yield Trial("hippocampus_cv/15", HIPPOCAMPUS, "hippocampus_iformer --max_minutes 15", "cv")
    for peer in PEERS:
        for rate in PEER_RATES:
            yield Trial(f"peers/{peer}/{rate}", HIPPOCAMPUS, f"hippocampus_iformer {peer_arguments(peer, rate)}")
        yield Trial(f"peers/{peer}/defaults", HIPPOCAMPUS, peer_arguments(peer))
    ours = f"{DEFAULTS['iformer']} --max_minutes 3{SAME_PRECISION}"
    for seed in SEEDS[1:]:
        yield Trial(f"seeds/iformer/{seed}", HIPPOCAMPUS, f"{ours} --seed {seed}")
        yield Trial(f"seeds/{CLOSEST_PEER}/{seed}", HIPPOCAMPUS, f"{peer_arguments(CLOSEST_PEER)} --seed {seed}")


def medvit(*arguments: object) -> dict[str, float]:
    """Run a command to its end, and return what it cost."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "medvit", *map(str, arguments)], cwd=ROOT)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(process.returncode)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"command_minutes": round((time.perf_counter() - start) / 60, 2), "peak_gb": round(peak / 1e9, 2)}


def run(trial: Trial, data: Path, runs: Path) -> dict[str, Any]:
    folder, source = runs / trial.name.replace("/", "_"), data / trial.data
    if folder.exists():
        raise SystemExit(f"{folder} exists, and resuming it would falsify the time. Choose other --runs.")
    with tempfile.TemporaryDirectory() as cache:  # every trial starts cold
        where = ["--dataset_dir", source, "--cache_dir", cache]
        costs = medvit(trial.command, *trial.arguments.split(), *where, "--output_dir", folder)
        if trial.test:
            medvit("evaluate", folder, *where, "--output_dir", folder / "test")
    validation = json.loads((folder / "eval" / "summary.json").read_text())
    scored = json.loads((folder / "test" / "summary.json").read_text()) if trial.test else validation
    key = "mean_dice" if scored["task"] == "segmentation" else "auc"
    return {
        "command": f"medvit {trial.command} {trial.arguments}",
        "score": scored[key],
        "interval": scored[f"{key}_interval"],
        "cases": scored["cases"],
        "split": "test" if trial.test else "validation",
        **{name: validation[name] for name in ("folds", "mean_dice_unfiltered", "training") if name in validation},
        **costs,
        "precision": json.loads((folder / "configs" / "settings.json").read_text())["precision"],
        "hardware": timing.hardware(DEVICE),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns of trial names, such as 'ixi/*'")
    parser.add_argument("--runs", type=Path, default=ROOT / "runs" / time.strftime("accuracy-%Y%m%d-%H%M%S"))
    parser.add_argument("--output", type=Path, default=ROOT / "benchmarks" / "results" / f"accuracy_{DEVICE}.json")
    args = parser.parse_args()
    for trial in trials():
        if any(fnmatch.fnmatch(trial.name, pattern) for pattern in args.only):
            result = run(trial, args.data.resolve(), args.runs.resolve())
            earlier = json.loads(args.output.read_text())["trials"] if args.output.exists() else {}
            write_json(args.output, {"trials": earlier | {trial.name: result}})


if __name__ == "__main__":
    main()
