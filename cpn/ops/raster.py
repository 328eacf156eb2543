"""Rasterisation of predicted contours and of annotated shapes.

A contour runs through the centres of its object's border pixels. It therefore covers the pixels whose centre is inside
it, or within half a pixel of it along a row or a column, and always at least one pixel.

The polygons of annotated shapes have their origin at the corner of the first pixel instead. The pixel in column x and
row y has its centre at (x + 0.5, y + 0.5), as in ImageJ and QuPath.
"""

from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np

from cpn.ops.jit import jit
from cpn.ops.windows import Window

#: The maximum number of overlapping objects. A large image gets fewer layers to fit `MAX_VALUES`, but at least four.
MAX_LAYERS = 64
MAX_VALUES = 2**28


class ShapeLimitError(ValueError):
    """Shapes exceed a limit on their complexity. The caller that knows their file adds its name to the message."""


class LocalMask(NamedTuple):
    """Boolean pixels inside an image, with their corner at (`top`, `left`)."""

    pixels: np.ndarray
    top: int = 0
    left: int = 0

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.pixels.shape[0]), slice(self.left, self.left + self.pixels.shape[1])

    def crop_to_content(self) -> "LocalMask":
        rows, columns = np.flatnonzero(self.pixels.any(1)), np.flatnonzero(self.pixels.any(0))
        if not len(rows):
            return LocalMask(np.zeros((0, 0), bool))
        pixels = self.pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].copy()
        return LocalMask(pixels, self.top + int(rows[0]), self.left + int(columns[0]))

    def resize(self, old_size: tuple[int, int], new_size: tuple[int, int]) -> "LocalMask":
        """Resample the mask at pixel centres, from an image of `old_size` to one of `new_size`."""
        rows = (2 * np.arange(new_size[0]) + 1) * old_size[0] // (2 * new_size[0]) - self.top
        columns = (2 * np.arange(new_size[1]) + 1) * old_size[1] // (2 * new_size[1]) - self.left
        top, bottom = np.searchsorted(rows, (0, self.pixels.shape[0]))
        left, right = np.searchsorted(columns, (0, self.pixels.shape[1]))
        return LocalMask(self.pixels[np.ix_(rows[top:bottom], columns[left:right])], int(top), int(left))


class AnnotatedShape(NamedTuple):
    mask: LocalMask
    #: The name of its class; empty for none.
    class_name: str = ""
    #: `region`: only what lies inside was annotated. `ignore`: what lies inside was not.
    role: str = "object"


@jit
def _rasterize_contour(points: np.ndarray, top: int, left: int, bottom: int, right: int) -> tuple[np.ndarray, int, int]:
    """Return the mask of one contour within a window, cropped to its box, and its row and column in the window."""
    count = len(points)
    min_x, max_x, min_y, max_y = np.inf, -np.inf, np.inf, -np.inf
    for i in range(count):
        min_x, max_x = min(min_x, points[i, 0]), max(max_x, points[i, 0])
        min_y, max_y = min(min_y, points[i, 1]), max(max_y, points[i, 1])
    if not (min_x < right and max_x > left - 1 and min_y < bottom and max_y > top - 1):
        return np.zeros((0, 0), np.uint8), 0, 0
    x0, y0 = int(max(np.floor(min_x), left)), int(max(np.floor(min_y), top))
    width, height = int(min(np.ceil(max_x) + 1, right)) - x0, int(min(np.ceil(max_y) + 1, bottom)) - y0
    mask = np.zeros((height, width), np.uint8)
    winding = np.zeros((height, width + 1), np.int16)
    touched = False
    for i in range(count):
        j = i + 1 if i + 1 < count else 0
        ax, ay = np.float64(points[i, 0]) - x0, np.float64(points[i, 1]) - y0
        bx, by = np.float64(points[j, 0]) - x0, np.float64(points[j, 1]) - y0
        column, row = np.floor(ax + 0.5), np.floor(ay + 0.5)
        if (ax - column) ** 2 + (ay - row) ** 2 <= 0.25:
            touched = True
            if 0 <= column < width and 0 <= row < height:
                mask[int(row), int(column)] = 1
        touched = touched or np.ceil(ax) != np.ceil(bx) or np.ceil(ay) != np.ceil(by)
        for y in range(int(max(np.ceil(min(ay, by)), 0)), int(min(np.ceil(max(ay, by)), height))):
            crossing = ax + (y - ay) * (bx - ax) / (by - ay)
            winding[y, int(min(max(np.ceil(crossing), 0), width))] += 1 if by > ay else -1
            if -0.5 <= crossing < width - 0.5:
                mask[y, int(crossing + 0.5)] = 1
        for x in range(int(max(np.ceil(min(ax, bx)), 0)), int(min(np.ceil(max(ax, bx)), width))):
            crossing = ay + (x - ax) * (by - ay) / (bx - ax)
            if -0.5 <= crossing < height - 0.5:
                mask[int(crossing + 0.5), x] = 1
    for y in range(height):
        winding_number = 0
        for x in range(width):
            winding_number += winding[y, x]
            if winding_number:
                mask[y, x] = 1
    if not touched:
        x, y = int(np.floor(points[0, 0] + 0.5)) - x0, int(np.floor(points[0, 1] + 0.5)) - y0
        if 0 <= x < width and 0 <= y < height:
            mask[y, x] = 1
    return mask, y0 - top, x0 - left


