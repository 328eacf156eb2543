"""OME-Zarr images and plates."""

import json
import shutil

import numpy as np
import pytest
from image_files import GREY, STACK, write_zarr
from zarr import open_group

from cpn import InputError
from cpn.config.keys import ReadOptions
from cpn.io import filenames
from cpn.io.images import zarr
from cpn.io.images.fields import list_fields
from cpn.io.images.stack import open_image


def write_plate(path):
    root = open_group(path, mode="w", zarr_format=2)
    root.attrs["plate"] = {"wells": [{"path": "A/1"}, {"path": "B/12"}]}
    for index, well in enumerate(("A/1", "B/12")):
        root.require_group(well).attrs["well"] = {"images": [{"path": "0"}, {"path": "1"}]}
        for site in range(2):
            write_zarr(path / well / str(site), [STACK[index, site, 0]])


@pytest.mark.parametrize("input_path", [".", "p.ome.zarr", "p.ome.zarr/*/*/*", "p.ome.zarr/*/*", "**/*"])
def test_each_field_of_a_plate_is_an_image(tmp_path, input_path):
    write_plate(tmp_path / "p.ome.zarr")
    fields = list_fields(filenames.expand_path(tmp_path / input_path)).fields
    assert [field.name for field in fields] == ["p_A_1_0", "p_A_1_1", "p_B_12_0", "p_B_12_1"]
    assert np.array_equal(open_image(fields[2]).read()[..., 0], STACK[1, 0, 0])
    assert input_path == "p.ome.zarr/*/*/*" or fields[2].columns == (("well", "B12"), ("field", "0"))


def test_opening_a_plate_as_one_image_suggests_valid_alternatives(tmp_path):
    write_plate(path := tmp_path / "p.zarr")
    with pytest.raises(InputError, match=r'p\.zarr/A/1/0.*"series"'):
        open_image(path)
    assert np.array_equal(open_image(path / "A/1/1").read(), open_image(path, ReadOptions(series=1)).read())
    shutil.rmtree(path / "B")
    with pytest.raises(InputError, match=r"B/12/0: no such file"):
        open_image(list_fields([str(path)]).fields[-1])


def test_labels_repeat_the_scale_translation_and_unit_of_their_level(tmp_path):
    transforms = [
        [{"type": "scale", "scale": [s, s]}, {"type": "translation", "translation": [s, 7]}] for s in (100, 200)
    ]
    overall = [{"type": "scale", "scale": [2, 2]}, {"type": "translation", "translation": [1000, 0]}]
    write_zarr(
        path := tmp_path / "a.zarr",
        [GREY, GREY[::2, ::2]],
        "yx",
        transforms,
        "nanometer",
        coordinateTransformations=overall,
    )
    image = open_image(path, ReadOptions(level=1))
    assert image.pixel_size == (0.4, 0.4) and image.calibration.level_factor == (2, 2) and image.full_size == GREY.shape
    zarr.write_label_stack(
        out := tmp_path / "b.zarr",
        lambda t, z, w: np.ones(w.size),
        (1, 1, *image.size),
        np.dtype("u2"),
        image.calibration,
    )
    (pyramid,) = json.loads((out / ".zattrs").read_text())["multiscales"]
    assert pyramid["axes"][0]["unit"] == "nanometer"
    assert pyramid["datasets"][0]["coordinateTransformations"] == [
        {"type": "scale", "scale": [400, 400]},
        {"type": "translation", "translation": [1400, 14]},
    ]


@pytest.mark.parametrize(
    "text", ["", "[]", '{"multiscales": []}', '{"multiscales": [{"datasets": 3}]}', '{"plate": 1}', "[" * 9000]
)
def test_corrupt_metadata_is_rejected(tmp_path, text):
    write_zarr(path := tmp_path / "a.zarr", [GREY])
    (path / ".zattrs").write_text(text)
    with pytest.raises(InputError, match=r"a\.zarr: cannot be read"):
        open_image(list_fields([str(path)]).fields[0])


def test_sample_files(samples):
    image = open_image(samples / "zarr_05/test_image_cyx.zarr")
    assert image.channel_names == ("channel_0", "channel_1") and image.pixel_size == (0.5, 0.5)
    fields = list_fields(filenames.expand_path(samples / "zarr_plate")).fields
    assert [dict(field.columns)["well"] for field in fields] == ["A1", "A2", "B1", "B2"]
    assert open_image(fields[3]).size == (1000, 1000)


def test_second_pyramid_with_different_data_is_a_separate_field(tmp_path):
    write_zarr(path := tmp_path / "a.zarr", [GREY, GREY.T])
    (first,) = json.loads((path / ".zattrs").read_text())["multiscales"]
    pyramids = [first | {"datasets": first["datasets"][index : index + 1]} for index in (0, 0, 1)]
    (path / ".zattrs").write_text(json.dumps({"multiscales": pyramids}))
    assert [open_image(field).size for field in list_fields([str(path)]).fields] == [(40, 50), (50, 40)]
