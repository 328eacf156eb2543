"""Asynchronous checkpoint writing, and lookup of the state to resume from."""

import copy
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from cpn.models import model_file
from cpn.models.model_file import ModelFile
from cpn.training.run_directory import BEST_FILE_NAME, LAST_FILE_NAME, PREVIOUS_FILE_NAME, stage_run_file
from cpn.utils.errors import InputError

log = logging.getLogger(__name__)
#: Bounds the memory that queued writes hold when the disk is slow.
_MAX_PENDING_WRITES = 3


def _copy_state_to_host(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_copy_state_to_host, value))
    if isinstance(value, dict):
        copied = copy.copy(value)  # keeps the layers' versions, which torch holds in an attribute
        for name, item in value.items():
            copied[name] = _copy_state_to_host(item)
        return copied
    return copy.deepcopy(value)


def _copy_model_to_host(model: ModelFile) -> ModelFile:
    """Return a copy of `model` in host memory, which later steps cannot modify."""
    return replace(model, weights=_copy_state_to_host(model.weights), training=_copy_state_to_host(model.training))


class CheckpointWriter:
    """Writes a run's model files in order, on one thread. Training waits only for the copy to host memory.

    While the disk is busy, no further state is due. The best model is held in memory and is written with the next
    state, so the two files are always consistent.
    """

    def __init__(self, directory: Path, interval_minutes: float) -> None:
        """Start the writer thread. `interval_minutes` is the maximum time between two saved states."""
        self.directory, self._interval_seconds = directory, 60 * interval_minutes
        self._last_save_time = time.monotonic()
        self._best_model: ModelFile | None = None
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending_writes: list[Future[None]] = []

    def is_due(self, after_epoch: bool) -> bool:
        """Return whether the training state should be written now."""
        is_idle = all(write.done() for write in self._pending_writes)
        return is_idle and (after_epoch or time.monotonic() - self._last_save_time >= self._interval_seconds)

    def _save_model(self, model: ModelFile, name: str) -> None:
        if name == LAST_FILE_NAME:
            model_file.save_model_file(model, self.directory / LAST_FILE_NAME, self.directory / PREVIOUS_FILE_NAME)
            return
        with stage_run_file(self.directory, name) as path:
            model_file.save_model_file(model, path)

    def _submit_best(self) -> None:
        if self._best_model is not None:
            self._pending_writes.append(self._executor.submit(self._save_model, self._best_model, BEST_FILE_NAME))
            self._best_model = None

    def write_model(self, model: ModelFile, name: str) -> None:
        self.check_writes(max_pending=_MAX_PENDING_WRITES)
        self._pending_writes.append(self._executor.submit(self._save_model, _copy_model_to_host(model), name))

    def hold_best(self, model: ModelFile) -> None:
        self._best_model = _copy_model_to_host(model)

    def write_state(self, model: ModelFile) -> None:
        self._submit_best()
        self.write_model(model, LAST_FILE_NAME)
        self._last_save_time = time.monotonic()

    def check_writes(self, max_pending: int | None = None) -> None:
        """Raise the error of a failed write. With `max_pending`, wait until at most that many writes are pending."""
        while self._pending_writes and (
            self._pending_writes[0].done() or (max_pending is not None and len(self._pending_writes) > max_pending)
        ):
            self._pending_writes.pop(0).result()

    def close(self) -> None:
        """Finish all writes, including that of the held best model, so that a failed run also saves it."""
        self._submit_best()
        self._executor.shutdown()


def find_state(directory: Path, finished: bool) -> Path | None:
    """Return the path of the newest intact training state, or None if the run never saved one."""
    existing_paths = [directory / name for name in (LAST_FILE_NAME, PREVIOUS_FILE_NAME) if (directory / name).exists()]
    intact_path = next((path for path in existing_paths if model_file.is_intact(path)), None)
    if intact_path is None and (existing_paths or finished):
        raise InputError(
            f"{directory}: {LAST_FILE_NAME} and {PREVIOUS_FILE_NAME} are damaged or missing, so the run cannot "
            "continue. Restore one, or start a new run from its weights with --set "
            f"checkpoint={directory / BEST_FILE_NAME}."
        )
    if intact_path is not None and intact_path != existing_paths[0]:
        log.warning("%s is damaged; continuing from %s.", existing_paths[0], intact_path.name)
        existing_paths[0].replace(directory / "last.damaged")  # otherwise the next save would make it the fallback
    return intact_path


def load_state(path: Path) -> ModelFile:
    state = model_file.load_model_file(path)
    if state.training is None:
        raise InputError(
            f"{path}: is a plain model file without a training state. Restore the file that the run wrote."
        )
    return state
