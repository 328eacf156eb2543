"""Conversion of image layers to the library's input, and alignment of results with them."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from napari.layers import Image, Labels, Layer
from napari.utils.transforms import CompositeAffine

from cpn.io.images.arrays import ARRAY_PATH, Pyramid, to_axis_letters, wrap_raw_array
from cpn.io.images.axes import resolve_axes
from cpn.io.images.raw import Calibration, RawArray, SliceIndex, make_pixel_size, to_microns, to_seconds
from cpn.io.images.readers import open_raw_array
from cpn.measurement.options import Options
from cpn.ops.windows import Window
from cpn.utils.errors import InputError

#: The suffix that napari appends to layer names when it splits an image into channels.
_SPLIT_SUFFIX = re.compile(r"( layer \d+)?( \[\d+\])?$")
#: napari has this many distinct colour maps for split channels.
_MAX_BLENDED_LAYERS = 6


def _get_levels(layer: Layer) -> list[Any]:
    return list(layer.data) if layer.multiscale else [layer.data]


@dataclass(frozen=True)
class WorldPoint:
    """A point in napari's world coordinates, whose units may differ from those of a layer."""

    coordinates: Sequence[float]
    #: A pint unit for each coordinate. None if the layers' units are incompatible, in which case napari ignores them.
    units: Sequence[Any] | None

    def to_data(self, layer: Layer) -> Any:
        """Return the point in the data coordinates of `layer`. `world_to_data` alone does not convert units."""
        coordinates = list(self.coordinates)
        if self.units is not None:
            for axis in range(-min(len(coordinates), layer.ndim), 0):
                coordinates[axis] = (coordinates[axis] * self.units[axis]).m_as(layer.units[axis])
        return layer.world_to_data(coordinates)


def _get_name_stem(layer: Layer) -> str:
    return _SPLIT_SUFFIX.sub("", layer.name)


def _can_join(first: Image, other: Image) -> bool:
    """Return whether two layers could be channels of one image."""
    return (
        not (first.rgb or other.rgb)
        and np.array_equal(first.level_shapes, other.level_shapes)
        and np.allclose([first.scale, first.translate], [other.scale, other.translate])
    )


def list_image_choices(layers: Iterable[Layer]) -> list[tuple[Image, ...]]:
    """Return the layer groups that can be segmented: apparent split channels, each single layer, then all compatible
    groups.
    """
    images = [layer for layer in layers if isinstance(layer, Image)]
    groups: list[list[Image]] = []
    for layer in images:
        first = groups[-1][0] if groups else None
        same_source = first is not None and first.source.path == layer.source.path
        if same_source and layer.blending == "additive" and _can_join(first, layer):
            groups[-1].append(layer)
        else:
            groups.append([layer])
    joinable = [tuple(other for other in images if _can_join(layer, other)) for layer in images]
    return list(dict.fromkeys([*map(tuple, groups), *((layer,) for layer in images), *filter(None, joinable)]))


def squeeze_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(length for length in shape if length > 1)


@dataclass(frozen=True)
class _SourceFile:
    """The metadata of the layers' source file. napari's reader drops the axes, channel names and pixel size."""

    path: Path
    raw: RawArray
    #: The axes longer than one, as `cpn predict` reads them; None if they are ambiguous.
    axes: str | None
    #: Whether the layers hold all of its channels.
    has_all_channels: bool


def _read_source_file(layers: Sequence[Image]) -> _SourceFile | None:
    paths = {layer.source.path for layer in layers}
    if len(paths) > 1 or not os.path.exists(path := paths.pop() or ""):
        return None
    try:
        raw = open_raw_array(Path(path))
    except InputError:
        return None
    axes, shape, file_shape = None, squeeze_shape(_get_levels(layers[0])[0].shape), squeeze_shape(raw.shape)
    with suppress(InputError):
        axes = resolve_axes(Path(path), raw.shape, raw.axes, None, False, None).replace("1", "")
    if file_shape == shape and len(layers) == 1:
        return _SourceFile(Path(path), raw, axes, True)
    channel_index = (axes or "").find("C")
    if channel_index >= 0 and file_shape[:channel_index] + file_shape[channel_index + 1 :] == shape:
        return _SourceFile(Path(path), raw, axes, file_shape[channel_index] == len(layers))
    return None


