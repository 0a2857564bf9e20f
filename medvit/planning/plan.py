"""The plan: how scans are prepared for the network, and what its outputs mean. Saved as `plan.json`."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, Field, PositiveInt, model_validator

from medvit.io.voxels import Intensities
from medvit.networks.grids import product, shrink

if TYPE_CHECKING:
    from medvit.networks.matching import Match

FORMAT_VERSION = 3
MAX_ROI_VOXELS = 512**3
MIN_CONTEXT_LENGTH = 6  # pooled voxels, so that a norm has several tokens
NEEDS_LABEL_VALUES = "label_values needs a different value for each of classes, starting with 0"

Millimetres = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Spacing = tuple[Millimetres, Millimetres, Millimetres]
Size = tuple[PositiveInt, PositiveInt, PositiveInt]
Normalization = Literal["body", "uptake", "quantile", "ct", "suv", "fixed", "zscore", "none"]
SCALED_BY_SCAN = ("body", "uptake", "quantile", "zscore")


class Channel(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """One input channel.

    Attributes:
        normalization: `body` scales each volume by the level of its tissue, `uptake` by that of its activity,
            `quantile` evens out its histogram, `ct` and `fixed` clip it to `clip`, and `suv` takes log(1 + SUV). These
            then use `mean` and `std`. `zscore` uses each volume's own.
        compresses_bone: whether the clipped values become asinh((HU - 40) / 100), to which `mean` and `std` refer.
        modality, is_suv: what all training scans' DICOM headers said of it, such as `MR`, or PET in SUV.
        seen_low, seen_high: the span, over the training scans, of their 0.5th and of their 99.5th percentile.
    """

    name: str
    normalization: Normalization
    clip: tuple[float, float] | None = None
    compresses_bone: bool = False
    mean: float = 0.0
    std: float = Field(1.0, gt=0)
    seen_low: tuple[float, float]
    seen_high: tuple[float, float]
    modality: str = ""
    is_suv: bool = False

    @property
    def keeps_units(self) -> bool:
        """Whether a value means the same to the network in every scan."""
        return self.normalization not in SCALED_BY_SCAN


class Target(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """A column of numbers to learn. The network's output for it is (value - mean) / std."""

    name: str
    mean: float = 0.0
    std: float = Field(default=1.0, gt=0)


