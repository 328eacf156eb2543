"""The cores and memory available to this rank, and the GPUs that Slurm and the NVIDIA driver report."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cpn.distributed.communicator import Communicator

_CGROUP_ROOT = Path("/sys/fs/cgroup")

#: These variables list GPUs by index or name, so "0" means one GPU.
_GPU_LIST_VARIABLES = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_NO_GPU_VALUES = ("", "-1", "nodevfiles", "none", "void")


def _read_cgroup_values(controller: str, name: str) -> Iterator[list[str]]:
    """Yield the fields of the control file `name` in this process's cgroup and each parent. `controller` is "" for
    cgroup v2.
    """
    try:
        lines = Path("/proc/self/cgroup").read_text("utf-8").splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for directory in (group, *group.parents):
                try:
                    yield (_CGROUP_ROOT / controller / directory / name).read_text("utf-8").split()
                except OSError:
                    continue


def get_available_memory() -> int:
    """Return the bytes that this job may still allocate. Slurm and containers allow less than the node has."""
    import psutil

    limits = [*_read_cgroup_values("", "memory.max"), *_read_cgroup_values("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().available, *(int(fields[0]) for fields in limits if fields[0].isdecimal())])


def get_cpu_affinity() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def count_local_cores(affinities: Sequence[Sequence[int]], local_rank: int) -> int:
    """Return the core count of `local_rank`. A core that several ranks may use counts fractionally for each."""
    rank_counts = Counter(core for cores in affinities for core in cores)
    return max(1, int(sum(1 / rank_counts[core] for core in affinities[local_rank]) + 1e-6))


def get_core_count(world: Communicator) -> int:
    """Return the number of cores that this rank may use. This is a collective."""
    affinities = world.all_gather(get_cpu_affinity())
    limits = [count_local_cores([affinities[rank] for rank in world.node_ranks], world.local_rank)]
    for quota, period in _read_cgroup_values("", "cpu.max"):
        if quota.isdecimal():
            limits.append(int(quota) // int(period) // len(world.node_ranks))
    if (per_task := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdecimal():
        limits.append(int(per_task))
    return max(1, min(limits))


def limit_thread_count(thread_count: int) -> int:
    if (limit := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        thread_count = min(thread_count, int(limit))
    return max(1, thread_count)


def get_thread_count(world: Communicator) -> int:
    """Return the thread count for a rank that computes on the CPU. This is a collective."""
    return limit_thread_count(get_core_count(world))


@dataclass(frozen=True)
class NvidiaDriver:
    version: str
    #: The latest supported CUDA version, as (major, minor).
    cuda: tuple[int, int]
    #: The compute capability of each GPU that this process may open.
    capabilities: list[tuple[int, int]]


def are_gpus_hidden() -> bool:
    """Return whether CUDA_VISIBLE_DEVICES hides all GPUs."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip().lower() in _NO_GPU_VALUES


def get_gpu_allocation() -> str | None:
    """Return the environment variable that allocates GPUs to this job, as NAME=VALUE, or None."""
    if are_gpus_hidden():
        return None
    for name in _GPU_LIST_VARIABLES:
        if os.environ.get(name, "").strip().lower() not in _NO_GPU_VALUES:
            return f"{name}={os.environ[name]}"
    if (count := os.environ.get("SLURM_GPUS_ON_NODE", "0")) not in ("", "0"):
        return f"SLURM_GPUS_ON_NODE={count}"
    return None


def find_driver() -> NvidiaDriver | None:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        major, minor = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        capabilities = [tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle)) for handle in handles]
        return NvidiaDriver(pynvml.nvmlSystemGetDriverVersion(), (major, minor // 10), capabilities)
    except pynvml.NVMLError:
        return None


def recommend_wheel(driver: NvidiaDriver | None, capability: tuple[int, int] | None = None) -> str:
    """Return a sentence that recommends a torch wheel for `driver` and the compute `capability`.

    A wheel runs on any driver of its major CUDA version. CUDA 13 dropped GPUs before Turing (7.5), and Blackwell (10.0)
    needs CUDA 12.8.
    """
    if capability is None and driver is not None and driver.capabilities:
        capability = min(driver.capabilities)
    max_cuda_version = driver.cuda if driver is not None else (13, 0)
    if capability is not None and capability < (5, 0):
        return "No wheel of torch 2.11 or later supports this GPU."
    if max_cuda_version < (12, 0):
        return "Every wheel of torch 2.11 or later needs driver 525 or newer: ask for an update of the driver."
    if capability is not None and capability >= (10, 0) and max_cuda_version < (13, 0):
        packages, wheel = "'torch==2.11.*' torchvision", "cu128"
    elif max_cuda_version < (13, 0) or (capability is not None and capability < (7, 5)):
        packages, wheel = "torch torchvision", "cu126"
    else:
        packages, wheel = "torch torchvision", "cu130"
    return (
        f"Install the {wheel} wheel: pip uninstall -y torch torchvision && "
        f"pip install {packages} --index-url https://download.pytorch.org/whl/{wheel}"
    )
