"""Whether a scan is like a model's training scans: what is of another kind, and what is only unusual.

It reads only a plan's stored fields, and needs only NumPy, so that an export's own script can use it too.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from medvit.datasets.channel_names import name_words
from medvit.errors import RunError
from medvit.io.voxels import ChannelKind, Volume
from medvit.volumes.body import AIR_HU
from medvit.volumes.padding import ABOVE_BONE_HU, BELOW_AIR_HU, FAT_HU

if TYPE_CHECKING:
    from medvit.planning.plan import Channel, Plan

# The factors by which a scan lies outside all that a model was trained on.
FAR_SPACING = 1.5
FAR_EXTENT = 2.5
FAR_SCALE = 5.0
CUT_SHORT = 1.4  # where one answer is for the whole scan, and so depends on all of it
OTHER_UNITS = 50.0

MAX_SUV = 200  # no scan's 99.5th percentile lies above this, and in Bq/ml every one does
SOFT_TISSUE_HU = 100
BONE_HU = 900  # also what soft tissue exceeds in a CT without its intercept
MODALITIES = ("CT", "MR", "PET", "NM", "US")  # Others, such as OT, may be any of these, converted.
INSIST = "To use it all the same, set allow_unlike: true."

# A channel's 0.5th percentile, median and 99.5th percentile.
Range = Sequence[float] | np.ndarray


def check_likeness(plan: Plan, scan: Volume, ranges: Sequence[Range], allow_unlike: bool = False) -> list[str]:
    """The warnings about a scan in RAS order. One of another kind raises an error, unless `allow_unlike`."""
    faults = other_kinds(plan, scan.kinds, ranges)
    if faults and not allow_unlike:
        raise RunError(f"The scan is unlike the model's: {faults[0]} {INSIST}")
    # A classifier trains on narrowed views. A regression cannot, as its number may be a size.
    if plan.activation == "none" and not allow_unlike and _is_cut_short(plan, scan):
        raise RunError(f"The scan is too short for the model's numbers to hold: {_coverage(plan, scan)} {INSIST}")
    return [*_unusual_geometry(plan, scan), *(faults or _unusual_intensities(plan, ranges))]


def other_kinds(plan: Plan, kinds: Sequence[ChannelKind], ranges: Sequence[Range]) -> list[str]:
    """A sentence for each channel that is of another modality, or in other units, than the model learnt from."""
    kinds = kinds or [ChannelKind()] * len(ranges)
    faults = []
    for channel, kind, intensities in zip(plan.channels, kinds, ranges, strict=True):
        if plan.any_contrast and not channel.keeps_units:
            continue
        fault = _fault_in_header(channel, kind, plan.suv) or _fault_in_values(channel, kind, intensities)
        if fault:
            faults.append(fault)
    return faults


def _fault_in_header(channel: Channel, kind: ChannelKind, reads_suv: bool) -> str:
    learnt = channel.modality or ("CT" if _learnt_ct(channel) and channel.seen_low[1] < FAT_HU else "")
    if kind.modality in MODALITIES and learnt in MODALITIES and kind.modality != learnt:
        return f"it is {kind.modality}, and the model learnt {channel.name} from {learnt}."
    if kind.why_not_suv and reads_suv and (channel.normalization == "suv" or _learnt_suv(channel)):
        return f"it is PET that cannot be converted to SUV, since {kind.why_not_suv}. The model learnt from SUV."
    return ""


def _fault_in_values(channel: Channel, kind: ChannelKind, intensities: Range) -> str:
    low, _, high = intensities
    if low == high:  # A blank scan is of no kind.
        return ""
    if _learnt_suv(channel) and not kind.suv and high > max(MAX_SUV, FAR_SCALE * channel.seen_high[1]):
        return f"{_far(channel, intensities)} The model learnt from SUV, and this is in Bq/ml, or is no PET."
    is_standardised = not channel.keeps_units
    if is_standardised and kind.modality and kind.modality == channel.modality:
        return ""
    is_other = _lacks_ct_values(channel, kind, intensities) or _has_ct_values(channel, intensities)
    if is_other or (not is_standardised and _has_other_units(channel, intensities)):
        return f"{_far(channel, intensities)} {_cause(channel, intensities)}"
    return ""


def _learnt_ct(channel: Channel) -> bool:
    """Whether the training scans were in Hounsfield units, whole or windowed."""
    return channel.seen_low[0] < FAT_HU if channel.normalization == "ct" else channel.seen_low[1] < AIR_HU


def _learnt_suv(channel: Channel) -> bool:
    """Whether the training scans were in SUV, by their headers or else by their name and values."""
    is_pet = channel.normalization == "suv" or "pet" in name_words(channel.name)
    return channel.is_suv or (is_pet and not channel.modality and channel.seen_high[1] < MAX_SUV)


def _lacks_ct_values(channel: Channel, kind: ChannelKind, intensities: Range) -> bool:
    """Whether a scan for a CT model has nothing as dark as fat, unlike the training scans."""
    low = intensities[0]
    if not _learnt_ct(channel) or low <= FAT_HU or low <= channel.seen_low[1] - FAT_HU:
        return False
    # A crop of soft tissue has the values of a dim MRI. Only its header, or a set of such crops, speaks for it.
    is_never_crop = channel.seen_low[1] < AIR_HU or channel.seen_low[0] == channel.seen_low[1]
    return is_no_ct(intensities) or (is_never_crop and kind.modality != "CT")


def _has_ct_values(channel: Channel, intensities: Range) -> bool:
    """Whether a scan is in Hounsfield units, for a model whose training scans were not."""
    low, _, high = intensities
    darkest = channel.seen_low[0]
    if low > FAT_HU or high > ABOVE_BONE_HU or -low < high / 4:
        return False
    if channel.normalization == "ct":  # It clips a whole CT to the training scans' window, if that was in these units.
        return darkest > FAT_HU and channel.seen_high[0] > BONE_HU
    was_never_negative = -darkest < channel.seen_high[0] / 20
    return was_never_negative or (BELOW_AIR_HU < low < AIR_HU and darkest > AIR_HU / 2)


def _has_other_units(channel: Channel, intensities: Range) -> bool:
    span = intensities[2] - intensities[0]
    least = channel.seen_high[0] - channel.seen_low[1]
    most = channel.seen_high[1] - channel.seen_low[0]
    return not least / OTHER_UNITS <= span <= most * OTHER_UNITS


def is_no_ct(intensities: Range) -> bool:
    """Whether these cannot be CT. A crop of CT may hold no air, but it then holds fat, or only soft tissue."""
    low, middle, high = intensities
    return bool(low > FAT_HU and not (0 < middle < SOFT_TISSUE_HU and high < BONE_HU))


def _unusual_geometry(plan: Plan, scan: Volume) -> Iterator[str]:
    spacing = np.array(scan.spacing)
    finest, coarsest = np.array(plan.seen_spacing)
    if (spacing < finest / FAR_SPACING).any() or (spacing > coarsest * FAR_SPACING).any():
        yield (
            f"its spacing, {spacing.round(4).tolist()} mm, is far from the training scans' {finest.round(2).tolist()} "
            f"to {coarsest.round(2).tolist()}. {spacing_cause(spacing, np.sqrt(finest * coarsest))}"
        )
    elif _is_cut_short(plan, scan) or _has_far_extent(plan, scan):
        yield f"{_coverage(plan, scan)} The model has not seen such a field of view."
    if plan.oriented and not scan.oriented:
        yield "its header has no orientation, unlike the training scans', so it may be mirrored or turned."


def _extent(scan: Volume) -> np.ndarray:
    return np.multiply(scan.spacing, scan.data.shape[1:])


def _is_cut_short(plan: Plan, scan: Volume) -> bool:
    if plan.seen_extent is None or plan.label_values or plan.mask_column:
        return False
    return bool((_extent(scan) * CUT_SHORT < plan.seen_extent[0]).any())


def _has_far_extent(plan: Plan, scan: Volume) -> bool:
    if plan.seen_extent is None:
        return False
    least, most = np.array(plan.seen_extent)
    return bool((_extent(scan) < least / FAR_EXTENT).any() or (_extent(scan) > most * FAR_EXTENT).any())


def _coverage(plan: Plan, scan: Volume) -> str:
    least, most = np.array(plan.seen_extent)
    return f"it covers {_whole_mm(_extent(scan))}, and the training scans {_whole_mm(least)} to {_whole_mm(most)}."


def _unusual_intensities(plan: Plan, ranges: Sequence[Range]) -> Iterator[str]:
    for channel, intensities in zip(plan.channels, ranges, strict=True):
        low, _, high = intensities
        if not channel.keeps_units:  # Standardising removes any scale.
            is_far = low == high and channel.seen_high[0] > channel.seen_low[1]
        elif channel.normalization == "suv":
            is_far = not channel.seen_high[0] / FAR_SCALE <= high <= channel.seen_high[1] * FAR_SCALE or low < -1
        else:
            slack = (channel.seen_high[0] - channel.seen_low[1]) / 2
            is_far = low > channel.seen_low[1] + slack or high < channel.seen_high[0] - slack
            is_clipped = channel.normalization == "ct" and high < ABOVE_BONE_HU
            is_far |= not is_clipped and high > channel.seen_high[1] + 2 * FAR_SCALE * abs(slack)
        if is_far:
            yield f"{_far(channel, intensities)} {_cause(channel, intensities)}"


def _far(channel: Channel, intensities: Range) -> str:
    return (
        f"the intensities of {channel.name}, {intensities[0]:.4g} to {intensities[2]:.4g}, are far from the training "
        f"scans' {channel.seen_low[0]:.4g} to {channel.seen_high[1]:.4g}."
    )


def _cause(channel: Channel, intensities: Range) -> str:
    return intensity_cause(intensities, np.array([np.mean(channel.seen_low), 0, np.mean(channel.seen_high)]))


def _whole_mm(extent: np.ndarray) -> str:
    return "×".join(f"{mm:.0f}" for mm in extent) + " mm"


def spacing_cause(spacing: np.ndarray, usual: np.ndarray) -> str:
    if np.allclose(spacing, 1):
        return "Its header has probably lost the spacing."
    if np.abs(np.log(spacing / usual)).min() > np.log(7):
        return "Its header probably has other units, such as metres or centimetres."
    if np.abs(np.log(np.sort(spacing) / np.sort(usual))).max() < np.log(FAR_SPACING):
        return "It was acquired in another plane, or its header mixes up the axes."
    return "It is another kind of series, such as a localiser or a reconstruction, or its header is wrong."


def intensity_cause(intensities: Range, usual: Range) -> str:
    low, _, high = intensities
    usual_low, _, usual_high = usual
    if low == high:
        return "It is blank."
    if usual_low < FAT_HU and -100 < low < 1000 < high < 5000:
        return "It is another modality, or CT without its rescale intercept of about -1024."
    if (low < FAT_HU) != (usual_low < FAT_HU) and high - low > 50:
        return "It is another modality, or the channels are in another order."
    if (high - low) * FAR_SCALE < usual_high - usual_low:
        return "It was probably normalised already, or is a mask, another modality or another channel."
    return "It probably has other units, or is another kind of scan."
