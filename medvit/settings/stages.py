"""The settings that tasks share, in a class for each stage, and the checking of their values.

To add a setting, add a field to the class of its stages, and run `make bundles`. Nothing here may import torch,
MONAI or NumPy as the module loads, since `--help` and the first check of a command line read it.
"""

import functools
import itertools
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, ValidationInfo, field_validator

from medvit.errors import MedvitError, raise_problems
from medvit.home import cache_home
from medvit.io.paths import exists
from medvit.settings.definition import (
    BUDGET,
    DATA,
    EVALUATE,
    INFERENCE,
    MACHINE,
    MODEL,
    OPTIMISATION,
    PATCH_TASKS,
    PLAN,
    RESULTS,
    SCORING,
    TRAIN,
    WHOLE_SCAN_TASKS,
    definitions,
    setting,
)
from medvit.settings.names import as_columns, as_names, as_spellings
from medvit.settings.tasks import TASKS
from medvit.settings.types import (
    AUTO,
    LIST,
    OR_AUTO,
    OR_FALSE,
    OR_NULL,
    Count,
    Location,
    Natural,
    NonNegative,
    Options,
    Pattern,
    Positive,
    Share,
    Size,
    Spacing,
    Text,
    as_choice,
    as_list,
    as_word,
    one_of,
    or_word,
)


def _source(value: str) -> str:
    """A path that exists is made absolute. Anything else may be a Hugging Face name."""
    path = Path(value).expanduser()
    return str(path.resolve()) if exists(path) else value


def _device(value: Any) -> str:
    name = as_word(str(value))
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise ValueError("Give auto, cpu, cuda, mps, or a GPU such as cuda:1")
    return name


def _model(value: Any) -> str:
    from medvit.networks.presets import PRESETS  # it brings torch, and a user's own backbone may have added to it

    return as_choice(value, (AUTO, *PRESETS))


class _PatchStage(BaseModel, extra="forbid", defer_build=True):
    size: Size
    batch_size: Count
    until: Annotated[Positive, Field(le=1)]


def _patch_stages(value: Any) -> list[dict[str, Any]]:
    try:
        stages = [_PatchStage.model_validate(stage) for stage in as_list(value)]
    except ValidationError:
        raise ValueError("Give a list such as [{size: 32, batch_size: 2, until: 0.5}]") from None
    if any(earlier.until >= later.until for earlier, later in itertools.pairwise(stages)):
        raise ValueError("Each until must be larger than the one before")
    return [stage.model_dump(mode="json") for stage in stages]


def _columns_or_none(value: Any) -> list[str]:
    if not value or as_word(value) in ("false", "none", "null", "[]"):
        return []
    columns = as_columns(value)
    return [columns] if isinstance(columns, str) else columns


def _augmentation(value: Any) -> str | float:
    """A name, or an amount above 0."""
    try:
        amount = float(str(value))
    except ValueError:
        aliases: dict[object, str] = {"false": "none", "off": "none", "true": "standard"}
        return as_choice(value, (AUTO, "none", "light", "standard", "strong", "any_contrast"), aliases)
    if not 0 <= amount <= 10:
        raise ValueError("Give a name, or an amount from 0 to 10")
    return amount or "none"


_Names = Annotated[list[str], BeforeValidator(as_names)]
_Normalization = Annotated[
    Literal["body", "uptake", "quantile", "ct", "suv", "fixed", "zscore", "none"],
    one_of("body", "uptake", "quantile", "ct", "suv", "fixed", "zscore", "none"),
]
_Normalizations = Annotated[list[_Normalization], BeforeValidator(lambda value: as_list(value) or ["none"])]
_Missing = Annotated[str, one_of(AUTO, "unlabelled", "absent", aliases={"unlabeled": "unlabelled"})]
_Augmentation = Annotated[str | float, BeforeValidator(_augmentation)]
BY_GROUP = "groups"  # as num_folds
_MASK_TASKS = ("segmentation", "detection")


