"""A scan of another kind than the model's is refused, and one of its kind is taken without a word."""

from types import SimpleNamespace

import numpy as np
import pytest
from monai.data import MetaTensor

from medvit.checks.cases import unlike_problems
from medvit.checks.likeness import check_likeness
from medvit.errors import RunError
from medvit.io.voxels import ChannelKind, Volume
from medvit.transforms.hosts import DeployInput
from medvit.transforms.preprocess import LoadCase
from tests.dicom_exports import item
from tests.plans import plan_with

CT_SCALING = {"normalization": "ct", "clip": (-100, 200)}
MODELS = {
    "ct": {**CT_SCALING, "seen_low": (-1024, -990), "seen_high": (60, 800)},
    "windowed ct": {**CT_SCALING, "seen_low": (-125, -125), "seen_high": (275, 275)},
    "ct crops": {**CT_SCALING, "seen_low": (-900, -70), "seen_high": (150, 600)},
    "mri": {"seen_low": (0, 5), "seen_high": (400, 1800)},
    "standardised mri": {"seen_low": (-1, -0.8), "seen_high": (2.5, 3)},
    "dicom mri": {"modality": "MR", "seen_low": (0, 5), "seen_high": (400, 1800)},
    "pet": {"name": "PET", "seen_low": (0, 0), "seen_high": (2, 20)},
    "dicom pet": {"modality": "PET", "is_suv": True, "seen_low": (0, 0), "seen_high": (2, 20)},
    "stored pet": {"name": "PET", "modality": "PET", "seen_low": (0, 0), "seen_high": (9000, 20000)},
}
UNKNOWN = ChannelKind()
SUV = ChannelKind("PET", True)
NO_WEIGHT = ChannelKind("PET", why_not_suv="PatientWeight is missing")
SCANS = {
    "ct": ((-1000, -100, 1300), UNKNOWN),
    "windowed ct": ((-125, -100, 275), UNKNOWN),
    "ct without intercept": ((0, 30, 1400), ChannelKind("CT")),
    "soft tissue": ((10, 50, 130), UNKNOWN),
    "mri": ((0, 40, 800), UNKNOWN),
    "dim mri": ((3, 50, 95), UNKNOWN),
    "bright mri": ((2e4, 3e5, 6e5), UNKNOWN),
    "standardised mri": ((-0.9, 0, 2.7), UNKNOWN),
    "dicom mri": ((0, 40, 800), ChannelKind("MR")),
    "suv": ((0, 0.3, 40), UNKNOWN),
    "dicom suv": ((0, 0.3, 8), SUV),
    "bq": ((0, 900, 3e4), UNKNOWN),
    "unconvertible": ((0, 1, 30), NO_WEIGHT),
}
MRI = ["mri", "dim mri", "bright mri", "standardised mri", "dicom mri"]
TAKEN = {
    "ct": ["ct"],
    "windowed ct": ["ct", "windowed ct"],
    "ct crops": ["ct", "soft tissue"],
    "mri": MRI,
    "standardised mri": MRI,
    "dicom mri": MRI,
    "pet": ["suv", "dicom suv"],
    "dicom pet": ["suv", "dicom suv"],
    "stored pet": ["bq", "unconvertible", "dicom suv"],
}
REFUSED = {
    "ct": [*MRI, "ct without intercept", "suv", "dicom suv", "bq"],
    "windowed ct": [*MRI, "ct without intercept"],
    "ct crops": ["bright mri", "dicom mri", "ct without intercept"],
    "mri": ["ct", "windowed ct"],
    "standardised mri": ["ct"],
    "dicom mri": ["ct", "ct without intercept", "dicom suv"],
    "pet": ["bq", "unconvertible", "ct"],
    "dicom pet": ["bq", "unconvertible", "dicom mri"],
}


def plan_of(model, **changes):
    return plan_with(channels=[{"name": "a", "normalization": "zscore", **MODELS[model], **changes}])


def check(model, scan, allow_unlike=False):
    intensities, kind = SCANS[scan]
    volume = Volume(np.zeros((1, 2, 2, 2)), np.eye(4), kinds=(kind,))
    return check_likeness(plan_of(model), volume, [intensities], allow_unlike)


@pytest.mark.parametrize(("model", "scan"), [(model, scan) for model in TAKEN for scan in TAKEN[model]])
def test_a_scan_of_the_models_kind_is_taken(model, scan):
    assert check(model, scan) == []


