"""Batches of the training stream, from any step onwards."""

import itertools
import signal
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from medvit.engines import ranks
from medvit.engines.signals import STOP_SIGNALS


class StepLoader:
    """Yields one rank's samples for each optimiser step. Ranks take consecutive shares of one stream."""

    def __init__(
        self,
        dataset: Dataset,
        device: torch.device,
        batch_size: int,
        accumulation_steps: int = 1,
        num_workers: int = 0,
    ) -> None:
        self.dataset, self.num_workers, self.pin_memory = dataset, num_workers, device.type == "cuda"
        self.samples, self.rank, self.world_size = batch_size * accumulation_steps, ranks.rank(), ranks.world_size()
        self.first_step = 0
        self._batches: Any = None

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.close()
        starts = ((step * self.world_size + self.rank) * self.samples for step in itertools.count(self.first_step))
        loader = DataLoader(
            self.dataset,
            batch_sampler=(list(range(start, start + self.samples)) for start in starts),
            num_workers=self.num_workers,
            pin_memory=self.pin_memory,
            worker_init_fn=_leave_signals_to_the_trainer,
        )
        self._batches = iter(loader)
        return self._batches

    def close(self) -> None:
        """End the loader processes, which no signal but SIGKILL would."""
        if self._batches is not None and self.num_workers:
            self._batches._shutdown_workers()
            for worker in self._batches._workers:
                worker.kill()  # one that waits on a dead sibling's lock would hang the exit
        self._batches = None


def _leave_signals_to_the_trainer(worker: int) -> None:
    """Terminals and schedulers signal every process of a job, and a dead loader would prevent the last save."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
