"""The type and range of every setting. Their defaults and meanings are in the bundles' YAML files."""

import itertools
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, WrapValidator

from medvit.data.files import exists
from medvit.data.masks import LABEL_GRIDS
from medvit.data.plan import Normalization, Size, Spacing
from medvit.errors import MedvitError, raise_problems, suggest
from medvit.networks.presets import PRESETS, TASKS

AUTO = "auto"
TEXT_KEYS = ("bundle_root", "dataset_dir", "output_dir", "cache_dir", "pretrained", "plan_file", "patient_regex")


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _or(*words: str) -> WrapValidator:
    """Lets these words through in place of a value."""
    return WrapValidator(lambda value, check: _word(value) if _word(value) in words else check(value))


def _choice(*choices: str, aliases: Mapping[object, str] | None = None) -> BeforeValidator:
    def check(value: Any) -> str:
        if value is None:
            raise ValueError(f"An entry is blank. {suggest('', choices)}")
        word = str(_word(str(value)))
        word = (aliases or {}).get(word, word)
        if word not in choices:
            raise ValueError(suggest(value, choices))
        return word

    return BeforeValidator(check)


def _not_a_flag(value: Any) -> Any:
    """`--batch_size` with its value left out arrives as True, which would count as 1."""
    if isinstance(value, bool):
        raise ValueError("It needs a value")
    return value


def _three(value: Any) -> Any:
    if isinstance(value, str):
        value = re.split(r"[\s,x×]+", value.strip("[]() "))
    value = value if isinstance(value, list | tuple) else [_not_a_flag(value)]
    if len(value) not in (1, 3):
        raise ValueError("Give one number, or three")
    return list(value) * (3 // len(value))


def _text(value: Any) -> Any:
    return str(value) if isinstance(_not_a_flag(value), int | float | os.PathLike) else value


def _regex(value: str) -> str:
    try:
        re.compile(value)
    except re.error as error:
        raise ValueError(f"It is not a regular expression: {error}") from None
    return value


def _source(value: str) -> str:
    """A path that exists is made absolute. Anything else may be a Hugging Face name."""
    path = Path(value).expanduser()
    return str(path.resolve()) if exists(path) else value


def _device(value: Any) -> str:
    name = _word(str(value))
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ValueError("Give auto, cpu, cuda, or a GPU such as cuda:1")
    return name


def _listed(value: Any) -> Any:
    if value is None or value is False or _word(value) == "none":
        return []
    return value if isinstance(value, list | tuple) else [value]


def _auto_or_off(value: Any) -> bool | str:
    if _word(value) not in (AUTO, False, "false"):
        raise ValueError("Give auto or false")
    return AUTO if _word(value) == AUTO else False


_auto = _or(AUTO)
_null = BeforeValidator(lambda value: None if _word(value) in ("null", "none", "") else value)
_number = BeforeValidator(_not_a_flag)
Count = Annotated[int, Field(ge=1), _number]
Natural = Annotated[int, Field(ge=0), _number]
Positive = Annotated[float, Field(gt=0), _number]
NonNegative = Annotated[float, Field(ge=0), _number]
Share = Annotated[float, Field(ge=0, lt=1), _number]
Text = Annotated[str, BeforeValidator(_text)]
Location = Annotated[Text, AfterValidator(lambda value: os.path.abspath(Path(value).expanduser()))]  # noqa: PTH100
Pattern = Annotated[Annotated[Text, AfterValidator(_regex)] | None, _null]
Normalizations = Annotated[Normalization, _choice("zscore", "ct", "none")]


class _PatchStage(BaseModel, extra="forbid"):
    size: Annotated[Size, BeforeValidator(_three)]
    batch_size: Count
    until: Annotated[Positive, Field(le=1)]


def _stages(value: Any) -> list[dict[str, Any]]:
    try:
        stages = [_PatchStage.model_validate(stage) for stage in _listed(value)]
    except ValidationError:
        raise ValueError("Give a list such as [{size: 32, batch_size: 2, until: 0.5}]") from None
    if any(earlier.until >= later.until for earlier, later in itertools.pairwise(stages)):
        raise ValueError("Each until must be larger than the one before")
    return [stage.model_dump(mode="json") for stage in stages]


class Settings(BaseModel, frozen=True, allow_inf_nan=False, protected_namespaces=()):
    """What every stage has. A setting that only one task has is None for the other.

    A type describes the value once it is resolved. Until then, one marked `_auto` may also be the word `auto`.
    """

    task: Annotated[str, _choice(*TASKS)]
    bundle_root: Location
    dataset_dir: Annotated[Location | None, _null]
    output_dir: Annotated[Location | None, _null]
    device: Annotated[str, BeforeValidator(_device)]
    precision: Annotated[str, _choice(AUTO, "fp32", "bf16", "fp16")]
    tta: bool
    overlap: Share | None = None
    label_grid: Annotated[str, _choice(*LABEL_GRIDS)] = "strict"

    def path(self, key: str) -> Path:
        if getattr(self, key) is None:
            raise MedvitError(f"{key} is not set. Add --{key} FOLDER.")
        return Path(getattr(self, key))


class InferenceSettings(Settings, frozen=True):
    overwrite: bool
    largest_component: Annotated[list[Annotated[int, _number]], BeforeValidator(_listed)] | None = None
    save_probabilities: bool | None = None


class LabelledSettings(Settings, frozen=True):
    cache_dir: Annotated[Location, _auto]
    patient_regex: Pattern
    surface_tolerance_mm: Positive | None = None

    @property
    def cache(self) -> Path:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return home / "medvit" if self.cache_dir == AUTO else Path(self.cache_dir)


class EvaluateSettings(InferenceSettings, LabelledSettings, frozen=True):
    split: Annotated[str, _choice(AUTO, "train", "val", "test", "all")]


class TrainSettings(LabelledSettings, frozen=True):
    fold: Annotated[Natural, _or("all")]
    num_folds: Annotated[int, Field(ge=2)]
    allow_duplicates: bool
    ignore_label: Annotated[Annotated[int, _number] | None, _null] = None
    positive_class: Annotated[Text | None, _null] = None
    regions: dict[Text, Annotated[list[int], BeforeValidator(_listed)]] | None = None
    roi_size: Annotated[Size, BeforeValidator(_three), _auto]
    spacing: Annotated[Spacing, BeforeValidator(_three), _auto]
    normalization: Annotated[list[Normalizations], BeforeValidator(lambda v: _listed(v) or ["none"]), _auto]
    mirror_axes: Annotated[list[Literal[0, 1, 2]], BeforeValidator(_listed), _auto]
    crop: Annotated[bool, _auto] = False
    plan_file: Annotated[Location | None, _null]
    model: Annotated[str, _choice(AUTO, *PRESETS)]
    model_args: Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})]
    pretrained: Annotated[Annotated[Text, AfterValidator(_source)] | None, _null]
    freeze_backbone: bool
    layer_decay: Annotated[Positive, Field(le=1)]
    max_epochs: Annotated[Count | None, _null, _auto]
    iterations_per_epoch: Annotated[Count, _auto]
    max_minutes: Annotated[Positive | None, _null]
    patience: Annotated[Count | None, _null]
    seed: Natural
    batch_size: Annotated[Count, _auto]
    patch_stages: Annotated[list[dict[str, Any]], BeforeValidator(_stages), _auto] = []
    accumulation_steps: Count
    optimizer_type: Annotated[str, _choice(AUTO, "adamw", "muon")]
    learning_rate: Annotated[Positive, _auto]
    weight_decay: Annotated[NonNegative, _auto]
    warmup: Share
    max_grad_norm: Annotated[Positive | None, _null]
    ema_decay: Share
    final_weights: Annotated[str, _choice("last", "best")]
    augmentation: Annotated[
        str,
        _choice("none", "light", "standard", "strong", aliases={"false": "none", "off": "none", "true": "standard"}),
    ]
    foreground_share: Annotated[NonNegative, Field(le=1)] | None = None
    balance_classes: bool | None = None
    label_smoothing: Share | None = None
    mixup: NonNegative | None = None
    val_interval: Annotated[Count, _auto]
    largest_component: Annotated[bool | str, BeforeValidator(_auto_or_off)] = False
    compile: bool
    activation_checkpointing: bool
    num_workers: Annotated[Natural, _auto]
    checkpoint_minutes: Positive


