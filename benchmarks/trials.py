"""Trains designs over folds and seeds, stores each trial as it ends, and tabulates the paired differences."""

import argparse
import shlex
import shutil
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

import numpy as np
from filelock import FileLock

from benchmarks import timing
from benchmarks.accuracy import DEVICE, ROOT, SEEDS, medvit
from benchmarks.common import store
from medvit.atomic import write_json
from medvit.io.documents import read_json
from medvit.io.tables import read_own_table
from medvit.metrics.intervals import Interval, bootstrap, for_few
from medvit.metrics.segmentation import ScoreTable
from medvit.settings.arguments import split_settings

KEPT_COLUMNS = ("case", "patient", "class", "dice", "hd95_mm", "precision", "recall")
HEADING = (
    "Data",
    "Design",
    "Runs",
    "Dice",
    "Dice, unfiltered",
    "HD95 in mm, unfiltered",
    "Steps",
    "Difference ± SD over seeds",
    "95% interval over cases",
)


@dataclass(frozen=True)
class Trial:
    """One training run.

    Attributes:
        group: the data set and the budget. A group's designs are compared with its first.
        arguments: of `medvit train`, but for the data, the output, the fold and the seed.
        truth: the data set whose masks score the validation cases, if not those of `data`.
    """

    group: str
    design: str
    fold: int
    seed: int
    data: Path
    arguments: tuple[str, ...]
    checkout: Path = ROOT
    truth: Path | None = None

    def folder(self, runs: Path) -> Path:
        return runs / self.group / self.design / f"fold{self.fold}_seed{self.seed}"

    def result_file(self, runs: Path) -> Path:
        return self.folder(runs).with_suffix(".json")

    @property
    def command(self) -> dict[str, str]:
        return {"checkout": str(self.checkout), "arguments": shlex.join(self.arguments)}


def merge_arguments(*lines: str) -> tuple[str, ...]:
    """The arguments of several command lines, of which a later one's flag replaces an earlier one's."""
    files: list[str] = []
    flags: dict[str, Any] = {}
    for line in lines:
        line_files, line_flags = split_settings(shlex.split(line))
        files += line_files
        flags |= line_flags
    return (*files, *(f"--{key}={value}" for key, value in flags.items()))


def trial_parser(description: str, sets: Sequence[str]) -> argparse.ArgumentParser:
    def absolute(path: str) -> Path:
        return Path(path).resolve()

    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=absolute, help="the folder that holds the data sets")
    parser.add_argument("--runs", type=absolute, required=True, help="trials that are stored here are not run again")
    parser.add_argument("--only", nargs="+", choices=sets, default=sets)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--factor", type=float, default=1, help="on each set's minutes")
    parser.add_argument("--cores", nargs="+", type=int, help="run a job of one thread on each of these, side by side")
    parser.add_argument("--stored", action="store_true", help="train nothing, and only print what is stored")
    parser.add_argument("--publish", metavar="NAME", help="keep the table in benchmarks/results, under this name")
    return parser


def run_trials(trials: Sequence[Trial], runs: Path, cores: Sequence[int] | None) -> list[Trial]:
    """Run the trials that are not stored yet, in their order. Returns those that failed."""
    for trial in trials:
        stored = trial.result_file(runs)
        if stored.exists() and read_json(stored)["command"] != trial.command:
            raise SystemExit(f"{stored} is of another command. Rename the design, or choose other --runs.")
    free_cores: SimpleQueue[int | None] = SimpleQueue()
    for core in cores or [None]:
        free_cores.put(core)

    def succeeds(trial: Trial) -> bool:
        folder = trial.folder(runs)
        folder.parent.mkdir(parents=True, exist_ok=True)
        log_file = folder.with_suffix(".log")
        core = free_cores.get()
        try:
            with FileLock(folder.with_suffix(".lock")):  # Two commands may share a design, such as the baseline.
                if not trial.result_file(runs).exists():
                    with log_file.open("w") as log:
                        result = _measure(trial, runs, core, log)
                    write_json(trial.result_file(runs), result)
                    print(f"{folder.relative_to(runs)}: Dice {result['mean_dice']:.4f}", file=sys.stderr, flush=True)
        except SystemExit:
            print(f"{folder.relative_to(runs)} failed. See {log_file}.", file=sys.stderr, flush=True)
            return False
        finally:
            free_cores.put(core)
        return True

    with ThreadPoolExecutor(free_cores.qsize()) as pool:
        return [trial for trial, is_done in zip(trials, pool.map(succeeds, trials), strict=True) if not is_done]


