import runpy
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.optimize import linear_sum_assignment

from cpn.evaluation.metrics import IOU_THRESHOLDS, MatchStatistics, summarise_scores
from cpn.ops import overlaps
from cpn.ops.overlaps import count_overlaps
from cpn.utils.errors import InputError

layered = arrays(np.int64, (3, 4, 2), elements=st.sampled_from([0, 1, 2, 2**40]))


@given(layered, layered)
def test_matching_is_optimal_across_windows_and_layers(truth, predicted):
    a, b = (
        [layer == i for layer in np.moveaxis(side, 2, 0) for i in np.unique(layer) if i] for side in (truth, predicted)
    )
    ious = np.array([[(p & q).sum() / (p | q).sum() for q in b] for p in a]).reshape(len(a), len(b))
    expected = [(ious >= t)[linear_sum_assignment(ious >= t, maximize=True)].sum() for t in IOU_THRESHOLDS]
    score = MatchStatistics.from_overlaps(count_overlaps([(truth[:1], predicted[:1]), (truth[1:], predicted[1:])]))
    assert (score.true_count, score.predicted_count, score.hits.tolist()) == (len(a), len(b), expected)


def test_predictions_in_ignored_regions_are_excluded():
    truth, predicted = np.array([[1, 1, -1, -1, -1, 0]]), np.array([[5, 5, 5, 6, 6, 6]])
    score = MatchStatistics.from_overlaps(count_overlaps([(truth, predicted)]))
    assert (score.predicted_count, score.hits[-1]) == (1, 1)


def test_errors_are_categorized():
    categorize_errors = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/accuracy.py"))["categorize_errors"]
    truth, predicted = np.zeros((2, 20, 200), int)
    for label_id, left in enumerate(range(0, 120, 20), 1):
        truth[:10, left : left + 10] = label_id
    truth[:2, 130:132] = 7
    predicted[:10, :10], predicted[:10, 20:50], predicted[:5, 60:70], predicted[5:10, 60:70] = 1, 2, 3, 4
    predicted[:7, 80:90], predicted[:10, 150:160] = 5, 6
    expected = {"tiny": 1, "merged": 2, "split": 1, "missed": 1, "outline": 1, "false": 1}
    assert categorize_errors(count_overlaps([(truth, predicted)])) == expected
    score = MatchStatistics.from_overlaps(count_overlaps([(truth, predicted)]))
    assert (score.splits, score.merges) == (1, 1)


def test_matched_nested_objects_do_not_count_as_a_merge():
    labels = np.zeros((10, 10, 2), int)
    labels[..., 0], labels[2:4, 2:4, 1] = 1, 2
    score = MatchStatistics.from_overlaps(count_overlaps([(labels, labels)]))
    assert (score.splits, score.merges) == (0, 0)


def test_msa_is_the_mean_of_hits_over_hits_and_errors():
    truth, predicted = np.array([[1] * 10 + [2] * 5 + [0] * 5]), np.array([[1] * 8 + [0] * 7 + [2, 2, 3, 3, 0]])
    assert summarise_scores([MatchStatistics.from_overlaps(count_overlaps([(truth, predicted)]))])[
        "msa"
    ] == pytest.approx(0.7 * 1 / 4)


def test_memory_does_not_grow_with_the_square_of_the_layers(monkeypatch):
    labels = np.zeros((128, 128, 60), np.uint8)
    for layer, (y, x) in enumerate(np.random.default_rng(0).integers(0, 90, (60, 2))):
        labels[y : y + 38, x : x + 38, layer] = 1
    tracemalloc.start()
    score = MatchStatistics.from_overlaps(count_overlaps([(labels, labels)]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert score.hits[-1] == 60
    assert peak < 20 * labels.nbytes
    monkeypatch.setattr(overlaps, "MAX_PAIRS", 1000)
    with pytest.raises(InputError, match="fewer layers"):
        count_overlaps([(labels, labels)])
