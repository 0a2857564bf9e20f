"""The settings that only some of medvit's tasks have.

They are here, and not in each task's folder, because `--help` lists them and importing a task imports torch.
"""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError, field_validator

from medvit.settings.definition import (
    DATA,
    EVALUATE,
    INFERENCE,
    OPTIMISATION,
    PATCH_TASKS,
    PLAN,
    PREDICTING,
    RESULTS,
    SCORING,
    STAGES,
    TRAIN,
    WHOLE_SCAN_TASKS,
    setting,
)
from medvit.settings.types import (
    AUTO,
    LIST,
    NUMBER,
    OR_AUTO,
    OR_FALSE,
    OR_NULL,
    Count,
    NonNegative,
    Options,
    Positive,
    Share,
    Size,
    Text,
    as_choice,
    as_list,
    as_word,
    one_of,
)

PRETRAINING = "pretraining"  # the one task with a command of its own
OUTPUT_FORMATS = ("nifti", "seg_nrrd", "rtstruct", "dicom_seg")


def _as_words(value: Any) -> Any:
    return re.findall(r"[\w.-]+", value) if isinstance(value, str) else as_list(value)


def _as_list_or_false(value: Any) -> Any:
    return [] if as_word(value) == "false" else as_list(value)


_MaskValue = Annotated[int, NUMBER]
_MaskValues = Annotated[
    list[_MaskValue], BeforeValidator(_as_list_or_false), AfterValidator(lambda values: sorted(set(values)))
]
_Formats = Annotated[list[Annotated[str, one_of(*OUTPUT_FORMATS)]], BeforeValidator(_as_words)]
_InnerShare = Annotated[Positive, Field(lt=1)]
_Threshold = Annotated[Annotated[float, Field(ge=0, le=1), NUMBER] | None, OR_NULL]
_Codes = Annotated[list[Text], BeforeValidator(_as_list_or_false)]


class _Calibration(Options, frozen=True, extra="forbid"):
    temperature: Positive
    biases: list[float]
    frequencies: list[Positive]


class _WindowOptions(Options, frozen=True):
    """What segmentation and detection share."""

    ignore_label: Annotated[_MaskValue | None, OR_NULL] = setting(
        None, DATA, "The mask value of voxels that are unlabelled, and so are not scored"
    )
    mask_values: Annotated[str, one_of(AUTO, "classes", "objects")] = setting(
        AUTO,
        DATA,
        "Whether a mask's values are `classes`, or only number a scan's `objects` of one class; "
        "`auto` tells from unnamed masks, or asks",
    )
    crop: Annotated[bool, OR_AUTO] = setting(
        AUTO, PLAN, "Keep only the box around the body; `auto` does where scans hold much air without labels"
    )
    context: Annotated[bool, OR_AUTO] = setting(
        AUTO,
        PLAN,
        "The transformer reads [the whole scan](plan.md#context) coarsely, and convolutions add the detail. "
        "`auto` does for scans that exceed a patch, unless `roi_size` or another kind of model is set",
    )
    foreground_share: Annotated[NonNegative, Field(le=1)] = setting(
        0.75, OPTIMISATION, "The share of patches that are placed on a structure"
    )
    overlap: Share = setting(0.5, RESULTS, "The overlap of sliding windows", stages=STAGES)


class SegmentationOptions(_WindowOptions, frozen=True):
    overlapping_structures: Annotated[str, one_of(AUTO, "whole", "smaller")] = setting(
        AUTO,
        DATA,
        "`whole` keeps each entire, and `smaller` gives that one the shared voxels; `auto` is `whole` from 10% shared",
    )
    regions: dict[Text, Annotated[list[int], LIST]] | None = setting(
        {}, DATA, "Overlapping structures, outermost first, such as `{tumour: [1, 2], core: [2]}`"
    )
    fill_masks: bool = setting(
        True, OPTIMISATION, "Also learn from the voxels that scribbles or a few drawn slices leave at `ignore_label`"
    )
    largest_component: Any = setting(
        AUTO,
        RESULTS,
        "`auto` keeps only a class's largest part where [that is safe and helps](scores.md#keeping-the-largest-part); "
        "`false` never does",
        stages=STAGES,
        default_in={INFERENCE: []},
        help_in={INFERENCE: "Mask values of which only the largest part is kept; training sets them"},
    )
    surface_tolerance_mm: Positive = setting(1.0, RESULTS, "The distance that surface Dice tolerates", stages=SCORING)
    output_format: _Formats = setting(
        ["nifti"],
        RESULTS,
        "[One or more](predict.md#formats) of `nifti`, `seg_nrrd`, `rtstruct` and `dicom_seg`; `evaluate` adds `nifti`",
        stages=PREDICTING,
        common=True,
    )
    save_probabilities: bool = setting(
        False, RESULTS, "Also write `probabilities/<case>.nii.gz`", stages=PREDICTING, common=True
    )
    save_uncertainty: bool = setting(False, RESULTS, "Also write `uncertainty/<case>.nii.gz`", stages=PREDICTING)
    save_results: bool = setting(
        True, RESULTS, "Write `results.csv`, `detections.csv` and `review.html`", stages=PREDICTING
    )

    @field_validator("output_format")
    @classmethod
    def _check_formats(cls, formats: list[str]) -> list[str]:
        if not formats:
            raise ValueError(f"Give one or more of {', '.join(OUTPUT_FORMATS)}")
        if cls.stage == EVALUATE:
            formats = ["nifti", *formats]  # scores come from NIfTI masks
        return list(dict.fromkeys(formats))

    @field_validator("largest_component")
    @classmethod
    def _check_largest_component(cls, value: Any) -> Any:
        """Training may choose the mask values, and prediction is given them."""
        if cls.stage == TRAIN:
            if as_word(value) not in (AUTO, False, "false"):
                raise ValueError("Give auto or false")
            return AUTO if as_word(value) == AUTO else False
        if not all(re.fullmatch(r"-?\d+(\.0)?", str(mask_value)) for mask_value in as_list(value)):
            raise ValueError("Give a list of mask values")
        return [int(float(mask_value)) for mask_value in as_list(value)]


