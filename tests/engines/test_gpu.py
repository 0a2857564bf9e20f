"""The GPU path. Most tests also run on the CPU, so that their logic is covered without one."""

import copy
import itertools

import pytest
import torch
from ignite.engine import Events
from monai.engines import IterationEvents

from medvit.engines import inferers
from medvit.engines.checkpoints import Checkpointer
from medvit.engines.runtime import DTYPES
from medvit.engines.trainer import READ_EVERY, TrainingEvents
from medvit.engines.weights import snapshot
from medvit.errors import Interrupted
from tests.engines.runs import BACKBONES, TASKS, Run, assert_identical

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
RECIPES = list(itertools.product(TASKS, BACKBONES, ["bf16", "fp16"], ["adamw", "muon"]))
PAIRS = [RECIPES[i] for i in (1, 6, 11, 12)]  # each task with each backbone, precision and optimiser
CPU_RECIPES = [RECIPES[i] for i in (1, 4, 11, 12)]  # most CPUs take too long to segment in fp16
HALF_RECIPES = [("segmentation", "iformer", "bf16", "muon"), ("classification", "vit", "fp16", "adamw")]


def on_both(cpu_recipes, gpu_recipes):
    cases = [("cpu", *recipe) for recipe in cpu_recipes]
    cases += [pytest.param("cuda", *recipe, marks=pytest.mark.gpu) for recipe in gpu_recipes]
    return pytest.mark.parametrize(("device", "task", "backbone", "precision", "optimizer"), cases)


@pytest.fixture
def open_run(tiny_data, tmp_path, device, task, backbone, precision, optimizer):
    recipe = {"device": device, "precision": precision, "optimizer_type": optimizer, **BACKBONES[backbone]}
    quick = {"learning_rate": 1e-2, "num_workers": 0, "max_epochs": 1}
    return lambda **settings: Run(tiny_data[task], tmp_path / "run", **recipe | quick | settings)


@on_both(CPU_RECIPES, RECIPES)
def test_learns_in_half_precision(open_run, device, precision):
    run, dtypes = open_run(iterations_per_epoch=60, augmentation="light"), set()
    network = run.trainer.network
    network.head.register_forward_hook(lambda module, inputs, output: dtypes.add((output.device.type, output.dtype)))
    weights = run.train()
    assert dtypes == {(device, DTYPES[precision])}
    assert run.trainer.grad_scaler.is_enabled() == (precision == "fp16")
    assert run.trainer.tally.skipped_steps <= (12 if precision == "fp16" else 0)
    assert run.trainer.tally.history[-1]["score"] > 0.7
    assert [key for key, value in weights.items() if not value.isfinite().all()] == []
    assert {value.dtype for value in weights.values() if value.is_floating_point()} == {torch.float32}


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@on_both(HALF_RECIPES[1:], PAIRS)
def test_an_ordinary_step_reads_nothing_back(open_run, tmp_path, device):
    settings = {"ema_decay": 0.9, "accumulation_steps": 2, "augmentation": "strong", "num_workers": 1}
    run = open_run(display=True, iterations_per_epoch=READ_EVERY + 3, **settings)
    trainer, reads, watched = run.trainer, [], []
    checkpointer = Checkpointer(tmp_path / "checkpoints")
    checkpointer.attach(trainer)

    def watch(mode):
        if device == "cuda":
            torch.cuda.set_sync_debug_mode(mode)

    def before_step():
        step = trainer.tally.steps + 1
        # The first steps choose kernels and make the optimiser's state, and the last one validates.
        ordinary = 2 < step < READ_EVERY + 3 and step % READ_EVERY > 0
        watched.append(ordinary)
        watch("error" if ordinary else "default")

    trainer.add_event_handler(Events.GET_BATCH_STARTED, before_step)
    trainer.add_event_handler(TrainingEvents.LOSS_READ, lambda: reads.append(trainer.tally.steps))
    run.at_step(1, lambda: watched.append(trainer.state.batch["image"].is_pinned() if device == "cuda" else True))
    try:
        checkpointer.train()
    finally:
        watch("default")
    assert reads == [READ_EVERY, READ_EVERY + 3]
    assert sum(watched) == READ_EVERY  # the pinned batch, and every ordinary step


@on_both([*HALF_RECIPES, RECIPES[6]], [RECIPES[i] for i in (0, 1, 14, 15)])
def test_a_step_that_is_not_finite_changes_nothing(open_run, precision):
    run, states, scales = open_run(iterations_per_epoch=5).poison({4}), {}, {}
    trainer = run.trainer
    trainer.grad_scaler = torch.amp.GradScaler(trainer.state.device.type, 4.0, enabled=precision == "fp16")

    def note():
        weights = {key: value for key, value in snapshot(trainer.network).items() if "num_batches" not in key}
        states[trainer.tally.steps] = weights, copy.deepcopy(trainer.optimizer.state_dict()["state"])
        scales[trainer.tally.steps] = trainer.grad_scaler.get_scale()

    trainer.add_event_handler(IterationEvents.MODEL_COMPLETED, note)
    run.train()
    assert_identical(states[4], states[3])
    before, after = states[4][0], states[5][0]
    statistic = next(key for key in before if key.endswith("running_mean"))
    assert not any(torch.equal(before[key], after[key]) for key in (statistic, "head.weight"))
    assert all(value.isfinite().all() for value in after.values())
    assert trainer.tally.skipped_steps == 1
    assert scales[4] == scales[3] / (2 if precision == "fp16" else 1)


@on_both(HALF_RECIPES, HALF_RECIPES)
def test_resuming_restores_the_whole_state(open_run, device):
    def state(trainer):
        found = trainer.training_state()
        return copy.deepcopy([found["network"], found["optimizer"]["state"], found["scaler"], trainer.weights.average])

    settings = {"iterations_per_epoch": 16, "ema_decay": 0.9}
    first = open_run(**settings).signal_at(12)
    with pytest.raises(Interrupted):
        first.finish()
    second, restored = open_run(**settings), []
    folder = second.at_step(13, lambda: restored.append(state(second.trainer))).finish()
    assert_identical(restored, [state(first.trainer)])
    assert {value.device.type for value in restored[0][0].values() if value.is_floating_point()} == {device}
    assert second.trainer.tally.steps == 16
    assert (folder / "eval" / "summary.json").is_file()


@pytest.mark.parametrize("device", DEVICES)
def test_stitching_falls_back_to_the_cpu(device, capsys, monkeypatch):
    """On a GPU the allocator is really short of memory: the logits take 256 MiB, and 128 are left."""
    network, image = torch.nn.Conv3d(1, 32, 1).to(device).requires_grad_(False), torch.randn(1, 1, 128, 128, 128)
    expected = image * network.weight.cpu().reshape(1, 32, 1, 1, 1) + network.bias.cpu().reshape(1, 32, 1, 1, 1)
    inferer = inferers.WindowInferer(None, (32, 32, 32), overlap=0)
    monkeypatch.setitem(inferers.BATCH_VOXELS, device, 32**3)
    if device == "cuda":
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + 2**27
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    else:

        def fail_once(*_):
            hook.remove()
            raise torch.OutOfMemoryError

        hook = network.register_forward_pre_hook(fail_once)
    try:
        logits = inferer(image.to(device), network)
    finally:
        if device == "cuda":
            torch.cuda.set_per_process_memory_fraction(1.0)
    assert logits.device.type == "cpu"
    assert (logits - expected).abs_().max() < 0.02  # a GPU multiplies in TF32
    assert "Stitching on the CPU" in capsys.readouterr().err
