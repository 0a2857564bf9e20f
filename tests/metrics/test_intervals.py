import numpy as np
import pytest
from scipy import stats

from medvit.metrics.intervals import auc_interval, bootstrap, for_few, paired_difference, resamples, units_of


def mean_of(values):
    return lambda weights: weights @ values / weights.sum()


def test_the_interval_of_a_mean_is_scipys_and_repeats():
    values = np.random.default_rng(1).exponential(size=200)
    expected = stats.bootstrap([values], np.mean, method="percentile", random_state=2).confidence_interval
    (interval,) = bootstrap(mean_of(values), range(200))
    assert interval == pytest.approx(list(expected), abs=0.02)
    assert bootstrap(mean_of(values), range(200)) == [interval]


def test_copies_of_a_patients_scan_do_not_narrow_the_interval():
    values = np.random.default_rng(1).normal(size=30)
    copies = [{"case": f"{p}-{i}", "patient": p} for p in range(30) for i in range(9)]
    (alone,) = bootstrap(mean_of(values), units_of(copies[::9]))
    (together,) = bootstrap(mean_of(values.repeat(9)), units_of(copies))
    assert together == pytest.approx(alone)


def test_cases_without_a_patient_are_drawn_apart():
    rows = [{"case": "a", "patient": ""}, {"case": "b", "patient": None}, {"case": "c", "patient": "a"}]
    assert len(set(units_of(rows))) == 3
    assert {weights.sum() for weights in resamples(units_of(rows))} == {3}


def test_one_patient_has_no_interval():
    assert bootstrap(mean_of(np.arange(3)), ["p"] * 3) == [None]


def test_pairing_removes_the_spread_between_cases():
    values = np.random.default_rng(1).normal(size=40)
    difference, interval = paired_difference([mean_of(values)], [mean_of(values + 0.01)], range(40))
    assert [difference, *interval] == pytest.approx([0.01] * 3)


def test_the_spread_between_seeds_has_its_standard_error():
    shifts = np.linspace(-1, 1, 12)
    seeds = [mean_of(np.full(5, shift)) for shift in shifts]
    _, interval = paired_difference([mean_of(np.zeros(5))], seeds, range(5))
    assert interval == pytest.approx(np.array([-1.96, 1.96]) * stats.sem(shifts), rel=0.1)


@pytest.mark.parametrize(("true", "each"), [(0.7, 2), (0.9, 3), (0.95, 10)])
def test_the_interval_of_an_auc_covers_at_small_counts(true, each):
    rng, shift = np.random.default_rng(0), np.sqrt(2) * stats.norm.ppf(true)
    found = [(rng.normal(shift, 1, (each, 1)) > rng.normal(0, 1, each)).mean() for _ in range(400)]
    assert np.mean([low <= true <= high for low, high in (auc_interval(auc, each, each) for auc in found)]) > 0.9


def test_a_few_cases_get_students_interval():
    values = np.array([0.52, 0.61, 0.55, 0.66])
    (drawn,) = bootstrap(mean_of(values), range(4))
    assert for_few(drawn, values.mean(), 4) == pytest.approx(
        stats.t.interval(0.95, 3, values.mean(), stats.sem(values)), abs=0.02
    )
    assert for_few([1, 1], 1, 4) == pytest.approx([0.025**0.25, 1])
