import errno
import multiprocessing
import os
import queue
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from medvit.engines.checkpoints import load_newest
from medvit.engines.divergence import MAX_SKIPS_IN_A_ROW
from medvit.engines.weights import snapshot
from medvit.errors import RunError
from medvit.loading.loader import explain_loader_errors
from tests.engines.runs import PROGRESS, Run, assert_identical, stock_command


@pytest.fixture(scope="module")
def data(tiny_data):
    return tiny_data["classification"]


@pytest.mark.skipif(not hasattr(os, "killpg"), reason="needs process groups")
@pytest.mark.parametrize(
    "name", ["SIGTERM", *(pytest.param(name, marks=pytest.mark.slow) for name in ("SIGUSR1", "SIGINT"))]
)
def test_a_signal_to_the_whole_job_saves_and_exits(data, tmp_path, name):
    number = signal.Signals[name]
    command = stock_command("classification", data, tmp_path, iterations_per_epoch=10**6, num_workers=1, **PROGRESS)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as job:
        try:
            assert any("step 1 " in line for line in job.stdout), job.stderr.read()
            os.killpg(job.pid, number)
            errors = job.communicate(timeout=15)[1]  # returns once the loader process has ended too
        finally:
            job.kill()
    step = load_newest(tmp_path / "checkpoints")["tally"]["steps"]
    assert job.returncode == 128 + number
    assert "Traceback" not in errors
    assert errors.endswith(f"{number.name}, and saved at step {step}. Run the same command again to continue.\n")


def test_a_loss_that_stays_not_finite_names_the_cases_and_keeps_good_weights(data, tmp_path):
    run, good = Run(data, tmp_path, iterations_per_epoch=100).poison(range(4, 200)), {}
    run.at_step(4, lambda: good.update(snapshot(run.trainer.network)))
    with pytest.raises(RunError, match="not finite .* last good weights") as caught:
        run.finish()
    assert all(case in str(caught.value) for case in run.trainer.state.batch["case"])
    assert run.trainer.tally.steps <= 2 * MAX_SKIPS_IN_A_ROW
    saved = load_newest(tmp_path / "checkpoints")["network"]
    assert_identical(*({key: weights[key] for key in good if "num_batches" not in key} for weights in (saved, good)))
    assert not (tmp_path / "models").exists()


def test_scattered_bad_steps_do_not_stop_the_run(data, tmp_path, capsys):
    Run(data, tmp_path, max_epochs=1, iterations_per_epoch=44).poison(range(2, 45, 2)).finish()
    assert "22 of 44 steps were skipped" in capsys.readouterr().err


def test_a_full_disk_leaves_the_last_checkpoint_whole(data, tmp_path, monkeypatch):
    write_bytes, saved = Path.write_bytes, {}

    def write_half(path, content):
        write_bytes(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill_disk():
        saved.update({path: path.read_bytes() for path in tmp_path.glob("checkpoints/*")})
        patch.setattr(Path, "write_bytes", write_half)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left on device. Earlier checkpoints"):
        Run(data, tmp_path).at_step(6, fill_disk).finish()
    assert {path: path.read_bytes() for path in (tmp_path / "checkpoints").iterdir()} == saved
    assert load_newest(tmp_path / "checkpoints")["tally"]["steps"] == 4
    assert (Run(data, tmp_path).finish() / "eval" / "summary.json").is_file()


def test_a_dead_loader_is_an_error_and_leaves_no_process(data, tmp_path):
    run, workers, others = Run(data, tmp_path, num_workers=2, iterations_per_epoch=1000), [], set()
    others.update(multiprocessing.active_children())

    def kill_one():
        workers.extend(set(multiprocessing.active_children()) - others)
        workers[0].kill()

    with pytest.raises(RunError, match="loader process died.*num_workers"):
        run.at_step(2, kill_one).finish()
    assert len(workers) == 2
    for worker in workers:
        worker.join(5)
        assert not worker.is_alive()


@pytest.mark.parametrize("part", ["network", "loss_function"])
def test_a_loader_that_dies_during_a_pass_is_not_blamed_on_it(data, tmp_path, part):
    def signal_handler(*_):
        raise RuntimeError("DataLoader worker (pid 1) is killed by signal: Killed.")

    run = Run(data, tmp_path)
    getattr(run.trainer, part).register_forward_pre_hook(signal_handler)
    with pytest.raises(RunError, match="loader process died"):
        run.finish()


@pytest.mark.parametrize("cause", [queue.Empty(), ConnectionRefusedError()])
def test_a_dead_loader_is_named_whatever_first_showed_it(cause):
    with pytest.raises(RunError, match="loader process died"), explain_loader_errors():
        raise RuntimeError("DataLoader worker (pid(s) 1) exited unexpectedly") from cause


def raise_cuda_error():
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize("allocate", [raise_cuda_error, lambda: torch.empty(2**60, dtype=torch.uint8)])
def test_out_of_memory_names_the_settings_to_change(data, tmp_path, allocate):
    run = Run(data, tmp_path)
    run.trainer.network.register_forward_pre_hook(lambda *_: allocate())
    with pytest.raises(RunError, match="Out of memory.*activation_checkpointing.*batch_size.*roi_size"):
        run.finish()
    # Nothing was saved, so the folder takes the new settings.
    assert Run(data, tmp_path, batch_size=1, accumulation_steps=2).trainer.loader.samples == 2


def test_a_run_without_one_good_step_leaves_no_model(data, tmp_path):
    for _ in range(2):
        with pytest.raises(RunError, match="diverged"):
            Run(data, tmp_path, val_interval=100).poison(range(9)).finish()
    assert not (tmp_path / "models").exists()
