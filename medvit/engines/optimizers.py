"""AdamW and Muon, over parameter groups with layer-wise rates."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from medvit.errors import MedvitError
from medvit.networks.backbone import Backbone

MIN_MUON_SIDE = 16
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
MIN_NORM = 1e-12
MIN_GRAM_RATIO = 1.5  # of a matrix's sides; a squarer one is cheaper to iterate on directly


def create_optimizer(
    network: nn.Module, kind: str, learning_rate: float, weight_decay: float, layer_decay: float = 1.0
) -> torch.optim.Optimizer:
    """Biases, norms, positions and tokens get no weight decay.

    Args:
        layer_decay: each block of the backbone learns at this multiple of the next one's rate.
    """
    scales = _layer_scales(network, layer_decay)
    groups: dict[tuple[float, bool, bool], list[Tensor]] = defaultdict(list)
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            is_weight = parameter.ndim > 1 and name.endswith("weight")
            is_matrix = is_weight and min(parameter.shape[:2]) >= MIN_MUON_SIDE and not name.startswith("head.")
            groups[scales.get(parameter, 1.0), is_weight, is_matrix and kind == "muon"].append(parameter)
    listed = [
        {"params": parameters, "lr": learning_rate * scale, "weight_decay": weight_decay * decays, "muon": muon}
        for (scale, decays, muon), parameters in sorted(groups.items(), key=lambda group: -group[0][0])
    ]
    return Muon(listed) if kind == "muon" else torch.optim.AdamW(listed, betas=(0.9, 0.99), fused=True)


def _layer_scales(network: nn.Module, decay: float) -> dict[Tensor, float]:
    if decay == 1:
        return {}
    layers = backbone_of(network, "layer_decay").layer_groups()
    return {
        parameter: decay ** (len(layers) - depth)
        for depth, modules in enumerate(layers)
        for module in modules
        for parameter in module.parameters()
    }


def backbone_of(network: nn.Module, setting: str) -> Backbone:
    backbone = getattr(network, "backbone", None)
    if not isinstance(backbone, Backbone):
        raise MedvitError(f"{setting} needs a vit or iformer model. Leave it unset for {type(network).__name__}.")
    return backbone


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al. 2024) for groups marked `muon`, and AdamW for the others.

    Momentum is orthogonalised, then scaled to the size of an AdamW update (Liu et al. 2025), so both share one
    learning rate. torch's own Muon takes neither convolutions nor a skipped step.
    """

    def __init__(self, params: Iterable[dict[str, Any]], momentum: float = 0.95) -> None:
        super().__init__(params, betas=(0.9, 0.99), fused=True)
        self.momentum = momentum

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if group["muon"]:
                self._update([parameter for parameter in group["params"] if parameter.grad is not None], group)
        super().step()

    def _update(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        skip = getattr(self, "found_inf", None)
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        for shape, alike in by_shape.items():
            # Weights of one shape share a momentum tensor, and are orthogonalised as one batch.
            grads = alike[0].new_empty(len(alike), *shape)
            torch._foreach_copy_(grads.unbind(), [parameter.grad for parameter in alike if parameter.grad is not None])
            grads = grads.flatten(2)
            state = self.state[alike[0]]
            if not state:
                state.update(step=grads.new_zeros(()), momentum=torch.zeros_like(grads))
            rate = group["lr"]
            if skip is not None:
                rate, grads = rate * (1 - skip), torch.where(skip.bool(), state["momentum"], grads)
            state["momentum"].lerp_(grads, 1 - self.momentum)
            update = _orthogonalize(grads.lerp_(state["momentum"], self.momentum)).float()
            update.mul_(rate * 0.2 * max(update.shape[1:]) ** 0.5)
            torch._foreach_mul_(alike, 1 - rate * group["weight_decay"])
            torch._foreach_sub_(alike, update.unflatten(2, shape[1:]).unbind())
        for parameter in parameters:
            parameter.grad = None  # so that AdamW passes over it


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Pushes the singular values of each matrix towards 1."""
    _, rows, columns = matrices.shape
    if matrices.is_cuda or torch.cpu._is_avx512_bf16_supported():
        return newton_schulz(matrices, torch.bfloat16)
    if max(rows, columns) >= MIN_GRAM_RATIO * min(rows, columns):
        return gram_newton_schulz(matrices)
    return newton_schulz(matrices, matrices.dtype)


def newton_schulz(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp_min(MIN_NORM)).to(dtype)
    a, b, c = NEWTON_SCHULZ
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def gram_newton_schulz(matrices: Tensor) -> Tensor:
    """`newton_schulz` on the small Gram matrix, with two large products in place of ten. It needs float32."""
    tall = matrices.shape[1] > matrices.shape[2]
    gram = matrices.mT @ matrices if tall else matrices @ matrices.mT
    square = gram.diagonal(0, 1, 2).sum(1).clamp_min(MIN_NORM**2)[:, None, None]
    gram /= square
    total = torch.eye(gram.shape[1], device=gram.device) * square.rsqrt()
    a, b, c = NEWTON_SCHULZ
    for step in range(NEWTON_SCHULZ_STEPS):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(0, 1, 2).add_(a)
        total = factor @ total
        if step < NEWTON_SCHULZ_STEPS - 1:
            gram = factor @ gram @ factor
    return matrices @ total.mT if tall else total @ matrices
