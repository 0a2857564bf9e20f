"""Running a network over a whole scan."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from monai.data import MetaTensor
from monai.data.utils import compute_importance_map
from monai.inferers import Inferer, SlidingWindowInferer
from torch import Tensor, nn

from medvit.console import warn
from medvit.device.runtime import autocast, blaming, is_out_of_memory
from medvit.engines.context_windows import context_members, context_slabs
from medvit.errors import MedvitError
from medvit.networks.context import ContextNetwork
from medvit.networks.ensemble import Ensemble, FlipAverage
from medvit.networks.segmenter import Segmenter, has_wide_head, knows_places
from medvit.planning.plan import Plan
from medvit.standalone.grids import box_within_padding
from medvit.standalone.windows import window_size, window_starts
from medvit.transfer import to_device
from medvit.transforms.resample import ROWS, pad_to

MAX_WHOLE_BYTES = 2**27  # of logits; a larger scan is predicted in slabs
BATCH_VOXELS = {"cpu": 2**19, "cuda": 2**22, "mps": 2**20}
MAX_PLAIN_CLASSES = 8  # MONAI adds channels-last logits to channels-first sums, which is slow with more
STRETCH = 1.5
MIN_STRETCHED_VOXELS = 64**3  # smaller windows are cheap, and gain a little by overlapping
STRETCH_STEP = 8
PIECE_LOGITS = 2**21  # so many stay in a processor's cache
UNLIMITED_WINDOWS = 2**30


def _plain(inputs: Tensor) -> Tensor:
    """A plain tensor. MONAI Deploy sends a MetaTensor, which would slow every operation of the network."""
    return inputs.as_tensor() if isinstance(inputs, MetaTensor) else inputs


def _device_of(network: Callable, inputs: Tensor) -> torch.device:
    return next(network.parameters()).device if isinstance(network, nn.Module) else inputs.device


def with_flips(network: Any, plan: Plan, tta: bool) -> Any:
    """The network, averaged over the plan's flips if `tta` asks for that."""
    if not (tta and plan.mirror_axes):
        return network
    return FlipAverage(network, plan.mirror_axes, mirrored=plan.mirrored_classes, **plan.averaging)


def segmenter_steps(network: object) -> tuple[int, ...] | None:
    """The steps in which a segmenter that is the same at every size takes other sizes. None for any other network."""
    if not isinstance(network, Segmenter) or knows_places(network):
        return None
    return getattr(network.backbone, "patch_size", (STRETCH_STEP,) * 3)


def _flat_values(windows: Tensor) -> list[tuple[float, ...] | None]:
    """For each window, its channels' values if each is the same everywhere, as in air. Otherwise None."""
    lows, highs = (bound.double().round(decimals=4).tolist() for bound in windows.flatten(2).aminmax(dim=2))
    return [tuple(low) if low == high else None for low, high in zip(lows, highs, strict=True)]


