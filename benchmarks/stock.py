"""The celldetection 0.4.9 baseline: as published, or tuned with mixed precision, channels-last and fused Adam."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpn.config.settings import Config, ResolvedConfig
from cpn.models.architecture import Architecture
from cpn.models.build import load_matching_weights
from cpn.models.celldetection_import import cd
from cpn.training.network import make_network


def build_stock_model(architecture: Architecture, weights: dict[str, Tensor]) -> Any:
    """Build the unmodified celldetection model of `architecture`, and load `weights` into it."""
    model = getattr(cd.models, architecture.name)(**copy.deepcopy(architecture.kwargs))
    if missing := load_matching_weights(model, weights):
        raise ValueError(f"`weights` has no values for the layers {missing}.")
    return model


def build_untrained_model(config: ResolvedConfig) -> Any:
    """Build the celldetection model of `config`, with the initial weights that cpn would use."""
    initial = make_network(config, torch.device("cpu"))
    return build_stock_model(initial.architecture, initial.model.state_dict())


def get_tuned_precision(device: torch.device) -> torch.dtype | None:
    """Return fp16 for a GPU, bf16 for a CPU with native support, and otherwise None: emulated bf16 is much slower."""
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else None


def generate_targets(labels: np.ndarray, config: Config) -> dict[str, np.ndarray]:
    """Generate celldetection's training targets for H x W x layers `labels`."""
    max_bg, min_fg = config.bg_fg_dists
    generator = cd.data.CPNTargetGenerator(config.samples, config.order, min_fg_dist=min_fg, max_bg_dist=max_bg)
    generator.feed(labels.astype(np.int32))
    names = "fourier", "locations", "sampled_contours", "sampling"
    return {"labels": generator.reduced_labels} | {name: getattr(generator, name) for name in names}


def collate_samples(samples: Sequence[dict[str, np.ndarray]]) -> dict[str, Tensor]:
    """Stack `samples`, zero-padding per-object arrays to equal length. `image` becomes B x C x H x W."""
    batch = {}
    for name in samples[0]:
        arrays = [sample[name] for sample in samples]
        row_count = max(1, *map(len, arrays))
        padded = [np.pad(array, [(0, row_count - len(array))] + [(0, 0)] * (array.ndim - 1)) for array in arrays]
        batch[name] = torch.from_numpy(np.stack(padded).astype(np.float32))
    return batch | {"image": batch["image"].permute(0, 3, 1, 2).contiguous()}


class StockTrainingStep:
    """A callable that runs one Adam step of a celldetection model on a batch."""

    def __init__(
        self,
        model: Any,
        device: torch.device,
        tuned: bool,
        learning_rate: float = 1e-4,
        max_gradient_norm: float | None = None,
    ) -> None:
        self.max_gradient_norm = max_gradient_norm
        self.device, self.precision = device, get_tuned_precision(device) if tuned else None
        self.memory_format = torch.channels_last if tuned else torch.contiguous_format
        self.model = model.to(device, memory_format=self.memory_format).train()
        self.optimiser = torch.optim.Adam(model.parameters(), learning_rate, fused=tuned or None)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.precision == torch.float16)

    def __call__(self, batch: dict[str, Tensor]) -> None:
        batch = {name: value.to(self.device, non_blocking=True) for name, value in batch.items()}
        self.optimiser.zero_grad()
        with torch.autocast(self.device.type, self.precision, enabled=self.precision is not None):
            loss = self.model(batch.pop("image").contiguous(memory_format=self.memory_format), batch)["loss"]
        self.scaler.scale(loss).backward()
        if self.max_gradient_norm is not None:
            self.scaler.unscale_(self.optimiser)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.max_gradient_norm)
        self.scaler.step(self.optimiser)
        self.scaler.update()


def rasterise_contours(contours: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Convert N x samples x (x, y) `contours` to a label image of `size` (H, W) with celldetection."""
    return cd.data.resolve_label_channels(cd.data.contours2labels(contours, size))
