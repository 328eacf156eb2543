"""Shape heads at selected pixels, and the contours that they propose. Points are (x, y) in input pixels."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cpn.models.batchnorm import normalise_rows
from cpn.models.network import DenseMaps, get_head, promote_to_float32


class Proposals(NamedTuple):
    """The contours that B images propose at P pixels each."""

    #: B x P x 2, and B x P x order x 4 (x cos, x sin, y cos, y sin)
    locations: Tensor
    fourier: Tensor
    #: B x P x S x 2: before refinement, and after each of its steps.
    contours: Tensor
    refined: list[Tensor]
    #: B x P x 4 (left, top, right, bottom); None without that head.
    uncertainty: Tensor | None

    @property
    def final(self) -> Tensor:
        return self.refined[-1] if self.refined else self.contours


def _gather_patches(features: Tensor, convolution: Any, rows: Tensor, columns: Tensor) -> Tensor:
    """Return the input patches of `convolution` at the B x P outputs (`rows`, `columns`), as (B x P) x (k x k x C)."""
    (k, _), (stride, _), (padding, _) = convolution.kernel_size, convolution.stride, convolution.padding
    padded = F.pad(features.permute(0, 2, 3, 1), (0, 0, padding, padding, padding, padding))
    batch_size, height, width, channels = padded.shape
    offsets = torch.arange(k, device=features.device)
    corners = (
        torch.arange(batch_size, device=features.device)[:, None] * height + rows * stride
    ) * width + columns * stride
    index = corners.reshape(-1, 1) + (offsets[:, None] * width + offsets).flatten()
    return padded.reshape(-1, channels).index_select(0, index.flatten()).view(-1, k * k * channels)


def _view_weight_as_matrix(convolution: Any) -> Tensor:
    """Return the weight as outputs x (k x k x C): a view of channels-last weights, whose gradient keeps that layout."""
    return convolution.weight.permute(0, 2, 3, 1).flatten(1)


class _HeadLayers(NamedTuple):
    """The layers of one of celldetection's heads, in order."""

    convolution: Any
    norm: Any
    activation: Any
    dropout: Any
    output_convolution: Any
    output_activation: Any


def _convolve_at_pixels(
    heads: dict[str, _HeadLayers], maps: DenseMaps, rows: Tensor, columns: Tensor
) -> dict[str, Tensor]:
    """Return each head's first convolution at the selected pixels, as (B x P) x channels.

    The dense convolution becomes a product with gathered patches, which heads with the same input share.
    """
    heads_by_input: dict[tuple[int, Any], list[str]] = {}
    for name, layers in heads.items():
        heads_by_input.setdefault((id(maps.features[name]), layers.convolution.kernel_size), []).append(name)
    hidden: dict[str, Tensor] = {}
    for names in heads_by_input.values():
        convolutions = [heads[name].convolution for name in names]
        weight = torch.cat([_view_weight_as_matrix(layer) for layer in convolutions])
        patches = _gather_patches(maps.features[names[0]], convolutions[0], rows, columns)
        joint = F.linear(patches, weight, torch.cat([layer.bias for layer in convolutions]))
        hidden.update(zip(names, joint.split([layer.out_channels for layer in convolutions], 1), strict=True))
    return hidden


def _run_shape_heads(
    model: Any, maps: DenseMaps, rows: Tensor, columns: Tensor, valid: Tensor | None
) -> dict[str, Tensor]:
    """Return each shape head's output at the selected pixels, as B x P x channels."""
    heads = {
        name: _HeadLayers._make((*get_head(model, name).block, get_head(model, name).activation))
        for name in maps.features
    }
    hidden = _convolve_at_pixels(heads, maps, rows, columns)
    with torch.autocast(rows.device.type, enabled=False):
        norms = [heads[name].norm for name in hidden]
        if valid is not None and norms[0].training:
            normalised = normalise_rows(norms, list(hidden.values()), valid.flatten())
        else:
            normalised = [
                F.batch_norm(
                    promote_to_float32(x), norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps
                )
                for norm, x in zip(norms, hidden.values(), strict=True)
            ]
        outputs = {}
        for name, x in zip(hidden, normalised, strict=True):
            layers = heads[name]
            x = layers.activation(x).view(*rows.shape, x.shape[1])
            if layers.dropout.training:  # whole channels of an image are dropped, as in the dense head
                x = x * layers.dropout(x.new_ones(len(x), x.shape[2], 1, 1)).view(len(x), 1, -1)
            outputs[name] = layers.output_activation(
                F.linear(x, _view_weight_as_matrix(layers.output_convolution), layers.output_convolution.bias)
            )
    return outputs


