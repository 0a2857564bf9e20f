"""One trial of a search: a training run that leaves only its curves and its scores."""

import gc
import io
import itertools
import math
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ignite.engine import Events

from medvit.bundle.exits import plain_errors
from medvit.engines.tensorboard import log_final_scores
from medvit.engines.trainer import Trainer
from medvit.engines.validation import Validator
from medvit.metrics.intervals import defined, resamples
from medvit.training.opening import open_training

LOOKS = (0.4, 0.7)  # shares of the budget; earlier, a high rate looks worse than it will end
LOOK_CASES = 8
DRAWS = 300
NO_VALIDATION = {"val_interval": 10**9, "final_weights": "last", "patience": None}


@dataclass(frozen=True)
class Outcome:
    """A trial's result. `draws` are its scores on resamples of the cases, the same ones in every trial."""

    score: float | None
    steps: int
    pruned: bool = False
    draws: tuple[float | None, ...] = ()


def run_trial(settings: Mapping[str, Any], times_steps: bool, should_stop: Callable[[int, float], bool]) -> Outcome:
    """Train and score. `should_stop` gets the number of each look at a few validation cases, and their score."""
    gc.collect()  # the last trial's network and optimiser are in reference cycles
    with plain_errors(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # the search has said it all
        parser = open_training([], {**settings, **NO_VALIDATION}).parser
        parser.update({"request": replace(parser["request"], times_steps=times_steps)})
        experiment, trainer, validator = map(
            parser.get_parsed_content, ("experiment", "train::trainer", "validate::evaluator")
        )
        looks: list[float | None] = []
        pruned = False

        def look() -> None:
            nonlocal pruned
            if trainer.schedule.restarts:
                return  # trials would be at unlike places in their cycles
            if len(looks) < len(LOOKS) and LOOKS[len(looks)] <= trainer.progress < 1:
                looks.append(score := _score(trainer, validator, max(LOOK_CASES, validator.scorer.fewest_cases)))
                if pruned := score is not None and should_stop(len(looks), score):
                    trainer.terminate()

        trainer.add_event_handler(Events.ITERATION_COMPLETED, look)
        trainer.run()
        trainer.check_ending()
        score = looks[-1] if pruned else _score(trainer, validator, len(validator.dataset))
        log_final_scores(experiment.folder.tensorboard, {validator.scorer.name: score}, trainer.tally.steps)
        units = [experiment.data.patients.get(name, name) for name in experiment.split.val]
        return Outcome(score, trainer.tally.steps, pruned, () if pruned else _draws(validator, units))


def _score(trainer: Trainer, validator: Validator, cases: int) -> float | None:
    with trainer.paused("validation_seconds"), trainer.weights.averaged():
        validator.choose(cases)
        validator.run()
    return defined(validator.scores.get(validator.scorer.name, math.nan))


def _draws(validator: Validator, units: list[str]) -> tuple[float | None, ...]:
    def score(weights: np.ndarray) -> float | None:
        drawn = [validator.results[i] for i in np.repeat(np.arange(len(units)), weights.astype(int))]
        return defined(validator.scorer.summarize(drawn).get(validator.scorer.name, math.nan))

    return tuple(map(score, itertools.islice(resamples(units), DRAWS)))
