"""Failure handling: an error or a stall on one rank produces one message and ends the job."""

import faulthandler
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from cpn.distributed import process
from cpn.distributed.communicator import Communicator, get_active_communicator
from cpn.distributed.process import detect_launcher
from cpn.utils.errors import Stopped, explain_error, format_error

_POLL_SECONDS = 0.5
_progress_event = threading.Event()


def report_error(error: BaseException) -> int:
    """Print `error` and return the exit status. Abort the whole job if the other ranks have not seen the error."""
    world, run_error = get_active_communicator(), explain_error(error)
    rank = world.rank if world else detect_launcher().rank
    status = run_error.status if run_error else 1
    if isinstance(error, SystemExit) and isinstance(error.code, int) and error.code != 0:
        status = error.code
    prefix = "cpn" if isinstance(run_error, Stopped) else "cpn: error"
    if world and world.size > 1 and not (run_error and run_error.shared):
        print(f"{prefix} on rank {rank}: {format_error(error)}", file=sys.stderr, flush=True)
        world.abort(status)
    if rank == 0:
        print(f"{prefix}: {format_error(error)}", file=sys.stderr, flush=True)
    elif world is None:
        time.sleep(2)  # the first rank to exit terminates the job, possibly before rank 0 has printed
    return status


def abort_if_local_error(error: BaseException) -> None:
    """Abort the job if `error` occurred only on this rank, since the other ranks would block indefinitely."""
    if (world := get_active_communicator()) and world.size > 1 and not getattr(error, "shared", False):
        report_error(error)


@contextmanager
def abort_on_local_error() -> Iterator[None]:
    """Abort the job if only this rank leaves the block early, even through `sys.exit` or Ctrl-C.

    This wraps library calls that all ranks make together. In a single process, the exception just propagates.
    """
    try:
        yield
    except BaseException as error:
        abort_if_local_error(error)
        raise


def reset_watchdog() -> None:
    """Record that the job has made progress."""
    _progress_event.set()


def _print_with_traces(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
    faulthandler.dump_traceback(2)


def _monitor_progress(world: Communicator, timeout_minutes: float, stop_event: threading.Event) -> None:
    # Poll intervals are counted instead of wall time, so that a suspended job is not treated as stalled.
    idle_seconds = 0.0
    while not stop_event.wait(_POLL_SECONDS):
        idle_seconds = 0.0 if _progress_event.is_set() else idle_seconds + _POLL_SECONDS
        _progress_event.clear()
        if idle_seconds < 60 * timeout_minutes:
            continue
        if world.size > 1 or process.is_owned():
            _print_with_traces(
                f"cpn: rank {world.rank} has made no progress for {timeout_minutes:g} minutes, so the job ends. A "
                "rank whose trace is not in a collective, or that prints none, is the stalled one. Continue with "
                '--resume; raise "stall_minutes" if the delay was expected.'
            )
            stop_event.wait(4 * _POLL_SECONDS)  # the other ranks are about to print theirs
            world.abort(1)
        _print_with_traces(
            f"Warning: training has made no progress for {timeout_minutes:g} minutes. The traces below show where it "
            "waits."
        )
        while not _progress_event.is_set() and not stop_event.wait(_POLL_SECONDS):  # one warning for each stall
            pass


@contextmanager
def run_watchdog(world: Communicator, timeout_minutes: float | None) -> Iterator[None]:
    """Within the block, print stack traces if `reset_watchdog` is not called for `timeout_minutes`.

    The command, or a job of several ranks, then terminates; a user's single process continues.
    """
    stop_event = threading.Event()
    if timeout_minutes is not None:
        threading.Thread(
            target=_monitor_progress, args=(world, timeout_minutes, stop_event), name="watchdog", daemon=True
        ).start()
    try:
        yield
    finally:
        stop_event.set()
