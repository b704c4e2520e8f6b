"""Python arithmetic on dynamic sizes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from onnxtrt.errors import Untranslatable
from onnxtrt.symbolic.arithmetic import comparison, floor_quotient, floor_remainder, integer_power, truncated
from onnxtrt.symbolic.doubles import Double
from onnxtrt.symbolic.registry import Site, symbolic
from onnxtrt.symbolic.toolkit import (
    BOOL,
    FLOAT,
    INT64,
    Size,
    Value,
    cast,
    constant,
    is_value,
    known,
    op,
    rank,
    reshaped,
    select,
    size,
    sizes,
    upper_bound,
)

_ARITHMETIC = {
    operator.add: "Add",
    operator.sub: "Sub",
    operator.mul: "Mul",
    operator.truediv: "Div",
    operator.neg: "Neg",
    operator.abs: "Abs",
    torch.sym_max: "Max",
    torch.sym_min: "Min",
    operator.and_: "And",
    operator.or_: "Or",
    torch.sym_not: "Not",
}
_LINEAR = (operator.add, operator.sub, operator.mul, operator.truediv)
_ROUNDINGS: dict[Any, Any] = {
    math.floor: np.floor,
    math.ceil: np.ceil,
    math.trunc: np.trunc,
    torch.sym_int: np.trunc,
    round: np.round,
}
_LARGEST_SIZE = 2**16  # where no range is known
_LONGEST_SHAPE_TENSOR = 64  # TensorRT computes a longer one on the GPU, and the shape then counts as data-dependent
_FORMULA = "formula"  # in a float's metadata: (an integer, its fake, the float as a NumPy function of it)
_DOUBLE = "double"  # in a float's metadata: the Double that Python has in its place
_WHOLE, _ROOT_OF = "whole", "root of"  # in a float's metadata: the size that it is or is the root of, and its fake


def whole_function(length: Value, fake: Any, function: Callable[..., Any], rounding: Callable[..., Any]) -> Value:
    """`rounding(function(length))` as double arithmetic gives it, for a linear function, with integers only.

    TensorRT has no doubles, and int(90 * 0.7) is 62 in doubles but 63 in floats or fractions. So a fraction gives
    the rule, and the sizes at which doubles differ from it are listed. If they are too many, the doubles are imitated.
    """
    slope, start = (Fraction(item).limit_denominator(10**4) for item in (function(1.0) - function(0.0), function(0.0)))
    divisor = 2 * math.lcm(slope.denominator, start.denominator)
    scale = int(slope * divisor)
    offset = int(start * divisor) + {np.ceil: divisor - 1, np.round: divisor // 2}.get(rounding, 0)
    upper = upper_bound(fake)
    every = np.arange(min(upper or _LARGEST_SIZE, 2**22) + 1)
    errors = rounding(function(every.astype(np.float64))).astype(np.int64) - (every * scale + offset) // divisor
    if np.count_nonzero(errors) > _LONGEST_SHAPE_TENSOR:
        largest = None if upper is None else math.ceil(max(function(0.0), function(float(upper))))
        return _bounded(function(Double.of_integer(length)).to_integer(rounding), largest)
    total = length * scale + offset
    result = op.Div(total, divisor) if min(scale, offset) >= 0 else floor_quotient(total, cast(divisor, INT64))
    if not errors.any():
        return result
    hits = cast(op.Equal(length, constant(every[errors != 0], INT64)), INT64)
    return result + op.ReduceSum(hits * constant(errors[errors != 0], INT64), keepdims=0)


def whole_root(length: Value, fake: Any, rounding: Callable[..., Any]) -> Value:
    """`rounding(sqrt(length))` with integers only, by Newton's method from above, which at first halves its guess."""
    guess = math.isqrt(upper_bound(fake) or _LARGEST_SIZE**2) + 1
    root = cast(guess, INT64)
    for _ in range(guess.bit_length() + 2):
        root = op.Min(root, op.Div(root + op.Div(length, op.Max(root, 1)), 2))
    if rounding not in (np.ceil, np.round):
        return root
    beyond = length - root * root - (root if rounding is np.round else 0)
    return root + op.Min(op.Max(beyond, 0), 1)


def _type(*fakes: Any) -> ir.DataType:
    if any(isinstance(fake, (float, torch.SymFloat)) for fake in fakes):
        return FLOAT
    return BOOL if all(isinstance(fake, (bool, torch.SymBool)) for fake in fakes) else INT64


def _formula(item: Value, fake: Any) -> tuple[Value, Any, Callable[..., Any]] | None:
    return (item, fake, lambda x: x) if isinstance(fake, torch.SymInt) and known(fake >= 0) else item.meta.get(_FORMULA)


def _doubles(*items: Any) -> list[Double] | None:
    """The numbers exactly as Python has them, unless one comes from a tensor's data or from a root or a power."""

    def double(item: Any) -> Double | None:
        if not is_value(item):
            return Double.of(item) if math.isfinite(item) else None
        return item.meta.get(_DOUBLE) if item.dtype == FLOAT else Double.of_integer(cast(item, INT64))

    found = [exact for exact in map(double, items) if exact is not None]
    return found if len(found) == len(items) else None


