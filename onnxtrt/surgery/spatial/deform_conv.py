"""DeformConv, which TensorRT-RTX lacks."""

import math

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import clamp, iota, place, reshape, select, within
from onnxtrt.surgery.spatial.interpolation import Tap, interpolate, neighbours
from onnxtrt.surgery.spatial.windows import windows_of


@rewrite("DeformConv", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_deform_conv(node: Node, op: Emitter) -> Replacement:
    """Write DeformConv as bilinear Gathers of every tap, followed by a MatMul with the weights."""
    x, weights, offsets = node.inputs[:3]
    filters, depth, *kernel = op.fixed_shape(weights, "weights")
    batch, groups, area = op.dim(x, 0), node.attrs.get("group", 1), math.prod(kernel)
    outputs = op.dims(offsets)[2:]
    columns = op.Transpose(
        _sample(node, op, groups * depth, kernel), perm=[0, len(kernel) + 2, *range(1, len(kernel) + 2)]
    )
    columns = reshape(op, columns, [batch, groups, depth * area, op.size("Mul", *outputs)])
    y = op.MatMul(reshape(op, weights, [groups, filters // groups, depth * area]), columns)
    y = reshape(op, y, [batch, filters, *outputs])
    return y if node.input(3) is None else op.Add(y, place(op, node.inputs[3], 1, op.rank(weights)))


def _sample(node: Node, op: Emitter, channels: int, kernel: list[int]) -> Tensor:
    """The values under every tap, as [batch * offset groups, taps, *outputs, channels of a group]."""
    x, _, offsets = node.inputs[:3]
    groups, rank, area = node.attrs.get("offset_group", 1), len(kernel), math.prod(kernel)
    images, sizes, outputs = op.size("Mul", op.dim(x, 0), groups), op.dims(x)[2:], op.dims(offsets)[2:]
    shifts = reshape(op, op.cast(offsets, np.float32), [images, area, rank, *outputs])
    grid = np.indices(kernel).reshape(rank, 1, area, *[1] * rank)
    taps = []
    for axis, window in enumerate(windows_of(node, op, sizes, kernel)):
        starts = op.Sub(op.Mul(iota(op, outputs[axis], 2 + axis, 2 + rank), window.stride), window.before)
        regular = op.Add(starts, (grid[axis] * window.dilation).astype(np.int64))
        pairs = [(op.Add(regular, step), weight) for step, weight in neighbours(op, select(op, shifts, 2, axis))]
        taps.append([Tap(clamp(op, at, window.size), weight, within(op, at, window.size)) for at, weight in pairs])
    planes = reshape(op, x, [images, channels // groups, *sizes])
    values = interpolate(op, planes, iota(op, images, 0, 2 + rank), taps)
    return values if node.input(4) is None else op.Mul(values, reshape(op, node.inputs[4], [images, area, *outputs, 1]))
