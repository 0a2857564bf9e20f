"""Data sets and trained runs that the tests share, and must leave as they are."""

import subprocess
import sys

import pytest

import medvit
from medvit import cli
from tests import synthetic

MODELS = {"iformer_tiny": synthetic.IFORMER, "vit_tiny": synthetic.VIT}


@pytest.fixture(scope="session")
def datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets")
    return {
        "segmentation": synthetic.segmentation_data(folder / "masks", values=(17, 1053)),
        "classification": synthetic.classification_data(folder / "classes"),
    }


@pytest.fixture(scope="session")
def trained(datasets, tmp_path_factory):
    """`trained(task, model)` is a finished run, trained on first use for long enough to find the boxes."""
    folder = tmp_path_factory.mktemp("runs")

    def run(task="segmentation", model="iformer_tiny"):
        output = folder / f"{task}_{model}"
        if not output.exists():
            settings = {**synthetic.QUICK, "model": model, "model_args": MODELS[model], "iterations_per_epoch": 20}
            # Standardising each scan by itself would spread a box's evidence over the background.
            settings |= {
                "learning_rate": 0.01,
                "augmentation": "none",
                "normalization": "ct" if task == "classification" else "auto",
            }
            medvit.train(dataset_dir=datasets[task], output_dir=output, **settings)
        return output

    return run


@pytest.fixture
def command(capsys):
    """Runs `medvit ...` in this process. Returns its exit status and all that it printed."""

    def run(*arguments, **settings):
        flags = [f"--{key}={value}" for key, value in settings.items()]
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            cli.main([*map(str, arguments), *flags])
        return ended.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def stock(tmp_path):
    """Runs the real `python -m monai.bundle run`, from an unrelated directory."""

    def run(config_file, **settings):
        flags = [part for key, value in settings.items() for part in (f"--{key}", str(value))]
        arguments = [sys.executable, "-m", "monai.bundle", "run", "--config_file", str(config_file), *flags]
        ended = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        return ended.returncode, ended.stdout + ended.stderr

    return run
