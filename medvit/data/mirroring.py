"""Which axes can be mirrored without turning one label into another."""

import itertools
import re
from collections.abc import Iterable, Sequence

import numpy as np

from medvit.data.survey import THUMBNAIL, Facts

SIDE_WORDS = {"left", "right", "l", "r", "lh", "rh", "lt", "rt", "links", "rechts", "gauche", "droite"}
CONSISTENT = 0.9  # the share of cases in which a structure keeps to one side
MIN_OFFSET = 0.02  # of the volume's extent
MIN_Z = 4.5


def safe_mirror_axes(cases: Sequence[Facts], names: Iterable[str], classes: Sequence[str | None]) -> list[int]:
    """`classes` holds each case's class, or None for segmentation.

    Scans that know their orientation are only ever mirrored left to right: none will arrive upside down.
    """
    if any(_names_a_side(name) for name in names):
        return []
    axes = [0] if any(case.oriented for case in cases) else [0, 1, 2]
    if classes[0] is None:
        return [axis for axis in axes if not _structures_are_sided(cases, axis)]
    return [axis for axis in axes if not _classes_are_sided(cases, np.array(classes), axis)]


def _names_a_side(name: str) -> bool:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return any(word.lower() in SIDE_WORDS or word.lower().startswith(("left", "right")) for word in words)


def _structures_are_sided(cases: Sequence[Facts], axis: int) -> bool:
    """Whether a structure keeps to one side of the volume, or of another structure."""
    values = sorted({value for case in cases for value in case.centres})
    absent = (np.nan,) * 3
    centres = [np.array([case.centres.get(value, absent)[axis] for case in cases]) for value in values]
    for first, second in itertools.combinations([np.zeros(len(cases)), *centres], 2):
        offsets = (first - second)[np.isfinite(first - second)]
        if offsets.size and max((offsets > MIN_OFFSET).mean(), (offsets < -MIN_OFFSET).mean()) >= CONSISTENT:
            return True
    return False


def _classes_are_sided(cases: Sequence[Facts], classes: np.ndarray, axis: int) -> bool:
    """Whether a class differs from the rest in what a mirror reverses, clearly and more than in what it keeps."""
    thumbnails = np.array([case.thumbnail for case in cases]).reshape(len(cases), -1, *[THUMBNAIL] * 3)
    mirrored = np.flip(thumbnails, axis + 2)
    return any(
        _contrast(thumbnails - mirrored, classes == name)
        > max(MIN_Z, _contrast(thumbnails + mirrored, classes == name))
        for name in np.unique(classes)
    )


def _contrast(features: np.ndarray, chosen: np.ndarray) -> float:
    """The largest of Welch's statistics between the chosen cases and the rest."""
    own, rest = features[chosen], features[~chosen]
    error = np.sqrt(own.var(0) / len(own) + rest.var(0) / len(rest) + 1e-6)
    return float(np.abs((own.mean(0) - rest.mean(0)) / error).max())