class Settings(Options, frozen=True):
    """What every stage has."""

    task: Annotated[str, BeforeValidator(lambda value: as_word(str(value)))] = setting(
        None,
        DATA,
        "`segmentation`, `classification`, `regression`, `detection` or `pretraining`. Each bundle sets its own; "
        "`medvit train` tells the first two from the data",
        stages=[TRAIN],
        common=True,
    )
    dataset_dir: Annotated[Location | None, OR_NULL] = setting(
        None,
        DATA,
        "A data set folder or its manifest; never written to",
        help_in={INFERENCE: "A scan, a DICOM series, a folder of them, or a manifest", EVALUATE: "A labelled data set"},
        common=True,
        text=True,
        free=True,
    )
    output_dir: Annotated[Location | None, OR_NULL] = setting(
        None,
        DATA,
        "The run folder; give the same one again to resume",
        help_in={
            INFERENCE: "Where results go",
            EVALUATE: "Gets `summary.json`, `cases.csv`, `report.html` and `predictions/`",
        },
        common=True,
        text=True,
        free=True,
    )
    label_column: Annotated[str | list[str], BeforeValidator(as_columns)] = setting(
        "label",
        DATA,
        "The table's column to learn, or a list for several numbers or [findings](tables.md)",
        stages=SCORING,
        default_in={INFERENCE: AUTO},
        help_in={EVALUATE: "The table's column or columns of labels; `auto` is as in training"},
        common=True,
        names=True,
    )
    mask_column: Annotated[Text | None, OR_NULL] = setting(
        None,
        DATA,
        "A column of masks, to whose [region](tables.md#crop-to-a-region) each scan is cropped",
        tasks=[WHOLE_SCAN_TASKS],
        default_in={INFERENCE: AUTO},
        help_in={INFERENCE: "The column of regions' masks; `auto` is as in training"},
        names=True,
    )
    image_files: Annotated[_Names, OR_AUTO] = setting(
        AUTO,
        DATA,
        "For each channel, a name or pattern in a [case's folder](hospital.md), or a DICOM modality or description",
        common=True,
        names=True,
    )
    label_files: Annotated[_Names, OR_AUTO] = setting(
        AUTO,
        DATA,
        "Names or patterns of a case's mask, or of a file for each structure; `auto` goes by the folders",
        stages=SCORING,
        tasks=_MASK_TASKS,
        names=True,
    )
    structures: Annotated[list[list[str]], BeforeValidator(as_spellings), OR_AUTO] = setting(
        AUTO,
        DATA,
        "The [names to use](hospital.md#structures), or `{name: [other spellings]}`; `auto` is all, or a trained run's",
        stages=SCORING,
        tasks=_MASK_TASKS,
        common=True,
        names=True,
    )
    missing_structures: _Missing = setting(
        AUTO,
        DATA,
        "Whether one without a mask is `unlabelled` or `absent`; `auto` asks, or follows a trained run",
        stages=SCORING,
        tasks=_MASK_TASKS,
    )
    label_grid: Annotated[str, one_of("strict", "resample", "voxels")] = setting(
        "strict", DATA, "For a mask on another grid than its image: `resample` follows its header, `voxels` ignores it"
    )
    allow_unlike: bool = setting(
        False,
        DATA,
        "Take a scan that is of another kind than the model's, or whose channels are in different frames of reference",
        free=True,
    )
    tta: bool = setting(True, RESULTS, "Average the final predictions over the plan's `mirror_axes`")
    device: Annotated[str, BeforeValidator(_device)] = setting(
        AUTO, MACHINE, "`cpu`, `cuda`, `cuda:1` or `mps`; `auto` is CUDA where present", common=True, machine=True
    )
    precision: Annotated[str, one_of(AUTO, "fp32", "bf16", "fp16")] = setting(
        AUTO, MACHINE, "`fp32`, `bf16` or `fp16`; `auto` is the fastest, but a CPU predicts in `fp32`", machine=True
    )
    cache_dir: Annotated[Location, OR_AUTO] = setting(
        AUTO,
        MACHINE,
        "Where training and evaluation keep checks and prepared cases; `auto` is `medvit/` in the user's cache folder",
        text=True,
        machine=True,
    )
    bundle_root: Location = setting(
        ".",
        MACHINE,
        "MONAI requires it; training does not read it",
        help_in={INFERENCE: "The run folder; by default the one that holds the config"},
        text=True,
        free=True,
    )

    @property
    def labels(self) -> tuple[str, ...]:
        return column_list(self.label_column)

    @property
    def cache(self) -> Path:
        return cache_home() if self.cache_dir == AUTO else Path(self.cache_dir)

    def path(self, key: str) -> Path:
        if getattr(self, key) is None:
            raise MedvitError(f"{key} is not set. Add --{key} FOLDER.")
        return Path(getattr(self, key))


