"""Recognising a data set's layout."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from medvit.data.case import CELLS, DEFAULT_COLUMNS, MASKS, Columns, Manifest
from medvit.data.datalists import read_datalist
from medvit.data.folders import only_data_set
from medvit.data.layouts import TABLE_SUFFIXES, list_pairs, read_archive, read_case_table, read_class_folders
from medvit.data.listing import PATIENT_COLUMN
from medvit.data.segments import number_segments
from medvit.errors import MedvitError, abridge, check_choice
from medvit.io.paths import entries, existing, with_suffix
from medvit.io.tables import MissingColumns, find_columns

_READERS = {".json": read_datalist, **dict.fromkeys(TABLE_SUFFIXES, read_case_table)}
_SPLIT_COLUMN = re.compile(f"fold|split|{PATIENT_COLUMN.pattern}")
_LAYOUTS = (
    "a dataset.json, images/ beside labels/, a CSV with image and label columns, "
    "one folder for each class, or a MedMNIST .npz"
)


def read_manifest(
    path: Path,
    task: str | None = None,
    label_names: Mapping[int, str] | None = None,
    columns: Columns = DEFAULT_COLUMNS,
) -> Manifest:
    """The labelled cases in a folder or manifest file.

    Args:
        task: the kind of label. Where there are both, `MASKS` are the default.
        label_names: a model's. Named segments get its values.
    """
    if task is not None:
        check_choice("task", task, (MASKS, CELLS))
    path = existing(path)
    manifest = number_segments(_choose(path, task, columns), label_names)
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


def _choose(path: Path, kind: str | None, columns: Columns) -> Manifest:
    other = None
    for manifest in _manifests(path, columns):
        if manifest.task == (kind or MASKS):
            return manifest
        other = other or manifest
    assert other is not None  # `_manifests` raises if it finds nothing.
    if kind is not None:
        found = "masks" if other.task == MASKS else "classes"
        raise MedvitError(
            f"task is {columns.task or kind}, but the labels in {other.source} are {found}. Use the {other.task} task."
        )
    return other


def _manifests(path: Path, columns: Columns) -> Iterator[Manifest]:
    """Each way to read the path, the most explicit first."""
    plain = columns.keys == DEFAULT_COLUMNS.keys  # or else only a layout with columns will do
    expected = _LAYOUTS if plain else f"a CSV with the columns image, {', '.join(columns.keys)}"
    if not path.is_dir():
        if plain and path.suffix.lower() == ".npz":
            yield read_archive(path)
        elif path.suffix.lower() in _READERS:
            yield _READERS[path.suffix.lower()](path, columns)
        else:
            raise MedvitError(f"{path} is not a data set. Expected {expected}.")
        return
    found, described = False, (path / "dataset.json").is_file()
    tables, hints = [], ""
    for file in [path / "dataset.json"] * described + with_suffix(path, *TABLE_SUFFIXES):
        try:
            manifest = _READERS[file.suffix.lower()](file, columns)
        except MissingColumns as error:
            hints += f" {error}"
            continue
        found = True
        if file.suffix == ".json":
            yield manifest
        else:
            tables.append(manifest)
    pairs = list_pairs(path, path) if plain and not described else None
    for kind in (MASKS, CELLS):
        if rivals := [table for table in tables if table.task == kind]:
            only_data_set(path, [table.source for table in rivals])
            yield rivals[0]
        elif kind == MASKS and pairs:
            yield pairs.manifest()
    if found or pairs:
        return
    if plain and (archives := with_suffix(path, ".npz")):
        yield read_archive(only_data_set(path, archives))
    elif plain and (classes := read_class_folders(path)):
        yield classes
    else:
        held = abridge([entry.name for entry in entries(path)]) or "nothing"
        raise MedvitError(f"{path} is not a labelled data set; it holds {held}. Expected {expected}.{hints}")
