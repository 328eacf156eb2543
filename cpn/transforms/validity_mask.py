"""The validity mask, which marks the pixels that are not measurements: NaN, padding, and pixels that the file lacks.

Measurement reads them as NaN from a `MaskedImage`. The network input excludes them through an `ArtifactMask`.
"""

from dataclasses import dataclass

import numpy as np

from cpn.io.images.stack import Image
from cpn.ops.windows import Window

#: Minimum run length of equal pixels in a constant region.
MIN_RUN_LENGTH = 9
#: Most of the boundary of padding consists of straight segments of at least this length, unlike that of a background
#: clipped to 0.
MIN_STRAIGHT_LENGTH = 32
#: The step at the edge of padding is at least this fraction of the difference from the surrounding pixels.
_MIN_PADDING_SHARPNESS = 0.8
#: JPEG ringing affects padding within this many pixels of its edge, by up to this many grey levels.
_JPEG_BLOCK_SIZE, _MAX_RINGING = 16, 32


def match_colour(pixels: np.ndarray, colour: np.ndarray) -> np.ndarray:
    colour_mask = pixels[..., 0] == colour[0]
    for channel in range(1, len(colour)):
        colour_mask &= pixels[..., channel] == colour[channel]
    return colour_mask.view(np.uint8)


def _remove_isolated_pixels(colour_mask: np.ndarray) -> np.ndarray:
    """Return the uint8 `colour_mask` without the scattered pixels that match the colour by chance."""
    import cv2

    horizontal_runs, vertical_runs = (
        cv2.morphologyEx(colour_mask, cv2.MORPH_OPEN, np.ones(shape, np.uint8), borderValue=0)
        for shape in ((1, MIN_RUN_LENGTH), (MIN_RUN_LENGTH, 1))
    )
    return (
        cv2.dilate(horizontal_runs | vertical_runs, np.ones((MIN_RUN_LENGTH, MIN_RUN_LENGTH), np.uint8)) & colour_mask
    )


