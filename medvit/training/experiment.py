"""The `experiment` and the `cache` of train.yaml. Making them writes nothing but caches."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from medvit.bundle.request import Request
from medvit.checks.summary import summarize_warnings
from medvit.console import say, warn_all
from medvit.datasets.case import Split
from medvit.device import ranks
from medvit.device.profile import load_profile
from medvit.device.runtime import seed_all
from medvit.device.signals import stopping_at_once
from medvit.errors import MedvitError, raise_problems
from medvit.io.configs import differences, literal, look_up, with_dependencies
from medvit.loading.cache import Cache
from medvit.networks.factory import find_preset
from medvit.networks.matching import Match
from medvit.networks.ops import DEPTHWISE_ROUTE
from medvit.parallel import count_cores
from medvit.planning.inheritance import match_plans
from medvit.planning.plan import Plan
from medvit.runs.continuation import changed_run, check_can_train
from medvit.runs.folder import RunFolder, check_outside, shipped_config
from medvit.runs.lineage import Ancestor, parent_of
from medvit.settings.stages import MACHINE_KEYS, TrainingSettings, plain
from medvit.settings.types import AUTO
from medvit.tasks.task import Task, task_for
from medvit.training.budget import Budget
from medvit.training.cases import TrainingData
from medvit.training.plans import planned_settings
from medvit.training.proposal import propose

WARMUP = 0.05
FIRST_WORKERS = 4  # more follow if training waits for them


@dataclass(frozen=True)
class Experiment:
    """What a run will do. The components of train.yaml take the plan, the split and each `auto` value from it.

    Attributes:
        settings: with every `auto` resolved.
        match: how the channels and outputs correspond to those of the run that `pretrained` names.
        warnings: what was said of the data.
    """

    request: Request[TrainingSettings]
    task: Task
    folder: RunFolder
    data: TrainingData
    plan: Plan
    budget: Budget
    settings: TrainingSettings
    lineage: Sequence[Ancestor]
    match: Match | None
    warnings: Sequence[str]

    @property
    def split(self) -> Split:
        return self.data.split

    @property
    def unlabelled(self) -> list[str]:
        """The ids of the scans without a mask that the run may learn from, in the same order on every machine."""
        return list(self.data.unlabelled.cases)

    @cached_property
    def config(self) -> dict[str, Any]:
        """The config with every `auto` resolved, except those that depend on the machine."""
        resolved = {key: literal(value) for key, value in plain(self.settings).items() if key not in MACHINE_KEYS}
        return self.request.config | resolved

    @cached_property
    def hyperparameters(self) -> dict[str, Any]:
        """All that tells this run from another: its settings, its overridden components and its data."""
        settings = plain(self.settings)
        changes = differences(shipped_config(type(self.task), "train"), self.config)
        overrides = {key: json.dumps(new, default=str) for key, _, new in changes if key.split("::")[0] not in settings}
        return {**settings, **overrides, "processes": ranks.world_size(), "data": self.data.fingerprint[:8]}

    @property
    def max_workers(self) -> int:
        grows = self.request.settings.num_workers == AUTO and self.request.device.type == "cuda"
        return _spare_cores() if grows else 0

    @property
    def batch_is_planned(self) -> bool:
        return "batch_size" not in self.request.choices

    @property
    def has_own_ops(self) -> bool:
        return self.request.has_own_ops(find_preset(self.settings.model, self.task.head))

    @property
    def may_replay(self) -> bool:
        """Whether a GPU may replay passes. Code of the user's own may decide by the values, or change the network."""
        config = self.config
        shipped = shipped_config(type(self.task), "train")
        has_own_loss = config["loss"] == shipped["loss"]
        handlers = look_up(config, "train::handlers") or []
        has_own_handlers = all(str(look_up(handler, "_target_")).startswith("medvit.") for handler in handlers)
        has_own_task = type(self.task).__module__.startswith("medvit.")
        is_own = self.has_own_ops and has_own_loss and has_own_handlers and has_own_task
        return is_own and not self.settings.activation_checkpointing

    @property
    def model_name(self) -> str:
        if self.request.uses_preset:
            return self.settings.model
        network = self.config["network_def"]
        return str(network.get("_target_")).rpartition(".")[2] if isinstance(network, dict) else "custom network"


