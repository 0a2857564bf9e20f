"""An export's configs/predict.json: the run's prediction settings, and what medvit works out from its plan."""

from dataclasses import dataclass, field
from typing import Any

RECIPE_FILE = "configs/predict.json"


@dataclass(frozen=True)
class MaskRecipe:
    """How windows make a mask.

    Attributes:
        size_steps: those in which a window may be stretched, or None.
        thinnest: the least size of such a window.
        region_classes: the class that is painted for each region, where regions are painted.
        membership: for each class, the regions that it is part of, where regions cross.
        value_type: the mask's NumPy type.
    """

    overlap: float
    stretch: float
    size_steps: list[int] | None
    thinnest: list[int]
    largest_component: list[int]
    value_type: str
    region_classes: list[int] = field(default_factory=list)
    membership: list[list[bool]] = field(default_factory=list)


@dataclass(frozen=True)
class RowRecipe:
    """How one pass over the whole scan makes a row.

    Attributes:
        prefix: starts the name of each output's column.
        thresholds: one for each finding, or a single one between two classes. None where there is none.
        calibration: a classifier's `temperature`, `biases` and `frequencies`, if it is calibrated.
    """

    prefix: str
    thresholds: list[float | None]
    calibration: dict | None = None


@dataclass(frozen=True)
class Recipe:
    """It has either `mask` or `row`. Names and other text of the user's are in the plan, and not here.

    Attributes:
        plan_format: the `format_version` of the plan that this script can read.
        keeps_units: for each channel, whether a value means the same to the network in every scan.
        flip_axes: those whose flips are averaged.
        mirrored_classes: the class that each class becomes in a left-right flip. Empty if none changes.
        sigmoid, raw: whether the outputs are separate probabilities, or plain numbers. Otherwise they are classes.
    """

    plan_format: int
    keeps_units: list[bool]
    flip_axes: list[int]
    mirrored_classes: list[int]
    sigmoid: bool
    raw: bool
    mask: MaskRecipe | None = None
    row: RowRecipe | None = None

    @classmethod
    def from_dict(cls, content: dict) -> "Recipe":
        parts: dict[str, Any] = {
            "mask": content["mask"] and MaskRecipe(**content["mask"]),
            "row": content["row"] and RowRecipe(**content["row"]),
        }
        return cls(**content | parts)
