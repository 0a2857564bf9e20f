"""Checking a data set against the settings, and splitting and planning it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from medvit.bundle.run_folder import check_outside
from medvit.bundle.settings import AUTO, TrainSettings
from medvit.data.case import Manifest, Split
from medvit.data.checks import (
    channel_problems,
    continuous_labels,
    label_problems,
    leaks,
    undeclared_labels,
    unmixed_labels,
    unpaintable_regions,
)
from medvit.data.manifests import read_manifest
from medvit.data.oddities import odd_cases
from medvit.data.plan import Plan, load_plan
from medvit.data.planner import Wishes, make_plan
from medvit.data.sides import uneven_sides
from medvit.data.splits import make_split
from medvit.data.survey import Facts, survey
from medvit.errors import MedvitError
from medvit.networks.factory import find_preset, size_multiple

PLAN_KEYS = ("roi_size", "spacing", "normalization", "mirror_axes")


@dataclass(frozen=True)
class Findings:
    """A data set after every check. Where there are problems, `split` and `plan` may be missing."""

    manifest: Manifest
    facts: dict[str, Facts]
    split: Split | None
    plan: Plan | None
    problems: list[str]
    warnings: list[str]


def examine(settings: TrainSettings, later_folds: Iterable[int] = ()) -> Findings:
    """The checks that `medvit inspect` shows and that training insists on. Later folds are checked for leaks."""
    given = load_plan(settings.plan_file) if settings.plan_file else None
    manifest = read_manifest(settings.path("dataset_dir"), settings.task, (given and given.named_values) or None)
    if settings.ignore_label is not None:
        manifest = replace(manifest, ignore_label=settings.ignore_label)
    if settings.regions:
        regions = {name: tuple(values) for name, values in settings.regions.items()}
        manifest = replace(manifest, regions=regions, region_values=())
    check_outside(settings.cache, settings.path("dataset_dir"), "cache_dir")
    facts, problems = survey(manifest.cases, settings.cache, settings.label_grid, manifest.ignore_label)
    channels = given.in_channels if given else len(manifest.modalities)
    problems = [*manifest.problems, *problems, *channel_problems(facts, channels)]
    warnings = list(manifest.warnings)
    if given is None:
        problems += undeclared_labels(manifest, facts)
        warnings += unmixed_labels(manifest, facts)
    warnings += [f"{name}: {warning}" for name, case in facts.items() for warning in case.warnings]
    split = plan = None
    try:
        split = make_split(manifest, settings.fold, settings.num_folds, settings.patient_regex)
        later = [make_split(manifest, fold, settings.num_folds, settings.patient_regex) for fold in later_folds]
        (warnings if settings.allow_duplicates else problems).extend(leaks(facts, split, *later))
        if given is not None:
            problems += _disagreements(given, settings) or label_problems(manifest.cases, facts, given)
            plan = given
        elif not problems:
            plan = _plan(settings, manifest, split, facts)
    except MedvitError as error:
        problems.append(str(error))
    # A continuous column is the cause of whatever else went wrong with its classes.
    continuous = continuous_labels(manifest)
    (problems if problems else warnings)[:0] = continuous
    warnings += odd_cases(facts, manifest.label_names, None if problems else plan)
    if split is not None and not continuous:
        warnings += uneven_sides(manifest, facts, split)
    warnings += unpaintable_regions(plan) if plan else []
    if plan is not None and plan.crop:
        warnings += [
            f"{name}: {case.outside_body:,} labelled voxels lie in the air around the body, where nothing is learnt or "
            "predicted. Check its mask, or set crop: false."
            for name, case in facts.items()
            if case.outside_body
        ]
    return Findings(manifest, facts, split, plan, problems, warnings)


def replan(settings: TrainSettings, findings: Findings, scan_voxels: float) -> Findings:
    """The findings with a plan for a budget that affords so many voxels in a scan."""
    assert findings.split is not None
    return replace(findings, plan=_plan(settings, findings.manifest, findings.split, findings.facts, scan_voxels))


def _plan(
    settings: TrainSettings, manifest: Manifest, split: Split, facts: dict[str, Facts], scan_voxels: float = math.inf
) -> Plan:
    crop = None if settings.crop == AUTO else settings.crop
    return make_plan(manifest, split, facts, replace(_wishes(settings), crop=crop, scan_voxels=scan_voxels))


def _wishes(settings: TrainSettings) -> Wishes:
    fixed = {key: getattr(settings, key) for key in PLAN_KEYS if getattr(settings, key) != AUTO}
    preset = find_preset(settings.model, settings.task)
    return Wishes(
        **fixed,
        positive_class=settings.positive_class,
        size_multiple=lambda longest: size_multiple(settings.model, settings.task, settings.model_args, longest),
        follows_strides=preset.family != "monai" and "patch_size" not in settings.model_args,
    )


def planned_settings(plan: Plan) -> dict[str, Any]:
    """The settings that a plan decides."""
    values = {key: getattr(plan, key) for key in PLAN_KEYS if key != "normalization"}
    values |= {"crop": plan.crop} if plan.segments else {}
    return {**values, "normalization": [channel.normalization for channel in plan.channels]}


def _disagreements(plan: Plan, settings: TrainSettings) -> list[str]:
    if plan.task != settings.task:
        return [f"{settings.plan_file} is a plan for {plan.task}, and the task is {settings.task}."]
    regions = {name: list(values) for name, values in plan.regions.items()}
    positive_class = plan.classes[1] if len(plan.classes) == 2 else None
    labels = {"ignore_label": plan.ignore_label, "regions": regions, "positive_class": positive_class}
    unplanned = [
        f"{key} is {given}, and {settings.plan_file} has {value}. Make the plan again with medvit inspect --{key}."
        for key, value in labels.items()
        if (given := getattr(settings, key)) not in (None, {}, value)
    ]
    return unplanned + [
        f"{key} is {getattr(settings, key)}, and {settings.plan_file} has {value}. Edit the plan, or set {key}: auto."
        for key, value in planned_settings(plan).items()
        if getattr(settings, key) not in (AUTO, value, value[:1] if key != "crop" and len(set(value)) == 1 else value)
    ]
