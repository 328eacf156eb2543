"""The job terminates however one rank of a user's script fails or exits."""

import subprocess
import sys

import pytest
from helpers import (
    EARLY_EXIT_SCRIPT,
    MPICH,
    OPENMPI,
    OPENMPI_LIBRARY,
    TINY_CONFIG,
    needs_openmpi,
    run_command,
    start_process,
    write_pairs,
)

import cpn
from cpn.data.synthetic import synthetic_cells
from cpn.distributed.communicator import get_communicator

pytestmark = pytest.mark.slow


def run_terminating_job(launcher, program, env=None, expect_failure=True):
    """Return the output of a two-rank job that must terminate early."""
    with start_process([*launcher, "-n", 2, sys.executable, "-c", program], env) as job:
        try:
            output = job.communicate(timeout=90)[0]
        except subprocess.TimeoutExpired:
            pytest.fail("the job hangs")
    assert (job.returncode != 0 or not expect_failure) and "continued" not in output, output
    return output


@pytest.mark.parametrize(
    ("launcher", "env"),
    [(MPICH, {}), pytest.param(OPENMPI, OPENMPI_LIBRARY, marks=needs_openmpi)],
    ids=["mpich", "ompi"],
)
@pytest.mark.parametrize(
    ("exit_statement", "message"),
    [
        ("1 / 0", "rank 1 failed as shown above"),
        ("sys.exit(0)", "rank 1 has exited while"),
        ("return", "rank 1 has exited while"),
        ("sys.modules['mpi4py.MPI'].Finalize()", "rank 1 has exited while"),
        ("os._exit(0)", ""),
        ("os.kill(os.getpid(), 9)", ""),
    ],
)
def test_rank_exit_between_two_calls_terminates_the_job(launcher, env, exit_statement, message):
    # MPICH's mpirun kills the rest, and reports that rank's status.
    expect_failure = (launcher, exit_statement) != (MPICH, "os._exit(0)")
    assert message in run_terminating_job(
        launcher, EARLY_EXIT_SCRIPT.format(exit_statement=exit_statement), env, expect_failure
    )


def test_rank_failure_before_the_first_call_terminates_the_job():
    program = """
from mpi4py import MPI
import cpn
assert MPI.COMM_WORLD.rank == 0
cpn.Predictor("nuclei")
"""
    assert "rank 1 failed as shown above" in run_terminating_job(MPICH, program)


@pytest.mark.parametrize("exit_statement", ["1 / 0", "os._exit(0)"])
def test_rank_exit_before_mpi_init_terminates_the_job(exit_statement):
    program = f"""
import os
if os.environ["PMI_RANK"] == "1":
    {exit_statement}
from cpn.distributed.communicator import get_communicator
get_communicator()
"""
    assert "has exited before its first call" in run_terminating_job(MPICH, program)


def test_ranks_may_end_at_different_times_after_their_last_call():
    program = """
import time
from cpn.distributed.communicator import get_communicator
if get_communicator().rank == 0:
    time.sleep(1)
    print("continued")
"""
    assert run_command([*MPICH, "-n", 2, sys.executable, "-c", program]).strip() == "continued"


def test_rank_that_skips_a_prediction_terminates_the_job(tmp_path):
    program = f"""
import os, sys, cpn
predictor = cpn.Predictor("nuclei", "cpu")
if os.environ["PMI_RANK"] == "0":
    predictor.run({str(write_pairs(tmp_path) / "images")!r}, {str(tmp_path / "out")!r})
    print("continued")
"""
    assert "rank 1 has exited while" in run_terminating_job(MPICH, program)


class ExitingImages(list):
    def __getitem__(self, index):
        if get_communicator().rank == 1 and is_process_group_initialized():
            sys.exit(3)
        return super().__getitem__(index)


def is_process_group_initialized():
    import torch.distributed

    return torch.distributed.is_initialized()


def train_until_one_exits(output):
    images = ExitingImages(synthetic_cells(index, 48)[:2] for index in range(8))
    try:
        cpn.train(
            TINY_CONFIG | {"data": None, "cache_gb": 0}, output_path=output, workers=0, train_data=lambda _: images
        )
    except SystemExit:
        print("continued")


def test_rank_exit_during_training_terminates_the_job_even_if_caught(ranks, tmp_path):
    status, output = ranks(2).run_until_exit(train_until_one_exits, tmp_path)
    assert status == 3 and "error on rank 1" in output and "continued" not in output
