"""The H5 result file: the image, its 2D labels, and every contour, including overlapping ones."""

import math
from pathlib import Path

import cv2
import h5py
import imagecodecs
import numpy as np

from cpn.distributed.context import map_in_threads
from cpn.io.annotations.classes import write_class_names
from cpn.io.images import h5
from cpn.measurement.object_store import BLOCK_SIZE
from cpn.measurement.objects import pad_contours
from cpn.measurement.result import Result
from cpn.measurement.tables import iter_index_chunks
from cpn.ops.windows import Window, iter_blocks


def _create_plane_dataset(
    file: h5py.File, name: str, result: Result, dtype: np.dtype, channels: int = 1
) -> h5py.Dataset:
    """Create a T x Z x H x W x C dataset without the axes of length one."""
    lengths = dict(zip("TZYXC", (*result.shape, channels), strict=True))
    lengths = {axis: length for axis, length in lengths.items() if length > 1 or axis in "YX"}
    max_chunk_lengths = {"T": 1, "Z": 1, "Y": h5.CHUNK_SIZE, "X": h5.CHUNK_SIZE, "C": channels}
    chunk = tuple(min(length, max_chunk_lengths[axis]) for axis, length in lengths.items())
    dataset = file.create_dataset(name, tuple(lengths.values()), dtype, chunks=chunk, compression=1, shuffle=True)
    dataset.attrs["axes"] = "".join(lengths)
    return dataset


def _compress_chunk(chunk: np.ndarray) -> bytes:
    """Apply the shuffle and gzip filters."""
    shuffled = np.empty((chunk.itemsize, 1, chunk.size), np.uint8)
    cv2.split(chunk.view(np.uint8).reshape(1, -1, chunk.itemsize), list(shuffled))
    return bytes(imagecodecs.isal_encode(shuffled, level=1))


