"""What a head needs from a backbone."""

from dataclasses import dataclass

from torch import Tensor, nn

from medvit.networks.grids import Size


@dataclass(frozen=True)
class Level:
    """One feature map: its channels, and the voxels per position along each axis."""

    width: int
    stride: Size


class Backbone(nn.Module):
    """`stem_levels` and `levels` describe the convolutional and the transformer maps that `encode` returns."""

    stem_levels: list[Level]
    levels: list[Level]

    def encode(self, x: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor | None]:
        """From (batch, channels, *size): channels-last stem maps and transformer maps, and any class token."""
        raise NotImplementedError

    def layer_groups(self) -> list[list[nn.Module]]:
        """The modules from input to output, one group per block, for layer-wise learning rates."""
        raise NotImplementedError

    def forward_features(self, x: Tensor) -> list[Tensor]:
        """The transformer's maps, each (batch, width, *grid): an iFormer's stages or a ViT's blocks."""
        return [features.movedim(-1, 1) for features in self.encode(x)[1]]

    def forward(self, x: Tensor) -> list[Tensor]:
        return self.forward_features(x)
