"""Small operators that remain valid after tracing, for any image size and on any device."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.jit.script_if_tracing
def _arange(count: Tensor, like: Tensor) -> Tensor:
    return torch.arange(int(count), device=like.device)


def arange(count: Any, like: Tensor) -> Tensor:
    """Return 0, 1, ... up to `count`, a number or a traced size, on the device of `like`."""
    return _arange(count if isinstance(count, Tensor) else like[None].shape[0] * count, like)


def get_axis_length(values: Tensor, axis: int) -> Tensor:
    """Return the length of `axis` as a tensor on the device of `values`."""
    return arange(1, values)[0] + values.shape[axis]


def take(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[indices]` for 1D `values` and `indices` of any shape."""
    return values.gather(0, indices.flatten()).view(indices.shape)


def find_nonzero(mask: Tensor) -> Tensor:
    """Return the flat indices at which `mask` is set, after a leading 0. ONNX Runtime fails on some empty arrays."""
    return F.pad(mask.flatten().nonzero()[:, 0], (1, 0))


def sum_by_group(groups: Tensor, values: Tensor, count: Any) -> Tensor:
    """Return the sum of `values` in each of `count` groups."""
    return (arange(count, values) * 0.0).scatter_add(0, groups.flatten(), values.flatten().float())


def pad_symmetric(values: Tensor, axis: int, before: Any, after: Any) -> Tensor:
    """Extend an axis by its mirror image, as NumPy's "symmetric" padding does."""
    length = get_axis_length(values, axis)
    indices = (arange(before + values.shape[axis] + after, values) - before) % (2 * length)
    return values.index_select(axis, torch.minimum(indices, 2 * length - 1 - indices))


def get_interpolation_taps(count: Any, step: float, length: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the (indices, weights) of the lower and upper neighbours for linear interpolation at `count` pixels that
    are `step` apart along an axis of `length`.
    """
    positions = torch.minimum(((arange(count, length) + 0.5) * step - 0.5).clamp(min=0), length - 1.0)
    lower = positions.floor()
    return [(lower.long(), 1 - (positions - lower)), (torch.minimum(lower.long() + 1, length - 1), positions - lower)]
