"""`create_model`: a preset, fitted to the data's shape, with a head for the task."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError
from torch import nn

from medvit.errors import MedvitError, check_choice
from medvit.networks.backbone import BACKBONES, Backbone
from medvit.networks.classifier import Classifier
from medvit.networks.detector import Detector
from medvit.networks.grids import Size, per_axis
from medvit.networks.presets import PRESETS, TASKS, USUAL_MODEL, Preset
from medvit.networks.reconstructor import Reconstructor
from medvit.networks.regressor import Regressor
from medvit.networks.segmenter import Segmenter

# Each is built as `head(backbone, num_classes=..., **arguments)`, and named for the task that it first served.
HEADS: dict[str, Callable[..., nn.Module]] = {
    "segmentation": Segmenter,
    "classification": Classifier,
    "regression": Regressor,
    "detection": Detector,
    "pretraining": Reconstructor,
}
SAME_PRESETS = {"regression": "classification", "detection": "segmentation", "pretraining": "segmentation"}
NEED_A_BACKBONE = ("pretraining",)  # one of MONAI's networks cannot stand in for these heads
MAX_HALVINGS = 6


def list_models(task: str | None = None) -> list[str]:
    """Those that can carry this head. A backbone carries any that a user adds."""
    if task in NEED_A_BACKBONE:
        return [name for name, preset in PRESETS.items() if preset.family in BACKBONES]
    task = SAME_PRESETS.get(task or "", task)
    added = task not in TASKS
    return [
        n for n, preset in PRESETS.items() if task in (None, *preset.tasks) or (added and preset.family in BACKBONES)
    ]


def find_preset(name: str, task: str) -> Preset:
    check_choice("task", task, HEADS)
    name = USUAL_MODEL if name == "auto" else name
    check_choice("model", name, PRESETS)
    if name not in list_models(task):
        raise MedvitError(f"model: {name} cannot do {task}. Choose from: {', '.join(list_models(task))}.")
    return PRESETS[name]


def size_multiple(name: str, task: str, model_args: dict[str, Any] | None = None, longest: int = 96) -> Size:
    """What each axis of a 3D input, at most `longest` voxels long, should be a multiple of."""
    preset = find_preset(name, task)
    return backbone_type(preset).size_multiple(preset, model_args or {}, _early_halvings(preset, task, longest))


def backbone_type(preset: Preset) -> type[Backbone]:
    """For one of MONAI's networks, the base class, whose answers assume nothing."""
    return BACKBONES.get(preset.family, Backbone)


def create_model(
    name: str,
    task: str = "segmentation",
    in_channels: int = 1,
    num_classes: int = 2,
    img_size: Sequence[int] = (96, 96, 96),
    halvings: Sequence[Sequence[int]] | None = None,
    model_args: dict[str, Any] | None = None,
    **overrides: Any,
) -> nn.Module:
    """Build a network that returns one tensor of raw logits.

    Args:
        name: one of `list_models()`.
        task: one of `HEADS`.
        img_size: the input's size. Its length makes the network 2D or 3D.
        halvings: the per-axis stride of each successive downsampling, as in a plan's `strides`. By default 2.
        model_args: arguments of the backbone or the head that replace the preset's. Keywords do the same.
    """
    preset, window = find_preset(name, task), overrides.pop("window", None)
    if len(img_size) not in (2, 3):
        raise MedvitError(f"img_size is {img_size!r}. Give 2 or 3 sizes.")
    size = per_axis(list(img_size), len(img_size), "img_size")
    if min(in_channels, num_classes) < 1:
        raise MedvitError("in_channels and num_classes must each be at least 1.")
    steps = [per_axis(step, len(size), "strides") for step in halvings or [(2,) * len(size)] * MAX_HALVINGS]
    given = {**(model_args or {}), **overrides, **({"window": window} if window else {})}
    if preset.family == "monai":
        from medvit.networks.baselines import create_baseline  # MONAI takes seconds to import

        try:
            return create_baseline(name, in_channels, num_classes, size, steps, {**preset.args, **given})
        except MedvitError:
            raise
        except (TypeError, ValueError) as error:
            raise MedvitError(f"model_args for {name}: {error}") from None

    kind, head = BACKBONES[preset.family], HEADS[task]
    backbone_hints, head_hints = _options(kind), _options(head)
    given, parameters = _validate(given, backbone_hints | head_hints), inspect.signature(kind).parameters
    defaults = {key: each.default for key, each in parameters.items() if each.default is not each.empty}
    args = preset.args | preset.head_args.get(SAME_PRESETS.get(task, task), {})
    if window and args.get("pool") == "mean_max":
        args["pool"] = "mean"  # the windows' weights find a small finding
    early = 0 if {"stem_strides", "patch_size"} & set(given) else _early_halvings(preset, task, max(size))
    args |= kind.fit(defaults | args | {key: given[key] for key in given.keys() - {"patch_size"}}, steps, early) | given
    backbone = kind(in_channels, size, **{key: value for key, value in args.items() if key in parameters})
    head_args = {key: value for key, value in args.items() if key in head_hints}
    if "in_channels" in inspect.signature(head).parameters:
        head_args["in_channels"] = in_channels
    return head(backbone, num_classes=num_classes, **head_args)


def _options(module: Any) -> dict[str, Any]:
    """The constructor's arguments that a user may set, with their types."""
    derived = ("backbone", "in_channels", "num_classes", "img_size", "class_token", "return")
    return {key: hint for key, hint in get_type_hints(module.__init__).items() if key not in derived}


def _validate(given: dict[str, Any], hints: dict[str, Any]) -> dict[str, Any]:
    checked = {}
    for key, value in given.items():
        check_choice("model_args", key, hints)
        try:
            checked[key] = TypeAdapter(hints[key]).validate_python(value)
        except ValidationError as error:
            raise MedvitError(f"model_args: {key} is {value!r}. {error.errors()[0]['msg']}.") from None
    return checked


def _early_halvings(preset: Preset, task: str, longest: int) -> int:
    if preset.max_stem_grid is None or SAME_PRESETS.get(task, task) != "classification":
        return 0
    stride = math.prod(preset.args["stem_strides"])
    wanted = math.ceil(math.log2(longest / (stride * preset.max_stem_grid)))
    return max(0, min(wanted, preset.args["stem_strides"].count(1)))
