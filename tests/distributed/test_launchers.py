"""Initialisation under each launcher, and rejection of launchers that are incompatible with the MPI library."""

import sys

import pytest
from helpers import MPICH, OPENMPI, OPENMPI_LIBRARY, TRAIN_COMMAND, needs_openmpi, run_command

from cpn.distributed import mpi
from cpn.distributed.communicator import get_communicator
from cpn.distributed.process import Launcher, detect_launcher
from cpn.utils.errors import InputError


def get_node_layout():
    return get_communicator().local_rank, get_communicator().node_ranks


def test_local_ranks_follow_nodes(ranks):
    assert ranks(2).run(get_node_layout) == [(0, (0,)), (0, (1,))]
    assert ranks(3).run(get_node_layout) == [(rank, (0, 1, 2)) for rank in range(3)]


def test_single_process_in_a_batch_script_is_not_distributed():
    assert detect_launcher({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}).kind == "none"
    assert detect_launcher({"SLURM_STEP_NUM_TASKS": "2", "PMI_SIZE": "8", "PMI_RANK": "5"}).size == 8


@pytest.mark.parametrize(("launcher", "loaded"), [([], "[]"), ([*MPICH, "-n", 2], "['mpi4py']")])
def test_ranks_do_not_import_torch_and_a_single_process_does_not_import_mpi(launcher, loaded):
    program = """
import sys
from cpn.cli import main
from cpn.distributed import resources, failures, lock, signals, communicator
resources.get_thread_count(communicator.get_communicator())
modules = lambda: [name for name in ("torch", "mpi4py") if name in sys.modules]
communicator.get_communicator().run_on_rank_zero(lambda: print(modules()))
"""
    assert run_command([*launcher, sys.executable, "-c", program]).strip() == loaded


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--set", "epoks=1"], 'Did you mean "epochs"'), (["-c", "99"], "no config 99"), (["--wrong"], "unrecognized")],
)
def test_invalid_input_is_reported_once(arguments, message):
    output = run_command([*MPICH, "-n", 2, *TRAIN_COMMAND, *arguments], status=2)
    assert output.count(message) == 1 and "Traceback" not in output


@needs_openmpi
@pytest.mark.parametrize(("launcher", "env"), [(OPENMPI, {}), (MPICH, OPENMPI_LIBRARY)])
def test_launcher_of_another_mpi_library_is_rejected(launcher, env):
    assert run_command([*launcher, "-n", 2, *TRAIN_COMMAND], status=2, env=env).count("MPI4PY_LIBMPI") == 1


def test_open_mpi_5_is_rejected_under_pmi2(monkeypatch):
    monkeypatch.setenv("PMI_FD", "5")
    mpi.check_compatibility(Launcher("pmi", 0, 2), "Open MPI", (4, 1, 4))
    with pytest.raises(InputError, match="no PMI-2"):
        mpi.check_compatibility(Launcher("pmi", 0, 2), "Open MPI", (5, 0, 3))
