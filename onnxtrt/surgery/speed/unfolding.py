"""Deep convolutions over so few pixels that their tiles leave most of a large GPU idle."""

import itertools
import math

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, static_shape
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.speed.patterns import Convolution

_MOST_PIXELS = 256  # of the result, over the whole batch
_LEAST_TERMS = 4096  # in each of its sums
_MOST_TAPS = 9


@rewrite("Conv", kind=Kind.FOR_SPEED, accuracy="rounding")
def unfold_small_image(node: Node, op: Emitter) -> Replacement:
    """Turns a deep convolution over few pixels into a 1x1 one over its windows, which are stacked as channels.

    TensorRT computes that as a matrix product, and only there does it split a long sum among several tiles.
    """
    conv, shape = Convolution.making(node.outputs[0]), static_shape(node.outputs[0])
    if conv is None or shape is None or conv.group != 1 or not 1 < math.prod(conv.kernel) <= _MOST_TAPS:
        return None
    batch, filters, *size = shape
    if not 0 < batch * math.prod(size) <= _MOST_PIXELS or math.prod(conv.weight.shape[1:]) < _LEAST_TERMS:
        return None
    top, left, bottom, right = conv.pads
    padded = op.Pad(conv.x, [0, 0, top, left, 0, 0, bottom, right]) if any(conv.pads) else conv.x
    height, width = ((count - 1) * stride + 1 for count, stride in zip(size, conv.strides, strict=True))
    taps = [
        op.Slice(padded, [row, column], [row + height, column + width], [2, 3], list(conv.strides))
        for row, column in itertools.product(*map(range, conv.kernel))
    ]
    weight = conv.weight.transpose(0, 2, 3, 1).reshape(filters, -1, 1, 1)
    return Convolution(op.Concat(*taps, axis=1), weight, conv.bias).emit(op)
