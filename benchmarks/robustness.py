"""How a run holds on scans unlike its own: `python -m benchmarks.robustness RUN DATA`.

It scores the validation cases of a segmentation by mean Dice, or of a classification by AUC, plain and after each
change. Where the view changes, the plain masks are cropped alike, since cropping alone moves Dice. The changes share
no code with medvit's augmentation, and are made to the scan as it is stored.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage, stats

import medvit
from benchmarks.common import store
from benchmarks.trials import markdown_table
from medvit.datasets.case import Case
from medvit.errors import RunError
from medvit.io.documents import read_json
from medvit.io.orientation import to_ras
from medvit.io.voxels import Volume
from medvit.metrics.segmentation import dice
from medvit.model import Model
from medvit.planning.plan import Plan
from medvit.runs.folder import RunFolder
from medvit.training.selection import prediction_columns
from medvit.volumes.masks import read_mask
from medvit.volumes.scans import read_image

FAT_HU = -50  # a channel whose darkest voxels lie below this is CT

# The share of the scan's length that is seen along x, y and z.
VIEWS = {"more_air": (1.25, 1.25, 1.25), "narrower_view": (0.75, 0.75, 1), "slab": (1, 1, 0.5)}


def limits(channel: np.ndarray) -> np.ndarray:
    return np.percentile(channel[::2, ::2], [0.5, 99.5])


def extreme_voxels(channel: np.ndarray, spacing: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Twenty voxels that lie 50 times the scan's range above it."""
    low, high = limits(channel)
    spoilt = channel.copy()
    spoilt[*rng.integers(channel.shape, size=(20, 3)).T] = high + 50 * (high - low)
    return spoilt


