"""Estimation of the object diameter, and from it the scale at which the network receives an image or an experiment.

A size head predicts the object diameter in a view, and does so most precisely when the objects have the training size.
The view is therefore rescaled to the predicted diameter and evaluated again. If that is inconclusive, the procedure is
repeated from a coarser view, because the head cannot recognise objects that fill a view, and then from a finer one. A
model without a size head finds small objects in any texture, so it compares all starting views first, and rescales only
the most confident one.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from cpn.measurement.objects import Objects
from cpn.measurement.options import Options
from cpn.measurement.preprocessing import ScaleSelection
from cpn.ops.diameters import (
    SIZE_BINS,
    compute_contour_areas,
    compute_diameters,
    compute_scale,
    compute_weighted_median,
)
from cpn.ops.windows import Window
from cpn.prediction.detectors.interface import Detection, LoadedModel
from cpn.prediction.inference import detect_array_objects, detect_in_array
from cpn.prediction.tiling import WindowReader
from cpn.utils.errors import InputError
from cpn.utils.image_warnings import WarningCode

#: Side length of a view at the network's scale, and the maximum side length that is read for it, in pixels.
_ESTIMATION_VIEW_SIZE, _MAX_ESTIMATION_READ_SIZE = 256, 2048
#: Scales of the coarser starting views, relative to the initial scale, with a size head and without one.
_COARSE_FACTOR, _COARSE_FACTORS_WITHOUT_HEAD = 0.25, (0.4, 0.16)
#: Scale of the last starting view, in which crowded small objects separate.
_FINE_FACTOR = 2.0
#: A view is rescaled at most this often, until the scale changes by less than this factor.
_MAX_REFINEMENTS, _SCALE_TOLERANCE = 2, 1.25
#: If the objects are large, smaller ones are searched in at most this many further views.
_MAX_FURTHER_VIEWS = 6
#: The score threshold of estimates. All scores are low at a wrong scale, and the user's threshold must have no effect.
ESTIMATION_SCORE = 0.5
#: Estimates at or below this confidence are discarded.
MIN_CONFIDENCE = 0.55
#: An estimate from this many objects rules out coarser views, in which a cell, gland or colony can pass for one object.
_MIN_OBJECT_COUNT = 12
#: It also needs a size head's spread of at most this many octaves, or this confidence.
_MAX_SPREAD, _HIGH_CONFIDENCE = 0.65, 0.7
#: Without a size head, coarser views are also skipped if objects of the training size exceed this confidence.
_EARLY_EXIT_CONFIDENCE = 0.8
#: Without a size head, a scale within this factor of an evaluated one is not evaluated.
_SCALE_TOLERANCE_WITHOUT_HEAD = 1.18
#: Confidence is halved if the objects cover only this fraction of the view, so that one tiny object cannot dominate.
_PRIOR_AREA_FRACTION = 0.001
#: The rank that an estimate loses per octave of spread.
_SPREAD_PENALTY = 0.15
#: Lowers the rank of views with few objects: a model with a size head can detect haze or debris as one large object.
_PRIOR_OBJECT_COUNT = 0.25
#: An image leaves the scale of its experiment if its diameter differs by more than this factor, and that scale finds
#: less than this fraction of its object area.
_MAX_SHARED_RATIO, _MIN_SHARED_COVERAGE = 2.0, 0.5

_MIN_SCALE, _MAX_SCALE = 1 / 16, 16.0
#: Diameters that differ by more than this factor belong to different object types.
MAX_DIAMETER_RATIO = 1.6
#: Side length of the view that tests a diameter, at the network's scale, and the maximum side length read for it.
_SUPPORT_VIEW_SIZE, _MAX_SUPPORT_READ_SIZE = 384, 2048
#: A model with a size head also segments colonies and haze, so a coarse scale from so few objects is unreliable.
_MAX_UNRELIABLE_COUNT = 2
_FEW_OBJECTS_WARNING = WarningCode.SCALE_UNCLEAR.create_warning(cause="it rests on one or two large objects")
_TWO_SIZES_WARNING = WarningCode.SCALE_UNCLEAR.create_warning(cause="a part of it shows far larger objects")


#: The (x, y) centres of views.
type Centres = tuple[tuple[int, int], ...]


class DiameterEstimate(NamedTuple):
    #: Area-weighted mean score of the objects, from 0 to 1. See `MIN_CONFIDENCE`.
    confidence: float
    #: Diameter of a typical object, in image pixels.
    diameter: float
    #: Number of objects that the estimate is based on.
    object_count: int
    #: Fraction of the view that the objects cover.
    coverage: float = 0.0
    #: Standard deviation of the size head's prediction, in octaves; `None` for a model without a size head.
    spread: float | None = None
    #: Whether another part of the image shows far larger objects.
    has_larger_objects: bool = False

    @property
    def rank(self) -> float:
        if self.spread is None:
            return self.confidence
        evidence = self.object_count / (self.object_count + _PRIOR_OBJECT_COUNT)
        return evidence * (self.confidence - _SPREAD_PENALTY * self.spread)

    @property
    def is_conclusive(self) -> bool:
        is_precise = self.spread is not None and self.spread <= _MAX_SPREAD and self.confidence > MIN_CONFIDENCE
        return self.object_count >= _MIN_OBJECT_COUNT and (is_precise or self.confidence >= _HIGH_CONFIDENCE)


#: Returns the conclusive estimate from the whole image at a scale, or None.
type WholeImageEstimator = Callable[[float], DiameterEstimate | None]


def make_centred_window(x: int, y: int, side_length: int, size: tuple[int, int]) -> Window:
    """Return a square window centred on (x, y), shifted to lie inside an image of `size`."""
    top, left = (
        max(0, min(centre - side_length // 2, length - side_length))
        for centre, length in zip((y, x), size, strict=True)
    )
    return Window(top, left, top + side_length, left + side_length).clip(size)


def find_high_contrast_centres(read: WindowReader, size: tuple[int, int], side_length: int) -> list[tuple[int, int]]:
    """Return the (x, y) centres of up to 36 grid squares, by descending contrast."""
    counts = [min(6, -(-length // side_length)) for length in size]
    rows, columns = (((np.arange(n) + 0.5) * length / n).astype(int) for n, length in zip(counts, size, strict=True))
    centres = list(itertools.product(columns.tolist(), rows.tolist()))
    centres.sort(
        key=lambda centre: (
            -read(make_centred_window(centre[0], centre[1], side_length, size))[::4, ::4].std((0, 1)).max()
        )
    )
    return centres


def _read_size_head(detections: Sequence[Detection]) -> tuple[float, float] | None:
    """Return the size head's foreground-weighted diameter at the network's scale, and its spread in octaves."""
    votes, log_diameters = np.zeros(len(SIZE_BINS)), np.log2(SIZE_BINS)
    for detection in detections:
        if detection.sizes is not None:
            foreground = (
                detection.foreground > 0.5 if detection.peaks is None else detection.peaks.pixels[..., 0] > 0
            ).astype("f")
            foreground_fractions = cv2.resize(foreground, detection.sizes.shape[:0:-1], interpolation=cv2.INTER_AREA)
            votes += (detection.sizes[1:] * foreground_fractions).sum((1, 2))
    if not votes.any():
        return None
    mean = np.average(log_diameters, weights=votes)
    return float(2**mean), math.sqrt(np.average((log_diameters - mean) ** 2, weights=votes))


def estimate_from_detections(
    objects: Objects, detections: Sequence[Detection], pixel_count: int, scale: float
) -> DiameterEstimate:
    """Return the estimate from the `objects` in `pixel_count` image pixels, and from their `detections` at `scale`."""
    if not len(objects):
        return DiameterEstimate(0.0, 0.0, 0)
    areas = compute_contour_areas(objects.contours)
    confidence = float(areas @ objects.scores / (areas.sum() + _PRIOR_AREA_FRACTION * pixel_count))
    diameter, spread = compute_weighted_median(compute_diameters(areas), compute_diameters(areas)), None
    if head := _read_size_head(detections):
        # The errors of the head and of the contours are largely independent.
        diameter, spread = math.sqrt(diameter * head[0] / scale), head[1]
    return DiameterEstimate(confidence, diameter, len(objects), float(areas.sum() / pixel_count), spread)


class _DiameterEstimator:
    """Estimates the object diameter in views of an image of `size`. `read` returns its normalised pixels."""

    def __init__(self, model: LoadedModel, read: WindowReader, size: tuple[int, int], initial_scale: float) -> None:
        assert model.metadata.diameter is not None
        self.model = model.with_thresholds(model.thresholds._replace(score=ESTIMATION_SCORE))
        self.read, self.size, self.initial_scale = read, size, initial_scale
        self.training_diameter = model.metadata.diameter
        centres = find_high_contrast_centres(read, size, self._get_side_length(initial_scale))
        view_count = min(max(size[0] * size[1] // 10**6, 1), 4)
        #: The centres of the views, one per megapixel, and as many for a second attempt elsewhere in the image.
        self.centres, self.other_centres = tuple(centres[:view_count]), tuple(centres[view_count : 2 * view_count])
        #: Centres throughout the image, at which smaller objects are searched.
        self.further_centres = centres[:: -math.ceil(len(centres) / _MAX_FURTHER_VIEWS)]
        self.has_size_head = False
        self._estimates: dict[tuple[float, Centres], DiameterEstimate] = {}

    @staticmethod
    def _get_side_length(scale: float) -> int:
        return min(round(_ESTIMATION_VIEW_SIZE / scale), _MAX_ESTIMATION_READ_SIZE)

    def evaluate_views(self, scale: float, centres: Centres | None = None) -> DiameterEstimate:
        """Return the cached estimate from a view around each of `centres`, rescaled by `scale`."""
        if (key := (scale, centres or self.centres)) not in self._estimates:
            self._estimates[key] = self._run_network(*key)
        return self._estimates[key]

    def _run_network(self, scale: float, centres: Centres) -> DiameterEstimate:
        views = [self.read(make_centred_window(x, y, self._get_side_length(scale), self.size)) for x, y in centres]
        results = [detect_in_array(self.model, view, scale) for view in views]
        objects = Objects.concatenate([view_objects for view_objects, _ in results])
        detections = [detection for _, view_detections in results for detection in view_detections]
        self.has_size_head |= any(detection.sizes is not None for detection in detections)
        return estimate_from_detections(objects, detections, sum(view[..., 0].size for view in views), scale)

    def _refine_estimate(self, scale: float, centres: Centres | None = None) -> DiameterEstimate:
        """Evaluate the views at `scale`, then at the scales that their estimates imply. Return the best estimate."""
        estimates = [self.evaluate_views(scale, centres)]
        while estimates[-1].object_count and len(estimates) <= _MAX_REFINEMENTS:
            next_scale = compute_scale(estimates[-1].diameter, self.training_diameter, self.initial_scale)
            if 1 / _SCALE_TOLERANCE < next_scale / scale < _SCALE_TOLERANCE:
                break
            scale = next_scale
            estimates.append(self.evaluate_views(scale, centres))
        return max(estimates, key=lambda estimate: estimate.rank)

    def _iter_estimates(self) -> Iterator[DiameterEstimate]:
        yield self._refine_estimate(self.initial_scale)
        if self.other_centres:  # the highest contrast may be that of debris
            yield self._refine_estimate(self.initial_scale, self.other_centres)
        yield self._refine_estimate(self.initial_scale * _COARSE_FACTOR)
        if (fine := self.evaluate_views(self.initial_scale * _FINE_FACTOR)).is_conclusive:  # otherwise it may be dust
            yield fine

    def _search_by_confidence(self, first: DiameterEstimate) -> DiameterEstimate:
        """Return the most confident estimate of a model without a size head. `first` is that at the initial scale."""
        estimates = {self.initial_scale: first}

        def get_best_estimate() -> DiameterEstimate:
            return max(estimates.values(), key=lambda estimate: estimate.rank)

        def get_best_scale() -> float:
            if (best := get_best_estimate()).confidence <= MIN_CONFIDENCE:
                return self.initial_scale
            return compute_scale(best.diameter, self.training_diameter, self.initial_scale)

        has_training_size = first.confidence > _EARLY_EXIT_CONFIDENCE and get_best_scale() == self.initial_scale
        if not first.is_conclusive and not has_training_size:
            scales = [self.initial_scale * factor for factor in _COARSE_FACTORS_WITHOUT_HEAD]
            estimates |= {scale: self.evaluate_views(scale) for scale in scales}
        for _ in range(_MAX_REFINEMENTS):
            scale = get_best_scale()
            if all(max(scale / other, other / scale) >= _SCALE_TOLERANCE_WITHOUT_HEAD for other in estimates):
                estimates[scale] = self.evaluate_views(scale)
        return get_best_estimate()

    def estimate_diameter(self) -> DiameterEstimate:
        """Return the best estimate, unless that is of large objects and another view shows many small ones.

        Thus a large, distant structure with high contrast does not change the scale of the other objects.
        """
        best = self._search_scales()
        if best.diameter * self.initial_scale <= MAX_DIAMETER_RATIO * self.training_diameter:
            return best
        others = (self.evaluate_views(self.initial_scale, (centre,)) for centre in self.further_centres)
        reliable = [other for other in others if other.is_conclusive and other.confidence >= _HIGH_CONFIDENCE]
        smallest = min(reliable, key=lambda other: other.diameter, default=best)
        if smallest.diameter * _MAX_SHARED_RATIO >= best.diameter:
            return best
        return smallest._replace(has_larger_objects=best.confidence >= _HIGH_CONFIDENCE)

    def _search_scales(self) -> DiameterEstimate:
        """Return the estimate with the highest rank, up to the first conclusive one."""
        first = self.evaluate_views(self.initial_scale)
        if not self.has_size_head:
            return self._search_by_confidence(first)
        estimates = []
        for estimate in self._iter_estimates():
            estimates.append(estimate)
            if estimate.is_conclusive:
                break
        return max(estimates, key=lambda estimate: estimate.rank)


def estimate_diameter(
    model: LoadedModel, read: WindowReader, size: tuple[int, int], initial_scale: float
) -> DiameterEstimate:
    """Estimate the object diameter in an image of `size`, starting from `initial_scale`.

    `read` returns the image's normalised pixels. The model's metadata must contain its training diameter.
    """
    return _DiameterEstimator(model, read, size, initial_scale).estimate_diameter()


def get_default_scale(models: Sequence[LoadedModel], options: Options) -> float:
    """Return the image-independent scale. Raise `InputError` if `models` are incompatible with `options`."""
    scales = [model.metadata.rescale for model in models]
    if max(scales) > 1.3 * min(scales):
        raise InputError(f'These models have the "rescale" values {scales}. An ensemble needs similar ones.')
    training_diameter = models[0].metadata.diameter
    if (options.diameter is not None or options.has_fixed_diameter) and training_diameter is None:
        raise InputError(
            "This model does not store the diameter of its training objects, which --diameter requires. "
            "Use --scale: the diameter in its training images divided by that in yours."
        )
    if training_diameter is None or options.diameter is None or options.diameter == "auto":
        return (options.scale or 1) * statistics.median(scales)
    if not _MIN_SCALE <= training_diameter / options.diameter <= _MAX_SCALE:
        raise InputError(
            f"--diameter of {options.diameter:.4g} pixels: this model supports {training_diameter / _MAX_SCALE:.3g} to "
            f"{training_diameter / _MIN_SCALE:.0f} pixels. For larger objects, read a coarser --level."
        )
    return (options.scale or 1) * training_diameter / options.diameter


def should_estimate_scale(model: LoadedModel, options: Options) -> bool:
    """Return whether the scale is estimated from the size of the detected objects."""
    by_default = model.metadata.auto_diameter and not options.has_fixed_diameter and options.scale is None
    return model.metadata.diameter is not None and (by_default or options.diameter == "auto")


def get_initial_scale(
    models: Sequence[LoadedModel], options: Options, pixel_size: tuple[float, float] | None
) -> ScaleSelection:
    """Return the scale from the user's diameter or scale, else the model's `rescale`.

    `rescale` is corrected by the ratio of the pixel sizes if both the image and the model have one.
    """
    scale, training_pixel_size = get_default_scale(models, options), models[0].metadata.pixel_size
    if options.has_fixed_diameter:
        return ScaleSelection(scale, "diameter")
    if options.scale is not None:
        return ScaleSelection(scale, "given")
    if pixel_size is not None and training_pixel_size is not None:
        ratio = math.sqrt(math.prod(pixel_size)) / training_pixel_size
        if abs(ratio - 1) > 0.1 and _MIN_SCALE <= scale * ratio <= _MAX_SCALE:
            return ScaleSelection(scale * ratio, "pixel size")
    return ScaleSelection(scale, "model")


def try_estimate_diameter(
    model: LoadedModel, options: Options, read: WindowReader, size: tuple[int, int], initial_scale: ScaleSelection
) -> DiameterEstimate | None:
    """Estimate the object diameter in an image. Return None if the confidence is at most `MIN_CONFIDENCE`."""
    diameter_estimate = estimate_diameter(model, read, size, initial_scale.factor / (options.scale or 1))
    return diameter_estimate if diameter_estimate.confidence > MIN_CONFIDENCE else None


def compute_scale_factor(model: LoadedModel, options: Options, diameter: float, initial_scale: ScaleSelection) -> float:
    """Return the scale factor for an estimated `diameter`, or that of `initial_scale` if it is near the
    model's size.
    """
    assert model.metadata.diameter is not None
    user_scale = options.scale or 1
    return user_scale * compute_scale(diameter, model.metadata.diameter, initial_scale.factor / user_scale)


def select_scale(
    models: Sequence[LoadedModel],
    options: Options,
    read: WindowReader,
    size: tuple[int, int],
    pixel_size: tuple[float, float] | None = None,
    estimate_whole_image: WholeImageEstimator | None = None,
) -> ScaleSelection:
    """Select the scale for a single image. `read` returns its normalised pixels.

    No view is evaluated if `estimate_whole_image` confirms the initial scale.
    """
    initial_scale = get_initial_scale(models, options, pixel_size)
    if not should_estimate_scale(models[0], options):
        return initial_scale
    whole = estimate_whole_image(initial_scale.factor / (options.scale or 1)) if estimate_whole_image else None
    if whole and compute_scale_factor(models[0], options, whole.diameter, initial_scale) == initial_scale.factor:
        return ScaleSelection(initial_scale.factor, "image")
    if diameter_estimate := try_estimate_diameter(models[0], options, read, size, initial_scale):
        factor = compute_scale_factor(models[0], options, diameter_estimate.diameter, initial_scale)
        may_be_colonies = (
            diameter_estimate.spread is not None
            and diameter_estimate.object_count <= _MAX_UNRELIABLE_COUNT
            and factor * MAX_DIAMETER_RATIO < initial_scale.factor
        )
        warning = _TWO_SIZES_WARNING if diameter_estimate.has_larger_objects else None
        return ScaleSelection(factor, "image", _FEW_OBJECTS_WARNING if may_be_colonies else warning)
    return initial_scale


def check_shared_scale(
    models: Sequence[LoadedModel],
    options: Options,
    read: WindowReader,
    size: tuple[int, int],
    pixel_size: tuple[float, float] | None,
    shared: ScaleSelection,
    estimate_whole_image: WholeImageEstimator | None = None,
) -> ScaleSelection:
    """Return the `shared` scale of an experiment, or the image's own scale if `shared` would lose its objects."""
    initial_scale, user_scale = get_initial_scale(models, options, pixel_size), options.scale or 1

    def matches_shared_scale(estimate: DiameterEstimate) -> bool:
        factor = compute_scale_factor(models[0], options, estimate.diameter, initial_scale)
        return 1 / _MAX_SHARED_RATIO < factor / shared.factor < _MAX_SHARED_RATIO

    whole = estimate_whole_image(shared.factor / user_scale) if estimate_whole_image else None
    if whole is not None and matches_shared_scale(whole):
        return shared
    estimator = _DiameterEstimator(models[0], read, size, initial_scale.factor / user_scale)
    at_shared_scale = estimator.evaluate_views(shared.factor / user_scale)
    if at_shared_scale.is_conclusive and matches_shared_scale(at_shared_scale):
        return shared
    own = estimator.estimate_diameter()
    if (
        own.confidence < _HIGH_CONFIDENCE
        or own.object_count <= _MAX_UNRELIABLE_COUNT
        or matches_shared_scale(own)
        or at_shared_scale.coverage >= _MIN_SHARED_COVERAGE * own.coverage
    ):
        return shared
    return ScaleSelection(compute_scale_factor(models[0], options, own.diameter, initial_scale), "image")


