import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage
from scipy.spatial.transform import Rotation

from medvit.transforms.warp import warp, warp_labels

SOURCE, SHAPE = np.array([30, 26, 34]), np.array([14, 10, 12])


@pytest.fixture(autouse=True, params=["torch", "numba"])
def route(request, monkeypatch):
    if request.param == "numba":
        pytest.importorskip("numba")
        monkeypatch.setattr("medvit.transforms.warp.MIN_COMPILED_VOXELS", 0)


@pytest.mark.parametrize(("mode", "order"), [("bilinear", 1), ("nearest", 0)])
@pytest.mark.parametrize("degrees", [(0, 0, 0), (15, -10, 12), (-30, 30, 30), (170, 0, 0), (0, 90, 0), (20, 40, 175)])
def test_a_warp_agrees_with_scipy(degrees, mode, order):
    volume = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(2, *SOURCE)), (0, 3, 3, 3))
    volume /= volume.std()
    linear, shift = 1.1 * Rotation.from_euler("xyz", degrees, degrees=True).as_matrix(), np.array([1.3, -0.72, 2.11])
    offset = (SOURCE - 1) / 2 + shift - linear @ (SHAPE - 1) / 2
    expected = [ndimage.affine_transform(channel, linear, offset, tuple(SHAPE), order=order) for channel in volume]
    matrix = np.column_stack([linear * SHAPE, 2 * shift]) / SOURCE[:, None]
    errors = np.abs(warp(torch.tensor(volume).float(), matrix, SHAPE.tolist(), mode).numpy() - expected)
    # Two passes interpolate between other neighbours than one does. A tenth of a voxel's shift would give 0.02.
    assert errors.mean() < 0.01 and np.quantile(errors, 0.999) < 0.05


def test_borders_extend_outwards_as_in_grid_sample():
    volume = torch.randn(2, 5, 2, 7, generator=torch.Generator().manual_seed(0))
    matrix = np.array([[0, 3, 0.2, 0.1], [-2, 0, 0, 0.3], [0.1, 0, 1.5, -1]])  # on its side, so in one pass
    grid = F.affine_grid(torch.tensor(matrix[::-1, [2, 1, 0, 3]].copy())[None].float(), [1, 2, 19, 6, 9], False)
    expected = F.grid_sample(volume[None], grid, "bilinear", "border", align_corners=False)[0]
    torch.testing.assert_close(warp(volume, matrix, (19, 6, 9)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("highest", [-1, 2])
def test_a_warped_voxel_takes_the_class_with_the_largest_share(highest, device):
    smooth = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(4, *SOURCE)), (0, 3, 3, 3))
    labels, shape = np.minimum(smooth.argmax(0) - 1, highest), 2 * SHAPE
    linear = Rotation.from_euler("xyz", (15, -25, 12), degrees=True).as_matrix()
    offset = (SOURCE - 1) / 2 - linear @ (shape - 1) / 2
    maps = [(labels == index).astype(float) for index in range(-1, 3)]
    shares = [ndimage.affine_transform(each, linear, offset, tuple(shape), order=1, mode="nearest") for each in maps]
    matrix = np.column_stack([linear * shape, np.zeros(3)]) / SOURCE[:, None]
    found = warp_labels(torch.tensor(labels[None], device=device).short(), matrix, shape.tolist(), range(-1, 3))
    assert (found[0].cpu().numpy() == np.argmax(shares, 0) - 1).mean() > 0.999
