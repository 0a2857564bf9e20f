import itertools
import shutil
import signal
import sys

import monai
import pytest
import torch
from ignite.engine import Events

from medvit.engines.checkpoints import FORMAT_VERSION, list_checkpoints, load_newest, save_tensors
from medvit.errors import Interrupted, MedvitError
from medvit.io.configs import write_config
from medvit.io.documents import read_json, read_yaml
from medvit.runs import folder as run_folder
from tests import synthetic
from tests.engines.runs import TASKS, Run, assert_identical, figures, make_data, saved_weights

# Everything with a state or a random draw is on.
SETTINGS = {
    "model_args": {**synthetic.IFORMER, "drop_path": 0.2},
    "augmentation": "strong",
    "ema_decay": 0.9,
    "final_weights": "best",
    "train::preprocessing": {
        "_target_": "Compose",
        "transforms": [{"_target_": "RandGaussianNoised", "keys": "image", "prob": 0.5}],
    },
}
OWN = {"segmentation": {"optimizer_type": "muon"}, "classification": {"optimizer_type": "adamw", "mixup": 0.4}}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def open_run(data):
    def open_run(folder, task="classification", dataset=None, **changes):
        return Run(dataset or data[task], folder, **SETTINGS | OWN[task] | changes)

    return open_run


@pytest.fixture(scope="module")
def whole(open_run, tmp_path_factory):
    return {task: open_run(tmp_path_factory.mktemp(task), task).finish() for task in TASKS}


@pytest.fixture
def stopped(open_run, tmp_path):
    """A classification run with checkpoints from steps 4 and 6, of 8."""
    with pytest.raises(Interrupted):
        open_run(tmp_path / "run").signal_at(6).finish()
    return tmp_path / "run"


def assert_same_run(folder, expected):
    assert_identical(saved_weights(folder), saved_weights(expected))
    assert_identical(*(load_newest(run / "checkpoints")["network"] for run in (folder, expected)))
    assert figures(folder) == figures(expected)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("task", TASKS)
def test_one_seed_gives_one_result_with_and_without_loader_processes(open_run, whole, tmp_path, task):
    expected = load_newest(whole[task] / "checkpoints")["network"]
    assert_identical(open_run(tmp_path, task).train(), expected)
    assert_identical(open_run(tmp_path, task, num_workers=2).train(), expected)
    assert not torch.equal(open_run(tmp_path, task, seed=1).train()["head.weight"], expected["head.weight"])


@pytest.mark.parametrize("task", TASKS)
def test_interruptions_change_no_figure(open_run, whole, tmp_path, task):
    """Within an epoch, during a validation, and during the last validation."""
    for step, workers in [(2, 0), (4, 1), (8, 0)]:
        run, scored = open_run(tmp_path, task, num_workers=workers).signal_at(step), []
        run["validate::evaluator"].add_event_handler(Events.ITERATION_STARTED, scored.append)
        with pytest.raises(Interrupted, match=f"saved at step {step}"):
            run.finish()
        owed = len(run["validate::dataset"]) if step == 8 else 0
        assert len(scored) == owed + (step > 2)
    assert_same_run(open_run(tmp_path, task).finish(), whole[task])
    assert len(read_json(tmp_path / "configs" / "provenance.json")["starts"]) == 4


def test_a_signal_during_the_final_scores_loses_nothing(open_run, whole, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="SIGUSR1. Run the same command"):
        patch.setattr("medvit.engines.inferers.WholeInferer.__call__", lambda *_: signal.raise_signal(signal.SIGUSR1))
        open_run(tmp_path).finish()
    assert not (tmp_path / "eval").exists()
    assert_same_run(open_run(tmp_path).finish(), whole["classification"])


def test_the_time_used_carries_over(open_run, tmp_path):
    budget = {"max_epochs": "auto", "max_minutes": 100}
    first = open_run(tmp_path, **budget).signal_at(2)
    first.trainer.tally.seconds = 3000
    with pytest.raises(Interrupted):
        first.finish()
    second = open_run(tmp_path, **budget).signal_at(3)
    with pytest.raises(Interrupted):
        second.finish()
    assert second.trainer.progress == pytest.approx(0.5, abs=0.01)


def test_saves_after_each_validation_and_on_time_and_keeps_two(open_run, tmp_path):
    run, seen = open_run(tmp_path, checkpoint_minutes=10), set()
    run.at_step(2, lambda: setattr(run.trainer.tally, "seconds", 600))
    run.trainer.add_event_handler(Events.ITERATION_STARTED, lambda: seen.update(tmp_path.glob("checkpoints/*")))
    run.finish()
    assert sorted(path.name for path in seen) == ["step_000000002.pt", "step_000000004.pt"]
    assert sorted(path.name for path in tmp_path.glob("checkpoints/*")) == ["step_000000004.pt", "step_000000008.pt"]


