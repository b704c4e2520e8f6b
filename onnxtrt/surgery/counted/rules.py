"""What each operator does to counted tensors. A rule raises Decline for a form that it cannot do right."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxtrt.core.dtypes import is_float
from onnxtrt.ir.analysis.entries import product
from onnxtrt.ir.analysis.polynomial import Entry, Polynomial, add, at_most, divide, subtract
from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.surgery.counted.sizes import Counted, Counts, capacity, extended
from onnxtrt.surgery.indexing.idioms import extreme, from_front, full, iota, narrow, place, within
from onnxtrt.surgery.indexing.top_k import LARGEST_K

_NO_END = 2**31 - 1


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """One node. `operand` gives an input as a tensor, and `sizes` the entries of one that holds sizes."""

    node: Node
    op: Emitter
    counts: Counts
    operand: Callable[[int], Counted]
    sizes: Callable[[int], list[Entry]]

    @property
    def operands(self) -> list[Counted]:
        return [self.operand(index) for index, tensor in enumerate(self.node.inputs) if tensor.name]

    def axis(self, default: int, rank: int | None = None) -> int:
        return self.node.attrs.get("axis", default) % (rank or len(self.operand(0).dims))

    def integers(self, index: int, default: Sequence[int]) -> list[int]:
        given = self.node.input(index)
        return list(default) if given is None else self.op.known(given, "list of axes or steps").ravel().tolist()

    def again(self, *first: Tensor) -> list[Tensor]:
        """The same operator, with these tensors for its first inputs."""
        node = self.node
        rest = [self.operand(i).tensor if node.input(i) else None for i in range(len(first), len(node.inputs))]
        results = self.op.node(node.op, *first, *rest, outputs=len(node.outputs), **node.attrs)
        return results if isinstance(results, list) else [results]

    def result(self, tensor: Tensor, dims: Sequence[Entry]) -> Counted:
        return self.counts.fitted(self.op, tensor, dims)

    def carrying(self, tensors: Sequence[Tensor], counts: dict[int, Entry]) -> list[Counted]:
        """Results that have these counts, by axis, and otherwise the sizes that were inferred for them."""
        return [self.result(t, [counts.get(i, size) for i, size in enumerate(dims_of(self.op, t))]) for t in tensors]


Rule = Callable[[Step], Counted | list[Counted]]


def dims_of(op: Emitter, tensor: Tensor) -> list[Entry]:
    return [size if isinstance(size := tensor.shape[axis], int) else None for axis in range(op.rank(tensor))]


def _counts_of(x: Counted) -> dict[int, Entry]:
    return {axis: x.dims[axis] for axis in x.axes}


def _agreeing(
    step: Step, operands: Sequence[Counted], skip: int | None = None
) -> tuple[list[Counted], dict[int, Entry]]:
    """The operands with one count for each axis, counted from the back as in broadcasting, and those counts."""
    rank = max(len(x.dims) for x in operands)
    backs = {axis - len(x.dims) for x in operands for axis in x.axes} - {None if skip is None else skip - rank}
    shared = {
        back: step.counts.common(
            step.op, [x.dims[back] for x in operands if -back <= len(x.dims) and x.dims[back] != 1]
        )
        for back in sorted(backs)
    }

    def fitted(x: Counted) -> Counted:
        return step.result(x.tensor, [1 if n == 1 else shared.get(i - len(x.dims), n) for i, n in enumerate(x.dims)])

    return list(map(fitted, operands)), {rank + back: count for back, count in shared.items()}


def elementwise(step: Step) -> list[Counted]:
    operands, counts = _agreeing(step, step.operands)
    tensors = [x.tensor for x in operands]
    if step.node.op in ("Div", "Mod") and not is_float(step.op.dtype(tensors[1])):
        tensors[1] = step.counts.filled(step.op, operands[1], 1)
    return step.carrying(step.again(*tensors[: 1 if step.node.op == "Clip" else None]), counts)


def _along_other_axes(step: Step, axes: Sequence[int], keeps_them: bool = True) -> list[Counted]:
    """For an operator that works along `axes` of its first input, and treats each place on the others by itself."""
    x, *others = step.operands
    if set(axes).intersection(x.axes) or any(other.axes for other in others):
        raise Decline("it works along an axis whose size depends on the data")
    counts = {axis - (0 if keeps_them else sum(a < axis for a in axes)): x.dims[axis] for axis in x.axes}
    return step.carrying(step.again(), counts)


def _each_row(step: Step) -> list[Counted]:
    attrs, rank = step.node.attrs, len(step.operand(0).dims)
    mixes = attrs.get("transA") or attrs.get("training_mode") or attrs.get("axis", -1) % rank == 0
    if step.node.op in ("MatMul", "Gemm"):  # other operands must not have a part for each row
        mixes = mixes or any(len(x.dims) > 2 for x in step.operands[1:])
        mixes = mixes or any(len(x.dims) == 2 and x.dims[0] != 1 for x in step.operands[2:])
    return _along_other_axes(step, range(0 if mixes else 1, rank))


def _arg_extreme(step: Step) -> list[Counted]:
    x, axis, keeps = step.operand(0), step.axis(0), bool(step.node.attrs.get("keepdims", 1))
    if axis not in x.axes or step.node.attrs.get("select_last_index"):
        return _along_other_axes(step, [axis], keeps)
    last = extreme(step.op.dtype(x.tensor), largest=step.node.op == "ArgMin")
    counts = {i - (i > axis and not keeps): x.dims[i] for i in x.axes if i != axis}
    return step.carrying(step.again(step.counts.filled(step.op, x, last, [axis])), counts)


def _softmax(step: Step) -> list[Counted]:
    x = step.operand(0)
    return step.carrying(step.again(step.counts.filled(step.op, x, -np.inf, [step.axis(-1)])), _counts_of(x))


def _reduce(step: Step) -> list[Counted]:
    x, op, node = step.operand(0), step.op, step.node
    axes = [axis % len(x.dims) for axis in step.integers(1, [])]
    axes = axes or ([] if node.attrs.get("noop_with_empty_axes") else list(range(len(x.dims))))
    tensor, keeps = x.tensor, node.attrs.get("keepdims", 1)
    if set(axes).intersection(x.axes):
        if node.op not in ("ReduceMax", "ReduceMin", "ReduceSum") or op.dtype(tensor).kind == "b":
            raise Decline("it reduces an axis whose size depends on the data")
        neutral = 0 if node.op == "ReduceSum" else extreme(tensor.dtype, largest=node.op == "ReduceMin")
        tensor = step.counts.filled(op, x, neutral, axes)
    counts = {i - (0 if keeps else sum(a < i for a in axes)): x.dims[i] for i in x.axes if i not in axes}
    return step.carrying(step.again(tensor), counts)


def _cumulative_sum(step: Step) -> list[Counted]:
    x = step.operand(0)
    tensor = step.counts.filled(step.op, x, 0) if step.node.attrs.get("reverse") else x.tensor
    return step.carrying(step.again(tensor), _counts_of(x))


def _transpose(step: Step) -> Counted:
    dims = step.operand(0).dims
    return step.result(step.again()[0], [dims[axis] for axis in step.node.attrs.get("perm", range(len(dims))[::-1])])


def _unsqueeze(step: Step) -> Counted:
    dims, added = list(step.operand(0).dims), step.integers(1, [])
    for axis in sorted(axis % (len(dims) + len(added)) for axis in added):
        dims.insert(axis, 1)
    return step.result(step.again()[0], dims)


def _squeeze(step: Step) -> list[Counted]:
    rank = len(step.operand(0).dims)
    return _along_other_axes(step, [axis % rank for axis in step.integers(1, []) or range(rank)], keeps_them=False)


def _reshape(step: Step) -> Counted:
    """The real elements stay in front if no count has more than the same fixed sizes before it."""
    x, node = step.operand(0), step.node
    if node.op == "Flatten":
        dims = [product(list(x.dims[: (axis := node.attrs.get("axis", 1))])), product(list(x.dims[axis:]))]
    else:
        dims = [x.dims[i] if n == 0 and not node.attrs.get("allowzero") else n for i, n in enumerate(step.sizes(1))]
    if -1 in dims:
        dims[dims.index(-1)] = divide(product(list(x.dims)), product([size for size in dims if size != -1]))
    if None in dims or None in x.dims:
        raise Decline("its sizes do not follow from the counts")
    axes = [axis for axis, size in enumerate(dims) if isinstance(size, Polynomial)]
    if len(axes) > 1 or len(x.axes) > 1:
        raise Decline("more than one of its sizes depends on the data")
    outer = [capacity(product(list(sizes[: at[0]]))) for sizes, at in ((x.dims, x.axes), (dims, axes)) if at]
    if len(set(outer)) != 1:
        raise Decline("it would mix real rows with padding")
    totals = [divide(product(list(sizes)), outer[0]) for sizes in (x.dims, dims)]
    step.counts.common(step.op, totals)
    tensor = x.tensor
    if len(set(map(capacity, totals))) > 1:
        tensor = step.result(step.op.Reshape(tensor, [outer[0], -1]), [outer[0], totals[1]]).tensor
    return step.result(step.op.Reshape(tensor, list(map(capacity, dims)), allowzero=1), dims)


def _expand(step: Step) -> list[Counted]:
    dims = step.sizes(1)
    like = Counted(full(step.op, list(map(capacity, dims)), 0, np.dtype(np.int32)), dims)
    (x, like), counts = _agreeing(step, [step.operand(0), like])
    return step.carrying([step.op.Expand(x.tensor, list(map(capacity, like.dims)))], counts)


def _constant_of_shape(step: Step) -> Counted:
    dims = step.sizes(0)
    return step.result(step.again(step.op.vector(list(map(capacity, dims))))[0], dims)


def _range(step: Step) -> Counted:
    (start,), (limit,), (delta,) = map(step.sizes, range(3))
    if not isinstance(start, int) or delta != 1:
        raise Decline("its start depends on the data, or its step is not 1")
    count = step.counts.extreme(step.op, "Max", subtract(limit, start), 0)
    return step.result(step.op.const(np.arange(capacity(count)) + start, step.node.inputs[0].dtype), [count])


def _concat(step: Step) -> list[Counted]:
    op, axis = step.op, step.axis(0)
    parts, counts = _agreeing(step, step.operands, skip=axis)
    joined = op.Concat(*(x.tensor for x in parts), axis=axis)
    if any(axis in x.axes for x in parts):
        counts[axis] = functools.reduce(add, [x.dims[axis] for x in parts])
        index = numbers = iota(op, capacity(counts[axis]))
        real: Entry = 0
        for x in parts[:-1]:  # each row skips the padding of the parts before its own
            real = add(real, x.dims[axis])
            if axis in x.axes:
                gap = step.counts.value(op, subtract(capacity(x.dims[axis]), x.dims[axis]))
                index = op.Add(index, op.Where(op.Less(numbers, step.counts.value(op, real)), 0, gap))
        joined = op.Gather(joined, op.Min(index, joined.shape[axis] - 1), axis=axis) if index is not numbers else joined
    return step.carrying([joined], counts)


def _slice(step: Step) -> Counted:
    x, op, counts = step.operand(0), step.op, step.counts
    starts, ends = step.sizes(1), step.sizes(2)
    axes, strides = step.integers(3, range(len(starts))), step.integers(4, [1] * len(starts))
    tensor, dims = x.tensor, list(x.dims)

    def position(index: Entry, size: Entry) -> Entry:
        if at_most(index, -1):
            return 0 if at_most(index, -_NO_END) else counts.extreme(op, "Max", add(index, size), 0)
        if not at_most(0, index):
            raise Decline("the sign of one of its bounds depends on the data")
        return size if at_most(_NO_END, index) else counts.extreme(op, "Min", index, size)

    for start, end, axis, stride in zip(starts, ends, axes, strides, strict=True):
        if not any(isinstance(size, Polynomial) for size in (start, end, dims[axis])):
            tensor = op.Slice(tensor, [start], [end], [axis], [stride])
            dims[axis] = dims_of(op, tensor)[axis]
            continue
        if stride != 1:
            raise Decline("it takes steps along an axis whose size depends on the data")
        first, last = position(start, dims[axis]), capacity(dims[axis]) - 1
        dims[axis] = counts.extreme(op, "Max", subtract(position(end, dims[axis]), first), 0)
        if first != 0:
            index = op.Add(iota(op, capacity(dims[axis])), counts.value(op, first))
            tensor = op.Gather(tensor, op.Min(index, last), axis=axis)
    return step.result(tensor, dims)


def _pad(step: Step) -> Counted:
    x, op, pads = step.operand(0), step.op, step.sizes(1)
    axes = [axis % len(x.dims) for axis in step.integers(3, range(len(x.dims)))]
    if step.node.attrs.get("mode", "constant") != "constant" or op.dtype(x.tensor).kind == "b":
        raise Decline("it does not pad numbers with a constant")
    fill = step.operand(2).tensor if step.node.input(2) else op.const(0, x.tensor.dtype)
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if (before, after) == (0, 0):
            continue
        if not isinstance(before, int) or before < 0:
            raise Decline("the padding in front depends on the data, or is negative")
        size = add(add(x.dims[axis], before), after)
        if not at_most(0, size):
            raise Decline("it may remove more rows than there are")
        room = max(capacity(size) - before - capacity(x.dims[axis]), 0)
        tensor = op.Pad(step.counts.filled(op, x, fill, [axis]), [before, room], fill, [axis])
        x = step.result(tensor, [size if index == axis else own for index, own in enumerate(x.dims)])
    return x


def _checked(step: Step, indices: Counted, size: Entry) -> Tensor:
    """Indices into an axis of `size`, with 0 in their padding. One past a count makes the original raise."""
    op, counts = step.op, step.counts
    if not isinstance(size, Polynomial):
        return counts.filled(op, indices, 0)

    def check() -> Tensor:
        end = counts.value(op, size) if indices.dims else op.Squeeze(counts.value(op, size), [0])
        index = from_front(op, indices.tensor, end)
        inside = within(op, index, end)
        counts.fail_if(op, counts.filled(op, Counted(op.Not(inside), indices.dims), False))
        return op.Where(inside, index, 0)

    return counts.once(("indices", indices.tensor.name, size), check)


def _gather(step: Step) -> Counted:
    (x, indices), axis = step.operands, step.axis(0)
    tensor = step.again(x.tensor, _checked(step, indices, x.dims[axis]))[0]
    return step.result(tensor, [*x.dims[:axis], *indices.dims, *x.dims[axis + 1 :]])


def _beside(step: Step, x: Counted, indices: Counted, axis: int) -> Counted:
    """For an operator that pairs each index with the elements of `x` at its own place on the other axes."""
    dims = list(indices.dims)
    for other in {*x.axes, *indices.axes} - {axis}:
        dims[other] = step.counts.common(step.op, [x.dims[other], dims[other]])
    return step.result(indices.tensor, dims)


def _gather_elements(step: Step) -> Counted:
    x, axis = step.operand(0), step.axis(0)
    indices = _beside(step, x, step.operand(1), axis)
    return step.result(step.again(x.tensor, _checked(step, indices, x.dims[axis]))[0], indices.dims)


def _scatter_elements(step: Step) -> Counted:
    """The padding of the updates goes to a spare row."""
    (x, indices, updates), op, axis = step.operands, step.op, step.axis(0)
    indices = _beside(step, x, indices, axis)
    for pair in zip(indices.dims, updates.dims, strict=True):
        if any(isinstance(size, Polynomial) for size in pair):
            step.counts.common(op, pair)
    places, values = _checked(step, indices, x.dims[axis]), step.result(updates.tensor, indices.dims).tensor
    if (real := step.counts.real(op, indices, [axis])) is None:
        return step.result(step.again(x.tensor, places, values)[0], x.dims)
    rows = op.dim(x.tensor, axis)
    places = op.Where(real, from_front(op, op.cast(places, np.int64), rows), rows)
    longer = extended(op, x.tensor, axis, op.size("Add", rows, 1))
    result = narrow(op, step.again(longer, places, values)[0], axis, 0, rows)
    result.shape = list(x.tensor.shape)
    return step.result(result, x.dims)


def _checked_tuples(step: Step, x: Counted, indices: Counted) -> Tensor:
    if not isinstance(depth := indices.dims[-1], int) or step.node.attrs.get("batch_dims"):
        raise Decline("it has batch dimensions, or the length of its indices varies")
    if depth == 1 or not any(axis < depth for axis in x.axes):
        return _checked(step, indices, x.dims[0])
    columns = (Counted(narrow(step.op, indices.tensor, -1, i, i + 1), [*indices.dims[:-1], 1]) for i in range(depth))
    return step.op.Concat(*(_checked(step, *pair) for pair in zip(columns, x.dims, strict=False)), axis=-1)


def _gather_nd(step: Step) -> Counted:
    x, indices = step.operands
    tensor = step.again(x.tensor, _checked_tuples(step, x, indices))[0]
    return step.result(tensor, [*indices.dims[:-1], *x.dims[capacity(indices.dims[-1]) :]])


def _scatter_nd(step: Step) -> Counted:
    """The padding of the updates goes to a spare row."""
    (x, indices, updates), op, counts = step.operands, step.op, step.counts
    tuples, front = _checked_tuples(step, x, indices), indices.dims[:-1]
    wanted = [*front, *x.dims[capacity(indices.dims[-1]) :]]
    for pair in zip(wanted, updates.dims, strict=True):
        if any(isinstance(size, Polynomial) for size in pair):
            counts.common(op, pair)
    values = step.result(updates.tensor, wanted).tensor
    if (real := counts.real(op, indices)) is None:
        return step.result(step.again(x.tensor, tuples, values)[0], x.dims)
    rows, is_first = op.dim(x.tensor, 0), np.arange(capacity(indices.dims[-1])) == 0
    tuples = op.Where(op.And(op.Less(tuples, 0), is_first), op.Add(tuples, rows), tuples)
    tuples = op.Where(real, tuples, op.Mul(is_first.astype(np.int64), rows))
    spare = full(op, [1, *op.dims(x.tensor)[1:]], 0, op.dtype(x.tensor))
    result = narrow(op, step.again(op.Concat(x.tensor, spare, axis=0), tuples, values)[0], 0, 0, rows)
    result.shape = list(x.tensor.shape)
    return step.result(result, x.dims)


def _top_k(step: Step) -> list[Counted]:
    """Padding sorts last. A real element that ties with it could lose its place, so that call is incomplete."""
    x, op, counts, axis = step.operand(0), step.op, step.counts, step.axis(-1)
    (k,), length = step.sizes(1), x.dims[axis]
    last = extreme(op.dtype(x.tensor), largest=not step.node.attrs.get("largest", 1))
    if (most := min(capacity(k), capacity(length))) > LARGEST_K or not at_most(0, k):
        raise Decline(f"it may have to sort more than {LARGEST_K:,} rows")
    if not at_most(k, length):
        counts.fail_if(op, op.Greater(counts.value(op, k), counts.value(op, length)))
    attrs = step.node.attrs | {"sorted": 1}
    tensors = op.TopK(counts.filled(op, x, last, [axis]), [most], outputs=2, **attrs)
    results = step.carrying(tensors, _counts_of(x) | {axis: k})
    if axis in x.axes:
        beyond = op.GreaterOrEqual(results[1].tensor, counts.value(op, length))
        counts.fail_if(op, counts.filled(op, Counted(beyond, results[1].dims), False))
    return results


def _roi_align(step: Step) -> list[Counted]:
    if step.operand(0).axes:
        raise Decline("the size of its features depends on the data")
    x, *rest = step.operands
    count = step.counts.common(step.op, [each.dims[0] for each in rest])
    boxes, images = (step.counts.filled(step.op, step.result(t.tensor, [count, *t.dims[1:]]), 0) for t in rest)
    return step.carrying(step.again(x.tensor, boxes, images), {0: count})


def _non_zero(step: Step) -> Counted:
    x, op = step.operand(0), step.op
    if not x.dims:
        raise Decline("its input is a scalar")
    most = math.prod(op.largest(step.node.inputs[0])[i] if n is None else capacity(n) for i, n in enumerate(x.dims))
    mask = step.counts.filled(op, Counted(op.cast(x.tensor, bool), x.dims), False)
    found = step.counts.positions(op, op.Reshape(mask, [-1]), most)
    rest, rows = found.tensor, []
    for size in op.dims(mask)[:0:-1]:
        size = op.size("Max", size, 1)
        rows.append(op.Sub(rest, op.Mul(whole := op.Div(rest, size), size)))
        rest = whole
    return step.result(
        op.Concat(*(place(op, row, 1, 2) for row in (rest, *rows[::-1])), axis=0), [len(x.dims), *found.dims]
    )


def _by_name(text: str, rule: Rule) -> dict[str, Any]:
    return dict.fromkeys(text.split(), rule)


RULES: dict[str, Rule] = {
    **_by_name("ArgMax ArgMin", _arg_extreme),
    **_by_name("AveragePool BatchNormalization Conv ConvTranspose Gemm GlobalAveragePool GlobalMaxPool", _each_row),
    **_by_name("GroupNormalization InstanceNormalization LayerNormalization MatMul MaxPool", _each_row),
    **_by_name("Div Mod", elementwise),
    **_by_name("Flatten Reshape", _reshape),
    **_by_name("LogSoftmax Softmax", _softmax),
    **_by_name("ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum", _reduce),
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "CumSum": _cumulative_sum,
    "Expand": _expand,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "NonZero": _non_zero,
    "Pad": _pad,
    "Range": _range,
    "RoiAlign": _roi_align,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "Split": lambda step: _along_other_axes(step, [step.axis(0)]),
    "Squeeze": _squeeze,
    "TopK": _top_k,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
