"""Masks from a network that is still learning, corrected and judged by what the drawn masks show."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn

from medvit.engines.inferers import STRETCH, WindowInferer, logits_in_slabs, segmenter_steps
from medvit.standalone.decisions import keep_largest
from medvit.standalone.windows import window_size, window_starts
from medvit.tasks.segmentation.plan import SegmentationPlan
from medvit.tasks.segmentation.postprocess import to_classes, to_probabilities
from medvit.volumes.organs import FEWEST_IN_ATLAS, named_like_a_lesion
from medvit.volumes.parts import label_parts, structures

OVERLAP = 0.25
MIN_LARGEST_SHARE = 0.9  # of a structure, for it to count as one part
SIZE_FACTOR = 2.5  # by which a structure may be smaller or larger than in any drawn mask
MAX_ODD_SHARE = 0.25  # of the structures, whose size may lie outside that
NEAR = 7  # the side, in voxels, of the cube around each drawn voxel of a structure in which the teacher is calibrated
MAX_CALIBRATION_VOXELS = 2**16  # of one scan
CALIBRATION_STEPS = 8
CALIBRATION_RATE = 1.5
MAX_LOG_RATIO = 0.5  # so that a structure that is never predicted moves by a bounded step


@dataclass(frozen=True)
class Anatomy:
    """What the drawn masks have in common.

    Attributes:
        fewest, most: each structure's voxels in a scan.
        single: the classes that are one part in every scan, and are no lesions.
    """

    fewest: np.ndarray
    most: np.ndarray
    single: list[int]

    @classmethod
    def of(cls, masks: Sequence[np.ndarray], plan: SegmentationPlan) -> "Anatomy":
        # Of a mask with a few slices, the rest is taken to be like them.
        sizes = np.array([_sizes(mask, plan) / max((mask >= 0).mean(), 1e-9) for mask in masks])
        single = (
            [] if plan.regions else [i for i in range(1, len(plan.classes)) if not named_like_a_lesion(plan.classes[i])]
        )
        for mask in masks:
            single = [index for index, _, inside in structures(mask.clip(min=0), single) if _is_one_part(inside)]
        if len(single) < FEWEST_IN_ATLAS:  # without a name, these may be lesions, of which the next patient has two
            single = [index for index in single if plan.label_values[index] in plan.named_values]
        return cls(sizes.min(0), sizes.max(0), single)

    def admits(self, sizes: np.ndarray) -> bool:
        """Whether a scan with structures of these sizes is like the drawn ones."""
        is_odd = (sizes < self.fewest / SIZE_FACTOR) | (sizes > self.most * SIZE_FACTOR)
        return bool(sizes.any() and is_odd.mean() <= MAX_ODD_SHARE)


def _is_one_part(inside: np.ndarray) -> bool:
    sizes = label_parts(inside)[1]
    return bool(sizes.max() >= MIN_LARGEST_SHARE * sizes.sum())


def _mean_by_class(values: np.ndarray, classes: np.ndarray) -> float:
    """A mean in which each class counts alike. It is 0 without values."""
    counts = np.bincount(classes)
    means = np.bincount(classes, values)[counts > 0] / counts[counts > 0]
    return float(means.mean()) if len(means) else 0.0


def _sizes(mask: np.ndarray, plan: SegmentationPlan) -> np.ndarray:
    """Each structure's number of voxels."""
    return np.bincount(mask[mask > 0], minlength=len(plan.classes)) @ np.array(plan.membership)


@dataclass(frozen=True)
class Calibration:
    """What to add to the logits, and the mean Dice and confidence that the network then has on drawn structures."""

    bias: Tensor
    dice: float
    confidence: float


