from dataclasses import astuple, replace

import numpy as np
import pytest
import torch
from scipy import ndimage

from medvit.transforms.augment import Augment, vary_intensities
from medvit.transforms.scanner_effects import KNOTS, draw_effects
from medvit.transforms.variation import (
    STRENGTHS,
    BiasField,
    Blur,
    IntensityJitter,
    ScannerEffects,
    Variation,
    scaled_strength,
    strength_of,
)
from medvit.volumes.intensity import normalize
from tests.plans import plan_with

PLAIN = Variation([], ([], []), None, [IntensityJitter()])
ALWAYS = replace(scaled_strength(10), remap_chance=1, structure_chance=1)
CT = {"name": "a", "normalization": "ct", "clip": (-100, 200), "seen_low": (-125, -125), "seen_high": (275, 275)}


def varied(volume, mask=None, coarseness=(1, 1, 1), **effects):
    masks = None if mask is None else torch.tensor(mask)[None, None]
    variation = replace(PLAIN, effects=[ScannerEffects(**effects)])
    return vary_intensities(torch.tensor(volume).float()[None, None], [variation], masks, coarseness)[0, 0].numpy()


def drawn(plan, noise_only=(), seed=0):
    return draw_effects(PLAIN, ALWAYS, plan, noise_only, np.random.default_rng(seed)).effects[0]


def test_blur_is_scipys_and_a_coarse_view_gets_less():
    volume = np.random.default_rng(0).normal(size=(14, 9, 12))
    expected = ndimage.gaussian_filter(volume, (1, 0, 0.5))
    for sigmas, coarseness in (((1, 0, 0.5), (1, 1, 1)), ((4, 0, 1), (4, 3, 2))):
        blurred = varied(volume, coarseness=coarseness, blur=Blur(np.array(sigmas), np.ones(3)))
        np.testing.assert_allclose(blurred[4:-4, :, 2:-2], expected[4:-4, :, 2:-2], atol=1e-5)


def test_thick_slices_are_means_that_are_resampled():
    volume = np.random.default_rng(0).normal(size=(4, 12, 5))
    expected = ndimage.zoom(volume.reshape(4, 4, 3, 5).mean(2), (1, 3, 1), order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(varied(volume, blur=Blur(np.zeros(3), np.array([1, 3, 1]))), expected, atol=1e-5)


def test_a_bias_field_leaves_air_alone_and_is_the_same_in_a_coarse_view():
    field = BiasField(-0.8, np.array([0.3, 0.2, 0.1]), np.array([40, 30, 50]), np.array([0, 1, 2]))
    np.testing.assert_allclose(varied(np.full((5, 5, 5), -0.8), bias=field), -0.8, atol=1e-6)
    fine = varied(np.ones((21, 9, 15)), bias=field)
    assert fine[20, 4, 7] == pytest.approx(-0.8 + 1.8 * np.exp(0.3 + 0.2 * np.sin(1) + 0.1 * np.sin(2)))
    np.testing.assert_allclose(varied(np.ones((7, 9, 3)), None, (3, 1, 5), bias=field), fine[1::3, :, 2::5], atol=1e-5)


def test_each_structure_is_looked_up_in_its_map():
    rng = np.random.default_rng(0)
    volume = rng.uniform(-2, 2, (6, 7, 8))
    mask = rng.integers(-1, 3, volume.shape)
    maps = drawn(plan_with()).maps
    by_class = [np.interp(volume, KNOTS, table) for table in maps]
    np.testing.assert_allclose(varied(volume, mask, maps=maps), np.choose(mask.clip(0), by_class), atol=1e-5)
    np.testing.assert_allclose(varied(volume, maps=maps), by_class[0], atol=1e-5)


def test_maps_rise_fall_and_do_neither():
    slopes = np.array([np.diff(drawn(plan_with(), seed=seed).maps[0, 1:]) for seed in range(40)])
    assert {(bool(row.max() > 0), bool(row.min() < 0)) for row in slopes} == {
        (True, False),
        (False, True),
        (True, True),
    }


def test_an_effect_is_drawn_only_where_it_can_happen():
    assert drawn(plan_with()).bias and not drawn(plan_with(channels=[CT])).bias
    assert drawn(plan_with(channels=[CT], any_contrast=True)).bias
    assert drawn(plan_with()).blur.thickness.max() > 1
    blur = drawn(plan_with(spacing=(1, 8, 2))).blur
    assert (blur.sigmas / blur.sigmas[0]).tolist() == [1, 0, 0.5] and blur.thickness.max() == 1
    assert len(drawn(plan_with(ignore_label=9)).maps) == 1
    assert drawn(plan_with(), noise_only=[0]) == ScannerEffects()


@pytest.mark.parametrize("level", STRENGTHS)
def test_the_named_strengths_draw_nothing_more(level):
    rng = np.random.default_rng(0)
    assert draw_effects(PLAIN, STRENGTHS[level], plan_with(), [], rng).effects == [ScannerEffects()]
    assert rng.random() == np.random.default_rng(0).random()


def test_amounts_follow_the_names():
    assert strength_of(0) is None
    assert astuple(strength_of(1))[:9] == astuple(STRENGTHS["standard"])[:9]
    assert astuple(strength_of(2))[:9] == pytest.approx(astuple(STRENGTHS["strong"])[:9], rel=0.25)
    assert ALWAYS.warp == ALWAYS.intensity == ALWAYS.bias_chance == ALWAYS.slices_chance == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("level", [3, "any_contrast"])
def test_a_sample_is_the_same_in_any_batch_and_on_any_device(level, device):
    coarse = torch.randn(8, 2, 4, 4, 4, generator=torch.Generator().manual_seed(0))
    images = torch.nn.functional.interpolate(coarse, (20, 20, 20), mode="trilinear")
    masks = (images[:, :1] > 0).short()
    augment = Augment(plan_with(channels=plan_with().channels * 2), level)
    together, _ = augment(images.to(device), masks.to(device), range(8))
    alone = torch.cat([augment(images[[i]], masks[[i]], [i])[0] for i in range(8)])
    assert (together.cpu() - alone).abs().mean((2, 3, 4)).max() < 1e-3


def test_compressed_bone_is_blurred_in_hounsfield_units():
    channel = {**CT, "clip": (-1000, 1600), "compresses_bone": True, "mean": 0.7, "std": 1.4}
    plan = plan_with(channels=[channel, CT | {"name": "b"}])
    hounsfield = np.random.default_rng(0).choice([-1000, -90, 50, 1200], (14, 14, 14)).astype(np.float32)
    expected = ndimage.gaussian_filter(hounsfield, 1)
    plain = hounsfield.copy()
    normalize(hounsfield, channel)
    normalize(expected, channel)
    variation = replace(PLAIN, jitters=[IntensityJitter()] * 2)
    variation = draw_effects(variation, ALWAYS, plan, (), np.random.default_rng(0))
    blurs = [effect.blur._replace(sigmas=np.ones(3), thickness=np.ones(3)) for effect in variation.effects]
    variation = replace(PLAIN, effects=[ScannerEffects(blur=blur) for blur in blurs])
    blurred = vary_intensities(torch.tensor(np.stack([hounsfield, plain]))[None], [variation])[0].numpy()
    inner = (slice(4, -4),) * 3
    np.testing.assert_allclose(blurred[0][inner], expected[inner], atol=1e-4)
    np.testing.assert_allclose(blurred[1][inner], ndimage.gaussian_filter(plain, 1)[inner], atol=1e-2)
