"""The streams of training samples. Sample number `n` depends on the seed and on `n` alone.

So a resumed run, loader processes and several ranks all see the same stream.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from medvit.loading.cache import Cache
from medvit.loading.field_of_view import FieldOfView
from medvit.planning.plan import Plan
from medvit.standalone.grids import even_padding
from medvit.volumes.body import VoxelBox, tight_body
from medvit.volumes.padding import intensity_range

MARGIN = 0.125  # of the patch on each side, so that a rotated patch still shows real voxels
CONTEXT_MARGIN = 0.25  # the same for a sample with a context, which may be turned much further
CONTEXT_JITTER = 0.1  # of the context, by which it may reach past its scan
MAX_OPEN_FILES = 128  # each memory map holds one, and a process on a Mac has 256
MAX_OPEN_BESIDE_GPU = 600  # where no loader process hides the opening; such machines allow 1,024
MAX_OPEN_BYTES = 2**24  # of one file; Windows reserves memory for the whole of a map
MAX_CROP_MM = 100  # a longer scan shows a part of the body
MAX_MOVE = 0.08  # of a whole scan's length, either way
AIR_TRIES = 3  # few, so that the network still meets some air
AIR_MARGIN = 0.05  # above a scan's lowest value, after normalisation


class CachedVolumes(Dataset):
    """Whole preprocessed cases. `data` lists their ids."""

    def __init__(self, data: Sequence[str], cache: Cache, plan: Plan) -> None:
        self.data = list(data)
        self.cache = cache
        self.plan = plan
        self._resident: dict[tuple[str, str], Tensor] = {}
        self._open: dict[tuple[str, str], np.ndarray] = {}
        self._has_partial_masks = any(cache.cases[name].unknown for name in self.data)

    def _unknown(self, name: str) -> dict[str, Tensor]:
        """A sample's entry for the structures that its case says nothing about, if any case lacks one."""
        if not self._has_partial_masks:
            return {}
        return {"unknown": torch.tensor(self.plan.unknown_structures(self.cache.cases[name].unknown))}

    def _parts(self) -> Iterator[tuple[str, str]]:
        for name in dict.fromkeys(self.data):
            yield name, "image"
            if self.cache.cases[name].mask:
                yield name, "label"

    @property
    def nbytes(self) -> int:
        return sum(self.cache.load(*key).nbytes for key in self._parts())

    def keep_on(self, device: torch.device | None) -> None:
        """Hold every volume on a device, so that samples are cut there. None lets go of them."""
        self._resident = {}
        self._open = {}
        if device is not None:
            self._resident = {key: torch.from_numpy(self.cache.load(*key)).to(device) for key in self._parts()}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": {}}  # a mapped file would be sent as its content

    def _on_host(self, name: str, part: str) -> np.ndarray:
        """A cached array on the host. Files stay open, as opening one costs more than cutting a small patch from it."""
        if (name, part) in self._open:
            return self._open[name, part]
        array = np.asarray(self.cache.load(name, part))
        has_room = len(self._open) < (MAX_OPEN_BESIDE_GPU if self._resident else MAX_OPEN_FILES)
        if has_room and (self._resident or array.nbytes <= MAX_OPEN_BYTES):
            self._open[name, part] = array
        return array

    def _volume(self, name: str, part: str) -> Tensor:
        """A cached volume, on the device if it is kept there. It must not be changed."""
        return self._resident[name, part] if self._resident else torch.from_numpy(self._on_host(name, part))

    def _copy(self, name: str, part: str) -> Tensor:
        """A copy of a whole cached volume, whose file need not stay open."""
        return self._resident[name, part].clone() if self._resident else torch.tensor(self.cache.load(name, part))

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._whole(self.data[index]) | self._unknown(self.data[index])

    def _whole(self, name: str) -> dict[str, Any]:
        return {"case": name, "image": self._copy(name, "image"), "label": self._label(name)}

    def _label(self, name: str) -> Tensor:
        case = self.cache.cases[name]
        if case.mask:
            return self._copy(name, "label")
        if case.targets:
            return torch.tensor(self.plan.standardize(case.targets), dtype=torch.float32)
        return torch.tensor(-1 if case.class_name is None else self.plan.classes.index(case.class_name))


