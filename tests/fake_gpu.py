"""A fake GPU: tensors that report the device `cuda:0` and compute on the CPU.

torch then takes its CUDA code paths, including autocast's, and so does cpn. As on a real GPU, mixing such a tensor with
a host tensor is an error. Each host synchronisation is recorded in `host_syncs`, and is an error during graph capture.
"nccl" runs on gloo. This tests nothing about cuDNN, NCCL, DDP, streams or speed.

`install_fake_gpu` is irreversible, so tests call it in separate processes: see the fixtures `gpu` and `two_gpus`.
"""

import copy
import ctypes
import functools
import os
import sys
import time
import traceback
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

HOST, DEVICE = torch.device("cpu"), torch.device("cuda", 0)
#: For each host synchronisation, its cause and the Python stack that led to it.
host_syncs = []
#: The properties of the fake GPU; tests may change them.
device_properties = SimpleNamespace(name="Fake GPU", major=9, minor=0, total_memory=2**36)
_graph_in_capture = None


class GpuTensor(torch.Tensor):
    """`values_` is the CPU tensor that holds the data."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=DEVICE, **layout)
        tensor.values_ = values
        return tensor

    def __repr__(self):
        return f"GpuTensor({self.values_})"

    def __deepcopy__(self, memo):
        clone = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        clone.__dict__ |= copy.deepcopy({key: value for key, value in vars(self).items() if key != "values_"}, memo)
        return clone

    def __reduce_ex__(self, protocol):
        raise RuntimeError("A tensor of the GPU is pickled, and would need a GPU wherever it is loaded")

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        _check_operator(operator, args, kwargs)
        result = _run_on_host(operator, args, kwargs)
        if operator is torch.ops.aten.copy_.default:
            return args[0]
        if result is None or kwargs.get("device") == HOST:
            return result
        result = tree_map_only(torch.Tensor, GpuTensor, result)
        return return_and_correct_aliasing(operator, args, kwargs, result) if operator.namespace == "aten" else result


def _record_sync(cause):
    if _graph_in_capture is not None:
        raise RuntimeError(f"operation not permitted when stream is capturing: {cause}")
    host_syncs.append(f"{cause}\n{''.join(traceback.format_stack(limit=9)[:-2])}")


def _check_operator(operator, args, kwargs):
    """Apply CUDA's rules on mixing with host tensors and on host synchronisation."""
    name = operator.overloadpacket.__name__
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    host_tensors = [tensor for tensor in tensors if not isinstance(tensor, GpuTensor)]
    if name in ("copy_", "_to_copy"):
        is_blocking = not kwargs.get("non_blocking", args[2] if len(args) > 2 else False)
        if is_blocking and (host_tensors or kwargs.get("device") == HOST):
            _record_sync("a blocking copy")
    elif name.strip("_").removesuffix("_impl") in ("index", "index_put") and isinstance(args[0], GpuTensor):
        if any(not isinstance(i, GpuTensor) or i.dtype == torch.bool for i in args[1] if i is not None):
            _record_sync("indexing with a mask, or with indices of the host")
    elif any(tensor.ndim or name in ("cat", "stack") for tensor in host_tensors):  # other operators accept host scalars
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got cuda:0 and cpu")
    elif {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
        _record_sync(f"{operator} needs values on the host")


def _run_on_host(operator, args, kwargs):
    args, kwargs = tree_map_only(GpuTensor, lambda tensor: tensor.values_, (args, kwargs))
    kwargs = {key: HOST if key == "device" else value for key, value in kwargs.items() if key != "pin_memory"}
    kernel = _CUDA_ONLY.get(operator.overloadpacket.__name__, operator)

    def run_kernel():
        result = kernel(*args, **kwargs)
        if operator.namespace == "c10d":
            result[1].wait()
        return result

    if _graph_in_capture is None or operator.is_view or "empty" in operator.name():
        return run_kernel()
    return _graph_in_capture.record(run_kernel, (args, kwargs))


def _create_gpu_tensor(operator, *args, **kwargs):
    return GpuTensor(_run_on_host(operator, args, kwargs))


class _FakeGraph:
    """Like a CUDA graph, replays operators on the same memory with the same scalars, and runs none of the captured
    Python code. The capture itself has no side effects.
    """

    replays = 0

    def __init__(self):
        self._calls, self._storage_snapshots = [], {}

    def record(self, call, inputs):
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)):
            if storage.data_ptr() not in self._storage_snapshots:
                self._storage_snapshots[storage.data_ptr()] = storage, storage.clone()
        self._calls.append((call, result := call()))
        return result

    @contextmanager
    def capture(self, **_):
        global _graph_in_capture
        _graph_in_capture = self
        try:
            with torch.random.fork_rng(devices=[]):
                yield
        finally:
            _graph_in_capture = None
            for storage, snapshot in self._storage_snapshots.values():
                storage.copy_(snapshot)

    @torch.no_grad()
    def replay(self):
        _FakeGraph.replays += 1
        for call, recorded in self._calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(call()), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)


def get_replay_count():
    return _FakeGraph.replays


class _FakeEvent:
    """The device lags behind the host: it reaches an event only when the next is recorded, or when the host waits."""

    latest = None

    def __init__(self, enable_timing=False):
        self._is_timing_enabled = enable_timing

    def record(self, stream=None):
        _FakeEvent.latest, self._time = self, time.perf_counter()

    def query(self):
        return _FakeEvent.latest is not self

    def synchronize(self):
        if not self.query():
            _synchronize()

    def elapsed_time(self, later):
        assert self._is_timing_enabled and later._is_timing_enabled and self.query() and later.query()
        return 1000 * (later._time - self._time)


def _synchronize(device=None):
    _record_sync("synchronising")
    _FakeEvent.latest = None


