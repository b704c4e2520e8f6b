"""Sorting and order statistics, all from TopK. NaN ranks as infinity, except in `topk`, which is a bare TopK."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from onnxtrt.symbolic.registry import decomposition, symbolic, while_tracing
from onnxtrt.symbolic.toolkit import (
    FLOAT,
    INT64,
    Size,
    Value,
    all_fixed,
    cast,
    countable,
    op,
    quotient,
    rank,
    reshaped,
    size,
    sizes,
    vector,
)


def _ranked(x: Value, axis: int, count: Size, descending: bool) -> list[Value]:
    """The first `count` in order, and their indices."""
    if not rank(x):
        return [x, cast(0, INT64)]
    axis, keys = axis % rank(x), countable(x)
    if x.dtype.is_floating_point():
        keys = op.Where(op.IsNaN(x), cast(math.inf, x.dtype), x)
    _, indices = op.TopK(keys, vector([count]), axis=axis, largest=int(descending), sorted=1)
    indices.shape = ir.Shape([(count if all_fixed(count) else None) if n == axis else d for n, d in enumerate(x.shape)])
    return [op.GatherElements(x, indices, axis=axis), indices]


@symbolic("sort")
def sort(x: Value, axis: int = -1, reverse: bool = False, *, dim: int | None = None, descending: bool = False) -> Any:
    axis = axis if dim is None else dim
    return _ranked(x, axis, size(x, axis) if rank(x) else 1, reverse or descending)


@symbolic("topk")
def top(x: Value, count: Size, axis: int, largest: bool, _: bool) -> list[Value]:
    if not rank(x):
        return [x, cast(0, INT64)]
    return list(op.TopK(countable(x), vector([count]), axis=axis % rank(x), largest=int(largest), sorted=1))


@symbolic("kthvalue")
def kth(x: Value, position: Size, axis: int, keep: bool) -> list[Value]:
    ranked = _ranked(x, axis, position, False)
    place = vector([position - 1]) if keep else cast(position - 1, INT64)
    return [op.Gather(item, place, axis=axis % rank(x)) for item in ranked] if rank(x) else ranked


@symbolic("median.dim")
def median(x: Value, axis: int, keep: bool) -> list[Value]:
    """The lower of two middle values; the first NaN if there is any."""
    if not rank(x):
        return kth(x, 1, axis, keep)
    values, indices = kth(x, quotient(size(x, axis) + 1, 2), axis, keep)
    if not x.dtype.is_floating_point():
        return [values, indices]
    marks, axis = cast(op.IsNaN(x), FLOAT), axis % rank(x)
    broken = op.Greater(op.ReduceMax(marks, [axis], keepdims=int(keep)), 0)
    first = op.ArgMax(marks, axis=axis, keepdims=int(keep))
    return [op.Where(broken, cast(math.nan, x.dtype), values), op.Where(broken, first, indices)]


@symbolic("median.default")
def median_of_all(x: Value) -> Value:
    return median(reshaped(x, [math.prod(sizes(x))]), 0, False)[0]


@decomposition("quantile")
@while_tracing(torch.quantile, Tensor.quantile)  # PyTorch 2.11 cannot trace it
def quantile(
    x: Tensor, q: Any, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    rows = x.flatten() if dim is None or not x.ndim else x.movedim(dim, -1)
    ordered = rows.sort(-1).values
    levels = q if isinstance(q, Tensor) else torch.scalar_tensor(q, dtype=x.dtype)
    places = levels.reshape(-1) * (rows.shape[-1] - 1)
    roundings = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}
    places = roundings[interpolation](places) if interpolation in roundings else places
    result, above = (ordered.index_select(-1, rounded.long()) for rounded in (places.floor(), places.ceil()))
    if interpolation not in roundings:
        result = result + (above - result) * (0.5 if interpolation == "midpoint" else places - places.floor())
    result = result.masked_fill(rows.isnan().any(-1, keepdim=True), math.nan).movedim(-1, 0)
    if keepdim and x.ndim:
        result = result.reshape(-1, *[1] * x.ndim) if dim is None else result.unsqueeze(dim % x.ndim + 1)
    return result if levels.ndim else result[0]
