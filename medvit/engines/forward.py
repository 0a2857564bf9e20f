"""The forward pass of a training step, from samples to their loss."""

from collections.abc import Callable
from typing import Any, cast

from monai.inferers import SimpleInferer
from torch import Tensor, nn

from medvit.device.runtime import autocast, blaming, compiled
from medvit.engines.context_step import patch_logits, total_loss
from medvit.engines.step import Loss, Samples, StepOutput
from medvit.networks.context import ContextNetwork


class ForwardPass:
    """Runs the network and the loss. Whole logits are made only where something needs them.

    Args:
        wrapped: what to call in the network's place, such as its DDP form.
        compile: the mode of `compiled`.
        needs_logits: whether every output must have `pred`.
        before_loss: is called once the output has all but its loss.
    """

    def __init__(
        self,
        network: nn.Module,
        loss: Callable,
        inferer: Any,
        precision: str,
        wrapped: nn.Module | None = None,
        compile: bool | str = False,
        needs_logits: bool = False,
        before_loss: Callable[[], None] = lambda: None,
    ) -> None:
        self.network = network
        self.inferer = inferer
        self.precision = precision
        self.needs_logits = needs_logits
        self.before_loss = before_loss
        self.run_network = compiled(network if wrapped is None else wrapped, compile)
        self.run_loss = compiled(loss, bool(compile) and isinstance(loss, Loss) and loss.compiles)
        self.head = loss.head_of(network) if isinstance(loss, Loss) and type(inferer) is SimpleInferer else None
        # A loss of the user's own may count on every voxel and its neighbours.
        self.takes_any_voxels = getattr(loss, "takes_any_voxels", False)
        self.settings = "network_def, model_args, roi_size, precision" + (" and compile" if compile else "")

    def __call__(self, output: StepOutput, samples: Samples) -> Tensor:
        """Fill `output`, and return its loss."""
        output.clear()
        output.update(image=samples.image, label=samples.label)
        route = self._with_context if samples.context else self._without_context
        output["loss"] = route(output, samples)
        return output["loss"]

    def _without_context(self, output: StepOutput, samples: Samples) -> Tensor:
        image = samples.image
        label = samples.label
        head = self.head
        with blaming("The network", self.settings, image), autocast(image.device, self.precision):
            result = self.inferer(image, self.run_network) if head is None else self.run_network(image, head=False)
        output.logits = lambda: result.float() if head is None else head(result.float().movedim(1, -1)).movedim(-1, 1)
        if head is None or self.needs_logits:
            with blaming("The network", "that network_def returns one tensor", image):
                output["pred"] = output.logits()
        self.before_loss()
        arguments = (output["pred"], label) if "pred" in output else (result, label, head)
        with blaming("The loss", "loss, and that network_def returns one tensor with a channel for each class", label):
            return self.run_loss(*arguments).mean()

    def _with_context(self, output: StepOutput, samples: Samples) -> Tensor:
        network = cast(ContextNetwork, self.network)
        image = samples.image
        with blaming("The network", self.settings, image), autocast(image.device, self.precision):
            maps = self.run_network(image, context=samples.context)
        output.logits = lambda: patch_logits(network, maps, image.shape[2:])
        if self.needs_logits or not self.takes_any_voxels:
            output["pred"] = output.logits()
        self.before_loss()
        with blaming("The loss", "loss", samples.label):
            return total_loss(self.run_loss, network, maps, samples, output.get("pred"))
