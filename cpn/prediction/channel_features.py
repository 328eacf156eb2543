"""Scoring of the channels of a fluorescence image by the nuclei that the built-in nucleus model finds in them."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from cpn.config.keys import ReadOptions
from cpn.io.images.stack import Image, wrap_image_array
from cpn.models.locate import BUILT_IN_DIRECTORY
from cpn.ops.diameters import compute_contour_areas, compute_scale
from cpn.ops.windows import Window
from cpn.prediction.detectors.interface import LoadedModel
from cpn.prediction.detectors.loading import load_model
from cpn.prediction.inference import detect_array_objects
from cpn.prediction.nuclear_shape import has_nuclear_shapes
from cpn.prediction.outline_scores import compute_outline_scores
from cpn.prediction.scale import MIN_CONFIDENCE, estimate_diameter, find_high_contrast_centres, make_centred_window
from cpn.transforms.intensity_statistics import IntensityStatistics
from cpn.transforms.normalisation import BACKGROUND_VALUE, NormalisedPlane, compress_signal
from cpn.transforms.stains import ChannelFeatures, find_channels_for_role

#: Side length of the crop that is analysed, in pixels, and the maximum number of crops in which markers are scored.
_CROP_SIZE, _MAX_CROP_COUNT = 512, 4
#: Two channels are first compared in a crop of this side length, in pixels.
_SMALL_CROP_SIZE = 256
#: That is conclusive with this many nuclei, if their channel and the other have nuclear scores beyond these limits.
_MIN_CONCLUSIVE_COUNT, _MIN_CONCLUSIVE_SCORE, _MAX_RUNNER_UP_SCORE = 8, 0.7, 0.3
#: Only this many channels of a panel are searched at all scales. Views of this size, at these scales, rank them.
_SHORTLIST_LENGTH, _SHORTLIST_VIEW_SIZE, _SHORTLIST_SCALES = 6, 192, (1.25, 0.4)
#: The evidence of nuclei is halved at this ratio of contrast to noise, so that a stain outranks its bleed-through.
_PRIOR_SNR = 2.0
#: Below this ratio of contrast to noise, a marker adds more noise than signal to a group.
_MIN_MARKER_SNR = 10.0
#: Normalised values this far from the background, a quarter of the contrast, are foreground.
_MIN_FOREGROUND_OFFSET = 0.09
#: Minimum nuclear score at which the shapes of the objects are examined.
_MIN_SHAPE_SCORE = 0.97
#: A single channel is not searched for nuclei if its dark structures exceed this fraction of its bright ones.
_MAX_DARK_RATIO = 0.4
#: The nucleus model's mean scores for structures that are no nuclei, and for clear nuclei.
_LOW_SCORE, _HIGH_SCORE = 0.6, 0.78
#: A channel's objects lie inside another's if this fraction of their area does.
_MIN_CONTAINMENT = 0.7
#: Range of the area fraction that a nucleus occupies in its cell. Smaller objects are foci or nucleoli, unless their
#: containers are colonies: fewer than this many, or less similar to nuclei by this margin.
_MIN_NUCLEUS_FRACTION, _MAX_NUCLEUS_FRACTION, _MIN_CONTAINER_COUNT, _QUALITY_MARGIN = 0.06, 0.7, 4, 0.1
#: Objects below this area, in pixels, are foci in any container.
_MIN_NUCLEUS_AREA = 50
#: Objects are cells or colonies if this fraction of them contains another channel's smaller objects.
_MIN_NUCLEATED_FRACTION = 0.5
#: A marker labels less than this fraction of the nuclear area, in a channel whose objects have at least this quality.
_MAX_MARKER_FRACTION, _MIN_CONTAINER_QUALITY = 0.85, 0.3
#: Lowers the evidence of whole cells, foci and markers.
_NESTING_PENALTY = 0.05
#: A channel with fewer objects than this counts proportionally less, since they may be debris.
_MAX_DEBRIS_COUNT = 3


class _ChannelObjects(NamedTuple):
    """The objects that the nucleus model finds in one channel, without dark ones."""

    #: H x W ids.
    labels: np.ndarray
    object_count: int
    #: Median object area, in pixels.
    area: float
    #: Similarity of the objects to nuclei, from 0 to 1.
    quality: float


@cache
def _load_nucleus_model() -> LoadedModel:
    return load_model(BUILT_IN_DIRECTORY / "nuclei2.onnx")


def _find_bright_objects(labels: np.ndarray, values: np.ndarray, object_count: int) -> np.ndarray:
    """Return a mask of the objects that are brighter than their border, unlike holes in cytoplasm or membranes."""
    ids, kernel = labels.astype(np.float32), np.ones((5, 5), np.uint8)
    dilated = cv2.dilate(ids, kernel)
    border_labels = (dilated * (dilated != cv2.erode(ids, kernel))).astype(np.int32)
    object_means, border_means = (
        np.bincount(indices, values.ravel(), object_count + 1) / np.bincount(indices, None, object_count + 1).clip(1)
        for indices in (labels.ravel(), border_labels.ravel())
    )
    return np.greater(object_means, border_means)[1:]


def _create_empty_objects(size: tuple[int, ...]) -> _ChannelObjects:
    return _ChannelObjects(np.zeros(size, np.int32), 0, 0.0, 0.0)


def _detect_nuclei(pixels: np.ndarray, scale: float | None = None) -> _ChannelObjects:
    """Detect nuclei in H x W x 1 normalised `pixels`, at `scale` or by default at the scale of their size."""
    model, size = _load_nucleus_model(), (pixels.shape[0], pixels.shape[1])
    assert model.metadata.diameter is not None
    if scale is None:
        estimate = estimate_diameter(model, lambda window: pixels[window.slices], size, 1.0)
        if estimate.confidence <= MIN_CONFIDENCE:
            return _create_empty_objects(size)
        scale = compute_scale(estimate.diameter, model.metadata.diameter, 1.0)
    objects = detect_array_objects(model, pixels, scale)
    labels = objects.render_labels(Window.from_size(size))
    is_bright = _find_bright_objects(labels, pixels[..., 0], len(objects))
    if not is_bright.any():
        return _create_empty_objects(size)
    areas, scores = compute_contour_areas(objects.contours[is_bright]), objects.scores[is_bright]
    quality = np.clip((np.average(scores, weights=areas) - _LOW_SCORE) / (_HIGH_SCORE - _LOW_SCORE), 0, 1)
    return _ChannelObjects(labels * np.append(False, is_bright)[labels], len(areas), float(np.median(areas)), quality)


def _shortlist_channels(pixels: np.ndarray, indices: list[int]) -> list[int]:
    """Return those `indices` of H x W x C `pixels` in which two small views show the most nuclei."""
    if len(indices) <= _SHORTLIST_LENGTH:
        return indices
    size = pixels.shape[0], pixels.shape[1]
    evidence = dict.fromkeys(indices, 0.0)
    for scale in _SHORTLIST_SCALES:
        side_length = round(_SHORTLIST_VIEW_SIZE / scale)
        x, y = find_high_contrast_centres(lambda window: pixels[window.slices].mean(2)[..., None], size, side_length)[0]
        view = pixels[make_centred_window(x, y, side_length, size).slices]
        for index in indices:
            objects = _detect_nuclei(view[..., [index]], scale)
            # The diameter as a weight favours neither many foci nor a few large cells.
            evidence[index] += objects.quality**2 * objects.object_count * math.sqrt(objects.area) / view[..., 0].size
    return sorted(indices, key=lambda index: -evidence[index])[:_SHORTLIST_LENGTH]


def _is_cell_stain(outer: _ChannelObjects, inner: _ChannelObjects) -> bool:
    """Return whether the objects of `outer`, which contain those of `inner`, are cells or colonies around nuclei."""
    are_foci = inner.area < _MIN_NUCLEUS_FRACTION * outer.area and (
        inner.area < _MIN_NUCLEUS_AREA
        or (outer.object_count >= _MIN_CONTAINER_COUNT and outer.quality > inner.quality - _QUALITY_MARGIN)
    )
    nucleated_count = np.count_nonzero(np.unique(outer.labels[inner.labels > 0]))
    return bool(
        not are_foci
        and inner.area < _MAX_NUCLEUS_FRACTION * outer.area
        and 2 * inner.quality >= outer.quality
        and nucleated_count >= _MIN_NUCLEATED_FRACTION * outer.object_count
    )


def _find_nesting_penalties(channels: list[_ChannelObjects]) -> np.ndarray:
    """Return a factor per channel that is low for cells, which contain nuclei, and for foci and markers in nuclei."""
    penalties = np.ones(len(channels))
    occupied = [(index, channel) for index, channel in enumerate(channels) if channel.object_count]
    for (inner_index, inner), (outer_index, outer) in itertools.permutations(occupied, 2):
        outer_ids = outer.labels[inner.labels > 0]
        is_contained = np.count_nonzero(outer_ids) > _MIN_CONTAINMENT * len(outer_ids)
        inner_area = len(outer_ids) if is_contained else np.count_nonzero(outer_ids)
        if inner_area >= _MAX_MARKER_FRACTION * np.count_nonzero(outer.labels):
            continue
        # A marker of one cell type contains only some of the nuclei, but each of them whole, unlike a chance overlap.
        touched_area = np.count_nonzero(np.isin(inner.labels, inner.labels[(outer.labels > 0) & (inner.labels > 0)]))
        contains_some = inner.object_count > outer.object_count and inner_area > _MIN_CONTAINMENT * touched_area
        if (is_contained or contains_some) and _is_cell_stain(outer, inner):
            penalties[outer_index] = _NESTING_PENALTY
        elif is_contained and outer.quality >= _MIN_CONTAINER_QUALITY:
            penalties[inner_index] = _NESTING_PENALTY
    return penalties


def _compute_nuclear_scores(channels: list[_ChannelObjects], signal_to_noise: np.ndarray) -> np.ndarray:
    """Score channels by the area of their nuclei, so that a marker of some nuclei scores below a stain of all."""
    qualities = np.array([channel.quality for channel in channels])
    areas = np.array([np.count_nonzero(channel.labels) for channel in channels])
    debris_factors = np.minimum([channel.object_count / _MAX_DEBRIS_COUNT for channel in channels], 1) ** 2
    noise_factors = signal_to_noise / (signal_to_noise + _PRIOR_SNR)
    evidence = qualities**2 * areas * debris_factors * noise_factors * _find_nesting_penalties(channels)
    return np.asarray(qualities[evidence.argmax()] * evidence / evidence.max() if evidence.any() else evidence)


def _normalise_crop(image: Image, window: Window) -> tuple[np.ndarray, IntensityStatistics]:
    """Return the H x W x C differences from the background in `window`, each channel in units of its own contrast."""
    planes = wrap_image_array(image.read(window), ReadOptions(axes="YXC")).planes
    # Names other than colours keep three channels from sharing one contrast.
    raw = replace(planes.raw, channel_names=tuple(map(str, range(image.channel_count))))
    plane = NormalisedPlane(Image(replace(planes, raw=raw)), list(range(image.channel_count)), "centred")
    return plane.read_signal(Window.from_size(window.size)), plane.intensity


def _keep_markers(signals: np.ndarray, intensity: IntensityStatistics) -> np.ndarray:
    """Return `signals` with 0 in the channels that must not be combined: noisy ones, and transmitted light."""
    below = intensity.amplitude_below
    is_transmitted = (2 * below > intensity.amplitude_above) & (np.median(intensity.background, (1, 2)) > 2 * below)
    return np.asarray(signals * ((intensity.contrast > _MIN_MARKER_SNR * intensity.noise) & ~is_transmitted))


def _iter_marker_views(
    image: Image, windows: list[Window], nuclear_index: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the markers and the labels of the nuclei in each of `windows`."""
    for window in windows:
        signals, intensity = _normalise_crop(image, window)
        yield _keep_markers(signals, intensity), _detect_nuclei(compress_signal(signals[..., [nuclear_index]])).labels


