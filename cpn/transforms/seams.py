"""Detection and removal of the seams between tiles of different exposure, for the network input only.

A seam is a row or column across which the intensity steps more sharply than the optics allow. The seams divide an image
into rectangles, and each rectangle gets the gain that best removes the steps at its sides.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from cpn.ops.windows import Window
from cpn.transforms.artifacts import round_to_dtype
from cpn.transforms.intensity_statistics import MAX_UNIFORM_SIZE, compute_weighted_quantile

#: Steps are measured in this many bands of rows, each the mean of this many sampled rows.
_BAND_COUNT, _ROWS_PER_BAND = 32, 4
#: A seam crosses at least this many consecutive bands. Unlike a column of objects, it has the same step in them: at
#: most this many differ from the median by this fraction.
_MIN_SEAM_BANDS, _MAX_OUTLIER_COUNT, _STEP_TOLERANCE = 14, 2, 0.3
#: Its step is this fraction of the intensity, and this many times the steps at the given distance in pixels.
_MIN_RELATIVE_STEP, _MIN_SHARPNESS, _NEIGHBOUR_DISTANCE = 0.03, 4.0, 3
#: Steps that are closer together, in pixels, are JPEG blocks or objects. A larger ratio is not due to exposure.
_MIN_TILE_SIZE, _MAX_GAIN_RATIO = 48, 4.0


def _find_seam_columns(pixels: np.ndarray, invalid_mask: np.ndarray | None) -> list[int]:
    """Return the index of the first column after each vertical seam of H x W x C `pixels`."""
    rows = np.linspace(0, len(pixels) - 1, _BAND_COUNT * _ROWS_PER_BAND).astype(int)
    sample = pixels[rows].astype(np.float32)
    if invalid_mask is not None:
        sample[invalid_mask[rows]] = np.nan
    with np.errstate(all="ignore"):
        bands = sum(np.moveaxis(sample.reshape(_BAND_COUNT, _ROWS_PER_BAND, *sample.shape[1:]).sum(1), 2, 0))
        relative_steps = np.nan_to_num(abs(np.diff(np.log(bands))), posinf=0)
    steps, distance = np.sort(relative_steps, 0)[-_MIN_SEAM_BANDS], _NEIGHBOUR_DISTANCE
    neighbour_steps = np.maximum(steps[: -2 * distance], steps[2 * distance :])
    is_seam = steps[distance:-distance] > np.maximum(_MIN_RELATIVE_STEP, _MIN_SHARPNESS * neighbour_steps)
    if not len(candidates := np.flatnonzero(is_seam) + distance):
        return []
    runs = np.lib.stride_tricks.sliding_window_view(relative_steps[:, candidates], _MIN_SEAM_BANDS, 0)
    medians = np.maximum(np.median(runs, 2, keepdims=True), steps[candidates, None] / 2)
    outlier_counts = (abs(runs - medians) > _STEP_TOLERANCE * medians).sum(2)
    columns = candidates[outlier_counts.min(0) <= _MAX_OUTLIER_COUNT] + 1
    spacings = np.diff(columns)
    return [] if ((spacings >= distance) & (spacings < _MIN_TILE_SIZE)).any() else columns.tolist()


@dataclass(frozen=True)
class Seams:
    """The first row and column after each seam, and the rows x columns x C gains of the rectangles between them."""

    rows: list[int]
    columns: list[int]
    gains: np.ndarray

    def correct_exposure(self, pixels: np.ndarray, window: Window) -> np.ndarray:
        """Return the H x W x C `pixels` of `window` without seams, in their dtype."""
        row_indices = np.searchsorted(self.rows, np.arange(window.top, window.bottom), "right")
        column_indices = np.searchsorted(self.columns, np.arange(window.left, window.right), "right")
        return round_to_dtype(pixels * self.gains[row_indices][:, column_indices], pixels.dtype)


def find_seams(pixels: np.ndarray, invalid_mask: np.ndarray | None) -> Seams | None:
    """Return the seams of a whole H x W x C plane, or None if it has none. `invalid_mask` has the same shape."""
    if min(pixels.shape[:2]) <= MAX_UNIFORM_SIZE or pixels.dtype == bool:
        return None
    columns = _find_seam_columns(pixels, invalid_mask)
    rows = _find_seam_columns(pixels.swapaxes(0, 1), None if invalid_mask is None else invalid_mask.swapaxes(0, 1))
    if not rows and not columns:
        return None
    is_valid = (pixels > 0) if invalid_mask is None else (pixels > 0) & ~invalid_mask
    logs = np.log(np.where(is_valid, pixels, np.nan))
    row_edges, column_edges = [0, *rows, pixels.shape[0]], [0, *columns, pixels.shape[1]]
    indices = np.arange((len(rows) + 1) * (len(columns) + 1)).reshape(len(rows) + 1, -1)
    identity = np.eye(indices.size)
    # One equation per shared side: the log gains of the two rectangles differ by the median step between them.
    coefficients, steps = [], []
    for values, grid, seams, edges in (
        (logs, indices, columns, row_edges),
        (logs.swapaxes(0, 1), indices.T, rows, column_edges),
    ):
        for rectangles, (start, stop) in zip(grid, pairwise(edges), strict=True):
            for seam, (before, after) in zip(seams, pairwise(rectangles), strict=True):
                differences = np.ma.masked_invalid(values[start:stop, seam] - values[start:stop, seam - 1])
                coefficients.append(identity[before] - identity[after])
                steps.append(np.ma.filled(np.ma.median(differences, 0), 0))
    if not _MIN_RELATIVE_STEP < np.abs(steps).max() < np.log(_MAX_GAIN_RATIO):
        return None
    log_gains = np.linalg.lstsq(coefficients, steps)[0]
    areas = np.outer(np.diff(row_edges), np.diff(column_edges))
    log_gains -= [compute_weighted_quantile(channel_gains, areas) for channel_gains in log_gains.T]
    return Seams(rows, columns, np.exp(log_gains).reshape(*indices.shape, -1))
