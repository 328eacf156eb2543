"""The stages of `cpn doctor`, which check the software, hardware and output directory of every rank."""

import logging
import logging.handlers
import os
import platform
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module, metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from cpn import __version__
from cpn.distributed import lock
from cpn.distributed.communicator import Communicator, MpiCommunicator, get_active_communicator, get_communicator
from cpn.distributed.process import detect_launcher
from cpn.distributed.resources import find_driver, get_available_memory
from cpn.utils.errors import InputError, RunError, explain_error, summarize_error
from cpn.utils.files import write_text

if TYPE_CHECKING:
    from cpn.cli.doctor_benchmark import LossAndGradient
    from cpn.distributed.devices import Placement

#: The shared memory that the batches of `default.json` need per worker, with a margin.
_SHM_GB_PER_WORKER = 0.1

#: NFS clients cache negative lookups for some time.
VISIBILITY_TIMEOUT_SECONDS = 5.0

_NETWORK_HINT = (
    "Set an interface that all nodes reach in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME. NCCL_DEBUG=INFO shows what "
    "NCCL tries; NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1 rule out one transport each."
)
_DEVICE_HINT = "Check nvidia-smi and the free memory on that node."
_AMP_HINT = 'Train with "amp": false on this machine.'
_GRAPH_HINT = 'Leave "cuda_graph" off on this machine.'


