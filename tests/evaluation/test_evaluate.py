import base64
import json
import re

import cv2
import numpy as np
import pytest
import roifile
import tifffile
from released import FIXTURES_89B3B2C
from stack_helpers import make_spheres

import cpn
from cpn.evaluation.metrics import Evaluation, ImageScores


@pytest.fixture
def evaluate(tmp_path, cli):
    def write_and_evaluate(images, *flags):
        for name, pair in images.items():
            for directory, labels in zip(("truth", "pred"), pair, strict=True):
                (tmp_path / directory).mkdir(exist_ok=True)
                tifffile.imwrite(tmp_path / directory / f"{name}_label.tiff", labels, compression="zlib")
        return json.loads(cli("evaluate", "--truth", tmp_path / "truth", "--pred", tmp_path / "pred", "--json", *flags))

    return write_and_evaluate


def test_scores_match_manual_computation_and_report_is_escaped(evaluate, tmp_path):
    truth, predicted = np.zeros((2, 40, 40), np.uint8)
    truth[5:15, 5:15], truth[1:5, 30:35] = 1, 2
    predicted[5:15, 5:13], predicted[30:34, 30:35], predicted[20:24, 5:10] = 7, 8, 9
    images = {"<b>a.1": (truth, predicted), "empty": (truth * 0, truth * 0)}
    result = evaluate(images, "--html", tmp_path / "report.html")
    first = result["per_image"][0]
    assert [
        first[key] for key in ("precision", "recall", "f1", "mean_f1", "panoptic_quality", "foreground_iou")
    ] == pytest.approx([1 / 3, 0.5, 0.4, 0.28, 0.32, 0.5])
    assert (result["images"], result["f1"], result["pooled"]["f1"]) == (2, 0.7, 0.4)
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;a.1" in page and "<b>a.1" not in page and page.count("data:image/png") == 2 and "http" not in page
    assert [row["f1"] for row in evaluate({}, "--neurips")["per_image"]] == [0.5, 0]


def test_neurips_convention_scores_large_images_in_tiles(evaluate):
    truth = np.zeros((5000, 5000), np.uint8)
    truth[50:60, 50:60], truth[1995:2005, 50:60] = 1, 2
    assert evaluate({"a": (truth, truth * (truth == 1))}, "--neurips")["f1"] == 1
    assert evaluate({})["f1"] == pytest.approx(2 / 3)


def test_a_missing_prediction_is_an_error(evaluate, tmp_path, cli):
    evaluate(dict.fromkeys("ab", np.zeros((2, 8, 8), np.uint8)))
    (tmp_path / "pred/b_label.tiff").unlink()
    assert "b_label.tiff has no prediction" in cli(
        "evaluate", "--truth", tmp_path / "truth", "--pred", tmp_path / "pred", status=2
    )


def run_evaluate(cli, truth, predicted, *flags):
    return json.loads(cli("evaluate", "--truth", truth, "--pred", predicted, "--json", *flags))


def test_few_true_images_are_scored_among_many_predictions(evaluate, tmp_path):
    labels = np.arange(64, dtype=np.uint8).reshape(8, 8)
    evaluate({"a": (labels, labels * (labels < 61)), "b": (labels, labels * 0), "c": (labels * (labels < 63), labels)})
    (tmp_path / "truth/b_label.tiff").unlink()
    result = evaluate({})
    assert [(row["name"], row["count_error"]) for row in result["per_image"]] == [("a", -3), ("c", 1)]
    assert (result["unscored_predictions"], result["mean_absolute_count_error"]) == (1, 2)


@pytest.mark.parametrize("with_image", [True, False])
@pytest.mark.parametrize("name", ["a_rois.zip", "a.geojson"])
def test_ground_truth_may_be_contours(cli, tmp_path, name, with_image):
    truth, predicted, labels = tmp_path / "truth", tmp_path / "pred", np.zeros((30, 40), np.uint8)
    labels[5:15, 10:30] = 1
    for directory in (truth, predicted):
        directory.mkdir()
    for other in "ab":
        tifffile.imwrite(predicted / f"{other}_label.tiff", labels)
    if with_image:
        tifffile.imwrite(truth / "a.tif", 200 - labels)
    ring = [[10, 5], [30, 5], [30, 15], [10, 15], [10, 5]]
    if name.endswith(".zip"):
        roifile.roiwrite(truth / name, [roifile.ImagejRoi.frompoints(ring)])
    else:
        shape = {"type": "Feature", "properties": {}, "geometry": {"type": "Polygon", "coordinates": [ring]}}
        (truth / name).write_text(json.dumps({"type": "FeatureCollection", "features": [shape]}))
    result = run_evaluate(cli, truth, predicted, "--html", tmp_path / "report.html")
    assert (result["images"], result["mean_f1"]) == (1, 1)