def _guess_axes(layers: Sequence[Image], source_file: _SourceFile | None) -> str:
    """Infer the axes from the layer's axis labels, else from its file, else from its shape."""
    layer, data = layers[0], _get_levels(layers[0])[0]
    shape, colour = tuple(data.shape), "C" if layer.rgb else ""
    candidates = [to_axis_letters(layer.axis_labels) + colour, wrap_raw_array(data).axes or "?"]
    if source_file is not None and source_file.axes is not None:
        file_axes = source_file.axes
        letters = iter(file_axes if len(file_axes) == len(squeeze_shape(shape)) else file_axes.replace("C", ""))
        candidates.append("".join(next(letters) if length > 1 else "1" for length in shape))
    for axes in candidates:
        with suppress(InputError):
            return _validate_axes(axes, layers)
    leading = squeeze_shape(shape[: layer.ndim - 2])
    if not colour and len(layers) == 1:
        for unnamed in ("", "Z", "TZ"):
            with suppress(InputError):
                return _validate_axes(resolve_axes(ARRAY_PATH, shape, None, None, False, None, unnamed), layers)
    free_letters = iter("TZC" if len(leading) > 1 else "Z")
    return "".join(next(free_letters, "?") if length > 1 else "1" for length in shape[: layer.ndim - 2]) + "YX" + colour


def _validate_axes(axes: str, layers: Sequence[Image]) -> str:
    """Validate `axes`, and return it with 1 for each axis of length one."""
    shape = tuple(_get_levels(layers[0])[0].shape)
    if len(axes) != len(shape):
        raise InputError(f"The image has the shape {shape}. Enter {len(shape)} letters as its axes.")
    axes = "".join(letter if length > 1 else "1" for letter, length in zip(axes.upper(), shape, strict=True))
    letters = [letter for letter, length in zip(axes, shape, strict=True) if length > 1]
    if len(set(letters)) < len(letters) or not {"Y", "X"} <= set(letters) <= set("TZCYX"):
        raise InputError("Name the axes with Y and X, and with T, Z and C at most once each.")
    if layers[0].rgb and axes[-1] != "C":
        raise InputError("The last axis of a colour image is C.")
    if len(layers) > 1 and "C" in axes:
        raise InputError("These layers are the channels, so none of their axes is C. Or choose one layer.")
    return axes


def _read_layers(arrays: Sequence[Any], axis: int, index: SliceIndex) -> np.ndarray:
    layer_index = index[:axis] + index[axis + 1 :]
    return np.stack([np.asarray(array[layer_index]) for array in arrays[index[axis]]], axis)


