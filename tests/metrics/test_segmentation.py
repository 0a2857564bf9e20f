import json

import numpy as np
import pytest
import torch
from monai.metrics import compute_dice, compute_hausdorff_distance, compute_surface_dice
from scipy.ndimage import gaussian_filter

from medvit.errors import MedvitError
from medvit.io.tables import read_own_table, write_table
from medvit.io.voxels import Volume
from medvit.metrics.segmentation import dice, score_case, summarize

MM = (1.0, 1.0, 1.0)
EMPTY = np.zeros((20, 12, 12), np.int16)


def bar(start, stop, value=1):
    labels = EMPTY.copy()
    labels[start:stop, 1:11, 1:11] = value
    return labels


def one(prediction, truth, spacing=MM, **options):
    return score_case("case", prediction, truth, spacing, {"organ": [1]}, **options)[0]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(24, 20, 9), (30, 30, 1)])
def test_scores_match_monais_metrics_on_the_whole_grid(order, shape):
    random, spacing = np.random.default_rng(0), (0.7, 0.9, 3.0)
    prediction, truth = (np.asarray(gaussian_filter(random.normal(size=shape), 2) > 0.03, order=order) for _ in "ab")
    prediction[:4], truth[:4] = False, False
    row = one(prediction.astype(np.uint8), truth.astype(np.uint8), spacing, tolerance_mm=2.0)
    pair = [torch.as_tensor(mask)[None, None] for mask in (prediction, truth)]
    assert row["dice"] == pytest.approx(compute_dice(*pair).item())
    assert row["hd95_mm"] == pytest.approx(
        compute_hausdorff_distance(*pair, True, percentile=95, spacing=spacing).item(), rel=1e-5
    )
    assert row["surface_dice"] == pytest.approx(compute_surface_dice(*pair, [2.0], True, spacing=spacing).item())


def test_a_longer_bar_in_closed_form():
    row = one(bar(2, 12), bar(2, 8), (2.5, 1.0, 1.0))
    expected = {"dice": 0.75, "hd95_mm": 10, "precision": 0.6, "recall": 1, "truth_ml": 1.5, "predicted_ml": 2.5}
    assert {key: row[key] for key in expected} == pytest.approx(expected)


def test_rounding_in_the_spacing_does_not_cross_the_tolerance():
    assert one(bar(2, 9), bar(2, 8), (1.0000002, 1.0, 1.0))["surface_dice"] == 1


@pytest.mark.parametrize(
    ("prediction", "truth", "expected"),
    [
        (EMPTY, EMPTY, [None] * 5),
        (bar(2, 4), EMPTY, [0, None, 0, 0, None]),
        (EMPTY, bar(2, 4), [0, None, 0, None, 0]),
    ],
)
def test_the_rules_for_empty_masks(prediction, truth, expected):
    row = one(prediction, truth)
    assert [row[key] for key in ("dice", "hd95_mm", "surface_dice", "precision", "recall")] == expected
    assert dice(prediction, truth) == expected[0]


def test_regions_overlap_and_keep_the_users_values():
    truth, prediction = bar(2, 6, 17) + bar(6, 10, 1053), bar(2, 8, 17) + bar(8, 10, 1053)
    rows = score_case("c", prediction, truth, MM, {"whole": [17, 1053], "core": [1053]})
    assert {row["class"]: row["dice"] for row in rows} == pytest.approx({"whole": 1, "core": 2 / 3})


def test_what_is_predicted_under_the_ignore_label_does_not_count():
    row = one(bar(2, 12), bar(2, 8) + bar(8, 12, -1), ignore_label=-1)
    assert (row["dice"], row["hd95_mm"], row["predicted_ml"]) == pytest.approx((1, 0, 0.6))


def test_another_grid_is_refused():
    with pytest.raises(MedvitError, match="case: the prediction is"):
        one(EMPTY[:1], EMPTY)


def test_the_summary_counts_false_positives_and_survives_csv(tmp_path):
    cases = {
        "perfect": (bar(2, 6) + bar(8, 10, 2), bar(2, 6) + bar(8, 10, 2)),
        "false": (bar(2, 6), EMPTY),
        "missed": (EMPTY, bar(2, 6)),
        "healthy": (EMPTY, EMPTY),
    }
    classes = {"=A1": [1], "b": [2], "absent": [3]}
    rows = [row | {"fold": 0} for case, pair in cases.items() for row in score_case(case, *pair, MM, classes)]
    summary = summarize(rows)
    assert summary["mean_dice"] == pytest.approx((1 / 3 + 1) / 2)
    assert (summary["cases"], summary["false_positive_cases"], summary["missed_cases"]) == (4, 1, 1)
    assert summary["classes"]["=A1"]["scored_cases"] == 3
    assert summary["classes"]["=A1"]["hd95_mm"] == 0
    assert summary["classes"]["absent"]["dice"] is None
    assert [any(word in note for note in summary["notes"]) for word in ("(false)", "(missed)", "absent")] == [True] * 3
    write_table(tmp_path / "cases.csv", rows)
    assert summarize(read_own_table(tmp_path / "cases.csv")) == json.loads(json.dumps(summary, allow_nan=False))


def test_nothing_to_score_gives_none():
    summary = summarize([one(EMPTY, EMPTY)])
    assert (summary["mean_dice"], summary["mean_dice_interval"]) == (None, None)


def test_a_gantry_tilt_does_not_add_volume():
    sheared = Volume(EMPTY[None], np.array([[1, 0, 0, 0], [0, -1, 3, 0], [0, 0, 4, 0], [0, 0, 0, 1.0]]))
    row = one(bar(0, 10), bar(0, 10), sheared.spacing, voxel_mm3=sheared.voxel_mm3)
    assert row["truth_ml"] == row["predicted_ml"] == pytest.approx(10 * 10 * 40 / 1000)  # base times height


def test_lesions_are_counted_across_ignored_slices():
    truth = np.full((12, 12, 11), 9)
    truth[:, :, ::5] = 0
    truth[1:4, 1:4, ::5] = truth[8:11, 8:11, ::5] = 1
    predicted = np.zeros_like(truth)
    predicted[1:4, 1:4] = 1
    (row,) = score_case("a", predicted, truth, (1, 1, 1), {"tumour": [1]}, ignore_label=9)
    assert (row["lesions"], row["missed_lesions"]) == (2, 1)
