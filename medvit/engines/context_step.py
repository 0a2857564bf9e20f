"""A training step of a network that reads a context: the augmented context, and the losses at three resolutions."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from medvit.engines.step import Samples
from medvit.networks import ops
from medvit.networks.context import ContextNetwork, Lattice, Maps
from medvit.networks.context_segmenter import ContextSegmenter
from medvit.networks.grids import Size
from medvit.transforms.augment import Augment
from medvit.transforms.context import augment_context

MIDDLE_WEIGHT = 0.3
CONTEXT_WEIGHT = 0.5


def with_context(samples: Samples, network: nn.Module, augmentation: Callable, batch: Mapping[str, Any]) -> Samples:
    """A batch's augmented samples with their context, if the batch has one and the network reads it."""
    if not ("context_image" in batch and isinstance(augmentation, Augment) and isinstance(network, ContextNetwork)):
        return samples
    images = samples.image
    context, masks = augment_context(augmentation, batch, images.shape[2:], network.size_steps, images.device)
    return samples._replace(context_image=context.images, corners=context.corners, context_label=masks)


def total_loss(loss: Callable, network: ContextNetwork, maps: Maps, samples: Samples, logits: Tensor | None) -> Tensor:
    """The step's loss. Where the patches' whole `logits` are not given, a sample of their voxels may serve."""
    labels = samples.label
    total = patch_loss(loss, network, maps, labels) if logits is None else loss(logits, labels).mean()
    if isinstance(network, ContextSegmenter) and samples.context_label is not None:
        total = total + _coarse_losses(loss, network, maps, labels, samples.context_label)
    return total


def patch_logits(network: ContextNetwork, maps: Maps, size: Sequence[int]) -> Tensor:
    return network.logits(_in_float32(maps))[:, :, *map(slice, size)]


def patch_loss(loss: Callable, network: ContextNetwork, maps: Maps, labels: Tensor) -> Tensor:
    return _sampled_loss(loss, partial(network.logits, _in_float32(maps)), network.to_voxels.stride, labels)


def _in_float32(maps: Maps) -> Maps:
    return Maps(*(tensor.float() for tensor in maps if tensor is not None))


def _sampled_loss(loss: Callable, logits_on: Callable[[Lattice], Tensor], stride: Size, labels: Tensor) -> Tensor:
    """The loss of a map's voxels. A CPU scores a random few of each cell's, as their neighbours teach little more."""
    lattice = _draw_lattice(stride) if labels.is_cpu else (slice(None),) * len(stride)
    picks = [
        slice(None) if part.start is None else slice(part.start, None, step)
        for part, step in zip(lattice, stride, strict=True)
    ]
    labels = labels[:, :, *picks]
    return loss(logits_on(lattice)[:, :, *map(slice, labels.shape[2:])], labels).mean()


def _draw_lattice(stride: Sequence[int]) -> Lattice:
    """One row of a cell's voxels, along the last axis on which it has several."""
    strided = [axis for axis, step in enumerate(stride) if step > 1]
    lattice = [slice(None)] * len(stride)
    for axis in strided[:-1]:
        start = int(torch.randint(stride[axis], ()))
        lattice[axis] = slice(start, start + 1)
    return tuple(lattice)


def _coarse_losses(
    loss: Callable, network: ContextSegmenter, maps: Maps, labels: Tensor, context_labels: Tensor
) -> Tensor:
    """The weighted losses of the middle resolution and of the context, which teach the deep layers directly."""
    middle_labels = labels[:, :, *(slice(step // 2, None, step) for step in network.middle_stride)]
    middle_logits = ops.channels_first(ops.trim(network.middle_head(maps.middle.float()), middle_labels.shape[2:]))
    middle = loss(middle_logits, middle_labels).mean()
    context_logits = partial(network.context_logits, _in_float32(maps))
    context = _sampled_loss(loss, context_logits, network.context_to_voxels.stride, context_labels)
    return MIDDLE_WEIGHT * middle + CONTEXT_WEIGHT * context
