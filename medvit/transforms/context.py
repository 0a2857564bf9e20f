"""Augmenting each patch's context, the coarse scan around it, in the same way as the patch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from medvit.networks.context import Context
from medvit.networks.grids import shrink
from medvit.planning.plan import Plan
from medvit.transfer import to_device
from medvit.transforms.augment import Augment, vary_intensities
from medvit.transforms.batch_variation import source_matrix, vary_batch
from medvit.transforms.sample_variation import vary_samples
from medvit.transforms.variation import IntensityJitter, Variation

RESIZED_SHARE = 0.45  # of the steps
# The share of each axis that such a step shows: slabs, narrower views, crops around one organ, and larger views.
VIEWS = ((1, 1, 0.5), (1, 1, 0.25), (0.7, 0.7, 1), (0.5, 0.5, 0.5), (1, 1, 1.2), (1.15, 1.15, 1.4))


def augment_context(
    augment: Augment, batch: Mapping[str, Any], size: Sequence[int], size_steps: Sequence[int], device: torch.device
) -> tuple[Context, Tensor | None]:
    """The context of a batch whose patches `augment` brings to `size`, and any masks of the context.

    Args:
        size_steps: what each axis of the network's window must be a multiple of.
    """
    plan = augment.plan
    seeds = batch["seed"].tolist()
    sources = [to_device(batch[key], device) for key in ("context_image", "context_label") if key in batch]
    grid = _draw_grid(plan, size, size_steps, seeds[0]) if augment.strength else plan.context_grid
    variations = augment.variations(batch["image"].shape[1:], size, seeds)
    placed = [
        _place(variation, offset, batch["image"].shape[2:], size, sources[0].shape[2:], grid, plan.context_stride)
        for variation, offset in zip(variations, batch["context_offset"].tolist(), strict=True)
    ]
    unchanged = [IntensityJitter()] * plan.in_channels
    warps = [Variation([], ([], []), matrix, unchanged) for matrix, _ in placed]
    vary = vary_samples if device.type == "cpu" else vary_batch
    images, *labels = vary(sources, grid, warps)
    masks = labels[0] if labels else None
    if masks is not None and plan.mirror_pairs:
        augment.swap_sides(masks, variations)
    # Pooling averages the noise away.
    quiet = [replace(v, jitters=[jitter._replace(noise=0.0) for jitter in v.jitters]) for v in variations]
    images = vary_intensities(images, quiet, masks, plan.context_stride)
    corners = torch.from_numpy(np.array([corner for _, corner in placed], np.float32))
    return Context(images, to_device(corners, device)), masks


def _draw_grid(plan: Plan, size: Sequence[int], size_steps: Sequence[int], seed: int) -> tuple[int, ...]:
    """The context's size in one step. Some differ from the window's, as a later scan's field of view may."""
    rng = np.random.default_rng([seed, 1])
    if rng.random() >= RESIZED_SHARE:
        return plan.context_grid
    wanted = np.multiply(plan.roi_size, VIEWS[rng.integers(len(VIEWS))])
    least = np.maximum(size, plan.thinnest_window)
    window = np.ceil(np.maximum(wanted, least) / size_steps) * size_steps
    return shrink(window.astype(int).tolist(), plan.context_stride)


def _place(
    variation: Variation,
    offset: Sequence[float],
    source: Sequence[int],
    size: Sequence[int],
    context_source: Sequence[int],
    grid: Sequence[int],
    stride: Sequence[int],
) -> tuple[np.ndarray, np.ndarray]:
    """The matrix that warps a sample's context, and the patch's corner in the result. Lengths are in patch voxels.

    Args:
        offset: from the middle of the context's source to that of the patch's.
    """
    matrix = source_matrix(variation, source, size) * np.divide(source, 2)[:, None]
    linear = matrix[:, :3] / np.divide(size, 2)
    centre = matrix[:, 3] + offset
    half = np.multiply(grid, stride) / 2
    room = np.maximum(half - np.divide(size, 2), 0)
    # The context stays where its source is, unless it has to move to hold the patch.
    place = np.clip(np.linalg.solve(linear, centre), -room, room)
    to_source = np.column_stack([linear * half, centre - linear @ place])
    return to_source / (np.multiply(context_source, stride) / 2)[:, None], half + place - np.divide(size, 2)
