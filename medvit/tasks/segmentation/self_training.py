"""Learning from scans without a mask, and from the voxels that scribbles or a few drawn slices leave unlabelled.

Scribbles are spread before training. The budget is then split into cycles. At the end of each, where the rate has
fallen to zero, the network labels whole scans, and the next cycle draws most of its samples from those. Masks from the
middle of a schedule, also those of averaged weights, are too poor to teach anything.
"""

import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from torch import Tensor

from medvit.console import say
from medvit.device import ranks
from medvit.engines.norms import enter_training_mode
from medvit.engines.trainer import Trainer
from medvit.loading.cache import Cache
from medvit.loading.made_masks import MadeMasks, pack_mask
from medvit.loading.sampling import PatchStream
from medvit.optimization.schedule import PatchStage
from medvit.parallel import map_cases
from medvit.tasks.segmentation.plan import SegmentationPlan
from medvit.tasks.segmentation.teacher import Anatomy, Calibration, Teacher
from medvit.volumes.ignored import MUCH_IGNORED
from medvit.volumes.scribbles import is_scribbled, spread_scribbles

PACE_KNOWN_AT = 0.1  # the share of the budget at which the number of cycles is settled
MOST_CYCLES = 4
# The least that a cycle holds. Until then, a step on the drawn scans teaches more than one on the model's masks.
CYCLE_STEPS = 550
CYCLE_SAMPLES_PER_SCAN = 100
MIN_SCANS_PER_DRAWN = 0.25  # fewer would not repay the cycles
MIN_DICE = 0.85  # on the drawn scans; a teacher that has more to learn from them holds its student back
ROUND_SHARE = 0.05  # of the budget, for one round
PREDICTION_SPEEDUP = 4  # a voxel is predicted in about this fraction of the time that training on it takes
FEWEST_SCANS = 2  # of a round, for each rank
MOST_SCANS = 200
MIN_CONFIDENCE = 0.8  # of that on the drawn scans; another body part can give masks of the right size
KEPT_SHARE = 0.75  # of a round's plausible masks, the most confident
FEWEST_KEPT = 30  # masks of earlier rounds stay, as far as a round brings fewer
MIN_PLAUSIBLE_SHARE = 0.2  # with fewer, the plausible ones are so by chance
CALIBRATION_SCANS = 3
ANATOMY_SCANS = 12
MADE_PER_DRAWN = 2  # samples with the model's masks, for each one with a drawn mask
MOST_REPEATS = 2  # a model's mask comes up at most this many times as often as a drawn one
SPREAD = "spread2"  # the cache's part for spread scribbles; its number changes with the method


@dataclass
class Progress:
    """What a checkpoint stores.

    Attributes:
        restarts: those of the schedule, or None until they are settled.
        rounds: how many have passed. One follows each cycle but the last.
        scans_per_round: how many each may predict, once the first has settled that.
        tried: how many scans they have labelled, which is also the place in the rotation.
        masks: the packed masks now in use, by scan, the newest last.
        used: every scan whose mask has been in use.
        obstacle: why the last round that added no mask did not.
    """

    restarts: list[float] | None = None
    rounds: int = 0
    scans_per_round: int = 0
    tried: int = 0
    masks: dict[str, Tensor] = field(default_factory=dict)
    used: list[str] = field(default_factory=list)
    obstacle: str = "training ended before the model could label them"


