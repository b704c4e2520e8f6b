"""Pooling of images whose size varies. TensorRT-RTX compiles its pooling kernel again for each size, in the call."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from onnxtrt.core.dtypes import is_float
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.spatial.windows import Window, windows_of

_MOST_TAPS = 16  # along one axis
_END = 2**63 - 1


@rewrite("MaxPool", "AveragePool", kind=Kind.FOR_SPEED, accuracy="rounding")
def pool_by_slices(node: Node, op: Emitter) -> Replacement:
    """Writes the pooling of an image whose size varies as a maximum or sum of slices, so that no new size stalls."""
    x, kernel = node.inputs[0], node.attrs["kernel_shape"]
    if x.shape is None or all(isinstance(size, int) for size in x.shape[2:]) or not is_float(op.dtype(x)):
        return None
    is_plain = node.attrs.get("auto_pad", "NOTSET") in ("NOTSET", "VALID") and not node.attrs.get("ceil_mode")
    if not is_plain or node.output(1) is not None or max(kernel) > _MOST_TAPS:
        return None
    windows = windows_of(node, op, op.dims(x)[2:], kernel)
    if node.op == "MaxPool":
        return _combined(op, "Max", x, windows, -np.inf)
    total = _combined(op, "Add", op.cast(x, np.float32), windows, 0)
    if node.attrs.get("count_include_pad") or not any(node.attrs.get("pads", ())):
        return op.cast(op.Div(total, math.prod(kernel)), op.dtype(x))
    ones = op.Expand(op.const(1, np.float32), op.vector([1, 1, *op.dims(x)[2:]]))
    return op.cast(op.Div(total, _combined(op, "Add", ones, windows, 0)), op.dtype(x))


def _combined(op: Emitter, operator: str, x: Tensor, windows: Sequence[Window], fill: float) -> Tensor:
    pads = [0, 0, *(window.before for window in windows), 0, 0, *(window.after for window in windows)]
    x = op.Pad(x, pads, op.const(fill, op.dtype(x))) if any(pads) else x
    for axis, window in enumerate(windows, 2):
        starts = range(0, window.extent, window.dilation)
        taps = [op.Slice(x, [n], [n + 1 - window.extent or _END], [axis], [window.stride]) for n in starts]
        x = functools.reduce(functools.partial(op.node, operator), taps)
    return x
