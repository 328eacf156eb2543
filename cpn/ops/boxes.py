"""Bounding boxes and non-maximum suppression.

Boxes are N x (left, top, right, bottom) and points are (x, y); integer coordinates are pixel centres.
"""

import numpy as np

from cpn.ops.jit import jit
from cpn.ops.windows import Window


@jit
def _compute_boxes(contours: np.ndarray) -> np.ndarray:
    boxes = np.empty((len(contours), 4), contours.dtype)
    for i, points in enumerate(contours):
        left = right = points[0, 0]
        top = bottom = points[0, 1]
        for x, y in points:
            left, top, right, bottom = min(left, x), min(top, y), max(right, x), max(bottom, y)
        boxes[i, 0], boxes[i, 1], boxes[i, 2], boxes[i, 3] = left, top, right, bottom
    return boxes


def compute_bounding_boxes(contours: np.ndarray) -> np.ndarray:
    """Return the boxes of N x S x 2 finite contours."""
    return _compute_boxes(np.ascontiguousarray(contours, np.float32))


def compute_box_centres(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


@jit(inline="always")
def compute_pair_iou(first: np.ndarray, i: int, second: np.ndarray, j: int) -> float:
    """Return the IoU of the boxes `first[i]` and `second[j]`, for use in compiled loops."""
    overlap_width = min(first[i, 2], second[j, 2]) - max(first[i, 0], second[j, 0])
    overlap_height = min(first[i, 3], second[j, 3]) - max(first[i, 1], second[j, 1])
    if overlap_width <= 0 or overlap_height <= 0:
        return 0.0
    first_area = (first[i, 2] - first[i, 0]) * (first[i, 3] - first[i, 1])
    second_area = (second[j, 2] - second[j, 0]) * (second[j, 3] - second[j, 1])
    return overlap_width * overlap_height / (first_area + second_area - overlap_width * overlap_height)


def compute_box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the IoU of each of the N boxes in `first` with the box in the same row of `second`."""
    intersection = (np.minimum(first[:, 2:], second[:, 2:]) - np.maximum(first[:, :2], second[:, :2])).clip(0).prod(1)
    areas = (first[:, 2:] - first[:, :2]).prod(1) + (second[:, 2:] - second[:, :2]).prod(1)
    return np.divide(intersection, areas - intersection, out=np.zeros(len(first)), where=intersection > 0)


def is_inside(window: Window, points: np.ndarray) -> np.ndarray:
    """Return whether each of N x 2 `points` lies in `window`."""
    x, y = points.T
    return (x >= window.left) & (x < window.right) & (y >= window.top) & (y < window.bottom)


def get_enclosing_window(boxes: np.ndarray) -> Window:
    """Return the smallest window that contains every pixel that contours in `boxes` may cover."""
    left, top = np.floor(boxes[:, :2].min(0)).astype(int).tolist()
    right, bottom = np.ceil(boxes[:, 2:].max(0)).astype(int).tolist()
    return Window(top, left, bottom + 1, right + 1)


@jit
def _suppress_greedily(
    boxes: np.ndarray, cells: np.ndarray, heads: np.ndarray, order: np.ndarray, groups: np.ndarray, threshold: float
) -> np.ndarray:
    # Each grid cell has a linked list of the kept boxes that touch it, whose newest link is in `heads`. A candidate is
    # compared only with the boxes in the cells that it touches.
    link_box, link_next = [0][:0], [0][:0]
    kept = np.empty(len(order), np.int64)
    count = 0
    for i in order:
        is_kept = True
        for row in range(cells[i, 1], cells[i, 3] + 1):
            for column in range(cells[i, 0], cells[i, 2] + 1):
                link = heads[row, column]
                while is_kept and link >= 0:
                    j = link_box[link]
                    is_kept = compute_pair_iou(boxes, i, boxes, j) <= threshold or groups[i] == groups[j]
                    link = link_next[link]
        if is_kept:
            kept[count] = i
            count += 1
            for row in range(cells[i, 1], cells[i, 3] + 1):
                for column in range(cells[i, 0], cells[i, 2] + 1):
                    link_box.append(i)
                    link_next.append(heads[row, column])
                    heads[row, column] = len(link_box) - 1
    return kept[:count]


def suppress_boxes(
    boxes: np.ndarray, priority: np.ndarray, threshold: float, groups: np.ndarray | None = None
) -> np.ndarray:
    """Return the indices of the finite N x (left, top, right, bottom) `boxes` that survive non-maximum suppression,
    best first, as torchvision's `nms` does.

    Boxes with the same id in `groups` do not suppress each other.
    """
    if not len(boxes):
        return np.zeros(0, np.int64)
    boxes = np.ascontiguousarray(boxes, np.float32)
    shifted = boxes - np.tile(boxes[:, :2].min(0), 2)
    cell_size = max(16.0, float((boxes[:, 2:] - boxes[:, :2]).mean()), float(shifted.max()) / 4096)
    groups = np.arange(len(boxes)) if groups is None else groups.astype(np.int64)
    order = np.argsort(-priority, kind="stable")
    cells = (shifted / cell_size).astype(np.int32)
    heads = np.full((cells[:, 3].max() + 1, cells[:, 2].max() + 1), -1, np.int64)
    return _suppress_greedily(boxes, cells, heads, order, groups, float(threshold))
