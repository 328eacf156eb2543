"""Calling a `Predictor` from Python."""

import errno
import io
import pickle
import resource
import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest
import tifffile
from helpers import read_csv_rows
from PIL import Image
from result_helpers import MODEL, read_files

import cpn
from cpn.data.synthetic import synthetic_cells
from cpn.measurement.writers import FORMATS
from cpn.models import model_file

FIRST, SECOND = (synthetic_cells(seed, 96)[0] for seed in (0, 1))


def test_list_of_images_returns_a_list(predictor, images):
    predictions = predictor([FIRST, images / "b.tif"])
    assert [prediction.labels.tolist() for prediction in predictions] == [
        predictor(image).labels.tolist() for image in (FIRST, SECOND)
    ]
    assert predictor([]) == [] and len(predictor((FIRST,))) == 1
    assert predictor(FIRST.tolist()).labels.shape == FIRST.shape


@pytest.mark.parametrize("value", [None, [[1, 2], [3]], np.zeros((0, 0)), [np.zeros(3)], "."])
def test_invalid_image_raises_input_error(predictor, value):
    with pytest.raises(cpn.InputError, match=r"Pass a (path|list)|Specify a file"):
        predictor(value)


def test_class_names_come_from_the_model(tmp_path, images, out):
    stored = model_file.load_model_file(MODEL)
    metadata = stored.metadata.replace_fields(class_names=["Tumor"])
    model_file.save_model_file(replace(stored, metadata=metadata), tmp_path / "named.pt")
    named = cpn.Predictor(tmp_path / "named.pt")
    named.run(images / "a.tif", out, "csv,geojson")
    named.run(images / "b.tif", out, "csv", z="stitch")
    assert {row["class_name"] for row in read_csv_rows(out / "cells.csv")} == {"Tumor"} == set(named(FIRST).class_names)
    assert '"Tumor"' in (out / "a.geojson").read_text()
    assert all(row["count_Tumor"] == row["count"] for row in read_csv_rows(out / "images.csv"))


def test_more_channels_than_in_training_warn(tmp_path, caplog):
    from cpn.models.build import infer_architecture
    from cpn.models.celldetection_import import cd

    network = cd.models.CpnU22(3, backbone_kwargs={"backbone_kwargs": {"base_channels": 2, "depth": 3}})
    metadata = model_file.load_model_file(MODEL).metadata.replace_fields(trained_channels=1)
    stored = model_file.ModelFile(infer_architecture(network, 3), network.state_dict(), metadata)
    model_file.save_model_file(stored, tmp_path / "wide.pt")
    predictor = cpn.Predictor(tmp_path / "wide.pt", score_thresh=1)
    predictor(FIRST)
    predictor(np.stack([FIRST, SECOND], 2), channels=[1])
    assert "trained on" not in caplog.text
    predictor(np.stack([FIRST, SECOND], 2))
    assert "trained on 1" in caplog.text


def test_a_pattern_joins_the_files_of_a_call(predictor, images):
    (joined,) = predictor(images, pattern=r"(?P<channel>[ab])\.tif", channels="b")
    assert np.array_equal(joined.labels, predictor(SECOND).labels) and "mean_a" in joined.table


def test_call_options_apply_to_one_call_only(predictor):
    default = predictor(FIRST)
    threshold = float(np.median(default.scores))
    strict = predictor(FIRST, score_thresh=threshold)
    assert 0 < len(strict.scores) < len(default.scores)
    assert np.array_equal(strict.labels, cpn.Predictor(MODEL, score_thresh=threshold)(FIRST).labels)
    assert np.array_equal(predictor(FIRST).labels, default.labels)
    with pytest.raises(cpn.InputError, match="score_thresh"):
        predictor(FIRST, score_tresh=0.5)
    with pytest.raises(cpn.InputError, match="when the model is loaded"):
        predictor(FIRST, amp=False)


