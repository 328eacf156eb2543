"""Recognition of a plane that is noise except for sparse objects, even if smoothing has made that noise look like them.

However it was smoothed, noise has Gaussian differences between pixels, whereas the edges in tissue are outliers.
"""

import math

import numpy as np

#: The number of levels of the image pyramid that are tested, and the minimum number of differences in a level.
_LEVEL_COUNT, _MIN_SAMPLE_COUNT = 3, 200
#: Values and differences beyond this many standard deviations belong to objects. So do pixels within this radius.
_OUTLIER_DEVIATIONS, _OUTLIER_RADIUS = 5.5, 2
#: The other pixels must be this fraction of the plane, and stay below this excess kurtosis and this skewness. Dense
#: tissue has a kurtosis above 0.8, and a regular array of objects has a negative one.
_MIN_NOISE_FRACTION, _MAX_KURTOSIS, _MAX_SKEWNESS = 0.7, 0.6, 0.6
#: In a small level, the kurtosis may reach this many standard errors.
_STANDARD_ERRORS = 4
#: The root mean square of a blob of smoothed noise is below this many standard deviations of the first level.
_MAX_BLOB_DEVIATIONS = 3.5
_MEDIAN_TO_DEVIATION = 1.4826


def _compute_deviations(values: np.ndarray) -> np.ndarray:
    """Return the absolute `values` in units of a robust standard deviation. NaN is kept."""
    magnitudes = abs(values)
    sample = magnitudes[np.isfinite(magnitudes)]
    median = np.median(sample[:: 1 + len(sample) // 10_000]) if len(sample) else 0
    return magnitudes / max(_MEDIAN_TO_DEVIATION * float(median), 1e-9)


def _compute_differences(values: np.ndarray) -> np.ndarray:
    """Return the 2 x H x W differences along both axes, with NaN along the edges."""
    differences = np.full((2, *values.shape), np.nan)
    differences[0, 1:-2], differences[1, :, 1:-2] = np.diff(values[1:-1], axis=0), np.diff(values[:, 1:-1], axis=1)
    return differences


def _compute_kurtosis(deviations: np.ndarray) -> float:
    """Return the excess kurtosis of `deviations` from a mean, or infinity if all are 0."""
    squares = np.square(deviations, dtype=float)
    return float((squares * squares).mean() / squares.mean() ** 2 - 3) if squares.any() else math.inf


def estimate_noise_amplitude(signal: np.ndarray) -> float:
    """Return the root mean square that an object needs to stand out from the noise of an H x W `signal`.

    It is infinite if the signal is only noise, and 0 if it is not mostly noise. NaN marks invalid pixels.
    """
    import cv2

    sample = signal[::3, ::3][np.isfinite(signal[::3, ::3])]
    if not len(sample) or _compute_kurtosis(sample - sample.mean()) < -_MAX_KURTOSIS:  # crowded objects: two modes
        return 0.0
    valid_fraction, has_outliers, deviation = np.isfinite(signal).mean(), False, 0.0
    kernel = np.ones((2 * _OUTLIER_RADIUS + 1,) * 2, np.uint8)
    for level in range(_LEVEL_COUNT):
        signal = cv2.pyrDown(signal)
        differences = _compute_differences(signal)
        if np.count_nonzero(np.isfinite(differences)) < _MIN_SAMPLE_COUNT:
            break
        centred = signal - np.nanmedian(signal)
        is_outlier = (
            np.stack([*_compute_deviations(differences), _compute_deviations(centred)]) > _OUTLIER_DEVIATIONS
        ).any(0)
        has_outliers |= bool(is_outlier.any())
        signal[cv2.dilate(is_outlier.view(np.uint8), kernel).view(bool)] = np.nan
        differences = _compute_differences(signal)
        values, differences = signal[np.isfinite(signal)].astype(float), differences[np.isfinite(differences)]
        standard_error = math.sqrt(24 / max(len(differences), 1))
        if abs(_compute_kurtosis(differences)) > max(_MAX_KURTOSIS, _STANDARD_ERRORS * standard_error):
            return 0.0
        if level == 0:
            values -= values.mean()
            deviation, skewness = float(values.std()), (values * values * values).mean() / values.std() ** 3
            if len(values) < _MIN_NOISE_FRACTION * valid_fraction * signal.size or abs(skewness) > _MAX_SKEWNESS:
                return 0.0
    return _MAX_BLOB_DEVIATIONS * deviation if has_outliers or not deviation else math.inf
