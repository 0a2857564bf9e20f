"""What is wrong with a surveyed data set as a whole, each fault as a sentence."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from medvit.data.case import Case, Split
from medvit.data.plan import Plan
from medvit.data.survey import Facts
from medvit.errors import abridge


def channel_problems(facts: Mapping[str, Facts], expected: int | None = None) -> list[str]:
    """Cases whose channel count is not the expected one, or else the commonest."""
    counts = Counter(len(case.ranges) for case in facts.values())
    expected = expected or max(counts, key=lambda count: (counts[count], count), default=0)
    return [
        f"{name}: has {len(case.ranges)} channel(s), and {expected} are expected. Give every case the same channels."
        for name, case in facts.items()
        if len(case.ranges) != expected
    ]


def leaks(facts: Mapping[str, Facts], split: Split) -> list[str]:
    """A sentence for each image that is trained on and also, under another name, held out."""
    trained = defaultdict(list)
    for name in split.train:
        if name in facts:
            trained[facts[name].image_digest].append(name)
    return [
        f"{name}: is held out, and its image is identical to the training case {trained[facts[name].image_digest][0]}."
        " Remove one, give both the same patient, or set allow_duplicates: true."
        for name in (*split.val, *split.test)
        if name in facts and facts[name].image_digest in trained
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
