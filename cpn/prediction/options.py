"""The keyword options of `Predictor` and `measure`, which may also contain arrays.

`Options` declares the options. The typed dicts only state the argument types of a Python call for type checkers, which
cannot derive them from that class.
"""

import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from cpn.config.types import Normalisation
from cpn.io.images.arrays import Array, to_array, to_pyramid
from cpn.measurement.options import Options, make_options
from cpn.prediction.batch.inputs import validate_pattern_groups
from cpn.prediction.prediction import Prediction


class MeasureOptions(TypedDict, total=False):
    """The keyword options of `measure`. They are the flags of `cpn measure`."""

    channel_names: Sequence[str] | None
    axes: str | None
    stack: Literal["max", "mean"] | int | None
    series: int | None
    level: int
    z: Literal["stitch", "each", "max", "mean"] | int | None
    t: Literal["each", "track"] | int | None
    pattern: str | None
    pixel_size: float | None
    z_step: float | None
    #: Sizes are in pixels, or in microns as in "20um2", "50um3" and "2um".
    min_area: float | str
    max_area: float | str | None
    min_volume: float | str
    ring: int | str | None
    region: Sequence[int] | None
    #: Each is a file, a directory, an array or a `Prediction`, or a list with one array or `Prediction` per image.
    mask: str | os.PathLike[str] | Prediction | Array | None
    parents: str | os.PathLike[str] | Prediction | Array | None
    #: Each is one string or a list, as in derive="ratio=mean_GFP/ring_mean_GFP" and group_by=["plate", "well"].
    derive: str | Sequence[str]
    classify: str | Sequence[str]
    group_by: str | Sequence[str]
    split_labels: bool | None
    full_resolution: bool
    overwrite: bool


class PredictOptions(MeasureOptions, total=False):
    """The keyword options of `Predictor`, of its calls and of `run`. They are the flags of `cpn predict`."""

    channels: int | str | Sequence[int | str | list[int] | list[str] | list[int | str]] | None
    data_norm_method: Normalisation | None
    scale: float | None
    #: Pixels, "auto", or microns as in "10um".
    diameter: float | str | None
    nuclei_per_cell: Literal["one", "many", "off"] | None
    nuclear_diameter: float | str | None
    score_thresh: float | None
    nms_thresh: float | None
    tile: int
    overlap: int | None
    batch: int | None
    amp: bool
    tta: bool
    skip_blank: float | None


@dataclass(frozen=True)
class ValidatedOptions:
    #: `mask` and `parents` are None here if they were passed as arrays.
    options: Options
    #: The `mask` and `parents` arrays, by option name. A list contains one array per image.
    arrays: dict[str, Array | list[Array]]


def is_list_of_images(value: Any) -> bool:
    """Return whether `value` contains several images. Nested lists of numbers and multiscale lists are one image."""
    if not isinstance(value, list | tuple) or any(isinstance(item, list | tuple | numbers.Number) for item in value):
        return False
    return to_pyramid(value) is None


def convert_to_array(value: Any, description: str) -> Array:
    return to_array(value.labels if isinstance(value, Prediction) else value, description)


def validate_options(user_options: Mapping[str, Any]) -> ValidatedOptions:
    values, arrays = dict(user_options), {}
    for name, description in (("mask", "mask"), ("parents", "label image")):
        if isinstance(values.get(name), str | os.PathLike | None):
            continue
        value = values.pop(name)
        is_list = is_list_of_images(value)
        arrays[name] = (
            [convert_to_array(item, description) for item in value] if is_list else convert_to_array(value, description)
        )
        if name == "parents" and all(isinstance(item, Prediction) for item in (value if is_list else [value])):
            values["split_labels"] = False
    options = make_options(values)
    validate_pattern_groups(options.pattern)
    return ValidatedOptions(options, arrays)
