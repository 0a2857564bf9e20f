"""Fitting the model, the patches and the batch to the minutes and the device."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from medvit.bundle.request import Request
from medvit.console import times
from medvit.device.profile import BUSY_VOXELS, load_profile
from medvit.device.runtime import blaming, choose_precision, explain_out_of_memory
from medvit.device.speed import Speed, measure_speed, total_memory
from medvit.engines.trainer import MEMORY_ADVICE
from medvit.errors import MedvitError
from medvit.io.configs import look_up, references
from medvit.networks.backbone import BACKBONES
from medvit.networks.factory import backbone_type, create_model, find_preset, size_multiple
from medvit.networks.grids import Size, product
from medvit.networks.presets import USUAL_MODEL, Preset
from medvit.optimization.schedule import PatchStage
from medvit.planning.plan import Plan
from medvit.runs.folder import shipped_config
from medvit.settings.stages import TrainingSettings
from medvit.settings.types import AUTO
from medvit.tasks.task import task_for
from medvit.training import growth
from medvit.training.decisions import Decisions

DEFAULT_EPOCHS = 100
GPU_STEPS_PER_CASE = 400  # of patches, without a budget
GPU_STEPS = (20_000, 250_000)
MAX_STEPS_PER_EPOCH = 250
# Each model, and the most full-size steps of USUAL_MODEL that a budget holds where that one scores higher.
QUICK_MODELS = {"iformer_nano": 35, "iformer_micro": growth.ENOUGH_STEPS}
FEW_STEPS = 200
SAMPLE_PATH = ("train::dataset", "train::dataloader", "train::augmentation", "train::inferer")
MEMORY_SHARE = 0.5  # for what the backward pass keeps


@dataclass(frozen=True)
class Budget:
    """What `auto` comes to for a plan, a device and the minutes or epochs.

    Attributes:
        speed: of the chosen model. None where the run is too short to need it, or the network is the user's own.
        steps: about how many there will be, where that is known.
        is_timed: whether the minutes run out before the steps. If not, no choice depends on a clock.
    """

    decisions: Decisions
    sample_size: Size
    speed: Speed | None
    steps: float
    is_timed: bool


def as_setting(stages: Sequence[PatchStage]) -> list[dict[str, Any]]:
    return [{**vars(stage), "size": list(stage.size)} for stage in stages]


class Fitter:
    """The sizes that the data and the settings fix, and a method for each choice that follows from them.

    Args:
        cases: the number of training cases.
        speeds: keeps each model's measured speed for a later fitter.
    """

    def __init__(
        self, request: Request[TrainingSettings], plan: Plan, cases: int, processes: int, speeds: dict[str, Speed]
    ) -> None:
        self.request = request
        self.asked = request.settings
        self.plan = plan
        self.processes = processes
        self.speeds = speeds
        self.task = task_for(self.asked)
        self.profile = load_profile(request.device)
        self.on_gpu = request.device.type != "cpu"
        self.seconds = 60 * (self.asked.max_minutes or math.inf)
        self.sampling = self.task.sampling(plan, cases, self._free_size_multiple())
        self.size = self.sampling.size

        self.busy_voxels = 0
        if self.on_gpu:
            self.busy_voxels = self.profile.busy_voxels if self.profile else BUSY_VOXELS
        self.batch_size = self._asked_or("batch_size", self.task.batch_size(math.prod(self.size), self.busy_voxels))
        one_pass = math.ceil(cases / (self.batch_size * self.asked.accumulation_steps * processes))
        per_epoch = min(max(one_pass, self.task.fewest_steps), MAX_STEPS_PER_EPOCH)
        epochs = DEFAULT_EPOCHS
        is_open = self.asked.max_epochs == self.asked.iterations_per_epoch == AUTO and not self.asked.max_minutes
        if is_open and self.on_gpu and self.task.trains_on_patches:
            per_epoch = MAX_STEPS_PER_EPOCH
            epochs = min(max(GPU_STEPS_PER_CASE * cases, GPU_STEPS[0]), GPU_STEPS[1]) // per_epoch
        self.max_epochs = self._asked_or("max_epochs", None if self.asked.max_minutes else epochs)
        self.per_epoch = self._asked_or("iterations_per_epoch", per_epoch)
        self.max_steps = (self.max_epochs or math.inf) * self.per_epoch

    def fit(self) -> Budget:
        self._check_stages()
        decided = self._without_timing()
        speed = None
        is_timed = False
        if self._times_steps():
            is_timed = self._full_steps(decided.choices["model"]) < self.max_steps
            if is_timed and self.task.trains_on_patches:
                decided += self._choose_model()
                decided += self._choose_stages(decided.choices["model"])
            speed = self._speed(decided.choices["model"])
            decided += self._fit_memory(speed, decided.choices["batch_size"])
        decided += self._follow_profile(decided.choices)
        steps = min(self.max_steps, self._timed_steps(speed, decided.choices)) if speed else self.max_steps
        return Budget(decided, self.size, speed, steps, is_timed)

    def _without_timing(self) -> Decisions:
        model = USUAL_MODEL if self._is_bound_to_usual_model else self.sampling.choices.get("model", USUAL_MODEL)
        choices = {
            **self.sampling.choices,
            "model": self._asked_or("model", model),
            "batch_size": self.batch_size,
            "patch_stages": [],
            "max_epochs": self.max_epochs,
            "iterations_per_epoch": self.per_epoch,
        }
        return Decisions(choices, self.sampling.reasons)

    def _times_steps(self) -> bool:
        request = self.request
        return request.uses_preset and request.times_steps and not request.follows and self.max_steps > FEW_STEPS

    def _choose_model(self) -> Decisions:
        if self.asked.model != AUTO or self._is_bound_to_usual_model:
            return Decisions()
        steps = self._full_steps(USUAL_MODEL)
        model = next((name for name, most in QUICK_MODELS.items() if steps < most), USUAL_MODEL)
        reason = f"model: {model}, as the budget holds about {steps:,.0f} full steps of {USUAL_MODEL} here."
        return Decisions({"model": model}, [reason])

    def _choose_stages(self, model: str) -> Decisions:
        if self.asked.patch_stages != AUTO:
            return Decisions()
        roi_size = self.plan.roi_size
        steps = self._full_steps(model)
        stages = []
        if self.asked.roi_size == AUTO and self._can_grow(model):
            rungs = growth.ladder(self.plan, self._stage_multiple(model), self._asked_or("batch_size", None))
            full = PatchStage(roi_size, self.batch_size, 1)
            stages = growth.fit_stages(rungs, full, self._speed(model), self.seconds, self.asked.accumulation_steps)
        if stages:
            choices: dict[str, Any] = {"patch_stages": as_setting(stages)}
            if math.prod(roi_size) > math.prod(growth.LADDER[-1].size):
                choices["batch_size"] = self._asked_or("batch_size", 1)
            sizes = ", ".join(f"{times(stage.size)} until {stage.until:.0%}" for stage in stages)
            reason = (
                f"patch_stages: {sizes}, then {times(roi_size)}, as only about {steps:,.0f} steps of that size fit."
            )
            return Decisions(choices, [reason])
        if steps < FEW_STEPS and math.prod(roi_size) > math.prod(growth.LADDER[1].size):
            warning = (
                f"Only about {steps:,.0f} steps of {times(roi_size)} fit into max_minutes, which "
                "may leave classes unlearnt. Give more minutes, or leave roi_size and model at auto."
            )
            return Decisions(warnings=[warning])
        return Decisions()

    def _fit_memory(self, speed: Speed, batch_size: int) -> Decisions:
        sample_bytes = speed.bytes_per_voxel * math.prod(self.size)
        memory = total_memory(self.request.device)
        most = max(int(MEMORY_SHARE * memory / sample_bytes), 1)
        if self.asked.batch_size != AUTO or most >= batch_size or self.asked.activation_checkpointing:
            return Decisions()
        reason = f"batch_size: {most}, as a sample takes {sample_bytes / 1e9:.1f} of {memory / 1e9:.0f} GB."
        return Decisions({"batch_size": most}, [reason])

    def _follow_profile(self, choices: Mapping[str, Any]) -> Decisions:
        """`precision` and `compile`, as `medvit doctor` timed them if it has."""
        chosen: dict[str, Any] = {"precision": self._precision(choices["model"]), "compile": False}
        if self.profile is None:
            return Decisions(chosen)
        if self._has_own_ops(choices["model"]):
            stages = self._asked_or("patch_stages", choices["patch_stages"])
            samples = self.max_steps * choices["batch_size"] * self.asked.accumulation_steps
            graphs = len(stages) + 2 if stages else 1  # fixing the norms' statistics makes one more
            chosen["compile"] = self.profile.compile_for(self.seconds, samples * math.prod(self.size), graphs)
        listed = [f"{key}: {str(value).lower()}" for key, value in chosen.items() if getattr(self.asked, key) == AUTO]
        listed.append(f"{self.profile.depthwise} depthwise convolutions")
        return Decisions(chosen, [f"{', '.join(listed)}, as medvit doctor timed this device."])

    def _timed_steps(self, speed: Speed, choices: Mapping[str, Any]) -> float:
        """How many steps fit into the minutes, over all patch stages."""
        last = {"size": self.size, "batch_size": choices["batch_size"], "until": 1}
        steps = start = 0.0
        for stage in (*self._asked_or("patch_stages", choices["patch_stages"]), last):
            seconds = growth.step_seconds(speed, stage["size"], stage["batch_size"], self.asked.accumulation_steps)
            steps += (stage["until"] - start) / seconds
            start = stage["until"]
        return steps * self.seconds

    def _full_steps(self, model: str) -> float:
        """How many steps of the full size fit into the minutes."""
        speed = self._speed(model)
        return self.seconds / growth.step_seconds(speed, self.size, self.batch_size, self.asked.accumulation_steps)

    def _speed(self, model: str) -> Speed:
        if model not in self.speeds:
            self.speeds[model] = self._measure(model)
        return self.speeds[model]

    def _measure(self, model: str) -> Speed:
        plan = self.plan
        preset = self._preset(model)
        batches = []
        if self.task.trains_on_patches and not preset.fixed_size:
            stages = growth.ladder(plan, self._stage_multiple(model), None)
            batches = [(stage.batch_size, stage.size) for stage in stages]
        batches += [(1, self.size), (self.batch_size, self.size)]
        by_voxels = {count * math.prod(size): (count, plan.in_channels, *size) for count, size in batches}
        return self._time(model, [by_voxels[voxels] for voxels in sorted(by_voxels)])

    def _time(self, model: str, shapes: Sequence[Sequence[int]]) -> Speed:
        plan = self.plan
        sizes = plan.in_channels, plan.num_classes, plan.roi_size, plan.strides
        network = create_model(model, self.task.head, *sizes, self.asked.model_args, plan.context_args)
        optimizer_type = self._asked_or("optimizer_type", self._preset(model).optimizer_type)
        batch = torch.empty(shapes[0], device="meta")
        with explain_out_of_memory(MEMORY_ADVICE), blaming(model, "model_args and roi_size", batch):
            return measure_speed(network, shapes, self.request.device, self._precision(model), optimizer_type)

    def _precision(self, model: str) -> str:
        best = self.profile.precision if self.profile else choose_precision(AUTO, self.request.device, training=True)
        # On a CPU, torch's bf16 convolutions give wrong gradients on thin grids. Only medvit's own layers avoid them.
        return self._asked_or("precision", best if self.on_gpu or self._has_own_ops(model) else "fp32")

    def _check_stages(self) -> None:
        if not self.asked.patch_stages or self.asked.patch_stages == AUTO:
            return
        if "patch_stages" not in references(self.request.config):
            raise MedvitError(
                "patch_stages is set, and train::dataloader does not take it. Add stages: '@patch_stages'."
            )
        model = self._asked_or("model", USUAL_MODEL)
        if self.request.uses_preset and self._preset(model).fixed_size:
            raise MedvitError(f"{model} takes only one size. Set patch_stages: [].")

    def _can_grow(self, model: str) -> bool:
        """Whether patches may be smaller than `roi_size`, on which a component of the user's own may count."""
        takes_stages = "patch_stages" in references(self.request.config)
        return takes_stages and self._is_shipped(*SAMPLE_PATH) and not self._preset(model).fixed_size

    def _free_size_multiple(self) -> Size | None:
        """The network's step in size, if samples may have any such size."""
        model = self._asked_or("model", USUAL_MODEL)
        preset = self._preset(model)
        is_flexible = self.request.uses_preset and preset.family in BACKBONES and not preset.fixed_size
        if not (is_flexible and self._is_shipped("network_def", "loss", *SAMPLE_PATH)):
            return None
        return size_multiple(model, self.task.head, self.asked.model_args, max(self.plan.roi_size))

    def _stage_multiple(self, model: str) -> Size:
        """What each axis of a smaller patch must be a multiple of."""
        preset = self._preset(model)
        args = self.asked.model_args
        multiple = size_multiple(model, self.task.head, args)
        if preset.family != "monai" and not backbone_type(preset).follows_strides(args):
            return multiple
        halvings = int(math.log2(max(multiple)))
        if preset.family == "monai":  # a list of theirs has an entry for each level
            halvings = max([len(value) - 1 for value in args.values() if isinstance(value, list)], default=halvings)
        return product(self.plan.strides[:halvings], 3)

    def _is_shipped(self, *ids: str) -> bool:
        """Whether these are the bundle's classes, given the same sizes, and no transform counts on `roi_size`."""

        def outline(config: Mapping[str, Any], name: str) -> object:
            sizes = {key for key in references(look_up(config, name)) if key.endswith("_size")}
            return look_up(config, f"{name}::_target_"), sizes - {"batch_size", "roi_size"}

        config = self.request.config
        shipped = shipped_config(type(self.task), "train")
        same = all(outline(config, name) == outline(shipped, name) for name in ids)
        return same and "roi_size" not in references(look_up(config, "train::preprocessing"))

    @property
    def _is_bound_to_usual_model(self) -> bool:
        """Arguments and weights without a model's name are meant for the usual one."""
        return bool(self.asked.model_args or self.asked.pretrained)

    def _has_own_ops(self, model: str) -> bool:
        return self.request.has_own_ops(self._preset(model))

    def _preset(self, model: str) -> Preset:
        return find_preset(model, self.task.head)

    def _asked_or(self, key: str, automatic: Any) -> Any:
        asked = getattr(self.asked, key)
        return automatic if asked == AUTO else asked