def bias_field(channel: np.ndarray, spacing: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random quadratic from 0.7 to 1.3 over the scan. CT has none."""
    if limits(channel)[0] < FAT_HU:
        return channel
    x, y, z = np.ix_(*(np.linspace(-1, 1, length, dtype=np.float32) for length in channel.shape))
    terms = (x, y, z, x * x, y * y, z * z, x * y, x * z, y * z)
    quadratic = sum(float(rng.normal()) * term for term in terms)
    return channel * (0.7 + 0.6 * (quadratic - quadratic.min()) / np.ptp(quadratic))


def blur(channel: np.ndarray, spacing: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A Gaussian whose deviation is one voxel of the finest axis, and as many mm along the others."""
    return ndimage.gaussian_filter(channel, spacing.min() / spacing)


def noise(channel: np.ndarray, spacing: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """25 HU in CT, and otherwise Rician noise of 5% of the scan's range."""
    low, high = limits(channel)
    real, imaginary = rng.standard_normal((2, *channel.shape), np.float32)
    if low < FAT_HU:
        return channel + 25 * real
    sigma = 0.05 * (high - low)
    return np.hypot(channel + sigma * real, sigma * imaginary)


def inverted(channel: np.ndarray, spacing: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return channel.max() - channel


def remapped(channel: np.ndarray, spacing: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Air stays dark, the darkest tissue becomes the brightest, and the rest falls, rises and falls again."""
    low, high = limits(channel)
    tissue = channel[channel > low + 0.05 * (high - low)]
    return np.interp(channel, [low, *np.percentile(tissue, [10, 45, 75, 98])], [0, 1000, 300, 600, 150])


Change = Callable[[np.ndarray, np.ndarray, np.random.Generator], np.ndarray]
CHANGES: dict[str, Change] = {
    change.__name__: change for change in (extreme_voxels, bias_field, blur, noise, inverted, remapped)
}
CONTRASTS = ("inverted", "remapped")


def view_box(shape: Sequence[int], shares: Sequence[float], centre: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The start and size of a view. A smaller one lies around `centre`, and a larger one around the scan."""
    size = np.maximum(np.round(np.multiply(shape, shares)), 1).astype(int)
    spare = np.subtract(shape, size)
    inside = np.clip(np.round(centre - size / 2), 0, np.abs(spare)).astype(int)
    return np.where(spare < 0, spare // 2, inside), size


def in_view(voxels: np.ndarray, start: np.ndarray, view: np.ndarray) -> np.ndarray:
    """Copy the voxels into `view`, whose first lies at `start` among them. It keeps its values where they end."""
    low = np.maximum(start, 0)
    high = np.minimum(start + view.shape, voxels.shape)
    view[*map(slice, low - start, high - start)] = voxels[*map(slice, low, high)]
    return view


def air_like(channel: np.ndarray, size: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """CT's air is flat. Any other has faint noise, so that it cannot be told for padding."""
    low, high = limits(channel)
    return np.full(size, low) if low < FAT_HU else rng.rayleigh(0.01 * (high - low), size)


@dataclass
class Tally:
    """For each case, its classes' Dice or probabilities after a change, and plain in the same view."""

    changed: list[np.ndarray] = field(default_factory=list)
    plain: list[np.ndarray] = field(default_factory=list)
    warned: int = 0
    refused: int = 0


def predict(model: Model, case: Case, scan: Volume, tally: Tally) -> np.ndarray:
    """The mask or the probabilities. A scan that is refused is counted, and predicted all the same."""
    scan = replace(scan, data=scan.data.astype(np.float32))
    try:
        output = model.outputs({"case": case.unlabelled(), "image": scan})
        tally.warned += bool(output.get("warnings"))
    except RunError:
        output = model.outputs({"case": replace(case.unlabelled(), allow_unlike=True), "image": scan})
        tally.refused += 1
    return np.asarray(output["pred"])


def class_scores(prediction: np.ndarray, truth: np.ndarray | None, plan: Plan) -> np.ndarray:
    """Each structure's Dice, or NaN where both masks lack it. Without a mask, the probabilities themselves."""
    if truth is None:
        return prediction
    counted = truth != plan.ignore_label if plan.ignore_label is not None else np.ones(truth.shape, bool)
    drawn = counted & ((prediction != 0) | (truth != 0))
    predicted = prediction[drawn]
    true = truth[drawn]
    return np.array(
        [dice(np.isin(predicted, values), np.isin(true, values)) for values in plan.structures.values()], float
    )


def tally_case(model: Model, case: Case, tallies: dict[str, Tally], seed: int) -> None:
    stored = read_image(case)
    scan = to_ras(stored)
    shape = scan.data.shape[1:]
    truth = to_ras(read_mask(case, stored, model.settings.label_grid)).data[0] if model.plan.label_values else None
    centre = np.divide(shape, 2) if truth is None or not truth.any() else np.argwhere(truth).mean(0)
    plain = predict(model, case, scan, tallies["plain"])
    for name, tally in tallies.items():
        rng = np.random.default_rng([seed, *name.encode()])
        seen_plain = prediction = plain
        seen_truth = truth
        if name in VIEWS:
            start, size = view_box(shape, VIEWS[name], centre)
            data = np.stack([in_view(channel, start, air_like(channel, size, rng)) for channel in scan.data])
            affine = scan.affine @ from_matvec(np.eye(3), start)
            prediction = predict(model, case, replace(scan, data=data, affine=affine), tally)
            if truth is not None:
                seen_truth = in_view(truth, start, np.zeros(size, truth.dtype))
                seen_plain = in_view(plain, start, np.zeros(size, plain.dtype))
        elif name in CHANGES:
            data = np.stack([CHANGES[name](channel, np.array(scan.spacing), rng) for channel in scan.data])
            if not np.array_equal(data, scan.data):
                prediction = predict(model, case, replace(scan, data=data), tally)
        tally.changed.append(class_scores(prediction, seen_truth, model.plan))
        tally.plain.append(class_scores(seen_plain, seen_truth, model.plan))


def headline(values: Sequence[np.ndarray], cases: Sequence[Case], plan: Plan) -> float:
    """The mean over the classes of their Dice, or of their AUC against the rest."""
    if plan.label_values:
        return float(np.ma.masked_invalid(values).mean(0).mean())
    aucs = []
    for name, probabilities in zip(plan.classes, np.transpose(values), strict=True):
        is_member = np.array([case.class_name == name for case in cases])
        if is_member.any() and not is_member.all():
            wins = stats.mannwhitneyu(probabilities[is_member], probabilities[~is_member]).statistic
            aucs.append(wins / (is_member.sum() * (~is_member).sum()))
    return float(np.mean(aucs))


def validation_cases(model: Model, run: RunFolder, data: Path, most: int) -> list[Case]:
    """At most so many of the run's validation cases, spread evenly over their classes and their order."""
    names = set(read_json(run.splits)["val"])
    manifest = model.task.read(data, prediction_columns(model.settings, model.plan), model.plan)
    cases = sorted((case for case in manifest.cases if case.id in names), key=lambda case: case.class_name or "")
    if not cases:
        raise SystemExit(f"{data} has none of the validation cases of {run.root}.")
    return [cases[i] for i in np.linspace(0, len(cases) - 1, min(most, len(cases))).round().astype(int)]


def main() -> None:
    usual = [name for name in (*VIEWS, *CHANGES) if name not in CONTRASTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path, help="the data set that the run was trained on")
    parser.add_argument("--cases", type=int, default=32, help="the most validation cases to score")
    parser.add_argument("--only", nargs="*", choices=usual, default=usual)
    parser.add_argument("--contrasts", action="store_true", help="also inverted and remapped copies")
    parser.add_argument("--no_tta", action="store_true", help="predict without flips, which is quicker")
    parser.add_argument("--publish", metavar="NAME", help="keep the figures in benchmarks/results, under this name")
    args = parser.parse_args()
    model = medvit.load(args.run, tta=False) if args.no_tta else medvit.load(args.run)
    if model.plan.task not in ("segmentation", "classification") or model.plan.targets or model.plan.mask_column:
        parser.error("The run must segment, or give one class to each whole scan.")

    cases = validation_cases(model, RunFolder(args.run), args.data, args.cases)
    tallies = {name: Tally() for name in ("plain", *args.only, *(CONTRASTS if args.contrasts else ()))}
    for seed, case in enumerate(cases):
        tally_case(model, case, tallies, seed)
    figures = {}
    rows = []
    for name, tally in tallies.items():
        score = headline(tally.changed, cases, model.plan)
        plain = headline(tally.plain, cases, model.plan)
        figures[name] = {"score": score, "plain": plain, "warned": tally.warned, "refused": tally.refused}
        rows.append([name, f"{score:.3f}", f"{plain:.3f}", f"{score - plain:+.3f}", tally.warned, tally.refused])
    measure = f"{'Dice' if model.plan.label_values else 'AUC'} of {len(cases)} cases"
    print(markdown_table(("Scans", measure, "Plain, in that view", "Difference", "Warned of", "Refused"), rows))
    if args.publish:
        store("robustness", args.publish, {"cases": len(cases), "changes": figures})


if __name__ == "__main__":
    main()
