"""Runs and connected components of a label image, their borders and their Fourier contours."""

from typing import NamedTuple

import numpy as np

from cpn.ops.jit import jit
from cpn.ops.windows import Window

_DX = np.array([1, 1, 0, -1, -1, -1, 0, 1])
_DY = np.array([0, -1, -1, -1, 0, 1, 1, 1])


class Components(NamedTuple):
    #: L x (H + 2) x (W + 2) component ids from 1, padded with zeros.
    padded_ids: np.ndarray
    #: For each component: its label, the (layer, y, x) of its first pixel, its area and its
    #: (left, top, right, bottom) box.
    ids: np.ndarray
    starts: np.ndarray
    areas: np.ndarray
    boxes: np.ndarray


@jit
def _fill_runs(rows: np.ndarray, bounds: np.ndarray, runs: np.ndarray) -> int:
    """Write the positive runs between consecutive flat indices `bounds` of `rows`, and return their count."""
    count, y, width = 0, 0, rows.shape[1]
    for i in range(len(bounds) - 1):
        y += bounds[i] == (y + 1) * width
        start, stop = bounds[i] - y * width, bounds[i + 1] - y * width
        runs[count, 0], runs[count, 1], runs[count, 2], runs[count, 3] = rows[y, start], y, start, stop
        count += rows[y, start] > 0
    return count


def find_runs(labels: np.ndarray) -> np.ndarray:
    """Return the N x (value, y, start, stop) runs of equal positive values along the rows of H x W `labels`."""
    rows = np.ascontiguousarray(labels, np.int32 if np.can_cast(labels.dtype, np.int32) else np.int64)
    is_bound = np.empty(rows.size + 1, bool)
    np.not_equal(rows.ravel()[1:], rows.ravel()[:-1], out=is_bound[1:-1])
    is_bound[:: rows.shape[1] or 1] = True
    bounds = is_bound.nonzero()[0]
    runs = np.empty((len(bounds), 4), np.int64)
    return runs[: _fill_runs(rows, bounds, runs)]


@jit
def _find_root(parents: np.ndarray, run: int) -> int:
    while parents[run] != run:
        parents[run] = parents[parents[run]]
        run = parents[run]
    return run


@jit
def _link_runs(runs: np.ndarray, height: int, parents: np.ndarray) -> None:
    """Join touching `runs` of equal value into trees whose root is the first run. Each layer has `height` rows."""
    above = 0
    for run in range(len(runs)):
        label, y, start, stop = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
        while runs[above, 1] < y - 1 or (runs[above, 1] == y - 1 and runs[above, 3] < start):
            above += 1
        for other in range(above, run if y % height else 0):
            if runs[other, 1] == y or runs[other, 2] > stop:
                break
            if runs[other, 0] == label:
                root, other_root = _find_root(parents, run), _find_root(parents, other)
                parents[max(root, other_root)] = min(root, other_root)


@jit
def _number_components(runs: np.ndarray, parents: np.ndarray, padded_ids: np.ndarray, table: np.ndarray) -> None:
    """Paint the trees of `_link_runs`, and fill `table` with the other fields of `Components`, side by side."""
    count, height = 0, padded_ids.shape[1] - 2
    for run in range(len(parents)):
        (layer, y), start, stop = divmod(runs[run, 1], height), runs[run, 2], runs[run, 3]
        if parents[run] == run:
            for column, value in enumerate((runs[run, 0], layer, y, start, 0, start, y, start, y)):
                table[count, column] = value
            count += 1
        # A parent precedes its run, so its entry has already been replaced by its component's index.
        index = parents[run] = count - 1 if parents[run] == run else parents[parents[run]]
        table[index, 4] += stop - start
        table[index, 5], table[index, 7], table[index, 8] = (
            min(table[index, 5], start),
            max(table[index, 7], stop - 1),
            y,
        )
        for x in range(np.uint64(start + 1), np.uint64(stop + 1)):
            padded_ids[layer, y + 1, x] = index + 1


def find_components(labels: np.ndarray) -> Components:
    """Return the 8-connected components of equal positive value in each layer of H x W x L `labels`."""
    height, width, layer_count = labels.shape
    runs = find_runs(labels.transpose(2, 0, 1).reshape(layer_count * height, width))
    parents = np.arange(len(runs))
    _link_runs(runs, height, parents)
    table = np.empty((np.count_nonzero(parents == np.arange(len(parents))), 9), np.int64)
    padded_ids = np.zeros((layer_count, height + 2, width + 2), np.int32)
    _number_components(runs, parents, padded_ids, table)
    return Components(padded_ids, table[:, 0], table[:, 1:4], table[:, 4], table[:, 5:])


@jit
def trace_border(padded_ids: np.ndarray, y0: int, x0: int, path: np.ndarray) -> int:
    """Trace the outer border from a component's first pixel (Suzuki and Abe) into `path`, and return its length."""
    component = padded_ids[y0, x0]
    path[0, 0], path[0, 1] = x0, y0
    direction = 3
    while padded_ids[y0 + _DY[direction], x0 + _DX[direction]] != component:
        direction = (direction - 1) & 7
        if direction == 3:
            return 1
    last_y, last_x = y0 + _DY[direction], x0 + _DX[direction]
    y, x, length = y0, x0, 1
    while True:
        direction = (direction + 1) & 7
        while padded_ids[y + _DY[direction], x + _DX[direction]] != component:
            direction = (direction + 1) & 7
        if y == last_y and x == last_x and y + _DY[direction] == y0 and x + _DX[direction] == x0:
            return length
        y, x, direction = y + _DY[direction], x + _DX[direction], (direction + 4) & 7
        path[length, 0], path[length, 1] = x, y
        length += 1


