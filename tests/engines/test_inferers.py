import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.inferers import sliding_window_inference
from torch import nn

from medvit.engines.inferers import WholeInferer, WindowInferer
from tests.plans import plan_with

ROI = (12, 8, 10)


def network(classes=3):
    """Its zero padding makes overlapping windows disagree, so the blend matters."""
    torch.manual_seed(0)
    return nn.Conv3d(1, classes, 5, padding=2).requires_grad_(False)


@given(st.tuples(st.integers(13, 40), st.integers(3, 24), st.integers(3, 24)), st.sampled_from([0, 0.25, 0.5, 0.7]))
def test_slabs_and_the_whole_equal_monais_sliding_windows(shape, overlap):
    net, inferer = network(), WindowInferer(plan_with(), ROI, overlap)
    image = torch.randn(1, 1, *shape)
    expected = sliding_window_inference(image, ROI, 64, net, overlap, "gaussian")
    torch.testing.assert_close(inferer(image, net), expected)
    torch.testing.assert_close(torch.cat(list(inferer.slabs(image, net)), dim=1), expected[0])


@pytest.mark.gpu
def test_a_scan_on_the_host_is_predicted_on_the_gpu():
    net, inferer = network(), WindowInferer(plan_with(), ROI)
    image = torch.randn(1, 1, 30, 20, 9)
    expected = inferer(image, net)[0]
    found = torch.cat(list(inferer.slabs(image, net.cuda())), dim=1)
    torch.testing.assert_close(found.cpu(), expected, atol=1e-2, rtol=0)


@pytest.mark.parametrize("regions", [{}, {"whole": [1, 2], "core": [2]}])
def test_flips_average_the_probabilities_over_the_planned_axes(regions):
    plan = plan_with(mirror_axes=[0, 2], regions=regions)
    net, image = network(plan.num_classes), torch.randn(1, 1, *ROI)
    squash = torch.sigmoid if regions else nn.Softmax(1)
    expected = sum(squash(net(image.flip(dims))).flip(dims) for dims in ([], [2], [4], [2, 4])) / 4
    for inferer in (WindowInferer(plan, ROI, tta=True), WholeInferer(plan, tta=True)):
        torch.testing.assert_close(squash(inferer(image, net)), expected)


@pytest.mark.parametrize(("axes", "tta"), [([], True), ([0], False)])
def test_nothing_is_flipped_unless_both_the_plan_and_tta_allow(axes, tta):
    net, image = network(), torch.randn(1, 1, *ROI)
    torch.testing.assert_close(WindowInferer(plan_with(mirror_axes=axes), ROI, tta=tta)(image, net), net(image))
