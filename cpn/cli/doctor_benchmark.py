"""Correctness checks and timings of all-reduces and of the training steps of a tiny model."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from cpn.distributed import process_group
from cpn.distributed.accelerators import disable_tf32, get_accelerator
from cpn.distributed.communicator import Communicator
from cpn.training.trial import TrainingTrial, get_small_default_settings

#: How long each timing runs.
TIMING_SECONDS = 1.0
#: The largest relative errors of the loss and of the gradient in fp32.
_TOLERANCES = (0.005, 0.05)
#: With bf16's seven bits, the gradient only needs a similar direction.
_MIXED_TOLERANCES = (0.05, 0.7)
#: The settings of the step that all others are compared with.
_REFERENCE_SETTINGS = {"amp": False, "cuda_graph": False, "compile": False}
#: Splits the small model's gradients into several buckets, as the usual size does those of a real model.
BUCKET_SETTINGS = {"bucket_cap_mb": 0.02}


class LossAndGradient(NamedTuple):
    loss: float
    gradient: np.ndarray


def _time_call(world: Communicator, device: torch.device, function: Callable[[], Any]) -> float:
    """Return the seconds per call of `function` on the slowest rank. All ranks make the same number of calls."""

    def time_calls(count: int) -> float:
        start_time = time.perf_counter()
        for _ in range(count):
            function()
        get_accelerator(device).synchronize()
        return max(world.all_gather((time.perf_counter() - start_time) / count))

    time_calls(1)
    return time_calls(min(math.ceil(TIMING_SECONDS / time_calls(2)), 1000))


def check_all_reduce(world: Communicator, device: torch.device) -> dict[str, Any]:
    """Check and time a small all-reduce, as for BatchNorm, and a large one, as for gradients. This is a collective."""
    pattern = torch.arange(2**21 if get_accelerator(device).is_host else 2**23, device=device).remainder(251).float()
    small, large = pattern[:128] * (world.rank + 1), pattern * (world.rank + 1)
    total = world.size * (world.size + 1) / 2
    correct = torch.allclose(process_group.sum_over_ranks(small), pattern[:128] * total)
    correct &= torch.allclose(process_group.average_over_ranks(large), pattern * total / world.size, rtol=1e-4)
    result: dict[str, Any] = {"correct": all(world.all_gather(correct)), "latency_us": None, "bandwidth_gb_per_s": None}
    if world.size > 1:
        small.zero_()
        large.zero_()
        result["latency_us"] = 1e6 * _time_call(world, device, lambda: process_group.sum_over_ranks(small))
        sent_bytes = large.nbytes * 2 * (world.size - 1) / world.size  # by each rank: the bus bandwidth of nccl-tests
        result["bandwidth_gb_per_s"] = (
            sent_bytes / 1e9 / _time_call(world, device, lambda: process_group.sum_over_ranks(large))
        )
    return result


def get_amp_settings(device: torch.device) -> dict[str, Any] | None:
    """Return the mixed-precision setting that `default.json` uses on `device`, or None if it uses fp32."""
    amp, accelerator = get_small_default_settings().get("amp", True), get_accelerator(device)
    uses_amp = amp and (not accelerator.is_host or accelerator.get_autocast_dtype(amp) is not None)
    return {"amp": amp} if uses_amp else None


@contextmanager
def _disable_cudnn_tf32() -> Iterator[None]:
    """Disable TF32 for convolutions.

    From Ampere on, cuDNN rounds the inputs of fp32 convolutions to ten bits, which changes this gradient by up to a
    sixth. No tolerance could then distinguish a working GPU from a faulty one.
    """
    cudnn: Any = torch.backends.cudnn
    previous_precision, cudnn.conv.fp32_precision = cudnn.conv.fp32_precision, "ieee"
    try:
        yield
    finally:
        cudnn.conv.fp32_precision = previous_precision


def _compute_loss_and_gradient(trial: TrainingTrial) -> LossAndGradient:
    with _disable_cudnn_tf32(), disable_tf32():
        loss, gradient = trial.compute_loss_and_gradient()
    return LossAndGradient(loss, gradient.numpy())


def compute_reference() -> LossAndGradient:
    """Return the loss and the gradient on one CPU."""
    with closing(TrainingTrial(_REFERENCE_SETTINGS, torch.device("cpu"))) as trial:
        return _compute_loss_and_gradient(trial)


def _compute_relative_error(actual: Any, expected: Any) -> float:
    """Return the relative error, capped at 1e9. NaN also gives 1e9, since JSON cannot represent it."""
    error = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    return min(error, 1e9) if math.isfinite(error) else 1e9


def check_steps(
    world: Communicator, device: torch.device, expected: LossAndGradient, settings: dict[str, Any]
) -> dict[str, Any]:
    """Check and time steps with `settings`. Every rank has the same batch, so any number of ranks must reproduce
    `expected`.
    """
    with closing(TrainingTrial(_REFERENCE_SETTINGS | settings, device, world.rank)) as trial:
        actual = _compute_loss_and_gradient(trial)
        seconds = _time_call(world, device, trial.run_step)
    loss_error, gradient_error = map(_compute_relative_error, actual, expected)
    loss_limit, gradient_limit = _TOLERANCES if trial.step_runner.precision is None else _MIXED_TOLERANCES
    return {
        "agrees": loss_error <= loss_limit and gradient_error <= gradient_limit,
        "loss_error": loss_error,
        "gradient_error": gradient_error,
        "steps_per_second": 1 / seconds,
    }


def select_worst_results(rank_results: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the worst value over all ranks of each entry that `check_steps` returns."""
    reducers: dict[str, Any] = {"agrees": all, "loss_error": max, "gradient_error": max, "steps_per_second": min}
    return {key: reduce(result[key] for result in rank_results) for key, reduce in reducers.items()}
