"""Detection and inpainting of what the network must not see: burnt-in text, hot and dead pixels, and invalid pixels."""

import itertools
from dataclasses import dataclass

import numpy as np

from cpn.transforms.validity_mask import (
    MIN_RUN_LENGTH,
    MIN_STRAIGHT_LENGTH,
    Padding,
    compute_colour_distance,
    dilate_mask,
    is_synthetic,
    match_colour,
)

#: Gaps narrower than this are inpainted from their surroundings.
_MAX_INPAINT_WIDTH = 21
#: Maximum width of a glyph that has no pixel of the exact text colour.
_MAX_GLYPH_WIDTH = 13
CONTEXT_RADIUS = _MAX_GLYPH_WIDTH + 2 * _MAX_INPAINT_WIDTH + MIN_RUN_LENGTH
#: Minimum squared perimeter over area of text strokes. It is 13 for a disc, and 30 for bold digits.
_MIN_STROKE_RATIO = 26
#: Hot and dead pixels are counted in this many rows, and inpainted if they exceed this fraction.
_SAMPLE_ROW_COUNT, _MIN_DEFECT_FRACTION = 128, 1e-4


def _is_text_colour(pixels: np.ndarray, colour: np.ndarray) -> bool:
    """Return whether the pixels of `colour` form strokes with sharper edges than a microscope produces."""
    import cv2

    colour_mask = match_colour(pixels, colour)
    if not MIN_STRAIGHT_LENGTH <= (count := np.count_nonzero(colour_mask)) <= colour_mask.size / 20:
        return False
    contours = cv2.findContours(colour_mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    if len(contours) > count / 4:  # scattered pixels
        return False
    lengths = np.array([cv2.arcLength(contour, True) for contour in contours])
    if (lengths**2).sum() < _MIN_STROKE_RATIO * count:
        return False
    dilated = [dilate_mask(colour_mask, radius) for radius in (1, 2, 4, 5)]
    near_contrast, far_contrast = (
        np.median(abs(pixels[outer > inner].astype(float) - colour).max(1, initial=0)) if (outer > inner).any() else 0
        for inner, outer in (dilated[:2], dilated[2:])
    )
    has_sharp_edges = bool(near_contrast > 0.9 * far_contrast > 0.25 * np.ptp(pixels.astype(float)))
    return has_sharp_edges and not is_synthetic(pixels, colour_mask)


def _compute_text_mask(pixels: np.ndarray, text_colour: np.ndarray) -> np.ndarray:
    """Return a uint8 mask of the pixels of `text_colour`, and of nearby thin, antialiased strokes."""
    import cv2

    colour_mask = match_colour(pixels, text_colour)
    distance = np.nan_to_num(compute_colour_distance(pixels, text_colour))
    background_distance = cv2.morphologyEx(distance, cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8))
    thin_strokes = dilate_mask(colour_mask, _MAX_GLYPH_WIDTH) & (distance < 0.75 * background_distance)
    return dilate_mask(colour_mask, 2) | dilate_mask(thin_strokes, 1)


def _detect_spikes(pixels: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return an H x W x C mask of hot and dead pixels.

    Such a pixel differs from all its neighbours by the channel's threshold plus the range of the neighbours. A
    microscope spreads even the smallest object over several pixels.
    """
    import cv2

    values, kernel = pixels.astype(np.float32), np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]], np.uint8)
    neighbour_max, neighbour_min = (
        operation(values, kernel).reshape(values.shape) for operation in (cv2.dilate, cv2.erode)
    )
    with np.errstate(invalid="ignore", over="ignore"):
        return np.maximum(values - neighbour_max, neighbour_min - values) > thresholds + neighbour_max - neighbour_min


def _estimate_spike_thresholds(pixels: np.ndarray) -> np.ndarray | None:
    """Return the C thresholds for `_detect_spikes`, or None if the camera has almost no defective pixels."""
    band = pixels[max(0, len(pixels) - _SAMPLE_ROW_COUNT) // 2 :][:_SAMPLE_ROW_COUNT]
    sample = np.sort(np.nan_to_num(band[::4, ::4].reshape(-1, band.shape[2]).astype(np.float32)), 0)
    low, high = sample[len(sample) // 50], sample[-1 - len(sample) // 50]
    thresholds = np.where(high > low, np.maximum((high - low) / 8, 4 * (pixels.dtype.kind in "ui")), np.float32(np.inf))
    # Single photons also differ from their neighbours, but are neither stuck at a limit nor brighter than the objects.
    stuck = (band == band.min()) | (band == band.max()) | (band > high + 16 * thresholds)
    defect_count = np.count_nonzero(_detect_spikes(band, 2 * thresholds) & stuck)
    return thresholds if defect_count > max(8, _MIN_DEFECT_FRACTION * band.size) else None


def round_to_dtype(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert floats to the nearest values of `dtype`."""
    if dtype.kind in "ui":
        values = values.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype)


