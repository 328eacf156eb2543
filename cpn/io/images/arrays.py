"""Array inputs: NumPy arrays, lazy arrays (dask, Zarr, h5py), labelled xarray arrays and multiscale lists."""

import logging
import math
import operator
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cpn.io.images.chunks import ChunkGrid
from cpn.io.images.raw import (
    Calibration,
    RawArray,
    SliceIndex,
    check_level,
    make_channel_names,
    make_pixel_size,
    to_microns,
    to_seconds,
    translate_read_errors,
)
from cpn.ops.windows import Window
from cpn.utils.errors import InputError, summarize_error

log = logging.getLogger(__name__)
#: Anything with a `shape`, a NumPy `dtype` and slicing, a `RawArray`, or a `Pyramid` of those.
type Array = Any
#: The placeholder path of an array in messages.
ARRAY_PATH = Path("array")
_AXIS_LETTERS = {
    **dict.fromkeys(("t", "time", "frame", "frames"), "T"),
    **dict.fromkeys(("z", "depth", "plane", "pln", "slice"), "Z"),
    **dict.fromkeys(("c", "ch", "channel", "channels", "band", "s", "samples", "rgb", "color", "colour"), "C"),
    **dict.fromkeys(("y", "row", "rows", "height"), "Y"),
    **dict.fromkeys(("x", "col", "column", "columns", "width"), "X"),
}
#: Two arrays are levels of one image if their correlation exceeds this. For pure noise, the mean of 2 x 2 pixels has a
#: correlation of 0.5 with each of the four.
_MIN_LEVEL_CORRELATION = 0.4


class Pyramid(tuple[Any, ...]):
    """The resolution levels of one image, finest first."""


def _is_sliceable(value: Any) -> bool:
    return hasattr(value, "shape") and isinstance(getattr(value, "dtype", None), np.dtype) and len(value.shape) > 0


def _is_downsampled_copy(fine: Array, coarse: Array) -> bool:
    """Return whether `coarse` is a downsampled copy of `fine`, based on their shapes and central pixels."""
    if len(fine.shape) != len(coarse.shape) or 0 in coarse.shape:
        return False
    factors = np.divide(fine.shape, coarse.shape)
    if (factors < 1).any() or (factors > 1.4).sum() < 2:
        return False
    center_slices, fine_indices = [], []
    for length, factor in zip(coarse.shape, factors, strict=True):
        count = min(length, 128 if factor > 1 else 1)
        start = (length - count) // 2
        center_slices.append(slice(start, start + count))
        fine_indices.append((np.arange(start, start + count) * factor).astype(int))
    with translate_read_errors(ARRAY_PATH):
        coarse_pixels = _read_slices(coarse, tuple(center_slices))
        fine_pixels = _read_slices(
            fine, tuple(slice(int(indices[0]), int(indices[-1]) + 1) for indices in fine_indices)
        )
    fine_pixels = fine_pixels[np.ix_(*(indices - indices[0] for indices in fine_indices))]
    pair = np.nan_to_num(np.array([coarse_pixels.ravel(), fine_pixels.ravel()], float))
    if not pair.std(1).all():
        return bool(np.allclose(*pair))
    return bool(np.corrcoef(pair)[0, 1] > _MIN_LEVEL_CORRELATION)


def to_pyramid(value: Any) -> Pyramid | None:
    """Convert napari multiscale data, or a list of successively downsampled arrays, to a `Pyramid`; otherwise None."""
    if isinstance(value, str) or not isinstance(value, Sequence) or not value or not all(map(_is_sliceable, value)):
        return None
    is_marked = isinstance(value, Pyramid) or hasattr(value, "shapes")
    return (
        Pyramid(value) if is_marked or (len(value) > 1 and all(map(_is_downsampled_copy, value, value[1:]))) else None
    )