class _ChunkWriter:
    """Writes windows of planes into a new dataset with the shuffle and gzip filters. HDF5's own zlib is much slower.

    The windows must not overlap. Each chunk is written once it is complete; `flush` writes the incomplete ones.
    """

    def __init__(self, dataset: h5py.Dataset, threads: int) -> None:
        self._threads = threads
        self._id, self._dtype, y_axis = dataset.id, dataset.dtype, dataset.attrs["axes"].index("Y")
        self._size, self._chunk_shape = dataset.shape[y_axis : y_axis + 2], dataset.chunks[y_axis:]
        #: By offset in the dataset: the values of an incomplete chunk, and the number of pixels that it lacks.
        self._pending: dict[tuple[int, ...], tuple[np.ndarray, int]] = {}

    def _write_chunks(self, chunks: dict[tuple[int, ...], np.ndarray]) -> None:
        """Compress `chunks` concurrently, and write each at its offset."""
        compressed = map_in_threads(_compress_chunk, list(chunks.values()), self._threads)
        for offset, data in zip(chunks, compressed, strict=True):
            self._id.write_direct_chunk(offset, data)

    def write_window(self, window: Window, values: np.ndarray, plane_index: tuple[int, ...] = ()) -> None:
        """Write H x W or H x W x C `values`. `plane_index` has one index for each axis before Y."""
        (height, width, *channels), values = self._chunk_shape, values.reshape(*window.size, *self._chunk_shape[2:])
        complete_chunks = {}
        for top in range(window.top // height * height, window.bottom, height):
            for left in range(window.left // width * width, window.right, width):
                chunk_window = Window(top, left, top + height, left + width).clip(self._size)
                offset = (*plane_index, top, left, *[0] * len(channels))
                chunk, missing_count = self._pending.pop(offset, None) or (
                    np.zeros(self._chunk_shape, self._dtype),
                    math.prod(chunk_window.size),
                )
                part = values[chunk_window.relative_to(window).clip(window.size).slices]
                chunk[window.relative_to(chunk_window).clip(chunk_window.size).slices] = part
                if missing_count := missing_count - math.prod(part.shape[:2]):
                    self._pending[offset] = chunk, missing_count
                else:
                    complete_chunks[offset] = chunk
        self._write_chunks(complete_chunks)

    def flush(self) -> None:
        self._write_chunks({offset: chunk for offset, (chunk, _) in self._pending.items()})
        self._pending.clear()


def _write_pixels(file: h5py.File, result: Result) -> None:
    stack = result.stack
    pixels = _create_plane_dataset(file, "image", result, stack.dtype, stack.channel_count)
    labels = _create_plane_dataset(file, "labels", result, result.label_dtype)
    labels.attrs["instances"] = True
    if stack.channel_names is not None:
        pixels.attrs["channel_names"] = list(stack.channel_names)
    if stack.pixel_size is not None and result.is_stack:
        z_step = stack.calibration.z_step
        spacing = stack.pixel_size if z_step is None else (z_step, *stack.pixel_size)
        pixels.attrs["element_size_um"] = labels.attrs["element_size_um"] = spacing
    elif stack.pixel_size is not None:
        pixels.attrs["pixel_size_um"] = stack.pixel_size
    pixel_writer, label_writer = _ChunkWriter(pixels, result.threads), _ChunkWriter(labels, result.threads)
    for plane in result.iter_planes():
        image = stack.get_plane(plane.t, plane.z)
        plane_index = tuple(index for index, length in ((plane.t, stack.frames), (plane.z, stack.depth)) if length > 1)
        for window in iter_blocks(stack.size, BLOCK_SIZE):
            result.context.raise_if_stopped()
            pixel_writer.write_window(window, image.read(window), plane_index)
            label_writer.write_window(window, plane.read_labels(window, result.ids), plane_index)
    if not result.is_stack:
        score_maps = _create_plane_dataset(file, "score_maps", result, np.dtype(np.float16))
        score_writer = _ChunkWriter(score_maps, result.threads)
        for window, scores in result.get_plane().plane_labels.iter_score_maps():
            score_writer.write_window(window, scores)
        score_writer.flush()


def _write_contours(file: h5py.File, result: Result) -> None:
    """Write the datasets with one row per contour. For a stack, also write each contour's object id and plane."""
    samples, contour_count = 0, 0
    for plane in result.iter_planes():
        samples, contour_count = max(samples, plane.plane_labels.samples), contour_count + len(plane.rows)
    contours, start = file.create_dataset("contours", (contour_count, samples, 2), np.float32), 0
    for plane in result.iter_planes():
        objects, end = plane.plane_labels.objects, start + len(plane.rows)
        for indices in iter_index_chunks(len(objects)):
            contours[start + indices[0] : start + indices[-1] + 1] = pad_contours(
                plane.plane_labels.read_contours(indices), samples
            )
        columns = {name: getattr(objects, name) for name in ("scores", "boxes", "weights", "uncertainty")}
        if result.is_stack or result.network_input is None:
            columns["ids"] = result.ids[plane.rows]
        if result.is_stack:
            columns |= {"t": np.full(len(objects), plane.t), "z": np.full(len(objects), plane.z)}
        for name, values in columns.items():
            file.require_dataset(name, (contour_count, *values.shape[1:]), values.dtype)[start:end] = np.nan_to_num(
                values
            )
        start = end


def _write_classes(file: h5py.File, result: Result) -> None:
    """Write the class names, and the class of each contour: by rule if there are rules."""
    if result.analysed_table and result.analysed_table.class_names:
        row_classes, class_names = result.get_classification()
        parts = [row_classes[plane.rows] for plane in result.iter_planes()]
    else:
        class_names, parts = result.class_names, [plane.plane_labels.objects.classes for plane in result.iter_planes()]
    classes = np.concatenate(parts)
    write_class_names(file, class_names)
    file.require_dataset("classes", classes.shape, np.int32)[:] = classes


def replace_classes(path: Path, result: Result) -> None:
    """Replace the classes in the file that `write_h5` wrote for the objects of `result`."""
    with h5py.File(path, "r+", locking=False) as file:
        _write_classes(file, result)


def write_h5(path: Path, result: Result) -> None:
    with h5.open_h5_writer(path) as file:
        _write_classes(file, result)
        _write_pixels(file, result)
        _write_contours(file, result)
