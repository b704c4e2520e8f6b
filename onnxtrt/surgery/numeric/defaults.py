"""Plain operators that TensorRT's parser builds with another meaning than ONNX gives them."""

import functools

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, constant
from onnxtrt.ir.passes import Kind, Replacement, rewrite


@rewrite("Trilu", kind=Kind.ALWAYS)
def spell_out_upper_triangle(node: Node, op: Emitter) -> Replacement:
    """Give Trilu its default `upper=1`, without which TensorRT keeps the lower triangle.

    Trilu(x)  ->  Trilu<upper=1>(x)
    """
    return None if "upper" in node.attrs else op.Trilu(*node.inputs, upper=1)


@rewrite("Clip", kind=Kind.ALWAYS)
def repair_crossed_clip(node: Node, op: Emitter) -> Replacement:
    """Write a Clip whose minimum is above its maximum as Max and Min, so that the maximum wins.

    Clip(x, 2, 1)  ->  Min(Max(x, 2), 1)

    TensorRT's activation layer, which it uses for constant bounds, gets this case wrong.
    """
    low, high = constant(node.input(1)), constant(node.input(2))
    if low is None or high is None or not (low > high).any():
        return None
    return op.Min(op.Max(node.inputs[0], low.reshape(())), high.reshape(()))


@rewrite("Mean", kind=Kind.ALWAYS, accuracy="rounding")
def expand_mean(node: Node, op: Emitter) -> Replacement:
    """Write Mean as a sum and a division, because TensorRT misreads its own divisor in fp16 and bf16.

    Mean(a, b)  ->  (a + b) / 2

    The parser stores a float32 in a 16-bit constant. This applies to float32 too, which may be narrowed later.
    The fault is known from the source of NVIDIA's ONNX parser, and was not seen in an engine.
    """
    return op.Div(functools.reduce(op.Add, node.inputs), len(node.inputs))
