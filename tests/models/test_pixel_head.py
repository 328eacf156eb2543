"""The pixel head: its targets, its loss, and a model that has learnt with it."""

import numpy as np
import pytest
import torch
from helpers import make_disc
from loss_helpers import build_test_network, compute_batch_losses, make_test_sample
from segmentation_helpers import compute_f1

import cpn
from cpn.data.synthetic import synthetic_cells
from cpn.data.targets import TeacherScores
from cpn.models.celldetection_import import cd
from cpn.models.losses import compute_pixel_losses


def test_loss_is_minimal_at_the_targets_and_masks_ignored_and_uncertain_pixels():
    network = build_test_network(pixel_head=True)
    labels = np.stack([make_disc(32, 10, 10, 6) * 1, make_disc(32, 10, 18, 6) * 2], 2)
    labels[28:] = -1
    sample = make_test_sample(network, labels)
    assert [sample["cover"][y, x] for y, x in ((10, 8), (10, 14), (20, 20), (30, 5))] == [1, 2, 0, -1]
    cover, flows = (torch.from_numpy(sample[name])[None] for name in ("cover", "flows"))
    perfect = torch.cat([torch.stack([cover > 0, cover > 1], 1) * 40.0 - 20, flows], 1)
    losses, mask = compute_pixel_losses(perfect, cover, flows)
    assert losses.max() < 1e-6 and mask.sum() == 28 * 32
    assert compute_pixel_losses(perfect * torch.tensor([1, 1, -1, -1])[:, None, None], cover, flows)[0][0, 10, 6] > 10
    assert compute_batch_losses(network, [sample])["pixels"] > 0

    teacher = TeacherScores(np.array([0.95, 0.2]), np.zeros((2, 4)), (np.indices((32, 32))[1] > 28) * 0.5)
    cover = make_test_sample(network, labels, teacher_scores=teacher)["cover"]
    assert [cover[y, x] for y, x in ((10, 8), (10, 20), (20, 20), (20, 30))] == [1, -1, 0, -1]


@pytest.mark.slow
def test_model_learns_flow_decoding_and_opens_in_celldetection(tmp_path):
    config = cpn.Schedule.load("schedule.json")[0].dump_explicit() | {"pixel_head": True, "seed": 0, "epochs": 1}
    run_directory = cpn.train(config | {"steps_per_epoch": 100}, output_path=tmp_path).folder
    predictor = cpn.Predictor(run_directory)
    image, labels, _ = synthetic_cells(900, 128)
    assert (
        predictor.segmenter.metadata.thresholds.finish
        and compute_f1(labels, predictor(image).labels, threshold_index=5) > 0.7
    )
    assert "contours" in cd.load_model(str(run_directory / "best.pt")).eval()(torch.zeros(1, 1, 64, 64))
