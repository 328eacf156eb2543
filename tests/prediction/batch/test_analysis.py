"""`derive`, `classify` and `group_by` in batch jobs and in the library."""

import json
import os
import re
import shutil
import threading

import h5py
import numpy as np
import pandas as pd
import pytest
import roifile
import tifffile
import zarr
from bs4 import BeautifulSoup
from helpers import make_disc
from PIL import Image
from scipy.ndimage import gaussian_filter

import cpn
from cpn.prediction import channel_features
from cpn.prediction.batch import classification
from cpn.prediction.segmenter import Segmenter

PATTERN = r"(?P<well>[A-P]\d\d)_s\d"
OPTIONS = {"pattern": PATTERN, "channel_names": ["DAPI", "GFP"]}
RULES = {"derive": "ratio=mean_GFP/mean_DAPI", "classify": "positive=ratio>auto(ratio)", "group_by": "well"}
#: The number of GFP-positive nuclei in each field, of nine. The first nucleus of each field is cut by the edge.
POSITIVE_COUNTS = {"A01_s1": 0, "A01_s2": 2, "A02_s1": 9, "B10_s1": 5}
FORMATS = "tiff,csv,overlay,geojson,rois"
TABLES = ("cells.csv", "images.csv", "summary.csv")


def make_field(positive_count, seed=0):
    """Return 2 x H x W pixels and their labels."""
    rng = np.random.default_rng(seed)
    centres = [(3, 16), *((16 + 32 * (index // 3), 16 + 32 * (index % 3)) for index in range(1, 9))]
    labels = sum(index * make_disc(96, y, x, rng.uniform(8, 11)) for index, (y, x) in enumerate(centres, 1))
    gfp = np.append(0, np.where(np.arange(9) < positive_count, 900, 100) * rng.uniform(0.9, 1.1, 9))
    pixels = gaussian_filter(np.stack([900.0 * (labels > 0), gfp[labels]]), (0, 0.7, 0.7))
    return np.uint16(pixels + rng.normal(100, 4, pixels.shape)), np.uint16(labels)


@pytest.fixture
def plate(tmp_path):
    for directory in ("in", "labels"):
        (tmp_path / directory).mkdir()
    for seed, (name, positive_count) in enumerate(POSITIVE_COUNTS.items()):
        pixels, labels = make_field(positive_count, seed)
        tifffile.imwrite(tmp_path / f"in/{name}.tif", pixels, metadata={"axes": "CYX"})
        tifffile.imwrite(tmp_path / f"labels/{name}_label.tif", labels)
    return tmp_path / "in"


def measure_plate(plate, output="out", formats="csv", **options):
    summary = cpn.measure(plate, plate.parent / "labels", plate.parent / output, formats, **OPTIONS | options)
    assert not summary.failed
    return summary


def forbid_segmentation(monkeypatch):
    monkeypatch.setattr(Segmenter, "detect_objects", lambda *_, **__: pytest.fail("the network ran"))


def read_results(directory):
    """Return the content of each result file, except the provenance, which has the time."""
    paths = (path for path in directory.glob("[!.]*") if path.is_file() and path.name != "provenance.json")
    files = {path.name: path.read_bytes() for path in paths}
    rois = {
        name: [roi.tobytes() for roi in roifile.roiread(directory / name)] for name in files if name.endswith("zip")
    }
    return files | rois


def write_regions(path, boxes):
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [[[x, y], [x + w, y], [x + w, y + h], [x, y + h]]]},
            "properties": {"objectType": "annotation", "classification": {"name": name}},
        }
        for name, (x, y, w, h) in boxes.items()
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return str(path)


def test_summary_equals_pandas(cli, plate, tmp_path):
    rules = ["--derive", "ratio=mean_GFP/mean_DAPI", "--derive", "radius=sqrt(area/3.14)", "--derive", "none=1/0"]
    rules += ["--classify", "positive=ratio>auto(ratio)", "--classify", "large=area>300", "--group-by", "well"]
    options = ["--pattern", PATTERN, "--set", 'channel_names=["DAPI","GFP"]', "--format", "tiff"]
    cli("measure", "-i", plate, "--labels", tmp_path / "labels", "-o", tmp_path / "out", *options, *rules)
    cells, images, summary = (pd.read_csv(tmp_path / "out" / name) for name in TABLES)
    (threshold,) = set(images["threshold_ratio"])
    assert json.loads((tmp_path / "out/provenance.json").read_text())["jobs"][0]["thresholds"] == {"ratio": threshold}
    assert images["count_positive"].tolist() == list(POSITIVE_COUNTS.values())
    assert np.allclose(cells["ratio"], cells["mean_GFP"] / cells["mean_DAPI"]) and cells["none"].isna().all()
    expected = np.select([cells["ratio"] > threshold, cells["area"] > 300], ["positive", "large"], "unclassified")
    assert cells["class_name"].tolist() == expected.tolist()
    assert summary.iloc[:, :4].values.tolist() == [["A01", 2, 18, 2], ["A02", 1, 9, 1], ["B10", 1, 9, 1]]
    for name in ("positive", "large", "unclassified"):
        assert np.allclose(summary[f"fraction_{name}"], (cells["class_name"] == name).groupby(cells["well"]).mean())
    assert np.allclose(summary["mean_ratio"], cells.groupby("well")["ratio"].mean())
    for column in ("ratio", "mean_GFP", "solidity", "area", "perimeter", "radius"):
        included = cells.query("touches_edge == 0") if column in ("area", "perimeter", "radius") else cells
        for prefix, quantile in (("q1", 0.25), ("median", 0.5), ("q3", 0.75)):
            assert np.allclose(summary[f"{prefix}_{column}"], included.groupby("well")[column].quantile(quantile))


def test_changed_rules_give_the_files_of_a_new_job_without_the_network(nuclei, plate, tmp_path, monkeypatch):
    options = OPTIONS | {"channels": "DAPI", "ring": 2}
    options["mask"] = write_regions(tmp_path / "r.geojson", {"all": (0, 0, 96, 96), "top": (0, 0, 96, 32)})
    nuclei.run(plate, tmp_path / "direct", FORMATS, **options, **RULES)
    nuclei.run(plate, output := tmp_path / "out", FORMATS, **options)
    without_rules = read_results(output)
    predictions = nuclei(sorted(plate.iterdir()), **options, **RULES)
    forbid_segmentation(monkeypatch)
    nuclei.run(plate, output, FORMATS, **options, derive="mean_x=area*2", classify="small=mean_x<600")
    summary = nuclei.run(plate, output, FORMATS, **options, **RULES)
    assert read_results(output) == read_results(tmp_path / "direct")
    assert (summary.done, summary.failed, summary.thresholds) == ([], {}, predictions[0].thresholds)

    expected_summary, actual_summary = pd.DataFrame(predictions[0].summary), pd.read_csv(output / "summary.csv")
    pd.testing.assert_frame_equal(actual_summary, expected_summary, check_dtype=False)
    prediction, cells = predictions[-1], pd.read_csv(output / "B10_s1_cells.csv")
    assert prediction.class_names == ("positive", "unclassified") and set(prediction.classes) == {1, 2}
    assert [roi.group for roi in roifile.roiread(output / "B10_s1_rois.zip")] == prediction.classes.tolist()
    features = [feature["properties"] for feature in json.loads((output / "B10_s1.geojson").read_text())["features"]]
    assert [feature["classification"]["name"] for feature in features] == cells["class_name"].tolist()
    assert [feature["measurements"]["ratio"] for feature in features] == cells["ratio"].tolist()
    assert np.array_equal(Image.open(output / "B10_s1_overlay.png"), prediction.overlay())
    for suffix, output_format in (("_cells.csv", "csv"), ("_regions.csv", "regions")):
        saved = prediction.save(tmp_path / f"saved{suffix}", output_format)
        assert saved.read_text() == (output / f"B10_s1{suffix}").read_text()
    is_positive = cells["class_name"] == "positive"  # a nested region also counts in the outer one
    assert prediction.regions["count_positive"].tolist() == [is_positive.sum(), is_positive[cells["y"] < 32].sum()]

    nuclei.run(plate, output, FORMATS, **options)
    restored = read_results(output)
    assert restored.keys() == without_rules.keys()
    for name, content in restored.items():
        parse = json.loads if name.endswith(".geojson") else lambda value: value
        assert parse(content) == parse(without_rules[name]), name


@pytest.mark.parametrize(
    ("model", "modes"), [("nuclei", {}), ("cells", {}), ("nuclei", {"t": "track", "z": "stitch", "channels": 0})]
)
def test_rules_after_the_default_format_need_no_network(tmp_path, monkeypatch, model, modes):
    pixels, axes = make_field(4)[0], "CYX"
    if modes:
        pixels, axes = np.stack([[pixels] * 2, [np.zeros_like(pixels)] * 2]), "TZCYX"
    tifffile.imwrite(path := tmp_path / "field.tif", pixels, metadata={"axes": axes})
    predictor, rules = cpn.Predictor(model), {"classify": "positive=mean_channel_1>500", "group_by": "image"}
    predictor.run(path, tmp_path / "direct", FORMATS, **modes, **rules)
    predictor.run(path, tmp_path / "out", **modes)
    forbid_segmentation(monkeypatch)
    monkeypatch.setattr(channel_features, "detect_array_objects", lambda *_: pytest.fail("the network ran"))
    predictor.run(path, tmp_path / "out", **modes, **rules)
    predictor.run(path, tmp_path / "out", FORMATS, **modes, **rules)
    assert read_results(tmp_path / "out") == read_results(tmp_path / "direct")


def test_cached_objects_are_not_used_for_a_replaced_image(nuclei, tmp_path):
    tifffile.imwrite(path := tmp_path / "field.tif", pixels := make_field(0)[0][0])
    nuclei.run(path, tmp_path / "out")
    stat = path.stat()
    tifffile.imwrite(path, np.zeros_like(pixels))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert nuclei.run(path, tmp_path / "out", "csv").objects == 0


def test_h5_and_zarr_files_follow_the_rules(nuclei, plate, tmp_path, monkeypatch):
    output, options, updates = tmp_path / "out", OPTIONS | {"channels": "DAPI"}, []

    def read_class_names():
        metadata = zarr.open_group(output / "B10_s1_label.ome.zarr", mode="r").attrs["image-label"]
        with h5py.File(output / "B10_s1_contours.h5") as file:
            assert file["score_maps"][:].max() > 0.5
            names = dict(enumerate(file.attrs["class_names"], 1))
            h5_names = [names[class_id] for class_id in file["classes"] if class_id in names]
        return h5_names, [entry["class_name"] for entry in metadata.get("properties", ())]

    nuclei.run(plate, output, "h5,zarr,csv", **options, **RULES)
    assert [names.count("positive") for names in read_class_names()] == [5, 5]
    forbid_segmentation(monkeypatch)
    options["progress"] = lambda *counts: updates.append(counts)
    nuclei.run(plate, output, "h5,zarr,csv", **options, classify="left=x<32")
    assert read_class_names() == (pd.read_csv(output / "B10_s1_cells.csv")["class_name"].tolist(),) * 2
    assert updates == [(1, 4), (2, 4), (3, 4), (4, 4)]
    nuclei.run(plate, output, "h5,zarr,csv", **options)
    assert read_class_names() == ([], [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"derive": "x=mean_GPF"}, 'no column "mean_GPF". The nearest names are "mean_GFP"'),
        ({"derive": "x=ring_mean_GFP"}, 'no column "ring_mean_GFP"'),
        ({"classify": "x=area_um2>3"}, 'no column "area_um2"'),
        ({"classify": "x=od_dab>auto(od_dab)"}, 'no column "od_dab"'),
        ({"derive": "well=1"}, "already in use"),
        ({"group_by": "Well"}, 'no column "Well". The nearest names are "well"'),
        ({"group_by": "region_name"}, "named regions"),
    ],
)
def test_unknown_columns_are_refused_before_segmentation(nuclei, plate, tmp_path, monkeypatch, options, message):
    forbid_segmentation(monkeypatch)
    with pytest.raises(cpn.InputError, match=message):
        nuclei.run(plate, tmp_path / "out", **OPTIONS, **options)
    assert not (tmp_path / "out").exists()
    with pytest.raises(cpn.InputError, match=message):
        nuclei(plate / "A01_s1.tif", **OPTIONS, **options)


