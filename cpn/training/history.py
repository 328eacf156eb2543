"""The metrics of a run, and advice for a run that diverges or does not learn.

Metrics reach the host shortly after their step, so that a step never waits for the transfer.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cpn.config.settings import ResolvedConfig
from cpn.distributed.accelerators import DeviceEvent, get_accelerator
from cpn.training.run_directory import BEST_FILE_NAME
from cpn.training.selection import is_better_epoch
from cpn.utils.errors import format_list

MetricSums = dict[str, float]
#: One epoch, by the columns of `metrics.csv`.
EpochRow = dict[str, Any]
_PSEUDO_LABEL_COUNTERS = ("pseudo_objects", "pseudo_pixels", "pseudo_shapes")

#: Below this F1, a model detects too few objects to be worth applying or correcting.
LOW_F1 = 0.3
#: With fewer steps than these, from scratch and from a checkpoint, the length alone explains a low score.
MIN_STEPS, MIN_FINE_TUNING_STEPS = 400, 50
#: The loss has stagnated if the ratio of the last epoch's loss to the first epoch's exceeds this.
_STAGNANT_LOSS_RATIO = 0.9


class StepEvents(NamedTuple):
    """Events in the device's queue, recorded before and after a step's batches were fetched.

    A GPU runs asynchronously, so only device events measure the duration of a step and its wait for data.
    """

    started: DeviceEvent
    loaded: DeviceEvent


class AsyncScalars:
    """Copies each step's scalars from the device to the host, and adds the step's timings."""

    def __init__(self) -> None:
        self._queue: deque[tuple[int, MetricSums, list[str], Tensor, StepEvents, DeviceEvent]] = deque()

    def enqueue_step(
        self, step: int, host_values: MetricSums, device_values: dict[str, Tensor], events: StepEvents
    ) -> None:
        values = torch.stack([value.float() for value in device_values.values()])
        accelerator = get_accelerator(values.device)
        self._queue.append(
            (
                step,
                host_values,
                list(device_values),
                accelerator.copy_to_host(values),
                events,
                accelerator.record_event(),
            )
        )

    def iter_completed_steps(self, wait: bool) -> Iterator[tuple[int, MetricSums]]:
        """Yield the steps that the device has completed, with their values. With `wait`, block until all have."""
        while self._queue:
            step, host_values, names, values, (started, loaded), ended = self._queue[0]
            if not ended.is_complete():
                if not wait:
                    return
                ended.wait()
            self._queue.popleft()
            timings = {"seconds": ended.get_elapsed_seconds(started), "waited": loaded.get_elapsed_seconds(started)}
            yield step, host_values | timings | dict(zip(names, values.tolist(), strict=True))


def compute_averages(sums: MetricSums) -> MetricSums:
    """Convert sums over several steps into means and rates. Losses are averaged over the unskipped steps."""
    applied_steps = sums["steps"] - sums["skipped_steps"]
    result = {name: value / applied_steps for name, value in sums.items() if name.startswith(("loss", "grad_norm"))}
    result |= {"images_per_second": sums["images"] / sums["seconds"], "data_wait": sums["waited"] / sums["seconds"]}
    result |= {name: int(sums[name]) for name in ("skipped_steps", "skipped_files")}
    return result | {
        f"{name}_kept": sums[f"{name}_kept"] / sums[name] for name in _PSEUDO_LABEL_COUNTERS if sums.get(name)
    }


@dataclass
class TrainingHistory:
    """The progress of a run. It is saved in `last.pt`, so a resumed run reports the same as an uninterrupted one."""

    step: int = 0
    #: The row of each finished epoch, and the row of the best validation so far.
    rows: list[EpochRow] = field(default_factory=list)
    best: EpochRow | None = None
    #: Sums over the steps of this epoch, and over those since the last logged point.
    epoch_sums: MetricSums = field(default_factory=dict)
    window_sums: MetricSums = field(default_factory=dict)
    lr: float = 0.0
    consecutive_skipped_steps: int = 0

    def add_step(self, values: MetricSums) -> None:
        self.lr = values.pop("lr")
        self.consecutive_skipped_steps = self.consecutive_skipped_steps + 1 if values["skipped_steps"] else 0
        if values["skipped_steps"]:
            values = {
                name: value if math.isfinite(value) else 0.0
                for name, value in values.items()
                if not name.startswith(("loss", "grad_norm"))
            }
        for sums in (self.epoch_sums, self.window_sums):
            for name, value in (values | {"steps": 1}).items():
                sums[name] = sums.get(name, 0.0) + value

    def finish_epoch(self, scores: EpochRow) -> EpochRow:
        row = {"epoch": len(self.rows) + 1, "step": self.step, "lr": self.lr, "seconds": self.epoch_sums["seconds"]}
        self.rows.append(row | compute_averages(self.epoch_sums) | scores)
        self.epoch_sums.clear()
        return self.rows[-1]

    def is_new_best(self, row: EpochRow) -> bool:
        return is_better_epoch(row, self.best)

    def state_dict(self) -> dict[str, Any]:
        """Return the state. Its keys are part of the format of `last.pt`."""
        return {
            "step": self.step,
            "rows": self.rows,
            "best": self.best,
            "epoch": self.epoch_sums,
            "window": self.window_sums,
            "lr": self.lr,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.rows, self.best = state["step"], state["rows"], state["best"]
        self.epoch_sums, self.window_sums, self.lr = state["epoch"], state["window"], state["lr"]


def is_too_short(config: ResolvedConfig, history: TrainingHistory) -> bool:
    return history.step < (MIN_STEPS if config.checkpoint is None else MIN_FINE_TUNING_STEPS)


def _list_likely_causes(config: ResolvedConfig, history: TrainingHistory, training_f1: float | None) -> list[str]:
    if training_f1 is not None and training_f1 >= 2 * LOW_F1:
        return [
            f"Training images score {training_f1:.2f}, so the validation images differ from them, in type, size or "
            "channels, or their labels are wrong. Train on some images like them, and compare both with cpn check.",
        ]
    causes = []
    if is_too_short(config, history):
        causes.append(
            f'The run had only {history.step} steps. Raise "epochs", or set "checkpoint" to cells2 or nuclei2.'
        )
    if skipped := sum(row["skipped_steps"] for row in history.rows):
        causes.append(f'{skipped} steps had non-finite gradients. Lower "lr", or set "amp": false.')
    losses = [row["loss"] for row in history.rows if "loss" in row]
    if len(losses) > 1 and losses[-1] > _STAGNANT_LOSS_RATIO * losses[0]:
        causes.append(
            f'The loss changed only from {losses[0]:.3g} to {losses[-1]:.3g}, so "lr" ({config.lr:.3g}) may be far too '
            "high or too low."
        )
    if not config.tune_thresholds:
        causes.append('The thresholds were not tuned. Set "tune_thresholds": true.')
    if "rescale" not in config.model_fields_set:
        causes.append('The objects may be too large or too small for the network. Set "rescale": "auto".')
    causes.append(
        'The labels may not match their images, or the objects may be in other "channels". Inspect them with '
        "cpn check DATA --sheet sheet.png, and in TensorBoard."
    )
    return causes


def format_low_score_warning(
    config: ResolvedConfig, history: TrainingHistory, f1: float, training_f1: float | None
) -> str:
    causes = format_list(_list_likely_causes(config, history, training_f1))
    return f"An F1 of {f1:.2f} is too low for a usable model. Likely causes:{causes}"


def format_divergence_remedy(config: ResolvedConfig, history: TrainingHistory, directory: Path) -> str:
    """Return the remedy for non-finite gradients.

    The latest weights are often corrupt, so only validated weights are suggested as a starting point.
    """
    if history.consecutive_skipped_steps == history.step:
        checkpoint_hint = "" if config.checkpoint is None else f", the weights of {config.checkpoint} may be corrupt"
        return (
            'No step succeeded, so "lr" is not the cause. A setting of the loss or the network may be '
            f'extreme{checkpoint_hint}, or 16 bits may not be enough ("amp": false).'
        )
    remedy = 'Start a new run with a lower "lr", with "clip_grad_norm", or with "amp": false.'
    if history.best is None or history.best["val_f1"] < LOW_F1:
        return f"{remedy} Do not start it from this run, whose weights may be corrupt."
    return (
        f"{remedy} It can start from epoch {history.best['epoch']}, which had a validation F1 of "
        f"{history.best['val_f1']:.2f}: --set checkpoint={directory / BEST_FILE_NAME}"
    )
