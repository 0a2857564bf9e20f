"""Convolution, pooling and resizing of channels-last maps, shaped (batch, *grid, channels), in 2D and 3D."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def channels_first(x: Tensor) -> Tensor:
    """A view for torch's spatial operators. The memory stays channels-last."""
    return x.permute(0, x.ndim - 1, *range(1, x.ndim - 1))


def channels_last(x: Tensor) -> Tensor:
    return x.permute(0, *range(2, x.ndim), 1)


def plain_depthwise_conv(x: Tensor, weight: Tensor) -> Tensor:
    """Depthwise convolution with kernel 3 and padding 1. `weight` is (channels, 1, 3, 3[, 3])."""
    conv = F.conv3d if x.ndim == 5 else F.conv2d
    return channels_last(conv(channels_first(x), weight, padding=1, groups=x.shape[-1]))


def depthwise_conv(x: Tensor, weight: Tensor) -> Tensor:
    """`plain_depthwise_conv`, by the fastest route for the device."""
    if x.ndim == 5 and x.device.type == "cpu" and torch.is_grad_enabled():
        return folded_depthwise_conv(x, weight)
    return plain_depthwise_conv(x.contiguous(), weight)


def folded_depthwise_conv(x: Tensor, weight: Tensor) -> Tensor:
    """3D `plain_depthwise_conv` whose backward pass avoids torch's slow grouped 3D kernels."""
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return _FoldedDepthwise.apply(x.contiguous(), weight.to(x.dtype))


class _FoldedDepthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return plain_depthwise_conv(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad = grad.contiguous()
        needs_x, needs_weight = ctx.needs_input_grad
        return (
            plain_depthwise_conv(grad, weight.flip(2, 3, 4)) if needs_x else None,
            _weight_gradient(x, grad) if needs_weight else None,
        )


def _weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    """One 2D weight gradient per depth offset of the kernel, with depth folded into the batch."""
    channels = x.shape[-1]

    def plane(inputs: Tensor, grads: Tensor) -> Tensor:
        if inputs.shape[1] == 0:
            return x.new_zeros(channels, 1, 3, 3)
        inputs, grads = channels_first(inputs.flatten(0, 1)), channels_first(grads.flatten(0, 1))
        return torch.nn.grad.conv2d_weight(inputs, (channels, 1, 3, 3), grads, padding=1, groups=channels)

    return torch.stack([plane(x[:, :-1], grad[:, 1:]), plane(x, grad), plane(x[:, 1:], grad[:, :-1])], dim=2)


def max_pool(x: Tensor, size: Sequence[int] | None = None) -> Tensor:
    """The maximum over blocks of `size`, or over each position's neighbourhood of 3 if there is none."""
    pool = F.max_pool3d if x.ndim == 5 else F.max_pool2d
    maps = channels_first(x.contiguous())
    return channels_last(pool(maps, 3, 1, 1) if size is None else pool(maps, size, ceil_mode=True))


def average_pool(x: Tensor, size: Sequence[int]) -> Tensor:
    """The mean over blocks of `size`. A partial block at an odd edge counts as a block."""
    pool = F.avg_pool3d if x.ndim == 5 else F.avg_pool2d
    # The CPU has no half-precision kernel for this.
    return channels_last(pool(channels_first(x.float().contiguous()), tuple(size), ceil_mode=True)).to(x.dtype)


def upsample(x: Tensor, factors: Sequence[int], grid: Sequence[int], mode: str = "nearest") -> Tensor:
    """Enlarge by whole factors, then trim to `grid`, so that odd grids stay aligned with their pooled form."""
    if all(factor == 1 for factor in factors):
        return x
    if mode == "nearest":
        batch, *coarse, channels = x.shape
        spread = x.reshape(batch, *(n for size in coarse for n in (size, 1)), channels)
        spread = spread.expand(-1, *(n for factor in factors for n in (-1, factor)), -1)
        x = spread.reshape(batch, *(size * factor for size, factor in zip(coarse, factors, strict=True)), channels)
    else:
        x = resize(x, [size * factor for size, factor in zip(x.shape[1:-1], factors, strict=True)])
    return trim(x, grid)


def trim(x: Tensor, grid: Sequence[int]) -> Tensor:
    if tuple(x.shape[1:-1]) == tuple(grid):
        return x
    return x[(slice(None), *(slice(size) for size in grid))]


def resize(x: Tensor, grid: Sequence[int]) -> Tensor:
    """Linear interpolation to `grid`."""
    if tuple(x.shape[1:-1]) == tuple(grid):
        return x
    mode = "trilinear" if x.ndim == 5 else "bilinear"
    return channels_last(F.interpolate(channels_first(x), size=tuple(grid), mode=mode))
