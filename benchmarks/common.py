"""What the benchmarks share that train on a chosen part of a data set, and store their figures as they come."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import timing
from benchmarks.accuracy import DEVICE
from medvit.atomic import write_json
from medvit.datasets.case import Case
from medvit.io.documents import read_json
from medvit.io.tables import write_table


def parser_for(description: str, choices: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--runs", type=Path, required=True, help="finished runs in this folder are used again")
    parser.add_argument("--only", nargs="+", choices=choices, default=choices)
    return parser


def write_split(path: Path, train: Sequence[Case], val: Sequence[Case]) -> Path:
    rows = [
        {"image": str(case.images[0]), "label": str(case.mask or case.cells["age"]), "split": split}
        for split, cases in (("train", train), ("val", val))
        for case in cases
    ]
    write_table(path, rows)
    return path


def summary_of(run: Path) -> dict[str, Any]:
    return read_json(run / "eval" / "summary.json")


def store(benchmark: str, name: str, figures: dict[str, Any]) -> None:
    hardware = timing.hardware(DEVICE)
    path = timing.result_path(benchmark, hardware)
    earlier = read_json(path)["trials"] if path.exists() else {}
    write_json(path, {"hardware": hardware, "trials": earlier | {name: figures}})
    print(name, json.dumps(figures), flush=True)
