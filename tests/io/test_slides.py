"""Whole-slide files in scanner layouts, whose label and overview pages are not listed as images."""

import io
import re
import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
from image_files import GREY, RNG
from PIL import Image

from cpn.config.keys import ReadOptions
from cpn.io import filenames
from cpn.io.images.fields import list_fields
from cpn.io.images.stack import open_image
from cpn.ops.windows import Window

SLIDE = RNG.integers(0, 255, (128, 192, 3)).astype(np.uint8)
TILED = {"tile": (64, 64), "compression": "zlib", "metadata": None}
MICRON = {"resolution": (20000, 20000), "resolutionunit": "CENTIMETER"}


def write_svs(file):
    text = "Aperio Image Library v12\n192x128|AppMag = 20|MPP = 0.5"
    file.write(SLIDE, description=text, **TILED)
    file.write(SLIDE[::4, ::4], description=text, metadata=None)
    file.write(SLIDE[::2, ::2], description=text, **TILED)
    file.write(SLIDE[:100, :120], description="Aperio\nlabel", subfiletype=1, metadata=None)


def write_ndpi(file):
    for pixels, lens in ((SLIDE, 20.0), (SLIDE[::2, ::2], 10.0), (SLIDE[:70], -1.0)):
        tags = [(271, "s", 0, "Hamamatsu"), (65420, "I", 1, 1), (65421, "f", 1, lens), (65424, "i", 1, 0)]
        file.write(pixels, extratags=tags, metadata=None, **MICRON)


def write_scn(file):
    def make_image_xml(view, *levels):
        dimensions = "".join(f'<dimension r="{level}" ifd="{page}"/>' for level, page in enumerate(levels))
        return f'<image><pixels>{dimensions}</pixels><view sizeX="{view[0]}" sizeY="{view[1]}"/></image>'

    text = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        '<collection sizeX="26000000" sizeY="76000000">'
        f"{make_image_xml((26000000, 76000000), 0)}{make_image_xml((96000, 64000), 1, 2)}</collection></scn>"
    )
    file.write(SLIDE[:, :100], description=text, **TILED)
    file.write(SLIDE, **TILED)
    file.write(SLIDE[::2, ::2], **TILED)


def write_qptiff(file):
    def write_page(pixels, name, **options):
        text = f"<PerkinElmer-QPI-ImageDescription><Name>{name}</Name></PerkinElmer-QPI-ImageDescription>"
        file.write(pixels, description=text, software="PerkinElmer-QPI", **options)

    for step in (1, 2):
        for channel, name in enumerate(("DAPI", "FITC", "Cy5")):
            write_page(SLIDE[::step, ::step, channel], name, **TILED, **MICRON)
        write_page(SLIDE[:100, :110], "", metadata=None)


@pytest.mark.parametrize("write", [write_svs, write_ndpi, write_scn, write_qptiff])
def test_slide_is_one_image_with_levels_and_pixel_size(tmp_path, write):
    # NDPI files have 64-bit offsets, which tifffile cannot write but assumes from the suffix.
    with tifffile.TiffWriter(
        tmp_path / f"a.{'tif' if write is write_ndpi else write.__name__.removeprefix('write_')}"
    ) as file:
        write(file)
    (field,) = list_fields(filenames.expand_path(tmp_path)).fields
    fine, coarse = open_image(field), open_image(field, ReadOptions(level=1))
    assert np.array_equal(fine.read(), SLIDE) and np.array_equal(coarse.read(), SLIDE[::2, ::2])
    assert (fine.pixel_size, coarse.pixel_size) == ((0.5, 0.5), (1, 1))
    assert (coarse.full_size, coarse.calibration.level_factor) == ((128, 192), (2, 2))
    assert fine.channel_names == (("DAPI", "FITC", "Cy5") if write is write_qptiff else None)


def test_an_ndpi_is_read_by_window_from_its_single_jpeg(tmp_path):
    """Hamamatsu's layout: 64-bit offsets, and one strip whose restart markers are listed in a tag."""
    Image.fromarray(np.tile(SLIDE, (17, 11, 1))).save(
        encoded := io.BytesIO(), "JPEG", subsampling=0, restart_marker_blocks=24
    )
    jpeg = encoded.getvalue()
    starts = [jpeg.index(b"\xff\xda") + 14, *(match.end() for match in re.finditer(rb"\xff[\xd0-\xd7]", jpeg))]
    body = b"Hamamatsu\0" + struct.pack(f"<{len(starts)}I", *starts) + jpeg
    values = {
        256: 2112,
        257: 2176,
        258: 8,
        259: 7,
        262: 6,
        273: 22 + 4 * len(starts),
        277: 3,
        278: 2176,
        279: len(jpeg),
    }
    tags = [(code, 4, 1, value) for code, value in values.items()]
    tags += [(271, 2, 10, 12), (65420, 4, 1, 1), (65426, 4, len(starts), 22)]
    page = struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", *tag) for tag in sorted(tags))
    (path := tmp_path / "a.ndpi").write_bytes(
        b"II*\0" + struct.pack("<Q", 12 + len(body)) + body + page + bytes(8 + 4 * len(tags))
    )
    image, window = open_image(list_fields([str(path)]).fields[0]), Window(1003, 150, 1100, 700)
    assert np.array_equal(image.read(window), np.asarray(Image.open(encoded))[window.slices]) and image.nbytes == 0


def test_plain_tiff_with_slide_suffix_is_readable(tmp_path):
    for name in ("a.ndpi", "b.scn", "c.bif"):
        tifffile.imwrite(tmp_path / name, GREY)
    assert [open_image(Path(file)).read()[..., 0].tolist() for file in filenames.expand_path(tmp_path)] == [
        GREY.tolist()
    ] * 3


def test_sample_slide(samples):
    slide = open_image(samples / "svs/small.svs")
    assert slide.pixel_size == (0.499, 0.499) and np.array_equal(slide.read(), tifffile.imread(slide.path))
