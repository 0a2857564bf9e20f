"""What the release with format 1 stored, and what was written against it, under today's code."""

import ast
import csv
import importlib
import inspect
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import monai.bundle
import nibabel as nib
import numpy as np
import pytest
import torch

import medvit
from medvit.bundle.workflows import apply_run
from medvit.commands.compare import compare
from medvit.commands.cv import cross_validate
from medvit.errors import MedvitError
from medvit.io.documents import read_json, read_yaml
from medvit.runs.continuation import released_config
from tests import synthetic
from tests.engines.runs import TASKS, assert_identical, saved_weights

RELEASE = "eeb76b4"
HERE = Path(__file__).parent
# The model, the batch and the sampling are left to the defaults, which have changed since.
SETTINGS = {key: value for key, value in synthetic.QUICK.items() if key not in ("model", "batch_size")}
SETTINGS |= {"learning_rate": 0.01, "iterations_per_epoch": 6, "largest_component": False}
SIGNATURES = """
import importlib, inspect, json, pkgutil, medvit
found = {}
for name in [info.name for info in pkgutil.walk_packages(medvit.__path__, "medvit.") if "__main__" not in info.name]:
    for key, value in vars(importlib.import_module(name)).items():
        if key[0] != "_" and getattr(value, "__module__", None) == name and callable(value):
            members = vars(value).items() if inspect.isclass(value) else [("", value)]
            for part, function in members:
                if inspect.isfunction(function) and (part == "__init__" or not part.startswith("_")):
                    found[f"{name}:{key}.{part}".rstrip(".")] = list(inspect.signature(function).parameters)
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=HERE.parents[1], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone lacks commit {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def released_python(release, *arguments):
    environment = {**os.environ, "PYTHONPATH": f"{release}{os.pathsep}{HERE.parent / 'startup'}"}
    ended = subprocess.run([sys.executable, *arguments], cwd=release, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


@pytest.fixture(scope="module", params=TASKS)
def stored(request, release, tmp_path_factory):
    """The folder that `write_runs.py` filled, and the settings that it used."""
    folder, segments = tmp_path_factory.mktemp("stored"), request.param == "segmentation"
    data = (synthetic.segmentation_data if segments else synthetic.classification_data)(folder / "data", 10)
    settings = {key: value for key, value in SETTINGS.items() if segments or key != "largest_component"}
    (folder / "settings.json").write_text(json.dumps(settings))
    released_python(release, HERE / "write_runs.py", data, folder)
    return folder, {**settings, "dataset_dir": data}


def predictions(folder):
    if not (folder / "predictions.csv").exists():
        return {path.name: np.asarray(nib.load(path).dataobj) for path in folder.glob("*.nii.gz")}
    rows = csv.DictReader((folder / "predictions.csv").read_text("utf-8-sig").splitlines())
    return {row["case"]: np.array(float(row["prob_lesion"])) for row in rows}


@pytest.mark.parametrize(("run", "made_by"), [("finished", "finished"), ("exported", "finished"), ("cv", "cv")])
def test_predictions_are_the_same(stored, tmp_path, run, made_by):
    folder, settings = stored
    found = predictions(medvit.predict(folder / run, settings["dataset_dir"], tmp_path))
    assert len(found) == 10
    assert_identical(found, predictions(folder / f"{made_by}_predictions"))


def test_runs_are_evaluated_and_compared(stored, tmp_path):
    folder, settings = stored
    for run in ("finished", "exported", "cv"):
        apply_run("evaluate", folder / run, {"dataset_dir": settings["dataset_dir"], "output_dir": tmp_path / run})
    assert len({(tmp_path / run / "cases.csv").read_text() for run in ("finished", "exported")}) == 1
    assert read_json(tmp_path / "cv" / "summary.json")["cases"] == 10
    today = medvit.train(output_dir=tmp_path / "today", **settings)
    assert all(name in compare([folder / "finished", today]).text() for name in ("finished", "today"))


def test_an_interrupted_run_ends_with_the_released_weights(stored, tmp_path, capsys):
    folder, settings = stored
    run = shutil.copytree(folder / "interrupted", tmp_path / "run")
    with pytest.raises(MedvitError, match="seed: 0 then, 1 now"):
        medvit.train(output_dir=run, seed=1, **settings)
    medvit.train(output_dir=run, **settings)
    assert "Resuming from step 6" in capsys.readouterr().out
    assert_identical(saved_weights(run), saved_weights(folder / "finished"))
    assert (run / "configs/plan.json").read_text() == (folder / "finished/configs/plan.json").read_text()
    if "largest_component" in settings:
        tuned = shutil.copytree(folder / "tuned_interrupted", tmp_path / "tuned")
        medvit.train(output_dir=tuned, pretrained=folder / "finished", spacing=0.8, **settings)
        assert_identical(saved_weights(tuned), saved_weights(folder / "tuned"))


def test_a_finished_run_is_left_alone(stored):
    folder, settings = stored
    before = {path: path.read_bytes() for path in folder.glob("finished/*/*.*")}
    medvit.train(output_dir=folder / "finished", **settings)
    assert {path: path.read_bytes() for path in folder.glob("finished/*/*.*")} == before


def test_an_interrupted_cross_validation_ends_with_the_released_weights(stored, tmp_path):
    folder, settings = stored
    run = shutil.copytree(folder / "cv_interrupted", tmp_path / "cv")
    cross_validate([], {**settings, "num_folds": 2, "output_dir": run})
    assert_identical(saved_weights(run), saved_weights(folder / "cv"))


def test_a_copy_of_the_released_bundle_trains_as_it_did(stored, release, tmp_path):
    folder, settings = stored
    task = read_json(folder / "finished/configs/plan.json")["task"]
    config = release / "bundles" / task / "configs/train.yaml"
    assert read_yaml(config) == read_yaml(released_config(task))
    places = {"dataset_dir": str(settings["dataset_dir"]), "output_dir": str(tmp_path)}
    monai.bundle.run(config_file=str(config), logging_file=False, **settings | places)
    torch.testing.assert_close(saved_weights(tmp_path), saved_weights(folder / "finished"))


def test_every_released_function_takes_its_arguments_in_their_order(release):
    signatures = json.loads(released_python(release, "-c", SIGNATURES))
    assert len(signatures) > 300
    for name, before in signatures.items():
        module, _, path = name.partition(":")
        first, *parts = path.split(".")
        value = getattr(importlib.import_module(module), first)
        for part in parts:
            value = inspect.getattr_static(value, part)
        now = inspect.signature(value).parameters
        assert list(now)[: len(before)] == before, name
        added = list(now.values())[len(before) :]
        assert all(new.default is not new.empty or new.kind == new.VAR_KEYWORD for new in added), name


def test_every_released_name_can_be_imported(release):
    missing = []
    for path in (release / "medvit").rglob("[a-z]*.py"):
        module = importlib.import_module(".".join(path.relative_to(release).with_suffix("").parts))
        for node in ast.parse(path.read_text()).body:
            targets = getattr(node, "targets", None) or [getattr(node, "target", ast.Pass())]
            names = [each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name)]
            names += [node.name] if isinstance(node, ast.ClassDef | ast.FunctionDef) else []
            missing += [f"{module.__name__}.{name}" for name in names if name[0] != "_" and not hasattr(module, name)]
    assert missing == []


def test_patching_an_old_name_reaches_its_new_home(monkeypatch):
    from medvit.io import tables

    monkeypatch.setattr("medvit.data.tables.MAX_TITLE_ROWS", 3)
    assert tables.MAX_TITLE_ROWS == 3
    monkeypatch.undo()
    assert tables.MAX_TITLE_ROWS > 3
    with pytest.raises(ImportError):
        exec("from medvit.data.tables import nothing_of_that_name")
