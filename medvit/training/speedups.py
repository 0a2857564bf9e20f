"""The route of depthwise convolutions, and whether to compile: chosen once for a run on a GPU, and stored with it.

`medvit doctor` may have timed the GPU. If not, a run that is long enough to repay it times its own network and batch.
"""

import math
from typing import Any

import torch

from medvit.atomic import write_json
from medvit.console import say
from medvit.device import ranks
from medvit.device.profile import compiling_repays, load_profile, name_of
from medvit.device.trials import MAX_COMPILED_ERROR, MIN_GAIN, Workload, quickest, time_compiling, time_depthwise
from medvit.engines.trainer import Trainer
from medvit.io.documents import read_json
from medvit.networks.ops import DEPTHWISE_ROUTE
from medvit.settings.types import AUTO
from medvit.training.experiment import Experiment

# The routes take about 30 steps to time, and some seconds in which cuDNN chooses its kernels.
MIN_STEPS = 1000
MIN_SECONDS = 180
# A trial of compiling may take this share of the run. With less than the least, it would not finish.
COMPILE_SHARE = 0.05
MIN_COMPILE_SECONDS = 90
MAX_COMPILE_SECONDS = 600

Speedups = dict[str, Any]  # `depthwise`, `compile`, and the `timings` that they follow from


def apply_speedups(experiment: Experiment, trainer: Trainer) -> None:
    """Set the route and the trainer's `compile`, alike on every rank. A `compile` that the user has set stays."""
    if experiment.request.device.type != "cuda":
        return
    speedups = ranks.on_first(lambda: _recall_or_choose(experiment))
    DEPTHWISE_ROUTE["cuda"] = speedups["depthwise"]
    if experiment.request.settings.compile == AUTO:
        trainer.compile = speedups["compile"]


def _recall_or_choose(experiment: Experiment) -> Speedups:
    """What the resumed run or the first fold chose on this kind of GPU, or else a new choice."""
    follows = experiment.request.follows
    by_device = read_json(follows.speedups) if follows and follows.speedups.exists() else {}
    name = name_of(experiment.request.device)
    if name not in by_device:
        by_device[name] = _choose(experiment)
    write_json(experiment.folder.speedups, by_device)
    return by_device[name]


def _choose(experiment: Experiment) -> Speedups:
    settings = experiment.settings
    device = experiment.request.device
    profile = load_profile(device)
    speedups: Speedups = {"depthwise": profile.depthwise if profile else "plain", "compile": settings.compile}
    steps = (settings.max_epochs or math.inf) * settings.iterations_per_epoch
    seconds = 60 * (settings.max_minutes or math.inf)
    if profile or steps < MIN_STEPS or seconds < MIN_SECONDS or not experiment.has_own_ops:
        return speedups

    say("Timing a few steps on this GPU, to find the quickest settings.")
    by_route = time_depthwise(device, settings.precision, _workload(experiment))
    torch.cuda.empty_cache()  # for the process that compiles
    if not by_route:
        return speedups  # the trainer makes room for the batch, or explains what is wrong
    route = quickest(by_route, speedups["depthwise"])
    speedups["depthwise"] = route
    speedups["timings"] = {"depthwise": by_route}
    if experiment.request.settings.compile == AUTO:
        run_seconds = min(seconds, steps * settings.accumulation_steps * by_route[route])
        speedups["compile"], speedups["timings"]["compile"] = _try_compiling(experiment, route, run_seconds)
    say(f"  compile: {str(speedups['compile']).lower()}, with {route} depthwise convolutions.")
    return speedups


def _try_compiling(experiment: Experiment, route: str, run_seconds: float) -> tuple[bool | str, dict[str, Any]]:
    """The value for `compile`, and the trial's result."""
    settings = experiment.settings
    limit = min(COMPILE_SHARE * run_seconds, MAX_COMPILE_SECONDS)
    if limit < MIN_COMPILE_SECONDS:
        return False, {"failure": "The run is too short to repay it."}
    say(f"Trying torch.compile, for up to {limit:.0f} s. Setting compile skips this.")
    mode = "graphs" if ranks.world_size() == settings.accumulation_steps == 1 else True
    trial = time_compiling(limit, experiment.request.device, settings.precision, route, _workload(experiment), mode)
    if "failure" in trial or trial["error"] > MAX_COMPILED_ERROR or trial["speedup"] < MIN_GAIN:
        return False, trial
    graphs = len(settings.patch_stages) + 2 if settings.patch_stages else 1  # fixing the norms makes one more
    repays = compiling_repays(run_seconds, trial["speedup"], graphs * trial["start_up_seconds"])
    return mode if repays else False, trial


def _workload(experiment: Experiment) -> Workload:
    settings = experiment.settings
    plan = experiment.plan
    network = {
        "name": settings.model,
        "task": experiment.task.head,
        "in_channels": plan.in_channels,
        "num_classes": plan.num_classes,
        "img_size": plan.roi_size,
        "halvings": plan.strides,
        "model_args": settings.model_args,
    }
    shape = (settings.batch_size, plan.in_channels, *experiment.budget.sample_size)
    return Workload(network, shape, settings.optimizer_type)
