"""Scores the predictions that were written to disk, and writes summary.json, cases.csv and report.html."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from medvit.atomic import write_json
from medvit.console import warn_all
from medvit.data.body import bounding_box, find_body
from medvit.data.case import Case, Volume
from medvit.data.masks import read_mask
from medvit.data.orientation import to_ras
from medvit.data.parallel import map_cases
from medvit.data.plan import Plan
from medvit.data.survey import fill_all_padding, intensity_range
from medvit.data.tables import read_own_table, write_table
from medvit.data.volumes import read_file, read_image, write_volume
from medvit.metrics import classification, segmentation
from medvit.metrics.cautions import scarce_warnings, unlearnt_classes, unlearnt_warning
from medvit.metrics.headlines import HEADLINES
from medvit.reports.page import write_report
from medvit.reports.slices import View
from medvit.transforms.postprocess import describe_removed, keep_largest
from medvit.transforms.preprocess import class_indices

SCORE_FILES = ("summary.json", "cases.csv", "history.json", "report.html")
MIN_FILTER_GAIN = 1e-4  # of a class's mean Dice
# The filter must help in so many cases, or in two of a set that is large enough to have shown its harm.
MIN_HELPED, LARGE_SET = 6, 20

Rows = list[dict[str, Any]]


def view_of(case: Case, plan: Plan, label_grid: str = "strict", prediction: Path | None = None) -> View:
    """A case in RAS order, less any air that the plan crops, with its mask and prediction as class indices."""

    def indices(mask: Volume) -> np.ndarray:
        return class_indices(to_ras(mask).data[0], plan, case.id)

    stored = read_image(case)
    image = to_ras(stored)
    fill_all_padding(image.data)
    truth = None if case.mask is None else indices(read_mask(case, stored, label_grid))
    predicted = None if prediction is None else indices(Volume(_read_values(prediction)[None], stored.affine))
    shown = np.zeros(image.data.shape[1:], bool)
    shown[find_body(image.data, image.spacing, list(map(intensity_range, image.data))) if plan.crop else ...] = True
    for mask in (truth, predicted):
        shown |= mask is not None and mask > 0
    box = bounding_box(shown)
    channels = [(channel.name, data[box]) for channel, data in zip(plan.channels, image.data, strict=True)]
    truth, predicted = (None if mask is None else mask[box] for mask in (truth, predicted))
    return View(case.id, channels[0][1], image.spacing, truth, predicted, oriented=image.oriented, channels=channels)


def _read_values(path: Path) -> np.ndarray:
    return read_file(path).data[0]


@dataclass
class Scoring:
    """`folder/predictions` holds the predictions for `cases`.

    Attributes:
        choose_filter: try keeping only each class's largest part, and rewrite the masks where that scores higher.
        columns: more columns for cases.csv, each by case id.
        filtered: afterwards, the mask values for which the filter was chosen.
        several_parts: mask values that the filter must spare, as some training mask has several parts of them.
        removed_ml: by case id, what the filter has taken from each class.
        warnings: what was said of the data and the predictions, to repeat in the summary.
    """

    folder: Path
    cases: Sequence[Case]
    plan: Plan
    label_grid: str = "strict"
    tolerance_mm: float | None = None
    choose_filter: bool = False
    columns: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    filtered: list[int] = field(default_factory=list)
    several_parts: Collection[int] = ()
    removed_ml: dict[str, dict[str, float]] = field(default_factory=dict)
    warnings: Sequence[str] = ()

    def write(self, title: str, history: Sequence[Mapping] = (), notes: Sequence[str] = (), **extra: Any) -> dict:
        return self.report(*self.score(), title, history, notes, **extra)

    def score(self) -> tuple[Rows, dict[str, Any]]:
        """A row for each case or structure in it, and their summary."""
        if not self.cases:
            return [], {HEADLINES[self.plan.task].key: None, "cases": 0, "notes": []}
        return self._score_masks() if self.plan.segments else self._score_classes()

    def report(
        self,
        rows: Rows,
        scores: Mapping[str, Any],
        title: str,
        history: Sequence[Mapping] = (),
        notes: Sequence[str] = (),
        **extra: Any,
    ) -> dict:
        unlearnt = unlearnt_classes(scores)
        alarms = [unlearnt_warning(unlearnt, self.plan.segments, extra.get("training"))] if unlearnt else []
        alarms += scarce_warnings(scores)
        alarms += [describe_removed(case, amounts) for case, amounts in self.removed_ml.items() if self.filtered]
        warn_all(alarms)
        removals = [describe_removed(case, amounts) for case, amounts in self.removed_ml.items()]
        warnings = list(dict.fromkeys([*alarms, *self.warnings, *removals]))
        summary = {"task": self.plan.task, **scores, "notes": [*scores["notes"], *notes], "warnings": warnings, **extra}
        summary["unlearnt_classes"] = unlearnt
        if self.removed_ml:
            rows = [{**row, "removed_ml": self.removed_ml.get(row["case"], {}).get(row["class"], 0.0)} for row in rows]
        if self.plan.segments:
            summary["class_names"] = self.plan.classes[1:]
        write_table(self.folder / "cases.csv", rows)
        write_json(self.folder / "history.json", list(history))
        write_json(self.folder / "summary.json", summary)
        by_id = {case.id: case for case in self.cases}
        write_report(self.folder, title, history, lambda name: self._view(by_id[name]))
        return summary

    def _view(self, case: Case) -> View:
        return view_of(case, self.plan, self.label_grid, self._path(case) if self.plan.segments else None)

    def _path(self, case: Case) -> Path:
        return self.folder / "predictions" / f"{case.id}.nii.gz"

    def _with_columns(self, rows: Rows) -> Rows:
        columns = {key: values for key, values in self.columns.items() if values}
        return [{**row, **{key: values[row["case"]] for key, values in columns.items()}} for row in rows]

    def _score_classes(self) -> tuple[Rows, dict[str, Any]]:
        written = {row["case"]: row for row in read_own_table(self.folder / "predictions" / "predictions.csv")}
        names = self.plan.classes
        probabilities = np.array(
            [[written[case.id][classification.PROBABILITY + name] for name in names] for case in self.cases], float
        )
        ids, truth = [case.id for case in self.cases], [str(case.class_name) for case in self.cases]
        rows = self._with_columns(classification.case_rows(ids, probabilities, names, truth))
        return rows, classification.summarize(rows)

    def _score_masks(self) -> tuple[Rows, dict[str, Any]]:
        scored = map_cases(self._score_case, self.cases, "Scoring")
        rows, filtered_rows = (self._with_columns([row for pair in scored for row in pair[i]]) for i in (0, 1))
        summary = segmentation.summarize(rows)
        if not self.choose_filter or self.plan.regions:
            return rows, summary
        filtered = segmentation.summarize(filtered_rows)
        before, after = segmentation.ScoreTable(rows), segmentation.ScoreTable(filtered_rows)
        names = [name for i, name in enumerate(before.classes) if self._filter_helps(name, i, before, after)]
        both = {"mean_dice_unfiltered": summary["mean_dice"], "mean_dice_all_filtered": filtered["mean_dice"]}
        if names:
            self.filtered = [self.plan.structures[name][0] for name in names]
            map_cases(self._filter_file, self.cases, "Filtering")
            for old, new in zip(rows, filtered_rows, strict=True):
                if old["class"] in names and (ml := old["predicted_ml"] - new["predicted_ml"]):
                    self.removed_ml.setdefault(old["case"], {})[old["class"]] = ml
            rows = [new if old["class"] in names else old for old, new in zip(rows, filtered_rows, strict=True)]
            summary = segmentation.summarize(rows)
            summary["notes"].append(
                "These cases chose to keep only the largest part of some classes, which flatters their score a "
                f"little. Without that, the mean Dice is {both['mean_dice_unfiltered']:.4f}."
            )
        return rows, {**summary, **both, "filtered_classes": names}

    def _filter_helps(self, name: str, i: int, before: segmentation.ScoreTable, after: segmentation.ScoreTable) -> bool:
        if self.plan.structures[name][0] in self.several_parts or (before.values["lesions"][:, i] > 1).any():
            return False
        if (after.values["missed_lesions"][:, i] > before.values["missed_lesions"][:, i]).any():
            return False
        gains = after.values["dice"][:, i] - before.values["dice"][:, i]
        gains = gains[np.isfinite(gains)]
        return bool(
            (gains > 0).sum() >= (2 if len(gains) >= LARGE_SET else MIN_HELPED) and gains.mean() > MIN_FILTER_GAIN
        )

    def _score_case(self, case: Case) -> tuple[Rows, Rows]:
        def score(mask: np.ndarray) -> Rows:
            structures, ignored = self.plan.structures, self.plan.ignore_label
            return segmentation.score_case(
                case.id, mask, truth.data[0], truth.spacing, structures, ignored, tolerance, truth.voxel_mm3
            )

        truth, tolerance = read_mask(case, read_image(case), self.label_grid), self.tolerance_mm or 1.0
        predicted = _read_values(self._path(case))
        rows = score(predicted)
        if not self.choose_filter or self.plan.regions:
            return rows, rows
        filtered = keep_largest(predicted, self.plan.label_values[1:])
        return rows, rows if np.array_equal(filtered, predicted) else score(filtered)

    def _filter_file(self, case: Case) -> None:
        volume = read_file(self._path(case))
        mask = keep_largest(volume.data[0], self.filtered)
        write_volume(self._path(case), mask, volume.affine, volume.oriented, volume.forms)
