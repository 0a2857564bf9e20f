"""`medvit evaluate`, as the `job` of evaluate.yaml: predict a labelled data set, and score it."""

from pathlib import Path

from medvit.bundle.configure import Request
from medvit.bundle.settings import EvaluationSettings
from medvit.commands.predict import Prediction, raise_failures
from medvit.console import say, warn_all
from medvit.data.checks import channel_problems, file_warnings, label_problems
from medvit.data.oddities import odd_cases
from medvit.data.plan import Plan
from medvit.data.splits import patients_of
from medvit.data.survey import survey
from medvit.engines import ranks
from medvit.engines.predictor import Predictor
from medvit.errors import MedvitError, raise_problems
from medvit.io.documents import read_json
from medvit.runs.card import describe_score
from medvit.runs.folder import RunFolder, check_outside
from medvit.tasks.options import AUTO
from medvit.tasks.results import SCORE_FILES, score_results, write_results
from medvit.tasks.task import Results


class Evaluation(Prediction):
    settings: EvaluationSettings

    def __init__(self, request: Request[EvaluationSettings], plan: Plan) -> None:
        super().__init__(request, plan)  # type: ignore[arg-type]
        settings, source = self.settings, self.settings.path("dataset_dir")
        self.output = settings.path("output_dir")
        check_outside(settings.cache, source, "cache_dir")
        manifest = self.task.read(source, self.columns, plan)
        part = settings.split
        if part == AUTO:
            part = "test" if any(case.split == "test" for case in manifest.cases) else "all"
        self.cases = [case for case in manifest.cases if part in ("all", case.split)]
        if not self.cases:
            raise MedvitError(f"split: {source} marks no case as {part}. Set split: all.")
        self.facts, problems = ranks.on_first(
            lambda: survey(self.cases, settings.cache, settings.label_grid, plan.ignore_label)
        )
        problems += channel_problems(self.facts, plan.in_channels) + label_problems(self.cases, self.facts, plan)
        raise_problems([*manifest.problems, *problems], source)
        self.warnings = [
            *manifest.warnings,
            *file_warnings(self.facts),
            *odd_cases(self.facts, plan.named_values, plan),
        ]
        warn_all(self.warnings)
        self.patients = patients_of(manifest, settings.patient_regex)
        self.scans = [case.unlabelled() for case in self.cases]
        self.notes = self.task.label_notes(manifest, plan)

    def run(self, predictor: Predictor) -> Path:
        ranks.on_first(lambda: self.check_output(predictor, [self.output / name for name in SCORE_FILES]))
        predictor.known = set(self.warnings)
        predictor.run()
        raise_failures(predictor)
        ranks.on_first(lambda: self._score(predictor))
        return self.output

    def _score(self, predictor: Predictor) -> None:
        settings, run = self.settings, RunFolder(self.settings.path("bundle_root"))
        trained_on = set(read_json(run.provenance)["training_images"]) if run.provenance.exists() else set()
        notes = list(self.notes)
        if seen := sum(facts.image_digest in trained_on for facts in self.facts.values()):
            notes.append(f"The model was trained on {seen} of these {len(self.cases)} scans, so the score is too high.")
        warn_all(notes)
        results = Results(self.output, self.cases, self.plan, settings.label_grid, {"patient": self.patients})
        results.warnings, results.findings = [*notes, *self.warnings, *predictor.warnings], predictor.findings
        title = f"{run.root.name} on {settings.path('dataset_dir').name}"
        summary = write_results(self.task, results, score_results(self.task, results), title, notes=notes)
        say(f"Score: {describe_score(summary)}\nReport: {self.output / 'report.html'}")