@pytest.mark.parametrize("suffix", [".tif", ".npy"])
def test_volumes_are_matched_in_3d(cli, tmp_path, suffix):
    truth = make_spheres((20, 30, 50), [(10, 15, 12), (10, 15, 36)], 8)
    predicted = np.where(truth == 2, 2 + np.arange(20)[:, None, None] // 4, truth).astype(np.uint16)
    tifffile.imwrite(tmp_path / "a_label.tiff", predicted, imagej=True, metadata={"axes": "ZYX"})
    (np.save if suffix == ".npy" else tifffile.imwrite)(tmp_path / f"truth{suffix}", truth)
    pair = tmp_path / f"truth{suffix}", tmp_path / "a_label.tiff"
    pooled = run_evaluate(cli, *pair, "--html", tmp_path / "report.html")["pooled"]
    assert [pooled[key] for key in ("true_count", "predicted_count", "hits", "splits")] == [2, 6, 1, 1]
    assert run_evaluate(cli, *pair, "--set", "stack=10", "--set", "axes=ZYX")["mean_f1"] == 1


def test_a_projection_is_not_scored_against_a_volume(cli, tmp_path):
    truth = make_spheres((20, 30, 50), [(10, 15, 12)], 8)
    tifffile.imwrite(tmp_path / "a.tif", truth, imagej=True, metadata={"axes": "ZYX"})
    tifffile.imwrite(tmp_path / "b.tif", truth.max(0))
    assert "--z stitch" in cli("evaluate", "--truth", tmp_path / "a.tif", "--pred", tmp_path / "b.tif", status=2)


def test_report_names_the_model_and_overwrites_only_a_previous_report(cli, tmp_path):
    cpn.Predictor(FIXTURES_89B3B2C / "model.pt").run(FIXTURES_89B3B2C / "inputs/val/images", tmp_path / "out")
    command = [
        "evaluate",
        "--truth",
        FIXTURES_89B3B2C / "inputs/val",
        "--pred",
        tmp_path / "out",
        "--html",
        tmp_path / "r.html",
    ]
    for _ in range(2):
        assert "model.pt" in cli(*command)
    assert "model.pt" in (tmp_path / "r.html").read_text()
    (tmp_path / "r.html").write_text("my notes")
    assert "--overwrite" in cli(*command, status=2)
    assert (tmp_path / "r.html").read_text() == "my notes"
    cli(*command, "--overwrite")
    assert "Evaluation of 2 images" in (tmp_path / "r.html").read_text()


def test_report_shows_original_colours(evaluate, tmp_path):
    labels = np.zeros((40, 40), np.uint8)
    labels[5:15, 5:15] = 1
    (tmp_path / "images").mkdir()
    stained = np.where(labels[..., None], (90, 40, 140), (240, 200, 220)).astype(np.uint8)
    tifffile.imwrite(tmp_path / "images/a.tif", stained, photometric="rgb")
    evaluate({"a": (labels, labels)}, "--images", tmp_path / "images", "--html", tmp_path / "report.html")
    data = base64.b64decode(re.search(r'base64,([^"]+)', (tmp_path / "report.html").read_text())[1])
    assert cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)[-1, -1, ::-1].tolist() == [240, 200, 220]


def test_unrelated_archive_does_not_affect_label_discovery(evaluate, tmp_path):
    labels = np.arange(64, dtype=np.uint8).reshape(8, 8)
    evaluate({"a": (labels, labels)})
    (tmp_path / "truth/a_label.tiff").rename(tmp_path / "truth/a.tif")
    (tmp_path / "truth/download.zip").write_bytes(b"PK")
    assert evaluate({})["f1"] == 1


def test_missing_directory_is_reported(cli, tmp_path):
    assert "no labels found" in cli("evaluate", "--truth", tmp_path / "no/labels", "--pred", tmp_path, status=2)


def test_function_result_matches_cli_output_and_declared_types(evaluate, tmp_path):
    labels = np.arange(64, dtype=np.uint8).reshape(8, 8)
    printed = evaluate({"a": (labels, labels * (labels < 61))})
    result = cpn.evaluate(str(tmp_path / "truth"), tmp_path / "pred", html=tmp_path / "r.html")
    assert json.loads(json.dumps(result)) == printed and (tmp_path / "r.html").exists()
    assert set(result) == set(Evaluation.__annotations__)
    assert set(result["per_image"][0]) == set(ImageScores.__annotations__)
    with pytest.raises(cpn.InputError, match="stack"):
        cpn.evaluate(tmp_path / "truth", tmp_path / "pred", stack="median")
