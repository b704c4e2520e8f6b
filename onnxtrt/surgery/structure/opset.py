"""Bringing old operators to their form at opset 20, so that every other pass has one form to know.

onnx's version converter lacks several of these steps, changes the meaning of others, and stops at a foreign node.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from onnxtrt.errors import InputError
from onnxtrt.ir.analysis import analyse
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Graph, Node, Variable, constant
from onnxtrt.ir.passes import Context, Kind, Replacement, Rule, graph_pass
from onnxtrt.ir.shapes import schema

OLDEST, WORKING = 7, 20

_SOFTMAXES = ("Hardmax", "LogSoftmax", "Softmax")
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")


@graph_pass(kind=Kind.ALWAYS)
def raise_opset(context: Context) -> int:
    """Brings a graph of opset 7 to 19 to opset 20, with every operator's meaning kept."""
    graph, old = context.graph, context.graph.opset
    if old >= WORKING:
        return 0
    for node in context.find() if old < OLDEST else ():
        if not node.domain and (definition := schema(node.op, "", OLDEST)) and definition.since_version > old:
            raise InputError(
                f"the model has opset {old}, and the oldest supported for {node.op} is {definition.since_version}. "
                "Export it again, or raise it with onnx.version_converter."
            )
    graph.opset = WORKING
    return 1 + upgrade(context, context.find(), old)


def adapt(context: Context, fragment: Graph, opset: int) -> None:
    """As `upgrade`, for nodes that are not in the graph yet."""
    context.apply_rule(_step_from(opset), lambda node: _is_outdated(node, opset), fragment)


def _is_outdated(node: Node, opset: int) -> bool:
    return node.operator in _STEPS and opset < _STEPS[node.op][0]


def _step_from(opset: int) -> Rule:
    return lambda node, op: _STEPS[node.op][1](node, op, opset)


def upgrade(context: Context, nodes: list[Node], opset: int) -> int:
    """Rewrite nodes of the graph that were written for `opset`. Returns how many had to change."""
    outdated = {node for node in nodes if _is_outdated(node, opset)}
    if not outdated:
        return 0
    late = {node for node in outdated if node.op in _SOFTMAXES and node.attrs.get("axis") != -1}
    count = context.apply_rule(_step_from(opset), (outdated - late).__contains__)
    if late:
        analyse(context.graph)  # their ranks, which can only be inferred now
        count += context.apply_rule(_step_from(opset), late.__contains__)
    return count


Step = Callable[[Node, Emitter, int], Replacement]


def _rebuilt(node: Node, op: Emitter, *inputs: Any, operator: str = "", **attrs: Any) -> Replacement:
    """The node with other inputs and attributes, under its old name. None removes an attribute."""
    results = op.node(operator or node.op, *inputs, outputs=len(node.outputs), **node.attrs | attrs)
    op.nodes[-1].name = node.name
    return results


def _to_inputs(*names: str) -> Step:
    """The step for an operator whose attributes `names` became int64 inputs."""

    def step(node: Node, op: Emitter, opset: int) -> Replacement:
        values = (node.attrs.get(name) for name in names)
        inputs = (None if value in (None, []) else np.array(value, np.int64, ndmin=1) for value in values)
        removed: dict[str, Any] = dict.fromkeys(names)
        return _rebuilt(node, op, node.inputs[0], *inputs, **removed)

    return step


def _like_input(node: Node, op: Emitter, name: str) -> Any:
    return op.CastLike(np.float32(node.attrs[name]), node.inputs[0]) if name in node.attrs else None


def _clip(node: Node, op: Emitter, opset: int) -> Replacement:
    return _rebuilt(
        node, op, node.inputs[0], *(_like_input(node, op, end) for end in ("min", "max")), min=None, max=None
    )


def _pad(node: Node, op: Emitter, opset: int) -> Replacement:
    return _rebuilt(node, op, node.inputs[0], node.attrs["pads"], _like_input(node, op, "value"), pads=None, value=None)


def _split(node: Node, op: Emitter, opset: int) -> Replacement:
    sizes = node.attrs.get("split") or node.input(1)
    return _rebuilt(
        node, op, node.inputs[0], sizes, split=None, num_outputs=len(node.outputs) if sizes is None else None
    )


def _softmax(node: Node, op: Emitter, opset: int) -> Replacement:
    """Before opset 13, these operators worked on all the axes from `axis` on at once."""
    data, axis = node.inputs[0], node.attrs.get("axis", 1)
    if axis == -1:
        return None
    if data.shape and all(size == 1 for size in data.shape[axis % len(data.shape) + 1 :]):
        return _rebuilt(node, op, data, axis=axis)
    return op.Reshape(_rebuilt(node, op, op.Flatten(data, axis=axis), axis=1), op.Shape(data))


