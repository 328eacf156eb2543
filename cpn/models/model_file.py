"""Model files: celldetection's dictionary, plus a `cpn` entry."""

import copy
import zipfile
import zlib
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO

import torch
from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, field_validator
from torch import Tensor

from cpn.config.model_metadata import (
    ARGMAX_SCORE_THRESHOLD,
    MAX_ITERATIONS,
    MAX_SAMPLES,
    PREPROCESSING_KEYS,
    ModelMetadata,
    Thresholds,
    make_metadata_error,
)
from cpn.config.types import NonNegativeInt
from cpn.models.architecture import ADDED_HEADS, Architecture
from cpn.models.locate import is_exported
from cpn.utils.errors import InputError, check_format_version
from cpn.utils.files import write_atomically

#: 2 adds `pixel_head`, `thresholds.finish`, and `description` for the metadata that format 1 lacks.
#: 3 adds `size_head`, pixel heads that predict each pixel of a coarse cell, and the normalisation `centred`.
#: 4 applies `thresholds.score` to multi-class models without flow decoding too.
FORMAT = 4
#: celldetection's defaults, for a file that stores no thresholds.
_DEFAULT_THRESHOLDS = Thresholds(score=0.9, nms=0.2)


@dataclass(frozen=True)
class ModelFile:
    architecture: Architecture
    weights: dict[str, Tensor]
    metadata: ModelMetadata
    #: The state of the run, in `last.pt` only.
    training: dict[str, Any] | None = None


class _NetworkArguments(BaseModel):
    """The arguments that celldetection does not validate itself. The limits bound time and memory."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    in_channels: int = Field(ge=1, le=4096)
    classes: int = Field(2, ge=1, le=4096)
    order: int = Field(5, ge=1, le=1024)
    samples: int = Field(32, ge=1, le=MAX_SAMPLES)
    refinement_iterations: int = Field(4, ge=0, le=MAX_ITERATIONS)
    refinement_buckets: int = Field(1, ge=1, le=1024)
    refinement_margin: float = 3.0
    certainty_thresh: float | None = None
    backbone_kwargs: dict[str, Any] | None = None


class _NetworkEntry(BaseModel):
    model: str
    kwargs: dict[str, Any]


class _CpnEntry(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    format: NonNegativeInt = 0
    description: dict[str, JsonValue] = {}
    thresholds: dict[str, JsonValue] = {}
    preparation: dict[str, JsonValue] = {}
    tweaks: dict[str, dict[str, Any]] = {}
    pixel_head: dict[str, Tensor] = {}
    subpixel: bool = False
    size_head: dict[str, Tensor] = {}
    training: dict[str, Any] | None = None


class _ModelFileSchema(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    network: _NetworkEntry = Field(alias="cd.models")
    state_dict: dict[str, Tensor]
    cpn: _CpnEntry = _CpnEntry()

    @field_validator("network", mode="before")
    @classmethod
    def _normalise_network_entry(cls, value: Any) -> Any:
        """Accept the form {class name: arguments}, which celldetection also writes."""
        if isinstance(value, dict) and len(value) == 1 and "model" not in value:
            ((name, kwargs),) = value.items()
            return {"model": name, "kwargs": kwargs}
        return value


class _ErrorRecordingWriter:
    """Keeps the OSError of a failed write, which `torch.save` would replace with an obscure one."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.flush = file, file.flush
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        try:
            return self.file.write(data)
        except OSError as error:
            self.error = error
            raise


