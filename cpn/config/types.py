"""The value types of the settings."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _coerce_integer(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _coerce_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _coerce_class_spec(value: Any) -> Any:
    return {value: {}} if isinstance(value, str) else value


def _validate_class_spec(value: dict[str, Any]) -> dict[str, Any]:
    if len(value) != 1:
        raise ValueError('it should name one class, as {"Name": {arguments}}')
    return value


def _validate_pattern(value: str) -> str:
    try:
        re.compile(value)
    except re.error as error:
        raise ValueError(f"it is not a regular expression ({error})") from None
    return value


def _validate_axes(value: str) -> str:
    value = value.upper()
    if not set("YX") <= set(value) <= set("TZCYX") or len(set(value)) < len(value):
        raise ValueError('it should have Y, X and any of T, Z and C once each, such as "ZCYX"')
    return value


NonNegativeInt = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_coerce_integer)]
PositiveInt = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_coerce_integer)]
SideLength = Annotated[int, Field(ge=16, le=8192), BeforeValidator(_coerce_integer)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
ProperFraction = Annotated[float, Field(ge=0, lt=1)]
Scale = Annotated[float, Field(ge=1 / 16, le=16)]
Size = Annotated[list[SideLength], Field(min_length=2, max_length=2)]
FractionPair = Annotated[list[Fraction], Field(min_length=2, max_length=2)]
Means = Annotated[list[float], Field(min_length=1), BeforeValidator(_coerce_list)]
Deviations = Annotated[list[PositiveFloat], Field(min_length=1), BeforeValidator(_coerce_list)]
_ChannelGroup = Annotated[list[NonNegativeInt | str], Field(min_length=1)]
Channels = Annotated[list[NonNegativeInt | str | _ChannelGroup], Field(min_length=1), BeforeValidator(_coerce_list)]
ClassSpec = Annotated[
    dict[str, dict[str, Any]], BeforeValidator(_coerce_class_spec), AfterValidator(_validate_class_spec)
]
Pattern = Annotated[str, AfterValidator(_validate_pattern)]
Axes = Annotated[str, AfterValidator(_validate_axes)]
Normalisation = Literal["prov", "cstm", "rand-mix", "oriented", "stained", "centred"]
Features = str | Annotated[list[str], Field(min_length=1)]


class StrictModel(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )


class NormalDistribution(StrictModel):
    loc: PositiveFloat
    scale: NonNegativeFloat


class LossWeights(StrictModel):
    score_fg: NonNegativeFloat = 1.0
    score_bg: NonNegativeFloat = 2.0
    fourier: NonNegativeFloat = 1.0
    location: NonNegativeFloat = 1.0
    contour: NonNegativeFloat = 1.5
    refinement: NonNegativeFloat = 1.0
    boxes: NonNegativeFloat = 0.88
    iou: NonNegativeFloat = 1.0
    uncertainty: NonNegativeFloat = 1.0


class DataSource(StrictModel):
    kind: Literal["labelled", "pseudo", "simulated", "synthetic"] = "labelled"
    """The type of source: `labelled` images, `pseudo` label files, `simulated` microscopy or `synthetic` cells."""
    path: str | None = None
    """A directory, an H5 file or a glob of H5 files, relative to the input directory or the working directory."""
    labels: str | None = None
    """The directory of labels, if `path` contains only images."""
    role: Literal["train", "val", "test"] = "train"
    """The split that the source belongs to: `train`, `val` or `test`."""
    repeats: PositiveInt = 1
    """The number of times that each image appears per epoch."""
    draw: PositiveInt | None = None
    """Sample this many images per epoch instead of using all of them."""
    images: PositiveInt = 64
    """The number of simulated or synthetic images. In training, a simulated image is a new scene every time."""
    size: SideLength = 128
    """The side length of simulated or synthetic images, in pixels. Simulated training scenes have the crop size."""
    objects: Literal["cells", "nuclei"] = "cells"
    """The objects of a simulated source: whole `cells` or `nuclei`."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"kind": value} if value in ("simulated", "synthetic") else {"path": value}
        return value

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        is_generated = self.kind in ("simulated", "synthetic")
        if is_generated == (self.path is not None):
            raise ValueError('a source needs either a "path", or the "kind" "simulated" or "synthetic"')
        if not is_generated and (self.images, self.size) != (64, 128):
            raise ValueError('"images" and "size" describe simulated and synthetic sources; a directory goes in "path"')
        if self.kind != "simulated" and self.objects != "cells":
            raise ValueError('"objects" describes a source of "kind": "simulated"')
        if self.labels is not None and self.kind != "labelled":
            raise ValueError('only a labelled source has a directory of "labels"')
        if self.draw is not None and self.repeats != 1:
            raise ValueError('set "repeats" or "draw", not both')
        if self.role != "train" and (self.draw or self.repeats != 1 or self.kind == "pseudo"):
            raise ValueError("repeats, draws and pseudo-labels are for training sources only")
        return self


Sources = Annotated[list[DataSource], Field(min_length=1), BeforeValidator(_coerce_list)]
