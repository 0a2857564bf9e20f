"""Boxes as 3D Slicer's markups."""

from collections.abc import Sequence
from pathlib import Path

from medvit.atomic import write_json
from medvit.io.boxes import Box

SCHEMA = (
    "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/Resources/Schema/"
    "markups-schema-v1.0.3.json#"
)


def write_markups(path: Path, boxes: Sequence[Box], colours: Sequence[Sequence[float]], shown_from: float) -> None:
    """A region of interest for each box, named for its class and score. One below `shown_from` starts hidden."""
    markups = []
    for box, colour in zip(boxes, colours, strict=True):
        centre = [round(sign * mm, 3) for sign, mm in zip((-1.0, -1.0, 1.0), box.centre, strict=True)]
        display = {"visibility": box.score >= shown_from, "selectedColor": list(colour), "fillOpacity": 0.0}
        markups.append(
            {
                "type": "ROI",
                "name": f"{box.name} {box.score:.2f}",
                "roiType": "Box",
                "coordinateSystem": "LPS",
                "coordinateUnits": "mm",
                "center": centre,
                "orientation": [-1.0, 0.0, 0.0, 0.0, -1.0, 0.0, 0.0, 0.0, 1.0],
                "size": [round(float(mm), 3) for mm in box.size],
                "controlPoints": [{"id": "1", "position": centre, "positionStatus": "defined"}],
                "display": {**display, "handlesInteractive": False},
            }
        )
    write_json(path, {"@schema": SCHEMA, "markups": markups})
