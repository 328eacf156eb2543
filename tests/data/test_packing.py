"""The compact format between loader workers and the training device."""

import numpy as np
import pytest
import torch
from helpers import make_disc

import cpn
from cpn.config.settings import resolve_config
from cpn.data.loader import collate_samples
from cpn.data.packing import pack_sample, unpack_batch
from cpn.data.preflight import get_auto_defaults
from cpn.data.records import SyntheticRecord
from cpn.data.sampling import make_sample
from cpn.data.targets import make_targets


def make_default_samples(count, **settings):
    config = cpn.Config(**cpn.Schedule.load("default.json")[0].dump_explicit() | settings)
    resolved = resolve_config(config, 1, get_auto_defaults(config))
    example, grid = (
        SyntheticRecord("cells", seed=0, size=80).open(resolved),
        tuple(side // 2 for side in resolved.crop_shape),
    )
    return [make_sample(example, resolved, grid, np.random.default_rng(seed)) for seed in range(count)]


def collate_packed(samples):
    return collate_samples([pack_sample(sample) for sample in samples])


@pytest.mark.parametrize(
    "settings", [{}, {"in_channels": 1, "pixel_head": False}, {"in_channels": 2, "proposals_per_image": None}]
)
def test_unpacking_restores_the_batch_up_to_quantisation(settings):
    samples = make_default_samples(40, crop_size=[64, 96], size_head=True, diameter=26, **settings)
    actual, expected = unpack_batch(collate_packed(samples)), collate_samples(samples)
    tolerances = {"image": (0, 2**-14), "flows": (0, 0.015)}
    assert actual.keys() == expected.keys()
    for name in expected:
        rtol, atol = tolerances.get(name, (0, 0))
        torch.testing.assert_close(actual[name], expected[name], rtol=rtol, atol=atol)
    assert (actual["image"][expected["image"] == 0.5] == 0.5).all()


def test_pixel_codes_keep_overlaps_ignored_pixels_and_all_flow_directions():
    labels = np.stack([make_disc(128, 50, 50, 45) * 1, make_disc(128, 90, 90, 25) * 2], 2)
    labels[120:] = -1
    sample = make_targets(labels, (64, 64), cpn.Config(pixel_head=True), np.random.default_rng(0))
    batch = unpack_batch(collate_packed([sample | {"image": np.zeros((128, 128, 1), np.float32)}]))
    assert set(np.unique(sample["cover"])) == {-1, 0, 1, 2}
    np.testing.assert_array_equal(batch["cover"][0], sample["cover"])
    np.testing.assert_allclose(batch["flows"][0], sample["flows"] * (sample["cover"] == 1), atol=0.015)


def test_a_packed_crop_of_the_default_schedule_has_at_most_600_kb():
    batch = collate_packed(make_default_samples(1))
    assert batch["planes"].shape == (1, 3, 256, 256)
    assert sum(tensor.nbytes for tensor in batch.values()) <= 600_000


def test_unpacking_reads_no_values_on_the_host():
    packed = collate_packed(make_default_samples(2, crop_size=[32, 32]))
    batch = unpack_batch({name: tensor.to("meta") for name, tensor in packed.items()})
    assert batch["image"].shape == (2, 3, 32, 32) and batch["flows"].shape == (2, 2, 32, 32)
