"""Saving training, on time and on a signal, and picking it up again."""

import io
import signal
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from ignite.engine import Events

from medvit.atomic import atomic_path
from medvit.console import say, warn
from medvit.engines import ranks
from medvit.engines.loader import STOP_SIGNALS
from medvit.engines.trainer import Diverged, Trainer, TrainingEvents
from medvit.errors import Interrupted, MedvitError, RunError

FORMAT_VERSION = 1
KEPT = 2


def save_tensors(content: Any, path: Path) -> None:
    buffer = io.BytesIO()
    torch.save(content, buffer)  # straight to a file, a full disk would be an obscure RuntimeError
    with atomic_path(path) as partial:
        partial.write_bytes(buffer.getbuffer())


def list_checkpoints(folder: Path) -> list[Path]:
    """The newest first."""
    return sorted(folder.glob("step_*.pt"), reverse=True)


def load_newest(folder: Path) -> dict[str, Any] | None:
    """The newest checkpoint that is whole. Damaged ones are set aside."""
    paths, damaged = list_checkpoints(folder), []
    for path in paths:
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.load does not verify the checksums
                    raise zipfile.BadZipFile
            state = torch.load(path, map_location="cpu", weights_only=True)
        except (zipfile.BadZipFile, RuntimeError, EOFError, UnpicklingError, ValueError):
            damaged.append(path)
            continue
        if state["format_version"] > FORMAT_VERSION:
            raise MedvitError(f"{path} was written by a newer medvit. Upgrade medvit to continue this run.")
        for other in damaged:
            warn(f"{other} is damaged. Using the older {path.name}.")
            other.replace(other.with_suffix(".damaged"))
        return state
    if paths:
        raise MedvitError(
            f"Every checkpoint in {folder} is damaged. Restore one, or delete that folder to start again."
        )
    return None


class Checkpointer:
    """Saves after each validation, every `minutes` of training, at the end, and when told to stop."""

    def __init__(self, folder: Path, minutes: float = 10.0) -> None:
        self.folder, self.minutes = Path(folder), minutes
        self._saved_seconds, self._validated, self._signal = 0.0, False, 0

    def attach(self, trainer: Trainer) -> None:
        self.trainer = trainer
        trainer.add_event_handler(TrainingEvents.VALIDATED, lambda: setattr(self, "_validated", True))
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)

    def train(self) -> None:
        """Run the trainer, from the newest checkpoint if there is one."""
        state = ranks.on_first(lambda: load_newest(self.folder))
        if state is not None:
            self.trainer.restore(state)
            self._saved_seconds = self.trainer.tally.seconds
            say(f"Resuming from step {self.trainer.tally.steps}, {self.trainer.progress:.0%} of the way.")
        try:
            with self._catching_signals():
                self.trainer.run()
        except Diverged as error:
            self.save()
            raise Diverged(f"{error} The last good weights are in {self.folder}.") from None

    def save(self) -> None:
        self.trainer.read_loss()
        with self.trainer.paused("checkpoint_seconds"):
            ranks.on_first(self._write)
        self._saved_seconds, self._validated = self.trainer.tally.seconds, False

    def _write(self) -> None:
        path = self.folder / f"step_{self.trainer.tally.steps:09d}.pt"
        try:
            save_tensors({"format_version": FORMAT_VERSION, **self.trainer.training_state()}, path)
        except OSError as error:
            raise RunError(
                f"Could not write {path}: {error.strerror}. Earlier checkpoints are whole. "
                "Free some space, and run the same command again."
            ) from None
        for old in list_checkpoints(self.folder)[KEPT:]:
            old.unlink()

    def _after_step(self) -> None:
        stop = int(ranks.highest(self._signal)[0])
        overdue = self.trainer.tally.seconds - self._saved_seconds >= 60 * self.minutes
        if stop or overdue or self._validated or self.trainer.done:
            self.save()
        if stop:
            raise Interrupted(
                f"Stopped by {signal.Signals(stop).name}, and saved at step {self.trainer.tally.steps}. "
                "Run the same command again to continue.",
                stop,
            )

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def note(number: int, frame: object) -> None:
            self._signal = number

        in_main = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, note) for number in STOP_SIGNALS} if in_main else {}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
