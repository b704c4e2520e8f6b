"""Computing on images and sequences as matrices, with one row for each pixel or token.

TensorRT copies an image that comes with its channels last before a convolution reads it, and again to give its result
in that form. A matrix product reads and writes it in place. Beside an engine's ends, only a product with two axes takes
in the bias, activation and residual after it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxtrt import surgery
from onnxtrt.core.network import Network, Shape
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor, constant, producer, static_shape
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import ELEMENTWISE
from onnxtrt.surgery.speed.patterns import TO_FIRST, TO_LAST, Convolution, Linear, along, permutation
from onnxtrt.surgery.structure.cleanup import remove_identities


def on_rows(network: Network) -> Network:
    """Follows each matrix that is viewed as an image or a sequence, for as long as its rows are treated one by one."""
    return surgery.operate(network, [_pointwise, _row_by_row, remove_identities]).network


@rewrite(kind=Kind.FOR_SPEED, accuracy="rounding")
def _pointwise(node: Node, op: Emitter) -> Replacement:
    if node.operator in ELEMENTWISE:
        return _elementwise(node, op)
    if node.operator == "Reshape" and producer(node.inputs[0], "Reshape") and (shape := static_shape(node.outputs[0])):
        return _viewed(op, node.inputs[0], shape) if all(shape) else None
    if not node.inputs or (image := _channels_last(node.inputs[0])) is None:
        return None
    batch, height, width, channels = image.shape
    if node.operator == "Transpose" and tuple(permutation(node)) == TO_LAST:
        return _viewed(op, image, image.shape)
    if _is_global_mean(node):
        means = op.ReduceMean(_viewed(op, image, (batch, height * width, channels)), [1], keepdims=0)
        return _as_image(op, means, (batch, 1, 1, channels))
    conv = Convolution.making(node.outputs[0])
    if conv is None or conv.kernel != (1, 1) or conv.group != 1 or any(conv.pads):
        return None
    if max(conv.strides) > 1:
        image = op.Slice(image, [0, 0], [height, width], [1, 2], list(conv.strides))
        height, width = math.ceil(height / conv.strides[0]), math.ceil(width / conv.strides[1])
    rows = _viewed(op, image, (batch * height * width, channels))
    product = Linear(rows, conv.weight[:, :, 0, 0].T, conv.bias).emit(op)
    return _as_image(op, product, (batch, height, width, len(conv.weight)))


@rewrite("Cast", "LayerNormalization", "MatMul", "ReduceMean", *ELEMENTWISE, kind=Kind.FOR_SPEED)
def _row_by_row(node: Node, op: Emitter) -> Replacement:
    """For the layers that a model itself applies along the last axis, as transformers and ConvNeXt do."""
    data = [x for x in node.inputs if x.name and constant(x) is None]
    shape, weights = static_shape(node.outputs[0]), [x for x in map(constant, node.inputs) if x is not None]
    if not data or shape is None or len(shape) < 3 or not all(shape) or len(node.outputs) != 1:
        return None
    if not all((static_shape(x) or ())[:-1] == shape[:-1] and _is_view_of_rows(x) for x in data):
        return None
    if node.op == "MatMul":
        is_by_row = data[0] is node.inputs[0] and [x.ndim for x in weights] == [2]
    elif node.op == "ReduceMean":
        is_by_row = [x.tolist() for x in weights] in ([[-1]], [[len(data[0].shape) - 1]])
    else:
        is_by_row = all(x.ndim <= 1 for x in weights) and node.attrs.get("axis", -1) == -1
    if not is_by_row:
        return None
    count, names = math.prod(shape[:-1]), {x.name for x in data}
    operands = [_viewed(op, x, (count, x.shape[-1])) if x.name in names else x for x in node.inputs]
    rows = op.ReduceMean(operands[0], [-1]) if node.op == "ReduceMean" else op.node(node.op, *operands, **node.attrs)
    rows.shape = [count, shape[-1]]
    return op.Reshape(rows, list(shape))


def _is_view_of_rows(tensor: Tensor) -> bool:
    view = producer(tensor, "Reshape")
    return view is not None and static_shape(view.inputs[0]) == (math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _elementwise(node: Node, op: Emitter) -> Replacement:
    """Each operand is such an image, one pixel for each item of the batch, or a constant by channel."""
    images = {x.name: image for x in node.inputs if (image := _channels_last(x)) is not None}
    if not images:
        return None
    shapes = {tuple(image.shape) for image in images.values()}
    batch, height, width, channels = shape = max(shapes, key=math.prod)
    if not shapes <= {shape, (batch, 1, 1, channels)}:
        return None
    leading = (batch * height * width,) if len(shapes) == 1 else (batch, -1)
    operands: list[Tensor | np.ndarray] = []
    for x in node.inputs:
        if x.name in images:
            operands.append(_viewed(op, images[x.name], (*leading, channels)))
        elif not x.name or ((values := constant(x)) is not None and not values.ndim):
            operands.append(x)
        elif values is not None and values.ndim <= 4 and (vector := along(values, -3, channels)) is not None:
            operands.append(np.array(vector))
        else:
            return None
    result = op.node(node.op, *operands, **node.attrs)
    return _as_image(op, result if len(shapes) == 1 else op.Reshape(result, [-1, channels]), shape)


def _is_global_mean(node: Node) -> bool:
    if node.operator != "ReduceMean":
        return node.operator == "GlobalAveragePool"
    axes = constant(node.input(1))
    return axes is not None and node.attrs.get("keepdims", 1) == 1 and sorted(axes % 4) == [2, 3]


def _channels_last(tensor: Tensor) -> Tensor | None:
    """What this image is a transposition of."""
    turn = producer(tensor, "Transpose")
    is_image = turn is not None and tuple(permutation(turn)) == TO_FIRST and all(static_shape(turn.inputs[0]) or [0])
    return turn.inputs[0] if turn is not None and is_image else None


def _viewed(op: Emitter, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """With no Reshape between two nodes that have the same shape, which would keep TensorRT from fusing them."""
    while (reshape := producer(tensor, "Reshape")) is not None:
        tensor = reshape.inputs[0]
    return tensor if static_shape(tensor) == tuple(shape) else op.Reshape(tensor, list(shape))


def _as_image(op: Emitter, rows: Tensor, shape: Shape) -> Tensor:
    rows.shape = [math.prod(shape[:3]), shape[3]]
    image = op.Reshape(rows, list(shape))
    image.shape = list(shape)
    return op.Transpose(image, perm=list(TO_FIRST))
