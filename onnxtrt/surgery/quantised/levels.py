"""Quantised values as floats. Integers of 8 bits are exact in float32, and also in the TF32 of MatMul and Conv."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np

from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Tensor, constant, producer, static_shape
from onnxtrt.surgery.datatypes.arithmetic import is_clipped_to


def as_float(op: Emitter, x: Tensor) -> Tensor:
    """Weights are converted now, as constant folding leaves alone what would grow."""
    if (values := constant(x)) is not None:
        return x if values.dtype == np.float32 else op.const(values.astype(np.float32))
    cast = producer(x, "Cast")
    if cast is not None and op.dtype(x).name.endswith(("int4", "int2")) and is_clipped_to(cast.inputs[0], x.dtype):
        x = op.cast(cast.inputs[0], np.int32)  # TensorRT cannot cast to or from less than a byte
    return op.cast(x, np.float32)


def centred(op: Emitter, levels: Tensor, zero: Tensor | None) -> Tensor:
    """`levels - zero` in float32."""
    x, offset = as_float(op, levels), constant(zero)
    if zero is None or (offset is not None and not offset.astype(np.float32).any()):
        return x
    if (values := constant(x)) is not None and offset is not None:
        return op.const(values - offset.astype(np.float32))
    return op.Sub(x, as_float(op, zero))


def dequantise(op: Emitter, levels: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    x, scale = centred(op, levels, zero), as_float(op, scale)
    if constant(x) is not None and constant(scale) is not None:
        return op.const(x.values * scale.values)
    return op.Mul(x, scale)


def saturate(op: Emitter, steps: Tensor, zero: Tensor | None, dtype: np.dtype) -> Tensor:
    """Round `steps`, add the zero point and clip to the range of `dtype`."""
    if "int" not in dtype.name or dtype.itemsize > 2:
        raise Decline(f"float32 arithmetic cannot round to {dtype}")
    limits, rounded = ml_dtypes.iinfo(dtype), op.Round(steps)
    shifted = rounded if zero is None else op.Add(rounded, as_float(op, zero))
    result = op.cast(op.Clip(shifted, int(limits.min), int(limits.max)), dtype)
    result.dtype = dtype  # which inference does not give for a type that is newer than the opset
    return result


def round_to_fp8(op: Emitter, x: Tensor) -> Tensor:
    """To the nearest E4M3 value, in float32. The logarithm may err at a power of two, which either step hits."""
    kind = ml_dtypes.finfo(ml_dtypes.float8_e4m3fn)
    x = op.Clip(x, -float(kind.max), float(kind.max))
    exponent = op.Floor(op.Div(op.Log(op.Max(op.Abs(x), float(kind.smallest_normal))), math.log(2)))
    step = op.Pow(np.float32(2), op.Sub(exponent, kind.nmant))
    return op.Mul(op.Round(op.Div(x, step)), step)


def quantise(op: Emitter, x: Tensor, scale: Tensor, zero: Tensor | None, dtype: np.dtype) -> Tensor:
    return saturate(op, op.Div(as_float(op, x), as_float(op, scale)), zero, dtype)


def quantise_dynamically(op: Emitter, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """uint8 levels that span the values and 0, their scale and their zero point."""
    low, high = op.Min(op.ReduceMin(x, keepdims=0), 0), op.Max(op.ReduceMax(x, keepdims=0), 0)
    span = op.Sub(high, low)
    # 1 for an empty span. A comparison would be fused into the MatMul that follows, whose kernels take no booleans.
    scale = op.Add(op.Div(span, 255), op.Sub(1, op.Ceil(op.Min(span, 1))))
    zero = quantise(op, op.Neg(low), scale, None, np.dtype(np.uint8))
    return quantise(op, x, scale, zero, np.dtype(np.uint8)), scale, zero


def along(op: Emitter, parameter: Tensor | None, x: Tensor, axis: int, block: int = 0) -> Tensor | None:
    """A scale or zero point (per tensor, per axis or per block), shaped to broadcast against `x`."""
    if parameter is None or op.rank(parameter) == 0:
        return parameter
    if (shape := static_shape(parameter)) is not None and math.prod(shape) == 1:
        return _reshape(op, parameter, [])
    if not block:
        return _reshape(op, parameter, [-1] + [1] * (op.rank(x) - 1 - axis % op.rank(x)))
    size, parameter = op.dim(x, axis), as_float(op, parameter)
    if (values := constant(parameter)) is not None and isinstance(size, int):
        return op.const(values.take(np.arange(size) // block, axis))
    return op.Gather(parameter, op.Div(op.Range(0, op.scalar(size), 1), block), axis=axis)


def _reshape(op: Emitter, x: Tensor, shape: list[int]) -> Tensor:
    values = constant(x)
    return op.Reshape(x, shape) if values is None else op.const(values.reshape(shape))