@pytest.mark.parametrize("modes", [{"t": "track", "z": "stitch"}, {"t": "each", "z": "max"}, {"t": 1, "z": "each"}])
def test_every_column_of_a_stack_is_accepted_and_frames_are_grouped(nuclei, tmp_path, modes):
    movie = np.stack([[make_field(positive_count)[0]] * 2 for positive_count in (1, 4)])
    metadata = {"axes": "TZCYX", "unit": "um", "spacing": 2, "finterval": 60}
    tifffile.imwrite(path := tmp_path / "movie.tif", movie, imagej=True, resolution=(2, 2), metadata=metadata)
    options = modes | {"channels": 0, "ring": "1um"}
    prediction = nuclei(path, **options)
    options["derive"] = [f"copy_{name}={name}" for name in prediction.table]
    options |= {"classify": "positive=mean_channel_1>500", "group_by": "t"}
    nuclei.run(path, tmp_path / "out", "overlay", **options)
    cells, images, summary = (pd.read_csv(tmp_path / "out" / name) for name in TABLES)
    expected = (cells["mean_channel_1"] > 500).groupby(cells["t"]).sum().tolist()
    assert summary["count_positive"].tolist() == images.groupby("t")["count_positive"].sum().tolist() == expected
    assert np.array_equal(Image.open(tmp_path / "out/movie_overlay.png"), nuclei(path, **options).overlay())