def _exact_result(function: Any, x: Double, *others: Double) -> Double | None:
    if function in (torch.sym_max, torch.sym_min):
        keeps_first = op.Greater if function is torch.sym_max else op.Less
        return x.where(keeps_first((x - others[0]).mantissa, 0), others[0])
    return function(x, *others)


def _bounded(value: Value, upper: int | None) -> Value:
    """TensorRT plans memory for the largest value that it cannot rule out, and cannot see through a Double."""
    return value if upper is None else op.Min(value, upper + 1)


@symbolic("sym_size.int")
def length_of(x: Value, axis: int) -> Size:
    return size(x, axis)


@symbolic("sym_numel")
def element_count(x: Value) -> Size:
    return math.prod(sizes(x))


@symbolic("item", "_local_scalar_dense")
def item_of(x: Value) -> Value:
    return reshaped(x, []) if rank(x) else x


@symbolic(*_ARITHMETIC)
def arithmetic(*items: Any, site: Site) -> Value:
    result = getattr(op, _ARITHMETIC[site.target])(*(cast(item, _type(site.result)) for item in items))
    if site.target in _LINEAR and result.dtype == FLOAT and sum(map(is_value, items)) == 1:
        side = int(is_value(items[1]))
        formula = _formula(items[side], site.args[side])
        if formula and not (side and site.target is operator.truediv):
            inner = formula[2]
            outer = (lambda x: site.target(items[0], inner(x))) if side else lambda x: site.target(inner(x), items[1])
            result.meta[_FORMULA] = *formula[:2], outer
    if result.dtype == FLOAT and (exact := _doubles(*items)):
        result.meta[_DOUBLE] = _exact_result(site.target, *exact)
    return result


@symbolic(torch.sym_sqrt)
def square_root(item: Value, *, site: Site) -> Value:
    result, fake = op.Sqrt(cast(item, FLOAT)), site.args[0]
    result.meta[_ROOT_OF] = (item, fake) if isinstance(fake, torch.SymInt) else item.meta.get(_WHOLE)
    return result


@symbolic(torch.sym_sum)
def total(items: Sequence[Any]) -> Value:
    return functools.reduce(operator.add, items)


@symbolic(operator.pos, torch.sym_float)
def same_number(item: Value, *, site: Site) -> Value:
    if item.dtype == _type(site.result):
        return item
    result = cast(item, FLOAT)
    result.meta[_WHOLE] = (item, site.args[0]) if isinstance(site.args[0], torch.SymInt) else None
    result.meta[_FORMULA], result.meta[_DOUBLE] = _formula(item, site.args[0]), Double.of_integer(cast(item, INT64))
    return result


@symbolic(*_ROUNDINGS)
def to_integer(item: Value, digits: int | None = None, *, site: Site) -> Value:
    if digits:
        raise Untranslatable("it rounds a number to decimals")
    if item.dtype != FLOAT:
        return item
    if formula := item.meta.get(_FORMULA):
        return whole_function(formula[0], formula[1], formula[2], _ROUNDINGS[site.target])
    if square := item.meta.get(_ROOT_OF):
        return whole_root(square[0], square[1], _ROUNDINGS[site.target])
    if exact := item.meta.get(_DOUBLE):
        upper = upper_bound(site.result) if isinstance(site.result, torch.SymInt) else None
        return _bounded(exact.to_integer(_ROUNDINGS[site.target]), upper)
    return {math.floor: op.Floor, math.ceil: op.Ceil, round: op.Round}.get(site.target, truncated)(item)


@symbolic(operator.floordiv, operator.mod)
def division(x: Any, y: Any, *, site: Site) -> Value:
    x, y = cast(x, _type(site.result)), cast(y, _type(site.result))
    if x.dtype == INT64 and known(site.args[0] >= 0) and known(site.args[1] >= 0):
        return op.Div(x, y) if site.target is operator.floordiv else x - op.Div(x, y) * y
    return floor_quotient(x, y) if site.target is operator.floordiv else floor_remainder(x, y)


@symbolic(operator.pow)
def power(x: Any, y: Any, *, site: Site) -> Value:
    if not is_value(y) and y == 2 and x.dtype == FLOAT:
        return arithmetic(x, x, site=Site(operator.mul, (site.args[0],) * 2, {}, site.result))
    if isinstance(y, int) and 0 < y <= 8:
        return functools.reduce(operator.mul, [x] * y)
    if _type(site.result) == INT64:
        return integer_power(cast(x, INT64), cast(y, INT64))
    return square_root(x, site=site) if not is_value(y) and y == 0.5 else op.Pow(cast(x, FLOAT), cast(y, FLOAT))


@symbolic(operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
def compare(x: Any, y: Any, *, site: Site) -> Value:
    if _type(*site.args) == FLOAT and (exact := _doubles(x, y)):
        return comparison(site.target.__name__, (exact[0] - exact[1]).mantissa, cast(0, INT64))
    return comparison(site.target.__name__, cast(x, _type(*site.args)), cast(y, _type(*site.args)))


@symbolic(torch.sym_ite)
def choose(condition: Any, x: Any, y: Any, *, site: Site) -> Value:
    result = select(cast(condition, BOOL), cast(x, _type(site.result)), cast(y, _type(site.result)))
    if result.dtype == FLOAT and (exact := _doubles(x, y)):
        result.meta[_DOUBLE] = exact[0].where(cast(condition, BOOL), exact[1])
    return result