def _measure(trial: Trial, runs: Path, core: int | None, log: IO) -> dict[str, Any]:
    folder = trial.folder(runs)
    if folder.exists():
        shutil.rmtree(folder)  # Resuming a trial that was cut short would falsify its time.

    def run(*arguments: object) -> dict[str, float]:
        # Designs may prepare a case differently under the same key.
        return medvit(
            *arguments, "--cache_dir", runs / "cache" / trial.design, checkout=trial.checkout, core=core, log=log
        )

    def evaluate(name: str, *arguments: str) -> Path:
        where = ["--dataset_dir", trial.truth or trial.data, "--output_dir", folder / name]
        run("evaluate", folder, *where, "--split", "val", *arguments)
        return folder / name

    where = ["--dataset_dir", trial.data, "--output_dir", folder]
    costs = run("train", *trial.arguments, *where, "--fold", trial.fold, "--seed", trial.seed)
    summary = read_json(folder / "eval" / "summary.json")
    scored = evaluate("eval_truth") if trial.truth else folder / "eval"
    unfiltered = evaluate("eval_unfiltered", "--largest_component=[]") if summary.get("filtered_classes") else scored
    return {
        "command": trial.command,
        "mean_dice": read_json(scored / "summary.json")["mean_dice"],
        "training": summary["training"],
        **costs,
        "hardware": timing.hardware(DEVICE) | ({} if core is None else {"threads": 1}),
        "rows": _rows_in(scored),
        "unfiltered_rows": _rows_in(unfiltered),
    }


def _rows_in(scores: Path) -> list[dict[str, Any]]:
    return [{key: row.get(key) for key in KEPT_COLUMNS} for row in read_own_table(scores / "cases.csv")]


@dataclass(frozen=True)
class Scores:
    """A design's results in one group. The tables are by seed, and each holds the cases of all folds."""

    tables: dict[int, ScoreTable]
    unfiltered: dict[int, ScoreTable]
    steps: list[int]

    @property
    def dice(self) -> float:
        return float(np.mean([_dice(table) for table in self.tables.values()]))


def _dice(table: ScoreTable) -> float:
    return table.mean_dice(np.ones(len(table.cases)))


def stored_scores(trials: Sequence[Trial], runs: Path) -> dict[str, dict[str, Scores]]:
    """The scores by group and design. A seed counts in a group once all its designs and folds are stored."""
    unfinished = {(trial.group, trial.seed) for trial in trials if not trial.result_file(runs).exists()}
    results: dict[tuple[str, str], dict[int, list[dict[str, Any]]]] = {}
    for trial in trials:
        if (trial.group, trial.seed) not in unfinished:
            by_seed = results.setdefault((trial.group, trial.design), {})
            by_seed.setdefault(trial.seed, []).append(read_json(trial.result_file(runs)))

    def tables(by_seed: dict[int, list[dict[str, Any]]], key: str) -> dict[int, ScoreTable]:
        return {seed: ScoreTable([row for fold in folds for row in fold[key]]) for seed, folds in by_seed.items()}

    scores: dict[str, dict[str, Scores]] = {}
    for (group, design), by_seed in results.items():
        steps = [fold["training"]["steps"] for folds in by_seed.values() for fold in folds]
        scores.setdefault(group, {})[design] = Scores(
            tables(by_seed, "rows"), tables(by_seed, "unfiltered_rows"), steps
        )
    return scores