def test_one_group_gets_no_threshold_and_no_class(plate, tmp_path, caplog):
    summary = measure_plate(plate, classify=["bright=area>auto(area)", "dim=area>0"], group_by="well")
    assert summary.thresholds == {"area": None} and "do not form two groups" in caplog.text
    cells, images, groups = (pd.read_csv(tmp_path / "out" / name) for name in TABLES)
    assert set(cells["class_name"]) == {"unclassified"}
    assert images[["count_bright", "count_dim", "threshold_area"]].isna().all(axis=None)
    assert groups["fraction_bright"].isna().all()


def test_text_that_no_object_has_is_reported(plate, caplog):
    measure_plate(plate, classify=["control=well=='A01'", "treated=well=='B01'"])
    (message,) = (message for message in caplog.messages if message.startswith("No object"))
    assert message.startswith('No object has the well "B01". The nearest names are') and '"B10"' in message


def test_learnt_classes_are_counted_and_survive_rules(plate, tmp_path):
    for path in (tmp_path / "labels").iterdir():
        prediction = cpn.measure(plate / path.name.replace("_label", ""), path, classify="first=id<=2")
        prediction.save(path.with_name(path.name.replace("_label.tif", ".geojson")))
        path.unlink()
    measure_plate(plate, group_by="well")
    assert pd.read_csv(tmp_path / "out/summary.csv")["count_first"].tolist() == [4, 2, 2]
    original = read_results(tmp_path / "out")
    for max_id in (1, 5):
        measure_plate(plate, classify=f"selected=class_name=='first' and id<={max_id}")
    assert pd.read_csv(tmp_path / "out/images.csv").filter(like="count_").values.tolist() == [[2, 7]] * 4
    assert (pd.read_csv(tmp_path / "out/cells.csv")["original_class_name"] == "first").sum() == 8
    assert not (tmp_path / "out/summary.csv").exists()
    measure_plate(plate, group_by="well")
    assert read_results(tmp_path / "out") == original


