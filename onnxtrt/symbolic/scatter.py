"""Scatters, with and without a reduction, and the index_* operators that are scatters of whole slices."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir
from torch import Tensor

from onnxtrt.symbolic.arithmetic import floor_quotient
from onnxtrt.symbolic.registry import (
    decomposition,
    symbolic,
)
from onnxtrt.symbolic.toolkit import (
    FLOAT,
    Value,
    cast,
    countable,
    filled,
    known,
    op,
    rank,
    sizes,
    vector,
    with_rank,
)

_REDUCTIONS = {
    "sum": "add",
    "add": "add",
    "mean": "add",
    "prod": "mul",
    "multiply": "mul",
    "amax": "max",
    "amin": "min",
}


def accumulating(x: Value) -> Value:
    """In a type that scatters can reduce in."""
    return cast(x, FLOAT) if x.dtype.is_floating_point() and x.dtype.itemsize < 4 else countable(x)


@symbolic("scatter")
def scatter(x: Value, axis: int, places: Value, source: Any, *, reduce: str | None = None) -> Value:
    return scatter_reduce(x, axis, places, source, reduce, include_self=True)


@symbolic("scatter_add")
def scatter_add(x: Value, axis: int, places: Value, source: Value) -> Value:
    return scatter_reduce(x, axis, places, source, "sum", include_self=True)


@symbolic("scatter_reduce")
def scatter_reduce(x: Value, axis: int, places: Value, source: Any, reduce: str | None, *, include_self: bool) -> Value:
    if 0 in list(places.shape):
        return x
    x, places = (with_rank(item, max(rank(x), 1)) for item in (x, places))
    axis, shape, source = axis % rank(x), sizes(places), _fitted(cast(source, x.dtype), places)
    if reduce is None:
        return op.ScatterElements(x, places, source, axis=axis)
    x, source, reduction = accumulating(x), accumulating(source), _REDUCTIONS[reduce]
    if not include_self:
        x = op.ScatterElements(x, places, filled(shape, _neutral(reduction, x.dtype), x.dtype), axis=axis)
    result = op.ScatterElements(x, places, source, axis=axis, reduction=reduction)
    if reduce != "mean":
        return result
    start = filled(sizes(x), int(include_self), x.dtype)
    counts = op.Max(op.ScatterElements(start, places, filled(shape, 1, x.dtype), axis=axis, reduction="add"), 1)
    return op.Div(result, counts) if x.dtype.is_floating_point() else floor_quotient(result, counts)


@decomposition("index_add.default")
def index_add(x: Tensor, axis: int, places: Tensor, source: Tensor, *, alpha: Any) -> Tensor:
    return x.scatter_add(axis, expanded(places, source, axis), source if known(alpha == 1) else source * alpha)


@decomposition("index_reduce.default")
def index_reduce(x: Tensor, axis: int, places: Tensor, source: Tensor, reduce: str, *, include_self: bool) -> Tensor:
    return x.scatter_reduce(axis, expanded(places, source, axis), source, reduce, include_self=include_self)


@decomposition("index_copy.default")
def index_copy(x: Tensor, axis: int, places: Tensor, source: Tensor) -> Tensor:
    return x.scatter(axis, expanded(places, source, axis), source)


def expanded(places: Tensor, source: Tensor, axis: int) -> Tensor:
    """An index for each element of `source`. A 1-D one runs along `axis`; others cover the leading axes."""
    if not source.ndim:
        return places.reshape(()).long()
    leading = [1] * (axis % source.ndim) if places.ndim == 1 else []
    shape = [*leading, *places.shape]
    return places.long().reshape(shape + [1] * (source.ndim - len(shape))).expand(source.shape)


def _fitted(source: Value, places: Value) -> Value:
    """PyTorch takes a number, or a source that is larger than the indices."""
    if not rank(source):
        return op.Expand(source, vector(sizes(places)))
    if source.shape == places.shape:
        return source
    return op.Slice(source, [0] * rank(places), vector(sizes(places)), list(range(rank(places))))


def _neutral(reduction: str, dtype: ir.DataType) -> Any:
    low, high = (-math.inf, math.inf) if dtype.is_floating_point() else (dtype.min, dtype.max)
    return {"add": 0, "mul": 1, "max": low, "min": high}[reduction]
