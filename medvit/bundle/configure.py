"""The bundles' `initialize` step: checks the config of the running workflow, before any work."""

import copy
import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic

import torch
from fire.parser import DefaultParseValue
from monai.bundle import ConfigParser, ConfigWorkflow

from medvit.bundle.arguments import split_settings, under_stock_command
from medvit.bundle.continuation import changed_choices, choices_in
from medvit.bundle.exits import install_hook
from medvit.bundle.files import bundle_configs
from medvit.bundle.run_folder import FREE_KEYS, RunFolder
from medvit.bundle.settings import AUTO, STAGES, TEXT_KEYS, Kind, blank_problems, check_settings, plain
from medvit.bundle.syntax import LIVE, as_meant, literal, references
from medvit.data.documents import read_yaml
from medvit.engines import ranks
from medvit.engines.runtime import choose_device, choose_precision
from medvit.errors import MedvitError, raise_problems, suggest

MONAI_KEYS = ("_meta_", "imports", "finalize", "save_execute_config")
RESOLVED = "$@experiment.settings."


@dataclass(frozen=True)
class Request(Generic[Kind]):
    """The checked settings, with each `auto` still open, and the whole config that they came with.

    Attributes:
        choices: what the user has overridden in train.yaml.
        changes: how those disagree with the run that `output_dir` already holds.
        follows: the run whose stored config and plan have taken the place of today's.
    """

    settings: Kind
    config: dict[str, Any]
    device: torch.device
    choices: dict[str, Any] = field(default_factory=dict)
    changes: Sequence[str] = ()
    follows: RunFolder | None = None

    @property
    def uses_preset(self) -> bool:
        """Whether `model` names the network, and not a `network_def` of the user's own."""
        return "medvit.networks.create_model" in str(self.config["network_def"])


def configure(bundle: str, stage: str) -> None:
    """Refuse unknown keys and bad values, and put the checked values back for the components to use."""
    install_hook()
    workflow = _running_workflow()
    config = workflow.parser.get()
    if under_stock_command():
        _restore_typed_paths(config)
    shipped = _read_stage(bundle_configs(bundle), stage)
    if stage != "train":
        _adopt_run(config, workflow.config_root_path, stage, shipped)
    raise_problems(blank_problems(STAGES[stage], config, shipped), "the settings")
    request = _settle(workflow, config, bundle, stage, shipped)
    if stage != "train":
        return
    request = replace(request, choices=choices_in(request.config, shipped))
    folder = None if request.settings.output_dir is None else RunFolder(request.settings.path("output_dir"))
    if folder is None or not ranks.on_first(lambda: folder.has_progress):
        workflow.parser.update({"request": request})
    elif changes := changed_choices(folder, request.config, request.choices):
        workflow.parser.update({"request": replace(request, changes=changes)})
    else:
        follow_run(workflow, request, folder)


def follow_run(workflow: ConfigWorkflow, request: Request, folder: RunFolder, own: Sequence[str] = ()) -> None:
    """Put a run's stored config in place of the workflow's, but for the keys that may change and those in `own`."""
    config = read_yaml(folder.configs / "train.yaml") | {key: request.config[key] for key in (*FREE_KEYS, *own)}
    config["_meta_"], task = workflow.parser.get().get("_meta_", {}), request.settings.task
    stored = _settle(workflow, config, task, "train", _read_stage(bundle_configs(task), "train"))
    workflow.parser.update({"request": replace(stored, choices=request.choices, follows=folder)})


def _settle(
    workflow: ConfigWorkflow, config: dict[str, Any], bundle: str, stage: str, shipped: Mapping[str, Any]
) -> Request:
    parser, kind = workflow.parser, STAGES[stage]
    for key, value in shipped.items():
        config.setdefault(key, copy.deepcopy(value))
    parser.set({key: value if key in (*TEXT_KEYS, "_meta_") else as_meant(value) for key, value in config.items()})

    own = [workflow.init_id, workflow.run_id, workflow.final_id, *MONAI_KEYS]
    values = {key: _value(parser, key) for key in kind.model_fields if key in shipped}
    settings = check_settings(kind, values, _unknown_keys(parser.get(), shipped, own))
    if settings.task != bundle:
        raise MedvitError(f"task is {settings.task}, and this is the {bundle} bundle. Use bundles/{settings.task}.")
    device = choose_device(settings.device)
    ranks.join(device)
    install_hook()  # joining wraps the hook in one that prefixes every line

    checked = {key: literal(value) for key, value in plain(settings).items()}
    saved = {key: value for key, value in parser.get().items() if key != "_meta_"} | checked | {"request": None}
    if stage == "train":
        checked |= {key: RESOLVED + key for key, value in checked.items() if value == AUTO}
    checked["device"] = device
    if stage != "train":
        checked["precision"] = choose_precision(settings.precision, device, training=False)
    request = Request(settings, copy.deepcopy(saved), device)
    parser.update({**checked, "request": request})
    return request


