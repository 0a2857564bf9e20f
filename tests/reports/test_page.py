import shutil

import numpy as np
import pytest
from scipy.special import softmax

from medvit.atomic import write_json
from medvit.io.tables import write_table
from medvit.metrics import classification, segmentation
from medvit.reports.slices import View
from medvit.tasks.results import write_report

NAMES = ["<b>$x$ =A1", "=tail & 'co'"]
TITLE = "<script>document.title = 'ran'</script>"
SHAPE, SPACING = (36, 50, 18), (1.0, 1.0, 2.0)
HISTORY = [{"step": 50 * i, "minutes": i, "loss": 1 / i, "score": None if i % 2 else 1 - 1 / i} for i in range(1, 13)]
TRAINING = {"model": "iformer_tiny", "parameters": 1234567, "minutes": 3.0, "steps": 600, "weights": "final"}
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --no-sandbox"
)


def blob(shift):
    x, y, z = np.indices(SHAPE)
    inside = ((x - 14 - shift) / 8) ** 2 + ((y - 25) / 18) ** 2 + ((z - 9) / 4) ** 2 < 1
    return inside * np.where(y > 25, 1, 2)


def write(folder, task, rows, history=HISTORY):
    """Writes a report and returns the cases that it asked for."""
    summary = {"segmentation": segmentation, "classification": classification}[task].summarize(rows)
    write_json(folder / "summary.json", summary | {"task": task, "training": TRAINING})
    write_table(folder / "cases.csv", rows)
    image, asked = (blob(0) > 0) + np.random.default_rng(0).normal(0, 0.2, SHAPE), []

    def view_of(case):
        asked.append(case)
        masks = (blob(0), blob(int(case.removeprefix("<i>")))) if task == "segmentation" else ()
        return View(case, image, SPACING, *masks)

    write_report(folder, TITLE, history, view_of)
    return asked


def segmentation_rows(shifts):
    classes = {NAMES[0]: [1], NAMES[1]: [2]}
    return [row for s in shifts for row in segmentation.score_case(f"<i>{s}", blob(s), blob(0), SPACING, classes)]


def classification_rows():
    truth = np.arange(60) % 2
    logits = np.random.default_rng(0).normal(size=(60, 2)) + 1.5 * np.eye(2)[truth]
    logits[7] = [9, 0]
    cases = [f"<i>{i}" for i in range(60)]
    return classification.case_rows(cases, softmax(logits, axis=1), NAMES, [NAMES[i] for i in truth])


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS.split())


@pytest.mark.parametrize(
    ("task", "key", "pictures", "first_case"),
    [("segmentation", "mean_dice", 6, "<i>40"), ("classification", "auc", 9, "<i>7")],
)
def test_the_page_in_a_browser(browser, tmp_path, task, key, pictures, first_case):
    rows = segmentation_rows([*range(6), 40]) if task == "segmentation" else classification_rows()
    write(tmp_path, task, rows)
    page, requests, messages = browser.new_page(viewport={"width": 1200, "height": 900}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: messages.append(message.text))
    page.goto((tmp_path / "report.html").as_uri())
    page.screenshot(path=tmp_path / "page.png", full_page=True)

    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert messages == []
    assert page.title() == page.inner_text("h1") == TITLE
    assert page.locator("b, i, script").count() == 0
    assert page.locator("#classes td.text").all_inner_texts() == NAMES
    assert page.locator("#cases td").first.inner_text() == first_case
    summary = {"segmentation": segmentation, "classification": classification}[task].summarize(rows)
    assert page.inner_text(f"#{key}") == f"{summary[key]:.3f}"
    assert "{:.3f} to {:.3f}".format(*summary[f"{key}_interval"]) in page.locator(".tile").first.inner_text()
    for width in (1200, 400):
        page.set_viewport_size({"width": width, "height": 900})
        stretch = page.evaluate("[...document.images].map(i => i.width / i.height * i.naturalHeight / i.naturalWidth)")
        assert stretch == pytest.approx([1] * pictures, abs=0.02)
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_worst_and_the_median_cases_are_shown(tmp_path):
    asked = write(tmp_path, "segmentation", segmentation_rows(range(9)), history=[])
    assert asked[:3] == ["<i>8", "<i>7", "<i>4"]
    assert "Learning curves" not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_report_with_nothing_to_score(tmp_path):
    rows = segmentation.score_case("empty", blob(40), blob(40), SPACING, {"organ": [1]})
    assert write(tmp_path, "segmentation", rows) == []
    assert "organ is in no label" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_report_of_one_correct_case(tmp_path):
    assert write(tmp_path, "classification", classification.case_rows(["a"], [[0.9, 0.1]], "xy", ["x"])) == []
    assert "No case is labelled y" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("task", ["segmentation", "classification"])
def test_a_run_that_held_no_case_out_still_has_its_curves(tmp_path, task):
    write_json(tmp_path / "summary.json", {"task": task, "cases": 0, "notes": ["Every case was trained on."]})
    write_table(tmp_path / "cases.csv", [])
    write_report(tmp_path, "run", HISTORY, {}.__getitem__)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Every case was trained on." in page
    assert page.count("<img") == 1
