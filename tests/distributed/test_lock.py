"""The directory lock. Its owners are real processes; only the file system's lock support is mocked."""

import errno
import fcntl
import os
import signal
import socket
import sys
from contextlib import contextmanager

import pytest
from filelock import SoftFileLease
from helpers import start_process

from cpn.distributed import lock
from cpn.utils.errors import InputError, RunError
from cpn.utils.files import write_text

LOCK_OWNER_SCRIPT = """
import pathlib, socket, sys, time
from cpn.distributed import lock, process
socket.gethostname, lock.HEARTBEAT_SECONDS, lock.LEASE_SECONDS = lambda: sys.argv[2], 0.05, 1.5
with process.own_process(), lock.lock_directory(pathlib.Path(sys.argv[1])):
    print("acquired", flush=True)
    time.sleep(120)
"""


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.5)


@pytest.fixture(params=["locks", "no locks", "no fcntl"])
def file_system(request, monkeypatch):
    def raise_unsupported(*_):
        raise OSError(errno.ENOSYS, "no locks")

    if request.param == "no locks":
        monkeypatch.setattr(fcntl, "lockf", raise_unsupported)
        monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    if request.param == "no fcntl":
        monkeypatch.setitem(sys.modules, "fcntl", None)


@contextmanager
def start_lock_owner(directory, host):
    with start_process([sys.executable, "-c", LOCK_OWNER_SCRIPT, directory, host]) as process:
        assert process.stdout.readline() == "acquired\n"
        yield process


@pytest.mark.parametrize("host", [socket.gethostname(), "other-node"])
def test_live_owner_is_reported_and_killed_owner_does_not_block(tmp_path, file_system, host):
    with start_lock_owner(tmp_path, host) as process:
        with pytest.raises(InputError, match=f"process {process.pid} on {host}"), lock.lock_directory(tmp_path):
            pass
        process.kill()
        process.wait()
    with lock.lock_directory(tmp_path):
        assert lock.is_locked(tmp_path)
    assert not lock.is_locked(tmp_path)


def test_expired_lease_is_taken_over_and_its_owner_exits_on_resume(tmp_path):
    with start_lock_owner(tmp_path, "other-node") as process:
        process.send_signal(signal.SIGSTOP)  # as on NFS after a crash: locked, and no heartbeat
        with lock.lock_directory(tmp_path):
            process.send_signal(signal.SIGCONT)
            assert "another job took over" in process.communicate(timeout=30)[0] and process.returncode == 1
            assert SoftFileLease(tmp_path / lock.LOCK_FILE_NAME).is_lock_held_by_us


def test_library_call_cannot_write_after_losing_its_lock(tmp_path):
    directory = tmp_path / "run"
    directory.mkdir()
    with lock.lock_directory(directory):
        write_text(directory / "result", "original")
        successor = SoftFileLease(directory / lock.LOCK_FILE_NAME)
        successor.force_break()
        successor.acquire(blocking=False)
        with pytest.raises(RunError, match="another job took over"):
            write_text(directory / "result", "late")
        write_text(tmp_path / "unguarded", "written")
        successor.release()
        with pytest.raises(RunError, match="was removed"):
            write_text(directory / "result", "later")
    assert [path.read_text() for path in directory.iterdir()] == ["original"]


def test_an_empty_lock_file_blocks_no_job(tmp_path):
    (tmp_path / lock.LOCK_FILE_NAME).touch()
    with lock.lock_directory(tmp_path):
        assert lock.is_locked(tmp_path)


def test_a_lock_file_of_version_0_3_is_respected_until_it_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 20)
    (path := tmp_path / lock.LOCK_FILE_NAME).write_text("other-node 1 0.000".ljust(160))
    with pytest.raises(InputError, match="another job"), lock.lock_directory(tmp_path):
        pass
    os.utime(path, (0, 0))
    with lock.lock_directory(tmp_path):
        assert SoftFileLease(path).is_lock_held_by_us


def test_a_suspended_job_on_this_machine_keeps_its_lock(tmp_path):
    with start_lock_owner(tmp_path, socket.gethostname()) as process:
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(InputError, match="another job"), lock.lock_directory(tmp_path):
            pass


def test_second_lock_in_the_same_process_is_rejected(tmp_path):
    with lock.lock_directory(tmp_path, ".custom-lock", "this directory", "use another -o"):
        with (
            pytest.raises(InputError, match=r"this directory .* use another -o"),
            lock.lock_directory(tmp_path, ".custom-lock", "this directory", "use another -o"),
        ):
            pass
        assert lock.is_locked(tmp_path, ".custom-lock")
