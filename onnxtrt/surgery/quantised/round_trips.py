"""Keeping quantised values in float from one expanded operator to the next."""

from __future__ import annotations

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor, constant, is_integer, producer
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.datatypes.arithmetic import is_clipped_to

_MOVING = ("Flatten", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_DEPTH = 8  # more than the nodes between a Round and a Cast in any expansion


@rewrite("Cast", kind=Kind.ALWAYS)
def skip_integer_round_trip(node: Node, op: Emitter) -> Replacement:
    """Drops a Cast to integers and back of floats that are whole numbers anyway.

    TensorRT fuses such Casts into a MatMul or Conv next to them, and the kernel can then fail to compile.
    """
    if node.outputs[0].dtype != np.float32 or not is_integer(x := node.inputs[0]):
        return None
    moves = []
    while (move := producer(x, *_MOVING)) is not None:
        moves.append(move)
        x = move.inputs[0]
    cast = producer(x, "Cast")
    if cast is None or (source := cast.inputs[0]).dtype != np.float32 or not _is_whole(source, _DEPTH):
        return None
    if x.dtype not in (np.int32, np.int64) and not is_clipped_to(source, x.dtype):  # a narrow type may wrap round
        return None
    for move in reversed(moves):
        source = op.node(move.op, source, *move.inputs[1:], **move.attrs)
    return source


def _is_whole(x: Tensor, depth: int) -> bool:
    if (values := constant(x)) is not None:
        return bool((values == np.trunc(values)).all())
    if (node := producer(x)) is None or depth == 0:
        return False
    if node.operator == "Cast":
        return is_integer(node.inputs[0])
    if node.operator in ("Add", "Sub", "Clip", "MatMul"):
        return all(_is_whole(other, depth - 1) for other in node.inputs if other.name)
    return node.operator == "Round" or (node.operator in (*_MOVING, "MaxPool") and _is_whole(node.inputs[0], depth - 1))
