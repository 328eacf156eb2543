"""Background tasks of the panel, which run one at a time and report progress and errors.

The worker thread never calls Qt, so the window may close at any time.
"""

import atexit
import ctypes
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from weakref import WeakSet

from qtpy.QtCore import QTimer, Signal
from qtpy.QtWidgets import QPlainTextEdit, QProgressBar, QPushButton, QVBoxLayout, QWidget

from cpn.distributed.context import Context
from cpn.io.images.arrays import ARRAY_PATH
from cpn.napari.controls import create_button, create_row
from cpn.napari.images import LayerImage
from cpn.utils.errors import InputError, Stopped, explain_error, summarize_error

log = logging.getLogger(__name__)

_POLL_MS = 100
_tasks: "WeakSet[BackgroundTask]" = WeakSet()


def format_error_message(error: Exception) -> str:
    """Return the message to display for `error`. If it has no known remedy, its traceback is logged to the terminal."""
    if (run_error := explain_error(error)) is not None:
        return str(run_error)
    log.error("Unexpected failure", exc_info=error)
    cause = f"{type(error).__name__}: {summarize_error(error)}"
    return f"cpn failed unexpectedly ({cause}). The traceback is in the terminal."


def prepare_for_torch() -> None:
    """Keep torch's import from crashing a process that draws with Mesa, as most Linux desktops do.

    torch imports Triton, whose bundled LLVM would be bound to the different one that Mesa has loaded.
    """
    triton = find_spec("triton") if hasattr(os, "RTLD_DEEPBIND") else None
    if triton is not None and triton.origin is not None:
        for library in Path(triton.origin).parent.glob("_C/libtriton*.so"):
            ctypes.CDLL(str(library), os.RTLD_NOW | os.RTLD_DEEPBIND)


class _WarningCollector(logging.Handler):
    def __init__(self, messages: deque[str]) -> None:
        super().__init__(logging.WARNING)
        self._messages = messages

    def emit(self, record: logging.LogRecord) -> None:
        self._messages.append(record.getMessage())


class BackgroundTask:
    """Runs `function(context)` on a new thread. The main thread polls the attributes."""

    def __init__(self, function: Callable[[Context], Any]) -> None:
        self.cancel, self.start_time = threading.Event(), time.monotonic()
        #: (done, total); the total is 0 until it is known.
        self.progress = 0, 0
        #: Warnings that cpn has logged and that have not been displayed yet.
        self.warnings: deque[str] = deque()
        self.result: Any = None
        self.error: Exception | None = None
        # Python would wait for any other thread before it runs the exit handler that cancels the work.
        self._thread = threading.Thread(target=self._run, args=(function,), name="cpn", daemon=True)
        self._thread.start()
        _tasks.add(self)

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def _set_progress(self, done: int, total: int) -> None:
        self.progress = done, total

    def _run(self, function: Callable[[Context], Any]) -> None:
        collector, logger = _WarningCollector(self.warnings), logging.getLogger("cpn")
        logger.addHandler(collector)
        try:
            self.result = function(Context(self._set_progress, self.cancel))
        except Exception as error:
            self.error = error
        finally:
            logger.removeHandler(collector)

    def stop(self) -> None:
        """Cancel the task, and wait until a directory job or a training run has saved its state."""
        self.cancel.set()
        self._thread.join()


@atexit.register
def stop_tasks() -> None:
    """Stop all tasks. Call this when Qt quits: during interpreter shutdown, the threads that write a run's files cannot
    start.
    """
    for task in list(_tasks):
        task.stop()


@dataclass(frozen=True)
class PanelJob:
    """The action of a button: `compute` on a worker thread, then `on_finished` with its result on the main thread."""

    title: str
    compute: Callable[[Context], Any]
    on_finished: Callable[[Any], None]
    #: Removing one of this image's layers cancels the job.
    image: LayerImage | None = None
    #: Whether the job writes files. Its result is then reported even if it was cancelled too late.
    writes_files: bool = False


