"""Normalisation of an image's pixels to the network's input, for both training and prediction.

The `centred` method keeps the image's polarity and maps the background to 0.5. Differences from the background are
divided by the typical object contrast and then compressed, so that dim objects stay visible, bright ones are not
clipped, and an error in the contrast has little effect.

Each plane has a separate background. The planes of a z-stack share one contrast, so that out-of-focus planes stay dim.
The frames of a time-lapse also share one, except bleached frames; an empty frame stays empty.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from cpn.config.keys import ReadOptions
from cpn.config.settings import Config
from cpn.io.images.stack import Image, Stack
from cpn.ops.jit import jit
from cpn.ops.windows import LARGE_IMAGE_PIXELS, Window, get_sample_windows
from cpn.transforms.artifacts import ArtifactMask
from cpn.transforms.channel_groups import ChannelMixer
from cpn.transforms.channels import convert_to_grey, is_photograph, resolve_channel_indices
from cpn.transforms.contrast_stretch import IntensityStretch
from cpn.transforms.image_statistics import ImageStatistics, compute_focus, compute_saturated_fraction
from cpn.transforms.intensity_statistics import (
    NOISE_FLOOR,
    IntensityStatistics,
    compute_signal,
    compute_weighted_quantile,
    measure_intensity_statistics,
)
from cpn.transforms.noise import estimate_noise_amplitude
from cpn.transforms.validity_mask import read_overview
from cpn.utils.channel_lists import Channel, InputChannels, flatten_channels, has_group

#: The value of the background, and of a channel that an image lacks.
BACKGROUND_VALUE = 0.5
#: Differences of up to about 1 / `KNEE` contrasts stay linear, and those of 9 contrasts reach 0 or 1.
KNEE, SPAN = 3.0, 8.0

#: A frame is bleached below the first fraction of its time-lapse's contrast, and empty below the second.
_BLEACHED_CONTRAST_RATIO, _EMPTY_CONTRAST_RATIO = 0.7, 1 / 32
#: A frame whose background differs from its time-lapse's by this many contrasts had different illumination.
_MAX_BACKGROUND_SHIFT = 0.3
#: This many pixels at this many contrasts from the background indicate debris. None of 1,000 clean public fields has as
#: many.
_MIN_DEBRIS_PIXELS, DEBRIS_CONTRAST_RATIO = 30, 10
#: A photograph whose contrast exceeds this fraction of its background shows tissue, even if that resembles noise.
_MAX_GLASS_CONTRAST = 0.12


@jit(error_model="numpy")
def _compute_exp_of_arcsinh(signal: np.ndarray, result: np.ndarray) -> None:
    for i in range(len(signal)):
        size = np.float32(KNEE) * abs(signal[i])
        result[i] = size + np.sqrt(size * size + np.float32(1))


@jit(error_model="numpy")
def _scale_to_unit_range(signal: np.ndarray, arcsinh: np.ndarray) -> None:
    for i in range(len(signal)):
        offset = min(arcsinh[i] / np.float32(SPAN), np.float32(BACKGROUND_VALUE))
        arcsinh[i] = np.float32(BACKGROUND_VALUE) + (-offset if signal[i] < 0 else offset)


def compress_signal(signal: np.ndarray) -> np.ndarray:
    """Map float32 differences in units of the contrast to values from 0 to 1."""
    flat, values = signal.ravel(), np.empty(signal.size, np.float32)
    _compute_exp_of_arcsinh(flat, values)
    np.log(values, out=values)  # vectorised, unlike NumPy's arcsinh and numba's log
    _scale_to_unit_range(flat, values)
    return values.reshape(signal.shape)


def get_read_options(config: Config) -> ReadOptions:
    return ReadOptions(**{key: getattr(config, key) for key in ReadOptions.model_fields})


@dataclass(frozen=True)
class QualityMetrics:
    """The polarity decision and the quality metrics from the normalisation of a plane."""

    #: Whether dark objects were made bright. None for a method that keeps the polarity.
    inverted: bool | None
    #: Whether the evidence for that polarity was weak.
    is_polarity_ambiguous: bool
    #: Whether no channel has a signal above the noise.
    is_empty: bool
    #: Whether the first channel has no signal above the noise.
    is_first_channel_empty: bool
    #: The fraction of the valid pixels that are clipped at the maximum, in the worst channel.
    saturated_fraction: float
    #: The fraction of the pixels that are padding or NaN.
    invalid_fraction: float
    #: Whether the illumination is so uneven that every method corrects it.
    is_uneven: bool
    #: The frame's contrast as a fraction of its time-lapse's; 1 for a single image and for an empty frame.
    relative_contrast: float
    #: The ratio of fine to coarse detail, comparable between images of one type. None if the image is empty.
    focus: float | None
    #: Whether something is far brighter or darker than the typical objects.
    has_debris: bool


@dataclass(frozen=True)
class _Exposure:
    """The statistics and the stretch shared by planes that are normalised identically."""

    intensity: IntensityStatistics
    #: None for `centred`.
    stretch: IntensityStretch | None


def _pool_statistics(parts: list[IntensityStatistics]) -> IntensityStatistics:
    """Return spatially uniform statistics for several planes.

    Each channel takes them from a plane with high contrast and many objects.
    """
    contrasts, occupancy = np.array([part.contrast for part in parts]), np.array([part.occupancy for part in parts])
    selected = []
    for plane_contrasts, weights in zip(contrasts.T, occupancy.T, strict=True):
        contrast = compute_weighted_quantile(plane_contrasts, weights if weights.any() else plane_contrasts > 0, 0.8)
        selected.append(parts[list(plane_contrasts).index(contrast)])
    names = ("contrast", "noise", "occupancy", "amplitude_below", "amplitude_above", "texture", "structure")
    pooled = {name: np.array([getattr(part, name)[c] for c, part in enumerate(selected)]) for name in names}
    background = np.array([np.median(part.background[c]) for c, part in enumerate(selected)])[:, None, None]
    return IntensityStatistics(background=background, gain=np.ones_like(background), rgb=parts[0].rgb, **pooled)


def _apply_shared_contrast(image_statistics: ImageStatistics, shared: IntensityStatistics) -> ImageStatistics:
    """Return `image_statistics` with the contrast of `shared`. The background is unchanged."""
    contrast = np.maximum(shared.contrast, NOISE_FLOOR * image_statistics.intensity.noise)
    return replace(image_statistics, intensity=_remove_gain(replace(image_statistics.intensity, contrast=contrast)))


def _remove_gain(intensity: IntensityStatistics) -> IntensityStatistics:
    return replace(intensity, gain=np.ones((len(intensity.contrast), 1, 1)))


def _measure_plane(image: Image, channels: list[int], method: str) -> ImageStatistics:
    """Measure a plane. For `prov`, whose percentiles exclude zeros, zero padding is not inpainted."""
    image_statistics = ImageStatistics.from_image(image, channels)
    if method != "prov":
        return image_statistics
    padding = image_statistics.artifacts.padding
    padding = replace(padding, colours=[colour for colour in padding.colours if colour.any()])
    return replace(image_statistics, artifacts=replace(image_statistics.artifacts, padding=padding))


def _sample_pixels(image: Image, image_statistics: ImageStatistics) -> np.ndarray:
    """Return rows x W x C corrected pixels of a plane for its percentiles, without masked pixels."""
    parts = []
    for window in get_sample_windows(image.size):
        pixels, invalid_mask = image_statistics.read_corrected(image, window)
        if invalid_mask is not None:
            valid, width = ~invalid_mask.all(2), pixels.shape[1]
            if (count := np.count_nonzero(valid)) >= width:
                pixels = pixels[valid][: count - count % width].reshape(-1, *pixels.shape[1:])
        parts.append(pixels)
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _iter_representative_planes(stack: Stack) -> Iterable[Image]:
    """Return the representative planes of `stack`, without those that were not acquired."""
    planes = stack.planes
    if any(plane.get_acquired_mask().any() for plane in planes.iter_sample_planes()):
        return (Image(plane) for plane in planes.iter_sample_planes() if plane.get_acquired_mask().any())
    return [stack.get_plane(*np.argwhere(planes.get_plane_channel_mask())[:1, :2].ravel())]


def _create_mixer(image: Image | Stack, inputs: Sequence[InputChannels]) -> ChannelMixer:
    """Measure each channel in `inputs` separately, in a plane or in the representative planes of a stack."""
    parts = []
    for plane in _iter_representative_planes(image) if isinstance(image, Stack) else [image]:
        pixels, missing_mask = read_overview(plane, flatten_channels(inputs))
        parts.append(measure_intensity_statistics(*ArtifactMask.from_pixels(pixels).inpaint(pixels, missing_mask)))
    return ChannelMixer.from_statistics(inputs, _pool_statistics(parts))


def _compute_stack_exposure(
    stack: Stack, method: str, plane_statistics: list[ImageStatistics], inverted: bool | None = None
) -> _Exposure:
    """Compute the exposure from the `plane_statistics` of the representative planes, loading one plane at a time."""
    intensity = _pool_statistics([image_statistics.intensity for image_statistics in plane_statistics])
    if method == "centred":
        return _Exposure(intensity, None)
    parts: list[np.ndarray] = []
    constant: list[np.ndarray] = []
    for plane, image_statistics in zip(_iter_representative_planes(stack), plane_statistics, strict=True):
        pixels = _sample_pixels(plane, _apply_shared_contrast(image_statistics, intensity))
        pixels = pixels[:: math.ceil(pixels[..., 0].size / (LARGE_IMAGE_PIXELS // len(plane_statistics)))].copy()
        (constant if (pixels == pixels[0, 0]).all((0, 1)).any() else parts).append(pixels)  # such as a dropped frame
    return _Exposure(
        intensity, IntensityStretch.from_sample(method, np.concatenate(parts or constant), intensity, inverted)
    )


@dataclass(frozen=True)
class _StackExposures:
    """The exposure of a whole stack, and that of the latest frames of a time-lapse of z-stacks."""

    stack: Stack
    stack_exposure: _Exposure
    #: The statistics of the planes in which `stack_exposure` was measured, by (t, z).
    plane_statistics: dict[tuple[int | None, int | None], ImageStatistics]
    frame_exposures: dict[int, _Exposure] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, object]:
        """Omit `plane_statistics`: the training cache pickles this with every plane, which needs only one entry."""
        return vars(self) | {"plane_statistics": {}}


@dataclass(frozen=True)
class NormalisedPlane:
    """A plane with its intensity statistics, which are computed once rather than per window."""

    image: Image
    channels: list[int]
    method: str
    _stack_exposures: _StackExposures | None = None
    #: If `image` is a grey or combined view: the plane that it shows, and the function that creates such a view.
    _source_image: Image | None = None
    _create_view: Callable[[Image], Image] | None = None

    @classmethod
    def from_image(
        cls,
        image: Image | Stack,
        method: str,
        requested_channels: Sequence[Channel | list[Channel]] | None,
        in_channels: int,
    ) -> "NormalisedPlane":
        """Create the normalised plane of an image, or the first plane of a stack; `with_plane` returns the others."""
        return cls.from_channels(
            image, method, resolve_channel_indices(image, requested_channels, in_channels), in_channels
        )

    @classmethod
    def from_channels(
        cls, image: Image | Stack, method: str, inputs: Sequence[InputChannels], in_channels: int
    ) -> "NormalisedPlane":
        """Like `from_image`, for already selected `inputs`. RGB becomes grey if `in_channels` is below 3."""
        channels = flatten_channels(inputs)
        if has_group(inputs) or (len(channels) == 3 > in_channels and image.channel_count == 3):
            create_view = _create_mixer(image, inputs).create_view if has_group(inputs) else convert_to_grey
            view = create_view(image)
            return replace(
                cls.from_channels(view, method, range(view.channel_count), in_channels),
                _source_image=image.get_plane() if isinstance(image, Stack) else image,
                _create_view=create_view,
            )
        if not isinstance(image, Stack):
            return cls(image, channels, method)
        if image.frames * image.depth == 1:
            return cls(image.get_plane(), channels, method)
        plane_statistics = {
            (plane.t, plane.z): _measure_plane(plane, channels, method) for plane in _iter_representative_planes(image)
        }
        stack_exposure = _compute_stack_exposure(
            image, method, [plane_statistics[plane.t, plane.z] for plane in _iter_representative_planes(image)]
        )
        return cls(image.get_plane(), channels, method, _StackExposures(image, stack_exposure, plane_statistics))

    def with_plane(self, image: Image) -> "NormalisedPlane":
        """Return the normalised version of `image`, another plane of the same stack."""
        if image.planes is (self._source_image or self.image).planes:
            return self
        if self._create_view:
            return replace(self, image=self._create_view(image), _source_image=image)
        return replace(self, image=image)

    def _get_plane_statistics(self, plane: Image) -> ImageStatistics:
        cached = self._stack_exposures.plane_statistics.get((plane.t, plane.z)) if self._stack_exposures else None
        return cached or _measure_plane(plane, self.channels, self.method)

    @cached_property
    def _statistics(self) -> ImageStatistics:
        return self._get_plane_statistics(self.image)

    def _get_frame_exposure(self) -> _Exposure:
        """Return the exposure of this plane's time point alone, with the polarity of its stack."""
        exposures = self._stack_exposures
        inverted = exposures.stack_exposure.stretch.inverted if exposures and exposures.stack_exposure.stretch else None
        if exposures is None or exposures.stack.depth == 1:
            intensity = self._statistics.intensity
            if self.method == "centred":
                return _Exposure(intensity, None)
            sample = _sample_pixels(self.image, self._statistics)
            return _Exposure(intensity, IntensityStretch.from_sample(self.method, sample, intensity, inverted))
        if exposures.stack.frames == 1 or (t := self.image.t) is None:
            return exposures.stack_exposure
        if t not in exposures.frame_exposures:
            frame = exposures.stack.select_planes(t)
            exposures.frame_exposures[t] = _compute_stack_exposure(
                frame, self.method, [*map(self._get_plane_statistics, _iter_representative_planes(frame))], inverted
            )
        return exposures.frame_exposures[t]

    @cached_property
    def _resolved(self) -> tuple[ImageStatistics, IntensityStretch | None, float]:
        """The statistics and the stretch with which this plane is read, and its relative contrast."""
        frame_exposure = self._get_frame_exposure()
        if self._stack_exposures is None:
            return self._statistics, frame_exposure.stretch, 1.0
        stack_exposure = self._stack_exposures.stack_exposure
        relative_contrast = frame_exposure.intensity.contrast / stack_exposure.intensity.contrast
        has_signal = (frame_exposure.intensity.occupancy > 0) & (relative_contrast > _EMPTY_CONTRAST_RATIO)
        if not has_signal.any():
            return _apply_shared_contrast(self._statistics, stack_exposure.intensity), stack_exposure.stretch, 1.0
        contrast = np.where(has_signal, frame_exposure.intensity.contrast, stack_exposure.intensity.contrast)
        if self._stack_exposures.stack.depth == 1:
            image_statistics = replace(self._statistics, intensity=replace(frame_exposure.intensity, contrast=contrast))
        else:
            image_statistics = _apply_shared_contrast(
                self._statistics, replace(frame_exposure.intensity, contrast=contrast)
            )
        shift = (
            abs(np.median(frame_exposure.intensity.background, (1, 2)) - stack_exposure.intensity.background.ravel())
            / contrast
        )
        matches_stack = (
            (relative_contrast > _BLEACHED_CONTRAST_RATIO) & (relative_contrast < 2) & (shift < _MAX_BACKGROUND_SHIFT)
        )[has_signal].all()
        return (
            image_statistics,
            stack_exposure.stretch if matches_stack else frame_exposure.stretch,
            float(relative_contrast[has_signal].min()),
        )

    def read(self, window: Window | None = None, blend: float = 0.5) -> np.ndarray:
        """Read H x W x C float32 values from 0 to 1. `blend` is the weight of `prov` in `rand-mix`."""
        window = (window or Window.from_size(self.image.size)).clip(self.image.size)
        image_statistics, stretch, _ = self._resolved
        if stretch is None:
            return compress_signal(image_statistics.read_signal(self.image, window))
        pixels, invalid_mask = image_statistics.read_corrected(self.image, window)
        values = stretch(pixels, blend)
        if invalid_mask is not None:
            values[invalid_mask] = 0  # matches the padding of training crops
        return values

    @property
    def intensity(self) -> IntensityStatistics:
        """The statistics with which this plane is read. The planes of a stack may share their contrast."""
        return self._resolved[0].intensity

    @cached_property
    def is_photograph(self) -> bool:
        """Whether the plane is a colour image of transmitted light, whichever channels are selected."""
        return is_photograph(self._source_image or self.image)

    def read_signal(self, window: Window) -> np.ndarray:
        """Read H x W x C float32 differences from the background, in units of the contrast, whatever the method."""
        return self._resolved[0].read_signal(self.image, window)

    def read_differences(self, window: Window) -> np.ndarray:
        """Read H x W x C float32 differences from the background, in image units."""
        intensity = _remove_gain(self._statistics.intensity)
        signal = replace(self._statistics, intensity=intensity).read_signal(self.image, window)
        return signal * intensity.contrast.astype(np.float32)

    @property
    def jpeg_step(self) -> int:
        """The step between the flat blocks of a strongly compressed plane in grey levels, or 0."""
        return self._statistics.jpeg_step

    def _read_overview(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the inpainted H x W x C overview, and the mask of its pixels that remain invalid."""
        return self._statistics.artifacts.inpaint(*read_overview(self.image, self.channels))

    def _compute_overview_signal(
        self, intensity: IntensityStatistics, pixels: np.ndarray, invalid_mask: np.ndarray | None, fill_value: float
    ) -> np.ndarray:
        """Return the overview as H x W x C differences from the background, with `fill_value` at invalid pixels."""
        window, seams = Window.from_size(pixels.shape[:2]), self._statistics.seams
        pixels = seams.correct_exposure(pixels, window) if seams else pixels
        signal = compute_signal(pixels, intensity, window, window.size)
        if invalid_mask is not None:
            signal[invalid_mask] = fill_value
        return signal

    @cached_property
    def noise_amplitude(self) -> np.ndarray:
        """C: `estimate_noise_amplitude` of each channel, in image units. It is infinite for a constant one."""
        intensity = _remove_gain(self._statistics.intensity)
        if self.is_photograph and intensity.amplitude_below.max() > _MAX_GLASS_CONTRAST * intensity.background.max():
            return np.zeros(len(self.channels))
        signal = self._compute_overview_signal(intensity, *self._read_overview(), np.nan)
        channels = [signal.mean(2)] if self.intensity.rgb else np.moveaxis(signal, 2, 0)
        amplitudes = [
            estimate_noise_amplitude(values) if np.nan_to_num(values).any() else np.inf for values in channels
        ]
        return np.broadcast_to(amplitudes, len(self.channels)) * intensity.contrast

    @cached_property
    def quality(self) -> QualityMetrics:
        """The polarity decision and the quality metrics of this plane. They cost about as much as the statistics."""
        (image_statistics, stretch, relative_contrast), intensity = self._resolved, self._statistics.intensity
        if self._stack_exposures is not None:
            stretch = self._stack_exposures.stack_exposure.stretch
        pixels, invalid_mask = self._read_overview()
        saturated = [
            compute_saturated_fraction(
                pixels[..., c] if invalid_mask is None else pixels[..., c][~invalid_mask[..., c]], *level
            )
            for c, level in enumerate(zip(image_statistics.background, intensity.contrast, strict=True))
        ]
        best_channel = int(
            np.argmax(np.maximum(intensity.amplitude_below, intensity.amplitude_above) / intensity.noise)
        )
        focus, outlier_count = None, 0
        if intensity.occupancy.any():
            values = self._compute_overview_signal(intensity, pixels, invalid_mask, 0)[..., best_channel]
            focus = compute_focus(values, intensity.noise[best_channel] / intensity.contrast[best_channel])
            outlier_count = int(np.count_nonzero(abs(values) > DEBRIS_CONTRAST_RATIO))
        return QualityMetrics(
            inverted=stretch.inverted if stretch else None,
            is_polarity_ambiguous=stretch.is_polarity_ambiguous if stretch else False,
            is_empty=not intensity.occupancy.any(),
            is_first_channel_empty=not intensity.occupancy[0],
            saturated_fraction=max(saturated),
            invalid_fraction=0.0 if invalid_mask is None else float(invalid_mask.mean()),
            is_uneven=bool(image_statistics.uneven.any()),
            relative_contrast=relative_contrast,
            focus=focus,
            has_debris=bool(outlier_count >= _MIN_DEBRIS_PIXELS),
        )


def get_fill_value(method: str | None) -> float:
    """Return the network input value outside the image and in a missing channel."""
    return BACKGROUND_VALUE if method == "centred" else 0.0


def fill_channels(pixels: np.ndarray, in_channels: int, method: str | None = None) -> np.ndarray:
    """Pad `pixels` to H x W x `in_channels`.

    A single channel is repeated (for `centred`, only if `in_channels` is 3). Otherwise empty channels are appended.
    """
    if pixels.shape[2] == in_channels:
        return pixels
    if pixels.shape[2] == 1 and (method != "centred" or in_channels == 3):
        return np.stack([pixels[..., 0]] * in_channels, axis=2)
    return np.pad(pixels, ((0, 0), (0, 0), (0, in_channels - pixels.shape[2])), constant_values=get_fill_value(method))
