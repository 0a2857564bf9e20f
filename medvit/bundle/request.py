"""What a bundle's `initialize` step hands to the components: the user's checked request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from medvit.networks.factory import backbone_type
from medvit.networks.presets import Preset
from medvit.runs.folder import RunFolder
from medvit.settings.stages import Settings

StageSettings = TypeVar("StageSettings", bound=Settings, covariant=True)


@dataclass(frozen=True)
class Request(Generic[StageSettings]):
    """The checked settings, with each `auto` still open, and the whole config that they came with.

    Attributes:
        choices: what the user has overridden in train.yaml.
        changes: how those disagree with the run that `output_dir` already holds.
        follows: the run whose stored config and plan have taken the place of today's.
        inherited: what `config` has taken from the run that `pretrained` names.
        times_steps: whether the budget times the device. It need not where all that follows from that is set.
        is_fold: whether the run is one of a cross-validation's, whose ensemble scores any test cases.
    """

    settings: StageSettings
    config: dict[str, Any]
    device: torch.device
    choices: dict[str, Any] = field(default_factory=dict)
    changes: Sequence[str] = ()
    follows: RunFolder | None = None
    inherited: Mapping[str, Any] = field(default_factory=dict)
    times_steps: bool = True
    is_fold: bool = False

    @property
    def uses_preset(self) -> bool:
        """Whether `model` names the network, and not a `network_def` of the user's own."""
        return "medvit.components.create_model" in str(self.config["network_def"])

    def has_own_ops(self, preset: Preset) -> bool:
        """Whether the network is this preset's, and consists of medvit's own layers."""
        return self.uses_preset and backbone_type(preset).own_ops
