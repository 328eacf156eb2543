"""Readers report the pixels of absent tiles and chunks."""

import pickle

import h5py
import numpy as np
import pytest
import tifffile
import zarr
from image_files import copy_czi

from cpn.config.keys import ReadOptions
from cpn.io.images.fields import list_fields
from cpn.io.images.planes import orient_planes
from cpn.io.images.stack import open_image, open_stack
from cpn.ops.windows import Window

PIXELS = np.random.default_rng(0).integers(500, 900, (2, 80, 112)).astype(np.uint16)
EXPECTED_MASK = np.zeros((80, 112, 2), bool)
EXPECTED_MASK[32:64, 96:, 1] = True
ABSENT_CHUNK = (1, 1, 3)


def iter_chunks(pixels):
    for plane, row, column in np.ndindex(len(pixels), 3, 4):
        index = np.s_[plane, 32 * row : 32 * row + 32, 32 * column : 32 * column + 32]
        yield index, None if (plane, row, column) == ABSENT_CHUNK else pixels[index]


def write_chunks(array):
    for index, chunk in iter_chunks(PIXELS):
        if chunk is not None:
            array[index] = chunk
    return array


def write_tiff(directory, **options):
    tiles = (chunk for _, chunk in iter_chunks(PIXELS))
    options = {"photometric": "minisblack", "metadata": {"axes": "CYX"}, "compression": "zlib"} | options
    tifffile.imwrite(directory / "a.tif", tiles, shape=PIXELS.shape, dtype=PIXELS.dtype, tile=(32, 32), **options)
    return directory / "a.tif"


def write_zarr(directory, **options):
    write_chunks(zarr.create_array(directory / "a.zarr", shape=PIXELS.shape, dtype="u2", chunks=(1, 32, 32), **options))
    return directory / "a.zarr"


def write_h5(directory):
    with h5py.File(directory / "a.h5", "w") as file:
        write_chunks(file.create_dataset("image", PIXELS.shape, "u2", chunks=(1, 32, 32)))
    return directory / "a.h5"


WRITERS = {
    "tiff": write_tiff,
    "uncompressed_tiff": lambda directory: write_tiff(directory, compression=None),
    "planar_tiff": lambda directory: write_tiff(directory, planarconfig="separate", metadata={"axes": "SYX"}),
    "zarr2": lambda directory: write_zarr(directory, zarr_format=2),
    "zarr3": lambda directory: write_zarr(directory, fill_value=65535),
    "sharded_zarr": lambda directory: write_zarr(directory, shards=(1, 64, 64)),
    "zarr_object": lambda directory: zarr.open_array(write_zarr(directory)),
    "h5": write_h5,
}


@pytest.mark.parametrize("name", WRITERS)
def test_absent_chunk_is_missing(tmp_path, name):
    source = WRITERS[name](tmp_path)
    image, window = pickle.loads(pickle.dumps(open_image(source))), Window(40, 90, 70, 100)
    assert np.array_equal(image.read_missing(), EXPECTED_MASK)
    assert np.array_equal(image.read()[~EXPECTED_MASK], np.moveaxis(PIXELS, 0, 2)[~EXPECTED_MASK])
    assert np.array_equal(image.read_missing(window), EXPECTED_MASK[window.slices])
    assert np.array_equal(image.planes.read_missing_overview(), EXPECTED_MASK)
    assert np.array_equal(orient_planes(image.planes, 6).read_missing(), np.rot90(EXPECTED_MASK, -1))
    assert image.read_missing(Window(0, 0, 80, 96)) is None


@pytest.mark.parametrize("method", ["max", "mean"])
def test_projection_uses_only_stored_pixels(tmp_path, method):
    image = open_image(write_zarr(tmp_path, fill_value=65535), ReadOptions(axes="ZYX", stack=method))
    expected = getattr(np.ma.masked_array(np.moveaxis(PIXELS, 0, 2), EXPECTED_MASK), method)(2)
    assert np.array_equal(image.read()[..., 0], expected)
    assert image.read_missing() is None


def test_omitted_zero_chunks_of_a_sparse_image_are_measurements(tmp_path):
    pixels = np.zeros((2, 80, 112), np.uint16)
    pixels[0], pixels[1, 20:50, 20:50] = PIXELS[0], 700
    zarr.create_array(tmp_path / "a.zarr", data=pixels, chunks=(1, 32, 32))
    assert open_image(tmp_path / "a.zarr").read_missing() is None


def test_joined_files_keep_their_gaps(tmp_path):
    tifffile.imwrite(tmp_path / "t0.tif", PIXELS, metadata={"axes": "CYX"})
    files = [str(tmp_path / "t0.tif"), str(write_tiff(tmp_path).rename(tmp_path / "t1.tif"))]
    stack = open_stack(list_fields(files, r"t(?P<t>\d)\.tif").fields[0])
    assert stack.get_plane(t=0).read_missing() is None
    assert np.array_equal(stack.get_plane(t=1).read_missing(), EXPECTED_MASK)


def test_gaps_of_a_mosaic_are_missing(tmp_path):
    copy_czi("mosaic-zstd0", tmp_path / "a.czi")
    image = open_stack(tmp_path / "a.czi", ReadOptions(series=0)).get_plane()
    mask = image.read_missing()
    assert not image.read()[mask].any()
    assert image.read()[~mask].astype(bool).mean() > 0.98
