"""Running a network over a whole scan."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from monai.data.utils import compute_importance_map
from monai.inferers import Inferer, SlidingWindowInferer
from torch import Tensor, nn

from medvit.console import warn
from medvit.data.plan import Plan
from medvit.engines.runtime import autocast
from medvit.networks.ensemble import FlipAverage
from medvit.transforms.resample import ROWS

MAX_WHOLE_BYTES = 2**29  # of logits; a larger scan is predicted in slabs
BATCH_VOXELS = {"cpu": 2**19, "cuda": 2**22}


def _with_flips(network: Any, plan: Plan, tta: bool) -> Any:
    return FlipAverage(network, plan.mirror_axes, bool(plan.regions)) if tta and plan.mirror_axes else network


class WholeInferer(Inferer):
    """One pass over the whole input. `tta` averages over the flips that the plan allows."""

    def __init__(self, plan: Plan, tta: bool = False) -> None:
        self.plan, self.tta = plan, tta

    def __call__(self, inputs: Tensor, network: Callable, *args: Any, **kwargs: Any) -> Tensor:
        return _with_flips(network, self.plan, self.tta)(inputs)


class WindowInferer(SlidingWindowInferer):
    """MONAI's sliding windows with Gaussian blending, in float32, stitched on the CPU if the GPU is too small."""

    def __init__(self, plan: Plan, roi_size: Sequence[int], overlap: float = 0.5, tta: bool = False) -> None:
        super().__init__(tuple(roi_size), overlap=overlap, mode="gaussian", cache_roi_weight_map=True)
        self.plan, self.tta, self.window, self.share = plan, tta, tuple(roi_size), overlap

    def __call__(self, inputs: Tensor, network: Callable, *args: Any, **kwargs: Any) -> Tensor:
        predict = self._prepare(inputs, network)
        logits: Any = None
        try:
            logits = super().__call__(inputs, predict, device=self.device or self.sw_device)
        except torch.OutOfMemoryError:
            if self.device is not None:
                raise
        if logits is None:
            warn("The GPU is too small to stitch this scan. Stitching on the CPU from here on.")
            self.device = "cpu"
            return self(inputs, network)
        return logits

    def is_large(self, shape: Sequence[int]) -> bool:
        return 4 * self.plan.num_classes * int(np.prod(shape)) > MAX_WHOLE_BYTES and shape[0] > self.window[0]

    def slabs(self, inputs: Tensor, network: Callable) -> Iterator[Tensor]:
        """What a call gives for one scan that `is_large`, (channels, rows, y, z) at a time, in order along x.

        Only one row of windows is held: planes leave as soon as no later window covers them.
        """
        shape, window, depth = np.array(inputs.shape[2:]), np.array(self.window), self.window[0]
        gaps = np.maximum(window - shape, 0)
        if gaps.any():
            inputs = F.pad(inputs, [side for gap in gaps[::-1].tolist() for side in (gap // 2, gap - gap // 2)])
        inside = (slice(None), slice(None), *map(slice, gaps[1:] // 2, gaps[1:] // 2 + shape[1:]))
        rows, *across = (
            [*range(0, length - size, max(int(size * (1 - self.share)), 1)), length - size]
            for length, size in zip(inputs.shape[2:], self.window, strict=True)
        )
        boxes: list[Any] = [(..., *map(slice, corner, corner + window[1:])) for corner in itertools.product(*across)]
        predict = self._prepare(inputs, network)
        sums = self._zeros(self.plan.num_classes + 1, depth, *inputs.shape[3:])  # the last channel sums the weights
        weight = compute_importance_map(self.window, "gaussian", device=sums.device)
        for start, following in zip(rows, [*rows[1:], inputs.shape[2]], strict=True):
            row = inputs[0, :, start : start + depth]
            for i in range(0, len(boxes), self.sw_batch_size):
                batch = boxes[i : i + self.sw_batch_size]
                logits = predict(torch.stack([row[box] for box in batch]).to(self.sw_device)).to(sums.device)
                for box, each in zip(batch, logits, strict=True):
                    sums[:-1][box].addcmul_(each, weight)
                    sums[-1][box].add_(weight)
            done = following - start
            for piece in sums[:, :done][inside].split(ROWS, dim=1):
                yield piece[:-1] / piece[-1]
            for channel in sums:
                channel[: depth - done] = channel[done:].clone()
                channel[depth - done :] = 0

    def _prepare(self, inputs: Tensor, network: Callable) -> Callable[[Tensor], Tensor]:
        self.sw_device = next(network.parameters()).device if isinstance(network, nn.Module) else inputs.device
        self.sw_batch_size = max(BATCH_VOXELS.get(self.sw_device.type, 0) // int(np.prod(self.window)), 1)
        averaged = _with_flips(network, self.plan, self.tta)
        return lambda windows: averaged(windows).float()

    def _zeros(self, *shape: int) -> Tensor:
        try:
            return torch.zeros(shape, device=self.device or self.sw_device)
        except torch.OutOfMemoryError:
            return torch.zeros(shape)


def needs_slabs(inferer: Any, image: Tensor) -> bool:
    return isinstance(inferer, WindowInferer) and inferer.is_large(image.shape[2:])


def logits_in_slabs(
    inferer: Any, image: Tensor, network: nn.Module, device: torch.device, precision: str
) -> Iterator[Tensor]:
    """One scan's logits, without the batch axis: whole, or in slabs along x if the scan is large."""
    if needs_slabs(inferer, image):
        slabs = inferer.slabs(image, network)
    else:
        slabs = (inferer(whole.to(device), network)[0] for whole in [image])
    while True:
        # Autocast must end before each yield, or it would cover the caller's work too.
        with autocast(device, precision):
            slab = next(slabs, None)
        if slab is None:
            return
        yield slab
