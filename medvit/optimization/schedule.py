"""The training budget, and the learning rate and the patch size over it."""

import bisect
import math
from dataclasses import dataclass


@dataclass(frozen=True)
class PatchStage:
    """Patches of `size`, `batch_size` at a time, `until` that share of the budget is spent."""

    size: tuple[int, ...]
    batch_size: int
    until: float


@dataclass(frozen=True)
class Schedule:
    """Linear warm-up, then a decay to zero, over whichever budget runs out first.

    Attributes:
        warmup: the share of a cycle.
        decay: `cosine` or `linear`.
        restarts: the shares of the budget at which a new cycle begins. Each has its own decay, and the first a warm-up.
    """

    iterations_per_epoch: int
    max_epochs: int | None = None
    max_minutes: float | None = None
    warmup: float = 0.0
    decay: str = "cosine"
    restarts: tuple[float, ...] = ()

    def progress(self, steps: int, seconds: float) -> float:
        by_steps = steps / (self.max_epochs * self.iterations_per_epoch) if self.max_epochs else 0.0
        by_time = seconds / (60 * self.max_minutes) if self.max_minutes else 0.0
        return min(max(by_steps, by_time), 1.0)

    def cycle(self, progress: float) -> int:
        """How many cycles lie before the present one."""
        return bisect.bisect_right(self.restarts, progress)

    def phase(self, progress: float) -> float:
        """The share of the present cycle that is spent."""
        cycle = self.cycle(progress)
        start, end = (0, *self.restarts, 1)[cycle : cycle + 2]
        return (progress - start) / (end - start)

    def rate(self, progress: float) -> float:
        """The learning rate, as a share of its peak."""
        phase = self.phase(progress)
        if phase < self.warmup:
            return 1.0 if self.cycle(progress) else max(phase / self.warmup, 0.01)
        if self.decay == "linear":
            return (1 - phase) / (1 - self.warmup)
        return (1 + math.cos(math.pi * (phase - self.warmup) / (1 - self.warmup))) / 2