def prepare_experiment(request: Request[TrainingSettings] | None) -> Experiment:
    """Check the data, plan and budget the run, and refuse a folder that holds another."""
    if request is None:
        raise MedvitError("The bundle's initialize step has not run. Use `python -m monai.bundle run`.")
    asked = request.settings
    task = task_for(asked)
    find_preset(asked.model, task.head)  # refuses a model that cannot do this task
    folder = RunFolder(asked.path("output_dir"))
    check_outside(folder.root, asked.path("dataset_dir"), "output_dir")
    if asked.unlabelled_dir:
        check_outside(folder.root, asked.path("unlabelled_dir"), "output_dir")
    ranks.on_first(lambda: check_can_train(folder, request.changes))
    if profile := load_profile(request.device):
        DEPTHWISE_ROUTE[request.device.type] = profile.depthwise

    with stopping_at_once():
        proposal = ranks.on_first(lambda: propose(request, ranks.world_size()))
    preflight, budget = proposal.preflight, proposal.budget
    raise_problems(preflight.problems, asked.dataset_dir)
    warn_all(summarize_warnings(preflight.warnings))
    assert preflight.data is not None and preflight.plan is not None and budget is not None

    settings = _resolve(request, preflight.plan, budget.decisions.choices)
    match = _match_parent(preflight.plan, asked.pretrained)
    experiment = Experiment(
        request,
        task,
        folder,
        preflight.data,
        preflight.plan,
        budget,
        settings,
        proposal.lineage,
        match,
        preflight.warnings,
    )
    ranks.on_first(lambda: check_folder(experiment))
    seed_all(request.device, settings.seed)  # the network is built next
    return experiment


def check_folder(experiment: Experiment) -> None:
    """Refuse, unless the run folder is free or holds this very run."""
    folder, data = experiment.folder, experiment.data
    changes = changed_run(
        folder,
        experiment.config,
        experiment.plan,
        data.split,
        data.fingerprint,
        ranks.world_size(),
        data.unlabelled.record,
    )
    check_can_train(folder, changes)


def open_cache(experiment: Experiment, preprocessing: Callable) -> Cache:
    """The cache with every case that the run trains or validates on. Those without a mask have only an image."""
    data, settings = experiment.data, experiment.settings
    steps = with_dependencies(experiment.config, ["preprocessing"], stop=["plan", "allow_unlike"])
    recipe = ascii(steps), experiment.plan.preprocessing_key()
    cases = [*(data.cases[name] for name in data.used), *data.unlabelled.cases.values()]
    stats = data.stats | data.unlabelled.stats
    cache = Cache(settings.cache, cases, stats, preprocessing, recipe, settings.cache_gb)
    if experiment.folder.finished:
        return cache
    with stopping_at_once():
        if built := ranks.on_first(cache.build):
            say(f"Prepared {built} of {len(cases)} cases in {settings.cache}.")
        if ranks.rank() > 0:
            cache.build()  # nothing is missing, unless this machine has a disk of its own
    warn_all(summarize_warnings(cache.losses()))
    return cache


def _match_parent(plan: Plan, pretrained: str | None) -> Match | None:
    parent = parent_of(pretrained)
    if parent is None:
        return None
    takes_decoder = parent.task.lends_decoder or parent.plan.task == plan.task
    return replace(match_plans(plan, parent.plan), decoder=takes_decoder)


def _spare_cores() -> int:
    return max(count_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")) - 1, 1)


def _resolve(request: Request[TrainingSettings], plan: Plan, choices: Mapping[str, Any]) -> TrainingSettings:
    """The settings with a value for each `auto`: the plan's, the budget's, or else the preset's."""
    asked = request.settings
    preset = find_preset(choices["model"], task_for(asked).head)
    automatic = {
        "optimizer_type": preset.optimizer_type,
        "learning_rate": preset.learning_rate,
        "weight_decay": preset.weight_decay,
        "warmup": WARMUP,
        "freeze_norms": False,
        **choices,
        "num_workers": min(_spare_cores(), FIRST_WORKERS) if request.device.type == "cuda" else 0,
        "cache_on_device": AUTO if asked.num_workers == AUTO else False,  # or the workers asked for would be idle
    }
    update = {key: value for key, value in automatic.items() if getattr(asked, key) == AUTO}
    settings = asked.model_copy(update=update | planned_settings(plan))
    if settings.max_epochs is None and settings.max_minutes is None:
        raise MedvitError("max_epochs and max_minutes are both null, so training would never end. Set one.")
    if settings.fold == "all" and (settings.final_weights == "best" or settings.patience):
        raise MedvitError("fold: all has no validation cases, which final_weights: best and patience need.")
    if settings.freeze_backbone and settings.pretrained is None:
        raise MedvitError("freeze_backbone would keep random weights. Set pretrained too.")
    if settings.freeze_norms and settings.pretrained is None:
        raise MedvitError("freeze_norms would keep statistics that were never measured. Set pretrained too.")
    return settings