class JobRunner(QWidget):
    #: Emitted whenever the panel may need a refresh.
    changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self._running: tuple[PanelJob, BackgroundTask] | None = None
        #: For each button, the function that creates its job or raises `InputError` with the reason why it cannot.
        self._actions: dict[QPushButton, Callable[[], PanelJob]] = {}
        self.progress, self.messages = QProgressBar(), QPlainTextEdit()
        self.cancel = create_button("Cancel", self.cancel_job)
        self._status = create_row(self.progress, self.cancel)
        self.messages.setReadOnly(True)
        self.messages.setMinimumHeight(70)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self._status)
        layout.addWidget(self.messages, 1)
        self._poll_timer = QTimer(self)
        self._poll_timer.setInterval(_POLL_MS)
        self._poll_timer.timeout.connect(self._poll_task)

    def emit_changed(self, *_: object) -> None:
        self.changed.emit()

    def create_action(self, text: str, make_job: Callable[[], PanelJob], tooltip: str) -> QPushButton:
        push_button = create_button(text, partial(self.start_job, make_job))
        push_button.setWhatsThis(tooltip)
        self._actions[push_button] = make_job
        return push_button

    def show_message(self, text: str) -> None:
        self.messages.appendPlainText(text)
        self.messages.ensureCursorVisible()

    def start_job(self, make_job: Callable[[], PanelJob]) -> None:
        if self._running is not None:
            return
        try:
            job = make_job()
        except InputError as error:
            self.show_message(f"Error: {error}")
            return
        task = BackgroundTask(job.compute)
        self._running = job, task
        self.destroyed.connect(lambda *_, cancel=task.cancel: cancel.set())
        self._show_progress(job, task)
        self.cancel.setEnabled(True)
        self._poll_timer.start()
        self.emit_changed()

    def cancel_job(self) -> None:
        if self._running is not None:
            self._running[1].cancel.set()
            self.cancel.setEnabled(False)

    @property
    def is_busy(self) -> bool:
        return self._running is not None

    @property
    def was_cancelled(self) -> bool:
        """Whether the latest job was cancelled."""
        return not self.cancel.isEnabled()

    def cancel_if_reading(self, layer: Any) -> None:
        image = self._running and self._running[0].image
        if image and layer in image.layers:
            self.cancel_job()

    def update_actions(self) -> dict[QPushButton, str]:
        """Enable the buttons that can run. Return the reason for each of the others."""
        reasons = {}
        for action, make_job in self._actions.items():
            try:
                if self._running is not None:
                    raise InputError(f"{self._running[0].title}… Wait, or cancel it.")
                make_job()
            except InputError as error:
                reasons[action] = str(error)
            action.setEnabled(action not in reasons)
            action.setToolTip(reasons.get(action, action.whatsThis()))
        self._status.setVisible(self.is_busy)
        return reasons

    def _show_progress(self, job: PanelJob, task: BackgroundTask) -> None:
        """Show the progress and the elapsed seconds. An animated busy bar would use a whole core on a machine without a
        GPU.
        """
        done, total = task.progress
        self.progress.setRange(0, max(total, 1))
        self.progress.setValue(done)
        self.progress.setFormat(f"{'%p%, ' if total > 1 else ''}{time.monotonic() - task.start_time:.0f} s")

    def _poll_task(self) -> None:
        if self._running is None:
            return
        job, task = self._running
        is_running = task.is_running

        def insert_image_name(text: str) -> str:
            """Replace the library's generic name for arrays with the layer name."""
            return text if job.image is None else text.replace(f"{ARRAY_PATH}: ", f"{job.image.name}: ")

        self._show_progress(job, task)
        while task.warnings:
            self.show_message(f"Warning: {insert_image_name(task.warnings.popleft())}")
        if is_running:
            return
        self._poll_timer.stop()
        self._running = None
        try:
            if task.error is not None:
                raise task.error
            if task.cancel.is_set() and not job.writes_files:
                raise Stopped("Cancelled.")
            job.on_finished(task.result)
        except Stopped as stopped:
            self.show_message(str(stopped))
        except Exception as error:
            self.show_message(f"Error: {insert_image_name(format_error_message(error))}")
        self.emit_changed()
