"""A methods section from a run's records. What they do not show, or what the user has replaced, is not claimed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import medvit
from medvit.console import times
from medvit.metrics.intervals import RESAMPLES
from medvit.networks.presets import PRESETS
from medvit.paper.tables import SIDE_NAMES
from medvit.paper.text import Paragraph, Sentence, join_words, plural
from medvit.planning.plan import Channel, Plan
from medvit.planning.planner import THICK
from medvit.tasks.task import Task

# By a preset's family, or by its name.
_ARCHITECTURES = {
    "iformer": ("a 3D adaptation of the Inception Transformer", "si2022inception"),
    "vit": ("a 3D adaptation of the Vision Transformer", "dosovitskiy2021vit"),
    "unetr": ("MONAI's UNETR", "hatamizadeh2022unetr"),
    "swinunetr": ("MONAI's Swin UNETR", "hatamizadeh2022swin"),
}
_OPTIMISERS = {
    "adamw": ("AdamW", ["loshchilov2019adamw"]),
    "muon": ("Muon for the hidden weight matrices and AdamW for the rest", ["jordan2024muon", "loshchilov2019adamw"]),
}
_AXES = ("left-right", "anterior-posterior", "inferior-superior")
# The ids in a training config that each kind of claim rests on.
_COMPONENTS = {
    "preprocessing": ("preprocessing",),
    "network": ("network_def", "network"),
    "loss": ("loss",),
    "optimiser": ("optimizer", "train::trainer"),
    "sampling": ("train::dataset", "train::dataloader"),
    "augmentation": ("train::augmentation", "train::preprocessing"),
    "inference": ("inferer",),
}


@dataclass(frozen=True)
class RunRecord:
    """What a run has stored of its training. An export may lack any of the mappings.

    Attributes:
        settings: its settings.json, which also lists the components that were replaced.
        training: that entry of its own summary.
        start: the last start in its provenance.
        parent: the first of its ancestors.
        members: the number of networks in it.
        applied: the settings with which it predicted the scored cases.
    """

    plan: Plan
    settings: Mapping[str, Any]
    training: Mapping[str, Any]
    start: Mapping[str, Any]
    parent: Mapping[str, Any]
    members: int
    applied: Mapping[str, Any]

    def is_stock(self, part: str) -> bool:
        """Whether this one of `_COMPONENTS` is known to be as medvit ships it."""
        for name in _COMPONENTS[part]:
            for key in self.settings:
                if f"{key}::".startswith(f"{name}::") or name.startswith(f"{key}::"):
                    return False
        return bool(self.settings)


def methods(task: Task, plan: Plan, summary: Mapping[str, Any], run: RunRecord | None) -> list[Paragraph]:
    """The paragraphs on the data, the model and its training if there is a `run`, and the scores."""
    model = [] if run is None else [*_preprocessing(task, run), *_network(run), *_training(task, run)]
    prediction = [] if run is None else list(_prediction(task, summary, run))
    return [list(_data(summary, run)), model, [*prediction, *_scores(task, plan, summary), _software(run)]]


def _counted(numbers: Mapping[str, int], knows_patients: bool) -> str:
    text = plural(numbers["scans"], "scan")
    if numbers["cases"] != numbers["scans"]:
        text = f"{plural(numbers['cases'], 'case')} in {text}"
    return f"{text} of {plural(numbers['patients'], 'patient')}" if knows_patients else text


def _data(summary: Mapping[str, Any], run: RunRecord | None) -> Iterator[Sentence]:
    counts = summary.get("counts") or {}
    sides = {side: numbers for side, numbers in counts.get("sides", {}).items() if numbers["cases"]}
    # Where no patient has two scans, medvit may only have assumed that.
    by_patient = any(numbers["patients"] < numbers["cases"] for numbers in sides.values())
    split = "split by patient" if by_patient and not summary.get("leaked_cases") else "split"
    if "folds" in summary and "val" in sides:
        folds = f"{len(summary['folds'])} folds"
        if run and run.settings.get("num_folds") == "groups":
            folds += ", one for each group"
        yield Sentence(f"For cross-validation, {_counted(sides['val'], by_patient)} were {split} into {folds}")
        yield Sentence("Each case was predicted by the network of the fold that held it out")
        if "test" in sides:
            yield Sentence(f"A further {_counted(sides['test'], by_patient)} were held out for testing")
    elif "train" in sides:
        parts = [f"{_counted(numbers, by_patient)} for {SIDE_NAMES[side].lower()}" for side, numbers in sides.items()]
        yield Sentence(f"The data were {split} into {join_words(parts)}")
        yield Sentence("The scores are those of the validation cases")
    else:
        scored = _counted(sides["scored"], by_patient) if "scored" in sides else plural(summary["cases"], "case")
        yield Sentence(f"Predictions were scored on {scored}")
        if run and run.training:
            yield Sentence(f"The model had been trained on {plural(run.training['cases'], 'case')}")
    if unlabelled := run and run.training.get("unlabelled_scans"):
        text = f"Training also used {plural(unlabelled, 'scan')} without a mask"
        if "val" in sides or "test" in sides:
            text += ", none of them known to be of a patient on whom the network was scored"
        yield Sentence(text)
    if left_out := [f"{_counted(entry, False)} ({entry['reason']})" for entry in counts.get("left_out", ())]:
        yield Sentence(f"The scores leave out {join_words(left_out)}")
    if seen := summary.get("leaked_cases") or summary.get("trained_on_cases"):
        yield Sentence(
            f"The model had learnt from {seen} of the scored cases or their patients, which inflates the scores"
        )
    if missing := summary.get("missing_predictions"):
        yield Sentence(f"{plural(missing, 'case')} had no prediction, and counted as missed")


def _normalization(channel: Channel) -> str:
    scaling = f"standardised with a mean of {channel.mean:g} and a standard deviation of {channel.std:g}"
    if channel.compresses_bone:
        scaling = f"transformed to asinh((HU - 40) / 100), and {scaling}"
    if channel.clip:
        return f"clipped to the range from {channel.clip[0]:g} to {channel.clip[1]:g} and {scaling}"
    if channel.normalization == "body":
        return f"divided by the trimmed mean of each scan's tissue and {scaling}"
    if channel.normalization == "uptake":
        level = "each scan's activity-weighted geometric mean"
        return f"divided by {level}, transformed to asinh(x / 3) / asinh(1 / 3), and {scaling}"
    if channel.normalization == "quantile":
        return f"mapped to their quantiles within each scan's tissue and {scaling}"
    if channel.normalization == "suv":
        return f"transformed to log(1 + SUV) and {scaling}"
    return "standardised within each scan" if channel.normalization == "zscore" else "left unscaled"


def _preprocessing(task: Task, run: RunRecord) -> Iterator[Sentence]:
    plan = run.plan
    if not run.is_stock("preprocessing"):
        return
    steps = ["reoriented to RAS"] if plan.oriented else []
    if plan.crop:
        steps.append("cropped to the body")
    if plan.mask_column:
        steps.append("cropped to the region of interest")
    steps.append(f"resampled to {times(plan.spacing)} mm")
    if not task.trains_on_patches:
        steps.append(f"fitted into {times(plan.roi_size)} voxels")
    yield Sentence(f"Scans were {join_words(steps)}")
    for channel in plan.channels:
        subject = f"The intensities of {channel.name}" if len(plan.channels) > 1 else "Intensities"
        yield Sentence(f"{subject} were {_normalization(channel)}")


def _network(run: RunRecord) -> Iterator[Sentence]:
    settings = run.settings
    details = [f"{run.training['parameters']:,} parameters"] if run.training else []
    name = settings.get("model")
    if name in PRESETS and run.is_stock("network"):
        details.insert(0, f"preset {name} with changed arguments" if settings.get("model_args") else f"preset {name}")
        text, *cites = _ARCHITECTURES.get(name) or _ARCHITECTURES.get(PRESETS[name].family) or (name,)
        yield Sentence(f"The network was {text} ({', '.join(details)})", cites)
    elif details:
        yield Sentence(f"The network had {details[0]}")
    if run.plan.context_halvings and run.is_stock("network"):
        pooled_mm = [mm * step for mm, step in zip(run.plan.spacing, run.plan.context_stride, strict=True)]
        yield Sentence(
            f"The transformer read a window of {times(run.plan.roi_size)} voxels, pooled to {times(pooled_mm)} mm, and "
            "a convolutional encoder and decoder added the detail. The loss was also applied to both at a coarser scale"
        )
    if parent := run.parent:
        origin = f"a model that had been trained for {parent['task']}" if "task" in parent else parent.get("name")
        frozen = ", and the backbone was frozen" if settings.get("freeze_backbone") else ""
        yield Sentence(f"Training started from the weights of {origin or 'a pretrained model'}{frozen}")


def _training(task: Task, run: RunRecord) -> Iterator[Sentence]:
    settings, training = run.settings, run.training
    if not settings:
        return
    if training:
        effort = f"{plural(training['steps'], 'step')} and {training['minutes']:.1f} minutes"
        device = f" on {run.start['device']}" if run.start else ""
        yield Sentence(f"Training took {effort}{' over all folds' if run.members > 1 else ''}{device}")
    if run.is_stock("sampling"):
        yield from _sampling(task, run)
    if training.get("spread_scribbles"):
        yield Sentence("Scribbles were spread to the voxels that were clearly nearest to them in path and intensity")
    if cycles := training.get("cycles"):
        yield Sentence(
            f"The budget was split into {cycles} cycles. The shares of the budget that are given here are those "
            "of each cycle, and only the first had a warm-up"
        )
    if training.get("unlabelled_scans") or training.get("filled_masks"):
        yield Sentence(
            "Between cycles the model, calibrated to the sizes of the drawn structures, labelled what had no label, "
            "and training then also drew from the confident and plausible ones among those masks"
        )
    if task.loss_name and run.is_stock("loss"):
        smoothing = settings.get("label_smoothing")
        yield Sentence(f"The loss was {task.loss_name}{f' with label smoothing of {smoothing:g}' if smoothing else ''}")
    if settings.get("optimizer_type") in _OPTIMISERS and run.is_stock("optimiser"):
        name, cites = _OPTIMISERS[settings["optimizer_type"]]
        yield Sentence(f"The optimiser was {name}, with a weight decay of {settings['weight_decay']:g}", cites)
        warmup = f" after a linear warm-up over {settings['warmup']:.0%} of the budget" if settings["warmup"] else ""
        decay = "linearly" if settings.get("decay") == "linear" else "along a cosine"
        yield Sentence(f"The learning rate peaked at {settings['learning_rate']:.3g}{warmup}, and then fell {decay}")
        if settings.get("layer_decay", 1) != 1:
            yield Sentence(
                f"Each block of the backbone learnt at {settings['layer_decay']:g} times the next one's rate"
            )
        if settings.get("ema_decay"):
            yield Sentence(f"The weights were averaged exponentially, with a decay of {settings['ema_decay']:g}")
    if run.is_stock("augmentation"):
        yield _augmentation(task, run)
    if training.get("picked_on_validation"):
        yield Sentence("The validation cases decided which checkpoint was kept, or when training stopped")
    elif training:
        yield Sentence("The last checkpoint was kept")
    if replaced := [part for part in _COMPONENTS if not run.is_stock(part)]:
        yield Sentence(f"[To be described, as the run's train.yaml replaces medvit's own: the {join_words(replaced)}]")


def _sampling(task: Task, run: RunRecord) -> Iterator[Sentence]:
    settings = run.settings
    repeats = settings["accumulation_steps"] * settings.get("processes", 1)
    size = settings.get("window_size") or (run.plan.roi_size if task.trains_on_patches else None)
    samples = f"patches of {times(size)} voxels" if size else "regions" if run.plan.mask_column else "whole scans"
    text = f"Each step took a batch of {settings['batch_size'] * repeats} ({samples})"
    stages = [
        f"{stage['batch_size'] * repeats} patches of {times(stage['size'])} until {stage['until']:.0%}"
        for stage in settings.get("patch_stages") or ()
    ]
    if stages and settings["patch_stages"][-1]["until"] == 1:
        text = f"Each step took {join_words(stages)} of the budget"
    elif stages:
        text += f", after {join_words(stages)} of the budget"
    yield Sentence(text)
    if settings.get("balance_classes"):
        yield Sentence("All classes were drawn equally often")


def _mirrors(plan: Plan) -> str:
    axes = [_AXES[axis] if plan.oriented else "xyz"[axis] for axis in plan.mirror_axes]
    return f"the {join_words(axes)} {'axes' if len(axes) > 1 else 'axis'}"


def _augmentation(task: Task, run: RunRecord) -> Sentence:
    from medvit.transforms.variation import strength_of  # it brings torch, which scores without a run do not need

    level = run.settings["augmentation"]
    changes = []
    if strength := strength_of(level):
        is_thick = max(run.plan.spacing) > THICK * min(run.plan.spacing)
        degrees = strength.slice_degrees if is_thick and strength.slice_degrees else strength.degrees
        changes.append(f"rotation by up to {degrees:.3g} degrees{' within the slices' if is_thick else ''}")
        changes += ["zoom", "shifts"] if task.is_zoomed else ["shifts"]
        changes.append("changes of gain, offset, gamma and noise")
        if strength.blur_chance:
            changes.append("blur, and where they apply, thicker slices and bias fields")
        if strength.remap_chance:
            changes.append("random non-linear intensity maps")
    if strength and run.plan.mirror_axes:
        changes.insert(0, f"mirroring along {_mirrors(run.plan)}")
    if run.settings.get("mixup"):
        changes.append(f"mixup (alpha {run.settings['mixup']:g})")
    return Sentence(f"Augmentation consisted of {'; '.join(changes)}" if changes else "No augmentation was used")


def _prediction(task: Task, summary: Mapping[str, Any], run: RunRecord) -> Iterator[Sentence]:
    if run.members > 1 and "folds" not in summary:
        yield Sentence(f"The predictions of the {run.members} networks of a cross-validation were averaged")
    if not run.is_stock("inference"):
        return
    if task.trains_on_patches and "overlap" in run.applied:
        yield Sentence(f"Scans were predicted in sliding windows that overlapped by {run.applied['overlap']:.0%}")
    if run.applied.get("tta") and run.plan.mirror_axes:
        yield Sentence(f"Predictions were averaged over mirror images along {_mirrors(run.plan)}")


def _scores(task: Task, plan: Plan, summary: Mapping[str, Any]) -> Iterator[Sentence]:
    for text in task.describe_scoring(summary, plan):
        yield Sentence(text, ["bland1986agreement"] if "Bland-Altman" in text else ())
    if summary.get(f"{task.headline.key}_interval"):
        sides = (summary.get("counts") or {}).get("sides", {})
        scored = sides.get("scored") or sides.get("val")
        units = "patients" if scored and scored["patients"] < scored["cases"] else "cases"
        yield Sentence(
            f"95% confidence intervals are percentile intervals from {RESAMPLES:,} bootstrap resamples of the {units}, "
            "widened where there were few; they leave out the variation between training runs",
            ["efron1993bootstrap"],
        )
    if groups := summary.get("groups"):
        column = "" if summary["grouped_by"] == "group" else f", by {summary['grouped_by']}"
        yield Sentence(f"Scores are also given for {plural(len(groups), 'group')}{column}")
    if baseline := summary.get("baseline"):
        yield Sentence(
            f"The network was compared with a regularised linear model of {join_words(baseline['columns'])}, and with "
            "both together; nothing was fitted on a case that it scored"
        )


def _software(run: RunRecord | None) -> Sentence:
    if not (run and run.start):
        return Sentence(f"Scores were computed with medvit {medvit.__version__}", ["medvit"])
    versions = run.start["versions"]
    used = f"medvit {versions['medvit']}, MONAI {versions['monai']} and PyTorch {versions['torch'].partition('+')[0]}"
    return Sentence(f"The model was trained with {used}", ["medvit", "cardoso2022monai", "paszke2019pytorch"])
