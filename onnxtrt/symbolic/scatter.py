"""Scatters, with and without a reduction, and the index_* operators that are scatters of whole slices."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from onnxtrt.symbolic.arithmetic import floor_quotient
from onnxtrt.symbolic.embedding import without_negative_indices
from onnxtrt.symbolic.registry import symbolic
from onnxtrt.symbolic.toolkit import (
    FLOAT,
    INT64,
    Value,
    along,
    cast,
    countable,
    filled,
    is_value,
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
    """`x` in a type that scatters can reduce in."""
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
    axis, shape, source = axis % rank(x), sizes(places), _shaped_like(cast(source, x.dtype), places)
    if reduce is None:
        return without_negative_indices(op.ScatterElements(x, places, source, axis=axis))
    x, source, reduction = accumulating(x), accumulating(source), _REDUCTIONS[reduce]
    if not include_self:
        x = op.ScatterElements(x, places, filled(shape, _neutral(reduction, x.dtype), x.dtype), axis=axis)
    result = without_negative_indices(op.ScatterElements(x, places, source, axis=axis, reduction=reduction))
    if reduce != "mean":
        return result
    start = filled(sizes(x), int(include_self), x.dtype)
    counts = op.Max(op.ScatterElements(start, places, filled(shape, 1, x.dtype), axis=axis, reduction="add"), 1)
    return op.Div(result, counts) if x.dtype.is_floating_point() else floor_quotient(result, counts)


@symbolic("index_add.default")
def index_add(x: Value, axis: int, places: Value, source: Value, *, alpha: Any) -> Value:
    if is_value(alpha) or alpha != 1:
        source = cast(countable(source) * countable(cast(alpha, x.dtype)), x.dtype)
    return index_reduce(x, axis, places, source, "sum")


@symbolic("index_reduce.default", "index_copy.default")
def index_reduce(
    x: Value, axis: int, places: Value, source: Value, reduce: str | None = None, *, include_self: bool = True
) -> Value:
    source = with_rank(source, max(rank(source), 1))
    places = op.Expand(along(with_rank(cast(places, INT64), 1), axis, rank(source)), vector(sizes(source)))
    places.shape = source.shape
    return scatter_reduce(x, axis, places, source, reduce, include_self=include_self)


def _shaped_like(source: Value, places: Value) -> Value:
    """The source in the shape of the indices. PyTorch also takes a number, or a source that is larger."""
    if not rank(source):
        return op.Expand(source, vector(sizes(places)))
    if source.shape == places.shape:
        return source
    return op.Slice(source, [0] * rank(places), vector(sizes(places)), list(range(rank(places))))


def _neutral(reduction: str, dtype: ir.DataType) -> Any:
    low, high = (-math.inf, math.inf) if dtype.is_floating_point() else (dtype.min, dtype.max)
    return {"add": 0, "mul": 1, "max": low, "min": high}[reduction]
