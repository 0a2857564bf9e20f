import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from medvit.atomic import write_json
from medvit.commands.compare import compare
from medvit.errors import MedvitError
from medvit.io.tables import read_own_table, write_table
from medvit.metrics import classification, segmentation

DICE = np.random.default_rng(0).uniform(0.6, 0.9, 40)


def segmentation_rows(scores, name="organ", first=0, truth_ml=1.0):
    others = dict.fromkeys(segmentation.MEASURES, 1.0) | {"truth_ml": truth_ml}
    return [{"case": f"c{i}", "class": name, **others, "dice": float(score)} for i, score in enumerate(scores, first)]


def classification_rows(positive):
    cases = [f"c{i}" for i in range(len(positive))]
    labels = ["ab"[i % 2] for i in range(len(positive))]
    return classification.case_rows(cases, np.stack([1 - positive, positive], 1), "ab", labels)


@pytest.fixture
def run(tmp_path):
    def make(name, rows, **settings):
        folder, task = tmp_path / name, "segmentation" if "dice" in rows[0] else "classification"
        classes = {row["class"]: {} for row in rows} if task == "segmentation" else {"a": {}, "b": {}}
        training = {"parameters": 1200, "minutes": 2.0 + settings.get("seed", 0)}
        write_json(folder / "eval/summary.json", {"task": task, "classes": classes, "training": training})
        write_table(folder / "eval/cases.csv", rows)
        write_json(folder / "configs/settings.json", {"output_dir": str(folder), "fold": 0, "seed": 0, **settings})
        return folder

    return make


def test_the_interval_is_that_of_a_paired_test_whatever_the_row_order(run):
    other = DICE + np.random.default_rng(1).normal(0.01, 0.01, 40)
    runs = [run("a", segmentation_rows(DICE), model="x"), run("b", segmentation_rows(other)[::-1], model="y")]
    first, second = compare(runs).entries
    expected = stats.ttest_rel(other, DICE).confidence_interval()
    assert second.interval == pytest.approx(list(expected), abs=5e-4)
    assert (first.verdict, second.verdict, second.settings) == ("reference", "better", {"model": "y"})
    assert compare(runs[::-1]).entries[1].verdict == "worse"


def test_seeds_form_a_row_and_their_spread_counts_as_noise(run):
    shifts = {"rising": [0, 0.02, -0.02], "flat": [0.005, 0.025, -0.015]}
    runs = [
        run(f"{ramp}{seed}", segmentation_rows(DICE + shift), seed=seed, model_args={"ramp": ramp, "depth": 2})
        for ramp, values in shifts.items()
        for seed, shift in enumerate(values)
    ]
    comparison = compare(runs)
    _, flat = comparison.entries
    assert (flat.runs, flat.settings) == (["flat0", "flat1", "flat2"], {"model_args::ramp": "flat"})
    expected = (DICE.mean() + 0.005, 0.02, 0.005, 3)
    assert (flat.score, flat.deviation, flat.difference, flat.minutes) == pytest.approx(expected, abs=1e-5)
    assert flat.verdict == "within the noise"
    assert f"{flat.score:.4f} ± 0.0200" in comparison.text()
    assert compare(runs[::3]).entries[1].verdict == "better"


def test_folders_of_scores_are_compared_by_auc(run):
    truth, noise = np.arange(60) % 2, np.random.default_rng(0).uniform(size=60)
    weak, strong = 0.9 * noise + 0.1 * truth, 0.6 * noise + 0.4 * truth
    comparison = compare([run(name, classification_rows(p)) / "eval" for name, p in (("a", weak), ("b", strong))])
    assert [entry.runs for entry in comparison.entries] == [["a/eval"], ["b/eval"]]
    assert comparison.entries[1].difference == pytest.approx(roc_auc_score(truth, strong) - roc_auc_score(truth, weak))


def test_settings_stay_text_in_every_format(run, tmp_path):
    name = "=a_b|[red]50%"
    runs = [run("a", segmentation_rows(DICE), model="x"), run("b", segmentation_rows(DICE - 0.1), model=name)]
    assert name in compare(runs, tmp_path).text()
    row = read_own_table(tmp_path / "compare.csv")[1]
    assert (row["model"], float(row["difference"])) == (name, pytest.approx(-0.1, abs=1e-5))
    assert r"| =a\_b\|\[red\]50% |" in (tmp_path / "compare.md").read_text(encoding="utf-8")
    assert r"& =a\_b\textbar{}{[}red]50\% &" in (tmp_path / "compare.tex").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (segmentation_rows(DICE, first=1), "different cases: only one has c0, c40"),
        (segmentation_rows(DICE, name="tumour"), "different classes"),
        (segmentation_rows(DICE, truth_ml=2.0), "different labels"),
        (classification_rows(DICE), "different tasks"),
        (classification_rows(DICE[:1]), "no auc to compare"),
        ([{"case": "c0", "class": "organ", "dice": "high"}], "not as medvit writes them"),
    ],
)
def test_runs_that_cannot_be_paired_are_refused(run, rows, message):
    with pytest.raises(MedvitError, match=message):
        compare([run("a", segmentation_rows(DICE)), run("b", rows)])


def test_a_folder_without_scores_or_given_twice_is_refused(run, tmp_path):
    with pytest.raises(MedvitError, match="has no eval/summary.json"):
        compare([tmp_path])
    with pytest.raises(MedvitError, match="each once"):
        compare([run("a", segmentation_rows(DICE))] * 2)
