"""Running a network over a whole scan."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from monai.inferers import Inferer, SlidingWindowInferer
from torch import Tensor, nn

from medvit.console import warn
from medvit.data.plan import Plan
from medvit.networks.ensemble import FlipAverage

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
        self.plan, self.tta, self.window = plan, tta, tuple(roi_size)
        self.step = max(int(roi_size[0] * (1 - overlap)), 1)

    def __call__(self, inputs: Tensor, network: Callable, *args: Any, **kwargs: Any) -> Tensor:
        def predict(windows: Tensor) -> Tensor:
            return averaged(windows).float()

        averaged = _with_flips(network, self.plan, self.tta)
        self.sw_device = next(network.parameters()).device if isinstance(network, nn.Module) else inputs.device
        self.sw_batch_size = max(BATCH_VOXELS.get(self.sw_device.type, 0) // int(np.prod(self.window)), 1)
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
        """The logits of one scan, (channels, rows, y, z) at a time, in order along x.

        The Gaussian weight is separable, so each row of windows is blended by itself, then with the rows before.
        """
        length, depth = inputs.shape[2], self.window[0]
        starts = [*range(0, length - depth, self.step), length - depth]
        profile = torch.exp(-0.5 * ((torch.arange(depth) - (depth - 1) / 2) / (0.125 * depth)) ** 2)
        totals = torch.zeros(length)
        for start in starts:
            totals[start : start + depth] += profile
        carried = None
        for start, following in zip(starts, [*starts[1:], length], strict=True):
            logits = self(inputs[:, :, start : start + depth], network)[0]
            logits *= (profile / totals[start : start + depth]).to(logits.device)[:, None, None]
            if carried is not None:
                logits[:, : carried.shape[1]] += carried.to(logits.device)
            carried = logits[:, following - start :].clone()
            # Copies of a few rows, so that no consumer keeps the whole slab alive.
            yield from (rows.clone() for rows in logits[:, : following - start].split(8, dim=1))
            del logits
