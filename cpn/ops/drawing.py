"""Rendering of images with contours. Rendered images are H x W x 3 uint8."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice

import cv2
import numpy as np

from cpn.utils.channel_lists import InputChannels, flatten_channels, to_group

Colour = tuple[int, int, int]
#: Okabe and Ito's palette, which colour-blind readers can distinguish.
PALETTE: tuple[Colour, ...] = (
    (240, 228, 66),
    (86, 180, 233),
    (230, 159, 0),
    (0, 200, 140),
    (224, 121, 187),
    (235, 94, 0),
)
WHITE: Colour = (255, 255, 255)
_BORDER_COLOUR: Colour = (0, 0, 0)
#: A dark border would hide a contour that is smaller than this many pixels.
MIN_BORDERED_SIZE = 10
#: The fractional bits of the fixed-point coordinates that OpenCV draws with.
_FRACTIONAL_BITS = 4


def _get_rgb_indices(channel_count: int) -> list[int]:
    return {1: [0, 0, 0], 2: [0, 1, 0]}.get(channel_count, [0, 1, 2])


def to_rgb(image: np.ndarray) -> np.ndarray:
    """Convert H x W x C values in [0, 1] to RGB: two channels as magenta and green, otherwise the first three."""
    channel_indices = _get_rgb_indices(image.shape[2])
    return np.ascontiguousarray(np.rint(255 * image[..., channel_indices].clip(0, 1)).astype(np.uint8))


def _estimate_max_object_intensity(values: np.ndarray) -> float:
    """Return an intensity that objects rarely exceed, so that bright debris and text do not darken the display."""
    low, background = np.percentile(values, [16, 50])
    objects = values[values > background + 6 * (background - low)]
    if low == background or not objects.size:
        return np.inf
    return float(background + 4 * (np.percentile(objects, 80) - background))


@dataclass(frozen=True)
class DisplayTransform:
    """Converts raw H x W x C pixels to an RGB image. True colours are preserved, and nothing is inverted."""

    #: Up to three channels or groups. A group shows the maximum of its channels.
    channels: list[InputChannels]
    #: For each channel, the values that map to black and to full brightness.
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def from_sample(
        cls, sample: np.ndarray, rgb: bool = False, channels: Sequence[InputChannels] | None = None
    ) -> "DisplayTransform":
        """Fit the transform to `sample`, which represents the image. With `rgb` it holds true colours; otherwise
        `channels` are displayed.
        """
        displayed = list(range(sample.shape[2]) if rgb or not channels else channels)[:3]
        channel_indices = flatten_channels(displayed)
        if rgb and sample.dtype == np.uint8:
            return cls(
                displayed,
                np.zeros(len(channel_indices), np.float32),
                np.full(len(channel_indices), 255, np.float32),
            )
        step = sample[..., 0].size // 2**18 | 1
        values = sample.reshape(-1, sample.shape[2])[::step, channel_indices].astype(np.float32)
        values = np.nan_to_num(values, posinf=0, neginf=0)
        low, high = np.percentile(values, [0.1, 99.9], axis=0)
        high = np.where(high > low, high, values.max(0))  # a few bright pixels on a uniform background
        high = np.minimum(high, [_estimate_max_object_intensity(channel) for channel in values.T])
        if rgb:
            low, high = np.zeros_like(low), np.full_like(high, high.max())
        return cls(displayed, low.astype(np.float32), np.where(high > low, high, low + 1).astype(np.float32))

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.dtype == np.uint8 and self.channels == [0, 1, 2] and not self.low.any() and (self.high == 255).all():
            return np.array(pixels[..., :3], order="C")
        limits = zip(flatten_channels(self.channels), self.low.tolist(), self.high.tolist(), strict=True)
        planes = (_stretch_plane(pixels[..., channel], low, high) for channel, low, high in limits)
        groups = [reduce(np.maximum, islice(planes, len(to_group(channels)))) for channels in self.channels]
        return cv2.merge([groups[index] for index in _get_rgb_indices(len(groups))])


def _stretch_plane(plane: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map an H x W `plane` from [`low`, `high`] to uint8. NaN becomes 0."""
    if plane.dtype not in (np.uint8, np.uint16):
        plane, low, high = np.fmin(np.fmax(plane.astype(np.float32), low), high) - low, 0, high - low
    plane, gain = np.ascontiguousarray(plane), 255 / (high - low or 1)
    return cv2.addWeighted(plane, gain, plane, 0, -gain * low, dtype=cv2.CV_8U).reshape(plane.shape)


def resize_to_side(image: np.ndarray, side: int) -> tuple[np.ndarray, float]:
    """Return `image` with its longer side scaled to `side`, and the scale factor."""
    scale = side / max(image.shape[:2])
    size = max(1, round(image.shape[1] * scale)), max(1, round(image.shape[0] * scale))
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR), scale


def _to_fixed_point(points: np.ndarray, scale: float) -> np.ndarray:
    """Convert (x, y) `points` to OpenCV's fixed-point coordinates in an image that is resized by `scale`."""
    return np.rint(2**_FRACTIONAL_BITS * ((points + 0.5) * scale - 0.5)).astype(np.int32)


def _draw_lines(
    image: np.ndarray, lines: np.ndarray, is_closed: bool, colours: np.ndarray, has_border: np.ndarray
) -> None:
    """Draw N x S fixed-point `lines` in N `colours`. Those with `has_border` get a dark border for contrast."""
    cv2.polylines(image, list(lines[has_border]), is_closed, _BORDER_COLOUR, 2, cv2.LINE_AA, _FRACTIONAL_BITS)
    for colour in np.unique(colours, axis=0):
        # An anti-aliased line is faint if it is drawn only once.
        colour_lines = 2 * list(lines[(colours == colour).all(1)])
        cv2.polylines(image, colour_lines, is_closed, colour.tolist(), 1, cv2.LINE_AA, _FRACTIONAL_BITS)


