"""Helpers for the tests of the training step."""

import numpy as np
import torch
from helpers import TINY_CONFIG
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import cpn
from cpn.config.settings import resolve_config
from cpn.data.loader import collate_samples
from cpn.data.records import UserRecord
from cpn.data.sampling import make_sample
from cpn.data.synthetic import synthetic_cells
from cpn.distributed import process_group
from cpn.distributed.accelerators import get_accelerator
from cpn.distributed.communicator import Communicator, get_communicator
from cpn.models import batchnorm
from cpn.training.network import make_network
from cpn.training.optimisers import ScheduledOptimiser, make_optimiser
from cpn.training.step import GRAPH_WARM_UP_STEPS, StepRunner
from cpn.training.trial import TrainingTrial

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
#: Every option that adds something to the step.
ALL_STEP_OPTIONS = {
    "uncertainty_head": True, "refinement": True, "refinement_buckets": 3, "ema": 0.9, "clip_grad_norm": 1,
    "head_dropout": 0.3, "scheduler": {"OneCycleLR": {"pct_start": 0.001}}, "loss_classification": "focal,tversky",
    "image_mean": 0.4, "crop_size": [32, 32], "pixel_head": True, "batch_size": 2,
    "encoder_kwargs": {"base_channels": 4, "depth": 3},
}  # fmt: skip
#: Replicate padding applies from a stride of 8, which needs four levels.
REPLICATE_PADDING_OPTIONS = {"replicate_padding_probability": 0.5, "encoder_kwargs": {"base_channels": 4, "depth": 4}}


def force_multi_rank_path(device=CPU):
    """Make a single rank take the multi-rank code path, through NCCL on a GPU."""
    return process_group.use_exchange(
        process_group.TorchExchange(Communicator(), "nccl" if device == CUDA else "gloo", device)
    )


def train_on_changing_batches(values, device):
    """Return the metrics of several steps and the final state. One step after the warm-up gets a batch of NaN."""
    trial, step_metrics = TrainingTrial(values, device), []
    step_runner = trial.step_runner
    initial_weights = {name: value.clone() for name, value in step_runner.model.state_dict().items()}
    try:
        for step in range(GRAPH_WARM_UP_STEPS + 4):
            batches = [trial.make_batch(10 * step + i) for i in range(trial.config.accumulate)]
            if step == GRAPH_WARM_UP_STEPS + 1:
                batches[0]["image"].mul_(torch.nan)
            step_metrics.append(step_runner(batches, step))
    finally:
        trial.close()
    weights = {
        "start": initial_weights,
        "model": step_runner.model.state_dict(),
        "average": step_runner.eval_model.state_dict(),
    }
    return weights | {"reports": step_metrics, "optimiser": step_runner.state_dict()["optimizer"]["state"]}


def compute_gradients(passes=1, backend="gloo", device=CPU, **overrides):
    """Return the loss, gradients and buffers in float64, for a global batch of six whose last three crops are empty."""
    communicator = get_communicator()
    extra = {"head_dropout": 0, "global_batch_size": 6, "uncertainty_head": True, "refinement_buckets": 3} | overrides
    config = resolve_config(
        cpn.Config(**TINY_CONFIG | extra | {"loss_classification": "bce,tversky"}), communicator.size
    )
    network, hardware = make_network(config, CPU), get_accelerator(device)
    hardware.move_network(model := network.model.double())
    items = [synthetic_cells(i, 48)[:2] for i in range(6)]
    items[3:] = [(image, np.zeros_like(labels)) for image, labels in items[3:]]
    batches = []
    for crops in np.arange(6).reshape(config.accumulate, communicator.size, -1)[:, communicator.rank].tolist():
        examples = {i: UserRecord("item", items=items, index=i).open(config) for i in crops}
        batch = collate_samples(
            [make_sample(examples[i], config, network.grid, np.random.default_rng(i)) for i in crops]
        )
        batch = {name: value.double() if value.is_floating_point() else value for name, value in batch.items()}
        batches.append(hardware.move_batch(batch))
    with process_group.open_process_group(communicator, backend, device):
        optimiser = ScheduledOptimiser(make_optimiser(list(model.parameters()), config), lambda *_: None, True, 1)
        step_runner = StepRunner(model, optimiser, config, device, communicator.rank)
        for _ in range(passes):
            loss = step_runner.accumulate_gradients(batches)["loss"]
    hardware.launch_pending()
    results = {"loss": loss, **{name: p.grad for name, p in model.named_parameters()}, **dict(model.named_buffers())}
    return {name: value.cpu() for name, value in results.items() if value is not None}


def run_batch_norm_passes(x, gradient, device, use_cpn_layer, layer_class=nn.BatchNorm2d, **options):
    """Return the output, the gradients and the updated buffers of a layer followed by an in-place activation."""
    torch.manual_seed(0)
    layers = nn.Sequential(layer_class(x.shape[1], **options))
    for parameter in layers.parameters():
        nn.init.normal_(parameter, 1, 0.3)
    if use_cpn_layer:
        batchnorm.convert_batch_norms(layers, device)
    (layer,) = layers.to(device, torch.promote_types(x.dtype, torch.float32))
    x = x.to(device, copy=True).requires_grad_()
    y = layer(x).relu_()
    y.backward(gradient.to(device))
    return {
        "y": y,
        "x": x.grad,
        **{name: p.grad for name, p in layer.named_parameters()},
        **dict(layer.named_buffers()),
    }


class OperatorRecorder(TorchDispatchMode):
    """Records (operator, arguments, result) of every call."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, result))
        return result
