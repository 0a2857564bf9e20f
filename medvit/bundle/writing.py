"""The files that make a run folder a bundle."""

import importlib.metadata
import platform
import shlex
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import torch

import medvit
from medvit.atomic import write_json, write_text
from medvit.bundle.experiment import Experiment
from medvit.bundle.files import ROOT, bundle_configs
from medvit.bundle.run_folder import RunFolder, split_record
from medvit.bundle.syntax import LIVE, with_dependencies, write_config
from medvit.data.documents import read_json, read_text, read_yaml
from medvit.data.plan import Plan
from medvit.engines import ranks
from medvit.errors import MedvitError

PACKAGES = ("torch", "monai", "numpy", "scipy", "nibabel", "pytorch-ignite", "scikit-learn", "einops", "pydantic")


def versions() -> dict[str, str]:
    found = {name: importlib.metadata.version(name) for name in PACKAGES}
    return {"medvit": medvit.__version__, "python": platform.python_version(), **found}


def inference_config(experiment: Experiment) -> dict[str, Any]:
    """The shipped inference.yaml with this run's network, preprocessing and inferer, and all that they refer to."""
    plan = experiment.plan
    sizes = {"in_channels": plan.in_channels, "num_classes": plan.num_classes, "strides": list(map(list, plan.strides))}
    own = ["network_def", "preprocessing", "inferer", "imports"]
    taken = with_dependencies(experiment.config | sizes, own, stop=["plan", "device", "bundle_root", "precision"])
    if needs := {"experiment", "train", "validate", "cache", "network"} & set(taken):
        raise MedvitError(
            f"network_def, preprocessing or inferer refers to @{min(needs)}, which prediction lacks. "
            "Refer to settings, @plan, @in_channels or @num_classes."
        )
    config = read_yaml(bundle_configs(plan.task) / "inference.yaml") | taken
    return config | ({"precision": "fp32"} if experiment.request.settings.precision == "fp32" else {})


def metadata(plan: Plan, model: str) -> dict[str, Any]:
    def names(texts: Any) -> dict[str, str]:
        # MONAI parses metadata as config, and a leading space keeps a name from being read as code.
        return {str(i): f" {text}" if text.startswith(LIVE) else text for i, text in enumerate(texts)}

    content, found = read_json(bundle_configs(plan.task) / "metadata.json"), versions()
    content |= {
        "monai_version": found["monai"],
        "pytorch_version": found["torch"].split("+")[0],
        "numpy_version": found["numpy"],
        "required_packages_version": {"medvit": found["medvit"]},
        "name": f"medvit {model} {plan.task}",
    }
    formats, is_ct = content["network_data_format"], plan.channels[0].normalization == "ct"
    formats["inputs"]["image"] |= {
        "format": "hounsfield" if is_ct else "magnitude",
        "modality": "CT" if is_ct else "n/a",
        "num_channels": plan.in_channels,
        "spatial_shape": list(plan.roi_size),
        "channel_def": names(channel.name for channel in plan.channels),
    }
    formats["outputs"]["pred"] |= {
        "num_channels": plan.num_classes,
        "spatial_shape": list(plan.roi_size) if plan.segments else [],
        "channel_def": names(plan.regions or plan.classes),
    }
    return content


def write_bundle(
    folder: RunFolder, plan: Plan, model: str, inference: Mapping[str, Any], evaluate: Mapping[str, Any]
) -> None:
    """All that prediction needs but the weights."""
    write_json(folder.configs / "plan.json", plan.model_dump(mode="json"))
    write_json(folder.configs / "metadata.json", metadata(plan, model))
    write_config(folder.configs / "inference.yaml", inference)
    write_config(folder.configs / "evaluate.yaml", evaluate)
    write_text(folder.configs / "logging.conf", read_text(bundle_configs(plan.task) / "logging.conf"))
    write_text(folder.root / "LICENSE", read_text(ROOT / "LICENSE"))


def write_run(experiment: Experiment) -> None:
    """A run that continues keeps its bundle, and gains only this start and the settings that may change."""
    folder, plan, device = experiment.folder, experiment.plan, experiment.request.device
    if not folder.has_progress:
        evaluate = read_yaml(bundle_configs(plan.task) / "evaluate.yaml")
        if plan.segments:
            evaluate["surface_tolerance_mm"] = experiment.settings.surface_tolerance_mm
        write_bundle(folder, plan, experiment.model_name, inference_config(experiment), evaluate)
        write_config(folder.choices, experiment.request.choices)
        write_json(folder.configs / "settings.json", experiment.hyperparameters)
        write_json(folder.configs / "splits.json", split_record(experiment.split))
    earlier = read_json(folder.provenance)["starts"] if folder.provenance.exists() else []
    start = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": shlex.join(sys.orig_argv),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"cpu ({platform.machine()})",
        "precision": experiment.settings.precision,
        "reasons": experiment.budget.reasons,
        "versions": versions(),
    }
    provenance = {
        "seed": experiment.settings.seed,
        "processes": ranks.world_size(),
        "data_fingerprint": experiment.fingerprint,
        "plan_digest": folder.plan_digest,
        "starts": [*earlier, start],
        "training_images": sorted({experiment.facts[name].image_digest for name in experiment.split.train}),
    }
    write_json(folder.provenance, provenance)
    write_config(folder.configs / "train.yaml", experiment.config)


def update_inference(folder: RunFolder, **changes: Any) -> None:
    write_config(folder.configs / "inference.yaml", read_yaml(folder.configs / "inference.yaml") | changes)
