"""Seeded 95% percentile bootstrap intervals.

A resample is a vector of weights, how often each case was drawn, so a statistic can sort its cases once.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 1000
MIN_DEFINED = 200  # of the resamples; fewer say too little about the tails
SEED = 0

Row = Mapping[str, Any]
Interval = list[float] | None
Statistic = Callable[[np.ndarray], float]


def defined(value: Any) -> float | None:
    """A plain float, or None for NaN, which JSON cannot hold."""
    return float(value) if math.isfinite(value) else None


def ratio(numerator: ArrayLike, denominator: ArrayLike) -> np.ndarray:
    """The quotient, with NaN for 0 / 0 and no warning."""
    with np.errstate(invalid="ignore"):
        return np.true_divide(numerator, denominator)


def units_of(rows: Sequence[Row]) -> list[Hashable]:
    """What each row is drawn with: its patient if it names one, or else its case alone."""
    return [
        ("case", str(row["case"])) if row.get("patient") in (None, "") else ("patient", str(row["patient"]))
        for row in rows
    ]


def resamples(units: Sequence[Hashable]) -> Iterator[np.ndarray]:
    """One weight per case, many times over. Cases of one unit are drawn together. One unit yields nothing."""
    numbers = {unit: number for number, unit in enumerate(sorted(set(units), key=repr))}
    unit_of_case, count = np.array([numbers[unit] for unit in units]), len(numbers)
    random = np.random.default_rng(SEED)
    for _ in range(RESAMPLES if count > 1 else 0):
        yield np.bincount(random.integers(count, size=count), minlength=count)[unit_of_case].astype(float)


def percentile_interval(draws: ArrayLike) -> Interval:
    values = np.asarray(draws, dtype=float)
    values = values[np.isfinite(values)]
    return np.percentile(values, [2.5, 97.5]).tolist() if len(values) >= MIN_DEFINED else None


def bootstrap(statistics: Callable[[np.ndarray], ArrayLike], units: Sequence[Hashable]) -> list[Interval]:
    """An interval for each number that `statistics` computes from the cases' weights. NaN draws are left out."""
    width = np.size(statistics(np.ones(len(units))))
    draws = np.reshape([statistics(weights) for weights in resamples(units)], (-1, width))
    return [percentile_interval(column) for column in draws.T]


def paired_difference(
    reference: Sequence[Statistic], other: Sequence[Statistic], units: Sequence[Hashable]
) -> tuple[float | None, Interval]:
    """`other` minus `reference`, each the mean over its seeds' statistics, on the same resamples of the cases."""
    random = np.random.default_rng(SEED + 1)

    def mean(seeds: Sequence[Statistic], weights: np.ndarray) -> float:
        return sum(statistic(weights) for statistic in seeds) / len(seeds)

    def draw(seeds: Sequence[Statistic]) -> list[Statistic]:
        # Drawing n of n would shrink the variance by (n - 1) / n: a third, with three seeds.
        return [seeds[i] for i in random.integers(len(seeds), size=max(len(seeds) - 1, 1))]

    draws = [mean(draw(other), weights) - mean(draw(reference), weights) for weights in resamples(units)]
    everyone = np.ones(len(units))
    return defined(mean(other, everyone) - mean(reference, everyone)), percentile_interval(draws)
