"""Named segments across a data set. Each file numbers its own as it likes, so they are matched by name."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, count

from medvit.data.case import Case, Manifest
from medvit.errors import MedvitError, abridge
from medvit.io.slicer import Segment, list_segments, name_key


def number_segments(manifest: Manifest, known: Mapping[int, str] | None = None) -> Manifest:
    """Gives each segment's name one mask value: that in `known` or the manifest, or else the one that it mostly has."""
    listed: dict[str, list[Segment]] = {}
    for case in manifest.cases:
        with suppress(OSError, MedvitError):  # reading the mask says what is wrong with it
            if case.mask and (segments := list_segments(case.mask)):
                listed[case.id] = segments
    if not listed:
        return manifest
    seen = Counter((name_key(each.name), each.value) for segments in listed.values() for each in segments)
    keys = {key for key, _ in seen}
    declared = {value: name for value, name in (manifest.label_names if known is None else known).items() if value}
    values = {name_key(name): value for value, name in declared.items() if name_key(name) in keys}
    matched = bool(values)
    values |= {
        key: value
        for key, value in (("background", 0), ("ignore", manifest.ignore_label))
        if key in keys and value is not None
    }
    # Names that match none of the declared ones leave the numbers to speak.
    taken = {0, manifest.ignore_label, *(declared if matched else ())}
    for (key, value), _ in seen.most_common():
        if key not in values and value not in taken:
            values[key] = value
            taken.add(value)
    for key in sorted(keys - set(values)):
        values[key] = next(value for value in count(1) if value not in taken)
        taken.add(values[key])
    names = {values[name_key(each.name)]: each.name for segments in reversed(listed.values()) for each in segments}
    cases = tuple(
        replace(case, segments=tuple(sorted({(key := name_key(s.name), values[key]) for s in listed.get(case.id, ())})))
        for case in manifest.cases
    )
    problems, warnings = manifest.problems, (*manifest.warnings, *_exclusive_names(cases, names))
    if 0 in names:
        warnings += (f"The segment {names[0]} is taken for the background, and is not scored.",)
    names = {value: name for value, name in names.items() if value not in (0, manifest.ignore_label)}
    if unknown := [names[value] for value in sorted(set(names) - set(declared))] if declared else []:
        problems += (
            f"The segments {abridge(unknown)} are none of {abridge(list(declared.values()), 20)}. Rename them.",
        )
    elif declared and not keys & set(map(name_key, declared.values())) and len(seen) > len(keys):
        warnings += (f"The segments {abridge(list(names.values()))} are taken for {abridge(list(declared.values()))}.",)
    return replace(
        manifest, cases=cases, label_names={**names, **manifest.label_names}, problems=problems, warnings=warnings
    )


def _exclusive_names(cases: Sequence[Case], names: Mapping[int, str]) -> list[str]:
    holders = {value: {case.id for case in cases if value in dict(case.segments).values()} for value in names if value}
    pairs = [
        f"{names[a]} ({len(holders[a])} cases) and {names[b]} ({len(holders[b])})"
        for a, b in combinations(sorted(holders), 2)
        if not holders[a] & holders[b]
    ]
    warning = f"These segments never share a case, and each becomes a class: {abridge(pairs)}."
    return [f"{warning} If two mean one structure, give them one name."] if pairs else []
