"""Whether an export can have a predict.py, what that must do, and the check that it does what medvit does."""

import csv
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from medvit.atomic import write_text
from medvit.console import times
from medvit.datasets.case import Case
from medvit.errors import RunError
from medvit.io.documents import read_text
from medvit.io.formulas import unquote
from medvit.io.volumes import write_volume
from medvit.model import Model
from medvit.planning.plan import Plan
from medvit.runs.folder import RunFolder
from medvit.runs.script_files import LIBRARY, SCRIPT
from medvit.settings.types import AUTO
from medvit.standalone.recipe import MaskRecipe, Recipe, RowRecipe
from medvit.standalone.script import PROBABILITIES, TABLE

# The components that the script has a counterpart of: preprocessing, the inferer and postprocessing, in order.
MASK_STEPS = ["LoadCase", "Normalize", "Resample", "WindowInferer", "RestoreMask"]
ROW_STEPS = ["LoadCase", "Normalize", "FitWhole", "WholeInferer", "Answers"]
CALIBRATED_ROW_STEPS = [*ROW_STEPS, "Calibrate"]

MIN_DICE = 0.99
MAX_DIFFERENCE = 0.01  # of a probability, or of a number in its training set's standard deviations
TIED_VOXELS = 3  # may fall either way by rounding, which would count for too much in a tiny mask
CHECK_FLAGS = ("--save_probabilities", "--allow_unlike")

# The synthetic scan's sides, in windows. Each needs several windows along x, and padding or a smaller window otherwise.
EXTENTS = np.array([1.3, 0.9, 0.7])
STRETCHED_EXTENTS = np.array([1.7, 0.6, 0.45])
VOXEL_SIZES = np.array([1.3, 0.8, 1.9])  # in the plan's voxels


def why_no_script(model: Model) -> str:
    """A clause that says why the script cannot do what this run does. Empty if it can."""
    steps = _steps(model)
    if model.rewired or not all(type(part).__module__.startswith("medvit.") for part in (*steps, model.task)):
        return "its task, preprocessing, inferer or postprocessing is not medvit's own"
    if [type(step).__name__ for step in steps] not in (MASK_STEPS, ROW_STEPS, CALIBRATED_ROW_STEPS):
        return f"the script has no counterpart of this run's steps for {model.plan.task}"
    if any(getattr(step, "plan", None) not in (None, model.plan) for step in steps) or model.plan != steps[0].plan:
        return "its steps do not all follow one plan"
    if getattr(model.inferer, "window", model.plan.roi_size) != model.plan.roi_size:
        return "its inferer's roi_size is not the plan's"
    if model.plan.mask_column:
        return "it looks at a region of each scan, which a table must name"
    return ""


def _steps(model: Model) -> list[Any]:
    """A step that is no Compose stands for itself."""
    before, after = (getattr(steps, "transforms", [steps]) for steps in (model.preprocessing, model.postprocessing))
    return [*before, model.inferer, *after]


def recipe_of(model: Model) -> Recipe:
    """What the run's components do, which is what its settings say unless the user has edited them."""
    plan = model.plan
    has_masks = type(model.inferer).__name__ in MASK_STEPS
    return Recipe(
        plan_format=plan.format_version,
        keeps_units=[channel.keeps_units for channel in plan.channels],
        flip_axes=list(plan.mirror_axes) if model.inferer.tta else [],
        mirrored_classes=plan.mirrored_classes,
        mask=_mask_recipe(model, plan) if has_masks else None,
        row=None if has_masks else _row_recipe(model),
        **plan.averaging,
    )


def _mask_recipe(model: Model, plan: Any) -> MaskRecipe:
    restore = _steps(model)[-1]
    size_steps = model.inferer.size_steps(model.network)
    return MaskRecipe(
        overlap=model.inferer.window_overlap,
        stretch=model.inferer.stretch,
        size_steps=size_steps and list(size_steps),
        thinnest=list(plan.thinnest_window),
        largest_component=list(restore.largest_component or ()),
        value_type=restore.values.dtype.name,
        region_classes=plan.region_classes if plan.regions and plan.paints_regions else [],
        membership=plan.membership if plan.regions and not plan.paints_regions else [],
    )


def _row_recipe(model: Model) -> RowRecipe:
    threshold = getattr(model.settings, "threshold", None)
    thresholds = threshold if isinstance(threshold, list) else [threshold] * model.plan.num_classes
    return RowRecipe(
        prefix=model.task.prefix,
        thresholds=[None if value == AUTO else value for value in thresholds],
        calibration=getattr(_steps(model)[-1], "calibration", None),
    )


def check_script(bundle: RunFolder, model: Model, recipe: Recipe) -> float:
    """Run the script on a synthetic scan. Returns its largest difference from the model, and fails if that is large.

    Probabilities are compared too, since a model may find nothing in such a scan, and two empty masks always agree.
    """
    with tempfile.TemporaryDirectory(prefix="medvit-export-") as temporary:
        scan = Path(temporary, "scans", "synthetic.nii")
        output = Path(temporary, "results")
        is_stretched = bool(recipe.mask and recipe.mask.size_steps)
        write_volume(scan, *synthetic_scan(model.plan, STRETCHED_EXTENTS if is_stretched else EXTENTS))
        command = [sys.executable, *map(str, (bundle.root / SCRIPT, scan, output)), *CHECK_FLAGS]
        ended = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if ended.returncode:
            raise RunError(f"{SCRIPT} fails on a synthetic scan. Nothing was exported.\n{ended.stderr[-500:]}")
        if recipe.mask:
            _steps(model)[-1].probabilities = True
            model.inferer.skip_empty = False  # the script computes every voxel
        expected = model.outputs({"case": Case("synthetic", (scan,), allow_unlike=True)})
        difference = _mask_difference(output, expected) if recipe.mask else _row_difference(output, expected, model)
    if not difference <= MAX_DIFFERENCE:
        raise _disagreement(f"by {difference:.2g}, past {MAX_DIFFERENCE}")
    return difference


