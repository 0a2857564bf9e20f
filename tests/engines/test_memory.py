"""Running short of GPU, host or shared memory."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from medvit.engines.inferers import WindowInferer
from medvit.loading import loader
from tests.engines.runs import NO_BATCH_NORM, Run, assert_identical, first_gradient
from tests.plans import plan_with


def limit(network, most):
    def refuse(module, inputs):
        if len(inputs[0]) > most:
            raise torch.OutOfMemoryError

    return network.register_forward_pre_hook(refuse)


@pytest.mark.parametrize("classes", [2, 12], ids=["stitched", "in slabs"])
def test_prediction_halves_its_window_batch(classes, capsys):
    network, image = torch.nn.Conv3d(1, classes, 3, padding=1).requires_grad_(False), torch.randn(1, 1, 16, 32, 32)
    expected = WindowInferer(plan_with(range(classes)), (8, 8, 8))(image, network)
    limit(network, 3)
    inferer = WindowInferer(plan_with(range(classes)), (8, 8, 8))
    torch.testing.assert_close(inferer(image, network), expected)
    said = capsys.readouterr().err
    assert re.search(r"Going on with [23]\.\n$", said) and "Stitching" not in said
    inferer(image, network)
    assert not capsys.readouterr().err


def test_a_planned_batch_falls_back_to_accumulation(tiny_data, tmp_path, capsys):
    def run(name):
        return Run(tiny_data["classification"], tmp_path / name, batch_size="auto", **NO_BATCH_NORM)

    short = run("short")
    limit(short.trainer.network, 5)
    torch.testing.assert_close(first_gradient(short), first_gradient(run("whole")), rtol=1e-3, atol=1e-6)
    assert (short.trainer.loader.samples, short.trainer.tally.splits) == (16, 4)
    assert "accumulated in parts of 4" in capsys.readouterr().err


@pytest.mark.gpu
def test_cases_on_the_gpu_make_way_and_the_samples_stay_the_same(tiny_data, tmp_path, capsys):
    def batches(name, fail=False, **settings):
        def refuse(*_):
            if fail and run.trainer.tally.steps == 2 and run.trainer.loader.resident:
                raise torch.OutOfMemoryError

        run, seen = Run(tiny_data["segmentation"], tmp_path / name, device="cuda", max_epochs=1, **settings), []
        run.trainer.network.register_forward_pre_hook(refuse)
        for step in range(1, 5):
            run.at_step(
                step, lambda: seen.append([run.trainer.state.batch[key].cpu() for key in ("image", "label", "seed")])
            )
        run.train()
        return seen

    from_host = batches("host", num_workers=0)
    assert "cache_on_device" not in capsys.readouterr().out
    assert_identical(batches("device", fail=True), from_host)
    printed = capsys.readouterr()
    assert "cache_on_device: true" in printed.out and "leave the GPU" in printed.err


@pytest.mark.parametrize(("batches", "workers", "prefetch"), [(100, 4, 2), (6, 3, 1), (2, 0, 1)])
def test_workers_fit_into_the_shared_memory(monkeypatch, capsys, batches, workers, prefetch):
    monkeypatch.setattr(loader, "SHARED_MEMORY", Path.cwd())
    monkeypatch.setattr(loader.shutil, "disk_usage", lambda path: SimpleNamespace(free=batches * 8000))
    made = loader.StepLoader([{"image": torch.zeros(1000)}], torch.device("cpu"), 2, num_workers=4, max_workers=60)
    made.prepare()
    assert (made.num_workers, made.prefetch) == (workers, prefetch) and made.max_workers * prefetch + 2 <= batches
    assert ("--shm-size" in capsys.readouterr().err) == (workers < 4)


def test_workers_are_added_only_while_training_waits_and_change_no_sample(tiny_data, tmp_path, monkeypatch):
    def train(name, num_workers, max_waiting):
        monkeypatch.setattr(loader, "MAX_WAITING", max_waiting)
        settings = {"iterations_per_epoch": 24, "max_epochs": 1, "train::dataloader::max_workers": 2}
        run = Run(tiny_data["classification"], tmp_path / name, num_workers=num_workers, **settings)
        return run.train(), run.trainer.loader.num_workers

    weights, workers = train("waiting", 1, max_waiting=-1)
    expected, no_workers = train("not waiting", 0, max_waiting=2)
    assert (workers, no_workers) == (2, 0)
    assert_identical(weights, expected)
