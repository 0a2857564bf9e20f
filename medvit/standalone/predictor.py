"""An export's model: from a scan's files to its mask or its row, by the steps of the bundle's inference.yaml."""

import json
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import special

from medvit.checks.likeness import check_likeness
from medvit.errors import MedvitError
from medvit.io.orientation import from_ras, to_ras
from medvit.io.volumes import read_file
from medvit.io.voxels import Intensities, Volume
from medvit.standalone import grids
from medvit.standalone.answers import Cells, calibrated, class_cells, finding_cells, number_cells
from medvit.standalone.decisions import keep_largest, likeliest_class, paint_regions
from medvit.standalone.finding import ScanFiles
from medvit.standalone.network import OnnxNetwork
from medvit.standalone.recipe import RECIPE_FILE, MaskRecipe, Recipe, RowRecipe
from medvit.standalone.windows import blend_windows, window_size
from medvit.volumes.body import VoxelBox, box_shape, kept_box
from medvit.volumes.fusion import fuse_channels, with_channel_order
from medvit.volumes.intensity import normalize
from medvit.volumes.padding import fill_all_padding, intensity_range

ROWS = 8  # planes whose probabilities are restored at a time


@dataclass(frozen=True)
class Scan:
    """A scan that is ready to be resampled.

    Attributes:
        stored: as its first file has it.
        ras: the same in RAS order.
        kept: the part of `ras` that the network sees.
        image: that part, normalised.
        warnings: what is unusual about it. Later steps add to them.
    """

    stored: Volume
    ras: Volume
    kept: VoxelBox
    image: np.ndarray
    warnings: list[str]


class ExportedModel:
    """The model of the export in a folder."""

    def __init__(self, folder: Path) -> None:
        self.recipe = Recipe.from_dict(json.loads((folder / RECIPE_FILE).read_bytes()))
        content = json.loads((folder / "configs/plan.json").read_bytes())
        if content["format_version"] != self.recipe.plan_format:
            raise MedvitError(f"The plan in {folder} is in another format than this script reads. Export it again.")
        entries = {key: [SimpleNamespace(**entry) for entry in content[key]] for key in ("channels", "targets")}
        self.plan: Any = SimpleNamespace(**content | entries)
        for channel, keeps_units in zip(self.plan.channels, self.recipe.keeps_units, strict=True):
            channel.keeps_units = keeps_units
        self.network = OnnxNetwork(folder / "models/model.onnx", self.recipe)

    def load(self, source: ScanFiles, allow_unlike: bool = False) -> Scan:
        """Read, reorient, crop and normalise a scan."""
        if source.problem:
            raise MedvitError(source.problem)
        plan = self.plan
        files = source.files
        intensities = Intensities(plan.suv, plan.invert_monochrome1)
        stored = fuse_channels(lambda index: read_file(files[index], np.float32, (), intensities), files, allow_unlike)
        if len(stored.data) != len(plan.channels):
            raise MedvitError(f"it has {len(stored.data)} channel(s), and the model takes {len(plan.channels)}.")
        ras = to_ras(with_channel_order(stored, source.order))
        if plan.fill_padding:
            fill_all_padding(ras.data)
        ranges = [intensity_range(channel) for channel in ras.data]
        warnings = [*stored.warnings, *check_likeness(plan, ras, ranges, allow_unlike)]
        body = kept_box(ras.data, ras.spacing, ranges, plan)
        kept = body or tuple(slice(0, size) for size in ras.data.shape[1:])
        image = ras.data[:, *kept].copy(order="C")
        for voxels, channel in zip(image, plan.channels, strict=True):
            normalize(voxels, vars(channel))
        return Scan(stored, ras, kept, image, warnings)

    def segment(self, scan: Scan, recipe: MaskRecipe, with_probabilities: bool) -> tuple[np.ndarray, np.ndarray | None]:
        """The mask and, if asked for, the probabilities, on the grid of the scan's first file."""
        plan = self.plan
        shape = grids.rounded_shape(self._exact_shape(scan), "it", plan.spacing)
        window = window_size(shape, plan.roi_size, recipe.stretch, recipe.size_steps, recipe.thinnest)
        in_air = plan.air_padding or plan.crop or bool(plan.context_halvings)
        blended = blend_windows(grids.resize(scan.image, shape), self.network, window, recipe.overlap, in_air)
        for plane in blended.swapaxes(0, 1):  # logits become probabilities in place, as they may be large
            plane[...] = special.expit(plane) if self.recipe.sigmoid else special.softmax(plane, axis=0)

        values = np.array(plan.label_values, recipe.value_type)
        mask = np.zeros(scan.ras.data.shape[1:], values.dtype)
        probabilities = np.zeros((len(blended), *mask.shape), np.float32) if with_probabilities else None
        if probabilities is not None and not self.recipe.sigmoid:
            probabilities[0] = 1  # all that was cropped away is background
        for rows, piece in grids.resize_in_pieces(blended, box_shape(scan.kept), ROWS):
            mask[scan.kept][rows] = values[_classes(piece, recipe)]
            if probabilities is not None:
                probabilities[:, *scan.kept][:, rows] = piece

        filtered = keep_largest(mask, recipe.largest_component)
        if removed := np.count_nonzero(filtered != mask):
            scan.warnings.append(f"largest_component removed {removed * scan.stored.voxel_mm3 / 1000:.3g} ml.")
        affine = scan.stored.affine
        return from_ras(filtered[None], affine)[0], None if probabilities is None else from_ras(probabilities, affine)

    def answer(self, scan: Scan, recipe: RowRecipe, allow_unlike: bool = False) -> Cells:
        """The scan's cells in predictions.csv."""
        plan = self.plan
        exact_shape = self._exact_shape(scan)
        factor = grids.shrink_factor(exact_shape, plan.roi_size)
        if self.recipe.raw:
            scan.warnings.extend(grids.check_shrink(factor, is_refused=not allow_unlike))
        image = grids.resize(scan.image, grids.rounded_shape(exact_shape / factor, "it", plan.spacing))
        logits = self.network(grids.pad_to(image, plan.roi_size, with_air=True)).astype(float)

        names = [target.name for target in plan.targets]
        if self.recipe.raw:
            means, stds = np.transpose([(target.mean, target.std) for target in plan.targets])
            return number_cells(recipe.prefix, names, logits * stds + means)
        if self.recipe.sigmoid:
            return finding_cells(recipe.prefix, names, special.expit(logits), recipe.thresholds)
        probabilities = calibrated(special.softmax(logits), recipe.calibration)
        return class_cells(recipe.prefix, plan.classes, probabilities, recipe.thresholds[0], recipe.calibration)

    def _exact_shape(self, scan: Scan) -> np.ndarray:
        return grids.exact_shape(scan.image.shape[1:], scan.ras.spacing, self.plan.spacing)


def _classes(probabilities: np.ndarray, recipe: MaskRecipe) -> np.ndarray:
    if recipe.region_classes:
        return paint_regions(probabilities, recipe.region_classes)
    if recipe.membership:
        return likeliest_class(probabilities, recipe.membership)
    return probabilities.argmax(0)