def test_a_damaged_checkpoint_is_named_and_the_older_used(open_run, whole, stopped, capsys):
    newest = list_checkpoints(stopped / "checkpoints")[0]
    newest.write_bytes(newest.read_bytes()[:5000])
    (stopped / "checkpoints" / ".partial-0.pt").write_bytes(b"left by a killed job")
    assert_same_run(open_run(stopped).finish(), whole["classification"])
    output = capsys.readouterr()
    assert f"{newest} is damaged" in output.err and "Resuming from step 4" in output.out
    assert not list(stopped.glob("checkpoints/.partial*"))


def test_no_cut_or_flipped_byte_gives_other_values(tmp_path):
    older, newest = tmp_path / "step_1.pt", tmp_path / "step_2.pt"
    states = [{"format_version": FORMAT_VERSION, "step": step, "weights": torch.arange(50.0) * step} for step in (1, 2)]
    save_tensors(states[0], older)
    save_tensors(states[1], newest)
    good, used = newest.read_bytes(), set()
    cut = (good[:length] for length in range(0, len(good), 97))
    flipped = (good[:i] + bytes([good[i] ^ 0xFF]) + good[i + 1 :] for i in range(len(good)))
    for content in itertools.chain(cut, flipped):
        newest.write_bytes(content)
        state = load_newest(tmp_path)
        assert_identical(state, states[state["step"] - 1])
        used.add(state["step"])
    assert used == {1, 2}  # some bytes are padding


@pytest.mark.parametrize(
    ("content", "message"), [([1], "Every checkpoint .* is damaged"), ({"format_version": 99}, "newer medvit")]
)
def test_unusable_checkpoints_are_refused_and_left_alone(tmp_path, content, message):
    torch.save(content, tmp_path / "step_1.pt")
    with pytest.raises(MedvitError, match=message):
        load_newest(tmp_path)
    assert (tmp_path / "step_1.pt").exists()


def test_other_settings_are_refused_and_listed(open_run, stopped):
    before = contents(stopped)
    with pytest.raises(MedvitError) as caught:
        open_run(stopped, seed=3, max_epochs=5, checkpoint_minutes=1, **{"loss::label_smoothing": 0.25}).finish()
    listed = {line.split(": ")[0].removeprefix("  - ") for line in str(caught.value).splitlines()[1:-1]}
    assert listed == {"seed", "max_epochs", "loss::label_smoothing"}
    assert "seed: 0 then, 3 now" in str(caught.value)
    assert contents(stopped) == before


def test_data_may_move_but_not_change(open_run, data, whole, stopped, tmp_path):
    moved, changed = (shutil.copytree(data["classification"], tmp_path / name) for name in ("moved", "changed"))
    synthetic.save(changed / "healthy" / "case_00.nii.gz", torch.rand(synthetic.SHAPE).numpy())
    with pytest.raises(MedvitError, match="the content of the scans"):
        open_run(stopped, dataset=changed).finish()
    run = stopped.rename(tmp_path / "elsewhere")
    assert_same_run(open_run(run, dataset=moved).finish(), whole["classification"])


def test_a_finished_run_says_so_and_is_left_alone(open_run, whole, capsys):
    before = contents(whole["segmentation"])
    open_run(whole["segmentation"], "segmentation").finish()
    assert "already finished" in capsys.readouterr().out
    assert contents(whole["segmentation"]) == before


def test_weights_without_checkpoints_or_scores_are_not_trained_over(open_run, whole, tmp_path):
    ignore = shutil.ignore_patterns("checkpoints", "eval")
    run = shutil.copytree(whole["classification"], tmp_path / "run", ignore=ignore)
    with pytest.raises(MedvitError, match="holds trained weights"):
        open_run(run)


def test_a_run_that_predates_a_setting_continues(open_run, whole, stopped):
    path = stopped / "configs" / "train.yaml"
    write_config(path, {key: value for key, value in read_yaml(path).items() if key != "layer_decay"})
    assert_same_run(open_run(stopped).finish(), whole["classification"])


def test_two_jobs_cannot_share_a_folder(open_run, whole, tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "LOCK_WAIT_SECONDS", 0.1)
    refusals = []

    def second_job():
        with pytest.raises(MedvitError, match="Another job is using") as caught:
            second.finish()
        refusals.append(caught.value.exit_status)

    second = open_run(tmp_path)
    assert_same_run(open_run(tmp_path).at_step(6, second_job).finish(), whole["classification"])
    assert refusals == [2]


def test_a_folder_of_other_files_is_refused(open_run, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(MedvitError, match="not a medvit run"):
        open_run(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_provenance(whole):
    first = read_json(whole["segmentation"] / "configs" / "provenance.json")
    (start,) = first["starts"]
    assert (first["seed"], first["processes"]) == (0, 1)
    assert start["versions"]["monai"] == monai.__version__
    assert sys.orig_argv[0] in start["command"]
