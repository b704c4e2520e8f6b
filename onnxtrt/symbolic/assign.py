"""Assignment to slices and through masks, as Pad, Concat and Where: no scatter, and no size that depends on data."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from onnxtrt.symbolic.creation import FILL
from onnxtrt.symbolic.layout import from_front
from onnxtrt.symbolic.pad import padded
from onnxtrt.symbolic.recorder import emit
from onnxtrt.symbolic.registry import Site, symbolic, while_tracing
from onnxtrt.symbolic.toolkit import (
    BOOL,
    END,
    INT32,
    Size,
    Value,
    all_fixed,
    along,
    cast,
    count_to,
    countable,
    cut,
    is_value,
    join,
    known,
    larger,
    op,
    rank,
    reshaped,
    select,
    size,
    sizes,
    smaller,
    transposed,
    with_rank,
)

SELECTED = "selected"  # in the metadata of `x[mask]`: (mask, x)

_ELEMENTWISE = {
    *("Abs", "Add", "And", "Cast", "Ceil", "Clip", "Cos", "Div", "Elu", "Equal", "Erf", "Exp", "Floor", "Gelu"),
    *("Greater", "GreaterOrEqual", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Min", "Mul", "Neg", "Not", "Or"),
    *("Pow", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Softplus", "Sqrt", "Sub", "Tanh", "Where"),
    *("IsInf", "IsNaN"),
}
_FARTHEST = 12  # nodes to look back when comparing two masks
_LONGEST_FUNCTION = 100  # nodes in a row


@symbolic("slice_scatter")
def assign_slice(x: Value, source: Value, axis: int, start: Size | None, end: Any, step: Size, *, site: Site) -> Value:
    axis, source = axis % rank(x), cast(source, x.dtype)
    length, count = size(x, axis), size(source, axis)
    if known(site.args[0].shape[axis] == site.args[1].shape[axis]):
        return source
    if all_fixed(count) and not count:
        return x
    start = (
        0
        if start is None or len(site.args) < 4
        else smaller(larger(from_front(start, site.args[3], length), 0), length)
    )
    if is_value(step) or step != 1:
        return _assign_strided(x, source, axis, start, step)
    if x.meta.get(FILL) is not None:
        return padded(source, [axis], [start, length - start - count], fill=x.meta[FILL])
    pieces = [cut(x, axis, 0, start), source, cut(x, axis, start + count, END)]
    reaches_end = end is None or (all_fixed(end) and end >= END) or pieces[2].shape[axis] == 0
    return join(pieces[int(all_fixed(start) and not start) : 2 if reaches_end else 3], axis)


@symbolic("select_scatter")
def assign_position(x: Value, source: Value, axis: int, position: Size, *, site: Site) -> Value:
    axis, length = axis % rank(x), size(x, axis)
    chosen = op.Equal(count_to(length), from_front(position, site.args[3], length))
    return select(along(chosen, axis, rank(x)), op.Unsqueeze(cast(source, x.dtype), [axis]), x)


@symbolic("diagonal_scatter")
def assign_diagonal(x: Value, source: Value, offset: int, first: int, second: int) -> Value:
    order = [axis for axis in range(rank(x)) if axis not in (first % rank(x), second % rank(x))]
    order += [first % rank(x), second % rank(x)]
    rows, columns = op.Unsqueeze(count_to(size(x, first)), [1]), count_to(size(x, second))
    spread_out = _take(cast(source, x.dtype), rows + min(offset, 0), rank(source) - 1)
    return transposed(
        select(op.Equal(rows + offset, columns), spread_out, transposed(x, order)), np.argsort(order).tolist()
    )


@while_tracing(Tensor.fill_diagonal_)
def fill_diagonal(x: Tensor, fill_value: Any, wrap: bool = False) -> Any:
    """PyTorch's own writes through `as_strided`, which cannot be made functional on a view."""
    if wrap or x.ndim != 2:
        return NotImplemented
    x.diagonal().fill_(fill_value)
    return x


@symbolic("masked_scatter")
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    shape = op.Shape(op.Equal(cast(x, BOOL), mask))
    mask = op.Expand(mask, shape)
    spread_out = _scattered(op.Reshape(mask, [-1]), op.Reshape(source, [-1]), 0)
    return select(mask, op.Reshape(spread_out, shape), x)


