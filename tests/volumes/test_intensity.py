import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from medvit.planning.channels import _ct_scaling
from medvit.volumes.body import box_shape, trim_air, trim_border
from medvit.volumes.intensity import normalize
from medvit.volumes.padding import intensity_range

BODY = {"normalization": "body", "mean": 0.4, "std": 0.5}
MIDDLE = (slice(10, 22),) * 3


def air(shape, rng, noise=8):
    return np.hypot(*rng.normal(0, noise, (2, *shape))).astype(np.float32)


def head(seed):
    rng = np.random.default_rng(seed)
    radius = np.linalg.norm(np.indices((32, 32, 32)) - 15.5, axis=0)
    tissue = np.select([radius < 5, radius < 11, radius < 14], [250, 500, 800], 0)
    return air(radius.shape, rng) + tissue.astype(np.float32)


def scaled(voxels):
    voxels = voxels.astype(np.float32)
    normalize(voxels, BODY)
    return voxels


@given(st.integers(0, 99), st.integers(1, 30), st.sampled_from([0, 8]), st.sampled_from([1e-3, 1, 40]))
def test_neither_more_air_nor_a_scale_changes_the_body(seed, margin, noise, scale):
    scan = head(seed)
    wider = air([32 + margin] * 3, np.random.default_rng(seed), noise)
    wider[:32, :32, :32] = scan
    np.testing.assert_allclose(scaled(wider * scale)[MIDDLE], scaled(scan)[MIDDLE], atol=0.02)


@given(st.integers(0, 99), st.sampled_from([3e4, 1e7, -1e5]))
def test_a_few_extreme_voxels_change_nothing_else_and_stay_in_bounds(seed, value):
    scan = head(seed)
    spoilt = scan.copy()
    places = tuple(np.random.default_rng(seed).integers(0, 32, (3, 10)))
    spoilt[places] = value
    difference = scaled(spoilt) - scaled(scan)
    assert abs(scaled(spoilt)).max() < 10
    difference[places] = 0
    assert abs(difference).max() < 0.03


def test_a_bright_lesion_stays_brighter_than_all_else():
    scan = head(0)
    scan[14:17, 14:17, 14:17] = 2000
    assert scaled(scan)[15, 15, 15] > 2 * scaled(head(0)).max()


@pytest.mark.parametrize("value", [0, 7, -3])
def test_a_flat_scan_stays_finite(value):
    assert np.isfinite(scaled(np.full((4, 5, 1), value))).all()


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), min_size=3, max_size=3))
def test_trimming_keeps_the_body_and_fills_the_grid(margins):
    scan = np.pad(head(0), margins)[None]
    box = trim_air(scan, (6, 6, 6), [intensity_range(scan[0])], (216, 216, 216))
    kept = scan[0][box] if box else scan[0]
    assert np.count_nonzero(kept > 200) == np.count_nonzero(scan > 200)
    assert (box_shape(box) if box else kept.shape) == tuple(np.minimum(scan.shape[1:], 36))


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=3, max_size=3), st.sampled_from([1, 2, 3]))
def test_a_body_that_just_fits_is_trimmed_to_the_grid_and_so_is_not_shrunk(margins, mm):
    scan = np.pad(np.full((30, 31, 32), 500, np.float32), margins)[None]
    box = trim_air(scan, (mm,) * 3, [intensity_range(scan[0])], np.multiply((30, 31, 32), mm))
    np.testing.assert_array_equal(scan[0][box], np.full((30, 31, 32), 500))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=3, max_size=3), st.sampled_from([0, -1024]))
def test_padding_is_cut_off_exactly(margins, value):
    scan = np.stack([head(0), head(1)])
    padded = np.pad(scan, [(0, 0), *margins], constant_values=value)
    box = trim_border(padded)
    np.testing.assert_array_equal(padded[:, *box] if box else padded, scan)
    assert trim_border(np.full_like(padded, value)) is None


def pet(seed):
    rng = np.random.default_rng(seed)
    radius = np.linalg.norm(np.indices((32, 32, 32)) - 15.5, axis=0)
    return np.select([radius < 5, radius < 15], [6, 0.5], 0) * rng.gamma(50, 1 / 50, radius.shape)