@pytest.mark.parametrize(("model", "scan"), [(model, scan) for model in REFUSED for scan in REFUSED[model]])
def test_another_kind_is_refused_or_on_request_warned_of(model, scan):
    (warning,) = check(model, scan, allow_unlike=True)
    with pytest.raises(RunError, match="allow_unlike") as raised:
        check(model, scan)
    assert warning in str(raised.value)


def test_training_stops_at_pet_in_other_units_and_at_cases_unlike_a_given_plan():
    def problems(plan, *scans, is_given=False):
        stats = {name: SimpleNamespace(ranges=[SCANS[name][0]], kinds=[SCANS[name][1]]) for name in scans}
        return [line.partition(":")[0] for line in unlike_problems(stats, plan, is_given)]

    assert problems(plan_of("stored pet"), "dicom suv", "unconvertible") == ["unconvertible"]
    assert problems(plan_of("stored pet", normalization="suv"), "unconvertible") == ["unconvertible"]
    assert problems(plan_of("stored pet"), "unconvertible") == problems(plan_of("ct"), "ct", "mri") == []
    assert problems(plan_of("ct"), "ct", "mri", is_given=True) == ["mri"]


def test_monai_deploys_pet_is_converted_or_refused():
    def load(allow_unlike=False, **tags):
        image = MetaTensor(np.arange(8.0).reshape(2, 2, 2) * 1000, meta={"original_affine": np.eye(4), **tags})
        return DeployInput(LoadCase(plan_of("dicom pet"), allow_unlike=allow_unlike))({"image": image})

    for modality, reason in (("PT", "lack its Units"), ("MR", "it is MR")):
        with pytest.raises(RunError, match=reason):
            load(Modality=modality)
    assert load(allow_unlike=True, Modality="PT")["warnings"]
    tracer = item(RadionuclideTotalDose=350e6, RadionuclideHalfLife=3600, RadiopharmaceuticalStartTime="100000")
    tags = {"Modality": "PT", "Units": "BQML", "DecayCorrection": "START", "SeriesTime": "110000", "PatientWeight": 70}
    data = load(**tags, RadiopharmaceuticalInformationSequence=[tracer])
    assert float(data["image"].max()) == pytest.approx(7000 * 70_000 / 175e6) and not data["warnings"]


@pytest.mark.parametrize("scan", [*MRI, "dicom suv"])
def test_any_contrast_takes_every_kind_but_not_through_a_ct_window(scan):
    intensities, kind = SCANS[scan]
    volume = Volume(np.zeros((1, 2, 2, 2)), np.eye(4), kinds=(kind,))
    windowed = plan_of("ct", modality="CT").model_copy(update={"any_contrast": True})
    by_scan = plan_of("ct", modality="CT", normalization="quantile", clip=None)
    assert check_likeness(by_scan.model_copy(update={"any_contrast": True}), volume, [intensities]) == []
    for plan in (windowed, by_scan):
        with pytest.raises(RunError, match="allow_unlike"):
            check_likeness(plan, volume, [intensities])


@pytest.mark.parametrize(
    ("task", "slices", "is_warned_of"),
    [("classification", 10, True), ("classification", 16, False), ("segmentation", 10, False)],
)
def test_half_a_scan_is_unusual_where_one_answer_is_for_all_of_it(task, slices, is_warned_of):
    plan = plan_with(task=task, seen_extent=((20, 20, 20), (24, 24, 24)))
    scan = Volume(np.zeros((1, 20, 20, slices)), np.eye(4), True)
    warnings = check_likeness(plan, scan, [(50, 100, 150)])
    assert any("field of view" in warning for warning in warnings) == is_warned_of


def test_a_regression_refuses_half_a_scan_unless_told_to_take_it():
    targets = [{"name": "age", "mean": 50, "std": 10}]
    plan = plan_with(task="regression", activation="none", targets=targets, seen_extent=((20, 20, 20), (24, 24, 24)))
    half, most = (Volume(np.zeros((1, 20, 20, slices)), np.eye(4), True) for slices in (10, 16))
    with pytest.raises(RunError, match="too short.*allow_unlike"):
        check_likeness(plan, half, [(50, 100, 150)])
    assert "field of view" in check_likeness(plan, half, [(50, 100, 150)], allow_unlike=True)[0]
    assert check_likeness(plan, most, [(50, 100, 150)]) == []
