import itertools

import numpy as np
from matplotlib.colors import to_rgb
from skimage.color import deltaE_ciede2000, rgb2lab

from medvit.reports.style import PALETTE


def test_no_two_classes_look_alike():
    colours = rgb2lab(np.array([to_rgb(colour) for colour in PALETTE]))
    assert min(deltaE_ciede2000(*pair) for pair in itertools.combinations(colours, 2)) > 12
