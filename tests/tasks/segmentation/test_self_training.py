import signal

import nibabel as nib
import numpy as np
import pytest
import torch
from ignite.engine import Events

from medvit.engines.weights import WeightKeeper
from medvit.errors import Interrupted
from medvit.io.documents import read_json
from medvit.loading.made_masks import MODEL_PREFIX
from medvit.tasks.segmentation import self_training
from medvit.tasks.segmentation.teacher import Calibration, Teacher
from tests import synthetic
from tests.engines.runs import Run, assert_identical, saved_weights

IGNORED = 9
SHORT = {"max_epochs": 1, "iterations_per_epoch": 10, "val_interval": 5}


@pytest.fixture(scope="module", autouse=True)
def own_drafts(tmp_path_factory):
    """A draft of a synthetic box can equal its true mask, which any later run with this cache would then refuse."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def few_masks(tmp_path_factory):
    """Ten scans, of which five have a mask."""
    folder = synthetic.segmentation_data(tmp_path_factory.mktemp("few"))
    for path in sorted((folder / "labels").iterdir())[5:]:
        path.unlink()
    return folder


def partly_drawn(folder, keep):
    for path in (synthetic.segmentation_data(folder, 5, values=(1,)) / "labels").iterdir():
        mask = np.asarray(nib.load(path).dataobj)
        synthetic.save(path, np.where(keep(mask), mask, IGNORED).astype(np.int16))
    return folder


def split_into(monkeypatch, cycles):
    monkeypatch.setattr(self_training, "CYCLE_STEPS", 1)
    monkeypatch.setattr(self_training, "CYCLE_SAMPLES_PER_SCAN", 0.1)
    monkeypatch.setattr(self_training, "MOST_CYCLES", cycles)


def take_any_mask(monkeypatch, confidence=1.0):
    split_into(monkeypatch, 3)
    monkeypatch.setattr(self_training, "MIN_DICE", 0)
    label = Teacher.label
    monkeypatch.setattr(Teacher, "label", lambda *arguments: (label(*arguments)[0], confidence))


def watch_batches(run):
    batches = []
    run.trainer.add_event_handler(Events.ITERATION_STARTED, lambda: batches.append(run.trainer.state.batch))
    return batches


def test_scans_without_a_mask_are_learnt_with_masks_like_their_true_ones(few_masks, tmp_path, monkeypatch):
    split_into(monkeypatch, 2)
    run = Run(few_masks, tmp_path, **SHORT | {"iterations_per_epoch": 50}, learning_rate=0.01, augmentation="none")
    batches = watch_batches(run)
    rates = []
    group = run.trainer.optimizer.param_groups[0]
    run.trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: rates.append(group["lr"]))
    run.finish()
    assert rates[5:25] == pytest.approx(rates[30:]) and rates[24] < 0.1 * max(rates)
    assert not any(name.startswith(MODEL_PREFIX) for batch in batches[:20] for name in batch["case"])
    samples = [
        sample for batch in batches[-12:] for sample in zip(*map(batch.get, ("case", "image", "label")), strict=True)
    ]
    made = [(image, label) for name, image, label in samples if name.startswith(MODEL_PREFIX)]
    assert 0.25 < len(made) / len(samples) < 0.75
    for image, label in made:
        bright = image > 0.6 * image.max()  # the box of the first class
        assert 2 * (bright & (label == 1)).sum() / (bright.sum() + (label == 1).sum()) > 0.7
    used = read_json(tmp_path / "eval" / "summary.json")["training"]["unlabelled_scans"]
    card = (tmp_path / "docs" / "README.md").read_text()
    assert f"4 cases with masks and {used} scans without" in card
    assert f"own masks of {used} scans" in card
    methods = next((tmp_path / "eval").rglob("methods.md")).read_text()
    assert f"{used} scans without a mask" in methods and "2 cycles" in methods
    assert not (tmp_path / "checkpoints" / "masks").exists()


def test_resuming_is_exact_with_loader_processes_and_after_a_signal_within_a_round(few_masks, tmp_path, monkeypatch):
    take_any_mask(monkeypatch)
    whole = Run(few_masks, tmp_path / "whole", **SHORT)
    expected = whole.train()
    assert whole.trainer.self_training.progress.masks
    folder = tmp_path / "parts"
    with pytest.raises(Interrupted):
        Run(few_masks, folder, **SHORT).signal_at(5).finish()
    label = Teacher.label
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="step 7"):
        patch.setattr(Teacher, "label", lambda *arguments: signal.raise_signal(signal.SIGTERM) or label(*arguments))
        Run(few_masks, folder, **SHORT).finish()
    assert_identical(saved_weights(Run(few_masks, folder, **SHORT, num_workers=1).finish()), expected)


def test_while_the_drawn_masks_have_more_to_teach_nothing_changes(few_masks, tmp_path, monkeypatch):
    monkeypatch.setattr(self_training, "CYCLE_STEPS", 1)
    run = Run(few_masks, tmp_path, **SHORT)
    assert_identical(run.train(), Run(few_masks, tmp_path, **SHORT, unlabelled_dir=False).train())
    assert run.trainer.self_training.record() == {}
    assert "Give more minutes" in run.trainer.self_training.notes()[0]


@pytest.mark.parametrize("confidence", [None, 0.7])
def test_implausible_or_doubtful_masks_are_not_learnt(few_masks, tmp_path, monkeypatch, confidence):
    take_any_mask(monkeypatch, confidence)
    monkeypatch.setattr(Teacher, "calibrate", lambda self, drawn: Calibration(torch.zeros(3), 0.9, 0.95))
    run = Run(few_masks, tmp_path, **SHORT)
    batches = watch_batches(run)
    run.train()
    assert not any(name.startswith(MODEL_PREFIX) for batch in batches for name in batch["case"])
    assert run.trainer.schedule.restarts == (1 / 3,)
    assert "unlike the drawn ones" in run.trainer.self_training.notes()[0]


def test_a_model_that_has_more_to_learn_from_the_drawn_masks_keeps_to_them(few_masks, tmp_path, monkeypatch):
    split_into(monkeypatch, 3)
    monkeypatch.setattr(Teacher, "calibrate", lambda self, drawn: Calibration(torch.zeros(3), 0.8, 0.95))
    run = Run(few_masks, tmp_path, **SHORT)
    run.train()
    assert run.trainer.self_training.record() == {"cycles": 2}
    assert "not yet learnt" in run.trainer.self_training.notes()[0]


def test_a_few_scans_beside_many_masks_leave_the_schedule_whole(tmp_path, monkeypatch):
    take_any_mask(monkeypatch)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # which holds no drafts of these scans
    data = synthetic.segmentation_data(tmp_path / "data")
    min((data / "labels").iterdir()).unlink()
    run = Run(data, tmp_path / "run", **SHORT | {"iterations_per_epoch": 3})
    run.train()
    assert not run.trainer.schedule.restarts
    assert "too few" in run.trainer.self_training.notes()[0]


def test_patience_does_not_end_a_run_in_the_middle_of_a_cycle(few_masks, tmp_path, monkeypatch):
    take_any_mask(monkeypatch)
    monkeypatch.setattr(WeightKeeper, "out_of_patience", True)
    run = Run(few_masks, tmp_path, max_epochs=3, iterations_per_epoch=2, val_interval=1, patience=1)
    run.train()
    assert run.trainer.tally.steps == 6


def test_a_data_set_of_the_users_own_is_left_alone(few_masks, tmp_path):
    run = Run(few_masks, tmp_path, **SHORT | {"iterations_per_epoch": 1})
    run.trainer.loader.dataset = [run.trainer.loader.dataset[i] for i in range(4)]
    run.train()
    assert "train::dataset is your own" in run.trainer.self_training.notes()[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_model_fills_only_what_the_drawn_slices_leave(tmp_path, monkeypatch, device):
    take_any_mask(monkeypatch)
    split_into(monkeypatch, 2)
    data = partly_drawn(tmp_path / "data", lambda mask: np.arange(mask.shape[2]) % 3 == 0)
    settings = {"iterations_per_epoch": 6, "ignore_label": IGNORED, "device": device}
    run = Run(data, tmp_path / "run", **SHORT | settings)
    learner = run.trainer.self_training
    monkeypatch.setattr(learner, "close", lambda: None)
    run.train()
    assert learner.record() == {"filled_masks": 2, "cycles": 2}
    for name in learner.progress.masks:
        drawn, filled = learner.cache.load(name, "label"), learner.masks.load(MODEL_PREFIX + name, "label")
        assert (filled >= 0).all()
        assert (filled == drawn)[drawn >= 0].all()


@pytest.mark.parametrize("fill_masks", [True, False])
def test_scribbles_are_spread_from_the_first_step(tmp_path, fill_masks):
    def strokes(mask):
        x, y, z = np.indices(mask.shape)
        centre = np.argwhere(mask).mean(0).astype(int)
        away = np.maximum(abs(x - centre[0]), abs(y - centre[1]))
        return (away == 6) | ((away == 0) & (abs(z - centre[2]) < 2))

    data = partly_drawn(tmp_path / "data", lambda mask: strokes(mask) & (np.arange(mask.shape[2]) % 2 == 0))
    settings = {"iterations_per_epoch": 1, "ignore_label": IGNORED, "fill_masks": fill_masks}
    run = Run(data, tmp_path / "run", **SHORT | settings)
    batches = watch_batches(run)
    run.train()
    assert run.trainer.self_training.record() == ({"spread_scribbles": 4} if fill_masks else {})
    assert ((batches[0]["label"] == 1).sum() > 100) == fill_masks