class SelfTraining:
    """Gives a trainer's stream the masks that nobody drew.

    Args:
        unlabelled: the ids of the cached scans without a mask.
        folder: for the model's masks while training runs.
        fill_masks: also learn from the unlabelled voxels of masks that have many.
    """

    def __init__(
        self, plan: SegmentationPlan, cache: Cache, unlabelled: Sequence[str], folder: Path, fill_masks: bool = True
    ) -> None:
        self.plan = plan
        self.cache = cache
        self.unlabelled = list(unlabelled)
        self.folder = Path(folder)
        self.fill_masks = fill_masks and plan.ignore_label is not None
        self.progress = Progress()
        self.scribbled: list[str] = []
        self.scans: list[str] = []  # those that the model labels, in turn
        self._is_prepared = False

    def attach(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def _prepare(self) -> None:
        """Spread any scribbles, and find the scans to label. It waits for training, as a finished run has no cache."""
        if self._is_prepared:
            return
        self._is_prepared = True
        trainer = self.trainer
        self.stream = cast(PatchStream, trainer.loader.dataset)
        if not (isinstance(self.stream, PatchStream) and self.stream.cache is self.cache):
            self.progress.obstacle = "train::dataset is your own"
            return
        self.drawn = list(self.stream.data)
        # A mask that lacks a structure can neither judge the model's mask nor be joined with it.
        self.complete = [name for name in dict.fromkeys(self.drawn) if not self.cache.cases[name].unknown]
        if self.fill_masks:
            self.scribbled = [name for name in dict.fromkeys(self.drawn) if is_scribbled(self._drawn_mask(name))]
            ranks.on_first(self._spread)
            if ranks.rank() > 0:
                self._spread()  # nothing is missing, unless this machine has a disk of its own
        self.masks = MadeMasks(self.cache, dict.fromkeys(self.scribbled, SPREAD), self.folder)
        sparse = [name for name in self.complete if self.fill_masks and (self._mask(name) < 0).mean() > MUCH_IGNORED]
        if not self.complete:
            self.progress.obstacle = "no mask has every structure"
        elif len(scans := [*sparse, *self.unlabelled]) < MIN_SCANS_PER_DRAWN * len(self.complete):
            self.progress.obstacle = "they are too few beside those with a mask"
        else:
            self.scans = [scans[i] for i in np.random.default_rng([trainer.seed, 2]).permutation(len(scans))]

    def _drawn_mask(self, name: str) -> np.ndarray:
        return self.cache.load(name, "label")[0]

    def _mask(self, name: str) -> np.ndarray:
        return self.masks.load(name, "label")[0]

    def _spread(self) -> None:
        def spread(name: str) -> None:
            mask = spread_scribbles(self.cache.load(name, "image"), self._drawn_mask(name), self.plan.spacing)
            self.cache.save(name, SPREAD, mask[None])

        if missing := [name for name in self.scribbled if not self.cache.has(name, SPREAD)]:
            map_cases(spread, missing, "Spreading scribbles")

    def start(self) -> None:
        """Before the first step, also of a resumed run."""
        self._prepare()
        if self.scribbled:
            say(
                f"  fill_masks: the scribbles of {len(self.scribbled)} mask(s) are spread up to the image's "
                "edges. A part without a stroke of its own is taught as background."
            )
        if self._is_due:
            self._run_round(may_stop=False)  # a signal had cut it short
        if self.scribbled or self.progress.masks:
            self._serve()

    def after_step(self) -> bool:
        """Label scans if that is due. Returns whether the stream has changed."""
        if self.scans and self.progress.restarts is None and self.trainer.progress >= PACE_KNOWN_AT:
            self._settle_cycles()
        if not (self._is_due and self._run_round(may_stop=True)):
            return False
        self.trainer.loader.release()
        ranks.gather(None)  # no rank reads the old files from here on
        self._serve()
        return True

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)  # every rank tries
        for note in self.notes() if self.trainer.done else ():
            say(note)

    def _settle_cycles(self) -> None:
        by_steps = self.trainer.tally.steps / self.trainer.progress / CYCLE_STEPS
        by_samples = self._budget_samples / len(self.drawn) / CYCLE_SAMPLES_PER_SCAN
        cycles = int(min(by_steps, by_samples, MOST_CYCLES))
        self._restart_at([i / cycles for i in range(1, cycles)])
        if not self.progress.restarts:
            self.progress.obstacle = "the budget was too short to exhaust the drawn masks. Give more minutes"

    def _restart_at(self, shares: list[float] | None) -> None:
        self.progress.restarts = shares
        self.trainer.schedule = replace(self.trainer.schedule, restarts=tuple(shares or ()))

    @property
    def _budget_samples(self) -> float:
        """How many samples of the first size the whole budget holds, at the pace so far."""
        trainer = self.trainer
        per_step = self._first_stage.batch_size * trainer.accumulation_steps * ranks.world_size()
        return trainer.tally.steps * per_step / trainer.progress

    @property
    def _due_rounds(self) -> int:
        return self.trainer.schedule.cycle(self.trainer.progress)

    @property
    def _is_due(self) -> bool:
        return not self.trainer.done and self._due_rounds > self.progress.rounds

    @property
    def _first_stage(self) -> PatchStage:
        loader = self.trainer.loader
        return loader.stage_at(0) or PatchStage(self.plan.roi_size, loader.batch_size, 1)

    def _serve(self) -> None:
        """Have the stream draw from the model's masks too."""
        made = self.masks.serve(self.progress.masks)
        drawn = self.drawn * max(round(len(made) / MADE_PER_DRAWN / len(self.drawn)), 1)
        repeats = min(max(MADE_PER_DRAWN * len(self.drawn) // max(len(made), 1), 1), MOST_REPEATS)
        self.stream.draw_from([*drawn, *made * repeats], cast(Cache, self.masks))

    def _run_round(self, may_stop: bool) -> bool:
        """Label the next scans, if the model is ready for that. Returns whether the masks may have changed."""
        trainer = self.trainer
        progress = self.progress
        teacher = Teacher(trainer.network, self.plan, trainer.state.device, trainer.precision)
        count = progress.scans_per_round = progress.scans_per_round or self._affordable_scans(teacher)
        references = _in_turn(
            self.complete, progress.rounds * CALIBRATION_SCANS, min(count // 4 + 1, CALIBRATION_SCANS)
        )
        names = _in_turn(self.scans, progress.tried, max(count - len(references), FEWEST_SCANS * ranks.world_size()))
        ranks.copy_buffers_from_first(trainer.network)
        trainer.network.eval()
        drawn = [(self.cache.load(name, "image"), self._mask(name)) for name in references]
        calibration = ranks.on_first(lambda: teacher.calibrate(drawn))
        is_ready = calibration.dice >= MIN_DICE
        labelled = self._label(teacher, calibration, names, may_stop) if is_ready else {}
        enter_training_mode(trainer.network)
        if not is_ready:
            progress.obstacle = "the model had not yet learnt the drawn masks. Give more minutes"
        elif len(labelled) < len(names):
            return False
        else:
            self._keep({name: labelled[name] for name in names})
        progress.rounds = self._due_rounds
        if not progress.masks:  # the drawn masks gain most from one long cycle
            self._restart_at(list(trainer.schedule.restarts[: progress.rounds]))
        return is_ready

    def _affordable_scans(self, teacher: Teacher) -> int:
        """How many scans a round may predict. Voxels stand for time, so that a budget in steps needs no clock."""
        budget_voxels = self._budget_samples * math.prod(self._first_stage.size)
        shapes = [self.cache.load(name, "image").shape[1:] for name in self.scans[:ANATOMY_SCANS]]
        cost = np.mean([teacher.cost(shape) for shape in shapes])
        return min(int(ROUND_SHARE * PREDICTION_SPEEDUP * budget_voxels / cost), MOST_SCANS)

    def _label(
        self, teacher: Teacher, calibration: Calibration, names: Sequence[str], may_stop: bool
    ) -> dict[str, tuple[Tensor, float] | None]:
        """Each scan's packed mask and its confidence, or None if it is implausible. A signal leaves some out."""
        anatomy = Anatomy.of([self._mask(name) for name in self.complete[:ANATOMY_SCANS]], self.plan)
        labelled: dict[str, tuple[Tensor, float] | None] = {}
        for name in ranks.share_of(names):
            if may_stop and self.trainer.stop_signal:
                break
            mask, confidence = teacher.label(self.cache.load(name, "image"), calibration.bias, anatomy)
            if self.cache.cases[name].mask:
                drawn = self._mask(name)
                mask = np.where(drawn >= 0, drawn, mask)
            if confidence is None or confidence < MIN_CONFIDENCE * calibration.confidence:
                labelled[name] = None
            else:
                labelled[name] = pack_mask(mask), confidence
        return {name: result for part in ranks.gather(labelled) for name, result in part.items()}

    def _keep(self, labelled: Mapping[str, tuple[Tensor, float] | None]) -> None:
        """Put the best of a round's masks in the place of older ones."""
        progress = self.progress
        plausible = {name: result for name, result in labelled.items() if result is not None}
        if len(plausible) < MIN_PLAUSIBLE_SHARE * len(labelled):
            plausible = {}
            progress.obstacle = "the model's masks for them were unlike the drawn ones"
        best = sorted(plausible, key=lambda name: -plausible[name][1])[: math.ceil(KEPT_SHARE * len(plausible))]
        older = [(name, mask) for name, mask in progress.masks.items() if name not in labelled]
        newest = [*older, *((name, plausible[name][0]) for name in best)][-max(len(best), FEWEST_KEPT) :]
        progress.masks = dict(newest)
        progress.used = list(dict.fromkeys([*progress.used, *best]))
        progress.tried += len(labelled)
        say(f"  The model labelled {len(labelled)} scan(s), and training takes {len(best)} of those masks.")

    def record(self) -> dict[str, int]:
        """What was learnt without labels, for a summary's `training`."""
        used = set(self.progress.used)
        counts = {
            "unlabelled_scans": len(used.intersection(self.unlabelled)),
            "filled_masks": len(used.difference(self.unlabelled)),
            "spread_scribbles": len(self.scribbled),
            "cycles": len(self.progress.restarts) + 1 if self.progress.restarts else 0,
        }
        return {key: count for key, count in counts.items() if count}

    def notes(self) -> list[str]:
        if not self.unlabelled or "unlabelled_scans" in self.record():
            return []
        return [f"Nothing was learnt from the scans without a mask, as {self.progress.obstacle}."]

    def state_dict(self) -> dict[str, Any]:
        return {"self_training": vars(self.progress)} if self.scans else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._prepare()
        if self.scans:
            self.progress = Progress(**state["self_training"])
            self._restart_at(self.progress.restarts)


def _in_turn(names: Sequence[str], first: int, count: int) -> list[str]:
    """Up to `count` different names, from number `first` on, and then from the start."""
    return [names[(first + i) % len(names)] for i in range(min(count, len(names)))]
