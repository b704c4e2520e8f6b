"""TopK beyond the 3840 elements that TensorRT's kernel can keep."""

import numpy as np

from onnxtrt.core.dtypes import is_float
from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import (
    BUDGET,
    check_budget,
    element,
    extreme,
    full,
    iota,
    move_axis,
    narrow,
)

LARGEST_K = 3840


@rewrite("TopK", kind=Kind.ALWAYS)
def expand_large_top_k(node: Node, op: Emitter) -> Replacement:
    """Sort by counting where TopK may have to keep more than 3840 elements, which TensorRT cannot.

    An element's place is the number of those that beat it, and the earlier of two equal elements wins. A long input
    is first cut down to its best K. With a K that varies, TensorRT builds the engine and fails only when it runs.
    NaN counts as infinity.
    """
    x, axis = node.inputs[0], node.attrs.get("axis", -1)
    k, length = element(op, node.inputs[1], 0), op.dim(x, axis)
    if any(isinstance(size, int) and size <= LARGEST_K for size in (k, length)):
        return None
    if not isinstance(k, int) and op.largest(node.outputs[0])[axis] <= LARGEST_K:
        return None
    longest, elements = op.largest(x)[axis], int(np.prod(op.largest(x)))
    x = move_axis(op, x, axis, -1)
    keys = _keys(op, x, node.attrs.get("largest", 1))
    if elements * longest <= BUDGET:
        order = narrow(op, _descending(op, keys), -1, 0, k)
    elif isinstance(k, int):
        check_budget("comparing the kept elements in pairs", elements // longest, k, k)
        best = _best(op, keys, k)
        order = op.GatherElements(best, _descending(op, op.GatherElements(keys, best, axis=-1)), axis=-1)
    else:
        raise Decline(f"its K varies and may pass {LARGEST_K}, and its input is too long to compare in pairs")
    return move_axis(op, op.GatherElements(x, order, axis=-1), -1, axis), move_axis(op, order, -1, axis)


def _keys(op: Emitter, x: Tensor, largest: bool) -> Tensor:
    """Numbers that are largest for the elements that are wanted."""
    if is_float(dtype := op.dtype(x)):
        x = op.Where(op.IsNaN(x), extreme(dtype, largest=True), x)
        return x if largest else op.Neg(x)
    return x if largest else op.Sub(np.array(np.iinfo(dtype).max + np.iinfo(dtype).min, dtype), x)


def _descending(op: Emitter, keys: Tensor) -> Tensor:
    """A stable argsort of the last axis."""
    length = op.dim(keys, -1)
    own, other = op.Unsqueeze(keys, [-1]), op.Unsqueeze(keys, [-2])
    earlier = op.Less(op.cast(iota(op, length, 1, 2), np.int32), op.cast(iota(op, length, 0, 2), np.int32))
    beaten = op.Or(op.Greater(other, own), op.And(op.Equal(other, own), earlier))
    return _invert(op, op.ReduceSum(op.cast(beaten, np.int32), [-1], keepdims=0), keys)


def _invert(op: Emitter, places: Tensor, like: Tensor) -> Tensor:
    """Which element is in each place, from the place of each element."""
    numbers = op.Expand(iota(op, op.dim(like, -1)), op.dims(like))
    return op.ScatterElements(numbers, places, numbers, axis=-1)


def _best(op: Emitter, keys: Tensor, k: int) -> Tensor:
    """The indices of the best k, in the input's order. Only values are taken from TopK, so its ties do not matter."""
    rest, outer = keys, op.dims(keys)[:-1]
    rounds, left = divmod(k - 1, LARGEST_K)
    for _ in range(rounds):
        taken = op.TopK(rest, [LARGEST_K], outputs=2)[1]
        lowest = full(op, [*outer, LARGEST_K], extreme(op.dtype(keys), largest=False), op.dtype(keys))
        rest = op.ScatterElements(rest, taken, lowest, axis=-1)
    threshold = op.ReduceMin(op.TopK(rest, [left + 1], outputs=2)[0], [-1])
    above, level = op.Greater(keys, threshold), op.Equal(keys, threshold)
    room = op.Sub(k, op.ReduceSum(op.cast(above, np.int64), [-1]))
    kept = op.Or(above, op.And(level, op.Less(_count_before(op, level), room)))
    ahead = _count_before(op, kept)
    places = op.Where(kept, ahead, op.Add(op.Sub(iota(op, op.dim(keys, -1)), ahead), k))
    return narrow(op, _invert(op, places, keys), -1, 0, k)


def _count_before(op: Emitter, mask: Tensor) -> Tensor:
    return op.CumSum(op.cast(mask, np.int64), op.rank(mask) - 1, exclusive=1)
