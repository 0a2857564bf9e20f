"""Where the bundles and experiments that come with medvit are."""

import shutil
from pathlib import Path

from medvit.errors import MedvitError

_PACKAGE = Path(__file__).parents[1]
# A wheel carries them inside the package; a checkout has them beside it.
ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent
EXPERIMENTS = ROOT / "configs"


def bundle_configs(task: str) -> Path:
    return ROOT / "bundles" / task / "configs"


def released_config(task: str) -> Path:
    """train.yaml as it was when run folders had format 1."""
    return Path(__file__).parent / "format_1" / f"{task}.yaml"


def copy_out(folder: Path) -> None:
    """`medvit init`: copy the bundles and experiments for editing."""
    targets = [folder / name for name in ("bundles", "configs")]
    for target in targets:
        if target.exists():
            raise MedvitError(f"{target} exists. Choose another folder.")
    for target in targets:
        shutil.copytree(ROOT / target.name, target)
