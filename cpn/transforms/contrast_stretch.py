"""The normalisations that map a value range to 0 to 1: `prov`, `cstm`, `rand-mix`, `oriented` and `stained`.

Each takes its range from percentiles, as in the training of the models that use it. If artifacts have shifted a
percentile far from the amplitude of the typical objects, the range comes from those objects instead.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from cpn.transforms.intensity_statistics import IntensityStatistics

#: `cstm` brightens an image whose mean is below this.
DARK_MEAN_THRESHOLD = 53 / 255
#: In DSB2018 the stretched median is under 0.13 in fluorescence, and nearly always over 0.5 in transmitted light.
BRIGHT_MEDIAN_THRESHOLD = 0.4
#: A stretched median within this margin of `BRIGHT_MEDIAN_THRESHOLD`, as in phase contrast, leaves the polarity
#: ambiguous.
_POLARITY_MARGIN = 0.15
#: The polarity is determined if the amplitude on one side of the background exceeds the other by this factor.
MIN_ASYMMETRY_RATIO = 2.0
#: An 8-bit colour image whose median is above this shows transmitted light.
MIN_TRANSMITTED_MEDIAN = 80
#: Maximum standard deviation of the noise after stretching, so that an empty image stays dark.
MAX_OUTPUT_NOISE = 0.03
#: Standard deviation after stretching for a pure-noise image, whose range is below this many standard deviations.
_EMPTY_OUTPUT_NOISE, _MAX_NOISE_SPAN = 0.005, 16
#: Pure noise, stretched between its percentiles, has a standard deviation of 0.18. An image above this value is mostly
#: noise.
_PURE_NOISE_THRESHOLD = 0.14
#: A peak above this multiple of the upper percentile belongs to objects too sparse to affect that percentile.
_SPARSE_PEAK_THRESHOLD = 2.5
#: A channel of an 8-bit RGB image below this fraction of the brightest is not stretched, because JPEG leaves such
#: residues.
MIN_CHANNEL_FRACTION = 1 / 8
#: In clean fields, the distance of the outer percentiles from the background is 1.6 times the typical object amplitude,
#: and rarely under half or over 3 times.
_TYPICAL_RANGE_RATIO, MIN_RANGE_RATIO, _MAX_RANGE_RATIO = 1.6, 0.4, 3.0
#: On the side of the background without objects, the amplitude is at least this fraction of the other side's.
_MIN_AMPLITUDE_FRACTION = 0.15
#: Debris covers less than this fraction of an image.
_MAX_DEBRIS_FRACTION = 0.1


def _compute_percentiles(values: np.ndarray, percentiles: tuple[float, float]) -> np.ndarray:
    """Compute `np.percentile`, several times faster for uint8 and uint16."""
    if values.dtype not in (np.uint8, np.uint16):
        return np.percentile(values, percentiles)
    ranks = np.array(percentiles) / 100 * (values.size - 1)
    counts = np.bincount(values.ravel()).cumsum()
    lower, upper = (
        np.searchsorted(counts, round_function(ranks), side="right") for round_function in (np.floor, np.ceil)
    )
    return lower + (upper - lower) * (ranks % 1)


def _compute_range(values: np.ndarray, percentiles: tuple[float, float]) -> tuple[float, float]:
    """Return two percentiles. If they are equal, return the extremes; for a constant, a range that maps it to 0."""
    values = values[np.isfinite(values)].astype(np.float64) if values.dtype.kind in "fbi" else values
    if not values.size:
        return 0.0, 1.0
    low, high = _compute_percentiles(values, percentiles)
    if high <= low:
        low, high = values.min(), values.max()
    low, high = float(low), float(high)
    return low, high if high > low else low + max(1.0, abs(low))


def _rescale_intensity(pixels: np.ndarray, low: ArrayLike, high: ArrayLike) -> np.ndarray:
    """Map `low` to 0 and `high` to 1, without clipping."""
    compute_dtype = np.float64 if pixels.dtype.itemsize > 2 else np.float32
    low, high = np.asarray(low, compute_dtype), np.asarray(high, compute_dtype)
    scaled: np.ndarray = pixels.astype(compute_dtype)
    scaled -= low
    scaled /= high - low
    return np.nan_to_num(scaled, copy=False) if pixels.dtype.kind == "f" else scaled


def _stretch_and_clip(pixels: np.ndarray, low: ArrayLike, high: ArrayLike) -> np.ndarray:
    scaled = _rescale_intensity(pixels, low, high)
    return np.clip(scaled, 0, 1, out=scaled).astype(np.float32, copy=False)


def _compute_prov_range(channel: np.ndarray) -> tuple[float, float]:
    nonzero = channel[(channel != 0) & np.isfinite(channel)]
    return _compute_range(nonzero if nonzero.size and nonzero.min() < nonzero.max() else channel, (1, 99))


def _find_sparse_peak(sample: np.ndarray, ranges: np.ndarray, median: float, noise: float) -> float | None:
    """Return the maximum on the scale of `ranges` if a field is empty or has very few bright objects, else None.

    The percentiles of such a field span only its background, so its median does not indicate the polarity.
    """
    import cv2

    scaled = np.clip(_rescale_intensity(sample, *ranges), -1e4, 1e4).mean(2, dtype=np.float32)
    filtered = cv2.medianBlur(scaled, 3)[1:-1, 1:-1]  # without hot pixels
    if not filtered.size:
        return None
    peak = float(filtered.max())
    range_above, range_below = peak - median, median - float(filtered.min())
    if peak > _SPARSE_PEAK_THRESHOLD and range_above > 3 * range_below:
        return peak
    is_transmitted = sample.dtype == np.uint8 and ranges.mean() > 128  # an empty slide in transmitted light
    if (
        noise > _PURE_NOISE_THRESHOLD
        and range_below < 1.5 * range_above
        and (range_above > 1.5 * range_below or not is_transmitted)
    ):
        return max(peak, 1.0)
    return None


def _is_stained_section(sample: np.ndarray) -> bool:
    """Return whether `sample` is a colour photograph without the dark background of fluorescence."""
    return (
        sample.dtype == np.uint8
        and sample.shape[2] == 3
        and np.median(sample[::4, ::4].mean(2)) > MIN_TRANSMITTED_MEDIAN
    )


def _compute_channel_ranges(sample: np.ndarray, percentiles: tuple[float, float]) -> np.ndarray:
    """Return the 2 x C low and high `percentiles` of each channel."""
    return np.array([_compute_range(sample[..., c], percentiles) for c in range(sample.shape[2])]).T


def _correct_outlier_bounds(
    ranges: np.ndarray, sample: np.ndarray, statistics: IntensityStatistics, range_ratio: float = _TYPICAL_RANGE_RATIO
) -> np.ndarray:
    """Reset each bound of the 2 x C `ranges` that debris or dead pixels have shifted.

    Such a bound is set to `range_ratio` object amplitudes from the background.
    """
    background = np.median(statistics.background, (1, 2))
    amplitude = np.array([-statistics.amplitude_below, statistics.amplitude_above])
    max_distance = _MAX_RANGE_RATIO * np.maximum(abs(amplitude), _MIN_AMPLITUDE_FRACTION * abs(amplitude).max(0))
    is_shifted = ((ranges - background) * [[-1], [1]] > max_distance) & amplitude.any(0)
    if is_shifted.any():
        differences = sample[::2, ::2] - background
        is_shifted &= (
            np.array([(differences < -max_distance[0]).mean((0, 1)), (differences > max_distance[1]).mean((0, 1))])
            < _MAX_DEBRIS_FRACTION
        )
    return np.where(is_shifted, background + range_ratio * np.where(amplitude * [[-1], [1]] > 0, amplitude, 0), ranges)


def _limit_noise_gain(ranges: np.ndarray, statistics: IntensityStatistics) -> np.ndarray:
    """Widen the 2 x C `ranges` of channels that contain only camera noise, which is small relative to the offset."""
    is_low_noise = statistics.noise <= np.maximum(np.median(statistics.background, (1, 2)) / 5, 1)
    is_empty = (statistics.occupancy == 0) & (statistics.structure < statistics.noise) & is_low_noise
    return np.array(
        [
            ranges[0],
            np.where(is_empty, np.maximum(ranges[1], ranges[0] + statistics.noise / MAX_OUTPUT_NOISE), ranges[1]),
        ]
    )


def _has_dark_objects(statistics: IntensityStatistics) -> bool | None:
    """Return whether most objects are darker than the background, or None if that is ambiguous or there are none."""
    below, above = (
        (side / statistics.contrast).clip(0).sum() for side in (statistics.amplitude_below, statistics.amplitude_above)
    )
    return bool(below > above) if max(below, above) > MIN_ASYMMETRY_RATIO * min(below, above) else None


def _compute_oriented_ranges(
    sample: np.ndarray, statistics: IntensityStatistics, is_dark: bool | None
) -> tuple[np.ndarray, bool]:
    """Return the 2 x C values that map to 0 and 1 so that objects are bright, and whether the polarity is ambiguous.

    `is_dark` is the polarity of the objects, if it is known.
    """
    ranges = _correct_outlier_bounds(_compute_channel_ranges(sample, (0.5, 99.88)), sample, statistics)
    if sample.dtype == np.uint8 and sample.shape[2] == 3:
        ranges[1, ranges[1] < MIN_CHANNEL_FRACTION * ranges[1].max()] = ranges[1].max()
    stretched = _stretch_and_clip(sample[:: 1 + len(sample) // 256], *ranges)
    median = float(np.median(stretched.mean(2)))
    # For white noise, the median absolute second difference is 1.65 standard deviations.
    noise = np.median(abs(np.diff(stretched, 2, axis=1)), (0, 1)) / 1.65 if sample.shape[1] > 2 else np.zeros(1)
    gain = np.maximum(1.0, noise / MAX_OUTPUT_NOISE)
    peak = _find_sparse_peak(sample, ranges, median, float(noise.min())) if median > BRIGHT_MEDIAN_THRESHOLD else None
    is_ambiguous = False
    if is_dark is None:
        is_dark = _has_dark_objects(statistics)
    if is_dark is None:
        is_dark = median > BRIGHT_MEDIAN_THRESHOLD and peak is None
        is_ambiguous = abs(median - BRIGHT_MEDIAN_THRESHOLD) < _POLARITY_MARGIN and bool(statistics.occupancy.any())

    start, end = ranges[::-1] if is_dark else ranges
    width = abs(end - start) * gain
    amplitude = statistics.amplitude_below if is_dark else statistics.amplitude_above
    if peak is not None and not is_dark:
        width = np.maximum(width, abs(end - start) * min(peak, 4 * amplitude.max() / abs(end - start).max() or peak))
    # The objects are too sparse to affect the percentiles.
    width = np.where(width < MIN_RANGE_RATIO * amplitude, 0.9 * amplitude, width)
    if not statistics.occupancy.any():  # the median underestimates the noise of JPEG and low-count images
        featureless = (statistics.structure < statistics.noise) & (
            np.ptp(sample.astype(float), axis=(0, 1)) < _MAX_NOISE_SPAN * statistics.noise
        )
        width = np.maximum(width, statistics.noise / (_EMPTY_OUTPUT_NOISE if featureless.all() else MAX_OUTPUT_NOISE))
    return np.array([start, start - width if is_dark else start + width]), is_ambiguous


@dataclass(frozen=True)
class IntensityStretch:
    """A mapping from raw pixel values to the range 0 to 1."""

    #: 2 x C: the values that map to 0 and 1. None for `cstm`.
    ranges: np.ndarray | None
    #: For `cstm` and `rand-mix`: the values that map to 0 and 1 in all channels, and the gamma.
    cstm_parameters: tuple[float, float, float] | None = None
    #: Whether dark objects become bright. None for a method that keeps the polarity.
    inverted: bool | None = None
    is_polarity_ambiguous: bool = False

    @classmethod
    def from_sample(
        cls, method: str, sample: np.ndarray, statistics: IntensityStatistics, inverted: bool | None = None
    ) -> "IntensityStretch":
        """Fit the stretch to a rows x W x C `sample` of an image. Pass `inverted` if the polarity is already known."""
        ranges = cstm_parameters = None
        if method in ("oriented", "stained", "auto"):  # `auto` applies until the training images have been analysed
            if inverted is None and method == "stained" and _is_stained_section(sample):
                inverted = True  # includes tissue so dense that little of it is bright
            ranges, is_ambiguous = _compute_oriented_ranges(sample, statistics, inverted)
            return cls(ranges, None, bool(ranges[0, 0] > ranges[1, 0]), is_ambiguous)
        if method in ("prov", "rand-mix"):
            ranges = np.array([_compute_prov_range(sample[..., c]) for c in range(sample.shape[2])]).T
            ranges = _limit_noise_gain(_correct_outlier_bounds(ranges, sample, statistics, range_ratio=1.1), statistics)
        if method in ("cstm", "rand-mix"):
            low, high = 0.0, 255.0
            if sample.dtype != np.uint8:
                bounds = np.array(_compute_range(sample, (0.12, 99.88)))[:, None].repeat(sample.shape[2], 1)
                bounds = _limit_noise_gain(_correct_outlier_bounds(bounds, sample, statistics), statistics)
                low, high = float(bounds[0].min()), float(bounds[1].max())
            darkness = max(0.0, 1 - float(_stretch_and_clip(sample, low, high).mean()) / DARK_MEAN_THRESHOLD)
            cstm_parameters = low, high, 1 - 0.4 * darkness**2 * (3 - 2 * darkness)
        return cls(ranges, cstm_parameters)

    def _apply(self, pixels: np.ndarray, blend: float) -> np.ndarray:
        parts = [] if self.ranges is None else [_stretch_and_clip(pixels, *self.ranges)]
        if self.cstm_parameters is not None:
            stretched, gamma = _stretch_and_clip(pixels, *self.cstm_parameters[:2]), self.cstm_parameters[2]
            parts.append(stretched if gamma == 1 else stretched ** np.float32(gamma))
        return parts[0] if len(parts) == 1 else np.float32(blend) * parts[0] + np.float32(1 - blend) * parts[1]

    def __call__(self, pixels: np.ndarray, blend: float) -> np.ndarray:
        """Return H x W x C float32 values. `blend` is the weight of `prov` in `rand-mix`."""
        if pixels.dtype != np.uint8 or not pixels.size or pixels.shape[2] > 4:
            return self._apply(pixels, blend)
        import cv2

        values = np.arange(256, dtype=np.uint8)[:, None, None].repeat(pixels.shape[2], 2)
        # A lookup table is several times faster on slides.
        return cv2.LUT(pixels, self._apply(values, blend)).reshape(pixels.shape)
