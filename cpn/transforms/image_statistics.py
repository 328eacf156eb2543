"""The statistics of a plane, the correction of its illumination and JPEG blocks, and its quality metrics."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cpn.io.images.stack import Image
from cpn.ops.windows import Window
from cpn.transforms.artifacts import CONTEXT_RADIUS, ArtifactMask, round_to_dtype
from cpn.transforms.intensity_statistics import IntensityStatistics, compute_signal, measure_intensity_statistics
from cpn.transforms.seams import Seams, find_seams
from cpn.transforms.validity_mask import read_overview, select_mask_channels

#: Illumination is uneven if the background varies by more than these multiples of the contrast and of its own texture,
#: or if the contrast varies by more than this factor. About 1 clean field in 50 exceeds these.
_UNEVEN_CONTRAST_RATIO, _UNEVEN_TEXTURE_RATIO, _UNEVEN_GAIN_RATIO = 0.3, 12.0, 2.5
#: In a colour photograph of tissue, illumination is uneven if all channels vary similarly, by this fraction. A stain
#: leaves one channel unaffected.
_UNEVEN_COLOUR_FRACTION = 0.35
#: This many pixels at the maximum value indicate clipping.
_MIN_CLIPPED_PIXELS = 16
#: The fraction of the variance of white noise that lies between Gaussian blurs of 1 and 2 px.
_FINE_NOISE_FRACTION = 0.0358
#: This many steps between flat blocks indicate JPEG. They are removed if the contrast is at least this many times
#: larger.
_MIN_JPEG_STEP_COUNT, _MIN_CONTRAST_TO_STEP_RATIO = 8, 8


def _estimate_jpeg_step(pixels: np.ndarray) -> int:
    """Return the step between the flat 8 x 8 blocks that JPEG creates in a smooth background, or 0 without any."""
    if pixels.dtype != np.uint8:
        return 0
    rows, columns = (length // 8 for length in pixels.shape[:2])
    blocks = pixels[: 8 * rows, : 8 * columns].reshape(rows, 8, columns, 8, pixels.shape[2])
    block_min, block_max = blocks.min(1).min(2), blocks.max(1).max(2)
    is_flat = (block_min == block_max).all(2)
    steps = abs(np.diff(block_min.astype(int), axis=1)).max(2)[is_flat[:, 1:] & is_flat[:, :-1]]
    return int(np.median(steps[steps > 0])) if np.count_nonzero(steps) >= _MIN_JPEG_STEP_COUNT else 0


@dataclass(frozen=True)
class ImageStatistics:
    """The artifacts and the intensity statistics of selected channels of a plane. Stores no pixels."""

    channels: list[int]
    artifacts: ArtifactMask
    intensity: IntensityStatistics
    #: The offset of JPEG blocks from the background, in grey levels.
    jpeg_step: int
    seams: Seams | None

    @classmethod
    def from_image(cls, image: Image, channels: list[int]) -> "ImageStatistics":
        pixels, missing_mask = read_overview(image, channels)
        artifacts = ArtifactMask.from_pixels(pixels)
        inpainted, invalid_mask = artifacts.inpaint(pixels, missing_mask)
        # The overview of a large plane is a mosaic, which has seams of its own.
        seams = None if image.planes.is_large else find_seams(inpainted, invalid_mask)
        if seams:
            inpainted = seams.correct_exposure(inpainted, Window.from_size(image.size))
        intensity = measure_intensity_statistics(inpainted, invalid_mask, image.is_rgb and len(channels) == 3)
        return cls(channels, artifacts, intensity, _estimate_jpeg_step(pixels), seams)

    @cached_property
    def background(self) -> np.ndarray:
        """C: the typical value of the background."""
        return np.median(self.intensity.background, (1, 2))

    @cached_property
    def uneven(self) -> np.ndarray:
        """C: whether a channel's illumination varies too much for a single value range."""
        intensity = self.intensity
        tolerance = np.maximum(_UNEVEN_CONTRAST_RATIO * intensity.contrast, _UNEVEN_TEXTURE_RATIO * intensity.texture)
        uneven = np.ptp(intensity.background, axis=(1, 2)) > tolerance
        uneven |= intensity.gain.max((1, 2)) > _UNEVEN_GAIN_RATIO * intensity.gain.min((1, 2))
        if not intensity.rgb:
            return uneven
        spans = np.ptp(intensity.background, axis=(1, 2))
        fractions = spans / np.maximum(self.background, intensity.noise)
        shaded = (
            fractions.min() > max(_UNEVEN_COLOUR_FRACTION, 0.8 * fractions.max()) and (spans > intensity.contrast).any()
        )
        return np.full_like(uneven, uneven.any() or shaded)

    @cached_property
    def _illumination(self) -> IntensityStatistics:
        """The statistics for flat-field correction. In transmitted light, contrast scales with the background."""
        intensity = self.intensity
        is_transmitted = (
            intensity.amplitude_above.sum() < 2 * intensity.amplitude_below.sum()
            and (self.background > intensity.amplitude_below).all()
        )
        if not is_transmitted:
            return intensity
        return replace(intensity, gain=(intensity.background / self.background[:, None, None]).clip(0.1, 10))

    def _read_inpainted(self, image: Image, window: Window) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the inpainted H x W x C pixels of `window` without seams, and the mask of the invalid ones."""
        has_gaps = image.read_missing(window) is not None
        radius = CONTEXT_RADIUS if has_gaps else self.artifacts.get_context_radius(image.dtype)
        padded_window = window.expand(radius).clip(image.size)
        pixels, inner = image.read(padded_window), window.relative_to(padded_window).slices
        if self.channels != list(range(pixels.shape[2])):
            pixels = pixels[..., self.channels]
        pixels, invalid_mask = self.artifacts.inpaint(
            pixels, select_mask_channels(image.read_missing(padded_window), self.channels)
        )
        if self.seams:
            pixels = self.seams.correct_exposure(pixels, padded_window)
        return pixels[inner], None if invalid_mask is None else invalid_mask[inner]

    def read_signal(self, image: Image, window: Window) -> np.ndarray:
        """Read H x W x C float32 differences from the background, in units of the contrast. Masked pixels are 0."""
        pixels, invalid_mask = self._read_inpainted(image, window)
        values = compute_signal(pixels, self.intensity, window, image.size)
        if invalid_mask is not None:
            values[invalid_mask] = 0
        return values

    def read_corrected(self, image: Image, window: Window) -> tuple[np.ndarray, np.ndarray | None]:
        """Read `window` in the file's dtype with artifacts corrected, and return it with the mask of invalid pixels.

        Illumination is flattened, JPEG blocks are removed, and invalid pixels are set to the background. The pixels of
        a clean image are unchanged.
        """
        pixels, invalid_mask = self._read_inpainted(image, window)
        if self.uneven.any() and pixels.dtype != bool:
            signal = compute_signal(pixels, self._illumination, window, image.size)
            flattened = self.background + self.intensity.contrast * signal
            if invalid_mask is not None:
                flattened[invalid_mask] = 0
            pixels = np.where(self.uneven, round_to_dtype(flattened, pixels.dtype), pixels)
        if 0 < (step := self.jpeg_step) <= self.intensity.contrast.max() / _MIN_CONTRAST_TO_STEP_RATIO:
            pixels = round_to_dtype(pixels - (pixels - self.background.round()).clip(-step, step), pixels.dtype)
        if invalid_mask is not None:
            pixels = np.where(invalid_mask, round_to_dtype(self.background, pixels.dtype), pixels)
        return pixels, invalid_mask


def compute_saturated_fraction(values: np.ndarray, background: float, contrast: float) -> float:
    """Return the fraction of a channel's `values` that are clipped at the maximum. A white background is excluded."""
    if not values.size or (maximum := values.max()) < background + contrast / 2:
        return 0.0
    count = np.count_nonzero(values == maximum)
    return count / values.size if count >= _MIN_CLIPPED_PIXELS else 0.0


def compute_focus(values: np.ndarray, noise: float) -> float:
    """Return the noise-corrected ratio of fine (1 to 2 px) to coarse (2 to 4 px) detail in an H x W signal.

    It depends on the type and size of the objects, but not on their number or brightness.
    """
    import cv2

    def compute_detail(pixels: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the mean squared change from doubling the blur of 1 px in `pixels`, and the result at half size."""
        blurred = cv2.GaussianBlur(pixels, (13, 13), 3**0.5)
        return cv2.norm(pixels, blurred, cv2.NORM_L2SQR) / pixels.size, np.ascontiguousarray(blurred[::2, ::2])

    fine, halved = compute_detail(cv2.GaussianBlur(values.clip(-2, 2), (7, 7), 1))
    fine -= _FINE_NOISE_FRACTION * noise**2
    coarse = compute_detail(halved)[0] - _FINE_NOISE_FRACTION / 4 * noise**2
    return (max(fine, 0) / coarse) ** 0.5 if coarse > 0 else 0.0
