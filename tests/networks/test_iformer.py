import pytest
import torch

from medvit.networks import IFormer, create_model

SMALL = {"depths": [1] * 4, "widths": [16, 24, 32, 40], "heads": [1, 2, 3, 4], "head_dim": 8, "stem_widths": [8, 16]}


def small(size, **options):
    torch.manual_seed(0)
    return IFormer(1, size, **SMALL | options)


def published(**options):
    with torch.device("meta"):
        network = create_model("iformer_small", "classification", **options)
    return [block for stage in network.backbone.stages for block in stage.blocks]


@pytest.mark.parametrize("size", [(37, 50), (19, 27, 35)])
@pytest.mark.parametrize(
    "options",
    [
        *({"paths": paths} for paths in (["conv"], ["maxpool"], ["attention"], ["conv", "maxpool"])),
        *({"paths": [path, "attention"]} for path in ("conv", "maxpool")),
        *({"downsample": kind} for kind in ("max", "conv")),
        *({"upsample": kind} for kind in ("linear", "deconv")),
        *({"ramp": ramp} for ramp in ("flat", "falling")),
        {"norm": "instance"},
        {"stem_activation": "relu"},
        {"stem_widths": [4, 4, 16], "stem_strides": [2, 1, 2]},
        {"pool_sizes": [3, 1, 1, 1]},
        {"mlp_ratio": 1.5},
        {"layer_scale": None},
        {"drop_path": 0.9},
    ],
    ids=str,
)
def test_option_changes_the_output_and_trains_on_odd_grids(options, size):
    x = torch.randn(2, 1, *size)
    network = small(size, **options)
    features, plain = network(x)[-1], small(size)(x)[-1]
    assert features.shape == plain.shape
    assert not torch.equal(features, plain)
    features.backward(torch.randn_like(features))
    assert all(p.grad.isfinite().all() for p in network.parameters())


def test_pyramid_with_per_axis_strides_and_another_input_size():
    strides = {"stem_strides": [(2, 2, 1), 2], "strides": [(2, 2, 1), 2, (1, 2, 2)], "pool_sizes": [(2, 2, 1), 2, 1, 1]}
    maps = small((32, 32, 16), **strides)(torch.randn(2, 1, 20, 28, 10))
    assert [features.shape[1:] for features in maps] == [(16, 5, 7, 5), (24, 3, 4, 5), (32, 2, 2, 3), (40, 2, 1, 2)]


def test_ramps():
    def shares(ramp):
        blocks = published(ramp=ramp)
        return torch.tensor([b.mixer.paths["attention"].qkv.in_features / len(b.norm1.weight) for b in blocks])

    rising, flat, falling = map(shares, ("rising", "flat", "falling"))
    assert rising[[0, -1]].tolist() == pytest.approx([32 / 96, 352 / 384])
    assert (rising.diff() >= 0).all()
    assert flat.max() - flat.min() < 0.1
    assert falling[0] > 0.6
    assert falling[-1] < 0.4


def test_layer_scale_is_in_the_last_two_stages_and_drop_path_rises():
    blocks = published(drop_path=0.17)
    assert [block.scale1 is not None for block in blocks] == [False] * 6 + [True] * 12
    assert [block.drop_path for block in blocks] == pytest.approx([i / 100 for i in range(18)])


@pytest.mark.parametrize("name", ["iformer_tiny", "vit_tiny"])
def test_layer_groups_hold_every_parameter_once(name):
    backbone = create_model(name, "classification", img_size=(32, 32, 32)).backbone
    grouped = [id(p) for group in backbone.layer_groups() for module in group for p in module.parameters()]
    assert sorted(grouped) == sorted(map(id, backbone.parameters()))
