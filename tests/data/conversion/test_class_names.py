"""Class names and ids are preserved from annotation to training."""

import json

import h5py
import pytest
from annotation_helpers import (
    OBJECTS,
    SIZE,
    make_coco_dataset,
    make_feature,
    read_prepared,
    trace_ring,
    write_geojson,
    write_source,
)

from cpn import Config
from cpn.config.keys import ReadOptions
from cpn.data.preflight import collect_class_names
from cpn.data.splits import find_sources
from cpn.io.annotations.classes import open_classes
from cpn.io.annotations.coco import read_coco
from cpn.io.annotations.contour_labels import LabelCanvas, open_contour_labels


def prepare_coco(cli, directory, target, categories, status=0):
    """Write and convert a COCO data set in which object i has category i."""
    write_source(directory, f"{directory.name}.png")
    shapes = [
        {"segmentation": [trace_ring(mask).ravel().tolist()], "category_id": i + 1} for i, mask in enumerate(OBJECTS)
    ]
    (directory / "a.json").write_text(
        json.dumps(make_coco_dataset(f"{directory.name}.png", shapes[: len(categories)], categories))
    )
    return cli("prepare", "coco", directory, target, status=status)


def load_class_names(directory, existing=()):
    sources, problems = find_sources(directory, Config())
    assert not problems
    return collect_class_names([record for source in sources for record in source.records], existing)


def test_second_dataset_keeps_existing_class_ids(tmp_path, cli):
    prepare_coco(cli, tmp_path / "a", out := tmp_path / "out", ["live", "dead"])
    prepare_coco(cli, tmp_path / "b", out, ["dividing", "dead", "live"])
    assert json.loads((out / "class_names.json").read_text()) == {"1": "live", "2": "dead", "3": "dividing"}
    assert [read_prepared(out / f"{name}.h5")["classes"].tolist() for name in "ab"] == [[1, 2], [3, 2, 1]]
    assert "Wrote 0 files" in cli("prepare", "coco", tmp_path / "a", out)
    assert load_class_names(out) == ("live", "dead", "dividing")


def test_two_spellings_of_a_class_are_reported(tmp_path, cli_stderr):
    shapes = [
        make_feature(trace_ring(mask), class_name=class_name)
        for mask, class_name in zip(OBJECTS, ["tumor", "Tumor"], strict=False)
    ]
    write_geojson(write_source(tmp_path / "a") / "im.1.geojson", shapes)
    assert '"Tumor" and "tumor"' in cli_stderr("prepare", "qupath", tmp_path / "a", tmp_path / "out")


def test_foreign_class_names_file_is_not_overwritten(tmp_path, cli):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/class_names.json").write_text("[1]")
    assert "class_names.json" in prepare_coco(cli, tmp_path / "a", tmp_path / "out", ["live"], status=2)


@pytest.mark.parametrize("in_files", [True, False])
def test_separately_prepared_datasets_are_matched_by_class_name(tmp_path, cli, in_files):
    prepare_coco(cli, tmp_path / "a", tmp_path / "data/train", ["live", "dead"])
    prepare_coco(cli, tmp_path / "b", tmp_path / "data/val", ["dead", "live"])
    for path in () if in_files else tmp_path.glob("data/*/*.h5"):  # the first release had only class_names.json
        with h5py.File(path, "r+") as file:
            del file.attrs["class_names"]
    names, path = load_class_names(tmp_path / "data"), tmp_path / "data/val/b.h5"
    classes = open_classes(path, SIZE, ReadOptions(), class_names=names)(None, read_prepared(path)["labels"])[1]
    assert [names[class_id - 1] for class_id in classes] == ["dead", "live"]


@pytest.mark.parametrize(
    ("object_classes", "existing", "names", "class_ids"),
    [
        (["Tumor", "Stroma", "Tumor"], (), ("Stroma", "Tumor"), [2, 1, 2]),
        (["Tumor", "Immune", "Tumor"], ("Tumor", "Stroma"), ("Tumor", "Stroma", "Immune"), [1, 3, 1]),
        (["Class 3", "Class 1", "Class 3"], (), (), [3, 1, 3]),
        (["Class 1", "Tumor", "Class 1"], (), ("Class 1", "Tumor"), [1, 2, 1]),
    ],
)
def test_contour_classes_extend_the_model_classes(tmp_path, object_classes, existing, names, class_ids):
    shapes = [
        make_feature(trace_ring(mask), class_name=class_name)
        for mask, class_name in zip(OBJECTS, object_classes, strict=True)
    ]
    labels = open_contour_labels(write_geojson(write_source(tmp_path) / "im.1.geojson", shapes), LabelCanvas(SIZE))
    assert load_class_names(tmp_path, existing) == names
    assert labels.make_class_lookup(names)(None, labels.read())[1].tolist() == class_ids


@pytest.mark.parametrize("name", [None, ""])
def test_unnamed_coco_category_uses_its_id(tmp_path, name):
    content = {"images": [], "annotations": [], "categories": [{"id": 7, "name": name}]}
    (path := tmp_path / "a.json").write_text(json.dumps(content))
    assert read_coco(path)[1] == ["7"]
