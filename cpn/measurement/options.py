"""The prediction options, from which the library, the commands and the napari plugin derive theirs.

Sizes may be in microns, as in diameter="10um" or min_area="20um2".
"""

import math
import re
import reprlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError

from cpn.config import types
from cpn.config.keys import ReadOptions
from cpn.config.settings import reject_unknown_names, to_json_value
from cpn.utils.errors import InputError

if TYPE_CHECKING:  # --help imports this module, and must not load the image readers
    from cpn.io.images.stack import Image, Stack

#: Tiles start and end at multiples of this, so that a network pools the same pixels in every tile.
TILE_ALIGNMENT = 32
DEFAULT_TILE_SIZE = 1024

#: The options that accept microns, with their number of dimensions.
_DIMENSIONS = {"diameter": 1, "nuclear_diameter": 1, "ring": 1, "min_area": 2, "max_area": 2, "min_volume": 3}
_MICRON_SIZE_PATTERN = re.compile(
    r"\s*([0-9]*\.?[0-9]+)\s*(?:[u\u00b5\u03bc]m|microns?)\^?([23\u00b2\u00b3]?)\s*", re.IGNORECASE
)
_EXPONENTS = {"2": 2, "3": 3, "\u00b2": 2, "\u00b3": 3}
_MAX_RING_WIDTH = 256
#: The modes of `z` and `t` under which every plane is segmented.
PLANE_MODES = ("stitch", "each", "track")


