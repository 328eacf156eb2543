"""`cpn prepare` reproduces the annotated objects in each layout."""

import json
import shutil

import numpy as np
import pycocotools.mask
import pytest
import roifile
import shapely
import tifffile
from annotation_helpers import (
    OBJECTS,
    SIZE,
    encode_coco_counts,
    encode_runs,
    make_coco_dataset,
    make_feature,
    make_roi,
    make_square,
    read_prepared,
    split_into_masks,
    trace_ring,
    write_geojson,
    write_rois,
    write_source,
)
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageOps
from skimage.measure import label

from cpn.io.annotations.coco import decode_rle_counts


@pytest.fixture
def source(tmp_path):
    return write_source(tmp_path / "source")


def read_object_masks(directory):
    return split_into_masks(read_prepared(directory)["labels"])


def format_runs(mask, order):
    return " ".join(f"{start + 1} {length}" for start, length in zip(*encode_runs(mask, order), strict=True))


def write_coco(directory, *arguments, **options):
    (directory / "coco.json").write_text(json.dumps(make_coco_dataset(*arguments, **options)))


def make_polygon_annotation(points):
    return {"segmentation": [points.ravel().tolist()]}


@pytest.mark.parametrize(
    ("layout", "header", "order"), [("kaggle", "ImageId,EncodedPixels", "F"), ("sartorius", "id,annotation", "C")]
)
def test_run_length_tables(source, tmp_path, cli, layout, header, order):
    (source / "train.csv").write_text("\n".join([header, *(f"im.1,{format_runs(mask, order)}" for mask in OBJECTS)]))
    cli("prepare", layout, source, tmp_path / "out")
    assert np.array_equal(read_object_masks(tmp_path / "out"), OBJECTS)
    other = "kaggle" if order == "C" else "sartorius"
    assert f"use the layout {layout}" in cli("prepare", other, source, tmp_path / "x", status=2)
    (source / "train.csv").write_text(f"{header}\nim.1,1300 50")
    assert "line 2: a run lies outside" in cli("prepare", layout, source, tmp_path / "out", status=2)


@given(arrays(bool, st.tuples(st.integers(1, 12), st.integers(1, 12))))
def test_coco_strings_are_decoded_as_pycocotools_encodes_them(mask):
    mask = mask.repeat(9, 0).repeat(7, 1)
    counts = decode_rle_counts(pycocotools.mask.encode(np.asfortranarray(mask))["counts"].decode())
    assert np.array_equal(np.repeat(np.arange(len(counts)) % 2, counts), mask.ravel("F"))


def test_coco_polygons_both_run_length_forms_and_crowds(source, tmp_path, cli_stderr):
    text = pycocotools.mask.encode(np.asfortranarray(OBJECTS[2]))["counts"].decode()
    annotations = [
        make_polygon_annotation(trace_ring(OBJECTS[0])),
        {"segmentation": {"size": SIZE, "counts": encode_coco_counts(OBJECTS[1])}, "category_id": 2},
        {"segmentation": {"size": SIZE, "counts": text}},
        {"segmentation": [[0, 25, 9, 25, 9, 30, 0, 30]], "iscrowd": 1},
        make_polygon_annotation(make_square(60, 3)),
    ]
    write_coco(source, "im.1.png", annotations, ("live", "dead"))
    assert "1 shapes lie outside" in cli_stderr("prepare", "coco", source / "coco.json", tmp_path / "out")
    file = read_prepared(tmp_path / "out")
    assert np.array_equal(split_into_masks(file["labels"]), OBJECTS) and file["classes"].tolist() == [1, 2, 1]
    assert (file["labels"] < 0).any(2).sum() == 45


def test_painted_masks_from_cvat_are_objects(source, tmp_path, cli):
    painted = [{"segmentation": {"size": SIZE, "counts": encode_coco_counts(mask)}, "iscrowd": 1} for mask in OBJECTS]
    write_coco(source, "im.1.png", painted)
    assert '"iscrowd": 0' in cli("prepare", "coco", source, tmp_path / "out", status=2)
    write_coco(source, "im.1.png", [entry | {"attributes": {"occluded": False}} for entry in painted])
    cli("prepare", "coco", source, tmp_path / "out")
    assert np.array_equal(read_object_masks(tmp_path / "out"), OBJECTS)


