import copy
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from medvit.errors import MedvitError
from medvit.networks import Ensemble, create_model
from medvit.reports import saliency as explain
from medvit.reports.saliency import attention_map, grad_cam

SHAPE, LESION = (24, 16, 12), 6
STEM = {"stem_widths": [8, 16], "stem_strides": [2, 1]}
IFORMER = {
    **STEM,
    "depths": [1, 1],
    "widths": [16, 16],
    "heads": [1, 1],
    "head_dim": 8,
    "strides": [2],
    "pool_sizes": [2, 1],
}
VIT = {"width": 24, "depth": 2, "heads": 2, "mlp_width": 24, "patch_size": 4}
MODELS = {
    "iformer": ("iformer_tiny", IFORMER),
    "vit": ("vit_tiny", VIT | STEM),
    "vit_cls": ("vit_small", VIT),
}


def build(model, task, seed=0, **overrides):
    torch.manual_seed(seed)
    name, args = MODELS[model]
    return create_model(name, task, img_size=SHAPE, **args | overrides)


def scans(count, random):
    """Every scan has a dark decoy in one half. Every other scan has a bright lesion in the other half."""
    images, masks = random.normal(0, 0.2, (count, 1, *SHAPE)), np.zeros((count, *SHAPE), np.int64)
    for i in range(count):
        boxes = []
        for half in random.permutation(2):
            corner = random.integers(0, np.array([12, *SHAPE[1:]]) - LESION + 1) + [12 * half, 0, 0]
            boxes.append(tuple(slice(start, start + LESION) for start in corner))
        images[i, 0][boxes[0]] -= 2
        masks[i][boxes[1]] = i % 2
    return torch.tensor(images + 2 * masks[:, None], dtype=torch.float32), torch.tensor(masks)


@cache
def trained(model, task, seed=0):
    network, random = build(model, task, seed), np.random.default_rng(seed)
    optimizer = torch.optim.Adam(network.parameters(), 5e-3)
    for _ in range(60):
        images, masks = scans(4, random)
        optimizer.zero_grad()
        F.cross_entropy(network(images), masks if task == "segmentation" else masks.flatten(1).amax(1)).backward()
        optimizer.step()
    return network


def hits(heat_of):
    """In how many of ten new scans the map peaks in the lesion. Chance is 5%."""
    images, masks = scans(20, np.random.default_rng(99))
    heats = [heat_of(image[None]) for image in images[1::2]]
    return sum(int(mask.flatten()[heat.argmax()]) for heat, mask in zip(heats, masks[1::2], strict=True))


CASES = [(model, task) for model in ("iformer", "vit") for task in ("classification", "segmentation")]


@pytest.mark.parametrize(("model", "task"), CASES)
def test_grad_cam_peaks_in_the_lesion(model, task):
    assert hits(lambda x: grad_cam(trained(model, task), x, 1)) >= 8


def test_rollout_peaks_in_the_lesion():
    assert hits(lambda x: attention_map(trained("vit_cls", "classification"), x)) >= 6


def attention_matrices(network, x, monkeypatch):
    """The matrices that the network really uses, averaged over heads."""
    matrices, attend = [], F.scaled_dot_product_attention

    def spy(q, k, v, **options):
        matrices.append(attend(q, k, torch.eye(k.shape[2]).expand(*k.shape[:3], -1))[0].mean(0))
        return attend(q, k, v, **options)

    with monkeypatch.context() as patch, torch.no_grad():
        for name, weight in network.named_parameters():
            weight *= 15 if name.endswith("qkv.weight") else 1  # untrained attention is nearly even
        patch.setattr(F, "scaled_dot_product_attention", spy)
        network.eval().backbone.encode(x)
    return matrices


def stretched(heat):
    return (heat - heat.min()) / (heat.max() - heat.min())


@pytest.mark.parametrize("pool", ["cls", "mean"])
def test_rollout_is_the_product_of_the_networks_own_matrices(pool, monkeypatch):
    network, x = build("vit_cls", "classification", pool=pool, position="both"), torch.randn(1, 1, *SHAPE)
    first, second = ((m + torch.eye(len(m))) / 2 for m in attention_matrices(network, x, monkeypatch))
    expected = (second @ first)[0, 1:] if pool == "cls" else (second @ first).mean(0)
    expected = F.interpolate(expected.reshape(1, 1, 6, 4, 3), SHAPE, mode="trilinear")[0, 0]
    monkeypatch.setattr(explain, "MAX_ATTENTION_VALUES", 1000)
    torch.testing.assert_close(attention_map(network, x), stretched(expected), atol=1e-4, rtol=0)


def test_an_iformers_map_is_the_attention_received_at_each_positions_centre(monkeypatch):
    one_stage = {"depths": [2], "widths": [16], "strides": [], "pool_sizes": [1]}
    network, x = build("iformer", "segmentation", **one_stage), torch.randn(1, 1, 13, 9, 7)
    expected = sum(attention_matrices(network, x, monkeypatch)).sum(0).reshape(7, 5, 4)
    torch.testing.assert_close(attention_map(network, x)[::2, ::2, ::2], stretched(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("model", "task"), [*CASES, ("vit_cls", "classification"), ("vit_cls", "segmentation")])
def test_a_frozen_ensemble_is_explained_and_left_as_it_was(model, task):
    network, x = trained(model, task), scans(2, np.random.default_rng(0))[0][1:]
    ensemble = Ensemble(network, 2).requires_grad_(False)
    before = copy.deepcopy(ensemble.state_dict())
    for heat_of in (lambda model: grad_cam(model, x, 1), lambda model: attention_map(model, x)):
        with torch.inference_mode():
            heat = heat_of(ensemble)
        assert (heat.shape, heat.max()) == (SHAPE, 1)
        torch.testing.assert_close(heat, heat_of(network), atol=1e-4, rtol=0)
    torch.testing.assert_close(ensemble.state_dict(), before)
    assert all(module.training and not module._forward_hooks for module in ensemble.modules())


def test_a_class_that_is_predicted_nowhere_has_a_blank_map():
    network, x = build("iformer", "segmentation"), torch.randn(1, 1, *SHAPE)
    network.head.bias.data = torch.tensor([200.0, 100.0])
    assert not grad_cam(network, x, 1).any()
    assert grad_cam(network, x, 1, sigmoid=True).any()


def test_what_cannot_be_explained_is_named():
    x = torch.zeros(1, 1, *SHAPE)
    with pytest.raises(MedvitError, match="Conv3d, and only medvit's ViT and iFormer"):
        grad_cam(torch.nn.Conv3d(1, 2, 1), x, 0)
    with pytest.raises(MedvitError, match="from 0 to 1"):
        grad_cam(build("vit", "classification"), x, 2)
    with pytest.raises(MedvitError, match="no attention path"):
        attention_map(build("iformer", "classification", paths=["conv"]), x)
