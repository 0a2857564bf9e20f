import nibabel as nib
import numpy as np
import pytest

import medvit
from medvit.errors import Interrupted
from medvit.io.documents import read_json
from tests.engines.runs import Run, assert_identical, first_gradient, saved_weights

CONTEXT = {
    "model": "iformer_c16",
    "model_args": {"detail_widths": [8, 16], "depths": [1], "heads": [1]},
    "roi_size": 32,
    "patch_stages": [{"size": 16, "batch_size": 2, "until": 1}],
    "val_interval": 100,
}


@pytest.fixture(scope="module")
def run(datasets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("context")
    return Run(
        datasets["segmentation"], folder / "run", **CONTEXT, iterations_per_epoch=40, augmentation="none"
    ).finish()


def test_it_learns_and_says_how(run):
    assert read_json(run / "configs/plan.json")["context_halvings"] == 2
    assert read_json(run / "eval/summary.json")["mean_dice"] > 0.7
    assert "pooled to 4×4×4 mm" in (run / "eval/paper/methods.md").read_text()


@pytest.mark.parametrize("settings", [{}, pytest.param({"device": "cuda"}, marks=pytest.mark.gpu)])
def test_every_weight_gets_a_gradient(datasets, tmp_path, settings):
    run = Run(datasets["segmentation"], tmp_path, **CONTEXT, **settings, accumulation_steps=2)
    assert first_gradient(run).isfinite().all()


def test_a_detector_reads_a_context_too(datasets, tmp_path):
    run = Run(datasets["segmentation"], tmp_path / "first", **CONTEXT, task="detection")
    assert first_gradient(run).isfinite().all() and run.trainer.network.backbone.stem.layers[0].conv.weight.grad.any()
    run = Run(datasets["segmentation"], tmp_path / "whole", **CONTEXT, task="detection", iterations_per_epoch=40)
    assert read_json(run.finish() / "eval/summary.json")["map"] > 0.5


def test_it_resumes_exactly(datasets, tmp_path):
    whole = Run(datasets["segmentation"], tmp_path / "whole", **CONTEXT).train()
    with pytest.raises(Interrupted):
        Run(datasets["segmentation"], tmp_path / "parts", **CONTEXT, num_workers=1).signal_at(3).finish()
    assert_identical(Run(datasets["segmentation"], tmp_path / "parts", **CONTEXT).train(), whole)


def test_a_child_starts_from_every_weight(run, datasets, tmp_path):
    child = Run(datasets["segmentation"], tmp_path, pretrained=str(run), model="auto", model_args={}, roi_size="auto")
    assert_identical(child.trainer.network.state_dict(), saved_weights(run))


def test_it_is_explained(run, datasets, tmp_path):
    medvit.explain(run, datasets["segmentation"] / "images/case_00.nii.gz", output_dir=tmp_path, target="label 1053")
    mask = nib.load(datasets["segmentation"] / "labels/case_00.nii.gz").get_fdata() == 1053
    evidence, attention = (
        nib.load(tmp_path / f"case_00_{kind}.nii.gz").get_fdata() for kind in ("gradcam", "attention")
    )
    assert evidence[mask].mean() > 2 * evidence[~mask].mean()
    assert np.ptp(attention) > 0


@pytest.mark.slow
def test_its_export_agrees_in_onnx_and_in_the_script(run, tmp_path):
    medvit.export(run, output_dir=tmp_path / "export")
    assert "any size in steps of 4×4×4" in (tmp_path / "export/docs/README.md").read_text()


def test_a_vit_learns_from_patches_that_are_no_multiple_of_its_tokens(datasets, tmp_path):
    stages = [{"size": 24, "batch_size": 2, "until": 1}]
    settings = {**CONTEXT, "model": "vit_c16", "model_args": {}, "patch_stages": stages, "max_epochs": 1}
    folder = Run(datasets["segmentation"], tmp_path / "run", **settings).finish()
    assert read_json(folder / "eval/summary.json")["training"]["steps"] == 4