@dataclass(frozen=True)
class LayerImage:
    """One layer, or a layer for each channel."""

    layers: tuple[Image, ...]
    #: A letter for each axis of a layer's data: T, Z, C, Y, X, or 1 for an axis of length one.
    axes: str
    #: The file that the layers were read from, which may have further channels.
    source_file: _SourceFile | None

    @classmethod
    def from_layers(cls, layers: Sequence[Image]) -> "LayerImage":
        source_file = _read_source_file(layers)
        return cls(tuple(layers), _guess_axes(layers, source_file), source_file)

    def with_axes(self, axes: str) -> "LayerImage":
        return replace(self, axes=_validate_axes(axes, self.layers))

    @property
    def name(self) -> str:
        return self.layers[0].name

    @property
    def file(self) -> _SourceFile | None:
        """The file that contains exactly this image, if any."""
        return self.source_file if self.source_file is not None and self.source_file.has_all_channels else None

    @property
    def level_count(self) -> int:
        return len(_get_levels(self.layers[0]))

    def get_axis_length(self, axis: str, level: int = 0) -> int:
        if axis == "C" and len(self.layers) > 1:
            return len(self.layers)
        return _get_levels(self.layers[0])[level].shape[self.axes.index(axis)] if axis in self.axes else 1

    def get_size(self, level: int) -> tuple[int, int]:
        return self.get_axis_length("Y", level), self.get_axis_length("X", level)

    def get_downsampling(self, axis: str, level: int) -> float:
        """Return the number of level-0 pixels per pixel of `level` along `axis`."""
        return self.get_axis_length(axis) / self.get_axis_length(axis, level)

    def get_pixel_position(self, world_point: WorldPoint, level: int) -> dict[str, int]:
        """Return the pixel of `level` at `world_point`, by axis. It may lie outside the image."""
        coordinates = zip(self.axes, world_point.to_data(self.layers[0]), strict=False)
        return {
            axis: int(np.floor((position + 0.5) / self.get_downsampling(axis, level)))
            for axis, position in coordinates
            if axis != "1"
        }

    @property
    def channel_names(self) -> tuple[str, ...] | None:
        if self.file is not None and self.file.raw.channel_names and self.file.axes == self.stored_axes:
            return self.file.raw.channel_names
        if len(self.layers) > 1:
            return (
                tuple(layer.name for layer in self.layers) if len(set(map(_get_name_stem, self.layers))) > 1 else None
            )
        raw = wrap_raw_array(_get_levels(self.layers[0])[0])
        return raw.channel_names if (raw.axes or "").find("C") == self.axes.find("C") else None

    @property
    def calibration(self) -> Calibration:
        """The layer's scale if it has units, else the calibration of the file or the array.

        Without either, a fractional scale is interpreted as microns, since many readers set it that way.
        """
        layer = self.layers[0]
        steps = dict(zip(self.axes, zip(np.abs(layer.scale), layer.units, strict=True), strict=False))
        file_calibration = (
            self.source_file.raw.calibration if self.source_file else wrap_raw_array(_get_levels(layer)[0]).calibration
        )
        y, x, z = (to_microns(*steps[axis]) if axis in steps else None for axis in "YXZ")
        if (
            make_pixel_size(y, x) is None
            and file_calibration.pixel_size is None
            and not float(steps["X"][0]).is_integer()
        ):
            y, x, z = (to_microns(steps[axis][0]) if axis in steps else None for axis in "YXZ")
            z = None if z == 1 else z  # napari's default scale
        size = make_pixel_size(y, x)
        if size is None or (file_calibration.pixel_size is not None and np.allclose(size, file_calibration.pixel_size)):
            size, z = file_calibration.pixel_size, z or file_calibration.z_step
        interval = to_seconds(*steps["T"]) if "T" in steps else None
        return replace(
            file_calibration, pixel_size=size, z_step=z, frame_interval=interval or file_calibration.frame_interval
        )

    @property
    def _channel_axis(self) -> int:
        """The axis along which split channels are stacked: as in their file, or else the first."""
        trailing_axes = self.file.axes.partition("C")[2] if self.file is not None and self.file.axes else None
        nonsingleton_indices = [position for position, axis in enumerate(self.axes) if axis != "1"]
        if trailing_axes is None:
            return 0
        return nonsingleton_indices[-len(trailing_axes)] if trailing_axes else len(self.axes)

    @property
    def _joined_axes(self) -> str:
        channel_axis = self._channel_axis
        return self.axes if len(self.layers) == 1 else f"{self.axes[:channel_axis]}C{self.axes[channel_axis:]}"

    @property
    def stored_axes(self) -> str:
        """The value of the setting `axes`."""
        return self._joined_axes.replace("1", "")

    def _get_level_array(self, level: int) -> RawArray:
        arrays = [_get_levels(layer)[level] for layer in self.layers]
        raw, channel_axis, base_calibration = wrap_raw_array(arrays[0]), self._channel_axis, self.calibration
        if len(arrays) > 1:
            shape = (*raw.shape[:channel_axis], len(arrays), *raw.shape[channel_axis:])
            dtype = np.result_type(*(array.dtype for array in arrays))
            raw = replace(raw, shape=shape, dtype=dtype, read=partial(_read_layers, arrays, channel_axis))
        if self.file is not None:
            raw = replace(raw, alpha=self.file.raw.alpha, is_colour=self.file.raw.is_colour)
        elif self.layers[0].rgb:
            raw = replace(raw, alpha="marked" if raw.shape[-1] == 4 else None, is_colour=True)
        size = base_calibration.pixel_size
        if size is not None:
            size = size[0] * self.get_downsampling("Y", level), size[1] * self.get_downsampling("X", level)
        step = base_calibration.z_step and base_calibration.z_step * self.get_downsampling("Z", level)
        return replace(
            raw,
            axes=self._joined_axes.replace("1", "?"),
            channel_names=self.channel_names,
            calibration=replace(base_calibration, pixel_size=size, z_step=step),
        )

    def show_channels(self, channels: Sequence[int]) -> None:
        """Show only the layers of `channels` if this is a marker panel, whose layers together would blend to white."""
        if len(self.layers) > _MAX_BLENDED_LAYERS:
            for index, layer in enumerate(self.layers):
                layer.visible = index in channels

    def to_pyramid(self) -> Pyramid:
        """Return the input for a `Predictor`. It reads the layers' data by window, on any thread."""
        return Pyramid(map(self._get_level_array, range(self.level_count)))