class Plan(BaseModel, frozen=True, extra="forbid"):
    """The part of a plan that the shared pipeline reads. A task's `plan_type` may add fields and rules.

    Every per-axis entry is in RAS order: left to right, back to front, bottom to top.

    Attributes:
        strides: the per-axis stride of each successive halving in the network.
        context_halvings: above 0, the transformer reads the window after so many halvings, and training is on patches
            that have such a window as their context.
        mirror_axes: the axes that augmentation and test-time flips may mirror.
        classes: the names of the classes. With masks, the first is the background.
        label_values: each class's value in the user's masks.
        regions: overlapping structures and their mask values, outermost first. If given, they are what is predicted.
        seen_spacing: the finest and the coarsest spacing among the training scans.
        oriented: whether the training files say where left and right are.
        crop: whether a scan is cut to the box around the body. All outside it is background.
        trim_border: whether flat padding, which the training scans lacked, is cut off and counts as background.
        air_padding: whether a scan is padded with air even without a crop or a context.
        trim_air: whether a whole scan that is larger than the grid loses the air around it before it is shrunk.
        mirror_pairs: mask values that change places when a scan is mirrored left to right.
        seen_extent: the smallest and the largest field of view among the training scans, in mm.
        label_column, mask_column: where a table has the labels, and the masks to which scans are cropped.
        targets: the network's outputs, where those are not `classes`.
        activation: what turns the outputs into probabilities. `regions` always take a sigmoid.
        image_files, label_files, structure_names, missing_structures: how the training cases were found and named.
        suv, invert_monochrome1: how DICOM values are read; see `Intensities`.
        fill_padding: whether the flat value outside a scanner's field of view is replaced with air.
        any_contrast: whether the model learnt from random contrasts, so a channel without units may be of any kind.
    """

    # The fields that hold figures of the labels, which no fold may take from a group that it validates on.
    label_figures: ClassVar[tuple[str, ...]] = ()

    format_version: int = FORMAT_VERSION
    task: str
    spacing: Spacing
    roi_size: Size
    strides: list[tuple[Literal[1, 2], Literal[1, 2], Literal[1, 2]]]
    context_halvings: int = Field(0, ge=0, le=4)
    mirror_axes: list[Literal[0, 1, 2]]
    channels: list[Channel] = Field(min_length=1)
    classes: list[str] = []
    label_values: list[int] = []
    regions: dict[str, list[int]] = {}
    ignore_label: int | None = None
    seen_spacing: tuple[Spacing, Spacing]
    oriented: bool = True
    crop: bool = False
    trim_border: bool = False
    air_padding: bool = False
    trim_air: bool = False
    mirror_pairs: list[tuple[int, int]] = []
    seen_extent: tuple[Spacing, Spacing] | None = None
    label_column: list[str] = Field(["label"], min_length=1)
    mask_column: str | None = None
    targets: list[Target] = []
    activation: Literal["softmax", "sigmoid", "none"] = "softmax"
    image_files: list[str] = []
    label_files: list[str] = []
    structure_names: list[Annotated[list[str], Field(min_length=1)]] = []
    missing_structures: Literal["unlabelled", "absent"] | None = None
    suv: bool = True
    invert_monochrome1: bool = False
    fill_padding: bool = True
    any_contrast: bool = False

    @model_validator(mode="after")
    def _check_inputs(self) -> Self:
        if math.prod(self.roi_size) > MAX_ROI_VOXELS:
            raise ValueError(f"roi_size {list(self.roi_size)} is past the limit of 512³ voxels. Lower it")
        if any(channel.clip and channel.clip[0] > channel.clip[1] for channel in self.channels):
            raise ValueError("clip must give the lower bound first")
        if any(channel.normalization == "ct" and channel.clip is None for channel in self.channels):
            raise ValueError("a channel with normalization ct needs clip, mean and std")
        return self

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        if _repeats(self.classes) or _repeats(self.mirror_axes):
            raise ValueError("classes and mirror_axes may not repeat an entry")
        if len(self.classes) < 2 and not self.targets:
            raise ValueError("classes needs at least 2 entries")
        values = self.label_values
        if values and (_repeats(values) or len(values) != len(self.classes) or values[0] != 0):
            raise ValueError(NEEDS_LABEL_VALUES)
        if self.ignore_label in values:
            raise ValueError(f"ignore_label is {self.ignore_label}, which is also a class. Use another value")
        for name, members in self.regions.items():
            if not set(members) <= set(values[1:]):
                raise ValueError(f"regions: {name} lists {members}, and the masks hold {values[1:]}")
        paired = [value for pair in self.mirror_pairs for value in pair]
        if _repeats(paired) or not set(paired) <= set(values[1:]) or (paired and self.regions):
            raise ValueError("mirror_pairs needs different values of label_values other than 0, and no regions")
        if self.crop and not values:
            raise ValueError("crop is for plans with label_values only")
        return self

    @property
    def intensities(self) -> Intensities:
        return Intensities(self.suv, self.invert_monochrome1)

    @property
    def pads_with_air(self) -> bool:
        """Whether all beyond a scan has its lowest value. Zeros look like tissue, and teach nothing of a wider view."""
        return self.air_padding or self.crop or bool(self.context_halvings)

    @property
    def context_stride(self) -> tuple[int, ...]:
        return product(self.strides[: self.context_halvings], 3)

    @property
    def context_args(self) -> dict[str, Any] | None:
        """What `create_model` needs for a network that reads a context, if the plan has one."""
        if not self.context_halvings:
            return None
        return {"context_halvings": self.context_halvings}

    @property
    def context_grid(self) -> tuple[int, ...]:
        """The size of the window as the context."""
        return shrink(self.roi_size, self.context_stride)

    @property
    def thinnest_window(self) -> tuple[int, ...]:
        """The least window that training shows a network with a context, which goes wrong on a thinner one."""
        if not self.context_halvings:
            return (1, 1, 1)
        return tuple(map(min, self.roi_size, product([self.context_stride, (MIN_CONTEXT_LENGTH,) * 3], 3)))

    @property
    def in_channels(self) -> int:
        return len(self.channels)

    @property
    def outputs(self) -> list[str]:
        """The names of the network's output channels."""
        return [target.name for target in self.targets] or list(self.regions or self.classes)

    @property
    def num_classes(self) -> int:
        return len(self.outputs)

    @property
    def outputs_per_class(self) -> int:
        """How many `targets` each foreground class has, the first under its name. 0 if targets belong to no class."""
        return 0

    @property
    def averaging(self) -> dict[str, bool]:
        """The arguments with which an ensemble or a flip average takes the mean of these outputs."""
        return {"sigmoid": bool(self.regions) or self.activation == "sigmoid", "raw": self.activation == "none"}

    def standardize(self, values: Sequence[float]) -> list[float]:
        """A case's targets as the network learns them."""
        return [(value - target.mean) / target.std for value, target in zip(values, self.targets, strict=True)]

    @property
    def named_values(self) -> dict[int, str]:
        """The mask values that the user has named, with those names."""
        pairs = zip(self.label_values, self.classes, strict=False)
        return {value: name for value, name in pairs if value and name != f"label {value}"}

    @property
    def structures(self) -> dict[str, list[int]]:
        """Each region, or else each foreground class, with its mask values."""
        foreground = zip(self.classes[1:], self.label_values[1:], strict=True)
        return self.regions or {name: [value] for name, value in foreground}

    def unknown_structures(self, values: Sequence[int]) -> list[bool]:
        """For each of `structures`, whether it is unknown in a case in which nobody drew these mask values."""
        value_of = dict(zip(self.classes, self.label_values, strict=True))
        return [
            value_of[name] in values if name in value_of else not set(members).isdisjoint(values)
            for name, members in self.structures.items()
        ]

    @property
    def mirrored_classes(self) -> list[int]:
        """The class that each class becomes in a left-right mirror. Empty if none changes."""
        if not self.mirror_pairs:
            return []
        partner = dict(self.mirror_pairs) | {right: left for left, right in self.mirror_pairs}
        return [self.label_values.index(partner.get(value, value)) for value in self.label_values]

    def preprocessing_key(self) -> tuple[Any, ...]:
        """The parts that decide a preprocessed volume. Plans that agree on them share a cache."""
        channels = [
            (channel.normalization, channel.clip, channel.compresses_bone, channel.mean, channel.std)
            for channel in self.channels
        ]
        masks = self.label_values, self.ignore_label, self.crop, self.trim_border
        grid = masks if self.label_values else (self.roi_size, self.trim_air)
        return self.spacing, channels, grid, self.intensities, self.fill_padding

    def inherited_fields(self, parent: Self, match: "Match") -> dict[str, Any]:
        """New values for a subclass's fields, in a run that starts from a parent which knows the task."""
        return {}

    def for_ensemble(self, members: Sequence[Self]) -> Self:
        """The plan of an ensemble, of whose `members` this is the first."""
        return self


PlanT = TypeVar("PlanT", bound=Plan)


def _repeats(items: Sequence[Any]) -> bool:
    return len(set(items)) < len(items)
