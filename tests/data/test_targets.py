"""Contour targets, against celldetection's."""

import numpy as np
import torch
from helpers import make_disc
from loss_helpers import STOCK_SETTINGS, make_stock_target_generator

import cpn
from cpn.data.synthetic import synthetic_cells
from cpn.data.targets import make_targets
from cpn.models.proposals import to_contours


def test_targets_agree_with_the_generator_also_where_objects_overlap():
    config = cpn.Config(**STOCK_SETTINGS, order=25)
    labels = np.zeros((128, 128, 2), np.int64)
    labels[..., 0] = synthetic_cells(3, 128)[1]
    labels[make_disc(128, 60, 60, 15), 1] = labels.max() + 1
    generator = make_stock_target_generator(labels, config)
    actual = make_targets(labels, (128, 128), config, np.random.default_rng(0))
    reduced = generator.reduced_labels
    # With two layers the generator turns ignored rings into background; one layer shows the rule itself.
    assert ((actual["classes"] > 0) == (reduced > 0)).all() and (actual["classes"][(labels > 0).all(2)] == -1).all()
    flat = make_targets(labels[..., :1], (128, 128), config, np.random.default_rng(0))
    assert (flat["classes"] == np.sign(make_stock_target_generator(labels[..., :1], config).reduced_labels)).all()
    owners = reduced.ravel()[actual["pixels"]] - 1
    np.testing.assert_allclose(actual["fourier"], generator.fourier[owners], atol=1e-3)
    np.testing.assert_allclose(actual["locations"], generator.locations[owners], atol=1e-3)


def test_upright_targets_give_the_same_contours_and_are_continuous():
    def compute_contour(labels, start):
        config = cpn.Config(order=16, contour_start=start)
        targets = make_targets(labels[..., None] * 1, (32, 32), config, np.random.default_rng(0))
        shapes = (torch.from_numpy(targets[name][None, :1]) for name in ("fourier", "locations"))
        return to_contours(*shapes, torch.linspace(0, 1, 400)[None])[0, 0]

    box = np.zeros((64, 64), bool)
    box[20:40, 10:50] = True
    bumped = box.copy()
    bumped[19, 45] = True
    assert torch.cdist(compute_contour(box, "upright"), compute_contour(box, "first-pixel")).amin(1).max() < 0.3
    jumps = [
        (compute_contour(box, start) - compute_contour(bumped, start)).abs().max()
        for start in ("upright", "first-pixel")
    ]
    assert jumps[0] < 1.5 and jumps[1] > 20
