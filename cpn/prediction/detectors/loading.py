"""Loading of models into the appropriate runtime. Exported models do not need torch."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cpn.distributed.process import detect_launcher
from cpn.distributed.resources import get_gpu_allocation
from cpn.models.locate import BUILT_IN_DIRECTORY, is_built_in, is_exported, resolve_model_path
from cpn.prediction.detectors.interface import LoadedModel
from cpn.utils.errors import InputError

log = logging.getLogger(__name__)


def _has_gpu() -> bool:
    """Return whether an NVIDIA driver is present, without importing torch."""
    return Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists()


def needs_torch(sources: Sequence[Any], device: str = "auto") -> bool:
    """Return whether `sources` need torch on `device` (auto, cpu or GPU indices). Raise `InputError` if they cannot run
    there.
    """
    has_torch = find_spec("torch") is not None
    for source in sources:
        if not is_exported(source) and not is_built_in(source):
            if has_torch:
                return True
            name = source if isinstance(source, str | Path) else type(source).__name__
            raise InputError(
                f"{name}: is not an exported model, and torch is not installed. Use a file that cpn export wrote "
                "where torch is installed."
            )
    gpu_allocation = get_gpu_allocation()
    if has_torch and device != "cpu" and any(map(is_built_in, sources)):
        return device != "auto" or gpu_allocation is not None or _has_gpu()
    if device not in ("auto", "cpu"):
        raise InputError(f"--device {device}: exported models run on CPUs. A GPU needs torch and the .pt file.")
    if device == "auto" and gpu_allocation is not None and detect_launcher().rank == 0:
        log.warning(
            "This job was given GPUs (%s), but exported models run on CPUs. Use the .pt file, or -d cpu.",
            gpu_allocation,
        )
    return False


def load_model(source: Any, device: str = "cpu", threads: int = 1, amp: bool = True) -> LoadedModel:
    """Load a model file, a run directory, a built-in or hosted model by name, or a celldetection network."""
    if is_exported(source) or (is_built_in(source) and device == "cpu"):
        from cpn.prediction.detectors.onnx_detector import load_onnx

        model = load_onnx(resolve_model_path(source, exported=True), threads)
    else:
        from cpn.prediction.detectors.torch_detector import load_torch

        model = load_torch(source, device, amp, threads)
    path = resolve_model_path(source) if isinstance(source, str | Path) else None
    if path is None or path.parent != BUILT_IN_DIRECTORY:
        return model
    if path.stem == "nuclei":  # its files do not store `channel_roles`
        model = replace(model, metadata=model.metadata.replace_fields(channel_roles=["nuclei"]))
    return replace(model, is_built_in=True)


def load_models(sources: Sequence[Any], device: str = "cpu", threads: int = 1, amp: bool = True) -> list[LoadedModel]:
    """Load an ensemble, whose contours all get the first model's point count. `device` is a torch device, such as
    cuda:0.
    """
    models = [load_model(source, device, threads, amp) for source in sources]
    for model in models:
        model.detector.samples = models[0].detector.samples
    return models


def create_nucleus_loader(device: str = "cpu", threads: int = 1, amp: bool = True) -> Callable[[], LoadedModel]:
    """Return a thread-safe function that loads the model for the nuclei of cells on its first call."""
    path, lock = BUILT_IN_DIRECTORY / ("nuclei2.onnx" if device == "cpu" else "nuclei2.pt"), threading.Lock()
    load_once = cache(partial(load_model, path, device, threads, amp))

    def get_nucleus_model() -> LoadedModel:
        with lock:
            return load_once()

    return get_nucleus_model
