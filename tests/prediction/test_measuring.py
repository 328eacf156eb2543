"""`cpn measure` and `cpn.measure`, with scikit-image as the reference."""

import csv
import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import roifile
import tifffile
from image_files import copy_czi
from PIL import Image
from result_helpers import read_files
from scipy.ndimage import distance_transform_edt
from skimage.color import rgb2hed
from skimage.measure import regionprops_table
from skimage.segmentation import expand_labels

import cpn

SIZE = 90, 120
Y, X = np.indices(SIZE)


def make_disc_labels(*objects):
    """Create labels from (id, x, y, radius) tuples."""
    labels = np.zeros(SIZE, np.int64)
    for object_id, x, y, radius in objects:
        labels[np.hypot(X - x, Y - y) <= radius] = object_id
    return labels


NUCLEI = make_disc_labels((7, 20, 20, 6), (300, 33, 22, 4), (12, 80, 60, 7), (70000, 110, 10, 5))
NUCLEI[60, 80], NUCLEI[85, 2:5] = 0, 12  # a hole, and a distant fragment
CELLS = make_disc_labels((5, 26, 21, 18), (2, 80, 60, 16), (9, 40, 70, 9))
IMAGE = np.random.default_rng(0).integers(100, 4000, SIZE).astype(np.uint16)


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def compute_means(labels, pixels, ids):
    return np.array([pixels[labels == object_id].mean(0) for object_id in ids])


