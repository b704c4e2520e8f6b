"""QuantizeLinear and DequantizeLinear (Q and DQ) in the forms that TensorRT does not take, as arithmetic."""

from __future__ import annotations

import numpy as np

from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Node, Tensor, constant, producer, type_attribute
from onnxtrt.ir.passes import Context, Kind, Replacement, graph_pass, rewrite
from onnxtrt.surgery.contrib.fused import fused, microsoft
from onnxtrt.surgery.quantised.levels import along, as_float, dequantise, quantise, quantise_dynamically, round_to_fp8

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
        native = all(reader.op == _DQ and is_native(reader) for reader in node.outputs[0].outputs)
    else:
        native = producer(node.inputs[0]) is None or producer(node.inputs[0], _Q) is not None
    if not node.domain and "float" in _level_type(node, op).name:
        return None
    return None if native and is_native(node) else as_arithmetic(node, op)


@graph_pass(_Q, _DQ, kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_rejected_qdq(context: Context) -> int:
    """Writes a Q or DQ that this TensorRT refuses as float arithmetic.

    A card without fp8 refuses every node of that type, and finding each would take many builds, so one stands for all.
    """
    nodes = context.find(_Q, _DQ)
    chosen = {node for node in nodes if node.name in context.rejected}
    if not chosen.isdisjoint(in_fp8 := [node for node in nodes if _has_fp8_levels(node)]):
        chosen.update(in_fp8)
    return context.apply_rule(as_arithmetic, chosen.__contains__)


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
            node.name = context.graph.names.fresh(f"{node.name}~float")  # the builder has not seen it in this form
    return context.apply_rule(as_arithmetic, chosen.__contains__)


@rewrite("DynamicQuantizeLinear", kind=Kind.ALWAYS, accuracy="rounding")
def expand_dynamic_quantise(node: Node, op: Emitter) -> Replacement:
    """Writes DynamicQuantizeLinear as reductions and float arithmetic, since TensorRT has no uint8 quantisation."""
    return quantise_dynamically(op, node.inputs[0])


def _next_to(layer: Node) -> list[Node]:
    before = [node for tensor in layer.inputs if (node := producer(tensor, _DQ)) is not None]
    return before + [node for node in layer.outputs[0].outputs if node.operator == _Q]


def is_native(node: Node) -> bool:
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


def _has_fp8_levels(node: Node) -> bool:
    dtype = (node.outputs if node.op == _Q else node.inputs)[0].dtype
    return dtype is not None and dtype.name == "float8_e4m3fn"


def _fp8_pair(quantiser: Node, dequantiser: Node, op: Emitter) -> Tensor:
    """The two go together, since the levels between them cannot be cast to their type."""
    if not quantiser.attrs.get("saturate", 1):
        raise Decline("it turns large values into NaN")
    x = quantiser.inputs[0]
    before, after = (
        as_float(op, along(op, node.inputs[1], x, node.attrs.get("axis", 1), node.attrs.get("block_size", 0)))
        for node in (quantiser, dequantiser)
    )
    y = op.Mul(round_to_fp8(op, op.Div(as_float(op, x), before)), after)
    return op.cast(y, op.dtype(dequantiser.outputs[0]))


def as_arithmetic(node: Node, op: Emitter) -> Replacement:
    x, levels = node.inputs[0], _level_type(node, op)
    if node.op == _DQ and _has_fp8_levels(node) and (quantiser := producer(x, _Q)) is not None:
        return _fp8_pair(quantiser, node, op)
    if "float" in levels.name and (node.op == _Q or constant(x) is None):
        raise Decline(f"float32 arithmetic cannot round to {levels}")
    axis, block = node.attrs.get("axis", 1), node.attrs.get("block_size", 0)
    scale, zero = (along(op, node.input(index), x, axis, block) for index in (1, 2))
    if node.op == _Q:
        return quantise(op, x, scale, zero, levels)
    declared = type_attribute(node, "output_dtype")
    y, dtype = dequantise(op, x, scale, zero), op.dtype(node.inputs[1]) if declared is None else declared
    return op.cast(y, dtype) if constant(y) is None else op.const(y.values, dtype)
