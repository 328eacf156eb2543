"""Runs that are killed, signalled or stalled."""

import json
import signal
import sys

import psutil
import pytest
from helpers import (
    MPICH,
    OPENMPI,
    OPENMPI_LIBRARY,
    ROOT,
    TRAIN_COMMAND,
    assert_same_run,
    get_rank_zero_process,
    needs_openmpi,
    run_command,
    start_process,
    wait_for_saves,
    wait_until,
)

from cpn.cli.main import main
from cpn.distributed import signals


@needs_openmpi
@pytest.mark.timeout(600)
@pytest.mark.slow
def test_one_run_survives_every_launcher_and_every_kind_of_stop(tmp_path, long, uninterrupted_run):
    run_directory = tmp_path / "run"
    arguments = ["-s", long, "-o", tmp_path, "--name", "run"]

    with start_process([*MPICH, "-n", 2, *TRAIN_COMMAND, *arguments, "-w", 1]) as job:
        wait_for_saves(run_directory, job, 5)
        descendants = psutil.Process(job.pid).children(recursive=True)
        rank_zero = get_rank_zero_process(run_directory)
        next(process for process in rank_zero.parent().children() if process != rank_zero).kill()
        assert job.wait(30) != 0
        wait_until(lambda: not any(p.is_running() and p.status() != "zombie" for p in descendants), timeout=30)
    (run_directory / "last.pt").write_bytes((run_directory / "last.prev.pt").read_bytes()[:5000])

    with start_process([*OPENMPI, "-n", 2, *TRAIN_COMMAND, *arguments], env=OPENMPI_LIBRARY) as job:
        wait_until(lambda: (run_directory / "last.damaged").exists(), job)
        wait_for_saves(run_directory, job, 4)
        assert "another job is writing this run" in run_command([*TRAIN_COMMAND, *arguments], status=2)
        job.send_signal(signal.SIGUSR1)
        output = job.communicate(timeout=60)[0]
        assert job.returncode == 75 and "last.pt is damaged" in output and output.count("Stopped by a signal") == 1

    with start_process([*TRAIN_COMMAND, "-r", run_directory, "--nproc", 2, "-w", 2]) as job:
        wait_for_saves(run_directory, job, 4)
        for process in [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]:
            process.send_signal(signal.SIGINT)  # as Ctrl-C does
        output = job.communicate(timeout=60)[0]
        assert job.returncode == 75 and "Traceback" not in output, output
    assert json.loads((run_directory / "run.json").read_text())["status"] == "stopped"

    run_command(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--nproc-per-node",
            2,
            ROOT / "train.py",
            *arguments,
        ]
    )
    assert_same_run(run_directory, uninterrupted_run)


def test_a_stalled_rank_ends_the_job_with_the_stack_traces_of_the_others():
    program = """
import os, signal
from cpn.distributed import failures, communicator
with failures.run_watchdog(communicator.get_communicator(), 0.02):
    if communicator.get_communicator().rank == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
    communicator.get_communicator().all_gather(None)
"""
    output = run_command([*MPICH, "-n", 2, sys.executable, "-c", program], status=1)
    assert "rank 1 has made no progress" in output and "in all_gather" in output and "rank 0 has" not in output


def test_stop_request_is_cleared_after_its_command_although_handlers_remain():
    """As after `%run train.py` in a notebook."""
    with signals.preserve_handlers():
        assert main(["train", "-c", "x"]) == 2
        with signals.defer_signals():
            with signals.defer_signals():
                signal.raise_signal(signal.SIGUSR1)
            assert signals.is_stop_requested()
        assert not signals.is_stop_requested()
