"""Rasterisation of annotated polygons. The pixel in column x and row y has its centre at (x + 0.5, y + 0.5).

A polygon is a list of N x (x, y) rings. It covers the pixels whose centre is inside an odd number of them, so an inner
ring is a hole.
"""

import math
from collections.abc import Sequence

import numpy as np

from cpn.ops.jit import jit
from cpn.ops.raster import LocalMask, ShapeLimitError
from cpn.ops.windows import Window

#: The maximum number of times that the edges of one polygon may cross a pixel row.
MAX_CROSSINGS = 2**24
_TOO_MANY_CROSSINGS = f"the edges of a shape are longer than the limit of {MAX_CROSSINGS:,} pixels. Simplify it."


@jit
def _find_first_pixel(coordinate: float, start: int, stop: int) -> int:
    """Return the first pixel from `start` to `stop` whose centre is not before `coordinate`."""
    return math.ceil(min(max(coordinate - 0.5, start), stop))


@jit
def _fill_polygon(
    points: np.ndarray, ring_starts: np.ndarray, box: np.ndarray, window: Window
) -> tuple[np.ndarray, int, int]:
    """Return the mask of one polygon, cropped to its `box` within `window`, and its row and column in the window."""
    left, right = (
        _find_first_pixel(box[0], window.left, window.right),
        _find_first_pixel(box[2], window.left, window.right),
    )
    top, bottom = (
        _find_first_pixel(box[1], window.top, window.bottom),
        _find_first_pixel(box[3], window.top, window.bottom),
    )
    mask, crossing_count = np.zeros((bottom - top, right - left), np.bool_), 0
    for ring in range(len(ring_starts) - 1):
        start, stop = ring_starts[ring], ring_starts[ring + 1]
        for i in range(start, stop if stop - start > 2 else start):
            j = i + 1 if i + 1 < stop else start
            x0, y0, x1, y1 = points[i, 0], points[i, 1], points[j, 0], points[j, 1]
            # Each crossing of an edge with a row flips the pixels to its right between outside and inside.
            for y in range(_find_first_pixel(min(y0, y1), top, bottom), _find_first_pixel(max(y0, y1), top, bottom)):
                x = _find_first_pixel(x0 + (y + 0.5 - y0) * (x1 - x0) / (y1 - y0), left, right)
                if x < right:
                    mask[y - top, x - left] ^= True
                crossing_count += 1
            if crossing_count > MAX_CROSSINGS:
                raise ShapeLimitError(_TOO_MANY_CROSSINGS)
    for y in range(bottom - top):
        is_inside = False
        for x in range(right - left):
            is_inside = mask[y, x] = is_inside ^ mask[y, x]
    return mask, top - window.top, left - window.left


@jit
def _paint_polygons(
    points: np.ndarray,
    ring_starts: np.ndarray,
    first_rings: np.ndarray,
    boxes: np.ndarray,
    indices: np.ndarray,
    ids: np.ndarray,
    window: Window,
    labels: np.ndarray,
) -> bool:
    has_overlap = False
    for index in indices:
        rings = ring_starts[first_rings[index] : first_rings[index + 1] + 1]
        mask, top, left = _fill_polygon(points, rings, boxes[index], window)
        for y in range(mask.shape[0]):
            row, label = labels[top + y, left:], ids[index]
            for x in range(mask.shape[1]):
                has_overlap |= mask[y, x] & (row[x] != 0)
                row[x] = label if mask[y, x] else row[x]
    return has_overlap


@jit
def _count_pixels(
    points: np.ndarray,
    ring_starts: np.ndarray,
    first_rings: np.ndarray,
    boxes: np.ndarray,
    indices: np.ndarray,
    window: Window,
    counts: np.ndarray,
) -> None:
    for i, index in enumerate(indices):
        rings = ring_starts[first_rings[index] : first_rings[index + 1] + 1]
        for is_inside in _fill_polygon(points, rings, boxes[index], window)[0].flat:
            counts[i] += is_inside


class Polygons:
    """Many polygons in flat arrays. Each needs at least one point."""

    def __init__(self, polygons: Sequence[Sequence[np.ndarray]]) -> None:
        rings = [ring for polygon in polygons for ring in polygon]
        self._points = np.concatenate([np.zeros((0, 2)), *rings])
        self._ring_starts = np.cumsum([0, *map(len, rings)])
        self._first_rings = np.cumsum([0, *map(len, polygons)])
        starts = self._ring_starts[self._first_rings]
        self.point_counts = np.diff(starts)
        #: N x (left, top, right, bottom).
        self.boxes = np.hstack([extreme.reduceat(self._points, starts[:-1]) for extreme in (np.minimum, np.maximum)])

    def fill_mask(self, index: int, window: Window) -> LocalMask:
        """Return the pixels of the polygon `index` in `window`, relative to its corner."""
        rings = self._ring_starts[self._first_rings[index] : self._first_rings[index + 1] + 1]
        return LocalMask(*_fill_polygon(self._points, rings, self.boxes[index], Window(*map(int, window))))

    def count_pixels(self, indices: np.ndarray, window: Window) -> np.ndarray:
        """Return the number of pixels in `window` that each of the polygons at `indices` covers."""
        counts = np.zeros(len(indices), np.int64)
        _count_pixels(
            self._points, self._ring_starts, self._first_rings, self.boxes, indices, Window(*map(int, window)), counts
        )
        return counts

    def paint_labels(self, ids: np.ndarray, window: Window) -> tuple[np.ndarray, bool]:
        """Return the H x W `ids` in `window`, with later polygons on top, and whether any polygons overlap there."""
        labels, indices = np.zeros(window.size, ids.dtype), np.flatnonzero(window.intersects(self.boxes))
        arrays = self._points, self._ring_starts, self._first_rings, self.boxes
        return labels, _paint_polygons(*arrays, indices, ids, Window(*map(int, window)), labels)
