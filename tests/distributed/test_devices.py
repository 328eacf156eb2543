"""Placement of ranks on mocked GPUs."""

import os
from types import SimpleNamespace

import pytest
import torch

from cpn.distributed import devices, resources
from cpn.distributed.communicator import Communicator
from cpn.distributed.devices import select_gpu, select_placement
from cpn.distributed.resources import count_local_cores
from cpn.utils.errors import InputError

V100, H100, B200 = (7, 0), (9, 0), (10, 0)


@pytest.fixture
def mock_machine(monkeypatch):
    """A function that sets what the driver and torch report. The default wheel is that for CUDA 13."""

    def configure_machine(env=(), cuda=(13, 0), capability=H100, visible_uuids="", wheel="13.0", cores=8):
        monkeypatch.setattr(os, "environ", dict(env))
        monkeypatch.setattr(
            devices, "find_driver", lambda: cuda and resources.NvidiaDriver("555.42", cuda, [capability])
        )
        monkeypatch.setattr(torch.version, "cuda", wheel)
        monkeypatch.setattr(devices, "get_core_count", lambda _: cores)
        monkeypatch.setattr(devices, "_launch_test_kernel", lambda _: None)
        for name, stub in {
            "is_available": lambda: bool(visible_uuids),
            "device_count": lambda: len(visible_uuids),
            "get_device_properties": lambda gpu_index: SimpleNamespace(uuid=visible_uuids[gpu_index]),
            "set_device": lambda _: None,
            "get_device_name": lambda _: "Tesla",
            "get_device_capability": lambda _: capability,
            "get_arch_list": lambda: ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"],
        }.items():
            monkeypatch.setattr(torch.cuda, name, stub)

    return configure_machine


class TwoRankCommunicator(Communicator):
    """Rank 0 of two on a node, whose peer sees `gpus` through `mask`."""

    size, node_ranks = 2, (0, 1)

    def __init__(self, gpus, mask):
        self.peer_resources = {"gpus": list(gpus), "mask": mask}

    def all_gather(self, value):
        return [value, value._replace(**self.peer_resources) if hasattr(value, "mask") else value]


@pytest.mark.parametrize(
    "env",
    [
        {"SLURM_JOB_GPUS": "0"},
        {"SLURM_STEP_GPUS": "2,3"},
        {"SLURM_GPUS_ON_NODE": "4"},
        {"CUDA_VISIBLE_DEVICES": "0"},
        {},
    ],
)
def test_outdated_driver_raises_instead_of_falling_back_to_the_cpu(mock_machine, env):
    mock_machine(env, cuda=(12, 5))
    with pytest.raises(InputError, match=r"(?s)CUDA 13.0, and driver 555.42 .* CUDA 12.5.*whl/cu126.*--device cpu"):
        select_placement(Communicator())
    assert select_placement(Communicator(), "cpu").device.type == "cpu"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"cuda": None}, "no NVIDIA driver.*--nv"),
        ({"wheel": None}, "built without CUDA.*cu130"),
        ({"wheel": None, "capability": V100}, "cu126"),
        ({"cuda": (12, 8), "capability": B200}, r"torch==2\.11.*cu128"),
        ({"cuda": (11, 4)}, "update of the driver"),
    ],
)
def test_each_gpu_failure_has_a_specific_remedy(mock_machine, overrides, message):
    mock_machine({"SLURM_JOB_GPUS": "0"}, **overrides)
    with pytest.raises(InputError, match=message):
        select_placement(Communicator())


@pytest.mark.parametrize(
    "env",
    [
        {"CUDA_VISIBLE_DEVICES": "", "SLURM_JOB_GPUS": "0"},
        {"CUDA_VISIBLE_DEVICES": "-1"},
        {"CUDA_VISIBLE_DEVICES": "NoDevFiles"},
        {"SLURM_JOB_ID": "7", "SLURM_GPUS_ON_NODE": "0"},
    ],
)
def test_job_without_gpus_uses_the_cpu(mock_machine, env):
    mock_machine(env, cuda=(12, 5))
    assert select_placement(Communicator()).device.type == "cpu"


