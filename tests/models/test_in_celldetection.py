"""cpn's model files, loaded and run by celldetection."""

import numpy as np
import torch

import cpn
from cpn.data.synthetic import synthetic_cells
from cpn.models.celldetection_import import cd


def test_best_pt_gives_the_same_contours_in_celldetection(trained):
    from cpn.io.images.stack import wrap_image_array
    from cpn.transforms.normalisation import NormalisedPlane

    image = synthetic_cells(99, 128)[0]
    predictor = cpn.Predictor(trained)
    prediction = predictor(image)
    pixels = NormalisedPlane.from_image(wrap_image_array(image), "cstm", None, 1).read()
    with torch.no_grad():
        expected = cd.load_model(str(trained / "best.pt")).eval()(torch.from_numpy(pixels).permute(2, 0, 1)[None])
    assert len(prediction.contours) > 8
    for actual, name in ((prediction.scores, "scores"), (prediction.uncertainty, "box_uncertainties")):
        np.testing.assert_allclose(actual, expected[name][0], atol=1e-4)
    # A point may round the other way.
    assert (abs(prediction.contours - expected["contours"][0].numpy()) < 1e-3).mean() > 0.995
    assert predictor.segmenter.models[0].detector.network.core.fourier_head.block[1].momentum == 0.2
