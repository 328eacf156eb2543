"""The lazily read array that each format's reader returns, and its calibration in space and time."""

import errno
import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from cpn.io.filenames import CONVERSION_ADVICE
from cpn.utils.errors import InputError, RunError, summarize_error

_MICRONS_PER_UNIT = {
    "pm": 1e-6, "picometer": 1e-6, "\u00e5": 1e-4, "\\u00c5": 1e-4, "angstrom": 1e-4, "nm": 1e-3, "nanometer": 1e-3,
    "um": 1.0, "\u00b5m": 1.0, "\u03bcm": 1.0, "\\u00b5m": 1.0, "micron": 1.0, "micrometer": 1.0,
    "mm": 1e3, "millimeter": 1e3, "cm": 1e4, "centimeter": 1e4, "m": 1e6, "meter": 1e6,
}  # fmt: skip
_SECONDS_PER_UNIT = {
    "us": 1e-6, "usec": 1e-6, "\u00b5s": 1e-6, "microsecond": 1e-6, "ms": 1e-3, "msec": 1e-3, "millisecond": 1e-3,
    "s": 1.0, "sec": 1.0, "second": 1.0, "seconds": 1.0, "min": 60.0, "minute": 60.0, "minutes": 60.0,
    "h": 3600.0, "hr": 3600.0, "hour": 3600.0, "hours": 3600.0, "d": 86400.0, "day": 86400.0,
}  # fmt: skip

SliceIndex = tuple[slice, ...]
SliceReader = Callable[[SliceIndex], np.ndarray]
#: (column, value) pairs for the tables.
Columns = tuple[tuple[str, str], ...]
#: The maximum number of values that are decoded in one call.
MAX_DECODED_VALUES = 2**30
MAX_PLANES = 2**20
MAX_CHANNELS = 1024
PHASES_AVERAGED_WARNING = (
    "it is raw data with several phases or detector elements, as from Airyscan or SIM. Their mean is used. For the "
    "full resolution, process it in the microscope's software first."
)


class ZarrAxis(NamedTuple):
    """An axis of an OME-Zarr image, in the unit of the file."""

    name: str
    unit: str | None
    scale: float
    translation: float


@dataclass(frozen=True)
class Calibration:
    """The spacing of an image in microns and seconds. A field is None if the file does not specify it."""

    #: (height, width) of a pixel at the pyramid level that is read.
    pixel_size: tuple[float, float] | None = None
    z_step: float | None = None
    frame_interval: float | None = None
    #: (z, y, x) of the first pixel.
    origin: tuple[float, float, float] | None = None
    #: Full-resolution pixels per pixel, (y, x).
    level_factor: tuple[float, float] = (1.0, 1.0)
    #: Viewers ignore units, so labels align with an OME-Zarr image only if they repeat its values unconverted.
    zarr_axes: tuple[ZarrAxis, ...] = ()
    #: The acquisition time of each frame, relative to the first. Empty if the file has no timestamps.
    frame_times: tuple[float, ...] = ()

    def with_timestamps(self, timestamps: Sequence[float | None]) -> "Calibration":
        """Return a copy with frame times from `timestamps` (seconds), which override the nominal frame interval.

        Timestamps that are incomplete or not strictly increasing are ignored.
        """
        times = np.array(timestamps, float)
        if len(times) < 2 or not np.isfinite(times).all() or (np.diff(times) <= 0).any():
            return self
        interval = round(float(np.median(np.diff(times))), 9)
        return replace(self, frame_interval=interval, frame_times=tuple((times - times[0]).round(9).tolist()))

    def get_frame_times(self, t: np.ndarray) -> np.ndarray | None:
        """Return the times in seconds of the frame indices `t`, or None if the file has no timing information."""
        if self.frame_times and np.max(t, initial=0) < len(self.frame_times):
            return np.array(self.frame_times)[np.asarray(t, np.intp)]
        return None if self.frame_interval is None else t * self.frame_interval


def parse_decimal(value: Any) -> float:
    """Convert `value` to a float. Text may have a decimal comma, as acquisition software writes in many locales."""
    return float(value.replace(",", ".") if isinstance(value, str) else value)