def _running_workflow() -> ConfigWorkflow:
    """MONAI hands `initialize` nothing, and only the workflow has seen every override."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(workflow := frame.f_locals.get("self"), ConfigWorkflow):
            return workflow
        frame = frame.f_back
    raise MedvitError("This config must run in MONAI's ConfigWorkflow, as `python -m monai.bundle run` does.")


def _restore_typed_paths(config: dict[str, Any]) -> None:
    """The stock command reads each value as Python, so `run #1` arrives as `run`, and `2024.10` as 2024.1."""
    for key, typed in split_settings(sys.argv[1:])[1].items():
        if key not in TEXT_KEYS or not isinstance(typed, str) or typed.startswith((*LIVE, "'", '"')):
            continue
        if config.get(key) is not None and config[key] == DefaultParseValue(typed):
            config[key] = literal(typed)


def _read_stage(folder: Path, stage: str) -> dict[str, Any]:
    names = ["inference", "evaluate"] if stage == "evaluate" else [stage]
    return {key: value for name in names for key, value in read_yaml(folder / f"{name}.yaml").items()}


def _adopt_run(config: dict[str, Any], folder: Path, stage: str, shipped: Mapping[str, Any]) -> None:
    """Take the trained model's part of the config from the run, unless the user has overridden it."""
    if "train" in config and (folder / "train.yaml").is_file():
        # MONAI's habit is to list train.yaml before evaluate.yaml.
        later = read_yaml(folder / f"{stage}.yaml")
        for key, value in read_yaml(folder / "train.yaml").items():
            if key in config and key not in later and config[key] == value:
                del config[key]
    if config.get("bundle_root", ".") == "." and (folder / "plan.json").is_file():
        config["bundle_root"] = literal(str(folder.absolute().parent))
    root = _value(ConfigParser({"bundle_root": config.get("bundle_root", ".")}), "bundle_root")
    run = Path(str(root)).expanduser() / "configs"
    if not (run / "plan.json").is_file():
        return
    from_template = folder.resolve() != run.resolve() and not (folder / "plan.json").is_file()
    typed = split_settings(sys.argv[1:])[1] if under_stock_command() else {}
    for key, value in _read_stage(run, stage).items():
        untouched = from_template and key not in typed and key in shipped and config.get(key) == shipped[key]
        if key not in config or untouched:
            config[key] = value


def _value(parser: ConfigParser, key: str) -> Any:
    value = parser.get()[key]
    if value == RESOLVED + key:  # initialised before
        return AUTO
    if isinstance(value, str) and value.startswith(LIVE):
        try:
            return parser.get_parsed_content(key)
        except (ValueError, RuntimeError, KeyError, SyntaxError):
            raise MedvitError(
                f"{key}: MONAI reads {value!r} as code, and it fails. Start a path with ./ to keep it as text."
            ) from None
    # MONAI has already turned each # into ::.
    return value.replace("::", "#") if key in TEXT_KEYS and isinstance(value, str) else value


def _unknown_keys(config: Mapping[str, Any], shipped: Mapping[str, Any], own: list[str]) -> list[str]:
    """A key is known if the bundle has it, or if something refers to it."""

    def ids(config: Mapping[str, Any]) -> list[str]:
        groups = [group for group in ("train", "validate") if isinstance(config.get(group), dict)]
        return [*map(str, config), *(f"{group}::{key}" for group in groups for key in config[group])]

    used = references(dict(config))
    known = {*ids(shipped), *own, *used, *(name.split("::")[0] for name in used)}
    return [f"{key} is not a setting. {suggest(key, ids(shipped))}" for key in ids(config) if key not in known]
