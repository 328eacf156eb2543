"""TIFF dialects: series selection, pixel values and spacing."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from image_files import FOUR_CHANNEL, GREY, RNG, STACK, write_micromanager, write_ome_part
from PIL import Image

from cpn import InputError
from cpn.config.keys import ReadOptions
from cpn.io import filenames
from cpn.io.annotations.labels import open_labels
from cpn.io.images.fields import list_fields
from cpn.io.images.stack import open_image, open_stack
from cpn.ops.windows import Window
from cpn.transforms.normalisation import NormalisedPlane


def test_ome_metadata_is_read_and_channels_are_selected_by_name(tmp_path):
    metadata = {
        "axes": "CYX",
        "PhysicalSizeX": 250,
        "PhysicalSizeY": 500,
        "PhysicalSizeXUnit": "nm",
        "PhysicalSizeYUnit": "nm",
        "Channel": {"Name": ["DAPI", "GFP", "RFP", "Cy5"]},
    }
    tifffile.imwrite(path := tmp_path / "a.ome.tif", FOUR_CHANNEL.transpose(2, 0, 1), metadata=metadata)
    image = open_image(path)
    assert image.pixel_size == (0.5, 0.25) and image.channel_names == ("DAPI", "GFP", "RFP", "Cy5")
    assert NormalisedPlane.from_image(image, "prov", ["cy5", 0], 2).channels == [3, 0]
    with pytest.raises(InputError, match='"in_channels": 4'):
        NormalisedPlane.from_image(image, "prov", None, 3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tile": (256, 256), "compression": "zlib"},
        {"rowsperstrip": 64, "compression": "lzw"},
        {"tile": (128, 256), "planarconfig": "separate"},
    ],
)
def test_large_tiff_is_read_by_window(tmp_path, monkeypatch, options):
    pixels = (np.arange(2100 * 2050 * 3, dtype=np.uint32) // 7).astype(np.uint8).reshape(2100, 2050, 3)
    stored = pixels.transpose(2, 0, 1) if "planarconfig" in options else pixels
    tifffile.imwrite(path := tmp_path / "large.tif", stored, photometric="rgb", **options)
    monkeypatch.setattr(tifffile.TiffPageSeries, "asarray", None)
    image = open_image(path)
    for window in (Window(250, 1000, 300, 1300), Window(2000, 1900, 2100, 2050)):
        assert np.array_equal(image.read(window), pixels[window.slices])
    assert image.nbytes == 0


def test_pyramid_level_and_series_selection(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "slide.ome.tif") as file:
        file.write(GREY, subifds=1, metadata={"PhysicalSizeX": 1, "PhysicalSizeY": 1})
        file.write(GREY[::2, ::2], subfiletype=1)
        file.write(GREY.T)
    with pytest.raises(InputError, match='"series"'):
        open_image(path)
    coarse = open_image(path, ReadOptions(series=0, level=1))
    assert (coarse.size, coarse.pixel_size, open_image(path, ReadOptions(series=1)).size) == (
        (20, 25),
        (2, 2),
        (50, 40),
    )


def list_directory_fields(directory):
    return list_fields(filenames.expand_path(directory)).fields


@pytest.mark.parametrize("options", [{}, {"tile": (256, 256), "compression": "zlib"}])
def test_an_ome_tiff_in_several_files_is_one_image(tmp_path, options):
    planes = np.stack([np.arange(2100 * 2050).reshape(2100, 2050) // 99 + 7 * c for c in range(2)]).astype(np.uint16)
    for index in range(2):
        write_ome_part(tmp_path, index, planes, **options)
    (field,) = list_directory_fields(tmp_path)
    assert [Path(file).name for file in field.files] == ["c0.ome.tif", "c1.ome.tif"]
    for source in (field, tmp_path / "c1.ome.tif"):
        assert np.array_equal(
            open_image(source).read(Window(600, 0, 700, 9)), planes[:, 600:700, :9].transpose(1, 2, 0)
        )
    (joined,) = list_fields(filenames.expand_path(tmp_path), r"(?P<channel>c\d)\.ome").fields
    assert open_image(joined).channel_names == ("c0", "c1")
    (tmp_path / "c0.ome.tif").rename(tmp_path / "lost")
    (tmp_path / "c1.ome.tif").touch()
    with pytest.raises(InputError, match="missing"):
        open_image(tmp_path / "c1.ome.tif")


def test_each_position_of_micro_manager_is_a_field(tmp_path):
    def make_planes(positions, depths):
        return {(p, 0, z, c): STACK[p, z, c] for p in positions for z in depths for c in range(2)}

    write_micromanager(tmp_path / "a_MMStack_Pos0.ome.tif", make_planes([0], range(5)))
    write_micromanager(tmp_path / "a_MMStack_Pos1.ome.tif", make_planes([1], range(2)))
    write_micromanager(tmp_path / "a_MMStack_Pos1_1.ome.tif", make_planes([1], range(2, 5)))
    write_micromanager(tmp_path / "b_MMStack.ome.tif", make_planes([0, 2], range(5)))
    fields = list_directory_fields(tmp_path)
    assert [field.name for field in fields] == ["a_MMStack_Pos0", "a_MMStack_Pos1", "b_MMStack_p000", "b_MMStack_p002"]
    for field in fields:
        stack, position = open_stack(field), int(dict(field.columns)["position"])
        assert np.array_equal(stack.get_plane(0, 4).read(), STACK[position, 4].transpose(1, 2, 0))
        assert (stack.channel_names, stack.pixel_size, stack.calibration.z_step) == (("DAPI", "GFP"), (0.65, 0.65), 2)


SCENE = np.kron(RNG.integers(0, 255, (8, 8)), np.ones((16, 16))).astype(np.uint8)


@pytest.mark.parametrize(
    ("second", "options", "images"),
    [
        (SCENE[::4, ::4], {}, 1),
        (SCENE[::8, ::8], {}, 1),
        (GREY, {"subfiletype": 1}, 1),
        (GREY, {}, 2),
        (SCENE[::2, ::2].T, {}, 2),
        (SCENE[::8, ::8].T, {}, 2),
    ],
)
@pytest.mark.parametrize("metadata", [None, {}])
def test_only_thumbnails_are_skipped(tmp_path, second, options, images, metadata):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        file.write(SCENE, metadata=metadata)
        file.write(second, metadata=metadata, **options)
    pixels = [open_image(field).read()[..., 0] for field in list_directory_fields(tmp_path)]
    assert [array.tolist() for array in pixels] == [SCENE.tolist(), second.tolist()][:images]
    if images == 2:
        with pytest.raises(InputError, match=r'holds 2 images.*"series"'):
            open_image(path)


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"cf": 0, "c0": -32768, "c1": 1}, (FOUR_CHANNEL[..., 0] - 32768.0).astype(np.int16)),
        ({"cf": 0, "c0": 5, "c1": 0.5}, np.float32(5 + FOUR_CHANNEL[..., 0] / 2)),
        ({"cf": 1, "c0": 0, "c1": 0, "c2": 0.25}, np.float32((FOUR_CHANNEL[..., 0] / 2) ** 2)),
        ({"cf": 21}, FOUR_CHANNEL[..., 0]),
    ],
)
def test_values_are_calibrated_as_in_imagej(tmp_path, metadata, expected):
    tifffile.imwrite(path := tmp_path / "a.tif", FOUR_CHANNEL[..., 0], imagej=True, metadata=metadata)
    image = open_image(path)
    assert image.read().dtype == expected.dtype and np.array_equal(image.read()[..., 0], expected)
    assert bool(image.warnings) == (metadata["cf"] == 21)
    ids = expected if expected.dtype == np.int16 else FOUR_CHANNEL[..., 0]
    assert np.array_equal(open_labels(path).read()[..., 0], ids)


@pytest.mark.parametrize(
    ("per_cm", "size"),
    [
        (72 / 2.54, None),
        (118, None),
        (600 / 2.54, None),
        (472, None),
        (945, None),
        (3780, None),
        (20000, 0.5),
        (500, 20),
    ],
)
def test_print_resolution_is_not_used_as_pixel_size(tmp_path, per_cm, size):
    tifffile.imwrite(path := tmp_path / "a.tif", GREY, resolution=(per_cm, per_cm), resolutionunit="CENTIMETER")
    assert open_image(path).pixel_size == (size and (size, size))


@pytest.mark.parametrize(
    ("axes", "labels", "expected"),
    [
        ("YX", ["t:1/3 - movie"], None),
        ("CYX", ["c:1/2 - a", "c:2/2 - a"], None),
        ("CYX", ["a_w1.tif", "a_w2.tif"], None),
        ("ZYX", ["top", "bottom"], None),
        ("CYX", ["DAPI", "GFP"], ("DAPI", "GFP")),
        ("ZCYX", ["DAPI", "GFP"] * 2, ("DAPI", "GFP")),
    ],
)
def test_slice_labels_become_channel_names_only_if_per_channel(tmp_path, axes, labels, expected):
    pixels = np.broadcast_to(GREY, (2,) * (len(axes) - 2) + GREY.shape)
    tifffile.imwrite(path := tmp_path / "a.tif", pixels, imagej=True, metadata={"axes": axes, "Labels": labels})
    assert open_stack(path).channel_names == expected


def test_indexed_palette_is_applied_but_smooth_lookup_table_is_not(tmp_path):
    image = Image.fromarray((FOUR_CHANNEL[..., :3] >> 8).astype(np.uint8)).quantize()
    image.save(path := tmp_path / "a.tif")
    assert np.array_equal(open_image(path).read(), image.convert("RGB"))
    tifffile.imwrite(path, GREY, colormap=np.uint16([[0], [257], [0]] * np.arange(256)))
    assert np.array_equal(open_image(path).read()[..., 0], GREY)
    image.convert("CMYK").save(path)
    with pytest.raises(InputError, match="CMYK"):
        open_image(path)


def test_metamorph_pixel_size_is_read_from_metadata(tmp_path):
    calibration = {"state": ("bool", "on"), "x": ("float", 0.65), "y": ("float", 0.65), "units": ("string", "um")}
    props = "".join(f'<prop id="spatial-calibration-{k}" type="{t}" value="{v}"/>' for k, (t, v) in calibration.items())
    text = f"<MetaData><PlaneInfo>{props}</PlaneInfo></MetaData>"
    tifffile.imwrite(path := tmp_path / "a.tif", GREY, description=text, software="MetaSeries", metadata=None)
    assert open_image(path).pixel_size == (0.65, 0.65)


@pytest.mark.parametrize("dialect", ["imagej", "ome"])
def test_page_not_listed_in_header_is_a_series(tmp_path, dialect):
    with tifffile.TiffWriter(path := tmp_path / "a.tif", **{dialect: True}) as file:
        file.write(STACK[0, 0], metadata={"axes": "CYX"})
    tifffile.imwrite(path, GREY, append="force", metadata=None)
    with pytest.raises(InputError, match="holds 2 images"):
        open_image(path)
    assert np.array_equal(open_image(path, ReadOptions(series=1)).read()[..., 0], GREY)


@pytest.mark.parametrize("second", [GREY.astype(np.float32), GREY[:9]])
def test_imagej_file_with_mismatched_pages_is_rejected(tmp_path, second):
    tifffile.imwrite(path := tmp_path / "a.tif", GREY, description="ImageJ=1.53t\n", metadata=None)
    tifffile.imwrite(path, second, append="force", metadata=None)
    with pytest.raises(InputError, match="different sizes or types"):
        open_image(path)


def test_ome_mosaic_tiles_are_separate_fields(tmp_path):
    tifffile.imwrite(tmp_path / "a.ome.tif", np.stack([GREY, GREY[::-1]]), metadata={"axes": "RYX"})
    pixels = [open_image(field).read()[..., 0].tolist() for field in list_directory_fields(tmp_path)]
    assert pixels == [GREY.tolist(), GREY[::-1].tolist()]


def test_second_image_is_listed_after_a_large_first_image(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(SCENE.repeat(33, 0).repeat(33, 1), metadata=None)
        file.write(SCENE, metadata=None)
        file.write(SCENE.T[::2, ::2], metadata=None)
    assert [open_image(field).size for field in list_directory_fields(tmp_path)] == [(4224, 4224), (64, 64)]


@pytest.mark.parametrize("unit", ["microns", "micrometre", "Micrometers"])
def test_unit_spelling_variants_are_accepted(tmp_path, unit):
    tifffile.imwrite(path := tmp_path / "a.tif", GREY, imagej=True, resolution=(2, 2), metadata={"unit": unit})
    assert open_image(path).pixel_size == (0.5, 0.5)


@pytest.mark.parametrize("compression", ["jpeg", "jpeg2000"])
def test_jpeg_segment_with_zeroed_tail_is_rejected(tmp_path, compression):
    tifffile.imwrite(path := tmp_path / "a.tif", GREY, compression=compression)
    path.write_bytes(path.read_bytes()[:-200] + bytes(200))
    with pytest.raises(InputError, match=r"end of its tile or strip 0 is missing"):
        open_image(path).read()
