"""Batches of the training stream, from any step onwards."""

import gc
import itertools
import math
import multiprocessing
import os
import shutil
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from medvit.console import say, warn
from medvit.device import ranks
from medvit.device.runtime import is_dead_loader
from medvit.device.signals import STOP_SIGNALS
from medvit.device.speed import total_memory
from medvit.errors import RunError
from medvit.loading.sampling import CachedVolumes
from medvit.loading.spawning import PickledDataset, hidden_main_module
from medvit.optimization.schedule import PatchStage

RESIDENT_SHARE = 0.3  # of a GPU's memory; the batch may take a half
SHARED_MEMORY = Path("/dev/shm")
SHARED_SHARE = 0.9  # of what is free there
HELD_BATCHES = 2  # by the trainer, beside those that wait
MAX_WAITING = 0.05  # the share of the time spent waiting for batches, past which workers are added
WAITING_STEPS = 20  # over which that share is measured
DEAD_LOADER = "A data loader process died, perhaps for lack of memory. Lower num_workers, and run the command again."


class StepLoader:
    """Yields one rank's samples for each optimiser step. Ranks take consecutive shares of one stream.

    Args:
        stages: the fields of each `PatchStage` that comes before the full `roi_size` and `batch_size`.
        max_workers: `num_workers` grows up to this while training waits for its batches.
        on_device: keep the prepared cases on the GPU, and cut samples there. `auto` does where they fit.
    """

    def __init__(
        self,
        dataset: Dataset,
        device: torch.device,
        batch_size: int,
        accumulation_steps: int = 1,
        num_workers: int = 0,
        stages: Sequence[Mapping[str, Any]] = (),
        max_workers: int = 0,
        on_device: bool | str = False,
    ) -> None:
        self.dataset = dataset
        self.device = device
        self.batch_size = batch_size
        self.accumulation_steps = accumulation_steps
        self.num_workers = num_workers
        self.max_workers = max(max_workers, num_workers)
        self.on_device = on_device
        self.rank = ranks.rank()
        self.world_size = ranks.world_size()
        self.stages = [PatchStage(tuple(stage["size"]), stage["batch_size"], stage["until"]) for stage in stages]
        self.stage: PatchStage | None = None
        self.first_step = 0
        self.resident = False  # whether the cases are on the GPU now
        self.prefetch = 2
        self._last_clocks = (0.0, 0.0)
        self._batches: Any = None

    def prepare(self) -> None:
        """Settle where samples come from, before training starts."""
        if self.on_device and self.device.type == "cuda" and not self.resident:
            self._move_to_device()
        if self.max_workers and not self.resident:
            self._fit_shared_memory()

    def _move_to_device(self) -> None:
        dataset = self.dataset
        obstacle = "the training data set or its transforms are your own"
        if isinstance(dataset, CachedVolumes) and _cuts_on_device(dataset):
            obstacle = "they do not fit into its memory"
            size = dataset.nbytes
            if self.on_device is True or size <= RESIDENT_SHARE * total_memory(self.device):
                with suppress(torch.OutOfMemoryError):
                    dataset.keep_on(self.device)
                    self.resident = True
                    say(f"  cache_on_device: true, as the prepared cases take {size / 1e9:.2g} GB.")
        if self.on_device is True and not self.resident:
            warn(f"cache_on_device is not followed: the cases stay off the GPU, as {obstacle}.")

    def leave_device(self) -> None:
        """Free the GPU of the cases. The same samples then come from the host."""
        self.release()
        self.on_device = False
        self.prepare()

    def release(self) -> None:
        """Give up the loader processes, the open files, and the GPU's memory, which prediction needs next."""
        self.close()
        if isinstance(self.dataset, CachedVolumes):
            self.dataset.keep_on(None)
        self.resident = False

    def _fit_shared_memory(self) -> None:
        """Limit the workers to the shared memory in which they hand over batches. A container has 64 MB by default."""
        if not SHARED_MEMORY.is_dir():
            return
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        free_bytes = SHARED_SHARE * shutil.disk_usage(SHARED_MEMORY).free / local_ranks
        last = self.stage_at(1)
        sample = self.dataset[(0, last.size) if last else 0]
        sample_bytes = sum(getattr(value, "nbytes", 0) for value in sample.values())
        batch_bytes = max(sample_bytes * self.batch_size * self.accumulation_steps, 1)
        possible_batches = int(free_bytes / batch_bytes) - HELD_BATCHES
        wanted_batches = self.num_workers * self.prefetch
        if possible_batches < wanted_batches:
            self.prefetch = 1
            self.num_workers = min(self.num_workers, max(possible_batches, 0))
            advised_gb = math.ceil(2 * (wanted_batches + HELD_BATCHES) * batch_bytes / 1e9)
            warn(
                f"Shared memory has room for {self.num_workers} loader process(es) here, so training may wait for its "
                f"data. Start the container with --shm-size {advised_gb}g."
            )
        self.max_workers = min(self.max_workers, max(possible_batches // self.prefetch, self.num_workers))

    def add_workers(self, step: int, waiting_seconds: float, seconds: float) -> bool:
        """Add workers if training waits for its batches. The trainer calls this before each step, with its clocks.

        Returns whether there are now more, in which case the loader must start again.
        """
        steps = step - self.first_step
        if steps % WAITING_STEPS != 1:
            return False
        last_waiting, last_seconds = self._last_clocks
        self._last_clocks = waiting_seconds, seconds
        if steps == 1:
            return False  # the first batch also waited for the processes to start
        waiting_share = (waiting_seconds - last_waiting) / max(seconds - last_seconds, 1e-9)
        if self.resident or waiting_share < MAX_WAITING or self.num_workers >= self.max_workers:
            return False
        needed = math.ceil(self.num_workers / max(1 - waiting_share, 0.1)) + 1
        self.num_workers = min(needed, self.max_workers)
        return True

    @property
    def samples(self) -> int:
        """The number of samples in each step of the present stage."""
        batch_size = self.stage.batch_size if self.stage else self.batch_size
        return batch_size * self.accumulation_steps

    def stage_at(self, progress: float) -> PatchStage | None:
        return next((stage for stage in self.stages if progress < stage.until or stage.until == 1), None)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.close()
        # Each step owns as many samples as the largest batch, so that its place in the stream needs no history.
        owned = max([self.batch_size, *(stage.batch_size for stage in self.stages)]) * self.accumulation_steps
        starts = ((step * self.world_size + self.rank) * owned for step in itertools.count(self.first_step))
        stage = self.stage
        count = self.samples
        workers = 0 if self.resident else self.num_workers
        spawns = workers > 0 and multiprocessing.get_start_method() != "fork"
        loader = DataLoader(
            PickledDataset(self.dataset) if spawns else self.dataset,
            batch_sampler=([(i, stage.size) if stage else i for i in range(at, at + count)] for at in starts),
            num_workers=workers,
            prefetch_factor=self.prefetch if workers else None,
            pin_memory=self.device.type == "cuda" and not self.resident,
            worker_init_fn=_leave_signals_to_the_trainer,
        )
        with hidden_main_module() if spawns else nullcontext():
            self._batches = iter(loader)
        return self._batches

    def close(self) -> None:
        """End the loader processes, which no signal but SIGKILL would."""
        if hasattr(self._batches, "_workers"):
            self._batches._shutdown_workers()
            for worker in self._batches._workers:
                worker.kill()  # one that waits on a dead sibling's lock would hang the exit
        self._batches = None


@contextmanager
def explain_loader_errors() -> Iterator[None]:
    """Turn torch's errors about loader processes into advice."""
    try:
        yield
    except (ConnectionRefusedError, ConnectionResetError):  # a batch was still to be fetched from the dead process
        raise RunError(DEAD_LOADER) from None
    except RuntimeError as error:
        if "shared memory" in str(error) or "/torch_" in str(error):
            raise RunError(
                "The loader processes ran out of shared memory. Set num_workers: 0, or give a container more with "
                "--shm-size."
            ) from None
        if "shared file mapping" in str(error):  # Windows
            raise RunError(
                "The loader processes ran out of memory. Lower num_workers, or enlarge the paging file."
            ) from None
        if is_dead_loader(error):
            raise RunError(DEAD_LOADER) from None
        raise


def _cuts_on_device(dataset: CachedVolumes) -> bool:
    """Whether the stream's class itself, and not a parent, says that it works on a GPU, and no transform follows."""
    is_declared = vars(type(dataset)).get("cuts_on_device", False)
    return is_declared and not getattr(dataset, "transform", None)


def _leave_signals_to_the_trainer(worker: int) -> None:
    """Make a worker ignore the signals that reach a whole job, since a dead loader would prevent the last save."""
    gc.freeze()  # collecting an inherited engine's pinned batch would call CUDA, which a forked process cannot
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
