"""The CUDA code paths of training, validation, resuming, export and prediction."""

import itertools
import json
from contextlib import contextmanager
from unittest.mock import patch

import fake_gpu
import pytest
import torch
from helpers import read_csv_rows
from step_helpers import (
    ALL_STEP_OPTIONS,
    CPU,
    CUDA,
    REPLICATE_PADDING_OPTIONS,
    run_batch_norm_passes,
    train_on_changing_batches,
)
from torch import nn
from torch.utils._pytree import tree_map_only

import cpn
from cpn.cli import doctor_benchmark
from cpn.cli.doctor_checks import DiagnosticRunner, DoctorOptions
from cpn.cli.main import main
from cpn.data.synthetic import synthetic_cells
from cpn.distributed import process_group, signals
from cpn.distributed.communicator import Communicator, get_communicator
from cpn.models import losses
from cpn.training.step import GRAPH_WARM_UP_STEPS, StepRunner
from cpn.training.trial import TrainingTrial

pytestmark = pytest.mark.slow

SMALL_CONFIG = {
    "data": [
        {"kind": "synthetic", "images": 4, "size": 48},
        {"kind": "synthetic", "images": 2, "size": 32, "role": "val"},
    ],
    "encoder_kwargs": {"base_channels": 8, "depth": 2}, "crop_size": [32, 32], "global_batch_size": 2, "rescale": 1,
    "diameter": None, "proposals_per_image": 16, "epochs": 1, "steps_per_epoch": 3, "seed": 0, "tune_thresholds": False,
    "log_frequency": 1, "show_gpu_stats": True,
}  # fmt: skip
DEFAULT_CONFIG = {"extends": "default.json"} | SMALL_CONFIG
PUBLISHED_CONFIG = SMALL_CONFIG | {
    "extends": "neurips22.json", "model": "CpnResNet18UNet", "pretrained": False, "crop_size": [64, 64], "samples": 32,
    "encoder_kwargs": {"base_channel": 32}, "head_kernel_size": 3, "writer_kwargs": None,
    "backbone_kwargs": {"pyr_pool": {"out_channels": 32, "scales": [1, 2]}},
}  # fmt: skip


@contextmanager
def record_host_syncs():
    """Yield a list of the host synchronisations between the starts of two steps of an epoch, including those of the
    loader and the monitor. The first step of a job may synchronise, since it moves the optimiser state.
    """
    syncs, starts, take_step = [], [], StepRunner.__call__

    def record_step(step_runner, batches, step):
        starts.append((len(fake_gpu.host_syncs), step % step_runner.config.steps_per_epoch))
        return take_step(step_runner, batches, step)

    with patch.object(StepRunner, "__call__", record_step):
        yield syncs
    assert len(starts) > 2
    for (begin, _), (end, step_in_epoch) in itertools.pairwise(starts[1:]):
        syncs += fake_gpu.host_syncs[begin:end] if step_in_epoch else []


def run_train(config, output, **options):
    """Return the run directory, and the host synchronisations in its steps."""
    with record_host_syncs() as host_syncs:
        return cpn.train(config, output_path=output, name="run", workers=0, **options).folder, host_syncs


def train_twice(pool, config, output):
    """Train for an epoch and continue for another. No step may wait for the GPU."""
    for epochs in (1, 2):
        for _, host_syncs in (results := pool.run(run_train, config | {"epochs": epochs}, output)):
            assert not host_syncs, host_syncs[0]
    run_directory = results[0][0]
    rows = read_csv_rows(run_directory / "metrics.csv")
    assert len(rows) == 2 and all(float(row["loss"]) > 0 and row["val_f1"] for row in rows)
    return run_directory


def run_cli(*arguments):
    with signals.defer_signals():
        return main([str(argument) for argument in arguments])


def run_prediction(model, device="auto", **options):
    predictor = cpn.Predictor(model, device, **options)
    return predictor.device, predictor(synthetic_cells(0, 96)[0]).labels


