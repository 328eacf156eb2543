"""Selection of each rank's device, thread count and loader worker count, and diagnosis of unusable GPUs."""

import logging
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from cpn.config.settings import Config
from cpn.distributed import accelerators, process, process_group
from cpn.distributed.accelerators import get_accelerator
from cpn.distributed.communicator import Communicator
from cpn.distributed.resources import (
    NvidiaDriver,
    are_gpus_hidden,
    find_driver,
    get_core_count,
    get_gpu_allocation,
    limit_thread_count,
    recommend_wheel,
)
from cpn.utils.errors import InputError, summarize_error

log = logging.getLogger(__name__)
_CPU_HINT = "To use the CPUs, pass --device cpu."
MAX_WORKERS = 12
MORE_CORES_HINT = "Give each rank more cores: --cpus-per-task=8 under Slurm, --bind-to none for Open MPI's mpirun."
_SHOW_ALL_GPUS_HINT = (
    "Request GPUs by node (--gres=gpu:N or --gpus-per-node=N, with --ntasks-per-node=N) instead of --gpus-per-task, "
    "or add --gpu-bind=none to srun; each rank then selects a separate GPU."
)


def _explain_unusable_gpus(driver: NvidiaDriver | None) -> str:
    wheel = f"torch {torch.__version__}"
    if driver is None and Path("/dev/kfd").exists():
        return f"this node has AMD's driver, which {wheel} cannot use. Install a ROCm wheel from pytorch.org."
    if torch.version.cuda is None:
        return f"{wheel} was built without CUDA. {recommend_wheel(driver)}"
    required_cuda_major = int(torch.version.cuda.partition(".")[0])
    if driver is None:
        return (
            "no NVIDIA driver responds. Check nvidia-smi on this node; a container needs --nv (Apptainer) or --gpus "
            f"all (Docker). {wheel} needs a driver for CUDA {required_cuda_major}, and CUDA 13 needs 580 or newer. Is "
            "yours older? " + recommend_wheel(NvidiaDriver("525", (12, 0), []))
        )
    if driver.cuda < (required_cuda_major, 0):
        return (
            f"{wheel} was built for CUDA {torch.version.cuda}, and driver {driver.version} runs only up to CUDA "
            f"{driver.cuda[0]}.{driver.cuda[1]}. {recommend_wheel(driver)}"
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return (
            f"CUDA cannot be initialised ({summarize_error(error)}). Check nvidia-smi and CUDA_VISIBLE_DEVICES on "
            "this node."
        )
    return "CUDA lists no device. Check nvidia-smi and CUDA_VISIBLE_DEVICES on this node."


def _reject_unusable_gpus() -> None:
    """Raise `InputError` if the job or the machine has a GPU although torch finds none."""
    if are_gpus_hidden():
        return
    allocation, driver = get_gpu_allocation(), find_driver()
    if allocation is not None:
        raise InputError(
            f"This job was given GPUs ({allocation}), but torch cannot use them: {_explain_unusable_gpus(driver)}\n"
            f"{_CPU_HINT}"
        )
    # Under Slurm, they belong to another job.
    if driver is None or not driver.capabilities or "SLURM_JOB_ID" in os.environ:
        return
    message = f"This machine has a GPU, but torch cannot use it: {_explain_unusable_gpus(driver)}\n{_CPU_HINT}"
    if torch.version.cuda is not None:
        raise InputError(message)
    log.warning(message)  # the wheel for CPUs may have been installed on purpose


def get_usable_gpus(request: str) -> list[int]:
    """Return the indices of the GPUs that `--device request` selects."""
    if request == "cpu":
        return []
    if not re.fullmatch(r"auto|[0-9]+(,[0-9]+)*", request):
        raise InputError(f"--device {request}: expected auto, cpu, GPU indices such as 0,1, or, for training, xla.")
    with warnings.catch_warnings(
        action="ignore"
    ):  # torch warns of an old driver; `_reject_unusable_gpus` explains that
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count == 0:
        _reject_unusable_gpus()
    if request == "auto":
        return list(range(count))
    requested_indices = [int(gpu_index) for gpu_index in request.split(",")]
    if max(requested_indices) >= count:
        raise InputError(f"--device {request}: this process sees {count} GPUs. Use --device auto or cpu.")
    return requested_indices


def get_gpu_uuid(gpu_index: int) -> str:
    """Return the UUID of the GPU `gpu_index`."""
    with warnings.catch_warnings(action="ignore"):  # torch warns about missing kernels; `verify_gpu` explains that
        return str(torch.cuda.get_device_properties(gpu_index).uuid)


def has_kernels(capability: tuple[int, int], architectures: Sequence[str]) -> bool:
    """Return whether one of `architectures` runs on a GPU of this compute `capability`.

    Machine code (sm_86) runs on later GPUs of its generation, and PTX (compute_86) on all later GPUs.
    """
    for architecture in architectures:
        code_type, _, digits = architecture.partition("_")
        built_capability = divmod(int(digits.rstrip("af")), 10)
        if built_capability <= capability and (code_type == "compute" or built_capability[0] == capability[0]):
            return True
    return not architectures


def _launch_test_kernel(device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.ones(1, device=device).add_(1).item()


def verify_gpu(gpu_index: int) -> torch.device:
    """Verify that the GPU `gpu_index` can run a kernel, and return its device."""
    device, name = torch.device("cuda", gpu_index), torch.cuda.get_device_name(gpu_index)
    capability = torch.cuda.get_device_capability(gpu_index)
    if torch.version.cuda is not None and not has_kernels(capability, torch.cuda.get_arch_list()):
        raise InputError(
            f"torch {torch.__version__} has no kernels for GPU {gpu_index}, a {name} of compute capability "
            f"{capability[0]}.{capability[1]}. {recommend_wheel(find_driver(), capability)}\n{_CPU_HINT}"
        )
    try:
        _launch_test_kernel(device)
    except RuntimeError as error:
        raise InputError(
            f"GPU {gpu_index} ({name}) cannot run a kernel ({summarize_error(error)}). Check in nvidia-smi whether it "
            f"is full, or reserved by another process. {_CPU_HINT}"
        ) from None
    return device


def can_capture_graph(device: torch.device, backend: str) -> bool:
    """Return whether "cuda_graph" works with the collectives of `backend`."""
    return backend == "nccl" or (backend == "gloo" and not get_accelerator(device).has_graphs)


@dataclass(frozen=True)
class Placement:
    """The device, backend, threads and loader workers of one rank."""

    device: torch.device
    backend: str
    threads: int
    workers: int
    cores: int = 1
    #: Warnings about performance; identical on all ranks.
    warnings: tuple[str, ...] = ()

    @contextmanager
    def use_device(self) -> Iterator[None]:
        """Select the device and set torch's thread count for a block. Both, and torch's random generators, are restored
        afterwards.
        """
        accelerator = get_accelerator(self.device)
        with accelerator.use_device(self.threads), accelerator.preserve_random_state():
            yield

    def validate_config(self, config: Config, world: Communicator) -> None:
        """Raise `InputError` for settings that the device or the backend does not support."""
        get_accelerator(self.device).validate_config(config)
        if self.backend == "horovod":
            process_group.validate_horovod_config(config)
        if config.cuda_graph and world.size > 1 and not can_capture_graph(self.device, self.backend):
            raise InputError('"cuda_graph" cannot capture the collectives of gloo. Use --backend nccl, or remove it.')


class _RankResources(NamedTuple):
    """The GPUs and cores that are available to one rank."""

    #: The UUIDs of the visible GPUs.
    gpus: list[str]
    #: CUDA_VISIBLE_DEVICES
    mask: str | None
    cores: int


def select_gpu(visible_gpus: Sequence[Sequence[str]], local_rank: int) -> tuple[int, bool]:
    """Return the index of this rank's GPU among its visible GPUs, and whether two ranks of the node share a GPU.

    `visible_gpus` lists the UUIDs that each rank of the node sees. Each rank in turn takes its least used GPU.
    """
    assigned: list[str] = []
    for uuids in visible_gpus:
        assigned.append(min(uuids, key=assigned.count))
    return visible_gpus[local_rank].index(assigned[local_rank]), len(set(assigned)) < len(assigned)


def _validate_nccl_node(node_resources: Sequence[_RankResources], is_gpu_shared: bool) -> str | None:
    """Raise `InputError` if NCCL cannot work on this node. Return a warning if it may fail, else None."""
    if is_gpu_shared:
        raise InputError(
            f"{len(node_resources)} ranks run on a node with fewer GPUs, and NCCL does not support two ranks on one "
            "GPU. Start one rank per GPU, or use --backend gloo."
        )
    if all(set(resources.gpus) == set(node_resources[0].gpus) for resources in node_resources):
        return None
    cause = "Ranks on one node cannot see each other's GPUs, as with --gpus-per-task=1 or --gpu-bind"
    # If the same mask gives two ranks different GPUs, control groups hide the others, and NCCL cannot reach them.
    is_isolated = any(a.mask == b.mask and a.gpus != b.gpus for a in node_resources for b in node_resources)
    uses_network_only = os.environ.get("NCCL_P2P_DISABLE") == os.environ.get("NCCL_SHM_DISABLE") == "1"
    if is_isolated and not uses_network_only:
        raise InputError(f"{cause}, and NCCL cannot connect them. {_SHOW_ALL_GPUS_HINT}")
    return f"{cause}, so NCCL may fail or take a slow path. {_SHOW_ALL_GPUS_HINT}"


def select_placement(
    world: Communicator,
    device: str | int = "auto",
    backend: str = "auto",
    workers: int | None = None,
    training: bool = False,
    max_cores: int | None = None,
) -> Placement:
    """Select this rank's device, threads and loader workers. XLA devices need `training`. This is a collective."""
    on_xla = training and device == "xla"
    with world.synchronize_errors():
        selected_device = accelerators.initialize_xla(world, backend) if on_xla else torch.device("cpu")
        gpu_indices = [] if on_xla else get_usable_gpus(str(device))
        if backend == "horovod":
            process_group.check_horovod_installation(world, on_gpus=bool(gpu_indices))
    cores = get_core_count(world)
    cores = min(cores, max_cores or cores)
    rank_resources = world.all_gather(
        _RankResources(list(map(get_gpu_uuid, gpu_indices)), os.environ.get("CUDA_VISIBLE_DEVICES"), cores)
    )
    if backend == "auto":
        backend = "spmd" if on_xla else "nccl" if gpu_indices else "gloo"
    warning = None
    with world.synchronize_errors():
        if len({bool(resources.gpus) for resources in rank_resources}) > 1:
            raise InputError("Some ranks see a GPU and some do not. Request GPUs on every node, or use --device cpu.")
        if backend == "nccl" and not gpu_indices:
            raise InputError("--backend nccl needs GPUs, and none is in use. Use --backend auto.")
        if gpu_indices:
            node_resources = [rank_resources[rank] for rank in world.node_ranks]
            index, is_gpu_shared = select_gpu([resources.gpus for resources in node_resources], world.local_rank)
            if backend == "nccl":
                warning = _validate_nccl_node(node_resources, is_gpu_shared)
            selected_device = verify_gpu(gpu_indices[index])
    warnings = sorted(set(filter(None, world.all_gather(warning))))
    on_host = get_accelerator(selected_device).is_host
    if workers is None:
        workers = min(cores // 4 if on_host else cores - 1, MAX_WORKERS)
        if gpu_indices and (single_core_count := sum(resources.cores == 1 for resources in rank_resources)):
            warnings.append(
                f"{single_core_count} of {world.size} ranks have a single CPU core, and therefore no loader workers: "
                f"the GPU will mostly wait for data. {MORE_CORES_HINT}"
            )
    # On CPUs the thread count affects rounding, so it must not depend on the number of workers.
    threads = limit_thread_count(min(cores - workers, 4) if gpu_indices else cores)
    if process.is_owned():
        torch.set_num_threads(threads)
    # Otherwise a stray call would initialise GPU 0 on every rank.
    if gpu_indices and (process.is_owned() or world.size > 1):
        torch.cuda.set_device(selected_device)
    if world.rank == 0:
        for message in warnings:
            log.warning(message)
    return Placement(selected_device, backend, threads, workers, cores, tuple(warnings))
