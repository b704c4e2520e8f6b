"""Sorting and order statistics, all from TopK. NaN counts as the largest value."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from onnxtrt.symbolic.registry import (
    Site,
    decomposition,
    symbolic,
)
from onnxtrt.symbolic.toolkit import (
    INT64,
    Size,
    Value,
    all_fixed,
    cast,
    countable,
    op,
    rank,
    size,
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


@decomposition("median.dim")
def median(x: Tensor, axis: int, keep: bool) -> tuple[Tensor, Tensor]:
    """The lower of two middle values; NaN if there is any."""
    values, indices = x.kthvalue((x.shape[axis] + 1) // 2 if x.ndim else 1, axis, keep)
    if not x.is_floating_point():
        return values, indices
    broken, first = x.isnan().float().max(axis, keep)
    return values.masked_fill(broken > 0, math.nan), torch.where(broken > 0, first, indices)


@decomposition("median.default")
def median_of_all(x: Tensor) -> Tensor:
    return median(x.flatten(), 0, False)[0]


@decomposition("quantile")
def quantile(x: Tensor, levels: Any, axis: int | None, keep: bool, *, interpolation: str, site: Site) -> Tensor:
    rows = x.flatten() if axis is None or not x.ndim else x.movedim(axis, -1)
    ordered = rows.sort(-1).values
    levels = levels if isinstance(levels, Tensor) else torch.scalar_tensor(levels, dtype=x.dtype)
    places = levels.reshape(-1) * (rows.shape[-1] - 1)
    roundings = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}
    places = roundings[interpolation](places) if interpolation in roundings else places
    result, above = (ordered.index_select(-1, rounded.long()) for rounded in (places.floor(), places.ceil()))
    if interpolation not in roundings:
        result = result + (above - result) * (0.5 if interpolation == "midpoint" else places - places.floor())
    result = result.masked_fill(rows.isnan().any(-1, keepdim=True), math.nan)
    return result.movedim(-1, 0).reshape(site.result.shape)