class Teacher:
    """Predicts whole prepared scans, (channels, x, y, z), with the weights that the network holds."""

    def __init__(self, network: nn.Module, plan: SegmentationPlan, device: torch.device, precision: str) -> None:
        self.network = network
        self.plan = plan
        self.device = device
        self.precision = precision
        self.flips = len(plan.mirror_axes) == 1  # more axes would cost more than their flips mend

    def _inferer(self, shape: Sequence[int]) -> WindowInferer:
        """Prediction covers a scan that is a little larger than a small window with eight. One will do here."""
        steps = segmenter_steps(self.network)
        window = window_size(shape, self.plan.roi_size, STRETCH, steps)
        return WindowInferer(self.plan, window, OVERLAP, self.flips, stretch=1 if steps else STRETCH)

    def cost(self, shape: Sequence[int]) -> int:
        """How many voxels the network reads for a scan of this shape."""
        window = self._inferer(shape).window_for(shape, self.network)
        starts = window_starts(np.maximum(shape, window).tolist(), window, OVERLAP)
        return math.prod(window) * math.prod(map(len, starts)) * (2 if self.flips else 1)

    def _slabs(self, image: np.ndarray) -> Iterator[Tensor]:
        inferer = self._inferer(image.shape[1:])
        return logits_in_slabs(inferer, torch.from_numpy(image)[None], self.network, self.device, self.precision)

    def _decide(self, logits: Tensor, bias: Tensor) -> tuple[np.ndarray, Tensor]:
        """The classes of (channels, x, y, z), and the probabilities."""
        probabilities = to_probabilities(logits + bias.to(logits.device)[:, None, None, None], self.plan)
        return to_classes(probabilities, self.plan).short().cpu().numpy(), probabilities

    @torch.no_grad()
    def calibrate(self, drawn: Sequence[tuple[np.ndarray, np.ndarray]]) -> Calibration:
        """Find the bias with which the structures come out as large as they were drawn, in these images and masks.

        A network that has had few steps draws them up to a fifth too large. Its student would add as much again.
        """
        samples = [self._near_structures(image, mask) for image, mask in drawn]
        logits = torch.cat([logits for logits, _ in samples], 1)[..., None, None]
        truth = np.concatenate([classes for _, classes in samples])
        true = _sizes(truth, self.plan)
        bias = torch.zeros(len(logits))
        if not true.any():
            return Calibration(bias, 0.0, 0.0)
        for _ in range(CALIBRATION_STEPS):
            predicted = _sizes(self._decide(logits, bias)[0], self.plan)
            log_ratio = np.log((true + 1) / (predicted + 1)).clip(-MAX_LOG_RATIO, MAX_LOG_RATIO) * (true > 0)
            bias[-len(true) :] += torch.from_numpy(CALIBRATION_RATE * log_ratio).float()
        membership = np.array(self.plan.membership)
        decided, probabilities = self._decide(logits, bias)
        inside = membership[decided.ravel()]
        overlap = (inside & membership[truth]).sum(0)
        dice = np.mean((2 * overlap / np.maximum(inside.sum(0) + true, 1))[true > 0])
        confidence = _mean_by_class(probabilities.amax(0).numpy()[decided > 0], decided[decided > 0])
        return Calibration(bias, float(dice), confidence)

    def _near_structures(self, image: np.ndarray, mask: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """The logits, (channels, voxels), and the classes of labelled voxels in and beside the structures."""
        chosen = ndimage.maximum_filter(mask > 0, NEAR) & (mask >= 0)
        where = np.flatnonzero(chosen)
        chosen.flat[np.random.default_rng(0).permutation(where)[MAX_CALIBRATION_VOXELS:]] = False
        logits = []
        start = 0
        for slab in self._slabs(image):
            logits.append(slab.cpu()[:, torch.from_numpy(chosen[start : start + slab.shape[1]])].float())
            start += slab.shape[1]
        return torch.cat(logits, 1), mask[chosen]

    @torch.no_grad()
    def label(self, image: np.ndarray, bias: Tensor, anatomy: Anatomy) -> tuple[np.ndarray, float | None]:
        """A scan's mask, and the mean confidence of its structures, which is None if they are implausible."""
        classes = []
        confidences = []
        for slab in self._slabs(image):
            decided, probabilities = self._decide(slab, bias)
            classes.append(decided)
            confidences.append(probabilities.amax(0).cpu().numpy()[decided > 0])
        raw: np.ndarray = np.concatenate(classes).astype(np.int8 if len(self.plan.classes) <= 128 else np.int16)
        mask: np.ndarray = keep_largest(raw, anatomy.single)
        if not anatomy.admits(_sizes(mask, self.plan)):
            return mask, None
        # A stray part counts as a confidence of 0.
        return mask, _mean_by_class(np.concatenate(confidences) * (mask[raw > 0] > 0), raw[raw > 0])
