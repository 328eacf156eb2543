"""`cpn doctor`. The checks run in a child process, so that a hang or a crash is reported with the name of its stage.

A thread would not suffice: MPI and the driver may hang while they hold the GIL, or abort the process.
"""

import argparse
import ctypes
import json
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from cpn.cli.arguments import make_integer_parser, make_range_parser, print_table
from cpn.cli.doctor_checks import Diagnosis, DiagnosticRunner, DiagnosticStatus, DoctorOptions
from cpn.distributed import signals
from cpn.distributed.communicator import get_active_communicator
from cpn.distributed.process import BACKENDS, detect_launcher
from cpn.distributed.spawn import exit_with_parent, spawn_ranks
from cpn.utils.errors import InputError

#: Time for rank 0 to print before another rank's exit makes the launcher terminate it.
_GRACE_SECONDS = 5.0
_LAUNCHER_LABELS = {
    "none": "none",
    "env": "torchrun or --nproc",
    "openmpi": "Open MPI's mpirun",
    "pmi": "mpirun or srun, through PMI",
    "srun": "srun",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-o",
        "--output_path",
        type=Path,
        default=Path("outputs"),
        metavar="DIR",
        help="the output directory to test (default: ./outputs)",
    )
    add("-d", "--device", default="auto", metavar="auto|cpu|0,1", help="the GPUs to use")
    add(
        "-w",
        "--workers",
        type=make_integer_parser(0),
        metavar="N",
        help="loader workers per rank (default: by core count)",
    )
    add("--backend", choices=BACKENDS, default="auto", help="the backend that exchanges gradients between ranks")
    add(
        "--nproc",
        type=make_integer_parser(1),
        default=1,
        metavar="N",
        help="start N ranks on this machine, without MPI",
    )
    add(
        "--timeout",
        type=make_range_parser(1, 86400),
        default=60.0,
        metavar="S",
        help="report a stage as hanging after this many seconds (default: 60)",
    )
    add("--json", action="store_true", help="print one JSON object")


def _format_cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "NO"
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
    return "-" if value is None else str(value)


def _format_table(rows: list[dict[str, Any]]) -> list[list[str]]:
    """Return a header from the keys of the first row, followed by the formatted `rows`."""
    return [
        [key.replace("_", " ") for key in rows[0]],
        *([_format_cell(row.get(key)) for key in rows[0]] for row in rows),
    ]


def _format_summary(diagnosis: Diagnosis) -> list[str]:
    """Return the summary lines, without the tables of ranks and steps."""
    lines = [f"Launcher: {_LAUNCHER_LABELS[diagnosis.launcher]}; backend: {_format_cell(diagnosis.backend)}"]
    if diagnosis.versions:
        lines.append("Versions: " + ", ".join(f"{name} {version}" for name, version in diagnosis.versions.items()))
    if output := diagnosis.output:
        lines.append(
            f"Output directory {output['path']}: shared {_format_cell(output['shared'])}, lockable "
            f"{_format_cell(output['lockable'])}, {_format_cell(output['free_gb'])} GB free"
        )
    if (all_reduce := diagnosis.all_reduce) and len(diagnosis.ranks) > 1:
        lines.append(
            f"All-reduce: correct {_format_cell(all_reduce['correct'])}, latency "
            f"{_format_cell(all_reduce['latency_us'])} us, bus bandwidth "
            f"{_format_cell(all_reduce['bandwidth_gb_per_s'])} GB/s"
        )
    return lines


def _format_problems(diagnosis: Diagnosis) -> list[str]:
    problems = [f"Problem: {text}" for text in diagnosis.problems] or [
        f"No problem found, in {diagnosis.seconds:.0f} s."
    ]
    return [*(f"Warning: {text}" for text in diagnosis.warnings), *problems]


def _print_json(diagnosis: Diagnosis) -> None:
    print(json.dumps(asdict(diagnosis), indent=2), flush=True)


def _print_text(diagnosis: Diagnosis) -> None:
    if diagnosis.ranks:
        print_table(_format_table(diagnosis.ranks))
        print()
    print(*_format_summary(diagnosis), "", sep="\n")
    if diagnosis.steps:
        print_table(
            _format_table([{"tiny model": name.replace("_", " "), **row} for name, row in diagnosis.steps.items()])
        )
        print()
    print(*_format_problems(diagnosis), sep="\n")
    sys.stdout.flush()


def run(arguments: argparse.Namespace) -> int:
    options = DoctorOptions(
        arguments.output_path, arguments.device, arguments.backend, arguments.workers, arguments.timeout
    )
    run_rank = partial(supervise_diagnostics, options, _print_json if arguments.json else _print_text)
    return spawn_ranks(run_rank, arguments.nproc) if arguments.nproc > 1 else run_rank()


