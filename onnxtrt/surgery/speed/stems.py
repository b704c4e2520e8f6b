"""The first convolution of a network, whose few input channels leave the tensor cores mostly idle."""

import math

import numpy as np

from onnxtrt.ir.emit import Emitter, Size
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.speed.patterns import ALIGNMENT, FEW_CHANNELS, Convolution, Linear, large_convolution

_SMALLEST_PATCH = 4


def _strided_stem(node: Node) -> Convolution | None:
    conv = large_convolution(node)
    if conv is None or conv.weight.shape[1] > FEW_CHANNELS or not 1 < conv.strides[0] == conv.strides[1]:
        return None
    return conv if conv.strides[0] <= min(conv.kernel) else None


def _cropped(x: Tensor, size: list[Size], op: Emitter) -> Tensor:
    known = all(isinstance(extent, int) for extent in size)
    return x if known and size == list(x.shape[2:]) else op.Slice(x, [0, 0], size, [2, 3])


@rewrite("Conv", kind=Kind.FOR_SPEED, accuracy="rounding")
def embed_patches_by_product(node: Node, op: Emitter) -> Replacement:
    """Turns a convolution that cuts an image of few channels into patches into a reshape and one matrix product."""
    conv = _strided_stem(node)
    if conv is None or conv.kernel != conv.strides or any(conv.pads) or conv.strides[0] < _SMALLEST_PATCH:
        return None
    filters, channels, patch, _ = conv.weight.shape
    rows, columns = (op.size("Div", op.dim(conv.x, axis), patch) for axis in (2, 3))
    image = _cropped(conv.x, [op.size("Mul", count, patch) for count in (rows, columns)], op)
    cut = op.Transpose(op.Reshape(image, [0, channels, rows, patch, columns, patch]), perm=[0, 2, 4, 1, 3, 5])
    weight = conv.weight.reshape(filters, -1).T
    patches = op.Reshape(cut, [0, 0, 0, len(weight)])
    if more := -len(weight) % ALIGNMENT:
        patches, weight = op.Pad(patches, [*[0] * 7, more]), np.pad(weight, [(0, more), (0, 0)])
    return op.Transpose(Linear(patches, weight, conv.bias).emit(op), perm=[0, 3, 1, 2])


@rewrite("Conv", kind=Kind.FOR_SPEED, accuracy="rounding")
def pack_strided_stem(node: Node, op: Emitter) -> Replacement:
    """Turns a strided convolution over few channels into SpaceToDepth and an unstrided one over more."""
    if (conv := _strided_stem(node)) is None:
        return None
    block, (filters, channels, *_) = conv.strides[0], conv.weight.shape
    more = -channels % (ALIGNMENT // math.gcd(ALIGNMENT, block**2))
    taps = [-extent % block for extent in conv.kernel]
    weight = np.pad(conv.weight, [(0, 0), (0, more), (0, taps[0]), (0, taps[1])])
    kernel = [extent // block for extent in weight.shape[2:]]
    # SpaceToDepth orders a block's values by row, then column, then channel.
    weight = weight.reshape(filters, -1, kernel[0], block, kernel[1], block).transpose(0, 3, 5, 1, 2, 4)
    top, left, bottom, right = conv.pads
    padded = op.Pad(conv.x, [0, 0, top, left, 0, more, bottom + taps[0], right + taps[1]])
    whole = [op.size("Mul", op.size("Div", op.dim(padded, axis), block), block) for axis in (2, 3)]
    blocks = op.SpaceToDepth(_cropped(padded, whole, op), blocksize=block)
    return Convolution(blocks, weight.reshape(filters, -1, *kernel), conv.bias).emit(op)
