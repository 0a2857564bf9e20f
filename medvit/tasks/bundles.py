"""A task's bundle. It is rendered from the shared templates and the task's own, so each default is written once.

The folder bundles/ holds the rendered files, since MONAI applies overrides before any code of medvit's runs.
"""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from medvit.atomic import write_text
from medvit.io.documents import read_yaml
from medvit.tasks.task import REGISTRY, Task

_PACKAGE = Path(__file__).parents[1]
# A wheel carries them inside the package; a checkout has them beside it.
ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent
EXPERIMENTS = ROOT / "configs"
STAGE_NAMES = ("train", "inference", "evaluate")


def render_bundle(task: type[Task]) -> dict[str, str]:
    """The text of each file in its configs/."""
    environment = Environment(
        loader=FileSystemLoader(task.folders()),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    own = environment.get_template("bundle.jinja")
    files = {f"{stage}.yaml": own.render(task=task, stage=stage) for stage in STAGE_NAMES}
    shared = ("metadata.json", "logging.conf")
    return files | {name: environment.get_template(f"templates/{name}.jinja").render(task=task) for name in shared}


def write_bundles(root: Path = ROOT) -> None:
    """`make bundles`: render every task into `root/bundles`."""
    for name, task in REGISTRY.items():
        for file, text in render_bundle(task).items():
            write_text(root / "bundles" / name / "configs" / file, text)


def bundle_configs(task: str) -> Path:
    """The folder of a bundle's configs. That of a user's own task lasts as long as this process."""
    shipped = ROOT / "bundles" / task / "configs"
    return shipped if task not in REGISTRY or shipped.is_dir() else _rendered(REGISTRY[task])


@functools.cache
def _rendered(task: type[Task]) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="medvit-bundle-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for file, text in render_bundle(task).items():
        write_text(folder / "configs" / file, text)
    return folder / "configs"


def read_stage(folder: Path, stage: str) -> dict[str, Any]:
    """A stage's config in a folder of them. evaluate.yaml holds only what differs from inference.yaml."""
    names = ["inference", "evaluate"] if stage == "evaluate" else [stage]
    return {key: value for name in names for key, value in read_yaml(folder / f"{name}.yaml").items()}
