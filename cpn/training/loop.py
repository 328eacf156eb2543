"""The training loop: load, step, save, validate."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from cpn.config.settings import ResolvedConfig
from cpn.data.loader import Batch
from cpn.distributed import failures, process_group
from cpn.distributed.accelerators import get_accelerator
from cpn.distributed.communicator import Communicator
from cpn.distributed.context import Context
from cpn.models.model_file import ModelFile
from cpn.training.checkpoint import CheckpointWriter
from cpn.training.history import EpochRow, StepEvents, TrainingHistory, format_divergence_remedy
from cpn.training.monitor import TrainingMonitor
from cpn.training.network import PreparedNetwork
from cpn.training.run_directory import BEST_FILE_NAME
from cpn.training.step import StepRunner
from cpn.training.time_budget import LengthController
from cpn.training.validation import Validator
from cpn.utils.errors import RunError, Stopped
from cpn.utils.progress import show_progress

log = logging.getLogger(__name__)
#: Steps that a gradient scaler may skip while it lowers its scale, before they count as a failure.
_SCALER_WARM_UP_STEPS = 12


@dataclass
class Trainer:
    """The training loop. All ranks have the same state, so rank 0 saves it without communication."""

    context: Context
    config: ResolvedConfig
    steps_per_epoch: int
    total_steps: int
    network: PreparedNetwork
    step_runner: StepRunner
    history: TrainingHistory
    validator: Validator
    monitor: TrainingMonitor
    checkpoint_writer: CheckpointWriter
    on_epoch: Callable[[EpochRow], None] | None
    length_controller: LengthController | None = None

    @property
    def communicator(self) -> Communicator:
        return self.context.communicator

    @property
    def directory(self) -> Path:
        return self.checkpoint_writer.directory

    def run(self, batches: Iterator[Batch]) -> None:
        history, vote = self.history, process_group.FlagVote(self.communicator)
        if any(self.communicator.all_gather(self.context.is_stop_requested())):
            self._save_and_stop()
        self.context.report_progress(history.step, self.total_steps)
        is_progress_visible = self.config.show_progress and self.communicator.rank == 0
        with show_progress("Step", lambda: self.total_steps, is_progress_visible, history.step) as update_progress:
            while history.step < self.total_steps or self._is_epoch_complete():
                if not self._is_epoch_complete():  # a run stopped in validation resumes there
                    self._run_step(batches)
                    if self.length_controller is not None:
                        self.total_steps = self.length_controller.revise_length(history.step, self.total_steps)
                    update_progress(history.step, self.monitor.format_status)
                    self.context.report_progress(history.step, self.total_steps)
                stop, diverged = vote.exchange_flags([self.context.is_stop_requested(), self._has_diverged()])
                if stop or diverged:
                    vote.close()
                    if stop:
                        self._save_and_stop()
                    self._abort_diverged_run()
                if self._is_epoch_complete():
                    self._finish_epoch()
                elif self.checkpoint_writer.is_due(after_epoch=False):
                    self._save_state()
                self.checkpoint_writer.check_writes()
        vote.close()
        with self.communicator.synchronize_errors():
            self.checkpoint_writer.check_writes(max_pending=0)
        if self.communicator.rank == 0:
            self.monitor.report_selected_epoch(self.validator.class_labels)

    def _run_step(self, batches: Iterator[Batch]) -> None:
        accelerator = get_accelerator(self.step_runner.device)
        started = accelerator.record_event()
        micro_batches = [next(batches) for _ in range(self.config.accumulate)]
        loaded = accelerator.record_event()
        host_values = {"lr": self.step_runner.optimiser.lr, "images": self.config.global_batch_size}
        device_values = self.step_runner(micro_batches, self.history.step)
        self.history.step += 1
        self.monitor.record_step(host_values, device_values, StepEvents(started, loaded))
        failures.reset_watchdog()

    def _finish_epoch(self) -> None:
        config, history = self.config, self.history
        self.monitor.collect_metrics()
        if self._has_diverged():
            self._abort_diverged_run()
        epoch, is_last = len(history.rows) + 1, history.step == self.total_steps
        self.step_runner.broadcast_statistics()
        row = history.finish_epoch(
            self._run_validation(is_last) if is_last or epoch % config.val_frequency == 0 else {}
        )
        self.step_runner.optimiser.on_epoch_end(row.get("loss"), row.get("val_f1"))
        if improved := history.is_new_best(row):
            history.best = row
        self.monitor.record_epoch(row, is_last)
        if self.communicator.rank != 0:
            return
        is_save_due = is_last or self.checkpoint_writer.is_due(after_epoch=True)
        if improved or (is_save_due and not self.validator.data.val):
            self.checkpoint_writer.hold_best(self._build_model_file())
        if config.save_frequency and epoch % config.save_frequency == 0 and epoch >= config.save_min_epoch:
            self.checkpoint_writer.write_model(self._build_model_file(), f"{config.model}_epoch_{epoch:03}.pt")
        if is_save_due:
            self._save_state()
        if self.on_epoch is not None:
            self.on_epoch(dict(row))

    def _run_validation(self, is_last: bool) -> EpochRow:
        """Return the epoch's scores. Without validation images, tune the final thresholds on training images."""
        self.step_runner.objective.eval()
        scores: EpochRow = {}
        if self.validator.data.val or is_last:
            scores = self.validator.to_columns(self.validator.tune_thresholds() or self._save_and_stop())
        self.monitor.write_previews(self.validator)
        self.step_runner.objective.train()
        return scores

    def _is_epoch_complete(self) -> bool:
        """Return whether an epoch has run all its steps but has no row in the history yet."""
        step, rows = self.history.step, self.history.rows
        last_epoch_step = rows[-1]["step"] if rows else 0
        return step > last_epoch_step and (step % self.steps_per_epoch == 0 or step == self.total_steps)

    @property
    def max_nonfinite_steps(self) -> int:
        return self.config.max_skipped_steps + (_SCALER_WARM_UP_STEPS if self.step_runner.scaler.is_enabled() else 0)

    def _has_diverged(self) -> bool:
        return self.history.consecutive_skipped_steps >= self.max_nonfinite_steps

    def state_dict(self) -> dict[str, Any]:
        """Return the `training` entry of `last.pt`."""
        self.monitor.collect_metrics()
        state = self.network.state_dict() | self.step_runner.state_dict() | self.monitor.state_dict()
        return state | {"history": self.history.state_dict()}

    def load_state_dict(self, state: ModelFile) -> None:
        """Resume from `state`, whose network and history are already loaded. This is a collective operation."""
        assert state.training is not None
        self.step_runner.load_state_dict(state.training, state.weights)
        self.validator.metadata = self.validator.metadata.replace_fields(thresholds=state.metadata.thresholds)
        best_path = self.directory / BEST_FILE_NAME
        if self.history.best is not None and not self.communicator.run_on_rank_zero(best_path.exists):
            self.history.best = None
            if self.communicator.rank == 0:
                log.warning("%s is missing, so the best model is selected from the remaining epochs.", best_path)
                self.checkpoint_writer.write_model(self._build_model_file(), BEST_FILE_NAME)

    def _build_model_file(self, training: dict[str, Any] | None = None) -> ModelFile:
        weights = self.step_runner.eval_model.state_dict()
        return ModelFile(self.network.architecture, weights, self.validator.metadata, training)

    def _save_state(self) -> None:
        if self.communicator.rank == 0:
            self.checkpoint_writer.write_state(self._build_model_file(self.state_dict()))

    def make_stopped_error(self, detail: str) -> Stopped:
        cancelled = self.context.cancel is not None and self.context.cancel.is_set()
        if cancelled:
            return Stopped(f"Cancelled {detail}. Continue with cpn.train(resume={str(self.directory)!r})")
        return Stopped(f"Stopped by a signal {detail}. Continue with --resume {self.directory}")

    def _save_and_stop(self) -> NoReturn:
        self._save_state()
        self.raise_on_all_ranks(self.make_stopped_error(f"and saved at step {self.history.step}"))

    def _abort_diverged_run(self) -> NoReturn:
        self.monitor.collect_metrics()
        step = self.history.step
        cause = f"{self.max_nonfinite_steps} consecutive steps had non-finite gradients, up to step {step}."
        self.raise_on_all_ranks(
            RunError(f"{cause} {format_divergence_remedy(self.config, self.history, self.directory)}")
        )

    def raise_on_all_ranks(self, error: RunError) -> NoReturn:
        """Raise `error` on all ranks, once the files are written."""
        with self.communicator.synchronize_errors():
            self.checkpoint_writer.check_writes(max_pending=0)
        error.shared = True
        raise error
