"""HDF5 reading and writing: images, labelled images (`image`, `labels`, `classes`) and pseudo-labels."""

import io
import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from cpn.io.images.chunks import ChunkGrid, ChunkIndex
from cpn.io.images.raw import (
    Calibration,
    ImagePosition,
    RawArray,
    SliceIndex,
    SliceReader,
    apply_value_calibration,
    check_decoded_size,
    make_channel_names,
    make_pixel_size,
    to_microns,
    translate_read_errors,
)
from cpn.utils.errors import InputError, check_format_version
from cpn.utils.files import check_path, write_atomically

H5_FORMAT_VERSION = 1
CHUNK_SIZE = 256


def open_file(path: Path) -> h5py.File:
    """Open `path` for reading without file locking, which many cluster file systems lack."""
    try:
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        if "already open for write" in str(error):
            raise InputError(f"{path}: another program has it open for writing. Close it there.") from None
        # If this process already has the file open, HDF5 requires the same locking mode.
        with suppress(OSError):
            return h5py.File(path, "r")
        with suppress(OSError):
            return h5py.File(path, "r", locking=True)
        raise


@contextmanager
def open_h5_reader(path: Path) -> Iterator[h5py.File]:
    with translate_read_errors(path), open_file(path) as file:
        check_format_version(path, int(file.attrs.get("cpn_format", 0)), H5_FORMAT_VERSION)
        yield file


class _ErrorCapturingFile(io.FileIO):
    """A file that stores its first write error instead of raising it, since HDF5 ignores such errors or crashes."""

    first_error: OSError | None = None

    def write(self, data: Any) -> int:
        remaining = memoryview(data).cast("B")
        length = len(remaining)
        while remaining and self.first_error is None:
            try:
                remaining = remaining[super().write(remaining) :]
            except OSError as error:
                self.first_error = error
        return length

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.first_error = self.first_error or error
            return size or 0


@contextmanager
def open_h5_writer(path: Path) -> Iterator[h5py.File]:
    """Yield a new HDF5 file that replaces `path` at the end of the block. If any write failed, raise that OSError."""
    with write_atomically(path) as partial_path, _ErrorCapturingFile(partial_path, "w+") as sink:
        try:
            with h5py.File(sink, "w") as file:
                file.attrs["cpn_format"] = H5_FORMAT_VERSION
                yield file
        finally:
            if sink.first_error is not None:
                raise sink.first_error


def list_datasets(path: Path) -> set[str]:
    with open_h5_reader(path) as file:
        return {name for name, item in file.items() if isinstance(item, h5py.Dataset)}


def _read_dataset(path: Path, name: str, index: SliceIndex) -> np.ndarray:
    with open_h5_reader(path) as file:
        return file[name][index]


def _has_chunk(path: Path, name: str, chunk_index: ChunkIndex) -> bool:
    with open_h5_reader(path) as file:
        offsets = tuple(index * size for index, size in zip(chunk_index, file[name].chunks, strict=True))
        return file[name].id.get_chunk_info_by_coord(offsets).byte_offset is not None


def _make_missing_reader(path: Path, name: str, dataset: h5py.Dataset) -> SliceReader | None:
    """Return the `read_missing` function of `dataset`, or None if all its chunks were written."""
    if not dataset.chunks or dataset.id.get_num_chunks() >= np.ceil(np.divide(dataset.shape, dataset.chunks)).prod():
        return None
    read, is_stored = partial(_read_dataset, path, name), partial(_has_chunk, path, name)
    return ChunkGrid(dataset.shape, dataset.chunks, dataset.fillvalue, read, is_stored).read_missing


def _decode_text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _read_axes(dataset: h5py.Dataset) -> str | None:
    if "axistags" in dataset.attrs:  # ilastik
        axes = "".join(axis["key"] for axis in json.loads(_decode_text(dataset.attrs["axistags"]))["axes"])
    elif "DIMENSION_LABELS" in dataset.attrs:
        axes = "".join(dimension.label for dimension in dataset.dims)
    else:
        axes = ""
    axes = _decode_text(dataset.attrs.get("axes", axes)).upper()
    return axes if len(axes) == dataset.ndim and set("YX") <= set(axes) <= set("TZCYX") else None


def _read_calibration(attributes: Any) -> Calibration:
    size = attributes.get("pixel_size_um", attributes.get("element_size_um"))
    if np.ndim(size) != 1 or len(size) < 2:
        return Calibration()
    return Calibration(
        make_pixel_size(to_microns(size[-2]), to_microns(size[-1])), to_microns(size[-3]) if len(size) > 2 else None
    )


def _make_missing_source_error(path: Path, source: str) -> InputError:
    return InputError(f"{path}: its pixels are in {source}, which is missing or too small. Restore that file.")


