"""`cpn doctor` on working and faulty machines. Its child process is forked, and so inherits the injected faults."""

import json
import os
import signal
import sys
import time
from unittest.mock import patch

import pytest
import torch
from helpers import MPICH, run_command
from torch.utils._python_dispatch import TorchDispatchMode

import cpn.models.celldetection_import  # noqa: F401  (once, and not in every child)
from cpn.cli import doctor_benchmark, doctor_checks
from cpn.cli.main import main
from cpn.distributed import devices, process_group, signals
from cpn.distributed.communicator import Communicator, get_communicator
from cpn.training.trial import TrainingTrial

pytestmark = pytest.mark.slow


@pytest.fixture
def doctor(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(doctor_benchmark, "TIMING_SECONDS", 0.01)
    monkeypatch.chdir(tmp_path)

    def run_doctor(*arguments):
        with signals.defer_signals():
            status = main(["doctor", "--json", *map(str, arguments)])
        diagnosis = json.loads(capsys.readouterr().out)
        assert status == (2 if diagnosis["problems"] else 0)
        return diagnosis

    return run_doctor


def test_working_machine_has_no_problems_and_no_leftover_files(doctor, tmp_path):
    diagnosis = doctor()
    assert diagnosis["problems"] == [] and not list(tmp_path.iterdir())
    assert {"node", "device", "cores", "workers"} <= diagnosis["ranks"][0].keys()
    assert diagnosis["versions"]["torch"] == torch.__version__
    assert diagnosis["output"]["shared"] and diagnosis["output"]["lockable"] and diagnosis["all_reduce"]["correct"]
    assert set(diagnosis["steps"]) >= {"eager_alone", "eager_together", "graphed_together", "graphed_alone"}
    assert all(row["agrees"] and row["steps_per_second"] > 0 for row in diagnosis["steps"].values())


def test_wrong_sums_and_gradients_and_an_invalid_directory_are_all_reported(doctor, monkeypatch, tmp_path):
    compute_original = TrainingTrial.compute_loss_and_gradient

    def corrupt_graphed_gradient(trial):
        loss, gradient = compute_original(trial)
        return loss, gradient * float("nan") if trial.config.cuda_graph else gradient

    (tmp_path / "file").touch()
    monkeypatch.setattr(TrainingTrial, "compute_loss_and_gradient", corrupt_graphed_gradient)
    monkeypatch.setattr(process_group, "average_over_ranks", lambda values, *_: values + 1)
    directory_problem, sum_problem, distributed_problem, local_problem = doctor("-o", tmp_path / "file/outputs")[
        "problems"
    ]
    assert "cannot write there" in directory_problem and "wrong sums" in sum_problem
    assert distributed_problem.startswith("Graphed steps together") and "cuda_graph" in local_problem


class Tf32Emulation(TorchDispatchMode):
    """Rounds the operands of convolutions to ten bits, as cuDNN does by default."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        operand_count = {"convolution": 2, "convolution_backward": 3}.get(operator.overloadpacket.__name__, 0)
        if torch.backends.cudnn.conv.fp32_precision == "tf32":
            args = *(operand.half().float() for operand in args[:operand_count]), *args[operand_count:]
        return operator(*args, **kwargs or {})


def test_gpu_with_tf32_passes_and_keeps_its_setting(monkeypatch):
    monkeypatch.setattr(doctor_benchmark, "_time_call", lambda *_: 1.0)
    expected = doctor_benchmark.compute_reference()
    with Tf32Emulation():
        assert doctor_benchmark.check_steps(Communicator(), torch.device("cpu"), expected, {})["gradient_error"] < 1e-5
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


def run_training_checks(output):
    """Return the diagnosis, and for each trial that DDP wrapped, its precision and whether it has a pixel head."""
    wrapped, wrap = [], process_group.wrap_data_parallel

    def record_wrap(objective, config):
        wrapped.append((objective.precision, hasattr(objective.model, "pixel_head")))
        return wrap(objective, config)

    doctor = doctor_checks.DiagnosticRunner(doctor_checks.DoctorOptions(output, "cpu", "auto", 0, 60), lambda _: None)
    doctor.world, doctor.diagnosis.ranks = get_communicator(), [{}, {}]
    with (
        patch.object(process_group, "wrap_data_parallel", record_wrap),
        patch.multiple(doctor_benchmark, _time_call=lambda *_: 1.0, get_amp_settings=lambda _: {"amp": "bf16"}),
    ):
        doctor._check_training(devices.select_placement(doctor.world))
    return doctor.diagnosis, wrapped


def test_distributed_steps_use_the_code_path_of_the_default_schedule(ranks, tmp_path):
    diagnosis, wrapped = ranks(2).run(run_training_checks, tmp_path)[0]
    assert diagnosis.problems == [] and wrapped == [(None, True), (torch.bfloat16, True)]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda *_: time.sleep(600), "hangs (no answer for 3 s)"),
        (lambda *_: os.kill(os.getpid(), signal.SIGKILL), "died of SIGKILL"),
        (lambda *_: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_hang_a_crash_and_an_error_name_their_stage(doctor, monkeypatch, fault, message):
    monkeypatch.setattr(devices, "select_placement", fault)
    monkeypatch.setattr(doctor_checks, "PLACEMENT_STAGE", doctor_checks.PLACEMENT_STAGE._replace(timeout_factor=0.05))
    diagnosis = doctor("--timeout", 60)
    (problem,) = diagnosis["problems"]
    assert message in problem and '"choosing devices"' in problem and len(diagnosis["ranks"]) == 1


def test_gpus_that_torch_cannot_use_are_a_problem(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    text = cli("doctor", "-o", tmp_path, status=2)
    assert "shared yes, lockable yes" in text and "Problem:" in text and "was given GPUs" in text


def run_doctor_on_two_ranks(directory, fault):
    """Return the output of a doctor run whose rank 1 executes `fault` instead of importing torch, and whose rank 0
    prints late.
    """
    program = f"""
import os, sys, time
from cpn.cli import doctor, doctor_checks, main
def import_module(_):
    if os.environ["PMI_RANK"] == "1":
        {fault}
print_text = doctor._print_text
doctor._print_text = lambda diagnosis: (time.sleep(0.5), print_text(diagnosis))
doctor_checks.import_module, doctor_checks.get_versions = import_module, lambda _: {{}}
doctor_checks.IMPORT_STAGE = doctor_checks.IMPORT_STAGE._replace(timeout_factor=0.05)
sys.exit(main.main(["doctor"]))
"""
    return run_command([*MPICH, "-n", 2, sys.executable, "-c", program], status=2, cwd=directory)


def test_rank_0_reports_and_sets_the_status_although_other_ranks_exit_first(tmp_path):
    assert "rank 1: ZeroDivisionError" in run_doctor_on_two_ranks(tmp_path, "1 / 0")


def test_the_rank_that_hangs_is_named_and_rank_0_still_reports(tmp_path):
    output = run_doctor_on_two_ranks(tmp_path, "time.sleep(600)")
    assert "cpn doctor: Rank 1 on" in output and "Problem: Rank 0 on" in output and "waited for the others" in output
    assert output.count('in the stage "importing torch"') == 2
