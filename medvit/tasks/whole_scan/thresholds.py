"""The setting `threshold`: training chooses it on its validation cases, and all that comes later is given it."""

from collections.abc import Hashable, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError, field_validator

from medvit.metrics.thresholds import at_threshold, choose_threshold
from medvit.tasks.options import AUTO, NUMBER, OR_NULL, Options
from medvit.tasks.task import Summary

AT_THRESHOLD = "at_threshold"  # the key in a summary, and the column in predictions.csv
FLATTERED = (
    "These cases chose the threshold, which flatters the sensitivity and specificity at it. "
    "medvit evaluate applies it unchanged to a test set."
)
_Threshold = Annotated[Annotated[float, Field(ge=0, le=1), NUMBER] | None, OR_NULL]


class ThresholdOptions(Options, frozen=True):
    threshold: Any = AUTO  # only training's config lacks it

    @field_validator("threshold")
    @classmethod
    def _check_threshold(cls, value: Any) -> Any:
        try:
            return TypeAdapter(_Threshold | list[_Threshold]).validate_python(value)  # type: ignore[operator]
        except ValidationError:
            raise ValueError("Give a probability from 0 to 1, or null. Only validation cases may choose one") from None


def score_threshold(
    given: Any, truth: np.ndarray, probability: np.ndarray, units: Sequence[Hashable]
) -> Summary | None:
    """`truth` is 1 for a positive case. None if there is no threshold."""
    threshold = choose_threshold(truth == 1, probability) if given == AUTO else given
    if threshold is None or not len(truth):
        return None
    return at_threshold(truth == 1, probability, threshold, units) | {"chosen_on_these_cases": given == AUTO}
