"""Real steps on one fixed batch of synthetic cells, to test or time a device without data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpn.config.schedule import Schedule
from cpn.config.settings import make_config, resolve_config
from cpn.data.loader import Batch, collate_samples
from cpn.data.packing import pack_sample, unpack_batch
from cpn.data.preflight import get_auto_defaults
from cpn.data.records import SyntheticRecord
from cpn.data.sampling import make_sample
from cpn.distributed.accelerators import get_accelerator
from cpn.training.network import make_network
from cpn.training.optimisers import ScheduledOptimiser, make_optimiser, make_scheduler
from cpn.training.step import GRAPH_WARM_UP_STEPS, StepMetrics, StepRunner
from cpn.utils.files import get_bundled_directory

#: Overrides that shrink `default.json`. Dropout is off because it would differ between devices and ranks.
_SMALL_OVERRIDES = {"head_dropout": 0, "proposals_per_image": 32, "crop_size": [64, 64], "batch_size": 4, "seed": 0}
_SMALL_ENCODER = {"base_channels": 8, "depth": 3}
#: The number of steps that the scheduler is configured for.
_SCHEDULER_STEPS = 10_000


def get_small_default_settings() -> dict[str, Any]:
    """Return the settings of `default.json` with a narrow network and a small batch, for the same code path."""
    values = Schedule.load(get_bundled_directory("schedules") / "default.json")[0].dump_explicit()
    return values | _SMALL_OVERRIDES | {"encoder_kwargs": values["encoder_kwargs"] | _SMALL_ENCODER}


class TrainingTrial:
    """Runs steps with the config keys `values` applied over `base` or `get_small_default_settings()`.

    All ranks get the same batch, so their result equals that of a single rank.
    """

    def __init__(
        self, values: Mapping[str, Any], device: torch.device, rank: int = 0, base: Mapping[str, Any] | None = None
    ) -> None:
        requested = make_config({**(get_small_default_settings() if base is None else base), **values})
        self.network = make_network(resolve_config(requested, 1, get_auto_defaults(requested)), device)
        self.config, self.device, self.step_count = self.network.config, device, 0
        base_optimiser = make_optimiser([p for p in self.network.model.parameters() if p.requires_grad], self.config)
        optimiser = ScheduledOptimiser(
            base_optimiser, lambda o, length: make_scheduler(o, self.config, length), True, _SCHEDULER_STEPS
        )
        self.step_runner = StepRunner(self.network.model, optimiser, self.config, device, rank)
        self.batch = self.make_batch(seed=0)

    def make_batch(self, seed: int) -> Batch:
        config, rng = self.config, np.random.default_rng(seed)
        example = SyntheticRecord("cells", seed=seed, size=max(config.crop_shape) * 3 // 2).open(config)
        samples = [make_sample(example, config, self.network.grid, rng) for _ in range(config.batch_size)]
        return unpack_batch(get_accelerator(self.device).move_batch(collate_samples([*map(pack_sample, samples)])))

    def run_step(self) -> StepMetrics:
        self.step_count += 1
        return self.step_runner([self.batch] * self.config.accumulate, self.step_count - 1)

    def compute_loss_and_gradient(self) -> tuple[float, Tensor]:
        """Return the loss and the flat gradient at the current weights, on the host. `cuda_graph` uses a replay."""
        groups = self.step_runner.optimiser.optimiser.param_groups
        rates = [group["lr"] for group in groups]
        for _ in range(GRAPH_WARM_UP_STEPS + 2 if self.config.cuda_graph else 1):
            for group in groups:
                group["lr"] = 0.0
            metrics = self.run_step()
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        gradients = [p.grad.cpu().flatten() for p in self.network.model.parameters() if p.grad is not None]
        return float(metrics["loss"]), torch.cat(gradients).float()

    def close(self) -> None:
        self.step_runner.close()
