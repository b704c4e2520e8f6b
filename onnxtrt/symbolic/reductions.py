"""Sums, products, means and truth over axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onnxtrt.errors import Untranslatable
from onnxtrt.symbolic.registry import Site, decomposition, symbolic
from onnxtrt.symbolic.toolkit import (
    BOOL,
    FLOAT,
    INT32,
    INT64,
    Value,
    cast,
    countable,
    known,
    may_be_zero,
    op,
    rank,
    size,
    spread,
)

_FEW_COORDINATES = 16


def axes_of(x: Value, axes: Any) -> list[int]:
    """None and an empty list both mean every axis."""
    if axes is None or (isinstance(axes, (list, tuple)) and not axes):
        return list(range(rank(x)))
    return [axis % rank(x) for axis in spread(axes, 1) if rank(x)]


def _reduced(operation: Callable[..., Any], x: Value, axes: Any, keep: bool) -> Value:
    return operation(x, axes_of(x, axes), keepdims=int(keep)) if rank(x) else x


@symbolic("sum", "prod")
def reduce(x: Value, axes: Any = None, keep: bool = False, *, site: Site) -> Value:
    operation = op.ReduceSum if site.name == "aten::sum" else op.ReduceProd
    return _reduced(operation, countable(cast(x, site.result.dtype)), axes, keep)


@symbolic("mean")
def mean(x: Value, axes: Any = None, keep: bool = False, *, site: Site) -> Value:
    """The mean of nothing is NaN. ONNX leaves it undefined, and ONNX Runtime gives 0."""
    x = cast(x, site.result.dtype)
    result = _reduced(op.ReduceMean, x, axes, keep)
    if not any(may_be_zero(site.args[0].shape[axis]) for axis in axes_of(x, axes)):
        return result
    return op.Where(op.Equal(op.Size(x), 0), cast(math.nan, x.dtype), result)


@symbolic("amax", "amin", "max.default", "min.default")
def extreme(x: Value, axes: Any = None, keep: bool = False, *, site: Site) -> Value:
    return _extreme(op.ReduceMax if "max" in site.name else op.ReduceMin, countable(x), axes, keep)


def _extreme(operation: Callable[..., Any], x: Value, axes: Any, keep: bool) -> Value:
    """NaN if any element is. ReduceMax and ReduceMin pass over a NaN, depending on its place."""
    result = _reduced(operation, x, axes, keep)
    if not x.dtype.is_floating_point():
        return result
    marks = op.Where(op.IsNaN(x), cast(1, x.dtype), cast(0, x.dtype))
    return op.Where(op.Greater(_reduced(op.ReduceMax, marks, axes, keep), 0.5), cast(math.nan, x.dtype), result)


@symbolic("linalg_vector_norm")
def infinity_norm(x: Value, order: float, axes: Any, keep: bool, *, site: Site) -> Any:
    if not math.isinf(order):
        return NotImplemented
    return _extreme(op.ReduceMax if order > 0 else op.ReduceMin, op.Abs(cast(x, site.result.dtype)), axes, keep)


@symbolic("any", "all")
def truth(x: Value, axes: Any = None, keep: bool = False, *, site: Site) -> Value:
    """Counts the true or false elements, which is right for an empty tensor too."""
    flags = cast(x, BOOL)
    if isinstance(axes, (list, tuple)) and not axes:
        return flags
    is_any = site.name == "aten::any"
    count = _reduced(op.ReduceSum, cast(flags if is_any else op.Not(flags), INT32), axes, keep)
    return op.Greater(count, 0) if is_any else op.Equal(count, 0)


@symbolic("var.correction", "std.correction")
def variance(x: Value, axes: Any, *, correction: Any, keepdim: bool, site: Site) -> Value:
    x = cast(x, FLOAT) if x.dtype.itemsize < 4 else x
    centred = x - _reduced(op.ReduceMean, x, axes, True)
    count = cast(math.prod(size(x, axis) for axis in axes_of(x, axes)), x.dtype)
    freedom = op.Max(count - cast(1 if correction is None else correction, x.dtype), 0)
    result = _reduced(op.ReduceSum, centred * centred, axes, keepdim) / freedom
    return op.Sqrt(result) if site.name == "aten::std" else result


@symbolic("max.dim", "min.dim")
def extreme_and_place(x: Value, axis: int, keep: bool, *, site: Site) -> list[Value]:
    if not rank(x):
        return [x, cast(0, INT64)]
    name, x = site.name.removeprefix("aten::").title(), countable(x)
    place = getattr(op, f"Arg{name}")(x, axis=axis % rank(x), keepdims=int(keep))
    return [extreme(x, axis, keep, site=site), place]


@decomposition("cdist", "_cdist_forward")
def distances(x: Tensor, y: Tensor, power: float, _: Any) -> Tensor:
    """Computed from the differences, since expanding the square cancels badly, above all in TF32."""
    if not known(x.shape[-1] <= _FEW_COORDINATES):
        raise Untranslatable("the differences of so many coordinates would take too much memory")
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), power, -1)
