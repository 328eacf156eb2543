"""The part of a detector that is exported to ONNX: the network, and its shape heads at the selected pixels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from cpn.models.network import DenseMaps, compute_dense_maps, get_head
from cpn.models.proposals import to_contours
from cpn.prediction.detectors.torch_detector import ScoreMaps

#: The dynamic axes of each input and output.
INPUTS = {
    "tile": {1: "height", 2: "width"},
    "lowest_score": {},
    "core": {},
    "sampling": {0: "samples"},
    "peak_score": {},
}
_OUTPUTS = {
    "foreground": {0: "score_height", 1: "score_width"},
    "cells": {0: "proposals"},
    "scores": {0: "proposals"},
    "classes": {0: "proposals"},
    "contours": {0: "proposals", 2: "samples"},
    "uncertainty": {0: "proposals"},
    "field": {1: "height", 2: "width"},
    "pixels": {0: "height", 1: "width"},
    "sizes": {1: "coarse_height", 2: "coarse_width"},
    "class_probabilities": {0: "score_height", 1: "score_width"},
}


class _AveragePool(nn.Module):
    """`nn.AdaptiveAvgPool2d`, which ONNX lacks, as two matrix products."""

    rows: int
    columns: int

    def __init__(self, size: Any) -> None:
        super().__init__()
        self.rows, self.columns = (size, size) if isinstance(size, int) else size

    @staticmethod
    def _build_pooling_matrix(bins: int, length: int) -> Tensor:
        """Return the `bins` x `length` matrix that averages each bin."""
        bin_index, position = torch.arange(bins)[:, None], torch.arange(length)
        is_in_bin = ((position + 1) * bins > bin_index * length) & (position * bins < (bin_index + 1) * length)
        return is_in_bin.float() / is_in_bin.float().sum(1, keepdim=True)

    def forward(self, x: Tensor) -> Tensor:
        return (
            self._build_pooling_matrix(self.rows, x.shape[2])
            @ x
            @ self._build_pooling_matrix(self.columns, x.shape[3]).T
        )


class _PixelShuffle(nn.Module):
    """A 1 x 1 convolution and `nn.PixelShuffle`, in a form that moves whole pixels. ONNX Runtime's operator moves
    single elements, which is several times slower.
    """

    def __init__(self, convolution: Any, factor: int) -> None:
        super().__init__()
        self.convolution, self.factor = convolution, factor
        order = torch.arange(convolution.out_channels).view(-1, factor**2).T.flatten()
        convolution.weight.data, convolution.bias.data = convolution.weight.data[order], convolution.bias.data[order]

    def forward(self, x: Tensor) -> Tensor:
        (height, width), factor = x.shape[2:], self.factor
        channels = self.convolution.out_channels // factor**2
        rows = self.convolution(x).permute(0, 2, 3, 1).reshape(height, width, factor, factor * channels).transpose(1, 2)
        return rows.reshape(1, factor * height, factor * width, channels).permute(0, 3, 1, 2)


class DetectorGraph(nn.Module):
    def __init__(self, network: Any, with_pixels: bool) -> None:
        """Wrap `network`, which must be in evaluation mode and is modified in place."""
        super().__init__()
        self.network = network
        for name, module in list(network.named_modules()):
            if isinstance(module, nn.AdaptiveAvgPool2d) and module.output_size not in (1, (1, 1)):
                network.set_submodule(name, _AveragePool(module.output_size))
        if hasattr(network, "pixel_head") and isinstance(network.pixel_head[-1], nn.PixelShuffle):
            *layers, last, shuffle = network.pixel_head
            network.pixel_head = nn.Sequential(*layers, _PixelShuffle(last, shuffle.upscale_factor))
        has_output = {
            "uncertainty": network.core.uncertainty_head is not None,
            "field": network.refinement and network.refinement_iterations > 0,
            "pixels": with_pixels,
            "sizes": hasattr(network, "size_head"),
            "class_probabilities": network.score_channels > 1,
        }
        self.outputs = {name: axes for name, axes in _OUTPUTS.items() if has_output.get(name, True)}
        self.first_layers = nn.ModuleDict()
        for name in ("location", "fourier", *(["uncertainty"] if has_output["uncertainty"] else [])):
            convolution, norm, *_ = get_head(network, name).block
            self.first_layers[name] = fuse_conv_bn_eval(convolution, norm)
        self.eval()

    def _convolve_at(self, names: list[str], features: Tensor, rows: Tensor, columns: Tensor) -> list[Tensor]:
        """Apply the first layer of heads that share an input at `rows` and `columns`, giving P x channels each.

        The kernel is applied one tap at a time, so it never needs more memory than the input, for any number of pixels.
        """
        layers: list[Any] = [self.first_layers[name] for name in names]
        size, stride, padding = layers[0].kernel_size[0], layers[0].stride[0], layers[0].padding[0]
        weight = torch.cat([layer.weight for layer in layers]).permute(2, 3, 1, 0)
        padded = F.pad(features.permute(0, 2, 3, 1), (0, 0, *(padding,) * 4))
        flat, width = padded.reshape(-1, weight.shape[2]), padded.shape[2]
        corners = (rows * width + columns) * stride
        total = torch.cat([layer.bias for layer in layers])
        for dy in range(size):
            for dx in range(size):
                total = total + flat.index_select(0, corners + (dy * width + dx)) @ weight[dy, dx]
        return list(total.split([layer.out_channels for layer in layers], 1))

    def apply_heads(self, maps: DenseMaps, rows: Tensor, columns: Tensor) -> dict[str, Tensor]:
        heads_by_input: dict[tuple[int, Any], list[str]] = {}
        for name, features in maps.features.items():
            heads_by_input.setdefault((id(features), self.first_layers[name].kernel_size), []).append(name)
        outputs = {}
        for names in heads_by_input.values():
            for name, x in zip(names, self._convolve_at(names, maps.features[names[0]], rows, columns), strict=True):
                module = get_head(self.network, name)
                _, _, activation, _, last = module.block
                outputs[name] = module.activation(activation(x) @ last.weight.flatten(1).T + last.bias)
        return outputs

    def forward(
        self, tile: Tensor, lowest_score: Tensor, core: Tensor, sampling: Tensor, peak_score: Tensor
    ) -> tuple[Tensor, ...]:
        """Detect in `tile` (1 x H x W x C) within `core` (top, left, bottom, right). Contours are P x 2 x S and
        unrefined.
        """
        maps = compute_dense_maps(self.network, tile.permute(0, 3, 1, 2))
        score_maps = ScoreMaps.from_logits(maps.logits[0])
        (height, width), (tile_height, tile_width) = score_maps.scores.shape, tile.shape[1:3]
        is_selected = score_maps.select_above(lowest_score, core.unbind(), (tile_height, tile_width))
        if "pixels" in self.outputs:
            is_selected = is_selected | score_maps.find_peaks(peak_score)
        indices = is_selected.flatten().nonzero()[:, 0]
        rows, columns = indices // width, indices % width
        heads = self.apply_heads(maps, rows, columns)
        # Add a dummy row, since ONNX Runtime cannot reshape or multiply some empty arrays.
        locations = F.pad(torch.stack([columns, rows], 1) + heads["location"], (0, 0, 0, 1))
        fourier = F.pad(heads["fourier"][:, : 4 * self.network.order], (0, 0, 0, 1)).view(1, -1, self.network.order, 4)
        scale = torch.stack([torch.as_tensor(tile_width / width), torch.as_tensor(tile_height / height)])
        contours = to_contours(fourier * scale[[0, 0, 1, 1]], (locations * scale)[None], sampling[None])
        results: dict[str, Any] = {
            "foreground": score_maps.scores,
            "cells": indices,
            "scores": score_maps.scores.flatten()[indices],
            "classes": score_maps.classes.flatten()[indices].int(),
            "contours": contours.transpose(2, 3)[0, :-1],
            "uncertainty": heads.get("uncertainty"),
            "field": None if maps.refinement_field is None else maps.refinement_field[0],
            "pixels": None if maps.pixels is None else maps.pixels.permute(0, 2, 3, 1)[0],
            "sizes": None if maps.sizes is None else maps.sizes[0].softmax(0),
            "class_probabilities": score_maps.class_probabilities,
        }
        return tuple(results[name] for name in self.outputs)