def by_uptake(voxels):
    voxels = voxels.astype(np.float32)
    normalize(voxels, {"normalization": "uptake"})
    return voxels


@given(st.integers(0, 99), st.integers(1, 20), st.sampled_from([1e-2, 1, 3e4]))
def test_neither_air_nor_units_nor_a_few_spikes_change_a_pet_scan(seed, margin, scale):
    scan = pet(seed)
    changed = np.random.default_rng(seed).rayleigh(0.05, [32 + margin] * 3)
    changed[:32, :32, :32] = scan
    changed[4:30:8, 16, 5] = 400
    np.testing.assert_allclose(by_uptake(changed * scale)[:32, :32, :32][MIDDLE], by_uptake(scan)[MIDDLE], rtol=0.03)
    assert by_uptake(changed).max() < 1.03 * by_uptake(scan).max()


def test_uptake_is_weighted_by_its_activity():
    scan = np.zeros((400, 3, 3))
    scan[:300] = 1
    scan[300:] = 9  # three quarters of the activity
    level = 9**0.75
    expected = np.arcsinh(np.array([1, 9]) / level / 3) / np.arcsinh(1 / 3)
    np.testing.assert_allclose(by_uptake(scan)[[0, -1], 1, 1], expected, rtol=0.01)
    assert np.isfinite([by_uptake(np.full((4, 5, 1), value)) for value in (0, -3)]).all()


def test_uptake_keeps_a_point_like_lesion_and_values_below_zero():
    scan = np.full((40, 40, 40), 0.4)
    scan[19:22, 19:22, 19:22] = 2.2
    scan[20, 20, 20] = 10
    scan[0, 0, :2] = -2, -1
    assert (np.diff(by_uptake(scan)[[0, 0, 5, 19, 20], [0, 0, 5, 20, 20], [0, 1, 5, 20, 20]]) > 0.5).all()


def by_quantiles(voxels):
    voxels = voxels.astype(np.float32)
    normalize(voxels, {"normalization": "quantile"})
    return voxels


def test_quantiles_are_the_ranks_within_the_tissue_whatever_the_contrast_or_the_air():
    rng = np.random.default_rng(0)
    scan = air((32, 32, 32), rng)
    scan[MIDDLE] = rng.triangular(300, 400, 700, (12, 12, 12))
    scan[:4] = 1000  # bone
    ranks = scan[MIDDLE].ravel().argsort().argsort().reshape(12, 12, 12) / 12**3
    as_ct = np.interp(scan, [0, 300, 700, 1000], [-1000, -100, 150, 1200])
    for copy in (scan, as_ct, np.pad(scan, (0, 20))):
        np.testing.assert_allclose(by_quantiles(copy)[MIDDLE], 0.1 + 0.8 * ranks, atol=0.04)
    np.testing.assert_allclose(by_quantiles(-scan), 1 - by_quantiles(scan), atol=1e-4)


def test_quantiles_of_a_scan_with_few_values():
    assert not by_quantiles(np.full((4, 4, 4), 7)).any()
    assert np.unique(by_quantiles(np.indices((6, 6, 6))[0] % 2)).tolist() == [0, 1]
    np.testing.assert_allclose(np.unique(by_quantiles(np.indices((6, 6, 6))[0] % 3)), [0, 0.5, 1])


def test_bone_in_the_masks_leaves_soft_tissue_its_contrast():
    rng = np.random.default_rng(0)
    values = np.concatenate([rng.normal(30, 25, 7000), rng.uniform(200, 1600, 3000)])
    channel = {"normalization": "ct", **_ct_scaling(values.copy(), (-1000, 3000), has_masks=True)}
    fat_and_muscle = np.array([-20, 50], np.float32)
    normalize(fat_and_muscle, channel)
    assert np.diff(fat_and_muscle)[0] > 3 * 70 / values.std()
    standardised = values.astype(np.float32)
    normalize(standardised, channel)
    assert (standardised.mean(), standardised.std()) == pytest.approx((0, 1), abs=0.02)
    assert "compresses_bone" not in _ct_scaling(values[:7000], (-1000, 3000), has_masks=True)
