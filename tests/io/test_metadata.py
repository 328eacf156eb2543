"""Spacings and channel names that files state incompletely, repeatedly or in another locale."""

import numpy as np
import pytest
import tifffile

from cpn.io.images.raw import make_names_unique
from cpn.io.images.stack import open_image, open_stack

PIXELS = np.zeros((4, 16, 16), np.uint16)


@pytest.mark.parametrize(("spacing", "expected"), [({}, None), ({"spacing": 1}, 1), ({"spacing": "2,5"}, 2.5)])
def test_imagej_stack_has_a_z_step_only_if_it_states_one(tmp_path, spacing, expected):
    metadata = {"axes": "ZYX", "unit": "um"} | spacing
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, imagej=True, resolution=(2, 2), metadata=metadata)
    calibration = open_stack(tmp_path / "a.tif").calibration
    assert (calibration.pixel_size, calibration.z_step) == ((0.5, 0.5), expected)


@pytest.mark.parametrize(
    ("text", "expected"), [("0,4990", 0.499), ("1,9960|Left = 25,6", 1.996), ("0.25", 0.25), ("2,5E-1", 0.25)]
)
def test_slide_pixel_size_may_have_a_decimal_comma(tmp_path, text, expected):
    description = f"Aperio Image Library v12\r\n16x16 JPEG/RGB Q=70|AppMag = 20|MPP = {text}"
    tifffile.imwrite(tmp_path / "a.svs", PIXELS[0], tile=(16, 16), description=description, metadata=None)
    assert open_image(tmp_path / "a.svs").pixel_size == (expected, expected)


def test_ome_values_may_have_a_decimal_comma(tmp_path):
    metadata = {"axes": "TYX", "PhysicalSizeX": "0,5", "PhysicalSizeY": "0,5"}
    metadata["Plane"] = {"DeltaT": ["0", "1,5", "3", "4,5"]}
    tifffile.imwrite(tmp_path / "a.ome.tif", PIXELS, metadata=metadata)
    calibration = open_stack(tmp_path / "a.ome.tif").calibration
    assert (calibration.pixel_size, calibration.frame_interval) == ((0.5, 0.5), 1.5)


def write_ome(path, names):
    tifffile.imwrite(path, PIXELS, ome=True, metadata={"axes": "CYX", "Channel": {"Name": names}})


def write_imagej(path, names):
    tifffile.imwrite(path, PIXELS, imagej=True, metadata={"axes": "CYX", "Labels": names})


def write_qptiff(path, names):
    with tifffile.TiffWriter(path) as file:
        for index, name in enumerate(names):
            fields = f"<ImageType>FullResolution</ImageType><Name>channel_{index}</Name><Biomarker>{name}</Biomarker>"
            description = f"<PerkinElmer-QPI-ImageDescription>{fields}</PerkinElmer-QPI-ImageDescription>"
            file.write(PIXELS[0], description=description, software="PerkinElmer-QPI", metadata=None)


@pytest.mark.parametrize("write", [write_ome, write_imagej, write_qptiff])
def test_repeated_or_empty_names_do_not_affect_other_channels(tmp_path, write):
    write(tmp_path / "a.tif", ["DAPI", "CD3", "", "DAPI"])
    image = open_image(tmp_path / "a.tif")
    assert image.channel_names == ("DAPI_1", "CD3", "channel_2", "DAPI_2")
    assert image.resolve_channels(["dapi_2", "CD3"]) == [3, 1]


def test_suffix_does_not_take_the_name_of_another_channel():
    assert make_names_unique(["DAPI", "DAPI_1", "DAPI"]) == ("DAPI_2", "DAPI_1", "DAPI_3")
