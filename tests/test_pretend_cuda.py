"""The simulated GPU catches a fault of each kind that is planted in real training."""

from contextlib import nullcontext

import pytest
import torch

from medvit.errors import MedvitError
from tests.engines.runs import Run

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Synchronization debug mode")]
WAIT = "synchronizing CUDA operation"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda y: y + torch.ones(y.shape), "same device"),
        (lambda y: y.detach().numpy(), "to numpy"),
        (lambda y: y * y.max().item(), WAIT),
        (lambda y: y if y.isfinite().all() else None, WAIT),
        (lambda y: y + y[y > 0].sum(), WAIT),
        (lambda y: y[:, [1, 0]], WAIT),
        (lambda y: y + torch.tensor([1.0, 2.0], device=y.device), WAIT),
        (lambda y: y.cpu().to(y.device), WAIT),
        (lambda y: y + torch.ones(2).to(y.device, non_blocking=True), None),
    ],
    ids=["mixed", "numpy", "item", "branch", "mask", "list", "constant", "copy", "no fault"],
)
def test_a_planted_fault(tiny_data, tmp_path, fault, message):
    run = Run(tiny_data["classification"], tmp_path, device="cuda", max_epochs=1)

    def plant():
        hooks.append(run.trainer.network.register_forward_hook(lambda module, inputs, output: fault(output)))
        torch.cuda.set_sync_debug_mode("error")

    def remove():
        torch.cuda.set_sync_debug_mode("default")
        for hook in hooks:
            hook.remove()

    hooks = []
    try:
        with pytest.raises(MedvitError, match=message) if message else nullcontext():
            run.at_step(2, plant).at_step(3, remove).train()
    finally:
        remove()
    assert run.trainer.tally.steps == (1 if message else 4)
