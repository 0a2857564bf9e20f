"""All that medvit decides for a request: the checked data, their plan, and the budget. `medvit inspect` shows it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from medvit.bundle.request import Request
from medvit.console import times
from medvit.device.speed import Speed
from medvit.errors import MedvitError
from medvit.networks.factory import find_preset
from medvit.planning.context import median_shape
from medvit.planning.inheritance import match_plans
from medvit.planning.plan import Plan
from medvit.planning.planner import ROI_LENGTH
from medvit.runs.lineage import Ancestor, ancestors_from, lineage_of, parent_of
from medvit.settings.stages import TrainingSettings
from medvit.settings.types import AUTO
from medvit.tasks.task import task_for
from medvit.training.budget import Budget, Fitter
from medvit.training.cases import TrainingData
from medvit.training.context_budget import ContextFitter
from medvit.training.decisions import Decisions
from medvit.training.exposure import choose_augmentation
from medvit.training.finetuning import choose_pace, describe_inheritance
from medvit.training.plans import describe_flips, make_plan
from medvit.training.preflight import Preflight, examine
from medvit.training.scaling import Scale
from medvit.training.splitting import History

SCANS_PER_BUDGET = 100  # training should see as many voxels as this many scans hold
MIN_SCAN_VOXELS = 128**3  # a budget affords scans of this size, however short it is
# Small patches that lie inside a large structure never show its edge. So training should see as many voxels as this
# many cubes hold that are as thick as the thinnest structure.
STRUCTURES_PER_BUDGET = 80_000
MIN_STRUCTURE_VOXELS = 8
MIN_CONTEXT_SCAN_VOXELS = 64**3  # a smaller scan fits into a patch
NO_CONTEXT = (
    "context: true needs a vit or iformer model, and medvit's own train::dataset, train::augmentation and "
    "train::inferer, with no train::preprocessing. Set context: auto."
)


@dataclass(frozen=True)
class Proposal:
    """The preflight, with its plan fitted to the budget. There is no budget where the data have problems."""

    preflight: Preflight
    budget: Budget | None
    lineage: Sequence[Ancestor]


def propose(request: Request[TrainingSettings], processes: int = 1) -> Proposal:
    asked = request.settings
    if request.follows is not None and asked.plan_file is None:
        asked = asked.model_copy(update={"plan_file": str(request.follows.plan_file)})
    history = _history(request)
    preflight = examine(asked, history)
    data, plan = preflight.data, preflight.plan
    if preflight.problems or data is None or plan is None:
        return Proposal(preflight, None, history.lineage)

    finest = plan
    speeds: dict[str, Speed] = {}
    context_reasons: list[str] = []
    if _wants_context(asked, data, plan):
        fitter = ContextFitter(request, plan, len(data.split.train), processes, speeds)
        plan, context_reasons = _try_context(asked, data, fitter)
    plan, budget = _fit(request, asked, data, plan, processes, speeds)
    reasons = []
    if plan.spacing != finest.spacing:
        reasons.append(
            f"spacing: {times(plan.spacing)} mm, as the budget is too short for scans "
            f"of {times(finest.spacing)} mm. The thinnest structure is still over two voxels across."
        )
    if request.uses_preset:
        reasons += context_reasons
    reasons += _plan_reasons(plan, asked)
    decisions = _from_parent(request, data, plan, budget) + Decisions(reasons=data.manifest.notes)
    decisions += (
        budget.decisions + choose_augmentation(asked, data, plan, budget, processes) + Decisions(reasons=reasons)
    )
    return Proposal(replace(preflight, plan=plan), replace(budget, decisions=decisions), history.lineage)


def _try_context(asked: TrainingSettings, data: TrainingData, fitter: ContextFitter) -> tuple[Plan, list[str]]:
    """A plan with a context, or else the fitter's plan and the reason."""
    if not fitter.can_read_context:
        if getattr(asked, "context", AUTO) is True:
            raise MedvitError(NO_CONTEXT)
        return fitter.plan, ["context: false, as your own sampling, transforms or inferer have none."]
    plan = _plan_with_context(asked, data, fitter.scale)
    if _asks_for_context(asked) or _exceeds_a_patch(data, plan):
        return plan, []
    return fitter.plan, ["context: false, as a patch holds a scan at this budget."]


def _fit(
    request: Request[TrainingSettings],
    asked: TrainingSettings,
    data: TrainingData,
    plan: Plan,
    processes: int,
    speeds: dict[str, Speed],
) -> tuple[Plan, Budget]:
    """The plan that the compute affords, and its budget."""
    sizes = len(data.split.train), processes, speeds
    if plan.context_halvings:
        return plan, ContextFitter(request, plan, *sizes).fit()
    budget = Fitter(request, plan, *sizes).fit()
    affordable_plan = _plan_within_budget(asked, data, budget, processes)
    if affordable_plan is None or affordable_plan == plan:
        return plan, budget
    return affordable_plan, Fitter(request, affordable_plan, *sizes).fit()