def difference(reference: Scores, other: Scores) -> tuple[dict[int, float], Interval]:
    """Each seed's difference in Dice, and the interval of their mean over resampled cases, or patients if known."""
    pairs = {seed: (table, other.tables[seed]) for seed, table in reference.tables.items()}
    first = next(iter(reference.tables.values()))
    if any(table.cases != first.cases for pair in pairs.values() for table in pair):
        raise SystemExit("The designs were validated on different cases, so they cannot be paired.")

    def mean_difference(weights: np.ndarray) -> float:
        return float(
            np.mean([after.mean_dice(weights) - before.mean_dice(weights) for before, after in pairs.values()])
        )

    by_seed = {seed: _dice(after) - _dice(before) for seed, (before, after) in pairs.items()}
    (interval,) = bootstrap(mean_difference, first.units)
    return by_seed, for_few(interval, other.dice - reference.dice, len(set(first.units)), (-1, 1))


def comparison_rows(scores: dict[str, dict[str, Scores]], with_mean: bool = True) -> list[list[str]]:
    """Each design against the first of its group. The mean over groups needs the same designs in all."""
    rows = []
    differences: dict[str, list[tuple[dict[int, float], Interval]]] = {}
    for group, designs in scores.items():
        reference = next(iter(designs.values()))
        for design, design_scores in designs.items():
            compared = ["", ""]
            if design_scores is not reference:
                by_seed, interval = difference(reference, design_scores)
                differences.setdefault(design, []).append((by_seed, interval))
                compared = _difference_cells(list(by_seed.values()), interval)
            rows.append([group, design, *_score_cells(design_scores), *compared])
    if with_mean and len(scores) > 1:
        for design in next(iter(scores.values())):
            dice = np.mean([designs[design].dice for designs in scores.values()])
            compared = _mean_difference_cells(differences[design]) if design in differences else ["", ""]
            rows.append(["mean", design, "", f"{dice:.3f}", "", "", "", *compared])
    return rows


def show(rows: Sequence[Sequence[str]], benchmark: str, args: argparse.Namespace) -> None:
    """Print the rows and, if `--publish` names a table, store them as that table of docs/benchmarks.md."""
    print(markdown_table(HEADING, rows))
    if args.publish:
        threads = 1 if args.cores else timing.hardware(DEVICE)["threads"]
        store(benchmark, args.publish, {"threads": threads, "heading": HEADING, "rows": rows})


def _score_cells(scores: Scores) -> list[str]:
    tables = scores.unfiltered.values()
    dice = np.mean([_dice(table) for table in tables])
    distances = np.ma.masked_invalid([table.values["hd95_mm"] for table in tables])
    hd95 = f"{distances.mean((0, 1)).mean():.1f}" if distances.count() else "none"
    if missed := sum(int(table.missed.sum()) for table in tables):  # A structure that was missed has no distance.
        hd95 += f" ({missed} missed)"
    return [str(len(scores.steps)), f"{scores.dice:.3f}", f"{dice:.3f}", hd95, f"{np.mean(scores.steps):.0f}"]


def _difference_cells(by_seed: Sequence[float], interval: Interval) -> list[str]:
    spread = f" ± {np.std(by_seed, ddof=1):.3f}" if len(by_seed) > 1 else ""
    return [f"{np.mean(by_seed):+.3f}{spread}", f"{interval[0]:+.3f} to {interval[1]:+.3f}" if interval else ""]


def _mean_difference_cells(groups: Sequence[tuple[dict[int, float], Interval]]) -> list[str]:
    """The mean over groups, once all have the same seeds. Their cases are independent, so variances add."""
    by_seeds, intervals = zip(*groups, strict=True)
    if any(by_seed.keys() != by_seeds[0].keys() for by_seed in by_seeds):
        return ["", ""]
    means = np.mean([list(by_seed.values()) for by_seed in by_seeds], axis=0)
    if None in intervals:
        return _difference_cells(means.tolist(), None)
    margin = np.linalg.norm(np.diff(intervals) / 2) / len(intervals)
    return _difference_cells(means.tolist(), [means.mean() - margin, means.mean() + margin])


def markdown_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (heading, ["---"] * len(heading), *rows))