def _iter_source_files(dataset: h5py.Dataset, depth: int = 0) -> Iterator[str]:
    """Yield the files that store `dataset`. Raise if one is missing or too small, where HDF5 would return zeros."""
    path = Path(dataset.file.filename)
    yield str(path)
    remaining_bytes = dataset.nbytes
    for name, offset, size in dataset.external or ():
        if not os.path.isfile(name) or os.path.getsize(name) < offset + min(size, remaining_bytes):
            check_path(name)
            raise _make_missing_source_error(path, os.path.abspath(name))
        remaining_bytes -= min(size, remaining_bytes)
        yield name
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        source_path = path if source.file_name == "." else Path(source.file_name)
        candidates = (
            (source_path, path.parent / source_path.name)
            if source_path.is_absolute()
            else (path.parent / source_path, source_path)
        )
        resolved_path = next((candidate for candidate in candidates if candidate.is_file()), None)
        if resolved_path is not None and depth < 8:
            with open_h5_reader(resolved_path) as file:
                source_dataset = file.get(source.dset_name)
                if (
                    isinstance(source_dataset, h5py.Dataset)
                    and source_dataset.size >= source.vspace.get_select_npoints()
                ):
                    yield from _iter_source_files(source_dataset, depth + 1)
                    continue
        raise _make_missing_source_error(path, f'the dataset "{source.dset_name}" of {source_path}')


def _resolve_dataset_name(path: Path, file: h5py.File, name: str) -> str:
    if isinstance(file.get(name), h5py.Dataset):
        return name
    if isinstance(link := file.get(name, getlink=True), h5py.ExternalLink):
        raise InputError(f'{path}: "{name}" is a link to {link.filename}, which is missing. Put it next to this file.')
    names: list[str] = []
    file.visititems(lambda key, item: names.append(key) if isinstance(item, h5py.Dataset) else None)
    if len(names) != 1 or names[0] in ("image", "labels"):
        available = ", ".join(names[:10]) or "none"
        raise InputError(f'{path}: has no dataset "{name}" (it has: {available}). Store the array under that name.')
    return names[0]


def list_positions(path: Path) -> list[ImagePosition]:
    with open_h5_reader(path) as file:
        files = dict.fromkeys(
            map(os.path.abspath, (str(path), *_iter_source_files(file[_resolve_dataset_name(path, file, "image")])))
        )
    return [ImagePosition(0, tuple(files) if len(files) > 1 else ())]


def _describe_ignored_datasets(file: h5py.File, name: str) -> tuple[str, ...]:
    if name != "image" or "cpn_format" in file.attrs:
        return ()
    others = [key for key in file if key not in ("image", "labels", "classes")]
    images = [key for key in others if sum(side >= 16 for side in getattr(file.get(key), "shape", None) or ()) > 1]
    return (f'only its dataset "image" is read, not {", ".join(images[:10])}.',) if images else ()


def open_h5_dataset(path: Path, name: str) -> RawArray:
    """Open the dataset `name`, or the only dataset of the file."""
    with open_h5_reader(path) as file:
        name = _resolve_dataset_name(path, file, name)
        dataset = file[name]
        attributes, channel_names = dataset.attrs, dataset.attrs.get("channel_names")
        list(_iter_source_files(dataset))  # raises if one is missing
        check_decoded_size(path, dataset.chunks or ())
        raw = RawArray(
            dataset.shape,
            dataset.dtype,
            partial(_read_dataset, path, name),
            axes=_read_axes(dataset),
            supports_windows=dataset.chunks is None or math.prod(dataset.chunks) <= 2**26,
            has_instance_ids=bool(attributes.get("instances", False)),
            calibration=_read_calibration(attributes),
            channel_names=None if channel_names is None else make_channel_names(list(map(_decode_text, channel_names))),
            warnings=_describe_ignored_datasets(file, name),
            read_missing=_make_missing_reader(path, name, dataset),
        )
        # The convention of netCDF and xarray for packed values.
        offset, factor = attributes.get("add_offset", 0), attributes.get("scale_factor", 1)
        return apply_value_calibration(raw, [np.asarray(offset, float).item(), np.asarray(factor, float).item()])


def open_array(path: Path, series: int | None, level: int, as_labels: bool) -> RawArray:
    """Open the image or labels. `series` and `level` are ignored: cpn writes H5 files from one series and level."""
    return open_h5_dataset(path, "labels" if as_labels else "image")


def create_plane(
    file: h5py.File,
    name: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    pixel_size: tuple[float, float] | None = None,
    channel_names: Sequence[str] | None = None,
) -> h5py.Dataset:
    """Create an H x W or H x W x C dataset, chunked for cropping. A single channel is stored as H x W."""
    shape = shape[:2] if shape[2:] == (1,) else shape
    chunks = (min(shape[0], CHUNK_SIZE), min(shape[1], CHUNK_SIZE), *shape[2:])
    dataset = file.create_dataset(name, shape, dtype, chunks=chunks, compression="gzip", compression_opts=1)
    dataset.attrs["axes"] = "YXC"[: len(shape)]
    if pixel_size is not None:
        dataset.attrs["pixel_size_um"] = pixel_size
    if channel_names is not None:
        dataset.attrs["channel_names"] = list(channel_names)
    return dataset


def write_plane(file: h5py.File, name: str, array: np.ndarray, *metadata: Any) -> None:
    dataset = create_plane(file, name, array.shape, array.dtype, *metadata)
    dataset[...] = array.reshape(dataset.shape)
