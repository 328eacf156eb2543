"""Jobs on a real Slurm cluster with two nodes, in a separate network namespace."""

import csv
import json
import os
import shutil
import subprocess
import sys

import pytest
from helpers import (
    EARLY_EXIT_SCRIPT,
    OPENMPI_LIBRARY,
    ROOT,
    TINY_CONFIG,
    TRAIN_COMMAND,
    assert_same_run,
    needs_openmpi,
    run_command,
    start_process,
    wait_for_saves,
    wait_until,
    write_pairs,
    write_schedule,
)

from cpn.distributed.slurm import parse_time_limit

pytestmark = pytest.mark.slow

SMALL_JOB_OPTIONS = ["--gres=none", "--cpus-per-task=1", "--ntasks-per-node=1", "--nodes=2"]
RUNS_DIRECTORY, RUN_NAME = "my runs 100%", "a b;$(touch hacked)'"
OPEN_MPI_ON_NODES = OPENMPI_LIBRARY | {
    "CPN_MPI": "pmix",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
}


@pytest.fixture(scope="module")
def cluster():
    """The prefix that runs a command on the cluster's login node."""
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "munged", "ip", "nsenter"))):
        pytest.skip("needs root and Debian's slurm-wlm, munge and iproute2")
    if subprocess.run(["unshare", "-n", "true"]).returncode:
        pytest.skip("needs the right to make network namespaces")
    with start_process(
        [ROOT / "tests/slurm/start.sh", "bash", "-c", 'echo "$$ $SLURM_CONF"; exec sleep 3000']
    ) as slurm:
        pid, configuration = slurm.stdout.readline().split()
        settings = [f"SLURM_CONF={configuration}", f"CPN_PYTHON={sys.executable}", f"CPN_SLURM_DIR={ROOT / 'slurm'}"]
        yield ["nsenter", "-n", "-t", pid, "env", *settings]
        os.kill(int(pid), 15)
        slurm.wait(60)


def wait_for_empty_queue(cluster):
    wait_until(lambda: not run_command([*cluster, "sh", "-c", "sleep 1; squeue -h"]).strip(), timeout=280)


@pytest.mark.timeout(600)
def test_requeued_two_node_job_matches_an_uninterrupted_run(cluster, tmp_path, long, uninterrupted_run):
    job = run_command(
        [*cluster, "sbatch", "--parsable", *SMALL_JOB_OPTIONS, ROOT / "slurm/train.sbatch", "-s", long], cwd=tmp_path
    ).strip()
    directory, log = tmp_path / "outputs" / f"job-{job}", tmp_path / f"slurm-{job}.out"
    wait_for_saves(directory, count=5)
    run_command([*cluster, "scancel", "--batch", "--signal=USR1", job])
    wait_until(lambda: "PENDING" in run_command([*cluster, "sh", "-c", "sleep 1; squeue -h -o %T"]), timeout=90)
    assert json.loads((directory / "run.json").read_text())["status"] == "stopped"
    # Slurm would wait two minutes. In the second of the requeue, it rejects the job's new credential.
    run_command([*cluster, "scontrol", "update", f"JobId={job}", "StartTime=now+3"])
    wait_for_empty_queue(cluster)
    assert "Requeueing" in log.read_text() and "Ranks: 2" in log.read_text() and "continuing at step" in log.read_text()
    assert_same_run(directory, uninterrupted_run)


@pytest.fixture(scope="module")
def submitted_directory(cluster, tmp_path_factory):
    """The directory in which a self-training chain and an array job have run, concurrently to use both cores."""
    directory, cpn = tmp_path_factory.mktemp("submitted"), [*cluster, sys.executable, "-m", "cpn"]
    tiny = write_schedule(directory / "tiny.json", TINY_CONFIG | {"epochs": 1})
    grid = write_schedule(directory / "grid.json", TINY_CONFIG | {"epochs": 1}, lr=[0.001, 0.002, 0.003])
    chain = ["selftrain", "-s", tiny, "-u", write_pairs(directory / "data") / "images", "--generations", 2, "--slurm"]
    assert run_command([*cpn, *chain, "--cpus", 1], cwd=directory).count("Submitted") == 2
    run_command(
        [*cpn, "submit", "-s", grid, "-c", "0,2", "-o", directory / RUNS_DIRECTORY, "--name", RUN_NAME, "--cpus", 1],
        cwd=directory,
    )
    grid.write_text("edited while the jobs wait")
    wait_for_empty_queue(cluster)
    return directory


