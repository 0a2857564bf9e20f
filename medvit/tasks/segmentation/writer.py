"""Predicted masks on disk."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from medvit.data.case import Case
from medvit.engines.predictor import Writer
from medvit.io.volumes import write_volume


class MaskWriter(Writer):
    """Writes `<case>.nii.gz`, and `probabilities/<case>.nii.gz` where the output has them."""

    def __init__(self, output_dir: str) -> None:
        self.folder = Path(output_dir)

    def paths(self, cases: Sequence[Case]) -> list[Path]:
        return [self.folder / f"{case.id}.nii.gz" for case in cases]

    def take(self, output: dict[str, Any]) -> None:
        (path,), geometry = self.paths([output["case"]]), output["geometry"]
        place = geometry.affine, geometry.oriented, geometry.forms
        write_volume(path, output["pred"], *place)
        if "probabilities" not in output:
            (self.folder / "probabilities" / path.name).unlink(missing_ok=True)  # they were an older mask's
        else:
            write_volume(self.folder / "probabilities" / path.name, output["probabilities"], *place)
