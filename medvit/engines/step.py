"""What passes between the trainer and a task within a step."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from medvit.errors import MedvitError
from medvit.networks.context import Context

PARTIAL_LABELS = "missing_structures: unlabelled works only with medvit's own segmentation loss and augmentation."


class Samples(NamedTuple):
    """All that a pass reads, augmented and on the device.

    Attributes:
        unknown: for each sample, the structures that its mask says nothing about.
        context_image, corners: the samples' `Context`. Without them, a network takes each sample for its own.
        context_label: the context's masks. Other labels have no coarse form.
    """

    image: Tensor
    label: Tensor
    unknown: Tensor | None = None
    context_image: Tensor | None = None
    corners: Tensor | None = None
    context_label: Tensor | None = None

    @property
    def context(self) -> Context | None:
        return None if self.context_image is None or self.corners is None else Context(self.context_image, self.corners)

    def chunk(self, count: int) -> list["Samples"]:
        parts = len(self.image.chunk(count))
        columns = [[None] * parts if tensor is None else tensor.chunk(count) for tensor in self]
        return [Samples._make(part) for part in zip(*columns, strict=True)]


class StepOutput(dict):
    """A step's output. Logits that the loss did without are made when a handler asks for them."""

    logits: Callable[[], Tensor]

    def __missing__(self, key: str) -> Tensor:
        if key != "pred":
            raise KeyError(key)
        return self.setdefault(key, self.logits())


class Loss(nn.Module):
    """A loss with hooks that the trainer calls. Any other callable serves as a loss too."""

    compiles = True  # along with the network
    takes_any_voxels = False  # whether a sample of the voxels serves as well as all

    def follow(self, progress: float) -> None:
        """Called before each step, with the share of the budget that is spent."""

    def leave_out(self, unknown: Tensor) -> None:
        """Called before a pass if masks are partial, with the structures that each sample says nothing about."""
        raise MedvitError(PARTIAL_LABELS)

    def head_of(self, network: nn.Module) -> nn.Linear | None:
        """The network's last layer, if this loss is to be called with features, labels and that layer."""
        return None