@dataclass(frozen=True)
class ImageExtent:
    """The pixels of an image that a result covers: the options' level, planes and region."""

    image: LayerImage
    options: Options

    @property
    def window(self) -> Window:
        size = self.image.get_size(self.options.level)
        x, y, width, height = self.options.region or (0, 0, *size[::-1])
        return Window(y, x, y + height, x + width).clip(size)

    def _get_axis_mode(self, axis: str) -> str | int | None:
        mode = {"T": self.options.t, "Z": self.options.z}.get(axis)
        return self.options.stack if mode is None and axis in "TZ" else mode

    def _is_broadcast_axis(self, axis: str) -> bool:
        """Return whether the labels are constant along `axis` of the image."""
        return axis in "C1" or self._get_axis_mode(axis) in ("max", "mean")

    @property
    def axes(self) -> str:
        """The axes of the labels layer. napari aligns layers by their last axes, so only leading ones are omitted."""
        axes = self.image.axes[: self.image.layers[0].ndim]
        return axes[next(position for position, axis in enumerate(axes) if not self._is_broadcast_axis(axis)) :]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the labels layer."""
        lengths = {axis: self.image.get_axis_length(axis, self.options.level) for axis in self.options.kept_axes}
        lengths |= dict(zip("YX", self.window.size, strict=True))
        return tuple(lengths.get(axis, 1) for axis in self.axes)

    def arrange_labels(self, labels: Any) -> Any:
        """Return the `labels` of a prediction, cropped to the region and with the layer's `axes`."""
        order = [axis for axis in self.options.kept_axes if axis in self.axes] + ["Y", "X"]
        leading_index = tuple(slice(None) if axis in order else 0 for axis in self.options.kept_axes)
        labels = labels[(*leading_index, *self.window.slices)].transpose(
            [order.index(a) for a in self.axes if a in order]
        )
        return labels[tuple(slice(None) if axis in order else None for axis in self.axes)]

    def get_visible_plane(self, labels: Labels, world_point: WorldPoint) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the index of the plane that the layer `labels` shows, and the options `t` and `z` for its image."""
        image, shape = self.image, _get_levels(labels)[0].shape
        axes = image.axes[: image.layers[0].ndim].rjust(labels.ndim, "1")[-labels.ndim :]
        size = tuple(shape[axes.index(axis)] for axis in "YX" if axis in axes)
        if size != self.window.size:
            raise InputError(
                f"{labels.name} does not have the size of {image.name}. Choose the image that it belongs to."
            )
        index = [
            slice(None) if axis in "YX" else round(position)
            for axis, position in zip(axes, world_point.to_data(labels), strict=True)
        ]
        image_position = image.get_pixel_position(world_point, self.options.level)
        planes: dict[str, Any] = {}
        is_inside = all(
            isinstance(position, slice) or 0 <= position < n for position, n in zip(index, shape, strict=True)
        )
        for axis in {"T", "Z"} & set(image.axes):
            if self._is_broadcast_axis(axis):
                planes[axis.lower()] = self._get_axis_mode(axis)
            else:
                planes[axis.lower()] = image_position[axis]
                is_inside &= 0 <= image_position[axis] < image.get_axis_length(axis, self.options.level)
        if not is_inside:
            raise InputError(f"Move the sliders to the plane of {labels.name} that is to be kept.")
        return tuple(index), dict(sorted(planes.items()))

    def get_layer_arguments(self) -> dict[str, Any]:
        """Return the arguments that align a layer with these `axes` to the image."""
        image, layer, level = self.image, self.image.layers[0], self.options.level
        factors, starts = [], []
        for axis in image.axes[: layer.ndim]:
            mode = self._get_axis_mode(axis)
            # Along a broadcast axis, one pixel spans the whole image, so it is visible from every plane.
            factors.append(
                image.get_axis_length(axis)
                if self._is_broadcast_axis(axis) and axis != "1"
                else image.get_downsampling(axis, level)
            )
            plane_index = mode if isinstance(mode, int) else 0
            starts.append({"Y": self.window.top, "X": self.window.left}.get(axis, plane_index))
        transform = CompositeAffine(
            layer.scale, layer.translate, rotate=layer.rotate, shear=layer.shear, ndim=layer.ndim
        )
        first_centre = (np.array(starts) + 0.5) * factors - 0.5
        displayed_axes = list(range(layer.ndim - len(self.axes), layer.ndim))
        sliced_transform = transform.set_slice(displayed_axes)
        return {
            "scale": (layer.scale * factors)[displayed_axes],
            "translate": np.asarray(transform(first_centre))[displayed_axes],
            "rotate": sliced_transform.rotate,
            "shear": sliced_transform.shear,
            "affine": layer.affine.set_slice(displayed_axes).affine_matrix,
            "units": layer.units[displayed_axes[0] :],
            "axis_labels": layer.axis_labels[displayed_axes[0] :],
        }


#: The extent of each layer that the plugin created. A layer's `metadata` is unsuitable, since it is deep-copied with
#: the layer.
layer_extents: "WeakKeyDictionary[Any, ImageExtent]" = WeakKeyDictionary()
