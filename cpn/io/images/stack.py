"""The image model: a `Stack` over time and Z, and an `Image`, which is one plane or projection of a stack."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Self

import numpy as np

from cpn.config.keys import ReadOptions
from cpn.io.images.arrays import ARRAY_PATH, Array, wrap_raw_array
from cpn.io.images.axes import resolve_axes
from cpn.io.images.fields import FieldOfView, join_files
from cpn.io.images.planes import Planes, PlaneSelection, orient_planes
from cpn.io.images.raw import Calibration, RawArray, make_names_unique
from cpn.io.images.readers import open_raw_array
from cpn.ops.windows import Window
from cpn.utils.channel_lists import Channel, InputChannels, collapse_group, flatten_channels, to_group
from cpn.utils.errors import InputError, format_suggestion

log = logging.getLogger(__name__)
type ImageSource = FieldOfView | Path | Array


@lru_cache(maxsize=64)
def _warn_ambiguous_channel(directory: Path, channel: int, name: str, index: int) -> None:
    """Warn that a channel number is both a name and an index, once for all images of `directory`."""
    log.warning(
        '%s: in "channels", %d is both the name of a channel and the index of another. It is interpreted as the '
        "channel named %s, at index %d. To select another channel, use its name.",
        *(directory, channel, name, index),
    )


class ImageBase:
    """The base class of stacks and images: the channels excluding alpha, and the file's metadata."""

    def __init__(self, planes: Planes) -> None:
        self.planes, self.path, self.size, self.dtype = planes, planes.path, planes.size, planes.dtype
        self.calibration: Calibration = planes.raw.calibration
        #: (height, width) of pyramid level 0.
        self.full_size = planes.raw.full_size or planes.size
        #: The plane indices in the file; None for an axis that is absent, kept or projected.
        self.t, self.z = (selection if isinstance(selection, int) else None for selection in (planes.t, planes.z))
        #: The EXIF or TIFF orientation tag; 1 means none. It is not applied to the pixels.
        self.orientation = planes.raw.orientation

    @property
    def pixel_size(self) -> tuple[float, float] | None:
        return self.calibration.pixel_size

    @property
    def channel_count(self) -> int:
        return self.planes.channel_count - self.planes.has_alpha

    @property
    def channel_names(self) -> tuple[str, ...] | None:
        """The unique name of each channel, or None if the file names none."""
        names = self.planes.raw.channel_names
        if not names or len(names) != self.planes.channel_count:
            return None
        return make_names_unique(names[: self.channel_count])

    @property
    def is_rgb(self) -> bool:
        """Whether the channels are the red, green and blue of a photograph."""
        if self.channel_count != 3:
            return False
        if self.channel_names:
            return [name.casefold() for name in self.channel_names] in (["red", "green", "blue"], ["r", "g", "b"])
        return self.planes.raw.is_colour or self.planes.raw.dtype == np.uint8

    @property
    def missing_channels(self) -> tuple[int, ...]:
        """The channels that were not acquired in any of these planes. They read as zeros."""
        return tuple(np.flatnonzero(~self.planes.get_acquired_mask()[..., : self.channel_count].any((0, 1))).tolist())

    @property
    def warnings(self) -> tuple[str, ...]:
        messages = self.planes.raw.warnings
        if self.planes.raw.acquired is not None:
            acquired = self.planes.get_plane_channel_mask().reshape(-1, self.planes.channel_count)
            for name, missing_count in zip(
                self.channel_names or range(self.channel_count), (~acquired).sum(0), strict=False
            ):
                if missing_count:
                    scope = f"{missing_count} of {len(acquired)} planes" if len(acquired) > 1 else "this plane"
                    messages += (
                        f"channel {name} was not acquired in {scope}. Nothing is found or measured in it there.",
                    )
        if self.orientation != 1:
            messages += (
                f"its orientation tag ({self.orientation}) is not applied. Results lie on the stored pixels, as "
                "ImageJ and napari show them; a photo viewer turns the image.",
            )
        return tuple(f"{self.path}: {text}" for text in messages)

    def sample_pixels(self) -> np.ndarray:
        """Return a rows x W x C sample of the pixels for computing statistics."""
        return self.planes.sample_pixels()[..., : self.channel_count]

    def resolve_channels(self, channels: Sequence[Channel | list[Channel]]) -> list[InputChannels]:
        """Return the indices of `channels`, which are names, zero-based indices, or groups of them."""
        indices = iter(self._find_channel_indices(flatten_channels(channels)))
        return [collapse_group([*dict.fromkeys(next(indices) for _ in to_group(entry))]) for entry in channels]

    def _find_channel_indices(self, channels: Sequence[Channel]) -> list[int]:
        """Return the index of each of `channels`.

        If all integers in `channels` are channel names, such as 405 and 488, they are interpreted as names.
        """
        names = [name.casefold() for name in self.channel_names or ()]
        index_by_numeric_name = {int(name): position for position, name in enumerate(names) if name.isdecimal()}
        numeric_channels = [channel for channel in channels if not isinstance(channel, str)]
        as_names = all(value in index_by_numeric_name for value in numeric_channels)
        indices = []
        for channel in channels:
            if isinstance(channel, str):
                index = names.index(channel.casefold()) if names.count(channel.casefold()) == 1 else None
            elif channel in index_by_numeric_name and (as_names or channel >= self.channel_count):
                index = index_by_numeric_name[channel]
            else:
                index = channel if channel < self.channel_count else None
            if index is None:
                available = f", named {', '.join(self.channel_names)}" if self.channel_names else ", without names"
                raise InputError(
                    f'{self.path}: "channels" includes {channel!r}, but it has {self.channel_count} '
                    f"channels{available}. Indices start at "
                    f"0.{format_suggestion(str(channel), self.channel_names or ())}"
                )
            if (
                channel in numeric_channels
                and channel in range(self.channel_count)
                and index_by_numeric_name.get(int(channel), channel) != channel
            ):
                _warn_ambiguous_channel(self.path.parent, channel, names[index], index)
            indices.append(index)
        return indices

    def apply_orientation(self) -> Self:
        """Return the image with its orientation tag applied, as CVAT, labelme and browsers display it."""
        return type(self)(orient_planes(self.planes, self.orientation))

    def with_pixel_size(self, microns: float) -> Self:
        """Return a copy with the full-resolution pixel size `microns`, unless the file specifies a pixel size."""
        if self.pixel_size is not None:
            return self
        y_factor, x_factor = self.calibration.level_factor
        calibration = replace(self.calibration, pixel_size=(microns * y_factor, microns * x_factor))
        return type(self)(replace(self.planes, raw=replace(self.planes.raw, calibration=calibration)))