def _create_stream(device=None):
    return SimpleNamespace(wait_stream=lambda other: None)


# The kernels of SyncBatchNorm, which torch has for CUDA only. Statistics are per channel, in at least fp32.


def _flatten_per_channel(x):
    """Return `x` as values x channels."""
    return x.movedim(1, -1).flatten(0, -2).to(torch.promote_types(x.dtype, torch.float32))


def _reshape_like(values, x):
    return torch.empty_like(x).copy_(values.view(x.movedim(1, -1).shape).movedim(-1, 1))


def _compute_stats(x, eps):
    return _flatten_per_channel(x).mean(0), (_flatten_per_channel(x).var(0, correction=0) + eps) ** -0.5


def _gather_stats(x, means, inverse_deviations, running_mean, running_var, momentum, eps, counts):
    assert counts.dtype == running_mean.dtype and counts.shape == means.shape[:1]
    total = counts.sum()
    mean = counts @ means / total
    variance = counts @ (inverse_deviations**-2 - eps + (means - mean) ** 2) / total
    running_mean += momentum * (mean - running_mean)
    running_var += momentum * (variance * total / (total - 1) - running_var)
    return mean, (variance + eps) ** -0.5


def _normalise(x, weight, bias, mean, inverse_deviation, eps):
    return _reshape_like(bias + weight * inverse_deviation * (_flatten_per_channel(x) - mean), x)


def _reduce_gradient(gradient, x, mean, inverse_deviation, weight, *output_flags):
    assert gradient.dtype == x.dtype
    total, moment = (
        _flatten_per_channel(gradient).sum(0),
        (_flatten_per_channel(gradient) * (_flatten_per_channel(x) - mean)).sum(0),
    )
    return total, moment, moment * inverse_deviation, total.clone()


def _compute_input_gradient(gradient, x, mean, inverse_deviation, weight, total, moment, counts):
    assert counts.dtype == torch.int32 and counts.is_contiguous()
    explained = (total + moment * inverse_deviation**2 * (_flatten_per_channel(x) - mean)) / counts.sum()
    return _reshape_like(weight * inverse_deviation * (_flatten_per_channel(gradient) - explained), x)


_CUDA_ONLY = {
    "batch_norm_stats": _compute_stats,
    "batch_norm_gather_stats_with_counts": _gather_stats,
    "batch_norm_elemt": _normalise,
    "batch_norm_backward_reduce": _reduce_gradient,
    "batch_norm_backward_elemt": _compute_input_gradient,
}


def _replace_cuda_module():
    def do_nothing(*_, **__):
        return None

    replacements = dict.fromkeys(
        ("_lazy_init", "set_device", "manual_seed", "manual_seed_all", "set_rng_state"), do_nothing
    )
    replacements |= {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        # Each rank has a separate GPU.
        "get_device_properties": lambda _=0: SimpleNamespace(uuid=f"GPU-{os.getpid()}", **vars(device_properties)),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or device_properties.major >= 8,
        "get_rng_state": do_nothing,
        "max_memory_allocated": lambda _=0: 2**30,
        "utilization": lambda _=0: 50,
        "device": nullcontext,
        "stream": nullcontext,
        "Stream": _create_stream,
        "current_stream": _create_stream,
        "Event": _FakeEvent,
        "synchronize": _synchronize,
        "CUDAGraph": _FakeGraph,
        "graph": _FakeGraph.capture,
        "is_current_stream_capturing": lambda: _graph_in_capture is not None,
    }
    vars(torch.cuda).update(replacements)


def _replace_pinned_memory():
    empty = torch.empty
    torch.empty = lambda *args, pin_memory=False, **kwargs: empty(*args, **kwargs)
    torch.accelerator.is_available = lambda: False  # the data loader then pins nothing
    warnings.filterwarnings("ignore", ".*pin_memory")


def _replace_nccl():
    connect = dist.init_process_group
    dist.init_process_group = lambda backend, device_id=None, **options: connect("gloo", **options)


@functools.cache  # torch keeps pointers to what this returns
def _stub_primary_context_check():
    """Before each backward pass, autograd calls `hasPrimaryContext` of torch's CUDA hooks, which asks the driver.
    Python cannot replace it. So the hooks get a copy of their table of virtual functions, in which it returns false."""
    get_hooks = ctypes.CDLL(Path(torch.__file__).parent / "lib/libtorch_cpu.so")._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))
    hooks = get_hooks()
    header, slot = 2, 4  # the type's entries; then two destructors, isBuilt and isAvailable come before it
    table = (ctypes.c_void_p * 100)(*(hooks[0][index - header] for index in range(100)))
    return_false = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)(lambda hooks, device: False)
    table[header + slot] = ctypes.cast(return_false, ctypes.c_void_p)
    hooks[0] = ctypes.cast(ctypes.byref(table, header * ctypes.sizeof(ctypes.c_void_p)), type(hooks[0]))
    return table, return_false


@functools.cache
def install_fake_gpu():
    import cpn.models.celldetection_import  # noqa: F401  # some of what it imports would look for a real GPU

    _replace_cuda_module()
    _replace_pinned_memory()
    _replace_nccl()
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(..., device=) copies as any other code does
    _stub_primary_context_check()
    torch.autograd.set_multithreading_enabled(False)
    torch.backends.cudnn.enabled = False
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    for module in (torch.utils._foreach_utils, sys.modules["torch.optim.optimizer"]):
        module._foreach_supported_types.append(GpuTensor)
    # Every new tensor on a GPU is created by one of these operators.
    kernels = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for name in ("empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step", "linspace"):
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            kernels.impl(name, functools.partial(_create_gpu_tensor, operator), "CUDA")
    return kernels  # the cache keeps the registrations alive
