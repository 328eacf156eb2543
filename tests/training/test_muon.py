"""Muon against torch's own, which takes only matrices."""

import pytest
import torch
from step_helpers import CUDA, OperatorRecorder
from torch import nn

from cpn.distributed.accelerators import disable_tf32
from cpn.training.optimisers import Muon, compute_orthogonalisers


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_muon_matches_torch_muon_for_kernels_and_adamw_otherwise(layout):
    torch.manual_seed(0)
    shapes = [(16, 8, 3, 3), (40, 8, 3, 3), (96, 1, 3, 3), (4, 16, 1, 1)]
    parameters = [nn.Parameter(torch.randn(shape).contiguous(memory_format=layout)) for shape in shapes]
    reference_parameters = [nn.Parameter(p.flatten(1).detach().clone()) for p in parameters]
    start = [p.detach().clone() for p in reference_parameters]
    optimisers = [
        Muon(parameters, 0.01, weight_decay=0.1),
        torch.optim.Muon(
            reference_parameters[:3], 0.01, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.AdamW(reference_parameters[3:], 0.01, (0.9, 0.99), weight_decay=0.1),
    ]
    for _ in range(4):
        for parameter, reference in zip(parameters, reference_parameters, strict=True):
            parameter.grad = torch.randn_like(parameter)
            reference.grad = parameter.grad.flatten(1).clone()
        for optimiser in optimisers:
            optimiser.step()
    for parameter, reference, first in zip(parameters, reference_parameters, start, strict=True):
        assert (parameter.flatten(1) - reference).norm() < 0.03 * (reference - first).norm()  # torch's computes in bf16


@pytest.mark.parametrize("rank", [0, 1, 5, 128])
@pytest.mark.parametrize("size", [1e-8, 1.0, 1e6])
def test_steps_on_the_gram_matrix_equal_exact_ones_on_the_matrix(rank, size):
    torch.manual_seed(0)
    matrix = size * (torch.randn(128, rank) * torch.logspace(0, -5, rank)) @ torch.randn(rank, 1152)
    exact = matrix.double() / matrix.double().norm().clamp(min=1e-12)
    for _ in range(5):
        gram = exact @ exact.T
        exact = 3.4445 * exact + (-4.775 * gram + 2.0315 * gram @ gram) @ exact
    actual = compute_orthogonalisers((matrix @ matrix.T)[None])[0] @ matrix
    assert (actual - exact).norm() <= 0.01 * exact.norm()


def test_muon_computes_in_the_parameter_dtype():
    kernel = nn.Parameter(torch.randn(16, 8, 3, 3))
    kernel.grad = torch.randn_like(kernel)
    with OperatorRecorder() as recorder:
        Muon([kernel]).step()
    assert {result.dtype for *_, result in recorder.calls if torch.is_tensor(result)} == {torch.float32, torch.bool}


@pytest.fixture
def restored_matmul_precision():
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_disabling_tf32_restores_the_matmul_precision(precision, restored_matmul_precision):
    torch.set_float32_matmul_precision(precision)
    with disable_tf32():
        assert not torch.backends.cuda.matmul.allow_tf32
    assert torch.get_float32_matmul_precision() == precision


def test_disabling_tf32_restores_the_precision_of_the_cuda_backend(restored_matmul_precision):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with disable_tf32():
        assert not torch.backends.cuda.matmul.allow_tf32
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.gpu
def test_muon_is_independent_of_tf32():
    kernels = [nn.Parameter(torch.zeros(128, 128, 3, 3, device=CUDA)) for _ in range(2)]
    gradient = (torch.randn(128, 2) @ torch.randn(2, 1152)).view(128, 128, 3, 3)
    for kernel, precision in zip(kernels, ("high", "highest"), strict=True):
        torch.set_float32_matmul_precision(precision)
        kernel.grad = gradient.to(CUDA)
        Muon([kernel]).step()
        assert torch.get_float32_matmul_precision() == precision
    torch.testing.assert_close(*kernels)
