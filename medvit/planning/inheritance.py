"""Planning for a run that starts from a parent's weights: what corresponds in the two plans, and what is taken over."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from medvit.datasets.channel_names import name_words
from medvit.networks.matching import Match
from medvit.planning.plan import Channel, Plan, Spacing, Target
from medvit.planning.planner import ROI_LENGTH, PlanOverrides

SCALING = ("normalization", "clip", "compresses_bone", "mean", "std")
PREPARATION = ("spacing", "roi_size", "strides", "context_halvings", "crop", "trim_border", "air_padding", "trim_air")
READING = ("suv", "invert_monochrome1", "fill_padding")
MAX_SHIFT = 0.5  # of the span of the parent's intensities, beyond which scans are of another kind

Indices = list[int | None]  # for each of a plan's channels, classes or outputs, the parent's, or None if it is new


def match_plans(plan: Plan, parent: Plan) -> Match:
    """Which of the parent's input channels and outputs the plan's correspond to."""
    outputs = _match_outputs(plan, parent)
    background = bool(plan.label_values) and not (plan.regions or plan.targets) and outputs[:1] == [0]
    return Match(_match_channels(plan.channels, parent.channels), outputs, background)


def _match_names(names: Sequence[str | None], parent_names: Sequence[str | None]) -> Indices:
    """Match names exactly, and then the rest without regard to letter case and separators."""

    def loose(name: str) -> str:
        return re.sub(r"[\s_-]+", " ", name.strip().casefold())

    indices: Indices = [None] * len(names)
    for spell in (str, loose):
        free = {spell(name): j for j, name in enumerate(parent_names) if name is not None and j not in indices}
        for i, name in enumerate(names):
            if name and indices[i] is None:
                indices[i] = free.pop(spell(name), None)
    return indices


def _match_outputs(plan: Plan, parent: Plan) -> Indices:
    if plan.task != parent.task or plan.averaging != parent.averaging or bool(plan.targets) != bool(parent.targets):
        return [None] * plan.num_classes
    if count := plan.outputs_per_class:
        foreground = _match_classes(plan, parent)[1:]
        return [None if j is None else (j - 1) * count + k for j in foreground for k in range(count)]
    if plan.regions or plan.targets:
        return _match_names(plan.outputs, parent.outputs)
    return _match_classes(plan, parent)


def _match_classes(plan: Plan, parent: Plan) -> Indices:
    """Match classes by name, or by mask value where either plan has no name for it."""
    indices = _match_names(plan.classes, parent.classes)
    named = plan.named_values.keys() & parent.named_values.keys()
    for i, value in enumerate(plan.label_values):
        if indices[i] is None and value not in named and value in parent.label_values:
            j = parent.label_values.index(value)
            if j not in indices:
                indices[i] = j
    return indices


def _match_channels(channels: Sequence[Channel], parent_channels: Sequence[Channel]) -> Indices:
    """Match channels by name. The rest match in order if there are as many, or else by a unique normalization."""

    def given_names(listed: Sequence[Channel]) -> list[str | None]:
        return [" ".join(sorted(name_words(channel.name))) or None for channel in listed]

    def scaling_kind(channel: Channel) -> str:
        return channel.normalization if channel.keeps_units else "by scan"

    indices = _match_names(given_names(channels), given_names(parent_channels))
    unmatched = [i for i, j in enumerate(indices) if j is None]
    free = [j for j in range(len(parent_channels)) if j not in indices]
    for place, i in enumerate(unmatched):
        kind = scaling_kind(channels[i])
        rivals = [other for other in unmatched if scaling_kind(channels[other]) == kind]
        candidates = [j for j in free if scaling_kind(parent_channels[j]) == kind]
        if len(unmatched) == len(free):
            indices[i] = free[place]
        elif len(rivals) == len(candidates) == 1:
            indices[i] = candidates[0]
    return indices


def inherit_plan(
    make: Callable[[PlanOverrides], Plan], overrides: PlanOverrides, parent: Plan, patches: tuple[bool, bool]
) -> Plan:
    """The plan that `make` returns, with the parent's choices for all that `overrides` leave open.

    Args:
        patches: whether this task, and whether the parent's, trains on patches and not on whole scans.
    """
    plan = make(_with_parent_grid(make, overrides, parent, *patches))
    match = match_plans(plan, parent)
    channels = list(plan.channels)
    for i, j in enumerate(match.inputs):
        if j is not None and _scaling_suits(parent.channels[j], channels[i], overrides.normalization is not None):
            channels[i] = _with_scaling(channels[i], parent.channels[j])
    update: dict[str, Any] = {"channels": channels, "targets": _inherited_targets(plan, parent, match)}
    if (plan.spacing, plan.roi_size) == (parent.spacing, parent.roi_size):
        update["strides"] = parent.strides
        if plan.context_halvings and parent.context_halvings:
            update["context_halvings"] = parent.context_halvings
    if match.knows_task:
        # The model has seen the parent's scans too, so a prediction need not warn of their like.
        update["seen_spacing"] = _spanning(plan.seen_spacing, parent.seen_spacing)
        if plan.seen_extent and parent.seen_extent:
            update["seen_extent"] = _spanning(plan.seen_extent, parent.seen_extent)
        update |= plan.inherited_fields(parent, match)
        if overrides.mirror_axes is None:
            update |= _inherited_mirrors(plan, parent, match)
    return plan.model_copy(update=update)


def _with_parent_grid(
    make: Callable[[PlanOverrides], Plan], overrides: PlanOverrides, parent: Plan, patches: bool, parent_patches: bool
) -> PlanOverrides:
    if not patches and (overrides.spacing or overrides.roi_size):
        return overrides  # the other must follow from the one that is given, for whole scans to fit
    if not patches and parent_patches:
        alone = make(overrides)
        extent = np.multiply(alone.spacing, alone.roi_size)
        return replace(overrides, spacing=np.maximum(parent.spacing, extent / ROI_LENGTH).tolist())
    spacing = overrides.spacing or parent.spacing
    if bool(overrides.context_voxels) != bool(parent.context_halvings):
        return replace(overrides, spacing=spacing)  # a window with context is far larger than a patch
    return replace(overrides, spacing=spacing, roi_size=overrides.roi_size or parent.roi_size)


def as_parent(plan: Plan, parent: Plan) -> Plan:
    """The plan with its channels and outputs, but with scans prepared and flipped as in the parent's."""
    match = match_plans(plan, parent)
    update = {key: getattr(parent, key) for key in (*PREPARATION, *READING)}
    update["channels"] = [
        channel if j is None else _with_scaling(channel, parent.channels[j])
        for channel, j in zip(plan.channels, match.inputs, strict=True)
    ]
    update["targets"] = _inherited_targets(plan, parent, match)
    return plan.model_copy(update=update | _inherited_mirrors(plan, parent, match))


