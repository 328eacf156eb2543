"""Windowed reading of TIFF pixels from only the required tiles or strips, without parsing the file again.

tifffile's `selection` requires zarr, and parses the file and creates a store for each window.
"""

import copy
import itertools
import logging
import math
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, BinaryIO, NamedTuple

import imagecodecs
import numpy as np
from tifffile import COMPRESSION, FILLORDER, TIFF

from cpn.io.images.chunks import expand_chunk_mask
from cpn.io.images.raw import SliceIndex, read_by_plane

#: Above this many values per tile or strip, a plane is decoded once instead of per window.
_MAX_SEGMENT_VALUES = 2**26
#: Adjacent windows share tiles and strips, so this many bytes of the most recently decoded ones are kept.
_SEGMENT_CACHE_BYTES = 2**26
#: The tags that are required to decode pixels correctly; 0 is a zeroed entry.
_ENCODING_TAGS = {0, 256, 257, 258, 259, 262, 273, 277, 278, 279, 284, 317, 322, 323, 324, 325, 339, 347}
#: The compression codes of JPEG and JPEG 2000. Their decoders return invalid pixels if the end marker is missing.
_JPEG_COMPRESSIONS = (7, 33003, 33004, 33005, 33007, 34712, 34892)
_JPEGXR_SIGNATURE, _JPEGXR_IMAGE_OFFSET, _JPEGXR_IMAGE_BYTE_COUNT = b"II\xbc", 0xBCC0, 0xBCC1
_CCITT = (COMPRESSION.CCITTRLE, COMPRESSION.CCITTFAX3, COMPRESSION.CCITTFAX4)
#: Valid codes for runs of both colours, before and after an end-of-line code.
_CCITT_CODES = b"\xff" * 32 + b"\x00\x01" + b"\xff" * 32
#: The codecs that return an image. All others return a byte stream.
_IMAGE_CODECS = {*TIFF.IMAGE_COMPRESSIONS, *_CCITT}


@contextmanager
def suppress_tifffile_log() -> Iterator[None]:
    """Suppress tifffile's log. It reports either corruption, which cpn checks itself, or unused tags."""

    def reject_record(record: logging.LogRecord) -> bool:
        return False

    logging.getLogger("tifffile").addFilter(reject_record)
    try:
        yield
    finally:
        logging.getLogger("tifffile").removeFilter(reject_record)


def check_tags(page: Any) -> None:
    """Reject a page with a corrupt tag, which tifffile would replace with its default."""
    layout = page.parent.tiff
    with open(page.parent.filehandle.path, "rb") as file:
        file.seek(page.offset)
        (count,) = struct.unpack(layout.tagnoformat, file.read(layout.tagnosize))
        entries = struct.iter_unpack(f"{layout.byteorder}H{layout.tagsize - 2}x", file.read(count * layout.tagsize))
    if corrupt_tags := [code for (code,) in entries if code in _ENCODING_TAGS and code not in page.tags]:
        raise ValueError(f"its tag {corrupt_tags[0]} is corrupt")


def _get_jpegxr_size(data: bytes) -> int:
    """Return the size in bytes that a JPEG XR container states. Its decoder does not detect truncation."""
    (directory_offset,) = struct.unpack_from("<I", data, 4)
    (entry_count,) = struct.unpack_from("<H", data, directory_offset)
    tags = dict(struct.unpack_from("<H6xI", data, directory_offset + 2 + 12 * index) for index in range(entry_count))
    return tags.get(_JPEGXR_IMAGE_OFFSET, 0) + tags.get(_JPEGXR_IMAGE_BYTE_COUNT, 0)


def _get_decoder(keyframe: Any) -> Callable[..., Any]:
    """Return tifffile's decoder for the output of `PageReader._decompress_segment`. The file must be open."""
    if keyframe.compression in _IMAGE_CODECS or keyframe.compression not in TIFF.DECOMPRESSORS:
        return keyframe.decode
    uncompressed_page = copy.copy(keyframe)
    uncompressed_page.compression, uncompressed_page.fillorder = COMPRESSION.NONE, FILLORDER.MSB2LSB
    for cached_name in ("decode", "hash"):
        vars(uncompressed_page).pop(cached_name, None)
    return uncompressed_page.decode


