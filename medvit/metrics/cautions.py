"""What a mean over classes can hide: those that were not learnt, and those with too few cases to tell."""

from collections.abc import Mapping, Sequence
from typing import Any

from medvit.errors import abridge

FEWEST_CASES = 10
FEW_STEPS = 2000  # below which more training is the likeliest remedy


def unlearnt_warnings(
    names: Sequence[str], sign: str, training: Mapping[str, Any] | None, if_short: str = "", if_long: str = ""
) -> list[str]:
    """`training` is the summary's, if these are a run's own validation cases. `if_` are a task's own remedies."""
    if training is None:
        remedy = "If the run's own report is better, these scans or labels differ from those that it was trained on."
    elif training["steps"] < FEW_STEPS:
        remedy = f"Training had only {training['steps']:,} steps. Raise max_minutes or max_epochs{if_short}."
    else:
        remedy = f"Check the labels with medvit inspect. Then add cases of it{if_long}."
    remedy += " If you set learning_rate, lower it." * (training is not None)
    return (
        [f"{abridge(names, 12)} {'was' if len(names) == 1 else 'were'} not learnt ({sign}). {remedy}"] if names else []
    )


def scarce_warnings(counts: Mapping[str, int], fewest: int = FEWEST_CASES) -> list[str]:
    """A warning if a class has too few cases for its scores to say much."""
    scarce = [f"{name} ({count})" for name, count in counts.items() if count < fewest]
    warning = f"Too few cases to score {abridge(scarce, 12)}: below {fewest}, chance decides much of a score."
    return [f"{warning} Read its interval, and score more cases, as medvit cv does."] if scarce else []
