"""Interpretation of the values of an image that is supplied as a mask."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from cpn.io.images.stack import Image
from cpn.utils.errors import InputError

#: A colour surrounds a mask if it has this fraction of the border pixels.
_MIN_BACKGROUND_BORDER_FRACTION = 0.9
#: Continuous values have more levels than this, and this fraction of their runs along a row is one pixel long.
_MAX_DISCRETE_LEVEL_COUNT, _MIN_UNIT_RUN_FRACTION = 16, 0.4
#: Integer probabilities have an upper half whose median exceeds this fraction of the data type's range.
_MIN_FOREGROUND_PROBABILITY = 0.75


def _get_opaque_mask(pixels: np.ndarray, image: Image) -> np.ndarray:
    """Return which `pixels` (H x W x C, with any alpha) of `image` are neither NaN nor transparent."""
    is_opaque = ~np.isnan(pixels).any(2)
    return np.asarray(is_opaque & (pixels[..., -1] != 0) if image.planes.has_alpha else is_opaque)


def _is_continuous(pixels: np.ndarray) -> bool:
    """Return whether H x W x C `pixels` vary gradually, unlike ids or classes."""
    is_step = (pixels[:, 1:] != pixels[:, :-1]).any(2)
    has_unit_runs = (is_step[:, 1:] & is_step[:, :-1]).sum() > _MIN_UNIT_RUN_FRACTION * is_step.sum()
    return bool(has_unit_runs) and len(np.unique(pixels)) > _MAX_DISCRETE_LEVEL_COUNT


def _find_probability_threshold(values: np.ndarray) -> float | None:
    """Return the value of probability 0.5, or None unless the continuous `values` are probabilities."""
    if values.dtype.kind == "f":
        return 0.5 if values.min() >= 0 and values.max() <= 1 + 1e-3 else None
    max_value = np.iinfo(values.dtype).max
    upper_half = values[values > max_value / 2]
    is_probability = len(upper_half) and np.median(upper_half) > _MIN_FOREGROUND_PROBABILITY * max_value
    return max_value / 2 if is_probability and len(upper_half) < values.size else None


def _find_background(pixels: np.ndarray) -> np.ndarray | None:
    """Return the C values of the background of opaque H x W x C `pixels`, or None if they have none.

    It is 0, unless no pixel is. It is then the colour that surrounds the mask, or else one of exactly two colours: 2 of
    ilastik's classes 1 and 2, otherwise the darker.
    """
    differing = pixels[(pixels != pixels[0, 0]).any(2)]
    if not pixels.any(2).all() or not len(differing):
        return np.zeros(pixels.shape[2])
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    colours, counts = np.unique(border, axis=0, return_counts=True)
    if counts.max() >= _MIN_BACKGROUND_BORDER_FRACTION * len(border):
        return np.asarray(colours[counts.argmax()])
    if (differing != differing[0]).any():
        return None
    darker, brighter = sorted((pixels[0, 0], differing[0]), key=np.mean)
    return np.asarray(brighter if (darker == 1).all() and (brighter == 2).all() else darker)


@dataclass(frozen=True)
class MaskRule:
    """The values of a mask image that are excluded, besides NaN and transparent pixels."""

    image: Image
    #: The C values of the background, or the value that a probability must exceed.
    background: np.ndarray | None = None
    threshold: float | None = None

    @classmethod
    def from_image(cls, image: Image) -> Self:
        """Raise `InputError` if `image` has continuous values that do not determine a selection."""
        overview = image.planes.read_overview()
        is_opaque, pixels = _get_opaque_mask(overview, image), overview[..., : image.channel_count]
        pixels, zero = np.where(is_opaque[..., None], pixels, pixels.dtype.type(0)), np.zeros(image.channel_count)
        is_continuous, is_grey = _is_continuous(pixels), (pixels == pixels[..., :1]).all()
        if is_continuous and is_grey and (threshold := _find_probability_threshold(pixels[is_opaque])):
            return cls(image, threshold=threshold)
        if not is_opaque.all():
            return cls(image, None if is_opaque.any() and not pixels.any() and image.planes.has_alpha else zero)
        background, sums = _find_background(pixels), pixels.sum(2, dtype=float)
        has_class_probabilities = not is_grey and np.ptp(sums) < 0.02 * sums.max()
        if is_continuous and (background is None or has_class_probabilities):
            raise InputError(
                f"{image.path}: has continuous values in {image.channel_count} channel(s) and no background, so as a "
                "mask it would select everything. Save the probabilities of one class, from 0 to 1, or threshold it."
            )
        return cls(image, zero if background is None else background)

    def select_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Return which of the image's H x W x C `pixels`, with any alpha, are selected."""
        is_selected = _get_opaque_mask(pixels, self.image)
        if self.threshold is not None:
            is_selected &= pixels[..., 0] > self.threshold
        if self.background is not None:
            is_selected &= (pixels[..., : self.image.channel_count] != self.background).any(2)
        return is_selected
