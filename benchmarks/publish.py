"""Draws the tables and the plot of docs/benchmarks.md from the stored results: `python -m benchmarks.publish`."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from medvit.atomic import write_text
from medvit.reports.plots import save_figure
from medvit.reports.style import FAINT, colour, new_figure

RESULTS, DOCS = Path(__file__).parent / "results", Path(__file__).parents[1] / "docs"
NNUNET_DICE = 0.8891  # published, mean of 5 folds

Rows = Iterator[Sequence[object]]


def results(name: str) -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in sorted(RESULTS.glob(f"{name}_*.json"))]


def trials(prefix: str) -> Iterator[dict[str, Any]]:
    for report in results("accuracy"):
        yield from (trial for name, trial in sorted(report["trials"].items()) if name.startswith(prefix))


def _device(result: dict[str, Any]) -> str:
    """Maker and brand, then what tells generations apart: "Intel Xeon 2.60GHz", "AMD EPYC 25 AVX2"."""
    hardware = result["hardware"]
    words = (hardware["gpu"] or hardware["cpu"]).replace("(R)", "").split()[:2]
    if hardware["gpu"]:
        return " ".join(words)
    clock = hardware["cpu"].partition("@ ")[2]
    generation = [clock] if clock else [hardware.get("cpu_family"), hardware["instructions"]]
    return " ".join(filter(None, words + generation))


def _command(trial: dict[str, Any]) -> str:
    return f"`{trial['command'].removeprefix('medvit ')}`"


def _scores(prefix: str, score: str) -> Rows:
    yield "`medvit`", "Device", score, "95% interval", "Steps", "Whole command, minutes", "Peak GB"
    for trial in trials(prefix):
        shown, unfiltered = f"{trial['score']:.4f}", f"{trial.get('mean_dice_unfiltered', trial['score']):.4f}"
        shown += f" ({unfiltered} unfiltered)" * (unfiltered != shown)
        figures = shown, "{:.3f} to {:.3f}".format(*trial["interval"]), trial["training"]["steps"]
        costs = f"{trial['command_minutes']:.1f}", f"{trial['peak_gb']:.1f}"
        yield _command(trial), _device(trial), *figures, *costs


def _peers() -> Rows:
    """A row for each network's 3-minute runs. Its steps are those of the run at the defaults."""
    yield "Device", "Network", "Parameters", "Steps", "At the defaults, by seed", "Mean ± sd", "With the experiment"
    groups: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for prefix in ("hippocampus/", "hippocampus_experiment/", "peers/", "seeds/"):
        for trial in trials(prefix):
            if round(trial["training"]["minutes"]) == 3:
                groups[_device(trial), f"`{trial['training']['model']}`"].append(trial)
    for key, runs in groups.items():
        regularised = [run for run in runs if "hippocampus_iformer" in run["command"]]
        plain = [run for run in runs if run not in regularised]
        scores, training = [run["score"] for run in plain], (plain or runs)[0]["training"]
        mean = f"{fmean(scores):.4f} ± {stdev(scores):.4f}" if len(scores) > 1 else ""
        by_seed, by_rate = (", ".join(f"{run['score']:.4f}" for run in part) for part in (plain, regularised))
        yield *key, f"{training['parameters']:,}", training["steps"], by_seed, mean, by_rate


def _vessel() -> Rows:
    yield "`medvit`", "Device", "Training minutes", "Mean steps", "Test AUC, mean ± sd", "Each seed"
    groups = defaultdict(list)
    for trial in trials("vessel/"):
        groups[re.sub(r" --seed \d+", "", _command(trial)), _device(trial)].append(trial)
    for key, seeds in groups.items():
        scores = [trial["score"] for trial in seeds]
        spread = f" ± {stdev(scores):.3f}" if len(scores) > 1 else ""
        minutes = f"{seeds[0]['training']['minutes']:.1f}"
        steps = round(fmean(trial["training"]["steps"] for trial in seeds))
        yield *key, minutes, steps, f"{fmean(scores):.3f}{spread}", ", ".join(f"{score:.3f}" for score in scores)


