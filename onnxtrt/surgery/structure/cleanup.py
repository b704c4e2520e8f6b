"""Removing nodes and outputs that do nothing."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Constant, Node, Tensor, constant, fingerprint, graphs, is_pure, producer, prune, same_shape
from onnxtrt.ir.passes import Context, Kind, Replacement, graph_pass, output_names, rewire, rewrite

_OPTIONAL_OUTPUTS = ("Dropout", "LayerNormalization", "MaxPool", "SoftmaxCrossEntropyLoss", "Unique")
_UNSHARED = ("DequantizeLinear", "QuantizeLinear", "Identity")  # TensorRT fuses each Q/DQ into its one consumer


@graph_pass(kind=Kind.ALWAYS)
def remove_dead_code(context: Context) -> int:
    """Removes the nodes that no output depends on, and optional outputs that nothing reads."""
    count = prune(context.graph)
    pinned = output_names(context.graph)
    for node in context.find(*_OPTIONAL_OUTPUTS):
        while len(node.outputs) > 1 and not node.outputs[-1].outputs and node.outputs[-1].name not in pinned:
            node.outputs.pop()
            count += 1
    for node in context.find("If"):
        for index, tensor in reversed(list(enumerate(node.outputs))):
            if not tensor.outputs and tensor.name not in pinned:
                for outputs in (node.outputs, *(body.outputs for body in node.bodies)):
                    del outputs[index]
                count += 1
    return count


def _keeps_shape(node: Node) -> bool:
    return same_shape(node.inputs[0], node.outputs[0])


def _all_equal(tensor: Tensor | None, number: int) -> bool:
    values = constant(tensor)
    return values is not None and bool((values == number).all())


def _keeps_order(node: Node) -> bool:
    order = node.attrs.get("perm")
    return order is not None and list(order) == sorted(order)


def _scales_by_one(node: Node) -> bool:
    plain = node.attrs.get("coordinate_transformation_mode") == "asymmetric"
    return plain and node.input(3) is None and _all_equal(node.input(2), 1)


_DOES_NOTHING: dict[str, Callable[[Node], bool]] = {
    **dict.fromkeys(("Concat", "Max", "Mean", "Min", "Sum"), lambda node: len(node.inputs) == 1),
    **dict.fromkeys(("Expand", "Flatten", "Reshape", "Squeeze", "Tile"), _keeps_shape),
    "Cast": lambda node: node.inputs[0].dtype is not None and node.inputs[0].dtype == node.outputs[0].dtype,
    "Pad": lambda node: _all_equal(node.inputs[1], 0),
    "Resize": _scales_by_one,
    "Slice": lambda node: _keeps_shape(node) and (node.input(4) is None or _all_equal(node.input(4), 1)),
    "Split": lambda node: len(node.outputs) == 1,
    "Transpose": _keeps_order,
}


@rewrite(*_DOES_NOTHING, kind=Kind.ALWAYS)
def remove_no_ops(node: Node, op: Emitter) -> Replacement:
    """Removes a node that gives back its input, such as a Cast to the same type or a Reshape to the same shape."""
    return node.inputs[0] if _DOES_NOTHING[node.op](node) else None


@rewrite("Dropout", kind=Kind.ALWAYS)
def remove_dropout(node: Node, op: Emitter) -> Replacement:
    """Removes a Dropout that is not in training mode, or that drops nothing."""
    if not (node.input(2) is None or _all_equal(node.input(2), 0) or _all_equal(node.input(1), 0)):
        return None
    data = node.inputs[0]
    return [data, op.Expand(np.array(True), op.Shape(data)) if node.output(1) else None]


@rewrite("CastLike", kind=Kind.ALWAYS)
def resolve_cast_like(node: Node, op: Emitter) -> Replacement:
    """Turns CastLike into Cast, so that a constant behind it folds."""
    return op.Cast(node.inputs[0], to=op.dtype(node.inputs[1]), **node.attrs)


@graph_pass("Identity", kind=Kind.ALWAYS)
def remove_identities(context: Context) -> int:
    """Removes Identity, except where an output would otherwise be an input, a constant or another output."""
    if not context.find("Identity"):
        return 0
    count = 0
    for body in graphs(context.graph):
        pinned, local = {tensor.name for tensor in body.outputs}, set(body.nodes)
        for node in [node for node in body.nodes if node.operator == "Identity"]:
            source, result, maker = node.inputs[0], node.outputs[0], producer(node.inputs[0])
            if result.name in pinned and (maker not in local or source.name in pinned):
                continue
            context.changed(node)
            count += 1
            local.remove(node)
            node.detach()
            if maker is not None and result.name in pinned:
                maker.outputs[maker.outputs.index(source)] = result
                rewire(source, result)
            else:
                rewire(result, source)
        body.nodes = [node for node in body.nodes if node in local]
    return count


@graph_pass(kind=Kind.ALWAYS)
def share_common_subexpressions(context: Context) -> int:
    """Computes once what several nodes of one graph or body compute alike."""
    count = 0
    for body in graphs(context.graph):
        pinned = {tensor.name for tensor in body.outputs}
        seen: dict[Hashable, Node] = {}
        for node in body.nodes:
            if not is_pure(node) or node.op in _UNSHARED:
                continue
            first = seen.setdefault(_computation(node), node)
            if first is not node and not any(tensor.name in pinned for tensor in node.outputs):
                context.changed(node)
                count += 1
                for old, new in zip(node.outputs, first.outputs, strict=True):
                    rewire(old, new)
    return count


def _computation(node: Node) -> Hashable:
    inputs = (fingerprint(t.values) if isinstance(t, Constant) else t.name for t in node.inputs)
    return node.op, fingerprint(node.attrs), tuple(bool(tensor.name) for tensor in node.outputs), *inputs
