"""Recognising a data set's layout."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from medvit.data.case import Manifest
from medvit.data.datalists import read_datalist
from medvit.data.files import entries, existing, only_data_set, with_suffix
from medvit.data.layouts import TABLE_SUFFIXES, list_pairs, read_archive, read_case_table, read_class_folders
from medvit.data.listing import PATIENT_COLUMN
from medvit.data.segments import number_segments
from medvit.data.tables import MissingColumns, find_columns
from medvit.errors import MedvitError, abridge, check_choice
from medvit.networks.presets import TASKS

_READERS = {".json": read_datalist, ".npz": read_archive, **dict.fromkeys(TABLE_SUFFIXES, read_case_table)}
_SPLIT_COLUMN = re.compile(f"fold|split|{PATIENT_COLUMN.pattern}")
_LAYOUTS = (
    "a dataset.json, images/ beside labels/, a CSV with image and label columns, "
    "one folder for each class, or a MedMNIST .npz"
)


def read_manifest(path: Path, task: str | None = None, label_names: Mapping[int, str] | None = None) -> Manifest:
    """The labelled cases in a folder or manifest file. Where there are masks and classes, masks are the default.

    `label_names` are a model's. Named segments get its values.
    """
    if task is not None:
        check_choice("task", task, TASKS)
    path = existing(path)
    manifest = number_segments(_choose(path, task), label_names)
    if path.is_dir() or path.name == "dataset.json":
        unused = _unused_tables(path if path.is_dir() else path.parent, manifest)
        manifest = replace(manifest, warnings=(*manifest.warnings, *unused))
    return manifest


def _unused_tables(folder: Path, manifest: Manifest) -> Iterator[str]:
    """A warning for each other table in the folder with patients, folds or splits that the manifest lacks."""
    known = {
        "fold": bool(manifest.folds) or any(case.fold is not None for case in manifest.cases),
        "split": any(case.split in ("val", "test") for case in manifest.cases),
    }
    has_patients = any(case.patient for case in manifest.cases)
    for table in with_suffix(folder, *TABLE_SUFFIXES):
        with suppress(MedvitError):  # A file that is no table says nothing about the split.
            unused = [name for name in find_columns(table, _SPLIT_COLUMN) if not known.get(name, has_patients)]
            if unused and table != manifest.source:
                yield (
                    f"{table} is not used, so its {abridge(unused)} cannot shape the split. To use it, give it image "
                    "and label columns, name the others patient, fold or split, and make it the dataset_dir."
                )


def _choose(path: Path, task: str | None) -> Manifest:
    other = None
    for manifest in _manifests(path):
        if manifest.task == (task or "segmentation"):
            return manifest
        other = other or manifest
    assert other is not None  # `_manifests` raises if it finds nothing.
    if task is not None:
        found = "masks" if other.task == "segmentation" else "classes"
        raise MedvitError(f"task is {task}, but the labels in {other.source} are {found}. Use the {other.task} task.")
    return other


def _manifests(path: Path) -> Iterator[Manifest]:
    """Each way to read the path, the most explicit first."""
    if not path.is_dir():
        if path.suffix.lower() not in _READERS:
            raise MedvitError(f"{path} is not a data set. Expected {_LAYOUTS}.")
        yield _READERS[path.suffix.lower()](path)
        return
    found = described = (path / "dataset.json").is_file()
    if described:
        yield read_datalist(path / "dataset.json")
    tables, hints = [], ""
    for file in with_suffix(path, *TABLE_SUFFIXES):
        try:
            tables.append(read_case_table(file))
        except MissingColumns as error:
            hints += f" {error}"
    pairs = None if described else list_pairs(path, path)
    for task in TASKS:
        if rivals := [table for table in tables if table.task == task]:
            only_data_set(path, [table.source for table in rivals])
            found = True
            yield rivals[0]
        elif task == "segmentation" and pairs:
            found = True
            yield pairs.manifest()
    if found:
        return
    if archives := with_suffix(path, ".npz"):
        yield read_archive(only_data_set(path, archives))
    elif classes := read_class_folders(path):
        yield classes
    else:
        held = abridge([entry.name for entry in entries(path)]) or "nothing"
        raise MedvitError(f"{path} is not a labelled data set; it holds {held}. Expected {_LAYOUTS}.{hints}")