def _abort_on_request(pipe: Connection) -> None:
    pipe.recv()
    if (world := get_active_communicator()) is not None:
        world.abort(InputError.status)


def _run_diagnostics(options: DoctorOptions, pipe: Connection) -> None:
    exit_with_parent()
    listener = threading.Thread(target=_abort_on_request, args=(pipe,), daemon=True)
    listener.start()
    os.dup2(2, 1)  # NCCL and MPI write to standard output, which is reserved for the report
    if not DiagnosticRunner(options, pipe.send).run():
        listener.join()
    elif detect_launcher().uses_mpi:
        # MPICH disconnects from its launcher in an exit handler of C, which a forked process would skip. The launcher
        # would then kill the other ranks, and lose rank 0's report and exit status.
        ctypes.CDLL(None).exit(0)


def _terminate_job(child: BaseProcess, pipe: Connection) -> None:
    """Terminate the job from rank 0 when the ranks cannot disconnect cleanly."""
    time.sleep(1)  # the launcher drops output that it has not forwarded yet
    if (
        "MPI_LOCALNRANKS" in os.environ
    ):  # after a plain exit, MPICH's mpirun would report status 9 for the ranks that it kills
        with suppress(OSError):
            pipe.send(None)
        child.join(_GRACE_SECONDS)


def _add_problem(status: DiagnosticStatus, event: str) -> DiagnosticStatus:
    """Record that `event` ended the current stage, and return the final status."""
    problem = f'Rank {detect_launcher().rank} on {socket.gethostname()} {event} in the stage "{status.stage.name}".'
    if status.is_waiting:
        problem += " It had finished and waited for the others. The failed ranks are listed on standard error."
    else:
        problem += f" {status.stage.advice}"
    status.diagnosis.problems.append(problem)
    return replace(status, outcome="waited" if status.is_waiting else "failed")


def _monitor_child(child: BaseProcess, pipe: Connection, timeout: float) -> tuple[DiagnosticStatus, float]:
    """Receive status messages until the diagnostics end. Return the last status and the deadline of its stage."""
    status, deadline = DiagnosticStatus(), time.monotonic() + timeout
    while status.outcome is None:
        try:
            if pipe.poll(0.1):
                status = pipe.recv()
                if status.is_waiting:  # the late rank should report first
                    deadline += 1
                elif status.outcome is None:
                    deadline = time.monotonic() + timeout * status.stage.timeout_factor
            elif signals.is_stop_requested():
                return _add_problem(status, "was stopped by a signal"), 0.0
            elif time.monotonic() > deadline:
                status = _add_problem(status, f"hangs (no answer for {timeout * status.stage.timeout_factor:g} s)")
        except EOFError:
            child.join()
            exit_code = child.exitcode or 0
            status = _add_problem(
                status, f"died of {signal.Signals(-exit_code).name}" if exit_code < 0 else f"exited ({exit_code})"
            )
    return status, deadline


def supervise_diagnostics(options: DoctorOptions, print_diagnosis: Callable[[Diagnosis], None]) -> int:
    """Run the diagnostics of this rank, call `print_diagnosis` on rank 0, and return the exit status."""
    start_time, context = time.monotonic(), multiprocessing.get_context("fork")
    parent_pipe, child_pipe = context.Pipe()
    child = context.Process(target=_run_diagnostics, args=(options, child_pipe))
    child.start()
    child_pipe.close()
    try:
        status, deadline = _monitor_child(child, parent_pipe, options.timeout)
        diagnosis = replace(status.diagnosis, seconds=time.monotonic() - start_time)
        if detect_launcher().rank == 0:
            print_diagnosis(diagnosis)
        if status.outcome == "done":
            child.join(options.timeout)
            # Rank 0 determines the job's exit status.
            return InputError.status if diagnosis.problems and detect_launcher().rank == 0 else 0
        if detect_launcher().rank == 0:
            if detect_launcher().kind != "none":
                _terminate_job(child, parent_pipe)
            return InputError.status
        if status.outcome == "failed":
            print(f"cpn doctor: {diagnosis.problems[-1]}", file=sys.stderr, flush=True)
            while time.monotonic() < deadline and not signals.is_stop_requested():
                time.sleep(0.1)  # rank 0 detects the failure only when its stage times out
        time.sleep(_GRACE_SECONDS)
        return InputError.status
    finally:
        child.kill()
        child.join(_GRACE_SECONDS)
