"""Matching of predicted objects with ground-truth objects, and the scores that an evaluation returns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from cpn.ops.overlaps import Overlaps

IOU_THRESHOLDS = tuple(round(0.5 + 0.05 * step, 2) for step in range(10))
#: The NeurIPS 2022 challenge scores images of at least this many pixels in tiles, and excludes a 2-pixel border.
NEURIPS_TILING_THRESHOLD, NEURIPS_TILE_SIZE, _NEURIPS_BORDER = 25_000_000, 2000, 2


def _meets_threshold(ious: np.ndarray, threshold: float) -> np.ndarray:
    return ious >= threshold - 1e-9


def match_objects(overlaps: Overlaps, threshold: float) -> np.ndarray:
    """Return the pair indices of the matching with the most pairs of IoU >= `threshold`, then the highest IoU sum."""
    eligible = np.flatnonzero(_meets_threshold(overlaps.ious, threshold))
    rows, columns = overlaps.pairs[eligible].T
    is_ambiguous = (np.bincount(rows)[rows] > 1) | (np.bincount(columns)[columns] > 1)
    selected = [eligible[~is_ambiguous]]
    if is_ambiguous.any():
        eligible, rows, columns = eligible[is_ambiguous], rows[is_ambiguous], columns[is_ambiguous]
        node_count = len(overlaps.truth) + len(overlaps.predicted)
        graph = coo_array((np.ones(len(rows)), (rows, columns + len(overlaps.truth))), shape=(node_count, node_count))
        component = connected_components(graph, directed=False)[1][rows]
        order = np.argsort(component, kind="stable")
        for members in np.split(order, np.flatnonzero(np.diff(component[order])) + 1):
            r, c = (np.unique(side[members], return_inverse=True)[1] for side in (rows, columns))
            gain, pair = np.zeros((r.max() + 1, c.max() + 1)), np.full((r.max() + 1, c.max() + 1), -1)
            gain[r, c], pair[r, c] = len(members) + overlaps.ious[eligible[members]], eligible[members]
            best = pair[linear_sum_assignment(gain, maximize=True)]
            selected.append(best[best >= 0])
    return np.concatenate(selected)


def count_class_matches(
    true_classes: np.ndarray, predicted_classes: np.ndarray, matched_pairs: np.ndarray
) -> Counter[tuple[Any, Any]]:
    """Return the confusion matrix as counts by (true class, predicted class), with None for a missing counterpart.

    `matched_pairs` is K x (index into `true_classes`, index into `predicted_classes`).
    """
    rows, columns = matched_pairs.T
    confusion = Counter(zip(true_classes[rows].tolist(), predicted_classes[columns].tolist(), strict=True))
    confusion.update((true_class, None) for true_class in np.delete(true_classes, rows).tolist())
    confusion.update((None, predicted_class) for predicted_class in np.delete(predicted_classes, columns).tolist())
    return confusion


def compute_f1_by_class(confusion: Counter[tuple[Any, Any]]) -> dict[Any, float]:
    """Return the F1 of each class that occurs in the result of `count_class_matches`."""
    totals: Counter[Any] = Counter()
    for classes, count in confusion.items():
        for class_key in classes:
            totals[class_key] += count
    return {key: 2 * confusion[key, key] / total for key, total in totals.items() if key is not None}


def find_splits_and_merges(overlaps: Overlaps, matched: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the true objects that were split, and of the predicted objects that merge true ones.

    Such an object contains more than half of each of several objects of the other side. That can be correct for
    overlapping objects, so at least one of those must be absent from the `matched` pairs.
    """

    def find_containers(containers: np.ndarray, contained: np.ndarray, contained_areas: np.ndarray) -> np.ndarray:
        inside = 2 * overlaps.intersections > contained_areas[contained]
        unmatched = inside & ~np.isin(contained, contained[matched])
        return np.intersect1d(np.flatnonzero(np.bincount(containers[inside]) > 1), containers[unmatched])

    rows, columns = overlaps.pairs.T
    return find_containers(rows, columns, overlaps.predicted_areas), find_containers(columns, rows, overlaps.true_areas)


