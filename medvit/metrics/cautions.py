"""What a mean over classes can hide: those that were not learnt, and those with too few cases to tell."""

from collections.abc import Mapping, Sequence
from typing import Any

from medvit.errors import abridge

MIN_DICE = 0.1
FEWEST_CASES, FEWEST_MASKS = 10, 5
FEW_STEPS = 2000  # below which more training is the likeliest remedy


def unlearnt_classes(summary: Mapping[str, Any]) -> list[str]:
    """The labelled structures with next to no overlap, or the classes of which no case was recognised."""
    return [
        name
        for name, scores in summary.get("classes", {}).items()
        if (scores.get("recall") is not None and scores["dice"] < MIN_DICE) or scores.get("sensitivity") == 0
    ]


def unlearnt_warning(names: Sequence[str], segments: bool, training: Mapping[str, Any] | None) -> str:
    """`training` is the summary's, if these are a run's own validation cases."""
    sign = f"Dice below {MIN_DICE}" if segments else "no case recognised"
    finer = ", or set a finer spacing if it is thin" if segments else ""
    if training is None:
        remedy = "If the run's own report is better, these scans or labels differ from those that it was trained on."
    elif training["steps"] < FEW_STEPS:
        smaller = ", and leave roi_size and patch_stages at auto" if segments else ""
        remedy = f"Training had only {training['steps']:,} steps. Raise max_minutes or max_epochs{smaller}."
    else:
        remedy = f"Check the labels with medvit inspect. Then add cases of it{finer}."
    remedy += " If you set learning_rate, lower it." * (training is not None)
    return f"{abridge(names, 12)} {'was' if len(names) == 1 else 'were'} not learnt ({sign}). {remedy}"


def scarce_warnings(summary: Mapping[str, Any]) -> list[str]:
    """A warning if a class has too few cases for its scores to say much."""
    counts = {name: each.get("scored_cases", each.get("cases")) for name, each in summary.get("classes", {}).items()}
    fewest = FEWEST_MASKS if "mean_dice" in summary else FEWEST_CASES
    scarce = [f"{name} ({count})" for name, count in counts.items() if count < fewest]
    warning = f"Too few cases to score {abridge(scarce, 12)}: below {fewest}, chance decides much of a score."
    return [f"{warning} Read its interval, and score more cases, as medvit cv does."] if scarce else []


def is_of_scores(warning: str) -> bool:
    """Whether it is one of this module's, which hold for one set of scores and not for a pool of several."""
    return warning.startswith("Too few cases to score") or " not learnt (" in warning