def save_model_file(model: ModelFile, path: Path, keep_previous: Path | None = None) -> None:
    """Write a model file.

    For celldetection, the thresholds are also stored among its arguments, and `state_dict` omits the added heads.
    """
    architecture, thresholds = model.architecture, model.metadata.thresholds
    tuned = {"score_thresh": thresholds.score, "nms_thresh": thresholds.nms}
    weights = copy.copy(model.weights)  # keeps the layers' versions, which torch holds in an attribute
    heads = {head: {key: weights.pop(key) for key in model.weights if key.startswith(head)} for head in ADDED_HEADS}
    cpn_entry = {
        "format": FORMAT,
        "preparation": model.metadata.model_dump(include=set(PREPROCESSING_KEYS)),
        "thresholds": tuned | {"finish": thresholds.finish},
        "description": model.metadata.model_dump(exclude={*PREPROCESSING_KEYS, "thresholds"}),
        "tweaks": architecture.tweaks,
        "subpixel": architecture.subpixel,
        **heads,
    }
    if model.training:
        cpn_entry["training"] = model.training
    content = {
        "cd.__version__": version("celldetection"),
        "cd.models": {"model": architecture.name, "kwargs": architecture.kwargs | tuned},
        "state_dict": weights,
        "cpn": cpn_entry,
    }
    with write_atomically(path, keep_previous) as temporary_path, temporary_path.open("wb") as file:
        writer: Any = _ErrorRecordingWriter(file)
        try:
            torch.save(content, writer)
        except RuntimeError as error:
            raise writer.error or error from None


def is_intact(path: Path) -> bool:
    """Return whether all checksums of the file are valid; `torch.load` does not verify them."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError):
        return False


def _read_content(path: Path) -> Any:
    if is_exported(path):
        raise InputError(f"{path}: is an exported model, which supports only prediction. Pass the original .pt file.")
    damaged_error = InputError(f"{path}: is truncated, damaged or not a model file. Copy it again.")
    with path.open("rb") as file:
        is_bare_pickle = file.read(1) == b"\x80"  # torch's old format, which has no checksums
    if not is_bare_pickle and not is_intact(path):
        raise damaged_error
    try:
        if is_bare_pickle or not torch.serialization.get_unsafe_globals_in_checkpoint(path):
            return torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception:
        raise damaged_error from None
    raise InputError(
        f"{path}: holds pickled Python objects, which could run code, so it is not opened. If you trust it, "
        "load it yourself and save it again with celldetection.save_fetchable_model."
    )


def _read_thresholds(kwargs: dict[str, Any]) -> Thresholds:
    return Thresholds(
        kwargs.get("score_thresh", _DEFAULT_THRESHOLDS.score),
        kwargs.get("nms_thresh", _DEFAULT_THRESHOLDS.nms),
        kwargs.get("finish", False),
    )


def load_model_file(path: Path) -> ModelFile:
    raw_content = _read_content(path)
    if not isinstance(raw_content, dict) or "cd.models" not in raw_content or "state_dict" not in raw_content:
        raise InputError(
            f"{path}: does not name its network. Use a file from cpn or celldetection.save_fetchable_model."
        )
    if isinstance(raw_content.get("cpn"), dict):
        check_format_version(path, raw_content["cpn"].get("format"), FORMAT)
    try:
        content = _ModelFileSchema.model_validate(raw_content)
        cpn_entry, network = content.cpn, content.network
        arguments = _NetworkArguments.model_validate(network.kwargs)
        thresholds = _read_thresholds(cpn_entry.thresholds if cpn_entry.format >= 2 else network.kwargs)
        if cpn_entry.format < 4 and arguments.classes > 2 and not thresholds.finish:
            thresholds = thresholds._replace(score=ARGMAX_SCORE_THRESHOLD)
        metadata = ModelMetadata.model_validate(
            {**cpn_entry.preparation, **cpn_entry.description, "thresholds": thresholds}
        )
    except ValidationError as error:
        raise make_metadata_error(path, error) from None
    architecture = Architecture(network.model, network.kwargs, cpn_entry.tweaks).without_pretrained()
    subpixel = cpn_entry.subpixel or not cpn_entry.pixel_head
    architecture = replace(
        architecture, pixel_head=bool(cpn_entry.pixel_head), size_head=bool(cpn_entry.size_head), subpixel=subpixel
    )
    weights = raw_content["state_dict"]
    weights.update(cpn_entry.pixel_head | cpn_entry.size_head)
    return ModelFile(architecture, weights, metadata, cpn_entry.training)
