import itertools

import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

from medvit.errors import MedvitError
from medvit.io.boxes import COLUMNS, Box, box_of_voxels, read_detections, write_detections


def test_a_box_holds_every_corner_of_its_voxels_and_no_more():
    affine = from_matvec(Rotation.from_euler("xyz", [20, 100, -35], degrees=True).as_matrix() * [-1, 2, 3], [5, -7, 9])
    voxels = np.random.default_rng(0).integers(0, 9, (20, 3))
    corners = apply_affine(affine, voxels[:, None] + list(itertools.product((-0.5, 0.5), repeat=3))).reshape(-1, 3)
    assert box_of_voxels("a", 1, voxels, affine).corners == pytest.approx(np.array([corners.min(0), corners.max(0)]))


def test_detections_come_back_best_first_and_an_empty_table_has_its_header(tmp_path):
    path, boxes = tmp_path / "detections.csv", [Box("=a", score, (-1.5, 2, 3), (4, 5, 6)) for score in (0.25, 0.5)]
    write_detections(path, {"007": boxes, "empty": []})
    assert read_detections(path) == {"007": boxes[::-1]}
    write_detections(path, {})
    assert path.read_text().strip() == ",".join(COLUMNS)
    path.write_text("case,note\na,b\n")
    with pytest.raises(MedvitError, match="not a table of detections"):
        read_detections(path)
