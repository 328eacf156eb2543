"""Prediction applies the scale stored in the model file."""

import pytest
import torch

import cpn
from cpn.data.synthetic import synthetic_cells
from cpn.evaluation.metrics import MatchStatistics, summarise_scores
from cpn.ops.overlaps import count_overlaps
from cpn.utils.errors import InputError


def test_prediction_applies_the_stored_rescaling(trained, tmp_path):
    content = torch.load(trained / "best.pt")
    content["cpn"]["preparation"]["rescale"] = 1 / 3
    torch.save(content, path := tmp_path / "model.pt")
    image, labels = (part.repeat(3, 0).repeat(3, 1) for part in synthetic_cells(900, 96)[:2])
    f1 = [
        summarise_scores(
            [MatchStatistics.from_overlaps(count_overlaps([(labels, cpn.Predictor(path, scale=scale)(image).labels)]))]
        )["f1"]
        for scale in (1, 3)
    ]
    assert f1[0] > 0.8 > f1[1]
    with pytest.raises(InputError, match="rescale"):
        cpn.Predictor([path, trained])
