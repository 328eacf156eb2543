"""MPI initialisation, with a check that the library is compatible with the launcher."""

import os
import re
import signal
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

import psutil

from cpn.distributed import signals
from cpn.distributed.process import Launcher
from cpn.utils.errors import InputError, summarize_error

#: Launcher processes that start the ranks of a node, and leave the others blocked if one exits before MPI_Init.
_LAUNCHER_DAEMONS = ("hydra_pmi_proxy", "slurmstepd")
_POLL_SECONDS = 2.0


def _raise_launcher_error(cause: str) -> NoReturn:
    error = InputError(
        f"{cause} Use the mpirun of the MPI library that mpi4py loads (with the mpich extra, the one beside "
        f"{sys.executable}), `srun --mpi=pmi2` with MPICH, or `srun --mpi=pmix` with Open MPI. "
        "MPI4PY_LIBMPI=libmpi.so.40 makes mpi4py load Open MPI. On one machine, --nproc N needs no MPI."
    )
    error.shared = True
    raise error


def _uses_mpich_wheel() -> bool:
    """Return whether mpi4py loads the mpich wheel, which unlike a cluster's MPICH never has PMIx."""
    return "MPI4PY_LIBMPI" not in os.environ and any(metadata.distributions(name="mpich"))


def check_compatibility(launcher: Launcher, vendor: str, version: tuple[int, ...]) -> None:
    """Reject combinations of launcher and library that would abort inside MPI_Init, before cpn can print a message."""
    uses_pmi = "PMI_FD" in os.environ
    if launcher.kind == "openmpi" and vendor != "Open MPI":
        _raise_launcher_error(f"Open MPI's mpirun started this job, but mpi4py loaded {vendor}.")
    if launcher.kind == "pmi" and vendor == "Open MPI" and uses_pmi and version[0] >= 5:
        _raise_launcher_error(
            "A PMI launcher started this job, but mpi4py loaded Open MPI 5 or later, which has no PMI-2."
        )
    if vendor == "MPICH" and "PMIX_RANK" in os.environ and not uses_pmi and _uses_mpich_wheel():
        _raise_launcher_error("A PMIx launcher started this job, but mpi4py loaded the mpich wheel, which has no PMIx.")


def _monitor_local_ranks(rank_process: psutil.Process, daemon: psutil.Process) -> None:
    expected_rank_count = int(os.environ.get("MPI_LOCALNRANKS") or len(os.environ.get("SLURM_GTIDS", "").split(",")))
    while os.getppid() == rank_process.pid:
        time.sleep(_POLL_SECONDS)
        if sum(child.status() != psutil.STATUS_ZOMBIE for child in daemon.children()) < expected_rank_count:
            message = "a rank on this node has exited before its first call of cpn, so the job ends."
            print(f"cpn: error: {message}", file=sys.stderr, flush=True)
            rank_process.kill()
            return


@contextmanager
def _exit_if_local_rank_exits() -> Iterator[None]:
    """Kill this rank if another rank on its node exits during the block, since MPI_Init waits for all ranks.

    mpi4py holds the GIL during MPI_Init, so the monitor is a process and not a thread.
    """
    rank_process = psutil.Process()
    daemon = next((parent for parent in rank_process.parents() if parent.name().startswith(_LAUNCHER_DAEMONS)), None)
    if daemon is None:
        yield
        return
    if (monitor_pid := os.fork()) == 0:
        try:
            _monitor_local_ranks(rank_process, daemon)
        finally:
            os._exit(0)
    try:
        yield
    finally:
        os.kill(monitor_pid, signal.SIGKILL)
        os.waitpid(monitor_pid, 0)


def _call_init_thread(mpi: Any, vendor: str) -> None:
    # Horovod calls MPI from its own thread. That thread level disables the fastest transport of some libraries.
    level = mpi.THREAD_MULTIPLE if find_spec("horovod") else mpi.THREAD_SERIALIZED
    if vendor != "MPICH" or "SLURM_STEP_ID" not in os.environ:
        mpi.Init_thread(level)
        return
    # MPICH 5 pads its UCX address to 4,096 bytes with whatever follows it on the heap. Unless that has runs of zeros,
    # the encoded address exceeds the line length of Slurm's PMI server, and the job aborts. A new thread gets its own
    # malloc arena, which holds no Python data.
    with ThreadPoolExecutor(1) as executor:
        executor.submit(mpi.Init_thread, level).result()


def initialize_mpi(launcher: Launcher) -> Any:
    """Initialise MPI and return the module `mpi4py.MPI`."""
    try:
        import mpi4py

        mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        _raise_launcher_error(
            f"Several ranks were started, but mpi4py cannot load an MPI library ({summarize_error(error)})."
        )
    vendor, version = MPI.get_vendor()
    if not MPI.Is_initialized():
        check_compatibility(launcher, vendor, version)
        with signals.preserve_handlers(), _exit_if_local_rank_exits():
            _call_init_thread(MPI, vendor)
    if launcher.size not in (None, MPI.COMM_WORLD.size):
        _raise_launcher_error(
            f"The launcher started {launcher.size} ranks, but {vendor} sees {MPI.COMM_WORLD.size}: "
            "they would run as separate jobs."
        )
    os.environ["MPI4PY_RC_INITIALIZE"] = "0"  # child processes must not start MPI again
    return MPI


def unlink_shared_memory() -> None:
    """Remove the names of the shared memory that MPICH has mapped. Call this after a collective on all ranks.

    MPICH derives them from the job id, and removes them only in MPI_Finalize. After a preemption, the requeued job
    would find them taken and abort.
    """
    if sys.platform == "linux":
        for path in set(
            re.findall(r"/dev/shm/mpich_\w+$", Path("/proc/self/maps").read_text(errors="replace"), re.MULTILINE)
        ):
            Path(path).unlink(missing_ok=True)
