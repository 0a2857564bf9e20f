"""Finding the scans to predict."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

from medvit.data.case import Case
from medvit.data.datalists import channel_names, list_entries, read_description
from medvit.data.files import (
    FORMATS,
    IMAGE_FOLDERS,
    case_id,
    entries,
    existing,
    find_scans,
    has_segments,
    locate,
    only_data_set,
    subfolder,
    with_suffix,
)
from medvit.data.layouts import TABLE_SUFFIXES, archive_cases
from medvit.data.listing import case_of, check_count, distinguish, split_channel
from medvit.data.tables import read_table
from medvit.errors import MedvitError


def find_images(path: Path, channels: int = 1) -> list[Case]:
    """The scans to predict at a path, sorted by their unique ids, for a model that takes `channels` channels."""
    path = existing(path)
    cases = _cases_in_folder(path, channels) if path.is_dir() else _cases_in_file(path, channels)
    if not cases:
        raise MedvitError(f"{path} holds no scans. Expected {FORMATS}.")
    check_count(path, len(cases))
    cases = distinguish(list(dict.fromkeys(cases)))
    taken, seen, unique = {case.id for case in cases}, set(), []
    for case in cases:
        name, number = case.id, 1
        # Letter case alone does not keep two results apart on macOS or Windows.
        while name.casefold() in seen or (number > 1 and name in taken):
            number += 1
            name = f"{case.id}_{number}"
        seen.add(name.casefold())
        unique.append(replace(case, id=name))
    return sorted(unique, key=lambda case: case.id)


def _cases_in_file(path: Path, channels: int) -> list[Case]:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        splits = archive_cases(path)
        return splits.get("test") or [case for cases in splits.values() for case in cases]
    if suffix in TABLE_SUFFIXES:
        return [case_of([locate(row["image"], path.parent)]) for row in read_table(path, ["image"]) if row["image"]]
    if suffix == ".json":
        description = read_description(path)
        listed = [(images, record) for _, images, record in list_entries(path, description) if images and all(images)]
        chosen = [images for images, record in listed if record["split"] == "test"]
        tests = _scans_in(path.parent, "imagests")
        if chosen or (listed and not tests):
            chosen = chosen or [images for images, _ in listed]
            return [case_of([locate(image, path.parent) for image in images]) for images in chosen]
        channels = len(channel_names(path, description)) or channels
        return _group_channels(tests or _scans_in(path.parent, *IMAGE_FOLDERS), channels)
    if channels > 1 and split_channel(path)[1] is not None:
        siblings = [file for file in entries(path.parent) if split_channel(file)[0] == split_channel(path)[0]]
        return [case for case in _group_channels(siblings, channels) if path in case.images] or [case_of([path])]
    return [case_of([path])]


def _cases_in_folder(folder: Path, channels: int) -> list[Case]:
    if (folder / "dataset.json").is_file() and (cases := _cases_in_file(folder / "dataset.json", channels)):
        return cases
    scans = find_scans(folder)
    if all(scan.parent != folder or scan.is_dir() for scan in scans):
        scans = _scans_in(folder, "imagests") or _scans_in(folder, *IMAGE_FOLDERS) or scans
    masks: set[Path] = set()
    for table in with_suffix(folder, *TABLE_SUFFIXES):
        with suppress(MedvitError):  # A table of something else may lie among the scans.
            masks.update(locate(row["label"], folder) for row in read_table(table, ["image", "label"]) if row["label"])
    if not scans and (archives := with_suffix(folder, ".npz")):
        return _cases_in_file(only_data_set(folder, archives), channels)
    return _group_channels([scan for scan in scans if scan not in masks], channels)


def _group_channels(scans: list[Path], channels: int) -> list[Case]:
    """Join x_0000 and x_0001 into one case, unless the numbers run past the channels and so count cases."""
    groups: dict[Path, list[tuple[int, Path]]] = defaultdict(list)
    cases = []
    for path in filterfalse(has_segments, scans):
        stem, number = split_channel(path)
        if number is None:
            cases.append(case_of([path]))
        else:
            groups[path.parent / stem].append((number, path))
    endings = {tuple(sorted(number for number, _ in files)) for files in groups.values()}
    # Several scans that all count from _0000 alike have that many channels, even if the model takes fewer.
    if len(groups) > 1 and len(endings) == 1 and (shared := endings.pop()) == tuple(range(len(shared))):
        channels = len(shared)
    for name, files in groups.items():
        numbers, paths = zip(*sorted(files), strict=True)
        if numbers[-1] < channels and len(set(numbers)) == len(numbers):
            cases.append(Case(name.name, paths))
        else:
            cases += [Case(case_id(path), (path,)) for path in paths]
    return cases


def _scans_in(folder: Path, *names: str) -> list[Path]:
    found = subfolder(folder, names)
    return find_scans(found) if found else []
