"""Scatters with a reduction, which TensorRT-RTX lacks, and TensorScatter."""

from __future__ import annotations

import math

import numpy as np

from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Node, Tensor, producer, static_shape
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import (
    ceil_div,
    check_budget,
    clamp,
    extreme,
    from_front,
    iota,
    narrow,
    place,
    reshape,
    same_size,
    within,
)

_OPERATORS = {
    "add": ("ReduceSum", "Add"),
    "mul": ("ReduceProd", "Mul"),
    "max": ("ReduceMax", "Max"),
    "min": ("ReduceMin", "Min"),
}


@rewrite("ScatterElements", "ScatterND", kind=Kind.WHEN_REJECTED)
def omit_default_reduction(node: Node, op: Emitter) -> Replacement:
    """Leave out a scatter's `reduction="none"`.

    Early releases of TensorRT 10 refuse the attribute whatever its value.
    """
    if node.attrs.get("reduction") != "none":
        return None
    return op.node(node.op, *node.inputs, **(node.attrs | {"reduction": None}))


@rewrite("ScatterElements", "ScatterND", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_scatter_reduction(node: Node, op: Emitter) -> Replacement:
    """Write a scatter with a reduction as a masked reduction, in which every target looks at every update.

    ScatterElements<reduction="add">(x, i, u)  ->  x + ReduceSum(Where(i == targets, u, 0))

    Where keeps an infinity or a NaN in its own row, and counts exact, which a product with a one-hot matrix would not.
    The work is targets times updates, so a large scatter is declined and runs outside TensorRT.
    """
    reduction = node.attrs.get("reduction", "none")
    if reduction == "none":
        return None
    data, indices, updates = node.inputs
    if reduction == "mean" and op.dtype(data).kind in "iub":
        raise Decline("it averages integers")
    axis = node.attrs.get("axis", 0) % op.rank(data)
    depth = op.dim(indices, -1) if node.op == "ScatterND" else 1
    if not isinstance(depth, int):
        raise Decline("the length of its index tuples is not fixed")
    check_budget(
        "comparing every target with every update", *op.largest(data)[axis : axis + depth], *op.largest(updates)
    )
    if op.dtype(data).kind == "b":
        data, updates = op.cast(data, np.int32), op.cast(updates, np.int32)
    if node.op == "ScatterND":
        result = _scatter_rows(op, reduction, data, indices, updates, depth)
    else:
        index = from_front(op, indices, op.dim(data, axis))
        if not all(same_size(data, updates, other) for other in range(op.rank(data)) if other != axis):
            index, updates = _widen(op, data, index, axis, -1), _widen(op, data, updates, axis, 0)
        result = _scatter(op, reduction, data, index, updates, axis)
    return op.cast(result, op.dtype(node.inputs[0]))


@rewrite("ScatterElements", kind=Kind.WHEN_REJECTED)
def lengthen_scatter_data(node: Node, op: Emitter) -> Replacement:
    """Pad the data of a scatter that has more indices than targets, and cut the result back.

    Indices may repeat, as when a mask is marked, but TensorRT takes no more of them than there are targets.
    """
    data, indices, updates = node.inputs
    rank = op.rank(data)
    axis = node.attrs.get("axis", 0) % rank
    length, count = op.dim(data, axis), op.dim(indices, axis)
    long_enough = isinstance(length, int) and isinstance(count, int) and count <= length
    lengthened = producer(data, "Pad") is not None and not isinstance(op.size("Sub", count, length), int)
    if long_enough or lengthened or node.attrs.get("reduction", "none") != "none":
        return None
    more = op.size("Max", op.size("Sub", count, length), 0)
    longer = op.Pad(data, [0] * rank + [more if other == axis else 0 for other in range(rank)])
    return narrow(op, op.ScatterElements(longer, from_front(op, indices, length), updates, axis=axis), axis, 0, length)


@rewrite("ScatterND", kind=Kind.ALWAYS)
def lengthen_scattered_rows(node: Node, op: Emitter) -> Replacement:
    """Pad the data of a ScatterND that can have more index tuples than targets, and cut the result back.

    TensorRT builds such a scatter, and then drops the tuples beyond the number of targets without a word.
    """
    data, indices, updates = node.inputs
    if node.attrs.get("reduction", "none") != "none" or producer(data, "Pad") or not (indices.shape and data.shape):
        return None
    if not isinstance(depth := indices.shape[-1], int) or not depth:
        return None
    if len(indices.shape) == 2 and any(same_size(indices, data, 0, axis) for axis in range(depth)):
        return None
    bounds = [(s, s) if (s := static_shape(x)) is not None else op.context.bounds(x.name) for x in (data, indices)]
    if not (bounds[0] and bounds[1]) or math.prod(bounds[1][1][:-1]) <= math.prod(bounds[0][0][:depth]):
        return None
    return scatter_with_room(op, data, indices, updates, depth)


def scatter_with_room(op: Emitter, data: Tensor, indices: Tensor, updates: Tensor, depth: int) -> Tensor:
    """A ScatterND into at least as many targets as it has tuples. An index outside the data stays outside."""
    rank, (length, *others) = op.rank(data), op.dims(data)
    count, per_row = op.size("Mul", *op.dims(indices)[:-1]), op.size("Max", op.size("Mul", *others[: depth - 1]), 1)
    rows = op.size("Max", ceil_div(op, count, per_row), length)
    longer = op.Pad(data, [0] * rank + [op.size("Sub", rows, length)] + [0] * (rank - 1))
    first = from_front(op, narrow(op, indices, -1, 0, 1), length)
    tuples = op.Where(within(op, first, length), first, rows)
    if depth > 1:
        tuples = op.Concat(tuples, op.cast(narrow(op, indices, -1, 1, depth), np.int64), axis=-1)
    result = narrow(op, op.ScatterND(longer, tuples, updates), 0, 0, length)
    return op.Reshape(result, [length, *others], allowzero=1)  # so that inference knows it for the data's shape


@rewrite("TensorScatter", kind=Kind.ALWAYS)
def expand_tensor_scatter(node: Node, op: Emitter) -> Replacement:
    """Write TensorScatter as GatherElements and Where, which leave the cache that came in as it was.

    TensorRT's own layer writes into its input, and has neither the circular mode nor any rank but 4.
    """
    cache, update = node.inputs[:2]
    rank = op.rank(cache)
    axis = node.attrs.get("axis", -2) % rank
    step, length = iota(op, op.dim(cache, axis), axis, rank), op.dim(update, axis)
    if node.input(2) is not None:
        step = op.Sub(step, place(op, node.inputs[2], 0, rank))
    if node.attrs.get("mode") == "circular":
        step = op.Mod(step, op.dim(cache, axis))
    written = op.GatherElements(update, op.Expand(clamp(op, step, length), op.dims(cache)), axis=axis)
    return op.Where(within(op, step, length), written, cache)


def _widen(op: Emitter, data: Tensor, tensor: Tensor, axis: int, fill: int) -> Tensor:
    """Indices and updates may be smaller than the data along the other axes."""
    rank = op.rank(data)
    ends = [0 if i == axis else op.size("Sub", op.dim(data, i), op.dim(tensor, i)) for i in range(rank)]
    return op.Pad(tensor, [0] * rank + ends, op.const(fill, op.dtype(tensor)))


def _scatter_rows(op: Emitter, reduction: str, data: Tensor, indices: Tensor, updates: Tensor, depth: int) -> Tensor:
    dims, count = op.dims(data), op.size("Mul", *op.dims(indices)[:-1])
    tuples, row = reshape(op, indices, [count, depth]), op.const([[0]], np.int64)
    for axis in range(depth):
        row = op.Add(op.Mul(row, dims[axis]), from_front(op, narrow(op, tuples, 1, axis, axis + 1), dims[axis]))
    width = op.size("Mul", *dims[depth:])
    rows = reshape(op, data, [op.size("Mul", *dims[:depth]), width])
    return reshape(op, _scatter(op, reduction, rows, row, reshape(op, updates, [count, width]), 0), dims)


def _scatter(op: Emitter, reduction: str, data: Tensor, index: Tensor, updates: Tensor, axis: int) -> Tensor:
    dtype = op.dtype(data)
    targets = op.cast(iota(op, op.dim(data, axis), axis, op.rank(data) + 1), np.int32)
    hits = op.Equal(op.Unsqueeze(op.cast(index, np.int32), [axis]), targets)
    if reduction in ("max", "min"):
        neutral = extreme(dtype, largest=reduction == "min")
    else:
        neutral = np.array(reduction == "mul", dtype)
    reduce, combine = _OPERATORS["add" if reduction == "mean" else reduction]
    gathered = op.node(reduce, op.Where(hits, op.Unsqueeze(updates, [axis]), neutral), [axis + 1], keepdims=0)
    result = op.node(combine, data, gathered)
    if reduction != "mean":
        return result
    return op.Div(result, op.cast(op.Add(op.ReduceSum(op.cast(hits, np.int32), [axis + 1], keepdims=0), 1), dtype))
