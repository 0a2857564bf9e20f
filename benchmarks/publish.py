"""Draws the tables of docs/benchmarks.md from the stored results: `python -m benchmarks.publish`."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from benchmarks.accuracy import AGE
from benchmarks.timing import RESULTS, device_name
from benchmarks.trials import HEADING, markdown_table
from medvit.atomic import write_text

DOCS = Path(__file__).parents[1] / "docs"

Rows = Iterator[Sequence[object]]


def results(name: str) -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in sorted(RESULTS.glob(f"{name}_*.json"))]


def trials(prefix: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for report in results("accuracy"):
        yield from ((name, trial) for name, trial in sorted(report["trials"].items()) if name.startswith(prefix))


def _device(result: dict[str, Any]) -> str:
    return device_name(result["hardware"])


def _command(trial: dict[str, Any]) -> str:
    return f"`{trial['command'].removeprefix('medvit ')}`"


def _scores(*prefixes: str) -> Rows:
    yield (
        "Trial",
        "`medvit`",
        "Device",
        "Model",
        "Score",
        "95% interval",
        "Weakest class",
        "Steps",
        "Whole command, minutes",
    )
    for name, trial in (pair for prefix in prefixes for pair in trials(prefix)):
        shown, unfiltered = f"{trial['score']:.3f}", f"{trial.get('mean_dice_unfiltered', trial['score']):.3f}"
        shown += f" ({unfiltered} unfiltered)" * (unfiltered != shown)
        weakest = f"{min(trial['classes'].values()):.2f}" if "classes" in trial else ""
        figures = shown, "{:.3f} to {:.3f}".format(*trial["interval"]), weakest, trial["training"]["steps"]
        model = f"`{trial['training']['model']}`"
        yield name.split("/")[0], _command(trial), _device(trial), model, *figures, f"{trial['command_minutes']:.1f}"


def _seeds(prefix: str) -> Rows:
    yield "`medvit`", "Device", "Parameters", "Mean steps", "Score by seed", "Mean ± sd"
    groups = defaultdict(list)
    for _, trial in trials(prefix):
        groups[re.sub(r" --seed \d+", "", _command(trial)), _device(trial)].append(trial)
    for key, seeds in groups.items():
        scores = [trial["score"] for trial in seeds]
        mean = f"{fmean(scores):.3f} ± {stdev(scores):.3f}" if len(scores) > 1 else ""
        steps = round(fmean(trial["training"]["steps"] for trial in seeds))
        yield *key, f"{seeds[0]['training']['parameters']:,}", steps, ", ".join(f"{s:.3f}" for s in scores), mean


def _age() -> Rows:
    yield (
        "`medvit`",
        "Device",
        "Parameters",
        "Steps",
        "Mean absolute error, years",
        "95% interval",
        "Answering the mean",
    )
    for _, trial in trials("age/"):
        run, interval = trial["training"], "{:.1f} to {:.1f}".format(*trial["interval"])
        figures = (
            f"{run['parameters']:,}",
            run["steps"],
            f"{trial['score']:.1f}",
            interval,
            f"{trial['baseline_mae']:.1f}",
        )
        yield _command(trial).replace(AGE, "…"), _device(trial), *figures


def _step() -> Rows:
    yield "Device", "Training step", "Model", "ms (range)", "Time over ours", "Peak MB", "Share of peak"
    for report in results("step"):
        for group in report["groups"].values():
            for key, rows in group.items():
                for model, row in rows.items() if isinstance(rows, dict) and key != "inference" else ():
                    how = "" if key == "training" else f", {key.replace('_', ' ')}"
                    start = _device(report), f"{group['task']}, batch {group['batch']}{how}", f"`{model}`"
                    if "median_s" not in row:
                        yield *start, "failed", "", "", ""
                        continue
                    times = "{:.0f} ({:.0f} to {:.0f})".format(*(1e3 * row[f"{k}_s"] for k in ("median", "min", "max")))
                    yield *start, times, row.get("ratio_to_ours") or "", row["peak_mb"], f"{row['share_of_peak']:.0%}"


def _classes() -> Rows:
    yield "Device", "Job", "Seconds, 3 classes", "100 classes", "Ratio", "Peak GB, 3 classes", "100 classes"
    for report in results("classes"):
        for job, rows in report["jobs"].items():
            few, many = (row["median_s"] for row in rows.values())
            peaks = (row["peak_gb"] for row in rows.values())
            yield _device(report), job, f"{few:.1f}", f"{many:.1f}", f"{many / few:.2f}", *peaks


def _stored(benchmark: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    for report in results(benchmark):
        yield from ((_device(report), name, trial) for name, trial in report["trials"].items())


def _partial() -> Rows:
    found = list(_stored("partial"))
    yield "Device", "`missing_structures`", "Mean Dice", *(found[0][2]["classes"] if found else ())
    for device, name, trial in found:
        yield device, f"`{name}`", *(f"{x:.2f}" for x in (trial["mean_dice"], *trial["classes"].values()))


def _detection() -> Rows:
    yield "Device", "Data", "Boxes from", "mAP", "mAP at 0.5", "FROC", "Sensitivity at 1 false alarm", "Top box"
    for device, name, trial in _stored("detection"):
        for task, scores in trial["boxes"].items():
            figures = [f"{scores[key]:.2f}" for key in ("map", "map_50", "froc", "sensitivity")]
            figures[-1] += " ({:.2f} to {:.2f})".format(*scores["sensitivity_interval"])
            yield device, name, task, *figures, f"{scores['top_box']:.2f}" if name.startswith("openkbp") else ""


def _uncertainty() -> Rows:
    yield "Device", "Data", "Cases", "Mean Dice", "Rank correlation of `uncertainty` with Dice"
    for device, name, trial in _stored("detection"):
        figures = f"{trial['mean_dice']:.3f}", f"{trial['uncertainty_correlation']:.2f}"
        yield device, name, trial["boxes"]["segmentation"]["cases"], *figures


def _pretraining() -> Rows:
    yield "Device", "Data", "Labelled", "Minutes of pretraining + training", "Score by seed", "Mean ± sd"
    for device, name, trial in _stored("pretraining"):
        digits = 3 if trial["score"] == "mean_dice" else 1
        for arm, scores in trial["scores"].items():
            minutes = f"{trial['pretraining']:g} + {trial['training']:g}" if arm == "pretrained" else f"0 + {arm[8:]}"
            each, mean = ", ".join(f"{s:.{digits}f}" for s in scores), f"{fmean(scores):.{digits}f}"
            yield device, name, trial["labelled"], minutes, each, f"{mean} ± {stdev(scores):.{digits}f}"


def _finetuning() -> Rows:
    yield "Device", "Parent's data", "Cases scored", "Parent's Dice, by seed", "Change"
    for device, name, trial in _stored("finetuning"):
        before = ", ".join(f"{each['mean_dice']:.3f}" for each in trial["seeds"])
        yield device, name, trial["seeds"][0]["cases"], before, ", ".join(f"{s['change']:+.3f}" for s in trial["seeds"])


def _search() -> Rows:
    yield "Device", "Seed", "Minutes", "Trials", "The rate that is too low", "The defaults", "The winner"
    for device, name, trial in _stored("search"):
        scores = (f"{trial['scores'][role]:.3f}" for role in ("yours", "defaults", "best"))
        yield device, name, f"{trial['minutes']:.1f}", trial["trials"], *scores


def _indexing() -> Rows:
    yield "Device", "Files", "Seconds", "ms a file", "Share of the bytes read"
    for report in results("indexing"):
        for size in report["sizes"]:
            each = f"{1e3 * size['median_s'] / size['files']:.2f}"
            yield _device(report), f"{size['files']:,}", f"{size['median_s']:.1f}", each, f"{size['share_read']:.0%}"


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


def _nnunet() -> Rows:
    yield "Device", "Data", "Tool", "Minutes", "Steps", "Mean Dice", "Whole command, s", "Times medvit's, to this Dice"
    groups = defaultdict(list)
    for device, _, trial in _stored("nnunet"):
        if "mean_dice" in trial:
            groups[_with_threads(device, trial), f"{trial['data']}, {sum(trial['cases'].values())} cases"].append(trial)
    for place, group in groups.items():
        ours = [trial for trial in group if trial["tool"] == "medvit"]
        for trial in sorted(group, key=lambda trial: (_tool(trial), trial["minutes"])):
            as_good = [other["command_seconds"] for other in ours if other["mean_dice"] >= trial["mean_dice"]]
            ratio = f"{trial['command_seconds'] / min(as_good):.0f}" if as_good and trial not in ours else ""
            figures = trial["training"]["steps"], f"{trial['mean_dice']:.3f}", f"{trial['command_seconds']:.0f}"
            yield *place, _tool(trial), f"{trial['minutes']:g}", *figures, ratio


def _nnunet_prediction() -> Rows:
    yield "Device", "Scan", "Tool", "Minutes trained", "Seconds, file to file", "Processor seconds", "Peak GB"
    for device, _, trial in sorted(_stored("nnunet"), key=lambda stored: stored[:2]):
        if cost := trial.get("prediction"):
            scan = f"{trial['data']}, {'×'.join(map(str, cost['shape']))}"
            figures = cost["seconds"], cost["processor_seconds"], cost["peak_gb"]
            yield _with_threads(device, trial), scan, _tool(trial), f"{trial['minutes']:g}", *figures


def _with_threads(device: str, trial: dict[str, Any]) -> str:
    return f"{device}, threads: {trial['hardware']['threads']}"


def _tool(trial: dict[str, Any]) -> str:
    return "medvit" if trial["tool"] == "medvit" else f"nnU-Net, {trial['settings']}"


def _startup() -> Rows:
    yield "Device", "Answer to", "Processor seconds", "Share of `import torch, monai`"
    for report in results("startup"):
        answers = {f"`medvit {line}`": seconds for line, seconds in report["answer_s"].items()}
        answers["The first line of the slowest command"] = max(report["first_line_s"].values())
        for question, seconds in answers.items():
            yield _device(report), question, f"{seconds:.2f}", f"{seconds / report['import_s']:.0%}"


def _compared(benchmark: str, prefix: str = "") -> Rows:
    """The stored comparisons of designs whose names start so."""
    yield "Device", *HEADING
    for device, name, stored in _stored(benchmark):
        if name.startswith(prefix):
            yield from ((f"{device}, threads: {stored['threads']}", *row) for row in stored["rows"])


def _robustness() -> Rows:
    runs = {f"{name}, {stored['cases']} cases": stored["changes"] for _, name, stored in _stored("robustness")}
    yield "Change", *runs
    for change in dict.fromkeys(change for changes in runs.values() for change in changes):
        figures = [changes.get(change) for changes in runs.values()]
        yield change, *(_changed_score(change, scores) if scores else "" for scores in figures)


def _changed_score(change: str, scores: dict[str, float]) -> str:
    return f"{scores['score']:.3f}" if change == "plain" else f"{scores['score'] - scores['plain']:+.3f}"


def _breakdown() -> Rows:
    trials = list(_stored("breakdown"))
    parts = list(trials[0][2]["shares"]) if trials else []
    yield "Device", "Data", "Model", "Batch", "ms a step", *parts
    for device, name, trial in trials:
        yield (
            device,
            name,
            f"`{trial['model']}`",
            trial["batch"],
            trial["ms"],
            *(f"{trial['shares'][part]:.0%}" for part in parts),
        )


TABLES: dict[str, Callable[[], Rows]] = {
    "scores": lambda: _scores("hippocampus_cv", "ixi/", "vessel/", "gpu_check/"),
    "peers": lambda: _seeds("peers/"),
    "age": _age,
    "suite": lambda: _compared("suite", "defaults"),
    "variants": lambda: _compared("suite", "variants"),
    "budget": lambda: _compared("suite", "budget"),
    "few_labels": lambda: _compared("few_labels"),
    "robustness": _robustness,
    "breakdown": _breakdown,
    "partial": _partial,
    "detection": _detection,
    "uncertainty": _uncertainty,
    "pretraining": _pretraining,
    "finetuning": _finetuning,
    "search": _search,
    "indexing": _indexing,
    "step": _step,
    "classes": _classes,
    "contenders": _contenders,
    "scale": _scale,
    "nnunet": _nnunet,
    "nnunet_prediction": _nnunet_prediction,
    "startup": _startup,
}


def table(name: str) -> str:
    heading, *rows = TABLES[name]()
    return markdown_table(heading, rows) if rows else ""


def main() -> None:
    page = DOCS / "benchmarks.md"
    marked = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.S)
    write_text(page, marked.sub(lambda found: found[1] + table(found[2]) + found[3], page.read_text(encoding="utf-8")))


if __name__ == "__main__":
    main()
