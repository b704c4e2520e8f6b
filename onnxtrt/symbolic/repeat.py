"""repeat, tile and repeat_interleave."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxtrt.symbolic.registry import symbolic
from onnxtrt.symbolic.toolkit import (
    INT64,
    Size,
    Value,
    cast,
    count_to,
    cut,
    filled,
    is_value,
    op,
    rank,
    reshaped,
    size,
    sizes,
    vector,
)

_MOST_COMPARISONS = 2**22


@symbolic("repeat", "tile")
def repeat(x: Value, counts: Sequence[Size]) -> Value:
    """Repeating an axis of size 1 is a broadcast, which TensorRT fuses away."""
    counts = [1] * (rank(x) - len(counts)) + list(counts)
    if len(counts) > rank(x):
        x = op.Unsqueeze(x, list(range(len(counts) - rank(x))))
    tiles = [1 if length == 1 else count for length, count in zip(x.shape, counts, strict=True)]
    copies = [count if length == 1 else 1 for length, count in zip(x.shape, counts, strict=True)]
    for operation, factors in ((op.Tile, tiles), (op.Expand, copies)):
        if any(is_value(factor) or factor != 1 for factor in factors):
            x = operation(x, vector(factors))
    return x


@symbolic("repeat_interleave.self_int")
def interleave(x: Value, count: Size, axis: int | None) -> Value:
    x, axis = _flattened(x, axis)
    shape = sizes(x)
    shape[axis] = shape[axis] * count
    copies = [count if other == axis + 1 else 1 for other in range(rank(x) + 1)]
    return reshaped(op.Expand(op.Unsqueeze(x, [axis + 1]), vector(copies)), shape)


@symbolic("repeat_interleave.self_Tensor")
def interleave_by(x: Value, counts: Value, axis: int | None, *, output_size: Size | None) -> Value:
    x, axis = _flattened(x, axis)
    counts = op.Expand(counts, vector([size(x, axis)]))
    return op.Gather(x, sources(counts, output_size=output_size), axis=axis)


@symbolic("repeat_interleave.Tensor")
def sources(counts: Value, *, output_size: Size | None) -> Value:
    """For each place in the result, the element that it copies: how many elements end at or before it."""
    counts = cast(counts, INT64)
    total = op.ReduceSum(counts, keepdims=0) if output_size is None else output_size
    ends = op.CumSum(counts, 0)
    if is_value(total) or not isinstance(counts.shape[0], int) or total * counts.shape[0] > _MOST_COMPARISONS:
        marks = op.ScatterElements(
            filled([total + 1], 0, INT64), ends, filled(sizes(counts), 1, INT64), reduction="add"
        )
        return op.CumSum(cut(marks, 0, 0, total), 0)
    return op.ReduceSum(cast(op.LessOrEqual(ends, op.Unsqueeze(count_to(total), [1])), INT64), [1], keepdims=0)


def _flattened(x: Value, axis: int | None) -> tuple[Value, int]:
    if axis is None or not rank(x):
        return reshaped(x, [math.prod(sizes(x))]), 0
    return x, axis % rank(x)