def get_palette_colours(keys: np.ndarray) -> np.ndarray:
    return np.array(PALETTE)[keys % len(PALETTE)]


def draw_contours(
    image: np.ndarray, contours: np.ndarray, scale: float = 1.0, keys: np.ndarray | None = None, thin: bool = False
) -> None:
    """Draw N x S x 2 `contours` on `image`, which is the source resized by `scale`. Equal `keys` get the same colour.

    `thin` omits the dark border of the lines, which would hide the objects of a small image.
    """
    if len(contours):
        has_border = np.ptp(contours, axis=1).max(1) * scale >= (np.inf if thin else MIN_BORDERED_SIZE)
        colours = get_palette_colours(np.arange(len(contours)) if keys is None else keys)
        _draw_lines(image, _to_fixed_point(contours, scale), True, colours, has_border)


def draw_track_segments(image: np.ndarray, segments: np.ndarray, scale: float, keys: np.ndarray) -> None:
    """Draw N x 2 x (x, y) line `segments`, in the colours that `draw_contours` assigns to `keys`."""
    _draw_lines(image, _to_fixed_point(segments, scale), False, get_palette_colours(keys), np.ones(len(segments), bool))


def draw_divisions(image: np.ndarray, segments: np.ndarray, scale: float) -> None:
    """Draw N x 2 x (x, y) white lines, each with a dot at its start."""
    lines = _to_fixed_point(segments, scale)
    _draw_lines(image, lines, False, np.tile(WHITE, (len(segments), 1)), np.ones(len(segments), bool))
    for radius, colour in ((4, _BORDER_COLOUR), (3, WHITE)):
        for start in lines[:, 0].tolist():
            cv2.circle(image, start, radius << _FRACTIONAL_BITS, colour, cv2.FILLED, cv2.LINE_AA, _FRACTIONAL_BITS)


def resize_labels(labels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resize H x W or H x W x L `labels` to `size` (height, width) by nearest-neighbour sampling."""
    rows, columns = ((2 * np.arange(size[axis]) + 1) * labels.shape[axis] // (2 * size[axis]) for axis in (0, 1))
    return labels[rows][:, columns]


def _find_edges(labels: np.ndarray) -> np.ndarray:
    """Return a mask of the border pixels of each object in H x W `labels`."""
    padded = np.pad(labels, 1)
    neighbours = (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:])
    return (labels > 0) & np.any([labels != other for other in neighbours], axis=0)


def _dilate_mask(mask: np.ndarray) -> np.ndarray:
    return cv2.dilate(mask.view(np.uint8), np.ones((3, 3), np.uint8)) > 0


def draw_edges(image: np.ndarray, labels: np.ndarray, colour: Colour) -> None:
    """Draw the borders of H x W `labels`, which have the size of `image`, in one colour with a dark border."""
    edges = _find_edges(labels)
    image[_dilate_mask(edges)] //= 3
    image[edges] = colour


def draw_labels(image: np.ndarray, labels: np.ndarray, colour: Colour | None = None, bold: bool = False) -> None:
    """Draw the object borders of H x W x L `labels`, resized to `image`. Ignored regions are hatched."""
    labels = resize_labels(labels, image.shape)
    stripes = np.add.outer(*map(np.arange, labels.shape[:2])) % 6 == 0
    image[stripes & (labels < 0).any(2) & ~(labels > 0).any(2)] = 128
    for layer in np.moveaxis(labels, 2, 0):
        edge = _dilate_mask(_find_edges(layer)) if bold else _find_edges(layer)
        image[edge] = colour or np.array(PALETTE)[layer[edge] % len(PALETTE)]


def _spell_greek_letters(text: str) -> str:
    """Replace Greek letters, which OpenCV's font lacks, by their names."""
    names = (unicodedata.name(character, "") for character in text)
    return "".join(
        name.split()[-1].lower() if name.startswith("GREEK") else character
        for character, name in zip(text, names, strict=True)
    )


def draw_legend(image: np.ndarray, entries: Sequence[tuple[str, Colour]]) -> None:
    """Write names in their colours into the top left corner."""
    for index, (name, colour) in enumerate(entries):
        text, top = _spell_greek_letters(name).encode(errors="replace").decode()[:40], 20 * index
        width = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, 0.5, 1)[0][0]
        image[top : top + 20, : width + 8] = 0
        cv2.putText(image, text, (4, top + 14), cv2.FONT_HERSHEY_SIMPLEX, 0.5, colour, 1, cv2.LINE_AA)


def make_contact_sheet(images: Sequence[np.ndarray], columns: int, captions: Sequence[str] = ()) -> np.ndarray:
    """Arrange `images` in a grid, each above its caption."""
    columns = min(columns, len(images))
    height = max(image.shape[0] for image in images) + (22 if captions else 4)
    width = max(image.shape[1] for image in images) + 4
    canvas = np.full((-(-len(images) // columns) * height, columns * width, 3), 40, np.uint8)
    for index, image in enumerate(images):
        top, left = index // columns * height + 2, index % columns * width + 2
        canvas[top : top + image.shape[0], left : left + image.shape[1]] = image
        if captions:
            text = captions[index].encode("ascii", "replace").decode()[: width // 8]
            text_origin = left + 2, top + image.shape[0] + 14
            cv2.putText(canvas, text, text_origin, cv2.FONT_HERSHEY_SIMPLEX, 0.4, (255, 255, 255), 1, cv2.LINE_AA)
    return canvas
