"""The model metadata that prediction needs besides the network. Model files and exports store it as JSON."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import ConfigDict, Field, ValidationError, field_serializer

from cpn.config.types import (
    Axes,
    Channels,
    Fraction,
    NonNegativeInt,
    Normalisation,
    PositiveFloat,
    PositiveInt,
    Scale,
    StrictModel,
)
from cpn.utils.errors import InputError

#: The fields that control how a file becomes the network input. Schedule keys have the same names.
PREPROCESSING_KEYS = ("data_norm_method", "channels", "axes", "stack", "rescale")
#: The maximum points per contour and refinement iterations that a model may specify.
MAX_SAMPLES, MAX_ITERATIONS = 2**14, 1000
#: The score threshold of a multi-class model whose stored value was never applied, because celldetection and older
#: formats select proposals by argmax.
ARGMAX_SCORE_THRESHOLD = 0.5


class Thresholds(NamedTuple):
    """The parameters that turn proposals into objects. Validation tunes all three."""

    score: Fraction
    nms: Fraction
    #: Whether flow decoding produces the contours. Model files store it under this name.
    finish: bool = False


class ModelMetadata(StrictModel):
    model_config = ConfigDict(strict=False)

    thresholds: Thresholds
    #: None in files that celldetection saved.
    data_norm_method: Normalisation | None = None
    channels: Channels | None = None
    axes: Axes | None = None
    stack: Literal["max", "mean"] | NonNegativeInt | None = None
    rescale: Scale = 1.0
    #: The names of the classes 1, 2, ...
    class_names: list[str] | None = None
    #: The maximum channel count of a training image, and the channel names.
    trained_channels: PositiveInt | None = None
    channel_names: list[str] | None = None
    #: The role of each input channel, by which prediction finds it among an image's stains. The model segments the
    #: first; the others are optional. A network with three inputs and one role takes grey or RGB.
    channel_roles: Annotated[list[Literal["nuclei", "cells"]], Field(min_length=1, max_length=2)] | None = None
    #: Microns per pixel of the training images, for which `rescale` holds.
    pixel_size: PositiveFloat | None = None
    #: The typical object diameter, in pixels at the network's scale.
    diameter: PositiveFloat | None = None
    #: Whether each image's scale is estimated from its objects unless the user specifies one.
    auto_diameter: bool = False
    #: Credits for the training data: one line per data set, with its licence and, if it has one, "doi:...".
    credits: list[str] | None = None

    @field_serializer("thresholds")
    def _serialize_thresholds(self, thresholds: Thresholds) -> dict[str, Any]:
        return thresholds._asdict()

    def replace_fields(self, **fields: Any) -> Self:
        return self.model_validate(dict(self) | fields)


def make_metadata_error(path: Path, error: ValidationError) -> InputError:
    first_error = error.errors()[0]
    location = ".".join(map(str, first_error["loc"])) or "top level"
    return InputError(
        f"{path}: its metadata is malformed ({location:.80}: {first_error['msg']}). Copy or save the model again."
    )
