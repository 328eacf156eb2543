"""The white level of a brightfield image: the colour of its blank glass, to which optical densities are relative."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from cpn.io.images.stack import Stack
from cpn.transforms.channels import is_grey_as_rgb, is_photograph
from cpn.transforms.validity_mask import MaskedImage

#: Red, green and blue, in the image's units.
type Colour = tuple[float, ...]

#: Glass is searched among square blocks of this side length, which averages the noise.
_BLOCK_SIZE = 4
#: The search starts at this percentile of the blocks' brightness, and includes the blocks within this fraction of it.
_START_PERCENTILE, _BRIGHTNESS_TOLERANCE = 99, 0.02
#: The pixels of a block of glass vary by less than this fraction of their mean.
_MAX_GLASS_VARIATION = 0.12
#: A lamp's colour lies between warm and cold white, whereas eosin and haematoxylin absorb green most. These are the
#: minimum ratios of the darkest to the brightest channel, and of green to the geometric mean of red and blue.
_MIN_CHANNEL_RATIO, _MIN_GREEN_RATIO = 0.55, 0.92
#: An image had less light than its experiment if the natural logarithm of the ratio exceeds the first value in all
#: channels, and varies between them by less than the second value times its mean. A stain absorbs unequally.
_MIN_DIMMING, _MAX_DIMMING_SPREAD = 0.08, 0.2


class WhiteLevel(NamedTuple):
    """The colour that has an optical density of 0."""

    colour: Colour
    #: "image", "experiment", or "full scale" if neither shows blank glass.
    source: str

    def to_columns(self) -> dict[str, float | str]:
        """Return the columns of images.csv."""
        values = {f"white_{name}": value for name, value in zip(("red", "green", "blue"), self.colour, strict=True)}
        return {**values, "white_from": self.source}


def _find_glass_in_pixels(pixels: np.ndarray) -> Colour | None:
    """Return the colour of the brightest mode of `pixels` (H x W x 3), or None if it does not look like glass."""
    row_count, column_count = (length // _BLOCK_SIZE for length in pixels.shape[:2])
    blocks = pixels[: row_count * _BLOCK_SIZE, : column_count * _BLOCK_SIZE]
    blocks = blocks.reshape(row_count, _BLOCK_SIZE, column_count, _BLOCK_SIZE, 3).swapaxes(1, 2)
    blocks = blocks.reshape(-1, _BLOCK_SIZE**2, 3)
    brightness = blocks.mean((1, 2), dtype=np.float32)
    if not (is_valid := np.isfinite(brightness)).any():
        return None
    level = np.percentile(brightness[is_valid], _START_PERCENTILE, method="nearest")
    for _ in range(3):  # moves from the bright tail of the noise to its centre
        is_glass = abs(brightness - level) <= _BRIGHTNESS_TOLERANCE * abs(level)
        level = np.percentile(brightness[is_glass], 50, method="nearest")
    glass = blocks[is_glass][:: 1 + np.count_nonzero(is_glass) // 4096].astype(np.float64)
    red, green, blue = colour = np.median(glass.mean(1), 0)
    if (
        colour.min() <= _MIN_CHANNEL_RATIO * colour.max()
        or green**2 < _MIN_GREEN_RATIO**2 * red * blue
        or np.median(glass.std(1)) > _MAX_GLASS_VARIATION * level
    ):
        return None
    return tuple(float(f"{value:.7g}") for value in colour)


def pool_glass_levels(levels: Iterable[Colour | None]) -> Colour | None:
    """Return the brightest of `levels`, because tissue can only darken an estimate, or None if all are None."""
    return max(filter(None, levels), key=sum, default=None)


def _has_stains(stack: Stack) -> bool:
    return is_photograph(stack) and not is_grey_as_rgb(stack)


def find_glass_level(stack: Stack) -> Colour | None:
    """Return the colour of the blank glass in `stack`, or None if it shows none or is not a brightfield image."""
    return _search_planes(stack) if _has_stains(stack) else None


def _search_planes(stack: Stack) -> Colour | None:
    indices = {(0, 0), (stack.frames // 2, stack.depth // 2), (stack.frames - 1, stack.depth - 1)}
    planes = (MaskedImage(stack.get_plane(t, z)) for t, z in sorted(indices))
    return pool_glass_levels(
        _find_glass_in_pixels(plane.read_overview()) for plane in planes if not plane.missing_channels
    )


def _is_dimmed(colour: Colour, reference: Colour) -> bool:
    dimming = np.log(np.divide(reference, colour))
    return bool(abs(dimming).min() > _MIN_DIMMING and np.ptp(dimming) < _MAX_DIMMING_SPREAD * abs(dimming.mean()))


def select_white_level(stack: Stack, experiment_level: Colour | None = None) -> WhiteLevel | None:
    """Return the white level of a brightfield `stack`, or None for any other image.

    Fields share their `experiment_level`, since many show no glass. A whole slide, and a field that had much less or
    more light, use their own glass.
    """
    if not _has_stains(stack):
        return None
    own_level = _search_planes(stack)
    if own_level and (not experiment_level or stack.planes.is_large or _is_dimmed(own_level, experiment_level)):
        return WhiteLevel(own_level, "image")
    if experiment_level:
        return WhiteLevel(tuple(experiment_level), "experiment")
    maximum = float(np.nan_to_num(stack.sample_pixels(), posinf=0).max())
    full_scales = (1, 255, 4095, 65535) if stack.dtype.kind == "f" else (255, 4095, 65535)
    return WhiteLevel((next((level for level in full_scales if maximum <= level), maximum),) * 3, "full scale")
