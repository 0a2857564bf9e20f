"""The commands that run a bundle, for the command line and for notebooks."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from monai.bundle import ConfigWorkflow

from medvit.bundle.exits import as_mendable
from medvit.bundle.files import EXPERIMENTS, bundle_configs
from medvit.bundle.run_folder import RunFolder
from medvit.bundle.workflows import open_run, open_workflow, run_workflow
from medvit.data.documents import read_yaml
from medvit.data.manifests import read_manifest
from medvit.errors import MedvitError, check_choice, root_cause, suggest
from medvit.networks.presets import TASKS

Experiments = Sequence[str | PathLike]


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise what the user can mend as a MedvitError, without the layers that MONAI wraps it in."""
    try:
        yield
    except Exception as error:
        found = as_mendable(error)
        if found is None or found is error:
            raise
        cause = root_cause(error)
        raise found from (found.__cause__ if found is cause else cause)


def read_experiment(name: str | PathLike) -> dict[str, Any]:
    """A YAML file, or a shipped experiment such as `hippocampus_iformer` or `ablations/no_conv`."""
    shipped = {path.relative_to(EXPERIMENTS).with_suffix("").as_posix(): path for path in EXPERIMENTS.rglob("*.yaml")}
    short = Path(name).as_posix().removeprefix("configs/").removesuffix(".yaml")
    path = Path(name) if Path(name).is_file() else shipped.get(short)
    if path is None and short.replace(".", "").isdigit():
        raise MedvitError(f"{name} belongs to no setting. Write a list without spaces, as in --roi_size [32,32,16].")
    if path is None:
        raise MedvitError(f"{name} is not a file or a shipped experiment. {suggest(short, sorted(shipped))}")
    content = read_yaml(path)
    if not isinstance(content, dict | None):
        raise MedvitError(f"{path} must hold lines of `key: value`, with a space after each colon.")
    return content or {}


def open_training(experiments: Experiments, settings: Mapping[str, Any]) -> ConfigWorkflow:
    """The initialised training workflow, for the task that is set or else the one that the data show."""
    overlays = [read_experiment(name) for name in experiments]
    merged = {key: value for overlay in (*overlays, settings) for key, value in overlay.items()}
    task = str(merged.get("task") or "").strip().lower()
    if not task:
        source = merged.get("dataset_dir")
        task = TASKS[0] if source in (None, True) else read_manifest(Path(str(source)).expanduser()).task
    check_choice("task", task, TASKS)
    return open_workflow(bundle_configs(task) / "train.yaml", overlays, {**settings, "task": task})


def train(experiments: Experiments, settings: Mapping[str, Any]) -> Path:
    with plain_errors():
        return run_workflow(open_training(experiments, settings))


def apply_run(stage: str, run: str | PathLike, settings: Mapping[str, Any]) -> Path:
    """Run the `inference` or `evaluate` config of a trained run."""
    with plain_errors():
        return run_workflow(open_run(RunFolder.trained(Path(run)), stage, **settings))
