"""Helpers for the tests of training."""

import numpy as np
import tifffile
import torch
from helpers import TINY_CONFIG

from cpn import Config
from cpn.config.settings import resolve_config
from cpn.data.loader import collate_samples
from cpn.data.records import SyntheticRecord
from cpn.data.sampling import make_sample
from cpn.data.synthetic import synthetic_cells
from cpn.training.network import make_network
from cpn.training.optimisers import ScheduledOptimiser, make_optimiser
from cpn.training.step import StepRunner

CPU = torch.device("cpu")


def build_tiny_network(**overrides):
    return make_network(resolve_config(Config(**TINY_CONFIG | {"head_dropout": 0} | overrides)), CPU)


def build_tiny_step(**overrides):
    """Return a step runner for a tiny network, and two batches whose crops do not depend on `overrides`."""
    network = build_tiny_network(**overrides)
    config, model = network.config, network.model
    optimiser = make_optimiser([parameter for parameter in model.parameters() if parameter.requires_grad], config)
    example = SyntheticRecord("cells", seed=0, size=48).open(config)
    crops = [make_sample(example, config, network.grid, np.random.default_rng(seed)) for seed in range(4)]
    step_runner = StepRunner(model, ScheduledOptimiser(optimiser, lambda *_: None, True, 1), config, CPU, 0)
    return step_runner, [collate_samples(crops[:2]), collate_samples(crops[2:])]


def load_run_weights(directory, name="last.pt"):
    return torch.load(directory / name, weights_only=True)["state_dict"]


def inject_before_call(monkeypatch, owner, name, call_number, action):
    """Run `action` just before call `call_number` (from 1) of `owner.name`."""
    original, calls = getattr(owner, name), iter(range(1, 10**6))

    def wrapper(*arguments, **options):
        if next(calls) == call_number:
            action()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, wrapper)


def write_volume(directory, name="volume", depth=10, size=48, **options):
    """Write a stack with cells in its middle planes, between planes of faint noise."""
    image, labels, _ = synthetic_cells(sum(name.encode()), size)
    filled = np.array([0 < z < depth - 1 for z in range(depth)])[:, None, None]
    noise = np.random.default_rng(0).integers(0, 3, (depth, size, size), np.uint8)
    for subdirectory, volume in (("images", image * filled + noise // 2), ("labels", labels * filled)):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(directory / subdirectory / f"{name}.tif", volume, photometric="minisblack", **options)
    return directory
