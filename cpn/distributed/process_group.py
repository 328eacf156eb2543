"""Tensor collectives and stop decisions between training ranks, through torch.distributed or Horovod.

Other code calls the functions of this module, which hide the differences between the backends. The user builds Horovod,
and it is imported only on request.
"""

import inspect
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from cpn.config.settings import Config
from cpn.distributed import network
from cpn.distributed.accelerators import get_accelerator
from cpn.distributed.communicator import Communicator, MpiCommunicator, TorchCommunicator
from cpn.distributed.gloo import COLLECTIVE_TIMEOUT, CONNECT_TIMEOUT
from cpn.utils.errors import InputError, RunError, summarize_error

_INSTALL_HINT = (
    "In a checkout of cpn, `make horovod` builds it, and environments/horovod.sh does in any other environment."
)


class TensorExchange:
    """No-op collectives for a single rank. Subclasses connect several ranks. All methods work in place."""

    def __init__(self, world: Communicator) -> None:
        self.world = world

    def all_reduce(self, values: Tensor) -> None:
        """Sum `values` over all ranks."""

    def all_reduce_bf16(self, values: Tensor) -> None:
        self.all_reduce(values)

    def broadcast(self, values: Tensor) -> None:
        """Overwrite `values` on all ranks with those of rank 0."""

    def wrap_data_parallel(self, module: nn.Module, config: Config) -> nn.Module:
        """Wrap `module` so that its gradients are averaged during the backward pass. Like DDP, the wrapper has a method
        `no_sync` that suspends the averaging.
        """
        return module

    def close(self) -> None:
        """Disconnect. This is a collective."""


def _create_store(world: Communicator) -> Any:
    """Open a store on a free port of rank 0 and broadcast its address. MASTER_ADDR and MASTER_PORT take precedence."""
    if isinstance(world, TorchCommunicator):
        return dist.PrefixStore(world.broadcast(os.urandom(8).hex()), world.store)
    hosts = world.all_gather(socket.gethostname())
    network.select_gloo_interface(hosts)
    store = None

    def open_server_store() -> tuple[str, int]:
        nonlocal store
        host = network.get_master_address(hosts)
        port = os.environ.get("MASTER_PORT") or "0"
        try:
            store = dist.TCPStore(host, int(port), world.size, True, CONNECT_TIMEOUT, wait_for_workers=False)
        except (RuntimeError, ValueError, TypeError) as error:
            raise InputError(
                f"Cannot open the rendezvous at {host}:{port} ({summarize_error(error)}). Unset MASTER_PORT to take a "
                "free port, and set MASTER_ADDR only to a name of rank 0's node."
            ) from None
        return host, store.port

    host, port = world.run_on_rank_zero(open_server_store)
    return store if store is not None else dist.TCPStore(host, port, world.size, False, CONNECT_TIMEOUT)


