"""Greedy non-maximum suppression with fixed sizes and no loop.

A box stays if no better box that stays overlaps it. Starting from all boxes, that rule is applied to all at once, a
fixed number of times, each as one product with the matrix of overlaps. Where two rounds agree on the best boxes, those
are the greedy result, because the rule has one solution. So each call can tell whether its result is exact.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container

import numpy as np

from onnxtrt.core.counts import OVERLAPS, RANKING
from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Node, Tensor, constant, number
from onnxtrt.surgery.counted.sizes import COUNT, Counted, Counts, capacity, extended
from onnxtrt.surgery.indexing.idioms import BUDGET, iota, narrow, select, treats_elements_alone
from onnxtrt.surgery.indexing.top_k import LARGEST_K

_FEWEST_CANDIDATES = 1024
_CANDIDATES_FOR_EACH_RESULT = 10
_MOST_WORK = 2**31  # elements of the matrix that all rounds together read
# TensorRT-RTX writes out shorter products term by term, and its build time then grows exponentially along a chain.
_SHORTEST_PRODUCT = 8
_RELABELLING = ("Cast", "Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze")


def suppress(node: Node, op: Emitter, counts: Counts, inputs: list[Counted], used: float, rounds: int) -> Counted:
    """NonMaxSuppression's rows of image, class and box, of which only the first `used` are ever read."""
    boxes, scores = inputs[:2]
    if set(scores.axes) - {2} or set(boxes.axes) - {1}:
        raise Decline("its number of images or classes depends on the data")
    images, classes, length = (
        op.largest(node.inputs[1])[axis] if size is None else capacity(size) for axis, size in enumerate(scores.dims)
    )
    if scores.dims[1] is None or not images * classes * length:
        raise Decline("its number of classes varies, or it has no boxes")
    most = 0 if node.input(2) is None else int(op.known(node.inputs[2], "limit on the boxes").item())
    most = int(max(min(most, length, used), 0))
    corners, keys, alive = _candidates(node, op, counts, inputs, length)

    size = min(classes * length, LARGEST_K, math.isqrt(BUDGET // 2 // images))
    if classes == 1:
        size = min(size, max(_FEWEST_CANDIDATES, _CANDIDATES_FOR_EACH_RESULT * most))
    if (rounds := min(rounds, size - 1)) * images * size**2 > _MOST_WORK:
        raise Decline(f"{rounds} rounds of suppression among {size:,} boxes would be too slow")
    order = _best_first(op, keys, size, length if classes > 1 else None)
    labels = op.Div(order, length)
    places = op.Sub(order, op.Mul(labels, length))
    among = op.GatherElements(op.cast(alive, COUNT), order, axis=1)

    rivals = op.Less(*_pairs(op, op.const(np.arange(size)[None], COUNT)))
    if classes > 1:
        rivals = op.And(rivals, op.Equal(*_pairs(op, labels)))
    sides = [op.GatherElements(side, places, axis=1) for side in corners]
    kept, before = _survivors(op, op.And(rivals, _overlaps(node, op, sides, inputs)), among, size, rounds)

    # The results are certain up to the first box that the last round changed, or that ties with one left out.
    doubtful = op.Not(op.Equal(kept, before)) if rounds < size - 1 else None
    doubts = [] if doubtful is None else [_any(op, doubtful)]
    if size < classes * length:
        doubts.append(op.Greater(op.ReduceSum(op.cast(alive, COUNT), [1]), op.ReduceSum(among, [1])))
        best = op.GatherElements(keys, order, axis=1)
        at_edge = op.And(doubts[-1], op.Equal(best, op.ReduceMin(best, [1])))
        doubtful = at_edge if doubtful is None else op.Or(doubtful, at_edge)
    if doubtful is not None:
        failed = functools.reduce(op.Or, doubts)
        if classes == 1:
            numbers = op.cast(iota(op, size, 1, 2), COUNT)
            certain = op.Less(numbers, op.ReduceMin(op.Where(doubtful, numbers, size), [1]))
            failed = op.And(failed, op.Less(op.ReduceSum(op.Where(certain, kept, 0), [1]), most))
        counts.fail_if(op, failed)

    chosen = op.Greater(kept, 0)
    if most < length and (images > 1 or classes > 1):
        earlier = op.ReduceSum(op.Where(rivals, op.Unsqueeze(kept, [2]), 0), [1], keepdims=0)
        chosen = op.And(chosen, op.Less(earlier, most))
    rows = counts.positions(op, op.Reshape(chosen, [-1]), int(min(images * min(classes * most, size), used)))
    columns = [op.cast(op.Gather(op.Reshape(each, [-1]), rows.tensor), np.int64) for each in (labels, places)]
    table = op.Concat(*(op.Unsqueeze(column, [1]) for column in (op.Div(rows.tensor, size), *columns)), axis=1)
    return counts.fitted(op, table, [*rows.dims, 3])


def _candidates(
    node: Node, op: Emitter, counts: Counts, inputs: list[Counted], length: int
) -> tuple[list[Tensor], Tensor, Tensor]:
    """The four sides of the boxes as [images, length]; keys to sort by, and who takes part, as [images, all pairs]."""
    boxes, scores = inputs[:2]
    if boxes.axes or scores.axes:
        count = counts.common(op, [boxes.dims[1], scores.dims[2]])
        boxes = counts.fitted(op, boxes.tensor, [boxes.dims[0], count, 4])
        scores = counts.fitted(op, scores.tensor, [*scores.dims[:2], count])
    corners, keys, real = boxes.tensor, scores.tensor, counts.real(op, scores)
    if keys.shape[2] != length:
        if scores.dims[2] is None:
            real = op.Less(iota(op, length, 2, 3), op.dim(keys, 2))
        corners, keys = extended(op, corners, 1, length), extended(op, keys, 2, length)
    is_nan = op.IsNaN(keys)
    alive = op.Or(is_nan, op.Not(is_nan)) if node.input(4) is None else op.Greater(keys, _setting(op, inputs[4]))
    alive = alive if real is None else op.And(alive, real)
    keys = op.Where(alive, op.Where(is_nan, np.inf, keys), -np.inf)
    a, b = narrow(op, corners, 2, 0, 2), narrow(op, corners, 2, 2, 4)
    if node.attrs.get("center_point_box"):
        ends = op.Sub(a, half := op.Mul(b, 0.5)), op.Add(a, half)
    else:
        ends = op.Min(a, b), op.Max(a, b)
    flat = [0, keys.shape[1] * length]
    return (
        [select(op, end, 2, axis) for end in ends for axis in (0, 1)],
        op.Reshape(keys, flat),
        op.Reshape(alive, flat),
    )


def _setting(op: Emitter, given: Counted) -> Tensor:
    values = constant(given.tensor)
    return op.Reshape(given.tensor, [1]) if values is None else op.const(values.reshape(()))


def _pairs(op: Emitter, x: Tensor) -> tuple[Tensor, Tensor]:
    return op.Unsqueeze(x, [2]), op.Unsqueeze(x, [1])


def _any(op: Emitter, mask: Tensor) -> Tensor:
    return op.Greater(op.ReduceMax(op.cast(mask, COUNT), [1]), 0)


def _best_first(op: Emitter, keys: Tensor, size: int, class_length: int | None) -> Tensor:
    """The indices of the best `size` keys: by class, then by falling key, then by index. TopK leaves ties open."""
    if size < keys.shape[1]:
        keys, indices = op.TopK(keys, [size], outputs=2)
    else:
        indices = op.Expand(iota(op, size, 1, 2), op.dims(keys))
    indices = op.cast(indices, COUNT)
    scores = _pairs(op, keys)
    is_worse = op.Less(*scores)
    is_worse.name = op.context.graph.names.fresh(op.source.name + RANKING)
    ahead = op.Or(is_worse, op.And(op.Equal(*scores), op.Greater(*_pairs(op, indices))))
    if class_length:
        labels = _pairs(op, op.Div(indices, class_length))
        ahead = op.Or(op.Greater(*labels), op.And(op.Equal(*labels), ahead))
    return op.ScatterElements(indices, op.ReduceSum(op.cast(ahead, COUNT), [2], keepdims=0), indices, axis=1)


def _overlaps(node: Node, op: Emitter, sides: list[Tensor], inputs: list[Counted]) -> Tensor:
    """[images, boxes, boxes]. A box without area gives 0 or NaN, and so overlaps none."""
    spans = [
        op.Max(op.Sub(op.Min(*_pairs(op, sides[axis + 2])), op.Max(*_pairs(op, sides[axis]))), 0) for axis in (0, 1)
    ]
    shared, areas = op.Mul(*spans), op.Mul(op.Sub(sides[2], sides[0]), op.Sub(sides[3], sides[1]))
    threshold = 0 if node.input(3) is None else _setting(op, inputs[3])
    result = op.Greater(op.Div(shared, op.Sub(op.Add(*_pairs(op, areas)), shared)), threshold)
    result.name = op.context.graph.names.fresh(node.name + OVERLAPS)
    return result


def _survivors(op: Emitter, suppresses: Tensor, among: Tensor, size: int, rounds: int) -> tuple[Tensor, Tensor]:
    """Ones for the boxes that stay after the last round, and after the one before. Any float type is exact enough."""
    matrix, ones = op.cast(suppresses, np.float32), op.cast(op.Greater(among, 0), np.float32)
    if (spare := _SHORTEST_PRODUCT - size) > 0:
        matrix, ones = op.Pad(matrix, [0, 0, 0, 0, spare, spare]), op.Pad(ones, [0, 0, 0, spare])
    kept = before = start = op.Unsqueeze(ones, [1])
    for _ in range(rounds):
        kept, before = op.Relu(op.Sub(start, op.MatMul(kept, matrix))), kept
    ends = (narrow(op, each, 2, 0, size) if spare > 0 else each for each in (kept, before))
    last, previous = (op.cast(op.Greater(op.Squeeze(each, [1]), 0.5), COUNT) for each in ends)
    return last, previous


def rows_used(rows: Tensor, results: Container[str]) -> float:
    """How many of the first rows of a tensor can reach the `results`, as in `keep[:300]`. Infinite if all can."""
    used, waiting, seen = 0.0, [(rows, False)], {rows.name}
    while waiting:
        tensor, is_size = waiting.pop()
        if tensor.name in results:
            return math.inf
        for reader in tensor.outputs:
            if (limit := _limit(reader, tensor, is_size)) is not None:
                used = max(used, limit)
            elif not (reader.operator in _RELABELLING if is_size else _keeps_rows(reader, tensor)):
                return math.inf
            elif (result := reader.outputs[0]).name not in seen:
                seen.add(result.name)
                waiting.append((result, is_size or reader.op == "Shape"))
    return used


def _limit(reader: Node, tensor: Tensor, is_size: bool) -> int | None:
    """The K of `rows[:K]` or of `min(len(rows), K)`."""
    if is_size:
        limits = [number(other) for other in reader.inputs if number(other) is not None]
        return max(min(limits), 0) if reader.operator == "Min" and limits else None
    if reader.operator != "Slice" or reader.inputs[0] is not tensor:
        return None
    start, end = number(reader.inputs[1]), number(reader.inputs[2])
    axis, step = (default if reader.input(i) is None else number(reader.inputs[i]) for i, default in ((3, 0), (4, 1)))
    return end if (start, axis, step) == (0, 0, 1) and end is not None and end >= 0 else None


def _keeps_rows(reader: Node, tensor: Tensor) -> bool:
    """Whether each row of the result comes from the same row of `tensor`, and from no other."""
    if reader.operator == "Shape":
        return True
    shape = reader.outputs[0].shape
    if not (shape and tensor.shape and shape[0] == tensor.shape[0]) or tensor.shape[0] in shape[1:]:
        return False
    if reader.operator in ("Gather", "GatherND") and reader.inputs[0] is not tensor:
        return not reader.attrs.get("axis") and not reader.attrs.get("batch_dims")
    if reader.operator == "Slice":
        axes = constant(reader.input(3))
        return reader.inputs[0] is tensor and axes is not None and bool((axes % len(shape)).all())
    if reader.operator in ("Gather", "Concat"):
        return bool(reader.attrs.get("axis", 0) % len(tensor.shape))
    return treats_elements_alone(reader) or reader.operator in ("Reshape", "Squeeze", "Unsqueeze")
