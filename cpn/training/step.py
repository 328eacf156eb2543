"""One optimiser step. With Adam, AdamW, SGD or Muon, it never synchronises with the host."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cpn.config.settings import ResolvedConfig
from cpn.data.loader import Batch
from cpn.data.targets import COUNTERS
from cpn.distributed import process, process_group
from cpn.distributed.accelerators import StepFunction, get_accelerator
from cpn.models.batchnorm import AnyBatchNorm, check_capturable
from cpn.models.losses import Objective, Targets
from cpn.training.optimisers import PackedTensors, ScheduledOptimiser, group_for_packing

#: The losses and counters of a step, as scalars on the device.
StepMetrics = dict[str, Tensor]
#: Steps before a graph is captured. They initialise cuDNN, cuBLAS and NCCL, which a graph cannot capture.
GRAPH_WARM_UP_STEPS = 3


def _move_to_host(state: Any) -> Any:
    """Return the state dictionary `state` with its tensors on the host."""
    if isinstance(state, Tensor):
        return state.cpu()
    if not isinstance(state, dict):
        return state
    moved = copy.copy(state)  # keeps the layers' versions, which torch holds in an attribute
    moved.update({key: _move_to_host(value) for key, value in state.items()})
    return moved


class _BatchNormSnapshot:
    """A copy of the BatchNorm buffers, to restore them after a step with non-finite values."""

    def __init__(self, model: nn.Module) -> None:
        buffers_by_dtype = defaultdict(list)
        for module in model.modules():
            if isinstance(module, AnyBatchNorm):
                for buffer in module.buffers():
                    buffers_by_dtype[buffer.dtype].append(buffer)
        self._copies = [
            (pack, PackedTensors(pack), PackedTensors(pack))
            for buffers in buffers_by_dtype.values()
            for pack in group_for_packing(buffers)
        ]

    def save_buffers(self) -> None:
        for buffers, saved, _ in self._copies:
            saved.fill(buffers)

    def restore_buffers_if(self, condition: Tensor) -> None:
        for buffers, saved, current in self._copies:
            torch.where(condition, saved.flat, current.fill(buffers), out=current.flat)
            torch._foreach_copy_(buffers, current.views)


class MovingAverage:
    """Holds `model`, a copy of `source` whose weights are an exponential moving average of those of `source`."""

    def __init__(self, source: nn.Module, decay: float) -> None:
        self.model, self.decay = copy.deepcopy(source).eval().requires_grad_(False), decay
        self._averages, self._sources = (
            [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]
            for model in (self.model, source)
        )
        self._weight = self._sources[0].new_zeros(())

    def set_decay(self, step: int) -> None:
        """Set the decay for `step`. It starts low, so that the random initial weights decay quickly."""
        get_accelerator(self._weight.device).assign_scalar(self._weight, 1 - min(self.decay, (1 + step) / (10 + step)))

    @torch.no_grad()
    def update(self) -> None:
        differences = torch._foreach_sub(self._sources, self._averages)
        torch._foreach_mul_(differences, self._weight)
        torch._foreach_add_(self._averages, differences)


class GraphedStep:
    """Replays `step` as a CUDA graph, so that the host makes one launch instead of over a thousand.

    A graph reads fixed addresses. The batches are therefore copied to static tensors, and every other varying input
    must reach `step` as a tensor too. A CPU has no graphs, and runs `step` on the static tensors.
    """

    def __init__(self, step: Callable[[Sequence[Batch]], StepMetrics], device: torch.device) -> None:
        self._step, self._accelerator = step, get_accelerator(device)
        self._batches: list[Batch] = []
        self._names: list[str] = []
        self._call_count = 0
        self._replay: StepFunction | None = None

    def _run_step(self) -> Tensor:
        metrics = self._step(self._batches)
        self._names = list(metrics)
        return torch.stack(list(metrics.values()))

    def __call__(self, batches: Sequence[Batch]) -> StepMetrics:
        if not self._batches:
            self._batches = [{name: torch.empty_like(value) for name, value in batch.items()} for batch in batches]
        for static, batch in zip(self._batches, batches, strict=True):
            for name, value in batch.items():
                static[name].copy_(value)
        self._call_count += 1
        if self._call_count <= GRAPH_WARM_UP_STEPS:
            values = self._accelerator.warm_up(self._run_step)
        else:
            self._replay = self._replay or self._accelerator.capture_graph(self._run_step)
            values = self._replay()
        return dict(zip(self._names, values.clone().unbind(), strict=True))

    def reset(self) -> None:
        """Drop the graph. Later calls warm up and capture again."""
        self._call_count, self._replay = 0, None


class StepRunner:
    """Runs optimiser steps. It holds the model, its moving average and the optimiser's state."""

    def __init__(
        self, model: nn.Module, optimiser: ScheduledOptimiser, config: ResolvedConfig, device: torch.device, rank: int
    ) -> None:
        self.model, self.optimiser = model, optimiser
        self.config, self.device, self.rank = config, device, rank
        self._accelerator = get_accelerator(device)
        #: Whether the step is captured once and then replayed, so that it must not read host values.
        self._is_captured = config.cuda_graph or self._accelerator.compiles_steps
        if self._is_captured:
            check_capturable(model)
        if self._accelerator.is_host:
            process.retain_freed_memory()
        if not process_group.is_single_rank():
            self._broadcast_initial_state()
        self.precision = self._accelerator.get_autocast_dtype(config.amp)
        self.scaler = torch.amp.GradScaler(device.type, init_scale=1024.0, enabled=self.precision == torch.float16)
        self.moving_average = None if config.ema is None else MovingAverage(model, config.ema)
        self._batch_norm_snapshot = _BatchNormSnapshot(model)
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.objective: Any = Objective(model, config, self.precision).train()
        #: Set if the gradients are averaged in one all-reduce after the backward pass, not in buckets during it.
        self._packed_gradients: PackedTensors | None = None
        fits_one_bucket = sum(parameter.nbytes for parameter in self._parameters) <= config.bucket_cap_mb * 2**20
        if not process_group.is_single_rank() and (config.cuda_graph or fits_one_bucket):
            self._packed_gradients = PackedTensors(self._parameters)
        elif not process_group.is_single_rank():
            self.objective = process_group.wrap_data_parallel(self.objective, config)
        self.graph = GraphedStep(self._run_on_device, device) if config.cuda_graph else None
        #: The device and the compute dtype of `eval_model`.
        self.eval_device, self.eval_precision = device, self.precision
        self._host_model, self._host_is_current = None, False
        if self._accelerator.compiles_steps:
            self._accelerator.launch_pending()
            self.eval_device, self.eval_precision = torch.device("cpu"), None
            self._host_model = copy.deepcopy(model).eval().cpu()
            get_accelerator(self.eval_device).move_network(self._host_model)

    def _broadcast_initial_state(self) -> None:
        """Broadcast the weights and optimiser state of rank 0, because user factories may differ between ranks."""
        process_group.broadcast_tensors(self.model.state_dict().values())
        optimiser = self.optimiser.optimiser
        optimiser.load_state_dict(process_group.broadcast_object(_move_to_host(optimiser.state_dict())))

    @property
    def _output_model(self) -> nn.Module:
        return self.model if self.moving_average is None else self.moving_average.model

    @property
    def eval_model(self) -> nn.Module:
        """The network that is validated and saved, on `eval_device`: the moving average, if there is one."""
        self._update_host_model()
        return self._output_model if self._host_model is None else self._host_model

    def _update_host_model(self) -> None:
        if self._host_model is not None and not self._host_is_current:
            self._host_model.load_state_dict(_move_to_host(self._output_model.state_dict()))
            self._host_is_current = True

    def __call__(self, batches: Sequence[Batch], step: int) -> StepMetrics:
        """Run one step, and return metrics that are equal on all ranks."""
        # Dropout depends only on the step, so a resumed run needs no generator state.
        self._accelerator.set_seed(
            int(np.random.SeedSequence([self.config.seed, step, self.rank]).generate_state(1)[0])
        )
        self.optimiser.prepare_step(capturable=self._is_captured)
        if self.moving_average is not None:
            self.moving_average.set_decay(step)
        metrics = self._run_on_device(batches) if self.graph is None else self.graph(batches)
        self._accelerator.launch_pending()
        self._host_is_current = False
        self.optimiser.on_step_end()
        return metrics

    def _run_on_device(self, batches: Sequence[Batch]) -> StepMetrics:
        """Run the part of a step that a graph captures. It must not read host values that change between steps."""
        self._batch_norm_snapshot.save_buffers()
        metrics = self.accumulate_gradients(batches)
        with torch.no_grad():
            self.scaler.unscale_(self.optimiser.optimiser)
            norm = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
            skip = ~(norm + metrics["loss"]).isfinite()
            if self.config.clip_grad_norm is not None:
                nn.utils.clip_grads_with_norm_(self._parameters, self.config.clip_grad_norm, norm)
            self.optimiser.step(skip)
            self.scaler.update()
            self._batch_norm_snapshot.restore_buffers_if(skip)
            if self.moving_average is not None:
                self.moving_average.update()
        return metrics | {"grad_norm": norm, "skipped_steps": skip.float()}

    def accumulate_gradients(self, batches: Sequence[Batch]) -> StepMetrics:
        """Accumulate the gradients of `batches`, averaged over ranks. Return the losses and the counters."""
        for parameter in self._parameters:
            parameter.grad = None
        batch_metrics = []
        for batch_number, batch in enumerate(batches, 1):
            defers_sync = batch_number < len(batches) and hasattr(self.objective, "no_sync")
            with self.objective.no_sync() if defers_sync else nullcontext():
                losses = self.objective(batch["image"], Targets.from_batch(batch))
                terms = torch.stack(list(losses.terms.values())) / len(batches)
                loss = terms.sum()
                self.scaler.scale(loss).backward()
            metrics = {"loss": loss.detach()}
            metrics |= {f"loss_{name}": term for name, term in zip(losses.terms, terms.detach(), strict=True)}
            metrics |= dict(zip(COUNTERS, losses.counters, strict=True)) | losses.counts
            batch_metrics.append(metrics)
        process_group.finish_averaging(self.objective)
        if self._packed_gradients is not None:
            compress = self.config.gradient_compression == "bf16"
            process_group.average_over_ranks(self._packed_gradients.fill_with_gradients(self._parameters), compress)
            for parameter, gradient in zip(self._parameters, self._packed_gradients.views, strict=True):
                parameter.grad = gradient
        if len(batch_metrics) == 1:
            return metrics
        sums = (
            torch.stack([value for entry in batch_metrics for value in entry.values()])
            .view(len(batch_metrics), -1)
            .sum(0)
        )
        return dict(zip(metrics, sums, strict=True))

    def broadcast_statistics(self) -> None:
        """Prepare `eval_model` for validation. This is a collective operation.

        Without SyncBatchNorm the running statistics differ between ranks, so those of rank 0 are broadcast.
        """
        if not self.config.sync_batch_norm:
            process_group.broadcast_tensors(self.model.buffers())
            if self.moving_average is not None:
                process_group.broadcast_tensors(self.moving_average.model.buffers())
        self._update_host_model()

    def state_dict(self) -> dict[str, Any]:
        """Return the state without the weights of `eval_model`, which the model file already holds."""
        raw_weights = None if self.moving_average is None else self.model.state_dict()
        state = self.optimiser.state_dict() | {"model": raw_weights, "scaler": self.scaler.state_dict()}
        return state if self._host_model is None else _move_to_host(state)

    def load_state_dict(self, state: dict[str, Any], weights: dict[str, Tensor]) -> None:
        self.close()
        self._output_model.load_state_dict(weights)
        self.model.load_state_dict(state["model"] or weights)
        self._host_is_current = False
        self.optimiser.load_state_dict(state)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def close(self) -> None:
        """Release the graph.

        Call this before the process group is destroyed: NCCL hangs while a graph holds its collectives.
        """
        if self.graph is not None:
            self.graph.reset()
