"""Elementwise arithmetic, comparison and choice, with PyTorch's type promotion and rounding."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from onnxtrt.core import integers
from onnxtrt.symbolic.registry import Site, symbolic
from onnxtrt.symbolic.toolkit import (
    BOOL,
    DOUBLE,
    INT64,
    Value,
    all_fixed,
    cast,
    countable,
    filled,
    is_value,
    op,
    select,
    sizes,
)

_COMPARISONS = {
    "eq": "Equal",
    "ne": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
_HALF = torch.finfo(torch.float16)


def operands(dtype: torch.dtype, *items: Any) -> list[Value]:
    """The items in the type that PyTorch computes in. It keeps a Python number in float32 beside a float16 tensor."""
    numbers = [abs(item) for item in items if not is_value(item) and item and math.isfinite(item)]
    if dtype == torch.float16 and any(not _HALF.tiny <= number <= _HALF.max for number in numbers):
        dtype = torch.float32
    return [cast(item, torch.int32 if dtype == torch.bool else dtype) for item in items]


@symbolic("add.Tensor", "add.Scalar", "sub.Tensor", "sub.Scalar", "rsub")
def add(x: Any, y: Any, factor: Any = 1, *, alpha: Any = 1, site: Site) -> Value:
    alpha = alpha if all_fixed(factor) and factor == 1 else factor
    x, y = (y, x) if site.name == "aten::rsub" else (x, y)
    x, y, scale = operands(site.result.dtype, x, y, alpha)
    if is_value(alpha) or alpha != 1:
        y = op.Mul(y, scale)
    return op.Add(x, y) if site.name == "aten::add" else op.Sub(x, y)


@symbolic("mul.Tensor", "mul.Scalar")
def multiply(x: Any, y: Any, *, site: Site) -> Value:
    if site.result.dtype == torch.bool:
        return op.And(cast(x, BOOL), cast(y, BOOL))
    return op.Mul(*operands(site.result.dtype, x, y))


@symbolic("div", "divide", "true_divide")
def divide(x: Any, y: Any, *, rounding_mode: str | None = None, site: Site) -> Value:
    x, y = operands(site.result.dtype, x, y)
    if rounding_mode == "floor":
        return floor_quotient(x, y)
    return truncated(op.Div(x, y)) if rounding_mode == "trunc" else op.Div(x, y)


@symbolic("floor_divide")
def floor_divide(x: Any, y: Any, *, site: Site) -> Value:
    return floor_quotient(*operands(site.result.dtype, x, y))


@symbolic("remainder")
def remainder(x: Any, y: Any, *, site: Site) -> Value:
    return floor_remainder(*operands(site.result.dtype, x, y))


@symbolic("fmod")
def fmod(x: Any, y: Any, *, site: Site) -> Value:
    return _truncated_remainder(*operands(site.result.dtype, x, y))


def floor_quotient(x: Value, y: Value) -> Value:
    """Not floor(x / y): 1 // 0.1 is 9, and ONNX's integer division rounds towards zero."""
    x, y = countable(x), countable(y)
    rest = _truncated_remainder(x, y)
    if not x.dtype.is_floating_point():
        return op.Sub(op.Div(x, y), cast(_opposed(rest, y), x.dtype))
    whole = op.Sub(op.Round(op.Div(op.Sub(x, rest), y)), cast(_opposed(rest, y), x.dtype))
    quotient = op.Div(x, y)
    no_fractions = cast(2.0 ** (53 if x.dtype == DOUBLE else 32), x.dtype)
    is_whole = op.And(op.GreaterOrEqual(op.Abs(quotient), no_fractions), op.Not(op.IsInf(x)))
    return op.Where(op.Or(op.Equal(y, 0), is_whole), quotient, whole)


def floor_remainder(x: Value, y: Value) -> Value:
    x, y = countable(x), countable(y)
    rest = _truncated_remainder(x, y)
    return op.Where(_opposed(rest, y), op.Add(rest, y), rest)


