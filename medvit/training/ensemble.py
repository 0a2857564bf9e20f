"""What a cross-validation makes of its finished folds: one bundle that predicts with all, and their pooled scores."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from medvit.atomic import write_json
from medvit.datasets.case import Split
from medvit.engines.checkpoints import save_tensors
from medvit.errors import naming
from medvit.io.documents import read_json
from medvit.paper.folder import write_paper
from medvit.planning.plan import Plan
from medvit.runs.bundle_files import update_inference, write_bundle
from medvit.runs.card import write_card
from medvit.runs.folder import RunFolder
from medvit.runs.lineage import read_provenance
from medvit.settings.stages import TrainingSettings
from medvit.tasks.results import score_results, write_results
from medvit.tasks.task import Task
from medvit.training.cases import TrainingData
from medvit.training.study import complete_study, count_sides

WITHOUT_LABELS = ("unlabelled_scans", "filled_masks", "spread_scribbles", "cycles")  # in a summary's `training`


def write_ensemble(root: RunFolder, folds: Sequence[RunFolder], model: str) -> None:
    """Write the bundle whose network is the mean of the folds'. They share the first fold's config and plan."""
    first = folds[0]
    plans = [fold.plan for fold in folds]
    plan = plans[0].for_ensemble(plans)
    inference = first.config("inference")
    inference["member_def"] = inference["network_def"]
    inference["network_def"] = {
        "_target_": "medvit.components.Ensemble",
        "network": "@member_def",
        "members": len(folds),
        **plan.averaging,
    }
    if any(member.targets != plan.targets for member in plans):
        inference["network_def"] |= _conversions(plans, plan)
    write_bundle(root, plan, model, inference, first.config("evaluate"))
    write_json(root.provenance, _joint_provenance(folds) | {"plan_digest": root.plan_digest})
    write_json(root.configs / "settings.json", read_json(first.configs / "settings.json") | {"fold": "each"})
    weights: dict[str, torch.Tensor] = {}
    for index, fold in enumerate(folds):
        member = torch.load(fold.weights, map_location="cpu", weights_only=True)
        weights |= {f"members.{index}.{key}": value for key, value in member.items()}
    save_tensors(weights, root.weights)


def _conversions(members: Sequence[Plan], plan: Plan) -> dict[str, list[list[float]]]:
    """What turns each member's standardised outputs into those of the ensemble's plan."""
    pairs = [list(zip(member.targets, plan.targets, strict=True)) for member in members]
    return {
        "scales": [[theirs.std / joint.std for theirs, joint in row] for row in pairs],
        "shifts": [[(theirs.mean - joint.mean) / joint.std for theirs, joint in row] for row in pairs],
    }


def _joint_provenance(folds: Sequence[RunFolder]) -> dict[str, Any]:
    """The ensemble has trained on whatever one of its folds has."""
    provenances = [read_provenance(fold) for fold in folds]
    images = {image for provenance in provenances for image in provenance["training_images"]}
    entries = [entry for provenance in provenances for entry in provenance["sides"]]
    sides = {entry["id"]: entry for entry in sorted(entries, key=lambda entry: entry["side"] == "train")}
    unlabelled = {entry["image"]: entry for provenance in provenances for entry in provenance["unlabelled"] or ()}
    joint = {"training_images": sorted(images), "sides": list(sides.values()), "unlabelled": list(unlabelled.values())}
    return provenances[0] | joint


def pool_scores(
    root: RunFolder,
    named_folds: Mapping[Any, RunFolder],
    task: Task,
    data: TrainingData,
    settings: TrainingSettings,
    staging: Path,
) -> None:
    """Score each case by the one fold that did not train on it. The folds are under their numbers or their groups."""
    folds = list(named_folds.values())
    splits = {name: Split(**read_json(fold.splits)) for name, fold in named_folds.items()}
    fold_of = {case: name for name, split in splits.items() for case in split.val}
    with naming(staging):
        task.pool([fold.eval / "predictions" for fold in folds], staging / "predictions")
    summaries = [read_json(fold.eval / "summary.json") for fold in folds]
    training = _joint_training([summary["training"] for summary in summaries])
    trained = {name for split in splits.values() for name in split.train}
    training["cases"] = len(trained)
    notes = ["Each case is scored by the one fold that did not train on it. The ensemble itself needs a test set."]
    if training["picked_on_validation"]:
        notes.append("The validation cases picked the folds' checkpoints, so their score is optimistic.")
    history = [
        {**entry, "fold": name} for name, fold in named_folds.items() for entry in read_json(fold.eval / "history.json")
    ]

    results = data.results(staging, sorted(fold_of), root.plan, settings.label_grid)
    results.columns = {**results.columns, "fold": fold_of}
    results.training = [case for case in data.cases.values() if case.id in trained]
    # What was said of one fold's scores does not hold for the pool.
    cautions = {line for summary in summaries for line in task.cautions(summary, summary["training"])}
    results.warnings = [line for summary in summaries for line in summary.get("warnings", []) if line not in cautions]
    extra: dict[str, Any] = {"training": training, "folds": [summary[task.headline.key] for summary in summaries]}
    extra["leaked_cases"] = sum(summary.get("leaked_cases", 0) for summary in summaries)
    extra["fold_names"] = list(named_folds)
    rows, scores = score_results(task, results)
    extra |= complete_study(root, task, data, settings, list(splits.values()), rows)
    extra["counts"]["folds"] = {name: count_sides(data, [split], settings)["sides"] for name, split in splits.items()}
    summary = write_results(task, results, (rows, scores), root.root.name, history, notes, **extra)
    update_inference(root, **results.chosen)
    write_card(root, summary)
    write_paper(task, results, root, settings)


def _joint_training(trainings: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Steps and minutes are those of all folds. The other counts are one fold's, as one fold scores each case."""
    without_labels = {key: max(training.get(key, 0) for training in trainings) for key in WITHOUT_LABELS}
    return {
        **{key: count for key, count in without_labels.items() if count},
        "model": trainings[0]["model"],
        "parameters": trainings[0]["parameters"],
        "steps": sum(training["steps"] for training in trainings),
        "minutes": sum(training["minutes"] for training in trainings),
        "weights": f"an ensemble of {len(trainings)} folds",
        "picked_on_validation": any(training["picked_on_validation"] for training in trainings),
    }
