"""Device-specific behaviour of CPUs, GPUs and XLA devices, so that other code never tests the device type.

On XLA devices, such as TPUs, one process shards each batch over all devices of its host (SPMD). torch_xla is imported
lazily. It records operators and compiles them into one program, which it recompiles whenever a shape or a constant
changes.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache, cached_property, partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cpn.config.settings import Config
from cpn.distributed.communicator import Communicator
from cpn.utils.errors import InputError, RunError, summarize_error

StepFunction = Callable[[], Tensor]
PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}

_SINGLE_HOST_MESSAGE = "Training on several hosts is not supported."


class DeviceEvent:
    """A position in a device's work queue. A CPU has no queue, so its events complete immediately."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def is_complete(self) -> bool:
        return True

    def wait(self) -> None:
        """Block until the event has completed."""

    def get_elapsed_seconds(self, previous: Any) -> float:
        """Return the time since the event `previous`. Both events must have completed."""
        return self._time - previous._time


class Accelerator:
    """The CPU. Subclasses override what differs on their devices."""

    #: Whether the device uses the host's cores and memory.
    is_host = True
    #: Whether batches and copies of the weights should be allocated in pinned memory.
    pins_memory = False
    #: Whether `capture_graph` records a real graph.
    has_graphs = False
    #: Whether each step runs as one compiled program. Such a step must not depend on host values and gains nothing from
    #: packing tensors into one buffer. Validation, whose shapes vary, then runs on the host.
    compiles_steps = False
    #: The optimisers for which torch has a fused kernel on this device.
    fused_optimisers: tuple[str, ...] = ("Adam", "AdamW", "SGD", "Adagrad")
    #: For prediction: the tiles per forward pass, and the maximum number of patch elements gathered at a time.
    tile_batch_size = 1
    max_patch_elements = 2**22

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def hardware_name(self) -> str | None:
        """The model name of the device, or None for a CPU."""
        return None

    def validate_config(self, config: Config) -> None:
        """Raise `InputError` for settings that the device does not support."""

    def get_autocast_dtype(self, amp: bool | str) -> torch.dtype | None:
        """Return the autocast dtype for this value of "amp", or None for fp32."""
        return self._get_fastest_dtype() if amp is True else PRECISIONS.get(str(amp))

    def _get_fastest_dtype(self) -> torch.dtype | None:
        return None

    def select_device(self) -> AbstractContextManager[Any]:
        """Make this the calling thread's current device for a block."""
        return nullcontext()

    @contextmanager
    def use_device(self, threads: int) -> Iterator[None]:
        """Select the device and set torch's thread count for a block."""
        previous_thread_count = torch.get_num_threads()
        if threads != previous_thread_count:  # setting it clears oneDNN's kernel cache
            torch.set_num_threads(threads)
        try:
            with self.select_device():
                yield
        finally:
            if threads != previous_thread_count:
                torch.set_num_threads(previous_thread_count)

    def preserve_random_state(self) -> AbstractContextManager[Any]:
        """Restore torch's random generators after a block."""
        return torch.random.fork_rng(devices=[])

    def set_seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def move_network(self, network: nn.Module) -> None:
        network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def move_batch(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: value.to(self.device, non_blocking=True) for name, value in batch.items()}

    def assign_scalar(self, scalar: Tensor, value: float) -> None:
        """Write `value`, which changes between steps, into the device tensor `scalar` without blocking."""
        scalar.fill_(value)

    def copy_to_host(self, values: Tensor) -> Tensor:
        """Start copying `values` to the host. The result is valid once a later event has completed."""
        return values

    def record_event(self) -> DeviceEvent:
        return DeviceEvent()

    def launch_pending(self) -> None:
        """Start the operations that the device has only recorded so far."""

    def synchronize(self) -> None:
        """Block until the device has finished all queued work."""

    def warm_up(self, step_function: StepFunction) -> Tensor:
        """Run `step_function` in the way that `capture_graph` will record it."""
        return step_function()

    def capture_graph(self, step_function: StepFunction) -> StepFunction:
        """Record `step_function` without running it, and return the function that replays it."""
        return step_function

    def get_peak_memory_gib(self) -> float | None:
        return None

    def get_utilisation(self) -> int | None:
        """Return the device utilisation in percent, or None if it is unavailable."""
        return None


class _CudaEvent(DeviceEvent):
    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event(enable_timing=True)
        self._event.record(torch.cuda.current_stream(device))

    def is_complete(self) -> bool:
        return self._event.query()

    def wait(self) -> None:
        self._event.synchronize()

    def get_elapsed_seconds(self, previous: Any) -> float:
        return previous._event.elapsed_time(self._event) / 1000