class _Stream(CachedVolumes):
    """An endless stream of training samples, in passes over the cases. `transform` sees each sample.

    A class whose samples can be cut from volumes on a GPU sets `cuts_on_device = True`. Its subclasses must say so
    again, since their own code may need the host.
    """

    def __init__(self, data: Sequence[str], cache: Cache, plan: Plan, seed: int, transform: Any = None) -> None:
        super().__init__(data, cache, plan)
        self.seed = seed
        self.transform = transform or None
        self._pass_number = -1
        self._order = np.empty(0, int)
        self._minima: dict[str, np.ndarray] = {}

    def draw_from(self, data: Sequence[str], cache: Cache) -> None:
        """Change the cases, while none is kept on a device. One that is listed twice comes up twice as often."""
        self.data = list(data)
        self.cache = cache
        self._open = {}
        self._pass_number = -1

    def _lowest(self, name: str) -> np.ndarray:
        """Each channel's lowest value in a case, which stands for air."""
        if name not in self._minima:
            self._minima[name] = self.cache.lowest(name)
        return self._minima[name]

    def __getitem__(self, key: int | tuple[int, Sequence[int]]) -> dict[str, Any]:
        """One sample. `key` is its number, with its size where that is not `roi_size`."""
        index, size = key if isinstance(key, tuple) else (key, self.plan.roi_size)
        pass_number, position = divmod(index, len(self.data))
        if pass_number != self._pass_number:
            self._order = self._shuffle(np.random.default_rng([self.seed, 0, pass_number]))
            self._pass_number = pass_number
        name = self.data[self._order[position]]
        rng = np.random.default_rng([self.seed, 1, index])
        sample = self._draw(name, rng, np.array(size))
        if self.transform is not None:
            if hasattr(self.transform, "set_random_state"):
                self.transform.set_random_state(seed=int(rng.integers(2**31)))
            changed = self.transform(sample)
            sample |= {key: torch.as_tensor(changed[key]).as_subclass(torch.Tensor) for key in ("image", "label")}
        return {**sample, **self._unknown(name), "seed": int(rng.integers(2**62))}

    def _shuffle(self, rng: np.random.Generator) -> np.ndarray:
        return rng.permutation(len(self.data))

    def _draw(self, name: str, rng: np.random.Generator, roi: np.ndarray) -> dict[str, Any]:
        return self._whole(name)


