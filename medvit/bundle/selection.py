"""The settings that choose a case's files and structures: as they are typed, and as a run remembers them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import yaml

from medvit.data.case import Columns, Manifest
from medvit.data.patterns import modality_named
from medvit.data.plan import Plan
from medvit.errors import MedvitError
from medvit.io.slicer import name_key
from medvit.tasks.options import AUTO, as_word, not_a_flag

FILE_KEYS = ("image_files", "label_files", "structures")
_IN_PLAN = {key: key for key in (*FILE_KEYS, "missing_structures")} | {"structures": "structure_names"}


def _parsed(text: str) -> Any:
    try:
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        return None


def as_names(value: Any) -> list[str]:
    """Typed text is divided at its commas, unless it is a list with quotes."""
    if isinstance(not_a_flag(value), str):
        text = value.strip()
        listed = text.startswith("[") and text.endswith("]")
        value = (listed and _parsed(text)) or [
            name.strip().strip("'\"") for name in (text[1:-1] if listed else text).split(",")
        ]
    names = list(value) if isinstance(value, list | tuple) else [value]
    if not names or any(isinstance(name, bool | list | dict | None) or not str(name).strip() for name in names):
        raise ValueError("Give a name or a pattern, or a list of them")
    if len(set(map(str, names))) < len(names):
        raise ValueError("It has an entry twice")
    return [str(name).strip() for name in names]


def as_spellings(value: Any) -> list[list[str]]:
    """Each structure's name, then its other spellings. From names, from `{name: spellings}`, or from such lists."""
    if isinstance(value, str) and ("{" in value or value.count("[") > 1) and (value := _parsed(value)) is None:
        raise ValueError("Write it as {tumour: [GTV, 'GTV*'], cord: [SpinalCord]}, with quotes around each pattern")
    rows: list[list[str]] = []
    for entry in value if isinstance(value, list | tuple) else [value] if isinstance(value, dict) else as_names(value):
        pairs = entry.items() if isinstance(entry, dict) else ()
        rows += [[*as_names([name]), *(as_names(others) if others else ())] for name, others in pairs]
        rows += [] if isinstance(entry, dict) else [as_names(entry if isinstance(entry, list | tuple) else [entry])]
    rows = [list(dict.fromkeys(row)) for row in rows]
    keys = [key for row in rows for key in set(map(name_key, row))]
    if not rows or len(set(keys)) < len(keys):
        raise ValueError("Give each structure once, and each spelling to one of them")
    return rows


def select(columns: Columns, settings: Mapping[str, Any], plan: Plan | None = None) -> Columns:
    """`settings` are checked ones."""
    remembered = tuple(key for key in _IN_PLAN if plan and settings.get(key, AUTO) == AUTO)
    values = {
        key: getattr(plan, name) if key in remembered else settings.get(key, AUTO) for key, name in _IN_PLAN.items()
    }
    values = {key: None if value == AUTO else value for key, value in values.items()}
    kinds = [
        modality_named(each.name) or "CT" * (each.normalization == "ct") for each in (plan.channels if plan else ())
    ]
    return replace(
        columns,
        image_files=tuple(values["image_files"] or ()),
        label_files=tuple(values["label_files"] or ()),
        structures=tuple((name, tuple(others)) for name, *others in values["structures"] or ()),
        missing=values["missing_structures"],
        remembered=remembered,
        modalities=tuple(kinds) if all(kinds) else (),
        suv=not plan or plan.format_version > 1,
    )


def select_unchecked(columns: Columns, settings: Mapping[str, Any]) -> Columns:
    """Enough to tell the task from the data, before the settings are checked."""
    given = settings.get("image_files")
    try:
        return select(columns, {"image_files": AUTO if as_word(given) in (None, AUTO) else as_names(given)})
    except ValueError as error:
        raise MedvitError(f"image_files: {given!r} is not valid. {error}.") from None


def to_remember(columns: Columns, manifest: Manifest) -> dict[str, Any]:
    """The plan's fields for how these cases were found, but for what a plan has already said."""
    values = {
        "image_files": list(manifest.image_files),
        "label_files": list(manifest.label_files),
        "structures": [[name, *others] for name, others in columns.structures],
        "missing_structures": columns.missing,
    }
    return {_IN_PLAN[key]: value for key, value in values.items() if key not in columns.remembered}
