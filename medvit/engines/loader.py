"""Batches of the training stream, from any step onwards."""

import itertools
import signal
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from medvit.engines import ranks
from medvit.engines.schedule import Stage
from medvit.engines.signals import STOP_SIGNALS


class StepLoader:
    """Yields one rank's samples for each optimiser step. Ranks take consecutive shares of one stream.

    Args:
        stages: the fields of each `Stage` that comes before the full `roi_size` and `batch_size`.
    """

    def __init__(
        self,
        dataset: Dataset,
        device: torch.device,
        batch_size: int,
        accumulation_steps: int = 1,
        num_workers: int = 0,
        stages: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        self.dataset, self.num_workers, self.pin_memory = dataset, num_workers, device.type == "cuda"
        self.batch_size, self.accumulation_steps = batch_size, accumulation_steps
        self.rank, self.world_size = ranks.rank(), ranks.world_size()
        self.stages = [Stage(tuple(stage["size"]), stage["batch_size"], stage["until"]) for stage in stages]
        self.stage: Stage | None = None
        self.first_step = 0
        self._batches: Any = None

    @property
    def samples(self) -> int:
        """In each step of the present stage."""
        return (self.stage or self).batch_size * self.accumulation_steps

    @samples.setter
    def samples(self, count: int) -> None:
        self.batch_size, self.accumulation_steps = count, 1

    def stage_at(self, progress: float) -> Stage | None:
        return next((stage for stage in self.stages if progress < stage.until), None)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.close()
        # Each step owns as many samples as the largest batch, so that its place in the stream needs no history.
        owned = max([self.batch_size, *(stage.batch_size for stage in self.stages)]) * self.accumulation_steps
        starts = ((step * self.world_size + self.rank) * owned for step in itertools.count(self.first_step))
        stage, count = self.stage, self.samples
        loader = DataLoader(
            self.dataset,
            batch_sampler=([(i, stage.size) if stage else i for i in range(at, at + count)] for at in starts),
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
