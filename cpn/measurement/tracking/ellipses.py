"""Objects as the ellipses with their centres, sizes and second moments, and the search for their nearest neighbours.

Lengths are in typical diameters. A frame has few objects and is matched several times, so NumPy's overhead per call
would dominate; the loops are compiled instead.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cpn.ops.jit import jit

#: One record per object: the centre; the area or volume relative to a typical object; 1 if the edge of the image or the
#: stack truncates it; and the covariances. The rest is derived: the major radius, the aspect ratio, the unit vector of
#: the major axis, and the shape, which is the log aspect ratio in the direction of twice the orientation.
_FIELDS = ["x", "y", "z", "size", "truncated", "xx", "xy", "yy"]
_FIELDS += ["radius", "aspect_ratio", "axis_x", "axis_y", "shape_x", "shape_y"]
_RECORD = np.dtype([(name, np.float64) for name in _FIELDS])
#: If the pairs of points times the neighbours per point exceed this, a k-d tree is faster than comparing all pairs.
_MAX_EXHAUSTIVE_STEPS = 2**20


@jit(error_model="numpy")
def _derive_shape(ellipse: Any) -> None:
    mean_variance, difference = (ellipse.xx + ellipse.yy) / 2, (ellipse.xx - ellipse.yy) / 2
    spread = math.sqrt(difference**2 + ellipse.xy**2)
    ellipse.radius = 2 * math.sqrt(mean_variance + spread)
    ellipse.aspect_ratio = ellipse.radius / (2 * math.sqrt(mean_variance - spread))
    # Of twice the orientation, from which the half-angle formulas give the major axis.
    cosine, sine = (difference / spread, ellipse.xy / spread) if spread else (1.0, 0.0)
    larger = math.sqrt((1 + abs(cosine)) / 2)
    ellipse.axis_x = larger if cosine >= 0 else abs(sine) / 2 / larger
    ellipse.axis_y = sine / 2 / larger if cosine >= 0 else math.copysign(larger, sine)
    log_ratio = math.log(ellipse.aspect_ratio)
    ellipse.shape_x, ellipse.shape_y = log_ratio * cosine, log_ratio * sine


@jit
def _derive_shapes(ellipses: Any) -> None:
    for ellipse in ellipses:
        _derive_shape(ellipse)


@jit(error_model="numpy")
def _merge_into(firsts: Any, seconds: Any, second_indices: np.ndarray) -> None:
    """Add `seconds[second_indices[i]]` to `firsts[i]`, unless that index is -1."""
    for i in range(len(firsts)):
        if second_indices[i] < 0:
            continue
        first, second = firsts[i], seconds[second_indices[i]]
        dx, dy, dz = second.x - first.x, second.y - first.y, second.z - first.z
        first.size, first.truncated = first.size + second.size, max(first.truncated, second.truncated)
        fraction = second.size / first.size
        first.x, first.y, first.z = first.x + fraction * dx, first.y + fraction * dy, first.z + fraction * dz
        first.xx = (1 - fraction) * (first.xx + fraction * dx * dx) + fraction * second.xx
        first.xy = (1 - fraction) * (first.xy + fraction * dx * dy) + fraction * second.xy
        first.yy = (1 - fraction) * (first.yy + fraction * dy * dy) + fraction * second.yy
        _derive_shape(first)


@jit
def _fill_tips(ellipses: Any, tips: np.ndarray) -> None:
    for i, ellipse in enumerate(ellipses):
        for row, length in ((i, ellipse.radius), (i + len(ellipses), -ellipse.radius)):
            tips[row, 0], tips[row, 1] = ellipse.x + length * ellipse.axis_x, ellipse.y + length * ellipse.axis_y
            tips[row, 2] = ellipse.z


@dataclass(frozen=True)
class Ellipses:
    """N objects, represented as ellipses."""

    #: N x `_FIELDS`, contiguous.
    values: np.ndarray

    @classmethod
    def from_moments(
        cls, centres: np.ndarray, sizes: np.ndarray, moments: np.ndarray, truncated: np.ndarray
    ) -> "Ellipses":
        """Create ellipses from N x (x, y, z) `centres` and the N x 2 x 2 covariances `moments` of x and y."""
        ellipses = cls(np.zeros((len(sizes), len(_FIELDS))))
        ellipses.values[:, :8] = np.column_stack([centres, sizes, truncated, moments[:, 0], moments[:, 1, 1]])
        _derive_shapes(ellipses.records)
        return ellipses

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, indices: np.ndarray) -> "Ellipses":
        return Ellipses(self.values.take(indices, 0))

    def translate(self, offsets: np.ndarray) -> "Ellipses":
        values = self.values.copy()
        values[:, :3] += offsets
        return Ellipses(values)

    def combine_pairs(self, pairs: np.ndarray) -> "Ellipses":
        """Combine each of the K x 2 index `pairs` into one ellipse. A second index of -1 adds nothing."""
        combined = self[pairs[:, 0]]
        _merge_into(combined.records, self.records, pairs[:, 1].copy())
        return combined

    def is_truncated(self, index: int) -> bool:
        return bool(self.values[index, 4])

    @property
    def records(self) -> np.ndarray:
        """A view of `values` with named fields, for compiled functions."""
        return np.ndarray(len(self.values), _RECORD, self.values)

    @property
    def centres(self) -> np.ndarray:
        """N x (x, y, z)."""
        return self.values[:, :3]

    @property
    def sizes(self) -> np.ndarray:
        return self.values[:, 3]

    @property
    def truncated(self) -> np.ndarray:
        return self.values[:, 4] > 0

    @property
    def radii(self) -> np.ndarray:
        return self.values[:, 8]

    @property
    def tips(self) -> np.ndarray:
        """The 2N x (x, y, z) ends of the major axes: one end of each object, then the other."""
        tips = np.empty((2 * len(self.values), 3))
        _fill_tips(self.records, tips)
        return tips


@jit
def _search_exhaustively(points: np.ndarray, others: np.ndarray, nearest: np.ndarray) -> None:
    """Fill the K x N `nearest` of 3 x N `points` by insertion. The loops over the points use vector instructions."""
    count, length = nearest.shape
    distances, squares = np.full((count, length), math.inf), np.empty(length)
    displaced_distances, displaced_indices = np.empty(length), np.empty(length, np.int64)
    for j in range(others.shape[1]):
        x, y, z = others[0, j], others[1, j], others[2, j]
        for i in range(length):
            dx, dy, dz = points[0, i] - x, points[1, i] - y, points[2, i] - z
            squares[i] = displaced_distances[i] = dx * dx + dy * dy + dz * dz
            displaced_indices[i] = j
        for rank in range(min(j + 1, count)):
            for i in range(length):
                distance, index = distances[rank, i], nearest[rank, i]
                new_distance, new_index, is_displaced = (
                    displaced_distances[i],
                    displaced_indices[i],
                    squares[i] < distance,
                )
                distances[rank, i] = new_distance if is_displaced else distance
                nearest[rank, i] = new_index if is_displaced else index
                displaced_distances[i] = distance if is_displaced else new_distance
                displaced_indices[i] = index if is_displaced else new_index


def find_nearest(points: np.ndarray, others: np.ndarray, count: int) -> np.ndarray:
    """Return the N x K indices of the nearest `others` for N x 3 `points`, where K is at most `count`.

    The transpose of the result is contiguous.
    """
    nearest = np.zeros((min(count, len(others)), len(points)), np.int64)
    if nearest.size * len(others) > _MAX_EXHAUSTIVE_STEPS:
        from scipy.spatial import KDTree

        nearest[:] = KDTree(others).query(points, np.arange(1, len(nearest) + 1))[1].T
    else:
        _search_exhaustively(points.T.copy(), others.T.copy(), nearest)
    return nearest.T
