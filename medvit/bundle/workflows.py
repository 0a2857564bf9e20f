"""Starting a bundle from Python, as the stock command does."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from monai.bundle import ConfigWorkflow
from monai.bundle.utils import merge_kv

from medvit.bundle.run_folder import RunFolder
from medvit.bundle.settings import TEXT_KEYS
from medvit.bundle.syntax import literal
from medvit.data.documents import read_yaml
from medvit.errors import MedvitError


@contextmanager
def silenced(*names: str) -> Iterator[None]:
    """These loggers pass on only errors, within the block."""
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def open_workflow(
    config_file: Path, overlays: Sequence[Mapping[str, Any]] = (), settings: Mapping[str, Any] | None = None
) -> ConfigWorkflow:
    """The initialised workflow. Paths among `settings` are text, whatever they start with."""
    kind = "train" if config_file.stem == "train" else "infer"
    read_yaml(config_file)  # MONAI's own reader has no limits, and answers a slip with a traceback
    # Here logging.conf would replace the caller's handlers. MONAI warns that it is skipped.
    with silenced("monai.bundle.workflows"):
        workflow = ConfigWorkflow(str(config_file), workflow_type=kind, logging_file=False)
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


def run_workflow(workflow: ConfigWorkflow) -> Path:
    """The folder that the workflow wrote. MONAI adds the bundle to `sys.path`, which here lasts only for the run."""
    before = list(sys.path)
    try:
        folder = workflow.run()[-1]
        workflow.finalize()
        return folder
    finally:
        sys.path[:] = before


def open_run(folder: RunFolder, stage: str = "inference", /, **settings: Any) -> ConfigWorkflow:
    return open_workflow(folder.configs / f"{stage}.yaml", settings={"bundle_root": folder.root, **settings})
