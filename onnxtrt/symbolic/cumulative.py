"""Running sums, products and extremes. The exporter's opset has only CumSum, so the others take log2(n) rounds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnxtrt.symbolic.arithmetic import greater_of, lesser_of
from onnxtrt.symbolic.exponentials import log_add
from onnxtrt.symbolic.registry import Site, symbolic
from onnxtrt.symbolic.toolkit import INT64, Value, along, cast, count_to, countable, op, rank, size, upper_bound


def rounds_for(length: Any) -> int:
    """How many doublings it takes to reach the largest value of a fake tensor's size."""
    return ((upper_bound(length) or 2**31) - 1).bit_length()


def _scan(x: Value, axis: int, combine: Callable[[Value, Value], Value], site: Site) -> Value:
    if not rank(x):
        return x
    axis, places = axis % rank(x), count_to(size(x, axis))
    for distance in (2**power for power in range(rounds_for(site.args[0].shape[axis]))):
        earlier = op.Gather(x, op.Max(places - distance, 0), axis=axis)
        x = op.Where(along(op.Less(places, distance), axis, rank(x)), x, combine(earlier, x))
    return x


@symbolic("cumsum.default")
def running_sum(x: Value, axis: int, *, site: Site) -> Value:
    x = countable(cast(x, site.result.dtype))
    return op.CumSum(x, axis % rank(x)) if rank(x) else x


@symbolic("cumprod.default")
def running_product(x: Value, axis: int, *, site: Site) -> Value:
    return _scan(countable(cast(x, site.result.dtype)), axis, op.Mul, site)


@symbolic("cummax.default", "cummin.default")
def running_extreme(x: Value, axis: int, *, site: Site) -> list[Value]:
    """The index is that of the latest element that equals the extreme."""
    if not rank(x):
        return [x, cast(0, INT64)]
    x = countable(x)
    values = _scan(x, axis, greater_of if site.name == "aten::cummax" else lesser_of, site)
    holds = op.Or(op.Equal(x, values), op.IsNaN(x)) if x.dtype.is_floating_point() else op.Equal(x, values)
    places = op.Where(holds, along(count_to(size(x, axis)), axis, rank(x)), cast(0, INT64))
    return [values, _scan(places, axis, op.Max, site)]


@symbolic("logcumsumexp.default", "_logcumsumexp")
def running_log_sum(x: Value, axis: int, *, site: Site) -> Value:
    return _scan(x, axis, lambda earlier, own: cast(log_add(earlier, own), x.dtype), site)
