"""The threshold of `auto(COLUMN)`: the density minimum between two groups of values, if there are two.

A unimodal density is nowhere lower than it is on both sides. So the search is for an interval of the histogram that is
significantly sparser than an interval to its left and one to its right. Unlike Otsu's method or a mixture model, this
splits no skewed distribution, and does not depend on the ratio of the groups' sizes.

Three axes are searched: linear; logarithmic, for intensities and ratios; and the inverse hyperbolic sine of cytometry,
on which widely spread positive values form a peak beside a narrow negative one.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_BIN_COUNT = 48
#: This fraction of the values is ignored at each end, so that outliers do not set the bin width.
_OUTLIER_FRACTION = 0.002
#: The minimum size of each group, as a fraction of the values and as a count.
_MIN_GROUP_FRACTION, _MIN_GROUP_SIZE = 0.005, 3
#: The null hypothesis is that the gap has at least this fraction of a group's density. A shallower minimum is ignored.
_MAX_GAP_DENSITY = 0.8
#: The minimum likelihood-ratio statistic. The tests hold its rate of false positives on unimodal samples.
_MIN_STATISTIC = 14.0
#: The inverse hyperbolic sine axis is linear within this many median absolute deviations of the median.
_COFACTOR_DEVIATIONS = 4
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class _Gap(NamedTuple):
    statistic: float
    #: The position of the density minimum, and the bin width.
    position: float
    resolution: float


def _compute_statistics(
    gap_counts: np.ndarray, gap_widths: np.ndarray, group_counts: np.ndarray, group_widths: np.ndarray
) -> np.ndarray:
    """Return the binomial likelihood-ratio statistic of a gap that is sparser than a group, or 0 if it is not."""
    totals, gap_weights = gap_counts + group_counts, _MAX_GAP_DENSITY * gap_widths
    expected = totals * gap_weights / (gap_weights + group_widths)
    terms = (
        observed * np.log(observed.clip(1) / mean.clip(1e-9))
        for observed, mean in ((gap_counts, expected), (group_counts, totals - expected))
    )
    return np.where(gap_counts < expected, 2 * np.add(*terms), 0)


def _find_gap(values: np.ndarray, invert: Callable[[float], float]) -> _Gap:
    """Return the most significant gap in the histogram of `values`, which `invert` maps to the original unit."""
    low, high = np.quantile(values, [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION], method="nearest")
    if not 1e-9 * max(abs(low), abs(high)) < high - low < 1e300:
        return _Gap(0, 0, 0)
    counts, edges = np.histogram(values, _BIN_COUNT, (low, high))
    cumulative = np.append(0, counts.cumsum())
    starts, stops = np.triu_indices(_BIN_COUNT + 1, 1)
    totals, widths = cumulative[stops] - cumulative[starts], stops - starts
    groups = np.flatnonzero(totals >= max(_MIN_GROUP_SIZE, _MIN_GROUP_FRACTION * len(values)))
    pairs = _compute_statistics(totals[:, None], widths[:, None], totals[groups], widths[groups])  # gaps x groups
    sides = stops[groups] <= starts[:, None], starts[groups] >= stops[:, None]
    statistics = np.minimum(*((pairs * is_on_side).max(1, initial=0) for is_on_side in sides))
    best = statistics.argmax()
    bins = np.arange(starts[best], stops[best])
    sigma = max(len(bins) / 6, 1)
    densities = np.exp(-0.5 * ((bins[:, None] - np.arange(_BIN_COUNT)) / sigma) ** 2) @ counts
    index = bins[densities.argmin()]
    left, right = invert(edges[index]), invert(edges[index + 1])
    return _Gap(statistics[best], (left + right) / 2, right - left)


def _find_best_gap(values: np.ndarray) -> _Gap:
    """Return the most significant gap of the sorted `values` on any of the three axes."""
    distinct = np.unique(values)
    # Dithering keeps the steps of quantised values, such as 8-bit medians, from appearing as gaps.
    step = np.diff(distinct).min() if len(distinct) > len(values) / 2 else np.quantile(np.diff(distinct), 0.25)
    dithered = values + 2 * step * (np.arange(len(values)) * _GOLDEN_RATIO % 1 - 0.5)
    centre = np.median(values)
    # Ties, such as values clipped at 0, count once, so that they do not shrink the linear range to nothing.
    cofactor = _COFACTOR_DEVIATIONS * np.median(np.abs(distinct - centre))
    gaps = [
        _find_gap(dithered, float),
        _find_gap(np.arcsinh((dithered - centre) / cofactor), lambda value: centre + cofactor * math.sinh(value)),
    ]
    if np.mean(dithered <= 0) <= _OUTLIER_FRACTION:
        gaps.append(_find_gap(np.log(dithered[dithered > 0]), math.exp))
    return max(gaps)


def _spread_clipped_values(values: np.ndarray, min_count: int, max_count: int) -> np.ndarray:
    """Replace the ties at both ends of the sorted `values` by uniform tails beyond them, each half the range wide."""
    width = np.ptp(np.quantile(values, [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION])) / 2
    spread = values.copy()
    if min_count >= _MIN_GROUP_SIZE:
        spread[:min_count] += np.linspace(-width, 0, min_count)
    if max_count >= _MIN_GROUP_SIZE:
        spread[-max_count:] += np.linspace(0, width, max_count)
    return spread


def estimate_threshold(values: np.ndarray) -> float | None:
    """Return the value that separates two groups of the finite `values`, or None. Their order has no effect."""
    values = np.sort(values[np.isfinite(values)])
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 3:
        return float(distinct.mean()) if len(distinct) == 2 and counts.min() >= _MIN_GROUP_SIZE else None
    gap = _find_best_gap(values)
    if gap.statistic < _MIN_STATISTIC:
        return None
    # A tail that saturation or zero has clipped is a peak, but no group. A gap beside it must persist without clipping.
    min_count, max_count = counts[[0, -1]].tolist()
    lower_count = np.searchsorted(values, gap.position)
    is_clipped = 2 * min_count > lower_count or 2 * max_count > len(values) - lower_count
    if is_clipped and _find_best_gap(_spread_clipped_values(values, min_count, max_count)).statistic < _MIN_STATISTIC:
        return None
    return round(float(gap.position), 1 - math.floor(math.log10(gap.resolution)))
