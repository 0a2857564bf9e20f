"""The one score that stands for a task."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Headline:
    """`key` is its name in summary.json.

    Attributes:
        from_rows: from the rows of cases.csv to the score as a function of the sorted cases' weights, and their units.
        truth_column: the column there that the labels alone decide. One that ends in `_` is a prefix.
        span: the most by which two such scores can differ.
    """

    key: str
    name: str
    from_rows: Callable
    truth_column: str
    lower_is_better: bool = False
    span: float = 1.0

    def truth(self, row: Mapping[str, Any]) -> dict[str, Any]:
        prefix = self.truth_column.endswith("_")
        return (
            {key: row[key] for key in row if key.startswith(self.truth_column)}
            if prefix
            else {"": row[self.truth_column]}
        )


def as_score(value: float, sign: str = "") -> str:
    """Four decimals, unless the score's units are so small that they would hide it."""
    return f"{value:{sign}.3g}" if 0 < abs(value) < 1e-3 else f"{value:{sign}.4f}"
