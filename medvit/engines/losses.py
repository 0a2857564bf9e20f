"""The segmentation loss."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medvit.data.plan import Plan

SMOOTH = 1e-5


class SegmentationLoss(nn.Module):
    """Soft Dice over the foreground plus cross-entropy, or binary cross-entropy for regions.

    It equals MONAI's DiceCELoss without the background, and also leaves out voxels labelled -1. Dice is taken per
    sample, so that the loss does not depend on how a batch is divided between ranks or accumulation steps.
    """

    def __init__(self, plan: Plan, dice_weight: float = 1.0) -> None:
        super().__init__()
        self.regions, self.dice_weight = bool(plan.regions), dice_weight
        self.ignores = plan.ignore_label is not None
        self.membership: Tensor
        self.register_buffer("membership", torch.tensor(plan.membership).T.float(), persistent=False)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """`logits` is (batch, channels, *size) and `labels` (batch, 1, *size) class indices."""
        logits, labels = logits.flatten(2).contiguous(), labels.flatten(2)
        known = labels.clamp_min(0)
        truth = self.membership[:, known[:, 0]].transpose(0, 1)
        if self.regions:
            predicted = logits.sigmoid()
            entropy = F.binary_cross_entropy_with_logits(logits, truth, reduction="none").mean(1, keepdim=True)
        else:
            log_probabilities = logits.log_softmax(1)
            predicted, entropy = log_probabilities[:, 1:].exp(), -log_probabilities.gather(1, known)
        if self.ignores:
            valid = labels >= 0
            predicted = predicted * valid
            entropy = (entropy * valid).sum(2) / valid.sum(2).clamp_min(1)
        dice = (2 * (predicted * truth).sum(2) + SMOOTH) / (predicted.sum(2) + truth.sum(2) + SMOOTH)
        return entropy.mean() + self.dice_weight * (1 - dice.mean())