def align_up(length: int) -> int:
    return -(-length // TILE_ALIGNMENT) * TILE_ALIGNMENT


def resolve_tile_sizes(tile: int, overlap: int | None) -> tuple[int, int]:
    """Round `tile` and `overlap` up to `TILE_ALIGNMENT`. The default overlap is 128, or half of a small tile."""
    aligned_tile = align_up(tile)
    if overlap is None:
        overlap = min(128, aligned_tile // 2 // TILE_ALIGNMENT * TILE_ALIGNMENT)
    if aligned_tile < 2 * TILE_ALIGNMENT or not 0 <= align_up(overlap) < aligned_tile:
        raise InputError(
            f"tile ({tile}) must be 64 or more, and overlap ({overlap}) must be smaller than tile when both are "
            f"rounded up to multiples of {TILE_ALIGNMENT}."
        )
    return aligned_tile, align_up(overlap)


def get_unit(option: str) -> str:
    return "um" if _DIMENSIONS[option] == 1 else f"um{_DIMENSIONS[option]}"


def parse_microns(option: str, value: Any) -> float | None:
    """Parse a size such as "10um". Return None if `value` is not a string with a micron unit."""
    match = _MICRON_SIZE_PATTERN.fullmatch(value) if isinstance(value, str) else None
    if match is None:
        return None
    if _EXPONENTS.get(match[2], 1) != _DIMENSIONS[option] or not float(match[1]):
        raise InputError(
            f'The option "{option}" is {value!r}. Expected a number of pixels or a size such as 10{get_unit(option)}.'
        )
    return float(match[1])


def to_pixels(option: str, microns: float, image: "Image | Stack") -> float:
    """Convert a length, area or volume from microns to the image's pixels or voxels."""
    dimensions, z_step = _DIMENSIONS[option], image.calibration.z_step
    if image.pixel_size is None or (dimensions == 3 and z_step is None):
        missing, flag = ("pixel size", "--pixel-size") if image.pixel_size is None else ("z-step", "--z-step")
        raise InputError(
            f'{image.path}: has no {missing} in its metadata, which "{option}" in microns requires. Add {flag}.'
        )
    area = math.prod(image.pixel_size)
    return microns / {1: math.sqrt(area), 2: area, 3: area * (z_step or 1)}[dimensions]


@dataclass(frozen=True)
class Flag:
    """Declares the command-line flag of an option, such as --min-area for `min_area`. Other options use --set."""

    #: The placeholder of the value in --help; None for a boolean option.
    metavar: str | None
    help: str
    #: The value if the flag is passed without one; None if a value is required.
    implicit_value: float | None = None


#: The type of an option whose flag can be repeated. A single string is a list of one.
Strings = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
#: The options that are applied to the finished tables, so that changing them does not invalidate a segmentation.
ANALYSIS_OPTION_NAMES = ("derive", "classify", "group_by")
#: Marks an option that only applies to a model, so that `cpn measure` rejects it.
NEEDS_MODEL = "needs model"


class Options(ReadOptions):
    """The validated options of a prediction. Options that are None default to the values in the model file.

    `pattern`, `overwrite` and the paths in `mask` and `parents` are read by the callers of `segment`, not by `segment`
    itself.
    """

    channels: Annotated[types.Channels | None, NEEDS_MODEL] = None
    series: Annotated[
        types.NonNegativeInt | None, Flag("N", "the index of the image in a file that contains several")
    ] = None
    level: Annotated[types.NonNegativeInt, Flag("N", "the pyramid level (default: 0, the highest resolution)")] = 0
    data_norm_method: Annotated[types.Normalisation | None, NEEDS_MODEL] = None
    score_thresh: Annotated[types.Fraction | None, NEEDS_MODEL] = None
    nms_thresh: Annotated[types.Fraction | None, NEEDS_MODEL] = None
    tile: Annotated[
        types.PositiveInt, NEEDS_MODEL, Flag("N", f"the side length of a tile in pixels (default: {DEFAULT_TILE_SIZE})")
    ] = DEFAULT_TILE_SIZE
    overlap: Annotated[
        types.NonNegativeInt | None,
        NEEDS_MODEL,
        Flag("N", "the overlap of tiles in pixels, which must exceed the largest object (default: 128)"),
    ] = None
    batch: Annotated[
        types.PositiveInt | None,
        NEEDS_MODEL,
        Flag("N", "the number of tiles per forward pass (default: 4 on a GPU, else 1)"),
    ] = None
    amp: Annotated[bool, NEEDS_MODEL] = True
    scale: Annotated[
        types.Scale | None,
        NEEDS_MODEL,
        Flag("X", "resize by X times the model's rescale instead of estimating the scale"),
    ] = None
    diameter: Annotated[
        types.PositiveFloat | Literal["auto"] | None,
        NEEDS_MODEL,
        Flag("PX|auto", "the typical object diameter, in pixels or as 10um; auto estimates it for each experiment"),
    ] = None
    nuclei_per_cell: Annotated[
        Literal["one", "many", "off"] | None,
        NEEDS_MODEL,
        Flag(
            "one|many|off",
            "with a nuclear channel: give each nucleus its own cell (default of whole-cell models), allow several "
            "nuclei per cell, or do not segment nuclei",
        ),
    ] = None
    nuclear_diameter: Annotated[
        types.PositiveFloat | None,
        NEEDS_MODEL,
        Flag("PX", "the typical diameter of the cells' nuclei, in pixels or as 10um (default: estimated)"),
    ] = None
    tta: Annotated[bool, NEEDS_MODEL, Flag(None, "merge the results of eight flips and rotations")] = False
    min_area: Annotated[types.NonNegativeFloat, Flag("PX", "drop objects below this area, in pixels or as 20um2")] = 0
    max_area: Annotated[types.PositiveFloat | None, Flag("PX", "drop objects above this area")] = None
    min_volume: Annotated[
        types.NonNegativeFloat, Flag("VOXELS", "drop 3D objects below this volume, in voxels or as 50um3")
    ] = 0
    #: An object lies in the region, or in the mask, if its centre does.
    region: Annotated[
        Annotated[list[types.NonNegativeInt], Field(min_length=4, max_length=4)] | None,
        Flag("X,Y,W,H", "keep only the objects in this rectangle"),
    ] = None
    mask: Annotated[
        str | None,
        Flag(
            "FILE|DIR",
            "keep only the objects in these annotations, or where this image, at any resolution, is not zero",
        ),
    ] = None
    #: The maximum standard deviation of the normalised intensity in a skipped tile.
    skip_blank: Annotated[
        types.Fraction | None, NEEDS_MODEL, Flag("STD", "skip tiles of uniform intensity (default STD: 0.01)", 0.01)
    ] = None
    full_resolution: Annotated[
        bool, Flag(None, "with --level, write ROIs and GeoJSON in the coordinates of level 0")
    ] = False
    z: Annotated[
        Literal["stitch", "each", "max", "mean"] | types.NonNegativeInt | None,
        Flag(
            "stitch|each|max|mean|N",
            "for z-stacks: stitch 3D objects, segment each plane separately, project, or use plane N (from 0)",
        ),
    ] = None
    t: Annotated[
        Literal["each", "track"] | types.NonNegativeInt | None,
        Flag("each|track|N", "for time-lapses: segment each frame separately, track objects, or use frame N (from 0)"),
    ] = None
    pattern: Annotated[
        str | None, Flag("REGEX", "groups named channel, z and t join files; other groups become columns")
    ] = None
    pixel_size: Annotated[
        types.PositiveFloat | None, Flag("UM", "microns per pixel, for files that do not specify it")
    ] = None
    z_step: Annotated[
        types.PositiveFloat | None, Flag("UM", "microns between planes, overriding the file's metadata")
    ] = None
    #: One name per channel; overrides the image's metadata.
    channel_names: Annotated[list[str], Field(min_length=1)] | None = None
    ring: Annotated[
        Annotated[int, Field(strict=True, ge=1, le=_MAX_RING_WIDTH)] | None,
        Flag("PX", "also measure a band of this width around each object"),
    ] = None
    parents: Annotated[
        str | None, Flag("DIR", "labels or annotations that contain the objects, such as the cells of nuclei")
    ] = None
    derive: Annotated[
        Strings, Flag("NAME=EXPRESSION", "add a column, as in 'ratio=mean_GFP/ring_mean_GFP'; can be repeated")
    ] = Field(default=[])
    classify: Annotated[
        Strings,
        Flag(
            "NAME=CONDITION",
            "give each object the first class whose condition holds, as in 'positive=od_dab>0.03' or "
            "'positive=od_dab>auto(od_dab)'; can be repeated",
        ),
    ] = Field(default=[])
    group_by: Annotated[
        Strings, Flag("COLUMN", "write summary.csv by a column of images.csv, or by region_name; can be repeated")
    ] = Field(default=[])
    #: Also replace files that cpn did not write, or that were modified since. Several commands share its flag.
    overwrite: bool = False

    @property
    def has_fixed_diameter(self) -> bool:
        return isinstance(self.diameter, float)

    def is_specified(self, name: str) -> bool:
        """Return whether the size option `name` is set, in pixels or in microns."""
        return bool(getattr(self, name)) or name in getattr(self, "microns", ())

    def convert_to_pixels(self, image: "Image | Stack") -> "Options":
        """Return the options for `image`, with all sizes in pixels."""
        return self

    @property
    def has_analysis(self) -> bool:
        return any(getattr(self, name) for name in ANALYSIS_OPTION_NAMES)

    @property
    def kept_axes(self) -> str:
        """The axes that results have besides Y and X: "", "T", "Z" or "TZ"."""
        return "".join(axis for axis, mode in (("T", self.t), ("Z", self.z)) if mode in PLANE_MODES)


#: The names of the options that `cpn predict` and `cpn measure` accept.
PREDICT_OPTION_NAMES = tuple(Options.model_fields)
MEASURE_OPTION_NAMES = tuple(name for name, field in Options.model_fields.items() if NEEDS_MODEL not in field.metadata)
FLAGS = {
    name: item for name, field in Options.model_fields.items() for item in field.metadata if isinstance(item, Flag)
}


class OptionsInMicrons(Options):
    """Options with sizes in microns, which are converted per image. The matching pixel fields keep their defaults."""

    microns: dict[str, float]

    @property
    def has_fixed_diameter(self) -> bool:
        return "diameter" in self.microns or super().has_fixed_diameter

    def convert_to_pixels(self, image: "Image | Stack") -> Options:
        sizes = {name: to_pixels(name, size, image) for name, size in self.microns.items()}
        if "ring" in sizes:
            sizes["ring"] = max(1, round(sizes["ring"]))
        try:
            return make_options(self.model_dump(exclude={"microns"}) | sizes)
        except InputError as error:
            raise InputError(f"{image.path}: after converting microns to pixels: {error}") from None


def _validate_combination(options: Options) -> None:
    resolve_tile_sizes(options.tile, options.overlap)
    if options.derive or options.classify:
        from cpn.measurement.analysis.rules import Rules  # imports NumPy, which --help does not need

        Rules.parse(options.derive, options.classify)
    if options.min_area > (options.max_area or float("inf")):
        raise InputError(f"min_area ({options.min_area:g}) must not exceed max_area ({options.max_area:g}).")
    if options.stack is not None and options.z is not None and options.t is not None:
        raise InputError('The setting "stack" has no effect when both --z and --t are set. Remove it.')
    if options.z_step is not None and options.z not in PLANE_MODES:
        raise InputError("--z-step requires --z stitch or --z each. Add one of them, or remove --z-step.")
    if options.min_volume and options.z != "stitch":
        raise InputError("--min-volume applies to 3D objects. Add --z stitch, or use --min-area.")
    if options.t == "track" and options.z == "each":
        raise InputError("--t track cannot be combined with --z each. Use --z stitch, max, mean or N.")


def make_options(values: dict[str, Any]) -> Options:
    """Validate the user's `values`. Raise `InputError` for the first invalid one."""
    reject_unknown_names(values, PREDICT_OPTION_NAMES, "Prediction", "option")
    microns = {name: size for name in _DIMENSIONS if (size := parse_microns(name, values.get(name))) is not None}
    other_values = to_json_value(
        {name: value for name, value in values.items() if name not in microns}, "Prediction options"
    )
    try:
        options = (
            OptionsInMicrons.model_validate(other_values | {"microns": microns})
            if microns
            else Options.model_validate(other_values)
        )
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        reasons = dict.fromkeys(item["msg"] for item in error.errors() if item["loc"][0] == name)
        raise InputError(
            f'The option "{name}" is {reprlib.repr(other_values[name])}: {"; or ".join(reasons)}.'
        ) from None
    _validate_combination(options)
    return options