STAGES: dict[str, type[Settings]] = {
    "train": TrainSettings,
    "inference": InferenceSettings,
    "evaluate": EvaluateSettings,
}
Kind = TypeVar("Kind", bound=Settings)


def check_settings(kind: type[Kind], values: Mapping[str, Any], problems: list[str]) -> Kind:
    """The validated settings. Raises with everything that is wrong, `problems` included."""
    try:
        settings = kind.model_validate(values)
    except ValidationError as error:
        reasons = {str(found["loc"][0]): found["msg"].removeprefix("Value error, ") for found in error.errors()}
        problems = problems + [
            f"{key}: {values.get(key)!r} is not valid. {reason}{'' if reason[-1] in '.?' else '.'}"
            for key, reason in reasons.items()
        ]
    raise_problems(problems, "the settings")
    return settings


def blank_problems(kind: type[Settings], config: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[str]:
    """A sentence for each setting that is null, where that has no meaning."""
    return [
        f"{key} is blank. Give it a value, or leave it out for its default, {json.dumps(defaults[key])}."
        for key, field in kind.model_fields.items()
        if key in defaults
        and config.get(key, "") is None
        and defaults[key] not in ({}, [])
        and _null not in field.metadata
    ]


def plain(settings: Settings) -> dict[str, Any]:
    """The settings that the bundle has, as JSON's types."""
    values = {key: getattr(settings, key) for key in type(settings).model_fields if key in settings.model_fields_set}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}
