import numpy as np
import pytest
import torch
from result_helpers import MODEL
from segmentation_helpers import IMAGE, compute_f1

import cpn
from cpn.models.celldetection_import import cd


def test_celldetection_networks_predict(tmp_path):
    model = cd.load_model(str(MODEL))
    cd.save_fetchable_model(model, str(tmp_path / "stock.pt"), append_hash=False)
    expected = cpn.Predictor(MODEL)(IMAGE).labels
    for source in (model, tmp_path / "stock.pt"):
        assert np.array_equal(cpn.Predictor(source)(IMAGE).labels, expected)
    assert isinstance(model.core.score_head.block[1], torch.nn.BatchNorm2d)  # the user's network is left alone


@pytest.mark.gpu
def test_gpu_prediction_matches_the_cpu():
    on_cpu, on_gpu = (cpn.Predictor(MODEL, device, tile=128)(IMAGE).labels for device in ("cpu", "0"))
    assert compute_f1(on_cpu, on_gpu, 5) > 0.95