def _find_crops(image: Image, side_length: int) -> list[Window]:
    """Return square windows of `image` by descending contrast."""
    centres = find_high_contrast_centres(lambda window: np.nan_to_num(image.read(window)), image.size, side_length)
    return [make_centred_window(x, y, side_length, image.size) for x, y in centres]


def _compute_coverages(pixels: np.ndarray, intensity: IntensityStatistics) -> np.ndarray:
    """Return the foreground fraction of each channel of H x W x C normalised `pixels`."""
    is_foreground = abs(pixels - BACKGROUND_VALUE) > _MIN_FOREGROUND_OFFSET
    return np.asarray(is_foreground.mean((0, 1)) * (intensity.occupancy > 0))


def _compare_channel_pair(image: Image) -> list[ChannelFeatures] | None:
    """Return the features of a plane's two channels in a small crop, or None unless they identify the nuclei."""
    signals, intensity = _normalise_crop(image, _find_crops(image, _SMALL_CROP_SIZE)[0])
    pixels = compress_signal(signals)
    if not (coverages := _compute_coverages(pixels, intensity)).all():
        return None
    channels = [_detect_nuclei(pixels[..., [index]]) for index in range(2)]
    scores = _compute_nuclear_scores(channels, intensity.contrast / intensity.noise)
    other_index, nuclear_index = scores.argsort()
    other, nuclei = channels[other_index], channels[nuclear_index]
    # A small crop has too few of the larger objects to distinguish nuclei with foci from cells with nuclei.
    has_foci = 0 < min(nuclei.area, other.area) < _MIN_NUCLEUS_FRACTION * max(nuclei.area, other.area)
    is_conclusive = (
        nuclei.object_count >= _MIN_CONCLUSIVE_COUNT
        and scores[nuclear_index] >= _MIN_CONCLUSIVE_SCORE
        and scores[other_index] <= _MAX_RUNNER_UP_SCORE
        and coverages[nuclear_index] < coverages[other_index]  # otherwise they may be round cells
        and not has_foci
    )
    return list(map(ChannelFeatures, scores.tolist(), coverages.tolist())) if is_conclusive else None