def _convert_unit(value: Any, factor: float | None) -> float | None:
    try:
        converted = parse_decimal(value) * (factor or 0.0)
    except (TypeError, ValueError):
        return None
    return converted if 0 < converted < math.inf else None


def to_microns(length: Any, unit: Any = "um") -> float | None:
    """Convert `length` to microns. Return None unless it is a positive number and `unit` is a unit of length."""
    return _convert_unit(
        length, _MICRONS_PER_UNIT.get(str(unit).strip().lower().replace("metre", "meter").removesuffix("s"))
    )


def to_seconds(duration: Any, unit: Any = "s") -> float | None:
    return _convert_unit(duration, _SECONDS_PER_UNIT.get(str(unit).strip().lower()))


def make_pixel_size(height: float | None, width: float | None) -> tuple[float, float] | None:
    """Return (`height`, `width`) if both are known, otherwise None."""
    return (height, width) if height and width else None


@dataclass(frozen=True)
class RawArray:
    """An array in its stored layout, which is read on demand, and its metadata."""

    shape: tuple[int, ...]
    dtype: np.dtype
    #: Opens the file, reads one slice per axis and closes it, so that no handle is inherited by a fork.
    read: Callable[[SliceIndex], np.ndarray]
    #: One letter per axis (T, Z, C, Y, X, or ? if unknown); None if the file does not specify them.
    axes: str | None = None
    #: Whether a part of a plane can be read without decoding the rest.
    supports_windows: bool = False
    #: "defined" if the format defines the last channel as alpha; "marked" if only a writer's default tag does.
    alpha: Literal["defined", "marked"] | None = None
    #: Whether the format stores only colours (PNG, BMP), so that channels cannot be label layers.
    is_colour: bool = False
    #: Whether cpn wrote these labels, so that each id is known to be one object.
    has_instance_ids: bool = False
    calibration: Calibration = field(default_factory=Calibration)
    channel_names: tuple[str, ...] | None = None
    #: (height, width) at full resolution, if this is a pyramid level.
    full_size: tuple[int, int] | None = None
    #: The EXIF or TIFF orientation tag, which is not applied; 1 means none.
    orientation: int = 1
    #: Warnings about how the file is read, without the file name.
    warnings: tuple[str, ...] = ()
    #: The T x Z x C mask of acquired planes; None if all were acquired. Missing planes read as zeros.
    acquired: np.ndarray | None = field(default=None, compare=False)
    #: Like `read`, but returns the mask of the pixels in absent tiles or chunks. None if the file has no gaps.
    read_missing: Callable[[SliceIndex], np.ndarray] | None = field(default=None, compare=False)

    def wrap_reads(self, wrapper: Callable[..., np.ndarray], *arguments: Any) -> "RawArray":
        """Return a copy that reads both its pixels and its missing pixels with `wrapper(read, *arguments, index)`."""
        read_missing = self.read_missing and partial(wrapper, self.read_missing, *arguments)
        return replace(self, read=partial(wrapper, self.read, *arguments), read_missing=read_missing)


class ImagePosition(NamedTuple):
    """One image in a multi-image file."""

    #: The value of the setting `series` that reads it.
    series: int
    #: All files that contain its pixels; empty if there is only one.
    files: tuple[str, ...] = ()
    #: Its index in a multi-file acquisition, in which `series` is the index within one file.
    global_index: int | None = None
    #: The path of its group in a Zarr plate.
    group_path: str = ""
    #: Its identifiers in the file, such as well and scene.
    columns: Columns = ()


def make_columns(**names: object) -> Columns:
    """Return (column, value) pairs for the keyword arguments that are not None or empty."""
    return tuple((column, str(name)) for column, name in names.items() if name is not None and name != "")


def cache_per_file[Parsed](parse: Callable[..., Parsed]) -> Callable[..., Parsed]:
    """Cache the result of `parse(path, ...)` for the most recent files, until they change.

    Parsing is slow for a file with many planes, and must not be repeated for each. The result must not hold an open
    file.
    """
    cached_parse = lru_cache(maxsize=16)(lambda signature, *arguments: parse(*arguments))

    def parse_with_cache(path: Path, *arguments: Any) -> Parsed:
        info = os.stat(path)
        return cached_parse(
            (info.st_dev, info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns), path, *arguments
        )

    return parse_with_cache


