"""The named models: their arguments, and the training settings that suit them."""

from dataclasses import dataclass, field
from typing import Any

# The two kinds of head: one answers for each voxel, and one for the whole input. Each goes by its usual task.
DENSE = "segmentation"
POOLED = "classification"
USUAL_MODEL = "iformer_tiny"  # what `auto` stands for, unless a short budget exchanges it
CONTEXT_HEAD_DIM = 24  # four rotary frequencies for each axis


@dataclass(frozen=True)
class Preset:
    """A named model.

    Attributes:
        family: the name under which its backbone is registered, or `monai`.
        args: the backbone's arguments.
        tasks: the kinds of head that it can carry.
        head_args: for each kind of head, that head's arguments.
        max_stem_grid: under a pooled head, the stem strides earlier until its output is at most this long.
        fixed_size: whether it takes only the input size that it was built for.
        for_context: whether it is made to read a whole scan coarsely, and segments with one by default.
    """

    family: str
    args: dict[str, Any] = field(default_factory=dict)
    learning_rate: float = 1e-3
    weight_decay: float = 0.05
    optimizer_type: str = "adamw"
    tasks: tuple[str, ...] = (DENSE, POOLED)
    size_multiple: int = 8
    head_args: dict[str, dict[str, Any]] = field(default_factory=dict)
    max_stem_grid: int | None = None
    fixed_size: bool = False
    for_context: bool = False


def _vit(width: int, depth: int, heads: int, learning_rate: float) -> Preset:
    args = {"width": width, "depth": depth, "heads": heads, "mlp_width": 4 * width, "patch_size": 16}
    return Preset("vit", args, learning_rate, head_args={POOLED: {"pool": "cls"}})


def _iformer(depths: list[int], widths: list[int], heads: list[int], learning_rate: float) -> Preset:
    return Preset("iformer", {"depths": depths, "widths": widths, "heads": heads}, learning_rate)


_GENTLE_STEM = {"stem_widths": [16, 32, 32, 64], "stem_strides": [1, 2, 1, 2]}
_SMALL_FINDINGS = {POOLED: {"pool": "mean_max"}}


def _quick_iformer(
    stem_widths: list[int],
    widths: list[int],
    heads: list[int],
    decoder_width: int,
    learning_rate: float,
    weight_decay: float,
) -> Preset:
    """An iFormer for patches that grow. Without position tables, what it learns at one size holds at the next."""
    args = {
        **_GENTLE_STEM,
        "stem_widths": [*stem_widths, widths[0]],
        "stem_activation": "relu",
        "depths": [1, 1, 1],
        "widths": widths,
        "heads": heads,
        "head_dim": 16,
        "strides": [2, 2],
        "pool_sizes": [2, 2, 1],
        "mlp_ratio": 2,
        "layer_scale": None,
        "position": "none",
    }
    head_args: dict[str, Any] = {**_SMALL_FINDINGS, DENSE: {"decoder_width": decoder_width}}
    return Preset("iformer", args, learning_rate, weight_decay, "muon", head_args=head_args, max_stem_grid=16)


