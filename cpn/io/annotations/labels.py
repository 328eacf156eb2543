"""Reader of label images: H x W x layers int64 ids, where 0 is background and negative values are ignored."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from cpn.config.keys import ReadOptions
from cpn.io.images.arrays import ARRAY_PATH, Array, wrap_raw_array
from cpn.io.images.axes import resolve_axes
from cpn.io.images.planes import INVERSE_ORIENTATION, Planes, orient_planes
from cpn.io.images.raw import RawArray, check_decoded_size
from cpn.io.images.readers import open_raw_array
from cpn.io.images.stack import Stack
from cpn.ops.components import find_components
from cpn.ops.windows import Window, get_sample_windows
from cpn.utils.errors import InputError

MAX_OBJECTS = 5_000_000
#: A mask with at most this many values may be a colouring, in which separate objects share a value.
_MAX_SHARED_VALUES = 8
#: Smaller connected components count as stray pixels, not as objects.
_MIN_COMPONENT_AREA = 5


def _detect_shared_ids(labels: np.ndarray, strict: bool) -> tuple[int, int] | None:
    """Return the value and component counts if `labels` has few values that several objects share, otherwise None.

    Two components suffice for a binary mask with the value 255 or 65535, and with `strict` also for the value 1.
    """
    if np.count_nonzero(np.unique(labels[::8, ::8]) > 0) > _MAX_SHARED_VALUES:  # a sample settles most images
        return None
    run_starts = np.ones(labels.shape, bool)
    run_starts[:, 1:] = labels[:, 1:] != labels[:, :-1]
    values = np.unique(labels[run_starts & (labels > 0)])
    if not 0 < len(values) <= _MAX_SHARED_VALUES:
        return None
    components = find_components(labels)
    is_large_enough = components.areas >= _MIN_COMPONENT_AREA
    component_count = int(is_large_enough.sum())
    object_count = len(
        set(zip(components.starts[is_large_enough, 0].tolist(), components.ids[is_large_enough].tolist(), strict=True))
    )
    is_binary = values.tolist() in ([255], [65535]) or (strict and values.tolist() == [1])
    return (
        (len(values), component_count) if component_count > (object_count if is_binary else 2 * object_count) else None
    )


def _format_shared_ids_error(path: Path, value_count: int, component_count: int) -> str:
    mask_type = "a binary mask" if value_count == 1 else f"a mask of {value_count} colours"
    return (
        f"{path}: looks like {mask_type}, with {component_count} separate objects that share ids. Set "
        '"split_labels": true to make each connected component an object, or false if the ids are correct.'
    )


class LabelImage:
    """The labels of one plane. Opening reads only the header."""

    def __init__(self, planes: Planes, split: bool | None) -> None:
        self.planes, self.path, self.size, self._split = planes, planes.path, planes.size, split

    @property
    def nbytes(self) -> int:
        """The size of the cached pixels in bytes."""
        return self.planes.nbytes

    @cached_property
    def _channel_encoding(self) -> str:
        """The meaning of multiple channels: `layers`, one repeated `grey` value, or one `colour` per object."""
        if self.planes.channel_count == 1:
            return "layers"
        sample = self.planes.sample_pixels()[..., : self.planes.channel_count - self.planes.has_alpha]
        if sample.any() and (sample == sample[..., :1]).all():
            return "grey"
        nonzero_counts = np.count_nonzero(sample, axis=2)
        is_mixed = 2 * np.count_nonzero(nonzero_counts > 1) > np.count_nonzero(nonzero_counts)
        # Writers tag any three layers as RGB. Layers rarely overlap, whereas most colours use several channels.
        is_uint8_rgb = sample.shape[2] == 3 and sample.dtype == np.uint8 and self.planes.axes.rstrip("1").endswith("C")
        return "colour" if self.planes.raw.is_colour or (is_mixed and is_uint8_rgb) else "layers"

    def read_stored(self, window: Window | None = None, dtype: type = np.int64) -> np.ndarray:
        """Return the stored values, without checking that each object has a unique id.

        They are of `dtype` if that holds all values of the file's type, and otherwise int64.
        """
        array = self.planes.read(window)[..., : self.planes.channel_count - self.planes.has_alpha]
        if (
            array.dtype.kind == "f"
            and not (np.isfinite(array) & (array == np.rint(array)) & (abs(array) < 2**62)).all()
        ):
            raise InputError(
                f"{self.path}: labels must be integers, but the file has fractions or NaN. If they were resized, do so "
                "with nearest-neighbour interpolation; if they are probabilities, threshold them."
            )
        if array.dtype == np.uint64 and array.max(initial=0) >= 2**63:
            raise InputError(
                f"{self.path}: has ids of 2**63 or more. Renumber them; to mark ignore, use a signed type."
            )
        if self._channel_encoding == "colour":
            return array.astype(np.int64) @ (65536 ** np.arange(array.shape[2]))[:, None]
        return array[..., : 1 if self._channel_encoding == "grey" else None].astype(
            dtype if np.can_cast(array.dtype, dtype) else np.int64
        )

    @cached_property
    def _shared_ids_error(self) -> str | None:
        if self._split is not None:
            return None
        for window in get_sample_windows(self.size):
            # One object can be split by a patch border in a large image, or by occlusion in a file with a wider dtype.
            counts = _detect_shared_ids(
                self.read_stored(window), self.planes.raw.dtype.itemsize == 1 and not self.planes.is_large
            )
            if counts is not None:
                return _format_shared_ids_error(self.path, *counts)
        return None

    def read(self, window: Window | None = None, dtype: type = np.int64) -> np.ndarray:
        """Return H x W x layers ids. With `split_labels`, the ids number the connected components within `window`."""
        if self._shared_ids_error:
            raise InputError(self._shared_ids_error)
        labels = self.read_stored(window, dtype)
        if not self._split:
            return labels
        return np.where(labels < 0, labels, np.moveaxis(find_components(labels).padded_ids[:, 1:-1, 1:-1], 0, 2))


class LabelStack:
    """Labels over time and Z, in which an id identifies one object in all planes of a frame."""

    def __init__(self, planes: Planes, split: bool | None) -> None:
        self.planes, self.path, self.size, self._split = planes, planes.path, planes.size, split
        self.frames, self.depth, self.calibration = planes.frames, planes.depth, planes.raw.calibration

    @cached_property
    def _shared_ids_error(self) -> str | None:
        """The error message if objects share ids. Several planes are sampled, since an object may cross one twice."""
        values: set[int] = set()
        max_counts = None
        for plane in self.planes.iter_sample_planes():
            for window in get_sample_windows(self.size):
                labels = LabelImage(plane, False).read_stored(window)
                values.update(np.unique(labels[labels > 0]).tolist())
                if len(values) > _MAX_SHARED_VALUES:
                    return None
                strict = len(values) == 1 and plane.raw.dtype.itemsize == 1 and not plane.is_large
                plane_counts = _detect_shared_ids(labels, strict)
                max_counts = (
                    max(max_counts or (0, 0), plane_counts, key=lambda counts: counts[1])
                    if plane_counts
                    else max_counts
                )
        if max_counts is None or (len(values) > 1 and max_counts[1] <= 2 * len(values)):
            return None
        return _format_shared_ids_error(self.path, len(values), max_counts[1])

    def get_plane(self, t: int = 0, z: int = 0) -> LabelImage:
        if self.frames * self.depth == 1 or self._split is not None:
            return LabelImage(self.planes.select_planes(t, z), self._split)
        if self._shared_ids_error:
            raise InputError(self._shared_ids_error)
        return LabelImage(self.planes.select_planes(t, z), False)

    def select_planes(self, t: int | None, z: int | None) -> "LabelStack":
        """Select planes along T and Z. None keeps an axis, and an index selects one plane."""
        return LabelStack(self.planes.select_planes(t, z), self._split)

    def read_volume(self, t: int = 0) -> np.ndarray:
        """Return the Z x H x W ids of frame `t`. With `split_labels`, each 3D connected component is an object."""
        check_decoded_size(self.path, (self.depth, *self.size))
        volume = np.zeros((self.depth, *self.size), np.int32)
        for z in range(self.depth):
            labels = self.get_plane(t, z).read_stored() if self._split else self.get_plane(t, z).read()
            if labels.shape[2] > 1:
                raise InputError(f"{self.path}: has {labels.shape[2]} layers in each plane. Save one id per voxel.")
            if labels.max() >= 2**31:
                volume = volume.astype(np.int64, copy=False)
            volume[z] = np.maximum(labels[..., 0], -1)
        return _split_volume(volume) if self._split else volume


def _split_volume(volume: np.ndarray) -> np.ndarray:
    from scipy import ndimage

    values, ranks = np.unique(volume, return_inverse=True)
    ranks, components, count = ranks.reshape(volume.shape) + 1, np.minimum(volume, 0).astype(np.int32), 0
    for rank, box in enumerate(ndimage.find_objects(ranks), 1):
        if values[rank - 1] > 0:
            component_ids, component_count = ndimage.label(ranks[box] == rank)
            components[box] += np.where(component_ids > 0, component_ids + count, 0)
            count += component_count
    return components


def _make_planes(path: Path, raw: RawArray, read_options: ReadOptions, image_size: tuple[int, int] | None) -> Planes:
    squeezed_shape = tuple(length for length in raw.shape if length > 1)
    if (
        raw.axes is None
        and len(squeezed_shape) == 3
        and (squeezed_shape[:2] == image_size) != (squeezed_shape[1:] == image_size)
    ):
        letters = iter("YXC" if squeezed_shape[:2] == image_size else "CYX")
        raw = replace(raw, axes="".join(next(letters) if length > 1 else "?" for length in raw.shape))
    return Planes(path, raw, resolve_axes(path, raw.shape, raw.axes, _get_stack_axes(read_options), True, None))


def _get_stack_axes(read_options: ReadOptions) -> str | None:
    """Derive the axes of a label stack from the setting `axes`, which describes the images."""
    return read_options.axes.replace("C", "") if read_options.axes and set(read_options.axes) & set("ZT") else None


def _make_label_image(planes: Planes, read_options: ReadOptions) -> LabelImage:
    if planes.frames * planes.depth > 1 and not isinstance(read_options.stack, int):
        raise InputError(
            f"{planes.path}: the labels are a stack of shape {planes.raw.shape}, and ids cannot be projected. Set "
            '"stack" to a plane index, or save 2D labels. Layers of overlapping objects go on the channel axis.'
        )
    return LabelImage(
        planes.reduce_to_plane(read_options.stack), False if planes.raw.has_instance_ids else read_options.split_labels
    )


def _open_raw_labels(path: Path, level: int) -> RawArray:
    try:
        return open_raw_array(path, None, level, as_labels=True)
    except InputError:  # labels drawn on one pyramid level have no levels themselves
        return open_raw_array(path, as_labels=True)


def _undo_orientation(planes: Planes, image_size: tuple[int, int] | None, orientation: int) -> Planes:
    """Rotate labels back to the stored pixel order if they were drawn with the image's orientation tag applied."""
    if orientation in (1, planes.raw.orientation):
        return planes
    if orientation >= 5 and planes.size[0] != planes.size[1]:
        return planes if planes.size == image_size else orient_planes(planes, INVERSE_ORIENTATION[orientation])
    raise InputError(
        f"{planes.path}: its image has an orientation tag ({orientation}), which some tools apply and others ignore, "
        "so it is unclear in which orientation these labels were drawn. Save the image as displayed, without the tag."
    )


