"""Pad and SpaceToDepth in the forms that TensorRT builds with another meaning."""

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, constant
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import reshape


@rewrite("Pad", kind=Kind.ALWAYS)
def crop_before_padding(node: Node, op: Emitter) -> Replacement:
    """Split a wrapping Pad that also crops in two, because TensorRT would wrap around to the part that is cut off.

    Pad<mode="wrap">(x, [-1, 2])  ->  Pad<mode="wrap">(Pad(x, [-1, 0]), [0, 2])
    The fault is known from the source of NVIDIA's ONNX parser, and was not seen in an engine.
    """
    pads, axes = constant(node.input(1)), node.input(3)
    if node.attrs.get("mode") != "wrap" or pads is None or not ((pads < 0).any() and (pads > 0).any()):
        return None
    return op.Pad(op.Pad(node.inputs[0], np.minimum(pads, 0), None, axes), np.maximum(pads, 0), None, axes, mode="wrap")


@rewrite("SpaceToDepth", kind=Kind.ALWAYS)
def expand_channel_first_space_to_depth(node: Node, op: Emitter) -> Replacement:
    """Write SpaceToDepth with `mode="CRD"` as Reshape and Transpose, because TensorRT ignores the mode.

    The fault is known from the source of NVIDIA's ONNX parser, and was not seen in an engine.
    """
    if node.attrs.get("mode") != "CRD":
        return None
    block, (batch, channels, *sizes) = node.attrs["blocksize"], op.dims(node.inputs[0])
    height, width = (op.size("Div", size, block) for size in sizes)
    blocks = reshape(op, node.inputs[0], [batch, channels, height, block, width, block])
    deep = [batch, op.size("Mul", channels, block * block), height, width]
    return reshape(op, op.Transpose(blocks, perm=[0, 1, 3, 5, 2, 4]), deep)
