"""The learning-rate schedulers that cpn adds to torch's."""

import bisect
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer, lr_scheduler


class WarmupMultiStepLR(lr_scheduler.LRScheduler):
    """Warms up from `warmup_factor` to 1 over `warmup_steps`, then multiplies by `gamma` at each milestone."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Sequence[int] = (),
        gamma: float = 0.1,
        warmup_factor: float = 0.001,
        warmup_steps: int = 1000,
        warmup_method: str = "linear",
    ) -> None:
        if warmup_method not in ("linear", "constant"):
            raise ValueError(f'warmup_method must be "linear" or "constant", not {warmup_method!r}')
        self.milestones, self.gamma = sorted(milestones), gamma
        self.warmup_factor, self.warmup_steps, self.warmup_method = warmup_factor, warmup_steps, warmup_method
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        factor = self.gamma ** bisect.bisect_right(self.milestones, self.last_epoch)
        if self.last_epoch < self.warmup_steps:
            progress = self.last_epoch / self.warmup_steps if self.warmup_method == "linear" else 0.0
            factor *= self.warmup_factor * (1 - progress) + progress
        return [rate * factor for rate in self.base_lrs]


class WarmupDecayLR(lr_scheduler.LRScheduler):
    """Warms up over `warmup_steps`, stays constant, and decays linearly over the last `decay_fraction` of the run.

    `earlier_lengths` holds pairs of a step and the value that `total_steps` had up to that step. After each such step,
    the rate decays linearly from its current value to zero at the next length.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        warmup_steps: int = 15,
        decay_fraction: float = 0.7,
        earlier_lengths: Sequence[Sequence[int]] = (),
    ) -> None:
        if warmup_steps < 1 or not 0 < decay_fraction <= 1:
            raise ValueError("expected warmup_steps of at least 1, and decay_fraction above 0 and at most 1")
        self.total_steps, self.warmup_steps, self.decay_fraction = total_steps, warmup_steps, decay_fraction
        self.earlier_lengths = [[step, length] for step, length in earlier_lengths]
        super().__init__(optimizer)

    def _compute_decay(self, step: int) -> float:
        start_step, factor = None, 1.0
        for last_step, length in [*self.earlier_lengths, [step, self.total_steps]]:
            decay_steps = self.decay_fraction * length if start_step is None else length - start_step
            factor *= min(max(length - min(step, last_step), 0) / decay_steps, 1)
            if step <= last_step:
                break
            start_step = last_step
        return factor

    def get_lr(self) -> list[Any]:
        factor = min((self.last_epoch + 1) / self.warmup_steps, self._compute_decay(self.last_epoch))
        return [rate * factor for rate in self.base_lrs]

    def set_total_steps(self, total_steps: int) -> None:
        """Change the length without changing the rates up to the current step."""
        if self.earlier_lengths or self.last_epoch >= (1 - self.decay_fraction) * min(total_steps, self.total_steps):
            self.earlier_lengths.append([self.last_epoch, self.total_steps])
        self.total_steps = total_steps

    def state_dict(self) -> dict[str, Any]:
        """Omit `earlier_lengths`, because the arguments of a resumed run may hold later entries than its state."""
        return {key: value for key, value in super().state_dict().items() if key != "earlier_lengths"}
