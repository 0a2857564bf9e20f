"""How validation during training turns a case's logits into a result, and the results into scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from medvit.data.plan import Plan
from medvit.metrics import classification
from medvit.metrics.headlines import HEADLINES
from medvit.transforms.postprocess import to_classes, to_probabilities


class DiceScorer:
    """Dice per structure on the network's grid, by the same rule for empty masks as the final scores."""

    name = HEADLINES["segmentation"].key
    fewest_cases = 1  # of which a score still says something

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
    name = HEADLINES["classification"].key
    fewest_cases = 30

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
