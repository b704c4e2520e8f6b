"""MaxUnpool and Col2Im, which put windows back into an image. TensorRT has neither."""

import math

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import ceil_div, element, full, gather_taps, iota, reshape, within
from onnxtrt.surgery.spatial.windows import Window, windows_of


@rewrite("MaxUnpool", kind=Kind.WHEN_REJECTED)
def expand_max_unpool(node: Node, op: Emitter) -> Replacement:
    """Write MaxUnpool as a ScatterElements into flat zeros.

    MaxUnpool(x, indices)  ->  Reshape(ScatterElements(zeros, Flatten(indices), Flatten(x)))
    """
    x, indices = node.inputs[:2]
    dims = op.dims(x)
    if (wanted := node.input(2)) is not None:
        shape = [element(op, wanted, axis) for axis in range(len(dims))]
    else:
        shape = dims[:2] + [
            op.size("Sub", op.size("Mul", w.size, w.stride), w.stride - w.extent, w.before, w.after)
            for w in windows_of(node, op, dims[2:], node.attrs["kernel_shape"])
        ]
    zeros = full(op, [op.size("Mul", *shape)], 0, op.dtype(x))
    return reshape(op, op.ScatterElements(zeros, op.Reshape(indices, [-1]), op.Reshape(x, [-1])), shape)


@rewrite("Col2Im", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_col2im(node: Node, op: Emitter) -> Replacement:
    """Write Col2Im as a Gather and a ReduceSum for each axis, in which each pixel collects from the blocks over it."""
    x, image, block = node.inputs
    kernel = op.known(block, "block shape").tolist()
    sizes = [element(op, image, axis) for axis in range(len(kernel))]
    windows = windows_of(node, op, sizes, kernel)
    counts = [window.count(op) for window in windows]
    batch, channels = op.dim(x, 0), op.size("Div", op.dim(x, 1), math.prod(kernel))
    planes = op.size("Mul", batch, channels)
    pairs = [axis + side for axis in range(1, len(kernel) + 1) for side in (0, len(kernel))]
    x = op.Transpose(reshape(op, x, [planes, *kernel, *counts]), perm=[0, *pairs])
    x = reshape(op, x, [planes, *(op.size("Mul", taps, count) for taps, count in zip(kernel, counts, strict=True))])
    for axis, window in enumerate(windows, 1):
        x = op.ReduceSum(gather_taps(op, x, axis, *_contributions(op, window), 0), [axis + 1], keepdims=0)
    return reshape(op, x, [batch, channels, *sizes])


def _contributions(op: Emitter, window: Window) -> tuple[Tensor, Tensor]:
    """[pixels, candidates]: `tap * blocks + block` for the blocks that may cover each pixel, and which of them do."""
    pixel, count = op.Add(iota(op, window.size, 0, 2), window.before), window.count(op)
    block = op.Sub(op.Div(pixel, window.stride), iota(op, ceil_div(op, window.extent, window.stride), 1, 2))
    offset = op.Sub(pixel, op.Mul(block, window.stride))
    tap = op.Div(offset, window.dilation)
    on_a_tap = op.And(op.Equal(op.Mul(tap, window.dilation), offset), op.Less(tap, window.taps))
    return op.Add(op.Mul(tap, count), block), op.And(on_a_tap, within(op, block, count))
