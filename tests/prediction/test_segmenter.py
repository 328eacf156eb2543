import cv2
import numpy as np
import pytest
from PIL import Image
from result_helpers import MODEL
from segmentation_helpers import IMAGE, LABELS, compute_f1

import cpn


@pytest.fixture(scope="module")
def predictor():
    return cpn.Predictor(MODEL)


def test_tiled_results_match_the_untiled(predictor):
    untiled = predictor(IMAGE).labels
    assert compute_f1(LABELS, untiled) > 0.9
    assert compute_f1(untiled, predictor(IMAGE, tile=128, batch=3).labels, 5) >= 0.99


def test_tta_and_ensembles_detect_the_same_cells(predictor):
    image, labels = IMAGE[:160, :130], LABELS[:160, :130]
    assert compute_f1(labels, predictor(image, tta=True).labels, 5) > 0.8
    assert compute_f1(labels, cpn.Predictor([MODEL, MODEL], tile=128)(image).labels, 5) > 0.8


def test_rescaling_keeps_cells_and_their_area(predictor):
    image, truth = IMAGE[:160, :130], LABELS[:160, :130].repeat(3, 0).repeat(3, 1)
    predicted = predictor(cv2.resize(image, None, fx=3, fy=3), scale=1 / 3, tile=128).labels
    assert compute_f1(truth, predicted, 5) > 0.8
    assert np.count_nonzero(predicted) == pytest.approx(9 * np.count_nonzero(predictor(image).labels), rel=0.05)


def test_limits_regions_and_masks(predictor, tmp_path):
    areas = predictor(IMAGE, min_area=150, max_area=250).table["area"]
    assert 150 <= areas.min() < areas.max() <= 250
    Image.fromarray(np.pad(np.ones((10, 15), bool), ((0, 20), (15, 0)))).save(tmp_path / "mask.png")
    by_mask = predictor(IMAGE, tile=128, mask=tmp_path / "mask.png")
    assert np.array_equal(predictor(IMAGE, tile=128, region=[150, 0, 150, 100]).labels, by_mask.labels)
    assert by_mask.table["x"].min() > 148
    assert by_mask.table["y"].max() < 102


def test_objects_larger_than_the_overlap_warn(predictor, caplog):
    predictor(IMAGE, tile=128, overlap=0)
    assert "larger than the tiles' overlap" in caplog.text
