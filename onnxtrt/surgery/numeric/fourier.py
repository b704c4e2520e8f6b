"""DFT and STFT, where TensorRT refuses them, as products with a table of cosines and sines."""

import numpy as np

from onnxtrt.ir.emit import Decline, Emitter, Size
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import as_float, as_size, check_budget, iota, move_axis, narrow, place, reshape
from onnxtrt.surgery.spatial.windows import Window

_LARGEST_TABLE = 2**25  # holds a real transform of 4096 points


@rewrite("DFT", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_dft(node: Node, op: Emitter) -> Replacement:
    """Write DFT as a MatMul with a table of cosines and sines.

    The table grows with the square of the length, so a long transform is declined.
    """
    x = node.inputs[0]
    axis = node.attrs.get("axis", -2) if node.input(2) is None else op.known(node.inputs[2], "axis").item()
    axis %= op.rank(x)
    inverse, onesided = bool(node.attrs.get("inverse")), bool(node.attrs.get("onesided"))
    given = op.dim(x, axis)
    length = op.size("Mul", op.size("Sub", given, 1), 2) if inverse and onesided else given
    if node.input(1) is not None:
        length = as_size(op, node.inputs[1])
    most = given if isinstance(given, int) else op.largest(x)[axis]
    points = length if isinstance(length, int) else op.largest(node.outputs[0])[axis] * (2 if onesided else 1)
    return move_axis(op, _transform(op, move_axis(op, x, axis, -2), length, inverse, onesided, most, points), -2, axis)


@rewrite("STFT", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_stft(node: Node, op: Emitter) -> Replacement:
    """Write STFT as a Gather of the frames and a MatMul with a table of cosines and sines."""
    signal, window = node.inputs[0], node.input(2)
    length = op.dim(window, 0) if window is not None else as_size(op, node.inputs[3])
    if not isinstance(length, int):
        raise Decline("the length of its frames is not fixed")
    signal = op.Unsqueeze(signal, [2]) if op.rank(signal) == 2 else signal
    step = op.known(node.inputs[1], "frame step").item()
    frames = op.Gather(signal, Window(op.dim(signal, 1), length, step).positions(op), axis=1)
    if window is not None:
        frames = op.Mul(frames, place(op, window, 2, 4))
    return _transform(op, frames, length, False, bool(node.attrs.get("onesided", 1)), length, length)


def _transform(op: Emitter, x: Tensor, length: Size, inverse: bool, onesided: bool, most: int, points: int) -> Tensor:
    """The DFT of `x`, [..., samples, 1 or 2]. `most` and `points` bound the number of samples and the length."""
    *outer, given, parts = op.dims(x)
    if not isinstance(parts, int):
        raise Decline("it is not known whether its input is real or complex")
    check_budget("its table", min(most, points), parts, points, 1 if onesided else 2, budget=_LARGEST_TABLE)
    half, to_real = op.size("Add", op.size("Div", length, 2), 1), inverse and onesided
    used, made = op.size("Min", given, half if to_real else length), half if onesided and not inverse else length
    cos, sin = _waves(op, used, made, length)
    if inverse:
        gain = op.Reciprocal(as_float(op, length))
        if to_real:  # each bin stands for its mirror image too, but for those that are their own
            alone = op.Equal(op.Mod(op.Mul(iota(op, used, 0, 2), 2), length), 0)
            gain = op.Where(alone, gain, op.Mul(gain, 2))
        cos, sin = op.Mul(cos, gain), op.Mul(sin, op.Neg(gain))
    results = 1 if to_real else 2
    rotation = [[cos, op.Neg(sin)][:results], [sin, cos][:results]][:parts]
    table = op.Concat(*(op.Concat(*(op.Unsqueeze(t, [1, 3]) for t in row), axis=3) for row in rotation), axis=1)
    inner = op.size("Mul", used, parts)
    table = op.cast(reshape(op, table, [inner, op.size("Mul", made, results)]), op.dtype(x))
    samples = reshape(op, narrow(op, x, -2, 0, used), [op.size("Mul", *outer), inner])
    return reshape(op, op.MatMul(samples, table), [*outer, made, results])


def _waves(op: Emitter, rows: Size, columns: Size, length: Size) -> tuple[Tensor, Tensor]:
    """The cosine and sine of `2 pi row column / length`. Whole turns are taken off in integers, where it is exact."""
    if isinstance(rows, int) and isinstance(columns, int) and isinstance(length, int):
        steps, angles = np.outer(np.arange(rows), np.arange(columns)) % length, np.arange(length) * (2 * np.pi / length)
        return op.const(np.cos(angles).astype(np.float32)[steps]), op.const(np.sin(angles).astype(np.float32)[steps])
    turn = op.Mod(op.Mul(iota(op, rows, 0, 2), iota(op, columns, 1, 2)), length)
    angle = op.Mul(op.Div(op.cast(turn, np.float32), as_float(op, length)), 2 * np.pi)
    return op.Cos(angle), op.Sin(angle)
