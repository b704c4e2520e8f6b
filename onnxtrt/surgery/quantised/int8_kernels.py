"""Bringing quantised layers that TensorRT does not take as they are to the form for which it has int8 kernels."""

from __future__ import annotations

import dataclasses

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor, constant, is_integer, number, producer
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.quantised.qdq import is_native
from onnxtrt.surgery.spatial.windows import has_explicit_pads

_Q, _DQ = "QuantizeLinear", "DequantizeLinear"
_LEVELS = np.iinfo(np.int8)
_KEEPING = ("Flatten", "Identity", "MaxPool", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


@rewrite(_Q, "Reshape", "Squeeze", "Transpose", kind=Kind.FOR_SPEED)
def store_quantised_weights(node: Node, op: Emitter) -> Replacement:
    """Stores weights that the graph quantises as their int8 levels, in the layout in which their layer reads them."""
    if node.op == _Q:
        values = constant(node.inputs[0])
        if (
            values is None
            or not is_native(node)
            or (scale := _scale_of(node)) is None
            or node.outputs[0].dtype != np.int8
        ):
            return None
        return op.const(np.rint(values.astype(np.float32) / scale).clip(_LEVELS.min, _LEVELS.max), np.int8)
    source, shape = producer(node.inputs[0], _DQ), node.outputs[0].shape
    if source is None or (weights := _Weights.of(source)) is None or shape is None:
        return None
    levels, axis = weights.levels, source.attrs.get("axis", 1) % weights.levels.ndim
    if node.op == "Transpose":
        order = list(node.attrs.get("perm") or range(levels.ndim)[::-1])
        levels, axis = np.ascontiguousarray(levels.transpose(order)), order.index(axis)
    elif all(isinstance(size, int) for size in shape) and list(shape[: axis + 1]) == list(levels.shape[: axis + 1]):
        levels = levels.reshape(shape)
    else:
        return None
    return op.DequantizeLinear(levels, *source.inputs[1:], axis=axis)


@rewrite("Conv", "Gemm", "MatMul", kind=Kind.ALWAYS, accuracy="rounding")
def scale_after_layer(node: Node, op: Emitter) -> Replacement:
    """Leaves a quantised layer's operands a power of two of their scales, and applies the rest to its result.

    (s * i) @ (t * j)  ->  (2^a * i) @ (2^b * j) * (s * t / 2^(a + b))

    Where TensorRT computes the layer in floats, it rounds the operands to TF32 or fp16, which would tip some results
    to the next level. These operands are exact in both.
    """
    if (found := _inexact_operands(node)) is None:
        return None
    grid, weights, axis = found
    near, weights_near = _power_of_two(grid.scale), _power_of_two(weights.scale).reshape(-1)
    factors = (grid.scale / near * weights.scale.reshape(-1).astype(np.float64) / weights_near).astype(np.float32)
    levels = op.Clip(op.Round(op.Div(node.inputs[0], np.float32(grid.scale))), *map(np.float32, (grid.low, grid.high)))
    exact = op.DequantizeLinear(weights.levels, weights_near.squeeze(), axis=axis)
    if (bias := node.input(2)) is not None:
        bias = op.Div(bias, factors) if (values := constant(bias)) is None else op.const(values / factors)
    result = op.node(node.op, op.Mul(levels, near), exact, bias, **node.attrs)
    return op.Mul(result, factors.reshape(-1, *[1] * (weights.levels.ndim - 2)) if factors.size > 1 else factors[0])


def _inexact_operands(layer: Node) -> tuple[_Grid, _Weights, int] | None:
    """If a scale of either is no power of two. The axis is that of the weights' output channels."""
    grid, dequantiser = _grid(layer.inputs[0]), producer(layer.inputs[1], _DQ)
    if grid is None or grid.zero is not None or layer.inputs[0].dtype != np.float32 or dequantiser is None:
        return None
    if (weights := _Weights.of(dequantiser)) is None or (layer.op != "Conv" and weights.levels.ndim != 2):
        return None
    axis = 0 if layer.op == "Conv" or layer.attrs.get("transB") else 1
    if weights.scale.size > 1 and weights.levels.ndim - weights.scale.ndim != axis:
        return None
    if weights.levels.ndim == 3:  # TensorRT-RTX 1.7 fails on a factor after a 1-D int8 convolution
        return None
    is_exact = all(np.array_equal(_power_of_two(scale), scale) for scale in (grid.scale, weights.scale))
    return None if is_exact else (grid, weights, axis)


def _power_of_two(scale: float | np.ndarray) -> np.ndarray:
    return np.asarray(np.exp2(np.rint(np.log2(scale))), np.float32)


@rewrite("Conv", "Gemm", "MatMul", kind=Kind.FOR_SPEED, accuracy="rounding")
def use_int8_kernels(node: Node, op: Emitter) -> Replacement:
    """Runs a layer on TensorRT's int8 kernels if its activations have a zero point, or were quantised in floats.

    The activations are shifted to the levels of symmetric int8, and what that adds is taken from the result:

    x @ w  ->  DQ(Q(x + shift)) @ w - shift * sum(w)
    """
    x, grid = node.inputs[0], _grid(node.inputs[0])
    if grid is None or x.dtype != np.float32 or not has_explicit_pads(node):
        return None
    if _inexact_operands(node) or (found := _int8_weights(op, node.inputs[1])) is None:  # the scales go first
        return None
    weights, values = found
    if node.op == "MatMul" and values.ndim != 2:
        return None
    attrs, bias, scale, zero = dict(node.attrs), node.input(2), np.float32(grid.scale), np.int8(0)
    shift = None
    if grid.zero is not None or grid.low < _LEVELS.min or grid.high > _LEVELS.max:
        steps = np.float32(_LEVELS.min - grid.low)
        shift = op.const(steps * scale) if grid.zero is None else op.Mul(op.Add(grid.zero, steps), scale)
        if any(pads := list(attrs.pop("pads", ()))):  # padding is a real zero, so it is shifted too
            x = op.Pad(x, [0, 0, *pads[: len(pads) // 2], 0, 0, *pads[len(pads) // 2 :]])
        x = op.Add(x, shift)
    x = op.DequantizeLinear(op.QuantizeLinear(x, scale, zero), scale, zero)
    if shift is None:
        return op.node(node.op, x, weights, bias, **attrs)
    summed = tuple(range(1, values.ndim)) if node.op == "Conv" else int(attrs.get("transB", 0))
    sums = values.sum(summed, dtype=np.float64) * attrs.get("alpha", 1)
    if node.op != "MatMul" and grid.zero is None and (bias is None or constant(bias) is not None):
        own = 0 if bias is None else constant(bias) * attrs.get("beta", 1)
        attrs.pop("beta", None)
        return op.node(node.op, x, weights, (own - number(shift) * sums).astype(np.float32), **attrs)
    sums = sums.reshape(-1, *[1] * (values.ndim - 2)).astype(np.float32)
    return op.Sub(op.node(node.op, x, weights, bias, **attrs), op.Mul(shift, sums))


@dataclasses.dataclass(frozen=True)
class _Grid:
    """Every value, and zero too, is `scale` times a whole number from `low` to `high`, less `zero` if there is one."""

    low: float
    high: float
    scale: float = 1.0
    zero: Tensor | None = None

    def is_within(self, low: float, high: float) -> bool:
        """Whether the values are whole numbers in this range."""
        return self.scale == 1 and self.zero is None and low <= self.low and self.high <= high


def _grid(x: Tensor) -> _Grid | None:
    """For a tensor that comes from a quantiser which is written as arithmetic."""
    if (node := producer(x)) is None:
        return None
    if node.operator == "Clip":
        low, high = number(node.input(1)), number(node.input(2))
        if low is None or high is None or low % 1 or high % 1 or not (low <= 0 <= high <= low + 255):
            return None
        return _Grid(low, high) if _is_whole(node.inputs[0]) else None
    if node.operator == "Cast":
        if (grid := _grid(node.inputs[0])) is None or x.dtype == np.float32:
            return grid
        return grid if is_integer(x) and grid.is_within(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) else None
    if node.operator not in (*_KEEPING, "Relu", "Sub", "Mul") or (grid := _grid(node.inputs[0])) is None:
        return None
    if node.op == "Mul":
        factor = number(node.inputs[1])
        return dataclasses.replace(grid, scale=grid.scale * factor) if factor is not None and factor > 0 else None
    return _less(grid, node.inputs[1]) if node.op == "Sub" else grid


def _less(grid: _Grid, zero: Tensor) -> _Grid | None:
    """A zero point is itself one of the levels."""
    if grid.scale != 1 or grid.zero is not None:
        return None
    if (value := number(zero)) is not None:
        return _Grid(grid.low - value, grid.high - value) if grid.low <= value <= grid.high and not value % 1 else None
    is_scalar = zero.shape is not None and not len(zero.shape)
    return dataclasses.replace(grid, zero=zero) if is_scalar and _grid(zero) == grid else None


def _is_whole(x: Tensor) -> bool:
    if (total := producer(x, "Add")) is not None:
        return all(map(_is_whole, total.inputs))
    if (value := number(x)) is not None:
        return not value % 1
    return producer(x, "Round") is not None or ((grid := _grid(x)) is not None and grid.scale == 1)


@dataclasses.dataclass(frozen=True)
class _Weights:
    levels: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, dequantiser: Node) -> _Weights | None:
        levels = constant(dequantiser.inputs[0])
        if levels is None or levels.dtype != np.int8 or not levels.ndim or not is_native(dequantiser):
            return None
        return None if (scale := _scale_of(dequantiser)) is None else cls(levels, scale)


def _scale_of(node: Node) -> np.ndarray | None:
    """Of a Q or DQ of constants, shaped to broadcast. None if it goes by blocks."""
    scale, rank = node.inputs[1].values.astype(np.float32), node.inputs[0].values.ndim
    if node.attrs.get("block_size") or "output_dtype" in node.attrs:
        return None
    return (
        scale.reshape(())
        if scale.size == 1
        else scale.reshape(-1, *[1] * (rank - 1 - node.attrs.get("axis", 1) % rank))
    )


def _int8_weights(op: Emitter, weights: Tensor) -> tuple[Tensor, np.ndarray] | None:
    """The weights as the result of a DQ, and their values. An integer operator's are whole numbers in floats."""
    if (dequantiser := producer(weights, _DQ)) is not None:
        found = _Weights.of(dequantiser)
        return None if found is None else (weights, found.levels * found.scale)
    values = constant(weights)
    if values is None or not values.size or not np.array_equal(values, np.rint(values).clip(_LEVELS.min, _LEVELS.max)):
        return None
    return op.DequantizeLinear(values.astype(np.int8), np.float32(1), np.int8(0)), values
