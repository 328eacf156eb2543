"""The typical diameter of an image's objects, and the scale derived from it, for both training and prediction."""

import numpy as np

#: An image keeps the default scale if its object diameter is within this factor of the target.
DIAMETER_TOLERANCE = 1.35
#: The target diameter of automatic scales, in pixels.
DEFAULT_DIAMETER = 26.0
#: Upscaling further costs time and adds no detail. A larger default scale overrides this limit.
_MAX_SCALE = 2.0
_MIN_SCALE = 1 / 16
#: The diameters in pixels that a size head classifies, `SIZE_STEP` octaves apart.
SIZE_STEP = 0.5
SIZE_BINS = tuple(6 * 2 ** (SIZE_STEP * index) for index in range(10))


def compute_contour_areas(contours: np.ndarray) -> np.ndarray:
    """Return the pixel counts of N x S x 2 contours through the centres of border pixels (Pick's theorem)."""
    x, y = contours[..., 0], contours[..., 1]
    step_x, step_y = np.roll(x, -1, 1) - x, np.roll(y, -1, 1) - y
    return abs((x * step_y - y * step_x).sum(1)) / 2 + np.maximum(abs(step_x), abs(step_y)).sum(1) / 2 + 1


def compute_diameters(areas: np.ndarray) -> np.ndarray:
    """Return the diameters of discs with these `areas`."""
    return 2 * np.sqrt(areas / np.pi)


def compute_weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    order = np.argsort(values)
    cumulative_weights = np.cumsum(weights[order])
    return float(values[order][np.searchsorted(cumulative_weights, cumulative_weights[-1] / 2)])


def compute_scale(diameter: float, target_diameter: float, default_scale: float) -> float:
    """Return the scale for objects of `diameter`, for a network that expects `target_diameter` at `default_scale`."""
    if 1 / DIAMETER_TOLERANCE <= diameter * default_scale / target_diameter <= DIAMETER_TOLERANCE:
        return default_scale
    return float(np.clip(target_diameter / diameter, _MIN_SCALE, max(_MAX_SCALE, default_scale)))
