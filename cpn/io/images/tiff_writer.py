"""Writer of TIFF label images, compatible with ImageJ up to its image size limit."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile

from cpn.distributed.worker_ranks import WorkerRanks
from cpn.io.images.raw import Calibration
from cpn.ops.windows import LARGE_IMAGE_PIXELS, Window, iter_blocks

_TILE_SIZE = 512
_STRIP_ROWS = 32
#: A plane up to this size is one strip, since compressing a strip has a fixed overhead.
_MAX_SINGLE_STRIP_PIXELS = 2**18
#: ImageJ stores a plane in one Java array, and opens neither tiled TIFF nor BigTIFF.
_IMAGEJ_MAX_PIXELS = 2**31 - 1
#: Labels compress by more than 8:1, so this many bytes fit into the 4 GiB of a classic TIFF.
_MAX_CLASSIC_TIFF_BYTES = 2**35
#: Limits the total size of the bands that threads render.
_MAX_BAND_BYTES = 2**28

LabelWindowReader = Callable[[int, int, Window], np.ndarray]


def _get_rows_per_strip(height: int, width: int) -> int:
    """Return the rows per strip. ImageJ cannot read a plane of exactly two strips, whose byte counts are inlined."""
    return _STRIP_ROWS if height > 2 * _STRIP_ROWS and height * width > _MAX_SINGLE_STRIP_PIXELS else height


def _compress_segment(labels: np.ndarray) -> bytes:
    return bytes(imagecodecs.isal_encode(labels, level=1))


def _compress_band(
    read: LabelWindowReader,
    size: tuple[int, int],
    block_size: tuple[int, int],
    dtype: np.dtype,
    t: int,
    z: int,
    top: int,
) -> list[bytes]:
    """Return the compressed strips of the row of blocks that starts at `top`, in a plane of `size`."""
    (height, width), (block_height, block_width) = size, block_size
    band, rows_per_strip = np.empty((min(block_height, height - top), width), dtype), _get_rows_per_strip(*size)
    for left in range(0, width, block_width):
        window = Window(top, left, top + len(band), min(left + block_width, width))
        band[:, left : left + block_width] = read(t, z, window)
    return [_compress_segment(band[row : row + rows_per_strip]) for row in range(0, len(band), rows_per_strip)]


def _iter_strips(
    read: LabelWindowReader, shape: tuple[int, int, int, int], dtype: np.dtype, threads: int, workers: WorkerRanks
) -> Iterator[bytes]:
    """Yield compressed strips. Each thread holds only one band of a large plane in memory."""
    frames, depth, height, width = shape
    block_height, block_width = (
        (height, width) if height * width <= LARGE_IMAGE_PIXELS else (_TILE_SIZE // 2, 4 * _TILE_SIZE)
    )
    threads = max(min(threads, _MAX_BAND_BYTES // (block_height * width * dtype.itemsize)), 1)
    for t, z in np.ndindex(frames, depth):
        compress = partial(_compress_band, read, (height, width), (block_height, block_width), dtype, t, z)
        yield from compress(0)
        for strips in workers.map_items(compress, range(block_height, height, block_height), threads):
            yield from strips


def _make_imagej_options(shape: tuple[int, int, int, int], calibration: Calibration) -> dict[str, Any]:
    """Return the tags of an ImageJ hyperstack. tifffile's ImageJ mode rejects 32-bit ids, which ImageJ opens."""
    pixel_size, z_step = calibration.pixel_size, calibration.z_step
    metadata: dict[str, Any] = {"finterval": calibration.frame_interval}
    if pixel_size:
        metadata |= {"unit": "micron", "spacing": z_step}
    elif z_step:
        metadata |= {"unit": "pixel", "zunit": "micron", "spacing": z_step}
    if pixel_size and calibration.origin:
        for axis, start, length in zip("zyx", calibration.origin, (z_step, *pixel_size), strict=True):
            metadata[f"{axis}origin"] = -start / length if start and length else None
    if pixel_size and not z_step and shape[1] > 1:
        metadata["zunit"] = "pixel"  # otherwise ImageJ assumes one micron
    metadata = {key: value for key, value in metadata.items() if value is not None}
    options = {"description": tifffile.imagej_description(shape, "TZYX", **metadata)}
    return options | (
        {"resolution": (1 / pixel_size[1], 1 / pixel_size[0]), "resolutionunit": "NONE"} if pixel_size else {}
    )


def _pad_tile(labels: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.pad(labels.astype(dtype), [(0, _TILE_SIZE - length) for length in labels.shape])


def write_label_stack(
    path: Path,
    read: LabelWindowReader,
    shape: tuple[int, int, int, int],
    dtype: np.dtype,
    calibration: Calibration | None,
    threads: int = 1,
    workers: WorkerRanks | None = None,
) -> None:
    """Write T x Z x H x W labels that `read(t, z, window)` supplies, as an ImageJ hyperstack.

    After the first band of a plane, which lets `read` load that plane, up to `threads` of each rank in `workers`
    call it concurrently.
    """
    calibration, dtype = calibration or Calibration(), np.dtype(dtype)
    frames, depth, height, width = shape
    options: dict[str, Any] = {"compression": "zlib", "photometric": "minisblack", "dtype": dtype, "metadata": None}
    if frames * depth > 1 or calibration.origin:
        options |= _make_imagej_options(shape, calibration)
    elif size := calibration.pixel_size:
        options |= {"resolution": (1e4 / size[1], 1e4 / size[0]), "resolutionunit": "CENTIMETER"}
    options["shape"] = (frames * depth, height, width) if frames * depth > 1 else (height, width)
    options["bigtiff"] = math.prod(shape) * dtype.itemsize > _MAX_CLASSIC_TIFF_BYTES
    if height * width <= _IMAGEJ_MAX_PIXELS:
        strips = _iter_strips(read, shape, dtype, threads, workers or WorkerRanks())
        tifffile.imwrite(path, strips, rowsperstrip=_get_rows_per_strip(height, width), **options)
        return
    tiles = (
        _compress_segment(_pad_tile(read(t, z, window), dtype))
        for t, z in np.ndindex(frames, depth)
        for window in iter_blocks((height, width), _TILE_SIZE)
    )
    tifffile.imwrite(path, tiles, tile=(_TILE_SIZE, _TILE_SIZE), **options | {"bigtiff": True})
