"""ROI zip and GeoJSON files round-trip, and their rasterisation matches ImageJ's."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import shapely
from annotation_helpers import OBJECTS, SIZE, expand_mask, fill_rings, make_square, split_into_masks, write_geojson
from annotation_helpers import make_feature as feature
from helpers import run_command

from cpn.io.annotations import geojson, rois
from cpn.io.annotations.contour_labels import LabelCanvas, open_contour_labels, read_contour_file
from cpn.ops.raster import LocalMask, trace_polygons
from cpn.utils.errors import InputError

IMAGEJ = Path("/usr/share/java/ij.jar")
needs_imagej = pytest.mark.skipif(
    not (IMAGEJ.exists() and shutil.which("javac")), reason="needs Debian's libij-java and a JDK"
)
both_formats = pytest.mark.parametrize("name", ["a_rois.zip", "a.geojson"])
#: Has a hole, a second component, and diagonally adjacent pixels.
IRREGULAR_MASK = np.zeros(SIZE, bool)
IRREGULAR_MASK[2:9, 2:9], IRREGULAR_MASK[4:6, 4:6], IRREGULAR_MASK[9, 9], IRREGULAR_MASK[20:23, 30:34] = (
    True,
    False,
    True,
    True,
)


def write_contours(path, masks, planes=None, left=0, **options):
    open_writer, measurements = (
        (rois.open_roi_writer, ())
        if path.suffix == ".zip"
        else (geojson.open_geojson_writer, ({"area": 3, "class_name": "x"},))
    )
    with open_writer(path, **options) as add_object:
        for index, mask in enumerate(masks):
            object_id, plane = (1, planes[index]) if planes else (index + 1, {})
            add_object(object_id, 1 + index % 2, trace_polygons(LocalMask(mask, 0, left)), *measurements, **plane)
    return path


def run_imagej(source, target):
    """Return the one-based (t, z) of each ROI, and its pixels as a set of (x, y), according to ImageJ."""
    output = run_command(
        [
            "java",
            "-XX:TieredStopAtLevel=1",
            "-Djava.awt.headless=true",
            "-cp",
            IMAGEJ,
            Path(__file__).with_name("Rois.java"),
            source,
            target,
        ]
    )
    lines = [
        np.array(line.split(), int).reshape(-1, 2).tolist() for line in output.splitlines() if line[:1].isdecimal()
    ]
    return [(tuple(line[0]), set(map(tuple, line[1:]))) for line in lines]


def rasterize_contour(contour):
    mask = fill_rings(contour.rings, (100, 80_000))
    return {(x + mask.left, y + mask.top) for y, x in np.argwhere(mask.pixels).tolist()}


@both_formats
@pytest.mark.parametrize("left", [0, 70_000])
def test_contours_round_trip_with_class_names(tmp_path, name, left):
    contour_file = read_contour_file(
        write_contours(tmp_path / name, [IRREGULAR_MASK, OBJECTS[1]], left=left, class_names=["Tumor: *", "Ström"])
    )
    assert [(contour.name, contour.class_name) for contour in contour_file] == [("1", "Tumor: *"), ("2", "Ström")]
    for contour, mask in zip(contour_file, [IRREGULAR_MASK, OBJECTS[1]], strict=True):
        assert np.array_equal(expand_mask(fill_rings([ring - (left, 0) for ring in contour.rings], SIZE), SIZE), mask)
    assert contour_file.is_uncorrected


@both_formats
def test_pyramid_level_contours_round_trip_scaled_and_unscaled(tmp_path, name):
    level, full = LabelCanvas(SIZE, level_factor=(4.0, 4.0)), LabelCanvas((120, 176))
    scaled = write_contours(tmp_path / name, OBJECTS, scale=(4.0, 4.0), size=SIZE)
    assert np.array_equal(split_into_masks(open_contour_labels(scaled, level).read()), OBJECTS)
    assert np.array_equal(split_into_masks(open_contour_labels(scaled, full).read()), np.kron(OBJECTS, np.ones((4, 4))))
    unscaled = write_contours(tmp_path / f"b{name}", OBJECTS, size=SIZE)
    assert np.array_equal(split_into_masks(open_contour_labels(unscaled, level).read()), OBJECTS)
    with pytest.raises(InputError, match="predicted on an image of 30 x 44"):
        open_contour_labels(unscaled, full)


@both_formats
def test_3d_object_parts_keep_their_planes_and_share_an_id(tmp_path, name):
    path = write_contours(tmp_path / name, OBJECTS, [{"t": 1, "z": z} for z in (0, 2, 3)])
    for z, mask in ((0, OBJECTS[0]), (1, np.zeros(SIZE)), (3, OBJECTS[2])):
        assert np.array_equal(open_contour_labels(path, LabelCanvas(SIZE, t=1, z=z)).read()[..., 0], mask)
    assert not open_contour_labels(path, LabelCanvas(SIZE, t=0, z=0)).read().any()


@both_formats
def test_an_empty_prediction_is_uncorrected_too(tmp_path, name):
    assert read_contour_file(write_contours(tmp_path / name, [])).is_uncorrected


def test_reexported_geojson_is_uncorrected_unless_modified(tmp_path):
    def is_uncorrected_after(change):
        features = json.loads(write_contours(tmp_path / "a.geojson", OBJECTS).read_text())["features"]
        for entry in features:
            entry["geometry"] = shapely.geometry.mapping(shapely.geometry.shape(entry["geometry"]).normalize())
        change(features := json.loads(json.dumps(features[::-1])))
        return geojson.read_geojson(write_geojson(tmp_path / "b.geojson", features)).is_uncorrected

    assert is_uncorrected_after(lambda features: None)
    assert not is_uncorrected_after(lambda features: features.pop())
    assert not is_uncorrected_after(lambda features: features.append(feature(make_square(0, 0))))
    assert not is_uncorrected_after(lambda features: features[1]["geometry"]["coordinates"][0].pop(3))
    assert not is_uncorrected_after(lambda features: features[1]["properties"].update(classification="Tumor"))


def test_newer_format_version_is_rejected(tmp_path):
    path = write_contours(tmp_path / "a.geojson", [])
    path.write_text(path.read_text().replace('"format": 1', '"format": 2'))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.comment = b"cpn_format: 2\n"
    for newer in (path, tmp_path / "a.zip"):
        with pytest.raises(InputError, match="newer cpn"):
            read_contour_file(newer)


@needs_imagej
def test_roi_rasterisation_matches_imagej(tmp_path):
    imagej_rois = run_imagej("-", tmp_path / "a.zip")
    differences = [
        len(rasterize_contour(o) ^ inside)
        for o, (_, inside) in zip(read_contour_file(tmp_path / "a.zip"), imagej_rois, strict=True)
    ]
    assert len(imagej_rois) > 30 and max(differences) <= 5 and np.count_nonzero(differences) <= 3


@needs_imagej
def test_rois_resaved_by_imagej_are_uncorrected(tmp_path):
    planes = [{"z": 4}, {"t": 1, "z": 2}]
    imagej_rois = run_imagej(
        write_contours(tmp_path / "a.zip", [IRREGULAR_MASK, OBJECTS[1]], planes, class_names=["a", "b"]),
        tmp_path / "b.zip",
    )
    assert [plane for plane, _ in imagej_rois] == [(0, 5), (2, 3)]
    assert [inside for _, inside in imagej_rois] == [
        {(x, y) for y, x in np.argwhere(m).tolist()} for m in (IRREGULAR_MASK, OBJECTS[1])
    ]
    saved = read_contour_file(tmp_path / "b.zip")
    assert saved.is_uncorrected and [contour.class_name for contour in saved] == ["a", "b"]


def test_sample_rois_from_imagej(samples):
    files = sorted((samples / "imagej_made").glob("*.roi"))
    assert files
    for file in files:
        assert rasterize_contour(read_contour_file(file)[0]) == set(
            map(tuple, np.loadtxt(file.with_suffix(".txt"), int).tolist())
        )


@pytest.mark.parametrize("type_key", ["objectType", "object_type", "type", "id"])
@pytest.mark.parametrize("children_key", ["childObjects", "children"])
def test_object_types_of_every_qupath_version_are_read(tmp_path, type_key, children_key):
    def make_feature(object_type, children=()):
        result = feature(make_square(2, 2), name=object_type)
        result["properties"][children_key] = list(children)
        if type_key == "id":
            result["id"] = f"Path{object_type.capitalize()}Object"
        else:
            result["properties"][type_key] = object_type
        return result

    annotation = make_feature("annotation", map(make_feature, ["detection", "cell", "tile"]))
    path = write_geojson(tmp_path / "a.geojson", [make_feature("root", [annotation])])
    actual = {contour.name: contour.is_detection for contour in geojson.read_geojson(path).contours}
    assert actual == {"annotation": False, "detection": True, "cell": True, "tile": True}
