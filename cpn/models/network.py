"""The dense part of a network, which runs at every pixel, and the heads that cpn adds to celldetection's networks.

The pixel head predicts foreground, overlap and flows. The size head predicts the diameter of an image's objects.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cpn.models.celldetection_import import cd
from cpn.ops.diameters import SIZE_BINS

SHAPE_HEADS = ("location", "fourier", "uncertainty")
SCORE_LAYER_NAME = "core.score_head.block.4"
EXAMPLE_SIZE = 64
#: The minimum width of the pixel head's hidden layer, and the width of the size head's.
_PIXEL_WIDTH, _SIZE_WIDTH = 16, 64


class DenseMaps(NamedTuple):
    #: B x classes x h x w
    logits: Tensor
    #: The input of each shape head that the network has, B x C x h' x w'. Heads that share one get the same tensor.
    features: dict[str, Tensor]
    #: B x (2 x buckets) x H x W displacements in pixels, or None.
    refinement_field: Tensor | None
    #: B x 4 x H x W from the pixel head (foreground logit, overlap logit, flow x, flow y), or None.
    pixels: Tensor | None = None
    #: B x bins x h'' x w'' logits from the size head, or None.
    sizes: Tensor | None = None

    def select_image(self, index: int) -> "DenseMaps":
        slices = {id(features): features[index : index + 1] for features in self.features.values()}
        features = {name: slices[id(features)] for name, features in self.features.items()}
        optional = (
            None if maps is None else maps[index, None] for maps in (self.refinement_field, self.pixels, self.sizes)
        )
        return DenseMaps(self.logits[index, None], features, *optional)


def promote_to_float32(values: Tensor) -> Tensor:
    """Convert `values` to at least fp32: bf16 represents integer coordinates exactly only up to 256."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _resize_maps(values: Tensor, size: Any, mode: str) -> Tensor:
    if values.shape[2:] == tuple(size):
        return values
    with torch.autocast(values.device.type, enabled=False):  # autocast would do it in fp32
        return F.interpolate(values, size, mode=mode)


def _is_plain_unet(backbone: Any) -> bool:
    if type(backbone).forward is not cd.models.unet.BackboneAsUNet.forward or backbone.intermediate_blocks is not None:
        return False
    unet = backbone.unet
    has_custom_blocks = unet.block_interpolate or unet.bridge_block_interpolate or unet.block_cat or unet.cat_order
    return unet.interpolate == "nearest" and unet.extra_blocks is None and not has_custom_blocks


def _run_unet(backbone: Any, images: Tensor, required_levels: set[str]) -> dict[str, Tensor]:
    """Run celldetection's U-Net, decoding only down to `required_levels`.

    Its 1 x 1 convolutions run before the nearest-neighbour upsampling.
    """
    unet = backbone.unet
    encoded = backbone.body(images if backbone.normalize is None else backbone.normalize(images))
    levels = list(encoded.values())
    decoded = {unet.depth: levels[-1]}
    finest = min((i for i, name in enumerate(encoded) if name in required_levels), default=0)
    for i in reversed(range(finest, unet.depth)):
        x = unet.inner_blocks[i](decoded[i + 1])
        if unet.has_lat[i]:
            lateral = levels[i - unet.bridges]
            x = torch.cat([lateral, _resize_maps(x, lateral.shape[2:], "nearest")], 1)
        else:
            x = _resize_maps(x, (2 * x.shape[2], 2 * x.shape[3]), "nearest")
        decoded[i] = unet.layer_blocks[i](x)
    named = {name: decoded[i] for i, name in enumerate(encoded) if i in decoded}
    return named | {f"encoder.{name}": level for name, level in encoded.items()}


def _get_level_names(model: Any, head: str) -> list[str]:
    """Return the names of the backbone levels that `head` reads."""
    names = getattr(model.core, f"{'contour' if head == 'fourier' else head}_features")
    return [names] if isinstance(names, str) else list(names)


def get_pixel_head_level(model: Any) -> str:
    return _get_level_names(model, "refinement")[0]


def run_backbone(model: Any, images: Tensor) -> dict[str, Tensor]:
    backbone = model.core.backbone
    required_levels = {name for head in ("score", "refinement", *SHAPE_HEADS) for name in _get_level_names(model, head)}
    return (
        _run_unet(backbone, images, required_levels)
        if _is_plain_unet(backbone) and "out" not in required_levels
        else backbone(images)
    )