class CudaAccelerator(Accelerator):
    is_host = False
    pins_memory = True
    has_graphs = True
    fused_optimisers = ("Adam", "AdamW", "SGD")
    tile_batch_size = 4
    max_patch_elements = 2**28

    @property
    def hardware_name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def _get_fastest_dtype(self) -> torch.dtype:
        with self.select_device():
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16

    def select_device(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device)

    def preserve_random_state(self) -> AbstractContextManager[Any]:
        return torch.random.fork_rng(devices=[self.device], device_type="cuda")

    def set_seed(self, seed: int) -> None:
        super().set_seed(seed)
        torch.cuda.manual_seed(seed)  # a graph reads the seed on each replay

    def copy_to_host(self, values: Tensor) -> Tensor:
        return torch.empty(values.shape, dtype=values.dtype, pin_memory=True).copy_(values, non_blocking=True)

    def record_event(self) -> DeviceEvent:
        return _CudaEvent(self.device)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    @cached_property
    def _capture_stream(self) -> Any:
        return torch.cuda.Stream(self.device)

    def warm_up(self, step_function: StepFunction) -> Tensor:
        main_stream, capture_stream = torch.cuda.current_stream(self.device), self._capture_stream
        capture_stream.wait_stream(main_stream)
        with torch.cuda.stream(capture_stream):
            result = step_function()
        main_stream.wait_stream(capture_stream)
        return result

    def capture_graph(self, step_function: StepFunction) -> StepFunction:
        graph = torch.cuda.CUDAGraph()
        try:
            # During the capture, other threads pin batches, write checkpoints and monitor NCCL.
            with torch.cuda.graph(graph, stream=self._capture_stream, capture_error_mode="thread_local"):
                result = step_function()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = summarize_error(error.__context__ or error)  # ending a failed capture raises a second error
            raise RunError(
                f'The step cannot be captured as a CUDA graph ({cause}). Set "cuda_graph" to false.'
            ) from error

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def get_peak_memory_gib(self) -> float:
        return torch.cuda.max_memory_allocated(self.device) / 2**30

    def get_utilisation(self) -> int | None:
        with suppress(Exception):  # NVML is missing on some nodes
            return torch.cuda.utilization(self.device)
        return None


def initialize_xla(world: Communicator, backend: str) -> torch.device:
    """Initialise the runtime and return the virtual device that represents all XLA devices."""
    if world.size > 1:
        raise InputError(
            "--device xla uses all devices of this host from one process, so start it without mpirun, srun or --nproc. "
            + _SINGLE_HOST_MESSAGE
        )
    if backend != "auto":
        raise InputError(f"XLA itself exchanges the gradients of its devices. Omit --backend {backend}.")
    try:
        runtime = import_module("torch_xla.runtime")
    except ImportError as error:
        raise InputError(
            f"--device xla needs torch_xla ({summarize_error(error)}), which needs a separate environment with "
            "torch 2.9. In a checkout of cpn, `make xla` creates one in .venv-xla."
        ) from None
    if not runtime.is_spmd():
        runtime.use_spmd()
    if runtime.global_runtime_device_count() != runtime.addressable_runtime_device_count():
        raise InputError(
            f"These XLA devices belong to several hosts. {_SINGLE_HOST_MESSAGE} Use a slice with one host."
        )
    return torch.device("xla", 0)


@cache
def _build_interpolation_matrix(
    input_size: int, output_size: int, mode: str, align_corners: bool | None, device: torch.device
) -> Tensor:
    """Return the `input_size` x `output_size` matrix that resizes one axis."""
    identity = torch.eye(input_size)[None, None]
    return F.interpolate(identity, (input_size, output_size), mode=mode, align_corners=align_corners)[0, 0].to(device)


