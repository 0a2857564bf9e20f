import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, confusion_matrix, roc_curve

from medvit.metrics.calibration import calibration
from medvit.metrics.thresholds import at_threshold, choose_threshold

RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.normal(-1, 3, 300).round(1)  # with ties
POSITIVE, PROBABILITY, UNITS = RANDOM.random(300) < expit(LOGITS / 2), expit(LOGITS), range(300)


def test_the_threshold_is_the_best_point_of_scikit_learns_roc_curve():
    threshold = choose_threshold(POSITIVE, PROBABILITY)
    scores, (false, true, _) = at_threshold(POSITIVE, PROBABILITY, threshold, UNITS), roc_curve(POSITIVE, PROBABILITY)
    assert scores["sensitivity"] + scores["specificity"] - 1 == pytest.approx((true - false).max())
    (tn, fp), (fn, tp) = confusion_matrix(POSITIVE, threshold <= PROBABILITY)
    expected = {
        "sensitivity": tp / (tp + fn),
        "specificity": tn / (tn + fp),
        "ppv": tp / (tp + fp),
        "npv": tn / (tn + fn),
    }
    for key, value in expected.items():
        assert scores[f"{key}_interval"][0] < scores[key] == pytest.approx(value)


@pytest.mark.parametrize(
    ("positive", "expected"), [([0, 0, 1, 1], 0.3), ([1, 1, 0, 0], None), ([1, 1, 1, 1], None), ([0, 0, 0, 0], None)]
)
def test_it_lies_between_two_cases_and_must_beat_chance(positive, expected):
    assert choose_threshold(np.array(positive, bool), np.array([0.1, 0.2, 0.4, 0.9])) == pytest.approx(expected)


def test_calibration_agrees_with_scikit_learn():
    found = calibration(POSITIVE.astype(int), np.c_[1 - PROBABILITY, PROBABILITY], UNITS)
    assert found["brier"] == pytest.approx(brier_score_loss(POSITIVE, PROBABILITY))
    slope = LogisticRegression(C=1e9, tol=1e-8).fit(LOGITS[:, None], POSITIVE).coef_.item()
    assert found["slope"] == pytest.approx(slope, abs=1e-4)
    assert found["slope_interval"][0] < 0.5 < found["slope_interval"][1] < 1
    three, truth = softmax(LOGITS.reshape(100, 3), 1), np.arange(100) % 3
    assert calibration(truth, three, range(100))["brier"] == pytest.approx(brier_score_loss(truth, three))
    assert calibration(np.array([0, 1]), np.eye(2), "ab")["slope"] is None