def test_the_default_schedule_trains_continues_exports_and_predicts(gpu, tmp_path):
    run_directory = train_twice(gpu, DEFAULT_CONFIG | {"tune_thresholds": True}, tmp_path)
    assert "on cuda (nccl, bfloat16)" in (run_directory / "logs/rank-0.log").read_text()
    assert torch.load(run_directory / "last.pt", weights_only=True)["cpn"]["training"]["optimizer"]["state"]
    assert gpu.run(run_cli, "export", "-m", run_directory, "-o", tmp_path / "model.onnx") == [0]
    assert gpu.run(run_prediction, run_directory, tta=True)[0][0] == "cuda:0"


@pytest.mark.parametrize(
    "config",
    [
        DEFAULT_CONFIG,
        DEFAULT_CONFIG
        | ALL_STEP_OPTIONS
        | SMALL_CONFIG
        | {"optimizer": "AdamW", "accumulate": 2, "global_batch_size": 4, "classes": 3},
        DEFAULT_CONFIG | {"cuda_graph": True, "amp": "fp16", "ema": 0.9, "steps_per_epoch": GRAPH_WARM_UP_STEPS + 3},
    ],
    ids=["default", "everything", "graph"],
)
def test_two_ranks_train_and_continue(two_gpus, tmp_path, config):
    train_twice(two_gpus, config, tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        PUBLISHED_CONFIG,
        SMALL_CONFIG | {"checkpoint": "nuclei", "freeze_encoder": True, "optimizer": {"SGD": {"momentum": 0.9}}},
        DEFAULT_CONFIG | {"tweaks": {"BatchNorm2d": {"momentum": None}}},
    ],
    ids=["published", "fine-tuning", "cumulative statistics"],
)
def test_other_recipes_never_synchronise(gpu, tmp_path, config):
    ((_, host_syncs),) = gpu.run(run_train, config, tmp_path)
    assert not host_syncs, host_syncs[0]


def test_a_run_resumed_on_other_devices_has_the_same_losses(gpu, tmp_path):
    config = DEFAULT_CONFIG | {"optimizer": "Adam", "lr": 1e-4, "amp": False, "scheduler": None}
    for epochs, device in enumerate(("cpu", "0", "cpu"), 1):
        ((moved, _),) = gpu.run(run_train, config | {"epochs": epochs}, tmp_path / "moved", device=device)
    ((unmoved, _),) = gpu.run(run_train, config | {"epochs": 3}, tmp_path / "unmoved", device="cpu")
    assert "on cuda" in (moved / "logs/rank-0.log").read_text()
    actual, expected = (
        [float(row["loss"]) for row in read_csv_rows(run_directory / "metrics.csv")]
        for run_directory in (moved, unmoved)
    )
    assert actual == pytest.approx(expected, rel=1e-3)


def test_built_in_model_gives_the_same_objects_on_gpu_and_cpu(gpu):
    (device, actual), (_, expected) = gpu.run(run_prediction, "nuclei", 0)[0], run_prediction("nuclei", "cpu")
    assert device == "cuda:0" and actual.max() == expected.max() > 3
    assert ((actual > 0) == (expected > 0)).mean() > 0.99


def run_diagnostics(output):
    """Run the diagnostics without the command's fork, which autograd rejects in a process that has used a GPU."""
    doctor = DiagnosticRunner(DoctorOptions(output, "auto", "auto", 0, 60), lambda _: None)
    with patch.object(doctor_benchmark, "_time_call", lambda *_: 1.0):
        doctor.run()
    return vars(doctor.diagnosis)


def test_doctor_reports_no_problems_on_a_working_gpu(gpu, tmp_path):
    (diagnosis,) = gpu.run(run_diagnostics, tmp_path)
    assert diagnosis["problems"] == [] and diagnosis["ranks"][0]["card"] == fake_gpu.device_properties.name
    assert {"mixed_precision_together", "graphed_together"} <= diagnosis["steps"].keys()
    assert (
        diagnosis["steps"]["eager_alone"]["gradient_error"]
        < diagnosis["steps"]["mixed_precision_alone"]["gradient_error"]
    )


