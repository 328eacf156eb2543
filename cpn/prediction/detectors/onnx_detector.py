"""The file format of exported models, and the detector that runs them with ONNX Runtime.

The graph's metadata holds a JSON header and, last in the file, a checksum. The graph proposes contours, and the
detector refines them.
"""

import hashlib
import json
import logging
import os
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, ValidationError

from cpn.config.model_metadata import (
    ARGMAX_SCORE_THRESHOLD,
    MAX_ITERATIONS,
    MAX_SAMPLES,
    ModelMetadata,
    make_metadata_error,
)
from cpn.config.types import PositiveInt, StrictModel
from cpn.measurement.objects import Objects, suppress_clipped_boxes
from cpn.ops.boxes import compute_bounding_boxes
from cpn.ops.jit import jit
from cpn.prediction.detectors.interface import Detection, LoadedModel, Peaks, ProposalQuery
from cpn.utils.errors import InputError, check_format_version, summarize_error

log = logging.getLogger(__name__)

#: 2 added the output "sizes" and the normalisation `centred`.
#: 3 added the output "class_probabilities", and made "scores" the probability of any object class.
FORMAT_VERSION = 3
HEADER_KEY = "cpn"
#: A serialised ONNX model that holds nothing but the metadata "cpn.sha256", up to its 64 digits. Protocol buffers
#: merge what is appended to them, so the file stays plain ONNX.
_CHECKSUM_PREFIX = b"\x72\x4e\x0a\x0acpn.sha256\x12\x40"
_CHECKSUM_LENGTH = 64
#: The limit of protocol buffers.
MAX_BYTES = 2**31 - 1

#: A larger network needs gigabytes per tile, and one tile occupies all threads.
_LARGE_MODEL_BYTES = 2**25


class OnnxHeader(StrictModel):
    """The model metadata, and the network arguments that apply outside the graph."""

    format: PositiveInt = FORMAT_VERSION
    description: ModelMetadata
    network: str
    in_channels: PositiveInt
    score_channels: PositiveInt
    samples: int = Field(ge=1, le=MAX_SAMPLES)
    refinement_iterations: int = Field(ge=0, le=MAX_ITERATIONS)
    certainty_thresh: float | None
    uncertainty_nms: bool
    int8: bool = False


def append_checksum(graph: bytes) -> bytes:
    return graph + _CHECKSUM_PREFIX + hashlib.sha256(graph).hexdigest().encode()


def read_verified(path: Path) -> tuple[bytes, str]:
    """Return the file's bytes and their verified checksum. ONNX has no checksum, so corrupt weights would run
    unnoticed.
    """
    try:
        content = path.read_bytes() if path.stat().st_size <= MAX_BYTES else b""
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the file, or copy it again.") from None
    checksum = hashlib.sha256(memoryview(content)[: -len(_CHECKSUM_PREFIX) - _CHECKSUM_LENGTH]).hexdigest()
    if not content.endswith(_CHECKSUM_PREFIX + checksum.encode()):
        raise InputError(
            f"{path}: is truncated, damaged, edited or not from cpn export. Copy it again, or export the model again."
        )
    return content, checksum


def parse_header(path: Path, text: str) -> OnnxHeader:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        fields = None
    if isinstance(fields, dict):
        check_format_version(path, fields.get("format"), FORMAT_VERSION)
    try:
        return OnnxHeader.model_validate(fields, strict=False)
    except ValidationError as error:
        raise make_metadata_error(path, error) from None


@jit
def _displace_points(
    proposed: np.ndarray, field: np.ndarray, lower: np.ndarray, upper: np.ndarray, blend: np.ndarray, iterations: int
) -> np.ndarray:
    """Refine the contours. Each of the S points blends the (x, y) channels of `field` that start at `lower` and at
    `upper`.
    """
    channels, height, width = field.shape
    zero, right, bottom = np.float32(0), np.float32(width - 1), np.float32(height - 1)
    contours = np.empty((len(proposed), len(blend), 2), np.float32)
    for i in range(len(proposed)):
        xs, ys = proposed[i, 0], proposed[i, 1]
        for _ in range(iterations):
            for s in range(len(blend)):
                x = min(np.rint(xs[s]), right) if xs[s] > 0 else zero
                y = min(np.rint(ys[s]), bottom) if ys[s] > 0 else zero
                column, row = np.uint32(x), np.uint32(y)
                dx, dy = field[lower[s], row, column], field[lower[s] + 1, row, column]
                if channels > 2:
                    dx += blend[s] * (field[upper[s], row, column] - dx)
                    dy += blend[s] * (field[upper[s] + 1, row, column] - dy)
                xs[s], ys[s] = x + dx, y + dy
        for s in range(len(blend)):
            contours[i, s, 0], contours[i, s, 1] = min(max(xs[s], zero), right), min(max(ys[s], zero), bottom)
    return contours


def _refine_contours(proposed: np.ndarray, field: np.ndarray, sampling: np.ndarray, iterations: int) -> np.ndarray:
    """Refine P x 2 x S contours into P x S x 2 with the (2 x buckets) x H x W `field`, as the torch model does."""
    buckets = len(field) // 2
    below, blend = np.divmod(sampling * np.float32(buckets) - np.float32(0.5), np.float32(1))
    lower, upper = (2 * ((below + step) % buckets).astype(np.uint32) for step in (0, 1))
    return _displace_points(proposed, field, lower, upper, blend, iterations)