def compute_channel_features(image: Image) -> list[ChannelFeatures]:
    """Compute the features of each channel of a plane from a few crops, so that a slide takes little longer."""
    if image.channel_count == 2 and max(image.size) > _SMALL_CROP_SIZE and (features := _compare_channel_pair(image)):
        return features
    windows = _find_crops(image, _CROP_SIZE)
    signals, intensity = _normalise_crop(image, windows[0])
    pixels, has_signal = compress_signal(signals), intensity.occupancy > 0
    if image.channel_count == 1 and intensity.amplitude_below[0] > _MAX_DARK_RATIO * intensity.amplitude_above[0]:
        return [ChannelFeatures(0.0, 0.0)]
    named_indices = find_channels_for_role("nuclei", image.channel_names or ())[:_SHORTLIST_LENGTH]
    candidates = [*_shortlist_channels(pixels, np.flatnonzero(has_signal).tolist()), *named_indices]
    no_objects = _create_empty_objects(windows[0].size)
    channels = [
        _detect_nuclei(pixels[..., [index]]) if index in candidates and has_signal[index] else no_objects
        for index in range(image.channel_count)
    ]
    nuclear_scores = _compute_nuclear_scores(channels, intensity.contrast / intensity.noise)
    coverages = _compute_coverages(pixels, intensity)
    outline_scores = np.zeros(image.channel_count)
    if nuclear_scores.any() and image.channel_count > 2:
        nuclear_index = int(nuclear_scores.argmax())
        # Cell types occupy different parts of a tissue.
        crop_count = min(math.prod(image.size) // _CROP_SIZE**2, _MAX_CROP_COUNT)
        other_windows = windows[1 :: max(len(windows) // (2 * _MAX_CROP_COUNT), 1)][: max(crop_count - 1, 0)]
        first_view = _keep_markers(signals, intensity), channels[nuclear_index].labels
        outline_scores = compute_outline_scores([first_view, *_iter_marker_views(image, other_windows, nuclear_index)])
    shape_scores = [
        score > _MIN_SHAPE_SCORE and has_nuclear_shapes(signals[..., index].copy(), channels[index].labels)
        for index, score in enumerate(nuclear_scores)
    ]
    columns = nuclear_scores, coverages, outline_scores, shape_scores
    return [ChannelFeatures(*values) for values in np.stack(columns, 1).tolist()]
