"""Under torchrun this file is also the job: each rank runs every scenario and saves what it saw."""

import itertools
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from ignite.engine import Events
from matplotlib.figure import Figure
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from medvit.commands.cv import cross_validate
from medvit.device import ranks
from medvit.engines.checkpoints import list_checkpoints
from medvit.engines.weights import snapshot
from medvit.errors import Interrupted, MedvitError
from medvit.io.documents import read_json
from medvit.io.tables import read_own_table
from medvit.loading.cache import Cache
from tests import synthetic
from tests.engines import runs
from tests.engines.runs import BACKBONES, NO_BATCH_NORM, TASKS, Run, assert_identical, first_gradient, saved_weights

MODELS = list(itertools.product(TASKS, BACKBONES))
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(port, log, *arguments):
    address = ["--master_addr=127.0.0.1", "--local_addr=127.0.0.1", f"--master_port={port}"]
    with log.open("w") as output:
        command = [sys.executable, "-m", "torch.distributed.run", *address, *map(str, arguments)]
        return subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | ENVIRONMENT)


def kill(node):
    if node.poll() is None:
        for process in [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    node.wait()


def wait(node):
    try:
        return node.wait(300)
    finally:
        kill(node)


def see_scores(data, folder, backbone):
    run, scored = Run(data, folder, max_epochs=1, **BACKBONES[backbone]), []
    validator = run["validate::evaluator"]
    validator.add_event_handler(Events.ITERATION_STARTED, lambda: scored.append(validator.state.batch))
    run.finish()
    return {"scored": scored, "scores": validator.scores, "weights": snapshot(run.trainer.network)}


def see_agreement(run):
    """The second rank alone has a bad step, and a clock that runs ahead. Each step's reductions are counted too."""
    trainer, reductions = run.trainer, []

    def count(state, bucket):
        reductions.append(trainer.state.iteration)
        return allreduce_hook(state, bucket)

    trainer.add_event_handler(Events.STARTED, lambda: trainer._forward.run_network.register_comm_hook(None, count))
    if ranks.rank() == 1:
        run.poison({2}).at_step(5, lambda: setattr(trainer, "_step_started", trainer._step_started - 6000))
    weights = run.train()
    return {"weights": weights, "steps": trainer.tally.steps, "skipped": trainer.tally.skipped_steps}, reductions


def see_signal(data, folder, unfinished_copy):
    """The second rank alone gets a signal, just before a validation."""
    run = Run(data, folder, ema_decay=0.9)
    with pytest.raises(Interrupted) as caught:
        (run.signal_at(4) if ranks.rank() == 1 else run).finish()
    ranks.on_first(lambda: shutil.copytree(folder, unfinished_copy))
    Run(data, folder, ema_decay=0.9).finish()
    return str(caught.value)


def job(root):
    Figure.draw = lambda *_: None  # as in conftest.py
    written, prepared, write = [], [], Cache._write
    Cache._write = lambda cache, name: (prepared.append(name), write(cache, name))
    sys.addaudithook(lambda event, args: written.append(str(args[1])) if event == "os.rename" else None)
    classes, seen = root / "classification", {}
    for task in TASKS:
        seen[task] = first_gradient(Run(root / task, root / "unused", accumulation_steps=2, **NO_BATCH_NORM))
    seen["prepared"] = len(prepared)
    for task, backbone in MODELS:
        seen[task, backbone] = see_scores(root / task, root / f"{task}_{backbone}", backbone)
    # To pick the best weights, the last step is validated, which gives all ranks the same BatchNorm statistics.
    timed = {"max_epochs": "auto", "max_minutes": 100, "final_weights": "best", "accumulation_steps": 3}
    seen["agreement"], seen["reductions"] = see_agreement(Run(classes, root / "unused", **timed))
    seen["signal"] = see_signal(classes, root / "interrupted", root / "unfinished")
    Run(classes, root / "whole", display=True, ema_decay=0.9).finish()
    folds = {"num_folds": 2, "max_epochs": 1, "dataset_dir": classes, "output_dir": root / "cv"}
    cross_validate([], synthetic.QUICK | runs.NO_DISPLAY | folds)
    torch.save({**seen, "written": written}, root / f"rank_{ranks.rank()}.pt")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("job")
    runs.make_data(root)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(root / "cache"))
        status = wait(torchrun(free_port(), root / "log", "--nproc_per_node=2", __file__, root))
    assert status == 0, (root / "log").read_text()
    return root