def open_session(content: bytes, threads: int, simplified_path: Path | None = None) -> Any:
    """Load a graph into ONNX Runtime. If `simplified_path` is set, save it there with its constants folded."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # otherwise the library sends telemetry to Microsoft
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # Other threads read, measure and write meanwhile, and spinning would take their cores.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if simplified_path is not None:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(simplified_path)
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


class OnnxDetector:
    batch = 1

    def __init__(self, content: bytes, path: Path, threads: int = 1) -> None:
        """Load the graph from `content`, the bytes of the file `path`."""
        try:
            self._session = open_session(content, threads)
        except MemoryError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no more specific base class
            raise InputError(f"{path}: cannot be loaded ({summarize_error(error)}). Upgrade onnxruntime.") from None
        self.header = header = parse_header(path, self._session.get_modelmeta().custom_metadata_map.get(HEADER_KEY, ""))
        self.in_channels, self.score_channels, self.samples = header.in_channels, header.score_channels, header.samples
        self._inputs = [entry.name for entry in self._session.get_inputs()]
        self._outputs = [entry.name for entry in self._session.get_outputs()]
        self.has_pixel_head = "pixels" in self._outputs
        self.accepts_grey = self._session.get_inputs()[0].shape[-1] == "channels"
        #: Whether the graph scores and selects proposals by their most probable class, as before format 3.
        self.selects_by_argmax = header.score_channels > 1 and header.format < 3
        self._run_lock = threading.Lock() if len(content) > _LARGE_MODEL_BYTES else nullcontext()

    def build_inputs(self, tile: np.ndarray, query: ProposalQuery) -> dict[str, np.ndarray]:
        """Return the graph's inputs for an H x W x C `tile`."""
        inputs = {
            "tile": tile[None],
            "lowest_score": np.array(0 if self.selects_by_argmax and query.score < 1 else query.score, np.float32),
            "core": np.array(query.core, np.int64),
            "sampling": np.linspace(0, 1, self.samples, dtype=np.float32),
            "peak_score": np.array(1 if query.peak_score is None else query.peak_score, np.float32),
        }
        return {name: inputs[name] for name in self._inputs}

    def _detect(self, tile: np.ndarray, query: ProposalQuery) -> Detection:
        if query.peak_score is not None and query.score < 1:  # the graph returns proposals and peaks in one list
            plain = self._detect(tile, query._replace(peak_score=None))
            return plain._replace(peaks=self._detect(tile, query._replace(score=1.0, nms=None)).peaks)
        header, inputs = self.header, self.build_inputs(tile, query)
        with self._run_lock:
            outputs = dict(zip(self._outputs, self._session.run(None, inputs), strict=True))
        if self.selects_by_argmax:
            outputs["scores"] = outputs["foreground"].ravel()[outputs["cells"]]
        if "field" in outputs:
            contours = _refine_contours(
                outputs["contours"], outputs["field"], inputs["sampling"], header.refinement_iterations
            )
        else:
            max_coordinates = np.array(tile.shape[1::-1], np.float32)[:, None] - 1
            contours = np.ascontiguousarray(outputs["contours"].clip(0, max_coordinates).transpose(0, 2, 1))
        boxes, weights = compute_bounding_boxes(contours), outputs["scores"]
        is_valid = np.isfinite(boxes.sum(1))
        uncertainty = outputs.get("uncertainty", np.full(boxes.shape, np.nan, np.float32))
        if "uncertainty" in outputs and header.certainty_thresh is not None:
            is_valid &= uncertainty.mean(1) < 1 - header.certainty_thresh
        if "uncertainty" in outputs and header.uncertainty_nms:
            weights = weights * (1 - uncertainty.mean(1))
        indices = np.flatnonzero(is_valid)
        if query.nms is not None:
            indices = indices[suppress_clipped_boxes(boxes[indices], weights[indices], query.nms, query.image_size)]
        proposals = Objects(contours, boxes, outputs["scores"], outputs["classes"], uncertainty, weights)[indices]
        detection = Detection(
            proposals, outputs["foreground"], None, outputs.get("sizes"), outputs.get("class_probabilities")
        )
        if query.peak_score is None or not self.has_pixel_head:
            return detection
        peaks = Peaks.from_grid_indices(
            proposals, outputs["cells"][indices], outputs["foreground"].shape, outputs["pixels"]
        )
        return detection._replace(proposals=Objects.create_empty(self.samples), peaks=peaks)

    def __call__(self, tiles: np.ndarray, queries: Sequence[ProposalQuery]) -> list[Detection]:
        return [self._detect(tile, query) for tile, query in zip(tiles, queries, strict=True)]


def load_onnx(path: Path, threads: int = 1) -> LoadedModel:
    content, checksum = read_verified(path)
    detector = OnnxDetector(content, path, threads)
    stored = detector.header.description
    if detector.selects_by_argmax and not stored.thresholds.finish:
        log.warning("%s: an older version exported it, so it misses objects of uncertain class. Export it again.", path)
        stored = stored.replace_fields(thresholds=stored.thresholds._replace(score=ARGMAX_SCORE_THRESHOLD))
    return LoadedModel(
        detector,
        stored,
        lambda metadata: hashlib.sha256(
            f"{checksum}{metadata.model_dump_json(exclude_defaults=True)}".encode()
        ).hexdigest(),
        accepts_grey=detector.accepts_grey,
    )
