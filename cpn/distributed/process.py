"""The current process: which launcher started it, and whether the `cpn` command or a host program owns it.

Only an owner may terminate the process or change it permanently.
"""

import atexit
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

#: The backends through which ranks exchange tensors.
BACKENDS = ("auto", "nccl", "gloo", "horovod")

#: The values of these two constants in glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_owned = False


@dataclass(frozen=True)
class Launcher:
    kind: Literal["none", "env", "openmpi", "pmi", "srun"]
    rank: int = 0
    #: None if the launcher does not report it.
    size: int | None = 1

    @property
    def uses_mpi(self) -> bool:
        return self.kind not in ("none", "env")


def detect_launcher(env: Mapping[str, str] = os.environ) -> Launcher:
    """Return the innermost launcher. The kind "env" means torchrun or `--nproc`, which set RANK and WORLD_SIZE."""
    has_rank_variables = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= env.keys()
    if has_rank_variables and ("TORCHELASTIC_RUN_ID" in env or "CPN_SPAWNED" in env):
        launcher = Launcher("env", int(env["RANK"]), int(env["WORLD_SIZE"]))
    elif "OMPI_COMM_WORLD_SIZE" in env:
        launcher = Launcher("openmpi", int(env["OMPI_COMM_WORLD_RANK"]), int(env["OMPI_COMM_WORLD_SIZE"]))
    elif "PMI_SIZE" in env:
        launcher = Launcher("pmi", int(env.get("PMI_RANK", 0)), int(env["PMI_SIZE"]))
    elif has_rank_variables:
        launcher = Launcher("env", int(env["RANK"]), int(env["WORLD_SIZE"]))
    elif "SLURM_STEP_NUM_TASKS" in env:  # SLURM_NTASKS is also set for a single process in a batch script
        launcher = Launcher("srun", int(env.get("SLURM_PROCID", 0)), int(env["SLURM_STEP_NUM_TASKS"]))
    else:
        rank = next((env[key] for key in ("PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID") if key in env), None)
        launcher = Launcher("none") if rank is None else Launcher("pmi", int(rank), None)
    return Launcher("none") if launcher.size == 1 else launcher


@contextmanager
def own_process() -> Iterator[None]:
    """Declare that within the block the process runs nothing but cpn."""
    global _owned
    was_owned, _owned = _owned, True
    try:
        yield
    finally:
        _owned = was_owned


def is_owned() -> bool:
    return _owned


def _unfreeze_triton() -> None:
    """Return the objects of the package triton to the garbage collector, leaving all others frozen.

    Triton's binding library, nanobind, prints a leak report unless the interpreter's final collection frees its types.
    `gc.unfreeze()` would make that collection visit all of torch, which takes seconds.
    """
    modules = sys.modules.copy()
    pending = gc.get_referents(*(module for name, module in modules.items() if name.partition(".")[0] == "triton"))
    # The traversal stops at every module and at its globals.
    visited_ids = set(map(id, [sys.modules, *modules.values(), *gc.get_referents(*modules.values())]))
    while pending:
        for referent in gc.get_referents(pending.pop()):
            if gc.is_tracked(referent) and id(referent) not in visited_ids:
                visited_ids.add(id(referent))
                pending.append(referent)
                # Tracking an object again moves it from the permanent generation to the youngest.
                ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(referent))
                ctypes.pythonapi.PyObject_GC_Track(ctypes.py_object(referent))


@contextmanager
def freeze_imports() -> Iterator[None]:
    """Exclude the objects that the block imports from garbage collection.

    They are never freed anyway, and each full collection would spend up to a second on them. This is irreversible, so
    it does nothing unless cpn owns the process.
    """
    if not _owned or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.unregister(_unfreeze_triton)
        atexit.register(_unfreeze_triton)


def retain_freed_memory() -> None:
    """Make glibc retain freed memory, which the next training step or image allocates again.

    Otherwise the kernel zeroes thousands of pages each time. This is irreversible, so it does nothing unless cpn
    owns the process.
    """
    if _owned and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the maximum that glibc accepts
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
