"""What is wrong with a surveyed data set as a whole, each fault as a sentence."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from medvit.data.case import Case, Manifest, Split
from medvit.data.plan import Plan
from medvit.data.survey import Facts
from medvit.errors import abridge

MAX_GRADES = 6
_MEASUREMENT = re.compile(r"[<>]?(-?\d+(?:[.,]\d+)?) ?[^\d]{0,6}")  # 61, 61.5, 061Y, 72 kg


def channel_problems(facts: Mapping[str, Facts], expected: int | None = None) -> list[str]:
    """Cases whose channel count is not the expected one, or else the commonest."""
    counts = Counter(len(case.ranges) for case in facts.values())
    expected = expected or max(counts, key=lambda count: (counts[count], count), default=0)
    return [
        f"{name}: has {len(case.ranges)} channel(s), and {expected} are expected. Give every case the same channels."
        for name, case in facts.items()
        if len(case.ranges) != expected
    ]


def leaks(facts: Mapping[str, Facts], *splits: Split) -> list[str]:
    """A sentence for each image that one of the splits trains on and also, under another name, holds out."""
    twins = {}
    for split in splits:
        trained = {facts[name].image_digest: name for name in reversed(split.train) if name in facts}
        for name in (*split.val, *split.test):
            if name in facts and facts[name].image_digest in trained:
                twins[name] = trained[facts[name].image_digest]
    return [
        f"{name}: is held out, and its image is identical to the training case {twin}."
        " Remove one, give both the same patient, or set allow_duplicates: true."
        for name, twin in twins.items()
    ]


def undeclared_labels(manifest: Manifest, facts: Mapping[str, Facts]) -> list[str]:
    """Cases with a mask value that the manifest does not declare, if it declares any."""
    if not any(manifest.label_values):
        return []
    known = {0, manifest.ignore_label, *manifest.label_values}
    return [
        f"{name}: its mask has the value {abridge(unknown)}, and {manifest.source} declares "
        f'{abridge(manifest.label_values, 20)}. Mend the mask, add the value to "labels", or set ignore_label.'
        for name, case in facts.items()
        if (unknown := sorted(set(case.voxels) - known))
    ]


def unmixed_labels(manifest: Manifest, facts: Mapping[str, Facts]) -> list[str]:
    """A warning if undeclared mask values never share a case, as when one structure is 1 here and 255 there."""
    held = {name: set(case.voxels) - {0, manifest.ignore_label} for name, case in facts.items()}
    examples = {value: name for name, values in reversed(held.items()) for value in values}
    if any(manifest.label_values) or manifest.regions or len(examples) < 2 or max(map(len, held.values())) > 1:
        return []
    found = abridge([f"{value} (as in {name})" for value, name in sorted(examples.items())])
    return [
        f"The mask values {found} never share a case, and each becomes a class. "
        "If they mean one structure, give it one value. If not, name them in a dataset.json."
    ]


def label_problems(cases: Sequence[Case], facts: Mapping[str, Facts], plan: Plan) -> list[str]:
    """Cases with a label that the plan does not know."""
    known = [*plan.label_values, plan.ignore_label] if plan.segments else plan.classes
    problems = []
    for case in cases:
        found: list[object] = [*facts[case.id].voxels] if plan.segments and case.id in facts else [case.class_name]
        if unknown := [label for label in found if label not in known and label is not None]:
            names = abridge([label for label in known if label is not None], 20)
            problems.append(f"{case.id}: has the label {abridge(unknown)}, and the model's are {names}.")
    return problems


def continuous_labels(manifest: Manifest) -> list[str]:
    """A warning if the classes look like measurements: numbers that are fractional, or many and seldom repeated."""
    counts = Counter(case.class_name for case in manifest.cases if case.class_name)
    numbers = [float(found[1].replace(",", ".")) for name in counts if (found := _MEASUREMENT.fullmatch(name))]
    if manifest.label_names or len(numbers) < 0.9 * len(counts) or len(numbers) <= MAX_GRADES:
        return []
    coded = sorted(numbers) in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))
    if coded and counts.total() >= 5 * len(counts):
        return []
    if len(counts) <= 2 * MAX_GRADES and counts.total() >= 3 * len(counts):
        return []
    return [
        f"The label column of {manifest.source} looks continuous: {len(counts)} different numbers, from "
        f"{min(numbers):g} to {max(numbers):g}, in {counts.total()} cases. That is a regression problem, and "
        "classification takes each number for an unrelated class. Group the values into a few classes."
    ]


def unpaintable_regions(plan: Plan) -> list[str]:
    """A warning if even a perfect prediction, painted as `regions_class_order` says, would leave a region."""
    lost = []
    for value, regions in zip(plan.label_values, plan.membership, strict=True) if plan.region_values else ():
        painted = [written for written, inside in zip(plan.region_values, regions, strict=True) if inside][-1:]
        if painted and plan.membership[plan.label_values.index(painted[0])] != regions:
            lost.append(f"{value} is written as {painted[0]}")
    warning = f"With regions_class_order, {abridge(lost)}, which is in other regions, so no prediction can score 1."
    return [f"{warning} Leave regions_class_order out to write every value."] if lost else []