def assign_masked(x: Value, axis: int, mask: Value, values: Value, accumulate: bool) -> Value:
    """`x[:, mask] = values`, with `axis` colons."""
    trailing = rank(x) - axis - rank(mask)
    values = with_rank(values, axis + 1 + trailing)
    new = _unselected(values, mask, trailing) if not axis else None
    if new is None:
        rows = _scattered(op.Reshape(mask, [-1]), values, axis) if values.shape[axis] != 1 else values
        middle = sizes(mask) if rows is not values else [1] * rank(mask)
        new = reshaped(rows, [*sizes(values)[:axis], *middle, *sizes(values)[axis + 1 :]])
    if accumulate:
        new = cast(op.Add(countable(x), countable(new)), x.dtype)
    return select(op.Unsqueeze(mask, list(range(-trailing, 0))) if trailing else mask, new, x)


def _assign_strided(x: Value, source: Value, axis: int, start: Size, step: Size) -> Value:
    offsets, count = count_to(size(x, axis)) - start, size(source, axis)
    places = op.Div(offsets, step)
    chosen = op.And(op.Equal(places * step, offsets), op.And(op.GreaterOrEqual(offsets, 0), op.Less(places, count)))
    return select(along(chosen, axis, rank(x)), _take(source, places, axis), x)


def _scattered(mask: Value, values: Value, axis: int) -> Value:
    """The n-th of `values` at the place of the n-th true of a 1-D mask, and anything elsewhere."""
    return _take(values, op.CumSum(cast(mask, INT32), 0) - 1, axis)


def _take(values: Value, places: Value, axis: int) -> Value:
    """A Gather whose indices are clamped, and that has something to read where `values` is empty."""
    count = size(values, axis)
    if is_value(count) or not count:
        values = padded(values, [axis], [0, 1])
    return op.Gather(values, op.Max(op.Min(places, cast(count - 1, places.dtype)), 0), axis=axis)


def _unselected(values: Value, mask: Value, trailing: int) -> Value | None:
    """`f(x)` for values that are `f(x[mask])` with an elementwise f.

    Surgery can do this too, but a NonZero in the exported graph hides the range of every later dynamic shape.
    """
    done: dict[Value, Value | None] = {}

    def on_all_rows(value: Value, reach: int) -> Value | None:
        if value not in done:
            done[value] = repeat(value, reach)
        return done[value]

    def repeat(value: Value, reach: int) -> Value | None:
        if (selected := value.meta.get(SELECTED)) and _same(selected[0], mask, _FARTHEST):
            return selected[1] if rank(value) == trailing + 1 else None
        if rank(value) <= trailing or (rank(value) == trailing + 1 and value.shape[0] == 1):
            return value
        node = value.producer()
        if not reach or node is None or node.op_type not in _ELEMENTWISE:
            return None
        if node.op_type == "Div" and not value.dtype.is_floating_point() and node.inputs[1].const_value is None:
            return None  # the mask may be there to keep zeros out
        inputs = [item if item is None else on_all_rows(item, reach - 1) for item in node.inputs]
        if any(new is None and old is not None for new, old in zip(inputs, node.inputs, strict=True)):
            return None
        return emit(node.op_type, inputs, 1, **node.attributes)[0]

    return on_all_rows(values, _LONGEST_FUNCTION)


def _same(one: Value, other: Value, reach: int) -> bool:
    """Whether two values are computed alike, as the two masks in `x[x < 0] = -x[x < 0]` are."""
    if one is other or one is None or other is None:
        return one is other
    if one.const_value is not None and other.const_value is not None:
        return one.dtype == other.dtype and np.array_equal(one.const_value.numpy(), other.const_value.numpy())
    first, second = one.producer(), other.producer()
    if not reach or first is None or second is None or first.op_type not in _ELEMENTWISE:
        return False
    forms = [(n.op_type, len(n.inputs), {key: a.value for key, a in n.attributes.items()}) for n in (first, second)]
    return forms[0] == forms[1] and all(
        _same(a, b, reach - 1) for a, b in zip(first.inputs, second.inputs, strict=True)
    )
