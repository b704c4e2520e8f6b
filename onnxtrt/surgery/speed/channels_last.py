"""Small networks applied to each pixel, as in ConvNeXt.

TensorRT runs the activation in the product's kernel for a convolution or a product of matrices, but not of images.
"""

import dataclasses

from onnxtrt.surgery.emit import Emitter
from onnxtrt.surgery.ir import Node, Tensor, producer
from onnxtrt.surgery.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.speed.patterns import ACTIVATIONS, Convolution, Linear, permutation, sole_reader

_CHANNELS_FIRST, _CHANNELS_LAST = [0, 3, 1, 2], [0, 2, 3, 1]


def _chain(result: Tensor) -> tuple[Tensor, list[Linear | Node]]:
    """The linear layers and activations that lead to `result` and nowhere else, and what enters the first layer."""
    steps: list[Linear | Node] = []
    x = start = result
    length = 0
    while (x is result or sole_reader(x)) and (step := Linear.making(x) or producer(x, *ACTIVATIONS)) is not None:
        steps.append(step)
        x = step.x if isinstance(step, Linear) else step.inputs[0]
        if isinstance(step, Linear):
            start, length = x, len(steps)
    return start, steps[:length][::-1]


@rewrite("Transpose", kind=Kind.FOR_SPEED, accuracy="rounding")
def use_pointwise_convolutions(node: Node, op: Emitter) -> Replacement:
    """Turns linear layers between transpositions to channels-last and back into 1x1 convolutions."""
    if permutation(node) != _CHANNELS_FIRST or sole_reader(node.inputs[0]) is not node:
        return None
    x, steps = _chain(node.inputs[0])
    norm = producer(x, "LayerNormalization")
    before = producer(x if norm is None else norm.inputs[0], "Transpose")
    if not steps or before is None or permutation(before) != _CHANNELS_LAST:
        return None
    x = before.inputs[0] if norm is None else op.Transpose(x, perm=_CHANNELS_FIRST)
    for step in steps:
        if isinstance(step, Linear):
            x = Convolution(x, step.weight.T[:, :, None, None], step.bias).emit(op)
        else:
            x = op.node(step.op, x, **step.attrs)
    return x


@rewrite("MatMul", "Add", kind=Kind.FOR_SPEED)
def flatten_pixels(node: Node, op: Emitter) -> Replacement:
    """Runs linear layers with an activation between them on a matrix of pixels, so that the activation is fused."""
    result = node.outputs[0]
    if len(result.shape or ()) < 4 or (last := Linear.ending(node)) is None:
        return None
    image, steps = _chain(result)
    if not isinstance(first := steps[0], Linear) or all(isinstance(step, Linear) for step in steps):
        return None
    x = op.Reshape(image, [-1, len(first.weight)])
    for step in steps:
        x = dataclasses.replace(step, x=x).emit(op) if isinstance(step, Linear) else op.node(step.op, x, **step.attrs)
    return op.Reshape(x, [*op.dims(image)[:-1], last.weight.shape[1]], allowzero=1)
