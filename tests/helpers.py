"""Shared test utilities: a tiny config, data directories, and real subprocesses."""

import csv
import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import psutil
import pytest
import tifffile
from filelock import SoftFileLease

from cpn.data.synthetic import synthetic_cells

ROOT = Path(__file__).parent.parent
SCRIPTS = Path(__file__).parent / "scripts"
TRAIN_COMMAND = [sys.executable, str(ROOT / "train.py")]
MPICH = [str(Path(sys.executable).parent / "mpirun")]
OPENMPI = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"]
OPENMPI_LIBRARY = {"MPI4PY_LIBMPI": "libmpi.so.40"}
needs_openmpi = pytest.mark.skipif(not shutil.which(OPENMPI[0]), reason="needs Debian's openmpi-bin")

TINY_CONFIG = {
    "data": [
        {"kind": "synthetic", "images": 10, "size": 48},
        {"kind": "synthetic", "images": 5, "size": 48, "role": "val"},
    ],
    "model": "CpnU22",
    "encoder_kwargs": {"base_channels": 4, "depth": 3},
    "order": 4,
    "samples": 32,
    "proposals_per_image": 32,
    "crop_size": [32, 32],
    "global_batch_size": 4,
    "epochs": 2,
    "steps_per_epoch": 4,
    "lr": 0.005,
    "seed": 1,
    "deterministic": True,
    "log_frequency": 3,
    "tune_thresholds": False,
}
#: Long enough to be interrupted several times, and uses every type of training state.
LONG_CONFIG = TINY_CONFIG | {
    "epochs": 4,
    "steps_per_epoch": 25,
    "ema": 0.9,
    "scheduler": "OneCycleLR",
    "checkpoint_minutes": 0,
}
#: A user script in which rank 1 exits through the statement `exit_statement` while the other ranks wait for it.
EARLY_EXIT_SCRIPT = """
import os, sys
from cpn.distributed.communicator import get_communicator
def main():
    if get_communicator().all_gather(None) and get_communicator().rank == 1:
        {exit_statement}
    get_communicator().all_gather(None)
    print("continued")
main()
"""


def write_schedule(path, config, **options):
    path.write_text(json.dumps({key: [value] for key, value in config.items()} | options))
    return path


def write_pairs(directory, count=3, size=48, first_seed=0):
    for subdirectory in ("images", "labels"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    for i in range(first_seed, first_seed + count):
        image, labels, _ = synthetic_cells(i, size)
        tifffile.imwrite(directory / "images" / f"im{i}.tif", image)
        tifffile.imwrite(directory / "labels" / f"im{i}_label.tif", labels)
    return directory


def make_disc(size, y, x, radius):
    rows, columns = np.indices((size, size))
    return (rows - y) ** 2 + (columns - x) ** 2 <= radius**2


def read_csv_rows(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@contextmanager
def start_process(command, env=None, cwd=ROOT, output=subprocess.PIPE):
    """Start a process with stderr merged into stdout, and kill it and its children when the block exits."""
    process = subprocess.Popen(
        [str(part) for part in command],
        env=os.environ | (env or {}),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            process.kill()


def run_command(command, status=0, **options):
    with start_process(command, **options) as process:
        output = process.communicate(timeout=280)[0]
    assert process.returncode == status, output
    return output


class RankPool:
    """Real MPI ranks that persist between tests, because their imports take longer than most tests.

    Two ranks simulate two nodes; any other number runs as one node.
    """

    def __init__(self, size, first_call=None):
        self.size, self._first_call, self._exit_stack, self._job = size, first_call, ExitStack(), None

    def _start(self):
        self.close()
        directory = Path(self._exit_stack.enter_context(tempfile.TemporaryDirectory()))
        self._log = directory / "output"
        server = self._exit_stack.enter_context(socket.create_server(str(directory / "socket"), family=socket.AF_UNIX))
        server.settimeout(120)
        command = [*MPICH, "-n", self.size, sys.executable, SCRIPTS / "rank_worker.py", directory / "socket"]
        env = {"MPIR_CVAR_NUM_CLIQUES": "2"} if self.size == 2 else {}
        self._job = self._exit_stack.enter_context(
            start_process(command, env, output=self._exit_stack.enter_context(self._log.open("a")))
        )
        connections = [
            self._exit_stack.enter_context(Connection(server.accept()[0].detach())) for _ in range(self.size)
        ]
        self._connections = sorted(connections, key=Connection.recv)
        if self._first_call is not None:
            self.run(self._first_call)

    def _send(self, function, arguments, options):
        if self._job is None:
            self._start()
        self._log.write_text("")
        for connection in self._connections:
            connection.send_bytes(pickle.dumps((function.__code__.co_filename, function.__name__, arguments, options)))

    @property
    def output(self):
        """The output of the ranks since the start of the last call."""
        return self._log.read_text()

    def run(self, function, *arguments, **options):
        """Call a top-level `function` of a test file on each rank, and return the results."""
        self._send(function, arguments, options)
        try:
            return [pickle.loads(connection.recv_bytes()) for connection in self._connections]
        except BaseException:
            with suppress(subprocess.TimeoutExpired):
                self._job.wait(5)
            print(self.output)
            self.close()
            raise

    def run_until_exit(self, function, *arguments, **options):
        """Call `function`, which must terminate the job, and return the job's exit status and output."""
        self._send(function, arguments, options)
        try:
            return self._job.wait(200), self.output
        finally:
            self.close()

    def close(self):
        if self._job is not None and self._job.poll() is None:
            with suppress(OSError, subprocess.TimeoutExpired):
                for connection in self._connections:
                    connection.send_bytes(pickle.dumps(None))
                self._job.wait(20)
        self._job = None
        self._exit_stack.close()


def wait_until(condition, process=None, timeout=200):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert process is None or process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def wait_for_saves(directory, process=None, count=2):
    """Wait until `last.pt` has been written `count` more times."""

    def get_mtime():
        try:
            return (directory / "last.pt").stat().st_mtime_ns
        except FileNotFoundError:
            return None

    for _ in range(count):
        previous_mtime = get_mtime()
        wait_until(lambda previous_mtime=previous_mtime: get_mtime() not in (None, previous_mtime), process)


def get_rank_zero_process(directory):
    return psutil.Process(SoftFileLease(directory / ".lock").pid)


def read_scalars(directory, tag):
    """Return the (step, value) of every stored event, without TensorBoard's deduplication."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    events = [
        e for path in sorted((directory / "tensorboard").iterdir()) for e in LegacyEventFileLoader(str(path)).Load()
    ]
    return sorted(
        (event.step, value.simple_value) for event in events for value in event.summary.value if value.tag == tag
    )


def assert_same_run(first_directory, second_directory):
    import torch

    directories = first_directory, second_directory
    first, second = (torch.load(directory / "last.pt", weights_only=True) for directory in directories)
    torch.testing.assert_close(first["state_dict"], second["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(first["cpn"]["training"]["model"], second["cpn"]["training"]["model"], rtol=0, atol=0)
    columns = "epoch", "step", "lr", "loss", "val_f1"
    tables = [
        [[row[column] for column in columns] for row in read_csv_rows(directory / "metrics.csv")]
        for directory in directories
    ]
    assert tables[0] == tables[1]
    for tag in ("loss/total", "val/f1"):
        assert read_scalars(first_directory, tag) == read_scalars(second_directory, tag) != []
