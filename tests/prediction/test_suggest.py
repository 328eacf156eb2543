"""Predict, correct, fine-tune and repeat."""

import json
import re
import shlex

import numpy as np
import pytest
import tifffile
from annotation_helpers import (
    make_feature,
    make_roi,
    make_square,
    snapshot_files,
    split_into_masks,
    trace_ring,
    write_geojson,
    write_rois,
)
from helpers import ROOT, write_pairs
from result_helpers import MODEL, write_images

from cpn import Predictor
from cpn.io.annotations.contour_labels import LabelCanvas, open_contour_labels


@pytest.fixture
def images(tmp_path):
    return write_pairs(tmp_path, 11, size=96) / "images"


def apply_corrections(directory, truth):
    """Replace the predictions with the ground-truth contours, alternating between the Fiji and QuPath formats."""
    for index, image in enumerate(sorted(directory.glob("*.tif"))):
        labels = np.atleast_3d(tifffile.imread(truth / f"{image.stem}_label.tif"))
        rings = [trace_ring(mask) for mask in split_into_masks(labels)]
        if all(
            open_contour_labels(path, LabelCanvas((96, 96))).is_uncorrected
            for path in directory.glob(f"{image.stem}[._][gr]*")
        ):
            if index % 2:
                write_rois(directory / f"{image.stem}_rois.zip", [make_roi(points) for points in rings])
            else:
                write_geojson(directory / f"{image.stem}.geojson", [make_feature(points) for points in rings])


def test_suggestions_are_copies_beside_their_editable_prediction(images, tmp_path, cli):
    cli("suggest", "-m", MODEL, "-i", images, "-o", out := tmp_path / "out", "-n", 2)
    copies = list(out.glob("*.tif"))
    assert len(copies) == 2 and all(copy.read_bytes() == (images / copy.name).read_bytes() for copy in copies)
    predicted = Predictor(MODEL)(copies[0]).labels
    for path in (out / f"{copies[0].stem}_rois.zip", copies[0].with_suffix(".geojson")):
        assert np.array_equal(
            split_into_masks(open_contour_labels(path, LabelCanvas((96, 96))).read()),
            split_into_masks(predicted[..., None]),
        )
    assert {entry["properties"]["objectType"] for entry in json.loads(path.read_text())["features"]} == {"annotation"}


def test_a_second_round_only_adds_other_images(images, tmp_path, cli):
    arguments = "suggest", "-m", MODEL, "-o", (out := tmp_path / "out"), "--format", "rois"
    cli(*arguments, "-i", images, "-n", 3)
    apply_corrections(out, tmp_path / "labels")
    rejected = next(out.glob("*.tif"))
    for path in out.glob(f"{rejected.stem}[._]*"):
        path.unlink()
    before = snapshot_files(out)
    assert "Copied 8 images" in cli(*arguments, "-i", images, "-n", 20) and not rejected.exists()
    assert "No image is left" in cli(*arguments, "-i", images, status=2)
    cli(*arguments, "-i", write_pairs(tmp_path / "same names", 3, size=64) / "images")
    assert len(list(out.glob("*.tif"))) == 13 and before.items() <= snapshot_files(out).items()
    assert json.loads(cli("check", out, "--json"))["images"] == 13


def test_corrected_file_is_read_and_uncorrected_files_are_reported(images, tmp_path, cli):
    cli("suggest", "-m", MODEL, "-i", images, "-o", out := tmp_path / "out", "-n", 3)
    first, second, third = sorted(out.glob("*.tif"))
    write_rois(out / f"{first.stem}_rois.zip", [make_roi(make_square(2, 2))])
    write_geojson(out / f"{second.name}.geojson", [make_feature(make_square(2, 2)), make_feature(make_square(20, 2))])
    report = json.loads(cli("check", out, "--json"))
    assert report["objects"] == 3 + len(Predictor(MODEL)(third).scores)
    assert [third.stem in warning for warning in report["warnings"] if "own prediction" in warning] == [True]
    write_geojson(first.with_suffix(".geojson"), [])
    assert "Keep one" in cli("check", out, status=2)


@pytest.mark.slow
def test_the_commands_of_the_manual(images, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "labels").rename(truth := tmp_path / "truth")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/correcting.md").read_text(), re.DOTALL)
    for _, command, *arguments in map(shlex.split, "".join(blocks).splitlines()):
        short = ["--set", "max_steps=2", "-w", 0] if command == "train" else []
        output = cli(command, *arguments, *short)
        if command == "suggest":
            apply_corrections(tmp_path / "corrected", truth)
        elif "--json" in arguments:
            assert json.loads(output)["images"] == 10
    assert (tmp_path / "outputs/round2/best.pt").exists()


def test_killed_job_is_resumed_by_the_same_command(images, tmp_path, cli):
    cli(*(arguments := ("suggest", "-m", MODEL, "-i", images, "-o", (out := tmp_path / "out"), "-n", 2)))
    unfinished = next(out.glob("*.tif"))
    for path in (out / f"{unfinished.stem}_rois.zip", unfinished.with_suffix(".geojson")):
        path.unlink()
    cli(*arguments)
    assert json.loads(cli("check", out, "--json"))["images"] == 3 == len(list(out.glob("*.geojson")))


@pytest.mark.parametrize("plates", [("one", "two"), ("two",)])
def test_suggestions_are_scored_against_their_own_prediction_where_names_repeat(tmp_path, cli, plates):
    for seed, plate in enumerate(("one", "two")):
        write_images(tmp_path / plate, "A01.tif", seed=seed)
        cli("predict", "-m", MODEL, "-i", tmp_path / "*o*/A01.tif", "-o", tmp_path / "first")
    cli("suggest", "-m", MODEL, "-i", *(tmp_path / plate for plate in plates), "-o", out := tmp_path / "new")
    result = json.loads(cli("evaluate", "--truth", out, "--pred", tmp_path / "first", "--json"))
    assert (result["images"], result["mean_f1"]) == (len(plates), 1)
    assert json.loads(cli("check", out, "--json"))["images"] == len(plates)