@pytest.mark.parametrize("orientation", [3, 6, 7])
@pytest.mark.parametrize("layout", ["coco", "imagej"])
def test_orientation_tag_is_applied_for_coco_but_not_for_imagej(tmp_path, cli_stderr, layout, orientation):
    (source := tmp_path / "source").mkdir()
    (exif := Image.Exif())[274] = orientation
    Image.fromarray(OBJECTS[0] * np.uint8(255)).save(source / "a.jpg", exif=exif, quality=98)
    if layout == "coco":
        displayed = np.asarray(ImageOps.exif_transpose(Image.open(source / "a.jpg"))) > 128
        write_coco(source, "a.jpg", [make_polygon_annotation(trace_ring(displayed))], size=displayed.shape)
    else:
        write_rois(source / "a.zip", [make_roi(trace_ring(OBJECTS[0]))])
    assert "orientation" in cli_stderr("prepare", layout, source, tmp_path / "out")
    assert np.array_equal(read_object_masks(tmp_path / "out"), [read_prepared(tmp_path / "out")["image"] > 128])


@pytest.mark.parametrize("layout", ["qupath", "imagej", "coco", "sartorius"])
def test_full_resolution_annotations_are_scaled_to_pyramid_level(tmp_path, cli, layout):
    (source := tmp_path / "source").mkdir()
    full = OBJECTS[2].repeat(2, 0).repeat(2, 1)
    with tifffile.TiffWriter(source / "a.ome.tif") as file:
        file.write(full * np.uint8(9), subifds=1)
        file.write(OBJECTS[2] * np.uint8(9), subfiletype=1)
    if layout == "qupath":
        write_geojson(source / "a.ome.tif.geojson", [make_feature(trace_ring(full))])
    elif layout == "imagej":
        write_rois(source / "RoiSet.zip", [make_roi(trace_ring(full))])
    elif layout == "coco":
        write_coco(source, "a.ome.tif", [make_polygon_annotation(trace_ring(full))], size=full.shape)
    else:
        (source / "a.csv").write_text(f"id,annotation\na,{format_runs(full, 'C')}")
    cli("prepare", layout, source, tmp_path / "out", "--set", "level=1")
    assert np.array_equal(read_object_masks(tmp_path / "out"), OBJECTS[2:])


@pytest.mark.parametrize("layout", ["imagej", "qupath"])
def test_contours_with_an_annotated_region(source, tmp_path, cli, layout):
    shapes = {f"cell {i}": trace_ring(mask) for i, mask in enumerate(OBJECTS)}
    shapes["Done-1"] = np.array([[0, 0], [42, 0], [42, 28], [0, 28]])
    if layout == "imagej":
        write_rois(source / "im.1_RoiSet.zip", [make_roi(points, name) for name, points in shapes.items()])
    else:
        write_geojson(source / "im.1.geojson", [make_feature(points, name) for name, points in shapes.items()])
    cli("prepare", layout, source, tmp_path / "out", "--region", "done")
    labels = read_prepared(tmp_path / "out")["labels"]
    assert np.array_equal(split_into_masks(labels), OBJECTS) and (labels < 0).any(2).sum() == 30 * 44 - 28 * 42


def test_contour_file_with_mismatched_name_requires_explicit_image(source, tmp_path, cli):
    path = write_rois(source / "im.2_rois.zip", [make_roi(trace_ring(mask)) for mask in OBJECTS])
    for source_path in (source, path):
        assert "named after no image" in cli("prepare", "imagej", source_path, tmp_path / "out", status=2)
    cli("prepare", "imagej", path, tmp_path / "out", "--images", source / "im.1.png")
    assert np.array_equal(read_object_masks(tmp_path / "out"), OBJECTS)


def test_output_directory_inside_source_is_not_read_as_input(source, cli):
    write_rois(source / "im.1.zip", [make_roi(trace_ring(OBJECTS[0]))])
    cli("prepare", "imagej", source, source / "h5")
    assert "1 were up to date" in cli("prepare", "imagej", source, source / "h5")


