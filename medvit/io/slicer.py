"""3D Slicer's segmentation files."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from medvit.errors import MedvitError, abridge
from medvit.io.itk import header_text
from medvit.io.voxels import Volume


@dataclass(frozen=True)
class Segment:
    name: str
    layer: int
    value: int


def name_key(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def list_segments(path: Path) -> list[Segment]:
    """Empty for any other kind of mask."""
    if path.suffix.lower() not in (".nrrd", ".nhdr"):
        return []
    fields: dict[int, dict[str, str]] = defaultdict(dict)
    text = header_text(path).encode(errors="surrogateescape").decode(errors="replace")
    for number, key, value in re.findall(r"^Segment(\d{1,6})_(\w+):=(.*?)\s*$", text, re.M):
        fields[int(number)][key] = value
    try:
        # Before Slicer 4.11, each segment had a layer of its own.
        return [
            Segment(
                " ".join(each.get("Name", "").split()) or f"Segment_{number + 1}",
                int(each.get("Layer", 0 if "LabelValue" in each else number)),
                int(each.get("LabelValue", 1)),
            )
            for number, each in sorted(fields.items())
        ]
    except ValueError:
        raise MedvitError(f"{path} has a segment whose Layer or LabelValue is no number. Save it again.") from None


def merge_segments(volume: Volume, path: Path, values: Mapping[str, int]) -> Volume:
    """One layer, with each segment's value from `values`. Where segments overlap, the smaller one wins."""
    segments = list_segments(path)
    for layer, data in enumerate(volume.data):
        if stray := set(np.unique(data).tolist()) - {0, *(each.value for each in segments if each.layer == layer)}:
            raise MedvitError(f"{path} holds the value {abridge(sorted(stray))}, which none of its segments has.")
    # A segment that is still empty may have no layer.
    drawn = [each for each in segments if each.layer < len(volume.data)]
    sizes = {each: np.count_nonzero(volume.data[each.layer] == each.value) for each in drawn}
    own = len({each.value for each in segments}) == len(segments)
    merged, warnings = np.zeros(volume.data.shape[1:], np.int32), volume.warnings
    for each in sorted(drawn, key=lambda each: -sizes[each]):
        inside = volume.data[each.layer] == each.value
        value = values.get(name_key(each.name), each.value if own else segments.index(each) + 1)
        if covered := np.count_nonzero((merged[inside] != 0) & (merged[inside] != value)):
            warnings += (f"{path}: {each.name} overlaps larger segments in {covered:,} voxels, and takes them.",)
        merged[inside] = value
    return replace(volume, data=merged[None], warnings=warnings)
