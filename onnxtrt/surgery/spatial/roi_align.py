"""RoiAlign, which TensorRT-RTX lacks."""

import functools

import numpy as np

from onnxtrt.core.filters import linear_kernel
from onnxtrt.ir.emit import Decline, Emitter, Size
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import as_float, check_budget, clamp, iota, move_axis, narrow, place, reshape
from onnxtrt.surgery.spatial.interpolation import Tap, corners, interpolate, neighbours

# Adaptive samples are more than half a pixel apart, so no more than this many touch one pixel, with one to spare.
_SAMPLES_NEAR_A_PIXEL = 6


@rewrite("RoiAlign", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_roi_align(node: Node, op: Emitter) -> Replacement:
    """Write RoiAlign as bilinear Gathers, or as two MatMuls where the number of samples depends on the box.

    With `sampling_ratio=0` a bin is `rows @ image @ columns`, with weights that add up its samples pixel by pixel.
    That is exact for a box of any size, but an infinity or a NaN in the features reaches every box.
    """
    x, boxes = node.inputs[:2]
    bins = [node.attrs.get("output_height", 1), node.attrs.get("output_width", 1)]
    spans = [_span(node, op, 1 - axis, count) for axis, count in enumerate(bins)]
    images = op.cast(node.inputs[2], np.int64)
    average = node.attrs.get("mode", "avg") == "avg"
    if (ratio := node.attrs.get("sampling_ratio", 0)) > 0:
        check_budget("its samples", op.largest(boxes)[0], op.largest(x)[1], *bins, ratio, ratio)
        taps = [_taps(op, *spans[axis], bins[axis], ratio, axis, op.dim(x, 2 + axis)) for axis in (0, 1)]
        if average:
            pooled = op.ReduceMean(interpolate(op, x, place(op, images, 0, 5), taps), [2, 4], keepdims=0)
        else:  # ONNX takes the largest weighted corner, not the largest sample
            best = functools.reduce(op.Max, corners(op, x, place(op, images, 0, 5), taps))
            pooled = op.ReduceMax(best, [2, 4], keepdims=0)
        return move_axis(op, pooled, -1, 1)
    if not average:
        raise Decline("it takes the maximum over a number of samples that depends on the box")
    most, (batch, channels, height, width) = op.largest(boxes)[0], op.largest(x)
    check_budget("its pooled rows", most, bins[0], max(channels * width, height * max(batch, _SAMPLES_NEAR_A_PIXEL)))
    rows, columns = (_weights(op, *spans[axis], bins[axis], op.dim(x, 2 + axis)) for axis in (0, 1))
    return _contract(op, x, images, op.cast(rows, op.dtype(x)), op.cast(columns, op.dtype(x)))


def _span(node: Node, op: Emitter, column: int, bins: int) -> tuple[Tensor, Tensor]:
    """[boxes, 1, 1] each: where a box starts, and the length of its bins."""
    scaled = op.Mul(op.cast(node.inputs[1], np.float32), node.attrs.get("spatial_scale", 1.0))
    centred = node.attrs.get("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    box = op.Unsqueeze(op.Sub(scaled, 0.5) if centred else scaled, [2])
    start, stop = (narrow(op, box, 1, index, index + 1) for index in (column, column + 2))
    length = op.Sub(stop, start)
    return start, op.Div(length if centred else op.Max(length, 1), bins)


def _bin_starts(op: Emitter, start: Tensor, length: Tensor, bins: int) -> Tensor:
    return op.Add(start, op.Mul(length, np.arange(bins, dtype=np.float32)[:, None]))


def _snap(op: Emitter, position: Tensor, size: Size) -> tuple[Tensor, Tensor]:
    """A sample up to one pixel outside moves to the edge; one further out is not valid."""
    limit = as_float(op, size)
    valid = op.And(op.GreaterOrEqual(position, -1), op.LessOrEqual(position, limit))
    return op.Max(op.Min(position, op.Sub(limit, 1)), 0), valid


def _taps(op: Emitter, start: Tensor, length: Tensor, bins: int, ratio: int, axis: int, size: Size) -> list[Tap]:
    """The bilinear taps along one axis, which broadcast to [boxes, rows, samples, columns, samples]."""
    offsets = op.Div(op.Mul(length, np.arange(ratio, dtype=np.float32) + np.float32(0.5)), ratio)
    position = op.Unsqueeze(op.Add(_bin_starts(op, start, length, bins), offsets), [1, 2] if axis else [3, 4])
    position, valid = _snap(op, position, size)
    return [Tap(clamp(op, index, size), weight, valid) for index, weight in neighbours(op, position)]


def _weights(op: Emitter, start: Tensor, length: Tensor, bins: int, size: Size) -> Tensor:
    """[boxes, bins, pixels]: each pixel's weight in the mean of a bin's samples."""
    start, length = op.Unsqueeze(_bin_starts(op, start, length, bins), [3]), op.Unsqueeze(length, [3])
    samples, pixel = op.Ceil(length), op.cast(iota(op, size, 2, 4), np.float32)
    divisor = op.Max(samples, 1)
    spacing = op.Where(op.Greater(samples, 1), op.Div(length, divisor), 1)
    first = op.Floor(op.Sub(op.Div(op.Sub(op.Sub(pixel, 1), start), spacing), 0.5))
    number = op.Add(op.Max(op.Min(first, op.Sub(samples, 1)), 0), np.arange(_SAMPLES_NEAR_A_PIXEL, dtype=np.float32))
    position, valid = _snap(op, op.Add(start, op.Div(op.Mul(op.Add(number, 0.5), length), divisor)), size)
    weights = op.Div(linear_kernel(op, op.Sub(position, pixel)), divisor)
    return op.ReduceSum(op.Where(op.And(valid, op.Less(number, samples)), weights, 0), [3], keepdims=0)


def _contract(op: Emitter, x: Tensor, images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The images are stacked on top of each other, so that none is copied for each box."""
    (batch, channels, height, width), (count, bins, _) = op.dims(x), op.dims(rows)
    own = op.Equal(place(op, images, 0, 4), iota(op, batch, 2, 4))
    tall = op.size("Mul", batch, height)
    rows = reshape(op, op.Where(own, op.Unsqueeze(rows, [2]), 0), [count, bins, tall])
    stacked = reshape(op, op.Transpose(x, perm=[0, 2, 1, 3]), [tall, op.size("Mul", channels, width)])
    lines = reshape(op, op.MatMul(rows, stacked), [count, op.size("Mul", bins, channels), width])
    pooled = op.MatMul(lines, op.Transpose(columns, perm=[0, 2, 1]))
    return op.Transpose(reshape(op, pooled, [count, bins, channels, op.dim(columns, 1)]), perm=[0, 2, 1, 3])
