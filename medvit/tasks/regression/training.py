"""The loss of a regression, and its errors during training."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from medvit.metrics.intervals import mean_of
from medvit.tasks.regression.report import column_figures
from medvit.tasks.regression.scores import errors
from medvit.tasks.whole_scan.columns import ColumnScorer, MaskedLoss


class RegressionLoss(MaskedLoss):
    """Smooth L1 on standardised targets: the absolute error, rounded off below `beta` standard deviations."""

    def __init__(self, beta: float = 0.1) -> None:
        super().__init__()
        self.beta = beta

    def each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.smooth_l1_loss(outputs, targets, reduction="none", beta=self.beta)


class ErrorScorer(ColumnScorer):
    name, lower_is_better = "mae", True

    def summarize(self, results: Sequence[Any]) -> dict[str, float]:
        truth, answers = map(np.array, zip(*results, strict=True))
        if not np.isfinite(answers).all():
            return {}
        scores = {key: mean_of(each, np.isfinite(truth).any(0)) for key, each in errors(truth, answers).items()}
        return {key: score for key, score in scores.items() if math.isfinite(score)}

    def figures(self, results: Sequence[Any], example: Mapping[str, Any]) -> dict[str, Any]:
        truth, answers = map(np.array, zip(*results, strict=True))
        return super().figures(results, example) | column_figures(self.plan.outputs, truth, answers)
