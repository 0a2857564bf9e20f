"""Scores during training, on the cached validation cases. The final scores come from the predictor."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.engines import IterationEvents, SupervisedEvaluator
from torch import Tensor, nn

from medvit.device import ranks
from medvit.engines.events import BETWEEN_STEPS, TrainingEvents, silence_exception_log
from medvit.engines.inferers import logits_in_slabs
from medvit.engines.progress import showing
from medvit.engines.trainer import Trainer
from medvit.planning.plan import Plan

AUTO_VALIDATIONS = 10
MAX_VALIDATION_SHARE = 0.1  # of the training time, where validation comes on top of a timed budget
BUDGET_SHARE = 0.04  # likewise, where it counts against the budget
TURN_SHARE = 0.01  # of that budget, for one validation


class Scorer(ABC):
    """Turns each case's outputs into a result, and the results into scores.

    Attributes:
        name: of the score that picks the best weights.
        fewest_cases: the smallest number of cases on which that score still says something.
    """

    name: str
    lower_is_better = False
    fewest_cases = 30

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def decide(self, logits: Tensor) -> Tensor:
        """The prediction for some logits, on the host. A large scan comes in slabs, whose results are joined."""
        return logits.cpu().double()

    def measure(self, decided: Tensor, label: Tensor) -> Any:
        """One case's result, from its prediction and its label."""
        return label.numpy(), decided.numpy()

    @abstractmethod
    def summarize(self, results: Sequence[Any]) -> dict[str, float]: ...

    def figures(self, results: Sequence[Any], example: Mapping[str, Any]) -> dict[str, Any]:
        """Figures for TensorBoard, by name. `example` is the first case, with what was `decided` for it."""
        return {}


class Validator(SupervisedEvaluator):
    """Scores each `chosen` case once, however many ranks there are. `results` then holds them, in order."""

    def __init__(
        self,
        device: torch.device,
        dataset: Any,
        network: nn.Module,
        inferer: Any,
        scorer: Scorer,
        precision: str = "fp32",
        val_handlers: list | None = None,
        postprocessing: Any = None,
        key_val_metric: dict | None = None,
    ) -> None:
        super().__init__(
            device,
            ranks.share_of(range(len(dataset))),
            network,
            inferer=inferer,
            postprocessing=postprocessing,
            key_val_metric=key_val_metric,
            val_handlers=val_handlers,
            decollate=False,
        )
        silence_exception_log(self.logger)
        self.dataset = dataset
        self.scorer = scorer
        self.precision = precision
        self.results: list[Any] = []
        self.scores: dict[str, float] = {}
        self.example: dict[str, Any] = {}
        self._measured: dict[int, Any] = {}
        self.chosen = list(range(len(dataset)))

    def choose(self, count: int) -> None:
        """From now on, score only so many cases, evenly spread over the data set."""
        total = len(self.dataset)
        self.chosen = np.linspace(0, total, min(count, total), endpoint=False, dtype=int).tolist()
        self.data_loader = ranks.share_of(self.chosen)
        self.state.epoch_length = len(self.data_loader)

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        self._measured = {}
        if self.state.epoch_length:
            with showing(self, "Validating"):
                super().run(global_epoch)
        measured = {index: result for part in ranks.gather(self._measured) for index, result in part.items()}
        self.results = [measured[index] for index in sorted(measured)]
        self.scores = self.scorer.summarize(self.results) if len(self.results) == len(self.chosen) > 0 else {}
        self.state.metrics.update({f"val_{name}": score for name, score in self.scores.items()})

    def _iteration(self, engine: Any, index: Any) -> dict:
        sample = self.dataset[index]
        image = sample["image"][None]
        parts = []
        with self.mode(self.network):
            for logits in logits_in_slabs(self.inferer, image, self.network, self.state.device, self.precision):
                parts.append(self.scorer.decide(logits))
        decided = torch.cat(parts)
        measured = self.scorer.measure(decided, sample["label"])
        self._measured[index] = np.where(sample["unknown"], np.nan, measured) if "unknown" in sample else measured
        if index == 0:
            self.example = {**sample, "decided": decided}
        whole = logits[None].float() if len(parts) == 1 else None  # a large scan's logits never exist at once
        label = sample["label"][None].to(logits.device)
        self.state.output = {"image": image, "label": label, "pred": whole}
        self.fire_event(IterationEvents.FORWARD_COMPLETED)
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output