def _history(request: Request[TrainingSettings]) -> History:
    follows = request.follows
    if follows is None:
        return History(ancestors_from(request.settings.pretrained), is_fold=request.is_fold)
    is_resumed = follows.root == request.settings.path("output_dir")
    return History(lineage_of(follows), follows, is_resumed, request.is_fold)


def _training_shape(data: TrainingData, plan: Plan) -> np.ndarray:
    return median_shape([data.stats[name] for name in data.split.train], plan.spacing, plan.crop)


def _exceeds_a_patch(data: TrainingData, plan: Plan) -> bool:
    shape = _training_shape(data, plan)
    return bool(shape.max() > ROI_LENGTH and shape.prod() > MIN_CONTEXT_SCAN_VOXELS)


def _asks_for_context(asked: TrainingSettings) -> bool | None:
    """Whether the user, a parent or the model asks for a context. None if they leave it to the scans' size."""
    if (context := getattr(asked, "context", AUTO)) != AUTO:
        return bool(context)
    if parent := parent_of(asked.pretrained):
        return bool(parent.plan.context_halvings)
    if asked.model != AUTO:
        return find_preset(asked.model, task_for(asked).head).for_context
    is_open = asked.roi_size == asked.patch_stages == AUTO and not (asked.model_args or asked.pretrained)
    return None if is_open else False


def _wants_context(asked: TrainingSettings, data: TrainingData, plan: Plan) -> bool:
    """Whether a context is asked for, or the scans are large at the plan's spacing."""
    if not task_for(asked).reads_context or asked.plan_file:
        return False
    is_asked = _asks_for_context(asked)
    return _exceeds_a_patch(data, plan) if is_asked is None else is_asked


def _plan_with_context(asked: TrainingSettings, data: TrainingData, scale: Scale) -> Plan:
    model = scale.model if asked.model == AUTO else asked.model
    limits = scale.limits(any_contrast=asked.augmentation == "any_contrast")
    return make_plan(asked.model_copy(update={"model": model}), data, **limits)


def _plan_within_budget(asked: TrainingSettings, data: TrainingData, budget: Budget, processes: int) -> Plan | None:
    """A plan whose spacing the minutes afford. None where the spacing is not the budget's to choose."""
    is_open = task_for(asked).trains_on_patches and asked.spacing == AUTO and not asked.plan_file
    if not (is_open and budget.is_timed and budget.speed and asked.max_minutes):
        return None
    passes = 60 * asked.max_minutes / budget.speed.pass_seconds(MIN_SCAN_VOXELS)
    voxels = passes * MIN_SCAN_VOXELS * processes
    limits = {"scan_voxels": max(voxels / SCANS_PER_BUDGET, MIN_SCAN_VOXELS)}
    if budget.decisions.choices["patch_stages"] and asked.patch_stages == AUTO:
        limits["structure_voxels"] = max((voxels / STRUCTURES_PER_BUDGET) ** (1 / 3), MIN_STRUCTURE_VOXELS)
    return make_plan(asked, data, **limits)


def _from_parent(request: Request[TrainingSettings], data: TrainingData, plan: Plan, budget: Budget) -> Decisions:
    asked = request.settings
    parent = None if request.follows else parent_of(asked.pretrained)
    if parent is None:
        return Decisions()
    spacings = [data.stats[name].spacing for name in data.split.train]
    preset = find_preset(budget.decisions.choices["model"], task_for(asked).head)
    pace = choose_pace(asked, match_plans(plan, parent.plan).knows_task, preset.learning_rate, budget.steps)
    return describe_inheritance(asked, request.inherited, plan, parent, spacings) + pace


def _plan_reasons(plan: Plan, asked: TrainingSettings) -> list[str]:
    reasons = describe_flips(plan, asked)
    if plan.crop and getattr(asked, "crop", None) == AUTO:
        reasons.append("crop: true, as much of each scan is air around the body, and no training label lies there.")
    if plan.mirror_pairs:
        names = dict(zip(plan.label_values, plan.classes, strict=True))
        pairs = ", ".join(f"{names[left]} with {names[right]}" for left, right in plan.mirror_pairs[:3])
        more = " and more" if len(plan.mirror_pairs) > 3 else ""
        reasons.append(f"mirror_axes: a left-right mirror swaps {pairs}{more}.")
    return reasons
