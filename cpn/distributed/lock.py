"""Allow one job per directory, without letting a killed job block its successor.

Some cluster file systems have no locks, or only within a node, and NFS keeps the locks of a dead node. The lock is
therefore a lease: a file that its owner touches at every heartbeat, and that expires when the heartbeat stops.
"""

import logging
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from cpn.distributed import process
from cpn.utils import files
from cpn.utils.errors import InputError, RunError

if TYPE_CHECKING:
    from filelock import LeaseCompromise, SoftFileLease

log = logging.getLogger(__name__)
LOCK_FILE_NAME = ".lock"
HEARTBEAT_SECONDS = 5.0
#: A lease expires after this time without a heartbeat.
LEASE_SECONDS = 4 * HEARTBEAT_SECONDS


def _stat_lock_file(path: Path) -> os.stat_result | None:
    """Return the status of `path`, or None if it is missing. Opening the file bypasses NFS's attribute cache."""
    try:
        with path.open("rb") as file:
            return os.fstat(file.fileno())
    except FileNotFoundError:
        return None


def _remove_empty_lock_file(path: Path) -> None:
    """Remove `path` if it stays empty, since filelock never expires an empty file.

    Version 0.3 left one after every job, and so does a job that is killed between creating and writing the file.
    """
    for delay in (HEARTBEAT_SECONDS / 10, 0):
        if (status := _stat_lock_file(path)) is None or status.st_size:
            return
        time.sleep(delay)
    path.unlink(missing_ok=True)


def _is_owned_by_this_host(lease: "SoftFileLease") -> bool:
    """Compare host names in filelock's format, which includes the PID namespace."""
    from filelock import SoftFileLease

    with tempfile.TemporaryDirectory() as directory, SoftFileLease(Path(directory, LOCK_FILE_NAME)) as probe:
        owner, local_owner = lease.owner, probe.owner
    return owner is not None and local_owner is not None and owner.hostname == local_owner.hostname


def _acquire_lease(lease: "SoftFileLease") -> bool:
    """Acquire `lease`, or return False if its owner is alive."""
    from filelock import Timeout

    path = Path(lease.lock_file)
    _remove_empty_lock_file(path)
    if lease.owner is None and is_locked(path.parent, path.name):
        return False  # a running job of version 0.3, whose record filelock would discard as malformed
    with suppress(Timeout):
        lease.acquire(blocking=False)  # this also takes over from a dead process on this host
        return True
    if _is_owned_by_this_host(lease):
        return False  # the owner exists, but sends no heartbeat while it is suspended
    initial_status = _stat_lock_file(path)

    def has_heartbeat() -> bool:
        status = _stat_lock_file(path)
        return status is not None and (initial_status is None or status.st_mtime_ns != initial_status.st_mtime_ns)

    if initial_status is not None:
        log.info("%s was not released. Waiting up to %g s to see whether its job still runs.", path, LEASE_SECONDS)
    with suppress(Timeout):
        lease.acquire(2 * LEASE_SECONDS, HEARTBEAT_SECONDS / 10, cancel_check=has_heartbeat)
    return lease.is_locked


def _create_lost_lock_error(path: str, reason: str) -> RunError:
    causes = {
        "owner-changed": f"another job took over {path} while this one was suspended or disconnected",
        "marker-missing": f"the lock file {path} was removed, by hand or by another job",
    }
    return RunError(f"{causes.get(reason, f'the lock file {path} cannot be renewed')}, so this job stops.")


def _check_ownership(lease: "SoftFileLease", token: str | None) -> None:
    """Raise RunError if `lease`, which was acquired with `token`, has been lost."""
    if (owner := lease.owner) is not None and owner.token != token:
        raise _create_lost_lock_error(lease.lock_file, "owner-changed")
    if owner is None and not os.path.lexists(lease.lock_file):
        raise _create_lost_lock_error(lease.lock_file, "marker-missing")
    if lease.compromise is not None:
        raise _create_lost_lock_error(lease.lock_file, lease.compromise.reason)


def _exit_if_command(compromise: "LeaseCompromise") -> None:
    """End a command that has lost its lock. A library call gets the error from its next write instead."""
    if process.is_owned():
        error = _create_lost_lock_error(compromise.lock_file, compromise.reason)
        print(f"cpn: error: {error}", file=sys.stderr, flush=True)
        os._exit(error.status)


def is_locked(directory: Path, name: str = LOCK_FILE_NAME) -> bool:
    """Return whether the heartbeat is recent. This compares the clocks of two machines, so it is only an estimate."""
    try:
        status = (directory / name).stat()
    except OSError:
        return False
    return status.st_size > 0 and time.time() - status.st_mtime < LEASE_SECONDS


@contextmanager
def lock_directory(
    directory: Path, name: str = LOCK_FILE_NAME, description: str = "this run", remedy: str = "use another --name"
) -> Iterator[None]:
    """Hold the lock file `name` in `directory`, and verify ownership before each write below `directory`."""
    from filelock import SoftFileLease  # imported late, since it takes 60 ms

    lease = SoftFileLease(
        (directory / name).resolve(),
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=HEARTBEAT_SECONDS,
        on_compromise=_exit_if_command,
        thread_local=False,
    )
    if not _acquire_lease(lease):
        owner_description = f" (process {owner.pid} on {owner.hostname})" if (owner := lease.owner) else ""
        raise InputError(
            f"{directory}: another job is writing {description}{owner_description}. Wait for it, or {remedy}."
        )
    try:
        with files.guard_writes(directory, partial(_check_ownership, lease, lease.token)):
            yield
    finally:
        lease.release()
