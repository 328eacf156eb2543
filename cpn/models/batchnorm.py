"""Batch normalisation over all ranks, on CPUs and GPUs, with one all-reduce per pass and no wait for the host."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cpn.distributed import process_group
from cpn.ops import batch_statistics
from cpn.utils.errors import InputError

AnyBatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
#: From this channel count on, a single rank uses torch's CPU kernels, which are then vectorised and also threaded.
_MIN_WIDE_CHANNEL_COUNT = 32
#: The minimum number of values in a row of the CPU kernels.
_ROW_LENGTH = 128


def _make_contiguous(x: Tensor) -> Tensor:
    channels_last = x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last)
    return x if channels_last else x.contiguous()


class _CudaBatchNormFunction(torch.autograd.Function):
    """The kernels of `torch.nn.SyncBatchNorm`, without its wait for the host."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, input_bias: Tensor | None, layer: Any, relu: bool
    ) -> Tensor:
        x, channel_count = _make_contiguous(x), x.shape[1]
        running = layer.running_mean, layer.running_var
        mean, inverse_std = torch.batch_norm_stats(x, layer.eps)
        local = torch.cat([mean, inverse_std, mean.new_full((1,), x.numel() // channel_count)])
        rank, rank_count = process_group.get_rank(), process_group.get_world_size()
        table = process_group.sum_over_ranks(F.pad(local[None], (0, 0, rank, rank_count - 1 - rank)))
        means, inverse_stds, counts = table[:, :channel_count], table[:, channel_count:-1], table[:, -1]
        mean, inverse_std = torch.batch_norm_gather_stats_with_counts(
            x, means, inverse_stds, *running, layer.momentum, layer.eps, counts
        )
        counts = counts.to(torch.int32)
        result = torch.batch_norm_elemt(x, weight, bias, mean, inverse_std, layer.eps)
        if input_bias is not None:
            layer.running_mean.add_(input_bias, alpha=layer.momentum)
        ctx.save_for_backward(x, weight, mean, inverse_std, counts, result.relu_() if relu else None)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_std, counts, activated = ctx.saved_tensors
        if activated is not None:
            gradient = torch.ops.aten.threshold_backward(gradient, activated, 0)
        layout = torch.contiguous_format if x.is_contiguous() else torch.channels_last
        gradient = gradient.contiguous(memory_format=layout)
        sum_dy, sum_dy_xmu, grad_weight, grad_bias = torch.batch_norm_backward_reduce(
            gradient, x, mean, inverse_std, weight, True, True, True
        )
        sum_dy, sum_dy_xmu = process_group.sum_over_ranks(torch.cat([sum_dy, sum_dy_xmu])).chunk(2)
        grad_x = torch.batch_norm_backward_elemt(gradient, x, mean, inverse_std, weight, sum_dy, sum_dy_xmu, counts)
        return grad_x, grad_weight, grad_bias, torch.zeros_like(weight) if ctx.needs_input_grad[3] else None, None, None


def _to_rows(x: Tensor, dtype: torch.dtype, row_length: int) -> np.ndarray:
    """Return B x C x ... values as rows of channels-last pixels: a view, if `x` has that layout and type."""
    return np.ascontiguousarray(np.moveaxis(x.detach().to(dtype).numpy(), 1, -1)).reshape(-1, row_length)


def _allocate_channels_last(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_permuted(shape, (0, *range(2, len(shape)), 1), dtype=dtype)


def _tile_table(first: np.ndarray, second: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Repeat two arrays of C values for each pixel of a row, giving 2 x W values."""
    table = np.empty((2, rows.shape[1] // len(first), len(first)), rows.dtype)
    table[0], table[1] = first, second
    return table.reshape(2, -1)


class _CpuBatchNormFunction(torch.autograd.Function):
    """Two passes over the values in each direction, ReLU included, in at least fp32."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, input_bias: Tensor | None, layer: Any, relu: bool
    ) -> Tensor:
        channel_count = x.shape[1]
        pixel_count = x.numel() // channel_count
        row_length = channel_count * math.gcd(pixel_count, 1 << ((_ROW_LENGTH - 1) // channel_count).bit_length())
        rows, sums = _to_rows(x, weight.dtype, row_length), np.zeros(2 * channel_count + 1)
        sums[-1] = pixel_count
        batch_statistics.accumulate_moments(rows, np.zeros((2, row_length)), sums)
        process_group.sum_over_ranks(torch.from_numpy(sums))
        count = sums[-1]
        with np.errstate(all="ignore"):  # a step with non-finite values is skipped later
            mean = sums[:channel_count] / count
            variance = np.maximum(sums[channel_count:-1] / count - mean * mean, 0)
            biased_mean = mean if input_bias is None else mean + input_bias.detach().numpy()
            running_mean, running_variance = layer.running_mean.numpy(), layer.running_var.numpy()
            running_mean += layer.momentum * (biased_mean - running_mean)
            running_variance += layer.momentum * (variance * count / (count - 1) - running_variance)
            inverse_std = (variance + layer.eps) ** -0.5
            scale = weight.detach().numpy() * inverse_std
            table = _tile_table(scale, bias.detach().numpy() - mean * scale, rows)
        floor = rows.dtype.type(0 if relu else -np.inf)
        result = _allocate_channels_last(x.shape, weight.dtype)
        batch_statistics.normalise(rows, table, floor, _to_rows(result, result.dtype, row_length))
        ctx.save_for_backward(x)
        ctx.state = table, floor, mean, inverse_std, scale, count, weight.dtype
        return result.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (table, floor, mean, inverse_std, scale, count, dtype) = ctx.saved_tensors, ctx.state
        grad_x = _allocate_channels_last(x.shape, dtype)
        rows, grad_output_rows, grad_input_rows = (
            _to_rows(values, dtype, table.shape[1]) for values in (x, gradient, grad_x)
        )
        sums = np.zeros((2, len(mean)))
        batch_statistics.accumulate_gradient_sums(
            rows, grad_output_rows, table, floor, np.zeros(table.shape), sums.ravel()
        )
        with np.errstate(all="ignore"):
            sums[1] = (sums[1] - mean * sums[0]) * inverse_std
            grad_bias, grad_weight = (torch.from_numpy(values.astype(rows.dtype)) for values in sums)
            process_group.sum_over_ranks(torch.from_numpy(sums))
            slope = -scale * inverse_std * sums[1] / count
            correction = _tile_table(slope, -scale * sums[0] / count - mean * slope, rows)
        batch_statistics.compute_input_gradient(rows, grad_output_rows, table, floor, correction, grad_input_rows)
        grad_input_bias = torch.zeros_like(grad_bias) if ctx.needs_input_grad[3] else None
        return grad_x.to(x.dtype), grad_weight, grad_bias, grad_input_bias, None, None


#: Both passes for each type of device. They take the arguments of `SyncBatchNormMixin.apply_kernel`, and update the
#: layer's running mean and variance. Ranks may hold different numbers of values.
_KERNELS: dict[str, Any] = {"cpu": _CpuBatchNormFunction, "cuda": _CudaBatchNormFunction}


def _compute_moments(sums: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean, biased variance and count from [sum of x (C), sum of x squared (C), count]."""
    count = sums[-1].detach()
    mean, mean_square = (sums / count.clamp(min=1))[:-1].view(2, -1)
    return mean.to(dtype), torch.addcmul(mean_square, mean, mean, value=-1).to(dtype).relu(), count.to(dtype)


@torch.no_grad()
def _update_running_statistics(norms: Sequence[Any], mean: Tensor, variance: Tensor, count: Tensor) -> None:
    """Update the running statistics of `norms` as torch does, from their concatenated `mean` and `variance`.

    A `count` below two leaves them unchanged.
    """
    widths, has_variance = [norm.num_features for norm in norms], (count > 1).to(mean.dtype)
    unbiased = variance * (count / (count - 1).clamp(min=1))
    for norm, layer_mean, layer_variance in zip(norms, mean.split(widths), unbiased.split(widths), strict=True):
        if norm.running_mean is not None:
            norm.num_batches_tracked += 1
            weight = has_variance / norm.num_batches_tracked if norm.momentum is None else has_variance * norm.momentum
            norm.running_mean.lerp_(layer_mean, weight)
            norm.running_var.lerp_(layer_variance, weight)


def _normalise_with_plain_operators(norm: Any, input: Tensor) -> Tensor:
    """Normalise without a special kernel. This supports every layer setting, but is slow unless it is compiled."""
    x = input.to(torch.promote_types(input.dtype, torch.float32)).movedim(1, -1)
    variance, mean = (part.double() for part in torch.var_mean(x, tuple(range(x.ndim - 1)), correction=0))
    sums = torch.cat([mean, variance + mean * mean, mean.new_ones(1)]) * (x.numel() // x.shape[-1])
    mean, variance, count = _compute_moments(process_group.differentiable_sum(sums), x.dtype)
    _update_running_statistics([norm], mean, variance, count)
    x = (x - mean) * (variance + norm.eps).rsqrt()
    return (x * norm.weight + norm.bias if norm.affine else x).movedim(-1, 1).to(input.dtype)


class SyncBatchNormMixin(nn.Module):
    """A mixin for BatchNorm classes that makes their batch statistics span all ranks."""

    def forward(self: Any, input: Tensor) -> Tensor:
        if self.has_kernel(input):
            return self.apply_kernel(input)
        # torch's layer rejects one value per channel, and without a momentum it reads its counter on the host.
        torch_supports_input = input.numel() > self.num_features and self.momentum is not None
        if not self.training or (process_group.is_single_rank() and torch_supports_input):
            return super().forward(input)
        return _normalise_with_plain_operators(self, input)

    def has_kernel(self: Any, input: Tensor) -> bool:
        """Return whether `apply_kernel` serves this layer in its current mode, for a batch like `input`."""
        is_standard = self.affine and self.track_running_stats and self.momentum is not None
        if not (self.training and is_standard) or torch.compiler.is_compiling():
            return False
        is_narrow_on_cpu = input.is_cpu and len(input) > 1 and self.num_features < _MIN_WIDE_CHANNEL_COUNT
        return is_narrow_on_cpu or not process_group.is_single_rank()

    def apply_kernel(self: Any, input: Tensor, input_bias: Tensor | None = None, relu: bool = False) -> Tensor:
        """Normalise `input` (B x C x ...) plus `input_bias` (C) with batch statistics, and optionally apply a ReLU.

        The batch mean cancels `input_bias`, so it only enters the running mean, and its gradient is zero.
        """
        self.num_batches_tracked.add_(1)
        return _KERNELS[input.device.type].apply(input, self.weight, self.bias, input_bias, self, relu)


class SyncBatchNorm(SyncBatchNormMixin, nn.SyncBatchNorm):
    """A `torch.nn.SyncBatchNorm` in its state and results. torch's class waits for the host in every layer."""


class CpuSyncBatchNorm(SyncBatchNormMixin, nn.BatchNorm2d):
    """The same layer for CPUs, where DDP rejects every subclass of `torch.nn.SyncBatchNorm`."""


class _ActivatedBatchNormMixin(SyncBatchNormMixin):
    """A mixin for timm's BatchNormAct2d, which includes its activation."""

    act: nn.Module
    drop: nn.Module

    def forward(self, input: Tensor) -> Tensor:
        return self.act(self.drop(super().forward(input)))


def _is_fusable(convolution: Any, norm: Any) -> bool:
    """Return whether the layers are exactly the standard ones, without hooks that fusing them would skip."""
    is_standard = type(convolution) is nn.Conv2d and type(norm) in (SyncBatchNorm, CpuSyncBatchNorm)
    return is_standard and not any(layer._forward_hooks or layer._forward_pre_hooks for layer in (convolution, norm))


class FusedSequential(nn.Sequential):
    """Fuses a convolution's bias and a following ReLU into the kernel of the BatchNorm between them.

    This saves their passes over the activations.
    """

    def forward(self, input: Tensor) -> Tensor:
        layers: list[Any] = list(self)
        while layers:
            layer = layers.pop(0)
            if not (layers and _is_fusable(layer, layers[0]) and layers[0].has_kernel(input)):
                input = layer(input)
                continue
            relu = len(layers) > 1 and type(layers[1]) is nn.ReLU
            input = layers[0].apply_kernel(layer._conv_forward(input, layer.weight, None), layer.bias, relu)
            del layers[: 1 + relu]
        return input


def convert_batch_norms(module: nn.Module, device: torch.device) -> None:
    """Replace each BatchNorm inside `module`, and fuse it with the adjacent layers of a plain `nn.Sequential`.

    The parameters and the keys of the state dict are unchanged.
    """
    for name, child in module.named_children():
        if not isinstance(child, AnyBatchNorm):
            convert_batch_norms(child, device)
            is_plain = type(child).forward is nn.Sequential.forward
            if is_plain and any(_is_fusable(*pair) for pair in itertools.pairwise(child._modules.values())):
                fused = FusedSequential()
                vars(fused).update(vars(child))  # layers, hooks, mode and attributes such as out_channels
                setattr(module, name, fused)
            continue
        norm_class: Any = SyncBatchNorm if device.type == "cuda" else CpuSyncBatchNorm
        if norm_class is CpuSyncBatchNorm and isinstance(child, nn.BatchNorm1d | nn.BatchNorm3d):
            norm_class = type(norm_class.__name__, (SyncBatchNormMixin, type(child)), {})
        if hasattr(child, "act"):
            norm_class = type(f"{norm_class.__name__}Act", (_ActivatedBatchNormMixin, norm_class), {})
        sync_norm = norm_class(child.num_features, child.eps, child.momentum, child.affine, child.track_running_stats)
        members = [*child.named_parameters(recurse=False), *child.named_buffers(recurse=False), *child.named_children()]
        for key, value in members:
            setattr(sync_norm, key, value)
        setattr(module, name, sync_norm.train(child.training))


def check_capturable(model: nn.Module) -> None:
    """Raise `InputError` if a layer reads a value on the host in training, which a captured step cannot do."""
    for layer in model.modules():
        if isinstance(layer, AnyBatchNorm) and not isinstance(layer, SyncBatchNormMixin) and layer.momentum is None:
            raise InputError(
                'With "cuda_graph" or --device xla, a BatchNorm without a momentum needs "sync_batch_norm": true.'
            )


def normalise_rows(norms: Sequence[Any], inputs: Sequence[Tensor], valid: Tensor) -> list[Tensor]:
    """Apply each BatchNorm to its N x C input in training mode, with statistics from the `valid` (N) rows only.

    All layers share one all-reduce.
    """
    x = torch.cat(list(inputs), 1)
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    masked = x * valid[:, None]
    sums = torch.cat([masked.sum(0), (masked * x).sum(0), valid.sum(0, keepdim=True, dtype=x.dtype)]).double()
    if isinstance(norms[0], SyncBatchNormMixin):
        sums = process_group.differentiable_sum(sums)
    mean, variance, count = _compute_moments(sums, x.dtype)
    _update_running_statistics(norms, mean, variance, count)
    weight, bias = torch.cat([norm.weight for norm in norms]), torch.cat([norm.bias for norm in norms])
    scale = weight * (variance + norms[0].eps).rsqrt()
    normalised = torch.addcmul(torch.addcmul(bias, mean, scale, value=-1), x, scale)
    return [part.clone() for part in normalised.split([norm.num_features for norm in norms], 1)]
