"""The tables and the provenance that a job writes for plates, parents and pyramid levels."""

import hashlib
import json

import numpy as np
import pytest
import shapely
import tifffile
from helpers import read_csv_rows
from result_helpers import MODEL, write_images
from skimage.segmentation import expand_labels

from cpn import InputError
from cpn.data.synthetic import synthetic_cells

PATTERN = r"(?P<well>[A-H]\d\d)_s(?P<site>\d)_(?P<channel>w\d)"


def test_a_plate_is_segmented_in_one_channel_and_measured_in_both(tmp_path, out, cli):
    plate = write_images(tmp_path / "plate", "A01_s1_w1.tif", "A01_s2_w1.tif", "C03_s1_w1.tif")
    tifffile.imwrite(plate / "B02_s1_w1.tif", np.zeros((96, 96), np.uint16))
    for value, name in enumerate(("A01_s1", "A01_s2", "B02_s1"), 5):
        tifffile.imwrite(plate / f"{name}_w2.tif", np.full((96, 96), value, np.uint16))
    arguments = ["--pattern", PATTERN, "--set", "channels=w1", "--format", "tiff,csv", "--pixel-size", 0.5]
    message = cli("predict", "-m", MODEL, "-i", plate, "-o", out, *arguments, status=2)
    assert "C03_s1" in message and "w2" in message
    cells, images = read_csv_rows(out / "cells.csv"), read_csv_rows(out / "images.csv")
    assert {(row["well"], row["site"], row["mean_w2"]) for row in cells} == {("A01", "1", "5.0"), ("A01", "2", "6.0")}
    assert [(row["well"], row["site"]) for row in images] == [("A01", "1"), ("A01", "2"), ("B02", "1")]
    assert (images[2]["count"], images[2]["median_area"], images[2]["coverage"]) == ("0", "", "0.0")
    labels = tifffile.imread(out / f"{images[0]['image']}_label.tiff")
    median = np.median(np.bincount(labels.ravel())[1:])
    expected = {"count": labels.max(), "median_area": median, "median_area_um2": median / 4, "scale": 1}
    assert {key: float(images[0][key]) for key in expected} == expected
    assert float(images[0]["coverage"]) == pytest.approx((labels > 0).mean())


def test_pattern_group_with_a_reserved_name_is_rejected(predictor, images, out):
    with pytest.raises(InputError, match='column "x"'):
        predictor.run(images, out, pattern=r"(?P<x>\w)\.tif")


def test_positions_of_a_file_are_tasks(predictor, tmp_path, out):
    with tifffile.TiffWriter(tmp_path / "p.ome.tif") as file:
        for seed in range(3):
            file.write(synthetic_cells(seed, 96)[0])
    assert len(predictor.run(tmp_path / "p.ome.tif", out, "csv").done) == 3
    assert len(predictor.run(tmp_path / "p.ome.tif", out, "csv").skipped) == 3
    counts = [len(predictor(synthetic_cells(seed, 96)[0]).scores) for seed in range(3)]
    assert [(row["position"], int(row["count"])) for row in read_csv_rows(out / "images.csv")] == [
        *zip("012", counts, strict=True)
    ]


def test_nuclei_pair_with_the_cells_of_a_previous_result(predictor, images, out, tmp_path):
    predictor.run(images / "a.tif", tmp_path / "cells")
    cells = expand_labels(tifffile.imread(tmp_path / "cells/a_label.tiff"), 4)
    for factor in (2, 3):  # changed parents make the table out of date
        tifffile.imwrite(tmp_path / "cells/a_label.tiff", cells * factor)
        summary = predictor.run(images, out, "csv", parents=tmp_path / "cells")
        rows = read_csv_rows(out / "cells.csv")
        assert rows and all(int(row["parent_id"]) == factor * int(row["id"]) for row in rows)
    assert "contains no b_label.tiff" in summary.failed[str(images / "b.tif")]
    with pytest.raises(InputError, match="the same --level"):
        predictor(np.zeros((40, 40)), parents=tmp_path / "cells/a_label.tiff")


def test_full_resolution_scales_contours_to_level_zero(predictor, tmp_path, out, caplog):
    cells = synthetic_cells(7, 96)[0]
    with tifffile.TiffWriter(slide := tmp_path / "a.ome.tif") as file:
        file.write(cells.repeat(4, 0).repeat(4, 1), subifds=1, tile=(128, 128))
        file.write(cells, subfiletype=1, tile=(128, 128))
    bounds = []
    for full_resolution in (False, True):
        caplog.clear()
        predictor.run(slide, out, "geojson", level=1, full_resolution=full_resolution)
        assert ("--full-resolution" in caplog.text) != full_resolution
        bounds.append(shapely.bounds(shapely.get_parts(shapely.from_geojson((out / "a.geojson").read_text()))))
    assert len(bounds[0]) and np.array_equal(4 * bounds[0], bounds[1])


def test_provenance_lists_each_job_with_results(predictor, images, out):
    predictor.run(images, out, min_area=1)
    predictor.run(images, out, min_area=2)
    predictor.run(images / "b.tif", out, min_area=3)
    jobs = json.loads((out / "provenance.json").read_text())["jobs"]
    assert [(job["settings"]["min_area"], job["images"]) for job in jobs] == [(2, ["a"]), (3, ["b"])]
    assert jobs[0]["models"][0]["sha256"] == hashlib.sha256(MODEL.read_bytes()).hexdigest()
    assert jobs[0]["versions"]["numpy"] == np.__version__ and jobs[0]["settings"]["model"]["thresholds"]["score"] > 0


def test_ignored_files_are_reported(predictor, images, out, caplog):
    (images / "slide.xyz").write_text("?")
    write_images(images, "a_label.tif")
    assert len(predictor.run(images, out).done) == 2
    assert "slide.xyz" in caplog.text and "a_label.tif" in caplog.text


def test_legacy_columns_come_first_in_a_mixed_directory(predictor, images, out):
    tifffile.imwrite(images / "c.ome.tif", np.zeros((2, 40, 40), np.uint8), metadata={"axes": "CYX"})
    predictor.run(images, out, "csv", channels=[0])
    columns = list(read_csv_rows(out / "cells.csv")[0])
    assert columns[columns.index("uncertainty") + 1 :][:3] == ["mean_channel_0", "mean_channel_1", "sum_channel_0"]
