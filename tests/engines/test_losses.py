import pytest
import torch
import torch.nn.functional as F
from monai.losses import DiceCELoss, DiceLoss

from medvit.data.plan import Channel, Plan
from medvit.engines.losses import SegmentationLoss

REGIONS = {"whole": [4, 9], "core": [9]}


def loss_for(**changes):
    channel = Channel(name="t1", normalization="zscore", seen_low=(0, 0), seen_high=(1, 1))
    grid = {"spacing": (1, 1, 1), "roi_size": (6, 5, 4), "strides": [], "seen_spacing": ((1, 1, 1), (1, 1, 1))}
    labels = {"classes": ["background", "a", "b"], "label_values": [0, 4, 9]}
    return SegmentationLoss(Plan(task="segmentation", mirror_axes=[], channels=[channel], **grid, **labels, **changes))


def batch(channels):
    torch.manual_seed(0)
    labels = torch.randint(3, (3, 1, 6, 5, 4))
    labels[1][labels[1] == 2] = 0
    labels[2] = 0
    return torch.randn(3, channels, 6, 5, 4, requires_grad=True), labels


def monai_loss(logits, labels, regions):
    if not regions:
        return DiceCELoss(include_background=False, to_onehot_y=True, softmax=True)(logits, labels)
    # With several channels DiceCELoss takes a softmax, which overlapping regions rule out.
    truth = torch.cat([labels > 0, labels == 2], 1).float()
    return DiceLoss(sigmoid=True)(logits, truth) + F.binary_cross_entropy_with_logits(logits, truth)


def assert_same_value_and_gradient(actual, expected, logits):
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits))


@pytest.mark.parametrize("regions", [{}, REGIONS])
def test_equals_monai(regions):
    logits, labels = batch(len(regions) or 3)
    expected = monai_loss(logits, labels, regions)
    assert_same_value_and_gradient(loss_for(regions=regions)(logits, labels), expected, logits)


@pytest.mark.parametrize("regions", [{}, REGIONS])
def test_ignored_voxels_count_as_if_cut_away(regions):
    logits, labels = batch(len(regions) or 3)
    labels[:, :, 4:] = -1
    expected = monai_loss(logits[:, :, :4], labels[:, :, :4], regions)
    assert_same_value_and_gradient(loss_for(regions=regions, ignore_label=255)(logits, labels), expected, logits)


def test_a_wholly_ignored_patch_teaches_nothing():
    logits, labels = batch(3)
    loss = loss_for(ignore_label=255)(logits, torch.full_like(labels, -1))
    assert loss == 0
    assert not torch.autograd.grad(loss, logits)[0].any()