FAULTS = {
    "host tensor": lambda images: images * torch.ones(1),
    "item": lambda images: images * images.max().item(),
    "branch": lambda images: images if images.isfinite().all() else None,
    "upload": lambda images: images * torch.tensor([1.0], device=images.device),
    "mask": lambda images: images + 0 * images[images > 0.5].sum(),
}


def train_with_fault(fault, config, output):
    """Inject `fault` into the forward pass, and return the error or the first host synchronisation."""
    forward = losses.Objective.forward
    with patch.object(losses.Objective, "forward", lambda self, x, *rest: forward(self, FAULTS[fault](x), *rest)):
        try:
            return run_train(config | {"writer_kwargs": None}, output)[1][0]
        except (RuntimeError, cpn.RunError) as error:
            return str(error)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("host tensor", "same device"),
        ("item", "needs values on the host"),
        ("branch", "needs values on the host"),
        ("upload", "a blocking copy"),
        ("mask", "with a mask"),
    ],
)
def test_injected_fault_is_detected(gpu, tmp_path, fault, message):
    assert message in gpu.run(train_with_fault, fault, DEFAULT_CONFIG, tmp_path)[0]


AUTO_CONFIG = SMALL_CONFIG | {"extends": "auto.json", "steps_per_epoch": GRAPH_WARM_UP_STEPS + 2}


def train_and_read_cuda_graph(config, output_path, **options):
    run_directory = cpn.train(config, output_path=output_path, name="run", workers=0, **options).folder
    return json.loads((run_directory / "config.json").read_text())["cuda_graph"]


def test_auto_plan_selects_cuda_graph_for_each_job_on_a_single_gpu(gpu, two_gpus, tmp_path):
    jobs = [
        (gpu, {}, {}, True),
        (two_gpus, {}, {"backend": "gloo"}, False),
        (gpu, {}, {"device": "cpu"}, False),
        (gpu, {}, {}, True),
        (gpu, {"cuda_graph": False}, {}, False),
    ]
    for epochs, (pool, settings, options, expected) in enumerate(jobs, 1):
        config = AUTO_CONFIG | settings | {"epochs": epochs}
        assert pool.run(train_and_read_cuda_graph, config, tmp_path, **options)[0] is expected
    assert len(read_csv_rows(tmp_path / "run/metrics.csv")) == len(jobs)


def train_with_sgd(config, output_path):
    return train_and_read_cuda_graph(
        config, output_path, optimizer=lambda parameters, _: torch.optim.SGD(parameters, lr=1e-4)
    )


def test_auto_plan_selects_no_cuda_graph_for_a_user_optimiser(gpu, tmp_path):
    config = AUTO_CONFIG | {"steps_per_epoch": 1}
    assert gpu.run(train_with_sgd, config, tmp_path) == [False]


def test_graph_capture_failure_reports_the_remedy(gpu, tmp_path):
    config = DEFAULT_CONFIG | {"cuda_graph": True, "steps_per_epoch": GRAPH_WARM_UP_STEPS + 1}
    assert 'Set "cuda_graph" to false' in gpu.run(train_with_fault, "item", config, tmp_path)[0]


def assert_gloo_graph_is_rejected(output):
    with pytest.raises(cpn.InputError, match="--backend nccl"):
        cpn.train(DEFAULT_CONFIG | {"cuda_graph": True}, output_path=output, backend="gloo")


def test_graph_with_gloo_is_rejected_before_training(two_gpus, tmp_path):
    two_gpus.run(assert_gloo_graph_is_rejected, tmp_path)
    assert not list(tmp_path.rglob("run.json"))


def move_to_host(values):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), values)


def train_eager_and_graphed(overrides):
    results, initial_replays = [], fake_gpu.get_replay_count()
    with process_group.use_exchange(process_group.TensorExchange(Communicator())):  # the path of several ranks
        for graphed in (False, True):
            results.append(
                move_to_host(train_on_changing_batches(ALL_STEP_OPTIONS | overrides | {"cuda_graph": graphed}, CUDA))
            )
    return *results, fake_gpu.get_replay_count() - initial_replays


