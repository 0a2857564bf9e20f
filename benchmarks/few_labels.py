"""What scans without a mask, and scribbles, are worth at equal minutes: `python -m benchmarks.few_labels DATA`.

Each seed keeps the masks of other training patients of fold 0, and that fold's validation cases are always scored.
DATA holds `Task04_Hippocampus`, `openkbp`, `acdc`, `acdc_scribbles` and, for scans of the wrong kind, `sarcoma`.
"""

import itertools
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.accuracy import HIPPOCAMPUS
from benchmarks.suite import SETS
from benchmarks.trials import (
    Scores,
    Trial,
    comparison_rows,
    markdown_table,
    merge_arguments,
    run_trials,
    show,
    stored_scores,
    trial_parser,
)
from medvit.atomic import write_json
from medvit.datasets.case import Case
from medvit.datasets.manifests import read_manifest
from medvit.datasets.patients import patients_of
from medvit.datasets.splits import make_split
from medvit.io.documents import read_json

DESIGNS = ("labelled_only", "with_unlabelled", "all_labels", "wrong_kind", "scribbles")
UNSCRIBBLED = 4  # the value of the voxels between the scribbles


@dataclass(frozen=True)
class Setup:
    """How many patients keep their masks, and a pattern for scans of the same modality and another body part."""

    patients: int
    wrong_kind: str
    scribbles: str = ""


SETUPS = {
    "hippocampus": Setup(3, "acdc/images/*.nii.gz"),
    "openkbp": Setup(5, "sarcoma/*/CT.nii.gz"),
    "acdc": Setup(3, f"{HIPPOCAMPUS}/imagesTs/h*.nii.gz", "acdc_scribbles"),
}


def link_files(folder: Path, files: Iterable[tuple[str, Path]]) -> Path:
    """A folder with a link NAME.nii.gz for each name and file."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, file in files:
        link = folder / f"{name}.nii.gz"
        if not link.is_symlink():
            link.symlink_to(file)
    return folder


def link_data_set(folder: Path, source: Path, train: Sequence[Case], val: Sequence[Case]) -> Path:
    """A data set of these cases, with this one split, and with the names of the source's channels and classes."""
    link_files(folder / "images", [(case.id, case.images[0]) for case in (*train, *val)])
    link_files(folder / "labels", [(case.id, case.mask) for case in (*train, *val)])
    description = read_json(source / "dataset.json")
    names = {key: value for key, value in description.items() if key in ("modality", "channel_names", "labels")}
    write_json(folder / "dataset.json", names)
    write_json(folder / "splits_final.json", [{"train": [case.id for case in train], "val": [case.id for case in val]}])
    return folder


def trials_of(name: str, seed: int, data: Path, runs: Path, factor: float, extra: str) -> Iterator[Trial]:
    """Link the data sets of one seed, and give a trial for each design."""
    setup = SETUPS[name]
    source = data / SETS[name].folder
    manifest = read_manifest(source)
    split = make_split(manifest, 0, 5)
    cases = {case.id: case for case in manifest.cases}
    train = [cases[case_id] for case_id in split.train]
    val = [cases[case_id] for case_id in split.val]
    patient_of = {case_id: case_id for case_id in cases} | patients_of(manifest)
    patients = sorted({patient_of[case.id] for case in train})
    labelled = set(np.random.default_rng(seed).permutation(patients)[: setup.patients])

    links = runs / "data" / name
    few = link_data_set(links / f"few_{seed}", source, [case for case in train if patient_of[case.id] in labelled], val)
    full = link_data_set(links / "all", source, train, val)
    hidden = [(case.id, case.images[0]) for case in train if patient_of[case.id] not in labelled]
    others = [(f"other{i:03d}", file) for i, file in enumerate(sorted(data.glob(setup.wrong_kind)))]
    minutes = SETS[name].minutes * factor

    def trial(design: str, dataset: Path, *flags: object) -> Trial:
        arguments = merge_arguments(f"--max_minutes {minutes:g}", shlex.join(map(str, flags)), extra)
        return Trial(f"{name}_{minutes:g}min", design, 0, seed, dataset, arguments)

    yield trial("labelled_only", few)
    yield trial("with_unlabelled", few, "--unlabelled_dir", link_files(links / f"unlabelled_{seed}", hidden))
    yield trial("all_labels", full)
    yield trial("wrong_kind", few, "--unlabelled_dir", link_files(links / "wrong_kind", others))
    if setup.scribbles:
        sides = [
            [replace(case, mask=data / setup.scribbles / case.mask.name) for case in side] for side in (train, val)
        ]
        scribbled = link_data_set(links / "scribbles", source, *sides)
        yield replace(trial("scribbles", scribbled, "--ignore_label", UNSCRIBBLED), truth=full)


def target_rows(group: str, designs: dict[str, Scores]) -> Iterator[tuple[str, str, str, str]]:
    dice = {design: scores.dice for design, scores in designs.items()}
    if {"labelled_only", "with_unlabelled", "all_labels"} <= dice.keys():
        gain = dice["with_unlabelled"] - dice["labelled_only"]
        gap = dice["all_labels"] - dice["labelled_only"]
        yield (
            group,
            "Share of the gap to all labels that is closed",
            f"{gain / gap:.0%}" if gap > 0 else "no gap",
            "50%",
        )
    if {"labelled_only", "wrong_kind"} <= dice.keys():
        yield group, "Change by scans of the wrong kind", f"{dice['wrong_kind'] - dice['labelled_only']:+.3f}", "-0.005"
    if {"all_labels", "scribbles"} <= dice.keys():
        yield group, "Scribbles' share of the full masks' Dice", f"{dice['scribbles'] / dice['all_labels']:.1%}", "95%"


def main() -> None:
    parser = trial_parser(__doc__, list(SETUPS))
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=DESIGNS)
    parser.add_argument("--arguments", default="", help="more arguments of medvit train, for every design")
    args = parser.parse_args()
    trials = [
        trial
        for seed, name in itertools.product(args.seeds, args.only)
        for trial in trials_of(name, seed, args.data, args.runs, args.factor, args.arguments)
        if trial.design in args.designs
    ]
    failed = [] if args.stored else run_trials(trials, args.runs, args.cores)
    scores = stored_scores(trials, args.runs)
    show(comparison_rows(scores, with_mean=False), "few_labels", args)
    rows = [row for group, designs in scores.items() for row in target_rows(group, designs)]
    print(markdown_table(("Data", "Measure", "Result", "Target, at least"), rows))
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
