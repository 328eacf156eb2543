"""Small networks, their samples and their losses, and celldetection's targets."""

import numpy as np
import torch
from helpers import TINY_CONFIG

import cpn
from cpn.config.settings import resolve_config
from cpn.data.loader import collate_samples
from cpn.data.targets import make_targets
from cpn.models.celldetection_import import cd
from cpn.models.losses import Objective, Targets
from cpn.training.network import make_network

CPU = torch.device("cpu")
STOCK_SETTINGS = {
    "proposals_per_image": None, "box_confidence": False, "head_dropout": 0, "crop_size": [64, 64],
    "loss_weights": {"contour": 3, "score_bg": 1}, "loss_class_weight": 0, "bg_fg_dists": [0.51, 0.76],
}  # fmt: skip


def build_test_network(**overrides):
    return make_network(resolve_config(cpn.Config(**TINY_CONFIG | overrides), 1), CPU)


def compute_batch_losses(network, samples, training=False):
    batch = collate_samples(samples)
    objective = Objective(network.model, network.config).train(training)
    return objective(batch["image"], Targets.from_batch(batch))[0]


def make_test_sample(network, labels, seed=0, **extra):
    rng = np.random.default_rng(seed)
    image = (0.7 * (labels > 0).any(2, keepdims=True) + 0.3 * rng.random((*labels.shape[:2], 3))).astype(np.float32)
    return make_targets(labels, network.grid, network.config, rng, **extra) | {"image": image}


def make_stock_target_generator(labels, config):
    generator = cd.data.CPNTargetGenerator(
        config.samples, config.order, max_bg_dist=config.bg_fg_dists[0], min_fg_dist=config.bg_fg_dists[1]
    )
    generator.feed(labels.astype(np.int32))
    return generator