class Image(ImageBase):
    """One plane or projection."""

    @property
    def nbytes(self) -> int:
        """The size of the cached pixels in bytes."""
        return self.planes.nbytes

    def read(self, window: Window | None = None) -> np.ndarray:
        """Return the H x W x C pixels of `window` in the file's dtype."""
        return self.planes.read(window)[..., : self.channel_count]

    def read_missing(self, window: Window | None = None) -> np.ndarray | None:
        """Return the H x W x C mask of the pixels of `window` that the file does not store, or None if it is empty.

        These are absent tiles and chunks, the gaps of a mosaic, and channels that were not acquired.
        """
        mask = self.planes.read_missing(window)
        return None if mask is None else mask[..., : self.channel_count]


class Stack(ImageBase):
    """A stack of `frames` x `depth` planes. Opening reads only the header, and each `Image` caches only its plane."""

    @property
    def frames(self) -> int:
        return self.planes.frames

    @property
    def depth(self) -> int:
        return self.planes.depth

    def select_planes(self, t: PlaneSelection | None = None, z: PlaneSelection | None = None) -> "Stack":
        """Select planes along T and Z. None keeps an axis, an index selects one plane, and "max" or "mean" projects."""
        return Stack(self.planes.select_planes(t, z))

    def get_plane(self, t: PlaneSelection = 0, z: PlaneSelection = 0) -> Image:
        return Image(self.planes.select_planes(t, z))

    def reduce_to_plane(self, stack: PlaneSelection | None) -> Image:
        """Reduce the stack to one plane according to the setting `stack`, which applies to both T and Z."""
        return Image(self.planes.reduce_to_plane(stack))


def _make_planes(
    path: Path, raw: RawArray, read_options: ReadOptions, expected_channels: int | None, default_axes: str
) -> Planes:
    axes = resolve_axes(path, raw.shape, raw.axes, read_options.axes, False, expected_channels, default_axes)
    if raw.alpha == "marked" and not axes.rstrip("1").endswith("C") and (read_options.axes or default_axes):
        raw = replace(raw, alpha=None)
    return Planes(path, raw, axes)


def _open_file(
    series: int | None, read_options: ReadOptions, expected_channels: int | None, default_axes: str, path: Path
) -> Planes:
    return _make_planes(
        path, open_raw_array(path, series, read_options.level), read_options, expected_channels, default_axes
    )


def open_stack(
    source: ImageSource,
    read_options: ReadOptions | None = None,
    expected_channels: int | None = None,
    default_axes: str = "",
) -> Stack:
    """Open a file or an array, reading only its header.

    If a file does not name its axes, `expected_channels` identifies the channel axis, and `default_axes` ("Z", "T" or
    "TZ") names the others. The setting `stack` is not applied.
    """
    read_options = read_options or ReadOptions()
    if not isinstance(source, FieldOfView | Path | str):
        if read_options.series:
            raise InputError(f'{ARRAY_PATH}: is one image. Leave "series" unset.')
        return Stack(
            _make_planes(
                ARRAY_PATH, wrap_raw_array(source, read_options.level), read_options, expected_channels, default_axes
            )
        )
    field = source if isinstance(source, FieldOfView) else FieldOfView.from_path(source)
    series = read_options.series if field.series is None else field.series
    if field.join is not None:
        per_file_axes = "".join(axis for axis in default_axes if axis not in field.join.axes)
        return Stack(join_files(field, partial(_open_file, series, read_options, None, per_file_axes)))
    return Stack(_open_file(series, read_options, expected_channels, default_axes, Path(field.path)))


def open_image(
    source: ImageSource, read_options: ReadOptions | None = None, expected_channels: int | None = None
) -> Image:
    """Open the single plane of a file, or reduce its stack to one plane according to the setting `stack`."""
    read_options = read_options or ReadOptions()
    return open_stack(source, read_options, expected_channels).reduce_to_plane(read_options.stack)


def wrap_image_array(
    array: np.ndarray,
    read_options: ReadOptions | None = None,
    expected_channels: int | None = None,
    name: str = "array",
) -> Image:
    """Wrap an in-memory array as an `Image`, interpreting its axes as for an .npy file."""
    read_options = read_options or ReadOptions()
    planes = _make_planes(Path(name), wrap_raw_array(np.asarray(array)), read_options, expected_channels, "")
    return Image(planes.reduce_to_plane(read_options.stack))