def to_array(value: Any, description: str = "image") -> Array:
    """Convert a user-supplied value to an `Array`, without reading a lazy array."""
    if (pyramid := to_pyramid(value)) is not None:
        if type(value) in (list, tuple):
            log.info("These %d arrays show one image at several resolutions, and count as one.", len(value))
        return pyramid
    array = value
    if isinstance(value, np.ndarray) or not _is_sliceable(value):
        array = None
        with suppress(ValueError, TypeError, RuntimeError):
            array = np.asarray(value)
    if array is None or len(array.shape) < 2 or not math.prod(array.shape):
        raise InputError(
            f"This {type(value).__name__} is not a valid {description}. Pass a path, or a pixel array in host memory."
        )
    return array


def _read_slices(array: Array, index: SliceIndex) -> np.ndarray:
    try:
        return np.asarray(array[index])
    except MemoryError:
        raise
    except Exception as error:  # a lazy array can execute arbitrary user code
        raise InputError(
            f"{ARRAY_PATH}: reading its pixels failed ({summarize_error(error)}). Check its data source."
        ) from error


def _get_coordinate_step(coordinate: Any) -> float | None:
    """Return the spacing of an xarray coordinate, or None unless its values are evenly spaced numbers."""
    if coordinate is None or coordinate.dtype.kind not in "fiu" or coordinate.size < 2:
        return None
    steps = np.diff(np.asarray(coordinate, float))
    return abs(float(steps.mean())) if np.allclose(steps, steps.mean(), rtol=0.01) else None


def _get_coordinate_unit(coordinate: Any) -> str | None:
    return None if coordinate is None else coordinate.attrs.get("units", coordinate.attrs.get("unit"))


def _get_step_microns(coordinate: Any) -> float | None:
    """Return the step of `coordinate` in microns.

    Without a unit, fractional coordinates are microns, as bioio and nd2 write them, and integers are pixel indices.
    """
    step, unit = _get_coordinate_step(coordinate), _get_coordinate_unit(coordinate)
    if step is None or (unit is None and (coordinate.dtype.kind != "f" or step.is_integer())):
        return None
    return to_microns(float(f"{step:.9g}"), unit or "um")


def _get_step_seconds(coordinate: Any) -> float | None:
    if coordinate is not None and coordinate.dtype.kind in "mM" and coordinate.size > 1:
        return to_seconds(np.median(np.diff(np.asarray(coordinate)) / np.timedelta64(1, "s")))
    return to_seconds(_get_coordinate_step(coordinate), _get_coordinate_unit(coordinate))


def to_axis_letters(names: Iterable[object]) -> str:
    """Map each axis name, such as "time", to T, Z, C, Y or X, or to ? if it is unknown."""
    return "".join(_AXIS_LETTERS.get(str(name).lower(), "?") for name in names)


def _transpose_to_yx(array: Array) -> Array:
    """Transpose an xarray whose X axis precedes Y, since `resolve_axes` assumes YX order for 2D arrays."""
    names = list(getattr(array, "dims", ())) if hasattr(array, "coords") else []
    x, y = map(to_axis_letters(names).find, "XY")
    if not 0 <= x < y:
        return array
    names[x], names[y] = names[y], names[x]
    return array.transpose(*names)


def _apply_xarray_metadata(raw: RawArray, array: Any) -> RawArray:
    """Take the axes from xarray's `dims`, and channel names and spacings from its `coords`."""
    axes = to_axis_letters(array.dims)
    if set(axes) == {"?"}:
        return raw
    coordinates = {
        axis: array.coords[name] for axis, name in zip(axes, array.dims, strict=True) if name in array.coords
    }
    t, z, channel, y, x = map(coordinates.get, "TZCYX")
    names = [] if channel is None else np.asarray(channel).tolist()
    channel_names = None if names == list(range(len(names))) else make_channel_names(list(map(str, names)))
    return replace(
        raw,
        axes=axes,
        channel_names=channel_names,
        calibration=Calibration(
            make_pixel_size(_get_step_microns(y), _get_step_microns(x)), _get_step_microns(z), _get_step_seconds(t)
        ),
    )