class VolumeStream(_Stream):
    """Whole volumes, except those whose targets are all empty.

    Args:
        balance: every class comes up equally often.
        window: the size of a part to show in place of the whole, with a margin that augmentation trims. Its place is
            drawn from Beta(2, 2) along each axis, since the middle of a scan holds more than its corners.
        narrowed: without a window, the share of the samples whose scan ends sooner, at a random box. Crops are
            left whole, as they are cut around the finding, and would mostly lose it.
        moved: likewise, the share of the others that lie elsewhere in the grid, as a scan does once its air is trimmed.
    """

    cuts_on_device = True

    def __init__(
        self,
        data: Sequence[str],
        cache: Cache,
        plan: Plan,
        seed: int,
        balance: bool = True,
        transform: Any = None,
        window: Sequence[int] | None = None,
        narrowed: float = 0.0,
        moved: float = 0.0,
    ) -> None:
        data = [name for name in data if not np.isnan(cache.cases[name].targets or 0).all()]
        super().__init__(data, cache, plan, seed, transform)
        classes = np.array([cache.cases[name].class_name or "" for name in self.data])
        self.groups = [np.flatnonzero(classes == name) for name in np.unique(classes)] if balance else []
        self.window = window
        is_crop = plan.mask_column or np.multiply(plan.roi_size, plan.spacing).max() < MAX_CROP_MM
        self.narrowed = 0.0 if is_crop else narrowed
        self.moved = 0.0 if is_crop else moved
        self._bodies: dict[str, VoxelBox] = {}

    def _draw(self, name: str, rng: np.random.Generator, roi: np.ndarray) -> dict[str, Any]:
        if self.window:
            image = self._window_of(name, rng, roi)
        elif self.narrowed and rng.random() < self.narrowed:
            image = self._narrowed_view_of(name, rng)
        elif self.moved and rng.random() < self.moved:
            image = self._moved_view_of(name, rng)
        else:
            return self._whole(name)
        return {"case": name, "image": image, "label": self._label(name)}

    def _window_of(self, name: str, rng: np.random.Generator, roi: np.ndarray) -> Tensor:
        window = np.array(self.window)
        start = (rng.beta(2, 2, 3) * (roi - window)).round().astype(int)
        margin = (window * MARGIN).astype(int)
        image = self._volume(name, "image")
        return cut_patch(image, start - margin, window + 2 * margin, torch.float32, self._lowest(name))

    def _narrowed_view_of(self, name: str, rng: np.random.Generator) -> Tensor:
        """A random part of a scan, in the middle of the grid, as prediction would place a scan that shows no more."""
        image = self._volume(name, "image")
        shape = np.array(image.shape[1:])
        view = FieldOfView.around(rng.beta(2, 2, 3) * shape, shape.tolist(), (1, 1, 1), rng)
        part = image[:, *map(slice, view.low, view.high)]
        margins = np.array([before for before, _ in even_padding(part.shape[1:], image.shape[1:])])
        return cut_patch(part, -margins, shape, image.dtype, self._lowest(name))

    def _moved_view_of(self, name: str, rng: np.random.Generator) -> Tensor:
        """The scan at a random place, at which only air leaves the grid."""
        image = self._volume(name, "image")
        shape = np.array(image.shape[1:])
        if name not in self._bodies:
            voxels = self._on_host(name, "image")
            self._bodies[name] = tight_body(voxels, self.plan.spacing, [intensity_range(channel) for channel in voxels])
        starts, stops = np.array([(span.start, span.stop) for span in self._bodies[name]]).T
        most = (MAX_MOVE * shape).round().astype(int)
        start = rng.integers(np.maximum(stops - shape, -most), np.minimum(starts, most), endpoint=True)
        return cut_patch(image, start, shape, image.dtype, self._lowest(name))

    def _shuffle(self, rng: np.random.Generator) -> np.ndarray:
        if not self.groups:
            return super()._shuffle(rng)
        per_class = math.ceil(len(self.data) / len(self.groups))
        # Classes take turns, so that even a small batch holds several.
        turns = np.stack([np.resize(rng.permutation(group), per_class) for group in self.groups], axis=1)
        return rng.permuted(turns, axis=1).ravel()


