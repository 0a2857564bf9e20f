"""Passes that a GPU replays must train as plain ones do."""

import weakref

import pytest
import torch
from ignite.engine import Events
from monai.engines import IterationEvents

from medvit.engines import replay
from medvit.engines.weights import snapshot
from tests.engines.runs import NO_DISPLAY, Run, assert_identical

pytestmark = pytest.mark.gpu

REPLAY = {"device": "cuda", "compile": "replay"}
STAGES = [{"size": [8, 8, 8], "batch_size": 3, "until": 0.3}]
CONTEXT = {"model": "iformer_c16", "model_args": {}, "context": True, "roi_size": 32}
CONTEXT["patch_stages"] = [{"size": [16, 16, 16], "batch_size": 2, "until": 1}]
KINDS = {
    "growing": ("segmentation", {"patch_stages": STAGES, "iterations_per_epoch": 15}),
    "context": ("segmentation", CONTEXT),
    "classification": ("classification", {}),
    "detection": ("segmentation", {"task": "detection"}),
    "pretraining": ("segmentation", {"task": "pretraining"}),
}


def recordings_in(run):
    """Trains, and returns how many graphs there were after each step."""
    trainer, counts = run.trainer, []
    trainer.add_event_handler(
        Events.ITERATION_COMPLETED, lambda: counts.append(len(trainer.replayer.recordings) if trainer.replayer else 0)
    )
    run.train()
    return counts


@pytest.mark.parametrize("kind", KINDS)
def test_a_replay_gives_the_gradient_of_a_plain_pass(tiny_data, tmp_path, kind):
    data, settings = KINDS[kind]
    run = Run(tiny_data[data], tmp_path / "run", **REPLAY, precision="fp32", **settings)
    trainer, errors = run.trainer, []
    accumulate = trainer._accumulate_gradient

    def both_ways(output, samples):
        gradients = []
        for step in (trainer.replayer._run_plainly, None):
            trainer.optimizer.zero_grad()
            torch.manual_seed(trainer.tally.steps)
            loss = (step or accumulate)(output, samples)
            gradients.append(torch.cat([p.grad.flatten() for p in trainer._parameters if p.grad is not None]))
        errors.append(float((gradients[1] - gradients[0]).norm() / gradients[0].norm()))
        return loss

    trainer._accumulate_gradient = both_ways
    counts = recordings_in(run)
    assert counts[-1] >= (3 if kind == "growing" else 1)  # two sizes, and then the fixed norms
    assert max(errors) < 0.01


def test_replays_leave_the_weights_and_statistics_of_plain_steps(tiny_data, tmp_path, simulation):
    if simulation is None:
        pytest.skip("a real GPU's kernels are not deterministic")
    replayed, plain = (
        Run(tiny_data["segmentation"], tmp_path / str(mode), device="cuda", compile=mode) for mode in ("replay", False)
    )
    assert recordings_in(replayed) == [0, *[1] * 7]
    assert recordings_in(plain) == [0] * 8
    assert_identical(snapshot(replayed.trainer.network), snapshot(plain.trainer.network))


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": {"_target_": "DiceCELoss", "softmax": True, "to_onehot_y": True}},
        {"train::handlers": [*NO_DISPLAY["train::handlers"], {"_target_": "GarbageCollector"}]},
        {"accumulation_steps": 2},
        pytest.param({"activation_checkpointing": True}, marks=pytest.mark.gpu(real=True)),
    ],
)
def test_what_a_replay_could_get_wrong_is_not_replayed(tiny_data, tmp_path, settings):
    run = Run(tiny_data["segmentation"], tmp_path / "run", **REPLAY, max_epochs=1, **settings)
    assert recordings_in(run) == [0] * 4


def test_a_handler_within_the_pass_is_called_at_every_step(tiny_data, tmp_path):
    run, calls = Run(tiny_data["segmentation"], tmp_path / "run", **REPLAY, max_epochs=1), []
    run.trainer.add_event_handler(IterationEvents.LOSS_COMPLETED, lambda: calls.append(1))
    run.train()
    assert len(calls) == 4


def test_a_batch_that_would_hold_much_memory_is_not_recorded(tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr(replay, "total_memory", lambda _: 16**3 * replay.BYTES_PER_VOXEL)
    assert recordings_in(Run(tiny_data["segmentation"], tmp_path / "run", **REPLAY, max_epochs=1)) == [0] * 4


def test_running_out_of_memory_while_recording_falls_back_to_plain_steps(tiny_data, tmp_path):
    run = Run(tiny_data["segmentation"], tmp_path / "run", **REPLAY, max_epochs=1)

    def fail_once(*_):
        if run.trainer.state.iteration == 2:
            hook.remove()
            raise torch.OutOfMemoryError

    hook = run.trainer.network.register_forward_hook(fail_once)
    assert recordings_in(run) == [0] * 4
    assert run.trainer.tally.steps == 4
    assert run.trainer.tally.skipped_steps == 0


def test_no_graph_outlives_training(tiny_data, tmp_path):
    run, graphs = Run(tiny_data["segmentation"], tmp_path / "run", **REPLAY, max_epochs=1), []
    run.at_step(4, lambda: graphs.extend(weakref.ref(each.graph) for each in run.trainer.replayer.recordings.values()))
    run.train()
    assert [graph() for graph in graphs] == [None]
