"""The real MONAI Deploy: an application from DICOM files to the bundle operator. `make test-hosts` runs this."""

import nibabel
import numpy as np
import SimpleITK as sitk
from monai.deploy import operators
from monai.deploy.conditions import CountCondition
from monai.deploy.core import AppContext, Application, Image, IOType, Operator

import medvit
from medvit.io.tables import read_own_table
from tests.hosts import scans


def save_as_dicom(scan, folder):
    image, writer = sitk.ReadImage(scan), sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    cosines = np.reshape(image.GetDirection(), (3, 3)).T[:2].ravel()
    folder.mkdir()
    for k in range(image.GetDepth()):
        plane, position = image[:, :, k], image.TransformIndexToPhysicalPoint((0, 0, k))
        tags = {"0008|0060": "MR", "0020|000d": "1.2.3", "0020|000e": "1.2.3.4", "0020|0052": "1.2.3.5"}
        tags |= {"0008|0018": f"1.2.3.4.{k + 1}", "0020|0011": "1", "0020|0013": str(k + 1)}
        tags |= {
            key: "\\".join(f"{x:.7f}" for x in xs) for key, xs in (("0020|0037", cosines), ("0020|0032", position))
        }
        for key, value in tags.items():
            plane.SetMetaData(key, value)
        writer.SetFileName(str(folder / f"{k}.dcm"))
        writer.Execute(plane)
    return folder


def deploy(bundle, series):
    """What the bundle operator emits."""
    emitted = []

    class Keep(Operator):
        def setup(self, spec):
            spec.input("pred")

        def compute(self, op_input, op_output, context):
            emitted.append(op_input.receive("pred"))

    class App(Application):
        def compose(self):
            load = operators.DICOMDataLoaderOperator(self, CountCondition(self, 1), input_folder=series, name="load")
            select = operators.DICOMSeriesSelectorOperator(self, name="select")
            stack = operators.DICOMSeriesToVolumeOperator(self, name="stack")
            infer = operators.MonaiBundleInferenceOperator(
                self,
                app_context=AppContext({}),
                input_mapping=[operators.IOMapping("image", Image, IOType.IN_MEMORY)],
                output_mapping=[operators.IOMapping("pred", Image, IOType.IN_MEMORY)],
                bundle_path=bundle,
                name="infer",
            )
            self.add_flow(load, select, {("dicom_study_list", "dicom_study_list")})
            self.add_flow(select, stack, {("study_selected_series_list", "study_selected_series_list")})
            self.add_flow(stack, infer, {("image", "image")})
            self.add_flow(infer, Keep(self, name="keep"), {("pred", "pred")})

    App([""]).run()
    return emitted[0]


def test_the_mask_lies_on_the_series(trained, tmp_path):
    scan, affine, truth = scans.oblique_scan(tmp_path)
    bundle = medvit.export(trained(), tmp_path / "shared")
    mask = deploy(bundle, save_as_dicom(scan, tmp_path / "series"))
    np.testing.assert_allclose(mask.metadata()["affine"], affine, atol=1e-3)
    assert scans.lowest_dice(mask.asnumpy().T, truth) > scans.DICE
    own = nibabel.load(medvit.predict(bundle, scan, tmp_path / "own") / scan.name).get_fdata()
    assert np.array_equal(np.choose(mask.asnumpy().T, (0, 17, 1053)), own)


def test_a_classifier_emits_its_probabilities(trained, tmp_path):
    scan = scans.oblique_scan(tmp_path)[0]
    bundle = medvit.export(trained("classification"), tmp_path / "shared")
    (row,) = read_own_table(medvit.predict(bundle, scan, tmp_path / "own") / "predictions.csv")
    found = deploy(bundle, save_as_dicom(scan, tmp_path / "series"))
    np.testing.assert_allclose(found, [float(row["prob_healthy"]), float(row["prob_lesion"])], atol=1e-3)