@cache
def _get_segment_cache(size_exponent: int) -> Callable[..., list[np.ndarray]]:
    """Return the cache of segments of up to 2 ** `size_exponent` bytes. A new key gets an empty list to fill."""
    return lru_cache(_SEGMENT_CACHE_BYTES >> size_exponent)(lambda *key: [])


def check_segments(series: Any) -> None:
    """Raise ValueError if a tile or strip of `series` is truncated. Call it before tifffile's `asarray`."""
    for page in series:
        if page is not None and not page.keyframe.is_final:
            PageReader.from_page(page).check_segments()


class PageReader(NamedTuple):
    """The locations of the tiles or strips of one page, which may be in another file of the data set."""

    file: str
    offsets: np.ndarray
    byte_counts: np.ndarray
    #: The page that defines their encoding.
    keyframe: Any
    #: Obtained while the file is open.
    decode: Callable[..., Any]
    jpegtables: bytes | None

    @classmethod
    def from_page(cls, page: Any) -> "PageReader":
        """Locate the pixel data of `page`.

        Reject missing data, which tifffile would read as zeros. Only tiles may be omitted, as in slides.
        """
        keyframe, handle = page.keyframe, page.parent.filehandle
        offsets, byte_counts = np.array(page.dataoffsets, np.int64), np.array(page.databytecounts, np.int64)
        written = (offsets > 0) & (byte_counts > 0)
        if not (written.any() if keyframe.is_tiled else written.all()) or not len(written):
            raise ValueError("some of its pixels were never written")
        if not keyframe.is_contiguous and len(offsets) < math.prod(keyframe.chunked):
            raise ValueError("it lists too few tiles or strips")
        if (offsets[0] + keyframe.nbytes if keyframe.is_final else (offsets + byte_counts).max()) > handle.size:
            raise ValueError("its pixels end past the end of the file")
        return cls(
            handle.path, offsets, np.where(written, byte_counts, 0), keyframe, _get_decoder(keyframe), page.jpegtables
        )

    def _decompress_segment(self, file: BinaryIO, index: int) -> Any:
        """Read the tile or strip `index`, and decompress it if its codec returns a byte stream.

        Raise ValueError if it is truncated, because tifffile would pad it with zeros.
        """
        keyframe = self.keyframe
        file.seek(self.offsets[index])
        data = file.read(self.byte_counts[index])
        if keyframe.compression in _JPEG_COMPRESSIONS and keyframe.jpegheader is None and b"\xff\xd9" not in data:
            raise ValueError(f"the end of its tile or strip {index} is missing")
        if keyframe.compression in _CCITT:  # appended codes change the pixels only if the decoder runs out of data
            extended_data = (data.rstrip(b"\0") if data.endswith(bytes(8)) else data) + _CCITT_CODES
            if not np.array_equal(self.decode(data, index)[0], self.decode(extended_data, index)[0]):
                raise ValueError(f"the end of its tile or strip {index} is missing")
        if keyframe.compression in _IMAGE_CODECS:
            if data.startswith(_JPEGXR_SIGNATURE) and len(data) < (expected_bytes := _get_jpegxr_size(data)):
                raise ValueError(f"its tile or strip {index} has {len(data)} of {expected_bytes} bytes")
            return data
        _, (_, z, y, x, _), (depth, height, width, sample_count) = self.decode(None, index)
        sample_bits = keyframe.bitspersample
        pixel_bits = sum(sample_bits) if isinstance(sample_bits, tuple) else sample_bits * sample_count
        row_bytes = math.ceil(width * pixel_bits / 8)
        expected_bytes = depth * height * row_bytes
        if keyframe.fillorder == FILLORDER.LSB2MSB:
            data = imagecodecs.bitorder_decode(data)
        if keyframe.compression != COMPRESSION.NONE:  # the last strip may have as many rows as the others
            data = TIFF.DECOMPRESSORS[keyframe.compression](
                data, out=math.prod(keyframe.chunks) * keyframe.dtype.itemsize
            )
        # Some writers crop tiles at the image border, either in height or in both height and width.
        row_count = min(depth, keyframe.imagedepth - z) * min(height, keyframe.imagelength - y)
        cropped_bytes = (
            row_count * row_bytes,
            row_count * math.ceil(min(width, keyframe.imagewidth - x) * pixel_bits / 8),
        )
        if (byte_count := memoryview(data).nbytes) < expected_bytes and byte_count not in cropped_bytes:
            raise ValueError(f"its tile or strip {index} has {byte_count} of {expected_bytes} bytes")
        return data

    def check_segments(self) -> None:
        with open(self.file, "rb") as file:
            for index in np.flatnonzero(self.byte_counts).tolist():
                self._decompress_segment(file, index)

    def _read_contiguous(self, rows: range, columns: range) -> np.ndarray:
        keyframe = self.keyframe
        planes, _, height, width, samples = keyframe.shaped
        dtype = keyframe.dtype.newbyteorder(keyframe.parent.byteorder)
        shape = planes, height, width, samples
        if (len(rows), len(columns)) == (height, width):
            return np.fromfile(self.file, dtype, math.prod(shape), offset=int(self.offsets[0])).reshape(shape)
        mapped = np.memmap(self.file, dtype, "r", int(self.offsets[0]), shape)
        return np.array(mapped[:, rows.start : rows.stop, columns.start : columns.stop])

    def _read_segments(self, rows: range, columns: range) -> np.ndarray:
        keyframe = self.keyframe
        planes, _, height, width, samples = keyframe.shaped
        segment_height, segment_width = (
            (keyframe.tilelength, keyframe.tilewidth) if keyframe.is_tiled else (keyframe.rowsperstrip, width)
        )
        row_count, column_count = math.ceil(height / segment_height), math.ceil(width / segment_width)
        out = np.zeros((planes, len(rows), len(columns), samples), keyframe.dtype)
        segment_ranges = (
            range(rows.start // segment_height, math.ceil(rows.stop / segment_height)),
            range(columns.start // segment_width, math.ceil(columns.stop / segment_width)),
        )
        is_partial = (len(rows), len(columns)) != (height, width)
        get_cache_entry = _get_segment_cache((math.prod(keyframe.chunks) * out.itemsize - 1).bit_length())
        with open(self.file, "rb") as file:
            for plane, row, column in itertools.product(range(planes), *segment_ranges):
                segment_index = (plane * row_count + row) * column_count + column
                if not self.byte_counts[segment_index]:
                    continue
                cached = (
                    get_cache_entry(self.decode, self.file, self.offsets[segment_index], segment_index)
                    if is_partial
                    else []
                )
                if not cached:
                    data = self._decompress_segment(file, segment_index)
                    decoded = self.decode(
                        data, segment_index, jpegtables=self.jpegtables, jpegheader=keyframe.jpegheader
                    )
                    cached[:] = [decoded[0][0]]
                segment = cached[0]
                top, left = row * segment_height - rows.start, column * segment_width - columns.start
                part = segment[max(-top, 0) : len(rows) - top, max(-left, 0) : len(columns) - left]
                top, left = max(top, 0), max(left, 0)
                out[plane, top : top + part.shape[0], left : left + part.shape[1]] = part
        return out

    def read(self, index: SliceIndex) -> np.ndarray:
        """Read `index`, which has one slice per axis of the page: YX, YXS or SYX."""
        slices = dict(zip(self.keyframe.axes, index, strict=True))
        rows, columns = range(self.keyframe.imagelength)[slices["Y"]], range(self.keyframe.imagewidth)[slices["X"]]
        pixels = self._read_contiguous(rows, columns) if self.keyframe.is_final else self._read_segments(rows, columns)
        if self.keyframe.axes == "SYX":
            return pixels[slices["S"], :, :, 0]
        return pixels[0, :, :, slices.get("S", 0)]

    def read_missing(self, index: SliceIndex) -> np.ndarray:
        """Return the mask of the pixels of `index` that are in absent tiles."""
        keyframe = self.keyframe
        if not keyframe.is_tiled:
            return expand_chunk_mask(keyframe.shape, keyframe.shape, lambda _: False, index)
        tile_sizes = {"Y": keyframe.tilelength, "X": keyframe.tilewidth, "S": keyframe.shaped[4]}
        tile_shape = [tile_sizes[axis] for axis in keyframe.axes]
        counts = [math.ceil(length / size) for length, size in zip(keyframe.shape, tile_shape, strict=True)]
        byte_counts = self.byte_counts[: math.prod(counts)].reshape(counts)
        return expand_chunk_mask(keyframe.shape, tile_shape, lambda tile: not byte_counts[tile], index)


@dataclass(frozen=True)
class SeriesReader:
    """The pages of an image whose last axes are the page axes."""

    shape: tuple[int, ...]
    #: None for a plane that was not acquired.
    pages: list[PageReader | None]

    @classmethod
    def from_series(cls, series: Any, allow_missing: bool) -> "SeriesReader | None":
        """Locate the pages of `series`.

        Return None for the rare image that is not a grid of 2D pages. Planes may be missing only with `allow_missing`.
        """
        keyframe = series.keyframe
        check_tags(keyframe)
        page_count = series.size // keyframe.size
        pages: list[PageReader | None]
        if series.dataoffset is not None and not series.is_multifile:  # ImageJ and MetaMorph list only the first page
            first_page = PageReader.from_page(series[0])
            if series.dataoffset + series.nbytes > os.path.getsize(first_page.file):
                raise ValueError("its pixels end past the end of the file")
            pages = [
                first_page._replace(offsets=first_page.offsets[:1] + page_index * keyframe.nbytes)
                for page_index in range(page_count)
            ]
        else:
            pages = [None if page is None else PageReader.from_page(page) for page in series]
        if len(pages) != page_count:
            raise ValueError(f"it has {len(pages)} planes where its header specifies {page_count}")
        is_regular = (
            series.shape[-keyframe.ndim :] == keyframe.shape and keyframe.imagedepth == 1 and series.transform is None
        )
        if not (any(pages) if allow_missing and is_regular else all(pages)):
            raise ValueError("some of its planes, or files that contain them, are missing")
        return cls(series.shape, pages) if is_regular else None

    @cached_property
    def first_page(self) -> PageReader:
        return next(filter(None, self.pages))

    def get_acquired_mask(self, axes: str) -> np.ndarray:
        """Return the T x Z x C mask of existing pages. `axes` has one letter per axis of the image."""
        outer_axes = axes[: -self.first_page.keyframe.ndim]
        exists = np.reshape([page is not None for page in self.pages], self.shape[: len(outer_axes)])
        exists = np.asarray(
            exists.any(tuple(position for position, axis in enumerate(outer_axes) if axis not in "TZC"))
        )
        stack_axes = [axis for axis in outer_axes if axis in "TZC"]
        lengths = [exists.shape[stack_axes.index(axis)] if axis in stack_axes else 1 for axis in "TZC"]
        return exists.transpose([stack_axes.index(axis) for axis in "TZC" if axis in stack_axes]).reshape(lengths)

    @property
    def supports_windows(self) -> bool:
        keyframe = self.first_page.keyframe
        return keyframe.is_final or math.prod(keyframe.chunks) <= _MAX_SEGMENT_VALUES

    @property
    def has_absent_tiles(self) -> bool:
        return self.first_page.keyframe.is_tiled and not all(page.byte_counts.all() for page in self.pages if page)

    def read(self, index: SliceIndex) -> np.ndarray:
        return self._read_pages(PageReader.read, index)

    def read_missing(self, index: SliceIndex) -> np.ndarray:
        return self._read_pages(PageReader.read_missing, index)

    def _read_pages(self, read: Callable[[PageReader, SliceIndex], np.ndarray], index: SliceIndex) -> np.ndarray:
        outer_ndim = len(self.shape) - self.first_page.keyframe.ndim

        def read_page(coordinates: tuple[int, ...], page_slices: SliceIndex) -> np.ndarray:
            page = self.pages[int(np.ravel_multi_index(coordinates, self.shape[:outer_ndim])) if outer_ndim else 0]
            return read(page, page_slices) if page else np.zeros_like(read(self.first_page, page_slices))

        return read_by_plane(self.shape, outer_ndim, read_page, index)
