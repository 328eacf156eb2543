"""Checking, training and suggesting with a pattern that joins one file per channel, plane or frame."""

import json
import shutil

import numpy as np
import pytest
import tifffile
from helpers import TINY_CONFIG
from result_helpers import MODEL

import cpn
from cpn.data.synthetic import synthetic_cells
from cpn.training.plan import gather_data

PATTERN = r"(?P<well>[A-P]\d\d)_(?P<channel>[A-Za-z]+)"
WELLS = ("A01", "A02", "A03")
SETTINGS = TINY_CONFIG | {"data": None, "epochs": 1, "steps_per_epoch": 2}


def write_array(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, array, photometric="minisblack")


def write_plate(directory, image_name="{well}_{channel}.tif", label_name="{well}_label.tif", **fields):
    """Write two channel files and a label file per well. Return the H x W x 2 pixels and the labels by well."""
    expected = {}
    for index, well in enumerate(WELLS):
        image, labels, _ = synthetic_cells(index + 10 * fields.get("z", 0), 64)
        expected[well] = np.stack([image, image // 2 + 7], axis=2), labels
        for channel_index, channel in enumerate(("DAPI", "GFP")):
            path = directory / image_name.format(well=well, channel=channel, **fields)
            write_array(path, expected[well][0][..., channel_index])
        if label_name:
            write_array(directory / label_name.format(well=well, **fields), labels)
    return expected


def open_examples(directory, **settings):
    config = cpn.Config(**{"pattern": PATTERN} | settings)
    return [(record.name, record.open(config)) for record in gather_data(directory, config).records]


@pytest.mark.parametrize(
    ("image_name", "label_name", "pattern"),
    [
        ("{well}_{channel}.tif", "{well}_label.tif", PATTERN),
        ("{well}_{channel}.tif", "{well}_GFP_masks.tif", PATTERN),
        ("train/images/{well}_{channel}.tif", "train/labels/{well}.tif", PATTERN),
        ("images/{well}_{channel}.tif", "labels/{well}_DAPI.tif", PATTERN),
        ("images/{channel}/{well}.tif", "labels/{well}.tif", "(?P<channel>DAPI|GFP)/"),
    ],
)
def test_channel_files_form_one_labelled_image(tmp_path, image_name, label_name, pattern):
    expected = write_plate(tmp_path, image_name, label_name)
    examples = open_examples(tmp_path, pattern=pattern)
    assert [name for name, _ in examples] == list(WELLS)
    for name, example in examples:
        assert example.image.channel_names == ("DAPI", "GFP")
        assert np.array_equal(example.image.read(), expected[name][0])
        assert np.array_equal(example.labels.read()[..., 0], expected[name][1])


@pytest.mark.parametrize("has_label_stacks", [False, True])
def test_joined_planes_pair_with_their_labels_and_stay_in_one_split(tmp_path, has_label_stacks):
    label_name = None if has_label_stacks else "{well}_DAPI_z{z}_label.tif"
    planes = [write_plate(tmp_path, "{well}_{channel}_z{z}.tif", label_name, z=z) for z in range(2)]
    for well in WELLS if has_label_stacks else ():
        stack = np.stack([plane[well][1] for plane in planes]).astype(np.uint16)
        tifffile.imwrite(tmp_path / f"{well}_label.tif", stack, imagej=True, metadata={"axes": "ZYX"})
    config = cpn.Config(pattern=PATTERN + r"_z(?P<z>\d)", val_fraction=0.5)
    data = gather_data(tmp_path, config)
    assert len(data.records) == 6 and len(data.val) == 2
    (well,) = {record.parent_record.name for record in data.val}
    for record, plane in zip(data.val, planes, strict=True):
        example = record.open(config)
        assert np.array_equal(example.image.read(), plane[well][0])
        assert np.array_equal(example.labels.read()[..., 0], plane[well][1])


def test_unmatched_files_are_images_only_if_labelled(tmp_path, cli):
    image, labels = write_plate(tmp_path)["A01"]
    for name, array in {"other": image[::-1, :, 0], "other_label": labels[::-1], "thumbnail": image[..., 0]}.items():
        write_array(tmp_path / f"{name}.tif", array)
    report = json.loads(cli("check", tmp_path, "--pattern", PATTERN, "--json", "-w", 0))
    assert report["channels"] == {"2": 3, "1": 1} and report["problems"] == []
    assert any("thumbnail.tif" in warning for warning in report["warnings"])


@pytest.mark.parametrize(
    ("removed", "added", "pattern", "message"),
    [
        ("A02_GFP.tif", None, PATTERN, "A02_GFP.tif"),
        ("A02_label.tif", None, PATTERN, "A02.*"),
        (None, "A01_GFP_label.tif", PATTERN, "The image A01 has a label file for each"),
        (None, None, r"_(?P<channel>w\d)", "matches none of the images"),
        (None, None, "DAPI", "has no named group"),
    ],
)
def test_invalid_plate_is_rejected(tmp_path, cli, removed, added, pattern, message):
    write_plate(tmp_path)
    if removed:
        (tmp_path / removed).unlink()
    if added:
        shutil.copy(tmp_path / "A01_label.tif", tmp_path / added)
    assert message in cli("check", tmp_path, "--pattern", pattern, "-w", 0, status=2)


def test_run_stores_the_pattern_and_detects_a_change_in_any_channel(tmp_path, cli):
    expected = write_plate(plate := tmp_path / "plate")
    run = cpn.train(SETTINGS, plate, tmp_path / "out", pattern=PATTERN, workers=0).folder
    assert json.loads((run / "config.json").read_text())["pattern"] == PATTERN
    assert "Training on 3 images" in cli("train", "-r", run, "--set", "epochs=2", "-w", 0)
    write_array(plate / "A02_GFP.tif", expected["A01"][0][..., 1])
    assert "(changed)" in cli("train", "-r", run, "--set", "epochs=3", "-w", 0, status=2)


def test_suggested_plate_is_checked_trained_and_evaluated(tmp_path, cli):
    """The exported names, such as A01_s1.ome.tif, also match this pattern, but must not be joined."""
    expected = write_plate(plate := tmp_path / "plate", "{well}_s1_{channel}.tif", None)
    pattern, corrected = r"[_.](?P<channel>[A-Za-z]+)\.tif", tmp_path / "corrected"
    arguments = ["-m", MODEL, "-i", plate, "--pattern", pattern, "--set", "channels=GFP"]
    for count in (2, 5):
        cli("suggest", *arguments, "-o", corrected, "-n", count)
    assert "No image is left" in cli("suggest", *arguments, "-o", corrected, status=2)
    for settings in ({"pattern": pattern}, {"pattern": None}):
        examples = dict(open_examples(corrected, **settings))
        assert list(examples) == [f"{well}_s1" for well in WELLS]
        for well, example in zip(WELLS, examples.values(), strict=True):
            assert np.array_equal(example.image.read(), expected[well][0])
    cli("predict", *arguments, "-o", tmp_path / "results", "--format", "geojson")
    assert json.loads(cli("evaluate", "--truth", corrected, "--pred", tmp_path / "results", "--json"))["f1"] == 1
    run = cpn.train(SETTINGS, corrected, tmp_path / "out", pattern=pattern, workers=0).folder
    assert json.loads((run / "config.json").read_text())["channels"] == ["GFP"]
