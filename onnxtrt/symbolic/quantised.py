"""Fake quantisation, as training leaves it, and the operators of PyTorch 2's quantisation, as Q and DQ nodes."""

from __future__ import annotations

from typing import Any

import torch

from onnxtrt.errors import Untranslatable
from onnxtrt.symbolic.registry import Site, symbolic
from onnxtrt.symbolic.toolkit import FLOAT, Value, along, cast, is_value, op, rank, reshaped

_TYPES = (torch.int8, torch.uint8)


@torch.library.custom_op("onnxtrt::fake_quantise", mutates_args=())
def fake_quantise(
    x: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor, axis: int | None, low: int, high: int
) -> torch.Tensor:
    """Stands in a trace for PyTorch's own two operators, which do not run on fake tensors."""
    if axis is None:
        return torch.fake_quantize_per_tensor_affine(x, float(scale), int(zero), low, high)
    return torch.fake_quantize_per_channel_affine(x, scale, zero, axis, low, high)


fake_quantise.register_fake(lambda x, *_: torch.empty_like(x))


@symbolic("onnxtrt::fake_quantise")
def quantise_and_dequantise(x: Value, scale: Value, zero: Value, axis: int | None, low: int, high: int) -> Value:
    dtype = next((each for each in _TYPES if torch.iinfo(each).min <= low and high <= torch.iinfo(each).max), None)
    if zero.dtype.is_floating_point():
        raise Untranslatable("its zero points are not whole numbers")
    if dtype is not None:
        levels = _quantised(x, scale, zero, axis, low, high, dtype)
        return cast(_dequantised(levels, scale, zero, axis), x.dtype)
    step, offset = (_broadcast(_parameter(each, axis, FLOAT), axis, x) for each in (scale, zero))
    levels = op.Clip(op.Add(op.Round(op.Div(cast(x, FLOAT), step)), offset), cast(low, FLOAT), cast(high, FLOAT))
    return cast(op.Mul(op.Sub(levels, offset), step), x.dtype)


@symbolic("quantized_decomposed::quantize_per_tensor")
def quantise(x: Value, scale: Any, zero: Any, low: int, high: int, dtype: torch.dtype) -> Value:
    return quantise_channels(x, scale, zero, None, low, high, dtype)


@symbolic("quantized_decomposed::quantize_per_channel")
def quantise_channels(x: Value, scale: Any, zero: Any, axis: int | None, low: int, high: int, dtype: Any) -> Value:
    if dtype not in _TYPES or is_value(low) or is_value(high):
        raise Untranslatable(f"ONNX quantises to the whole range of int8 or uint8, not to {dtype}")
    return _quantised(x, scale, zero, axis, low, high, dtype)


@symbolic("quantized_decomposed::dequantize_per_tensor")
def dequantise(levels: Value, scale: Any, zero: Any, low: Any, high: Any, dtype: Any, *, site: Site) -> Value:
    return dequantise_channels(levels, scale, zero, None, low, high, dtype, site=site)


@symbolic("quantized_decomposed::dequantize_per_channel")
def dequantise_channels(
    levels: Value, scale: Any, zero: Any, axis: int | None, low: Any, high: Any, dtype: Any, *, site: Site
) -> Value:
    if dtype not in (*_TYPES, torch.int32):
        raise Untranslatable(f"ONNX does not dequantise {dtype}")
    return cast(_dequantised(levels, scale, zero, axis), site.result.dtype)


def _quantised(x: Value, scale: Any, zero: Any, axis: int | None, low: int, high: int, dtype: torch.dtype) -> Value:
    """QuantizeLinear saturates at the ends of its type, so a narrower range is applied before."""
    x, step = cast(x, FLOAT), _parameter(scale, axis, FLOAT)
    for level, end, bound in ((low, torch.iinfo(dtype).min, op.Max), (high, torch.iinfo(dtype).max, op.Min)):
        if level != end:
            limit = op.Mul(op.Sub(cast(level, FLOAT), _parameter(zero, axis, FLOAT)), step)
            x = bound(x, _broadcast(limit, axis, x))
    return op.QuantizeLinear(x, step, _parameter(zero, axis, dtype), axis=axis or 0)


def _dequantised(levels: Value, scale: Any, zero: Any, axis: int | None) -> Value:
    zeros = [] if zero is None else [_parameter(zero, axis, levels.dtype)]
    return op.DequantizeLinear(levels, _parameter(scale, axis, FLOAT), *zeros, axis=axis or 0)


def _parameter(value: Any, axis: int | None, dtype: Any) -> Value:
    return reshaped(cast(value, dtype), []) if axis is None and is_value(value) else cast(value, dtype)


def _broadcast(parameter: Value, axis: int | None, x: Value) -> Value:
    return parameter if axis is None else along(parameter, axis, rank(x))
