"""Convolutions with too few channels for the tensor cores, which trade pixels for channels.

A block of pixels and its channels are ordered as ONNX's SpaceToDepth and DepthToSpace have them: row, column, channel.
"""

import dataclasses
import itertools
import math

import numpy as np

from onnxtrt.surgery.emit import Emitter
from onnxtrt.surgery.ir import Node, Tensor, constant, producer
from onnxtrt.surgery.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.speed.patterns import Convolution, Linear, image_padding, image_size, sole_reader

_FEW = 4  # channels
_ALIGNMENT = 8
_LARGE_KERNEL = 5
_SMALLEST_IMAGE = 64 * 64  # pixels; below this an added kernel launch costs more than any of these saves


def _plain(node: Node) -> Convolution | None:
    """An ungrouped convolution over a large enough image of known size, with one stride for both axes."""
    conv = Convolution.making(node.outputs[0])
    if conv is None or conv.group != 1 or len(set(conv.strides)) != 1 or image_size(node.outputs[0]) is None:
        return None
    return conv if math.prod(image_size(conv.x) or (0,)) >= _SMALLEST_IMAGE else None


@rewrite("Conv", kind=Kind.FOR_SPEED, accuracy="rounding")
def embed_patches_by_product(node: Node, op: Emitter) -> Replacement:
    """Turns a convolution that cuts an image of few channels into patches into a reshape and one matrix product."""
    conv = _plain(node)
    if conv is None or conv.weight.shape[1] > _FEW or conv.kernel != conv.strides or any(conv.pads):
        return None
    (filters, channels, patch, _), (height, width) = conv.weight.shape, conv.x.shape[2:]
    if patch < 4 or height % patch or width % patch or (depth := channels * patch**2) % _ALIGNMENT:
        return None
    rows, columns = height // patch, width // patch
    cut = op.Transpose(op.Reshape(conv.x, [0, channels, rows, patch, columns, patch]), perm=[0, 2, 4, 1, 3, 5])
    layer = Linear(op.Reshape(cut, [0, rows, columns, depth]), conv.weight.reshape(filters, depth).T, conv.bias)
    return op.Transpose(layer.emit(op), perm=[0, 3, 1, 2])


@rewrite("Conv", kind=Kind.FOR_SPEED, accuracy="rounding")
def pack_strided_stem(node: Node, op: Emitter) -> Replacement:
    """Turns a strided convolution over few channels into SpaceToDepth and an unstrided one over more."""
    conv = _plain(node)
    if conv is None or conv.weight.shape[1] > _FEW or not 1 < conv.strides[0] < min(conv.kernel):
        return None
    return _packed_input(conv, node.outputs[0].shape[2:], op) if min(conv.kernel) >= _LARGE_KERNEL else None


