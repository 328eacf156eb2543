"""Reading images in common file variants."""

import struct
import zlib

import h5py
import numpy as np
import pytest
import tifffile
from image_files import FOUR_CHANNEL, GREY, IMAGES, RNG
from PIL import Image, ImageOps

from cpn import InputError
from cpn.config.keys import ReadOptions
from cpn.io.annotations.labels import open_labels
from cpn.io.images.stack import open_image, open_stack, wrap_image_array
from cpn.ops.windows import Window


@pytest.mark.parametrize("kind", IMAGES)
def test_all_file_variants_decode_to_the_same_pixels(tmp_path, kind):
    write, expected = IMAGES[kind]
    write(path := tmp_path / "image.tif")
    pixels = open_image(path).read()
    assert pixels.dtype.isnative and np.array_equal(pixels, np.atleast_3d(expected))


def test_stack_and_ambiguous_axes_errors_name_the_setting(tmp_path):
    stack = RNG.integers(0, 255, (7, 40, 50)).astype(np.uint8)
    tifffile.imwrite(with_axes := tmp_path / "z.tif", stack[:3], imagej=True, metadata={"axes": "ZYX"})
    tifffile.imwrite(without_axes := tmp_path / "bare.tif", stack)
    with pytest.raises(InputError, match=r'3 planes along Z.*"stack"'):
        open_image(with_axes)
    with pytest.raises(InputError, match='Set "axes"'):
        open_image(without_axes)
    assert np.array_equal(open_image(with_axes, ReadOptions(stack=1)).read()[..., 0], stack[1])
    assert open_image(with_axes, ReadOptions(axes="CYX")).channel_count == 3
    assert np.array_equal(open_image(without_axes, ReadOptions(axes="ZYX", stack="max")).read()[..., 0], stack.max(0))
    with pytest.raises(InputError, match="bfconvert"):
        open_image(tmp_path / "a.oir")


def test_oversized_image_is_rejected_from_its_header(tmp_path):
    Image.fromarray(GREY).save(path := tmp_path / "huge.png")
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", 90000, 90000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    with pytest.raises(InputError, match="exceeds the limit"):
        open_image(path)


@pytest.mark.parametrize(
    ("shape", "chunks"), [((2**19, 2**18), (64, 64)), ((2**21, 8, 8), (1, 8, 8)), ((2**16, 2**15), (2**16, 2**15))]
)
def test_size_limits_apply_to_chunked_files(tmp_path, shape, chunks):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("image", shape, np.uint8, chunks=chunks).attrs["axes"] = "ZYX"[-len(shape) :]
    with pytest.raises(InputError, match="exceeds the limit"):
        open_stack(path)


@pytest.mark.parametrize("tag", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
def test_orientation_tag_is_applied_only_on_request(tmp_path, tag, suffix):
    exif = Image.Exif()
    exif[274] = tag
    Image.fromarray(GREY).save(plain := tmp_path / f"plain.{suffix}")
    Image.fromarray(GREY).save(path := tmp_path / f"a.{suffix}", exif=exif)
    image, stored = open_image(path), Image.open(plain).copy()
    assert np.array_equal(image.read()[..., 0], stored)
    assert image.orientation == tag and ("orientation" in "".join(image.warnings)) == (tag != 1)
    stored.getexif()[274] = tag
    displayed, window = np.asarray(ImageOps.exif_transpose(stored)), Window(3, 5, 20, 31)
    assert np.array_equal(image.apply_orientation().read(window)[..., 0], displayed[window.slices])


def test_only_photographs_are_rgb(tmp_path):
    colours = (FOUR_CHANNEL[..., :3] >> 8).astype(np.uint8)
    Image.fromarray(colours).save(photo := tmp_path / "a.png")
    metadata = {"axes": "CYX", "Channel": {"Name": ["DAPI", "GFP", "RFP"]}}
    tifffile.imwrite(
        dyes := tmp_path / "a.ome.tif", colours.transpose(2, 0, 1), photometric="minisblack", metadata=metadata
    )
    assert (
        open_image(photo).is_rgb and not open_image(dyes).is_rgb and not wrap_image_array(FOUR_CHANNEL[..., :3]).is_rgb
    )


def test_sample_files(samples):
    hyperstack = open_image(samples / "imagej_hyperstack/xyzc_16bit__spots.tif", ReadOptions(stack="max"))
    assert hyperstack.read().shape == (88, 89, 2) and hyperstack.pixel_size == pytest.approx((0.0941, 0.0941), abs=1e-4)
    assert open_image(samples / "imagej_hyperstack/xyc_8bit__cyto_nuclei.tif").read().shape == (254, 182, 2)
    assert open_image(samples / "ome_tiff/ome.tiff").read().shape == (6, 6, 2)
    palette = samples / "imagej_hyperstack/xy_8bit_labels__nuclei.tif"
    assert np.array_equal(open_labels(palette).read()[..., 0], tifffile.imread(palette))
    for mask in (*samples.glob("bbbc039_native/masks/*"), *samples.glob("misc_tiff/*binary*")):
        with pytest.raises(InputError, match="split_labels"):
            open_labels(mask).read()


def test_npy_file_with_two_arrays_is_rejected(tmp_path):
    with (path := tmp_path / "a.npy").open("wb") as file:
        np.save(file, np.eye(32))
        np.save(file, np.eye(32))
    with pytest.raises(InputError, match="more than one array"):
        open_image(path)