def _skipping_air(predict: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """`predict`, computing only the first window of each flat value, since the others have the same result."""
    known: dict[tuple[float, ...], Tensor] = {}

    def run(windows: Tensor) -> Tensor:
        keys = _flat_values(windows)
        if not any(keys):
            return predict(windows)
        needed = [i for i, key in enumerate(keys) if key is None or (key not in known and keys.index(key) == i)]
        computed = dict(zip(needed, predict(windows[needed]), strict=True)) if needed else {}
        for i, key in enumerate(keys):
            if key and i in computed:
                known[key] = computed[i]
        return torch.stack([known[key] if key else computed[i] for i, key in enumerate(keys)])

    return run


class WholeInferer(Inferer):
    """One pass over the whole input. `tta` averages over the flips that the plan allows."""

    def __init__(self, plan: Plan, tta: bool = False) -> None:
        self.plan = plan
        self.tta = tta

    def __call__(self, inputs: Tensor, network: Callable, *args: Any, **kwargs: Any) -> Tensor:
        return with_flips(network, self.plan, self.tta)(_plain(inputs))


class WindowInferer(SlidingWindowInferer):
    """MONAI's sliding windows with Gaussian blending, in float32, stitched on the CPU if the GPU is too small.

    Args:
        stretch: along an axis of up to this many times `roi_size`, one window spans the scan. It applies to large
            windows, and to networks that are the same at every size.
        blend_features: with many classes and flips, blend the features of each flip, and apply the head last. This
            saves memory. Without it, the flips of each window are averaged before it is blended.
        skip_empty: a network that reads a context computes no detail where that rules out every structure.
    """

    def __init__(
        self,
        plan: Plan,
        roi_size: Sequence[int],
        overlap: float = 0.5,
        tta: bool = False,
        stretch: float = STRETCH,
        blend_features: bool = True,
        skip_empty: bool = True,
    ) -> None:
        super().__init__(tuple(roi_size), overlap=overlap, mode="gaussian", cache_roi_weight_map=False)
        self.plan = plan
        self.tta = tta
        self.window = tuple(roi_size)  # `roi_size` itself is set anew for each scan
        self.window_overlap = overlap
        self.stretch = stretch
        self.blend_features = blend_features
        self.skip_empty = skip_empty
        self._most_windows = UNLIMITED_WINDOWS  # that fit into memory at a time, as far as is known

    def __call__(self, inputs: Tensor, network: Callable, *args: Any, **kwargs: Any) -> Tensor:
        try:
            return self._stitch(_plain(inputs), network)
        except RuntimeError as error:
            # MPS raises a plain RuntimeError, as the CPU's allocator does.
            on_gpu = _device_of(network, inputs).type != "cpu"
            gpu_is_full = isinstance(error, torch.OutOfMemoryError) or (on_gpu and is_out_of_memory(error))
            if self.device is not None or not gpu_is_full:
                raise
        # Outside the handler, whose traceback still holds the GPU's memory.
        warn("The GPU is too small to stitch this scan. Stitching on the CPU from here on.")
        self.device = "cpu"
        self._most_windows = UNLIMITED_WINDOWS
        return self(inputs, network)

    def _predicting(self, run: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """`run` in float32. When memory runs out, it takes half as many windows at a time from then on."""

        def predict(windows: Tensor) -> Tensor:
            while True:
                count = min(len(windows), self._most_windows)
                try:
                    outputs = [run(part).float() for part in windows.split(count)]
                    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
                except (RuntimeError, MemoryError) as error:
                    if count == 1 or not is_out_of_memory(error):
                        raise
                self._most_windows = count // 2
                warn(f"Out of memory with {count} windows at a time. Going on with {count // 2}.")

        # Finding the air would make the host wait for a GPU at every batch.
        return _skipping_air(predict) if cast(torch.device, self.sw_device).type == "cpu" else predict

    def is_large(self, shape: Sequence[int]) -> bool:
        return 4 * self.plan.num_classes * int(np.prod(shape)) > MAX_WHOLE_BYTES

    def size_steps(self, network: Callable) -> tuple[int, ...] | None:
        """The steps in which this network's windows may be stretched. None if they may not."""
        model = network.members[0] if isinstance(network, Ensemble) else network
        if isinstance(model, ContextNetwork):
            return None if knows_places(model) else model.size_steps
        return segmenter_steps(model) if math.prod(self.window) >= MIN_STRETCHED_VOXELS else None

    def window_for(self, shape: Sequence[int], network: Callable) -> tuple[int, ...]:
        """The window's size for a scan of this shape, stretched where that is allowed."""
        return window_size(shape, self.window, self.stretch, self.size_steps(network), self.plan.thinnest_window)

    def _stitch(self, inputs: Tensor, network: Callable) -> Tensor:
        if self.plan.num_classes > MAX_PLAIN_CLASSES or context_members(network):
            scans = [[slab.movedim(0, -1) for slab in self.slabs(scan[None], network)] for scan in inputs]
            return torch.cat([*itertools.chain(*scans)]).unflatten(0, (len(inputs), -1)).movedim(-1, 1)
        inputs, inside = self._prepare(inputs, network)
        predict = self._predicting(with_flips(network, self.plan, self.tta))
        logits: Any = super().__call__(inputs, predict, device=self.device or self.sw_device)
        return logits[..., *inside]

    def slabs(self, inputs: Tensor, network: Callable) -> Iterator[Tensor]:
        """One scan's logits, (channels, rows, y, z) at a time, in order along x.

        With many classes, the features are blended and the head comes last. It is linear, so the logits are the same.
        """
        averaged = with_flips(network, self.plan, self.tta)
        if context_members(network):
            yield from self._slabs_with_context(inputs, network, averaged)
            return
        has_flips = averaged is not network
        if not has_wide_head(network) or (has_flips and not self.blend_features):
            yield from (rows.movedim(-1, 0) for rows in self._blend(inputs, network, averaged))
            return

        def features(windows: Tensor) -> Tensor:
            run = partial(network, head=False)
            return torch.cat(averaged.views(run, windows), 1) if has_flips else run(windows)

        weight, bias = (parameter.detach() for parameter in network.head.parameters())
        for rows in self._blend(inputs, network, features):
            for row in rows.split(max(PIECE_LOGITS // (math.prod(rows.shape[1:3]) * len(bias)), 1)):
                with torch.autocast(row.device.type, enabled=False):
                    views = [F.linear(view, weight.to(row), bias.to(row)) for view in row.split(weight.shape[1], -1)]
                    logits = averaged.average([view.flatten(0, 2) for view in views]) if has_flips else views[0]
                yield logits.view(views[0].shape).movedim(-1, 0)

    def _slabs_with_context(self, inputs: Tensor, network: Callable, averaged: nn.Module) -> Iterator[Tensor]:
        inputs, (rows_inside, *inside) = self._prepare(inputs, network)
        device = cast(torch.device, self.sw_device)
        window = cast(tuple[int, ...], self.roi_size)
        first = 0
        for slab in context_slabs(inputs, averaged, window, self.window_overlap, device, self.skip_empty):
            kept = slab[:, max(rows_inside.start - first, 0) : max(rows_inside.stop - first, 0), *inside]
            first += slab.shape[1]
            if kept.shape[1]:
                yield kept.to(self.device or device)

    def _blend(self, inputs: Tensor, network: Callable, run: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
        """Blends what `run` makes of each window into pieces of (rows, y, z, channels), the layout of its outputs.

        Only one row of windows is held: planes leave as soon as no later window covers them.
        """
        inputs, (rows_inside, *inside) = self._prepare(inputs, network)
        predict = self._predicting(run)
        window = np.array(self.roi_size)
        depth = int(window[0])
        row_starts, *across = window_starts(inputs.shape[2:], window.tolist(), self.window_overlap)
        boxes: list[Any] = [
            (slice(None), *map(slice, corner, corner + window[1:])) for corner in itertools.product(*across)
        ]
        sums = weights = gaussian = torch.empty(0)  # the first outputs tell the number of channels
        for start, following in zip(row_starts, [*row_starts[1:], inputs.shape[2]], strict=True):
            row = inputs[0, :, start : start + depth]
            for i in range(0, len(boxes), self.sw_batch_size):
                batch = boxes[i : i + self.sw_batch_size]
                windows = torch.stack([row[:, *box] for box in batch])
                outputs = predict(to_device(windows, cast(torch.device, self.sw_device)))
                if not len(sums):
                    sums = self._zeros(depth, *inputs.shape[3:], outputs.shape[1])
                    weights = torch.zeros_like(sums[..., :1])
                    gaussian = compute_importance_map(window.tolist(), "gaussian", device=sums.device)[..., None]
                for box, output in zip(batch, outputs.to(sums.device).movedim(1, -1), strict=True):
                    sums[box].addcmul_(output, gaussian)
                    weights[box].add_(gaussian)
            done = following - start
            first = max(rows_inside.start - start, 0)
            last = min(rows_inside.stop - start, done)
            for at in range(first, last, ROWS):
                piece = (slice(at, min(at + ROWS, last)), *inside)
                yield sums[piece] / weights[piece]
            for total in (sums, weights):  # move the unfinished planes to the front
                for plane in range(depth - done):
                    total[plane] = total[plane + done]
                total[depth - done :] = 0

    def _prepare(self, inputs: Tensor, network: Callable) -> tuple[Tensor, list[slice]]:
        """Sets the window for this scan. Returns the scan, padded to hold one, and where in that it lies."""
        shape = inputs.shape[2:]
        self.roi_size = window = self.window_for(shape, network)
        self.sw_device = _device_of(network, inputs)
        wanted_windows = BATCH_VOXELS.get(self.sw_device.type, 0) // math.prod(window)
        self.sw_batch_size = max(min(wanted_windows, self._most_windows), 1)
        return pad_to(inputs, window, self.plan.pads_with_air), box_within_padding(shape, window)

    def _zeros(self, *shape: int) -> Tensor:
        """Zeros to stitch in. They lie on the GPU only if that leaves room for the windows."""
        device = torch.device(self.device or self.sw_device or "cpu")
        if device.type == "cuda":
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            if 4 * math.prod(shape) > (torch.cuda.mem_get_info(device)[0] + cached) / 2:
                warn("The GPU is too small to stitch this scan. Stitching on the CPU.")
                return torch.zeros(shape)
        return torch.zeros(shape, device=device)


def needs_slabs(inferer: Any, image: Tensor) -> bool:
    return isinstance(inferer, WindowInferer) and inferer.is_large(image.shape[2:])


def logits_in_slabs(
    inferer: Any, image: Tensor, network: nn.Module, device: torch.device, precision: str
) -> Iterator[Tensor]:
    """One scan's logits, without the batch axis: whole, or in slabs along x if the scan is large."""
    if needs_slabs(inferer, image):
        slabs = inferer.slabs(image, network)
    else:
        slabs = (inferer(whole.to(device), network)[0] for whole in [image])  # lazy, to run under autocast below
    while True:
        # Autocast must end before each yield, or it would cover the caller's work too.
        with blaming("Prediction", "inferer, network_def and roi_size", image), autocast(device, precision):
            slab = next(slabs, None)
        if slab is None:
            return
        yield slab


def predict_logits(
    inferer: Any, image: Tensor, network: nn.Module, device: torch.device, precision: str
) -> Tensor | Iterator[Tensor]:
    """What `postprocessing` takes as `pred`: one scan's logits, or their slabs if it is large. They must be finite."""
    slabs = map(_require_finite, logits_in_slabs(inferer, image, network, device, precision))
    return slabs if needs_slabs(inferer, image) else next(slabs)


def _require_finite(logits: Tensor) -> Tensor:
    if not logits.float().sum().isfinite():
        raise MedvitError("the network's output is not finite. Check the scan's intensities, or set precision: fp32.")
    return logits