class PredictionSettings(Settings, frozen=True):
    """What prediction and evaluation have."""

    stage: ClassVar[str] = INFERENCE

    overwrite: bool = setting(False, DATA, "Replace results that are already in `output_dir`", common=True)


class LabelledSettings(Settings, frozen=True):
    """What training and evaluation have."""

    patient_column: Annotated[Text | None, OR_NULL, OR_FALSE, OR_AUTO] = setting(
        AUTO,
        DATA,
        "The table's column of patients, or `false`; `auto` takes `patient`, `subject` and the like",
        common=True,
        names=True,
    )
    patient_regex: Annotated[Pattern | None, OR_NULL, OR_FALSE, OR_AUTO] = setting(
        AUTO,
        DATA,
        "Finds the patient in a case id, for splits and intervals. `auto` knows the usual ids, `false` makes every "
        "case another patient, and `null` takes only what the data set says",
        text=True,
    )
    group_column: Annotated[Text | None, OR_NULL, OR_FALSE] = setting(
        None,
        DATA,
        "A column or DICOM tag of sites, scanners or other groups, by which every score is divided",
        default_in={EVALUATE: AUTO},
        help_in={
            EVALUATE: "A column or DICOM tag by which every score is divided; `auto` is the run's, if it is there"
        },
        common=True,
        names=True,
        free=True,
    )
    group_regex: Annotated[Pattern | None, OR_NULL, OR_FALSE] = setting(
        None, DATA, "Finds the group in a case's id or path, in place of `group_column`", text=True, free=True
    )
    baseline_columns: Annotated[list[str], BeforeValidator(_columns_or_none), OR_AUTO] = setting(
        AUTO,
        DATA,
        "Columns, such as `[diameter, age]`, whose linear model the network is compared with. `auto` is `region_ml`, "
        "the volume in `mask_column`, where that is set; `false` for none",
        tasks=[WHOLE_SCAN_TASKS],
        help_in={EVALUATE: "Columns whose linear model the network is compared with; `auto` is the run's"},
        common=True,
        names=True,
        free=True,
    )

    @field_validator("group_regex")
    @classmethod
    def _check_group_regex(cls, regex: str | None, info: ValidationInfo) -> str | None:
        if regex and info.data.get("group_column") not in (None, False, AUTO):
            raise ValueError("group_column is set too. Give one of them")
        return regex


class EvaluationSettings(PredictionSettings, LabelledSettings, frozen=True):
    stage: ClassVar[str] = EVALUATE

    split: Annotated[str, one_of(AUTO, "train", "val", "test", "all")] = setting(
        AUTO,
        DATA,
        "`train`, `val`, `test` or `all`; `auto` is the data set's or the run's test cases, or else all",
        common=True,
    )


