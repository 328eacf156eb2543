"""Reading a corrupt image returns the correct pixels or raises `InputError`."""

import logging
import shutil
from itertools import product

import nibabel
import numpy as np
import pytest
import tifffile
from image_files import GREY, IMAGES, STACK, copy_czi, write_lif, write_micromanager, write_nd2
from PIL import Image

from cpn import InputError
from cpn.io.images.fields import list_fields
from cpn.io.images.stack import open_image, open_stack


@pytest.mark.parametrize("kind", IMAGES)
def test_truncated_file_is_rejected_with_its_name(tmp_path, kind):
    IMAGES[kind][0](path := tmp_path / "image.tif")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=r"image\.tif: cannot be read"):
        open_image(path).read()


#: Formats whose pixels have a checksum.
WITH_CHECKSUM = {
    "png": IMAGES["png16"][0],
    "deep.png": IMAGES["png16-rgba"][0],
    "nii.gz": lambda p: nibabel.Nifti1Image(STACK[0, 0].T, np.eye(4)).to_filename(p),
}
SMALL = STACK[:2, :2, :, :6, :8].copy()
WITHOUT_CHECKSUM = {name: write for name, (write, _) in IMAGES.items() if name not in ("float", "h5")} | {
    "stack.tif": lambda p: tifffile.imwrite(p, SMALL, imagej=True, metadata={"unit": "um", "cf": 0, "c1": 2}),
    "ome.tif": lambda p: tifffile.imwrite(p, SMALL, compression="zlib", metadata={"axes": "TZCYX"}),
    "mm.tif": lambda p: write_micromanager(p, {(0, *index): SMALL[index] for index in np.ndindex(2, 2, 2)}),
    "czi": lambda p: copy_czi("small-zstd", p),
    "lif": lambda p: write_lif(p, [SMALL[None]]),
    "nd2": lambda p: write_nd2(p, SMALL[:1, None, :1]),
    "nii": lambda p: nibabel.Nifti1Image(SMALL[0, 0].T, np.eye(4)).to_filename(p),
}


ROUNDS = 25


def corrupt_bytes(data, rng):
    data, start = bytearray(data), int(rng.integers(len(data) if rng.random() < 0.5 else min(len(data), 300)))
    corruption = rng.choice(["cut", "tail", "block", "byte", "byte"])
    if corruption == "byte":
        data[start] ^= int(rng.integers(1, 256))
    else:
        end = start + 16 if corruption == "block" else len(data)
        data[start:end] = b"" if corruption == "cut" else bytes(len(data[start:end]))
    return data


def read_all_fields(path):
    return [open_stack(field).get_plane("max", "max").sample_pixels() for field in list_fields([str(path)]).fields]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [*WITH_CHECKSUM, *WITHOUT_CHECKSUM])
def test_corruption_raises_input_error_and_checksums_prevent_wrong_pixels(tmp_path, kind):
    (WITH_CHECKSUM | WITHOUT_CHECKSUM)[kind](
        original := tmp_path / f"whole.{kind}.tif".removesuffix("" if kind in IMAGES else ".tif")
    )
    data, expected, rng, rejected_count = original.read_bytes(), read_all_fields(original), np.random.default_rng(0), 0
    for index in range(ROUNDS):
        (path := original.with_name(f"{index}{original.name}")).write_bytes(corrupt_bytes(data, rng))
        try:
            actual = read_all_fields(path)
        except InputError as error:
            assert path.name in str(error)
            rejected_count += 1
        else:
            assert kind not in WITH_CHECKSUM or np.array_equal(actual, expected)
    assert rejected_count


@pytest.mark.parametrize("where", [slice(-900, None), slice(-1400, -700)])
def test_jpeg_with_zeroed_blocks_is_rejected(tmp_path, where):
    Image.fromarray(np.tile(GREY, (3, 3))).save(path := tmp_path / "a.jpg")
    data = bytearray(path.read_bytes())
    data[where] = bytes(len(data[where]))
    path.write_bytes(data)
    with pytest.raises(InputError, match="cannot be read"):
        open_image(path).read()


def test_blank_jpeg_is_not_reported_as_corrupt(tmp_path):
    for options in ({}, {"optimize": True}, {"progressive": True}):
        Image.new("L", (900, 900), 128).save(path := tmp_path / "a.jpg", **options)
        assert (open_image(path).read() == 128).all()


