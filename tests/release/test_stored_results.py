"""Models and results written by a release still open, and its commands reproduce its results."""

import json
import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest
import released
import tifffile
from helpers import read_csv_rows
from released import COMMITS, find_commits_with, get_fixture_directory, read_json

import cpn

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("release_directory")]
#: For each commit, the command that wrote each result directory, without its `-o`.
JOBS = {commit: read_json(released.RELEASE_DIRECTORY / commit / "jobs.json") for commit in COMMITS}
#: Rounding in the 8-bit model differs too much between processors for a comparison by pixel.
REPRODUCIBLE_JOBS = [(commit, job) for commit in COMMITS for job in JOBS[commit] if job != "int8"]
#: The result directories of built-in models are stored without their output records.
REPEATABLE_JOBS = [(commit, job) for commit, job in REPRODUCIBLE_JOBS if not job.startswith("built_in")]
#: The scales that a release estimated. images.csv rounds them, which suffices to change the output of an 8-bit model.
ESTIMATED_SCALES = {("7fa2676", "built_in"): 1.4891587584757668, ("7fa2676", "built_in_cells"): 1.8216981269748833}


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def evaluate_labels(cli, truth, prediction):
    return json.loads(cli("evaluate", "--truth", truth, "--pred", prediction, "--json"))


def assert_same_labels(actual, expected):
    """Assert equal label images, up to the few pixels that rounding on another processor may change."""
    assert actual.shape == expected.shape
    assert actual.max() == expected.max() > 0
    assert (actual != expected).sum() <= 0.01 * (expected > 0).sum()


def assert_same_table(actual_rows, expected_rows, ignored_columns=()):
    """Assert that the released columns come first, and that their values are equal within rounding."""
    assert list(actual_rows[0])[: len(expected_rows[0])] == list(expected_rows[0])
    assert len(actual_rows) == len(expected_rows)
    for column in expected_rows[0].keys() - {
        "image",
        "source",
        "labels",
        *ignored_columns,
    }:  # the first three are paths
        actual, expected = ([row[column] for row in rows] for rows in (actual_rows, expected_rows))
        try:
            actual, expected = (np.array([float(cell or 0) for cell in cells]) for cells in (actual, expected))
        except ValueError:
            assert actual == expected, column
            continue
        assert np.allclose(actual, expected, rtol=0.05, atol=0.1), column
        assert np.median(abs(actual - expected)) <= 1e-4 * abs(expected).max(), column


def assert_same_datasets(actual_path, expected_path):
    with h5py.File(actual_path) as actual, h5py.File(expected_path) as expected:
        for name, dataset in expected.items():
            assert (actual[name].shape, actual[name].dtype) == (dataset.shape, dataset.dtype), name
            assert np.isclose(actual[name], dataset, atol=0.02, equal_nan=True).mean() > 0.9, name


def assert_same_results(directory, expected_directory, ignored_columns=()):
    assert {path.name for path in expected_directory.iterdir()} <= {path.name for path in directory.iterdir()}
    for expected_path in expected_directory.rglob("*"):
        relative_path = expected_path.relative_to(expected_directory)
        path = directory / relative_path
        if ".cpn" in relative_path.parts:
            continue
        if path.suffix in (".tif", ".tiff"):
            assert_same_labels(tifffile.imread(path), tifffile.imread(expected_path))
        elif path.suffix == ".csv":
            assert_same_table(read_csv_rows(path), read_csv_rows(expected_path), ignored_columns)
        elif path.suffix == ".txt":
            assert path.read_text() == expected_path.read_text()
        elif path.suffix == ".h5":
            assert_same_datasets(path, expected_path)
        elif path.suffix == ".geojson" or path.name == "provenance.json":
            actual, expected = (released.list_key_paths(read_json(file)) for file in (path, expected_path))
            assert {key for key in expected if ".versions." not in key and ".settings." not in key} <= set(actual)


@pytest.mark.parametrize(("commit", "job"), REPRODUCIBLE_JOBS)
def test_job_reproduces_stored_results(cli, commit, job):
    arguments, stored_directory = JOBS[commit][job].split(), get_fixture_directory(commit) / job
    if (commit, job) in ESTIMATED_SCALES:
        # The scale estimate may change between releases. It must find the same objects, and the stored scale must
        # reproduce their contours.
        cli(*arguments, "-o", "estimated")
        assert evaluate_labels(cli, stored_directory / "field_label.tiff", "estimated/field_label.tiff")["f1"] > 0.95
        arguments += ["--scale", repr(ESTIMATED_SCALES[commit, job])]
    cli(*arguments, "-o", "new")
    assert_same_results(Path("new"), stored_directory, ["scale_from"] if (commit, job) in ESTIMATED_SCALES else [])


@pytest.mark.parametrize(("commit", "job"), REPEATABLE_JOBS)
def test_stored_result_directory_accepts_the_same_job(cli, commit, job):
    cli(*JOBS[commit][job].split(), "-o", job)
    assert_same_results(Path(job), get_fixture_directory(commit) / job)


@pytest.mark.parametrize("commit", ["7fa2676"])
def test_rerun_recomputes_stored_results_once(commit):
    predictor = cpn.Predictor("model.onnx")
    assert predictor.run("images", "exported", "tiff,csv").done
    assert not predictor.run("images", "exported", "tiff,csv").done


@pytest.mark.parametrize("commit", ["7fa2676"])
def test_rerun_does_not_replace_an_edited_stored_result(cli, commit):
    table_path = Path("exported/field_cells.csv")
    table_path.write_text("".join(table_path.read_text().splitlines(True)[:-1]))
    stored_files = {path: data for path, data in read_files("exported").items() if path.name != "lock"}
    assert "field_cells.csv was changed" in cli(*JOBS[commit]["exported"].split(), "-o", "exported", status=2)
    assert stored_files.items() <= read_files("exported").items()


