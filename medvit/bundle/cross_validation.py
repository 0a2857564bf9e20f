"""`medvit cv`: a run for each fold, their pooled scores, and a bundle that predicts with all of them."""

import gc
import shutil
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from medvit.atomic import write_json
from medvit.bundle.card import write_card
from medvit.bundle.commands import Experiments, open_training, plain_errors
from medvit.bundle.configure import follow_run
from medvit.bundle.examination import examine
from medvit.bundle.experiment import Experiment
from medvit.bundle.run_folder import RunFolder
from medvit.bundle.scoring import Scoring
from medvit.bundle.settings import AUTO
from medvit.bundle.training import describe_result, staged_eval
from medvit.bundle.writing import update_inference, write_bundle
from medvit.console import say
from medvit.data.documents import read_json, read_yaml
from medvit.data.manifests import read_manifest
from medvit.data.splits import count_folds
from medvit.data.tables import read_own_table, write_table
from medvit.engines import ranks
from medvit.engines.checkpoints import save_tensors
from medvit.engines.signals import stopping_at_once
from medvit.errors import MedvitError, naming, raise_problems
from medvit.metrics.cautions import is_of_scores
from medvit.metrics.headlines import HEADLINES


def cross_validate(experiments: Experiments, settings: Mapping[str, Any]) -> Path:
    """The folds share the first fold's config and plan, so one network and one preprocessing serve the ensemble."""
    with stopping_at_once(), plain_errors():
        asked = open_training(experiments, settings).parser["request"].settings
        if "fold" in settings:
            raise MedvitError("medvit cv trains every fold. Leave fold out, or use medvit train.")
        root = RunFolder(asked.path("output_dir"))
        root.check_is_ours()
        if (root.configs / "train.yaml").exists():
            raise MedvitError(f"output_dir: {root.root} holds a single run. Choose a new folder.")
        count = count_folds(read_manifest(asked.path("dataset_dir"), asked.task), asked.num_folds)
        if count < 2:
            raise MedvitError(f"{asked.dataset_dir} fixes one training and validation split. Use medvit train.")
        folds = [RunFolder(root.root / f"fold_{fold}") for fold in range(count)]
        if root.finished and (missing := [fold.root.name for fold in folds if not fold.finished]):
            raise MedvitError(
                f"{root.root} holds a finished ensemble, but no finished {missing[0]}. Choose a new output_dir, or "
                f"delete {root.eval} to train what is missing and replace the ensemble."
            )
        findings = ranks.on_first(lambda: examine(asked.model_copy(update={"fold": 0}), range(1, count)))
        raise_problems(findings.problems, asked.dataset_dir)
        for fold, folder in enumerate(folds):
            say(f"Fold {fold} ({fold + 1} of {count})")
            own = {"fold": fold, "output_dir": folder.root, "plan_file": folds[0].configs / "plan.json"}
            if fold == 0:
                del own["plan_file"]
            if asked.largest_component == AUTO:
                own["largest_component"] = False  # decided once, on the pooled cases
            workflow = open_training(experiments, {**settings, **own})
            request = workflow.parser["request"]
            if fold > 0 and not ranks.on_first(partial(getattr, folder, "has_progress")):
                follow_run(workflow, request, folds[0], ["fold"])
            gc.collect()  # the last fold's network and optimiser are in reference cycles
            workflow.run()
        if not ranks.on_first(lambda: root.finished):
            experiment = workflow.parser.get_parsed_content("experiment")
            with root.claimed(), staged_eval(root) as staging:
                ranks.on_first(lambda: _write_ensemble(root, folds, experiment.model_name))
                ranks.on_first(lambda: _pool(root, folds, experiment, staging, asked.largest_component == AUTO))
    say(f"Finished all {count} folds. {describe_result(root)}")
    return root.root


def _write_ensemble(root: RunFolder, folds: Sequence[RunFolder], model: str) -> None:
    first, plan = folds[0], folds[0].plan
    provenances = [read_json(fold.provenance) for fold in folds]
    images = sorted({image for provenance in provenances for image in provenance["training_images"]})
    write_json(root.provenance, {**provenances[0], "training_images": images})
    inference = read_yaml(first.configs / "inference.yaml")
    inference["member_def"] = inference["network_def"]
    inference["network_def"] = {
        "_target_": "medvit.networks.Ensemble",
        "network": "@member_def",
        "members": len(folds),
        "sigmoid": bool(plan.regions),
    }
    write_bundle(root, plan, model, inference, read_yaml(first.configs / "evaluate.yaml"))
    write_json(root.configs / "settings.json", read_json(first.configs / "settings.json") | {"fold": "each"})
    members = [torch.load(fold.weights, map_location="cpu", weights_only=True) for fold in folds]
    weights = {f"members.{i}.{key}": value for i, member in enumerate(members) for key, value in member.items()}
    save_tensors(weights, root.weights)


def _pool(root: RunFolder, folds: Sequence[RunFolder], experiment: Experiment, staging: Path, filters: bool) -> None:
    """Score each case by the one fold that did not train on it."""
    fold_of = {name: i for i, fold in enumerate(folds) for name in read_json(fold.configs / "splits.json")["val"]}
    for fold in folds:
        with naming(staging):
            shutil.copytree(fold.eval / "predictions", staging / "predictions", dirs_exist_ok=True)
    if not experiment.plan.segments:
        rows = [row for fold in folds for row in read_own_table(fold.eval / "predictions" / "predictions.csv")]
        write_table(staging / "predictions" / "predictions.csv", sorted(rows, key=lambda row: row["case"]))
    summaries = [read_json(fold.eval / "summary.json") for fold in folds]
    trainings = [summary["training"] for summary in summaries]
    training = {
        "model": trainings[0]["model"],
        "cases": len({name for fold in folds for name in read_json(fold.configs / "splits.json")["train"]}),
        **{key: sum(each[key] for each in trainings) for key in ("parameters", "steps", "minutes")},
        "weights": f"an ensemble of {len(folds)} folds",
        "picked_on_validation": any(each["picked_on_validation"] for each in trainings),
    }
    notes = ["Each case is scored by the one fold that did not train on it. The ensemble itself needs a test set."]
    if training["picked_on_validation"]:
        notes.append("The validation cases picked the folds' checkpoints, so their score is optimistic.")
    history = [{**entry, "fold": i} for i, fold in enumerate(folds) for entry in read_json(fold.eval / "history.json")]
    settings, key = experiment.settings, HEADLINES[experiment.plan.task].key
    scoring = Scoring(
        staging,
        [experiment.cases[name] for name in sorted(fold_of)],
        experiment.plan,
        settings.label_grid,
        settings.surface_tolerance_mm,
        choose_filter=filters,
        columns={"patient": experiment.patients, "fold": fold_of},
        several_parts=experiment.several_parts,
        warnings=[line for summary in summaries for line in summary.get("warnings", []) if not is_of_scores(line)],
    )
    summary = scoring.write(root.root.name, history, notes, training=training, folds=[s[key] for s in summaries])
    if scoring.filtered:
        update_inference(root, largest_component=scoring.filtered)
    write_card(root, summary)
