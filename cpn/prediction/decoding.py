"""Decoding of a tile's maps: flow decoding, which `Thresholds.finish` enables, and the classification of objects.

The pixel head's flows group the pixels into objects. The best contour proposal in each object provides its uncertainty.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cpn.config.model_metadata import Thresholds
from cpn.measurement.objects import Objects
from cpn.ops.boxes import compute_bounding_boxes, compute_box_iou
from cpn.ops.flows import find_basins, find_borders, measure_basins, merge_basins, trace_basins
from cpn.ops.raster import rasterize_contours
from cpn.ops.windows import Window
from cpn.prediction.detectors.interface import Detection

#: Score threshold for proposals. It is low because strong flows can compensate for a weak proposal.
MIN_PROPOSAL_SCORE = 0.1
#: Flow divergence above which the border between two basins separates two objects.
MIN_BORDER_DIVERGENCE = 0.3
#: A diverged network's maps are clipped to this magnitude, whose square is finite in float32.
_MAX_MAP_VALUE = 1e9


def _find_best_proposals(basins: np.ndarray, basin_count: int, proposals: Objects, origins: np.ndarray) -> np.ndarray:
    """Return, for each basin, the index of the best proposal that originates in it or on its edge, or -1 if
    none does.
    """
    max_xy = np.array(basins.shape[::-1]) - 1
    (left, top), (right, bottom) = (
        round_function(origins).clip(0, max_xy).astype(int).T for round_function in (np.floor, np.ceil)
    )
    basin_ids = np.max([basins[top, left], basins[top, right], basins[bottom, left], basins[bottom, right]], axis=0)
    ranking = np.argsort(-proposals.weights, kind="stable")
    unique_ids, first_indices = np.unique(basin_ids[ranking], return_index=True)
    best_indices = np.full(basin_count, -1)
    best_indices[unique_ids], best_indices[0] = ranking[first_indices], -1
    return best_indices


class TileSegmentation(NamedTuple):
    """The objects of a tile as regions at the network's scale."""

    #: H x W: the region id of each pixel, 0 in the background.
    regions: np.ndarray
    #: The pixel head's H x W x 4 map.
    pixels: np.ndarray
    #: N objects, whose contours and boxes are not yet those of their regions. Other regions were rejected.
    objects: Objects
    #: The id of each object's region, and its N x (left, top, right, bottom) box.
    region_ids: np.ndarray
    region_boxes: np.ndarray

    def trace_objects(self, window: Window, scale: float, size: tuple[int, int]) -> tuple[Objects, np.ndarray]:
        """Return the objects with the contours of their regions in image coordinates, and which cover any pixel.

        The tile is `window` of the image rescaled by `scale`, and the unscaled image has `size`.
        """
        contours, has_pixels = trace_basins(
            self.regions, self.pixels, self.region_ids, self.region_boxes, (window.left, window.top), float(scale), size
        )
        return replace(self.objects, contours=contours, boxes=compute_bounding_boxes(contours)), has_pixels


def group_pixels(
    proposals: Objects, origins: np.ndarray, pixels: np.ndarray, thresholds: Thresholds
) -> TileSegmentation:
    """Group the pixels of a tile into objects by their flows. The objects are sorted by descending weight.

    `proposals` originate at the N x (x, y) `origins`, and `pixels` is the pixel head's H x W x 4 map; all are in tile
    coordinates.

    An object's score is the mean of its proposal's score and its flow length, which is small where the network is
    uncertain. Touching basins are merged if the IoU of their proposals' boxes exceeds `thresholds.nms`.
    """
    pixels = np.ascontiguousarray(pixels, np.float32)
    if not -_MAX_MAP_VALUE <= pixels.min() <= pixels.max() <= _MAX_MAP_VALUE:
        pixels = np.nan_to_num(pixels).clip(-_MAX_MAP_VALUE, _MAX_MAP_VALUE)
    if not len(proposals):
        no_ids, no_boxes = np.zeros(0, np.int64), np.zeros((0, 4), np.int64)
        return TileSegmentation(np.zeros(pixels.shape[:2], np.int32), pixels, proposals, no_ids, no_boxes)
    basins, basin_count = find_basins(pixels)
    best_indices = _find_best_proposals(basins, basin_count, proposals, origins)
    borders = find_borders(basins, basin_count, pixels)
    first, second = best_indices[borders.pairs].T
    should_merge = compute_box_iou(proposals.boxes[first], proposals.boxes[second]) > thresholds.nms
    should_merge &= (first >= 0) & (second >= 0) & (borders.divergence < MIN_BORDER_DIVERGENCE)
    if should_merge.any():
        basins = merge_basins(basin_count, borders.pairs[should_merge])[basins]
        best_indices = _find_best_proposals(basins, basin_count, proposals, origins)

    flow_lengths, boxes = measure_basins(basins, basin_count, pixels)
    flow_scores = flow_lengths.clip(max=1).astype(np.float32)
    scores = (proposals.scores[best_indices] + flow_scores) / 2
    weights = (proposals.weights[best_indices] + flow_scores) / 2
    selected = np.flatnonzero((best_indices >= 0) & (scores > thresholds.score))
    selected = selected[np.argsort(-weights[selected], kind="stable")]
    objects = replace(proposals[best_indices[selected]], scores=scores[selected], weights=weights[selected])
    return TileSegmentation(basins, pixels, objects, selected, boxes[selected])


def decode_flows(
    proposals: Objects,
    origins: np.ndarray,
    pixels: np.ndarray,
    thresholds: Thresholds,
    window: Window,
    scale: float,
    size: tuple[int, int],
) -> Objects:
    """Return the objects of `group_pixels`, traced in image coordinates by `TileSegmentation.trace_objects`."""
    objects, has_pixels = group_pixels(proposals, origins, pixels, thresholds).trace_objects(window, scale, size)
    return objects[has_pixels]


def classify_objects(objects: Objects, detections: Sequence[Detection], window: Window, scale: float) -> Objects:
    """Assign each object the class with the highest sum of probabilities over its pixels and over `detections`.

    `objects` are in image coordinates, and the `detections` are those of `window` of the image rescaled by `scale`. An
    object that others cover completely keeps the class of its proposal.
    """
    probability_maps = [maps for detection in detections if (maps := detection.class_probabilities) is not None]
    if not probability_maps or not len(objects):
        return objects
    labels = rasterize_contours((objects.contours + 0.5) * scale - 0.5, np.arange(1, len(objects) + 1), window)
    (height, width), (y, x) = labels.shape, labels.nonzero()
    object_indices, sums = labels[y, x] - 1, np.zeros((probability_maps[0].shape[2], len(objects)))
    for maps in probability_maps:
        pixel_probabilities = maps[y * maps.shape[0] // height, x * maps.shape[1] // width]
        sums += [np.bincount(object_indices, column, len(objects)) for column in pixel_probabilities.T]
    return replace(objects, classes=np.where(sums.any(0), sums.argmax(0) + 1, objects.classes).astype(np.int32))
