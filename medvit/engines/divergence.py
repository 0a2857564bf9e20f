"""Watching the training loss, and telling weights that have diverged from a bad batch."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from medvit.device import ranks
from medvit.engines.step import Samples
from medvit.engines.tally import Tally
from medvit.errors import RunError, abridge

MAX_LOSS_FACTOR = 50  # of the first step's loss, or of 1 if that is more
MAX_SKIPS_IN_A_ROW = 20


class Diverged(RunError):
    """The loss stays non-finite, or has exploded.

    Attributes:
        weights_are_good: whether they still work on a batch that they once did, so that the fault lies elsewhere.
    """

    weights_are_good = False


class FirstBatch(NamedTuple):
    """The first batch since training started or resumed, on which the weights are tried again."""

    samples: Samples
    loss: Tensor


class LossMonitor:
    """Sums the steps' losses on the device, and raises `Diverged`. All ranks must read and check together.

    Args:
        loss_of: takes samples to the network's loss.
    """

    def __init__(self, network: nn.Module, loss_of: Callable[[Samples], Tensor], device: torch.device) -> None:
        self.network = network
        self.loss_of = loss_of
        self.unread_steps = 0
        # The sum of the losses since the last reading, their count, and the skipped steps in a row.
        self._counters = torch.zeros(3, device=device)
        self._first: FirstBatch | None = None

    def keep_first_batch(self, samples: Samples, loss: Tensor) -> None:
        if self._first is None:
            self._first = FirstBatch(samples, loss.detach())

    def add_step(self, loss: Tensor, was_taken: Tensor) -> None:
        self._counters[0] += torch.where(was_taken, loss.nan_to_num(0, 0, 0), 0)
        self._counters[1] += was_taken
        self._counters[2] = torch.where(was_taken, 0, self._counters[2] + 1)
        self.unread_steps += 1

    def read(self, tally: Tally) -> bool:
        """Move the sums into the tally. Returns whether it has a new loss, which it has not if all were skipped."""
        total, count = self._counters[:2].tolist()
        tally.skipped_steps += self.unread_steps - int(count)
        self._counters[:2] = 0
        self.unread_steps = 0
        if tally.first_loss is None and self._first is not None:
            tally.first_loss = ranks.highest(float(self._first.loss.nan_to_num(0, 0, 0)))[0]
        if count:
            tally.loss = sum(ranks.gather(total / count)) / ranks.world_size()
        return count > 0

    def check_loss(self, tally: Tally) -> None:
        """Raise if the loss that was read last has exploded."""
        if tally.loss is not None:
            _raise_if_exploded(tally.loss, tally)

    def check_skips(self, tally: Tally, last_batch: Any) -> None:
        """Raise if steps are being skipped because the weights are broken, or if too many are skipped in a row."""
        skips = int(self._counters[2])
        weights_are_good = skips > 0 and self.check_weights(tally)
        if skips >= MAX_SKIPS_IN_A_ROW:
            cases = sorted({case for batch in ranks.gather(last_batch["case"]) for case in batch})
            error = Diverged(
                f"The loss was not finite for {skips} steps in a row, last on the cases "
                f"{abridge(cases, 16)}. Lower learning_rate or set precision: fp32, with a new output_dir."
            )
            error.weights_are_good = weights_are_good
            raise error

    def check_weights(self, tally: Tally) -> bool:
        """Raise if the weights no longer work on the first batch. Returns False if that batch cannot tell."""
        if self._first is None or ranks.highest(float(not self._first.loss.isfinite()))[0]:
            return False
        _raise_if_exploded(self._try_weights(self._first), tally)
        return True

    def check_ending(self, tally: Tally) -> None:
        """Raise if the last two steps, or the only one, were skipped, and nothing shows that the weights work."""
        suspicious_skips = 1 if tally.steps == 1 else 2
        if self._counters[2] >= suspicious_skips and not self.check_weights(tally):
            _raise_if_exploded(math.nan, tally)

    @torch.no_grad()
    def _try_weights(self, batch: FirstBatch) -> float:
        """The worst rank's loss, in a pass that changes nothing."""
        buffers = list(self.network.buffers())
        saved = [buffer.clone() for buffer in buffers]
        loss = float(self.loss_of(batch.samples))
        # Batch norms hide overflowing weights in training mode, and keep the overflow in their statistics.
        buffers_are_finite = all(bool(buffer.isfinite().all()) for buffer in buffers if buffer.is_floating_point())
        for buffer, value in zip(buffers, saved, strict=True):
            buffer.copy_(value)
        return ranks.highest(loss if buffers_are_finite and math.isfinite(loss) else math.inf)[0]

    def state_dict(self) -> dict[str, Any]:
        """The sums of every rank. They stay unread, so that saving changes no curve."""
        return {"unread_losses": ranks.gather(self._counters.tolist()), "unread_steps": self.unread_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._counters.copy_(torch.tensor(state["unread_losses"][ranks.rank()]))
        self.unread_steps = state["unread_steps"]


def _raise_if_exploded(loss: float, tally: Tally) -> None:
    if loss <= MAX_LOSS_FACTOR * max(abs(tally.first_loss or 0), 1):
        return
    state = f"reached {loss:.3g}" if math.isfinite(loss) else "is not finite"
    raise Diverged(
        f"Training diverged by step {tally.steps}: the loss {state}. Lower learning_rate, by a factor of 10 or more, "
        "and use a new output_dir. No model was saved."
    )
