import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from medvit.transforms.resample import resize_labels
from medvit.transforms.thin_labels import resize_keeping_thin
from tests.plans import open_cache, plan_with, save_case


@pytest.mark.parametrize("between", [-1, 0])
@given(st.integers(0, 4), st.integers(17, 80))
def test_every_annotated_slice_stays(between, first, slices):
    labels = torch.full((12, 12, 80), between, dtype=torch.int16)
    labels[:, :, first::5] = 0
    labels[3:9, 3:9, first::5] = 1
    resized, lost = resize_keeping_thin(labels, [12, 12, slices])
    for source in range(first, 80, 5):
        assert torch.equal(resized[:, :, int((source + 0.5) * slices / 80)], labels[:, :, source])
    assert not lost


@given(st.tuples(*[st.integers(6, 21)] * 3), st.tuples(*[st.integers(5, 29)] * 3), st.integers(0, 1))
def test_a_small_lesion_stays_in_its_place_also_within_an_organ(place, shape, host):
    labels = torch.full((30, 30, 30), host, dtype=torch.int16)
    labels[*(slice(at, at + 2) for at in place)] = 2
    resized, lost = resize_keeping_thin(labels, list(shape))
    centre = ((resized == 2).nonzero().float().mean(0).numpy() + 0.5) * 30 / shape
    assert not lost and (np.abs(centre - place - 1) <= 30 / np.array(shape)).all()


def test_thick_structures_are_resized_as_ever():
    labels = torch.zeros(30, 30, 30, dtype=torch.int16)
    labels[4:20, 5:22, 7:19], labels[8:16, 9:18, 9:17] = 1, 2
    assert torch.equal(resize_keeping_thin(labels, [13, 17, 40])[0], resize_labels(labels, [13, 17, 40]))


def test_what_cannot_stay_is_a_warning_also_from_a_warm_cache(tmp_path):
    mask = np.zeros((16, 16, 16))
    mask[0, :4, :4], mask[2, :2, :2] = 1, 2
    case, plan = save_case(tmp_path, "a", mask, mask), plan_with(spacing=(4, 4, 4))
    for built in (1, 0):
        cache = open_cache(tmp_path / "cache", [case], plan)
        assert cache.build() == built and cache.losses()[0].startswith("a: 1 part(s) of the mask value 1 vanish")


def test_a_thin_branch_of_a_thick_part_stays_attached():
    labels = torch.zeros(60, 30, 30, dtype=torch.int16)
    labels[2:22, 4:24, 4:24], labels[22:56, 10, 10] = 1, 1
    assert resize_keeping_thin(labels, [30, 15, 15])[0][1:28, 5, 5].all()
