"""`create_model`: a preset, fitted to the data's shape, with a head for the task."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError
from torch import nn

from medvit.errors import MedvitError, check_choice
from medvit.networks.classifier import Classifier
from medvit.networks.grids import Size, per_axis, product
from medvit.networks.iformer import IFormer
from medvit.networks.presets import PRESETS, TASKS, USUAL_MODEL, Preset
from medvit.networks.segmenter import Segmenter
from medvit.networks.vit import ViT

BACKBONES: dict[str, Callable[..., Any]] = {"iformer": IFormer, "vit": ViT}
HEADS: dict[str, Callable[..., nn.Module]] = {"segmentation": Segmenter, "classification": Classifier}
MAX_HALVINGS = 6


def list_models(task: str | None = None) -> list[str]:
    return [name for name, preset in PRESETS.items() if task is None or task in preset.tasks]


def find_preset(name: str, task: str) -> Preset:
    check_choice("task", task, TASKS)
    name = USUAL_MODEL if name == "auto" else name
    check_choice("model", name, PRESETS)
    if task not in PRESETS[name].tasks:
        raise MedvitError(f"model: {name} cannot do {task}. Choose from: {', '.join(list_models(task))}.")
    return PRESETS[name]


def size_multiple(name: str, task: str, model_args: dict[str, Any] | None = None, longest: int = 96) -> Size:
    """What each axis of a 3D input, at most `longest` voxels long, should be a multiple of."""
    preset = find_preset(name, task)
    if preset.family != "vit":
        return (preset.size_multiple,) * 3
    patch = preset.args["patch_size"] * 2 ** _early_halvings(preset, task, longest)
    return per_axis((model_args or {}).get("patch_size", patch), 3, "patch_size")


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
        img_size: the input's size. Its length makes the network 2D or 3D.
        halvings: the per-axis stride of each successive downsampling, as in a plan's `strides`. By default 2.
        model_args: arguments of the backbone or the head that replace the preset's. Keywords do the same.
    """
    preset = find_preset(name, task)
    if len(img_size) not in (2, 3):
        raise MedvitError(f"img_size is {img_size!r}. Give 2 or 3 sizes.")
    size = per_axis(list(img_size), len(img_size), "img_size")
    if min(in_channels, num_classes) < 1:
        raise MedvitError("in_channels and num_classes must each be at least 1.")
    steps = [per_axis(step, len(size), "strides") for step in halvings or [(2,) * len(size)] * MAX_HALVINGS]
    given = {**(model_args or {}), **overrides}
    if preset.family == "monai":
        from medvit.networks.baselines import create_baseline  # MONAI takes seconds to import

        try:
            return create_baseline(name, in_channels, num_classes, size, steps, {**preset.args, **given})
        except MedvitError:
            raise
        except (TypeError, ValueError) as error:
            raise MedvitError(f"model_args for {name}: {error}") from None

    backbone_type, head_type = BACKBONES[preset.family], HEADS[task]
    backbone_hints, head_hints = _options(backbone_type), _options(head_type)
    given = _validate(given, backbone_hints | head_hints)
    args = {**preset.args, **preset.head_args.get(task, {})}
    args |= _fit_strides(preset, task, size, steps, given) | given
    if preset.family == "vit":
        args["class_token"] = args.get("pool") == "cls"
    backbone_args = {key: value for key, value in args.items() if key in backbone_hints or key == "class_token"}
    backbone = backbone_type(in_channels, size, **backbone_args)
    head_args = {key: value for key, value in args.items() if key in head_hints}
    if head_type is Segmenter:
        head_args["in_channels"] = in_channels
    return head_type(backbone, num_classes=num_classes, **head_args)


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
    if preset.max_stem_grid is None or task != "classification":
        return 0
    stride = math.prod(preset.args["stem_strides"])
    wanted = math.ceil(math.log2(longest / (stride * preset.max_stem_grid)))
    return max(0, min(wanted, preset.args["stem_strides"].count(1)))


def _fit_strides(preset: Preset, task: str, size: Size, steps: list[Size], given: dict[str, Any]) -> dict[str, Any]:
    """The preset's strides, with each halving replaced by the next of `steps`."""
    parameters = inspect.signature(BACKBONES[preset.family]).parameters
    args = {key: parameter.default for key, parameter in parameters.items()} | preset.args | given
    fixed = "stem_strides" in given or "patch_size" in given or args.get("embedding", "stem") != "stem"
    early = 0 if fixed else _early_halvings(preset, task, max(size))
    stem = list(args["stem_strides"])
    for _ in range(early):
        stem[stem.index(1)] = 2
    dims = len(size)

    def fit(strides: Sequence[Any], remaining: Iterator[Size]) -> list[Any]:
        return [next(remaining, (1,) * dims) if stride == 2 else stride for stride in strides]

    if preset.family == "iformer":
        remaining = iter(steps)
        return {"stem_strides": fit(stem, remaining), "strides": fit(args["strides"], remaining)}
    count = int(math.log2(preset.args["patch_size"])) + early
    return {"stem_strides": fit(stem, iter(steps)), "patch_size": product(steps[:count], dims)}