def _average_in_bf16(_: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Average a DDP bucket in bf16. torch's own compression hook does not support gloo."""
    gradients = bucket.buffer()
    compressed = gradients.to(torch.bfloat16).div_(get_world_size())
    return dist.all_reduce(compressed, async_op=True).get_future().then(lambda _: gradients.copy_(compressed))


class TorchExchange(TensorExchange):
    """NCCL or gloo, as torch's default process group."""

    def __init__(self, world: Communicator, backend: str, device: torch.device) -> None:
        super().__init__(world)
        try:
            dist.init_process_group(
                backend,
                store=_create_store(world),
                rank=world.rank,
                world_size=world.size,
                timeout=COLLECTIVE_TIMEOUT,
                device_id=device if backend == "nccl" else None,
            )
        except RuntimeError as error:
            raise RunError(
                f"{backend} cannot connect the ranks ({summarize_error(error)}). Set an interface that all nodes "
                f"reach in {backend.upper()}_SOCKET_IFNAME, and rank 0's node in MASTER_ADDR; `cpn doctor` tests that."
            ) from None
        # On busy cores gloo takes milliseconds per all-reduce, so MPI is used where possible.
        self._reduces_with_mpi = (
            backend == "gloo" and get_accelerator(device).is_host and isinstance(world, MpiCommunicator)
        )
        # Otherwise gloo gets a second group, so that all-reduces do not queue behind DDP's buckets. NCCL does not: two
        # concurrent communicators can deadlock.
        needs_second_group = backend == "gloo" and not self._reduces_with_mpi
        self._reduce_group: Any = dist.new_group(timeout=COLLECTIVE_TIMEOUT) if needs_second_group else None

    def all_reduce(self, values: Tensor) -> None:
        if self._reduces_with_mpi:
            self.world.start_all_reduce(values.numpy())()
        else:
            dist.all_reduce(values, group=self._reduce_group)

    def all_reduce_bf16(self, values: Tensor) -> None:
        dist.all_reduce(values)  # MPI has no such type

    def broadcast(self, values: Tensor) -> None:
        dist.broadcast(values, 0)

    def wrap_data_parallel(self, module: nn.Module, config: Config) -> nn.Module:
        # Training never reads running statistics, so they are shared before validation only. torch renamed the option.
        ddp_parameters = inspect.signature(nn.parallel.DistributedDataParallel).parameters
        options: dict[str, Any] = {
            "forward_sync_buffers" if "forward_sync_buffers" in ddp_parameters else "broadcast_buffers": False
        }
        if "batched_grad_copy" in ddp_parameters:  # one kernel per bucket instead of one per parameter
            options["batched_grad_copy"] = True
        ddp_module = nn.parallel.DistributedDataParallel(
            module,
            **options,
            gradient_as_bucket_view=True,
            bucket_cap_mb=config.bucket_cap_mb,
            find_unused_parameters=config.find_unused_parameters,
        )
        if config.gradient_compression == "bf16":
            ddp_module.register_comm_hook(None, _average_in_bf16)
        return ddp_module

    def close(self) -> None:
        dist.destroy_process_group()


def _import_horovod() -> Any:
    try:
        hvd = import_module("horovod.torch")
        import_module("horovod.torch.mpi_lib_v2")  # Horovod itself only warns if its compiled part does not load
    except ImportError as error:
        raise InputError(
            f"--backend horovod needs Horovod, built for this torch ({summarize_error(error)}). {_INSTALL_HINT}"
        ) from None
    return hvd


def check_horovod_installation(world: Communicator, on_gpus: bool) -> None:
    hvd = _import_horovod()
    if not hvd.mpi_built():
        raise InputError(f"This Horovod was built without MPI. {_INSTALL_HINT}")
    if on_gpus and not (hvd.cuda_built() or hvd.rocm_built()):
        raise InputError(
            "This Horovod was built for CPUs. Pass --device cpu, or build it again with HOROVOD_GPU_OPERATIONS=NCCL. "
            + _INSTALL_HINT
        )
    if world.size == 1:
        return
    if not isinstance(world, MpiCommunicator):
        raise InputError("--backend horovod needs ranks that mpirun or srun started, not --nproc or torchrun.")
    if not world.allows_threads:
        raise InputError(
            f"Horovod calls MPI from a second thread, and {world.library} was started without MPI_THREAD_MULTIPLE. Use "
            "a build of MPI that has it, or --backend auto."
        )


def validate_horovod_config(config: Config) -> None:
    if config.cuda_graph:
        raise InputError('"cuda_graph" cannot capture the collectives of Horovod. Use --backend auto, or remove it.')
    if config.gradient_compression is not None:
        raise InputError('Horovod cannot send bf16. Use --backend auto, or remove "gradient_compression".')


def _flatten_view(values: Tensor) -> Tensor:
    """Return a 1D view of a dense tensor in memory order. Horovod does not accept channels-last tensors."""
    return values.detach().as_strided((values.numel(),), (1,))


class _HorovodDataParallel(nn.Module):
    """Submits each gradient to Horovod, which fuses pending ones, as soon as the backward pass has computed it."""

    def __init__(self, module: nn.Module, hvd: Any) -> None:
        super().__init__()
        self.module, self._hvd, self._is_sync_disabled = module, hvd, False
        self._trainable_parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        #: Horovod's handle for each pending all-reduce.
        self._handles: dict[str, int] = {}
        self._hooks: list[Any] = []

    def forward(self, *inputs: Any) -> Any:
        if not self._is_sync_disabled:
            self._hooks = [
                parameter.register_post_accumulate_grad_hook(partial(self._start_all_reduce, name))
                for name, parameter in self._trainable_parameters.items()
            ]
        return self.module(*inputs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self._is_sync_disabled = True
        try:
            yield
        finally:
            self._is_sync_disabled = False

    def _start_all_reduce(self, name: str, parameter: Tensor) -> None:
        if parameter.grad is None:  # another rank may have used the parameter
            parameter.grad = torch.zeros_like(parameter)
        self._handles[name] = self._hvd.allreduce_async_(_flatten_view(parameter.grad), name=name, op=self._hvd.Average)

    def finish_averaging(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for name, parameter in self._trainable_parameters.items():
            if name not in self._handles:
                self._start_all_reduce(name, parameter)
        while self._handles:
            self._hvd.synchronize(self._handles.popitem()[1])


class HorovodExchange(TensorExchange):
    """Horovod, on ranks that an MPI launcher started."""

    def __init__(self, world: Communicator) -> None:
        super().__init__(world)
        self._hvd = _import_horovod()
        self._hvd.init()
        if (self._hvd.rank(), self._hvd.size()) != (world.rank, world.size):
            raise InputError(
                f"Horovod was built with a different MPI library from the one that mpi4py loads. {_INSTALL_HINT}"
            )

    def all_reduce(self, values: Tensor) -> None:
        # Horovod matches tensors by name, and caches the negotiation for each name.
        self._hvd.allreduce_(_flatten_view(values), name=f"sum of {values.numel()} {values.dtype}", op=self._hvd.Sum)

    def broadcast(self, values: Tensor) -> None:
        self._hvd.broadcast_(_flatten_view(values), 0, name=f"copy of {values.numel()} {values.dtype}")

    def wrap_data_parallel(self, module: nn.Module, config: Config) -> nn.Module:
        return _HorovodDataParallel(module, self._hvd)

    def close(self) -> None:
        self._hvd.shutdown()


_SINGLE_RANK_EXCHANGE = TensorExchange(Communicator())
_exchange = _SINGLE_RANK_EXCHANGE
#: All-reduces that were pending when their vote was discarded. MPI may still write to their buffers, so they are never
#: freed.
_abandoned_requests: list[Callable[[], Any]] = []


@contextmanager
def use_exchange(exchange: TensorExchange) -> Iterator[None]:
    """Use `exchange` within the block, and close it afterwards."""
    global _exchange
    _exchange = exchange
    try:
        yield
    except BaseException as error:
        # After a failure on this rank alone, the others are inside a collective and closing would wait for them.
        if exchange.world.size == 1 or getattr(error, "shared", False):
            exchange.close()
        raise
    finally:
        _exchange = _SINGLE_RANK_EXCHANGE
    exchange.close()


@contextmanager
def open_process_group(world: Communicator, backend: str, device: torch.device) -> Iterator[None]:
    """Connect the ranks for the duration of the block. This is a collective."""
    if world.size == 1:
        yield
        return
    if backend == "horovod":
        exchange: TensorExchange = HorovodExchange(world)
    else:
        exchange = TorchExchange(world, backend, device)
    with use_exchange(exchange):
        yield


def get_world_size() -> int:
    return _exchange.world.size


def get_rank() -> int:
    return _exchange.world.rank


def is_single_rank() -> bool:
    return _exchange is _SINGLE_RANK_EXCHANGE


def sum_over_ranks(values: Tensor) -> Tensor:
    """Sum in place, without a gradient."""
    _exchange.all_reduce(values)
    return values


def average_over_ranks(gradients: Tensor, compress: bool = False) -> Tensor:
    """Average `gradients` in place. With `compress`, they are transferred in bf16."""
    if is_single_rank():
        return gradients
    if compress:
        compressed = gradients.to(torch.bfloat16).div_(get_world_size())
        _exchange.all_reduce_bf16(compressed)
        return gradients.copy_(compressed)
    return sum_over_ranks(gradients.div_(get_world_size()))


def sum_loss_over_ranks(values: Tensor) -> Tensor:
    """Return the sum of `values` over all ranks, for a loss that every rank then computes identically.

    Gradients are averaged later, so the gradient of the local term is multiplied by the world size.
    """
    local = values.detach()
    return sum_over_ranks(local.clone()) + get_world_size() * (values - local)


@torch.library.custom_op("cpn::differentiable_sum", mutates_args=())
def differentiable_sum(values: Tensor) -> Tensor:
    """Return the sum of `values` over all ranks, for a value that each rank then uses with its local data.

    It is a custom operator, so it does not break a compiled graph.
    """
    return sum_over_ranks(values.detach().clone(memory_format=torch.contiguous_format))


differentiable_sum.register_fake(lambda values: values.new_empty(values.shape))
differentiable_sum.register_autograd(lambda _, gradient: differentiable_sum(gradient))


def broadcast_tensors(tensors: Iterable[Tensor]) -> None:
    """Overwrite the tensors with those of rank 0."""
    for tensor in tensors:
        _exchange.broadcast(tensor)


def broadcast_object[T](value: T) -> T:
    """Return rank 0's `value`, which is transferred as a pickle."""
    return _exchange.world.broadcast(value)


def wrap_data_parallel(module: nn.Module, config: Config) -> nn.Module:
    return _exchange.wrap_data_parallel(module, config)


def finish_averaging(module: Any) -> None:
    """Wait for the gradient averaging of a module from `wrap_data_parallel`. DDP waits during the backward pass."""
    if hasattr(module, "finish_averaging"):
        module.finish_averaging()


class FlagVote:
    """A non-blocking logical OR of flags over all ranks. Each step starts a reduction and reads the previous one."""

    def __init__(self, world: Communicator) -> None:
        self._world = world
        self._counts = np.zeros(0, np.int32)
        self._wait: Callable[[], Any] | None = None

    def exchange_flags(self, flags: Sequence[bool]) -> list[bool]:
        """Return for each flag whether any rank set it in the previous call (with a single rank: in this call)."""
        if self._world.size == 1:
            return list(flags)
        result = self.close() or [False] * len(flags)
        self._counts = np.array(flags, np.int32)
        self._wait = self._world.start_all_reduce(self._counts)
        return result

    def close(self) -> list[bool]:
        """Wait for the pending vote and return its result."""
        if self._wait is None:
            return []
        self._wait()
        self._wait = None
        return [count > 0 for count in self._counts.tolist()]

    def __del__(self) -> None:
        if self._wait is not None:
            _abandoned_requests.append(self._wait)
