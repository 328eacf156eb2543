import numpy as np
import pytest
from result_helpers import MODEL

from cpn import Predictor
from cpn.data.synthetic import synthetic_cells
from cpn.io.images.stack import wrap_image_array
from cpn.prediction.segmenter import Segmenter
from cpn.prediction.suggest import ImageAssessment, assess_image, select_candidates


def make_cluster(uncertainty, position, count):
    return [ImageAssessment(uncertainty, np.array([position, 0.01 * index])) for index in range(count)]


def test_selection_is_uncertain_diverse_and_distinct_from_corrected_images():
    candidates = [*make_cluster(0.05, 0, 6), *make_cluster(0.6, 5, 6), *make_cluster(0.4, 10, 6)]
    assert [index // 6 for index in select_candidates(candidates, [], 2)] == [1, 2]
    assert select_candidates(candidates, make_cluster(0, 5, 1), 1)[0] // 6 == 2


def test_common_failure_mode_precedes_an_outlier():
    assert select_candidates([*make_cluster(0.9, 0, 1), *make_cluster(0.5, 9, 8)], [], 1) != [0]


def test_identical_images_are_each_selected_once():
    assert sorted(select_candidates([ImageAssessment(0, np.zeros(2))] * 3, [], 5)) == [0, 1, 2]


@pytest.mark.parametrize("uses_flows", [True, False])
def test_noisy_image_is_more_uncertain_than_a_clean_or_blank_one(uses_flows):
    segmenter, clean = Predictor(MODEL).segmenter, synthetic_cells(3, 160)[0].astype(np.float32)
    (model,) = segmenter.models
    segmenter = Segmenter([model.with_thresholds(model.thresholds._replace(finish=uses_flows))], segmenter.options)
    noisy = clean + np.random.default_rng(0).normal(0, 2 * clean.std(), clean.shape).astype(np.float32)
    uncertainties = [
        assess_image(segmenter, wrap_image_array(pixels)).uncertainty for pixels in (0 * clean, clean, noisy)
    ]
    assert uncertainties[0] == 0 < uncertainties[1] < uncertainties[2] <= 1