def select_series(path: Path, series: int | None, image_indices: Sequence[int], series_count: int) -> int:
    """Return the index of the series to read. `image_indices` are those of the series that are not thumbnails."""
    if series is None and len(image_indices) == 1:
        return image_indices[0]
    if series is not None and series < series_count:
        return series
    if not image_indices:
        raise ValueError("it contains no image")
    valid_values = (
        ", ".join(map(str, image_indices)) if len(image_indices) <= 6 else f"{image_indices[0]} to {image_indices[-1]}"
    )
    cause = f"holds {len(image_indices)} images (series)" if series is None else f"has no series {series}"
    raise InputError(f'{path}: {cause}. Choose one with the setting "series": {valid_values}.')


def check_level(path: Path, level: int, level_count: int) -> None:
    if level >= level_count:
        remedy = f'Set "level" from 0 to {level_count - 1}' if level_count > 1 else 'Leave "level" unset'
        raise InputError(f"{path}: has no pyramid level {level}. {remedy}.")


def check_decoded_size(path: Path, shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_DECODED_VALUES:
        raise InputError(
            f"{path}: its shape {tuple(shape)} exceeds the limit of {MAX_DECODED_VALUES:,} values that are decoded at "
            "once. Save it as tiled TIFF, or as H5 or Zarr in small chunks, or split it."
        )


def make_channel_names(names: Sequence[object]) -> tuple[str, ...] | None:
    """Return `names` as strings, with channel_INDEX for each empty one. Return None if all are empty."""
    return tuple(str(name or f"channel_{index}") for index, name in enumerate(names)) if any(names) else None


def make_names_unique(names: Sequence[str]) -> tuple[str, ...]:
    """Append _1, _2 and so on to each name that is repeated, as DAPI is in every cycle of cyclic imaging."""
    counts, unique_names = Counter(names), []
    used_names = set(names)
    for name in names:
        if counts[name] > 1:
            candidates = (f"{name}_{number}" for number in itertools.count(1))
            unique_names.append(next(itertools.filterfalse(used_names.__contains__, candidates)))
            used_names.add(unique_names[-1])
        else:
            unique_names.append(name)
    return tuple(unique_names)


def read_by_plane(
    shape: tuple[int, ...],
    outer_ndim: int,
    read_plane: Callable[[tuple[int, ...], SliceIndex], np.ndarray],
    index: SliceIndex,
) -> np.ndarray:
    """Read `index` from a format that stores one plane per coordinate of the first `outer_ndim` axes.

    `read_plane` receives those coordinates and the slices of the remaining axes.
    """
    ranges = [range(*part.indices(length)) for part, length in zip(index, shape, strict=True)]
    planes = [read_plane(coordinates, index[outer_ndim:]) for coordinates in itertools.product(*ranges[:outer_ndim])]
    return (planes[0] if len(planes) == 1 else np.stack(planes)).reshape([len(part) for part in ranges])


def make_plane_mask(shape: Sequence[int], planes: Iterable[Sequence[int]]) -> np.ndarray:
    """Return a T x Z x C mask of `shape` that is true at each (t, z, channel) in `planes`."""
    if shape[0] * shape[1] > MAX_PLANES or shape[2] > MAX_CHANNELS or math.prod(shape) > 64 * MAX_PLANES:
        raise ValueError(f"it lists {' x '.join(map(str, shape))} planes, which exceeds the limit")
    mask = np.zeros(shape, bool)
    for coordinates in planes:
        mask[tuple(coordinates)] = True
    return mask


def _read_cropped(read: Callable[[SliceIndex], np.ndarray], shape: tuple[int, ...], index: SliceIndex) -> np.ndarray:
    return read(tuple(slice(*part.indices(length)[:2]) for part, length in zip(index, shape, strict=True)))


def apply_acquired_mask(path: Path, raw: RawArray, acquired: np.ndarray) -> RawArray:
    """Attach the T x Z x C mask `acquired` to `raw`. An aborted acquisition is cropped to its last complete frame."""
    if acquired.all():
        return raw
    if not acquired.any():
        raise InputError(f"{path}: this position was not acquired, since the microscope was stopped before it.")
    slice_counts = acquired.sum(1)
    is_complete = slice_counts.any(1) & ((slice_counts == 0) | (slice_counts == slice_counts.max(0))).all(1)
    frames = int(np.flatnonzero(is_complete if is_complete.any() else slice_counts.any(1))[-1]) + 1
    depth = int(np.flatnonzero(acquired[:frames].any((0, 2)))[-1]) + 1
    stop_warnings = tuple(
        f"its acquisition was stopped early. The first {complete_count} of {planned_count} {unit} are complete, and "
        "are read."
        for complete_count, planned_count, unit in zip(
            (frames, depth), acquired.shape, ("frames", "Z planes"), strict=False
        )
        if complete_count < planned_count
    )
    shape = tuple({"T": frames, "Z": depth}.get(axis, n) for axis, n in zip(raw.axes or "", raw.shape, strict=True))
    acquired = acquired[:frames, :depth]
    return replace(
        raw.wrap_reads(_read_cropped, shape),
        shape=shape,
        acquired=None if acquired.all() else acquired,
        warnings=raw.warnings + stop_warnings,
    )


def average_along_axis(pixels: np.ndarray, axis: int) -> np.ndarray:
    """Return the mean along `axis`, which is kept with length 1, in the dtype of `pixels`."""
    mean = pixels.mean(axis, keepdims=True)
    return (mean if pixels.dtype.kind == "f" else np.rint(mean)).astype(pixels.dtype)


class CachedDecoder:
    """The `read` function of a file that can only be decoded in full. A stack is decoded once for all its planes."""

    def __init__(self, path: Path, shape: tuple[int, ...], decode: Callable[[], np.ndarray]) -> None:
        check_decoded_size(path, shape)
        self._decode = decode
        self._array: np.ndarray | None = None

    def __call__(self, index: SliceIndex) -> np.ndarray:
        if self._array is None:
            self._array = self._decode()
        return self._array[index]


def _read_polynomial(raw: RawArray, coefficients: Sequence[float], dtype: np.dtype, index: SliceIndex) -> np.ndarray:
    return np.polyval(list(coefficients)[::-1], raw.read(index).astype(np.float64)).astype(dtype)


def apply_value_calibration(raw: RawArray, coefficients: Sequence[float]) -> RawArray:
    """Apply a polynomial to the stored values v: coefficients[0] + coefficients[1] * v, and so on."""
    if not np.isfinite(coefficients).all():
        raise ValueError("its value calibration is not finite")
    if list(coefficients) == [0, 1]:
        return raw
    is_signed = list(coefficients) == [-32768, 1] and raw.dtype == np.uint16  # as ImageJ stores signed 16-bit images
    dtype = np.dtype(np.int16) if is_signed else np.result_type(raw.dtype, np.float32)
    return replace(raw, dtype=dtype, read=partial(_read_polynomial, raw, coefficients, dtype))


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert any decoder exception into an `InputError` that names `path`."""
    try:
        yield
    except RunError:
        raise
    except MemoryError:
        raise InputError(f"{path}: not enough memory to read it. It is damaged, or must be saved in tiles.") from None
    except FileNotFoundError:
        raise InputError(f"{path}: no such file. Check the path; it may also be a broken link.") from None
    except PermissionError:
        raise InputError(f"{path}: permission denied. Make the file readable.") from None
    except ImportError as error:
        raise InputError(
            f"{path}: a package that reads it is missing ({summarize_error(error)}). Install it."
        ) from None
    except NotImplementedError as error:
        raise InputError(
            f"{path}: cpn cannot decode this file type ({summarize_error(error)}). {CONVERSION_ADVICE}"
        ) from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (None, 0, errno.EINVAL):
            raise InputError(
                f"{path}: the system cannot read it now ({os.strerror(error.errno or 0)}). Check the drive, close it "
                "in other programs, and try again."
            ) from None
        raise InputError(
            f"{path}: cannot be read ({summarize_error(error)}). It is damaged, truncated or has the wrong extension: "
            "copy or export it again."
        ) from None
