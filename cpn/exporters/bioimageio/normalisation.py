"""cpn's intensity normalisations as traceable torch code.

They match the NumPy implementations, which document each step, on clean images, and omit the removal of artifacts.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cpn.exporters.bioimageio.operators import arange, get_axis_length, take
from cpn.transforms import contrast_stretch, intensity_statistics, normalisation

#: Percentiles are taken from at most about this many pixels along each side.
_MAX_SAMPLE_SIDE = 1024
#: QuPath passes pixels that it has stretched to the range 0 to 1 and clipped at this value.
_QUPATH_MAX_VALUE = 1.5


class _TracedStatistics(NamedTuple):
    #: C x H x W differences from the background, in units of the local contrast.
    signal: Tensor
    #: C x 1 x 1 each, in the image's units; `empty` is 1 where no block holds an object.
    contrast: Tensor
    noise: Tensor
    below: Tensor
    above: Tensor
    empty: Tensor


def _subsample_pixels(values: Tensor, step: Tensor | int) -> Tensor:
    """Return every `step`th row and column of C x H x W `values`."""
    for axis in (1, 2):
        values = values.index_select(axis, arange((get_axis_length(values, axis) + step - 1) // step, values) * step)
    return values


def _compute_percentiles(values: Tensor, *percentiles: float, skipped_count: Tensor | int = 0) -> list[Tensor]:
    """Return `percentiles` as NumPy computes them, ignoring the `skipped_count` lowest values."""
    ordered = values.reshape(-1).sort()[0]
    ranks = [
        skipped_count + percentile / 100 * (get_axis_length(ordered, 0) - 1 - skipped_count)
        for percentile in percentiles
    ]
    ends = [(take(ordered, rank.floor().long()[None]), take(ordered, rank.ceil().long()[None])) for rank in ranks]
    return [(low + (high - low) * (rank - rank.floor()))[0] for rank, (low, high) in zip(ranks, ends, strict=True)]


def _compute_weighted_quantile(values: Tensor, weights: Tensor, fraction: float = 0.5) -> Tensor:
    ordered, order = values.reshape(-1).sort()
    cumulative_weights = take(weights.reshape(-1), order).cumsum(0)
    return take(ordered, (cumulative_weights < fraction * cumulative_weights.max()).long().sum()[None])[0]


def _build_pooling_matrix(length: Tensor, part_count: Tensor) -> Tensor:
    """Return the `part_count` x `length` matrix that averages each of `part_count` equal parts."""
    inside = (arange(length, length) * part_count // length == arange(part_count, length)[:, None]).float()
    return inside / inside.sum(1, keepdim=True).clamp(min=1)


def _interpolate_grid(grid: Tensor, size: list[Tensor]) -> Tensor:
    """Interpolate a C x rows x columns `grid` at each pixel of an image of `size`."""
    matrices = []
    for length, part_count in zip(size, (get_axis_length(grid, 1), get_axis_length(grid, 2)), strict=True):
        positions = ((arange(length, grid) + 0.5) * (part_count / length) - 0.5)[:, None]
        before = torch.minimum(positions.floor(), part_count - 2.0).clamp(min=0)
        grid_indices, after = arange(part_count, grid).float(), torch.minimum(before + 1, part_count - 1.0)
        matrices.append(
            (grid_indices == before).float() * (1 - positions + before)
            + (grid_indices == after).float() * (positions - before)
        )
    return matrices[0] @ grid @ matrices[1].T


def _smooth_grid(values: Tensor, weights: Tensor, size: list[Tensor], prior: Tensor | float) -> Tensor:
    matrices = []
    for axis, length in enumerate(size):
        part_count = get_axis_length(weights, axis)
        positions = (
            arange(part_count, values)
            / part_count
            / (intensity_statistics.MIN_SMOOTHING_SIGMA / length).clamp(min=intensity_statistics.SMOOTHING_FRACTION)
        )
        gaussian = (-0.5 * (positions - positions[:, None]).square()).exp()
        matrices.append(gaussian / gaussian.sum(1).max())
    along_y, along_x = matrices
    return along_y @ (values * weights) @ along_x / (along_y @ weights @ along_x + prior)


def _integrate_gradients(along_y: Tensor, along_x: Tensor) -> Tensor:
    sources = (
        F.pad(along_y, (0, 0, 1, 0)) - F.pad(along_y, (0, 0, 0, 1)) + F.pad(along_x, (1, 0)) - F.pad(along_x, (0, 1))
    )
    bases, spectra = [], []
    for part_count in (get_axis_length(sources, 1), get_axis_length(sources, 2)):
        angles = math.pi * arange(part_count, along_y) / part_count
        basis = (angles[:, None] * (arange(part_count, along_y) + 0.5)).cos()
        bases.append(basis / basis.square().sum(1, keepdim=True).sqrt())
        spectra.append(2 - 2 * angles.cos())
    (rows, columns), eigenvalues = bases, spectra[0][:, None] + spectra[1]
    return rows.T @ (rows @ sources @ columns.T * (eigenvalues > 0).float() / eigenvalues.clamp(min=1e-6)) @ columns


def _estimate_slope(steps: Tensor, roughness: Tensor, size: list[Tensor]) -> Tensor:
    slope = steps * 0
    for _ in range(2):
        weights = (roughness + 4 * (steps - slope).square().mean(0)) ** -1.5
        slope = slope + _smooth_grid(steps - slope, weights, size, 0.02 * weights.mean())
    return slope


def _estimate_background(
    means: Tensor, roughness: Tensor, size: list[Tensor], is_uneven: Tensor, channels: int
) -> Tensor:
    along_y = _estimate_slope(means[:, 1:] - means[:, :-1], roughness[1:] + roughness[:-1], size)
    along_x = _estimate_slope(means[:, :, 1:] - means[:, :, :-1], roughness[:, 1:] + roughness[:, :-1], size)
    surface, smoothness = is_uneven * _integrate_gradients(along_y, along_x), roughness**-0.5
    surface = surface + torch.stack(
        [_compute_weighted_quantile((means - surface)[c], smoothness) for c in range(channels)]
    ).view(-1, 1, 1)
    tolerance = 4 * _compute_weighted_quantile(roughness, smoothness)
    for _ in range(4):
        weights = (1 + (roughness + (means - surface).square().mean(0)) / tolerance) ** -2
        surface = surface + is_uneven * _smooth_grid(means - surface, weights, size, 0.02)
    return surface


def _measure_block_amplitudes(values: Tensor, size: list[Tensor], channels: int) -> tuple[Tensor, Tensor]:
    """Return how far each block's 1st percentile is below 0, and its 99th above, as C x rows x columns each."""
    rows, columns = (
        (length // intensity_statistics.BLOCK_SIZE).clamp(3, intensity_statistics.MAX_GRID_SIZE) for length in size
    )
    height, width = get_axis_length(values, 1) // rows, get_axis_length(values, 2) // columns
    blocks = values[:, : rows * height, : columns * width].reshape(channels, rows, height, columns, width)  # type: ignore[call-overload]
    blocks = blocks.transpose(2, 3).flatten(3).sort(3)[0]
    rank = (99 * (height * width - 1) // 100)[None]
    return -blocks.index_select(3, height * width - 1 - rank)[..., 0], blocks.index_select(3, rank)[..., 0]


def _compute_certainty(peaks: Tensor, noise: Tensor) -> Tensor:
    return (peaks / (intensity_statistics.DETECTION_SNR * noise)).clamp(1.0, math.e**2).log() / 2


def _estimate_gain(ratios: Tensor, weights: Tensor, size: list[Tensor], tolerance: Tensor) -> Tensor:
    trend = _smooth_grid(ratios.clamp(-2.0, 0.5), weights, size, 0.05)
    for _ in range(2):
        trend = _smooth_grid(ratios.clamp(-2.5, 1.5), weights / (1 + (2 * (ratios - trend)) ** 4), size, 0.05)
    return (trend - torch.maximum(torch.minimum(trend, tolerance), -tolerance)).exp()


def _measure_group(pixels: Tensor, channels: int, is_integer: Tensor) -> _TracedStatistics:
    """Measure C x H x W `pixels` that share one contrast. `is_integer` is 1 if all values are integers."""
    size = [get_axis_length(pixels, 1), get_axis_length(pixels, 2)]
    is_uneven = (torch.maximum(*size) > intensity_statistics.MAX_UNIFORM_SIZE).long()
    pixels = pixels - _subsample_pixels(pixels, 8).mean((1, 2), keepdim=True)
    unit = _subsample_pixels(pixels, 2).abs().mean()  # values are scaled to about 1, for float32 precision
    unit = torch.where(unit > 0, unit, unit + 1)
    values = _subsample_pixels(pixels, 2) / unit
    sampled_size = [get_axis_length(values, 1), get_axis_length(values, 2)]
    cell_size = intensity_statistics.CELL_SIZE // 2 * (1 + is_uneven)
    along_y, along_x = (
        _build_pooling_matrix(n, (length // cell_size).clamp(2, intensity_statistics.MAX_GRID_SIZE))
        for n, length in zip(sampled_size, size, strict=True)
    )
    curvature = (values[..., 2:] + values[..., :-2] - 2 * values[..., 1:-1]).abs().amax(0)
    curvature = along_y @ curvature @ along_x[:, 1:-1].T
    noise = torch.maximum(
        _compute_weighted_quantile(curvature, curvature * 0 + 1, 0.3) / 1.95,
        is_integer * intensity_statistics.MIN_INTEGER_NOISE / unit,
    ).clamp(min=3e-4)

    surfaces = []
    for fraction in (1, is_uneven):  # cpn makes further passes only if the illumination dominates the objects
        means = along_y @ values @ along_x.T
        roughness = (along_y @ values.square() @ along_x.T - means.square()).mean(0).clamp(min=0) + noise.square()
        surfaces.append(fraction * _estimate_background(means, roughness, size, is_uneven, channels))
        values = values - _interpolate_grid(surfaces[-1], sampled_size)
    background, texture = surfaces[0] + surfaces[1], _compute_weighted_quantile(roughness, roughness**-0.5).sqrt()
    structure = (means - surfaces[1]).abs().max()
    noise = torch.where(structure < texture, torch.maximum(noise, texture), noise)

    lows, highs = _measure_block_amplitudes(values, size, channels)
    peaks = torch.maximum(torch.maximum(lows, highs).amax(0), noise)
    weights = _compute_certainty(peaks, noise)
    has_objects = (weights.max() > 0).float()
    contrast = torch.maximum(
        intensity_statistics.NOISE_FLOOR * noise, has_objects * _compute_weighted_quantile(peaks, weights, 0.55)
    )
    span = (background.amax((1, 2)) - background.amin((1, 2))).max()
    tolerance = intensity_statistics.GAIN_TOLERANCE * (2 - span / contrast).clamp(0.0, 1.0)
    gain = torch.maximum(
        _estimate_gain((peaks / contrast).log(), weights, size, tolerance),
        intensity_statistics.DETECTION_SNR * noise / contrast,
    )
    gain = 1 + is_uneven * has_objects * (_interpolate_grid(gain[None], size).clamp(min=0.05) - 1)
    channel_certainty = _compute_certainty(torch.maximum(lows, highs), noise)
    below, above = (
        torch.stack(
            [
                _compute_weighted_quantile(side[c], channel_certainty[c], 0.55) * channel_certainty[c].max().sign()
                for c in range(channels)
            ]
        )
        for side in (lows, highs)
    )
    scalars = (unit * contrast, unit * noise, unit * below, unit * above, 1 - has_objects)
    signal = (pixels / unit - _interpolate_grid(background, size)) / (contrast * gain)
    return _TracedStatistics(signal, *(value.expand(channels).reshape(-1, 1, 1) for value in scalars))


def _measure_statistics(pixels: Tensor, channels: int, rgb: bool, is_integer: Tensor) -> _TracedStatistics:
    if rgb or channels == 1:
        return _measure_group(pixels, channels, is_integer)
    channel_statistics = [_measure_group(pixels[c : c + 1], 1, is_integer) for c in range(channels)]
    return _TracedStatistics(*(torch.cat(fields) for fields in zip(*channel_statistics, strict=True)))


def _compute_range(values: Tensor, *percentiles: float, skipped_count: Tensor | int = 0) -> Tensor:
    """Return the (low, high) intensity range as 2 x 1 x 1."""
    low, high = _compute_percentiles(values, *percentiles, skipped_count=skipped_count)
    low, high = torch.where(high > low, low, values.min()), torch.where(high > low, high, values.max())
    return torch.stack([low, torch.where(high > low, high, low + low.abs().clamp(min=1))]).view(2, 1, 1)


def _stretch_intensities(pixels: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return ((pixels - low) / (high - low)).clamp(0.0, 1.0)


def _normalise_prov(pixels: Tensor, sample: Tensor, channels: int) -> Tensor:
    ranges = []
    for c in range(channels):
        zeros = sample[c] == 0
        skipped_count = torch.minimum(zeros.long().sum(), (sample[c] * 0 + 1).long().sum() - 1)
        ranges.append(
            _compute_range(torch.where(zeros, sample[c].min(), sample[c]), 1, 99, skipped_count=skipped_count)
        )
    return _stretch_intensities(pixels, *torch.stack(ranges, 1).unbind(0))


def _normalise_cstm(pixels: Tensor, sample: Tensor, is_eight_bit: Tensor) -> Tensor:
    low, high = _compute_range(sample, 0.12, 99.88).unbind(0)
    low, high = (1 - is_eight_bit) * low, (1 - is_eight_bit) * high + is_eight_bit * 255
    darkness = (1 - _stretch_intensities(sample, low, high).mean() / contrast_stretch.DARK_MEAN_THRESHOLD).clamp(min=0)
    return _stretch_intensities(pixels, low, high) ** (1 - 0.4 * darkness.square() * (3 - 2 * darkness))


def _is_tissue_section(sample: Tensor, is_eight_bit: Tensor) -> Tensor:
    white_level = 255 * is_eight_bit + (1 - is_eight_bit) * (sample.max() <= _QUPATH_MAX_VALUE).float()
    is_coloured = (sample - sample[:1]).abs().max() > 0
    median = _compute_percentiles(_subsample_pixels(sample, 4).mean(0), 50)[0]
    return is_coloured & (white_level > 0) & (median > contrast_stretch.MIN_TRANSMITTED_MEDIAN / 255 * white_level)


def _normalise_oriented(
    pixels: Tensor, sample: Tensor, channels: int, statistics: _TracedStatistics, is_eight_bit: Tensor, stained: bool
) -> Tensor:
    low, high = torch.stack([_compute_range(sample[c], 0.5, 99.88) for c in range(channels)], 1).unbind(0)
    if channels == 3:
        high = torch.where(
            (high < contrast_stretch.MIN_CHANNEL_FRACTION * high.max()) & (is_eight_bit > 0), high.max(), high
        )
    stretched = _stretch_intensities(sample, low, high)
    stretched = stretched.index_select(1, arange((get_axis_length(sample, 1) + 3) // 4, sample) * 4)
    curvature = (stretched[..., 2:] + stretched[..., :-2] - 2 * stretched[..., 1:-1]).abs()
    noise = torch.stack([_compute_percentiles(curvature[c], 50)[0] for c in range(channels)]).view(-1, 1, 1) / 1.65

    below, above = ((side / statistics.contrast).clamp(min=0).sum() for side in (statistics.below, statistics.above))
    is_one_sided = torch.maximum(below, above) > contrast_stretch.MIN_ASYMMETRY_RATIO * torch.minimum(below, above)
    is_dark = (is_one_sided & (below > above)) | (
        ~is_one_sided & (_compute_percentiles(stretched.mean(0), 50)[0] > contrast_stretch.BRIGHT_MEDIAN_THRESHOLD)
    )
    if stained and channels == 3:
        is_dark = is_dark | _is_tissue_section(sample, is_eight_bit)

    width = (high - low) * (noise / contrast_stretch.MAX_OUTPUT_NOISE).clamp(min=1)
    amplitude = torch.where(is_dark, statistics.below, statistics.above)
    width = torch.where(width < contrast_stretch.MIN_RANGE_RATIO * amplitude, 0.9 * amplitude, width)
    width = torch.maximum(width, statistics.empty.min() * statistics.noise / contrast_stretch.MAX_OUTPUT_NOISE)
    return (torch.where(is_dark, high - pixels, pixels - low) / width).clamp(0.0, 1.0)


def normalise_pixels(pixels: Tensor, method: str, channels: int, rgb: bool) -> Tensor:
    """Normalise C x H x W raw values to the range 0 to 1. A graph receives only float32, so the file's dtype is
    inferred from the values.
    """
    is_finite = pixels.abs() < 1e30
    pixels = torch.where(is_finite, pixels, torch.where(is_finite, pixels, is_finite.float() + 1e30).min())
    sample = _subsample_pixels(
        pixels, (torch.maximum(get_axis_length(pixels, 1), get_axis_length(pixels, 2)) - 1) // _MAX_SAMPLE_SIDE + 1
    )
    is_integer = ((sample - sample.round()).abs().max() == 0).float()
    is_eight_bit = is_integer * ((sample.min() >= 0) & (sample.max() <= 255)).float()
    if method == "prov":
        return _normalise_prov(pixels, sample, channels)
    if method == "cstm":
        return _normalise_cstm(pixels, sample, is_eight_bit)
    if method == "rand-mix":
        return (_normalise_prov(pixels, sample, channels) + _normalise_cstm(pixels, sample, is_eight_bit)) / 2
    statistics = _measure_statistics(pixels, channels, rgb, is_integer)
    if method != "centred":
        return _normalise_oriented(pixels, sample, channels, statistics, is_eight_bit, method == "stained")
    size = normalisation.KNEE * statistics.signal.abs().clamp(max=1e6)
    arcsinh = statistics.signal.sign() * (size + (size.square() + 1).sqrt()).log()
    return (normalisation.BACKGROUND_VALUE + arcsinh / normalisation.SPAN).clamp(0.0, 1.0)