def to_contours(fourier: Tensor, locations: Tensor, sampling: Tensor) -> Tensor:
    """Return the B x P x S x 2 points of Fourier contours at the B x S parameters `sampling` (0 to 1)."""
    batch_size, count, order, _ = fourier.shape
    angles = 2 * math.pi * torch.arange(1, order + 1, device=fourier.device)[:, None] * sampling[:, None]
    basis = torch.stack([angles.cos(), angles.sin()], 2).flatten(1, 2)
    coefficients = (
        fourier.view(batch_size, count, order, 2, 2).transpose(2, 3).reshape(batch_size, 2 * count, 2 * order)
    )
    return ((coefficients @ basis).view(batch_size, count, 2, -1) + locations[..., None]).transpose(2, 3)


def _clamp_to_image(contours: Tensor, size: tuple[int, int]) -> Tensor:
    x, y = contours.unbind(-1)
    return torch.stack([x.clamp(0, size[1] - 1), y.clamp(0, size[0] - 1)], 2).transpose(2, 3)


def _refine_contours(contours: Tensor, field: Tensor, sampling: Tensor, iterations: int) -> list[Tensor]:
    """Move each point to its nearest pixel and then by the field there, blending the two nearest buckets."""
    batch_size, channels, height, width = field.shape
    buckets, device = channels // 2, field.device
    flat = field.permute(0, 2, 3, 1).reshape(-1)
    bucket_position = (sampling * buckets - 0.5)[:, None, None]
    lower, blend = bucket_position.floor().long(), bucket_position - bucket_position.floor()
    base = (torch.arange(batch_size, device=device) * (height * width * channels)).view(-1, 1, 1, 1)
    base = base + torch.arange(2, device=device)[:, None]
    refined = []
    for _ in range(iterations):
        # B x P x 2 x S.
        points = _clamp_to_image(contours.detach().nan_to_num().round(), (height, width)).transpose(2, 3)
        x, y = points.long().split(1, 2)
        pixel = (y * width + x) * channels
        displacement = flat.index_select(0, (pixel + (base + lower % buckets * 2)).flatten()).view(points.shape)
        if buckets > 1:
            upper = flat.index_select(0, (pixel + (base + (lower + 1) % buckets * 2)).flatten()).view(points.shape)
            displacement = torch.lerp(displacement, upper, blend)
        contours = _clamp_to_image((points + displacement).transpose(2, 3), (height, width))
        refined.append(contours)
    return refined


def propose_contours(
    model: Any, maps: DenseMaps, size: tuple[int, int], pixels: Tensor, sampling: Tensor, valid: Tensor | None = None
) -> Proposals:
    """Return the proposals at B x P `pixels`, which are flat indices into the score map.

    `valid` excludes padding from the batch statistics.
    """
    height, width = maps.logits.shape[2:]
    rows, columns = pixels // width, pixels % width
    outputs = _run_shape_heads(model, maps, rows, columns, valid)
    with torch.autocast(pixels.device.type, enabled=False):
        scale_x, scale_y = size[1] / width, size[0] / height
        dx, dy = outputs["location"].unbind(-1)
        locations = torch.stack([(columns + dx) * scale_x, (rows + dy) * scale_y], -1)
        x_coefficients, y_coefficients = outputs["fourier"].unflatten(-1, (-1, 4))[:, :, : model.order].chunk(2, -1)
        fourier = torch.cat([x_coefficients * scale_x, y_coefficients * scale_y], -1)
        contours = to_contours(fourier, locations, sampling)
        if maps.refinement_field is None:
            return Proposals(locations, fourier, _clamp_to_image(contours, size), [], outputs.get("uncertainty"))
        refined = _refine_contours(contours, maps.refinement_field, sampling, model.refinement_iterations)
    return Proposals(locations, fourier, contours, refined, outputs.get("uncertainty"))


def to_boxes(contours: Tensor) -> Tensor:
    return torch.cat([contours.min(-2).values, contours.max(-2).values], -1)
