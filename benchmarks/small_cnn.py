"""A plain CNN as a backbone of one's own: the tiny presets' stem, and two convolutions for each stage of blocks."""

from collections.abc import Sequence

from torch import Tensor

from medvit.networks import Backbone, Level, Preset, ops, register_backbone
from medvit.networks.grids import PerAxis, per_axis, product
from medvit.networks.layers import ConvStem

ARGS = {"widths": [16, 32, 32, 64, 64, 96, 96, 128, 128], "stem_strides": [1, 2, 1, 2], "strides": [1, 2, 1, 2, 1]}
POOLING = {"classification": {"pool": "mean_max"}}


@register_backbone("cnn", small_cnn=Preset("cnn", ARGS, 3e-3, 0.05, "muon", head_args=POOLING, max_stem_grid=16))
class SmallCnn(Backbone):
    own_ops = True

    def __init__(
        self,
        in_channels: int,
        img_size: Sequence[int],
        widths: Sequence[int],
        stem_strides: Sequence[PerAxis],
        strides: Sequence[PerAxis],
    ) -> None:
        super().__init__()
        steps = [per_axis(stride, len(img_size), "strides") for stride in (*stem_strides, *strides)]
        levels = [Level(width, product(steps[: i + 1], len(img_size))) for i, width in enumerate(widths)]
        self.layers, self.depth = ConvStem(in_channels, widths, steps), len(stem_strides)
        self.stem_levels, self.levels = levels[: self.depth], levels[self.depth :: 2]

    def encode(self, x: Tensor) -> tuple[list[Tensor], list[Tensor], None]:
        maps = self.layers(ops.channels_last(x))
        return maps[: self.depth], maps[self.depth :: 2], None
