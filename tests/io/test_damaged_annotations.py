"""Every annotation parser returns the correct value or raises `InputError` for corrupt input."""

import copy
import json
from contextlib import suppress

import numpy as np
import pytest
import roifile
from annotation_helpers import (
    OBJECTS,
    SIZE,
    encode_coco_counts,
    expand_mask,
    make_coco_dataset,
    make_feature,
    make_roi,
    trace_ring,
    write_rois,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from cpn.config.keys import ReadOptions
from cpn.io.annotations import coco, geojson, rois
from cpn.io.annotations.classes import open_classes, read_class_names
from cpn.io.annotations.contour_labels import ContourLabels, LabelCanvas
from cpn.utils.errors import InputError

NUMBERS = [-1, 0, 0.5, 2**31, 2**63, 10**400, 1e308, float("inf"), float("nan")]
INVALID_VALUES = st.sampled_from([*NUMBERS, None, True, "", "x", "\ud800\0", "1e999", [], [[]], [1], {}, {"a": 1}])
GEOJSON = {
    "cpn": {"format": 1, "height": 30, "width": 44},
    "features": [make_feature([[1, 1], [9, 1], [9, 9]], "a", "Tumor", z=0, t=0)],
}
COCO = make_coco_dataset(
    "a.png",
    [
        {"segmentation": [[1, 1, 9, 1, 9, 9]], "iscrowd": 0},
        {"segmentation": {"size": list(SIZE), "counts": [100, 20, 1200]}, "attributes": {"occluded": False}},
    ],
)
SPLINE = roifile.ROI_OPTIONS.SPLINE_FIT | roifile.ROI_OPTIONS.SUB_PIXEL_RESOLUTION
many_examples = settings(max_examples=120)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


def iter_key_paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from iter_key_paths(value[key], (*path, key))


def generate_corrupt_json(document):
    """Return a strategy for JSON texts in which one value of `document` is invalid."""

    def replace_value(path, invalid_value):
        parent = root = [copy.deepcopy(document)]
        *parent_keys, last = 0, *path
        for key in parent_keys:
            parent = parent[key]
        parent[last] = invalid_value
        return json.dumps(root[0])

    return st.builds(replace_value, st.sampled_from(list(iter_key_paths(document))), INVALID_VALUES)


def rasterize_file(file):
    labels = ContourLabels(file, LabelCanvas(SIZE))
    labels.make_class_lookup(["Tumor"])
    " ".join(labels.warnings).encode()
    return labels.read()


@many_examples
@given(generate_corrupt_json(GEOJSON))
def test_corrupt_geojson(directory, text):
    (directory / "a.geojson").write_text(text)
    with suppress(InputError):
        assert rasterize_file(geojson.read_geojson(directory / "a.geojson")).shape == (*SIZE, 1)


@many_examples
@given(generate_corrupt_json(COCO))
def test_corrupt_coco(directory, text):
    (directory / "a.json").write_text(text)
    with suppress(InputError):
        images, categories = coco.read_coco(directory / "a.json")
        assert "\0" not in "".join(categories).encode().decode()
        for shape in (shape for image in images for shape in coco.iter_coco_shapes(image, SIZE)):
            assert expand_mask(shape.mask, SIZE).sum() == shape.mask.pixels.sum()


@given(st.integers(0, 10), st.sampled_from(NUMBERS))
def test_corrupt_run_length_is_detected(index, number):
    counts = encode_coco_counts(OBJECTS[0])
    counts[index] = number
    image = coco.CocoImage(
        "a.json", "a.png", SIZE, [coco.CocoAnnotation(1, {"size": SIZE, "counts": counts}, "", False)]
    )
    with pytest.raises(InputError, match="annotation 1"):
        list(coco.iter_coco_shapes(image, SIZE))


@many_examples
@given(st.data())
def test_corrupt_roi_zip_is_read_correctly_or_rejected(directory, data):
    path = write_rois(directory / "a.zip", [make_roi(trace_ring(mask), group=2) for mask in OBJECTS])
    expected, content = rasterize_file(rois.read_rois(path)), path.read_bytes()
    offset = data.draw(st.integers(0, len(content) - 1))
    damage = data.draw(st.sampled_from([b"\0", b"\xff", b"\1", b"\0" * 40]))
    path.write_bytes(
        data.draw(st.sampled_from([content[:offset], content[:offset] + damage + content[offset + len(damage) :]]))
    )
    with suppress(InputError):
        assert np.array_equal(rasterize_file(rois.read_rois(path)), expected)


@many_examples
@given(st.data())
def test_truncated_roi_file_is_rejected(directory, data):
    content = make_roi(trace_ring(OBJECTS[2]).astype(np.float32), "cell", group=2, options=SPLINE).tobytes()
    offset = data.draw(st.integers(0, len(content) - 1))
    (path := directory / "a.roi").write_bytes(content[:offset])
    with pytest.raises(InputError):
        rois.read_rois(path)
    path.write_bytes(
        content[:offset] + data.draw(st.sampled_from([b"\0", b"\x7f", b"\xff", b"\1"])) + content[offset + 1 :]
    )
    with suppress(InputError):
        assert rasterize_file(rois.read_rois(path)).shape == (*SIZE, 1)


@given(st.lists(st.sampled_from(["1", "5", "0", "-3", "1320", "9" * 15, "9" * 30, "1e3", "x", '"', ","]), max_size=4))
def test_corrupt_run_length_table(directory, words):
    (directory / "a.csv").write_text(f"id,annotation\na,{' '.join(words)}\n")
    with suppress(InputError):
        for shape in coco.iter_run_length_shapes(
            coco.read_run_length_csv(directory / "a.csv", "sartorius")["a"], "sartorius", SIZE
        ):
            numbers = [int(word.strip('",')) for word in words if word.strip('",')]
            covered = {i for start, n in zip(numbers[::2], numbers[1::2], strict=True) for i in range(start, start + n)}
            assert set(np.flatnonzero(expand_mask(shape.mask, SIZE)) + 1) == covered


@given(generate_corrupt_json({"1": 2, "2": 1}))
def test_corrupt_class_table(directory, text):
    (directory / "a_classes.json").write_text(text)
    with suppress(InputError):
        class_lookup = open_classes(directory / "a_classes.json", SIZE, ReadOptions())
        assert class_lookup(None, np.array([[[1, 2]]]))[1].tolist() == [json.loads(text).get(key, 0) for key in "12"]


@given(generate_corrupt_json({"1": "live", "2": "dead"}))
def test_corrupt_class_names_file(directory, text):
    (directory / "class_names.json").write_text(text)
    with suppress(InputError):
        assert len(read_class_names(directory / "class_names.json")) == len(json.loads(text))
