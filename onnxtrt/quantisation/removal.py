"""Taking the quantisation out of a graph, to learn how fast its layers are without it."""

from __future__ import annotations

from onnxtrt.core.network import Network
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, constant, producer
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery import operate
from onnxtrt.surgery.quantised.qdq import as_arithmetic


def without_quantisers(network: Network) -> Network:
    """For timing only: activations are no longer rounded or clipped, so the results differ."""
    return operate(network, [_skip_pair, _skip_rounding]).network


@rewrite("DequantizeLinear", kind=Kind.ALWAYS)
def _skip_pair(node: Node, op: Emitter) -> Replacement:
    if (quantiser := producer(node.inputs[0], "QuantizeLinear")) is not None:
        return op.cast(quantiser.inputs[0], op.dtype(node.inputs[1]))
    return None if constant(node.inputs[0]) is None else as_arithmetic(node, op)


@rewrite("Clip", kind=Kind.ALWAYS)
def _skip_rounding(node: Node, op: Emitter) -> Replacement:
    """A quantiser that surgery has written as arithmetic."""
    shift = producer(node.inputs[0], "Add")
    rounding = producer((shift or node).inputs[0], "Round")
    return None if rounding is None else rounding.inputs[0]