@pytest.mark.parametrize("commit", ["7fa2676"])
def test_adding_an_image_to_stored_results_warns_about_mixed_versions(commit, caplog):
    cpn.Predictor("model.onnx").run("plate/A01_dna.tif", "exported", "tiff,csv")
    assert "versions of cpn" in caplog.text


@pytest.mark.parametrize("commit", COMMITS)
def test_stored_result_directory_accepts_another_model(commit):
    summary = cpn.Predictor("run").run("images", "results")
    assert not summary.failed
    assert "best.pt" in Path("results/provenance.json").read_text()


@pytest.mark.parametrize("commit", find_commits_with("int8"))
def test_8_bit_model_detects_the_stored_objects(cli, commit):
    cli(*JOBS[commit]["int8"].split(), "-o", "new")
    assert evaluate_labels(cli, "int8", "new")["f1"] > 0.9


@pytest.mark.parametrize("commit", find_commits_with("exported"))
def test_adding_an_image_preserves_stored_rows(cli, commit):
    stored_rows = read_csv_rows("exported/cells.csv")
    cli(*JOBS[commit]["exported"].replace("images", "plate/A01_dna.tif").split(), "-o", "exported")
    rows = read_csv_rows("exported/cells.csv")
    field_rows = [{column: row[column] for column in stored_rows[0]} for row in rows if row["image"] == "field"]
    assert field_rows == stored_rows
    assert len(rows) > len(stored_rows) and len(read_csv_rows("exported/images.csv")) == 2


@pytest.mark.parametrize("commit", find_commits_with("exported"))
def test_result_modified_by_the_user_is_not_overwritten(cli, commit):
    Path("exported/field_cells.csv").write_text("my notes\n")
    assert "field_cells.csv" in cli(*JOBS[commit]["exported"].split(), "--min-area", 90, "-o", "exported", status=2)
    assert Path("exported/field_cells.csv").read_text() == "my notes\n"


@pytest.mark.parametrize("commit", COMMITS)
def test_options_reproduce_stored_labels(commit):
    predictor = cpn.Predictor("model.pt")
    for name, options in released.VARIANTS.items():
        assert_same_labels(predictor("images/field.tif", **options).labels, tifffile.imread(f"variants/{name}.tif"))


@pytest.mark.parametrize("name", ["field_contours.h5", "field_label.ome.zarr", "field.geojson", "field_rois.zip"])
@pytest.mark.parametrize("commit", COMMITS)
def test_result_formats_contain_the_same_labels(cli, commit, name):
    assert evaluate_labels(cli, "results/field_label.tiff", f"results/{name}")["mean_f1"] == 1


@pytest.mark.parametrize("commit", COMMITS)
def test_prepared_files_contain_their_labels_and_can_be_prepared_again(cli, commit):
    assert evaluate_labels(cli, "inputs/val", "prepared")["mean_f1"] == 1
    cli("prepare", "folder", "inputs/val", "prepared", "-w", 0)
    assert evaluate_labels(cli, "inputs/val", "prepared")["mean_f1"] == 1


@pytest.mark.parametrize("commit", find_commits_with("prepared/.cpn"))
def test_prepared_files_with_records_are_not_rewritten(cli, commit):
    cli("prepare", "folder", "inputs/val", "prepared", "-w", 0)
    assert {path.stat().st_mtime for path in Path("prepared").glob("*.h5")} == {released.RECORDED_MTIME}


@pytest.mark.parametrize("commit", find_commits_with("corrections"))
def test_suggest_preserves_stored_suggestions(cli, commit):
    stored_files = {path: data for path, data in read_files("corrections").items() if ".cpn" not in path.parts}
    cli("suggest", "-m", "model.onnx", "-i", "inputs/val/images", "-o", "corrections", "-n", 2)
    assert stored_files.items() <= read_files("corrections").items()
    assert sorted(path.name for path in Path("corrections").glob("*.tif")) == ["im10.tif", "im11.tif"]


@pytest.mark.parametrize("commit", find_commits_with("prediction.pickle"))
def test_pickled_prediction_loads_and_saved_file_can_be_replaced(commit):
    stored = pickle.loads(Path("prediction.pickle").read_bytes())
    prediction = cpn.Predictor("model.onnx")("plate/A01_dna.tif")
    assert_same_labels(prediction.labels, stored.labels)
    assert np.allclose(prediction.contours, stored.contours, atol=0.1)
    assert stored.table.keys() <= prediction.table.keys()
    assert all(hasattr(stored, name) for name in released.DOCUMENTED_CLASSES["cpn.Prediction"])
    assert prediction.save("saved.geojson") == Path("saved.geojson")


@pytest.mark.parametrize("commit", find_commits_with("predictor.pickle"))
def test_pickled_predictor_loads_with_its_options(commit):
    predictor = pickle.loads(Path("predictor.pickle").read_bytes())
    assert_same_labels(predictor("images/field.tif").labels, tifffile.imread("variants/limits.tif"))


@pytest.mark.parametrize("commit", find_commits_with("grid.json"))
def test_saved_schedule_loads(commit):
    config = cpn.Schedule.load("grid.json")[1]
    assert (list(config.crop_size), config.epochs, config.lr) == ([64, 64], 2, 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("commit", find_commits_with("model.onnx"))
def test_exported_model_can_be_exported_again(cli, commit):
    cli("export", "-m", "model.pt", "-o", "model.onnx")
    labels = cpn.Predictor("model.onnx")("images/field.tif").labels
    assert_same_labels(labels, tifffile.imread("exported/field_label.tiff"))
