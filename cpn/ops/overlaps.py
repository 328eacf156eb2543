"""Pixel overlap counts between the objects of two label images."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from cpn.utils.errors import InputError

MAX_PAIRS = 50_000_000


class TooManyPairsError(InputError):
    """Raised if matching would need too much memory. The caller adds the file names to the message."""


@dataclass(frozen=True)
class Overlaps:
    """The objects of one image or volume, as (layer, id) rows, and all pairs of objects that overlap."""

    truth: np.ndarray
    predicted: np.ndarray
    true_areas: np.ndarray
    predicted_areas: np.ndarray
    #: K x (index into `truth`, index into `predicted`), with the K intersection areas and the K IoUs.
    pairs: np.ndarray
    intersections: np.ndarray
    ious: np.ndarray
    #: The number of pixels that are foreground in both label images, and in either.
    foreground_intersection: int
    foreground_union: int


def _find_run_starts(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Return the indices at which any of the equally long `rows` differs from its previous element."""
    changes = np.zeros(len(rows[0]), bool)
    changes[:1] = True
    for row in rows:
        changes[1:] |= row[1:] != row[:-1]
    return np.flatnonzero(changes)


def _extract_regions(truth: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Group pixels with equal ids in all layers into R regions. Return layers x R ids of both sides, and R areas."""
    layers = [*truth.reshape(-1, truth.shape[2]).T, *predicted.reshape(-1, predicted.shape[2]).T]
    starts = _find_run_starts(layers)
    runs, lengths = np.array([layer[starts] for layer in layers], np.int64), np.diff(starts, append=len(layers[0]))
    order = np.lexsort(runs)
    runs = runs[:, order]
    first_indices = _find_run_starts(list(runs))
    return (
        runs[: truth.shape[2], first_indices],
        runs[truth.shape[2] :, first_indices],
        np.add.reduceat(lengths[order], first_indices),
    )


def _build_membership_matrix(parts: Sequence[np.ndarray], by_layer: bool) -> tuple[np.ndarray, csr_array]:
    """Return the N (layer, id) rows of the objects, and an N x regions matrix with 1 where an object covers a region.

    `parts` holds the layers x R ids of each window.
    """
    entries, region_count = [], 0
    for part in parts:
        layers, regions = np.nonzero(part > 0)
        entries.append((layers if by_layer else np.zeros_like(layers), part[layers, regions], regions + region_count))
        region_count += part.shape[1]
    layers, ids, regions = map(np.concatenate, zip(*entries, strict=True))
    ranks = np.unique(ids, return_inverse=True)[1]
    _, first_indices, objects = np.unique(layers * len(ids) + ranks, return_index=True, return_inverse=True)
    membership = csr_array((np.ones(len(ids), bool), (objects, regions)), shape=(len(first_indices), region_count))
    return np.stack([layers[first_indices], ids[first_indices]], axis=1), membership.astype(np.int64)


def count_overlaps(
    parts: Iterable[tuple[np.ndarray, np.ndarray]], by_layer: tuple[bool, bool] = (True, True)
) -> Overlaps:
    """Count the overlaps in the (truth, prediction) windows or planes of one image, each H x W or H x W x layers.

    Equal ids in different layers are different objects, unless `by_layer` is false for that side. Pixels with a
    negative true label are ignored, and so is a predicted object that lies mostly on them.
    """
    regions = [_extract_regions(np.atleast_3d(truth), np.atleast_3d(predicted)) for truth, predicted in parts]
    true_ids, predicted_ids, region_areas = zip(*regions, strict=True)
    truth, in_truth = _build_membership_matrix(true_ids, by_layer[0])
    predicted, in_prediction = _build_membership_matrix(predicted_ids, by_layer[1])
    areas = np.concatenate(region_areas)
    ignored = np.concatenate([(ids.min(0) < 0) & (ids.max(0) <= 0) for ids in true_ids])
    if ignored.any():
        valid_areas = np.where(ignored, 0, areas)
        kept = np.flatnonzero(2 * (in_prediction @ valid_areas) >= in_prediction @ areas)
        predicted, in_prediction, areas = predicted[kept], in_prediction[kept], valid_areas
    true_depths, predicted_depths = in_truth.sum(0), in_prediction.sum(0)
    if min(true_depths @ predicted_depths, len(truth) * len(predicted)) > MAX_PAIRS:
        raise TooManyPairsError(
            f"more than {MAX_PAIRS:,} pairs of objects may overlap. Save the labels with fewer layers."
        )
    intersections = (csr_array(in_truth * areas) @ in_prediction.T).sorted_indices().tocoo()
    true_areas, predicted_areas = in_truth @ areas, in_prediction @ areas
    return Overlaps(
        truth,
        predicted,
        true_areas,
        predicted_areas,
        pairs=np.stack([intersections.row, intersections.col], axis=1).astype(np.int64),
        intersections=intersections.data,
        ious=intersections.data
        / (true_areas[intersections.row] + predicted_areas[intersections.col] - intersections.data),
        foreground_intersection=int(areas[(true_depths > 0) & (predicted_depths > 0)].sum()),
        foreground_union=int(areas[(true_depths > 0) | (predicted_depths > 0)].sum()),
    )
