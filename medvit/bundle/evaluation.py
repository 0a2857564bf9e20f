"""The `job` of evaluate.yaml: predict a labelled data set, and score it."""

from pathlib import Path

from medvit.bundle.card import headline
from medvit.bundle.configure import Request
from medvit.bundle.prediction import Prediction, raise_failures, unlabelled
from medvit.bundle.run_folder import RunFolder, check_outside
from medvit.bundle.scoring import SCORE_FILES, Scoring
from medvit.bundle.settings import AUTO, EvaluateSettings
from medvit.console import say, warn_all
from medvit.data.checks import channel_problems, label_problems
from medvit.data.documents import read_json
from medvit.data.manifests import read_manifest
from medvit.data.oddities import odd_cases
from medvit.data.plan import Plan
from medvit.data.segments import name_key
from medvit.data.splits import patients_of
from medvit.data.survey import survey
from medvit.engines import ranks
from medvit.engines.predictor import Predictor
from medvit.errors import MedvitError, raise_problems


class Evaluation(Prediction):
    settings: EvaluateSettings

    def __init__(self, request: Request[EvaluateSettings], plan: Plan) -> None:
        super().__init__(request, plan)  # type: ignore[arg-type]
        settings, source = self.settings, self.settings.path("dataset_dir")
        self.output = settings.path("output_dir")
        check_outside(settings.cache, source, "cache_dir")
        manifest = read_manifest(source, plan.task, plan.named_values or None)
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
        of_files = [f"{name}: {warning}" for name, facts in self.facts.items() for warning in facts.warnings]
        self.warnings = [*manifest.warnings, *of_files, *odd_cases(self.facts, plan.named_values, plan)]
        warn_all(self.warnings)
        self.patients = patients_of(manifest, settings.patient_regex)
        self.scans = unlabelled(self.cases)
        self.notes = [
            f"The mask value {value} is {theirs} in {source.name}, and {ours} to the model."
            for value, ours in zip(plan.label_values[1:], plan.classes[1:], strict=False)
            if (name_key(theirs := manifest.label_names.get(value, ours))) != name_key(ours) != f"label {value}"
        ]
        if not plan.named_values and any(case.segments for case in self.cases):
            taken = ", ".join(f"{name} for {value}" for value, name in sorted(manifest.label_names.items()))
            self.notes.append(f"The model's mask values have no names, so the segments are taken by number: {taken}.")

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
        columns = {"patient": self.patients}
        scoring = Scoring(
            self.output, self.cases, self.plan, settings.label_grid, settings.surface_tolerance_mm, columns=columns
        )
        scoring.warnings, scoring.removed_ml = [*notes, *self.warnings, *predictor.warnings], predictor.removed_ml
        summary = scoring.write(f"{run.root.name} on {settings.path('dataset_dir').name}", notes=notes)
        say(f"Score: {headline(summary)}\nReport: {self.output / 'report.html'}")
