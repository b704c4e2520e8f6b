"""Convolutions that make a block of pixels at a time, as channels in DepthToSpace's order: row, column, channel."""

import itertools
import math

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.speed.patterns import (
    FEW_CHANNELS,
    Convolution,
    image_size,
    large_convolution,
    sole_reader,
    upsampling,
)

_LARGE_KERNEL = 5


@rewrite("Conv", kind=Kind.FOR_SPEED, accuracy="rounding")
def pack_narrow_head(node: Node, op: Emitter) -> Replacement:
    """Has a large kernel with few output channels make a block of pixels at a time, followed by DepthToSpace."""
    conv, size = large_convolution(node), image_size(node.outputs[0])
    if conv is None or size is None or conv.strides != (1, 1) or min(conv.kernel) < _LARGE_KERNEL:
        return None
    block = math.gcd(4, *size)
    if block == 1 or not len(conv.weight) <= FEW_CHANNELS < conv.weight.shape[1]:
        return None
    shifted = [
        np.pad(conv.weight, [(0, 0), (0, 0), (row, block - 1 - row), (column, block - 1 - column)])
        for row, column in itertools.product(range(block), repeat=2)
    ]
    bias = None if conv.bias is None else np.tile(conv.bias, block**2)
    blocks = Convolution(conv.x, np.concatenate(shifted), bias, (block, block), conv.pads)
    return op.DepthToSpace(blocks.emit(op), blocksize=block)


@rewrite("Conv", kind=Kind.FOR_SPEED, accuracy="rounding")
def convolve_before_upsampling(node: Node, op: Emitter) -> Replacement:
    """Turns nearest upsampling and a convolution into a smaller kernel on the small image, and DepthToSpace.

    Taps that fall on copies of one pixel are added up, so 3x3 after doubling takes 4/9 of the arithmetic.
    """
    conv = Convolution.making(node.outputs[0])
    if conv is None or conv.group != 1 or conv.strides != (1, 1) or sole_reader(conv.x) is not node:
        return None
    pad, extent = conv.pads[0], 2 * conv.pads[0] + 1
    if (scale := upsampling(conv.x)) is None or not pad or set(conv.pads) != {pad} or conv.kernel != (extent, extent):
        return None
    before, kernel = -(-pad // scale), (scale + extent - 2) // scale + 1
    start = scale * before - pad
    after = -(-start // scale) + kernel - 1 - before
    lands = (np.arange(scale)[:, None, None] + np.arange(extent)) // scale == np.arange(kernel)[:, None]
    sums = np.einsum("ayu,bxv->abuvyx", lands, lands).reshape(scale**2, extent**2, kernel**2).astype(np.float32)
    weight = conv.weight.astype(np.float32, copy=False).reshape(-1, extent**2) @ sums
    weight = weight.reshape(-1, conv.weight.shape[1], kernel, kernel).astype(conv.weight.dtype, copy=False)
    x, amounts = conv.x.inputs[0].inputs[0], (before, before, after, after)
    bias = None if conv.bias is None else np.tile(conv.bias, scale**2)
    result = op.DepthToSpace(Convolution(x, weight, bias, pads=amounts).emit(op), blocksize=scale)
    return op.Slice(result, [start] * 2, [start - scale] * 2, [2, 3]) if start else result
