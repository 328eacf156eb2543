"""Combination of several channels, such as the markers of a panel, into one network input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cpn.io.images.planes import Planes
from cpn.io.images.raw import RawArray, SliceIndex
from cpn.io.images.stack import Image, Stack
from cpn.transforms.channels import format_channels
from cpn.transforms.intensity_statistics import IntensityStatistics
from cpn.utils.channel_lists import InputChannels, flatten_channels, to_group


@dataclass(frozen=True)
class ChannelMixer:
    """Sums the channels of each input, after subtracting their backgrounds and dividing them by their contrasts.

    The coefficients are constant for a whole image or stack, so a value does not depend on the window that is read.
    """

    #: The image channels of each network input.
    inputs: Sequence[InputChannels]
    #: The background and the weight of each image channel in `inputs`.
    coefficients: dict[int, tuple[float, float]]

    @classmethod
    def from_statistics(cls, inputs: Sequence[InputChannels], intensity: IntensityStatistics) -> "ChannelMixer":
        """`intensity` describes `flatten_channels(inputs)`. A channel that contains only noise gets the weight 0."""
        backgrounds, weights = np.median(intensity.background, (1, 2)), (intensity.occupancy > 0) / intensity.contrast
        pairs = zip(backgrounds.tolist(), weights.tolist(), strict=True)
        return cls(inputs, dict(zip(flatten_channels(inputs), pairs, strict=True)))

    def _read_combined(self, raw: RawArray, axis: int, index: SliceIndex) -> np.ndarray:
        first, last = min(self.coefficients), max(self.coefficients)
        pixels = np.moveaxis(raw.read((*index[:axis], slice(first, last + 1), *index[axis + 1 :])), axis, 0)
        groups = [to_group(channels) for channels in self.inputs[index[axis]]]
        sums = np.zeros((len(groups), *pixels.shape[1:]), np.float32)
        for total, group in zip(sums, groups, strict=True):
            has_value = np.zeros(total.shape, bool)
            for channel in sorted(group):
                background, weight = self.coefficients[channel]
                values = np.subtract(pixels[channel - first], background, dtype=np.result_type(pixels, np.float32))
                is_finite = np.isfinite(values)
                total += weight * np.where(is_finite, values, 0)
                has_value |= is_finite
            total[~has_value] = np.nan
        return np.moveaxis(sums, 0, axis)

    def create_view[Pixels: Image | Stack](self, image: Pixels) -> Pixels:
        """Return a float32 view of `image` with one channel per input. A pixel is NaN if it is in all its sources."""
        planes = image.planes
        raw, axis = planes.raw, planes.axes.index("C")
        acquired = Planes(planes.path, raw, planes.axes).get_acquired_mask()
        combined = replace(
            raw,
            shape=(*raw.shape[:axis], len(self.inputs), *raw.shape[axis + 1 :]),
            dtype=np.dtype(np.float32),
            read=partial(self._read_combined, raw, axis),
            read_missing=raw.read_missing and partial(self._read_missing, raw, axis),
            axes=planes.axes,
            alpha=None,
            channel_names=image.channel_names and tuple(format_channels(image, [group]) for group in self.inputs),
            acquired=None
            if raw.acquired is None
            else np.stack([acquired[..., to_group(group)].any(2) for group in self.inputs], 2),
        )
        return type(image)(Planes(planes.path, combined, planes.axes, planes.t, planes.z))

    def _read_missing(self, raw: RawArray, axis: int, index: SliceIndex) -> np.ndarray:
        assert raw.read_missing is not None
        mask = raw.read_missing((*index[:axis], slice(None), *index[axis + 1 :]))
        mask = np.broadcast_to(mask, (*mask.shape[:axis], raw.shape[axis], *mask.shape[axis + 1 :]))
        return np.stack([mask.take(to_group(group), axis).all(axis) for group in self.inputs[index[axis]]], axis)
