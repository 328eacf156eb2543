"""The size head: its loss, and the predictions of the built-in one."""

import cv2
import numpy as np
import pytest
import torch
from segmentation_helpers import IMAGE, LABELS

import cpn
from cpn.data.records import measure_object_sizes
from cpn.io.images.stack import open_image
from cpn.models.losses import compute_size_losses
from cpn.ops.diameters import SIZE_BINS
from cpn.prediction.detectors.loading import load_model
from cpn.prediction.inference import detect_in_array
from cpn.transforms.normalisation import NormalisedPlane


def test_loss_is_minimal_at_the_diameter_and_masks_ignored_cells():
    occupied = torch.tensor([[[1, 0, -1]]]).repeat_interleave(4, 1).repeat_interleave(4, 2)
    logits = torch.zeros(1, 1 + len(SIZE_BINS), 1, 3)
    logits[0, 1 + 4, 0, 0] = logits[0, 0, 0, 1] = 30
    losses, mask = compute_size_losses(logits, occupied, torch.tensor([SIZE_BINS[4]]))
    assert mask.tolist() == [[[True, True, False]]] and losses.max() < 1e-4
    between = compute_size_losses(logits, occupied, torch.tensor([(SIZE_BINS[4] * SIZE_BINS[5]) ** 0.5]))[0]
    assert between[0, 0, 0] == pytest.approx(15, abs=0.01)


def test_a_size_head_needs_a_diameter():
    with pytest.raises(ValueError, match="size_head"):
        cpn.Config(size_head=True)


@pytest.mark.parametrize("zoom", [0.7, 1.5, 3])
def test_built_in_size_head_predicts_the_diameter_from_one_view(zoom):
    pixels = NormalisedPlane.from_image(
        open_image(cv2.resize(IMAGE, None, fx=zoom, fy=zoom)), "centred", None, 1
    ).read()
    (detection,) = detect_in_array(load_model("cells"), pixels[:256, :256], 1.0)[1]
    votes = detection.sizes[1:].sum((1, 2))
    predicted_diameter = np.exp(votes @ np.log(SIZE_BINS) / votes.sum())
    assert predicted_diameter == pytest.approx(zoom * measure_object_sizes(LABELS[..., None]).diameter, rel=0.35)
