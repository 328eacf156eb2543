"""Removal of a built-in model's detections that the pixels rule out: noise, vignetting, dark holes and debris.

Normalisation amplifies the noise and the JPEG blocks of an empty field to full contrast, compresses the contrast of
debris, and keeps both polarities, so the network cannot distinguish these from objects.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from cpn.measurement.objects import Objects
from cpn.ops.diameters import compute_contour_areas
from cpn.ops.windows import Window
from cpn.prediction.detectors.interface import LoadedModel
from cpn.transforms.intensity_statistics import MAX_UNIFORM_SIZE, compute_weighted_quantile
from cpn.transforms.normalisation import DEBRIS_CONTRAST_RATIO, NormalisedPlane

type ObjectFilter = Callable[[Objects], Objects]

#: Pixels are sampled on copies of a contour, scaled about its centre by these factors. The last lies outside.
_SAMPLE_RADII = np.array([0.25, 0.5, 0.75, 1.0, 1.5])
_SAMPLES_PER_CONTOUR = 16
#: Compression artifacts have a root mean square of up to this many levels in an 8-bit image, and of up to this fraction
#: of the background in a photograph.
_MAX_ARTIFACT_LEVELS, _MAX_ARTIFACT_FRACTION = 4.0, 0.025
#: The step between flat JPEG blocks at quality 5, in grey levels. Larger steps belong to drawn objects.
_MAX_JPEG_STEP = 20
#: The artifacts between such blocks have a root mean square of up to this many steps.
_BLOCK_AMPLITUDE_RATIO = 1.5
#: Artifacts are not amplified in a plane whose contrast is this many times their amplitude.
_MIN_CONTRAST_RATIO = 4.0
#: Faint objects, and those in a plane of noise, are kept if their tile has this many objects, with this median score.
_MIN_CONFIDENT_COUNT, _MIN_CONFIDENT_SCORE = 3, 0.78
#: Crowded tissue can have the statistics of noise, but this many of its objects have a higher median score than this.
_MIN_CROWDED_COUNT, _MAX_NOISE_SCORE = 12, 0.7
#: An object that spans this fraction of both sides of the image is vignetting, except in a small crop of one cell.
_MIN_VIGNETTE_FRACTION = 0.85
#: So is one that spans this fraction, if it is fainter than the variation of the background.
_MIN_SHADING_FRACTION = 0.5
#: A stain is fluorescent if its amplitude above the background is this many times that below, or if most
#: objects are bright.
_MIN_AMPLITUDE_RATIO = 1.5
#: Debris has less than this fraction of a typical object's area. It also has `DEBRIS_CONTRAST_RATIO` times its
#: amplitude, which anaphase chromosomes do not reach, or it is opaque: it transmits this fraction of its light.
_MAX_DEBRIS_AREA_FRACTION, _MAX_DEBRIS_TRANSMITTANCE = 0.4, 0.3
#: Objects count as typical only from this mean score, so that haze does not turn real objects into debris.
_MIN_TYPICAL_SCORE = 0.65


def _get_artifact_amplitude(plane: NormalisedPlane) -> float:
    """Return the amplitude of compression artifacts in image units, or 0 if the plane's objects far exceed it."""
    intensity = plane.intensity
    amplitude = _MAX_ARTIFACT_LEVELS if plane.image.dtype == np.uint8 else 0.0
    if plane.is_photograph:
        amplitude = max(amplitude, _MAX_ARTIFACT_FRACTION * float(np.median(intensity.background)))
    return amplitude if intensity.contrast.max() < _MIN_CONTRAST_RATIO * amplitude else 0.0


def _get_jpeg_step(plane: NormalisedPlane) -> int:
    return plane.jpeg_step if plane.jpeg_step <= _MAX_JPEG_STEP else 0


def may_be_empty(plane: NormalisedPlane) -> bool:
    """Return whether all structure in `plane` may be noise or compression artifacts."""
    return _get_artifact_amplitude(plane) > 0 or bool(np.isinf(plane.noise_amplitude).all())