class ValidationTimer:
    """Runs the validator during training. The last weights are left to the final scores.

    With `auto`, a timed run counts validation against its budget, and scores only as many cases as fit. Where
    validation picks the weights or stops the run, it scores every case, and the last weights too.

    Args:
        interval: in epochs. `auto` is each tenth of the budget; a timed run passes over a turn while validation has
            taken more than a tenth of its time.
    """

    def __init__(self, validator: Validator, interval: int | str = "auto") -> None:
        self.validator = validator
        self.interval = interval

    def attach(self, trainer: Trainer) -> None:
        self._score_decides = trainer.weights.final == "best" or trainer.weights.patience is not None
        timed = self.interval == "auto" and bool(trainer.schedule.max_minutes)
        trainer.counts_validation = timed and not self._score_decides
        for event in BETWEEN_STEPS:
            trainer.add_event_handler(event, self._after_step)
        # A validation can outlast the notice that a scheduler gives.
        self.validator.add_event_handler(
            Events.ITERATION_COMPLETED, lambda: self.validator.terminate() if trainer.stop_signal else None
        )

    def _is_due(self, trainer: Trainer) -> bool:
        tally = trainer.tally
        if tally.validation_owed or (trainer.done and self._score_decides):
            return True
        if isinstance(self.interval, int):
            return tally.steps % (self.interval * trainer.schedule.iterations_per_epoch) == 0
        share = BUDGET_SHARE if trainer.counts_validation else MAX_VALIDATION_SHARE
        if trainer.done or (trainer.schedule.max_minutes and tally.validation_seconds > share * tally.seconds):
            return False
        return int(trainer.progress * AUTO_VALIDATIONS) > int(tally.validated_at * AUTO_VALIDATIONS)

    def _validate(self, trainer: Trainer) -> None:
        validator = self.validator
        tally = trainer.tally
        epoch = max(trainer.state.epoch, 1)
        if trainer.counts_validation:
            if not tally.validation_cases and len(validator.dataset) > validator.scorer.fewest_cases:
                tally.validation_cases = self._count_affordable_cases(trainer, epoch)
                if tally.validation_cases == ranks.world_size():
                    return  # the timing has just scored those cases
            validator.choose(tally.validation_cases or validator.scorer.fewest_cases)
        validator.run(epoch)

    def _count_affordable_cases(self, trainer: Trainer, epoch: int) -> int:
        """Time one case on each rank, and return how many fit into one validation's share of the budget."""
        self.validator.choose(ranks.world_size())
        start = time.perf_counter()
        self.validator.run(epoch)
        seconds = ranks.highest(time.perf_counter() - start)[0]
        allowed_seconds = TURN_SHARE * 60 * (trainer.schedule.max_minutes or 0)
        rounds = max(int(allowed_seconds / seconds), 1)
        return max(rounds * ranks.world_size(), self.validator.scorer.fewest_cases)

    def _after_step(self, trainer: Trainer) -> None:
        if not self._is_due(trainer):
            return
        trainer.read_loss()
        tally = trainer.tally
        trainer.monitor.check_weights(tally)  # a checkpoint follows
        with trainer.paused("validation_seconds"), trainer.weights.averaged():
            ranks.copy_buffers_from_first(trainer.network)
            self._validate(trainer)
            score = self.validator.scores.get(self.validator.scorer.name)
            if score is not None:
                trainer.weights.record(score, tally.steps, self.validator.scorer.lower_is_better)
        tally.validation_owed = len(self.validator.results) < len(self.validator.chosen)
        if tally.validation_owed:
            return
        tally.validated_at = trainer.progress
        may_stop = trainer.progress < 1 and not trainer.schedule.restarts  # a restart lowers the score for a while
        tally.stopped_early = trainer.weights.out_of_patience and may_stop
        tally.history.append(tally.entry(score, len(self.validator.chosen)))
        trainer.fire_event(TrainingEvents.VALIDATED)
