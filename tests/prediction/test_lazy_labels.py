import gc
import pickle

import numpy as np
import pytest

import cpn
from cpn.data.synthetic import synthetic_cells

IMAGE = synthetic_cells(0, 96)[0]


@pytest.mark.parametrize(("image", "options"), [(IMAGE, {}), (np.stack([IMAGE] * 2), {"axes": "TYX", "t": "track"})])
def test_lazy_labels_equal_eager_labels_and_outlive_their_prediction(image, options):
    predictor = cpn.Predictor("nuclei", scale=1, **options)
    expected, prediction = predictor(image).labels, predictor(image, lazy=True)
    assert np.array_equal(pickle.loads(pickle.dumps(prediction)).labels, expected)
    labels = prediction.labels
    del prediction
    gc.collect()
    assert not isinstance(labels, np.ndarray)
    assert expected[..., 10:70, 30:].max() > 1
    assert np.array_equal(labels[..., 10:70, 30:], expected[..., 10:70, 30:])
