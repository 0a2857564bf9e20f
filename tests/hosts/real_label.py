"""The real MONAI Label, called as its server calls it. `make test-hosts` runs this."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch

import medvit
from tests.hosts import scans


@pytest.fixture(scope="module")
def infer_task():
    if not torch.version.cuda:
        # PyPI's torchvision is built for CUDA, and does not import without these. MONAI Label calls neither.
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    from monailabel.tasks.infer.bundle import BundleInferTask

    return BundleInferTask


@pytest.mark.parametrize("shared", [False, True], ids=["run", "export"])
def test_the_mask_lies_on_the_scan(infer_task, trained, tmp_path, shared):
    scan, _, truth = scans.oblique_scan(tmp_path)
    bundle = medvit.export(trained(), tmp_path / "shared") if shared else trained()
    own = nibabel.load(medvit.predict(bundle, scan, tmp_path / "own") / scan.name).get_fdata()
    task, image = infer_task(str(bundle), {}), sitk.ReadImage(scan)
    assert task.is_valid()
    for request in ({}, {"result_extension": ".nrrd", "result_dtype": "uint16"}):  # the second is 3D Slicer's
        path, answer = task({"image": str(scan), "device": "cpu", **request})
        mask = sitk.ReadImage(path)
        Path(path).unlink()
        for name in ("GetOrigin", "GetSpacing", "GetDirection"):
            np.testing.assert_allclose(getattr(mask, name)(), getattr(image, name)(), atol=1e-4)
        found = sitk.GetArrayFromImage(mask).T
        assert scans.lowest_dice(found, truth) > scans.DICE
        assert answer["label_names"] == {"label 17": 1, "label 1053": 2} and answer["warnings"]
        assert np.array_equal(np.choose(found, (0, 17, 1053)), own)
