"""Preprocessed volumes on disk, keyed by their content and by how they were prepared."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from medvit.atomic import atomic_path
from medvit.console import say, warn
from medvit.datasets.case import Case
from medvit.hashing import digest
from medvit.loading.eviction import GB, CacheHold, trim
from medvit.parallel import map_cases
from medvit.volumes.survey import CaseStats

CACHE_VERSION = 2
SPOTS_PER_CLASS = 1000
UNREADABLE = (OSError, ValueError, EOFError)  # what NumPy raises for a missing or cut file


class Cache:
    """Holds the prepared cases as memory-mapped files, one for each part of a case.

    The parts are its `image`, each channel's `lowest` value and, if it has a mask, its `label` and foreground `spots`.

    Args:
        transform: takes `{"case": case}` to a dictionary with `image` and perhaps `label`.
        recipe: anything whose change must rebuild the entries.
        max_gb: building removes the folder's least recently used entries to stay within this, but none that is held.
    """

    def __init__(
        self,
        folder: Path,
        cases: Sequence[Case],
        stats: Mapping[str, CaseStats],
        transform: Callable,
        recipe: object,
        max_gb: float | None = None,
    ) -> None:
        self.folder = folder / "volumes"
        self.transform = transform
        self.max_gb = max_gb
        self._release: Callable[[], object] | None = None
        self.cases = {case.id: case for case in cases}
        shared = digest(CACHE_VERSION, recipe)
        self.keys = {
            name: digest(shared, stats[name].image_digest, stats[name].mask_digest, stats[name].spacing)
            for name in self.cases
        }

    def build(self) -> int:
        """Preprocess what is missing or damaged, and return how many cases that was. The entries are then held."""
        if self._release is None:
            with suppress(OSError):  # a cache that is complete may be read-only
                self._release = weakref.finalize(self, CacheHold(self.folder.parent, list(self.keys.values())).release)
        missing = [name for name in self.cases if not self._is_whole(name)]
        if missing:
            self._write(missing[0])  # its size tells how much room to make for the others
            case_bytes = sum(path.stat().st_size for path in self.folder.glob(f"{self.keys[missing[0]]}.*"))
            self._trim((len(missing) - 1) * case_bytes)
        map_cases(self._write, missing[1:], "Preparing")
        left = self._trim(0)
        if left > (self.max_gb or math.inf) * GB:
            warn(
                f"The cache takes {left / GB:.3g} GB, more than cache_gb, {self.max_gb:g}, since running jobs need "
                f"all of that. Raise cache_gb, or free {self.folder.parent} afterwards with medvit cache --clear."
            )
        return len(missing)

    def release(self) -> None:
        """Let other jobs remove the entries. This also happens once this object or its process is gone."""
        if self._release is not None:
            self._release()
        self._release = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_release": None}  # a loader process counts on its parent's hold

    def _trim(self, room_bytes: int) -> int:
        """Remove old entries until `room_bytes` more would fit. Returns the bytes that are left."""
        if self.max_gb is None or self._release is None:
            return 0
        removed, left = trim(self.folder.parent, self.max_gb * GB - room_bytes)
        if removed:
            say(
                f"Removed the least recently used {removed / GB:.3g} GB from the cache, as cache_gb is {self.max_gb:g}."
            )
        return left

    def load(self, name: str, part: str) -> np.ndarray:
        # Copy-on-write leaves the file as safe as read-only would, and torch takes no read-only array.
        return np.load(self._path(name, part), mmap_mode="c")

    def lowest(self, name: str) -> np.ndarray:
        """Each channel's lowest value. An entry that lacks this part gains it, without being prepared again."""
        with suppress(*UNREADABLE):
            return np.array(self.load(name, "lowest"))
        lowest = np.array(self.load(name, "image").min((1, 2, 3)))
        with suppress(OSError):  # a cache that is complete may be read-only
            self.save(name, "lowest", lowest)
        return lowest

    def pooled(self, name: str, stride: Sequence[int]) -> np.ndarray:
        """The image's means over blocks of `stride`. An entry gains this part when it is first asked for."""
        part = "pooled" + "x".join(map(str, stride))
        with suppress(*UNREADABLE):
            return self.load(name, part)
        image = self.load(name, "image")
        for axis, step in enumerate(stride, 1):
            starts = np.arange(0, image.shape[axis], step)
            counts = np.diff(starts, append=image.shape[axis]).astype(np.float32)
            image = np.add.reduceat(image, starts, axis) / counts.reshape(-1, *[1] * (3 - axis))
        with suppress(OSError):  # a cache that is complete may be read-only
            self.save(name, part, image)
        return image

    def losses(self) -> list[str]:
        """A sentence for each structure of which a built entry lacks a whole part."""
        return [
            f"{name}: {count} part(s) of the mask value {value} vanish at the plan's spacing. Set a finer spacing."
            for name in self.cases
            if self._path(name, "lost").exists()
            for value, count in self.load(name, "lost").tolist()
        ]

    def _path(self, name: str, part: str) -> Path:
        return self.folder / f"{self.keys[name]}.{part}.npy"

    def _is_whole(self, name: str) -> bool:
        parts = ("image", "label", "spots") if self.cases[name].mask else ("image",)
        return all(self.has(name, part) for part in parts)

    def has(self, name: str, part: str) -> bool:
        try:
            self.load(name, part)
        except UNREADABLE:
            return False
        return True

    def _write(self, name: str) -> None:
        data = self.transform({"case": self.cases[name]})
        image = np.asarray(data["image"], np.float32)
        # The parts that `_is_whole` looks for come last, so that an interrupted entry is never taken for whole.
        if data.get("lost"):
            self.save(name, "lost", np.array(list(data["lost"].items())))
        self.save(name, "lowest", image.min((1, 2, 3)))
        self.save(name, "image", image)
        if "spots" in data:  # a label that is no mask comes with its own
            self.save(name, "label", data["label"])
            self.save(name, "spots", data["spots"])
        elif "label" in data:
            label = np.asarray(data["label"]).astype(np.int8 if data["label"].max() < 128 else np.int16)
            self.save(name, "label", label)
            self.save(name, "spots", foreground_spots(label[0]))

    def save(self, name: str, part: str, array: np.ndarray) -> None:
        """Store a part, unless another job has. That job may have it mapped, and Windows replaces no such file."""
        if self.has(name, part):
            return
        try:
            with atomic_path(self._path(name, part)) as partial:
                np.save(partial, np.ascontiguousarray(array))
        except OSError:
            if not self.has(name, part):
                raise


def foreground_spots(label: np.ndarray) -> np.ndarray:
    """Voxels drawn at random, equally many from each class that is present: (spots, 3)."""
    rng = np.random.default_rng(0)
    where = np.flatnonzero(label > 0)
    classes = label.ravel()[where]
    drawn = [rng.choice(where[classes == index], SPOTS_PER_CLASS) for index in np.unique(classes)]
    return np.stack(np.unravel_index(np.concatenate([where[:0], *drawn]), label.shape), axis=1).astype(np.int32)
