"""Stacks over time and Z."""

import pickle
import tracemalloc

import numpy as np
import pytest
import tifffile
from image_files import (
    GREY,
    STACK,
    copy_czi,
    write_lif,
    write_micromanager,
    write_nd2,
    write_zarr,
)

from cpn import InputError
from cpn.config.keys import ReadOptions
from cpn.io.images.stack import open_image, open_stack

WRITERS = {
    "imagej": lambda p: tifffile.imwrite(p, STACK, imagej=True),
    "one-page": lambda p: tifffile.imwrite(p, STACK, imagej=True, truncate=True, byteorder=">"),
    "ome": lambda p: tifffile.imwrite(
        p, STACK.transpose(2, 1, 0, 3, 4), ome=True, compression="zlib", metadata={"axes": "CZTYX"}
    ),
    "czi": lambda p: copy_czi("stack", p),
    "lif": lambda p: write_lif(p, [STACK[None]]),
    "nd2": lambda p: write_nd2(p, STACK[:, None]),
    "micro-manager": lambda p: write_micromanager(p, {(0, *index): STACK[index] for index in np.ndindex(3, 5, 2)}),
    "zarr": lambda p: write_zarr(p, [STACK.transpose(0, 2, 1, 3, 4)], "tczyx"),
}


@pytest.mark.parametrize("format_name", WRITERS)
def test_all_formats_yield_the_same_planes_and_projections(tmp_path, format_name):
    WRITERS[format_name](path := tmp_path / "stack")
    stack, expected = pickle.loads(pickle.dumps(open_stack(path))), np.moveaxis(STACK, 2, 4)
    assert (stack.frames, stack.depth, stack.channel_count, stack.size) == (3, 5, 2, (20, 30))
    assert np.array_equal(stack.get_plane(2, 3).read(), expected[2, 3]) and (
        stack.get_plane(2, 3).t,
        stack.get_plane(2, 3).z,
    ) == (
        2,
        3,
    )
    assert np.array_equal(stack.select_planes(z="max").get_plane(t=1).read(), expected[1].max(0))
    assert np.array_equal(
        stack.reduce_to_plane("mean").read(), expected.reshape(15, 20, 30, 2).mean(0, dtype=np.float32)
    )
    np.testing.assert_allclose(stack.get_plane("mean", "max").read(), expected.max(1).mean(0), rtol=1e-6)
    with pytest.raises(InputError, match="no plane 5 along Z"):
        stack.get_plane(0, 5)


@pytest.mark.parametrize(
    ("shape", "default_axes", "expected"),
    [
        ((7, 40, 50), "Z", (1, 7, 1)),
        ((3, 40, 50), "T", (3, 1, 1)),
        ((40, 50, 3), "Z", (1, 1, 3)),
        ((7, 40, 50, 3), "Z", (1, 7, 3)),
        ((7, 2, 40, 50), "Z", (1, 7, 2)),
        ((2, 7, 40, 50), "T", (7, 1, 2)),
        ((6, 7, 40, 50), "TZ", (6, 7, 1)),
        ((6, 7, 40, 50), "Z", None),
        ((7, 40, 50), "TZ", None),
    ],
)
def test_default_axes_apply_to_files_without_axis_metadata(tmp_path, shape, default_axes, expected):
    tifffile.imwrite(path := tmp_path / "a.tif", np.zeros(shape, np.uint16), photometric="minisblack")
    if expected is None:
        with pytest.raises(InputError, match='Set "axes"'):
            open_stack(path, default_axes=default_axes)
    else:
        stack = open_stack(path, default_axes=default_axes)
        assert (stack.frames, stack.depth, stack.channel_count) == expected


def test_memory_use_scales_with_one_plane(tmp_path):
    planes = (np.full((512, 512), z, np.uint16) for z in range(200))
    options = {"shape": (200, 512, 512), "dtype": np.uint16, "compression": "zstd", "metadata": {"axes": "ZYX"}}
    tifffile.imwrite(path := tmp_path / "a.tif", planes, **options)
    tracemalloc.start()
    stack = open_stack(path)
    assert stack.get_plane(z="max").read().min() == 199 and stack.get_plane(z=70).read().max() == 70
    assert stack.sample_pixels().min() < 10 and stack.sample_pixels().max() > 190
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * 512 * 512 * 2 / 2.5


def test_user_pixel_size_applies_only_if_file_has_none(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", GREY, imagej=True, resolution=(4, 4), metadata={"unit": "um"})
    assert open_image(path).with_pixel_size(2).pixel_size == (0.25, 0.25)
    write_zarr(path := tmp_path / "a.zarr", [GREY, GREY[::2, ::2]], unit=None)
    assert open_image(path, ReadOptions(level=1)).with_pixel_size(2).pixel_size == (4, 4)