@rewrite("Conv", kind=Kind.FOR_SPEED, accuracy="rounding")
def pack_unstrided_stem(node: Node, op: Emitter) -> Replacement:
    """Runs a large unstrided kernel over few channels on blocks of 2x2 pixels."""
    conv = _plain(node)
    if conv is None or conv.weight.shape[1] > _FEW or not _may_block(conv, node, 2):
        return None
    size = [extent // 2 for extent in node.outputs[0].shape[2:]]
    return op.DepthToSpace(_packed_input(_blocked(conv, 2), size, op), blocksize=2)


@rewrite("Conv", kind=Kind.FOR_SPEED, accuracy="rounding")
def pack_narrow_head(node: Node, op: Emitter) -> Replacement:
    """Has a large kernel with few output channels make a block of pixels at a time, followed by DepthToSpace."""
    conv = _plain(node)
    if conv is None or not len(conv.weight) <= _FEW < conv.weight.shape[1]:
        return None
    block = next((block for block in (4, 2) if _may_block(conv, node, block)), None)
    return None if block is None else op.DepthToSpace(_blocked(conv, block).emit(op), blocksize=block)


def _may_block(conv: Convolution, node: Node, block: int) -> bool:
    divisible = not any(extent % block for extent in node.outputs[0].shape[2:])
    return divisible and conv.strides == (1, 1) and min(conv.kernel) >= _LARGE_KERNEL


def _blocked(conv: Convolution, block: int) -> Convolution:
    """The strided convolution whose channels are a block of the unstrided one's pixels."""
    shifted = [
        np.pad(conv.weight, [(0, 0), (0, 0), (row, block - 1 - row), (column, block - 1 - column)])
        for row, column in itertools.product(range(block), repeat=2)
    ]
    bias = None if conv.bias is None else np.tile(conv.bias, block**2)
    return Convolution(conv.x, np.concatenate(shifted), bias, (block, block), conv.pads)


def _packed_input(conv: Convolution, size: list[int], op: Emitter) -> Tensor:
    """The same result, of `size`, from an unstrided convolution over blocks of the input."""
    block, (filters, channels, *_) = conv.strides[0], conv.weight.shape
    # Zero taps in front make the padding a whole number of blocks, which the new convolution can add itself.
    front = [-amount % block for amount in conv.pads[:2]]
    taps = [(lead, -(lead + extent) % block) for lead, extent in zip(front, conv.kernel, strict=True)]
    weight = np.pad(conv.weight, [(0, 0), (0, 0), *taps])
    kernel = [extent // block for extent in weight.shape[2:]]
    weight = weight.reshape(filters, channels, kernel[0], block, kernel[1], block).transpose(0, 3, 5, 1, 2, 4)
    more = -channels % (_ALIGNMENT // math.gcd(_ALIGNMENT, block**2))
    weight = np.pad(weight, [(0, 0)] * 3 + [(0, more)] + [(0, 0)] * 2).reshape(filters, -1, *kernel)
    before = [(amount + lead) // block for amount, lead in zip(conv.pads, front, strict=False)]
    needed = [count + extent - 1 - lead for count, extent, lead in zip(size, kernel, before, strict=True)]
    blocks = [min(count, -(-extent // block)) for count, extent in zip(needed, conv.x.shape[2:], strict=True)]
    edge = [count * block - extent for count, extent in zip(blocks, conv.x.shape[2:], strict=True)]
    x = conv.x if min(edge) >= 0 else op.Slice(conv.x, [0, 0], [count * block for count in blocks], [2, 3])
    if more or max(edge) > 0:
        x = op.Pad(x, [0, 0, 0, 0, 0, more, *(max(amount, 0) for amount in edge)])
    after = [count - present for count, present in zip(needed, blocks, strict=True)]
    return Convolution(op.SpaceToDepth(x, blocksize=block), weight, conv.bias, pads=(*before, *after)).emit(op)


@rewrite("Conv", kind=Kind.FOR_SPEED, accuracy="rounding")
def convolve_before_upsampling(node: Node, op: Emitter) -> Replacement:
    """Turns nearest upsampling and a convolution into a smaller kernel on the small image, and DepthToSpace.

    Taps that fall on copies of one pixel are added up, so 3x3 after doubling takes 4/9 of the arithmetic.
    """
    conv = Convolution.making(node.outputs[0])
    if conv is None or conv.group != 1 or conv.strides != (1, 1) or sole_reader(conv.x) is not node:
        return None
    large, mode, pads = (not any(conv.pads) and image_padding(conv.x)) or (conv.x, "zeros", conv.pads)
    if (scale := _upsampling(large)) is None or sole_reader(large) is None or len({*pads}) != 1:
        return None
    pad, extent = pads[0], 2 * pads[0] + 1
    # Less than a block from the border, a reflection shows copies of the border's pixel.
    if (
        conv.kernel != (extent, extent)
        or not pad
        or not (mode in ("zeros", "edge") or (mode == "reflect" and pad < scale))
    ):
        return None
    before, kernel = -(-pad // scale), (scale + extent - 2) // scale + 1
    start = scale * before - pad
    after = -(-start // scale) + kernel - 1 - before
    lands = (np.arange(scale)[:, None, None] + np.arange(extent)) // scale == np.arange(kernel)[:, None]
    weight = np.einsum("ayu,bxv,fcuv->abfcyx", lands, lands, conv.weight.astype(np.float32), optimize=True)
    weight = weight.reshape(-1, *weight.shape[3:]).astype(conv.weight.dtype)
    x, amounts = large.inputs[0].inputs[0], (before, before, after, after)
    if mode != "zeros":
        x, amounts = op.Pad(x, [0, 0, before, before, 0, 0, after, after], mode="edge"), (0, 0, 0, 0)
    bias = None if conv.bias is None else np.tile(conv.bias, scale**2)
    result = op.DepthToSpace(Convolution(x, weight, bias, pads=amounts).emit(op), blocksize=scale)
    return op.Slice(result, [start] * 2, [start - scale] * 2, [2, 3]) if start else result


def _upsampling(tensor: Tensor) -> int | None:
    """The factor, if the tensor is an image whose every pixel was repeated along both axes."""
    if (node := producer(tensor, "Resize")) is None or node.attrs.get("mode", "nearest") != "nearest":
        return None
    how = (
        node.attrs.get("coordinate_transformation_mode", "half_pixel"),
        node.attrs.get("nearest_mode", "round_prefer_floor"),
    )
    if how != ("asymmetric", "floor") and not (how[0] == "half_pixel" and how[1].startswith("round")):
        return None
    scales, small, large = constant(node.input(2)), node.inputs[0].shape, tensor.shape
    if scales is not None and scales.size == 4 and "axes" not in node.attrs:
        factors = scales.tolist()
    elif node.input(3) is not None and image_size(tensor) and image_size(node.inputs[0]) and None not in small:
        factors = [small[0] == large[0], small[1] == large[1], large[2] / small[2], large[3] / small[3]]
    else:
        return None
    return next((scale for scale in (2, 3, 4) if factors == [1, 1, scale, scale]), None)


@rewrite("Conv", kind=Kind.FOR_SPEED, accuracy="rounding")
def align_channels(node: Node, op: Emitter) -> Replacement:
    """Pads a convolution's channels with zeros to a multiple of 8, which the tensor cores' fastest kernels need."""
    if (conv := _plain(node)) is None or min(conv.weight.shape[:2]) <= _FEW:
        return None
    filters, channels = (-count % _ALIGNMENT for count in conv.weight.shape[:2])
    if not filters and not channels:
        return None
    result = dataclasses.replace(
        conv,
        x=op.Pad(conv.x, [0, 0, 0, 0, 0, channels, 0, 0]) if channels else conv.x,
        weight=np.pad(conv.weight, [(0, filters), (0, channels), (0, 0), (0, 0)]),
        bias=None if conv.bias is None else np.pad(conv.bias, (0, filters)),
    ).emit(op)
    return op.Slice(result, [0], [len(conv.weight)], [1]) if filters else result