@jit
def _sample_borders(
    padded_ids: np.ndarray, starts: np.ndarray, rows: np.ndarray, path: np.ndarray, contours: np.ndarray, corner: Window
) -> None:
    """Write to `contours[rows[i]]` the border that begins at `starts[i]`, unless that row gets a longer one."""
    lengths, samples = np.zeros(len(contours), np.int64), contours.shape[1]
    for i, row in enumerate(rows):
        length = trace_border(padded_ids, starts[i, 1] + 1, starts[i, 2] + 1, path)
        if length >= lengths[row]:
            lengths[row] = length
            for k in range(samples):
                point = np.uint32(k * length) // np.uint32(samples)
                contours[row, k, 0] = path[point, 0] - 1 + corner.left
                contours[row, k, 1] = path[point, 1] - 1 + corner.top


def _allocate_path(components: Components) -> np.ndarray:
    """Return a buffer for `trace_border` that holds the border of any of `components`."""
    return np.empty((4 * int(components.areas.max(initial=0)) + 2, 2))


def sample_longest_borders(labels: np.ndarray, ids: np.ndarray, samples: int, window: Window) -> np.ndarray:
    """Return N x `samples` x (x, y) pixels along the longest outer border of each of the ascending `ids`.

    The H x W `labels` are those of `window`, and the points are in the coordinates of the image.
    """
    components, contours = find_components(labels[..., None]), np.zeros((len(ids), samples, 2), np.float32)
    is_selected = np.isin(components.ids, ids)
    starts, rows = components.starts[is_selected], ids.searchsorted(components.ids[is_selected])
    _sample_borders(components.padded_ids[0], starts, rows, _allocate_path(components), contours, window)
    return contours


@jit(fastmath=True)
def _fit_fourier(path: np.ndarray, fourier: np.ndarray, centre: np.ndarray) -> None:
    """Write the elliptic Fourier coefficients (Kuhl and Giardina) and centroid of `path`, by arc length."""
    steps = len(path) - 1
    lengths = np.empty(steps)
    for i in range(steps):
        lengths[i] = np.sqrt((path[i + 1, 0] - path[i, 0]) ** 2 + (path[i + 1, 1] - path[i, 1]) ** 2)
    period = lengths.sum()
    centre[0], centre[1] = (0.0, 0.0) if steps else (path[0, 0], path[0, 1])
    order = len(fourier)
    cosines, sines = np.ones(order), np.zeros(order)
    arc_length = 0.0
    for i in range(steps):
        arc_length += lengths[i]
        dx, dy = (path[i + 1, 0] - path[i, 0]) / lengths[i], (path[i + 1, 1] - path[i, 1]) / lengths[i]
        for axis in range(2):
            centre[axis] += (path[i, axis] + path[i + 1, axis]) * lengths[i] / (2 * period)
        if (
            i + 1 < steps
            and path[i, 0] + path[i + 2, 0] == 2 * path[i + 1, 0]
            and path[i, 1] + path[i + 2, 1] == 2 * path[i + 1, 1]
        ):
            continue  # the terms of collinear steps telescope
        turn_cos, turn_sin = np.cos(2 * np.pi * arc_length / period), np.sin(2 * np.pi * arc_length / period)
        cos, sin = 1.0, 0.0
        for k in range(order):
            cos, sin = cos * turn_cos - sin * turn_sin, sin * turn_cos + cos * turn_sin
            fourier[k, 0] += dx * (cos - cosines[k])
            fourier[k, 1] += dx * (sin - sines[k])
            fourier[k, 2] += dy * (cos - cosines[k])
            fourier[k, 3] += dy * (sin - sines[k])
            cosines[k], sines[k] = cos, sin
    for k in range(order):
        for column in range(4):
            fourier[k, column] *= period / (2 * np.pi**2 * (k + 1) ** 2)


@jit
def _fit_contours(
    padded_ids: np.ndarray, starts: np.ndarray, path: np.ndarray, order: int
) -> tuple[np.ndarray, np.ndarray]:
    fourier, centres = np.zeros((len(starts), order, 4)), np.zeros((len(starts), 2))
    for i in range(len(starts)):
        length = trace_border(padded_ids[starts[i, 0]], starts[i, 1] + 1, starts[i, 2] + 1, path)
        _fit_fourier(path[:length], fourier[i], centres[i])
    return fourier, centres


def compute_fourier_contours(components: Components, indices: np.ndarray, order: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients (N x order x 4: x cos, x sin, y cos, y sin) and centres (N x 2) of the components at
    `indices`.

    Contours run through the centres of border pixels, as in celldetection.
    """
    fourier, centres = _fit_contours(
        components.padded_ids, np.ascontiguousarray(components.starts[indices]), _allocate_path(components), order
    )
    return fourier.astype(np.float32), (centres - 1).astype(np.float32)


def align_contour_phase(fourier: np.ndarray) -> np.ndarray:
    """Shift the start of each N x order x 4 contour so that its phase best matches a circle that starts at its top.

    A traced contour starts at its first pixel, which jumps along a flat top at the slightest change of shape.
    """
    x_cos, x_sin, y_cos, y_sin = fourier[:, 0].T
    shifts = np.arctan2(x_cos - y_sin, -x_sin - y_cos)[:, None] * np.arange(1, fourier.shape[1] + 1)
    rotated = np.ascontiguousarray(fourier).view(np.complex64) * np.exp(-1j * shifts)[..., None]
    return rotated.astype(np.complex64).view(np.float32)
