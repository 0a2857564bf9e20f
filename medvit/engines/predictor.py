"""From files to results, one scan at a time. A bad scan is noted, and the rest go on."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import IterationEvents, SupervisedEvaluator
from torch import Tensor, nn

from medvit.console import warn
from medvit.data.case import Case
from medvit.data.plan import Plan
from medvit.data.tables import write_table
from medvit.data.volumes import write_volume
from medvit.engines import ranks
from medvit.engines.inferers import logits_in_slabs, needs_slabs
from medvit.engines.progress import showing
from medvit.engines.runtime import explain_out_of_memory, keep_freed_memory
from medvit.engines.trainer import silence_exception_log
from medvit.errors import MedvitError, root_cause
from medvit.metrics.classification import case_rows
from medvit.transforms.postprocess import describe_removed


class Scans:
    """Preprocessed scans. `data` holds cases, or dictionaries with an `image` path as in any MONAI bundle."""

    def __init__(self, data: Sequence[Case | dict[str, Any]], transform: Callable) -> None:
        self.data, self.transform = data, transform

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> dict[str, Any]:
        item = self.data[index]
        return self.transform({"case": item} if isinstance(item, Case) else item)


class Predictor(SupervisedEvaluator):
    """Each iteration's output is the dictionary after `postprocessing`, or is empty if the scan failed.

    Attributes:
        failures: after a run, a sentence for each scan that failed on any rank.
        warnings: likewise, for each thing that was odd. Those in `known` are not said again.
        removed_ml: likewise, by case id, what `largest_component` took from each class.
    """

    def __init__(
        self,
        device: torch.device,
        dataset: Scans,
        network: nn.Module,
        inferer: Any,
        postprocessing: Callable,
        precision: str = "fp32",
        val_handlers: list | None = None,
    ) -> None:
        indices = ranks.share_of(range(len(dataset)))
        super().__init__(device, indices, network, inferer=inferer, decollate=False)
        silence_exception_log(self.logger)
        self.dataset, self.postprocessing, self.precision = dataset, postprocessing, precision
        handlers = [handler for handler in val_handlers or [] if handler is not None]
        self._register_handlers(handlers)
        self.writers = [handler for handler in handlers if isinstance(handler, MaskWriter | TableWriter)]
        self.failures: list[str] = []
        self.warnings: list[str] = []
        self.known: set[str] = set()
        self.removed_ml: dict[str, dict[str, float]] = {}
        self._unsaid: list[str] = []  # only the first rank prints

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        self.failures, self.warnings, self._unsaid, self.removed_ml = [], [], [], {}
        if self.state.device.type == "cpu":
            keep_freed_memory()
        if self.state.epoch_length:
            with showing(self, "Predicting"):
                super().run(global_epoch)
        self.failures = [failure for part in ranks.gather(self.failures) for failure in part]
        self.warnings = [warning for part in ranks.gather(self.warnings) for warning in part]
        self.removed_ml = dict(sorted(item for part in ranks.gather(self.removed_ml) for item in part.items()))
        for warning in itertools.chain(*ranks.gather(self._unsaid)):
            warn(warning)
        for writer in self.writers:
            if isinstance(writer, TableWriter):
                writer.write()

    def _iteration(self, engine: Any, index: Any) -> dict:
        self.state.output = {}
        try:
            with explain_out_of_memory("Turn save_probabilities off, or set device: cpu."), self.mode(self.network):
                data = self.dataset[index]
                for warning in data.get("warnings", ()):
                    self._warn(warning)
                self.state.output = self.postprocessing({**data, "pred": self._predict(data["image"][None])})
                if removed_ml := self.state.output.get("removed_ml"):
                    self.removed_ml[data["case"].id] = removed_ml
                    self._warn(describe_removed(data["case"].id, removed_ml))
        except (RuntimeError, MedvitError) as error:
            cause, item = root_cause(error), self.dataset.data[index]
            if not isinstance(cause, MedvitError) or isinstance(cause, OSError):
                raise
            self.failures.append(f"{item.id}: {cause}" if isinstance(item, Case) else str(cause))
            return {}
        self.fire_event(IterationEvents.FORWARD_COMPLETED)
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output

    def _warn(self, warning: str) -> None:
        if not any(line.endswith(warning) for line in self.known):
            self.warnings.append(warning)
            (self._unsaid.append if ranks.rank() else warn)(warning)

    def _predict(self, image: Tensor) -> Tensor | Iterator[Tensor]:
        slabs = map(_finite, logits_in_slabs(self.inferer, image, self.network, self.state.device, self.precision))
        return slabs if needs_slabs(self.inferer, image) else next(slabs)


def _finite(logits: Tensor) -> Tensor:
    if not logits.float().sum().isfinite():
        raise MedvitError("the network's output is not finite. Check the scan's intensities, or set precision: fp32.")
    return logits


class MaskWriter:
    """Writes `<case>.nii.gz`, and `probabilities/<case>.nii.gz` where the output has them."""

    def __init__(self, output_dir: str) -> None:
        self.folder = Path(output_dir)

    def paths(self, cases: Sequence[Case]) -> list[Path]:
        return [self.folder / f"{case.id}.nii.gz" for case in cases]

    def attach(self, engine: Predictor) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: self._write(engine.state.output))

    def _write(self, output: dict[str, Any]) -> None:
        if output:
            (path,), geometry = self.paths([output["case"]]), output["geometry"]
            place = geometry.affine, geometry.oriented, geometry.forms
            write_volume(path, output["pred"], *place)
            if "probabilities" not in output:
                (self.folder / "probabilities" / path.name).unlink(missing_ok=True)  # they were an older mask's
            else:
                write_volume(self.folder / "probabilities" / path.name, output["probabilities"], *place)


class TableWriter:
    """Writes `predictions.csv`."""

    def __init__(self, output_dir: str, plan: Plan) -> None:
        self.path, self.plan = Path(output_dir) / "predictions.csv", plan
        self._found: dict[str, Any] = {}

    def paths(self, cases: Sequence[Case]) -> list[Path]:
        return [self.path]

    def attach(self, engine: Predictor) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: self._note(engine.state.output))

    def _note(self, output: dict[str, Any]) -> None:
        if output:
            self._found[output["case"].id] = output["pred"]

    def write(self) -> None:
        found = dict(sorted(item for part in ranks.gather(self._found) for item in part.items()))
        if found:
            rows = case_rows(list(found), list(found.values()), self.plan.classes)  # type: ignore[arg-type]
            ranks.on_first(lambda: write_table(self.path, rows))