class DetectionOptions(_WindowOptions, frozen=True):
    box_frame: Annotated[Annotated[str, one_of("ras", "lps")] | None, OR_NULL] = setting(
        None,
        DATA,
        "`ras` or `lps`: which way x and y point in a [table of boxes](detection.md#labels-in-a-table) that is read",
        stages=STAGES,
    )
    single_object: Annotated[_MaskValues, OR_AUTO] = setting(
        AUTO,
        DATA,
        "Mask values whose [parts together](detection.md#labels-as-masks) are one object; "
        "`auto` takes those that look like organs",
    )
    min_object_voxels: Annotated[list[Count], LIST, OR_AUTO] = setting(
        AUTO, DATA, "A smaller part of a mask is stray; one number, or one for each class"
    )
    min_score: _InnerShare = setting(0.05, RESULTS, "Boxes with a lower score are not written", stages=PREDICTING)
    merge_iou: _InnerShare = setting(
        0.15, RESULTS, "Boxes of one class that overlap this much are one object", stages=PREDICTING
    )


class ThresholdOptions(Options, frozen=True):
    # Training has no such setting: it always chooses one on the validation cases.
    threshold: Any = setting(
        AUTO,
        RESULTS,
        "The probability from which a case is [called positive](scores.md#the-threshold), or one for each finding; "
        "training sets it",
        stages=PREDICTING,
        default_in={INFERENCE: None},
        common=True,
    )

    @field_validator("threshold")
    @classmethod
    def _check_threshold(cls, value: Any) -> Any:
        try:
            return TypeAdapter(_Threshold | list[_Threshold]).validate_python(value)  # type: ignore[operator]
        except ValidationError:
            raise ValueError("Give a probability from 0 to 1, or null. Only validation cases may choose one") from None


class _CodeOptions(Options, frozen=True):
    """What classification and regression share."""

    missing_values: Annotated[dict[Text, _Codes] | _Codes, OR_AUTO] = setting(
        AUTO,
        DATA,
        "The labels that [stand for no value](tables.md#missing-values), such as `[999]`, or `{age: [999]}` by column; "
        "`[]` says that none does, and `auto` stops at one that looks like such a code",
        stages=SCORING,
    )


class ClassificationOptions(ThresholdOptions, _CodeOptions, frozen=True):
    positive_class: Annotated[Text | None, OR_NULL] = setting(
        None, DATA, "Which of two classes is the positive one; `null` is the second"
    )
    balance_classes: bool = setting(True, OPTIMISATION, "Draw every class equally often")
    label_smoothing: Share = setting(0.0, OPTIMISATION, "The share of each target that is spread over all classes")
    mixup: NonNegative = setting(0.0, OPTIMISATION, "Above 0, blends pairs of samples with a Beta(mixup, mixup) weight")
    classes_as_written: bool = setting(
        False,
        DATA,
        "Take each label for a class, even if they look like measurements, or like one class spelt two ways",
        stages=SCORING,
    )
    calibration: Any = setting(
        AUTO,
        RESULTS,
        "[Correct the probabilities](scores.md#calibration) to match the classes' frequencies; "
        "`auto` does where `balance_classes` has changed those",
        stages=STAGES,
        default_in={INFERENCE: None},
        help_in={INFERENCE: "The correction of the probabilities, or `null` for the network's own; training sets it"},
    )

    @field_validator("calibration")
    @classmethod
    def _check_calibration(cls, value: Any) -> Any:
        """Training may fit one, and prediction is given it."""
        if cls.stage == TRAIN:
            word = as_choice(value, (AUTO, "true", "false"))
            return AUTO if word == AUTO else word == "true"
        if as_word(value) in (None, False, "false", "null", "none"):
            return None
        try:
            return _Calibration.model_validate(value).model_dump()
        except ValidationError:
            raise ValueError("Give null, or temperature, biases and frequencies as training stores them") from None


class RegressionOptions(_CodeOptions, frozen=True):
    window_size: Annotated[Size, OR_FALSE, OR_AUTO] = setting(
        AUTO, PLAN, "Learn from [parts of this size](tables.md#windows); `false` for whole scans"
    )


class PretrainingOptions(Options, frozen=True):
    mask_ratio: _InnerShare = setting(0.6, OPTIMISATION, "The share of the body that is hidden")
    mask_patches: Count = setting(
        1,
        OPTIMISATION,
        "A hidden block's side, in the backbone's patches: 4 voxels for an iFormer, 8 or 16 for a ViT",
    )


@dataclass(frozen=True)
class TaskSettings:
    """Which settings a task has: those of its own class, and the shared ones that are for any of its `names`."""

    names: tuple[str, ...]
    options: type[Options]


# By the name of the bundle.
TASKS = {
    "segmentation": TaskSettings(("segmentation", PATCH_TASKS), SegmentationOptions),
    "classification": TaskSettings(("classification", WHOLE_SCAN_TASKS), ClassificationOptions),
    "multilabel": TaskSettings(("multilabel", WHOLE_SCAN_TASKS), ThresholdOptions),
    "regression": TaskSettings(("regression", WHOLE_SCAN_TASKS), RegressionOptions),
    "detection": TaskSettings(("detection", PATCH_TASKS), DetectionOptions),
    PRETRAINING: TaskSettings((PRETRAINING, PATCH_TASKS), PretrainingOptions),
}