class TrainingSettings(LabelledSettings, frozen=True):
    unlabelled_dir: Annotated[Location | None, OR_NULL, OR_FALSE] = setting(
        None,
        DATA,
        "More scans to learn from, without masks, in any layout that `predict` reads. "
        "`false` learns from none, not even the data set's own",
        tasks=["segmentation"],
        common=True,
        text=True,
        free=True,
    )
    test_fraction: Share = setting(
        0.0, DATA, "The share of patients to hold out, and to score once at the end", common=True
    )
    num_folds: Annotated[Annotated[int, Field(ge=2)], or_word(BY_GROUP)] = setting(
        5, DATA, "The number of folds, unless the data set brings its own; `groups` leaves out each group", common=True
    )
    fold: Annotated[Natural, or_word("all")] = setting(
        0, DATA, "The fold to validate on, by its number or its group, or `all` for none", common=True, text=True
    )
    allow_duplicates: bool = setting(False, DATA, "Only warn of identical images on both sides of a split", free=True)

    roi_size: Annotated[Size, OR_AUTO] = setting(
        AUTO,
        PLAN,
        "The network's input in voxels; `auto` is the median scan with a `context`, and else up to 96 a side",
        common=True,
    )
    spacing: Annotated[Spacing, OR_AUTO] = setting(
        AUTO,
        PLAN,
        "The voxel size in mm. For patches `auto` is the median, or coarser if `max_minutes` is short; "
        "for whole scans, the finest that fits",
        common=True,
    )
    normalization: Annotated[_Normalizations, OR_AUTO] = setting(
        AUTO, PLAN, "`body`, `uptake`, `quantile`, `ct`, `suv`, `fixed`, `zscore` or `none`, or one for each channel"
    )
    mirror_axes: Annotated[list[Literal[0, 1, 2]], LIST, OR_AUTO] = setting(
        AUTO, PLAN, "The RAS axes that may be flipped; `auto` allows none that could make labels wrong"
    )
    plan_file: Annotated[Location | None, OR_NULL] = setting(
        None, PLAN, "An edited `plan.json`, used in place of planning", text=True, free=True
    )

    model: Annotated[str, BeforeValidator(_model)] = setting(
        AUTO,
        MODEL,
        "A [preset](models.md); `auto` is `iformer_tiny`, for patches an iFormer that "
        "[fits the budget](train.md#the-budget), and `iformer_nano` with `window_size`",
        common=True,
    )
    model_args: Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})] = setting(
        {}, MODEL, "Replaces arguments of the preset"
    )
    pretrained: Annotated[Annotated[Text, AfterValidator(_source)] | None, OR_NULL] = setting(
        None,
        MODEL,
        "Starting weights: a file, a Hugging Face name, or a [parent run](reuse.md#fine-tune), "
        "whose model and plan `auto` then follows",
        common=True,
        text=True,
    )
    freeze_backbone: bool = setting(False, MODEL, "Train only the head or decoder")
    freeze_norms: Annotated[bool, OR_AUTO] = setting(
        AUTO, MODEL, "Keep BatchNorm's statistics; `auto` does for under 300 steps from a parent that knows the task"
    )
    layer_decay: Annotated[Positive, Field(le=1)] = setting(
        1.0, MODEL, "Each block learns at this multiple of the next one's rate"
    )

    max_minutes: Annotated[Positive | None, OR_NULL] = setting(
        None, BUDGET, "Fits the whole schedule into this time, validation included", common=True
    )
    max_epochs: Annotated[Count | None, OR_NULL, OR_AUTO] = setting(
        AUTO, BUDGET, "`auto` is 100, more for patches on a GPU, or no limit if `max_minutes` is set", common=True
    )
    iterations_per_epoch: Annotated[Count, OR_AUTO] = setting(
        AUTO,
        BUDGET,
        "Optimiser steps. `auto` is one pass over the cases, from 10 (for patches, 50) to 250",
    )
    val_interval: Annotated[Count, OR_AUTO] = setting(
        AUTO, BUDGET, "Epochs between validations; `auto` is each tenth of the budget"
    )
    patience: Annotated[Count | None, OR_NULL] = setting(
        None, BUDGET, "Stop after this many validations without a better score"
    )

    seed: Natural = setting(
        0, OPTIMISATION, "Decides the starting weights, samples and augmentation, but not the folds", common=True
    )
    batch_size: Annotated[Count, OR_AUTO] = setting(
        AUTO,
        OPTIMISATION,
        "Per process and accumulation step. `auto` is 4 to 16 whole scans, or 2 patches (1 large one after "
        "`patch_stages`, more small ones on a GPU), as far as memory allows",
        common=True,
    )
    patch_stages: Annotated[list[dict[str, Any]], BeforeValidator(_patch_stages), OR_AUTO] = setting(
        [],
        OPTIMISATION,
        "Smaller patches `until` a share of the budget, as in `[{size: 32, batch_size: 2, until: 0.5}]`; "
        "`[]` for none. `auto` grows them if `max_minutes` is short, or with a `context`",
        tasks=[PATCH_TASKS],
        default_in={PATCH_TASKS: AUTO},
    )
    accumulation_steps: Count = setting(1, OPTIMISATION, "Batches per optimiser step")
    optimizer_type: Annotated[str, one_of(AUTO, "adamw", "muon")] = setting(
        AUTO, OPTIMISATION, "`adamw` or `muon`; `auto` is the preset's"
    )
    learning_rate: Annotated[Positive, OR_AUTO] = setting(
        AUTO,
        OPTIMISATION,
        "The peak rate; `auto` is the preset's, or less from a parent that knows the task",
        common=True,
    )
    weight_decay: Annotated[NonNegative, OR_AUTO] = setting(AUTO, OPTIMISATION, "`auto` is the preset's")
    warmup: Annotated[Share, OR_AUTO] = setting(
        AUTO, OPTIMISATION, "The share of the budget over which the rate rises; `auto` is 0.05, or 0.2 from a parent"
    )
    decay: Annotated[str, one_of("cosine", "linear")] = setting(
        "cosine",
        OPTIMISATION,
        "How the rate then falls to 0: `cosine`, or `linear`, which is segmentation's default",
        default_in={"segmentation": "linear"},
    )
    max_grad_norm: Annotated[Positive | None, OR_NULL] = setting(
        1.0, OPTIMISATION, "Gradients are clipped to this norm, unless it is `null`"
    )
    ema_decay: Share = setting(0.0, OPTIMISATION, "Above 0, a moving average of the weights is validated and kept")
    final_weights: Annotated[str, one_of("last", "best")] = setting(
        "last", OPTIMISATION, "`best` lets the validation cases pick, and so flatters their score"
    )
    augmentation: _Augmentation = setting(
        "standard",
        OPTIMISATION,
        "`none`, `light` (pretraining's default), `standard` or `strong`. An amount adds bias fields, blur and heavy "
        "noise: 1 to `standard`, and 2 to about `strong`. `any_contrast` is for sequences and modalities never seen. "
        "`auto`, segmentation's default, is an amount that grows with how often each scan is shown",
        default_in={"pretraining": "light", "segmentation": AUTO},
        common=True,
    )

    compile: Annotated[bool, or_word(AUTO, "graphs", "replay")] = setting(
        AUTO,
        MACHINE,
        "`true` uses torch.compile, and `graphs` CUDA graphs too. The start-up counts towards `max_minutes`, "
        "so `auto` compiles only where [`medvit doctor`](gpu.md#medvit-doctor), or a trial before a long run on a GPU, "
        "found that it repays. [`replay`](gpu.md#replaying-a-step) uses CUDA graphs alone",
        machine=True,
    )
    activation_checkpointing: bool = setting(
        False, MACHINE, "Recompute each block in the backward pass, to save memory", free=True
    )
    num_workers: Annotated[Natural, OR_AUTO] = setting(
        AUTO, MACHINE, "Loader processes; `auto` is none on a CPU, and enough to keep a GPU busy", machine=True
    )
    cache_gb: Annotated[Positive | None, OR_NULL] = setting(
        50,
        MACHINE,
        "Beyond so many GB, the [least recently used cases](plan.md#the-cache) leave `cache_dir`; `null` for no limit",
        machine=True,
    )
    cache_on_device: Annotated[bool, OR_AUTO] = setting(
        AUTO,
        MACHINE,
        "Keep the prepared cases on the GPU; `auto` does where they fit and `num_workers` is `auto`",
        machine=True,
    )
    checkpoint_minutes: Positive = setting(10, MACHINE, "Save at least this often", free=True)

    @field_validator("num_folds")
    @classmethod
    def _check_num_folds(cls, count: Any, info: ValidationInfo) -> Any:
        if count == BY_GROUP and not any(info.data.get(key, True) for key in ("group_column", "group_regex")):
            raise ValueError("Set group_column or group_regex too")
        return count

    @field_validator("fold", mode="wrap")
    @classmethod
    def _check_fold(cls, fold: Any, check: Callable[[Any], Any], info: ValidationInfo) -> Any:
        """Where the folds are groups, a fold may be any name."""
        if info.data.get("num_folds") == BY_GROUP and isinstance(fold, str | float) and as_word(fold) != "all":
            return str(fold)
        return check(fold)