def wrap_raw_array(array: Array, level: int = 0) -> RawArray:
    """Wrap an array, or one `level` of a pyramid, as a `RawArray` that is read by window."""
    levels = array if isinstance(array, Pyramid) else (array,)
    check_level(ARRAY_PATH, level, len(levels))
    selected = _transpose_to_yx(levels[level])
    raw = selected
    if not isinstance(selected, RawArray):
        raw = RawArray(tuple(selected.shape), selected.dtype, partial(_read_slices, selected), supports_windows=True)
        fill_value = getattr(selected, "fill_value", getattr(selected, "fillvalue", None))  # Zarr and h5py
        if fill_value is not None and getattr(selected, "chunks", None):
            raw = replace(raw, read_missing=ChunkGrid(raw.shape, selected.chunks, fill_value, raw.read).read_missing)
    if hasattr(selected, "dims") and hasattr(selected, "coords"):
        raw = _apply_xarray_metadata(raw, selected)
    if not level:
        return raw
    full_shape = _transpose_to_yx(levels[0]).shape
    downsampled_axes = [
        (fine, coarse) for fine, coarse in zip(full_shape, selected.shape, strict=True) if fine != coarse
    ]
    if len(downsampled_axes) < 2:
        return raw
    (height, level_height), (width, level_width) = downsampled_axes[-2:]
    calibration = replace(raw.calibration, level_factor=(height / level_height, width / level_width))
    return replace(raw, calibration=calibration, full_size=(height, width))


def compute_array_checksum(array: np.ndarray) -> str:
    return f"{zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data):08x}"


@dataclass(frozen=True)
class LazyArray:
    """A lazy T x Z x H x W array, with T and Z only if they are in `stack_axes`, and an optional last channel axis.

    It supports integer and slice indexing, and `np.asarray` reads it in full.
    """

    #: `read(t, z, window)` returns H x W or H x W x C.
    read: Callable[[int, int, Window], np.ndarray]
    shape: tuple[int, ...]
    dtype: np.dtype
    #: "", "T", "Z" or "TZ".
    stack_axes: str = ""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[()], dtype)

    def __getitem__(self, index: Any) -> np.ndarray:
        parts = list(index) if isinstance(index, tuple) else [index]
        ellipsis_index = next((position for position, part in enumerate(parts) if part is Ellipsis), len(parts))
        before, after = parts[:ellipsis_index], parts[ellipsis_index + 1 :]
        parts = [*before, *[slice(None)] * (self.ndim - len(before) - len(after)), *after]
        if len(parts) > self.ndim:
            raise IndexError(f"{len(parts)} indices for an array with {self.ndim} axes")
        ranges = []
        for part, length in zip(parts, self.shape, strict=True):
            selected = range(length)[part if isinstance(part, slice) else operator.index(part)]
            ranges.append(selected if isinstance(selected, range) else range(selected, selected + 1))
        values = np.zeros([len(indices) for indices in ranges], self.dtype)
        if values.size:
            self._read_into(values, ranges)
        return values[tuple(slice(None) if isinstance(part, slice) else 0 for part in parts)]

    def _read_into(self, values: np.ndarray, ranges: list[range]) -> None:
        stack_ndim = len(self.stack_axes)
        rows, columns, *channels = ranges[stack_ndim:]
        window = Window(min(rows), min(columns), max(rows) + 1, max(columns) + 1)
        for plane_index in np.ndindex(values.shape[:stack_ndim]):
            plane = {
                axis: indices[position]
                for axis, indices, position in zip(self.stack_axes, ranges, plane_index, strict=False)
            }
            pixels = self.read(plane.get("T", 0), plane.get("Z", 0), window)[:: rows.step, :: columns.step]
            values[plane_index] = pixels[..., channels[0]] if channels else pixels