BYTE_CODECS = ["zlib", "lzw", "packbits", "lzma", "zstd"]
IMAGE_CODECS = ["jpeg", "jpeg2000", "jpegxl", "png", "lerc"]
TIFF_LAYOUTS = {
    "strips": {"rowsperstrip": 24},
    "tiles": {"tile": (32, 32)},
    "volume": {"tile": (2, 32, 32), "volumetric": True},
}


def corrupt_first_segment(path, damage):
    with tifffile.TiffFile(path, mode="r+") as file:
        page = file.pages[0]
        offset, (byte_count, *other_counts) = page.dataoffsets[0], page.databytecounts
        if damage == "truncated":
            page.tags["TileByteCounts" if page.is_tiled else "StripByteCounts"].overwrite(
                (byte_count // 2, *other_counts)
            )
        else:
            file.filehandle.seek(offset + byte_count // 2)
            file.filehandle.write(bytes(byte_count - byte_count // 2))


def write_tiff(path, compression, layout):
    """Write a compressible RGB image, and return its pixels."""
    pixels = np.stack([GREY, GREY[::-1], GREY[:, ::-1]], axis=2) // 16
    pixels = np.stack([pixels] * 2) if layout == "volume" else pixels
    tifffile.imwrite(path, pixels, photometric="rgb", compression=compression, **TIFF_LAYOUTS[layout])
    return tifffile.imread(path)


@pytest.mark.parametrize(
    ("compression", "layout", "damage"),
    [
        *product(BYTE_CODECS, TIFF_LAYOUTS, ["zeroed", "truncated"]),
        *product(IMAGE_CODECS, ["strips", "tiles"], ["zeroed", "truncated"]),
        # Zeros are valid data in these two codecs, which have neither a checksum nor an end marker.
        *product(["jpegxr", "webp"], ["strips", "tiles"], ["truncated"]),
    ],
)
def test_a_tiff_with_a_damaged_segment_is_rejected(tmp_path, caplog, compression, layout, damage):
    caplog.set_level(logging.CRITICAL, "tifffile")  # detection must not depend on tifffile's log
    expected = write_tiff(intact_path := tmp_path / "intact.tif", compression, layout)
    assert np.array_equal(open_stack(intact_path).get_plane(0, 0).read(), expected.reshape(-1, *GREY.shape, 3)[0])
    corrupt_first_segment(path := shutil.copy(intact_path, tmp_path / "damaged.tif"), damage)
    with pytest.raises(InputError, match=r"damaged\.tif: cannot be read"):
        open_stack(path).get_plane(0, 0).read()


@pytest.mark.parametrize("compression", ["tiff_ccitt", "group3", "group4"])
@pytest.mark.parametrize("damage", ["zeroed", "truncated"])
def test_a_damaged_bilevel_tiff_is_rejected(tmp_path, compression, damage):
    Image.fromarray(GREY > 170).save(intact_path := tmp_path / "intact.tif", compression=compression)
    assert np.array_equal(open_image(intact_path).read()[..., 0] > 0, GREY > 170)
    corrupt_first_segment(path := shutil.copy(intact_path, tmp_path / "damaged.tif"), damage)
    with pytest.raises(InputError, match="cannot be read"):
        open_image(path).read()


@pytest.mark.parametrize("compression", [None, *BYTE_CODECS])
def test_a_tiff_with_fewer_pixels_than_its_header_states_is_rejected(tmp_path, compression):
    tifffile.imwrite(path := tmp_path / "a.tif", GREY, compression=compression, tile=(32, 32), metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags["BitsPerSample"].overwrite(16)
    with pytest.raises(InputError, match="tile or strip 0 has 1024 of 2048 bytes"):
        open_image(path).read()


def test_tiff_with_zeroed_encoding_tag_is_rejected(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", GREY.astype(np.float32))
    with tifffile.TiffFile(path) as file:
        start = file.pages[0].tags["SampleFormat"].offset
    data = path.read_bytes()
    path.write_bytes(data[:start] + bytes(12) + data[start + 12 :])
    with pytest.raises(InputError, match="tag 0 is corrupt"):
        open_image(path)
