"""Functions of exponentials and logarithms, whose textbook forms overflow or lose small results."""

from __future__ import annotations

import functools
import math

import numpy as np

from onnxtrt.core import series
from onnxtrt.errors import Untranslatable
from onnxtrt.symbolic.registry import Site, symbolic
from onnxtrt.symbolic.toolkit import DOUBLE, FLOAT, Value, cast, op

_ERFC_UNDERFLOWS = 11.0  # in float32, from here on


def _widened(x: Value) -> Value:
    return x if x.dtype == DOUBLE else cast(x, FLOAT)


@symbolic("log1p", "special_log1p")
def log1p(x: Value) -> Value:
    return series.log1p(op, _widened(x))


@symbolic("expm1", "special_expm1")
def expm1(x: Value) -> Value:
    return series.expm1(op, _widened(x))


def _softplus_of_negated(magnitude: Value) -> Value:
    """log(1 + exp(-magnitude)). ONNX Runtime has Softplus only for floats narrower than doubles."""
    if magnitude.dtype == DOUBLE:
        return series.log1p(op, op.Exp(-magnitude))
    return op.Softplus(-magnitude)


@symbolic("log_sigmoid")
def log_sigmoid(x: Value) -> Value:
    x = _widened(x)
    return op.Min(x, 0.0) - _softplus_of_negated(op.Abs(x))


def log_add(x: Value, y: Value, base: float = math.e) -> Value:
    """Without overflow, and without the NaN of subtracting equal infinities."""
    x, y = _widened(x), _widened(y)
    gap = op.Where(op.Equal(x, y), cast(0, x.dtype), op.Abs(x - y))
    if base == math.e:
        return op.Max(x, y) + _softplus_of_negated(gap)
    return op.Max(x, y) + _softplus_of_negated(gap * math.log(base)) / math.log(base)


@symbolic("logaddexp", "logaddexp2")
def log_add_exp(x: Value, y: Value, *, site: Site) -> Value:
    base = 2 if site.name == "aten::logaddexp2" else math.e
    return log_add(cast(x, site.result.dtype), cast(y, site.result.dtype), base)


@symbolic("erfc", "special_erfc")
def complementary_error_function(x: Value) -> Value:
    """1 - erf(x) is 0 from x = 4 on. This is t * exp(p(t) - x**2), with t = 2 / (2 + x) and a fitted polynomial p."""
    x = _widened(x)
    start, *coefficients = _erfc_coefficients()
    t = op.Div(2.0, op.Abs(x) + 2.0)
    tail = t * op.Exp(series.polynomial(op, t, coefficients) + start - x * x)
    return op.Where(op.Less(x, 0.0), 2.0 - tail, tail)


@functools.cache
def _erfc_coefficients() -> list[float]:
    points = np.linspace(2 / (2 + _ERFC_UNDERFLOWS), 1, 200)
    exponents = [math.log(math.erfc(2 / t - 2) / t) + (2 / t - 2) ** 2 for t in points]
    return [float(item) for item in np.polynomial.polynomial.polyfit(points, exponents, 9)]


@symbolic("special_log_ndtr", "special_erfcx")
def tail_function(x: Value) -> Value:
    raise Untranslatable("ONNX's Erf cannot give its tail")
