import io

import numpy as np
import pytest
from matplotlib.image import imread
from matplotlib.text import Text

from medvit.reports.plots import render
from medvit.reports.slices import View, contact_sheet, planes_figure

SHAPE, SPACING = (40, 60, 10), (1.0, 1.0, 5.0)
NAME = r"_$\nonsense$"


def marked(**options):
    """A 10 mm cube towards the patient's right, front and top."""
    truth = np.zeros(SHAPE, np.int8)
    truth[28:38, 45:55, 7:9] = 1
    return View(NAME, np.zeros(SHAPE), SPACING, truth=truth, **options)


def coloured(figure):
    """For each panel, where its pixels are not grey."""
    pixels = imread(io.BytesIO(render(figure)))[::-1, :, :3]
    boxes = [np.rint(axes.bbox.extents).astype(int) for axes in figure.axes]
    return [np.ptp(pixels[bottom:top, left:right], axis=2) > 0.1 for left, bottom, right, top in boxes]


def test_a_cube_is_square_and_beside_the_mark_of_its_side():
    figure = planes_figure(marked(), [NAME])
    sides = []
    for axes, panel, side in zip(figure.axes, coloured(figure), "RRA", strict=True):
        up, across = np.nonzero(panel)
        sides += [np.ptp(up), np.ptp(across)]
        assert up.mean() > panel.shape[0] / 2
        nearest = min(axes.texts, key=lambda text: abs(text.get_position()[0] - across.mean() / panel.shape[1]))
        assert nearest.get_text() == side
    assert np.ptp(sides) <= 2


def test_a_scan_without_orientation_claims_none():
    texts = {text.get_text() for text in planes_figure(marked(oriented=False), ["a"]).findobj(Text)}
    assert not texts & {"L", "R", "axial"}


def test_a_false_positive_is_shown_where_the_truth_is_empty():
    view = View("", np.zeros(SHAPE), SPACING, truth=np.zeros(SHAPE, np.uint8), prediction=marked().truth)
    assert [panel.any() for panel in coloured(planes_figure(view, ["a"]))] == [False, True] * 3


def test_the_planes_cross_the_heats_peak():
    heat = np.zeros(SHAPE, np.float32)
    heat[3, 50, 1] = 0.2
    assert all(panel.any() for panel in coloured(planes_figure(View("", np.zeros(SHAPE), SPACING, heat=heat), [])))


@pytest.mark.parametrize("count", [1, 6])
def test_the_contact_sheet_shows_every_label_and_names_as_typed(count):
    figure = contact_sheet([marked()] * count, [NAME, "unseen"])
    assert [panel.any() for panel in coloured(figure)] == [True] * count
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [NAME]


def test_the_planes_cross_a_missed_lesion_and_show_every_channel():
    truth = np.zeros((40, 40, 40), int)
    truth[2:26, 2:26, 2:26], truth[32:35, 33:36, 34:37] = 1, 1
    prediction = np.zeros_like(truth)
    prediction[3:25, 3:25, 3:25] = 1
    channels = [("CT", np.zeros(truth.shape)), ("PET", np.indices(truth.shape)[2] * 1.0)]
    figure = planes_figure(
        View("", channels[0][1], (1, 1, 1), truth, prediction, oriented=False, channels=channels), ["a"]
    )
    assert {"x = 33", "y = 34", "z = 35", "PET"} <= {text.get_text() for text in figure.texts}
    assert (figure.axes[2].images[0].get_array() == 35).all()
