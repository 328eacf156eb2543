"""Recognition of a nuclear stain that has no other channel to be compared with.

The nucleus model also finds round cells. Nuclei differ from whole cells in being smooth ellipses with a flat intensity
and an empty surrounding. Round nuclei cannot be distinguished from suspended cells, and are not recognised.
"""

import cv2
import numpy as np

#: Minimum number of objects that do not touch the border.
_MIN_OBJECT_COUNT = 5
#: Range of the median aspect ratio. Suspended cells and yeast are rounder, and bacteria are longer.
_ASPECT_RANGE = 1.22, 2.1
#: Maximum median fraction by which an object is smaller than the ellipse of its moments. Adherent cells have corners.
_MAX_ELLIPSE_DEFICIT = 0.018
#: Range of the intensity near the edge relative to that at the centre. Cell bodies are lower, and membranes higher.
_RIM_RATIO_RANGE = 0.7, 0.97
#: Maximum intensity around the objects relative to that in them. Cytoplasm and halos exceed it.
_MAX_SURROUNDING_RATIO = 0.3
#: Maximum area above that intensity, relative to that of the objects. It belongs to cells that were not detected.
_MAX_UNEXPLAINED_FRACTION = 0.2
#: Maximum fraction of the objects that touch another. Cytoplasm keeps nuclei apart.
_MAX_TOUCHING_FRACTION = 0.45


def _compute_depths(mask: np.ndarray) -> np.ndarray:
    """Return the Euclidean distance of each pixel from the nearest one outside `mask`."""
    return cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE).astype(float)


def _find_boxes(labels: np.ndarray) -> dict[int, tuple[slice, slice]]:
    """Return the slices of each id in H x W `labels`, like SciPy's `find_objects`, whose import takes 0.3 s."""
    ids, points = labels[labels > 0], np.argwhere(labels > 0)
    order = np.argsort(ids, kind="stable")
    unique_ids, starts = np.unique(ids[order], return_index=True)
    lows, highs = (operation.reduceat(points[order], starts) for operation in (np.minimum, np.maximum))
    return {
        label: (slice(top, bottom + 1), slice(left, right + 1))
        for label, (top, left), (bottom, right) in zip(unique_ids.tolist(), lows, highs, strict=True)
    }


def _measure_shape(mask: np.ndarray, values: np.ndarray) -> tuple[float, float, float]:
    """Return the aspect ratio, the ellipse deficit and the rim ratio of the object in `mask`."""
    minor, major = np.sqrt(np.linalg.eigvalsh(np.cov(np.nonzero(mask), bias=True)).clip(1 / 12))
    depth = _compute_depths(np.pad(mask, 1))[1:-1, 1:-1] - 1
    depth /= max(depth.max(), 1)
    is_rim, is_centre = (depth > 0.15) & (depth < 0.4), depth > 0.7
    rim_ratio = values[is_rim].mean() / max(values[is_centre].mean(), 1e-6) if is_rim.any() else 0.0
    return major / minor, 1 - mask.sum() / (4 * np.pi * major * minor), rim_ratio


def has_nuclear_shapes(signal: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether the objects in H x W `labels` can only be nuclei. `signal` has a background of 0."""
    values = cv2.GaussianBlur(signal, (0, 0), 1)
    border_ids = set(np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]]).tolist())
    boxes = {label: box for label, box in _find_boxes(labels).items() if label not in border_ids}
    if len(boxes) < _MIN_OBJECT_COUNT:
        return False
    shapes = [_measure_shape(labels[box] == label, values[box]) for label, box in boxes.items()]
    aspect_ratio, ellipse_deficit, rim_ratio = np.median(shapes, axis=0)
    if not (
        _ASPECT_RANGE[0] < aspect_ratio < _ASPECT_RANGE[1]
        and ellipse_deficit < _MAX_ELLIPSE_DEFICIT
        and _RIM_RATIO_RANGE[0] < rim_ratio < _RIM_RATIO_RANGE[1]
    ):
        return False
    radius = np.sqrt(np.median(np.bincount(labels.ravel())[list(boxes)]) / np.pi)
    distances = _compute_depths(labels == 0) - max(2, 0.2 * radius)  # beyond the optical blur
    surrounding = abs(values[(distances > 0) & (distances <= 0.4 * radius)])
    # Of two touching objects, this finds the one with the lower id.
    is_touching = (labels > 0) & (cv2.dilate(labels.astype(np.float32), np.ones((7, 7), np.uint8)) > labels)
    intensity = np.median(values[labels > 0])
    unexplained_area = np.count_nonzero(values[distances > 0] > _MAX_SURROUNDING_RATIO * intensity)
    return bool(
        len(np.unique(labels[is_touching])) < _MAX_TOUCHING_FRACTION * len(np.unique(labels))
        and surrounding.size
        and np.percentile(surrounding, 75) < _MAX_SURROUNDING_RATIO * intensity
        and unexplained_area < _MAX_UNEXPLAINED_FRACTION * np.count_nonzero(labels)
    )