def test_saved_prediction_equals_the_command_output(predictor, images, out, tmp_path):
    formats = {name: output_format for name, output_format in FORMATS.items() if output_format.required_content is None}
    predictor.run(images / "a.tif", out, list(formats))
    prediction = predictor(images / "a.tif")
    for output_format in formats.values():
        for _ in range(2):
            saved = prediction.save(tmp_path / "saved" / f"a{output_format.suffix}")
        if saved.suffix in (".tiff", ".csv", ".png", ".geojson"):
            assert saved.read_bytes() == (out / saved.name).read_bytes()
    assert len(read_files(tmp_path / "saved/a_label.ome.zarr")) == len(read_files(out / "a_label.ome.zarr"))
    with h5py.File(tmp_path / "saved/a_contours.h5") as file:
        scores = file["score_maps"][()]
        assert np.array_equal(file["contours"], prediction.contours)
    assert (prediction.labels[scores > 0.5] > 0).mean() > 0.9
    assert len(read_csv_rows(out / "a_cells.csv")) == len(prediction.table["id"]) > 0


def test_save_does_not_overwrite_inputs_or_other_results(predictor, images, tmp_path):
    with pytest.raises(cpn.InputError, match="that this command reads"):
        predictor(images / "a.tif").save(images / "a.tif", overwrite=True)
    predictor(FIRST).save(tmp_path / "x.tif")
    predictor(FIRST, min_area=9).save(tmp_path / "x.tif")
    with pytest.raises(cpn.InputError, match="was made from"):
        predictor(SECOND).save(tmp_path / "x.tif")
    predictor(SECOND).save(tmp_path / "x.tif", overwrite=True)
    assert np.array_equal(tifffile.imread(tmp_path / "x.tif"), predictor(SECOND).labels)


def test_a_prediction_shows_in_a_notebook_and_can_be_pickled(predictor):
    prediction = predictor(FIRST)
    assert np.array_equal(Image.open(io.BytesIO(prediction._repr_png_())), prediction.overlay())
    assert np.array_equal(pickle.loads(pickle.dumps(prediction)).labels, prediction.labels)


def test_results_do_not_depend_on_threads(predictor, images, tmp_path, monkeypatch):
    tifffile.imwrite(images / "large.tif", synthetic_cells(3, 160)[0])
    predictor.run(images, tmp_path / "one", "csv")
    monkeypatch.setattr(predictor, "threads", 2)
    monkeypatch.setattr("cpn.prediction.batch.job.LARGE_IMAGE_PIXELS", 100**2)
    assert len(predictor.run(images, tmp_path / "two", "csv").done) == 3
    assert read_csv_rows(tmp_path / "one/cells.csv") == read_csv_rows(tmp_path / "two/cells.csv")


def test_native_celldetection_models_predict(predictor, tmp_path):
    from cpn.models.celldetection_import import cd

    model = cd.load_model(str(MODEL))
    cd.save_fetchable_model(model, str(tmp_path / "stock.pt"), append_hash=False)
    method = predictor.segmenter.metadata.data_norm_method
    for source in (model, tmp_path / "stock.pt"):
        assert np.array_equal(cpn.Predictor(source, data_norm_method=method)(FIRST).labels, predictor(FIRST).labels)


def test_missing_model_is_reported_without_importing_torch(images, tmp_path):
    script = "import sys; from cpn.cli.main import main; assert main() == 2 and 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, "predict", "-m", "missing.pt", "-i", images, "-o", tmp_path / "out"]
    assert "model not found" in subprocess.run(command, check=True, capture_output=True, text=True, timeout=60).stderr


def test_full_disk_keeps_its_errno_while_contours_are_cached(predictor, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.tile(FIRST, (3, 3, *(1,) * (FIRST.ndim - 2))))
    predictor.run(tmp_path / "a.tif", tmp_path / "complete")
    cache_size = (tmp_path / "complete/.cpn/objects/a.contours").stat().st_size
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (cache_size // 2, limits[1]))
    try:
        with pytest.raises(OSError) as error:
            predictor.run(tmp_path / "a.tif", tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.value.errno == errno.EFBIG