def compute_example_levels(model: Any, in_channels: int) -> dict[str, Tensor]:
    """Return the backbone levels for an empty square of `EXAMPLE_SIZE` pixels, to read their widths and strides."""
    training = model.training
    with torch.no_grad():
        levels = run_backbone(model.eval(), torch.zeros(1, in_channels, EXAMPLE_SIZE, EXAMPLE_SIZE))
    model.train(training)
    return levels


def get_coarsest_level(levels: dict[str, Tensor]) -> Tensor:
    return min(levels.values(), key=lambda level: level.shape[2])


def compute_dense_maps(model: Any, images: Tensor) -> DenseMaps:
    """Run the backbone and the dense heads on B x C x H x W `images` from 0 to 1."""
    core, levels = model.core, run_backbone(model, images)

    def get_features(head: str) -> Tensor:
        names = _get_level_names(model, head)
        return levels[names[0]] if len(names) == 1 else getattr(core, f"{head}_fuse")([levels[n] for n in names])

    refinement_field = None
    if model.refinement and model.refinement_iterations > 0:
        x, size, mode = get_features("refinement"), images.shape[2:], core.refinement_interpolation
        refinement_field = _resize_maps(
            promote_to_float32(core.refinement_head(_resize_maps(x, size, mode) if core.refinement_full_res else x)),
            size,
            mode,
        )
    pixels = None
    if hasattr(model, "pixel_head"):
        pixels = _resize_maps(
            promote_to_float32(model.pixel_head(levels[get_pixel_head_level(model)])), images.shape[2:], "bilinear"
        )
    sizes = promote_to_float32(model.size_head(get_coarsest_level(levels))) if hasattr(model, "size_head") else None
    inputs = {head: get_features(head) for head in SHAPE_HEADS if getattr(core, f"{head}_head") is not None}
    return DenseMaps(
        promote_to_float32(core.score_head(get_features("score"))), inputs, refinement_field, pixels, sizes
    )


def get_head(model: nn.Module, name: str) -> Any:
    return model.get_submodule(f"core.{name}_head")


def get_score_layer(model: nn.Module) -> Any:
    """Return the output convolution of the score head."""
    return model.get_submodule(SCORE_LAYER_NAME)


def add_pixel_head(model: Any, in_channels: int, subpixel: bool = True) -> None:
    """Add `model.pixel_head`, which outputs B x 4 x h x w: the foreground and overlap logits, and the flow's x and y.

    On a coarser level than the input, it predicts each of a cell's pixels if `subpixel`, and else one value for all.
    """
    level = compute_example_levels(model, in_channels)[get_pixel_head_level(model)]
    features, stride = level.shape[1], EXAMPLE_SIZE // level.shape[2] if subpixel else 1
    width = max(_PIXEL_WIDTH, features // 2)
    output_layer = nn.Conv2d(width, 4 * stride**2, 1)
    # Most pixels are background, and few belong to several objects.
    output_layer.bias = nn.Parameter(torch.tensor([-1.0, -4.0, 0.0, 0.0]).repeat_interleave(stride**2))
    hidden_layer = nn.Conv2d(features, width, 3, padding=1, bias=False)
    model.pixel_head = nn.Sequential(hidden_layer, nn.BatchNorm2d(width), nn.ReLU(inplace=True), output_layer)
    if stride > 1:
        model.pixel_head.append(nn.PixelShuffle(stride))
    model.pixel_head.train(model.training)


def add_size_head(model: Any, in_channels: int) -> None:
    """Add `model.size_head`, which outputs B x (1 + bins) x h x w logits on the coarsest level.

    The first logit is for background. Each other is for foreground in an image whose typical diameter is that entry of
    `SIZE_BINS`.
    """
    features = get_coarsest_level(compute_example_levels(model, in_channels)).shape[1]
    layers = nn.Conv2d(features, _SIZE_WIDTH, 1, bias=False), nn.BatchNorm2d(_SIZE_WIDTH), nn.ReLU(inplace=True)
    model.size_head = nn.Sequential(*layers, nn.Conv2d(_SIZE_WIDTH, 1 + len(SIZE_BINS), 1)).train(model.training)
