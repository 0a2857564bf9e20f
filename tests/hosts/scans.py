"""A scan for the shared trained runs that is as unlike their grid as can be."""

import numpy as np
from scipy.spatial.transform import Rotation

from tests import synthetic

DICE = 0.7  # a mask in another axis order scores 0


def oblique_scan(folder):
    """Its path, affine and class indices. The axes run posterior, inferior and right, tilted, at under 1 mm."""
    affine = np.eye(4)
    axes = np.array([[0, 0, 0.8], [-0.5, 0, 0], [0, -0.5, 0]])
    affine[:3] = np.c_[Rotation.from_euler("xz", (12, -9), degrees=True).as_matrix() @ axes, (30, -12, 7)]
    truth = np.zeros((36, 32, 25), np.uint8)
    truth[3:15, 16:28, 2:10], truth[20:32, 4:16, 14:22] = 1, 2
    image = np.choose(truth, (np.random.default_rng(0).normal(100, 5, truth.shape), 180, 20)).astype(np.int16)
    synthetic.save(folder / "scan" / "oblique.nii.gz", image, affine)
    return folder / "scan" / "oblique.nii.gz", affine, truth


def lowest_dice(mask, truth):
    assert mask.shape == truth.shape
    return min(2 * ((mask == i) & (truth == i)).sum() / ((mask == i).sum() + (truth == i).sum()) for i in (1, 2))
