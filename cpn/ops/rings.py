"""Rings around the objects of a label image, by an exact Euclidean distance transform (Meijster et al.)."""

import numpy as np

from cpn.ops.jit import jit


@jit
def _fill_ring_row(labels: np.ndarray, y: int, nearest_rows: np.ndarray, ring_width: int, ring_row: np.ndarray) -> None:
    """Label the row `y`, given the row of the nearest object pixel within each column.

    The squared distance to each of those pixels is a parabola over x, and their lower envelope gives the nearest one.
    """
    width, count = len(ring_row), 0
    # For each segment of the envelope: its column, that column's squared distance from (0, y), and its first x.
    columns, squares, starts = np.empty(width, np.int64), np.empty(width, np.int64), np.empty(width, np.int64)
    for x in range(width):
        if abs(nearest_rows[x] - y) > ring_width:
            continue
        square = x * x + (nearest_rows[x] - y) ** 2
        while count and square - squares[count - 1] < 2 * (x - columns[count - 1]) * starts[count - 1]:
            count -= 1
        starts[count] = (square - squares[count - 1]) // (2 * (x - columns[count - 1])) + 1 if count else 0
        columns[count], squares[count] = x, square
        count += starts[count] < width
    for i in range(count):
        column, stop = columns[i], starts[i + 1] if i + 1 < count else width
        for x in range(starts[i], stop):
            if 0 < squares[i] + x * (x - 2 * column) <= ring_width**2:
                ring_row[x] = labels[nearest_rows[column], column]


@jit
def _fill_rings(labels: np.ndarray, ring_width: int, nearest_rows: np.ndarray, rings: np.ndarray) -> None:
    """Find the nearest object pixel within each column by a downward and an upward pass, and then fill each row."""
    height, width = labels.shape
    for y in range(height):
        for x in range(width):
            nearest_rows[y, x] = y if labels[y, x] else nearest_rows[y - 1, x] if y else -ring_width - 1
    for y in range(height - 1, -1, -1):
        for x in range(width if y + 1 < height else 0):
            above, below = nearest_rows[y, x], nearest_rows[y + 1, x]
            nearest_rows[y, x] = below if abs(below - y) < y - above else above
        _fill_ring_row(labels, y, nearest_rows[y], ring_width, rings[y])


def compute_ring_labels(labels: np.ndarray, width: int) -> np.ndarray:
    """Label each background pixel within `width` of an object with the id of the nearest one, and all others 0.

    Among equally near pixels of the H x W `labels`, the leftmost and then the topmost one decides.
    """
    rings = np.zeros(labels.shape, labels.dtype)
    _fill_rings(labels.copy(), width, np.empty(labels.shape, np.int32), rings)
    return rings
