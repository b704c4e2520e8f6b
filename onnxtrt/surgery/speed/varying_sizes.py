"""Layers for which TensorRT-RTX compiles a kernel inside the call whenever an image or a signal has a new size."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from onnxtrt.core.dtypes import is_float
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor, constant
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import END, reshape
from onnxtrt.surgery.spatial.windows import Window, has_explicit_pads, windows_of
from onnxtrt.tensorrt_api import Fault

_MOST_TAPS = 16  # along one axis


@rewrite("MaxPool", "AveragePool", kind=Kind.FOR_SPEED, accuracy="rounding", fault=Fault.COMPILES_IN_CALLS)
def pool_by_slices(node: Node, op: Emitter) -> Replacement:
    """Writes the pooling of an image whose size varies as a maximum or sum of slices, so that no new size stalls."""
    x, kernel = node.inputs[0], node.attrs["kernel_shape"]
    if not _varies(x):
        return None
    if not _has_plain_pads(node) or node.output(1) is not None or max(kernel) > _MOST_TAPS:
        return None
    windows = windows_of(node, op, op.dims(x)[2:], kernel)
    if node.op == "MaxPool":
        return _combined(op, "Max", x, windows, -np.inf)
    total = _combined(op, "Add", op.cast(x, np.float32), windows, 0)
    if node.attrs.get("count_include_pad") or not any(node.attrs.get("pads", ())):
        return op.cast(op.Div(total, math.prod(kernel)), op.dtype(x))
    ones = op.Expand(op.const(1, np.float32), op.vector([1, 1, *op.dims(x)[2:]]))
    return op.cast(op.Div(total, _combined(op, "Add", ones, windows, 0)), op.dtype(x))


@rewrite("ConvTranspose", kind=Kind.FOR_SPEED, accuracy="rounding", fault=Fault.COMPILES_IN_CALLS)
def deconvolve_by_phases(node: Node, op: Emitter) -> Replacement:
    """Writes a ConvTranspose on varying sizes as a Conv with channels for each phase of the stride, interleaved."""
    x, weight, bias = node.inputs[0], constant(node.inputs[1]), constant(node.input(2))
    if not _varies(x) or weight is None or (bias is None) != (node.input(2) is None):
        return None
    if not _has_plain_pads(node) or node.attrs.get("output_shape") or set(node.attrs.get("dilations", [1])) != {1}:
        return None
    rank, groups = weight.ndim - 2, node.attrs.get("group", 1)
    strides, kernel = np.array(node.attrs.get("strides") or [1] * rank), np.array(weight.shape[2:])
    before, after = np.reshape(node.attrs.get("pads") or [0] * 2 * rank, (2, rank))
    after = after - (node.attrs.get("output_padding") or 0)
    if min(before) < 0:
        return None
    taps = -(-(kernel + np.maximum(-after, 0)) // strides)
    phases = _by_phase(np.pad(weight, [(0, 0), (0, 0), *((0, n) for n in taps * strides - kernel)]), groups, strides)
    bias = None if bias is None else bias.repeat(strides.prod())
    y = op.Conv(x, phases, bias, group=groups, pads=(taps - 1).tolist() * 2)
    (batch, _, *sizes), channels = op.dims(y), weight.shape[1] * groups
    order = [0, 1, *(axis for n in range(2, 2 + rank) for axis in (n + rank, n))]
    y = op.Transpose(reshape(op, y, [batch, channels, *strides.tolist(), *sizes]), perm=order)
    y = reshape(
        op, y, [batch, channels, *(op.size("Mul", *pair) for pair in zip(sizes, strides.tolist(), strict=True))]
    )
    ends = [-int(surplus) or END for surplus in taps * strides - kernel + after]
    return op.Slice(y, before.tolist(), ends, list(range(2, 2 + rank)))


@rewrite("Conv", kind=Kind.FOR_SPEED, accuracy="rounding", fault=Fault.COMPILES_IN_CALLS)
def widen_convolution(node: Node, op: Emitter) -> Replacement:
    """Makes a convolution on varying sizes at least two taps wide, since only then a general kernel computes it.

    A kernel of one column gets another of zeros. A signal becomes an image of one row, which TensorRT would make one
    column. A matrix product has a general kernel too, but TensorRT fuses nothing into that.
    """
    x, weight = node.inputs[0], constant(node.inputs[1])
    if not _varies(x) or weight is None or weight.ndim > 4 or not _has_plain_pads(node):
        return None
    rank = weight.ndim - 2
    strides, dilations = ([1, *(node.attrs.get(name) or [1] * rank)][-2:] for name in ("strides", "dilations"))
    pads = np.pad(np.reshape(node.attrs.get("pads") or [0] * 2 * rank, (2, rank)), [(0, 0), (2 - rank, 0)])
    if weight.shape[-1] == strides[-1] == 1:
        weight, dilations[-1] = np.concatenate([weight, np.zeros_like(weight)], -1), 1
        pads[1, 1] += 1
    elif rank == 2:
        return None
    attributes = {"dilations": dilations, "group": node.attrs.get("group"), "pads": pads.ravel().tolist()}
    if rank == 2:
        return op.Conv(x, weight, node.input(2), strides=strides, **attributes)
    row = op.Conv(op.Unsqueeze(x, [2]), weight[:, :, None], node.input(2), strides=strides, **attributes)
    return op.Squeeze(row, [2])


def _by_phase(weight: np.ndarray, groups: int, strides: np.ndarray) -> np.ndarray:
    """From [input, output in its group, *kernel] to [output and phase, input in its group, *taps], flipped."""
    taps, end = weight.shape[2:] // strides, 3 + 2 * len(strides)
    split = weight.reshape(groups, -1, weight.shape[1], *np.stack([taps, strides], 1).flat)
    ordered = np.flip(split, tuple(range(3, end, 2))).transpose(0, 2, *range(4, end, 2), 1, *range(3, end, 2))
    return ordered.reshape(-1, split.shape[1], *taps)


def _varies(x: Tensor) -> bool:
    is_fixed = x.shape is None or all(isinstance(size, int) for size in x.shape[2:])
    return not is_fixed and x.dtype is not None and is_float(x.dtype)


def _has_plain_pads(node: Node) -> bool:
    return has_explicit_pads(node) and not node.attrs.get("ceil_mode")


def _combined(op: Emitter, operator: str, x: Tensor, windows: Sequence[Window], fill: float) -> Tensor:
    pads = [0, 0, *(window.before for window in windows), 0, 0, *(window.after for window in windows)]
    x = op.Pad(x, pads, op.const(fill, op.dtype(x))) if any(pads) else x
    for axis, window in enumerate(windows, 2):
        starts = range(0, window.extent, window.dilation)
        taps = [op.Slice(x, [n], [n + 1 - window.extent or END], [axis], [window.stride]) for n in starts]
        x = functools.reduce(functools.partial(op.node, operator), taps)
    return x
