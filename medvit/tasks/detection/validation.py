"""mAP and FROC during training."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from medvit.engines.validation import Scorer
from medvit.io.boxes import Box
from medvit.metrics.detection import BoxTable, score_case
from medvit.tasks.detection.grids import to_world
from medvit.tasks.detection.maps import MERGE_IOU, MIN_SCORE, merge_votes, votes_in
from medvit.tasks.detection.pictures import boxes_figure
from medvit.tasks.detection.prediction import SHOWN_SCORE

CURVES = ("map_50", "froc")


class BoxScorer(Scorer):
    """On the network's grid."""

    name, fewest_cases, _row = "map", 2, 0

    def decide(self, logits: Tensor) -> Tensor:
        votes = votes_in(logits, self.plan, MIN_SCORE, self._row)
        self._row += logits.shape[1]
        return votes

    def measure(self, decided: Tensor, label: Tensor) -> tuple[list[Box], list[Box]]:
        """What was found, and the truth, in voxels."""
        self._row = 0
        found, truth = (
            to_world(rows.numpy(), np.eye(4), self.plan) for rows in (merge_votes(decided, MERGE_IOU), label)
        )
        return found, truth

    def summarize(self, results: Sequence[Any]) -> dict[str, float]:
        rows = [
            row
            for i, (found, truth) in enumerate(results)
            for row in score_case(str(i), found, truth, self.plan.classes[1:])
        ]
        scores = BoxTable(rows).scores(np.ones(len(results)))
        return {key: scores[key] for key in (self.name, *CURVES) if np.isfinite(scores[key])}

    def figures(self, results: Sequence[Any], example: Mapping[str, Any]) -> dict[str, Any]:
        (found, truth), image = results[0], example["image"][0].numpy()
        found = [box for box in found if box.score >= SHOWN_SCORE]
        centre = next((box.centre for box in (*truth, *found)), np.divide(image.shape, 2))
        return {"slices": boxes_figure(image, self.plan.spacing, truth, found, centre, None, self.plan.oriented)}