def _scaling_suits(parent: Channel, channel: Channel, user_chose: bool) -> bool:
    """Whether the parent's scaling suits a channel. One by each scan suits any, but a CT window wrecks an MRI."""
    if channel.normalization == parent.normalization:
        return channel.normalization != "fixed" or _has_like_values(parent, channel)  # its units are a scanner's
    if user_chose or channel.normalization in ("fixed", "quantile"):
        return False
    return not parent.keeps_units or _has_like_values(parent, channel)


def _has_like_values(parent: Channel, channel: Channel) -> bool:
    if parent.normalization == "fixed" and parent.clip and channel.seen_high[1] > parent.clip[1]:
        return False  # the brightest scans would all look alike
    reach = MAX_SHIFT * (parent.seen_high[1] - parent.seen_low[0])
    spans = (channel.seen_low, parent.seen_low), (channel.seen_high, parent.seen_high)
    return all(a[0] - reach <= b[1] and b[0] - reach <= a[1] for a, b in spans)


def _with_scaling(channel: Channel, parent: Channel) -> Channel:
    return channel.model_copy(update={key: getattr(parent, key) for key in SCALING})


def _inherited_targets(plan: Plan, parent: Plan, match: Match) -> list[Target]:
    """The plan's targets. One that the parent knows keeps the mean and std with which its head answers."""
    return [
        target if j is None else parent.targets[j].model_copy(update={"name": target.name})
        for target, j in zip(plan.targets, match.outputs, strict=False)
    ]


def _spanning(*bounds: tuple[Spacing, Spacing]) -> tuple[tuple[float, ...], ...]:
    return tuple(np.min(bounds, (0, 1)).tolist()), tuple(np.max(bounds, (0, 1)).tolist())


def _inherited_mirrors(plan: Plan, parent: Plan, match: Match) -> dict[str, Any]:
    """The mirrors that the weights have seen. For the same classes, the parent's many cases tell best what is safe."""
    same_outputs = None not in match.outputs and len(match.outputs) == parent.num_classes
    if not same_outputs:
        axes = [axis for axis in plan.mirror_axes if axis in parent.mirror_axes]
        return {"mirror_axes": axes, "mirror_pairs": plan.mirror_pairs if 0 in axes else []}
    value_of_class = dict(zip(_match_classes(plan, parent), plan.label_values, strict=False))
    pairs = [tuple(value_of_class[parent.label_values.index(value)] for value in pair) for pair in parent.mirror_pairs]
    return {"mirror_axes": parent.mirror_axes, "mirror_pairs": pairs}
