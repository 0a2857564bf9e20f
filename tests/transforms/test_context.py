import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.utils.data import default_collate

from medvit.loading.sampling import PatchStream
from medvit.networks.grids import halvings
from medvit.transforms.augment import Augment
from medvit.transforms.context import augment_context
from tests.plans import open_cache, plan_with, save_case

ONLY_GEOMETRY = dict.fromkeys(("intensity", "bias_chance", "blur_chance", "slices_chance", "heavy_noise_chance"), 0)


@pytest.mark.parametrize(
    ("spacing", "shape", "size"), [((1, 1, 1), (90, 70, 60), (16, 16, 16)), ((1, 1, 8), (96, 128, 9), (24, 24, 4))]
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_patch_lies_in_its_context_where_its_corner_says(tmp_path, spacing, shape, size, device):
    """Each channel holds a coordinate, so a value tells where in the scan it came from."""
    roi_size = (64, 64, 8 if spacing[2] > 1 else 64)
    channel = plan_with().channels[0].model_dump()
    plan = plan_with(
        spacing=spacing,
        roi_size=roi_size,
        strides=halvings(roi_size, spacing, 6),
        context_halvings=2,
        mirror_axes=[0],
        channels=[channel] * 3,
    )
    mask = np.zeros(shape)
    mask[40:50, 30:40, shape[2] // 2] = 1
    coordinates = np.moveaxis(np.indices(shape) + 1.0, 0, -1)
    cache = open_cache(tmp_path, [save_case(tmp_path, "a", coordinates, mask, np.diag([*spacing, 1]))], plan)
    cache.build()
    stream = PatchStream(["a"], cache, plan, seed=0, foreground=1)
    augment = Augment(plan, 2, ONLY_GEOMETRY)
    grids = set()
    for step in range(15):
        batch = default_collate([stream[2 * step + i, size] for i in range(2)])
        images, _ = augment(batch["image"], batch["label"], batch["seed"].tolist(), size)
        context, labels = augment_context(augment, batch, size, plan.context_stride, torch.device(device))
        grids.add(labels.shape[2:])
        for image, pooled, corner in zip(images, context.images.cpu(), context.corners.cpu().numpy(), strict=True):
            assert (corner >= 0).all() and (corner + size <= np.multiply(pooled.shape[1:], plan.context_stride)).all()
            voxel = np.array(size) // 2 + (3, -2, 0)
            place = (corner + voxel + 0.5) / plan.context_stride - 0.5
            seen = [ndimage.map_coordinates(values, place[:, None], order=1)[0] for values in pooled.numpy()]
            assert seen == pytest.approx(image[:, *voxel].tolist(), abs=0.05)
    assert plan.context_grid in grids and len(grids) > 1
    assert (np.multiply(list(grids), plan.context_stride) >= plan.thinnest_window).all()


def test_a_narrowed_scan_ends_at_the_same_place_in_its_patch_its_context_and_their_masks(tmp_path):
    roi_size = (48, 48, 48)
    plan = plan_with(roi_size=roi_size, strides=halvings(roi_size, (1, 1, 1), 6), context_halvings=2)
    tissue = np.ones(roi_size)
    tissue[0, 0, 0] = 0  # so that air is 0
    cache = open_cache(tmp_path, [save_case(tmp_path, "a", tissue, np.ones(roi_size))], plan)
    cache.build()
    stream = PatchStream(["a"], cache, plan, seed=0, foreground=0, narrowed=0.5)
    kept_shares = []
    for sample in (stream[i, (16, 16, 16)] for i in range(60)):
        patch, context = sample["label"][0].numpy(), sample["context_label"][0].numpy()
        assert patch[12, 12, 12] == 1
        assert np.count_nonzero(sample["image"][0].numpy() != patch) <= 1
        assert (sample["context_image"][0].numpy().round() == context).all()
        corner = sample["context_offset"].numpy() + (4 * np.array(context.shape) - patch.shape) / 2
        blocks = (np.indices(patch.shape).reshape(3, -1).T + corner).astype(int) // 4
        assert (context[*blocks.T] == patch.ravel()).all()
        kept_shares.append(context.sum() / 12**3)
    assert np.mean(np.less(kept_shares, 0.8)) == pytest.approx(0.5, abs=0.15)
