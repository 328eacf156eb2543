"""Polarity-independent estimation of the background, the noise and the object contrast across an image.

An image is divided into cells of about 16 px for the background, and blocks of about 64 px for the contrast. Each
statistic is a robust average over these, so that no small part of the image can affect it. The bioimage.io exporter
reimplements these steps as a torch graph.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from cpn.ops.jit import jit
from cpn.ops.windows import Window

#: Side lengths in pixels, and the maximum number of cells or blocks along an axis.
CELL_SIZE, BLOCK_SIZE, MAX_GRID_SIZE = 16, 64, 32
#: An image with no side longer than this has one background and one contrast.
MAX_UNIFORM_SIZE = 128
#: Sigma of the Gaussian that smooths a surface, as a fraction of the image's side length, and its minimum in pixels.
SMOOTHING_FRACTION, MIN_SMOOTHING_SIGMA = 0.1, 48
#: Maximum number of passes of the background estimation.
MAX_PASSES = 6
#: A block contains an object if its peak reaches this many standard deviations of the noise. Pure noise reaches 2.6.
DETECTION_SNR = 4.0
#: Minimum contrast, in standard deviations of the noise, so that an empty field is not amplified.
NOISE_FLOOR = 6.0
#: Minimum noise of integer images, which covers rounding and JPEG artifacts in an empty field.
MIN_INTEGER_NOISE = 0.7
#: Log contrast ratio by which the objects of a region may differ from the rest by chance.
GAIN_TOLERANCE = 0.2


@dataclass(frozen=True)
class IntensityStatistics:
    """Statistics of C channels, in the image's units. Grids cover the image evenly; see `interpolate_grid`."""

    #: C x rows x columns.
    background: np.ndarray
    #: C: the typical difference between objects and the background.
    contrast: np.ndarray
    #: C x rows x columns: the factor by which the contrast of a region differs.
    gain: np.ndarray
    #: C: the standard deviation of the noise.
    noise: np.ndarray
    #: C: the fraction of the blocks that contain an object.
    occupancy: np.ndarray
    #: C each: the amplitude below and above the background of a typical block with objects.
    amplitude_below: np.ndarray
    amplitude_above: np.ndarray
    #: C: the standard deviation within a typical background cell. In tissue it far exceeds the noise.
    texture: np.ndarray
    #: C: the maximum distance of a cell's mean from the background. It reveals objects that are fainter than the noise.
    structure: np.ndarray
    #: Whether the channels are the colours of a photograph, which share all statistics except background and
    #: amplitudes.
    rgb: bool = False