def truncated(x: Value) -> Value:
    return op.Where(op.Less(x, 0), op.Ceil(x), op.Floor(x)) if x.dtype.is_floating_point() else x


def _truncated_remainder(x: Value, y: Value) -> Value:
    return op.Mod(x, y, fmod=1) if x.dtype.is_floating_point() else integers.truncated_remainder(op, x, y)


def _opposed(rest: Value, y: Value) -> Value:
    """Whether the remainder is not zero, and differs in sign from the divisor."""
    if y.const_value is not None and (y.const_value.numpy() > 0).all():
        return op.Less(rest, 0)
    return op.Or(op.And(op.Less(rest, 0), op.Greater(y, 0)), op.And(op.Greater(rest, 0), op.Less(y, 0)))


@symbolic("floor", "ceil", "trunc", "round.default")
def rounded(x: Value, *, site: Site) -> Value:
    ways = {"aten::floor": op.Floor, "aten::ceil": op.Ceil, "aten::trunc": truncated, "aten::round": op.Round}
    return ways[site.name](x) if x.dtype.is_floating_point() else x


@symbolic("pow.Tensor_Tensor", "pow.Tensor_Scalar", "pow.Scalar")
def power(x: Any, y: Any, *, site: Site) -> Value:
    base, exponent = operands(site.result.dtype, x, y)
    if base.dtype.is_floating_point():
        if not is_value(y) and abs(y) == 0.5:  # PyTorch takes a root, which differs from a power at minus infinity
            return op.Sqrt(base) if y > 0 else op.Reciprocal(op.Sqrt(base))
        return op.Pow(base, exponent)
    if is_value(y):
        return integer_power(countable(base), countable(exponent))
    return functools.reduce(op.Mul, [base] * y) if y else filled(sizes(base), 1, base.dtype)


def integer_power(base: Value, exponent: Value) -> Value:
    return integers.power(op, base, exponent)


@symbolic(*_COMPARISONS)
def compare(x: Any, y: Any, *, site: Site) -> Value:
    dtype = torch.result_type(*map(_example, site.args))
    return comparison(site.name.removeprefix("aten::"), cast(x, dtype), cast(y, dtype))


def comparison(name: str, x: Value, y: Value) -> Value:
    result = getattr(op, _COMPARISONS[name])(countable(x), countable(y))
    return op.Not(result) if name == "ne" else result


def _example(fake: Any) -> Any:
    """Something that promotes as `fake` does."""
    if isinstance(fake, Tensor):
        return torch.empty([0] * min(fake.ndim, 1), dtype=fake.dtype)
    return fake.node.pytype() if isinstance(fake, (torch.SymInt, torch.SymFloat, torch.SymBool)) else fake


@symbolic("logical_and", "logical_or", "logical_xor", "logical_not")
def logical(*items: Value, site: Site) -> Value:
    return getattr(op, site.name.rpartition("_")[2].title())(*(cast(item, BOOL) for item in items))


@symbolic("where.self", "where.Scalar", "where.ScalarSelf", "where.ScalarOther")
def where(condition: Value, x: Any, y: Any, *, site: Site) -> Value:
    return select(cast(condition, BOOL), cast(x, site.result.dtype), cast(y, site.result.dtype))


@symbolic("masked_fill")
def masked_fill(x: Value, mask: Value, fill: Any) -> Value:
    return select(cast(mask, BOOL), cast(fill, x.dtype), x)


def greater_of(x: Value, y: Value) -> Value:
    """ONNX Runtime's Max and Min misjudge int64 values from 2**31 on."""
    return op.Where(op.Less(x, y), y, x) if x.dtype == INT64 else op.Max(x, y)


def lesser_of(x: Value, y: Value) -> Value:
    return op.Where(op.Less(y, x), y, x) if x.dtype == INT64 else op.Min(x, y)


@symbolic("maximum", "max.other", "clamp_min")
def maximum(x: Value, y: Any, *, site: Site) -> Value:
    return greater_of(*map(countable, operands(site.result.dtype, x, y)))


