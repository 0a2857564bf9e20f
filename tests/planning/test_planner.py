import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from medvit.datasets.case import Case, Manifest, Split
from medvit.errors import MedvitError
from medvit.networks.factory import create_model, list_models
from medvit.planning.planner import PlanOverrides
from medvit.runs.plan_file import load_plan
from medvit.training.plans import plan_overrides
from medvit.training.scaling import Scale
from medvit.volumes.survey import CaseStats
from tests.plans import make_plan, plan_with

MR, CT = (0, 200, 900), (-1000, -200, 1200)


def stats(shape=(200, 200, 200), spacing=(1, 1, 1), ranges=(MR,), values=(1,), foreground=(0, 100)):
    return CaseStats(
        image_digest="",
        mask_digest="",
        shape=shape,
        spacing=spacing,
        oriented=True,
        ranges=ranges,
        foreground=[np.linspace(*foreground, 200).tolist()] * len(ranges),
        voxels=dict.fromkeys((0, *values), 1),
        centres=dict.fromkeys(values, (0, 0, 0)),
        thumbnail=[0] * 128,
        warnings=(),
    )


def plan_for(train, val=(), overrides=None, task="segmentation", classes="ab", options=(), **manifest):
    found = {f"c{i}": case for i, case in enumerate([*train, *val])}
    names = [classes[i % len(classes)] if task == "classification" else None for i in range(len(found))]
    cases = tuple(Case(name, (), class_name=label) for name, label in zip(found, names, strict=True))
    split = Split(tuple(found)[: len(train)], tuple(found)[len(train) :])
    return make_plan(
        Manifest(Path("data"), task, cases, **manifest), split, found, overrides or PlanOverrides(), **dict(options)
    )


@pytest.mark.parametrize(
    ("shape", "roi_size"),
    [((512, 512, 900), (96, 96, 96)), ((35, 50, 36), (32, 48, 32)), ((300, 300, 40), (96, 96, 40))],
)
def test_the_patch_is_96_a_side_unless_the_scans_are_smaller(shape, roi_size):
    assert plan_for([stats(shape)]).roi_size == roi_size


def test_thick_slices_keep_their_spacing_and_are_halved_late():
    plan = plan_for([stats((512, 512, 40), (0.75, 0.75, mm)) for mm in (4, 4, 5, 6, 6, 7)])
    assert plan.spacing == (0.75, 0.75, 4)
    assert plan.strides[:3] == [(2, 2, 1), (2, 2, 1), (2, 2, 2)]
    extent = np.multiply(plan.roi_size, plan.spacing)
    assert extent.max() / extent.min() < 1.2 and 0.8 < np.prod(plan.roi_size) / 96**3 < 1.2


@pytest.mark.parametrize(
    ("modalities", "wished", "expected"),
    [
        ((), None, ["ct", "body"]),
        (("MRI", "ct"), None, ["body", "ct"]),
        (("CT", "SUV"), None, ["ct", "uptake"]),
        ((), ["none"], ["none", "none"]),
        ((), ["zscore", "ct"], ["zscore", "ct"]),
    ],
)
def test_each_channel_is_told_ct_or_not(modalities, wished, expected):
    plan = plan_for([stats(ranges=(CT, MR))], overrides=PlanOverrides(normalization=wished), modalities=modalities)
    assert [channel.normalization for channel in plan.channels] == expected


def test_ct_statistics_come_from_the_foreground_of_the_training_cases():
    train = [stats(ranges=(CT,)), stats(ranges=(CT,), values=(), foreground=(-1000, 1000))]
    plan = plan_for(train)
    (channel,) = plan.channels
    expected = [0.5, 99.5, 50, 100 / np.sqrt(12)]
    np.testing.assert_allclose([*channel.clip, channel.mean, channel.std], expected, atol=0.2)
    assert plan_for(train, [stats((9, 9, 9), (7, 7, 7), foreground=(5000, 9000))] * 5) == plan


@pytest.mark.parametrize("air", [20, 100, 180])
def test_the_air_around_the_body_does_not_set_the_scale_for_pretraining(air):
    quantiles = [-1000.0] * air + np.linspace(-300, 700, 200 - air).tolist()
    case = stats(ranges=(CT,)).model_copy(update={"foreground": [quantiles], "voxels": {}, "centres": {}})
    (channel,) = plan_for([case], task="pretraining").channels
    np.testing.assert_allclose([*channel.clip, channel.mean, channel.std], [-1000, 695, 200, 295], atol=10)


def test_classes_are_the_mask_values_without_the_ignored_one():
    names = {17: "kidney", 1053: "kidney", 9: "absent"}
    plan = plan_for(
        [stats(values=(1053, 255)), stats(values=())], [stats(values=(17,))], label_names=names, ignore_label=255
    )
    assert plan.label_values == [0, 17, 1053] and plan.classes == ["background", "kidney 17", "kidney 1053"]


def test_regions_are_what_is_predicted():
    plan = plan_for([stats(values=(1, 2, 3))], regions={"whole": (1, 2, 3), "core": (2,)})
    assert plan.num_classes == 2 and plan.membership == [[False, False], [True, False], [True, True], [True, False]]


def test_class_names_are_in_natural_order():
    plan = plan_for([stats()] * 3, task="classification", classes=["g10", "G2", "g1"])
    assert plan.classes == ["g1", "G2", "g10"]


