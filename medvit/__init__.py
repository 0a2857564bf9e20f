"""3D transformers for CT and MRI volumes, as MONAI bundles."""

from os import PathLike
from pathlib import Path
from typing import Any

__version__ = "0.1.0"


def train(*experiments: str | PathLike, **settings: Any) -> Path:
    """`medvit train`: apply the experiment files, then the settings, and train. Returns the run folder.

    Bad input raises `medvit.errors.MedvitError`, a ValueError.
    """
    from medvit.bundle import commands  # torch and MONAI take seconds to import

    return commands.train(experiments, settings)


def predict(run: str | PathLike, input: str | PathLike, output_dir: str | PathLike, **settings: Any) -> Path:
    """`medvit predict`: predict a scan, a DICOM series or a folder with a trained run. Returns `output_dir`."""
    from medvit.bundle import commands

    return commands.apply_run("inference", run, {**settings, "dataset_dir": input, "output_dir": output_dir})
