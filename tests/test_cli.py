import subprocess
import sys

import pytest

from medvit import cli
from tests import synthetic


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["--version"]])
def test_help_imports_nothing_heavy(arguments):
    ended = python("-X", "importtime", "-m", "medvit", *arguments)
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert ended.returncode == 0 and ended.stdout and "typer" in imported
    assert not imported & {"torch", "monai", "numpy"}


def test_training_prints_no_library_chatter(tmp_path):
    data = synthetic.classification_data(tmp_path / "data", 10)
    flags = [f"--{key}={value}" for key, value in synthetic.QUICK.items()]
    ended = python("-m", "medvit", "train", "--dataset_dir", data, "--output_dir", tmp_path / "run", *flags)
    assert ended.returncode == 0 and "Finished" in ended.stdout, ended.stderr
    assert not [word for word in ("INFO", "WARNING", "logging") if word in ended.stdout + ended.stderr]
    assert all(line.startswith("Warning: ") for line in ended.stderr.splitlines())


@pytest.mark.parametrize(
    ("arguments", "experiments", "settings"),
    [
        ("a.yaml --seed 3 b.yaml", ["a.yaml", "b.yaml"], {"seed": 3}),
        (
            "--learning-rate=1e-4 --compile --ignore_label -1",
            [],
            {"learning_rate": 1e-4, "compile": True, "ignore_label": -1},
        ),
        (
            "--roi_size [8,8,4] --output_dir 007 --dataset_dir 1,2",
            [],
            {"roi_size": [8, 8, 4], "output_dir": "007", "dataset_dir": "1,2"},
        ),
        ("--loss#dice_weight 2 --loss::plan @a#b", [], {"loss#dice_weight": 2, "loss::plan": "@a#b"}),
    ],
)
def test_arguments_become_settings(monkeypatch, arguments, experiments, settings):
    calls = []
    monkeypatch.setattr("medvit.commands.train.train", lambda *given: calls.append(given))
    with pytest.raises(SystemExit, match="0"):
        cli.main(["train", *arguments.split()])
    assert calls == [(experiments, settings)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --output_dir", "--output_dir needs a value"),
        ("train --roi_size 32 32 16", "[32,32,16]"),
        ("train --seed 1 --seed 2", "--seed is given twice"),
        ("predict", "Missing argument"),
        ("trian", "train"),
    ],
)
def test_a_bad_command_line_ends_with_status_2(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments.split())
    assert message in capsys.readouterr().err