def _step() -> Rows:
    yield "Device", "Step", "Model", "ms (range)", "Time over ours", "Target", "Peak MB", "Share of peak"
    for report in results("step"):
        device = _device(report)
        for group in report["groups"].values():
            for key, rows in group.items():
                for model, row in rows.items() if isinstance(rows, dict) else ():
                    start = device, f"{group['task']}, batch {group['batch']}, {key.replace('_', ' ')}", f"`{model}`"
                    if "median_s" not in row:
                        yield *start, "failed", "", "", "", ""
                        continue
                    times = "{:.0f} ({:.0f} to {:.0f})".format(*(1e3 * row[f"{k}_s"] for k in ("median", "min", "max")))
                    figures = (row.get(name) or "" for name in ("ratio_to_ours", "target_ratio", "peak_mb"))
                    yield *start, times, *figures, f"{row['share_of_peak']:.0%}"


def _contenders() -> Rows:
    yield "Device", "Benchmark", "Contender", "Seconds (range)", "Time over ours"
    for name in ("pipeline", "prediction"):
        for report in results(name):
            ours = report["contenders"]["medvit"]["median_s"]
            for contender, row in report["contenders"].items():
                times = "{median_s:.3f} ({min_s:.3f} to {max_s:.3f})".format(**row)
                yield _device(report), name, contender, times, f"{row['median_s'] / ours:.2f}"


def _scale() -> Rows:
    yield "Device", "Job", "Preparation, s", "First step on a warm cache, s", "Memory, GB"
    for report in results("scale"):
        for count, row in report.get("many_cases", {}).get("cases", {}).items():
            figures = row["preparation_s"], row["warm_first_step_s"], f"{row['private_gb']:.2f} private"
            yield _device(report["many_cases"]), f"Training on {int(count):,} small cases", *figures
        if large := report.get("large_scan"):
            job = f"Predicting {'×'.join(map(str, large['shape']))} with {large['classes']} classes"
            yield _device(large), job, "", "", f"{large['peak_gb']} peak"


TABLES: dict[str, Callable[[], Rows]] = {
    "hippocampus": lambda: _scores("hippocampus", "Mean Dice"),
    "peers": _peers,
    "ixi": lambda: _scores("ixi/", "Pooled AUC"),
    "vessel": _vessel,
    "step": _step,
    "contenders": _contenders,
    "scale": _scale,
}


def table(name: str) -> str:
    if name == "ablation":
        return (RESULTS / "ablation.md").read_text(encoding="utf-8")
    heading, *rows = TABLES[name]()
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (heading, ["---"] * len(heading), *rows))


def plot() -> None:
    """Each point is a run of its own on a CPU. A peer shows its best run."""
    best: dict[str, dict[float, float]] = defaultdict(dict)
    for trial in [*trials("hippocampus/"), *trials("peers/")]:
        if trial["hardware"]["device"] == "cpu":
            points = best[f"{trial['training']['model']}, {_device(trial)}"]
            minutes = float(re.findall(r"--max_minutes (\S+)", trial["command"])[0])
            points[minutes] = max(trial["score"], points.get(minutes, 0))
    figure = new_figure(6.4, 3.6, layout="constrained")
    axes = figure.subplots()
    for i, (model, points) in enumerate(best.items()):
        style = "o-" if "_tiny" in model else "D"
        axes.plot(*zip(*sorted(points.items()), strict=True), style, color=colour(i), label=model)
    axes.axhline(NNUNET_DICE, color=FAINT, linestyle=":", label="nnU-Net, published: 5 folds, 9 GPU hours each")
    axes.set(xlabel="Training minutes on 2 CPU cores", ylabel="Hippocampus mean Dice, fold 0", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8, loc="best")
    save_figure(figure, DOCS / "images" / "time_to_accuracy.png")


def main() -> None:
    page = DOCS / "benchmarks.md"
    marked = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.S)
    write_text(page, marked.sub(lambda found: found[1] + table(found[2]) + found[3], page.read_text(encoding="utf-8")))
    plot()


if __name__ == "__main__":
    main()