def _context_presets(
    width: int, depth: int, detail_widths: list[int], learning_rate: float, weight_decay: float
) -> dict[str, Preset]:
    """An iFormer and a ViT for a pooled scan, with tokens of 4 voxels a side. `width` is that of their stems."""
    tokens = 3 * width
    heads = tokens // CONTEXT_HEAD_DIM
    stem = {"stem_widths": [width, width, tokens], "stem_strides": [2, 1, 2], "head_dim": CONTEXT_HEAD_DIM}
    iformer = {
        "stem_activation": "relu",
        "depths": [depth],
        "widths": [tokens],
        "heads": [2 * heads // 3] * depth,
        "strides": [],
        "pool_sizes": [1],
        "mlp_ratio": 2,
        "layer_scale": None,
    }
    vit = {"embedding": "stem", "width": tokens, "depth": depth, "heads": heads, "mlp_width": 2 * tokens}
    # An iFormer's blocks convolve their tokens. A ViT's do not, so its stem does.
    vit |= {"stem_widths": [width, width, tokens, tokens], "stem_strides": [2, 1, 2, 1]}
    detail = {"detail_widths": detail_widths, "full_resolution": detail_widths[0] < width}
    return {
        f"{family}_c{width}": Preset(
            family,
            {**stem, **args, "position": "rotary"},
            learning_rate,
            weight_decay,
            "muon",
            size_multiple=4 if family == "vit" else 1,
            head_args={**_SMALL_FINDINGS, DENSE: detail},
            for_context=True,
        )
        for family, args in {"iformer": iformer, "vit": {**vit, "patch_size": 4}}.items()
    }


PRESETS: dict[str, Preset] = {
    "iformer_tiny": Preset(
        "iformer",
        {
            **_GENTLE_STEM,
            "stem_activation": "relu",
            "depths": [1, 2, 1, 1],
            "widths": [64, 96, 128, 128],
            "heads": [1, 3, 3, 6, 7],
            "head_dim": 16,
            "mlp_ratio": 3,
            "layer_scale": None,
        },
        learning_rate=3e-3,
        optimizer_type="muon",
        head_args=_SMALL_FINDINGS,
        max_stem_grid=16,
    ),
    "iformer_micro": _quick_iformer([16, 16, 32], [64, 96, 128], [2, 3, 4], 16, learning_rate=6e-3, weight_decay=0.25),
    "iformer_nano": _quick_iformer([8, 16, 16], [48, 64, 96], [1, 2, 4], 8, learning_rate=1e-2, weight_decay=0.05),
    **_context_presets(16, 2, [16, 32, 64], 1e-2, 0.1),
    **_context_presets(24, 2, [24, 48, 96], 8e-3, 0.1),
    **_context_presets(32, 3, [32, 64, 128], 6e-3, 0.1),
    **_context_presets(48, 4, [48, 96, 192, 256], 3e-3, 0.05),
    **_context_presets(64, 6, [32, 64, 128, 256, 320], 2e-3, 0.03),
    "iformer_small": _iformer(
        [3, 3, 9, 3], [96, 192, 320, 384], [1] * 3 + [3] * 3 + [7] * 4 + [9] * 5 + [11] * 3, 1e-3
    ),
    "iformer_base": _iformer(
        [4, 6, 14, 6], [96, 192, 384, 512], [1] * 4 + [3] * 6 + [8] * 7 + [10] * 7 + [15] * 6, 7e-4
    ),
    "iformer_large": _iformer(
        [4, 6, 18, 8], [96, 192, 448, 640], [1] * 4 + [3] * 6 + [10] * 9 + [12] * 9 + [19] * 8, 5e-4
    ),
    "vit_tiny": Preset(
        "vit",
        {
            **_GENTLE_STEM,
            "embedding": "stem",
            "width": 192,
            "depth": 3,
            "heads": 3,
            "mlp_width": 768,
            "patch_size": 8,
            "position": "both",
        },
        learning_rate=3e-3,
        optimizer_type="muon",
        head_args=_SMALL_FINDINGS,
        max_stem_grid=16,
    ),
    "vit_micro": Preset(
        "vit",
        {
            **_GENTLE_STEM,
            "stem_widths": [16, 16, 32, 64],
            "embedding": "stem",
            "width": 96,
            "depth": 2,
            "heads": 4,
            "mlp_width": 192,
            "patch_size": 8,
            "position": "rotary",
        },
        learning_rate=6e-3,
        weight_decay=0.25,
        optimizer_type="muon",
        head_args=_SMALL_FINDINGS,
        max_stem_grid=16,
    ),
    "vit_small": _vit(384, 12, 6, 5e-4),
    "vit_base": _vit(768, 12, 12, 3e-4),
    "vit_large": _vit(1024, 24, 16, 2e-4),
    "unetr": Preset("monai", learning_rate=3e-4, tasks=(DENSE,), size_multiple=16, fixed_size=True),
    "swinunetr": Preset("monai", {"feature_size": 48}, 4e-4, tasks=(DENSE,), size_multiple=32, fixed_size=True),
    "dynunet": Preset("monai", {"filters": [32, 64, 128, 256, 320]}, tasks=(DENSE,), size_multiple=16),
    "segresnet": Preset("monai", {"init_filters": 16}, tasks=(DENSE,)),
    "densenet121": Preset("monai", learning_rate=3e-4, tasks=(POOLED,), size_multiple=32),
    "resnet18": Preset("monai", learning_rate=3e-4, tasks=(POOLED,)),
}
