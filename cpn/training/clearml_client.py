"""Client that reports a run to ClearML.

The SDK retries an unreachable server for hours, and installs signal and fork handlers. It therefore runs in a separate
process, `clearml_reporter`, which receives one JSON message per line and never blocks training.
"""

import json
import logging
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import cpn
from cpn.config.settings import ResolvedConfig
from cpn.utils.errors import Stopped

log = logging.getLogger(__name__)
#: Seconds that an ending job waits for the reporter: after a signal or an error, for the first connection, and for a
#: model upload (in addition to one second per megabyte).
STOP_TIMEOUT, CONNECT_TIMEOUT, UPLOAD_TIMEOUT = 10.0, 30.0, 60.0


class ClearmlClient:
    """The no-op client of a rank that does not report to ClearML."""

    def report_scalars(self, values: dict[str, float], step: int) -> None:
        """Report values, which are named GROUP/SERIES."""

    def finish_task(self, model_path: Path, scores: dict[str, float | None]) -> None:
        """Upload the model of a complete run, with its scores."""


class _SubprocessClient(ClearmlClient):
    def __init__(self, directory: Path, config: ResolvedConfig) -> None:
        self._log_path = directory / "logs" / "clearml.log"
        search_path = os.pathsep.join(filter(None, [str(Path(cpn.__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        with self._log_path.open("ab") as log_file:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "cpn.training.clearml_reporter", str(directory)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                text=True,
                env=os.environ | {"PYTHONPATH": search_path},
                start_new_session=True,  # only the ranks receive Ctrl-C
            )
        self._message_queue: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._responded = threading.Event()
        self._ended = False
        self._listener = threading.Thread(target=self._read_responses, daemon=True)
        self._listener.start()
        threading.Thread(target=self._send_messages, daemon=True).start()
        self._message_queue.put({"type": "start", "project": config.clearml_project, "config": config.dump_all()})

    def _send_messages(self) -> None:
        assert self._process.stdin is not None
        with suppress(OSError), self._process.stdin as pipe:  # `_read_responses` reports an exited reporter
            while True:
                message = self._message_queue.get()
                print(json.dumps(message), file=pipe, flush=True)
                if message["type"] == "end":
                    return

    def _read_responses(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            for line in pipe:
                self._responded.set()
                log.info("ClearML: %s", line.rstrip())
        self._responded.set()
        if self._process.wait():
            log.warning("ClearML failed or did not answer; see %s. The run itself is not affected.", self._log_path)

    def report_scalars(self, values: dict[str, float], step: int) -> None:
        if values and self._process.returncode is None:
            self._message_queue.put({"type": "scalars", "values": values, "step": step})

    def finish_task(self, model_path: Path, scores: dict[str, float | None]) -> None:
        self._message_queue.put({"type": "model", "path": str(model_path), "scores": scores})
        self.end_task("completed", UPLOAD_TIMEOUT + model_path.stat().st_size / 1e6, CONNECT_TIMEOUT)

    def end_task(self, status: str, timeout: float, connect_timeout: float) -> None:
        if self._ended:
            return
        self._ended = True
        self._message_queue.put({"type": "end", "status": status})
        if self._responded.wait(connect_timeout):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # including the child that the SDK forks
        self._listener.join(STOP_TIMEOUT)


@contextmanager
def open_clearml_client(directory: Path, config: ResolvedConfig, rank: int) -> Iterator[ClearmlClient]:
    """Yield this rank's client. When the block ends, the task is marked as stopped or failed unless it finished."""
    client = None
    if rank == 0 and config.clearml_project is not None:
        try:
            client = _SubprocessClient(directory, config)
        except OSError as error:
            log.warning("ClearML cannot be started (%s). The run itself is not affected.", error)
    if client is None:
        yield ClearmlClient()
        return
    status = "failed"
    try:
        yield client
    except Stopped:
        status = "stopped"
        raise
    finally:
        client.end_task(status, STOP_TIMEOUT, STOP_TIMEOUT)
