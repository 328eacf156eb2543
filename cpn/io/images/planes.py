"""Access to stored arrays as planes of H x W x C over time and Z."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from cpn.io.images.raw import (
    MAX_CHANNELS,
    MAX_PLANES,
    RawArray,
    SliceIndex,
    SliceReader,
    check_decoded_size,
    translate_read_errors,
)
from cpn.ops.windows import LARGE_IMAGE_PIXELS, Window, get_sample_windows
from cpn.utils.errors import InputError

#: A plane index or a projection method along T or Z.
PlaneSelection = int | Literal["max", "mean"]
#: The pixel limit for a plane that is read by window, and for all planes of a projection together.
MAX_PIXELS = 2**36
#: The statistics of a stack come from at most this many planes.
_MAX_SAMPLED_PLANES = 32
#: Values per read for a projection. Larger blocks reduce repeated decoding of chunks that span planes.
_PROJECTION_BLOCK_VALUES = 2**22
#: The number of patches per axis in the overview of a large plane, and their side length in pixels.
_PATCH_COUNT, _PATCH_SIZE = 32, 32
#: Up to this image width, a row of patches is read in one call.
_MAX_BAND_WIDTH = 8192


def _get_patch_ranges(length: int) -> list[tuple[int, int]]:
    """Return the (start, end) of each overview patch along an axis of `length` pixels."""
    if length <= _PATCH_COUNT * _PATCH_SIZE:
        return [(0, length)]
    starts = [(length - _PATCH_SIZE) * index // (_PATCH_COUNT - 1) for index in range(_PATCH_COUNT)]
    return [(start, start + _PATCH_SIZE) for start in starts]


def _project_planes(planes: Iterable[np.ndarray], method: PlaneSelection | None, acquired: np.ndarray) -> np.ndarray:
    """Project `planes`, keeping one in memory at a time. `acquired` (planes x C) marks those included in a mean."""
    planes = iter(planes)
    total, count = next(planes), 1
    for plane in planes:
        total = np.add(total, plane, dtype=np.float32) if method == "mean" else np.fmax(total, plane)
        count += 1
    return total / acquired.sum(0, np.float32).clip(1) if method == "mean" and count > 1 else total


def _project_masked_planes(planes: Iterable[np.ma.MaskedArray], method: PlaneSelection | None) -> np.ma.MaskedArray:
    """Project each pixel over those `planes` in which it is not masked. It stays masked if there are none."""
    planes = iter(planes)
    first = next(planes)
    total, counts = first.filled(0), (~np.ma.getmaskarray(first)).astype(np.float32)
    for plane in planes:
        values, is_present = plane.filled(0), ~np.ma.getmaskarray(plane)
        if method == "mean":
            total = np.add(total, values, dtype=np.float32)
        else:
            total = np.where(is_present, np.where(counts > 0, np.fmax(total, values), values), total)
        counts += is_present
    return np.ma.masked_array(total / counts.clip(1) if method == "mean" else total, counts == 0)


@dataclass
class Planes:
    """All stored channels in native byte order. `t` and `z` select or project along those axes; None keeps an axis."""

    path: Path
    raw: RawArray
    #: A letter per stored axis: T, Z, C, Y, X, or 1 for an axis of length one.
    axes: str
    t: PlaneSelection | None = None
    z: PlaneSelection | None = None
    #: The planes from which this selection was made.
    unselected: "Planes | None" = field(default=None, repr=False)
    _cached_pixels: np.ndarray | None = field(default=None, repr=False, init=False)

    def __post_init__(self) -> None:
        if self.raw.dtype.kind not in "buif":
            raise InputError(f"{self.path}: has values of type {self.raw.dtype}. Save it as integers or floats.")
        if not (self.is_large and self.raw.supports_windows):
            check_decoded_size(self.path, (*self.size, self.channel_count))
        pixel_count = math.prod(self.size) * self._projected_count
        if (
            pixel_count > MAX_PIXELS
            or self.get_length("T") * self.get_length("Z") > MAX_PLANES
            or self.channel_count > MAX_CHANNELS
        ):
            raise InputError(
                f"{self.path}: its shape {self.raw.shape} exceeds the limit of {MAX_PIXELS:,} pixels in a plane or "
                f"projection, {MAX_PLANES:,} planes or {MAX_CHANNELS:,} channels. Split it."
            )

    def get_length(self, axis: str) -> int:
        """Return the length of a stored axis, regardless of the selection."""
        return self.raw.shape[self.axes.index(axis)] if axis in self.axes else 1

    def _get_indices(self, axis: str, selection: PlaneSelection | None) -> range:
        return range(selection, selection + 1) if isinstance(selection, int) else range(self.get_length(axis))

    @property
    def _projected_count(self) -> int:
        """The number of stored planes that are projected into each plane."""
        return math.prod(
            self.get_length(axis) for axis, selection in (("T", self.t), ("Z", self.z)) if isinstance(selection, str)
        )

    @property
    def size(self) -> tuple[int, int]:
        return self.get_length("Y"), self.get_length("X")

    @property
    def channel_count(self) -> int:
        return self.get_length("C")

    @property
    def frames(self) -> int:
        return self.get_length("T") if self.t is None else 1

    @property
    def depth(self) -> int:
        return self.get_length("Z") if self.z is None else 1

    @property
    def dtype(self) -> np.dtype:
        is_averaged = "mean" in (self.t, self.z)
        return np.dtype(np.float32) if is_averaged or self.raw.dtype.char == "e" else self.raw.dtype.newbyteorder("=")

    @property
    def is_large(self) -> bool:
        return math.prod(self.size) > LARGE_IMAGE_PIXELS

    @property
    def nbytes(self) -> int:
        """The size of the cached pixels in bytes."""
        return 0 if self._cached_pixels is None else self._cached_pixels.nbytes

    def _get_stored_planes_mask(self) -> np.ndarray:
        """Return a T x Z x C mask of the channels that were acquired in each plane, regardless of the selection."""
        shape, mask = tuple(map(self.get_length, "TZC")), self.raw.acquired
        if mask is not None and self.raw.axes is not None:  # the setting `axes` may have renamed the axes
            renamed = {new: old for old, new in zip(self.raw.axes, self.axes, strict=True) if old in "TZC"}
            unused = iter(axis for axis in "TZC" if axis not in map(renamed.get, "TZC"))
            mask = mask.transpose(["TZC".index(renamed.get(axis) or next(unused)) for axis in "TZC"])
        return np.broadcast_to(True if mask is None else mask, shape)

    def get_acquired_mask(self) -> np.ndarray:
        """Return a T x Z x C mask of the channels that were acquired in each selected stored plane."""
        t, z = self._get_indices("T", self.t), self._get_indices("Z", self.z)
        return self._get_stored_planes_mask()[t.start : t.stop, z.start : z.stop]

    def select_planes(self, t: PlaneSelection | None = None, z: PlaneSelection | None = None) -> "Planes":
        selections: dict[str, PlaneSelection] = {}
        for axis, selection, length in (("t", t, self.frames), ("z", z, self.depth)):
            if selection is not None and not isinstance(selection, str) and not 0 <= selection < length:
                raise InputError(
                    f"{self.path}: has no plane {selection} along {axis.upper()}. Choose from 0 to {length - 1}."
                )
            if selection is not None and length > 1:
                selections[axis] = selection if isinstance(selection, str) else int(selection)
        if not selections:
            return self
        return replace(
            self, t=selections.get("t", self.t), z=selections.get("z", self.z), unselected=self.unselected or self
        )

    def reduce_to_plane(self, stack: PlaneSelection | None) -> "Planes":
        """Reduce a stack to one plane according to the setting `stack`."""
        lengths = {axis: length for axis, length in (("T", self.frames), ("Z", self.depth)) if length > 1}
        if not lengths:
            return self
        description = " and ".join(f"{length} planes along {axis}" for axis, length in lengths.items())
        if stack is None:
            raise InputError(
                f"{self.path}: is a stack of {description}. In cpn predict, --z stitch makes 3D objects, --t track "
                'follows them, and --z each or --t each keeps the planes apart. For one flat image, set "stack" to '
                '"max", "mean" or a plane index. If the planes are channels, set "axes", such as "CYX".'
            )
        if isinstance(stack, int) and (len(lengths) > 1 or stack >= min(lengths.values())):
            raise InputError(
                f'{self.path}: "stack": {stack} is not an index of its {description}. Count from 0, or use "max".'
            )
        return self.select_planes(*(stack if axis in lengths else None for axis in "TZ"))

    def _read_reordered(self, read: SliceReader, t: slice, z: slice, window: Window) -> np.ndarray:
        """Call `read` on the stored axes, and return its result as T x Z x H x W x C."""
        slices = {"Y": window.slices[0], "X": window.slices[1], "Z": z, "T": t}
        with translate_read_errors(self.path):
            array = read(tuple(slices.get(axis, slice(None)) for axis in self.axes))
            order = [self.axes.index(axis) for axis in "TZYXC" if axis in self.axes]
            singletons = [axis for axis in range(array.ndim) if axis not in order]
            counts = (len(range(self.get_length(axis))[part]) for axis, part in (("T", t), ("Z", z)))
            channel_count = array.shape[self.axes.index("C")] if "C" in self.axes else 1
            return array.transpose(order + singletons).reshape(*counts, *window.size, channel_count)

    def read_block(self, t: slice, z: slice, window: Window) -> np.ndarray:
        """Read a T x Z x H x W x C block of the stored planes, regardless of the selection."""
        array = self._read_reordered(self.raw.read, t, z, window)
        return array.astype(np.float32 if array.dtype.char == "e" else array.dtype.newbyteorder("="), copy=False)

    def read_missing_block(self, t: slice, z: slice, window: Window) -> np.ndarray:
        """Return the mask of the values of `read_block` that the file does not store, as a read-only array."""
        mask = ~self._get_stored_planes_mask()[t, z, None, None]
        if self.raw.read_missing is not None:
            gaps = self._read_reordered(self.raw.read_missing, t, z, window)
            # A view that combines channels lacks a pixel if any of its source channels does.
            mask = mask | (gaps if gaps.shape[4] == self.channel_count else gaps.any(4, keepdims=True))
        return np.broadcast_to(mask, (*mask.shape[:2], *window.size, self.channel_count))

    def _read_masked_plane(self, t: int, z: int, window: Window) -> np.ma.MaskedArray:
        block = slice(t, t + 1), slice(z, z + 1), window
        return np.ma.masked_array(self.read_block(*block)[0, 0], self.read_missing_block(*block)[0, 0])

    def _iter_z_planes(self, t: int, window: Window) -> Iterator[np.ndarray]:
        indices = self._get_indices("Z", self.z)
        step = max(1, _PROJECTION_BLOCK_VALUES // max(1, math.prod(window.size) * self.channel_count))
        for start in indices[::step]:
            yield from self.read_block(slice(t, t + 1), slice(start, min(start + step, indices.stop)), window)[0]

    def _iter_missing_masks(self, window: Window) -> Iterator[np.ndarray]:
        """Yield the H x W x C mask of missing pixels of each selected stored plane."""
        for t, z in itertools.product(self._get_indices("T", self.t), self._get_indices("Z", self.z)):
            yield self.read_missing_block(slice(t, t + 1), slice(z, z + 1), window)[0, 0]

    def _project_stored_pixels(self, window: Window) -> np.ndarray:
        """Project each pixel over the planes that store it."""
        depths = self._get_indices("Z", self.z)
        frames = (
            _project_masked_planes((self._read_masked_plane(t, z, window) for z in depths), self.z)
            for t in self._get_indices("T", self.t)
        )
        return np.ascontiguousarray(_project_masked_planes(frames, self.t).filled(0), self.dtype)

    def _decode_window(self, window: Window) -> np.ndarray:
        self.reduce_to_plane(None)  # raises for a stack
        frames, acquired = self._get_indices("T", self.t), self.get_acquired_mask()
        if not acquired.any():
            location = " and ".join(
                f"{axis} = {index}" for axis, index in (("t", self.t), ("z", self.z)) if isinstance(index, int)
            )
            raise InputError(
                f"{self.path}: nothing was acquired at {location}, or the file with that plane is missing. Restore "
                "it, or choose other planes with --t and --z."
            )
        if self._projected_count > 1 and self.raw.read_missing and any(map(np.any, self._iter_missing_masks(window))):
            return self._project_stored_pixels(window)
        if self.t == self.z:
            planes = (plane for t in frames for plane in self._iter_z_planes(t, window))
            return np.ascontiguousarray(_project_planes(planes, self.t, acquired.reshape(-1, self.channel_count)))
        planes = (
            _project_planes(self._iter_z_planes(t, window), self.z, frame_mask)
            for t, frame_mask in zip(frames, acquired, strict=True)
        )
        return np.ascontiguousarray(_project_planes(planes, self.t, np.asarray(acquired.any(1))))

    def read(self, window: Window | None = None) -> np.ndarray:
        """Return the H x W x C pixels of a single plane. Do not modify the result: small planes are cached."""
        window = window or Window.from_size(self.size)
        if self.is_large and self.raw.supports_windows:
            return self._decode_window(window)
        if self._cached_pixels is None:
            self._cached_pixels = self._decode_window(Window.from_size(self.size))
        return self._cached_pixels[window.slices]

    def read_missing(self, window: Window | None = None) -> np.ndarray | None:
        """Return the H x W x C mask of the pixels of a single plane that the file does not store, or None if empty.

        A pixel of a projection is missing if no plane stores it.
        """
        if self.raw.read_missing is None and self.raw.acquired is None:
            return None
        self.reduce_to_plane(None)  # raises for a stack
        masks = self._iter_missing_masks(window or Window.from_size(self.size))
        for mask in itertools.accumulate(masks, np.logical_and):
            if not mask.any():
                return None
        return mask

    def iter_sample_planes(self) -> Iterator["Planes"]:
        """Yield representative planes: all planes of a short stack, otherwise a sample spread over T and Z."""
        count = min(self.frames * self.depth, _MAX_SAMPLED_PLANES // 4 if self.is_large else _MAX_SAMPLED_PLANES)
        for index in range(count):
            if count == self.frames * self.depth:
                yield self.select_planes(*divmod(index, self.depth))
            else:
                t_fraction = (index + 0.5) / count
                # Golden ratio, to decorrelate Z from T.
                z_fraction = t_fraction if self.frames == 1 else index * 0.618034 % 1
                yield self.select_planes(int(t_fraction * self.frames), int(z_fraction * self.depth))

    def sample_pixels(self) -> np.ndarray:
        """Return a rows x W x C sample: a whole plane, patches of a large plane, or rows from the planes of a stack."""
        if self.frames * self.depth == 1:
            parts = [self.read(window) for window in get_sample_windows(self.size)]
            return parts[0] if len(parts) == 1 else np.concatenate(parts)
        pixels_per_plane = LARGE_IMAGE_PIXELS // min(self.frames * self.depth, _MAX_SAMPLED_PLANES)

        def sample_rows(plane: Planes) -> np.ndarray:
            pixels = plane.sample_pixels()
            return pixels[:: math.ceil(pixels[..., 0].size / pixels_per_plane)]

        parts = []
        for plane in self.iter_sample_planes():
            parts.append(sample_rows(plane).copy())
            for channel in np.flatnonzero(~plane.get_acquired_mask().any((0, 1))):
                parts[-1][..., channel] = sample_rows(self._find_nearest_acquired(int(channel), plane))[..., channel]
        return np.concatenate(parts)

    def get_plane_channel_mask(self) -> np.ndarray:
        """Return a `frames` x `depth` x C mask of the channels that each plane or projection contains."""
        reduced = tuple(axis for axis, selection in enumerate((self.t, self.z)) if selection is not None)
        return np.asarray(self.get_acquired_mask().any(reduced, keepdims=True))

    def _find_nearest_acquired(self, channel: int, plane: "Planes") -> "Planes":
        """Return the plane nearest to `plane` in which `channel` was acquired, as a substitute for statistics."""
        candidates = np.argwhere(self.get_plane_channel_mask()[..., channel])
        position = [
            index if isinstance(index, int) and selection is None else 0
            for index, selection in ((plane.t, self.t), (plane.z, self.z))
        ]
        return self.select_planes(*candidates[abs(candidates - position).sum(1).argmin()]) if len(candidates) else plane

    def read_overview(self) -> np.ndarray:
        """Return H x W x C pixels: the whole plane, or a mosaic of evenly spaced patches of a large plane."""
        return self._assemble_overview(self.read)

    def read_missing_overview(self) -> np.ndarray | None:
        """Return the mask of the pixels of `read_overview` that the file does not store, or None if it is empty."""
        if self.raw.read_missing is None and self.raw.acquired is None:
            return None

        def read_mask(window: Window) -> np.ndarray:
            mask = self.read_missing(window)
            return np.zeros((*window.size, self.channel_count), bool) if mask is None else mask

        overview = self._assemble_overview(read_mask)
        return overview if overview.any() else None

    def _assemble_overview(self, read: Callable[[Window], np.ndarray]) -> np.ndarray:
        if not self.is_large:
            return read(Window.from_size(self.size))
        rows, columns = (_get_patch_ranges(length) for length in self.size)
        bands = []
        for top, bottom in rows:
            if self.size[1] <= _MAX_BAND_WIDTH:
                band = read(Window(top, 0, bottom, self.size[1]))
                patches = [band[:, left:right] for left, right in columns]
            else:
                patches = [read(Window(top, left, bottom, right)).copy() for left, right in columns]
            bands.append(np.concatenate(patches, axis=1))
        return np.concatenate(bands)

    @cached_property
    def has_alpha(self) -> bool:
        """Whether the last channel is alpha.

        Writers tag any fourth channel as alpha. Unless the format defines it as alpha, its values must therefore be
        mostly opaque, or only fully opaque and fully transparent.
        """
        if self.unselected is not None:
            return self.unselected.has_alpha
        if self.raw.alpha == "defined":
            return True
        if self.channel_count not in (2, 4) or not (
            self.raw.alpha or (self.channel_count == 4 and self.raw.axes is None)
        ):
            return False
        last_channel = self.sample_pixels()[..., -1]
        opaque = last_channel == (np.iinfo(last_channel.dtype).max if last_channel.dtype.kind in "ui" else 1)
        return bool(opaque.mean() > 0.5 or (opaque.any() and (opaque | (last_channel == 0)).all()))


#: The stored axes to flip for each EXIF or TIFF orientation tag. Tags 5 to 8 then swap Y and X.
_FLIPPED_AXES = {1: "", 2: "X", 3: "YX", 4: "Y", 5: "", 6: "Y", 7: "YX", 8: "X"}
#: The inverse of each orientation tag.
INVERSE_ORIENTATION = {1: 1, 2: 2, 3: 3, 4: 4, 5: 5, 6: 8, 7: 7, 8: 6}


def _read_flipped(read: SliceReader, shape: tuple[int, ...], axes: tuple[int, ...], index: SliceIndex) -> np.ndarray:
    slices = list(index)
    for axis in axes:
        start, stop, _ = index[axis].indices(shape[axis])
        slices[axis] = slice(shape[axis] - stop, shape[axis] - start)
    return np.flip(read(tuple(slices)), axes)


def orient_planes(planes: Planes, orientation: int) -> Planes:
    """Return `planes` with the EXIF or TIFF `orientation` tag applied."""
    if orientation == 1:
        return planes
    raw, axes, calibration = planes.raw, planes.axes, planes.raw.calibration
    if orientation >= 5:
        raw = replace(raw, full_size=raw.full_size and (raw.full_size[1], raw.full_size[0]))
        axes = axes.translate(str.maketrans("YX", "XY"))
        size, (y_factor, x_factor) = calibration.pixel_size, calibration.level_factor
        calibration = replace(calibration, pixel_size=size and (size[1], size[0]), level_factor=(x_factor, y_factor))
    raw = raw.wrap_reads(
        _read_flipped, raw.shape, tuple(planes.axes.index(axis) for axis in _FLIPPED_AXES[orientation])
    )
    return replace(planes, raw=replace(raw, orientation=1, calibration=calibration), axes=axes)
