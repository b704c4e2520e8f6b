"""The poolings that TensorRT refuses, as Gathers and reductions over one axis after another."""

import numpy as np

from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import extreme, gather_taps, iota, place, reshape, within
from onnxtrt.surgery.spatial.windows import Window, windows_of

_NOWHERE = 2**31 - 1


@rewrite("MaxPool", kind=Kind.WHEN_REJECTED)
def expand_max_pool(node: Node, op: Emitter) -> Replacement:
    """Write MaxPool with dilation or with indices as Gather and ReduceMax.

    TensorRT has neither. Of equal maxima the first in row-major order is reported, as in ONNX Runtime.
    """
    x = node.inputs[0]
    count, channels, *sizes = op.dims(x)
    area = op.size("Mul", *sizes)
    where = reshape(op, iota(op, area), [1, 1, *sizes]) if node.output(1) is not None else None
    for axis, window in _windows(node, op):
        index = window.positions(op)
        valid = within(op, index, window.size)
        taps = gather_taps(op, x, axis, index, valid, extreme(op.dtype(x), largest=False))
        x = op.ReduceMax(taps, [axis + 1], keepdims=0)
        if where is not None:
            beaten = op.Less(taps, op.Unsqueeze(x, [axis + 1]))
            places = op.Where(beaten, _NOWHERE, gather_taps(op, where, axis, index, valid, _NOWHERE))
            where = op.ReduceMin(places, [axis + 1], keepdims=0)
    if where is None:
        return x
    if node.attrs.get("storage_order"):
        column_major = op.Transpose(reshape(op, iota(op, area), sizes[::-1]))
        where = op.Gather(reshape(op, column_major, [area]), where)
    planes = reshape(op, iota(op, op.size("Mul", count, channels)), [count, channels, *[1] * len(sizes)])
    return x, op.Add(where, op.Mul(planes, area))


@rewrite("AveragePool", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_average_pool(node: Node, op: Emitter) -> Replacement:
    """Write AveragePool with dilation or a very large kernel as Gather and ReduceSum.

    TensorRT has no dilation, and takes kernels of fewer than 100,000 elements.
    """
    x = op.cast(node.inputs[0], np.float32)
    for axis, window in _windows(node, op):
        index = window.positions(op)
        if node.attrs.get("count_include_pad"):
            counted = op.Less(index, op.size("Add", window.size, window.after))
        else:
            counted = within(op, index, window.size)
        divisor = op.Max(op.ReduceSum(op.cast(counted, np.int32), [1], keepdims=0), 1)
        x = op.Div(_window_sum(op, x, axis, window), place(op, op.cast(divisor, np.float32), axis, op.rank(x)))
    return op.cast(x, op.dtype(node.inputs[0]))


@rewrite("LpPool", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_lp_pool(node: Node, op: Emitter) -> Replacement:
    """Write LpPool as the root of a windowed sum of powers.

    TensorRT has only p = 1 and p = 2, and no dilation.
    """
    total = _powers(node, op)
    for axis, window in _windows(node, op):
        total = _window_sum(op, total, axis, window)
    return _root(node, op, total)


@rewrite("GlobalLpPool", kind=Kind.ALWAYS, accuracy="rounding")
def expand_global_lp_pool(node: Node, op: Emitter) -> Replacement:
    """Write GlobalLpPool as the root of a sum of powers, because TensorRT forgets the absolute value.

    GlobalLpPool<p>(x)  ->  ReduceSum(|x| ^ p) ^ (1 / p)
    The fault is known from the layers that the RTX 1.4 parser makes, and was not seen in an engine.
    """
    return _root(node, op, op.ReduceSum(_powers(node, op), list(range(2, op.rank(node.inputs[0])))))


@rewrite("LRN", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_lrn(node: Node, op: Emitter) -> Replacement:
    """Write LRN with a windowed sum over the channels.

    TensorRT takes only odd windows up to 15, on images.
    """
    x, taps = op.cast(node.inputs[0], np.float32), node.attrs["size"]
    energy = _window_sum(op, op.Mul(x, x), 1, Window(op.dim(x, 1), taps, before=(taps - 1) // 2, after=taps // 2))
    base = op.Add(op.Mul(energy, node.attrs.get("alpha", 1e-4) / taps), node.attrs.get("bias", 1.0))
    return op.cast(op.Div(x, op.Pow(base, node.attrs.get("beta", 0.75))), op.dtype(node.inputs[0]))


def _windows(node: Node, op: Emitter) -> list[tuple[int, Window]]:
    """Each spatial axis, with its window."""
    windows = windows_of(node, op, op.dims(node.inputs[0])[2:], node.attrs["kernel_shape"])
    if node.attrs.get("auto_pad", "").startswith("SAME") and any(w.extent != w.taps for w in windows):
        raise Decline("ONNX Runtime and the standard disagree on the size of a dilated pooling with `auto_pad`")
    return list(enumerate(windows, 2))


def _window_sum(op: Emitter, x: Tensor, axis: int, window: Window) -> Tensor:
    index = window.positions(op)
    return op.ReduceSum(gather_taps(op, x, axis, index, within(op, index, window.size), 0), [axis + 1], keepdims=0)


def _powers(node: Node, op: Emitter) -> Tensor:
    return op.Pow(op.Abs(op.cast(node.inputs[0], np.float32)), float(node.attrs.get("p", 2)))


def _root(node: Node, op: Emitter, total: Tensor) -> Tensor:
    return op.cast(op.Pow(total, 1 / node.attrs.get("p", 2)), op.dtype(node.inputs[0]))