def open_labels(
    path: Path, read_options: ReadOptions | None = None, image_size: tuple[int, int] | None = None, orientation: int = 1
) -> LabelImage:
    """Open the labels of one plane.

    `image_size` identifies the layer axis if the file names no axes. `orientation` is the image's orientation tag.
    """
    read_options = read_options or ReadOptions()
    planes = _make_planes(path, _open_raw_labels(path, read_options.level), read_options, image_size)
    return _make_label_image(_undo_orientation(planes, image_size, orientation), read_options)


def wrap_label_array(
    array: np.ndarray, image_size: tuple[int, int] | None = None, split: bool | None = False, name: str = "array"
) -> LabelImage:
    read_options = ReadOptions(split_labels=split)
    return _make_label_image(
        _make_planes(Path(name), wrap_raw_array(np.asarray(array)), read_options, image_size), read_options
    )


def open_label_stack(
    source: Path | Array,
    read_options: ReadOptions | None = None,
    reference: Stack | None = None,
    default_axes: str = "",
) -> LabelStack:
    """Open labels over time and Z.

    Axes that the file does not name are taken from the image `reference`, or else from `default_axes` ("Z", "T" or
    "TZ").
    """
    read_options = read_options or ReadOptions()
    path = source if isinstance(source, Path) else ARRAY_PATH
    raw = _open_raw_labels(source, read_options.level) if isinstance(source, Path) else wrap_raw_array(source)
    axes_setting = _get_stack_axes(read_options)
    if reference is not None:
        # Tools save label stacks with arbitrary axis names, so a stack of the image's shape gets its axes.
        lengths = {"T": reference.frames, "Z": reference.depth, "Y": reference.size[0], "X": reference.size[1]}
        letters = "".join(axis for axis in "TZYX" if lengths[axis] > 1)
        default_axes = letters[:-2]
        if default_axes and [length for length in raw.shape if length > 1] == [lengths[axis] for axis in letters]:
            raw, axes_setting = replace(raw, axes=None, alpha=None), letters
    if default_axes:
        planes = Planes(path, raw, resolve_axes(path, raw.shape, raw.axes, axes_setting, True, None, default_axes))
    else:
        planes = _make_planes(path, raw, read_options, reference.size if reference else None)
    if reference is not None:
        planes = _undo_orientation(planes, reference.size, reference.orientation)
    return LabelStack(planes, False if raw.has_instance_ids else read_options.split_labels)
