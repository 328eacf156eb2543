"""A small image is segmented by the pass that estimates its scale."""

from unittest import mock

import numpy as np
import pytest
from segmentation_helpers import make_grid_labels, render_nuclei

import cpn
from cpn.prediction.detectors.onnx_detector import OnnxDetector


@pytest.fixture(scope="module")
def predictor():
    return cpn.Predictor("nuclei2", "cpu")


@pytest.mark.parametrize("options", [{}, {"score_thresh": 0.2}, {"score_thresh": 0.7}, {"region": (0, 0, 150, 200)}])
def test_one_pass_gives_the_labels_of_a_fixed_scale(predictor, options):
    image = render_nuclei(make_grid_labels(7, 48, 13))
    with mock.patch.object(OnnxDetector, "_detect", autospec=True, side_effect=OnnxDetector._detect) as detect:
        prediction = predictor(image, **options)
    assert detect.call_count == 1 and prediction.choices["scale_from"] == "image" and prediction.labels.any()
    np.testing.assert_array_equal(prediction.labels, predictor(image, scale=1, **options).labels)


def test_nuclei_of_cells_are_detected_in_one_pass():
    predictor = cpn.Predictor("cells2", "cpu", channel_names=["Actin", "DAPI"])
    image = np.dstack([render_nuclei(make_grid_labels(5, 64, radius)) for radius in (28, 13)])
    with mock.patch.object(OnnxDetector, "_detect", autospec=True, side_effect=OnnxDetector._detect) as detect:
        prediction = predictor(image)
    nuclear_detector = predictor.segmenter.get_nucleus_model().detector
    assert sum(call.args[0] is nuclear_detector for call in detect.call_args_list) == 1
    assert len(prediction.scores) == 25 and prediction.choices["nuclear_scale"] == 1
    expected = predictor(image, nuclear_diameter=predictor.segmenter.get_nucleus_model().metadata.diameter)
    np.testing.assert_array_equal(prediction.labels, expected.labels)
    np.testing.assert_array_equal(prediction.nuclei, expected.nuclei)
