from collections import Counter

import numpy as np
import pytest
from monai.transforms import Compose, RandGaussianNoised

from medvit.loading.sampling import PatchStream, VolumeStream
from medvit.standalone.grids import even_padding
from tests import synthetic
from tests.plans import open_cache, plan_with, save_case


def stream_of(folder, cases, plan, kind=PatchStream, seed=0, **options):
    cache = open_cache(folder / "cache", cases, plan)
    cache.build()
    return kind([case.id for case in cases], cache, plan, seed, **options)


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_the_foreground_share_is_split_evenly_between_a_tiny_and_a_larger_class(tmp_path, share):
    mask = np.zeros((64, 64, 64))
    mask[20, 30, 40], mask[40:44, 10:14, 10:14] = 1, 2
    stream = stream_of(tmp_path, [save_case(tmp_path, "a", mask, mask)], plan_with(), foreground=share, jitter=0)
    samples = [stream[i] for i in range(300)]
    assert all(sample["image"].equal(sample["label"].float()) for sample in samples)
    centres = Counter(int(sample["label"][0, 10, 10, 10]) for sample in samples)
    np.testing.assert_allclose([centres[1] / 300, centres[2] / 300], share / 2, atol=0.08)


def test_by_default_the_chosen_voxel_lies_up_to_a_fifth_of_the_patch_off_the_centre(tmp_path):
    mask = np.zeros((64, 64, 64))
    mask[20, 30, 40] = 1
    stream = stream_of(tmp_path, [save_case(tmp_path, "a", mask, mask)], plan_with(), foreground=1)
    offsets = np.concatenate([stream[i]["label"][0].nonzero().numpy() - 10 for i in range(100)])
    assert len(offsets) == 100 and set(offsets.flat) == set(range(-3, 4))


def test_a_small_empty_volume_lies_whole_within_the_patch_among_zeros(tmp_path):
    case = save_case(tmp_path, "a", np.ones((5, 16, 9)), np.zeros((5, 16, 9)))
    stream, corners = stream_of(tmp_path, [case], plan_with(), foreground=1), set()
    for sample in (stream[i] for i in range(100)):
        assert sample["image"].shape == (1, 20, 20, 20) and not sample["label"].any()
        assert sample["image"][0, 2:18, 2:18, 2:18].sum() == sample["image"].sum() == 5 * 16 * 9
        corners.add(int(sample["image"][0].nonzero()[0, 0]) - 2)
    assert corners == set(range(12))


def test_a_sample_depends_only_on_the_seed_and_its_number(tmp_path):
    rng = np.random.default_rng(0)
    cases = [save_case(tmp_path, name, *synthetic.scan(rng)) for name in "abcde"]

    def drawn(seed, order):
        noise = Compose([RandGaussianNoised("image", 1)])
        stream = stream_of(tmp_path, cases, plan_with(), seed=seed, foreground=0.5, transform=noise)
        samples = {i: stream[i] for i in order}
        return [(one["case"], one["seed"], one["image"].numpy().tobytes()) for _, one in sorted(samples.items())]

    first = drawn(0, range(15))
    assert drawn(0, rng.permutation(15).tolist()) == first and not set(drawn(1, range(15))) & set(first)
    passes = ["".join(name for name, *_ in first[start : start + 5]) for start in (0, 5, 10)]
    assert all(sorted(names) == list("abcde") for names in passes) and len(set(passes)) > 1


@pytest.mark.parametrize(("balance", "expected"), [(True, [1 / 3] * 3), (False, [7 / 10, 2 / 10, 1 / 10])])
def test_balance_draws_every_class_equally_often(tmp_path, balance, expected):
    labels = [0] * 7 + [1] * 2 + [2]
    cases = [save_case(tmp_path, f"s{i}", np.full((4, 4, 4), k), class_name=f"c{k}") for i, k in enumerate(labels)]
    stream = stream_of(tmp_path, cases, plan_with(task="classification"), VolumeStream, balance=balance)
    samples = [stream[i] for i in range(300)]
    assert all(sample["image"].mean() == sample["label"] for sample in samples)
    assert len({sample["case"] for sample in samples}) == 10
    np.testing.assert_allclose(np.bincount([int(sample["label"]) for sample in samples]) / 300, expected, atol=0.03)


def test_a_narrowed_scan_lies_on_the_grid_as_prediction_would_place_it(tmp_path):
    image = np.arange(1.0, 16**3 + 1).reshape(16, 16, 16)
    image[0, 0, 0] = 0  # so that air is 0
    cases = [save_case(tmp_path, "a", image, affine=np.diag([10, 10, 10, 1]), class_name="c1")]
    plan = plan_with(task="classification", spacing=(10, 10, 10))
    stream = stream_of(tmp_path, cases, plan, VolumeStream, narrowed=0.4)
    shapes = []
    for sample in (stream[i] for i in range(100)):
        seen = np.argwhere(np.isin(image, sample["image"].numpy()) & (image > 0))
        part = image[*map(slice, seen.min(0), seen.max(0) + 1)]
        assert (sample["image"][0].numpy() == np.pad(part, even_padding(part.shape, image.shape))).all()
        assert sample["label"] == 1
        shapes.append(part.shape)
    assert np.mean([shape != image.shape for shape in shapes]) == pytest.approx(0.4, abs=0.12)
    assert {shape[2] for shape in shapes if shape[:2] == (16, 16)} >= {6, 8, 10}


def test_a_moved_scan_loses_only_air(tmp_path):
    image = np.pad(np.arange(20.0 * 24 * 15).reshape(20, 24, 15) / 64 + 50, [(0, 5), (1, 0), (5, 5)])
    cases = [save_case(tmp_path, "a", image, affine=np.diag([10, 10, 10, 1]), class_name="c1")]
    plan = plan_with(task="classification", spacing=(10, 10, 10), roi_size=(25, 25, 25))
    stream = stream_of(tmp_path, cases, plan, VolumeStream, moved=0.5)
    moves = []
    for sample in (stream[i]["image"][0].numpy() for i in range(100)):
        moves.append(np.argwhere(sample == image[12, 12, 12])[0] - 12)
        assert (sample == np.roll(image, moves[-1], (0, 1, 2))).all()
    assert [set(axis) for axis in np.transpose(moves)] == [{0, 1, 2}, {-1, 0}, {-2, -1, 0, 1, 2}]
    assert np.any(moves, axis=1).mean() == pytest.approx(0.5, abs=0.12)


def test_a_crop_around_a_finding_is_never_narrowed_or_moved(tmp_path):
    image = np.arange(16.0**3).reshape(16, 16, 16)
    cases = [save_case(tmp_path, "a", image, class_name="c1")]
    stream = stream_of(tmp_path, cases, plan_with(task="classification"), VolumeStream, narrowed=0.5, moved=1)
    assert all((stream[i]["image"][0].numpy() == image).all() for i in range(5))