def test_unannotated_images_are_reported(source, tmp_path, cli_stderr):
    write_coco(write_source(source, "forgotten.png"), "im.1.png", [make_polygon_annotation(trace_ring(OBJECTS[0]))])
    assert "forgotten.png" in cli_stderr("prepare", "coco", source, tmp_path / "out")


def test_bbbc038_layout_with_one_png_per_mask(source, tmp_path, cli_stderr):
    for subdirectory in ("images", "masks"):
        (source / "a" / subdirectory).mkdir(parents=True)
    (source / "im.1.png").rename(source / "a/images/a.png")
    for i, mask in enumerate(OBJECTS):
        Image.fromarray(mask).save(source / f"a/masks/{i}.png")
    assert not cli_stderr("prepare", "bbbc038", source, tmp_path / "out")
    assert np.array_equal(read_object_masks(tmp_path / "out"), OBJECTS)


def test_cellpose_directories_keep_their_split(tmp_path, cli, cli_stderr):
    for directory in ("train_sorted/a", "train_sorted/b", "test"):
        (dataset_directory := tmp_path / "source" / directory).mkdir(parents=True)
        for name in ("0_img.tif", "0_masks.tif", "0_flows.tif"):
            tifffile.imwrite(dataset_directory / name, OBJECTS[0] * np.uint8(4))
    (tmp_path / "source/test/1_seg.npy").touch()
    assert "1_seg.npy" in cli_stderr("prepare", "omnipose", tmp_path / "source", tmp_path / "out")
    assert json.loads(cli("check", tmp_path / "out", "--json"))["split"] == {"train": 2, "val": 0, "test": 1}


def test_bbbc039_published_layout(tmp_path, cli_stderr):
    for directory in ("images", "masks", "metadata", "__MACOSX/images"):
        (tmp_path / "download" / directory).mkdir(parents=True)
    colouring = np.where(OBJECTS[1], 2, OBJECTS[0] | OBJECTS[2])
    mask = np.dstack([colouring, 0 * colouring, 0 * colouring, np.full(SIZE, 255)]).astype(np.uint8)
    for index, name in enumerate(("training", "validation", "test")):
        tifffile.imwrite(tmp_path / f"download/images/IXM_{index}.tif", (colouring * 300 + index).astype(np.uint16))
        Image.fromarray(mask).save(tmp_path / f"download/masks/IXM_{index}.png")
        (tmp_path / f"download/metadata/{name}.txt").write_text(f"IXM_{index}.png\n")
    assert not cli_stderr("prepare", "bbbc039", tmp_path / "download", tmp_path / "out")
    for index, role in enumerate(("train", "val", "test")):
        assert len(read_object_masks(tmp_path / f"out/{role}/IXM_{index}.h5")) == 3


def test_sample_datasets(samples, tmp_path, cli):
    rows = (samples / "kaggle_rle/stage1_solution_excerpt.csv").read_text().splitlines()
    colouring = np.asarray(Image.open(next(samples.glob("bbbc039_native/masks/*"))))[..., 0]
    expected = {
        ("bbbc038", "bbbc038_folders"): len(list(samples.glob("bbbc038_folders/*/masks/*"))),
        ("kaggle", "kaggle_rle"): len(rows) - 1,
        ("bbbc039", "bbbc039_native"): label(colouring).max(),
    }
    for (layout, directory), objects in expected.items():
        cli("prepare", layout, samples / directory, tmp_path / layout)
        assert json.loads(cli("check", tmp_path / layout, "--json"))["objects"] == objects
    roi_zip = shutil.copy(samples / "imagej_rois_shapes/measure_shapes_rois.zip", tmp_path)
    labels = samples / "imagej_rois_shapes/measure_shapes_labels.tif"
    cli("prepare", "imagej", roi_zip, tmp_path / "rois", "--images", labels)
    for mask, entry in zip(read_object_masks(tmp_path / "rois"), roifile.roiread(roi_zip), strict=True):
        assert mask.sum() == pytest.approx(shapely.Polygon(entry.coordinates()).area, rel=0.02)
        assert (tifffile.imread(labels)[mask] > 0).mean() > 0.99
