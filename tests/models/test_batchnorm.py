"""Synchronised BatchNorm matches torch on each of its code paths."""

import copy
from contextlib import nullcontext

import pytest
import torch
from step_helpers import CPU, CUDA, force_multi_rank_path, run_batch_norm_passes
from torch import nn

from cpn.models import batchnorm

DEVICES = [CPU, pytest.param(CUDA, marks=pytest.mark.gpu)]


def run_cpn_and_torch(device, shape, dtype=torch.float64, layout=torch.channels_last, **options):
    """Return cpn's results on inputs of `dtype`, and torch's on the same values in float64."""
    torch.manual_seed(0)
    x, gradient = (5 + torch.randn(2, *shape)).to(dtype)
    with force_multi_rank_path(device):
        actual = run_batch_norm_passes(
            x.contiguous(memory_format=layout), gradient, device, use_cpn_layer=True, **options
        )
    return actual, run_batch_norm_passes(x.double(), gradient.double(), device, use_cpn_layer=False, **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("shape", [(4, 3, 5, 6), (2, 8, 16, 16), (3, 1, 7, 7), (2, 200, 1, 1)])
def test_batch_norm_matches_torch(device, shape, layout):
    torch.testing.assert_close(*run_cpn_and_torch(device, shape, layout=layout))


@pytest.mark.parametrize("options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}])
def test_non_default_layers_match_torch(options):
    torch.testing.assert_close(*run_cpn_and_torch(CPU, (4, 3, 5, 6), **options))


@pytest.mark.parametrize("device", DEVICES)
def test_a_bf16_gradient_is_rounded_once(device):
    """The incoming gradient has a large mean, which cancels: a rounded intermediate would leave a large error."""
    actual, exact = run_cpn_and_torch(device, (4, 8, 16, 16), torch.bfloat16)
    assert actual["x"].dtype == torch.bfloat16
    assert (actual["x"] == exact["x"].bfloat16()).float().mean() > 0.99


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("in_group", [False, True])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU])
def test_a_fused_block_equals_the_separate_layers(device, in_group, activation):
    torch.manual_seed(0)
    block = nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), activation(inplace=True), nn.Conv2d(6, 2, 1))
    for parameter in block.parameters():
        nn.init.normal_(parameter)
    separate = nn.Sequential(block).to(device, torch.float64)
    fused = copy.deepcopy(separate)
    batchnorm.convert_batch_norms(fused, device)
    assert isinstance(fused[0], batchnorm.FusedSequential)
    images, results = torch.randn(4, 3, 9, 10, dtype=torch.float64, device=device), []
    for network in (fused, separate):
        with force_multi_rank_path(device) if in_group else nullcontext():
            output = network(images)
            output.square().sum().backward()
        gradients = {name: parameter.grad for name, parameter in network.named_parameters()}
        results.append((output, gradients, network.state_dict(), network.eval()(images)))
    torch.testing.assert_close(*results)


def test_the_fused_relu_keeps_nan_so_that_the_step_is_skipped():
    network = nn.Sequential(nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.ReLU()))
    batchnorm.convert_batch_norms(network, CPU)
    assert network(torch.full((2, 1, 4, 4), torch.nan)).isnan().all()


def test_one_value_per_channel_keeps_the_running_statistics():
    layer = nn.Sequential(nn.BatchNorm2d(3))
    batchnorm.convert_batch_norms(layer, CPU)
    assert not layer(torch.randn(1, 3, 1, 1)).any()
    assert layer[0].running_var.tolist() == [1, 1, 1]


def test_on_a_gpu_the_layer_is_a_sync_batch_norm():
    layer = nn.Sequential(nn.BatchNorm2d(3))
    batchnorm.convert_batch_norms(layer, CUDA)
    assert isinstance(layer[0], nn.SyncBatchNorm)