def _batch_norm(node: Node, op: Emitter, opset: int) -> Replacement:
    data, scale, bias, mean, variance = node.inputs
    if any(node.output(index) for index in range(1, 5)):
        if any(tensor.outputs for tensor in node.outputs[3:]):
            raise InputError(f"BatchNormalization '{node.name}' is in training mode. Export the model in eval mode.")
        return op.BatchNormalization(*node.inputs, outputs=3, **node.attrs | {"spatial": None, "training_mode": 1})
    if node.attrs.get("spatial", 1):
        return _rebuilt(node, op, *node.inputs, spatial=None) if "spatial" in node.attrs else None
    epsilon = op.CastLike(np.float32(node.attrs.get("epsilon", 1e-5)), variance)
    return op.Add(op.Mul(op.Sub(data, mean), op.Div(scale, op.Sqrt(op.Add(variance, epsilon)))), bias)


def _resize(node: Node, op: Emitter, opset: int) -> Replacement:
    """Upsample, and Resize at opset 10, whose nearest neighbour is the one below going up and above going down."""
    data = node.inputs[0]
    scales = node.input(1) or op.const(node.attrs["scales"], np.float32)
    mode = node.attrs.get("mode", "nearest").lower().replace("bilinear", "linear")
    attrs = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    known = constant(scales)
    if node.op == "Resize" and mode == "nearest" and (known is None or (known < 1).any()):
        one = np.float32(1)
        data = op.Resize(data, None, op.Min(scales, one), nearest_mode="ceil", **attrs)
        scales = op.Max(scales, one)
    return _rebuilt(node, op, data, None, scales, operator="Resize", scales=None, nearest_mode="floor", **attrs)


def _resize_11(node: Node, op: Emitter, opset: int) -> Replacement:
    """At opset 11, Resize took empty tensors for the inputs that were not wanted."""
    if opset < 11:
        return _resize(node, op, opset)
    unwanted = [(values := constant(tensor)) is not None and not values.size for tensor in node.inputs]
    unwanted[2:3] = [node.input(3) is not None and not unwanted[3]]
    return _rebuilt(node, op, *(None if drop else tensor for tensor, drop in zip(node.inputs, unwanted, strict=False)))


def _scan(node: Node, op: Emitter, opset: int) -> Replacement:
    """Before opset 9, Scan had a batch axis on everything, which becomes an outer Scan."""
    if node.input(0):
        raise InputError(f"Scan '{node.name}' of opset 8 has sequence_lens. Export the model at a later opset.")
    fresh = op.context.graph.names.fresh
    inputs, outputs = ([Variable(fresh(t.name)) for t in side] for side in (node.inputs[1:], node.outputs))
    attrs, node.attrs = node.attrs, {}
    if "directions" in attrs:
        attrs["scan_input_directions"] = attrs.pop("directions")
    inner = Node("Scan", fresh(node.name), attrs, inputs, outputs, origin=node.origin)
    body = Graph([inner], inputs, outputs, name="batch")
    return _rebuilt(node, op, *node.inputs[1:], body=body, num_scan_inputs=len(inputs))


def _image_scaler(node: Node, op: Emitter, opset: int) -> Replacement:
    data, bias = node.inputs[0], np.array(node.attrs.get("bias", 0), np.float32).reshape(-1, 1, 1)
    return op.Add(op.Mul(data, op.CastLike(np.float32(node.attrs.get("scale", 1)), data)), op.CastLike(bias, data))


def _affine(node: Node, op: Emitter, opset: int) -> Replacement:
    data = node.inputs[0]
    alpha, beta = (op.CastLike(np.float32(node.attrs.get(*entry)), data) for entry in (("alpha", 1), ("beta", 0)))
    return op.Add(op.Mul(data, alpha), beta)


def _dft(node: Node, op: Emitter, opset: int) -> Replacement:
    return _rebuilt(node, op, node.inputs[0], node.input(1), np.int64(node.attrs.get("axis", 1)), axis=None)


def _grid_sample(node: Node, op: Emitter, opset: int) -> Replacement:
    return _rebuilt(node, op, *node.inputs, mode=node.attrs.get("mode", "bilinear").removeprefix("bi"))


def _with(**changes: Any) -> Step:
    return lambda node, op, opset: _rebuilt(node, op, *node.inputs, **changes)


# The opset from which each operator has its present form, and the step to that form.
_STEPS: dict[str, tuple[int, Step]] = {
    **{f"Reduce{name}": (18, _to_inputs("axes")) for name in _REDUCTIONS},
    **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), (13, _to_inputs("axes"))),
    **dict.fromkeys(_SOFTMAXES, (13, _softmax)),
    "Affine": (10, _affine),
    "BatchNormalization": (14, _batch_norm),
    "Clip": (11, _clip),
    "DFT": (20, _dft),
    "Dropout": (12, _with(ratio=None)),
    "DynamicSlice": (10, _with(operator="Slice")),
    "GridSample": (20, _grid_sample),
    "ImageScaler": (10, _image_scaler),
    "Pad": (11, _pad),
    "Resize": (13, _resize_11),
    "RoiAlign": (16, _with(coordinate_transformation_mode="output_half_pixel")),
    "Scan": (9, _scan),
    "Scatter": (WORKING, _with(operator="ScatterElements")),
    "Slice": (10, _to_inputs("starts", "ends", "axes")),
    "Split": (18, _split),
    "TopK": (10, _to_inputs("k")),
    "Upsample": (WORKING, _resize),
}
