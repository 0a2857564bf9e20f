"""Telling scribbles from other masks, and spreading them up to the image's edges.

Masks are class indices, (x, y, z), with -1 for unlabelled voxels.
"""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.csgraph import dijkstra

from medvit.volumes.body import bounding_box

MAX_PLANE_SHARE = 0.5  # a plane of which more is labelled was drawn in full
MAX_DRAWN_OUTLINE = 0.25  # the share of the structures' faces along an axis that may touch a background stroke
FLAT_COST = 0.3  # of a step between equal voxels, where one across a typical difference costs 1 more
STRUCTURE_LEAD = 1.8  # a structure takes a voxel if every other class is this many times as far
BACKGROUND_LEAD = 0.7  # under 1, as people draw the background further from an edge than they draw a structure
BINS = 16  # of a channel's intensities between the strokes, each with as many voxels
BIN_SMOOTHING = 0.7  # in bins
LEAST_SHARE = 0.01  # of a class's voxels, that any bin counts as holding
LIKELIHOOD_POWER = 0.3  # a class whose strokes show an intensity a tenth as often counts as twice as far


def is_scribbled(mask: np.ndarray) -> bool:
    """Whether a mask has strokes in structures and in the background, and does not show where the two meet."""
    inside = mask > 0
    background = mask == 0
    if not (inside.any() and background.any()):
        return False
    labelled = mask >= 0
    for axis, across in enumerate([(1, 2), (0, 2), (0, 1)]):
        if labelled.mean(across).max() > MAX_PLANE_SHARE:
            return False
        outline = np.diff(inside, axis=axis)
        if np.count_nonzero(outline & np.diff(background, axis=axis)) > MAX_DRAWN_OUTLINE * np.count_nonzero(outline):
            return False
    return True


def spread_scribbles(image: np.ndarray, mask: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """The mask with a class wherever the strokes leave little doubt. `image` is (channels, x, y, z).

    What lies behind a background stroke, as seen from the structures, is background. A voxel between the strokes
    takes the class that is clearly nearest, along paths on which a change of intensity counts as distance. A class
    counts as further the less its strokes look like that voxel.
    """
    to_structure = ndimage.distance_transform_edt(mask <= 0, spacing)
    to_background, nearest = ndimage.distance_transform_edt(mask != 0, spacing, return_indices=True)
    gap = to_structure[*nearest]  # between the nearest background stroke and the structures
    spread = mask.copy()
    spread[(mask < 0) & (to_background < to_structure) & (to_structure >= gap)] = 0

    # On a side without a background stroke, a structure stops at the distance that the strokes keep elsewhere.
    reach = np.maximum(gap, np.median(to_structure[mask == 0]))
    between = (spread < 0) & (to_structure < reach)
    if between.any():
        box = tuple(slice(max(span.start - 1, 0), span.stop + 1) for span in bounding_box(between))
        spread[box][between[box]] = _nearest_classes(image[:, *box], spread[box].clip(min=0), between[box], spacing)
    return spread


def _nearest_classes(image: np.ndarray, seeds: np.ndarray, between: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """For each voxel of `between`, the class of `seeds` that is clearly nearest, or -1."""
    graph = _path_costs(image, between, spacing)
    classes = np.unique(seeds[~between])
    distances = np.stack(
        [
            dijkstra(graph, False, np.flatnonzero(~between & (seeds == index)), min_only=True)[between.ravel()]
            for index in classes
        ]
    )
    likelihoods = [_likelihoods(channel, seeds, between, classes) for channel in image]
    distances /= np.mean(likelihoods, axis=0) ** LIKELIHOOD_POWER
    best, second = np.partition(distances, 1, axis=0)[:2]
    nearest = np.where(best * STRUCTURE_LEAD < second, classes[distances.argmin(0)], -1)
    to_background = distances[classes == 0].min(0, initial=np.inf)
    to_structure = distances[classes > 0].min(0, initial=np.inf)
    return np.where(to_background * BACKGROUND_LEAD < to_structure, 0, nearest)


def _likelihoods(channel: np.ndarray, seeds: np.ndarray, between: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """(classes, voxels of `between`): the share of each class's seeds that have about the voxel's intensity."""
    edges = np.quantile(channel[between], np.arange(1, BINS) / BINS)
    bins = np.searchsorted(edges, channel)
    counts = np.array([np.bincount(bins[~between & (seeds == index)], minlength=BINS) for index in classes])
    shares = ndimage.gaussian_filter1d(counts / counts.sum(1, keepdims=True), BIN_SMOOTHING, axis=1)
    return shares[:, bins[between]] + LEAST_SHARE


def _path_costs(image: np.ndarray, between: np.ndarray, spacing: Sequence[float]) -> sparse.csr_matrix:
    """The cost of each step between neighbours, of which one at least is in `between`, by their flat indices."""
    indices = np.arange(between.size).reshape(between.shape)
    is_open = between.ravel()
    steps = []
    for axis in range(3):
        starts = np.delete(indices, -1, axis).ravel()
        ends = np.delete(indices, 0, axis).ravel()
        steps.append(np.stack([starts, ends])[:, is_open[starts] | is_open[ends]])
    starts, ends = np.concatenate(steps, axis=1)
    lengths = np.repeat(np.divide(spacing, min(spacing)), [pairs.shape[1] for pairs in steps])
    values = image.reshape(len(image), -1)
    changes = np.linalg.norm(values[:, starts] - values[:, ends], axis=0)
    typical = np.sqrt(np.average(changes**2, weights=lengths**-4)) + 1e-6
    # The square keeps paths within thick slices, whose neighbours say little about each other.
    costs = (FLAT_COST + changes / typical) * lengths**2
    return sparse.csr_matrix((costs, (starts, ends)), shape=(between.size, between.size))
