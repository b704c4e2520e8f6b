"""QuantizeLinear and DequantizeLinear (Q and DQ) in the forms that TensorRT does not take, as arithmetic."""

from __future__ import annotations

import numpy as np

from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Node, constant, producer, type_attribute
from onnxtrt.ir.passes import Context, Kind, Replacement, graph_pass, rewrite
from onnxtrt.surgery.contrib.fused import fused, microsoft
from onnxtrt.surgery.quantised.levels import along, dequantise, quantise, quantise_dynamically

_Q, _DQ = "QuantizeLinear", "DequantizeLinear"
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_MIXING = (*_CONVOLUTIONS, "MatMul", "Gemm")


@fused(_Q, _DQ, *microsoft(_Q, _DQ))
def expand_unsupported_qdq(node: Node, op: Emitter) -> Replacement:
    """Writes Q and DQ as float arithmetic, unless they are symmetric pairs or weights of a type that TensorRT has.

    Q becomes `clip(round(x / scale) + zero)` and DQ becomes `(q - zero) * scale`. TensorRT refuses zero points, int16
    and int32, and reads uint8 as int8 with only a warning.
    """
    if node.op == _Q:
        native = all(reader.op == _DQ and _is_native(reader) for reader in node.outputs[0].outputs)
    else:
        native = producer(node.inputs[0]) is None or producer(node.inputs[0], _Q) is not None
    if not node.domain and "float" in _level_type(node, op).name:
        return None
    return None if native and _is_native(node) else as_arithmetic(node, op)


@rewrite(_Q, _DQ, kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_rejected_qdq(node: Node, op: Emitter) -> Replacement:
    """Writes a Q or DQ that this TensorRT refuses as float arithmetic."""
    return as_arithmetic(node, op)


@graph_pass(*_MIXING, kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_qdq_of_rejected_layer(context: Context) -> int:
    """Writes the Q and DQ next to a refused convolution or matrix product as float arithmetic.

    Activations go first, so that weights stay small if they can. TensorRT-RTX has no int8 convolution at all, and
    finding each would take many builds, so one refused convolution stands for all.
    """
    layers = [(node, found) for node in context.find(*_MIXING) if (found := _next_to(node))]
    refused = {
        node.name: node.op for node, found in layers if any(other.name in context.rejected for other in (node, *found))
    }
    convolutions = any(operator in _CONVOLUTIONS for operator in refused.values())
    chosen: set[Node] = set()
    for node, found in layers:
        activations = [other for other in found if constant(other.inputs[0]) is None]
        if node.name in refused:
            chosen.update(activations or (found if node.name in context.rejected else ()))
        elif convolutions and node.op in _CONVOLUTIONS:
            chosen.update(activations)
        if activations and node.name in context.rejected:
            node.name = context.graph.names.fresh(node.name)  # the builder has not seen it with float activations
    return context.apply_rule(as_arithmetic, chosen.__contains__)


@rewrite("DynamicQuantizeLinear", kind=Kind.ALWAYS, accuracy="rounding")
def expand_dynamic_quantise(node: Node, op: Emitter) -> Replacement:
    """Writes DynamicQuantizeLinear as reductions and float arithmetic, since TensorRT has no uint8 quantisation."""
    return quantise_dynamically(op, node.inputs[0])


def _next_to(layer: Node) -> list[Node]:
    before = [node for tensor in layer.inputs if (node := producer(tensor, _DQ)) is not None]
    return before + [node for node in layer.outputs[0].outputs if node.operator == _Q]


def _is_native(node: Node) -> bool:
    levels = node.outputs[0] if node.op == _Q else node.inputs[0]
    scale, zero = constant(node.inputs[1]), constant(node.input(2))
    if node.domain or levels.dtype is None or levels.dtype.name not in ("int8", "int4") or scale is None:
        return False
    symmetric = node.input(2) is None or (zero is not None and not zero.astype(np.float32).any())
    return symmetric and bool((scale.astype(np.float32) > 0).all())


def _level_type(node: Node, op: Emitter) -> np.dtype:
    if node.op == _DQ or node.input(2) is not None:
        return op.dtype(node.inputs[0 if node.op == _DQ else 2])
    declared = type_attribute(node, "output_dtype")
    return np.dtype(np.uint8) if declared is None else declared


def as_arithmetic(node: Node, op: Emitter) -> Replacement:
    x, levels = node.inputs[0], _level_type(node, op)
    if "float" in levels.name and (node.op == _Q or constant(x) is None):
        raise Decline(f"float32 arithmetic cannot round to {levels}")
    axis, block = node.attrs.get("axis", 1), node.attrs.get("block_size", 0)
    scale, zero = (along(op, node.input(index), x, axis, block) for index in (1, 2))
    if node.op == _Q:
        return quantise(op, x, scale, zero, levels)
    declared = type_attribute(node, "output_dtype")
    y, dtype = dequantise(op, x, scale, zero), op.dtype(node.inputs[1]) if declared is None else declared
    return op.cast(y, dtype) if constant(y) is None else op.const(y.values, dtype)