def test_numbered_classes_keep_their_order_where_only_some_are_named():
    plan = plan_for([stats()] * 3, task="classification", classes=["a", "0", "z"], label_names={-1: "z", 1: "a"})
    assert plan.classes == ["z", "0", "a"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train": [stats(values=())], "val": [stats()]}, "Every training mask"),
        ({"train": [stats(values=(1, 2))], "regions": {"core": (2,), "whole": (1, 2)}}, "outermost"),
        ({"train": [stats()], "regions": {"whole": (1, 2)}}, "the masks hold"),
        ({"train": [stats()], "ignore_label": 0}, "ignore_label is 0"),
        ({"train": [stats()], "overrides": PlanOverrides(normalization=["ct", "ct"])}, "2 entries"),
        ({"train": [stats()], "overrides": PlanOverrides(roi_size=[1024] * 3)}, "past the limit"),
        ({"train": [stats()], "task": "classification"}, "Two classes"),
        (
            {
                "train": [stats()] * 3,
                "task": "classification",
                "classes": "abc",
                "options": {"positive_class": "a"},
            },
            "positive_class needs two classes",
        ),
        ({"train": [stats()], "val": [stats()], "task": "classification"}, "No training case has the class b"),
    ],
)
def test_what_cannot_be_planned_is_named(arguments, message):
    with pytest.raises(MedvitError, match=message):
        plan_for(**arguments)


@given(st.tuples(*[st.integers(2, 900)] * 3), st.tuples(*[st.floats(0.05, 8)] * 3))
def test_any_scan_gets_a_bounded_grid_that_holds_it_whole_for_classification(shape, spacing):
    plan = plan_for([stats(shape, spacing)] * 2, task="classification")
    assert max(plan.roi_size) <= 96
    assert (np.multiply(plan.roi_size, plan.spacing) >= 0.999 * np.multiply(shape, spacing)).all()
    assert np.prod(plan_for([stats(shape, spacing)]).roi_size) <= 1.5 * 96**3


SCANS = [((5, 6, 3), (1, 1, 1)), ((35, 50, 70), (1, 1, 1)), ((320, 11, 300), (0.6, 4, 0.7))]
MODELS = [(task, name) for task in ("segmentation", "classification") for name in list_models(task)]
# Larger presets differ from these only in width and depth.
MODELS = [
    pytest.param(task, name, marks=() if name.endswith(("_micro", "_tiny", "dynunet")) else pytest.mark.slow)
    for task, name in MODELS
    if not name.endswith(("_base", "_large"))
]


class Asked:
    positive_class = None
    roi_size = spacing = normalization = augmentation = mirror_axes = "auto"

    def __init__(self, task, model):
        self.task, self.model, self.model_args = task, model, {}


@pytest.mark.parametrize(("task", "name"), MODELS)
def test_every_model_accepts_the_planned_size(task, name):
    for shape, spacing in SCANS:
        plan = plan_for([stats(shape, spacing)] * 2, overrides=plan_overrides(Asked(task, name)), task=task)
        network = create_model(name, task, 1, 2, plan.roi_size, plan.strides).to("meta")
        with torch.no_grad(), torch.device("meta"):
            logits = network(torch.empty(2, 1, *plan.roi_size))
        assert logits.shape == ((2, 2, *plan.roi_size) if plan.label_values else (2, 2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"roi_sise": [8, 8, 8]}, "Did you mean roi_size"),
        ({"spacing": [1, 0, 1]}, "spacing.1 is 0"),
        ({"label_values": [0, 1, 2, 2]}, "a different value for each"),
        ({"mirror_axes": [3]}, "mirror_axes.0 is 3"),
        ({"format_version": 99}, "newer medvit"),
    ],
)
def test_an_edited_plan_is_checked(tmp_path, change, message):
    path, content = tmp_path / "plan.json", plan_with().model_dump(mode="json")
    path.write_text(json.dumps(content))
    assert load_plan(path) == plan_with()
    path.write_text(json.dumps(content | change))
    with pytest.raises(MedvitError, match=message):
        load_plan(path)


def test_any_contrast_scales_a_ct_by_itself_and_names_no_modality():
    plan = plan_for([stats(ranges=(CT,))], overrides=PlanOverrides(any_contrast=True), modalities=("CT",))
    (channel,) = plan.channels
    assert plan.any_contrast and (channel.name, channel.normalization, channel.clip) == ("image", "quantile", None)


def organs_with_a_thin_one(parts=1):
    case = stats((400, 400, 400), values=(1, 2, 3, 4))
    update = {"thickness_mm": {1: 50, 2: 50, 3: 50, 4: 7}, "parts": {1: 1, 2: 1, 3: 1, 4: parts} if parts else {}}
    return [case.model_copy(update=update)] * 8


@pytest.mark.parametrize(
    ("name", "parts", "across"), [("adrenal", 1, 2.2), ("metastasis", 1, 4), ("solid", 2, 4), ("box", 0, 4)]
)
def test_the_shortest_run_coarsens_only_a_sure_organ_below_four_voxels(name, parts, across):
    overrides = PlanOverrides(**Scale(0.5).limits())
    plan = plan_for(organs_with_a_thin_one(parts), overrides=overrides, label_names={4: name})
    assert across <= 7 / plan.spacing[0] < 1.26 * across


def test_any_contrast_gets_a_coarser_grid_for_the_same_work():
    limits = [Scale(16).limits(any_contrast) for any_contrast in (False, True)]
    plans = [plan_for(organs_with_a_thin_one(), overrides=PlanOverrides(**limit)) for limit in limits]
    assert [plan.spacing[0] for plan in plans] == pytest.approx([2 ** (2 / 3), 2 ** (5 / 3)], abs=1e-4)


def test_a_new_plan_pads_with_air_without_a_crop_or_a_context_and_a_stored_one_does_not():
    plan = plan_for([stats()])
    assert plan.pads_with_air and not plan.crop and not plan.context_halvings
    assert not plan_with().pads_with_air
