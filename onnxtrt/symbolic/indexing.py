"""Reading and writing with tensors as indices, masks included."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from onnxtrt.errors import Untranslatable
from onnxtrt.symbolic.assign import SELECTED, assign_masked
from onnxtrt.symbolic.embedding import without_negative_indices
from onnxtrt.symbolic.registry import decomposition, symbolic
from onnxtrt.symbolic.scatter import accumulating
from onnxtrt.symbolic.toolkit import BOOL, INT64, Value, cast, join, op, rank, reshaped, size, transposed, with_rank


@symbolic("index.Tensor", "_unsafe_index.Tensor")
def index(x: Value, indices: Sequence[Value | None]) -> Value:
    if _is_one_mask(indices):
        result = op.GatherND(x, op.Transpose(op.NonZero(cast(indices[0], BOOL)), perm=[1, 0]))
        result.meta[SELECTED] = indices[0], x
        return result
    by_axis = _by_axis(x, indices)
    if len(by_axis) == 1:
        ((axis, places),) = by_axis.items()
        return without_negative_indices(op.Gather(x, places, axis=axis))
    coordinates = _coordinates(by_axis)
    gathered = without_negative_indices(op.GatherND(transposed(x, _indexed_first(x, by_axis)), coordinates))
    return transposed(gathered, _result_order(x, by_axis))


@symbolic("index_put", "_unsafe_index_put")
def index_put(x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool, *_: Any) -> Value:
    values = cast(values, x.dtype)
    given = [axis for axis, item in enumerate(indices) if item is not None]
    if len(given) == 1 and _is_mask(indices[given[0]]):
        return assign_masked(x, given[0], cast(indices[given[0]], BOOL), values, accumulate)
    by_axis = _by_axis(x, indices)
    order, result_order = _indexed_first(x, by_axis), _result_order(x, by_axis)
    values = transposed(with_rank(values, len(result_order)), np.argsort(result_order).tolist())
    coordinates, data = _coordinates(by_axis), transposed(x, order)
    shape = join([op.Shape(coordinates, end=-1), op.Shape(data, start=len(by_axis))], 0)
    updates = op.Expand(values, shape)
    if accumulate:
        data = op.ScatterND(accumulating(data), coordinates, accumulating(updates), reduction="add")
    else:
        data = op.ScatterND(data, coordinates, updates)
    return transposed(without_negative_indices(data), np.argsort(order).tolist())


@symbolic("index_select")
def index_select(x: Value, axis: int, places: Value) -> Value:
    if not rank(x):
        return x
    places = places if rank(places) else reshaped(places, [1])
    return without_negative_indices(op.Gather(x, places, axis=axis % rank(x)))


@decomposition("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


@symbolic("nonzero", "argwhere")
def nonzero(x: Value) -> Value:
    if not rank(x):
        raise Untranslatable("ONNX counts a 0-D tensor as 1-D")
    return op.Transpose(op.NonZero(cast(x, BOOL)), perm=[1, 0])


def _is_mask(item: Value | None) -> bool:
    return item is not None and item.dtype in (BOOL, ir.DataType.UINT8)


def _is_one_mask(indices: Sequence[Value | None]) -> bool:
    return _is_mask(indices[0]) and rank(indices[0]) > 0 and all(item is None for item in indices[1:])


def _by_axis(x: Value, indices: Sequence[Value | None]) -> dict[int, Value]:
    """The indices of each indexed axis, as integers that are not negative."""
    found, axis = dict[int, Value](), 0
    for item in indices:
        if _is_mask(item):
            if not rank(item):
                raise Untranslatable("it indexes with a 0-D mask")
            hits = op.NonZero(cast(item, BOOL))
            found |= {axis + row: op.Gather(hits, row) for row in range(rank(item))}
            axis += rank(item) - 1
        elif item is not None:
            places = cast(item, INT64)
            found[axis] = op.Where(op.Less(places, 0), places + size(x, axis), places)
        axis += 1
    return found


def _coordinates(by_axis: dict[int, Value]) -> Value:
    columns = list(by_axis.values())
    if len(columns) > 1:
        zeros = functools.reduce(op.Add, columns) * 0
        columns = [column + zeros for column in columns]
    return join([op.Unsqueeze(column, [-1]) for column in columns], -1)


def _indexed_first(x: Value, by_axis: dict[int, Value]) -> list[int]:
    return [*by_axis, *(axis for axis in range(rank(x)) if axis not in by_axis)]


def _result_order(x: Value, by_axis: dict[int, Value]) -> list[int]:
    """The indices' axes come first, unless the indexed axes are neighbours: then they take those axes' place."""
    count = max(map(rank, by_axis.values()))
    others = list(range(count, count + rank(x) - len(by_axis)))
    place = min(by_axis) if max(by_axis) - min(by_axis) == len(by_axis) - 1 else 0
    return [*others[:place], *range(count), *others[place:]]