@pytest.mark.timeout(600)
def test_submit_runs_an_array_from_a_frozen_schedule(submitted_directory, cli):
    table = cli("runs", submitted_directory / RUNS_DIRECTORY, "--csv").splitlines()
    assert table[0].startswith("run,status,lr,epoch,best_f1")
    assert sorted(row[:3] for row in csv.reader(table[1:])) == [
        [f"{RUN_NAME}-0", "finished", "0.001"],
        [f"{RUN_NAME}-2", "finished", "0.003"],
    ]
    assert (
        not list(submitted_directory.rglob("hacked"))
        and len(list((submitted_directory / RUNS_DIRECTORY).glob("*.sweep/slurm-*.out"))) == 2
    )


def test_self_training_runs_as_a_chain_of_jobs(submitted_directory):
    student = json.loads((submitted_directory / "outputs/selftrain-gen1/run.json").read_text())
    assert student["status"] == "finished" and student["data"]["train"] == 10 + 3


@needs_openmpi
def test_doctor_checks_two_nodes_with_open_mpi(cluster, tmp_path):
    script = [ROOT / "slurm/doctor.sbatch", "--json"]
    run_command(
        [*cluster, "sbatch", *SMALL_JOB_OPTIONS, "-o", "out", "-e", "err", *script], cwd=tmp_path, env=OPEN_MPI_ON_NODES
    )
    wait_for_empty_queue(cluster)
    diagnosis = json.loads((tmp_path / "out").read_text())
    assert diagnosis["problems"] == [] and [rank["rank"] for rank in diagnosis["ranks"]] == [0, 1]
    assert diagnosis["versions"]["MPI"].startswith("Open MPI") and diagnosis["steps"]["graphed_together"]["agrees"]
    assert diagnosis["all_reduce"]["latency_us"] > 0 and diagnosis["all_reduce"]["bandwidth_gb_per_s"] > 0


@needs_openmpi
def test_prediction_on_two_nodes_with_open_mpi(cluster, tmp_path, trained, cli):
    cli("export", "-m", trained, "-o", tmp_path / "model.onnx")
    images = write_pairs(tmp_path / "data") / "images"
    run_command(
        [
            *cluster,
            "sbatch",
            *SMALL_JOB_OPTIONS,
            ROOT / "slurm/predict.sbatch",
            "-m",
            "model.onnx",
            "-i",
            images,
            "-o",
            "out",
        ],
        cwd=tmp_path,
        env=OPEN_MPI_ON_NODES,
    )
    wait_for_empty_queue(cluster)
    assert next(tmp_path.glob("slurm-*.out")).read_text().count("in 3 images") == 1


FRAGMENTED_HEAP_SCRIPT = """
import random
from cpn.distributed.communicator import get_communicator
generator = random.Random(0)
blocks = [bytearray(generator.randbytes(generator.randrange(520, 5000))) for _ in range(40_000)]
del blocks[::2]
print("rank count", get_communicator().size)
"""


def test_mpi_starts_on_two_nodes_whatever_the_heap_holds(cluster):
    command = [*cluster, "srun", "--mpi=pmi2", "-N", 2, "-n", 2, sys.executable, "-c", FRAGMENTED_HEAP_SCRIPT]
    with start_process(command) as job:
        output = job.communicate(timeout=90)[0]
    assert output.count("rank count 2") == 2, output


KILLED_ONCE_SCRIPT = """
import os
from cpn.distributed.communicator import get_communicator
print("connected", get_communicator().all_gather(None), flush=True)
if "SLURM_RESTART_COUNT" not in os.environ:
    os.kill(os.getpid(), 9)
"""


