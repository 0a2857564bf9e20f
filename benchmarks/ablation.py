"""The iFormer's ablations on the hippocampus, three seeds each: `python -m benchmarks.ablation Task04_Hippocampus`."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import medvit
from medvit.atomic import write_text
from medvit.commands.compare import compare

ROOT = Path(__file__).parents[1]
ABLATIONS = ("no_conv", "no_maxpool", "no_attention", "attention_only", "ramp_flat", "ramp_falling")
SEEDS = (0, 1, 2)
# A budget in steps, so that runs can share a device, and no choice that depends on the validation cases.
SETTINGS = {
    "max_epochs": 6,
    "iterations_per_epoch": 100,
    "max_minutes": None,
    "model": "iformer_tiny",
    "batch_size": 2,
    "val_interval": 6,
    "largest_component": False,
    "num_workers": 0,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--runs", type=Path, default=ROOT / "runs" / "ablation")
    parser.add_argument("--output", type=Path, default=ROOT / "runs" / "ablation.md")
    args = parser.parse_args()
    multiprocessing.set_forkserver_preload(["medvit.commands.train"])
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("forkserver")) as pool:
        runs = [
            pool.submit(
                medvit.train,
                *([f"ablations/{name}"] if name in ABLATIONS else []),
                dataset_dir=args.data,
                output_dir=args.runs / f"{name}_{seed}",
                seed=seed,
                **SETTINGS,
            )
            for name in ("full", *ABLATIONS)
            for seed in SEEDS
        ]
    comparison = compare([run.result() for run in runs])
    print(comparison.text())
    write_text(args.output, comparison.markdown())


if __name__ == "__main__":
    main()