SHARED = {kind.stage: kind for kind in (TrainingSettings, PredictionSettings, EvaluationSettings)}

_CLASSES = [*SHARED.values(), *(task.options for task in TASKS.values())]
_DEFINITIONS = {key: definition for kind in _CLASSES for key, definition in definitions(kind).items()}
COLUMN_KEYS = tuple(key for key, definition in _DEFINITIONS.items() if definition.names)
TEXT_KEYS = tuple(key for key, definition in _DEFINITIONS.items() if definition.text or definition.names)
MACHINE_KEYS = tuple(key for key, definition in _DEFINITIONS.items() if definition.machine)
FREE_KEYS = tuple(key for key, definition in _DEFINITIONS.items() if definition.free or definition.machine)

Kind = TypeVar("Kind", bound=Settings)


@functools.cache
def settings_type(stage: str, *options: type[Options]) -> Any:
    """The class of a stage's settings, with those of a task, and with that stage's defaults."""
    bases = (SHARED[stage], *options)
    fields: dict[str, Any] = {}
    for base in bases:
        for key, definition in definitions(base).items():
            default = definition.default_for(stage)
            if default != definition.default:
                fields[key] = (base.model_fields[key].rebuild_annotation(), default)
    return pydantic.create_model(SHARED[stage].__name__, __base__=bases, **fields)


