"""report.html: one file that shows how a model scored, and where it failed."""

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from medvit.atomic import write_text
from medvit.data.documents import read_json
from medvit.data.tables import read_own_table
from medvit.metrics.classification import from_rows
from medvit.metrics.intervals import Row
from medvit.metrics.segmentation import ScoreTable
from medvit.reports import plots
from medvit.reports.slices import View, planes_figure

SHOWN = 2  # scans in each gallery
LISTED = 10  # cases in a table

ViewOf = Callable[[str], View]


def write_report(folder: Path, title: str, history: Sequence[Mapping[str, Any]], view_of: ViewOf) -> None:
    """Write report.html from the folder's summary.json and cases.csv. `view_of` loads a case that is to be shown."""
    summary, rows = read_json(folder / "summary.json"), read_own_table(folder / "cases.csv")
    content = CONTENT[summary["task"]](summary, rows, view_of) if rows else {}  # a run may hold no case out
    curves = plots.curves_figure(history) if history else None
    environment = Environment(loader=PackageLoader("medvit.reports"), autoescape=True, trim_blocks=True)
    environment.filters |= {"number": _number, "data_url": _data_url}
    template = environment.get_template(f"{summary['task']}.html" if rows else "base.html")
    write_text(folder / "report.html", template.render(title=title, summary=summary, curves=curves, **content))


def _number(value: float | None, digits: int = 3) -> str:
    return "–" if value is None or np.isnan(value) else f"{value:,.{digits}f}"


def _data_url(figure: Figure) -> str:
    return "data:image/png;base64," + base64.b64encode(plots.render(figure)).decode("ascii")


def _picture(case: str, view_of: ViewOf, class_names: Sequence[str]) -> Figure:
    # The caption names the case: a browser has fonts for every script.
    return planes_figure(replace(view_of(case), title=""), class_names)


def _segmentation(summary: Mapping[str, Any], rows: Sequence[Row], view_of: ViewOf) -> dict[str, Any]:
    table = ScoreTable(rows)
    names, means = summary.get("class_names", table.classes), table.case_dice()
    ranked = [i for i in np.argsort(means, kind="stable") if np.isfinite(means[i])]
    worst = ranked[: min(SHOWN, (len(ranked) + 1) // 2)]
    typical = sorted(ranked[len(worst) :], key=lambda i: abs(means[i] - means[ranked[len(ranked) // 2]]))[:SHOWN]
    missed = np.nansum(table.values["missed_lesions"], axis=1)
    missing = [i for i in ranked if missed[i] and i not in worst][:SHOWN]

    def entry(i: int) -> dict[str, Any]:
        weakest = int(np.nanargmin(table.values["dice"][i]))
        scores = {key: values[i, weakest] for key, values in table.values.items()}
        return {"case": table.cases[i], "mean_dice": means[i], "weakest": table.classes[weakest], **scores}

    def gallery(chosen: Sequence[int]) -> list[dict[str, Any]]:
        return [entry(i) | {"figure": _picture(table.cases[i], view_of, names)} for i in chosen]

    return {
        "spread": plots.dice_figure(table.values["dice"], table.classes),
        "lowest": [entry(i) for i in ranked[:LISTED]],
        "galleries": {
            "Worst cases": gallery(worst),
            "Other cases with a missed lesion": gallery(missing),
            "Typical cases": gallery([i for i in typical if i not in missing]),
        },
    }


def _classification(summary: Mapping[str, Any], rows: Sequence[Row], view_of: ViewOf) -> dict[str, Any]:
    truth, probabilities, names = from_rows(rows)
    confidence = probabilities.max(1)
    wrong = sorted(np.flatnonzero(probabilities.argmax(1) != truth).tolist(), key=lambda i: -confidence[i])
    mistakes = [{**rows[i], "confidence": confidence[i]} for i in wrong[:LISTED]]
    return {
        "figures": {
            "ROC curve": plots.roc_figure(truth, probabilities, names),
            "Precision-recall curve": plots.precision_recall_figure(truth, probabilities, names),
            "Calibration curve": plots.calibration_figure(truth, probabilities, names),
            "Confusion matrix": plots.confusion_figure(summary["confusion_matrix"], names),
        },
        "wrong": len(wrong),
        "mistakes": mistakes,
        "gallery": [entry | {"figure": _picture(entry["case"], view_of, [])} for entry in mistakes[: 2 * SHOWN]],
    }


CONTENT = {"segmentation": _segmentation, "classification": _classification}
