import pytest
import torch

from medvit.engines.context_step import patch_loss
from medvit.engines.inferers import WindowInferer, with_flips
from medvit.errors import MedvitError
from medvit.networks import create_model
from medvit.networks.context import Context
from medvit.networks.ensemble import Ensemble
from medvit.networks.grids import halvings
from medvit.standalone.windows import blend_windows
from tests.plans import plan_with

THICK = halvings((64, 64, 8), (1, 1, 8), 6)


def model(name="iformer_c16", size=(64, 64, 64), strides=None, classes=3, anatomy=(1, 2), **args):
    torch.manual_seed(0)
    return create_model(
        name, "segmentation", 1, classes, size, strides, args, {"context_halvings": 2, "anatomy": anatomy}
    ).eval()


@pytest.mark.parametrize("name", ["iformer_c16", "vit_c16"])
@torch.no_grad()
def test_a_patch_with_its_context_gives_what_the_whole_scan_gives_there(name):
    network = model(name, detail_widths=[4, 8])
    scan = torch.randn(1, 1, 64, 80, 64)
    patch = scan[..., 8:56, 24:72, 12:60]
    maps = network.maps(patch, Context(network.pool(scan), torch.tensor([[8.0, 24, 12]])))
    middle = network.logits(maps)[..., 16:32, 16:32, 16:32]
    torch.testing.assert_close(middle, network(scan)[..., 24:40, 40:56, 28:44], atol=1e-5, rtol=0)


@pytest.mark.parametrize(("paths", "reaches"), [(["conv", "attention"], True), (["conv"], False)])
def test_attention_brings_the_far_end_of_a_scan_to_a_voxel(paths, reaches):
    scan = torch.randn(1, 1, 320, 16, 16, requires_grad=True)
    model(paths=paths)(scan)[0, 1, 0, 8, 8].backward()
    assert bool(scan.grad[0, 0, -16:].any()) == reaches


def test_kernels_stay_within_thick_slices_until_the_plane_is_as_coarse():
    network = model(size=(64, 64, 8), strides=halvings((64, 64, 8), (1.5, 1.5, 10), 6))
    assert [layer.conv.kernel_size[2] for layer in network.detail.layers] == [1, 1, 1, 3, 3]
    assert {layer.conv.kernel_size for layer in model().detail.layers} == {(3, 3, 3)}


@pytest.mark.parametrize("args", [{}, {"full_resolution": True}])
@torch.no_grad()
def test_any_size_comes_back(args):
    assert model(strides=THICK, **args)(torch.randn(1, 1, 37, 22, 5)).shape == (1, 3, 37, 22, 5)


@pytest.mark.parametrize("strides", [None, THICK])
@pytest.mark.parametrize("seed", range(4))
@torch.no_grad()
def test_the_sampled_voxels_meet_their_own_labels(strides, seed):
    network = model(strides=strides)
    scan = torch.randn(2, 1, 16, 15, 8)
    whole = network(scan)
    torch.manual_seed(seed)
    difference = patch_loss(lambda a, b: (a - b).abs(), network, network.maps(scan), whole)
    assert difference < 1e-6


@pytest.mark.parametrize("axes", [[], [0], [0, 2]])
@torch.no_grad()
def test_slabs_of_one_window_are_the_networks_logits(axes, monkeypatch):
    monkeypatch.setattr("medvit.engines.context_windows.MIN_PLANES", 3)
    monkeypatch.setattr("medvit.engines.context_windows.PIECE_LOGITS", {"cuda": 5000})
    plan = plan_with(roi_size=(32, 32, 32), strides=[(2, 2, 2)] * 4, context_halvings=2, mirror_axes=axes)
    network = model()
    scan = torch.randn(1, 1, 37, 24, 18)
    # The first axis is filled up to the network's step, and the last to the thinnest window that training shows.
    padded = torch.nn.functional.pad(scan, (3, 3, 0, 0, 1, 2), value=float(scan.min()))
    expected = with_flips(network, plan, True)(padded)[..., 1:38, :, 3:21]
    torch.testing.assert_close(WindowInferer(plan, plan.roi_size, tta=True)(scan, network), expected)


@torch.no_grad()
def test_several_windows_of_an_ensemble_blend_as_the_script_blends_them():
    plan = plan_with(roi_size=(16, 16, 16), strides=[(2, 2, 2)] * 4, context_halvings=2, mirror_axes=[0])
    network = Ensemble(model(detail_widths=[4, 8]), 2)
    network.members[1].head.weight.neg_()
    scan = torch.randn(1, 1, 37, 29, 16)
    averaged = with_flips(network, plan, True)
    expected = blend_windows(
        scan[0].numpy(), lambda x: averaged(torch.from_numpy(x)[None])[0].numpy(), plan.roi_size, 0.5, True
    )
    torch.testing.assert_close(
        WindowInferer(plan, plan.roi_size, tta=True)(scan, network)[0], torch.from_numpy(expected)
    )


def finding_class_1_in_a_corner(network):
    found = torch.full((1, 8, 8, 8, 8, 3), -20.0)
    found[..., 0] = 0
    found[0, 0, 7, 0, 0, 1] = 5
    network.context_head.register_forward_hook(lambda *_: found)
    network.context_trust.data.fill_(3)
    return network


@torch.no_grad()
def test_the_context_doubts_anatomy_far_from_where_it_finds_it_and_never_a_lesion():
    doubt = finding_class_1_in_a_corner(model(anatomy=[1])).maps(torch.randn(1, 1, 64, 64, 64)).doubt[0]
    assert doubt[0, -1, 0, 1] == 0 and doubt[-1, 0, -1, 1] < -5
    assert not doubt[..., 0].any() and not doubt[..., 2].any()


@pytest.mark.parametrize(("anatomy", "is_skipped"), [([1, 2], True), ([1], False)])
@torch.no_grad()
def test_prediction_skips_only_what_the_context_rules_out(anatomy, is_skipped):
    network = finding_class_1_in_a_corner(model(anatomy=anatomy, detail_widths=[4, 8]))
    network.head.bias[1] += 5
    plan = plan_with(roi_size=(64, 64, 64), strides=[(2, 2, 2)] * 4, context_halvings=2)
    scan = torch.randn(1, 1, 64, 64, 64)
    expected = network(scan).argmax(1)
    computed = []
    network.detail.register_forward_pre_hook(lambda _, inputs: computed.append(inputs[0].numel()))
    assert WindowInferer(plan, plan.roi_size)(scan, network).argmax(1).equal(expected) and (expected == 1).any()
    assert (sum(computed) < scan.numel() / 8) == is_skipped


def test_a_baseline_cannot_read_a_context():
    with pytest.raises(MedvitError, match="context: false"):
        model("dynunet")
