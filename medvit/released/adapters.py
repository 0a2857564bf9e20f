"""Released functions and classes whose work is now a task's, in their released form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from medvit.bundle.settings import settings_type
from medvit.data.case import Case, Manifest, Split
from medvit.data.plan import Plan
from medvit.data.planner import Wishes
from medvit.data.survey import Facts
from medvit.tasks.bundles import STAGE_NAMES
from medvit.tasks.classification.task import ClassificationOptions
from medvit.tasks.options import AUTO
from medvit.tasks.results import score_results, write_results
from medvit.tasks.segmentation.task import SegmentationOptions
from medvit.tasks.task import REGISTRY, Results, find_task, task_of_plan

HEADLINES = {name: task.headline for name, task in REGISTRY.items()}
CONTENT = {name: task().report for name, task in REGISTRY.items()}
STAGES = {stage: settings_type(stage, SegmentationOptions, ClassificationOptions) for stage in STAGE_NAMES}
TrainSettings, InferenceSettings, EvaluateSettings = STAGES.values()


def make_plan(manifest: Manifest, split: Split, facts: Mapping[str, Facts], wishes: Wishes) -> Plan:
    return find_task(manifest.task)().plan(manifest, split, facts, wishes)


def unlabelled(cases: Sequence[Case]) -> list[Case]:
    return [case.unlabelled() for case in cases]


@dataclass
class Scoring:
    folder: Path
    cases: Sequence[Case]
    plan: Plan
    label_grid: str = "strict"
    tolerance_mm: float | None = None
    choose_filter: bool = False
    columns: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    filtered: list[int] = field(default_factory=list)

    def write(self, title: str, history: Sequence[Mapping] = (), notes: Sequence[str] = (), **extra: Any) -> dict:
        options = SegmentationOptions(
            surface_tolerance_mm=self.tolerance_mm, largest_component=self.choose_filter and AUTO
        )
        task, results = (
            task_of_plan(self.plan, options),
            Results(self.folder, self.cases, self.plan, self.label_grid, self.columns),
        )
        summary = write_results(task, results, score_results(task, results), title, history, notes, **extra)
        self.filtered = results.chosen.get("largest_component", [])
        return summary
