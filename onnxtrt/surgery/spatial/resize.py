"""The forms of Resize that TensorRT refuses, as a Gather and a weighted sum for each axis."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from onnxtrt.core.dtypes import is_float
from onnxtrt.core.filters import cubic_kernel, linear_kernel
from onnxtrt.ir.emit import Decline, Emitter, Size
from onnxtrt.ir.graph import Node, Tensor, constant, static_shape
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import (
    as_float,
    ceil_div,
    clamp,
    element,
    iota,
    place,
    same_size,
    within,
)

_CROP = "tf_crop_and_resize"


@dataclasses.dataclass(frozen=True)
class _Axis:
    """`place` is the axis's position among those that the node lists. `scale` is float32, of shape [1]."""

    index: int
    place: int
    old: Size
    new: Size
    scale: Tensor


@rewrite("Resize", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_resize(node: Node, op: Emitter) -> Replacement:
    """Write Resize as a Gather and a weighted sum for each axis.

    TensorRT has no antialiasing, `keep_aspect_ratio_policy`, `tf_crop_and_resize` or `half_pixel_symmetric`, and
    interpolates only the last axes. On fixed sizes the indices and weights fold into constants.
    """
    x, nearest = node.inputs[0], node.attrs.get("mode", "nearest") == "nearest"
    if not nearest and not is_float(op.dtype(x)):
        raise Decline("it interpolates integers, whose rounding ONNX leaves open")
    inside = []
    for axis in reversed(_axes(node, op)):
        source = _source(node, op, axis)
        x = (_pick if nearest else _blend)(node, op, x, axis, source)
        if node.attrs.get("coordinate_transformation_mode") == _CROP:
            last = op.Sub(as_float(op, axis.old), 1)
            covered = op.And(op.GreaterOrEqual(source, 0), op.LessOrEqual(source, last))
            inside.append(place(op, covered, axis.index, op.rank(x)))
    return op.Where(functools.reduce(op.And, inside), x, node.attrs.get("extrapolation_value", 0.0)) if inside else x


def _axes(node: Node, op: Emitter) -> list[_Axis]:
    """The axes that the node may change."""
    x, y, sizes = node.inputs[0], node.outputs[0], node.input(3)
    listed = [axis % op.rank(x) for axis in node.attrs.get("axes") or range(op.rank(x))]
    olds = [op.dim(x, axis) for axis in listed]
    policy = node.attrs.get("keep_aspect_ratio_policy", "stretch")
    if sizes is None or static_shape(sizes) == (0,):
        factors = op.known(node.inputs[2], "scales")
        scales = [op.const([factor], np.float32) for factor in factors]
        news = [_scaled(op, old, scale, 0) for old, scale in zip(olds, scales, strict=True)]
        kept = [factor == 1 for factor in factors]
    else:
        news = [element(op, sizes, index) for index in range(len(listed))]
        scales = [op.Div(as_float(op, new), as_float(op, old)) for old, new in zip(olds, news, strict=True)]
        kept = [policy == "stretch" and same_size(x, y, axis) for axis in listed]
        if policy != "stretch":
            scales = [functools.reduce(op.Min if policy == "not_larger" else op.Max, scales)] * len(listed)
            news = [_scaled(op, old, scales[0], 0.5) for old in olds]
    axes = [_Axis(axis, index, olds[index], news[index], scales[index]) for index, axis in enumerate(listed)]
    return [axis for axis in axes if not kept[axis.place] or _is_cropped(node, axis)]


def _scaled(op: Emitter, size: Size, scale: Tensor, offset: float) -> Size:
    return op.cast(op.Floor(op.Add(op.Mul(as_float(op, size), scale), offset)), np.int64)


def _is_cropped(node: Node, axis: _Axis) -> bool:
    if node.attrs.get("coordinate_transformation_mode") != _CROP:
        return False
    roi = constant(node.inputs[1])
    return roi is None or roi.reshape(2, -1)[:, axis.place].tolist() != [0, 1]


def _source(node: Node, op: Emitter, axis: _Axis) -> Tensor:
    """Where each output element lies in the input. The order of operations is the standard's, so ties round alike."""
    mode = node.attrs.get("coordinate_transformation_mode", "half_pixel")
    steps, old, new = op.cast(iota(op, axis.new), np.float32), as_float(op, axis.old), as_float(op, axis.new)
    last, gaps = op.Sub(old, 1), op.Max(op.Sub(new, 1), 1)
    if mode == "asymmetric":
        return op.Div(steps, axis.scale)
    if mode == "align_corners":
        return op.Div(op.Mul(steps, last), gaps)
    if mode == _CROP:
        pairs = op.Reshape(op.cast(node.inputs[1], np.float32), [2, -1])
        start, stop = op.Split(op.Gather(pairs, axis.place, axis=1), outputs=2, num_outputs=2)
        spread = op.Add(op.Mul(start, last), op.Div(op.Mul(op.Mul(steps, op.Sub(stop, start)), last), gaps))
        return op.Where(op.Greater(new, 1), spread, op.Mul(op.Mul(op.Add(start, stop), 0.5), last))
    centres = op.Div(op.Add(steps, 0.5), axis.scale)
    if mode == "half_pixel_symmetric":
        centres = op.Add(op.Mul(op.Mul(old, 0.5), op.Sub(1, op.Div(new, op.Mul(axis.scale, old)))), centres)
    if mode == "tf_half_pixel_for_nn":
        return centres
    source = op.Sub(centres, 0.5)
    return op.Where(op.Greater(new, 1), source, 0) if mode == "pytorch_half_pixel" else source


def _pick(node: Node, op: Emitter, x: Tensor, axis: _Axis, source: Tensor) -> Tensor:
    match node.attrs.get("nearest_mode", "round_prefer_floor"):
        case "floor":
            index = op.Floor(source)
        case "ceil":
            index = op.Ceil(source)
        case "round_prefer_ceil":
            index = op.Floor(op.Add(source, 0.5))
        case _:
            index = op.Ceil(op.Sub(source, 0.5))
    return op.Gather(x, clamp(op, op.cast(index, np.int64), axis.old), axis=axis.index)


def _blend(node: Node, op: Emitter, x: Tensor, axis: _Axis, source: Tensor) -> Tensor:
    """Interpolate along one axis. Antialiasing widens the kernel by the factor by which the axis shrinks."""
    cubic, antialias = node.attrs["mode"] == "cubic", node.attrs.get("antialias")
    radius: Size = 2 if cubic else 1
    if antialias:  # the new length is rounded, so allow for half an element less
        widened = ceil_div(op, op.size("Mul", 2, radius, axis.old), op.size("Sub", op.size("Mul", axis.new, 2), 1))
        radius = op.size("Max", widened, radius)
    source = op.Unsqueeze(source, [1])
    offsets = op.Sub(iota(op, op.size("Mul", radius, 2), 1, 2), op.size("Sub", radius, 1))
    index = op.Add(op.cast(op.Floor(source), np.int64), offsets)
    distance = op.Sub(op.cast(offsets, np.float32), op.Sub(source, op.Floor(source)))
    distance = op.Mul(distance, op.Min(axis.scale, 1)) if antialias else distance
    weight = (
        cubic_kernel(op, distance, node.attrs.get("cubic_coeff_a", -0.75)) if cubic else linear_kernel(op, distance)
    )
    if node.attrs.get("exclude_outside"):
        weight = op.Where(within(op, index, axis.old), weight, 0)
    weight = op.cast(op.Div(weight, op.ReduceSum(weight, [1])), op.dtype(x))
    taps = op.Gather(x, clamp(op, index, axis.old), axis=axis.index)
    return op.ReduceSum(op.Mul(taps, place(op, weight, axis.index, op.rank(taps))), [axis.index + 1], keepdims=0)