def _resize_maps(mode: str, x: Tensor, size: Sequence[int] | None, *options: Any) -> Tensor:
    """Compute `F.interpolate` of `x` (B x C x H x W) with basic operators.

    Except on TPUs, torch_xla computes the gradient of its own interpolation on the host, which splits the step into
    several programs.
    """
    align_corners, factors = options[0] if mode == "bilinear" else None, options[-1]
    batch, channels, height, width = x.shape
    rows, columns = size or (int(height * factors[0]), int(width * factors[1]))
    if mode == "nearest" and rows % height == columns % width == 0:
        repeated = x[:, :, :, None, :, None].expand(-1, -1, -1, rows // height, -1, columns // width)
        return repeated.reshape(batch, channels, rows, columns)
    y_matrix, x_matrix = (
        _build_interpolation_matrix(*sides, mode, align_corners, x.device)
        for sides in ((height, rows), (width, columns))
    )
    return y_matrix.T.to(x.dtype) @ x @ x_matrix.to(x.dtype)


class _XlaEvent(DeviceEvent):
    """An event that counts as complete once the next is recorded.

    torch_xla cannot query a program's completion without blocking. This way the host records one step while the devices
    compute the previous one.
    """

    def __init__(self, accelerator: "XlaAccelerator") -> None:
        super().__init__()
        self._accelerator = accelerator

    def is_complete(self) -> bool:
        return self._accelerator.latest_event is not self


class XlaAccelerator(Accelerator):
    compiles_steps = True
    fused_optimisers = ()

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._xla, self._spmd = import_module("torch_xla"), import_module("torch_xla.distributed.spmd")
        runtime = self._xla.runtime
        self._device_type, self.device_count = runtime.device_type(), runtime.global_runtime_device_count()
        self.is_host = self._device_type == "CPU"
        self._mesh = self._spmd.Mesh(np.arange(self.device_count), (self.device_count,), ("batch",))
        self.latest_event: DeviceEvent | None = None
        self._pending_copy = torch.zeros(())
        # By default a TPU rounds the factors of fp32 products to bf16, which is too coarse for contours and for Muon.
        self._xla._XLAC._xla_set_mat_mul_precision("highest")
        self._overrides = torch.library.Library("aten", "IMPL")
        for mode in ("nearest", "bilinear"):
            self._overrides.impl(f"upsample_{mode}2d.vec", partial(_resize_maps, mode), "AutogradXLA")
        # torch_xla pools on the host where the sizes do not divide, as in pyramid pooling.
        self._overrides.impl("_adaptive_avg_pool2d", lambda x, size: _resize_maps("area", x, size, None), "AutogradXLA")

    @property
    def hardware_name(self) -> str:
        return f"{self.device_count} x {self._device_type}"

    def validate_config(self, config: Config) -> None:
        for key in ("cuda_graph", "compile"):
            if getattr(config, key):
                raise InputError(f'--device xla compiles the whole step itself. Remove "{key}".')
        if config.proposals_per_image is None:
            raise InputError('--device xla needs fixed shapes, so "proposals_per_image" must be a number.')
        if config.amp == "fp16":
            raise InputError('--device xla has no fp16. Set "amp" to true, false or "bf16".')
        if config.batch_size % self.device_count:
            raise InputError(
                f'"batch_size" ({config.batch_size}) must be a multiple of the XLA device count ({self.device_count}).'
            )

    def _get_fastest_dtype(self) -> torch.dtype | None:
        return None if self.is_host else torch.bfloat16

    def set_seed(self, seed: int) -> None:
        super().set_seed(seed)
        self._xla.manual_seed(seed)

    def move_network(self, network: nn.Module) -> None:
        network.to(memory_format=torch.contiguous_format).to(self.device)

    def move_batch(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        moved = {name: value.contiguous().to(self.device) for name, value in batch.items()}
        for value in moved.values():
            self._spmd.mark_sharding(value, self._mesh, ("batch", *[None] * (value.ndim - 1)))
        return moved

    def assign_scalar(self, scalar: Tensor, value: float) -> None:
        # A Python scalar would become a constant of the program if it is 0 or 1, and be merged with an equal scalar.
        scalar.copy_(torch.tensor([value], dtype=scalar.dtype).to(self.device)[0])

    def copy_to_host(self, values: Tensor) -> Tensor:
        self.launch_pending()
        # Waits for the previous step, so that the events around this one measure device throughput.
        self._pending_copy.cpu()
        self._pending_copy = values
        return values

    def record_event(self) -> DeviceEvent:
        self.latest_event = _XlaEvent(self)
        return self.latest_event

    def launch_pending(self) -> None:
        self._xla.sync()

    def synchronize(self) -> None:
        self._xla.sync(wait=True)


@cache
def get_accelerator(device: torch.device) -> Accelerator:
    if device.type == "xla":
        return XlaAccelerator(device)
    return CudaAccelerator(device) if device.type == "cuda" else Accelerator(device)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Multiply fp32 matrices on GPUs in full precision within the block. NVIDIA's containers enable TF32."""
    matmul = torch.backends.cuda.matmul
    with ExitStack() as stack:
        if matmul.fp32_precision == "tf32":
            # torch has two interfaces for this setting, and raises if they disagree. So use the one that set it.
            try:
                stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("highest")
            except RuntimeError:
                stack.callback(setattr, matmul, "fp32_precision", "tf32")
                matmul.fp32_precision = "ieee"
        yield
