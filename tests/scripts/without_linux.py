"""Runs cpn commands under emulated restrictions of Windows and macOS:

    python -X warn_default_encoding without_linux.py predict -m nuclei ... [--then evaluate ...]

Libraries have separate code for those systems and need Linux's calls here, so they are imported first. Some
restrictions apply only to calls from cpn. A violation fails the script even if cpn catches the exception.
"""

import errno
import importlib
import itertools
import os
import platform
import signal
import sys
import warnings
from contextlib import suppress

import psutil

LIBRARIES = "asyncio cv2 filelock h5py multiprocessing.pool numba rich.progress scipy.optimize subprocess tifffile zarr"
LINUX_ONLY_ATTRIBUTES = {
    os: "fork forkpty register_at_fork sched_getaffinity sched_setaffinity uname getuid geteuid getgid pread pwrite "
    "preadv killpg setsid getpgid statvfs getloadavg posix_fadvise posix_fallocate memfd_create fdatasync lockf nice",
    signal: "SIGUSR1 SIGUSR2 SIGKILL SIGHUP SIGALRM SIGBUS SIGPIPE SIGCHLD SIGQUIT alarm setitimer pthread_sigmask",
    psutil.Process: "cpu_affinity rlimit num_fds",
}
violations = []


def is_called_by_cpn(depth):
    frame = sys._getframe(depth)
    while frame and frame.f_globals.get("__name__", "").startswith(("pathlib", "ctypes")):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith("cpn.")


def is_open(path):
    """Return whether this process has `path`, or a file below it, open or mapped."""
    process, path = psutil.Process(), os.path.abspath(path)
    open_paths = [file.path for file in process.open_files()]
    with open("/proc/self/maps", encoding="utf-8") as maps:
        open_paths += [line.split(maxsplit=5)[-1].strip() for line in maps]
    return any(file == path or file.startswith(path + os.sep) for file in open_paths)


def audit_event(event, arguments):
    if event == "open" and isinstance(arguments[0], str) and is_called_by_cpn(2):
        if arguments[0].startswith(("/proc/", "/sys/", "/dev/shm")):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", arguments[0])
        if os.path.isdir(arguments[0]):  # as for flushing it
            raise PermissionError(errno.EACCES, "Permission denied", arguments[0])
    if event == "ctypes.dlsym" and arguments[1] in ("mallopt", "malloc_trim", "prctl"):
        raise AttributeError(arguments[1])
    if event == "ctypes.dlopen" and is_called_by_cpn(2) and (arguments[0] is None or "libc" in arguments[0]):
        raise OSError("There is no such library.")
    if event in ("os.rename", "os.remove") and is_called_by_cpn(2):
        for path in filter(is_open, arguments[: 2 if event == "os.rename" else 1]):
            violations.append(f"{event} of the open file {path}")


def record_encoding_warning(message, category, filename, line, *_):
    if category is EncodingWarning and f"{os.sep}cpn{os.sep}" in filename:
        violations.append(f"text without an encoding at {filename}:{line}")


def remove_linux_features():
    for name in LIBRARIES.split():
        with suppress(ImportError):
            importlib.import_module(name)
    sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
    for owner, names in LINUX_ONLY_ATTRIBUTES.items():
        for name in names.split():
            with suppress(AttributeError):
                delattr(owner, name)
    os.process_cpu_count = os.cpu_count  # as Python defines it on systems without sched_getaffinity
    platform.libc_ver = lambda: ("", "")
    warnings.simplefilter("always", EncodingWarning)
    warnings.showwarning = record_encoding_warning
    sys.addaudithook(audit_event)


if __name__ == "__main__":
    remove_linux_features()
    from cpn.cli.main import main

    for is_separator, command in itertools.groupby(sys.argv[1:], "--then".__eq__):
        if not is_separator and (status := main(list(command))):
            sys.exit(status)
    sys.exit("\n".join(sorted(set(violations))) or None)