def _has_straight_boundary(mask: np.ndarray) -> bool:
    import cv2

    height, width = mask.shape
    boundary_length = np.count_nonzero(mask[1:] != mask[:-1]) + np.count_nonzero(mask[:, 1:] != mask[:, :-1])
    if not 0 < boundary_length < 12 * (height + width):
        return False
    contours = cv2.findContours(1 - mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    # The rim of a circular field has low curvature. So do large cells on a cleared background, but they are numerous or
    # small.
    is_rim = len(contours) == 1 and mask.mean() < 0.6
    min_length = MIN_STRAIGHT_LENGTH / 3 if is_rim else MIN_STRAIGHT_LENGTH
    straight_length = total_length = 0.0
    for contour in contours[:: 1 + len(contours) // 64]:
        starts = cv2.approxPolyDP(contour, 1.5, True)[:, 0]
        ends = np.roll(starts, 1, 0)
        on_border = ((starts == ends) & ((starts == 0) | (starts == (width - 1, height - 1)))).any(1)
        lengths = np.hypot(*(ends - starts)[~on_border].T)
        straight_length += lengths[lengths >= min_length].sum()
        total_length += lengths.sum()
    return straight_length > 0.7 * total_length


def is_synthetic(pixels: np.ndarray, mask: np.ndarray) -> bool:
    """Return whether nearly all pixels outside `mask` equal their neighbours, which never holds for camera data."""
    outside = (mask[:, 1:] | mask[:, :-1]) == 0
    varies = (pixels[:, 1:] != pixels[:, :-1]).any(2)
    return bool(np.count_nonzero(varies & outside) <= 0.1 * np.count_nonzero(outside))


def compute_colour_distance(pixels: np.ndarray, colour: np.ndarray) -> np.ndarray:
    """Return the mean absolute difference between `pixels`, with channels on the last axis, and `colour`."""
    distances = (abs(pixels[..., c] - np.float32(value)) for c, value in enumerate(colour))
    return np.asarray(sum(distances)) / len(colour)


def _add_ringing_margin(mask: np.ndarray, pixels: np.ndarray, colour: np.ndarray) -> np.ndarray:
    """Extend the uint8 `mask` of constant padding by the margin that JPEG ringing has altered."""
    return mask | _remove_isolated_pixels(
        dilate_mask(mask, _JPEG_BLOCK_SIZE) & (compute_colour_distance(pixels, colour) < _MAX_RINGING)
    )


def _is_lossy_padding(pixels: np.ndarray, exact_mask: np.ndarray, colour: np.ndarray) -> bool:
    """Return whether `exact_mask` is padding with a margin of JPEG ringing, beyond which the image differs far more."""
    if pixels.dtype != np.uint8 or np.count_nonzero(exact_mask) < _JPEG_BLOCK_SIZE * MIN_STRAIGHT_LENGTH:
        return False
    mask = _add_ringing_margin(exact_mask, pixels, colour)
    adjacent_pixels = pixels[dilate_mask(mask, 2) > mask]
    return bool(
        0 < len(adjacent_pixels) < 2 * np.count_nonzero(mask > exact_mask)
        and np.median(compute_colour_distance(adjacent_pixels, colour)) >= 3 * _MAX_RINGING
        and _is_padding(pixels, mask, colour)
    )


def _is_padding(pixels: np.ndarray, mask: np.ndarray, colour: np.ndarray) -> bool:
    """Return whether `mask`, the regions of `colour` in `pixels`, is padding."""
    return _has_straight_boundary(mask) and not is_synthetic(pixels, mask) and not _is_saturation(pixels, mask, colour)


def _is_saturation(pixels: np.ndarray, mask: np.ndarray, colour: np.ndarray) -> bool:
    """Return whether `mask` is a plateau at the maximum that the pixels around it approach gradually."""
    if (colour < np.nanmax(pixels, (0, 1))).any():
        return False
    near_distance, far_distance = (
        np.mean(compute_colour_distance(pixels[dilate_mask(mask, radius) > mask], colour)) for radius in (1, 8)
    )
    return bool(near_distance < _MIN_PADDING_SHARPNESS * far_distance)


def dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    import cv2

    return cv2.dilate(mask, np.ones((2 * radius + 1,) * 2, np.uint8))


def _find_edge_colours(pixels: np.ndarray) -> set[tuple[float, ...]]:
    """Return the colour of the longest run along each edge, if it has at least `MIN_STRAIGHT_LENGTH` pixels."""
    colours = set()
    for edge in (pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]):
        changes = np.concatenate([[True], (edge[1:] != edge[:-1]).any(1), [True]]).nonzero()[0]
        longest = (changes[1:] - changes[:-1]).argmax()
        if changes[longest + 1] - changes[longest] >= MIN_STRAIGHT_LENGTH:
            colours.add(tuple(edge[changes[longest]]))
    return colours


@dataclass(frozen=True)
class Padding:
    """The constant colours that fill the part of an image outside its field of view."""

    #: Colours, of C values each.
    colours: list[np.ndarray]
    #: The colours of JPEG-compressed padding.
    lossy_colours: list[np.ndarray]

    def __bool__(self) -> bool:
        return bool(self.colours or self.lossy_colours)

    @classmethod
    def from_pixels(cls, pixels: np.ndarray) -> "Padding":
        """Detect the padding of `pixels` (H x W x C). It is 0, or a colour that runs along an edge."""
        padding = cls([], [])
        for values in sorted({(0,) * pixels.shape[2]} | _find_edge_colours(pixels)):
            colour = np.array(values, pixels.dtype)
            if np.count_nonzero(colour_mask := match_colour(pixels, colour)) < MIN_STRAIGHT_LENGTH:
                continue
            mask = _remove_isolated_pixels(colour_mask)
            if _is_padding(pixels, mask, colour):
                padding.colours.append(colour)
            if _is_lossy_padding(pixels, mask, colour):
                padding.lossy_colours.append(colour)
        return padding

    def compute_mask(self, pixels: np.ndarray) -> np.ndarray:
        """Return the H x W uint8 mask of the padding in `pixels` (H x W x C)."""
        mask = np.zeros(pixels.shape[:2], np.uint8)
        for colours, is_lossy in ((self.colours, False), (self.lossy_colours, True)):
            for colour in colours:
                region = _remove_isolated_pixels(match_colour(pixels, colour))
                mask |= _add_ringing_margin(region, pixels, colour) if is_lossy else region
        return mask


class MaskedImage(Image):
    """A plane that reads as NaN where it has no measurement. `dtype` remains that of the file."""

    def __init__(self, image: Image) -> None:
        super().__init__(image.planes)
        overview = self.planes.read_overview()[..., : self.channel_count]
        # The registration of channels pads each of them differently.
        groups = [slice(None), *(slice(c, c + 1) for c in range(self.channel_count) if self.channel_count > 1)]
        self._paddings = [
            (group, padding) for group in groups if (padding := Padding.from_pixels(overview[..., group]))
        ]
        #: Whether 0 is padding wherever it occurs, such as in a gap of a mosaic between the patches of the overview.
        self._is_zero_padding = self.planes.is_large and bool(overview.any(2).all())

    def _mask_pixels(
        self, pixels: np.ndarray, missing_mask: np.ndarray | None, paddings: list[tuple[slice, Padding]]
    ) -> np.ndarray:
        if missing_mask is None and not paddings:
            return pixels
        masked = pixels.astype(np.result_type(pixels, np.float32))
        if missing_mask is not None:
            masked[missing_mask] = np.nan
        for channels, padding in paddings:
            masked[padding.compute_mask(pixels[..., channels]).view(bool), channels] = np.nan
        return masked

    def read(self, window: Window | None = None) -> np.ndarray:
        """Return the H x W x C pixels of `window`, as floats if any of them may be invalid."""
        window, paddings = window or Window.from_size(self.size), self._paddings
        if not paddings:
            pixels = super().read(window)
            if not self._is_zero_padding or pixels.all() or pixels.any(2).all():
                return self._mask_pixels(pixels, self.read_missing(window), [])
        if self._is_zero_padding:
            paddings = [*paddings, (slice(None), Padding([np.zeros(self.channel_count, self.dtype)], []))]
        padded_window = window.expand(_JPEG_BLOCK_SIZE + 3 * MIN_RUN_LENGTH).clip(self.size)
        masked = self._mask_pixels(super().read(padded_window), self.read_missing(padded_window), paddings)
        return masked[window.relative_to(padded_window).slices]

    def read_overview(self) -> np.ndarray:
        """Return the H x W x C pixels of the whole plane, or of a mosaic of patches of a large plane."""
        return self._mask_pixels(*read_overview(self, list(range(self.channel_count))), self._paddings)


def select_mask_channels(mask: np.ndarray | None, channels: list[int]) -> np.ndarray | None:
    return None if mask is None else mask[..., channels]


def read_overview(image: Image, channels: list[int]) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the H x W x C overview of `channels`, and the mask of its pixels that the file does not store."""
    planes = image.planes
    return planes.read_overview()[..., channels], select_mask_channels(planes.read_missing_overview(), channels)
