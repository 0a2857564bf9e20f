"""`medvit init`: the bundles and experiments, for editing."""

import shutil
from pathlib import Path

from medvit.errors import MedvitError
from medvit.tasks.bundles import EXPERIMENTS, write_bundles


def copy_out(folder: Path) -> None:
    targets = [folder / name for name in ("bundles", "configs")]
    for target in targets:
        if target.exists():
            raise MedvitError(f"{target} exists. Choose another folder.")
    write_bundles(folder)
    shutil.copytree(EXPERIMENTS, folder / "configs")
