"""Errors in the targets' own units. With several columns, each overall score is the mean of theirs."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from medvit.metrics.intervals import Statistic, bootstrap, defined, for_few, mean_of, ratio, units_of
from medvit.tasks.task import Summary
from medvit.tasks.whole_scan.columns import read_columns

PREDICTED = "pred_"
ERRORS = {"mae": (0, math.inf), "rmse": (0, math.inf), "r2": (-math.inf, 1), "bias": (-math.inf, math.inf)}  # bounds


def errors(truth: np.ndarray, answers: np.ndarray, weights: np.ndarray | None = None) -> dict[str, np.ndarray]:
    """Each of `ERRORS` for each column, over its known cells, with the cases weighted."""
    known = np.isfinite(truth) * (1.0 if weights is None else weights[:, None])

    def mean(values: np.ndarray) -> np.ndarray:
        return ratio((np.nan_to_num(values) * known).sum(0), known.sum(0))

    error, spread = answers - truth, mean((truth - mean(truth)) ** 2)
    spread[spread <= (1e-12 * mean(truth)) ** 2] = np.nan  # all alike but for rounding
    r2 = 1 - mean(error**2) / spread
    return {"mae": mean(abs(error)), "rmse": np.sqrt(mean(error**2)), "r2": r2, "bias": mean(error)}


def mae_statistic(rows: Sequence[Mapping[str, Any]]) -> tuple[Statistic, list[Hashable]]:
    rows = sorted(rows, key=lambda row: str(row["case"]))
    _, truth, answers = read_columns(rows, PREDICTED)
    scored = np.isfinite(truth).any(0)
    return lambda weights: mean_of(errors(truth, answers, weights)["mae"], scored), units_of(rows)


def summarize_errors(rows: Sequence[Mapping[str, Any]], means: Sequence[float]) -> Summary:
    """`means` are the training cases'. `baseline_mae` is the error of answering them."""
    names, truth, answers = read_columns(rows, PREDICTED)
    units, known = units_of(rows), np.isfinite(truth)

    def table(weights: np.ndarray) -> np.ndarray:
        """A row for each score: the mean over the columns, and then each column's."""
        found = [*errors(truth, answers, weights).values(), errors(truth, np.array(means), weights)["mae"]]
        return np.array([[mean_of(each, known.any(0)), *each] for each in found])

    bounds, values = {**ERRORS, "baseline_mae": ERRORS["mae"]}, table(np.ones(len(rows)))
    intervals = iter(bootstrap(lambda weights: table(weights).ravel(), units))
    counts = [
        len({unit for unit, has in zip(units, column, strict=True) if has}) for column in (known.any(1), *known.T)
    ]
    overall, *each = entries = [dict[str, Any]() for _ in counts]
    for key, row in zip(bounds, values, strict=True):
        for entry, value, count in zip(entries, row, counts, strict=True):
            entry |= {key: defined(value), f"{key}_interval": for_few(next(intervals), value, count, bounds[key])}
    columns = dict(zip(names, each, strict=True))
    notes = [f"No case has a value for {name}, so it is not scored." for name in names if columns[name]["mae"] is None]
    if len(names) > 1:
        notes.append("The overall errors are means over the columns, whatever their units. Read each column's own.")
    unlearnt = [name for name, its in columns.items() if its["mae"] is not None and its["mae"] >= its["baseline_mae"]]
    return {**overall, "columns": columns, "notes": notes, "unlearnt_classes": unlearnt}
