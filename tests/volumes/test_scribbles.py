import numpy as np
import pytest

from medvit.volumes.scribbles import is_scribbled, spread_scribbles

X, Y, _ = np.indices((64, 64, 4))
RADIUS = np.hypot(X - 32, Y - 32)
SPACING = (1, 1, 8)


def rings(core, wall):
    """A bright core in a dark wall. Returns the image, the true mask, and strokes that are the same for any radii."""
    truth = np.select([core > RADIUS, wall > RADIUS], [1, 2], 0).astype(np.int8)
    image = np.array([0.0, 2.0, -2.0])[truth] + np.random.default_rng(0).normal(0, 0.1, truth.shape)
    is_stroke = (RADIUS < 2) | (abs(RADIUS - 12) < 0.5) | (abs(RADIUS - 23) < 0.5)
    return image[None].astype(np.float32), truth, np.where(is_stroke, truth, -1).astype(np.int8)


@pytest.mark.parametrize(("core", "wall"), [(5, 15), (9, 19)])
def test_strokes_spread_up_to_the_edges_of_the_image_wherever_those_lie(core, wall):
    image, truth, strokes = rings(core, wall)
    spread = spread_scribbles(image, strokes, SPACING)
    labelled = spread >= 0
    assert (spread == truth)[spread > 0].all()
    assert (spread == truth)[labelled].mean() > 0.999  # the background's lead may take a voxel at a wall's edge
    assert labelled[RADIUS > 23].all()
    assert min(labelled[truth == index].mean() for index in range(3)) > 0.8


def test_a_side_without_a_background_stroke_is_not_flooded():
    _, _, strokes = rings(5, 15)
    strokes[(strokes == 0) & (X > 14)] = -1
    spread = spread_scribbles(np.zeros((1, *strokes.shape), np.float32), strokes, SPACING)
    assert not (spread[RADIUS > 22] > 0).any()
    assert (spread[strokes >= 0] == strokes[strokes >= 0]).all()


def test_only_strokes_are_scribbles():
    _, truth, strokes = rings(5, 15)
    assert is_scribbled(strokes)
    one_slice = np.where(np.arange(4) == 1, truth, -1)
    one_box = np.where((abs(X - 32) < 18) & (abs(Y - 32) < 18), one_slice, -1)
    doubtful_border = np.where(abs(RADIUS - 15) < 2, -1, truth)
    no_background = np.where(strokes == 0, -1, strokes)
    assert not any(map(is_scribbled, [truth, one_slice, one_box, doubtful_border, no_background]))


def test_where_noise_hides_the_edges_a_voxel_joins_the_class_that_it_looks_like():
    image, truth, strokes = rings(9, 19)
    noisy = image + np.random.default_rng(1).normal(0, 0.8, image.shape)
    spread = spread_scribbles(noisy, strokes, SPACING)
    assert (spread == truth)[truth > 0].mean() > 0.8
