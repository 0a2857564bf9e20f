import numpy as np
import pytest

from medvit.data.case import Split
from medvit.data.checks import channel_problems, label_problems, leaks
from medvit.data.survey import survey
from tests import synthetic
from tests.plans import plan_with, save_case

IMAGE, MASK = synthetic.scan(np.random.default_rng(0), (17, 1053))


@pytest.mark.parametrize(
    ("split", "leaked"),
    [(Split(("a",), ("b", "c")), ["b"]), (Split(("b",), (), ("a",)), ["a"]), (Split(("a", "b"), ("c",)), [])],
)
def test_a_copy_in_another_axis_order_is_found_across_a_split(tmp_path, split, leaked):
    cases = [
        save_case(tmp_path, "a", IMAGE),
        save_case(tmp_path, "b", IMAGE[::-1], affine=np.diag([-1.0, 1, 1, 1])),
        save_case(tmp_path, "c", IMAGE + 1),
    ]
    assert [leak[0] for leak in leaks(survey(cases, tmp_path / "cache")[0], split)] == leaked


def test_an_odd_channel_count_and_an_unknown_label_are_named(tmp_path):
    both = np.stack([IMAGE, IMAGE], -1)
    cases = [save_case(tmp_path, *case) for case in [("a", both, MASK), ("b", both, 0 * MASK), ("c", IMAGE, 0 * MASK)]]
    facts, _ = survey(cases, tmp_path / "cache")
    assert [problem[0] for problem in channel_problems(facts)] == ["c"]
    assert [problem[0] for problem in channel_problems(facts, 1)] == ["a", "b"]
    assert label_problems(cases, facts, plan_with((0, 17))) == ["a: has the label 1053, and the model's are 0, 17."]
    assert label_problems(cases, facts, plan_with((0, 17), ignore_label=1053)) == []
