"""Counting what a graph's nodes compute on one input, with the bodies that run and the calls to PyTorch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from onnxtrt.core.flops import flops
from onnxtrt.core.network import Feed, Network, Shape, is_call, reads, subgraphs
from onnxtrt.core.program import Call
from onnxtrt.core.subgraph import extract, typed_like, untyped
from onnxtrt.fx.flops import FlopCounter
from onnxtrt.reference import open_reference
from onnxtrt.reference.fast import open_fast_reference

_STEP, _STEPS = "onnxtrt.step", "onnxtrt.steps"


def is_opaque(node: onnx.NodeProto) -> bool:
    """Whether the shapes of its inputs and outputs do not tell how much it computes."""
    return is_call(node) or any(subgraphs(node))


def node_flops(network: Network, shapes: Mapping[str, Shape], feed: Feed, calls: Mapping[str, Call]) -> list[float]:
    """One figure for each node. `shapes` are the tensors' on `feed`. Runs the graph only if it has opaque nodes."""
    needed = list(dict.fromkeys(name for node in network.nodes if is_opaque(node) for name in reads(node)))
    values = open_fast_reference(network, calls, needed).run(feed) if needed else {}
    return [_count(network, node, shapes, values, calls) for node in network.nodes]


def _count(
    network: Network, node: onnx.NodeProto, shapes: Mapping[str, Shape], values: Feed, calls: Mapping[str, Call]
) -> float:
    least = flops(node, shapes)
    if is_call(node):
        with FlopCounter() as counter:
            _run(network, [node], values, calls)
        return max(least, counter.flops)
    if node.domain or node.op_type not in ("If", "Loop", "Scan"):
        return least
    body, arguments, times = _first_pass(network, node, values, calls)
    if not times:
        return least
    known = values | {value.name: argument for value, argument in zip(body.input, arguments, strict=True)}
    known |= {tensor.name: network.constant(tensor) for tensor in body.initializer}
    known |= _run(network, body.node, known, calls)
    inner = {name: value.shape for name, value in known.items() if isinstance(value, np.ndarray)}
    return max(least, times * sum(_count(network, each, inner, known, calls) for each in body.node))


def _first_pass(
    network: Network, node: onnx.NodeProto, values: Feed, calls: Mapping[str, Call]
) -> tuple[onnx.GraphProto, list[Any], int]:
    """The body that runs, its inputs the first time, and how many times it runs. All passes count as the first."""
    settings = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    if node.op_type == "If":
        return settings["then_branch" if values[node.input[0]].all() else "else_branch"], [], 1
    if node.op_type == "Loop":
        arguments = [np.array(0, np.int64), np.array(True), *(values[name] for name in node.input[2:])]
        return settings["body"], arguments, len(_run(network, [_with_steps(node)], values, calls)[_STEPS])
    operands, count = [values[name] for name in node.input], settings["num_scan_inputs"]
    axes = settings.get("scan_input_axes", [0] * count)
    scanned = [np.moveaxis(array, axis, 0) for array, axis in zip(operands[-count:], axes, strict=True)]
    rows = [np.array(array[0]) for array in scanned if len(array)]
    return settings["body"], operands[:-count] + rows, len(scanned[0])


def _with_steps(loop: onnx.NodeProto) -> onnx.NodeProto:
    """The loop with one more output, which has a row for each step."""
    counted = onnx.NodeProto()
    counted.CopyFrom(loop)
    (body,) = subgraphs(counted)
    body.node.append(helper.make_node("Constant", [], [_STEP], value_int=0))
    body.output.append(helper.make_tensor_value_info(_STEP, TensorProto.INT64, []))
    counted.output.append(_STEPS)
    return counted


def _run(network: Network, nodes: Sequence[onnx.NodeProto], values: Feed, calls: Mapping[str, Call]) -> Feed:
    """Every output of these nodes, given the values that they read."""
    made = [name for node in nodes for name in node.output if name]
    feed = {name: values[name] for node in nodes for name in reads(node) if name not in made}
    declared = {value.name: value for value in (*network.inputs, *network.model.graph.value_info)}
    inputs = [declared.get(name) or typed_like(name, value) for name, value in feed.items()]
    return open_reference(extract(network, nodes, inputs, [untyped(name) for name in made]), calls).run(feed)
