"""Each column is scored as a classification of two classes, on its known cells. Overall scores are their means."""

import math
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from medvit.metrics import classification
from medvit.metrics.calibration import calibration
from medvit.metrics.classification import PROBABILITY, WeightedScores
from medvit.metrics.intervals import Statistic, bootstrap, mean_interval, ratio, spanning, units_of
from medvit.tasks.task import Summary
from medvit.tasks.whole_scan.columns import read_columns
from medvit.tasks.whole_scan.thresholds import AT_THRESHOLD, score_threshold

ANSWERS = ("no", "yes")
OVERALL = ("auc", "balanced_accuracy", "sensitivity", "specificity", "f1")


def two_classes(truth: np.ndarray, probability: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One column's known cells, as class indices and the probabilities of `ANSWERS`."""
    known = np.isfinite(truth)
    return truth[known].round().astype(int), np.column_stack([1 - probability[known], probability[known]])


def mean_auc(truth: np.ndarray, probabilities: np.ndarray) -> Statistic:
    """As a function of the cases' weights, over the columns that have both answers."""
    columns = [
        (np.isfinite(true), WeightedScores(*two_classes(true, probability)))
        for true, probability in zip(truth.T, probabilities.T, strict=True)
        if (true == 0).any() and (true == 1).any()
    ]
    return lambda weights: float(ratio(sum(each.class_auc(weights[known])[1] for known, each in columns), len(columns)))


def auc_statistic(rows: Sequence[Mapping[str, Any]]) -> tuple[Statistic, list[Hashable]]:
    rows = sorted(rows, key=lambda row: str(row["case"]))
    return mean_auc(*read_columns(rows, PROBABILITY)[1:]), units_of(rows)


def summarize_columns(rows: Sequence[Mapping[str, Any]], thresholds: Sequence[Any] = ()) -> Summary:
    """`thresholds` has each column's: a number, `auto` or None."""
    names, truth, probabilities = read_columns(rows, PROBABILITY)
    each = zip(names, truth.T, probabilities.T, thresholds or [None] * len(names), strict=True)
    columns = {name: _column(rows, *its) for name, *its in each}
    scored = [scores for scores in columns.values() if scores["auc"] is not None]
    summary: Summary = {key: fmean(scores[key] for scores in scored) if scored else None for key in OVERALL}
    summary["auc_interval"] = None
    if scored:
        least = mean_interval(*([scores[key] for scores in scored] for key in ("auc", "auc_interval")))
        summary["auc_interval"] = spanning(bootstrap(mean_auc(truth, probabilities), units_of(rows))[0], least)
    notes = [
        f"{name} lacks cases of yes or of no, so it has no AUC and is left out of the means."
        for name, scores in columns.items()
        if scores["auc"] is None
    ]
    unlearnt = [name for name, scores in columns.items() if scores["auc"] is not None and scores["auc"] <= 0.5]
    return {**summary, "columns": columns, "notes": notes, "unlearnt_classes": unlearnt}


def _column(rows: Sequence[Mapping[str, Any]], truth: np.ndarray, probability: np.ndarray, threshold: Any) -> Summary:
    known = [row for row, value in zip(rows, truth, strict=True) if math.isfinite(value)]
    labels, probabilities = two_classes(truth, probability)
    own = classification.case_rows([row["case"] for row in known], probabilities, ANSWERS, [ANSWERS[i] for i in labels])
    scores = (
        classification.summarize([a | {"patient": b.get("patient")} for a, b in zip(own, known, strict=True)])
        if own
        else {}
    )
    keys = [key + ending for key in classification.SCORES for ending in ("", "_interval")]
    return {key: scores.get(key) for key in keys} | {
        "yes": int(labels.sum()),
        "no": int((1 - labels).sum()),
        "calibration": calibration(labels, probabilities, units_of(known)) if known else None,
        AT_THRESHOLD: score_threshold(threshold, labels, probabilities[:, 1], units_of(known)),
    }
