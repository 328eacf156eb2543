"""Export of a model as one ONNX file, optionally with 8-bit convolutions that are calibrated on sample images."""

import io
import logging
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from cpn.config.keys import ReadOptions
from cpn.evaluation.metrics import match_objects
from cpn.exporters.onnx_graph import INPUTS, DetectorGraph
from cpn.exporters.onnx_rewrites import rewrite_graph
from cpn.io.images.fields import FieldOfView
from cpn.io.images.stack import open_stack
from cpn.measurement.options import Options
from cpn.models.model_file import ModelFile
from cpn.ops.overlaps import count_overlaps
from cpn.ops.windows import Window
from cpn.prediction.detectors.interface import LoadedModel, ProposalQuery
from cpn.prediction.detectors.onnx_detector import (
    HEADER_KEY,
    MAX_BYTES,
    OnnxDetector,
    OnnxHeader,
    append_checksum,
    open_session,
)
from cpn.prediction.detectors.torch_detector import TorchDetector, build_inference_network, read_model
from cpn.prediction.network_input import prepare_input
from cpn.prediction.segmenter import Segmenter, segment_array
from cpn.prediction.tiling import create_rescaled_reader, plan_tiles, read_tile, scale_window
from cpn.transforms.normalisation import fill_channels
from cpn.utils.errors import InputError, summarize_error

log = logging.getLogger(__name__)

MAX_CALIBRATION_IMAGES = 16
_TILE_SIDE = 512
#: Apart from Conv, these pass values through unchanged, so the layers on both sides can stay in 8 bits.
_QUANTISED_OPERATORS = ["Conv", "Relu", "MaxPool", "Concat", "Resize", "Slice"]
#: Not a multiple of 64, so that an encoder of that stride is traced with the resizing that such tiles need.
_TRACED_SIZE = 160, 224
_CHECKED_SIZE = 256, 96