@dataclass
class Diagnosis:
    """The results of all stages. A field stays empty if the diagnostics ended before its stage."""

    launcher: str = "none"
    backend: str | None = None
    ranks: list[dict[str, Any]] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    output: dict[str, Any] = field(default_factory=dict)
    all_reduce: dict[str, Any] = field(default_factory=dict)
    #: The tiny model's steps, by names such as `eager_alone` and `graphed_together`.
    steps: dict[str, dict[str, Any]] = field(default_factory=dict)
    seconds: float = 0.0
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def get_versions(world: Communicator) -> dict[str, str]:
    import torch

    versions = {"cpn": __version__, "Python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {name: metadata.version(name) for name in ("celldetection", "numpy")}
    if isinstance(world, MpiCommunicator):
        versions |= {"mpi4py": metadata.version("mpi4py"), "MPI": world.library}
    if (driver := find_driver()) is not None:
        versions["driver"] = f"{driver.version} (up to CUDA {driver.cuda[0]}.{driver.cuda[1]})"
    if torch.version.cuda is not None:
        versions["CUDA"] = torch.version.cuda
    if torch.cuda.is_available():
        versions["cuDNN"] = str(torch.backends.cudnn.version())
        versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return versions


def compare_versions(rank_versions: list[dict[str, str]], diagnosis: Diagnosis) -> None:
    for name, version in rank_versions[0].items():
        other_rank = next(
            (rank for rank, versions in enumerate(rank_versions) if versions.get(name, version) != version), None
        )
        if other_rank is None:
            continue
        difference = f"Rank 0 has {name} {version}, and rank {other_rank} has {rank_versions[other_rank][name]}."
        if name == "driver":
            diagnosis.warnings.append(difference)
        else:
            diagnosis.problems.append(f"{difference} Use one installation on all nodes.")


def describe_rank(world: Communicator, placement: "Placement") -> dict[str, Any]:
    from cpn.distributed.accelerators import get_accelerator

    device, shm_directory = placement.device, Path("/dev/shm")
    return {
        "rank": world.rank,
        "node": socket.gethostname(),
        "device": str(device),
        "card": get_accelerator(device).hardware_name,
        "cores": placement.cores,
        "threads": placement.threads,
        "workers": placement.workers,
        "memory_gb": get_available_memory() / 1e9,
        "shm_gb": shutil.disk_usage(shm_directory).free / 1e9 if shm_directory.is_dir() else None,
    }


def check_shared_memory(diagnosis: Diagnosis) -> None:
    for node, free_gb in {rank["node"]: rank["shm_gb"] for rank in diagnosis.ranks}.items():
        workers = sum(rank["workers"] for rank in diagnosis.ranks if rank["node"] == node)
        if free_gb is not None and free_gb < workers * _SHM_GB_PER_WORKER:
            diagnosis.warnings.append(
                f"/dev/shm on {node} has {1000 * free_gb:.0f} MB free, which is little for {workers} loader workers. "
                "Give the container more (docker run --shm-size=8g), or use fewer (-w)."
            )


@contextmanager
def _translate_write_errors(output_directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{output_directory}: cannot write there ({error.strerror}). Specify another directory with -o."
        ) from None


def _wait_for_path(path: Path) -> bool:
    deadline = time.monotonic() + VISIBILITY_TIMEOUT_SECONDS
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    return path.exists()


def _is_lock_denied(directory: Path) -> bool:
    try:
        with lock.lock_directory(directory):
            return False
    except InputError:
        return True


def check_output_directory(world: Communicator, output_directory: Path, diagnosis: Diagnosis) -> None:
    """Test the output directory. This is a collective.

    It leaves no files behind. If `output_directory` does not exist yet, its nearest existing parent is tested.
    """
    with ExitStack() as stack:

        def create_locked_directory() -> Path:
            with _translate_write_errors(output_directory):
                absolute_path = output_directory.absolute()
                parent = next(filter(os.path.lexists, (absolute_path, *absolute_path.parents)))
                probe = tempfile.TemporaryDirectory(prefix=".cpn-doctor-", dir=parent, ignore_cleanup_errors=True)
                probe_directory = Path(stack.enter_context(probe))
                stack.enter_context(lock.lock_directory(probe_directory))
                return probe_directory

        probe_directory = world.run_on_rank_zero(create_locked_directory)
        with world.synchronize_errors(), _translate_write_errors(output_directory):
            if is_visible := _wait_for_path(probe_directory / lock.LOCK_FILE_NAME):
                write_text(probe_directory / f"rank-{world.rank}", "written\n")
        ranks_without_access = [rank for rank, visible in enumerate(world.all_gather(is_visible)) if not visible]
        is_shared = not ranks_without_access and world.run_on_rank_zero(
            lambda: all(_wait_for_path(probe_directory / f"rank-{r}") for r in range(world.size))
        )
        tests_lock = is_visible and world.local_rank < 2  # the first rank of each node, and a neighbour of rank 0
        is_lockable = all(world.all_gather(_is_lock_denied(probe_directory) if tests_lock else True))
        free_gb = world.run_on_rank_zero(lambda: shutil.disk_usage(probe_directory).free / 1e9)
    diagnosis.output = {
        "path": str(output_directory.absolute()),
        "shared": is_shared,
        "lockable": is_lockable,
        "free_gb": free_gb,
    }
    if not is_shared:
        cause = (
            f"ranks {ranks_without_access} do not see what rank 0 writes"
            if ranks_without_access
            else "rank 0 does not see what the others write"
        )
        diagnosis.problems.append(f"{output_directory}: {cause} there. Use a file system that all nodes share.")
    if not is_lockable:
        diagnosis.problems.append(
            f"{output_directory}: its lock does not exclude a second job. Use another file system."
        )


@dataclass(frozen=True)
class DoctorOptions:
    """The arguments of `cpn doctor`."""

    output_directory: Path
    device: str
    backend: str
    workers: int | None
    #: The timeout of a stage, in seconds.
    timeout: float


class DiagnosticStage(NamedTuple):
    name: str
    #: What to check if the stage hangs or crashes.
    advice: str
    #: The multiplier of the timeout for this stage.
    timeout_factor: float = 1


INITIALIZE_STAGE = DiagnosticStage(
    "initialising the ranks", "Check that the launcher matches the MPI library, and that all nodes can connect."
)
DIRECTORY_STAGE = DiagnosticStage(
    "output directory", "Check its file system on that node, or specify another directory with -o."
)
IMPORT_STAGE = DiagnosticStage(
    "importing torch", "Try `import torch` on that node. On a slow file system, raise --timeout.", 5
)
PLACEMENT_STAGE = DiagnosticStage("choosing devices", _DEVICE_HINT)
REFERENCE_STAGE = DiagnosticStage("steps on the CPU", _DEVICE_HINT, 2)
CONNECT_STAGE = DiagnosticStage("connecting the devices", _NETWORK_HINT)
ALL_REDUCE_STAGE = DiagnosticStage("all-reduce", _NETWORK_HINT)
DISCONNECT_STAGE = DiagnosticStage("disconnecting", _NETWORK_HINT)
STEP_STAGES = {
    "eager_alone": DiagnosticStage("eager steps alone", _DEVICE_HINT, 2),
    "mixed_precision_alone": DiagnosticStage("steps in mixed precision", _AMP_HINT),
    "eager_together": DiagnosticStage("eager steps together", _NETWORK_HINT),
    "mixed_precision_together": DiagnosticStage("steps in mixed precision together", _AMP_HINT),
    "graphed_together": DiagnosticStage("graphed steps together", _GRAPH_HINT),
    "graphed_alone": DiagnosticStage("graphed steps alone", _GRAPH_HINT),
}


@dataclass
class DiagnosticStatus:
    """The message that the diagnostic process sends to its supervisor."""

    stage: DiagnosticStage = INITIALIZE_STAGE
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    #: Whether this rank has finished the stage and waits for the others.
    is_waiting: bool = False
    #: None while running. After "done" and "rejected", all ranks have the same list of problems.
    outcome: Literal["done", "rejected", "failed", "waited"] | None = None


def _to_run_error(error: Exception) -> RunError:
    return explain_error(error) or RunError(f"{type(error).__name__}: {summarize_error(error)}")


class DiagnosticRunner:
    def __init__(self, options: DoctorOptions, send_status: Callable[[DiagnosticStatus], None]) -> None:
        self.options, self._send_status = options, send_status
        self.diagnosis = Diagnosis(launcher=detect_launcher().kind)
        self.world, self.stage = Communicator(), INITIALIZE_STAGE

    def _begin_stage(self, stage: DiagnosticStage) -> None:
        self.stage = stage
        self._send_status(DiagnosticStatus(stage, self.diagnosis))

    def _run_on_each_rank[T](self, stage: DiagnosticStage, function: Callable[[], T]) -> list[T]:
        """Return every rank's result of `function`, which must not use collectives. An error on any rank is raised on
        all.
        """
        self._begin_stage(stage)
        with self.world.synchronize_errors():
            try:
                result = function()
            except Exception as error:
                raise _to_run_error(error) from error
            finally:
                self._send_status(DiagnosticStatus(stage, self.diagnosis, is_waiting=self.world.size > 1))
        return self.world.all_gather(result)

    def _check_versions(self) -> None:
        def load_versions() -> dict[str, str]:
            import_module("cpn.cli.doctor_benchmark")
            import_module("cpn.models.celldetection_import")
            return get_versions(self.world)

        versions = self._run_on_each_rank(IMPORT_STAGE, load_versions)
        self.diagnosis.versions = versions[0]
        compare_versions(versions, self.diagnosis)

    def _check_placement(self) -> "Placement":
        from cpn.distributed.devices import select_placement

        self._begin_stage(PLACEMENT_STAGE)
        log_buffer = logging.handlers.BufferingHandler(100)
        logging.getLogger("cpn").handlers = [log_buffer]
        placement = select_placement(self.world, self.options.device, self.options.backend, self.options.workers)
        self.diagnosis.backend = placement.backend
        self.diagnosis.warnings += [
            record.getMessage() for record in log_buffer.buffer if record.levelno >= logging.WARNING
        ]
        self.diagnosis.ranks = self._run_on_each_rank(PLACEMENT_STAGE, partial(describe_rank, self.world, placement))
        check_shared_memory(self.diagnosis)
        return placement

    def _check_steps(self, name: str, placement: "Placement", reference: "LossAndGradient", **settings: Any) -> None:
        from cpn.cli import doctor_benchmark

        if name.endswith("together"):
            self._begin_stage(STEP_STAGES[name])
            results = self.world.all_gather(
                doctor_benchmark.check_steps(self.world, placement.device, reference, settings)
            )
        else:
            results = self._run_on_each_rank(
                STEP_STAGES[name],
                partial(doctor_benchmark.check_steps, Communicator(), placement.device, reference, settings),
            )
        self.diagnosis.steps[name] = doctor_benchmark.select_worst_results(results)
        if name == "eager_alone":
            for rank, result in zip(self.diagnosis.ranks, results, strict=True):
                rank["steps_per_second"] = result["steps_per_second"]
        if failed_ranks := [rank for rank, result in enumerate(results) if not result["agrees"]]:
            worst = self.diagnosis.steps[name]
            self.diagnosis.problems.append(
                f"{self.stage.name.capitalize()}: the loss and the gradients on ranks {failed_ranks} are not the CPU's "
                f"(relative errors {worst['loss_error']:.2g} and {worst['gradient_error']:.2g}). {self.stage.advice}"
            )

    def _check_training(self, placement: "Placement") -> None:
        """Run the steps of a reduced `default.json` in each mode. CUDA graphs come last, since a failed capture can
        leave the device unusable.
        """
        from cpn.cli import doctor_benchmark
        from cpn.distributed import process_group
        from cpn.distributed.devices import can_capture_graph

        reference = self._run_on_each_rank(REFERENCE_STAGE, doctor_benchmark.compute_reference)[0]
        self._check_steps("eager_alone", placement, reference)
        if amp_settings := doctor_benchmark.get_amp_settings(placement.device):
            self._check_steps("mixed_precision_alone", placement, reference, **amp_settings)
        self._begin_stage(CONNECT_STAGE)
        with process_group.open_process_group(self.world, placement.backend, placement.device):
            self._begin_stage(ALL_REDUCE_STAGE)
            self.diagnosis.all_reduce = doctor_benchmark.check_all_reduce(self.world, placement.device)
            if not self.diagnosis.all_reduce["correct"]:
                self.diagnosis.problems.append(f"An all-reduce gave wrong sums. {_NETWORK_HINT}")
            self._check_steps("eager_together", placement, reference, **doctor_benchmark.BUCKET_SETTINGS)
            if amp_settings:
                self._check_steps(
                    "mixed_precision_together", placement, reference, **amp_settings, **doctor_benchmark.BUCKET_SETTINGS
                )
            if can_capture_graph(placement.device, placement.backend):
                self._check_steps("graphed_together", placement, reference, cuda_graph=True)
            self._begin_stage(DISCONNECT_STAGE)
        self._check_steps("graphed_alone", placement, reference, cuda_graph=True)

    def _run_stages(self) -> None:
        if detect_launcher().kind == "env":  # these ranks connect through torch
            self._begin_stage(IMPORT_STAGE)
            import_module("torch")
        self._begin_stage(INITIALIZE_STAGE)
        self.world = get_communicator()
        self.diagnosis.ranks = self.world.all_gather({"rank": self.world.rank, "node": socket.gethostname()})
        self._begin_stage(DIRECTORY_STAGE)
        try:
            check_output_directory(self.world, self.options.output_directory, self.diagnosis)
        except RunError as error:  # the devices can still be tested
            self.diagnosis.problems.append(str(error))
        self._check_versions()
        self._check_training(self._check_placement())

    def run(self) -> bool:
        """Run all stages. Return whether the ranks disconnected cleanly."""
        try:
            self._run_stages()
        except Exception as error:
            run_error = _to_run_error(error)
            advice = "" if explain_error(error) else f" {self.stage.advice}"
            if not run_error.shared and detect_launcher().kind != "none":
                run_error = RunError(f"rank {detect_launcher().rank} on {socket.gethostname()}: {run_error}")
            self.diagnosis.problems.append(f'In the stage "{self.stage.name}": {run_error}{advice}')
            if not run_error.shared or get_active_communicator() is None:
                self._send_status(
                    DiagnosticStatus(self.stage, self.diagnosis, outcome="rejected" if run_error.shared else "failed")
                )
                return False
        self._begin_stage(DISCONNECT_STAGE)
        self.world.disconnect()
        self._send_status(DiagnosticStatus(DISCONNECT_STAGE, self.diagnosis, outcome="done"))
        return True
