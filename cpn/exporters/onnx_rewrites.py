"""Rewrites of an exported graph that leave its results unchanged, and that ONNX Runtime does not apply itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

#: Operators that give a single channel the same values as each of three identical channels.
_BROADCASTING_OPERATORS = {"Transpose", "Add", "Sub", "Mul", "Div"}
_COPYING_OPERATORS = {"Transpose", "Reshape", "Gather"}
#: The attributes of the Resize that torch exports for `mode="nearest"`.
_NEAREST = {"mode": b"nearest", "nearest_mode": b"floor", "coordinate_transformation_mode": b"asymmetric"}
_TO_CHANNELS_LAST, _TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def _find_consumers(graph: onnx.GraphProto, value_name: str) -> list[onnx.NodeProto]:
    """Return the nodes that read the elements of `value_name`, not only its shape."""
    return [node for node in graph.node if value_name in node.input and node.op_type != "Shape"]


def _replace_nodes(graph: onnx.GraphProto, replacements: dict[str, list[onnx.NodeProto]]) -> None:
    """Replace each node whose name is a key of `replacements` with that key's nodes."""
    nodes = [new_node for node in graph.node for new_node in replacements.get(node.name, [node])]
    graph.ClearField("node")
    graph.node.extend(nodes)


def _make_node(operator: str, inputs: Sequence[str], output: str, **attributes: Any) -> onnx.NodeProto:
    return helper.make_node(operator, inputs, [output], output, **attributes)


def _get_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _resize_by_gathering(graph: onnx.GraphProto) -> None:
    """Replace each nearest-neighbour Resize to a given size with a Gather of columns and one of rows, channels last.

    Gather copies whole pixels and rows, whereas ONNX Runtime's Resize copies single elements.
    """
    replacements = {}
    for node in graph.node:
        if node.op_type != "Resize" or len(node.input) < 4 or not _NEAREST.items() <= _get_attributes(node).items():
            continue
        name, value_name = node.name, f"{node.name}/pixels"
        nodes = [
            _make_node("Transpose", node.input[:1], value_name, perm=_TO_CHANNELS_LAST),
            _make_node("Shape", [value_name], f"{name}/shape"),
        ]
        for axis in (2, 1):
            old, new, end, steps, indices, gathered = (f"{name}/{axis}/{index}" for index in range(6))
            nodes += [
                _make_node("Gather", [f"{name}/shape", f"integer_{axis}"], old),
                _make_node("Gather", [node.input[3], f"integer_{axis + 1}"], new),
                _make_node("Mul", [old, new], end),
                _make_node("Range", ["integer_0", end, old], steps),
                _make_node("Div", [steps, new], indices),
                _make_node("Gather", [value_name, indices], gathered, axis=axis),
            ]
            value_name = gathered
        replacements[name] = [*nodes, _make_node("Transpose", [value_name], node.output[0], perm=_TO_CHANNELS_FIRST)]
    graph.initializer.extend(numpy_helper.from_array(np.array(i, np.int64), f"integer_{i}") for i in range(4))
    _replace_nodes(graph, replacements)


def _defer_dequantisation(graph: onnx.GraphProto) -> None:
    """Make the operators that only copy elements read them in 8 bits, and dequantise their output instead."""
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    # The inputs of the DequantizeLinear that produces each value: the 8-bit value, its scale and its zero point.
    sources: dict[str, Sequence[str]] = {}
    replacements = {}
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] not in constants:
            sources[node.output[0]] = node.input
        if not node.input or node.input[0] not in sources:
            continue
        quantised, scale, zero_point = sources[node.input[0]]
        if node.op_type == "Shape":
            node.input[0] = quantised
        elif node.op_type == "QuantizeLinear" and list(node.input[1:]) == [scale, zero_point]:
            replacements[node.name] = [_make_node("Identity", [quantised], node.output[0])]
        elif node.op_type in _COPYING_OPERATORS or (node.op_type == "Pad" and not any(node.input[2:])):
            output, node.input[0], node.output[0] = node.output[0], quantised, f"{node.output[0]}/8"
            if node.op_type == "Pad":
                node.input[2:] = [zero_point]
            sources[output] = [node.output[0], scale, zero_point]
            dequantisation = helper.make_node("DequantizeLinear", sources[output], [output], f"{output}/32")
            replacements[node.name] = [node, dequantisation]
    _replace_nodes(graph, replacements)
    unused = sources.keys() - {name for node in graph.node for name in node.input} - {out.name for out in graph.output}
    _replace_nodes(graph, {node.name: [] for node in graph.node if node.output[0] in unused})


