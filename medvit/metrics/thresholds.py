"""Choosing a threshold on a probability, and scoring at one. A case is positive at the threshold or above it."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from medvit.metrics.intervals import bootstrap, defined, ratio, share_interval, spanning


def choose_threshold(positive: np.ndarray, probability: np.ndarray) -> float | None:
    """The one with the highest sum of sensitivity and specificity (Youden), halfway between two cases.

    Of equally good ones it is the middle one. None, if a class has no case or no threshold does better than chance.
    """
    levels, rank = np.unique(probability, return_inverse=True)
    positives, negatives = (np.bincount(rank[side], minlength=len(levels)).cumsum() for side in (positive, ~positive))
    # Youden's index just above each level, times both counts, so that ties are exact.
    gains = negatives * positive.sum() - positives * (~positive).sum()
    if gains.max(initial=0) <= 0:
        return None
    best = np.flatnonzero(gains == gains.max())
    below, above = levels[best[(len(best) - 1) // 2] :][:2]
    return float(max((below + above) / 2, np.nextafter(below, 1)))


def at_threshold(
    positive: np.ndarray, probability: np.ndarray, threshold: float, units: Sequence[Hashable]
) -> dict[str, Any]:
    """Sensitivity, specificity and the predictive values, with intervals that take the threshold as given."""
    called = probability >= threshold
    among = {"sensitivity": positive, "specificity": ~positive, "ppv": called, "npv": ~called}
    counted, right = np.array(list(among.values())), called == positive

    def shares(weights: np.ndarray) -> np.ndarray:
        return ratio((counted & right) @ weights, counted @ weights)

    scores: dict[str, Any] = {"threshold": threshold}
    drawn = bootstrap(shares, units)
    for key, share, cases, interval in zip(among, shares(np.ones(len(units))), counted, drawn, strict=True):
        count = len({unit for unit, has in zip(units, cases, strict=True) if has})
        scores |= {
            key: defined(share),
            f"{key}_interval": interval and spanning(interval, share_interval(share, count)),
        }
    return scores
