"""Channel selection that does not depend on a model's channel names, shared by training and prediction."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from cpn.io.images.planes import Planes
from cpn.io.images.raw import RawArray, SliceIndex, average_along_axis
from cpn.io.images.stack import Image, Stack
from cpn.transforms.validity_mask import Padding
from cpn.utils.channel_lists import GROUP_SEPARATOR, Channel, InputChannels, to_group
from cpn.utils.errors import InputError
from cpn.utils.image_warnings import ImageWarning

#: A colour image shows transmitted light if its median brightness exceeds this fraction of white.
_MIN_TRANSMITTED_BRIGHTNESS = 0.3
#: Confluent multi-stain fluorescence can be as bright, but most of its pixels have a channel below this fraction.
_MIN_DARKEST_CHANNEL = 0.12
#: In dim transmitted light, the median lies above this fraction of the value range, and all colours correlate this
#: much. The median of fluorescence lies near its background.
_MIN_TRANSMITTED_MEDIAN_POSITION, _MIN_TRANSMITTED_CORRELATION = 0.4, 0.35
#: Its darkest structures transmit less than this fraction of the light. Mere shading does not reach it.
_MAX_DARKEST_TRANSMITTANCE = 0.8
#: In pixels of the sample, which has every fourth row and column.
_SHADING_KERNEL_SIZE = 25, 25


def _absorbs_light(pixels: np.ndarray, is_valid: np.ndarray) -> bool:
    """Return whether the colours of the valid `pixels` (H x W x 3) darken together from a bright level."""
    import cv2

    values = pixels[is_valid].astype(np.float32)
    darkest, brightest = np.percentile(values.mean(1), (0.1, 99.9))
    if not 0 <= darkest < _MAX_DARKEST_TRANSMITTANCE * brightest:
        return False
    if np.median(values.min(1)) <= _MIN_DARKEST_CHANNEL * brightest:
        return False
    # Haze and shading, which all channels of fluorescence share, are subtracted.
    sums, weights = (
        cv2.blur(np.where(is_valid[..., None], array, 0).astype(np.float32), _SHADING_KERNEL_SIZE)[is_valid]
        for array in (pixels, np.ones(3))
    )
    details = values - sums / weights
    low, median, high = np.percentile(details.mean(1), (0.1, 50, 99.9))
    return bool(
        median - low > _MIN_TRANSMITTED_MEDIAN_POSITION * (high - low)
        and np.ptp(details, axis=0).all()
        and np.corrcoef(details.T).min() > _MIN_TRANSMITTED_CORRELATION
    )


def is_photograph(image: Image | Stack) -> bool:
    """Return whether the channels are the colours of transmitted light. Otherwise each is a stain, even in RGB.

    The rule holds for three channels of any type, unless they are named after something other than colours.
    """
    if image.channel_count != 3 or (image.channel_names and not image.is_rgb):
        return False
    sample = image.sample_pixels()[::4, ::4]
    is_valid = np.isfinite(sample).all(2) & ~Padding.from_pixels(sample).compute_mask(sample).view(bool)
    if not len(values := sample[is_valid].astype(np.float32)):
        return False
    full_scale = 255 if sample.dtype == np.uint8 else values.max()
    is_bright = (
        np.median(values.mean(1)) > _MIN_TRANSMITTED_BRIGHTNESS * full_scale
        and np.median(values.min(1)) > _MIN_DARKEST_CHANNEL * full_scale
    )
    return bool(image.is_rgb and is_bright) or _absorbs_light(sample, is_valid)


def is_grey_as_rgb(image: Image | Stack) -> bool:
    return image.channel_count == 3 and bool(((sample := image.sample_pixels()) == sample[..., :1]).all())


def resolve_channel_indices(
    image: Image | Stack, requested: Sequence[Channel | list[Channel]] | None, in_channels: int
) -> list[InputChannels]:
    """Return the indices of the `requested` channels, or of all. Greyscale saved as RGB counts as one channel.

    Only a photograph may have more than `in_channels` channels; it is then converted with `convert_to_grey`.
    """
    if requested is not None:
        return image.resolve_channels(requested)
    if is_grey_as_rgb(image):
        return [0]
    if image.channel_count > in_channels and not is_photograph(image):
        names = f" ({', '.join(image.channel_names)})" if image.channel_names else ""
        raise InputError(
            f"{image.path}: has {image.channel_count} channels{names}, but the network takes {in_channels}. Choose "
            f'some with "channels", such as [0], or train with "in_channels": {image.channel_count}.'
        )
    return list(range(image.channel_count))


def _read_grey(raw: RawArray, axis: int, index: SliceIndex) -> np.ndarray:
    return average_along_axis(raw.read((*index[:axis], slice(0, 3), *index[axis + 1 :])), axis)


def convert_to_grey[Pixels: Image | Stack](image: Pixels) -> Pixels:
    """Return a single-channel image with the mean of red, green and blue."""
    planes = image.planes
    raw, axis = planes.raw, planes.axes.index("C")
    shape = (*raw.shape[:axis], 1, *raw.shape[axis + 1 :])
    grey = replace(raw, shape=shape, read=partial(_read_grey, raw, axis), channel_names=None, alpha=None, acquired=None)
    return type(image)(Planes(planes.path, grey, planes.axes, planes.t, planes.z))


class ChannelSelection(NamedTuple):
    """The image channels that are passed to a model, and why they were selected."""

    #: The channel or the group of channels of each network input.
    inputs: Sequence[InputChannels]
    #: "given", "model", "all", "name" or "look".
    reason: str
    warning: ImageWarning | None = None
    #: The role assigned to each channel, if the channels were selected by role.
    roles: Sequence[str] = ()

    @property
    def indices(self) -> list[int]:
        """The first channel of each input."""
        return [to_group(channels)[0] for channels in self.inputs]

    def describe(self, image: Image | Stack) -> str:
        if len(self.roles) < 2:
            return f"channel {format_channels(image, self.inputs)}"
        return " and ".join(
            f"{role} from channel {format_channels(image, [channels])}"
            for role, channels in zip(self.roles, self.inputs, strict=True)
        )


def format_channels(image: Image | Stack, inputs: Sequence[InputChannels]) -> str:
    """Join the names of the channels in `inputs`, or their indices if they are unnamed, as in "CD45 + panCK, DAPI"."""
    names = image.channel_names or [str(index) for index in range(image.channel_count)]
    return ", ".join(GROUP_SEPARATOR.join(names[index] for index in to_group(channels)) for channels in inputs)