def test_mpi_starts_again_in_a_job_that_was_killed_and_requeued(cluster, tmp_path):
    (tmp_path / "ranks.py").write_text(KILLED_ONCE_SCRIPT)
    script = f"srun --mpi=pmi2 {sys.executable} ranks.py; [ $SLURM_RESTART_COUNT ] || scontrol requeue $SLURM_JOB_ID"
    options = ["--parsable", "--requeue", "--open-mode=append", "-o", "out", "-N", 1, "-n", 2]
    job = run_command([*cluster, "sbatch", *options, "--wrap", script], cwd=tmp_path).strip()
    wait_until(lambda: "BeginTime" in run_command([*cluster, "sh", "-c", "sleep 1; squeue -h -t PENDING -o %r"]))
    run_command([*cluster, "scontrol", "update", f"JobId={job}", "StartTime=now+3"])
    wait_for_empty_queue(cluster)
    output = (tmp_path / "out").read_text()
    assert "Abort" not in output and output.endswith("connected [None, None]\n"), output


@pytest.mark.parametrize("plugin", ["none", "pmix"])
def test_srun_with_the_wrong_plugin_is_rejected(cluster, plugin):
    assert (
        run_command([*cluster, "srun", f"--mpi={plugin}", "-n", 2, *TRAIN_COMMAND], status=2).count("srun --mpi=pmi2")
        == 1
    )


@needs_openmpi
def test_open_mpi_without_pmi2_ends_the_job_and_names_the_cause(cluster):
    with start_process([*cluster, "srun", "--mpi=pmi2", "-n", 2, *TRAIN_COMMAND], env=OPENMPI_LIBRARY) as job:
        output = job.communicate(timeout=90)[0]
    assert job.returncode != 0 and "PMI" in output and "Run directory" not in output, output


@pytest.mark.parametrize(
    ("exit_statement", "expect_failure"), [("os._exit(0)", True), ("os.kill(os.getpid(), 9)", True), ("pass", False)]
)
def test_under_a_bare_srun_a_rank_that_dies_ends_the_job(cluster, exit_statement, expect_failure):
    program = EARLY_EXIT_SCRIPT.format(exit_statement=exit_statement)
    with start_process([*cluster, "srun", "--mpi=pmi2", "-N", 2, "-n", 3, sys.executable, "-c", program]) as job:
        output = job.communicate(timeout=90)[0]
    assert (
        (job.returncode != 0) == expect_failure == ("rank 1 has exited early" in output) != ("continued" in output)
    ), output


@pytest.mark.parametrize(("scontrol", "message"), [(None, "there is no scontrol"), ("exit 1", "scontrol failed")])
def test_requeue_failure_is_reported(tmp_path, scontrol, message):
    for name, script in {"srun": "exit 75", "scontrol": scontrol}.items():
        if script is not None:
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
    command = [shutil.which("bash"), "-c", "source slurm/launch.sh; cpn_run train"]
    output = run_command(command, status=75, env={"PATH": str(tmp_path), "SLURM_JOB_ID": "7"})
    assert f"job 7 was NOT requeued: {message}" in output and ("Requeueing" in output) == bool(scontrol)


def test_submit_checks_every_config_before_it_writes_anything(tmp_path, cli):
    for options, message in (
        ({"fold": [0, 1]}, "config 1"),
        ({"optimizer": ["Adam", "Adan"]}, '"Adan"'),
        ({"model": "CpnU2"}, "CpnU22"),
    ):
        schedule = write_schedule(tmp_path / "grid.json", TINY_CONFIG, **options)
        assert message in cli("submit", "-s", schedule, "-o", tmp_path / "out", "--print", "--gpus", 1, status=2)
    assert not (tmp_path / "out").exists()


def test_printed_script_is_valid_and_rejects_line_breaks_in_options(tmp_path, tiny, cli):
    arguments = ["submit", "-s", tiny, "-o", tmp_path, "--print", "--gpus", 2, "--time", "8"]
    script = cli(*arguments)
    assert "#SBATCH --gres=gpu:2\n" in script and "#SBATCH --signal=B:USR1@120\n" in script
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    assert "line breaks" in cli(*arguments, "--account", "a\nrm x", status=2)
    assert [parse_time_limit(time) for time in ("5", "5:10", "1:00:00", "1-2", "1-0:30")] == [
        300,
        310,
        3600,
        93600,
        88200,
    ]
