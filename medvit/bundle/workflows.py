"""Starting a bundle from Python, as the stock command does."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monai.bundle import ConfigWorkflow
from monai.bundle.utils import merge_kv

from medvit.bundle.run_folder import RunFolder
from medvit.bundle.settings import TEXT_KEYS
from medvit.bundle.syntax import literal
from medvit.errors import MedvitError


def open_workflow(
    config_file: Path, overlays: Sequence[Mapping[str, Any]] = (), settings: Mapping[str, Any] | None = None
) -> ConfigWorkflow:
    """The initialised workflow. Paths among `settings` are text, whatever they start with."""
    kind = "train" if config_file.stem == "train" else "infer"
    workflow = ConfigWorkflow(
        str(config_file), workflow_type=kind, logging_file=str(config_file.with_name("logging.conf"))
    )
    texts = {
        key: literal(os.fspath(value))
        for key, value in (settings or {}).items()
        if key in TEXT_KEYS and isinstance(value, str | os.PathLike)
    }
    for overlay in (*overlays, {**(settings or {}), **texts}):
        for key, value in overlay.items():
            try:
                merge_kv(workflow.parser, str(key), list(value) if isinstance(value, tuple) else value)
            except (KeyError, ValueError, IndexError, TypeError):
                raise MedvitError(
                    f"{key} does not fit the bundle: what comes before its last :: is not there."
                ) from None
    workflow.initialize()
    return workflow


def open_run(folder: RunFolder, stage: str = "inference", /, **settings: Any) -> ConfigWorkflow:
    return open_workflow(folder.configs / f"{stage}.yaml", settings={"bundle_root": folder.root, **settings})
