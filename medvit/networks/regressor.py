"""A backbone with a head for numbers, which may answer for each of several windows and weigh the answers."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from medvit.networks.backbone import Backbone
from medvit.networks.classifier import Classifier

SHARPNESS = 2  # a window's weight is its expected squared error to the minus this
EDGE_WEIGHT = 0.5  # along each axis; training shows such windows less often


class Regressor(Classifier):
    """(batch, channels, *size) to standardised numbers, (batch, outputs).

    From a hundred scans, a network that sees each whole learns them by heart. One that sees a part at a time must find
    signs that hold everywhere.

    Args:
        window: in training it takes inputs of this size, and gives its answers and then the logs of their expected
            squared errors. Otherwise it answers for three windows along each axis, and trusts those that expect to be
            right. So a window that misses a local finding has next to no say.
    """

    def __init__(
        self, backbone: Backbone, num_classes: int, pool: str = "mean", window: Sequence[int] | None = None
    ) -> None:
        super().__init__(backbone, num_classes, pool)
        self.window = tuple(window) if window else None
        self.doubt = nn.Linear(self.head.in_features, num_classes) if window else nn.Identity()
        for parameter in self.doubt.parameters():
            nn.init.zeros_(parameter)

    def boxes(self, size: Sequence[int]) -> list[tuple[tuple[slice, ...], float]]:
        """Each window of an input, and the logarithm of its weight before the network has a say."""
        axes = []
        for length, side in zip(map(int, size), self.window or size, strict=True):
            edge, spare = math.log(EDGE_WEIGHT), max(length - side, 0)
            starts = {0: edge, spare: edge, spare // 2: 0.0}
            axes.append([(slice(start, start + side), weight) for start, weight in starts.items()])
        return [(tuple(span for span, _ in box), sum(w for _, w in box)) for box in itertools.product(*axes)]

    def answers(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each window's answers and their weights, (windows, batch, outputs)."""
        boxes = self.boxes(x.shape[2:])
        pooled = self._pooled(torch.cat([x[:, :, *box] for box, _ in boxes])).unflatten(0, (len(boxes), -1))
        trust = (-SHARPNESS * self.doubt(pooled).float()).unbind()
        weights = torch.stack([each + prior for each, (_, prior) in zip(trust, boxes, strict=True)]).softmax(0)
        return self.head(pooled), weights

    def forward(self, x: Tensor) -> Tensor:
        if self.window is None:
            return super().forward(x)
        if self.training:
            pooled = self._pooled(x)
            return torch.cat([self.head(pooled), self.doubt(pooled)], 1)
        answers, weights = self.answers(x)
        return (answers * weights).sum(0)
