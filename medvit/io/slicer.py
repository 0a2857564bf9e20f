"""3D Slicer's segmentation files."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from medvit.errors import MedvitError, abridge
from medvit.io.itk import header_text
from medvit.io.voxels import Volume


@dataclass(frozen=True)
class Segment:
    """`value` is its number in its file."""

    name: str
    layer: int
    value: int


def name_key(name: str) -> str:
    """One key for `Spinal Cord`, `spinal_cord` and `SpinalCord`, but two for `PTV 1 2` and `PTV12`."""
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"[\s_-]+", " ", name.casefold()))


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


def split_segments(volume: Volume, path: Path, segments: Sequence[Segment]) -> Iterator[Volume]:
    """A mask for each of these segments of the file."""
    listed = list_segments(path)
    for layer, data in enumerate(volume.data):
        if stray := set(np.unique(data).tolist()) - {0, *(each.value for each in listed if each.layer == layer)}:
            raise MedvitError(f"{path} holds the value {abridge(sorted(stray))}, which none of its segments has.")
    for each in segments:
        # A segment that is still empty may have no layer.
        data = volume.data[each.layer] if each.layer < len(volume.data) else np.zeros(volume.data.shape[1:], bool)
        yield replace(volume, data=(data == each.value)[None])
