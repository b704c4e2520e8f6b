"""GridSample, whose modes TensorRT misreads since opset 20, and which it has only for images."""

import numpy as np

from onnxtrt.core.dtypes import is_float
from onnxtrt.ir.emit import Decline, Emitter, Size
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import as_float, clamp, iota, move_axis, select, within
from onnxtrt.surgery.spatial.interpolation import Tap, interpolate, neighbours
from onnxtrt.tensorrt_api import Fault

_FAR = 2.0**30  # further out than any image reaches, and still an int32


@rewrite("GridSample", kind=Kind.ALWAYS)
def omit_linear_grid_mode(node: Node, op: Emitter) -> Replacement:
    """Leave out GridSample's `mode="linear"`, which TensorRT reads as nearest.

    GridSample<mode="linear">(x, grid)  ->  GridSample(x, grid)

    Opset 20 renamed "bilinear" and "bicubic". RTX 1.4 takes a name that it does not know for nearest, with no warning.
    The default is linear on both sides.
    """
    if node.attrs.get("mode") not in ("linear", "bilinear"):
        return None
    return op.GridSample(*node.inputs, **(node.attrs | {"mode": None}))


@rewrite("GridSample", kind=Kind.ALWAYS, accuracy="rounding", fault=Fault.GRID_SAMPLE_MODES)
def expand_cubic_grid_sample(node: Node, op: Emitter) -> Replacement:
    """Write a cubic GridSample, which TensorRT reads as nearest, as a weighted sum of Gathers.

    No spelling of the mode means cubic both to ONNX at opset 20 and to RTX 1.4.
    """
    return _sample(node, op) if node.attrs.get("mode") in ("cubic", "bicubic") else None


@rewrite("GridSample", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_grid_sample(node: Node, op: Emitter) -> Replacement:
    """Write GridSample on a volume, or any other that is refused, as a weighted sum of Gathers.

    TensorRT samples only 4-D tensors, with a grid of the same type.
    """
    return _sample(node, op)


def _sample(node: Node, op: Emitter) -> Tensor:
    x, grid = node.inputs
    if not is_float(op.dtype(x)):
        raise Decline("its input is not of a floating-point type")
    count, _, *sizes = op.dims(x)
    points = op.cast(grid, np.float32)
    taps = [_taps(node, op, select(op, points, -1, len(sizes) - 1 - axis), size) for axis, size in enumerate(sizes)]
    return move_axis(op, interpolate(op, x, iota(op, count, 0, len(sizes) + 1), taps), -1, 1)


def _taps(node: Node, op: Emitter, normalised: Tensor, size: Size) -> list[Tap]:
    mode, padding = node.attrs.get("mode", "linear"), node.attrs.get("padding_mode", "zeros")
    aligned, cubic = bool(node.attrs.get("align_corners", 0)), mode.endswith("cubic")
    length, shifted = as_float(op, size), op.Add(normalised, 1)
    if aligned:
        position = op.Mul(op.Mul(shifted, 0.5), op.Sub(length, 1))
    else:
        position = op.Mul(op.Sub(op.Mul(shifted, length), 1), 0.5)
    position = op.Max(op.Min(position, _FAR), -_FAR)
    if mode == "nearest":
        pairs = [(op.cast(op.Round(position), np.int64), op.const([1], np.float32))]
    else:
        pairs = neighbours(op, position, cubic=cubic)
    if padding == "reflection":
        return [Tap(_reflect(op, index, size, aligned), weight) for index, weight in pairs]
    return [
        Tap(clamp(op, index, size), weight, within(op, index, size) if padding == "zeros" else None)
        for index, weight in pairs
    ]


def _reflect(op: Emitter, index: Tensor, size: Size, aligned: bool) -> Tensor:
    """The mirrors stand on the first and last pixels' centres if `aligned`, else on their outer edges."""
    twice = op.size("Mul", size, 2)
    period = op.size("Max", op.size("Sub", twice, 2), 1) if aligned else twice
    phase = op.Mod(index, period)
    return op.Min(phase, op.Sub(period if aligned else op.size("Sub", period, 1), phase))