def _sample_signal(plane: NormalisedPlane, contours: np.ndarray) -> np.ndarray:
    """Return N x radii x points x C differences from the background, in image units, around N x S x 2 `contours`."""
    centres = contours.mean(1)[:, None, None]
    offsets = contours[:, None, :: max(contours.shape[1] // _SAMPLES_PER_CONTOUR, 1)] - centres
    height, width = plane.image.size
    points = np.rint(centres + _SAMPLE_RADII[:, None, None] * offsets).astype(int)
    x, y = points[..., 0].clip(0, width - 1), points[..., 1].clip(0, height - 1)
    window = Window(int(y.min()), int(x.min()), int(y.max()) + 1, int(x.max()) + 1)
    return plane.read_differences(window)[y - window.top, x - window.left]


def _find_vignetting(plane: NormalisedPlane, objects: Objects, amplitudes: np.ndarray) -> np.ndarray:
    """Return which objects are the bright centre of the field of view."""
    fractions = ((objects.boxes[:, 2:] - objects.boxes[:, :2]) / plane.image.size[::-1]).min(1)
    # The background model omits a gradient that JPEG has turned into steps.
    variation = max(np.ptp(plane.intensity.background, (1, 2)).max(), _MIN_CONTRAST_RATIO * _get_jpeg_step(plane))
    is_shading = (fractions >= _MIN_SHADING_FRACTION) & (amplitudes < variation)
    may_be_crop = min(plane.image.size) <= MAX_UNIFORM_SIZE and not plane.is_photograph and not may_be_empty(plane)
    return np.asarray(is_shading | ((fractions >= _MIN_VIGNETTE_FRACTION) & (not may_be_crop)))


def _find_noise(plane: NormalisedPlane, scores: np.ndarray, signal: np.ndarray, amplitudes: np.ndarray) -> np.ndarray:
    """Return which objects are noise or compression artifacts."""
    is_confident = len(scores) >= _MIN_CONFIDENT_COUNT and np.median(scores) >= _MIN_CONFIDENT_SCORE
    block_amplitude = _BLOCK_AMPLITUDE_RATIO * _get_jpeg_step(plane)
    artifact_amplitude = max(block_amplitude, 0 if is_confident else _get_artifact_amplitude(plane))
    is_noise = amplitudes < artifact_amplitude
    if is_noise.mean() > 0.5:  # the tile shows artifacts, and its other objects are the strongest of them
        is_noise = amplitudes < 2 * artifact_amplitude
    if not is_confident and (len(scores) < _MIN_CROWDED_COUNT or np.median(scores) < _MAX_NOISE_SCORE):
        is_noise |= (np.sqrt((signal[:, :-1] ** 2).mean((1, 2))) < plane.noise_amplitude).all(1)
    return is_noise


def _find_dark_holes(plane: NormalisedPlane, signal: np.ndarray, local_signal: np.ndarray) -> np.ndarray:
    """Return which objects are darker than the background and than their surroundings, if the plane is fluorescent."""
    levels, local_levels = (values[:, :3].mean((1, 2, 3)) for values in (signal, local_signal))
    is_dark, is_bright = (levels < 0) & (local_levels < 0), (levels > 0) & (local_levels > 0)
    is_fluorescent = (
        plane.intensity.amplitude_above.max() > _MIN_AMPLITUDE_RATIO * plane.intensity.amplitude_below.max()
        or int(is_bright.sum()) >= max(int(is_dark.sum()), _MIN_CONFIDENT_COUNT)
    )
    return np.asarray(is_dark & (is_fluorescent and not plane.is_photograph))


def _find_debris(plane: NormalisedPlane, objects: Objects, signal: np.ndarray) -> np.ndarray:
    """Return which objects are both far smaller than the typical one, and far brighter or opaque."""
    areas = compute_contour_areas(objects.contours)
    is_small = areas < _MAX_DEBRIS_AREA_FRACTION * compute_weighted_quantile(areas, areas)
    if not is_small.any() or np.average(objects.scores[~is_small], weights=areas[~is_small]) < _MIN_TYPICAL_SCORE:
        return np.zeros(len(objects), bool)
    amplitudes = (abs(signal[:, :-1]).mean(2).max(1) / plane.intensity.contrast).max(1)
    is_bright = amplitudes > DEBRIS_CONTRAST_RATIO * max(np.median(amplitudes[~is_small]), 0.5)
    background = np.median(plane.intensity.background, (1, 2))
    centre_signal = signal[:, 0].mean(1)
    transmitted_light = (background + centre_signal).max(1)
    is_opaque = transmitted_light < _MAX_DEBRIS_TRANSMITTANCE * np.median(transmitted_light[~is_small])
    return is_small & (is_bright | (is_opaque & (centre_signal < -background / 2).all(1)))


def _remove_false_objects(plane: NormalisedPlane, finds_nuclei: bool, objects: Objects) -> Objects:
    if not len(objects):
        return objects
    signal = _sample_signal(plane, objects.contours)
    local_signal = signal[:, :-1] - np.median(signal[:, -1:], 2, keepdims=True)
    amplitudes = np.sqrt((local_signal**2).mean((1, 2))).max(1)
    is_false = _find_vignetting(plane, objects, amplitudes) | _find_noise(plane, objects.scores, signal, amplitudes)
    if finds_nuclei:  # whole cells can be dark, for example between stained membranes
        is_false |= _find_dark_holes(plane, signal, local_signal)
    return objects[~(is_false | _find_debris(plane, objects, signal))]


def create_object_filter(model: LoadedModel, plane: NormalisedPlane) -> ObjectFilter | None:
    """Return a function that removes the false objects of one tile of `plane`, or None unless `model` is built in.

    Other models may have been trained to find faint, dark or small objects.
    """
    finds_nuclei = model.metadata.channel_roles == ["nuclei"]
    return partial(_remove_false_objects, plane, finds_nuclei) if model.is_built_in else None
