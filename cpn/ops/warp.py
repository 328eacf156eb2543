"""Affine resampling. A 2 x 3 matrix maps an output pixel (x, y) to its position in the source."""

import math

import cv2
import numpy as np

from cpn.ops.jit import jit

#: The side of the tiles in which labels are resampled.
_TILE_SIZE = 8


def get_antialias_blur(scale: float) -> tuple[float, int]:
    """Return the sigma that prevents aliasing at `scale`, and the margin of source pixels needed around a window."""
    sigma = max(0.0, 1 / scale - 1) / 2
    return sigma, 2 + math.ceil(4 * sigma)


def warp_image(pixels: np.ndarray, matrix: np.ndarray, size: tuple[int, int], sigma: float = 0.0) -> np.ndarray:
    """Warp `pixels` bilinearly into H x W x C float32. The border is replicated outside the source."""
    planes = []
    for channel in range(pixels.shape[2]):
        plane = np.ascontiguousarray(pixels[..., channel], np.float32)
        plane = cv2.GaussianBlur(plane, (0, 0), sigma) if sigma else plane
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        planes.append(cv2.warpAffine(plane, matrix, size[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE))
    return planes[0][..., None] if len(planes) == 1 else np.stack(planes, axis=2)


@jit
def _select_label(a: int, b: int, c: int, d: int, fraction_x: float, fraction_y: float) -> int:
    """Return the label with the highest bilinear weight among four neighbours in row-major order."""
    wa, wb, wc, wd = (
        (1 - fraction_x) * (1 - fraction_y),
        fraction_x * (1 - fraction_y),
        (1 - fraction_x) * fraction_y,
        fraction_x * fraction_y,
    )
    best, max_weight = a, -1.0
    for label in (a, b, c, d):
        weight = wa * (label == a) + wb * (label == b) + wc * (label == c) + wd * (label == d)
        if weight > max_weight:
            best, max_weight = label, weight
    return best


@jit
def _is_constant(labels: np.ndarray, left: int, top: int, right: int, bottom: int) -> bool:
    """Return whether the box, whose ends are excluded, lies inside `labels` and contains a single value."""
    if left < 0 or top < 0 or right > labels.shape[1] or bottom > labels.shape[0]:
        return False
    value = labels[top, left]
    for y in range(np.uint64(top), np.uint64(bottom)):
        differences = 0
        for x in range(np.uint64(left), np.uint64(right)):
            differences |= labels[y, x] ^ value
        if differences:
            return False
    return True


@jit
def _warp_layer(labels: np.ndarray, matrix: np.ndarray, result: np.ndarray, is_outside: np.ndarray) -> None:
    """Fill `result` by tiles, of which most lie within one label and need no interpolation."""
    (xx, xy, x0), (yx, yy, y0) = matrix[0], matrix[1]
    height, width = labels.shape
    radius = (_TILE_SIZE - 1) / 2
    reach_x, reach_y = radius * (abs(xx) + abs(xy)), radius * (abs(yx) + abs(yy))
    for first_row in range(0, result.shape[0], _TILE_SIZE):
        rows = range(np.uint64(first_row), np.uint64(min(first_row + _TILE_SIZE, result.shape[0])))
        for first_column in range(0, result.shape[1], _TILE_SIZE):
            columns = range(np.uint64(first_column), np.uint64(min(first_column + _TILE_SIZE, result.shape[1])))
            x = xx * (first_column + radius) + xy * (first_row + radius) + x0
            y = yx * (first_column + radius) + yy * (first_row + radius) + y0
            left, top = math.floor(x - reach_x), math.floor(y - reach_y)
            if _is_constant(labels, left, top, math.ceil(x + reach_x) + 1, math.ceil(y + reach_y) + 1):
                value = labels[top, left]
                for row in rows:
                    for column in columns:
                        result[row, column] = value
                continue
            for row in rows:
                start_x, start_y = xy * np.int64(row) + x0, yy * np.int64(row) + y0
                for column in columns:
                    x, y = xx * np.int64(column) + start_x, yx * np.int64(column) + start_y
                    if x < -0.5 or y < -0.5 or x >= width - 0.5 or y >= height - 0.5:
                        result[row, column], is_outside[row, column] = -1, True
                        continue
                    left, top = int(x), int(y)
                    right, bottom = left + (left + 1 < width), top + (top + 1 < height)
                    # Unsigned indices skip numba's check for negative ones.
                    u0, u1, v0, v1 = np.uint64(left), np.uint64(right), np.uint64(top), np.uint64(bottom)
                    a, b, c, d = labels[v0, u0], labels[v0, u1], labels[v1, u0], labels[v1, u1]
                    if (a ^ b) | (a ^ c) | (a ^ d):
                        a = _select_label(a, b, c, d, max(x - left, 0.0), max(y - top, 0.0))
                    result[row, column] = a


def view_aligned(values: np.ndarray, matrix: np.ndarray, size: tuple[int, int]) -> np.ndarray | None:
    """Return the warp of `values` as a view if `matrix` only flips, transposes and shifts by whole pixels, and stays
    inside `values`. Otherwise return None."""
    (xx, xy, x0), (yx, yy, y0) = matrix.tolist()
    if (abs(xx), abs(xy), abs(yx), abs(yy)) not in ((1, 0, 0, 1), (0, 1, 1, 0)) or x0 % 1 or y0 % 1:
        return None
    if not (0 <= y0 < values.shape[0] and 0 <= x0 < values.shape[1]):
        return None
    view = values[int(y0) :: int(yx + yy), int(x0) :: int(xx + xy)]
    view = (view.swapaxes(0, 1) if xy else view)[: size[0], : size[1]]
    return view if view.shape[:2] == tuple(size) else None


def warp_labels(labels: np.ndarray, matrix: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return warped H x W x L ids with interpolated borders, and the mask outside the source, where they are -1."""
    layers, is_outside = np.empty((labels.shape[2], *size), np.int64), np.zeros(size, bool)
    if (view := view_aligned(labels, matrix, size)) is not None:
        layers[:] = view.transpose(2, 0, 1)
    else:
        dtype = np.int32 if np.can_cast(labels.dtype, np.int32) else np.int64
        for index, layer in enumerate(layers):
            _warp_layer(np.ascontiguousarray(labels[..., index], dtype), matrix, layer, is_outside)
    return layers.transpose(1, 2, 0), is_outside