def _find_stem(graph: onnx.GraphProto) -> onnx.NodeProto | None:
    """Return the floating-point convolution that reads the normalised input "tile", if no other node reads that."""
    value_name = "tile"
    while len(consumers := _find_consumers(graph, value_name)) == 1 and consumers[0].op_type in _BROADCASTING_OPERATORS:
        value_name = consumers[0].output[0]
    if [node.op_type for node in consumers] != ["Conv"]:
        return None
    return consumers[0] if set(consumers[0].input[1:]) <= {tensor.name for tensor in graph.initializer} else None


def _rewrite_stem(graph: onnx.GraphProto) -> None:
    """Make the first convolution write channels last, as the 8-bit layers do, and let it read a grey image.

    ONNX Runtime's channels-first 8-bit MaxPool is over ten times slower. If the input "tile" has three channels, it may
    then have one instead of three identical ones, for which the sum of the weights takes a third of the time.
    """
    if (stem := _find_stem(graph)) is None:
        return
    initialisers = {tensor.name: tensor for tensor in graph.initializer}
    weights, *bias = (numpy_helper.to_array(initialisers[name]) for name in stem.input[1:])
    channel_axis = next(entry for entry in graph.input if entry.name == "tile").type.tensor_type.shape.dim[3]

    def create_branch(name: str, branch_weights: np.ndarray) -> onnx.GraphProto:
        # ONNX Runtime converts weights to its fast layout only if they belong to the branch.
        tensors = [numpy_helper.from_array(array, f"{name}_{i}") for i, array in enumerate([branch_weights, *bias])]
        nodes = [
            _make_node("Conv", [stem.input[0], *(tensor.name for tensor in tensors)], name, **_get_attributes(stem)),
            _make_node("Transpose", [name], f"{name}_pixels", perm=_TO_CHANNELS_LAST),
        ]
        output = helper.make_tensor_value_info(nodes[-1].name, onnx.TensorProto.FLOAT, [1, None, None, len(weights)])
        return helper.make_graph(nodes, name, [], [output], tensors)

    general = create_branch("stem", weights)
    if weights.shape[1] == channel_axis.dim_value == 3:
        channel_axis.dim_param = "channels"
        graph.ClearField("value_info")  # the inferred shapes have three channels
        grey = create_branch("grey_stem", weights.sum(1, keepdims=True))
        nodes = [
            _make_node("Shape", stem.input[:1], "stem_channels", start=1, end=2),
            _make_node("Constant", [], "grey_channels", value_ints=[1]),
            _make_node("Equal", ["stem_channels", "grey_channels"], "is_grey"),
            _make_node("If", ["is_grey"], "features", then_branch=grey, else_branch=general),
        ]
    else:  # like the If, a Reshape to the same shape keeps ONNX Runtime from cancelling the two Transpose nodes
        graph.initializer.extend(general.initializer)
        nodes = [
            *general.node,
            _make_node("Constant", [], "same_shape", value_ints=[0, 0, 0, len(weights)]),
            _make_node("Reshape", ["stem_pixels", "same_shape"], "features"),
        ]
    transpose = _make_node("Transpose", ["features"], stem.output[0], perm=_TO_CHANNELS_FIRST)
    _replace_nodes(graph, {stem.name: [*nodes, transpose]})


def rewrite_graph(graph: onnx.GraphProto) -> None:
    """Apply all rewrites to a quantised `graph`, in place."""
    _resize_by_gathering(graph)
    _defer_dequantisation(graph)
    _rewrite_stem(graph)
