"""The one score that stands for each task."""

from collections.abc import Callable
from dataclasses import dataclass

from medvit.metrics import classification, segmentation


@dataclass(frozen=True)
class Headline:
    """`from_rows` reads cases.csv for resampling. `truth_column` is the column there that the labels alone decide."""

    key: str
    name: str
    from_rows: Callable
    truth_column: str


HEADLINES = {
    "segmentation": Headline("mean_dice", "mean Dice", segmentation.headline, "truth_ml"),
    "classification": Headline("auc", "AUC", classification.headline, "label"),
}