class PatchStream(_Stream):
    """Patches for segmentation, with a margin that augmentation trims.

    A share `foreground` is centred on a voxel of a random class; the others lie anywhere. A volume smaller than
    the patch is placed at random within it, among zeros, or air if the plan says so, labelled as background.
    Where the plan has a context, each comes with a window of its pooled scan and mask that holds it.

    Args:
        jitter: how far that voxel may lie from the centre, as a share of the patch.
        narrowed: the share of the samples whose scan ends sooner, at a random box around the patch's centre.
    """

    cuts_on_device = True

    def __init__(
        self,
        data: Sequence[str],
        cache: Cache,
        plan: Plan,
        seed: int,
        foreground: float,
        transform: Any = None,
        jitter: float = 0.2,
        narrowed: float = 0.0,
    ) -> None:
        super().__init__(data, cache, plan, seed, transform)
        self.foreground = foreground
        self.jitter = jitter
        self.narrowed = narrowed
        self._pooled: dict[str, Tensor] = {}

    def _place(self, name: str, rng: np.random.Generator, roi: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A patch's start and size, margin included, and each channel's value beyond the scan."""
        image = self._on_host(name, "image")
        air = self._lowest(name) if self.plan.pads_with_air else np.zeros(len(image))
        slack = image.shape[1:] - roi
        lowest = np.minimum(slack, 0)
        highest = np.maximum(slack, 0)
        start = rng.integers(lowest, highest, endpoint=True)
        if rng.random() < self.foreground and len(spots := self._on_host(name, "spots")):
            start = spots[rng.integers(len(spots))] - roi // 2
            if self.jitter:
                start += (rng.uniform(-self.jitter, self.jitter, 3) * roi).astype(int)
            start = np.clip(start, lowest, highest)
        elif self.plan.crop:
            # The corners of the body's box are still air.
            starts = rng.integers(lowest, highest, (AIR_TRIES, 3), endpoint=True)
            centres = np.minimum(np.maximum(starts + roi // 2, 0), np.subtract(image.shape[1:], 1))
            in_body = (image[:, *centres.T] > air[:, None] + AIR_MARGIN).any(0)
            start = starts[in_body.argmax()]
        margin = (roi * (CONTEXT_MARGIN if self.plan.context_halvings else MARGIN)).astype(int)
        return start - margin, roi + 2 * margin, air

    def _draw(self, name: str, rng: np.random.Generator, roi: np.ndarray) -> dict[str, Any]:
        start, size, air = self._place(name, rng, roi)
        sample = {
            "case": name,
            "image": cut_patch(self._volume(name, "image"), start, size, torch.float32, air),
            "label": self._label_within(name, start, size),
        }
        if self.plan.context_halvings:
            sample |= self._context(name, start + size / 2, air, rng)
        if self.narrowed and rng.random() < self.narrowed:
            self._narrow(sample, start, air, rng)
        return sample

    def _narrow(self, sample: dict[str, Any], start: np.ndarray, air: np.ndarray, rng: np.random.Generator) -> None:
        """Pad the patch and its context beyond a random field of view, as prediction would pad such a scan."""
        stride = self.plan.context_stride
        centre = start + np.divide(sample["image"].shape[1:], 2)
        view = FieldOfView.around(centre, self._on_host(sample["case"], "image").shape[1:], stride, rng)
        view.fill_outside(sample["image"], start, air.tolist())
        view.fill_outside(sample["label"], start, [0])
        if self.plan.context_halvings:
            context_centre = (centre - sample["context_offset"].numpy()) / stride
            context_start = (context_centre - np.divide(sample["context_image"].shape[1:], 2)).round().astype(int)
            pooled_view = view.pooled(stride)
            pooled_view.fill_outside(sample["context_image"], context_start, air.tolist())
            pooled_view.fill_outside(sample["context_label"], context_start, [0])

    def _context(self, name: str, centre: np.ndarray, air: np.ndarray, rng: np.random.Generator) -> dict[str, Tensor]:
        """A window of the pooled scan, placed as in prediction, around a patch's centre."""
        stride = np.array(self.plan.context_stride)
        grid = np.array(self.plan.context_grid)
        if name not in self._pooled:
            self._pooled[name] = torch.from_numpy(np.array(self.cache.pooled(name, self.plan.context_stride)))
        image = self._pooled[name]
        slack = image.shape[1:] - grid
        jitter = (CONTEXT_JITTER * grid).astype(int)
        start = (centre / stride - rng.random(3) * grid).round().astype(int)
        start = np.clip(start, np.minimum(slack, 0) - jitter, np.maximum(slack, 0) + jitter)
        margin = (grid * CONTEXT_MARGIN).astype(int)
        start -= margin
        size = grid + 2 * margin
        return {
            "context_image": cut_patch(image, start, size, torch.float32, air),
            "context_offset": torch.from_numpy(centre - (start + size / 2) * stride),
            **self._context_label(name, start, size),
        }

    def _context_label(self, name: str, start: np.ndarray, size: np.ndarray) -> dict[str, Tensor]:
        """The label at each block's centre, so that a small structure keeps its share of the blocks."""
        centres = (slice(step // 2, None, step) for step in self.plan.context_stride)
        label = self._volume(name, "label")[:, *centres]
        return {"context_label": cut_patch(label, start, size, torch.int16, np.zeros(1))}

    def _label_within(self, name: str, start: np.ndarray, size: np.ndarray) -> Tensor:
        return cut_patch(self._volume(name, "label"), start, size, torch.int16, np.zeros(1))


def cut_patch(volume: Tensor, start: np.ndarray, size: np.ndarray, dtype: torch.dtype, fill: np.ndarray) -> Tensor:
    """A copy of a box of (channels, x, y, z). Beyond the volume, each channel has its value of `fill`."""
    patch = volume.new_empty(len(volume), *size, dtype=dtype)
    low = np.maximum(start, 0)
    high = np.minimum(start + size, volume.shape[1:])
    if (high - low < size).any():
        for channel, value in zip(patch, fill.tolist(), strict=True):
            channel.fill_(value)
    patch[:, *map(slice, low - start, high - start)] = volume[:, *map(slice, low, high)]
    return patch