def test_a_replayed_step_gives_the_eager_weights(gpu):
    ((eager, replayed, replays),) = gpu.run(train_eager_and_graphed, REPLICATE_PADDING_OPTIONS | {"accumulate": 2})
    assert replays == len(eager["reports"]) - GRAPH_WARM_UP_STEPS
    assert sum(report["skipped_steps"] for report in replayed["reports"]) == 1
    torch.testing.assert_close(eager, replayed, rtol=0, atol=0, equal_nan=True)


def normalise_on_two_ranks(x, gradient, layout_name):
    """Rank 0 takes the first image, and rank 1 the rest."""
    world = get_communicator()
    batch_slice, layout = slice(1) if world.rank == 0 else slice(1, None), getattr(torch, layout_name)
    with process_group.open_process_group(world, "nccl", CUDA):
        return move_to_host(
            run_batch_norm_passes(
                x[batch_slice].contiguous(memory_format=layout), gradient[batch_slice], CUDA, use_cpn_layer=True
            )
        )


# By name: pickle would look for a memory format in the first module that imports torch, which the ranks may lack.
@pytest.mark.parametrize("layout", ["channels_last", "contiguous_format"])
def test_batch_norm_on_two_gpus_matches_torch_on_the_whole_batch(two_gpus, layout):
    x, gradient = 5 + torch.randn(2, 4, 3, 5, 6, dtype=torch.float64)
    first, second = two_gpus.run(normalise_on_two_ranks, x, gradient, layout)
    joined = first | {name: torch.cat([first[name], second[name]]) for name in ("y", "x")}
    joined |= {name: first[name] + second[name] for name in ("weight", "bias")}
    torch.testing.assert_close(joined, run_batch_norm_passes(x, gradient, CPU, use_cpn_layer=False))


def run_torch_sync_batch_norm(x, gradient):
    class Synchronised(nn.BatchNorm2d):
        def forward(self, x):
            self.num_batches_tracked += 1
            state = self.weight, self.bias, self.running_mean, self.running_var, self.eps, self.momentum
            return nn.modules._functions.SyncBatchNorm.apply(x, *state, torch.distributed.group.WORLD, 1).clone()

    with process_group.use_exchange(process_group.TorchExchange(Communicator(), "gloo", CUDA)):
        return move_to_host(run_batch_norm_passes(x, gradient, CUDA, use_cpn_layer=False, layer_class=Synchronised))


def test_fake_kernels_work_with_torch_sync_batch_norm(gpu):
    """This shows that their inputs and outputs match those of the CUDA kernels."""
    x, gradient = 5 + torch.randn(2, 4, 3, 5, 6, dtype=torch.float64)
    (actual,) = gpu.run(run_torch_sync_batch_norm, x, gradient)
    torch.testing.assert_close(actual, run_batch_norm_passes(x, gradient, CPU, use_cpn_layer=False))


def record_step_dtypes(major):
    """Return the dtypes of the convolution outputs and of the contours."""
    convolution_dtypes, contours, propose = set(), set(), losses.propose_contours

    def record_proposals(*arguments):
        proposals = propose(*arguments)
        contours.update({proposals.contours.dtype, proposals.final.dtype})
        return proposals

    with (
        patch.object(fake_gpu.device_properties, "major", major),
        patch.object(losses, "propose_contours", record_proposals),
    ):
        trial = TrainingTrial(ALL_STEP_OPTIONS, CUDA)
        for layer in trial.step_runner.model.core.backbone.modules():
            if isinstance(layer, nn.Conv2d):
                layer.register_forward_hook(lambda _, __, output: convolution_dtypes.add(output.dtype))
        trial.run_step()
    return convolution_dtypes, contours


@pytest.mark.parametrize(("major", "precision"), [(9, torch.bfloat16), (7, torch.float16)])
def test_mixed_precision_matches_the_gpu_and_keeps_coordinates_in_fp32(gpu, major, precision):
    assert gpu.run(record_step_dtypes, major) == [({precision}, {torch.float32})]
