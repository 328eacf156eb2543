"""Replicate padding gives a training crop the features that it has inside a wide, empty field."""

import pytest
import torch
from torch import nn

import cpn
from cpn.models.padding import ReplicatePadding


def test_replicated_crop_has_the_features_of_a_wide_field_and_the_other_keeps_its_zeros():
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Conv2d(4, 4, 3, padding=1), nn.Tanh())]
    network = nn.Sequential(nn.AvgPool2d(8), *layers)
    field = torch.rand(1, 4, 1, 1).repeat(2, 1, 256, 256)
    field[..., 120:136, 120:136] += 1
    crops = field[..., 88:168, 88:168]
    with ReplicatePadding(torch.tensor([True, False]), crop_width=80):
        replicated, zero_padded = network(crops)
    expected = network(field)[0, :, 11:21, 11:21]
    torch.testing.assert_close(replicated, expected)
    torch.testing.assert_close(zero_padded, network(crops)[1])
    assert (zero_padded - expected).abs().max() > 0.01


@pytest.mark.slow
def test_generated_code_gives_the_same_gradients_in_channels_last():
    torch.manual_seed(0)
    network = nn.Sequential(*(nn.Conv2d(32, 32, 3, padding=1) for _ in range(3))).to(memory_format=torch.channels_last)
    features = torch.rand(2, 32, 8, 8).contiguous(memory_format=torch.channels_last)

    def compute_loss():
        with ReplicatePadding(torch.tensor([True, False]), crop_width=64):
            return network(features).square().mean()

    expected = torch.autograd.grad(compute_loss(), network.parameters())
    actual = torch.autograd.grad(torch.compile(compute_loss, fullgraph=True)(), network.parameters())
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["auto.json", "cpu.json", "default.json", "finetune.json"])
def test_schedules_train_with_both_paddings(name):
    assert 0 < cpn.Schedule.load(name)[0].replicate_padding_probability < 1


@pytest.mark.parametrize("name", ["nuclei", "pretrain-nuclei", "nuclei2", "pretrain-cells", "cells"])
def test_recipes_of_released_models_keep_zero_padding(name):
    assert cpn.Schedule.load(f"{name}.json")[0].replicate_padding_probability == 0
