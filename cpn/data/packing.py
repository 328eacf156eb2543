"""The compact format in which samples pass from loader workers to the training device.

`image` becomes 16-bit fixed-point `planes`, and `cover` and `flows` one byte per pixel.
"""

import math

import numpy as np
import torch
from torch import Tensor

from cpn.data.pointwise import INTENSITY_SCALE, quantise_intensities
from cpn.ops.jit import jit

#: A pixel code below this is a flow direction inside one object. From here on, it is `_COVER_OFFSET + cover`.
_DIRECTION_COUNT = 248
_COVER_OFFSET = _DIRECTION_COUNT + 1
_RADIANS_PER_CODE = 2 * math.pi / _DIRECTION_COUNT


@jit(fastmath=True, error_model="numpy")
def _encode_pixels(cover: np.ndarray, flow_x: np.ndarray, flow_y: np.ndarray, codes: np.ndarray) -> None:
    """Fill `codes` from flat arrays. A polynomial replaces `arctan2`, within 0.002 radians, so the loop vectorises."""
    f32 = np.float32
    for i in range(len(codes)):
        x, y = abs(flow_x[i]), abs(flow_y[i])
        slope = min(x, y) / max(x, y, f32(1e-6))
        angle = slope * (f32(math.pi / 4) + (f32(1) - slope) * (f32(0.2447) + f32(0.0663) * slope))
        code = np.int32(angle * f32(1 / _RADIANS_PER_CODE) + f32(0.5))
        code = np.int32(_DIRECTION_COUNT // 4 - code) if y > x else code
        code = np.int32(_DIRECTION_COUNT // 2 - code) if flow_x[i] < 0 else code
        code = np.int32(_DIRECTION_COUNT - code) if (flow_y[i] < 0) & (code > 0) else code
        codes[i] = code if (cover[i] == 1) & (x + y > f32(0.5)) else np.int32(_COVER_OFFSET + cover[i])


def _pack_image(image: np.ndarray) -> np.ndarray:
    """Convert H x W x C intensities from 0 to 1 to C x H x W int16. A broadcast grey channel stays broadcast."""
    planes = image.transpose(2, 0, 1)
    packed = quantise_intensities(planes[:1] if planes.strides[0] == 0 else planes)
    strides = packed.strides if len(packed) == len(planes) else (0, *packed.strides[1:])
    return np.ndarray(planes.shape, np.int16, packed, strides=strides)


def pack_sample(sample: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Convert a sample to the compact format. Flows are kept only where `cover` is 1, as the loss needs no others."""
    packed = dict(sample)
    packed["planes"] = _pack_image(packed.pop("image"))
    if "flows" in sample:
        cover, (flow_x, flow_y) = packed.pop("cover"), packed.pop("flows")
        packed["pixel_codes"] = np.empty(cover.shape, np.uint8)
        _encode_pixels(cover.ravel(), flow_x.ravel(), flow_y.ravel(), packed["pixel_codes"].ravel())
    return packed


def unpack_batch(packed: dict[str, Tensor]) -> dict[str, Tensor]:
    """Expand a batch of packed samples on its device into `image` and the fields of `cpn.models.losses.Targets`.

    All operations are elementwise, so shapes are static and nothing synchronises with the host.
    """
    batch = dict(packed)
    batch["image"] = batch.pop("planes").float() / INTENSITY_SCALE
    if "pixel_codes" in packed:
        codes = batch.pop("pixel_codes").float()
        has_flow, angles = codes < _DIRECTION_COUNT, codes * _RADIANS_PER_CODE
        batch["cover"] = (codes - _COVER_OFFSET).masked_fill(has_flow, 1).to(torch.int8)
        batch["flows"] = torch.stack([angles.cos(), angles.sin()], 1) * has_flow[:, None]
    return batch