def column_list(value: object) -> tuple[str, ...]:
    """The names in a `label_column`, which need not have been checked. Empty if it is not valid."""
    try:
        names = as_columns(value)
    except ValueError:
        return ()
    return (names,) if isinstance(names, str) else tuple(names)


def check_settings(kind: type[Kind], values: Mapping[str, Any], problems: list[str]) -> Kind:
    """The validated settings. Raises with everything that is wrong, `problems` included."""
    problems = list(problems)
    try:
        settings = kind.model_validate(values)
    except ValidationError as error:
        reasons = {str(fault["loc"][0]): fault["msg"].removeprefix("Value error, ") for fault in error.errors()}
        for key, reason in reasons.items():
            sentence = reason if reason.endswith((".", "?")) else f"{reason}."
            problems.append(f"{key}: {values.get(key)!r} is not valid. {sentence}")
    raise_problems(problems, "the settings")
    return settings


def blank_problems(kind: type[Settings], config: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[str]:
    """A sentence for each setting that is null, where that has no meaning."""
    return [
        f"{key} is blank. Give it a value, or leave it out for its default, {json.dumps(defaults[key])}."
        for key, field in kind.model_fields.items()
        if key in defaults
        and config.get(key, "") is None
        and defaults[key] not in ({}, [], None)
        and OR_NULL not in field.metadata
    ]


def plain(settings: Settings) -> dict[str, Any]:
    """The settings that the bundle has, as JSON's types."""
    values = {key: getattr(settings, key) for key in type(settings).model_fields if key in settings.model_fields_set}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}
