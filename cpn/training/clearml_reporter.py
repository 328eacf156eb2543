"""The subprocess that calls the ClearML SDK. It reads `clearml_client`'s messages on stdin and responds on stdout."""

import json
import math
import os
import queue
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any, TextIO

from cpn.utils.errors import check_format_version
from cpn.utils.files import write_json

#: The file in the run directory that stores the task ID, so that a resumed run reports to the same task.
_TASK_FILE_NAME, _FORMAT_VERSION = "clearml.json", 1
#: Seconds until this process exits after its job was killed.
_ORPHAN_TIMEOUT = 20


def _read_task_id(directory: Path) -> str | None:
    try:
        stored = json.loads((directory / _TASK_FILE_NAME).read_text())
        check_format_version(directory / _TASK_FILE_NAME, stored["format"], _FORMAT_VERSION)
        return str(stored["task"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


class _TaskReporter:
    def __init__(self, directory: Path, project: str, config: dict[str, Any], response_stream: TextIO) -> None:
        from clearml import Task

        self.directory, self.response_stream, self.offline = directory, response_stream, Task.is_offline()
        previous_task_id = None if self.offline else _read_task_id(directory)
        self.task: Any = Task.init(
            project_name=project,
            task_name=directory.name,
            reuse_last_task_id=previous_task_id or False,
            continue_last_task=False if previous_task_id is None else 0,  # an integer is an offset added to every step
            output_uri=True,  # the project's storage, else the server's
            auto_connect_arg_parser=False,
            auto_connect_frameworks={"detect_repository": False},
            auto_connect_streams=False,
            auto_resource_monitoring=False,
        )
        self.task.set_parameters_as_dict({"General": {key: json.dumps(value) for key, value in config.items()}})
        if self.offline:
            self._send_response(f"offline, in {self.task.get_offline_mode_folder()}")
        else:
            write_json(directory / _TASK_FILE_NAME, {"format": _FORMAT_VERSION, "task": self.task.id})
            self._send_response(self.task.get_output_log_web_page())

    def _send_response(self, text: str) -> None:
        print(text, file=self.response_stream, flush=True)

    def report_scalars(self, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            group, _, series = name.partition("/")
            if math.isfinite(value):
                self.task.get_logger().report_scalar(group, series, value, step)

    def upload_model(self, path: str, scores: dict[str, float | None]) -> None:
        from clearml import OutputModel

        for name, score in scores.items():
            if score is not None:
                self.task.get_logger().report_single_value(name, score)
        if self.offline:  # the SDK cannot register a model there
            self.task.upload_artifact("best.pt", Path(path), wait_on_upload=True)
            return
        model = OutputModel(self.task, name=self.directory.name, framework="PyTorch")
        model.update_weights(path, auto_delete_file=False, async_enable=False)
        write_json(
            self.directory / _TASK_FILE_NAME, {"format": _FORMAT_VERSION, "task": self.task.id, "model": model.id}
        )
        self._send_response(f"the model is clearml:{model.id}")

    def end_task(self, status: str) -> None:
        self.task.flush(wait_for_uploads=True)
        if status == "stopped":
            self.task.mark_stopped(force=True)
        elif status == "failed":
            self.task.mark_failed(force=True)
        else:
            self.task.close()


def _receive_messages(message_queue: "queue.SimpleQueue[dict[str, Any]]") -> None:
    """Queue the messages from stdin, even while the SDK blocks, so that the job's pipe never fills."""
    for line in sys.stdin:
        message_queue.put(json.loads(line))


def _monitor_parent(parent_pid: int, message_queue: "queue.SimpleQueue[dict[str, Any]]") -> None:
    while parent_pid == os.getppid():
        time.sleep(0.5)
    message_queue.put({"type": "end", "status": "stopped"})
    time.sleep(_ORPHAN_TIMEOUT)
    os._exit(1)


def main(directory: Path) -> None:
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # only the ranks handle Slurm's time-limit signal
    response_stream, sys.stdout = sys.stdout, sys.stderr  # redirects the SDK's output to the log
    message_queue: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_receive_messages, args=(message_queue,), daemon=True).start()
    threading.Thread(target=_monitor_parent, args=(os.getppid(), message_queue), daemon=True).start()
    start_message = message_queue.get()
    reporter = _TaskReporter(directory, start_message["project"], start_message["config"], response_stream)
    handlers: dict[str, Any] = {
        "scalars": reporter.report_scalars,
        "model": reporter.upload_model,
        "end": reporter.end_task,
    }
    message_type = None
    while message_type != "end":
        message = message_queue.get()
        message_type = message.pop("type")
        handlers[message_type](**message)
    os._exit(0)  # the SDK's exit hook would mark a stopped task as completed


if __name__ == "__main__":
    main(Path(sys.argv[1]))