def _read_central_tile(segmenter: Segmenter, field: FieldOfView) -> np.ndarray:
    stack = open_stack(field, ReadOptions(axes=segmenter.metadata.axes), segmenter.in_channels)
    image = stack.get_plane(stack.frames // 2, stack.depth // 2)
    network_input = prepare_input(segmenter, image)
    size = scale_window(Window.from_size(image.size), network_input.scale).size
    read = create_rescaled_reader(network_input.normalised[0].read, image.size, network_input.scale)
    central_crop = read(Window.from_centre(size, _TILE_SIDE))
    (tile,) = plan_tiles(central_crop.shape[:2], _TILE_SIDE)
    pixels = read_tile(lambda _: central_crop, central_crop.shape[:2], tile.window)
    return fill_channels(pixels, segmenter.in_channels, segmenter.metadata.data_norm_method)


def sample_tiles(segmenter: Segmenter, fields: Sequence[FieldOfView]) -> list[np.ndarray]:
    """Return the central tile of the central plane of evenly spaced `fields`, as H x W x C network input."""
    return [_read_central_tile(segmenter, field) for field in fields[:: -(-len(fields) // MAX_CALIBRATION_IMAGES)]]


def _find_float_nodes(graph: onnx.GraphProto) -> list[str]:
    """Return the nodes that stay in floating point.

    These are the nodes outside the convolutional network, the last layers for scores and sizes, whose values would tie,
    and the first layer, since dim objects need more than 8 bits.
    """
    producers = {name: node for node in graph.node for name in node.output}

    def find_ancestors(names: Sequence[str], through_convolutions: bool = False) -> dict[str, str]:
        """Return the operator type of each node that the values `names` depend on."""
        operator_types, pending = {}, list(names)
        while pending:
            node = producers.get(pending.pop())
            if node is not None and node.name not in operator_types:
                operator_types[node.name] = node.op_type
                if through_convolutions or node.op_type != "Conv":
                    pending += node.input
        return operator_types

    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    network = find_ancestors([node.output[0] for node in convolutions], through_convolutions=True)
    input_nodes = find_ancestors(
        next((node.input for node in convolutions if "Conv" in find_ancestors(node.input).values()), [])
    )
    score_nodes = [
        name for name, operator_type in find_ancestors(["foreground", "sizes"]).items() if operator_type == "Conv"
    ]
    return [node.name for node in graph.node if node.name not in network] + score_nodes + list(input_nodes)


def quantise_graph(model: onnx.ModelProto, feeds: Sequence[dict[str, np.ndarray]]) -> onnx.ModelProto:
    """Convert a graph to 8 bits, with the ranges that its layers reach on the inputs `feeds`."""
    from onnxruntime import quantization

    class CalibrationReader(quantization.CalibrationDataReader):
        remaining_feeds = iter(feeds)

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.remaining_feeds, None)

    with tempfile.TemporaryDirectory() as directory:
        folded, result = Path(directory, "folded.onnx"), Path(directory, "int8.onnx")
        # Folds constants into the initialisers that the quantiser needs.
        open_session(model.SerializeToString(), 1, folded)
        logging.disable(logging.WARNING)  # its advice is for developers
        try:
            # Without VNNI, x86 adds pairs of products in 16 bits; `reduce_range` keeps them from overflowing.
            quantization.quantize_static(
                folded,
                result,
                CalibrationReader(),
                op_types_to_quantize=_QUANTISED_OPERATORS,
                per_channel=True,
                reduce_range=True,
                activation_type=quantization.QuantType.QUInt8,
                nodes_to_exclude=_find_float_nodes(onnx.load(folded).graph),
            )
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(result)


def _build_header(stored: ModelFile, network: Any) -> OnnxHeader:
    return OnnxHeader(
        description=stored.metadata,
        network=stored.architecture.name,
        in_channels=stored.architecture.kwargs["in_channels"],
        score_channels=network.score_channels,
        samples=network.samples,
        refinement_iterations=network.refinement_iterations,
        certainty_thresh=network.certainty_thresh,
        uncertainty_nms=bool(network.uncertainty_nms),
    )


def _trace_graph(network: Any, header: OnnxHeader) -> onnx.ModelProto:
    """Trace `network`, which is modified in place. The pixel head is omitted unless the model uses flow decoding."""
    graph = DetectorGraph(network, with_pixels=header.description.thresholds.finish and hasattr(network, "pixel_head"))
    example = (
        torch.zeros(1, *_TRACED_SIZE, header.in_channels),
        torch.tensor(0.0),
        torch.tensor([0, 0, 8, 8]),
        torch.linspace(0, 1, header.samples),
        torch.tensor(1.0),
    )
    file: Any = io.BytesIO()  # torch accepts a file object, although its signature asks for a path
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            torch.onnx.export(
                graph, example, file, input_names=list(INPUTS), output_names=list(graph.outputs),
                dynamic_axes=INPUTS | graph.outputs, opset_version=17, dynamo=False,
            )  # fmt: skip
        except RuntimeError as error:
            raise InputError(
                f"{header.network} cannot be exported ({summarize_error(error)}). Predict with its .pt file."
            ) from None
    return onnx.load_from_string(file.getvalue())


def _serialise_graph(graph: onnx.ModelProto, header: OnnxHeader) -> bytes:
    onnx.helper.set_model_props(graph, {HEADER_KEY: header.model_dump_json()})
    return append_checksum(graph.SerializeToString())


def _make_tile_query(tile: np.ndarray, score: float) -> ProposalQuery:
    return ProposalQuery(Window.from_size(tile.shape[:2]), score)


def _verify_export(exported: OnnxDetector, tile: np.ndarray, expected: np.ndarray) -> None:
    """Verify `exported` on a tile of another size, since tracing freezes any size that a network computes in Python."""
    try:
        (detection,) = exported(tile[None], [_make_tile_query(tile, 1.0)])
        is_close = detection.foreground.shape == expected.shape and np.allclose(
            detection.foreground, expected, atol=0.01
        )
    except Exception:  # ONNX Runtime's errors have no more specific base class
        is_close = False
    if not is_close:
        raise InputError(
            f"{exported.header.network} cannot be exported: the result does not reproduce the network on tiles of "
            "every size. Predict with its .pt file."
        )


def _report_agreement(float_model: LoadedModel, int8_model: LoadedModel, tiles: Sequence[np.ndarray]) -> None:
    matched_count = total_count = 0
    for tile in tiles:
        first, second = (
            segment_array(model, tile, scale=1).render_labels(Window.from_size(tile.shape[:2]))
            for model in (float_model, int8_model)
        )
        overlaps = count_overlaps([(first, second)])
        matched_count += 2 * len(match_objects(overlaps, 0.8))
        total_count += len(overlaps.truth) + len(overlaps.predicted)
    if not total_count:
        raise InputError("--int8: the model finds no objects in these images. Specify typical ones.")
    log.info(
        "In 8 bits, %.1f%% of the objects in %d images are retained at IoU 0.8.",
        100 * matched_count / total_count,
        len(tiles),
    )
    if matched_count < 0.95 * total_count:
        log.warning("This model loses accuracy in 8 bits. Export it without --int8, or compare both with cpn evaluate.")


def export_onnx(path: Path, int8_images: Sequence[FieldOfView] = ()) -> bytes:
    """Return the content of the ONNX file, quantised to 8 bits if there are `int8_images`."""
    stored = read_model(path)
    if sum(tensor.nbytes for tensor in stored.weights.values()) > 0.99 * MAX_BYTES:
        raise InputError(f"{path}: one ONNX file holds at most 2 GiB of weights. Predict with the .pt file.")
    network = build_inference_network(stored, path)
    header, metadata = _build_header(stored, network), stored.metadata
    del stored
    tile = np.random.default_rng(0).random((*_CHECKED_SIZE, header.in_channels), np.float32)
    (expected,) = TorchDetector(network, torch.device("cpu"))(tile[None], [_make_tile_query(tile, 1.0)])
    graph = _trace_graph(network, header)
    del network
    content = _serialise_graph(graph, header)
    detector = OnnxDetector(content, path, torch.get_num_threads())
    _verify_export(detector, tile, expected.foreground)
    if not int8_images:
        return content
    float_model = LoadedModel(detector, metadata)
    tiles = sample_tiles(Segmenter([float_model], Options()), int8_images)
    feeds = [detector.build_inputs(tile, _make_tile_query(tile, 0.5)) for tile in tiles]
    quantised = quantise_graph(graph, feeds)
    rewrite_graph(quantised.graph)
    content = _serialise_graph(quantised, header.model_copy(update={"int8": True}))
    int8_model = LoadedModel(OnnxDetector(content, path, torch.get_num_threads()), metadata)
    _report_agreement(float_model, int8_model, tiles)
    return content
