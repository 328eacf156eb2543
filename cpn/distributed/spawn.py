"""Launching several ranks on this machine, without MPI."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import socket
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from cpn.distributed import failures, process, signals
from cpn.distributed.process import detect_launcher
from cpn.utils.errors import InputError, RunError, summarize_error

#: In rank 0 of `spawn_ranks`, its pipe to the parent.
_parent_pipe: Connection | None = None


class _ProgressMessage(NamedTuple):
    done: int
    total: int


def report_progress_to_parent(done: int, total: int) -> None:
    """On rank 0, forward `done` and `total` to the `progress` callback of `spawn_ranks`."""
    if _parent_pipe is not None:
        _parent_pipe.send(_ProgressMessage(done, total))


def exit_with_parent() -> None:
    """Make this child process exit when its parent exits."""

    def wait_for_parent(parent: Any) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_for_parent, args=(multiprocessing.parent_process(),), daemon=True).start()


def _run_rank(job: bytes, environment: dict[str, str], pipe: Connection) -> None:
    global _parent_pipe
    _parent_pipe = pipe if environment["RANK"] == "0" else None
    signals.install_handler()
    os.environ.update(environment)
    exit_with_parent()
    pipe.send("ready")
    try:
        with process.own_process(), signals.defer_signals():
            result = pickle.loads(job)()
    except BaseException as error:
        if not getattr(error, "shared", False):
            os._exit(failures.report_error(error))
        result = error
    if environment["RANK"] == "0":
        pipe.send(result)


def spawn_ranks[T](
    job: Callable[[], T],
    rank_count: int,
    progress: Callable[[int, int], None] = lambda done, total: None,
    stop_requested: Callable[[], bool] = signals.is_stop_requested,
) -> T:
    """Run `job` in `rank_count` new processes and return rank 0's result. A stop request is forwarded as a signal."""
    if detect_launcher().kind != "none":
        error = InputError("--nproc starts ranks itself, but a launcher has already started several. Use one of them.")
        error.shared = True
        raise error
    try:
        pickled = pickle.dumps(job)
    except (pickle.PicklingError, AttributeError, TypeError) as cause:
        raise InputError(
            "With nproc, factories and callbacks must be functions at the top level of a module "
            f"({summarize_error(cause)})."
        ) from None
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    common_environment = {key: os.environ.get(key) or value for key, value in address.items()}
    common_environment |= {"WORLD_SIZE": str(rank_count), "LOCAL_WORLD_SIZE": str(rank_count), "CPN_SPAWNED": "1"}
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe(duplex=False) for _ in range(rank_count)]
    children = [
        context.Process(target=_run_rank, args=(pickled, common_environment | {"RANK": str(rank)}, pipes[rank][1]))
        for rank in range(rank_count)
    ]
    try:
        for child, (_, sender) in zip(children, pipes, strict=True):
            child.start()
            sender.close()
        for receiver, _ in pipes:
            with contextlib.suppress(EOFError):
                receiver.recv()  # from here on the rank survives a stop signal
        result = _supervise_ranks(children, pipes[0][0], progress, stop_requested)
    finally:
        for child in children:
            if child.is_alive():
                child.kill()
                child.join()
    if isinstance(result, RunError):
        raise result
    return result


def _supervise_ranks(
    children: list[Any],
    result_pipe: Connection,
    progress: Callable[[int, int], None],
    stop_requested: Callable[[], bool],
) -> Any:
    result, is_signal_sent = None, False
    while True:
        statuses = [child.exitcode for child in children]
        with contextlib.suppress(EOFError):
            while result_pipe.poll():
                if isinstance(message := result_pipe.recv(), _ProgressMessage):
                    progress(*message)
                else:
                    result = message
        for rank, status in enumerate(statuses):
            if status:
                error_type = InputError if status == InputError.status else RunError
                cause = f"was killed by signal {-status}" if status < 0 else "failed as shown above"
                raise error_type(f"Rank {rank} {cause}, so the other ranks were terminated.")
        running = [child for child in children if child.is_alive()]
        if None not in statuses:
            return result
        if stop_requested() and not is_signal_sent:
            is_signal_sent = True
            for child in running:
                os.kill(child.pid, signal.SIGTERM)
        wait([child.sentinel for child in running], timeout=0.1)