def make_box_feature(left, top, right, bottom, **properties):
    ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
    return {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": properties}


def write_annotations(path, *features):
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory, suffix, array in (
        ("images", "", IMAGE),
        ("labels", "_cp_masks", NUCLEI),
        ("cells", "_label", CELLS),
    ):
        (tmp_path / directory).mkdir()
        for name in "ab":
            tifffile.imwrite(tmp_path / directory / f"{name}{suffix}.tif", array.astype(np.uint32))
    return tmp_path


@pytest.mark.parametrize("block", [32, 2048])
def test_pixels_and_ids_are_preserved(block, monkeypatch):
    for module in ("features", "label_objects", "regions"):
        monkeypatch.setattr(f"cpn.measurement.{module}.BLOCK_SIZE", block)
    measured = cpn.measure(IMAGE, NUCLEI)
    assert np.array_equal(measured.labels, NUCLEI)
    names = {"label": "id", "area": "area", "intensity_mean": "mean_channel_0", "solidity": "solidity"}
    for name, values in regionprops_table(NUCLEI, IMAGE, tuple(names)).items():
        assert measured.table[names[name]] == pytest.approx(values)
    assert cpn.measure(IMAGE, NUCLEI, min_area=60, region=[0, 0, 100, 90]).table["id"].tolist() == [7, 12]
    assert cpn.measure(IMAGE, NUCLEI << 32).table["area"].tolist() == measured.table["area"].tolist()
    assert len(cpn.measure(IMAGE, NUCLEI * 0, parents=CELLS * 0, ring=2).table["id"]) == 0


@pytest.mark.parametrize("suffix", [".zip", ".geojson", ".h5", ".zarr"])
def test_labels_round_trip_through_each_format(suffix, tmp_path):
    saved = cpn.measure(IMAGE, NUCLEI).save(tmp_path / f"a{suffix}")
    reloaded = cpn.measure(IMAGE, saved)
    assert np.array_equal(reloaded.labels, NUCLEI) and not reloaded.warnings


def test_command_needs_no_torch_and_processes_each_image_once(project, cli):
    command = [
        "measure",
        "-i",
        "images",
        "--labels",
        "labels",
        "-o",
        "out",
        "--parents",
        "cells",
        "--ring",
        "3",
        "--format",
        "csv,rings,overlay",
    ]
    script = "import sys; from cpn.cli.main import main; assert not main() and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, *command], check=True)
    assert [row["id"] for row in read_rows(project / "out/cells.csv")] == ["7", "12", "300", "70000"] * 2
    assert [row["count"] for row in read_rows(project / "out/parents.csv")] == ["1", "2", "0"] * 2
    assert np.array_equal(tifffile.imread("out/a_rings.tiff"), expand_labels(NUCLEI, 3) * (NUCLEI == 0))
    before = read_files(project / "out")
    assert "2 were already done" in cli(*command) and read_files(project / "out") == before
    tifffile.imwrite("labels/b_cp_masks.tif", (NUCLEI * (NUCLEI == 7)).astype(np.uint16))
    summary = cpn.measure("images", "labels", "out", parents="cells", ring=3)
    assert (len(summary.done), len(summary.skipped)) == (1, 1)
    assert [row["count"] for row in read_rows(project / "out/images.csv")] == ["4", "1"]
    assert [row["count"] for row in read_rows(project / "out/parents.csv")][3:] == ["0", "1", "0"]
    cpn.measure("images", "labels", "out")
    assert not (project / "out/parents.csv").exists()


def test_edited_file_of_an_output_directory_takes_precedence(project):
    cpn.measure("images", "labels", "results", "tiff,rois,geojson")
    kept = [roi for roi in roifile.roiread("results/a_rois.zip") if roi.name != "300"]
    drawn = roifile.ImagejRoi.frompoints([[50, 5], [60, 5], [60, 15], [50, 15]], name="0010-0055")
    roifile.roiwrite("results/a_rois.zip", [*kept, drawn], mode="w")
    tifffile.imwrite("results/b_label.tiff", (NUCLEI * (NUCLEI == 7)).astype(np.uint16))
    assert not cpn.measure("images", "results", "out").failed
    actual = [(row["image"], row["id"]) for row in read_rows(project / "out/cells.csv")]
    assert actual == [("a", "7"), ("a", "12"), ("a", "70000"), ("a", "70001"), ("b", "7")]
    with pytest.raises(cpn.InputError, match="another output directory"):
        cpn.measure("images", "results", "results")
    tifffile.imwrite("results/a_label.tiff", CELLS.astype(np.uint16))
    assert "were changed" in next(iter(cpn.measure("images", "results", "out").failed.values()))


def test_cleared_rows_and_totals_of_an_edited_table_are_not_counted(project):
    cpn.measure("images", "labels", "out")
    table = project / "out/a_cells.csv"
    header, _, *kept = table.read_text().splitlines()
    commas = "," * header.count(",")
    table.write_text("\n".join([header, commas, *kept]))
    cpn.measure("images", "labels", "out")
    assert [row["count"] for row in read_rows(project / "out/images.csv")] == ["3", "4"]
    table.write_text("\n".join([header, *kept, f"Total{commas}"]))
    with pytest.raises(cpn.InputError, match="can no longer be read"):
        cpn.measure("images", "labels", "out")


def test_labels_in_the_plate_directory_and_at_a_pyramid_level(tmp_path):
    for well in ("A1", "B2"):
        tifffile.imwrite(tmp_path / f"{well}_dna.tif", IMAGE)
        tifffile.imwrite(tmp_path / f"{well}_gfp.tif", IMAGE + 1)
        tifffile.imwrite(tmp_path / f"{well}_dna_cp_masks.tif", CELLS.astype(np.uint16))
    summary = cpn.measure(tmp_path, tmp_path, tmp_path / "out", pattern=r"(?P<well>[AB]\d)_(?P<channel>dna|gfp)\.")
    assert not summary.failed
    assert [row["well"] for row in read_rows(tmp_path / "out/cells.csv") if row["mean_gfp"]] == ["A1"] * 3 + ["B2"] * 3
    for name, array in (("slide", IMAGE), ("pyramid", CELLS.astype(np.uint16))):
        with tifffile.TiffWriter(tmp_path / f"{name}.ome.tif") as file:
            file.write(array.repeat(2, 0).repeat(2, 1), subifds=1)
            file.write(array, subfiletype=1)
    for labels in (tmp_path / "pyramid.ome.tif", CELLS):
        assert np.array_equal(cpn.measure(tmp_path / "slide.ome.tif", labels, level=1).labels, CELLS)


def test_mismatched_labels_are_rejected(project):
    movie = np.stack([IMAGE] * 5)
    for image, labels, options, message in (
        (IMAGE, NUCLEI[:, :100], {}, r"\(1, 1, 90, 100\).*\(1, 1, 90, 120\)"),
        (movie, np.stack([NUCLEI] * 6), {"t": "each"}, "belong together"),
        (movie, NUCLEI, {"t": "track"}, "one plane"),
        (IMAGE, np.uint8(NUCLEI > 0), {}, "split_labels"),
        (IMAGE, np.uint16(255) * np.isin(NUCLEI, (7, 300)), {}, "split_labels"),
        (NUCLEI, IMAGE, {}, "looks like an image"),
        (IMAGE, NUCLEI / 2, {}, "must be integers"),
        (IMAGE, write_annotations(project / "far.geojson", make_box_feature(500, 500, 510, 510)), {}, "outside"),
        ("images/a.tif", "images/none", {}, "does not exist"),
        (IMAGE, NUCLEI, {"tile": 64}, "tile"),
    ):
        with pytest.raises(cpn.InputError, match=message):
            cpn.measure(image, labels, **options)
    (project / "labels/b_cp_masks.tif").unlink()
    assert "no labels of that name" in next(iter(cpn.measure("images", "labels", "out").failed.values()))
    assert len(cpn.measure(IMAGE, np.uint8(NUCLEI > 0), split_labels=True).scores) == 5


def test_suspicious_labels_warn(tmp_path):
    assert "the object 1 fills most" in cpn.measure(IMAGE, NUCLEI + 1).warnings[0]
    assert not cpn.measure(IMAGE, NUCLEI + 1, max_area=1000).warnings
    assert "3 of its 3 objects lie in no parent" in cpn.measure(IMAGE, CELLS, parents=NUCLEI).warnings[0]
    partly_outside = write_annotations(
        tmp_path / "a.geojson", make_box_feature(0, 0, 120, 90, name="A"), make_box_feature(200, 0, 300, 90, name="B")
    )
    for option in ("mask", "parents"):
        assert "1 shapes lie outside" in cpn.measure(IMAGE, NUCLEI, **{option: partly_outside}).warnings[0]


@pytest.mark.parametrize(
    "parts",
    [
        [[(1, 20, 20, 6)], [], [(1, 80, 60, 6)], [], [(1, 20, 20, 6)]],
        [[(1, 20, 20, 6), (2, 80, 60, 6)], [(1, 80, 60, 6)], [(1, 80, 60, 6), (2, 20, 80, 6)]],
    ],
)
def test_few_objects_that_are_numbered_in_each_plane_are_stitched(parts):
    labels = np.stack([make_disc_labels(*part) for part in parts]).repeat(15, 0)
    assert len(cpn.measure(np.zeros(labels.shape, np.uint16) + IMAGE, labels, z="stitch").table["id"]) == 3


def test_stacks(tmp_path):
    stack = np.stack([IMAGE + plane for plane in range(5)])
    volumes = np.stack([make_disc_labels((8, 20 + z, 20, 6), (3, 80, 60, 7 * (z < 3) - 0.5)) for z in range(5)])
    measured = cpn.measure(stack, volumes, z="stitch")
    assert np.array_equal(measured.labels, volumes)
    assert measured.table["mean_channel_0"] == pytest.approx(compute_means(volumes, stack, (3, 8)))
    assert np.array_equal(cpn.measure(stack, measured.save(tmp_path / "a.zip"), z="stitch").labels, volumes)
    swapped = volumes.copy()
    swapped[1::2] = (11 - volumes[1::2]) % 11
    for by_plane in (swapped, volumes * np.arange(1, 6)[:, None, None] * 11 % 97):
        assert sorted(cpn.measure(stack, by_plane, z="stitch").table["volume"]) == sorted(measured.table["volume"])
    assert cpn.measure(stack, volumes, z="stitch", min_volume=measured.table["volume"].max()).table["id"] == [8]
    assert np.array_equal(cpn.measure(stack, volumes, z=3).labels, volumes[3])
    assert np.array_equal(cpn.measure(stack, volumes[0], z="max").labels, volumes[0])
    tracked = cpn.measure(stack, swapped, t="track")
    assert len(tracked.tracks["track"]) == 2 and tracked.table["label"].tolist() == [3, 8, 3, 8, 3, 8, 3, 8]
    fixed = cpn.measure(stack, volumes[0], t="each")
    assert np.diff(fixed.table["mean_channel_0"][::2]) == pytest.approx(1) and "all 5" in fixed.warnings[0]


@pytest.mark.parametrize("suffix", ["_cp_masks.tif", "_rois.zip", ".geojson"])
def test_a_movie_with_files_and_labels_for_each_frame(suffix, tmp_path):
    def save_labels(labels, t):
        path = tmp_path / f"labels/a_t{t}_h2b{suffix}"
        path.unlink(missing_ok=True)
        cpn.measure(IMAGE, labels).save(path)

    movie = np.stack([make_disc_labels((1 + t % 2, 20 + 2 * t, 20, 6), (2 - t % 2, 80, 60, 9)) for t in range(4)])
    (tmp_path / "labels").mkdir()
    for t, frame in enumerate(movie):
        save_labels(frame, t)
        for channel in ("gfp", "h2b"):
            tifffile.imwrite(tmp_path / f"a_t{t}_{channel}.tif", IMAGE + t)
    files, pattern = (tmp_path, tmp_path / "labels"), r"_t(?P<t>\d)_(?P<channel>gfp|h2b)"
    assert np.array_equal(cpn.measure(*files, pattern=pattern, t="each").labels, movie)
    assert np.array_equal(cpn.measure(*files, pattern=pattern, t=3).labels, movie[3])
    assert cpn.measure(*files, pattern=pattern.replace("<t>", "<z>"), z="stitch").table["extent_z"].tolist() == [4, 4]
    assert not cpn.measure(*files, tmp_path / "out", pattern=pattern, t="track").failed
    assert [float(row["displacement"]) for row in read_rows(tmp_path / "out/a_tracks.csv")] == [6, 0]
    save_labels(CELLS, 2)
    assert cpn.measure(*files, tmp_path / "out", pattern=pattern, t="track").objects == 9
    (tmp_path / f"labels/a_t2_h2b{suffix}").unlink()
    with pytest.raises(cpn.InputError, match=r"a_t2_gfp_label\.tif"):
        cpn.measure(*files, pattern=pattern, t="each")


def test_label_file_matching_two_images_is_rejected(project):
    (project / "other").mkdir()
    tifffile.imwrite("other/a.tif", IMAGE)
    summary = cpn.measure(["images", "other"], "labels", "out")
    assert len(summary.done) == 1 and all("matches 2 images" in message for message in summary.failed.values())


def test_an_id_may_have_another_class_in_each_frame(tmp_path):
    shapes = [
        make_box_feature(0, 0, 9, 9, name="1", classification={"name": class_name}) for class_name in ("live", "dead")
    ]
    shapes[1]["geometry"]["plane"] = {"t": 1}
    table = cpn.measure(np.stack([IMAGE] * 2), write_annotations(tmp_path / "a.geojson", *shapes), t="each").table
    assert table["class_name"].tolist() == ["live", "dead"]


def test_cytoplasm():
    measured, cytoplasm = cpn.measure(IMAGE, NUCLEI, parents=CELLS), CELLS * (NUCLEI == 0)
    assert measured.table["parent_id"].tolist() == [5, 2, 5, 0]
    assert measured.table["parent_children"].tolist() == [2, 1, 2, 0]
    expected = [*compute_means(cytoplasm, IMAGE, (5, 2, 5)), np.nan]
    assert measured.table["cytoplasm_mean_channel_0"] == pytest.approx(expected, nan_ok=True)
    for row, object_id in enumerate(measured.parents["parent_id"]):
        cell, cytoplasm_pixels = IMAGE[object_id == CELLS], IMAGE[cytoplasm == object_id]
        expected = {"area": len(cell), "mean_channel_0": cell.mean(), "sum_channel_0": cell.sum()}
        expected |= {"cytoplasm_area": len(cytoplasm_pixels), "cytoplasm_median_channel_0": np.median(cytoplasm_pixels)}
        expected |= {"cytoplasm_sum_channel_0": cytoplasm_pixels.sum()}
        assert {name: measured.parents[name][row] for name in expected} == pytest.approx(expected)
    assert cpn.measure(IMAGE, NUCLEI, parents=CELLS, region=[0, 0, 120, 40]).parents["parent_id"].tolist() == [5]


def test_cytoplasm_in_a_volume():
    stack, cells = np.stack([IMAGE + 500 * z for z in range(5)]), np.stack([CELLS] * 5)
    nuclei = np.stack([NUCLEI * (z < 2) for z in range(5)])
    measured = cpn.measure(stack, nuclei, parents=cells, z="stitch")
    assert measured.parents["count"].tolist() == [1, 2, 0]
    assert measured.parents["volume"].tolist() == [(cells == object_id).sum() for object_id in (2, 5, 9)]
    assert measured.table["cytoplasm_mean_channel_0"][:3] == pytest.approx(
        compute_means(cells * (nuclei == 0), stack, (5, 2, 5))
    )


def test_the_background_is_not_the_cytoplasm():
    image = np.where(expand_labels(NUCLEI, 12) > 0, 900, 100) + IMAGE % 5
    table = cpn.measure(image, NUCLEI).table
    assert table["background_channel_0"][0] > 900
    expected = np.median(image[distance_transform_edt(NUCLEI == 0) > 22])
    assert table["image_background_channel_0"] == pytest.approx(expected, abs=1)
    image[:, 45:] = 900  # undetected cells outside the region
    assert cpn.measure(image, NUCLEI, region=[0, 0, 45, 90]).table["image_background_channel_0"][0] < 105
    assert np.isnan(cpn.measure(image, 1 + Y // 10 * 12 + X // 10).table["image_background_channel_0"]).all()


@pytest.mark.parametrize("convert", [np.uint8, lambda rgb: np.uint16(rgb) * 257, lambda rgb: rgb / 255])
def test_optical_densities_match_scikit_image(convert):
    rgb = np.random.default_rng(1).integers(0, 256, (*SIZE, 3))
    options = {"ring": 3, "parents": CELLS, "channel_names": ["red", "green", "blue"]}
    table, hed = cpn.measure(convert(rgb), NUCLEI, **options).table, rgb2hed(np.uint8(rgb))
    rings, cytoplasm = (labels * (NUCLEI == 0) for labels in (expand_labels(NUCLEI, 3), CELLS))
    for prefix, labels, ids in (("", NUCLEI, (7, 12)), ("ring_", rings, (7, 12)), ("cytoplasm_", cytoplasm, (5, 2))):
        actual = np.stack([table[f"{prefix}od_{stain}"][:2] for stain in ("haematoxylin", "eosin", "dab")], axis=1)
        assert actual == pytest.approx(compute_means(labels, hed, ids))
    assert "od_dab" not in cpn.measure(convert(rgb * (NUCLEI > 0)[..., None]), NUCLEI, **options).table


@pytest.mark.parametrize("option", ["mask", "parents"])
def test_named_regions(option, tmp_path, monkeypatch):
    monkeypatch.setattr("cpn.measurement.regions.BLOCK_SIZE", 50)
    path = write_annotations(
        tmp_path / "regions.geojson",
        make_box_feature(10, 10, 28, 30, classification={"name": "Tumor"}),
        make_box_feature(0, 0, 60, 40, name="Tissue"),
        make_box_feature(100, 0, 130, 20, classification={"name": "Tumor"}),
        make_box_feature(70, 70, 80, 80),
        make_box_feature(0, 0, 5, 10, classification={"name": "Ignore*"}),
    )
    measured = cpn.measure(IMAGE, NUCLEI, pixel_size=0.5, **{option: path})
    names = dict(zip(measured.table["id"].tolist(), measured.table["region_name"], strict=True))
    assert names == {7: "Tumor", 300: "Tissue", 70000: "Tumor"} | ({12: None} if option == "parents" else {})
    regions = {name: column.tolist() for name, column in measured.regions.items()}
    assert regions["region_name"] == ["Region 4", "Tissue", "Tumor"]
    assert (regions["count"], regions["area"]) == ([0, 2, 2], [100, 2350, 760])
    assert regions["density_per_mm2"][2] == pytest.approx(2 / (760 * 0.0005**2))
    movie = cpn.measure(np.stack([IMAGE] * 2), np.stack([NUCLEI, NUCLEI * 0]), t="each", **{option: path})
    assert movie.regions["count"].tolist() == [0, 2, 2, 0, 0, 0]


def test_qupath_cells_and_annotations_in_one_file(tmp_path):
    cell = {"objectType": "cell", "classification": {"name": "Positive"}}
    detections = make_box_feature(10, 10, 40, 30, **cell), make_box_feature(70, 50, 90, 70, **cell)
    added, tumour = (
        make_box_feature(100, 0, 120, 20, objectType="annotation"),
        make_box_feature(0, 0, 120, 90, name="Tumor"),
    )
    path = write_annotations(tmp_path / "a.geojson", tumour, *detections, added)
    assert cpn.measure(IMAGE, path).table["area"].tolist() == [600, 400, 400]
    measured = cpn.measure(IMAGE, NUCLEI, parents=write_annotations(path, tumour, *detections))
    assert measured.regions["region_name"].tolist() == ["Tumor"]
    assert measured.table["parent_children"].tolist() == [2, 1, 2, 1]
    assert cpn.measure(IMAGE, NUCLEI, parents=write_annotations(path, *detections)).regions is None


def test_a_darkly_stained_section_has_optical_densities():
    rgb = np.uint8([70, 20, 60]) + np.uint8(IMAGE % 20)[..., None]
    table = cpn.measure(rgb, CELLS).table
    assert table["od_haematoxylin"] == pytest.approx(compute_means(CELLS, rgb2hed(rgb), (2, 5, 9))[:, 0])


def test_contours_keep_their_classes_and_warn_about_overlap(tmp_path):
    shapes = (
        make_box_feature(0, 0, 20, 20, classification={"name": "live"}),
        make_box_feature(5, 5, 10, 10),
        make_box_feature(0, 0, 90, 90, name="region"),
    )
    measured = cpn.measure(IMAGE, write_annotations(tmp_path / "a.geojson", *shapes))
    assert measured.table["class_name"].tolist() == ["live", "Unclassified"]
    assert measured.table["area"].tolist() == [375, 25] and "overlap" in str(measured.warnings)


@pytest.mark.parametrize("mode", [{"z": "each"}, {"z": "stitch"}])
def test_a_channel_that_was_not_acquired_is_empty(mode, tmp_path):
    copy_czi("gradient", tmp_path / "a.czi")  # H2B in both Z planes, GFP only in the first
    table = cpn.measure(tmp_path / "a.czi", np.stack([NUCLEI] * 2), parents=CELLS, ring=2, **mode).table
    for name in ("mean", "median", "max", "background", "image_background", "ring_mean", "cytoplasm_mean"):
        assert table[f"{name}_GFP"][:3] == pytest.approx(table[f"{name}_H2B"][:3])
        assert np.isnan(table[f"{name}_GFP"][4:]).all()


@pytest.mark.parametrize(
    ("is_selected", "expected"), [(Y < 45, [7, 300, 70000]), (np.hypot(X - 25, Y - 22) < 18, [7, 300])]
)
def test_background_of_a_mask_is_excluded(is_selected, expected, tmp_path):
    alpha = np.uint8(255) * is_selected
    masks = {
        "nan.tif": np.where(is_selected, 1, np.nan).astype(np.float32),
        "ilastik.tif": np.uint8(2) - is_selected,
        "grey.tif": np.where(is_selected, 200, 50).astype(np.uint8),
        "white.png": np.dstack([np.full((*SIZE, 3), 255, np.uint8), alpha]),
        "black.png": np.dstack([np.zeros((*SIZE, 3), np.uint8), alpha]),
    }
    for name, pixels in masks.items():
        Image.fromarray(pixels).save(tmp_path / name)
        assert cpn.measure(IMAGE, NUCLEI, mask=tmp_path / name).table["id"].tolist() == expected, name
    assert len(cpn.measure(IMAGE, NUCLEI, mask=np.ones(SIZE, bool)).scores) == 4


def test_probability_map_selects_the_pixels_above_one_half():
    probabilities = 1 / (1 + np.exp((Y + X / 9 - 48) / 6))
    for pixels in (probabilities, np.uint8(255 * probabilities), np.uint16(65535 * probabilities)):
        assert cpn.measure(IMAGE, NUCLEI, mask=pixels).table["id"].tolist() == [7, 300, 70000], pixels.dtype
    masked_intensities = np.uint16(np.random.default_rng(0).integers(1, 900, SIZE) * (Y < 45))
    assert cpn.measure(IMAGE, NUCLEI, mask=masked_intensities).table["id"].tolist() == [7, 300, 70000]
    for pixels in (np.dstack([probabilities, 1 - probabilities]), 5 + 20 * probabilities):
        with pytest.raises(cpn.InputError, match="would select everything"):
            cpn.measure(IMAGE, NUCLEI, mask=pixels)


def test_innermost_shape_names_an_object(tmp_path):
    boxes = [("Stroma", 0, 0, 50, 40), ("Tumor", 10, 10, 28, 30), ("Tumor", 50, 0, 120, 90), ("Tumor", 60, 0, 120, 90)]
    shapes = (make_box_feature(*box, classification={"name": name}) for name, *box in boxes)
    measured = cpn.measure(IMAGE, NUCLEI * (Y < 80), mask=write_annotations(tmp_path / "a.geojson", *shapes))
    assert measured.table["region_name"].tolist() == ["Tumor", "Tumor", "Stroma", "Tumor"]
    assert (measured.regions["count"].tolist(), measured.regions["area"].tolist()) == ([2, 3], [2000, 6660])


def test_memory_of_regions_follows_their_areas(tmp_path):
    shapes = (make_box_feature(20 * x, 20 * y, 20 * x + 20, 20 * y + 20) for y, x in np.ndindex(32, 32))
    path, labels = write_annotations(tmp_path / "a.geojson", *shapes), np.pad(CELLS, ((0, 550), (0, 520)))
    cpn.measure(labels, labels)  # compiles the kernels
    tracemalloc.start()
    measured = cpn.measure(labels, labels, mask=path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert measured.regions["area"].tolist() == [400] * 1024 and peak_bytes < 2**26


def test_edited_labels_are_not_saved_as_the_original(tmp_path):
    measured = cpn.measure(IMAGE, NUCLEI)
    measured.labels[measured.labels == 7] = 0
    with pytest.raises(cpn.InputError, match="was edited"):
        measured.save(tmp_path / "a.tif")
    assert 7 not in tifffile.imread(cpn.measure(IMAGE, measured.labels).save(tmp_path / "a.tif"))


def test_corrected_parents_take_precedence(project):
    cpn.measure("images", "cells", "parents", "tiff,rois")
    cpn.measure("images", "labels", "out", parents="parents")
    kept = [roi for roi in roifile.roiread("parents/a_rois.zip") if roi.name != "5"]
    roifile.roiwrite("parents/a_rois.zip", kept, mode="w")
    assert len(cpn.measure("images", "labels", "out", parents="parents").done) == 1
    assert [row["parent_id"] for row in read_rows(project / "out/cells.csv")] == list("02005250")
    tifffile.imwrite("parents/a_label.tiff", NUCLEI.astype(np.uint16))
    assert "were changed" in next(iter(cpn.measure("images", "labels", "out", parents="parents").failed.values()))


def test_nuclei_that_share_their_parents_warn():
    nuclei, foci = (make_disc_labels((1, 18, 21, radius), (2, 34, 21, radius)) for radius in (6, 2))
    assert "2 of its 2 objects share" in cpn.measure(IMAGE, nuclei, parents=CELLS).warnings[0]
    assert not cpn.measure(IMAGE, foci, parents=CELLS).warnings


@pytest.mark.parametrize("limit", [np.uint16(4095), np.uint16(5000), np.float32(4500.5)])
def test_each_saturated_channel_warns_once(limit):
    stack = np.stack([[IMAGE, np.minimum(IMAGE + 3000 * (CELLS > 0), limit).astype(limit.dtype)]] * 2)
    options = {"axes": "TCYX", "t": "each", "channel_names": ["DAPI", "GFP"]}
    (warning,) = cpn.measure(stack, np.stack([CELLS] * 2), **options).warnings
    assert warning.startswith(f"saturated: in GFP, {100 * (stack[0, 1] == limit).mean():.3g}%")
    assert not cpn.measure(stack, np.stack([make_disc_labels((1, 105, 20, 9))] * 2), **options).warnings