def test_unnamed_classes_are_counted(plate, tmp_path):
    for index, path in enumerate(sorted((tmp_path / "labels").iterdir())):
        rois = [roifile.ImagejRoi.frompoints([[x, 40], [x + 9, 40], [x + 9, 60]], name=str(x)) for x in (10, 40)]
        rois[0].group, rois[1].group = 1, 1 + index % 3
        roifile.roiwrite(path.with_name(path.name.replace("_label.tif", "_rois.zip")), rois)
        path.unlink()
    measure_plate(plate, group_by="well")
    counts = [pd.read_csv(tmp_path / "out" / name).filter(like="count_Class").values.tolist() for name in TABLES[1:]]
    assert counts == [[[2, 0, 0], [1, 1, 0], [1, 0, 1], [2, 0, 0]], [[3, 1, 0], [1, 0, 1], [2, 0, 0]]]


def test_regions_without_objects_are_summarised_and_text_stays_text(plate, tmp_path):
    boxes = {"=1+1": (0, 0, 96, 32), '<b>"a", b</b>': (0, 32, 96, 32), "void": (30, 90, 4, 4)}
    rules = {"classify": "'@<i>x</i>'=area>0", "group_by": "region_name"}
    measure_plate(plate, mask=write_regions(tmp_path / "r.geojson", boxes), **rules)
    summary = pd.read_csv(tmp_path / "out/summary.csv")
    expected = [["'=1+1", 4, 12], ['<b>"a", b</b>', 4, 12], ["void", 4, 0]]
    assert summary[["region_name", "images", "count_@<i>x</i>"]].values.tolist() == expected
    assert set(pd.read_csv(tmp_path / "out/cells.csv")["class_name"]) == {"'@<i>x</i>"}
    report = (tmp_path / "out/report.html").read_text()
    assert "<i>x" not in report and '<b>"a"' not in report


