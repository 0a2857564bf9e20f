"""iFormer (Si et al. 2022) in 3D, from plain channels-first layers: the reference for speed and for correctness.

Parameters have the names of the official 2D weights. Tokens are channels-last between blocks, as in the paper.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

HEAD_DIM = 32
POOL_SIZES = (2, 2, 1, 1)


class HighMixer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv3d(width // 2, width, 1, bias=False)
        self.proj1 = nn.Conv3d(width, width, 3, padding=1, groups=width, bias=False)
        self.proj2 = nn.Conv3d(width // 2, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        first, second = (half.contiguous() for half in x.chunk(2, dim=1))
        convolved = F.gelu(self.proj1(self.conv1(first)))
        pooled = F.gelu(self.proj2(F.max_pool3d(second, 3, 1, 1)))
        return torch.cat([convolved, pooled], dim=1)


class LowMixer(nn.Module):
    def __init__(self, heads: int, pool: int) -> None:
        super().__init__()
        self.pool = pool
        self.qkv = nn.Linear(heads * HEAD_DIM, 3 * heads * HEAD_DIM)

    def forward(self, x: Tensor) -> Tensor:
        if self.pool > 1:
            x = F.avg_pool3d(x, self.pool)
        qkv = self.qkv(x.flatten(2).transpose(1, 2))
        q, k, v = rearrange(qkv, "batch token (part head d) -> part batch head token d", part=3, d=HEAD_DIM)
        weights = (q @ k.transpose(2, 3) * HEAD_DIM**-0.5).softmax(-1)
        x = (weights @ v).transpose(2, 3).reshape(x.shape)
        return F.interpolate(x, scale_factor=self.pool) if self.pool > 1 else x


class Mixer(nn.Module):
    def __init__(self, width: int, heads: int, pool: int) -> None:
        super().__init__()
        self.high = width - heads * HEAD_DIM
        self.high_mixer = HighMixer(self.high)
        self.low_mixer = LowMixer(heads, pool)
        mixed = width + self.high
        self.conv_fuse = nn.Conv3d(mixed, mixed, 3, padding=1, groups=mixed, bias=False)
        self.proj = nn.Conv3d(mixed, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(-1, 1)
        high, low = x[:, : self.high].contiguous(), x[:, self.high :].contiguous()
        y = torch.cat([self.high_mixer(high), self.low_mixer(low)], dim=1)
        return self.proj(y + self.conv_fuse(y)).movedim(1, -1).contiguous()


class Block(nn.Module):
    def __init__(self, width: int, heads: int, pool: int, scaled: bool) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.attn = Mixer(width, heads, pool)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)})
        self.layer_scale_1 = nn.Parameter(torch.full((width,), 1e-6)) if scaled else None
        self.layer_scale_2 = nn.Parameter(torch.full((width,), 1e-6)) if scaled else None

    def forward(self, x: Tensor) -> Tensor:
        branch = self.attn(self.norm1(x))
        x = x + (branch if self.layer_scale_1 is None else self.layer_scale_1 * branch)
        branch = self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(x))))
        return x + (branch if self.layer_scale_2 is None else self.layer_scale_2 * branch)


class Stem(nn.Module):
    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.proj1 = nn.Conv3d(in_channels, width // 2, 3, 2, 1)
        self.norm1 = nn.BatchNorm3d(width // 2)
        self.proj2 = nn.Conv3d(width // 2, width, 3, 2, 1)
        self.norm2 = nn.BatchNorm3d(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm2(self.proj2(F.gelu(self.norm1(self.proj1(x)))))


class Downsample(nn.Module):
    def __init__(self, in_width: int, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv3d(in_width, width, 3, 2, 1)
        self.norm = nn.BatchNorm3d(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.proj(x))


class LiteralIFormer(nn.Module):
    """(batch, channels, *size) to logits, (batch, classes). Each size must be a multiple of 16."""

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        img_size: Sequence[int],
        depths: Sequence[int],
        widths: Sequence[int],
        heads: Sequence[int],
    ) -> None:
        super().__init__()
        self.stages = [(f"patch_embed{n if n > 1 else ''}", f"pos_embed{n}", f"blocks{n}") for n in range(1, 5)]
        block_heads = iter(heads)
        for i, (embed, position, blocks) in enumerate(self.stages):
            width, grid = widths[i], [-(-size // 2 ** (i + 2)) for size in img_size]
            self.add_module(embed, Downsample(widths[i - 1], width) if i else Stem(in_channels, width))
            self.register_parameter(position, nn.Parameter(0.02 * torch.randn(1, *grid, width)))
            stack = [Block(width, next(block_heads), POOL_SIZES[i], scaled=i >= 2) for _ in range(depths[i])]
            self.add_module(blocks, nn.Sequential(*stack))
        self.norm = nn.LayerNorm(widths[-1], eps=1e-6)
        self.head = nn.Linear(widths[-1], num_classes)

    def forward(self, x: Tensor) -> Tensor:
        for embed, position, blocks in self.stages:
            tokens = self.get_submodule(embed)(x).movedim(1, -1) + self.get_parameter(position)
            tokens = self.get_submodule(blocks)(tokens)
            x = tokens.movedim(-1, 1).contiguous()
        return self.head(self.norm(tokens).flatten(1, 3).mean(1))
