"""Work that neighbouring weights can do for nothing, or that has no effect."""

import dataclasses

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Constant, Node, Tensor, producer
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.speed.patterns import (
    Convolution,
    Linear,
    along,
    image_padding,
    permutation,
    sole_reader,
    with_constant,
)

_AFFINE = ("Mul", "Div", "Add", "Sub")
_USUAL_WEIGHTS = (1e-3, 1e3)  # folding must not push weights out of float16's comfortable range


def _affine(node: Node | None, axis: int, size: int) -> tuple[Tensor, np.ndarray, np.ndarray] | None:
    """`x`, and the vectors for which the node computes `x * scale + shift` along an axis of `size`."""
    if node is None or (found := with_constant(node)) is None or found[1].dtype != np.float32:
        return None
    x, values = found[0], along(found[1], axis, size)
    if (
        values is None
        or x.shape[axis] != size
        or not np.isfinite(values).all()
        or (node.op == "Div" and not values.all())
    ):
        return None
    if node.op in ("Mul", "Div"):
        return x, values if node.op == "Mul" else 1 / values, np.zeros_like(values)
    return x, np.ones_like(values), values if node.op == "Add" else -values


def _is_usual(weight: np.ndarray) -> bool:
    return bool(_USUAL_WEIGHTS[0] < max(weight.max(initial=0), -weight.min(initial=0)) < _USUAL_WEIGHTS[1])


def _plus(bias: np.ndarray | None, shift: np.ndarray) -> np.ndarray | None:
    return bias if not shift.any() else shift if bias is None else bias + shift


@rewrite(*_AFFINE, kind=Kind.FOR_SPEED, accuracy="rounding")
def fold_output_scale(node: Node, op: Emitter) -> Replacement:
    """Folds a scale or shift by channel, such as a layer scale, into the convolution or linear layer before it."""
    if (found := with_constant(node)) is None or sole_reader(source := found[0]) is not node:
        return None
    if (transpose := producer(source, "Transpose")) is not None and sole_reader(transpose.inputs[0]) is transpose:
        source = transpose.inputs[0]
    layer = Convolution.making(source) or Linear.making(source)
    if layer is None or (isinstance(layer, Linear) and layer.bias is None and node.op in ("Add", "Sub")):
        return None
    rank = len(found[0].shape)
    axis, channels = (1, len(layer.weight)) if isinstance(layer, Convolution) else (rank - 1, layer.weight.shape[1])
    order = permutation(transpose) if transpose is not None else list(range(rank))
    if (affine := _affine(node, order.index(axis) - rank, channels)) is None:
        return None
    _, scale, shift = affine
    weight = layer.weight * (scale[:, None, None, None] if isinstance(layer, Convolution) else scale)
    if not _is_usual(weight):
        return None
    bias = _plus(None if layer.bias is None else layer.bias * scale, shift)
    result = dataclasses.replace(layer, weight=weight, bias=bias).emit(op)
    return result if transpose is None else op.Transpose(result, perm=order)


@rewrite("Conv", "MatMul", "Gemm", "Add", kind=Kind.FOR_SPEED, accuracy="rounding")
def fold_input_scale(node: Node, op: Emitter) -> Replacement:
    """Folds a scale by channel, such as input scaling or an RMS norm's weights, into the layers that read it.

    A shift is left: folded, it would make the layer cancel large terms, which half precision does badly.
    """
    layer = Convolution.making(node.outputs[0]) or Linear.ending(node)
    if layer is None or (scaling := producer(layer.x, "Mul", "Div")) is None or getattr(layer, "group", 1) != 1:
        return None
    if not all(
        user.operator in ("Conv", "MatMul", "Gemm") and isinstance(user.inputs[1], Constant) for user in layer.x.outputs
    ):
        return None
    axis, channels = (-3, layer.weight.shape[1]) if isinstance(layer, Convolution) else (-1, len(layer.weight))
    if (affine := _affine(scaling, axis, channels)) is None:
        return None
    weight = layer.weight * (affine[1][:, None, None] if isinstance(layer, Convolution) else affine[1][:, None])
    return dataclasses.replace(layer, x=affine[0], weight=weight).emit(op) if _is_usual(weight) else None


@rewrite("Conv", kind=Kind.FOR_SPEED)
def fold_padding(node: Node, op: Emitter) -> Replacement:
    """Folds a Pad with zeros into the convolution after it."""
    conv = Convolution.making(node.outputs[0])
    if conv is None or (padding := image_padding(conv.x)) is None or padding[1] != "zeros":
        return None
    pads = tuple(own + more for own, more in zip(conv.pads, padding[2], strict=True))
    if any(amount >= extent for amount, extent in zip(pads, conv.kernel * 2, strict=True)):
        return None  # windows of nothing but padding are a rare path in TensorRT's kernels
    return dataclasses.replace(conv, x=padding[0], pads=pads).emit(op)


@rewrite("InstanceNormalization", kind=Kind.FOR_SPEED, accuracy="rounding")
def drop_bias_before_norm(node: Node, op: Emitter) -> Replacement:
    """Drops the bias of a convolution that only an instance norm reads, because the norm subtracts it again."""
    conv = producer(node.inputs[0], "Conv", "ConvTranspose")
    if conv is None or conv.input(2) is None or sole_reader(node.inputs[0]) is not node:
        return None
    return op.InstanceNormalization(op.node(conv.op, *conv.inputs[:2], **conv.attrs), *node.inputs[1:], **node.attrs)