@jit
def _add_to_cells(values: np.ndarray, sums: np.ndarray, column_sums: np.ndarray) -> None:
    (height, width), (rows, columns) = values.shape, sums.shape
    for y in range(height):
        row_sums, row_values = column_sums[y * rows // height], values[y]
        for x in range(width):
            row_sums[x] += row_values[x]
    for x in range(width):
        column = x * columns // width
        for row in range(rows):
            sums[row, column] += column_sums[row, x]


def _sum_cells(values: np.ndarray, grid_shape: tuple[int, ...]) -> np.ndarray:
    """Sum H x W or C x H x W `values` over the equal cells of a grid.

    A matrix product would round differently for each number of BLAS threads, and thereby change the contours.
    """
    planes = np.ascontiguousarray(values, np.float32).reshape(-1, *values.shape[-2:])
    sums = np.zeros((len(planes), *grid_shape))
    for plane, plane_sums in zip(planes, sums, strict=True):
        _add_to_cells(plane, plane_sums, np.zeros((grid_shape[0], plane.shape[1]), np.float32))
    return sums.reshape(*values.shape[:-2], *grid_shape)


@lru_cache(64)
def _build_smoothing_matrix(bin_count: int, length: int) -> np.ndarray:
    """Return a `bin_count` x `bin_count` matrix that smooths the bins of an axis of `length` pixels."""
    positions = np.arange(bin_count) / bin_count / max(SMOOTHING_FRACTION, MIN_SMOOTHING_SIGMA / length)
    weights = np.exp(-0.5 * (positions - positions[:, None]) ** 2)
    return weights / weights.sum(1).max()


@lru_cache(64)
def _build_dct_basis(bin_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the orthonormal DCT basis, and the eigenvalues of the second difference in that basis."""
    angles = np.pi * np.arange(bin_count) / bin_count
    basis = np.cos(angles[:, None] * (np.arange(bin_count) + 0.5))
    return basis / np.linalg.norm(basis, axis=1, keepdims=True), 2 - 2 * np.cos(angles)


@jit
def _locate_pixel(pixel: int, bin_count: int, length: int) -> tuple[int, int, np.float32]:
    """Return the two grid indices that `pixel` is interpolated or extrapolated from, and the weight of the second."""
    position = (pixel + 0.5) * (bin_count / length) - 0.5
    before = max(min(int(position), bin_count - 2), 0)
    return before, min(before + 1, bin_count - 1), np.float32(position - before)


@jit
def _interpolate_grid(grid: np.ndarray, top: int, left: int, height: int, width: int, result: np.ndarray) -> None:
    """Fill `result`, a window at (`top`, `left`) of a `height` x `width` image, from one channel's `grid`."""
    rows, columns = grid.shape
    first_row, last_row = _locate_pixel(top, rows, height)[0], _locate_pixel(top + len(result) - 1, rows, height)[1]
    interpolated_rows = np.empty((rows, result.shape[1]), np.float32)
    for x in range(result.shape[1]):
        before, after, weight = _locate_pixel(left + x, columns, width)
        for row in range(first_row, last_row + 1):
            interpolated_rows[row, x] = (grid[row, after] - grid[row, before]) * weight + grid[row, before]
    for y in range(len(result)):
        before, after, weight = _locate_pixel(top + y, rows, height)
        upper, lower, values = interpolated_rows[before], interpolated_rows[after], result[y]
        for x in range(len(values)):
            values[x] = (lower[x] - upper[x]) * weight + upper[x]


def interpolate_grid(grid: np.ndarray, window: Window, image_size: tuple[int, int]) -> np.ndarray:
    """Interpolate a C x rows x columns `grid` over an image of `image_size` to C x H x W in `window`."""
    result = np.empty((len(grid), *window.size), np.float32)
    for channel, values in zip(np.ascontiguousarray(grid), result, strict=True):
        _interpolate_grid(channel, window.top, window.left, *image_size, values)
    return result


def compute_weighted_quantile(values: np.ndarray, weights: np.ndarray, fraction: float = 0.5) -> float:
    """Return the value at which the cumulative weight reaches `fraction` of the total."""
    order = values.ravel().argsort()
    cumulative_weights = weights.ravel()[order].cumsum()
    return float(values.ravel()[order[cumulative_weights.searchsorted(fraction * cumulative_weights[-1])]])


def _smooth_grid(values: np.ndarray, weights: np.ndarray, size: tuple[int, int], prior: float) -> np.ndarray:
    """Return a weighted local mean on a grid. It shrinks to 0 where the mean weight is less than `prior`."""
    smooth_y, smooth_x = (
        _build_smoothing_matrix(bin_count, length) for bin_count, length in zip(weights.shape, size, strict=True)
    )
    return smooth_y @ (values * weights) @ smooth_x / (smooth_y @ weights @ smooth_x + prior)


def _integrate_gradients(gradient_y: np.ndarray, gradient_x: np.ndarray) -> np.ndarray:
    """Return the C x rows x columns surface whose finite differences best fit `gradient_y` and `gradient_x`."""
    sources = np.zeros((len(gradient_y), gradient_x.shape[1], gradient_y.shape[2]))
    sources[:, 1:] += gradient_y
    sources[:, :-1] -= gradient_y
    sources[:, :, 1:] += gradient_x
    sources[:, :, :-1] -= gradient_x
    (rows, row_values), (columns, column_values) = (_build_dct_basis(bin_count) for bin_count in sources.shape[1:])
    eigenvalues = row_values[:, None] + column_values
    eigenvalues[0, 0] = np.inf
    return rows.T @ (rows @ sources @ columns.T / eigenvalues) @ columns


def _estimate_illumination_slope(differences: np.ndarray, roughness: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return the component of the cell `differences` that is due to illumination. Object edges are outliers."""
    slope = np.zeros_like(differences)
    for _ in range(2 if np.isfinite(roughness).any() else 0):
        residuals = differences - slope
        weights = (roughness + 4 * (residuals**2).mean(0)) ** -1.5
        slope += _smooth_grid(residuals, weights, size, 0.02 * weights.mean())
    return slope


def _fit_background(means: np.ndarray, roughness: np.ndarray, size: tuple[int, int], uneven: bool) -> np.ndarray:
    """Fit a smooth surface to the C x rows x columns `means` of the background cells.

    `roughness` is each cell's variance, and infinite for a masked cell. The shape comes from the differences between
    adjacent cells, which a large object or a colony affects only at its edge. The offset is that of the majority of the
    smooth cells.
    """
    surface = np.zeros((len(means), 1, 1))
    if uneven:
        gradient_y = _estimate_illumination_slope(np.diff(means, axis=1), roughness[1:] + roughness[:-1], size)
        gradient_x = _estimate_illumination_slope(np.diff(means, axis=2), roughness[:, 1:] + roughness[:, :-1], size)
        surface = _integrate_gradients(gradient_y, gradient_x)
    smoothness = roughness**-0.5
    offsets = [compute_weighted_quantile(residuals, smoothness) for residuals in means - surface]
    surface += np.array(offsets)[:, None, None]
    if uneven:
        tolerance = 4 * compute_weighted_quantile(roughness, smoothness)
        for _ in range(4):
            residuals = means - surface
            weights = (1 + (roughness + (residuals**2).mean(0)) / tolerance) ** -2
            surface += _smooth_grid(residuals, weights, size, 0.02)
    return surface


def _sort_blocks(values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return C x rows x columns x N: the N sorted `values` (C x H x W) of each block of an image of `size`."""
    rows, columns = (min(max(length // BLOCK_SIZE, 3), MAX_GRID_SIZE, max(1, length // 8)) for length in size)
    height, width = values.shape[1] // rows, values.shape[2] // columns
    blocks = values[:, : rows * height, : columns * width].reshape(-1, rows, height, columns, width)
    return np.sort(blocks.transpose(0, 1, 3, 2, 4).reshape(-1, rows, columns, height * width))


def _compute_certainty(peaks: np.ndarray, noise: float) -> np.ndarray:
    """Return weights from 0 for blocks whose `peaks` may be noise to 1 for those that clearly contain an object."""
    return np.log((peaks / (DETECTION_SNR * noise)).clip(1, np.e**2)) / 2


def _fit_gain(ratios: np.ndarray, weights: np.ndarray, size: tuple[int, int], tolerance: float) -> np.ndarray:
    """Fit a smooth gain to `ratios`, the logarithms of peak over contrast. Trends within `tolerance` are ignored."""
    trend = _smooth_grid(ratios.clip(-2, 0.5), weights, size, 0.05)
    for _ in range(2):
        trend = _smooth_grid(ratios.clip(-2.5, 1.5), weights / (1 + (2 * (ratios - trend)) ** 4), size, 0.05)
    return np.exp(trend - trend.clip(-tolerance, tolerance))


def _estimate_noise(values: np.ndarray, valid: np.ndarray, counts: np.ndarray, usable: np.ndarray) -> float:
    """Estimate the standard deviation of the noise in the low-variance cells.

    For white noise, the mean absolute second difference is 1.95 standard deviations.
    """
    second_differences = np.zeros(valid.shape, np.float32)
    abs(values[..., 2:] + values[..., :-2] - 2 * values[..., 1:-1]).max(0, out=second_differences[:, 1:-1])
    second_differences[:, 1:-1] *= valid[:, 2:] * valid[:, 1:-1] * valid[:, :-2]
    return compute_weighted_quantile(_sum_cells(second_differences, counts.shape) / counts, usable, 0.3) / 1.95


def _measure_scaled(
    values: np.ndarray, valid: np.ndarray, size: tuple[int, int], min_noise: float
) -> IntensityStatistics:
    """Measure C x H x W float32 `values` that share one contrast. They must be 0 where the H x W mask `valid` is 0."""
    uneven = bool(max(size[0] * valid.any(1).mean(), size[1] * valid.any(0).mean()) > MAX_UNIFORM_SIZE)
    ones = np.ones(len(values))
    cell_size = CELL_SIZE if uneven else CELL_SIZE // 2
    grid_shape = tuple(min(max(length // cell_size, 1), MAX_GRID_SIZE) for length in size)
    counts = np.maximum(_sum_cells(valid, grid_shape), 1)
    usable = counts >= 0.5 * counts.max()
    noise = max(_estimate_noise(values, valid, counts, usable), min_noise)

    background = np.zeros((len(values), 1, 1))
    # A steep illumination gradient inflates a cell's variance until a pass removes it. A gradient that dominates the
    # objects needs several passes.
    for pass_index in range(MAX_PASSES if uneven else 1):
        means = _sum_cells(values, grid_shape) / counts
        variances = (_sum_cells(values * values, grid_shape) / counts - means**2).mean(0).clip(0)
        roughness = np.where(usable, variances + noise**2, np.inf)
        surface = _fit_background(means, roughness, size, uneven and min(counts.shape) > 1)
        values = (
            values - interpolate_grid(surface.astype(np.float32), Window.from_size(valid.shape), valid.shape)
        ) * valid
        background = background + surface
        structure = abs(means - surface)[:, usable].max(1)
        if pass_index and np.ptp(background, axis=(1, 2)).max() <= 2 * structure.max():
            break
    texture = compute_weighted_quantile(roughness, roughness**-0.5) ** 0.5
    if structure.max() < texture:  # all cells are similar, so their texture is noise, such as JPEG artifacts
        noise = max(noise, texture)

    blocks = _sort_blocks(values, size)
    rank = int(0.99 * (blocks.shape[-1] - 1))
    lows, highs = -blocks[..., -1 - rank].astype(float), blocks[..., rank].astype(float)
    peaks = np.maximum(np.maximum(lows, highs).max(0), noise)
    weights = _compute_certainty(peaks, noise)
    occupancy = np.count_nonzero(weights) / weights.size
    contrast, gain, below, above = NOISE_FLOOR * noise, ones[:, None, None], 0 * ones, 0 * ones
    if occupancy:
        contrast = max(contrast, compute_weighted_quantile(peaks, weights, 0.55))
        for c, channel_weights in enumerate(_compute_certainty(np.maximum(lows, highs), noise)):
            if channel_weights.any():
                below[c], above[c] = (
                    compute_weighted_quantile(lows[c], channel_weights, 0.55),
                    compute_weighted_quantile(highs[c], channel_weights, 0.55),
                )
        if uneven:
            # If the illumination varies by several contrasts, no difference between regions is attributed to chance.
            tolerance = GAIN_TOLERANCE * np.clip(2 - np.ptp(background, axis=(1, 2)).max() / contrast, 0, 1)
            gain = gain * _fit_gain(np.log(peaks / contrast), weights, size, tolerance).clip(
                DETECTION_SNR * noise / contrast
            )
    return IntensityStatistics(
        background, contrast * ones, gain, noise * ones, occupancy * ones, below, above, texture * ones, structure
    )


def _measure_channel_group(pixels: np.ndarray, invalid_mask: np.ndarray | None) -> IntensityStatistics:
    """Measure H x W x C `pixels` that share one contrast, from every second row and column."""
    size, step = pixels.shape[:2], 2 if min(pixels.shape[:2]) >= 64 else 1
    values = pixels[::step, ::step].transpose(2, 0, 1).astype(np.result_type(pixels.dtype, np.float32), order="C")
    valid = np.ones(values.shape[1:], bool) if invalid_mask is None else ~invalid_mask[::step, ::step].any(2)
    sample = values.reshape(len(values), -1) if invalid_mask is None else values[:, valid]
    sample = np.sort(sample[:, :: 1 + sample.shape[1] // 1000]) if sample.size else np.zeros((len(values), 1))
    # Values are scaled to about 1, so that their squares fit in float32 for any image units.
    origin = sample[:, sample.shape[1] // 2, None, None]
    values -= origin
    if invalid_mask is not None:
        values[:, ~valid] = 0
    unit = float(
        (sample[:, -1 - sample.shape[1] // 50] - sample[:, sample.shape[1] // 50]).max() or abs(values).max() or 1
    )
    values = (values.clip(-1e6 * unit, 1e6 * unit) / unit).astype(np.float32, copy=False)
    min_noise = MIN_INTEGER_NOISE / unit if pixels.dtype.kind in "ui" else 1e-4
    scaled_statistics = _measure_scaled(values, np.asarray(valid, np.float32), size, min_noise)
    rescaled = {
        name: unit * value
        for name, value in vars(scaled_statistics).items()
        if name not in ("gain", "occupancy", "rgb")
    }
    return replace(scaled_statistics, **rescaled | {"background": origin + rescaled["background"]})


def measure_intensity_statistics(
    pixels: np.ndarray, invalid_mask: np.ndarray | None = None, rgb: bool = False
) -> IntensityStatistics:
    """Measure H x W x C `pixels`, excluding `invalid_mask`. With `rgb`, the channels share one contrast."""
    if rgb or pixels.shape[2] == 1:
        return replace(_measure_channel_group(pixels, invalid_mask), rgb=rgb)
    parts = [
        vars(_measure_channel_group(pixels[..., c, None], None if invalid_mask is None else invalid_mask[..., c, None]))
        for c in range(pixels.shape[2])
    ]
    names = [name for name in parts[0] if name != "rgb"]
    combined = {name: np.concatenate(np.broadcast_arrays(*(part[name] for part in parts))) for name in names}
    return IntensityStatistics(**combined, rgb=False)


@jit(error_model="numpy")
def _subtract_and_divide(values: np.ndarray, background: np.ndarray, gain: np.ndarray) -> None:
    for i in range(len(values)):
        values[i] = (values[i] - background[i]) / max(gain[i], np.float32(0.05))


def compute_signal(
    pixels: np.ndarray, statistics: IntensityStatistics, window: Window, size: tuple[int, int]
) -> np.ndarray:
    """Convert the H x W x C `pixels` of `window` to float32 differences from the background, in local contrasts."""
    origin, contrast = statistics.background[:, :1, :1], statistics.contrast[:, None, None]
    compute_dtype = np.result_type(pixels.dtype, np.float32)
    values = pixels.transpose(2, 0, 1).astype(compute_dtype, order="C")
    values -= origin.astype(compute_dtype)
    values /= contrast.astype(compute_dtype)
    values = values.clip(-1e6, 1e6).astype(np.float32, copy=False) if pixels.itemsize > 2 else values
    background = interpolate_grid(((statistics.background - origin) / contrast).astype(np.float32), window, size)
    _subtract_and_divide(
        values.ravel(), background.ravel(), interpolate_grid(statistics.gain.astype(np.float32), window, size).ravel()
    )
    return values[0, ..., None] if len(values) == 1 else np.stack(list(values), axis=2)