def test_edited_tables_are_summarised_and_never_replaced(plate, tmp_path):
    measure_plate(plate, **RULES)
    table = tmp_path / "out/A02_s1_cells.csv"
    pd.read_csv(table).iloc[:4].to_csv(table, index=False, lineterminator="\r\n", encoding="utf-8-sig")
    edited = table.read_bytes()
    measure_plate(plate, **RULES)
    assert pd.read_csv(tmp_path / "out/summary.csv")["count_positive"].tolist() == [2, 4, 5]
    with pytest.raises(cpn.InputError, match=r"A02_s1_cells\.csv was changed"):
        measure_plate(plate, classify="large=area>300")
    assert table.read_bytes() == edited
    measure_plate(plate, classify="large=area>0", overwrite=True)
    assert pd.read_csv(tmp_path / "out/images.csv")["count_large"].tolist() == [9] * 4


def test_interrupted_and_incremental_jobs_give_the_same_files(nuclei, plate, tmp_path, monkeypatch):
    options = OPTIONS | RULES | {"channels": "DAPI"}
    nuclei.run(plate, tmp_path / "direct", FORMATS, **options)
    nuclei.run(sorted(plate.iterdir())[:3], output := tmp_path / "out", FORMATS, **options)
    shutil.rmtree(output / ".cpn/objects")
    cancel, write_files = threading.Event(), classification._ImageUpdate.write_files
    with monkeypatch.context() as patch, pytest.raises(cpn.Stopped):
        patch.setattr(nuclei, "threads", 1)
        patch.setattr(classification._ImageUpdate, "write_files", lambda update: cancel.set() or write_files(update))
        nuclei.run(plate, output, FORMATS, cancel=cancel, **options)
    forbid_segmentation(monkeypatch)
    nuclei.run(plate, output, FORMATS, **options)
    assert read_results(output) == read_results(tmp_path / "direct")


def test_rules_reach_the_tables_of_images_outside_the_job(plate, tmp_path):
    measure_plate(plate)
    (plate / "A02_s1.tif").unlink()
    measure_plate(plate, **RULES)
    assert pd.read_csv(tmp_path / "out/images.csv")["count_positive"].tolist() == list(POSITIVE_COUNTS.values())


def test_two_ranks_give_the_files_of_one(ranks, plate, tmp_path):
    measure_plate(plate, "one", FORMATS, min_area=300, **RULES)  # to be replaced
    measure_plate(plate, "one", FORMATS, **RULES)
    ranks(2).run(measure_plate, plate, "two", FORMATS, **RULES)
    assert read_results(tmp_path / "two") == read_results(tmp_path / "one")


def test_report_has_the_heat_map_the_plot_and_the_threshold(plate, tmp_path):
    threshold = measure_plate(plate, **RULES).thresholds["ratio"]
    page = BeautifulSoup((tmp_path / "out/report.html").read_text(), "html.parser")
    cells = page.select_one("table.heat-map").select("td[title]")
    assert {cell["title"]: cell.contents[0].strip() for cell in cells} == {
        "A01": "11.1%",
        "A02": "100%",
        "B10": "55.6%",
    }
    histogram, fractions, _ = page.select("svg")
    assert [title.text for title in fractions("title")] == ["A01: 11.1%", "A02: 100%", "B10: 55.6%"]
    line = histogram.select_one("text.threshold")
    counts_above = [int(bar.title.text) for bar in histogram("rect") if float(bar["x"]) > float(line["x"])]
    assert (float(line.text), sum(counts_above)) == (threshold, sum(POSITIVE_COUNTS.values()))


@pytest.mark.parametrize("min_area", [0, 10_000])
def test_constant_and_empty_columns_are_charted(plate, tmp_path, min_area):
    rules = {"derive": ["zero=0", "huge=-1e300", "missing=1/0"], "group_by": ["well", "image"]}
    rules["classify"] = ["a=zero>0", "b=huge<auto(huge)", "c=missing>1", "d=area>1e300"]
    measure_plate(plate, min_area=min_area, **rules)
    assert pd.read_csv(tmp_path / "out/summary.csv")["objects"].tolist() == [0 if min_area else 9] * 4
    assert not re.search(r'="(nan|-?inf)|[MH ]nan\b', (tmp_path / "out/report.html").read_text())
