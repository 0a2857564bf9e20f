"""Small DICOM series, as a scanner might write them."""

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from scipy.spatial.transform import Rotation

PATIENT = {"PatientName": "Müller^Jörg", "PatientID": "P-17", "PatientBirthDate": "19510203"}
# From voxels to LPS, with no axis along one of the world's.
OBLIQUE = np.eye(4)
OBLIQUE[:3] = np.c_[Rotation.from_euler("xyz", [15, -20, 30], degrees=True).as_matrix() * [0.9, 1.2, 1.5], [-8, 5, 40]]


def item(**values):
    made = Dataset()
    made.update(values)
    return made


def save_series(folder, image, lps=OBLIQUE, multiframe=False, **tags):
    """`image` is (columns, rows, slices). Neither the files' names nor the frames are in the slices' order."""
    folder.mkdir(parents=True)
    spacing, depths = np.linalg.norm(lps[:3, :2], axis=0), np.random.default_rng(0).permutation(image.shape[2])
    plane = item(ImageOrientationPatient=(lps[:3, :2] / spacing).T.ravel().round(8).tolist())
    measures = item(PixelSpacing=spacing[::-1].round(8).tolist())
    places = [item(ImagePositionPatient=(lps @ [0, 0, depth, 1])[:3].round(6).tolist()) for depth in depths]
    shared = {key: uid.generate_uid() for key in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")}
    shared |= {"Modality": "CT", "SpecificCharacterSet": "ISO_IR 100", **PATIENT, **tags}
    for number, chosen in enumerate([depths] if multiframe else depths):
        file = item(**shared, SOPClassUID=uid.EnhancedCTImageStorage if multiframe else uid.CTImageStorage)
        file.file_meta = FileMetaDataset()
        file.set_pixel_data(np.ascontiguousarray(image.T[chosen], np.int16), "MONOCHROME2", 16)
        if multiframe:
            groups = {"PlaneOrientationSequence": [plane], "PixelMeasuresSequence": [measures]}
            file.PerFrameFunctionalGroupsSequence = [item(PlanePositionSequence=[at], **groups) for at in places]
        else:
            file.update({**plane, **measures, **places[number]})
        file.save_as(folder / f"{number}.dcm", enforce_file_format=True)
    return sorted(folder.iterdir())