@dataclass(frozen=True)
class MatchStatistics:
    """Counts that are additive over tiles and images. `hits` and `iou_sums` have one entry per IoU threshold."""

    true_count: int
    predicted_count: int
    hits: np.ndarray
    iou_sums: np.ndarray
    foreground_intersection: int
    foreground_union: int
    splits: int
    merges: int

    @classmethod
    def from_overlaps(cls, overlaps: Overlaps) -> "MatchStatistics":
        base_matches = match_objects(overlaps, IOU_THRESHOLDS[0])
        # No object has two candidates.
        if len(base_matches) == _meets_threshold(overlaps.ious, IOU_THRESHOLDS[0]).sum():
            matches = [
                base_matches[_meets_threshold(overlaps.ious[base_matches], threshold)] for threshold in IOU_THRESHOLDS
            ]
        else:
            matches = [match_objects(overlaps, threshold) for threshold in IOU_THRESHOLDS]
        hits, iou_sums = np.array([len(m) for m in matches]), np.array([overlaps.ious[m].sum() for m in matches])
        splits, merges = map(len, find_splits_and_merges(overlaps, base_matches))
        counts = len(overlaps.truth), len(overlaps.predicted)
        return cls(*counts, hits, iou_sums, overlaps.foreground_intersection, overlaps.foreground_union, splits, merges)

    @classmethod
    def from_sum(cls, scores: Sequence["MatchStatistics"]) -> "MatchStatistics":
        totals: list[Any] = [sum(getattr(score, name) for score in scores) for name in cls.__dataclass_fields__]
        return cls(*totals)

    def compute_curves(self, empty_score: float = 1.0) -> dict[str, np.ndarray]:
        """Return each metric at each IoU threshold. `empty_score` is the value if neither side has an object."""
        default_value = empty_score if self.true_count + self.predicted_count == 0 else 0.0

        def divide(numerator: np.ndarray, denominator: float | np.ndarray) -> np.ndarray:
            return numerator / denominator if np.all(denominator) else np.full(len(IOU_THRESHOLDS), default_value)

        return {
            "precision": divide(self.hits, self.predicted_count),
            "recall": divide(self.hits, self.true_count),
            "f1": divide(self.hits, (self.true_count + self.predicted_count) / 2),
            "segmentation_accuracy": divide(self.hits, self.true_count + self.predicted_count - self.hits),
            "panoptic_quality": divide(self.iou_sums, (self.true_count + self.predicted_count) / 2),
            "foreground_iou": divide(np.full(len(IOU_THRESHOLDS), self.foreground_intersection), self.foreground_union),
        }


def summarise_scores(scores: Sequence[MatchStatistics], empty_score: float = 1.0) -> dict[str, Any]:
    """Average the metrics of `scores` at IoU 0.5, over thresholds (`mean_f1`, `msa`) and per threshold (`curves`)."""
    curves = [score.compute_curves(empty_score) for score in scores]
    means = {name: np.mean([curve[name] for curve in curves], axis=0) for name in curves[0]}
    return {name: float(values[0]) for name, values in means.items()} | {
        "mean_f1": float(means["f1"].mean()),
        "msa": float(means["segmentation_accuracy"].mean()),
        "curves": {name: values.tolist() for name, values in means.items() if name != "foreground_iou"},
    }


class MetricValues(TypedDict):
    """Metrics at IoU 0.5, except `mean_f1` and `msa`, which are means over IoU 0.50 to 0.95."""

    f1: float
    mean_f1: float
    msa: float
    precision: float
    recall: float
    panoptic_quality: float
    foreground_iou: float
    segmentation_accuracy: float
    #: Each metric at each IoU threshold.
    curves: dict[str, list[float]]


class ObjectCounts(TypedDict):
    hits: int
    misses: int
    false_finds: int
    true_count: int
    predicted_count: int
    count_error: int
    splits: int
    merges: int


class PooledScores(MetricValues, ObjectCounts):
    pass


class ImageScores(MetricValues, ObjectCounts):
    name: str


class ClassScores(TypedDict):
    """Scores at IoU 0.5, pooled over images. Both are empty unless the truth and the predictions have classes."""

    #: Keyed by class name, or else by class number.
    f1_by_class: dict[str, float]
    #: Object counts by true class (row) and predicted class (column), in the order of `f1_by_class`. The last row
    #: counts false positives, and the last column false negatives.
    confusion_matrix: list[list[int]]


class Evaluation(MetricValues, ClassScores):
    """The output of `cpn evaluate --json`. Top-level metrics are means over images; `pooled` is over all objects."""

    images: int
    mean_absolute_count_error: float
    models: list[dict[str, Any]]
    thresholds: list[float]
    convention: str
    pooled: PooledScores
    per_image: list[ImageScores]
    unscored_predictions: int


def remove_border_objects(labels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Remove the objects that touch the 2-pixel border of `size`, which may exceed the H x W of H x W x L `labels`."""
    border = np.ones(labels.shape[:2], bool)
    border[_NEURIPS_BORDER : size[0] - _NEURIPS_BORDER, _NEURIPS_BORDER : size[1] - _NEURIPS_BORDER] = False
    return np.stack(
        [np.where((layer > 0) & np.isin(layer, layer[border]), 0, layer) for layer in np.moveaxis(labels, 2, 0)], axis=2
    )
