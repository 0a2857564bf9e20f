"""Scores during training, on the cached validation cases. The final scores come from the predictor."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.engines import IterationEvents, SupervisedEvaluator
from torch import Tensor, nn

from medvit.data.plan import Plan
from medvit.engines import ranks
from medvit.engines.inferers import WindowInferer
from medvit.engines.runtime import autocast
from medvit.engines.trainer import BETWEEN_STEPS, Trainer, TrainingEvents, silence_exception_log
from medvit.metrics import classification
from medvit.transforms.postprocess import to_classes, to_probabilities

AUTO_VALIDATIONS = 10
MAX_VALIDATION_SHARE = 0.1


class DiceScorer:
    """Dice per structure on the network's grid, by the same rule for empty masks as the final scores."""

    name = "mean_dice"

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def decide(self, logits: Tensor) -> Tensor:
        return to_classes(to_probabilities(logits, self.plan), self.plan).short().cpu()

    def measure(self, decided: Tensor, label: Tensor) -> Any:
        count = len(self.plan.classes)
        pairs = (label[0].int() * count + decided)[label[0] >= 0]
        confusion = torch.bincount(pairs, minlength=count**2).reshape(count, count).numpy()
        members = np.array(self.plan.membership, float)
        overlap = np.einsum("ts,tp,ps->s", members, confusion, members)
        sizes = (confusion.sum(0) + confusion.sum(1)) @ members
        return np.where(sizes > 0, 2 * overlap / np.maximum(sizes, 1), np.nan)

    def summarize(self, results: Sequence[Any]) -> dict[str, float]:
        columns = zip(self.plan.structures, np.transpose(results), strict=True)
        scores = {f"dice/{name}": float(np.nanmean(dice)) for name, dice in columns if not np.isnan(dice).all()}
        return {self.name: float(np.mean(list(scores.values()))), **scores} if scores else {}


class AucScorer:
    name = "auc"

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def decide(self, logits: Tensor) -> Tensor:
        return logits.double().softmax(0).cpu()

    def measure(self, decided: Tensor, label: Tensor) -> Any:
        return int(label), decided.numpy()

    def summarize(self, results: Sequence[Any]) -> dict[str, float]:
        truth, probabilities = map(np.array, zip(*results, strict=True))
        if not np.isfinite(probabilities).all():
            return {}
        scores = classification.score(truth, probabilities, self.plan.classes)
        return {key: value for key, value in scores.items() if isinstance(value, float)}


class Validator(SupervisedEvaluator):
    """Scores each case once, however many ranks there are. `results` then holds all of them, in order."""

    def __init__(
        self,
        device: torch.device,
        dataset: Any,
        network: nn.Module,
        inferer: Any,
        scorer: DiceScorer | AucScorer,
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
        self.dataset, self.scorer, self.precision = dataset, scorer, precision
        self.results: list[Any] = []
        self.scores: dict[str, float] = {}
        self.example: dict[str, Any] = {}
        self._measured: dict[int, Any] = {}

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        self._measured = {}
        if self.state.epoch_length:
            super().run(global_epoch)
        measured = {index: result for part in ranks.gather(self._measured) for index, result in part.items()}
        self.results = [measured[index] for index in sorted(measured)]
        self.scores = self.scorer.summarize(self.results) if len(self.results) == len(self.dataset) > 0 else {}
        self.state.metrics.update({f"val_{name}": score for name, score in self.scores.items()})

    def _iteration(self, engine: Any, index: Any) -> dict:
        sample = self.dataset[index]
        image = sample["image"][None]
        with self.mode(self.network), autocast(self.state.device, self.precision):
            parts = list(predict_in_parts(self.inferer, image, self.network, self.state.device, self.scorer.decide))
        decided = parts[0][1] if len(parts) == 1 else torch.cat([part for _, part in parts])
        self._measured[index] = self.scorer.measure(decided, sample["label"])
        if index == 0:
            self.example = {**sample, "decided": decided}
        self.state.output = {"image": image, "label": sample["label"][None], "pred": parts[0][0]}
        self.fire_event(IterationEvents.FORWARD_COMPLETED)
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output


def predict_in_parts(
    inferer: Any, image: Tensor, network: nn.Module, device: torch.device, decide: Any
) -> Iterator[tuple[Tensor | None, Tensor]]:
    """The logits and the decision, or for a large scan each slab's decision alone."""
    if isinstance(inferer, WindowInferer) and inferer.is_large(image.shape[2:]):
        yield from ((None, decide(slab)) for slab in inferer.slabs(image, network))
    else:
        logits = inferer(image.to(device), network).float()
        yield logits, decide(logits[0])


class Validation:
    """Runs the validator during training, and at its end.

    Args:
        interval: in epochs. `auto` is each tenth of the budget; a timed run passes over a turn while validation has
            taken more than a tenth of its time.
    """

    def __init__(self, validator: Validator, interval: int | str = "auto") -> None:
        self.validator, self.interval = validator, interval

    def attach(self, trainer: Trainer) -> None:
        for event in BETWEEN_STEPS:
            trainer.add_event_handler(event, self._after_step)
        # A validation can outlast the notice that a scheduler gives.
        self.validator.add_event_handler(
            Events.ITERATION_COMPLETED, lambda: self.validator.terminate() if trainer.stop_signal else None
        )

    def _is_due(self, trainer: Trainer) -> bool:
        tally = trainer.tally
        if trainer.done or tally.validation_owed:
            return True
        if isinstance(self.interval, int):
            return tally.steps % (self.interval * trainer.schedule.iterations_per_epoch) == 0
        if trainer.schedule.max_minutes and tally.validation_seconds > MAX_VALIDATION_SHARE * tally.seconds:
            return False
        return int(trainer.progress * AUTO_VALIDATIONS) > int(tally.validated_at * AUTO_VALIDATIONS)

    def _after_step(self, trainer: Trainer) -> None:
        if not self._is_due(trainer):
            return
        trainer.read_loss()
        tally = trainer.tally
        with trainer.paused("validation_seconds"), trainer.weights.averaged():
            ranks.copy_buffers_from_first(trainer.network)
            self.validator.run(max(trainer.state.epoch, 1))
            score = self.validator.scores.get(self.validator.scorer.name)
            if score is not None:
                trainer.weights.record(score, tally.steps)
        tally.validation_owed = len(self.validator.results) < len(self.validator.dataset)
        if tally.validation_owed:
            return
        tally.validated_at = trainer.progress
        tally.stopped_early = trainer.weights.out_of_patience and trainer.progress < 1
        tally.history.append({"step": tally.steps, "minutes": tally.seconds / 60, "loss": tally.loss, "score": score})
        trainer.fire_event(TrainingEvents.VALIDATED)
