import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from skimage.measure import label

from medvit.metrics.lesions import match_lesions, summarize_lesions
from medvit.metrics.segmentation import score_case


def test_matching_agrees_with_a_plain_loop_over_parts():
    random = np.random.default_rng(0)
    predicted, true = (gaussian_filter(random.normal(size=(30, 30, 20)), 1.2) > 0.17 for _ in "ab")
    own, theirs, expected = label(predicted), label(true), []
    for lesion in (theirs == i for i in range(1, theirs.max() + 1)):
        touching = np.isin(own, own[lesion & predicted])
        dice = 2 * (lesion & touching).sum() / (lesion.sum() + touching.sum())
        expected += [("found" if dice else "missed", lesion.sum(), dice)] * int(lesion.sum() >= 3)
    for part in (own == i for i in range(1, own.max() + 1)):
        expected += [("false_alarm", part.sum(), None)] * int(part.sum() >= 3 and not true[part].any())
    assert len({outcome for outcome, *_ in expected}) == 3
    assert [(each["outcome"], each["ml"], each["dice"]) for each in match_lesions(predicted, true, None, 1)] == expected


def test_ignored_slices_do_not_divide_a_false_alarm():
    truth, predicted = np.zeros((2, 9, 9, 9), np.uint8)
    truth[..., 1::2], predicted[2:5, 4:7, 2:7] = 9, 1
    (row,) = score_case("a", predicted, truth, (1, 1, 1), {"a": [1]}, ignore_label=9, with_parts=True)
    assert row["false_alarms"] == 1 and row["parts"][0]["voxel"].tolist() == [3, 5, 4]


def test_scores_by_size_and_false_alarms_over_all_scans():
    cells = [
        ("a", "found", 30, 0.8),
        ("a", "found", 4, 0.4),
        ("b", "missed", 3, 0),
        *[("c", "false_alarm", 5, None)] * 2,
    ]
    lesions = [dict(zip(("case", "outcome", "diameter_mm", "dice"), each, strict=True)) for each in cells]
    summary = summarize_lesions(lesions, {case: case for case in "abcd"})
    expected = {"sensitivity": 2 / 3, "precision": 0.5, "f1": 4 / 7, "dice": 0.4, "false_alarms_per_scan": 0.5}
    for key, value in expected.items():
        assert summary[f"{key}_interval"][0] < summary[key] == pytest.approx(value)
    sizes = [(each["from_mm"], each["sensitivity"], each["false_alarms"]) for each in summary["by_size"]]
    assert sizes == [(0, 0.5, 0), (5, None, 2), (10, None, 0), (20, 1, 0), (40, None, 0)]
    assert summarize_lesions([], {})["sensitivity"] is None