@dataclass(frozen=True)
class ArtifactMask:
    """The parameters that identify the non-measurement pixels of one image."""

    padding: Padding
    #: Colours, of C values each.
    text_colours: list[np.ndarray]
    #: C: the minimum difference of a hot or dead pixel from its neighbours. None if there are almost none.
    spike_thresholds: np.ndarray | None

    def get_context_radius(self, dtype: np.dtype) -> int:
        """Return the radius of the neighbourhood that `inpaint` reads around a pixel."""
        has_colours = self.padding or self.text_colours
        return CONTEXT_RADIUS if has_colours or self.spike_thresholds is not None or dtype.kind == "f" else 0

    @classmethod
    def from_pixels(cls, pixels: np.ndarray) -> "ArtifactMask":
        """Detect padding, text and hot pixels in `pixels` (H x W x C).

        Text has the maximum or the minimum value; in 8-bit RGB it may have either in each channel, as yellow does.
        """
        channel_count, padding = pixels.shape[2], Padding.from_pixels(pixels)
        is_uint8, value_range = pixels.dtype == np.uint8, (pixels.min(), pixels.max())
        extremes = [np.full(channel_count, value) for value in value_range]
        if is_uint8 and channel_count == 3 and value_range == (0, 255):
            extremes = [np.array(colour) for colour in itertools.product(value_range, repeat=3)]
        text_candidates = [
            colour
            for colour in extremes
            if not any((colour == other).all() for other in padding.colours + padding.lossy_colours)
        ]
        return cls(
            padding,
            [colour for colour in text_candidates if _is_text_colour(pixels, colour)],
            _estimate_spike_thresholds(pixels),
        )

    def _compute_mask(self, pixels: np.ndarray, missing_mask: np.ndarray | None) -> np.ndarray | None:
        """Return the H x W x C artifact mask, or None if it is empty.

        It includes the pixels adjacent to padding and text, which interpolation has mixed with them.
        """
        regions = [dilate_mask(self.padding.compute_mask(pixels), 1)] if self.padding else []
        regions += [_compute_text_mask(pixels, colour) for colour in self.text_colours]
        mask = None if missing_mask is None else missing_mask.copy()
        if regions:
            region_mask = np.bitwise_or.reduce(regions).view(bool)[..., None].repeat(pixels.shape[2], 2)
            mask = region_mask if mask is None else mask | region_mask
        if self.spike_thresholds is not None:
            spikes = _detect_spikes(pixels, self.spike_thresholds)
            mask = spikes if mask is None else mask | spikes
        if pixels.dtype.kind == "f" and not (finite := np.isfinite(pixels)).all():
            mask = ~finite if mask is None else mask | ~finite
        return mask if mask is not None and mask.any() else None

    def inpaint(
        self, pixels: np.ndarray, missing_mask: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return H x W x C `pixels` with narrow gaps inpainted, and the H x W x C mask of the wide gaps, or None.

        `missing_mask` (H x W x C) marks the pixels that the file does not store.
        """
        if not pixels.size or (mask := self._compute_mask(pixels, missing_mask)) is None:
            return pixels, None
        import cv2

        inpainted, kernel = pixels.copy(), np.ones((_MAX_INPAINT_WIDTH, _MAX_INPAINT_WIDTH), np.uint8)
        for channel in range(pixels.shape[2]):
            gaps = mask[..., channel].copy()
            # Pixels outside the image count as a gap, so that a thin border is treated as a wide gap.
            padded = np.pad(gaps.view(np.uint8), _MAX_INPAINT_WIDTH, constant_values=1)
            unpadded = slice(_MAX_INPAINT_WIDTH, -_MAX_INPAINT_WIDTH)
            wide = cv2.morphologyEx(padded, cv2.MORPH_OPEN, kernel)[unpadded, unpadded].view(bool)
            mask[..., channel] = wide
            if (narrow := gaps & ~wide).any():
                sums, weights = (
                    cv2.GaussianBlur(np.where(gaps, 0, values).astype(float), kernel.shape, 1.5)[narrow]
                    for values in (pixels[..., channel], 1)
                )
                inpainted[narrow, channel] = round_to_dtype(sums / weights, pixels.dtype)
        return inpainted, mask if mask.any() else None
