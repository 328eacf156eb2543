"""The channels, normalisation and scale that were selected for an image or an experiment."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from cpn.io.images.stack import Image, Stack
from cpn.transforms.blur import Blur, apply_blur
from cpn.transforms.channels import ChannelSelection, format_channels
from cpn.transforms.normalisation import NormalisedPlane
from cpn.transforms.stains import ChannelFeatures
from cpn.utils.channel_lists import InputChannels
from cpn.utils.image_warnings import ImageWarning, WarningCode

#: Number of planes from which the representative plane of a stack is selected.
_CANDIDATE_PLANE_COUNT = 7


class ScaleSelection(NamedTuple):
    """A scale factor and its source."""

    #: The factor by which the image is rescaled.
    factor: float
    #: The source: "given", "diameter", "model", "pixel size", "image" or "experiment".
    reason: str
    warning: ImageWarning | None = None

    @property
    def is_estimated(self) -> bool:
        """Whether the factor was estimated from detected objects."""
        return self.reason in ("image", "experiment")


def _parse_scale(values: Sequence[Any] | None) -> ScaleSelection | None:
    if values is None:
        return None
    factor, reason, warning = values
    return ScaleSelection(factor, reason, warning and ImageWarning(WarningCode(warning[0]), warning[1]))


@dataclass(frozen=True)
class Preprocessing:
    """The estimates that all images of an experiment share. Fields that are None are determined per image."""

    experiment: str | None = None
    #: One entry per channel. With the channel names, they determine the channel selection.
    channel_features: Sequence[ChannelFeatures] | None = None
    scale: ScaleSelection | None = None
    #: The colour of the blank glass in brightfield images.
    white_level: tuple[float, ...] | None = None
    #: The scale of the nucleus model, if cells are segmented with their nuclei.
    nuclear_scale: ScaleSelection | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the fields as plain JSON values."""
        return dict(json.loads(json.dumps(vars(self))))

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Invert `to_json`."""
        features, white_level = values["channel_features"], values["white_level"]
        return cls(
            values["experiment"],
            features and [ChannelFeatures(*channel_values) for channel_values in features],
            _parse_scale(values["scale"]),
            white_level and tuple(white_level),
            _parse_scale(values.get("nuclear_scale")),
        )


NO_EXPERIMENT = Preprocessing()


@dataclass(frozen=True)
class NetworkInput:
    """A `Preprocessing` applied to one image. All planes of a stack share it."""

    #: That of the experiment, with the scale of this image.
    preprocessing: Preprocessing
    #: Per model: the selected channels.
    channel_selections: list[ChannelSelection]
    blur: Blur
    #: Per model: the intensity statistics of those channels on the stack's representative plane.
    normalised: list[NormalisedPlane]
    #: The input of the nucleus model, if cells are segmented with their nuclei.
    nuclei: "NetworkInput | None" = None

    @property
    def scale_selection(self) -> ScaleSelection:
        assert self.preprocessing.scale is not None
        return self.preprocessing.scale

    @property
    def scale(self) -> float:
        """The factor by which the image is rescaled."""
        return self.scale_selection.factor

    @property
    def channels(self) -> list[InputChannels]:
        """The image channel, or the group of channels, that each input of the first model receives."""
        return list(self.channel_selections[0].inputs)

    def with_preprocessing(self, preprocessing: Preprocessing) -> "NetworkInput":
        """Return the same pixels with the scales of `preprocessing`."""
        nuclei = self.nuclei and replace(self.nuclei, preprocessing=Preprocessing(scale=preprocessing.nuclear_scale))
        return replace(self, preprocessing=preprocessing, nuclei=nuclei)

    def with_plane(self, stack: Stack, t: int, z: int) -> "NetworkInput":
        """Return the network input of the plane (`t`, `z`) of `stack`, the stack that this input was prepared for."""
        image = apply_blur(stack, self.blur).get_plane(t, z)
        normalised = [plane.with_plane(image) for plane in self.normalised]
        return replace(self, normalised=normalised, nuclei=self.nuclei and self.nuclei.with_plane(stack, t, z))

    def to_columns(self, image: Image | Stack) -> dict[str, str | float]:
        """Return the first model's channels, polarity and scale, and their sources, as columns of images.csv."""
        polarity = "inverted" if self.normalised[0].quality.inverted else "kept"
        columns: dict[str, str | float] = {
            "channels": format_channels(image, self.channels),
            "channels_from": self.channel_selections[0].reason,
            "polarity": polarity,
            "scale": self.scale,
            "scale_from": self.scale_selection.reason,
        }
        return columns | {"nuclear_scale": self.nuclei.scale} if self.nuclei else columns


def get_evenly_spaced_indices(length: int, count: int) -> list[int]:
    """Return up to `count` evenly spaced indices below `length`."""
    return sorted({(2 * index + 1) * length // (2 * count) for index in range(count)})


def select_representative_plane(stack: Stack) -> Image:
    """Return the high-contrast plane from which the channels and the scale of `stack` are selected."""
    plane_count = stack.frames * stack.depth
    if plane_count == 1:
        return stack.get_plane()
    planes = (
        stack.get_plane(*divmod(index, stack.depth))
        for index in get_evenly_spaced_indices(plane_count, _CANDIDATE_PLANE_COUNT)
    )
    return max(planes, key=lambda plane: np.nan_to_num(plane.sample_pixels()[::4]).std((0, 1)).sum())
