import csv
import json

import h5py
import numpy as np
import pytest
import roifile
import shapely
import tifffile
import zarr
from helpers import read_csv_rows
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from result_helpers import make_result, make_store, trace_masks

from cpn.data.synthetic import synthetic_cells
from cpn.io.images.stack import open_image, wrap_image_array
from cpn.measurement.overlay import render_overlay
from cpn.measurement.writers import FORMATS
from cpn.utils.files import write_csv

IMAGE, LABELS, _ = synthetic_cells(77, 160)
NAMES = ("Tumor", "=Stroma")


def make_cell_store():
    ids = np.unique(LABELS)[1:]
    return make_store(trace_masks([object_id == LABELS for object_id in ids]), LABELS.shape, ids % 2 + 1)


def write_all_formats(directory, result):
    for output_format in FORMATS.values():
        if output_format.required_content is None:
            output_format.write(directory / f"a{output_format.suffix}", result)


def test_all_formats_agree_on_ids_classes_and_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr("cpn.measurement.result.TABLE_CHUNK_SIZE", 7)
    result = make_result(wrap_image_array(IMAGE).with_pixel_size(0.5), make_cell_store(), NAMES)
    write_all_formats(tmp_path, result)
    labels, rows = tifffile.imread(tmp_path / "a_label.tiff"), read_csv_rows(tmp_path / "a_cells.csv")
    names = [NAMES[class_id - 1] for class_id in result.classes]
    assert ((labels > 0) == (LABELS > 0)).mean() > 0.999 and len(rows) == labels.max() > 14
    store = zarr.open(tmp_path / "a_label.ome.zarr")
    assert np.array_equal(store["0"], labels)
    assert [entry["class_name"] for entry in store.attrs["image-label"]["properties"]] == names
    assert open_image(tmp_path / "a_label.ome.zarr").pixel_size == (0.5, 0.5)
    assert open_image(tmp_path / "a_label.tiff").pixel_size == (0.5, 0.5)
    with h5py.File(tmp_path / "a_contours.h5") as file:
        assert np.array_equal(file["labels"], labels) and np.array_equal(file["image"], IMAGE)
        assert "Tumor" in str(dict(file.attrs))
    features = {int(f["properties"]["name"]): f for f in json.loads((tmp_path / "a.geojson").read_text())["features"]}
    rois = {int(roi.name): roi for roi in roifile.roiread(tmp_path / "a_rois.zip")}
    ys, xs = np.indices(labels.shape) + 0.5
    for object_id, (row, name) in enumerate(zip(rows, names, strict=True), 1):
        mask, properties = labels == object_id, features[object_id]["properties"]
        shape = shapely.geometry.shape(features[object_id]["geometry"])
        assert shape.is_valid and shape.area == mask.sum() == int(row["area"]) and int(row["id"]) == object_id
        assert shapely.contains_xy(shape, xs[mask], ys[mask]).all()
        assert shapely.multipoints(rois[object_id].coordinates()).bounds == pytest.approx(shape.bounds, abs=0.01)
        assert properties["measurements"]["area_um2"] == float(row["area_um2"]) == mask.sum() / 4
        assert properties["measurements"]["sum_channel_0"] == int(row["sum_channel_0"]) == IMAGE[mask].sum()
        assert properties["measurements"]["x"] == float(row["x"]) == pytest.approx(xs[mask].mean() - 0.5)
        assert properties["classification"]["name"] == row["class_name"].removeprefix("'") == name
        assert row["class_name"] != "=Stroma"


def test_empty_image_writes_valid_files(tmp_path):
    write_all_formats(
        tmp_path, make_result(wrap_image_array(np.zeros((40, 40), np.uint8)), make_store(np.zeros((0, 4, 2)), (40, 40)))
    )
    assert not tifffile.imread(tmp_path / "a_label.tiff").any()
    assert (tmp_path / "a_cells.csv").read_text().startswith("id,class,x,y,") and not read_csv_rows(
        tmp_path / "a_cells.csv"
    )
    assert json.loads((tmp_path / "a.geojson").read_text())["features"] == []
    assert roifile.roiread(tmp_path / "a_rois.zip") == []
    assert Image.open(tmp_path / "a_overlay.png").size == (768, 768)


def test_ids_stay_unique_past_65535(tmp_path):
    corners = 3 * np.indices((260, 260)).reshape(2, -1).T
    store = make_store(corners[:, None] + [[0, 0], [1, 0], [1, 1], [0, 1]], (780, 780))
    FORMATS["tiff"].write(tmp_path / "a.tiff", make_result(wrap_image_array(np.zeros((780, 780))), store))
    assert (np.bincount(tifffile.imread(tmp_path / "a.tiff").ravel())[1:] == np.full(67600, 4)).all()


def test_overlay_preserves_stain_colours(tmp_path):
    stained = np.where(LABELS[..., None] > 0, np.uint8([70, 30, 120]), np.uint8([240, 200, 220]))
    Image.fromarray(stained).save(tmp_path / "he.png")
    rendered = render_overlay(make_result(open_image(tmp_path / "he.png"), make_cell_store()))
    assert np.median(rendered, (0, 1)).tolist() == [240, 200, 220]
    bright_field = render_overlay(make_result(wrap_image_array(np.uint16(stained[..., 0]) * 9), make_cell_store()))
    assert np.median(bright_field) == 255


@given(st.text(st.sampled_from('=+-@\r\n\t ,;"a1'), max_size=6))
def test_csv_text_is_one_field_on_one_line_and_not_a_formula(tmp_path_factory, text):
    write_csv(path := tmp_path_factory.getbasetemp() / "text.csv", [[text, -1.5]])
    (line,) = path.read_bytes().decode().splitlines()
    field, number = next(csv.reader([line]))
    assert number == "-1.5" and not field.lstrip().startswith(tuple("=+-@"))
    assert field.removeprefix("'").encode().decode("unicode_escape") == text