def test_cpu_wheel_on_a_gpu_machine_only_warns(mock_machine, caplog):
    mock_machine(wheel=None)
    assert select_placement(Communicator()).device.type == "cpu" and "built without CUDA" in caplog.text


def test_gpu_without_kernels_reports_the_required_wheel(mock_machine):
    mock_machine(capability=V100, visible_uuids="a")
    with pytest.raises(InputError, match=r"no kernels for GPU 0, a Tesla of compute capability 7.0.*cu126"):
        select_placement(Communicator())


@pytest.mark.parametrize(
    ("capability", "architecture", "is_supported"),
    [
        ((8, 9), "sm_86", True),
        ((8, 0), "sm_86", False),
        (H100, "sm_86", False),
        (B200, "compute_90", True),
        (H100, "sm_90a", True),
    ],
)
def test_machine_code_runs_within_a_generation_and_ptx_on_later_ones(capability, architecture, is_supported):
    assert devices.has_kernels(capability, [architecture]) == is_supported


def test_gpus_per_task_is_rejected_only_for_nccl(mock_machine, monkeypatch):
    mock_machine({"CUDA_VISIBLE_DEVICES": "0"}, visible_uuids="a")
    with pytest.raises(InputError, match=r"--gpus-per-task=1.*--gres=gpu:N.*--gpu-bind=none"):
        select_placement(TwoRankCommunicator("b", "0"))
    assert select_placement(TwoRankCommunicator("b", "0"), backend="gloo").warnings == ()
    os.environ.update(NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
    assert "slow path" in select_placement(TwoRankCommunicator("b", "0")).warnings[0]


def test_masked_gpus_cause_a_warning_and_visible_gpus_do_not(mock_machine, caplog):
    mock_machine({"CUDA_VISIBLE_DEVICES": "0,1"}, visible_uuids="ab")
    placement = select_placement(TwoRankCommunicator("ab", "0,1"))
    assert (str(placement.device), placement.backend, placement.workers, caplog.text) == ("cuda:0", "nccl", 7, "")
    mock_machine({"CUDA_VISIBLE_DEVICES": "0"}, visible_uuids="a")
    select_placement(TwoRankCommunicator("b", "1"))
    assert "--gpu-bind=none" in caplog.text
    with pytest.raises(InputError, match="two ranks on one GPU"):
        select_placement(TwoRankCommunicator("a", "0"))


def test_single_core_gpu_rank_warns_unless_zero_workers_were_requested(mock_machine, caplog):
    mock_machine(visible_uuids="a", cores=1)
    assert select_placement(Communicator(), workers=0).warnings == ()
    assert (
        select_placement(Communicator()).workers == 0
        and "no loader workers" in caplog.text
        and "--cpus-per-task" in caplog.text
    )


@pytest.mark.parametrize(
    ("visible_gpus", "expected_indices", "is_shared"),
    [
        (["abcd"] * 4, [0, 1, 2, 3], False),
        (["a", "b", "c"], [0, 0, 0], False),
        (["ab", "ab", "cd", "cd"], [0, 1, 0, 1], False),
        (["ab"] * 3, [0, 1, 0], True),
    ],
)
def test_each_rank_gets_a_separate_gpu(visible_gpus, expected_indices, is_shared):
    assert [select_gpu(visible_gpus, rank) for rank in range(len(visible_gpus))] == [
        (index, is_shared) for index in expected_indices
    ]


def test_cores_are_shared_by_affinity():
    assert count_local_cores([range(12)] * 3, 1) == 4
    assert count_local_cores([range(8), range(8, 10)], 0) == 8
    assert count_local_cores([range(2)] * 16, 5) == 1


def test_other_tests_see_no_gpu():
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "" and select_placement(Communicator()).device.type == "cpu"


@pytest.mark.gpu
def test_the_driver_and_torch_describe_the_same_gpu():
    placement = select_placement(Communicator())
    assert (placement.device.type, placement.backend) == ("cuda", "nccl")
    assert torch.cuda.get_device_capability(placement.device) in resources.find_driver().capabilities