@symbolic("minimum", "min.other", "clamp_max")
def minimum(x: Value, y: Any, *, site: Site) -> Value:
    return lesser_of(*map(countable, operands(site.result.dtype, x, y)))


@symbolic("clamp", "clip", "hardtanh")
def clamp(x: Value, low: Any, high: Any, *, site: Site) -> Value:
    x = cast(x, site.result.dtype)
    if x.dtype.is_floating_point() and None not in (low, high) and all_fixed(low, high) and low <= high:
        return op.Clip(x, cast(low, x.dtype), cast(high, x.dtype))
    x = x if low is None else maximum(x, low, site=site)
    return x if high is None else minimum(x, high, site=site)


@symbolic("relu6")
def relu6(x: Value, *, site: Site) -> Value:
    return clamp(x, 0, 6, site=site)


@symbolic("fmax", "fmin")
def extreme_number(x: Value, y: Value, *, site: Site) -> Value:
    x, y = map(countable, operands(site.result.dtype, x, y))
    if x.dtype.is_floating_point():
        x, y = op.Where(op.IsNaN(x), y, x), op.Where(op.IsNaN(y), x, y)
    return greater_of(x, y) if site.name == "aten::fmax" else lesser_of(x, y)


@symbolic("atan2", "arctan2")
def angle(y: Value, x: Value, *, site: Site) -> Value:
    y, x = operands(site.result.dtype, y, x)
    zero = cast(0, x.dtype)
    ratio = op.Where(op.And(op.IsInf(y), op.IsInf(x)), cast(1, x.dtype), op.Abs(y / x))
    slope = op.Atan(op.Where(op.And(op.Equal(y, 0), op.Equal(x, 0)), zero, ratio))
    upper = op.Where(_is_negative(x), math.pi - slope, slope)
    return op.Where(_is_negative(y), -upper, upper)


@symbolic("angle")
def angle_of_real(x: Value, *, site: Site) -> Value:
    x = cast(x, site.result.dtype)
    return op.Where(op.IsNaN(x), x, cast(op.Less(x, 0), x.dtype) * math.pi)


@symbolic("copysign")
def copy_sign(x: Value, y: Any, *, site: Site) -> Value:
    x, y = operands(site.result.dtype, x, y)
    return op.Where(_is_negative(y), -op.Abs(x), op.Abs(x))


@symbolic("isnan", "isinf", "isposinf", "isneginf", "isfinite")
def class_of_integer(x: Value, *, site: Site) -> Any:
    """For integers the answer is a constant, and TensorRT would test only floats."""
    if x.dtype.is_floating_point():
        return NotImplemented
    return filled(sizes(x), site.name == "aten::isfinite", BOOL)


@symbolic("signbit")
def sign_bit(x: Value) -> Value:
    return _is_negative(x) if x.dtype.is_floating_point() else op.Less(countable(x), 0)


@symbolic("sign", "sgn")
def sign(x: Value) -> Value:
    """PyTorch gives NaN the sign 0."""
    x = countable(x)
    return cast(op.Greater(x, 0), x.dtype) - cast(op.Less(x, 0), x.dtype)


def _is_negative(x: Value) -> Value:
    """Whether the sign bit is set, so minus zero counts as negative."""
    return op.Or(op.Less(x, 0), op.Less(op.Reciprocal(x), 0))


@symbolic("hypot")
def hypotenuse(x: Value, y: Value, *, site: Site) -> Value:
    """Computed from the ratio of the sides, since the square of a large number would overflow."""
    x, y = map(op.Abs, operands(site.result.dtype, x, y))
    ratio = op.Where(op.Equal(x, y), cast(1, x.dtype), op.Min(x, y) / op.Max(x, y))
    length = op.Max(x, y) * op.Sqrt(ratio * ratio + 1)
    return op.Where(op.Or(op.IsInf(x), op.IsInf(y)), cast(math.inf, x.dtype), length)
