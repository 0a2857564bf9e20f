"""Trained tensors in the order of another network's input channels and outputs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from medvit.networks.remap import PATCHES
from medvit.networks.segmenter import favour_background
from medvit.networks.sources import Weights

WRITES_OUTPUT = re.compile(
    r"(head|doubt|(out|output_block)\.conv\.conv|conv_final\.2\.conv|class_layers\.out|fc)\.(weight|bias)"
)
READS_IMAGE = re.compile(
    r"((backbone\.stem|detail)\.layers\.0\.conv|swinViT\.patch_embed\.proj|convInit\.conv|features\.conv0|conv1"
    r"|(encoder1\.layer|input_block|skip_layers\.downsample)\.conv[13]\.conv)\.weight"
)
DECODER = ("decoder.", "detail.")
UNETR_KERNEL = "vit.patch_embedding.patch_embeddings.weight"


@dataclass(frozen=True)
class Match:
    """For each of a network's input channels and outputs, its index in the trained network, or None if it is new.

    Attributes:
        background: whether the first output is one, from which new classes will take their voxels.
        decoder: whether the trained decoder is taken.
    """

    inputs: Sequence[int | None]
    outputs: Sequence[int | None]
    background: bool = False
    decoder: bool = True

    @property
    def knows_task(self) -> bool:
        return any(index is not None for index in self.outputs[self.background :])


def rearrange(weights: Weights, target: Weights, match: Match) -> Weights:
    """A new channel gets zero weights, so the network starts as it was. Without any known channel, none is touched."""
    result, knows_inputs = dict(weights), any(index is not None for index in match.inputs)
    for key, value in weights.items():
        if not match.decoder and key.startswith(DECODER):
            del result[key]
        elif WRITES_OUTPUT.fullmatch(key):
            del result[key]
            if key in target and value.shape[1:] == target[key].shape[1:] and (match.knows_task or match.background):
                result[key] = _rows(value, target[key], match, key.endswith("bias"))
        elif knows_inputs and (READS_IMAGE.fullmatch(key) or key in (PATCHES, UNETR_KERNEL)) and value.ndim > 3:
            result[key] = torch.stack([value[:, 0] * 0 if j is None else value[:, j] for j in match.inputs], 1)
    return result


def _rows(trained: torch.Tensor, fresh: torch.Tensor, match: Match, is_bias: bool) -> torch.Tensor:
    rows = fresh.detach().cpu().clone()
    if match.background:  # a trained background is so sure that a random row would never be heard
        rows[:] = trained[0]
        if is_bias:
            favour_background(rows)
    for row, index in enumerate(match.outputs):
        if index is not None:
            rows[row] = trained[index]
    return rows