@pytest.fixture(scope="module")
def seen(root):
    return [torch.load(root / f"rank_{rank}.pt", weights_only=True) for rank in range(2)]


@pytest.mark.parametrize("task", TASKS)
def test_two_processes_equal_one_with_the_doubled_batch(root, seen, tmp_path, task):
    run = Run(root / task, tmp_path, batch_size=8, **NO_BATCH_NORM)
    assert not any("running_mean" in key for key in run.trainer.network.state_dict())
    expected = first_gradient(run)
    assert expected.norm() > 0.1
    for rank in seen:
        torch.testing.assert_close(rank[task], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("task", "backbone"), MODELS)
def test_each_case_is_scored_once_as_one_process_would(root, seen, tmp_path, task, backbone):
    folder, (first, second) = root / f"{task}_{backbone}", (rank[task, backbone] for rank in seen)
    alone = Run(root / task, tmp_path, **BACKBONES[backbone])
    alone.trainer.network.load_state_dict(saved_weights(folder))
    alone.trainer.tally.stopped_early = True  # so that the command goes straight to the final scores
    validator = alone["validate::evaluator"]
    validator.run()
    count = len(validator.dataset)
    assert count % 2 == 1
    assert sorted(first["scored"] + second["scored"]) == list(range(count)) and second["scored"]
    assert_identical(first["weights"], second["weights"])
    assert first["scores"] == second["scores"] == pytest.approx(validator.scores, abs=1e-6)
    key = validator.scorer.name
    together, expected = (read_json(run / "eval" / "summary.json") for run in (folder, alone.finish()))
    assert (together["cases"], together[key]) == (count, pytest.approx(expected[key], abs=1e-6))


def test_accumulation_reduces_once_a_step(seen):
    assert seen[0]["reductions"] == [1, 2, 3, 4, 5]


def test_ranks_agree_on_skipped_steps_and_on_the_time(seen):
    assert_identical(seen[0]["agreement"], seen[1]["agreement"])
    assert (seen[0]["agreement"]["steps"], seen[0]["agreement"]["skipped"]) == (5, 1)


def test_a_signal_to_one_rank_stops_both_and_changes_nothing(root, seen):
    assert seen[0]["signal"] == seen[1]["signal"] and "saved at step 4" in seen[0]["signal"]
    assert_identical(saved_weights(root / "interrupted"), saved_weights(root / "whole"))
    assert runs.figures(root / "interrupted") == runs.figures(root / "whole")


def test_the_first_rank_alone_prepares_the_cache_and_writes_shared_files(root, seen):
    assert [rank["prepared"] for rank in seen] == [11 + 25, 0]
    folders = {Path(path).parent.name for path in seen[1]["written"] if str(root) in path}
    assert folders == {"predictions", "held"}  # each rank notes what it holds of the cache
    assert len(list((root / "whole" / "tensorboard").iterdir())) == 1
    assert (root / "log").read_text().count("Finished all") == 1


def test_cross_validation_scores_each_case_once(root):
    cases = [row["case"] for row in read_own_table(root / "cv" / "eval" / "cases.csv")]
    assert cases == [f"case_{i:02d}" for i in range(25)]


def test_resuming_with_another_number_of_processes_is_refused(root):
    with pytest.raises(MedvitError, match="number of processes: 2 then, 1 now"):
        Run(root / "classification", root / "unfinished", ema_decay=0.9)


@pytest.mark.slow
def test_when_one_node_is_killed_the_other_exits_and_a_restart_finishes(tmp_path):
    data, run = synthetic.classification_data(tmp_path / "data"), tmp_path / "run"
    arguments = runs.stock_arguments("classification", data, run, max_epochs=8)
    logs = [tmp_path / f"node_{node}.log" for node in range(2)]

    def start():
        port = free_port()
        return [torchrun(port, logs[node], "--nnodes=2", f"--node_rank={node}", *arguments) for node in range(2)]

    nodes, deadline = start(), time.monotonic() + 300
    while not list_checkpoints(run / "checkpoints") and nodes[0].poll() is None and time.monotonic() < deadline:
        time.sleep(0.01)
    kill(nodes[1])
    assert wait(nodes[0]) != 0
    assert "another process of this job has ended" in logs[0].read_text()
    assert [wait(node) for node in start()] == [0, 0], logs[0].read_text()
    assert "Resuming from step" in logs[0].read_text()
    assert read_json(run / "eval" / "summary.json")["training"]["steps"] == 32


if __name__ == "__main__":
    job(Path(sys.argv[1]))
