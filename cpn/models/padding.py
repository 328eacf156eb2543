"""Replicate padding for training crops, so that a network does not learn to rely on the zeros around a small crop.

On a coarse level, every position of a crop is near its edge, whereas most positions of a large image are not. Repeating
the edge values instead gives nearly the features that the crop would have inside a wide, empty field. Other crops keep
the zeros, which prediction uses at the border of an image.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

#: Finer levels keep their padding: it affects only a narrow margin, and replacing it would copy large maps.
_MIN_STRIDE = 8


class ReplicatePadding(TorchFunctionMode):
    """Within this context, the coarse convolutions repeat the edges of the crops that `is_replicated` (B) selects."""

    def __init__(self, is_replicated: Tensor, crop_width: int) -> None:
        super().__init__()
        self.is_replicated, self.crop_width = is_replicated, crop_width

    def _pad_axis(self, features: Tensor, axis: int, width: int) -> Tensor:
        """Concatenate the margins: the gradient of `F.pad(mode="replicate")` fails to compile in channels-last."""
        first, last = (features.narrow(axis, index, 1) * self.is_replicated[:, None, None, None] for index in (0, -1))
        return torch.cat([first] * width + [features] + [last] * width, axis)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.conv2d and len(args) > 4 and isinstance(args[4], tuple) and any(args[4]):  # as nn.Conv2d calls it
            features, weight, bias, stride, (rows, columns), *others = args
            if features.shape[3] * _MIN_STRIDE <= self.crop_width and len(features) == len(self.is_replicated):
                padded = self._pad_axis(self._pad_axis(features, 2, rows), 3, columns)
                args = padded, weight, bias, stride, 0, *others
        return func(*args, **kwargs or {})
