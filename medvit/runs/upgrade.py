"""Lets a run that an earlier medvit stored write all that today's can. Its network and its masks stay as they were."""

import copy
from collections.abc import Mapping
from typing import Any

from medvit.errors import raise_problems
from medvit.io.configs import as_meant, references

OUTPUT_KEYS = ("postprocessing", "handlers")


def upgrade_outputs(config: dict[str, Any], stored: Mapping[str, Any], shipped: Mapping[str, Any]) -> None:
    """Where the run's own component knows nothing of a newer setting and was never edited, today's takes its place."""
    known, newer = set(references(dict(stored))), set[str]()
    for key in OUTPUT_KEYS:
        newer |= (own := set(references(shipped.get(key))) - known)
        if own and config.get(key) == stored.get(key) and _is_earlier_form(stored.get(key), shipped[key]):
            config[key] = copy.deepcopy(shipped[key])
    unheeded = sorted(newer - {*stored, *references(config)})
    problems = [
        f"{key} has no effect, as this run's handlers or postprocessing are edited and older than that setting. "
        "Take them from the inference.yaml of medvit init."
        for key in unheeded
        if as_meant(config.get(key)) and config[key] != shipped.get(key)
    ]
    raise_problems(problems, "the settings")


def _is_earlier_form(old: Any, new: Any) -> bool:
    """Whether `new` only adds arguments and later steps to `old`. A class may have moved."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(key in new and _is_earlier_form(value, new[key]) for key, value in old.items())
    if isinstance(old, list) and isinstance(new, list):
        return 0 < len(old) <= len(new) and all(map(_is_earlier_form, old, new))
    if str(old).startswith("medvit.") and str(new).startswith("medvit."):
        return old.rpartition(".")[2] == new.rpartition(".")[2]
    return bool(old == new)
