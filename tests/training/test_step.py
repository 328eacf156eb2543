"""The collectives and the GPU synchronisation of the training step."""

from contextlib import contextmanager

import pytest
import torch
from step_helpers import ALL_STEP_OPTIONS, CPU, CUDA, OperatorRecorder, force_multi_rank_path
from torch.testing._internal.distributed import fake_pg  # noqa: F401  # registers the backend

from cpn.cli import doctor_benchmark
from cpn.distributed import process_group
from cpn.distributed.communicator import Communicator
from cpn.models import batchnorm
from cpn.training.trial import TrainingTrial


@contextmanager
def fake_sixteen_ranks():
    """Open torch's fake process group, whose collectives do nothing."""
    communicator = Communicator()
    communicator.size = 16
    try:
        with process_group.open_process_group(communicator, "fake", CPU):
            yield
    finally:
        if torch.distributed.is_initialized():  # a failure leaves it open
            torch.distributed.destroy_process_group()


# While operators are recorded, DDP cannot read the fake group's results. The hook for bf16 does not ask for them.
@pytest.mark.parametrize(
    "overrides", [{"bucket_cap_mb": 0.005, "gradient_compression": "bf16"}, {"cuda_graph": True, "accumulate": 2}]
)
def test_16_ranks_launch_the_same_collectives_in_one_order_on_one_communicator(overrides):
    orders = []
    for rank, has_objects in ((0, True), (15, False)):
        with fake_sixteen_ranks():
            trial = TrainingTrial(ALL_STEP_OPTIONS | overrides, CPU, rank)
            if not has_objects:
                trial.batch["valid"].zero_()
                trial.batch["classes"].zero_()
                trial.batch["image"].fill_(torch.nan)
            for _ in range(2):  # DDP sorts its buckets in the second
                trial.run_step()
            with OperatorRecorder() as recorder:
                trial.run_step()
            calls = [(operator, args) for operator, args, _ in recorder.calls if operator.namespace == "c10d"]
            unbox = torch._C._distributed_c10d.ProcessGroup.unbox
            assert len({unbox(args[1]).group_name for _, args in calls}) == 1
        orders.append([(str(operator), args[0][0].shape, args[0][0].dtype) for operator, args in calls])
    assert orders[0] == orders[1]
    model = trial.step_runner.model
    norms = [
        layer for layer in model.modules() if isinstance(layer, batchnorm.AnyBatchNorm) and layer.weight.requires_grad
    ]
    dense_layers = len(norms) - 3  # less the shape heads, which share one sum
    trainable_count = sum(p.numel() for p in model.parameters() if p.requires_grad)
    assert len(orders[0]) > 2 * dense_layers * trial.config.accumulate
    assert sum(shape.numel() for _, shape, _ in orders[0]) > trainable_count


@pytest.mark.gpu
@pytest.mark.parametrize("overrides", [{}, {"amp": "fp16", "optimizer": "Adam"}, {"bucket_cap_mb": 0.005}])
def test_the_step_never_synchronises_a_gpu(overrides):
    losses = []
    with force_multi_rank_path(CUDA):
        trial = TrainingTrial(ALL_STEP_OPTIONS | overrides, CUDA)
        try:
            for step in range(8):
                torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")  # DDP sorts its buckets first
                losses.append(trial.run_step()["loss"])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses).isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("amp", [False, True])
def test_a_gpu_gives_the_cpus_loss_and_gradient(amp):
    expected = doctor_benchmark.compute_reference()
    with force_multi_rank_path(CUDA):
        result = doctor_benchmark.check_steps(
            Communicator(), CUDA, expected, {"amp": amp} | doctor_benchmark.BUCKET_SETTINGS
        )
    assert result["agrees"], result