def cluster_diameters(estimates: Sequence[DiameterEstimate]) -> list[list[float]]:
    """Sort the estimated diameters, and split them wherever consecutive ones differ by over `MAX_DIAMETER_RATIO`."""
    groups: list[list[float]] = []
    for diameter in sorted(item.diameter for item in estimates):
        if not groups or diameter > MAX_DIAMETER_RATIO * groups[-1][-1]:
            groups.append([])
        groups[-1].append(diameter)
    return groups


def compute_diameter_support(model: LoadedModel, read: WindowReader, size: tuple[int, int], diameter: float) -> float:
    """Return the area-weighted score, from 0 to 1, of objects of about `diameter` in the centre of an image."""
    assert model.metadata.diameter is not None
    scale = compute_scale(diameter, model.metadata.diameter, 1.0)
    view = read(Window.from_centre(size, min(round(_SUPPORT_VIEW_SIZE / scale), _MAX_SUPPORT_READ_SIZE)))
    objects = detect_array_objects(model.with_thresholds(model.thresholds._replace(score=0.3)), view, scale)
    areas = compute_contour_areas(objects.contours) if len(objects) else np.zeros(0)
    is_matching = abs(np.log(compute_diameters(areas) / diameter)) < math.log(MAX_DIAMETER_RATIO)
    return float((areas * objects.scores)[is_matching].sum() / areas.sum()) if is_matching.any() else 0.0
