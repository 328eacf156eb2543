"""The weights that ship as built-in models."""

from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pytest
import tifffile
from segmentation_helpers import IMAGE, LABELS, compute_f1

import cpn
from cpn.data.simulation.scenes import simulate_cells
from cpn.models import model_file
from cpn.models.architecture import make_architecture
from cpn.models.build import build_network
from cpn.models.celldetection_import import cd
from cpn.models.locate import BUILT_IN_MODELS, resolve_model_path
from cpn.ops.windows import Window
from cpn.prediction.detectors.interface import ProposalQuery
from cpn.prediction.detectors.loading import load_model

NEWER_MODELS = [name for name in BUILT_IN_MODELS if name != "nuclei"]


@cache
def get_predictor(name):
    return cpn.Predictor(name, device="cpu")


@pytest.mark.parametrize("name", BUILT_IN_MODELS)
def test_the_exported_file_is_the_same_model_and_each_stays_under_5_mb(name):
    original, exported = cpn.Predictor(resolve_model_path(name), device="cpu"), get_predictor(name)
    assert type(original.segmenter.models[0].detector) is not type(exported.segmenter.models[0].detector)
    assert original.segmenter.metadata == exported.segmenter.metadata
    assert compute_f1(original(IMAGE).labels, exported(IMAGE).labels, 8) >= 0.98
    assert max(resolve_model_path(name, exported=is_exported).stat().st_size for is_exported in (False, True)) < 5e6


@pytest.mark.parametrize("name", NEWER_MODELS)
def test_the_shipped_schedule_builds_the_shipped_network_which_celldetection_opens(name):
    stored, config = model_file.load_model_file(resolve_model_path(name)), cpn.Schedule.load(f"{name}.json")[0]
    network = build_network(make_architecture(config))[1]
    assert replace(network, kwargs=network.kwargs | {"nms_thresh": 0.5}) == stored.architecture
    assert stored.metadata.credits
    assert (stored.metadata.diameter, stored.metadata.data_norm_method) == (config.diameter, "centred")
    assert isinstance(cd.load_model(str(resolve_model_path(name))), cd.models.CPN)


@pytest.mark.parametrize("zoom", [0.6, 1, 3, 6])
@pytest.mark.parametrize("name", BUILT_IN_MODELS)
def test_cells_are_detected_at_any_magnification(name, zoom):
    image = cv2.resize(IMAGE[:200, :200], None, fx=zoom, fy=zoom)
    truth = cv2.resize(LABELS[:200, :200], None, fx=zoom, fy=zoom, interpolation=cv2.INTER_NEAREST_EXACT)
    assert compute_f1(truth, get_predictor(name)(image).labels) > 0.85


@pytest.mark.parametrize("name", NEWER_MODELS)
def test_an_image_of_noise_has_no_objects(name):
    noise = np.random.default_rng(0).normal(500, 20, (300, 400)).astype(np.uint16)
    assert not get_predictor(name)(noise).labels.any()


def test_nuclear_channel_improves_cell_separation():
    scenes = (simulate_cells(np.random.default_rng([9, seed]), (128, 128), 26) for seed in range(36))
    paired = [(image, labels) for image, labels in scenes if image.shape[2] == 2]
    two_channel_f1 = [
        compute_f1(labels, get_predictor("cells")(image, channels=[0, 1], scale=1).labels) for image, labels in paired
    ]
    one_channel_f1 = [
        compute_f1(labels, get_predictor("cells")(image[..., 0], scale=1).labels) for image, labels in paired
    ]
    assert np.mean(two_channel_f1) > max(0.7, np.mean(one_channel_f1) + 0.05)


@pytest.mark.parametrize("name", NEWER_MODELS)
def test_scale_from_one_large_object_causes_a_warning(name):
    image = cv2.GaussianBlur(cv2.circle(np.full((400, 400), 20, np.uint8), (200, 200), 70, 150, -1), (0, 0), 3)
    image += np.random.default_rng(0).integers(0, 12, image.shape, np.uint8)
    assert any("one or two large objects" in warning for warning in get_predictor(name)(image).warnings)
    assert not any("scale unclear" in warning for warning in get_predictor(name)(IMAGE).warnings)


def test_cell_and_nucleus_models_cannot_form_an_ensemble():
    with pytest.raises(cpn.InputError, match="segment cells and nuclei"):
        cpn.Predictor(["cells", "nuclei2"], device="cpu")


def test_empty_cell_channel_causes_a_warning():
    noise = np.random.default_rng(0).normal(100, 5, IMAGE.shape[:2])
    prediction = get_predictor("cells")(np.dstack([noise, IMAGE]), axes="YXC", channel_names=["Actin", "DAPI"])
    assert any(warning.startswith("channel empty") for warning in prediction.warnings)


def test_directory_with_results_of_two_models_causes_a_warning(tmp_path, caplog):
    files = [tmp_path / "a.tif", tmp_path / "b.tif"]
    for file in files:
        tifffile.imwrite(file, IMAGE)
    get_predictor("cells").run(files, tmp_path / "out")
    assert "different models" not in caplog.text
    get_predictor("nuclei2").run(files[:1], tmp_path / "out")
    assert "different models" in caplog.text


@pytest.mark.parametrize("exported", [False, True])
def test_grey_input_gives_the_output_of_three_identical_channels(exported):
    model = load_model(resolve_model_path("nuclei2", exported=exported))
    tiles = np.random.default_rng(0).random((1, 64, 96, 1), np.float32)
    queries = [ProposalQuery(Window(0, 0, 64, 96), 1.0)]
    (grey,), (colour,) = (model.detector(pixels, queries) for pixels in (tiles, tiles.repeat(3, 3)))
    assert model.accepts_grey
    np.testing.assert_allclose(grey.foreground, colour.foreground, atol=0.02)