def _disagreement(how: str) -> RunError:
    return RunError(f"On a synthetic scan, {SCRIPT} differs from medvit {how}. Nothing was exported.")


def _mask_difference(output: Path, expected: dict[str, Any]) -> float:
    images: list[Any] = [nibabel.load(folder / "synthetic.nii.gz") for folder in (output, output / PROBABILITIES)]
    mask, probabilities = (np.asarray(image.dataobj) for image in images)
    differing = np.count_nonzero(mask != expected["pred"])
    marked = np.count_nonzero(mask) + np.count_nonzero(expected["pred"])
    if differing > max(TIED_VOXELS, (1 - MIN_DICE) * marked):
        raise _disagreement(f"in {differing} voxels of the mask")
    return float(np.abs(np.moveaxis(probabilities.reshape(*mask.shape, -1), -1, 0) - expected["probabilities"]).max())


def _row_difference(output: Path, expected: dict[str, Any], model: Model) -> float:
    with (output / TABLE).open(encoding="utf-8", newline="") as file:
        row = dict(zip(*(map(unquote, line) for line in csv.reader(file)), strict=True))
    scales = {model.task.prefix + target.name: target.std for target in model.plan.targets}
    differences = []
    for column, cell in model.task.answer_cells(model.plan, expected["pred"]).items():
        if column not in row or (isinstance(cell, str) and row[column] != cell):
            raise _disagreement(f"in the column {column}")
        if not isinstance(cell, str):
            differences.append(abs(float(row[column]) - cell) / scales.get(column, 1))
    return float(np.max(differences))


def synthetic_scan(plan: Plan, extents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Voxels and their affine: a mottled ellipsoid in air, on an oblique, anisotropic grid in another axis order."""
    shape = np.ceil(extents * plan.roi_size / VOXEL_SIZES).astype(int)
    axes = np.ix_(*(np.linspace(-1, 1, size) for size in shape))
    body = sum(axis**2 for axis in axes) < 1
    rng = np.random.default_rng(0)
    channels = []
    for channel in plan.channels:
        texture = ndimage.gaussian_filter(rng.normal(size=shape), 1.5)
        brightness = np.clip(0.6 + texture / (4 * texture.std() or 1), 0, 1) * body
        low = np.mean(channel.seen_low)
        channels.append(low + brightness * (np.mean(channel.seen_high) - low))
    # Further air at one end of y, for a crop to remove.
    voxels = np.pad(np.stack(channels), ((0, 0), (0, 0), (0, shape[1] // 4), (0, 0)), "minimum")

    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xz", (12, -9), degrees=True).as_matrix() * VOXEL_SIZES * plan.spacing
    affine[:3, 0] *= -1
    return voxels.transpose(0, 3, 1, 2).astype(np.float32), affine[:, [2, 0, 1, 3]]


def add_script_section(bundle: RunFolder, recipe: Recipe, difference: float) -> None:
    """Tell the card's reader how to run the script."""
    result = f"a row in `OUTPUT_DIR/{TABLE}`"
    if recipe.mask:
        result = "a mask on its own grid, `OUTPUT_DIR/<scan>.nii.gz`"
    channels = ""
    if bundle.plan.in_channels > 1:
        channels = (
            "- Give the channels in the order above, as `scan_0000.nii.gz`, `scan_0001.nii.gz` and so on. Or give a\n"
            "  folder for each case, and name each channel's file or DICOM folder in it with `--image_files`.\n"
        )
    sizes = ""
    if recipe.mask and recipe.mask.size_steps:
        steps = times(recipe.mask.size_steps)
        sizes = f" As medvit stretches this model's windows, `model.onnx` takes any size in steps of {steps}."
    text = f"""With Python 3.11 or later, and `BUNDLE` for this bundle's folder:

```sh
pip install -r BUNDLE/requirements.txt
python BUNDLE/{SCRIPT} INPUT OUTPUT_DIR
```

- `INPUT` is a NIfTI, NRRD or MetaImage file, the folder of one DICOM series, or a folder of those. Each scan gets
  {result}.
{channels}- Results are named after their files and folders, so they hold any patient's name that those do.
- It replaces no result. A scan that fails is listed at the end, and the others are written.
- It runs on the CPU, without medvit, MONAI or torch. Its code is in `{LIBRARY}/`. It follows `configs/plan.json` and
  `configs/predict.json`, and no edit of `inference.yaml`.

On a synthetic scan, its outputs were within {difference:.1e} of medvit's.{sizes}
"""
    _add_section(bundle, text)


def add_no_script_section(bundle: RunFolder, reason: str) -> None:
    _add_section(bundle, f"This export has no `{SCRIPT}`, since {reason}. Predict with medvit.\n")


def _add_section(bundle: RunFolder, text: str) -> None:
    write_text(bundle.card, f"{read_text(bundle.card)}\n## Without medvit\n\n{text}")