@jit
def _rasterize_into(contours: np.ndarray, ids: np.ndarray, labels: np.ndarray, top: int, left: int) -> None:
    for i in range(len(contours)):
        mask, y0, x0 = _rasterize_contour(contours[i], top, left, top + labels.shape[0], left + labels.shape[1])
        for y in range(mask.shape[0]):
            for x in range(mask.shape[1]):
                if mask[y, x] and not labels[y0 + y, x0 + x]:
                    labels[y0 + y, x0 + x] = ids[i]


def rasterize_contours(contours: np.ndarray, ids: np.ndarray, window: Window) -> np.ndarray:
    """Return the H x W int32 labels of `window` for N x S x 2 `contours`. Earlier contours take precedence."""
    labels = np.zeros(window.size, np.int32)
    _rasterize_into(
        np.ascontiguousarray(contours, np.float32), np.ascontiguousarray(ids, np.int32), labels, *window[:2]
    )
    return labels


def _find_free_layer(layers: list[np.ndarray], mask: LocalMask) -> np.ndarray:
    """Return the first of `layers` that is empty under `mask`. If there is none, append a new layer."""
    for layer in layers:
        if not layer[mask.slices][mask.pixels].any():
            return layer
    layers.append(np.zeros(layers[0].shape, np.int32))
    return layers[-1]


def rasterize_layers(contours: np.ndarray, ids: np.ndarray, window: Window) -> np.ndarray:
    """Rasterise like `rasterize_contours`, but into H x W x L labels that preserve overlaps."""
    layers = [np.zeros(window.size, np.int32)]
    for points, label in zip(np.ascontiguousarray(contours, np.float32), ids, strict=True):
        pixels, top, left = _rasterize_contour(points, *window)
        mask = LocalMask(pixels.view(bool), top, left)
        _find_free_layer(layers, mask)[mask.slices][mask.pixels] = label
    return np.stack(layers, axis=-1)


def fill_runs(starts: np.ndarray, lengths: np.ndarray, size: tuple[int, int], by_column: bool) -> LocalMask:
    """Return the mask of runs, which are indexed from 0 along rows or columns and must lie inside the image."""
    starts, lengths = starts[lengths > 0], lengths[lengths > 0]
    if not len(starts):
        return LocalMask(np.zeros((0, 0), bool))
    line_length = size[0] if by_column else size[1]
    first, last = int(starts.min() // line_length), int(((starts + lengths).max() - 1) // line_length)
    steps = np.zeros((last - first + 1) * line_length + 1, np.int32)
    np.add.at(steps, starts - first * line_length, 1)
    np.add.at(steps, starts + lengths - first * line_length, -1)
    pixels = (steps.cumsum()[:-1] > 0).reshape(-1, line_length)
    return (LocalMask(pixels.T, 0, first) if by_column else LocalMask(pixels, first, 0)).crop_to_content()


@jit
def _convert_to_pixel_edges(traced: np.ndarray, top: int, left: int) -> np.ndarray:
    """Return the distinct consecutive pixel corners of N x 1 x (x, y) `traced` points in a mask of doubled size."""
    ring, count = np.empty((len(traced), 2), np.int64), 0
    for i in range(len(traced)):
        x, y = (traced[i, 0, 0] + 1) // 2, (traced[i, 0, 1] + 1) // 2
        ring[count, 0], ring[count, 1] = x + left, y + top
        count += x != (traced[i - 1, 0, 0] + 1) // 2 or y != (traced[i - 1, 0, 1] + 1) // 2
    return ring[:count]


def trace_polygons(mask: LocalMask) -> list[list[np.ndarray]]:
    """Return the polygons along the pixel edges of `mask`, largest first, each as its outer ring and its holes."""
    doubled = mask.pixels.view(np.uint8).repeat(2, axis=0).repeat(2, axis=1)
    traced, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    polygons: dict[int, list[np.ndarray]] = {}
    for index in sorted(range(len(traced)), key=lambda n: (hierarchy[0, n, 3] >= 0, -cv2.contourArea(traced[n]))):
        ring, parent = _convert_to_pixel_edges(traced[index], mask.top, mask.left), hierarchy[0, index, 3]
        polygons.setdefault(index if parent < 0 else parent, []).append(ring)
    return list(polygons.values())


def rasterize_shapes(
    shapes: Iterable[tuple[int, AnnotatedShape]], size: tuple[int, int], only_regions: bool = False
) -> np.ndarray:
    """Return H x W x L int32 labels for (id, shape) pairs, with each object in the first free layer.

    Pixels that were not annotated are -1. With `only_regions`, that is everything outside the shapes of role `region`.
    """
    layers, ignored, annotated = [np.zeros(size, np.int32)], np.zeros(size, bool), np.full(size, not only_regions)
    max_layers = np.clip(MAX_VALUES // max(size[0] * size[1], 1), 4, MAX_LAYERS)
    for object_id, (mask, _, role) in shapes:
        if role != "object":
            (annotated if role == "region" else ignored)[mask.slices] |= mask.pixels
            continue
        layer = _find_free_layer(layers, mask)
        if len(layers) > max_layers:
            raise ShapeLimitError(
                f"more than {max_layers} shapes overlap, which is the limit for an image of this size. Remove the "
                "duplicates."
            )
        layer[mask.slices][mask.pixels] = object_id
    labels = np.stack(layers, axis=-1)
    labels[(ignored | ~annotated) & ~labels.any(2)] = -1
    return labels
