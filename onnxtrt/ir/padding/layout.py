"""The rules for operators that move, repeat or select elements."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from onnxtrt.ir.analysis.entries import product
from onnxtrt.ir.analysis.polynomial import Entry, at_most, divide, multiply, subtract
from onnxtrt.ir.analysis.positions import RESHAPES, Formula
from onnxtrt.ir.graph import Node, Tensor, fill_value, producer
from onnxtrt.ir.padding import intervals as iv
from onnxtrt.ir.padding.contents import FIRST, PADDED, REAL, Contents, Inexact, combine
from onnxtrt.ir.padding.flow import Flow, Rule, bounds_of

_SELECTS = "selects along that axis"


def _reshape(node: Node, flow: Flow) -> Contents:
    """A padded axis goes to the place that has as many elements in front of it."""
    x, before, after = flow[node.inputs[0]], flow.dims(node.inputs[0]), flow.dims(node.outputs[0])
    for sizes in node.inputs[1:]:
        flow.require_sizes(sizes)
    places, outer = dict(zip(sorted(x.axes), flow.growing_axes(node.outputs[0]), strict=False)), {}
    for axis in x.axes:
        if axis in places:
            outer[axis] = divide(product([*before[:axis], x.axes[axis]]), product(after[: places[axis]]))
        if axis not in places or divide(after[places[axis]], multiply(outer[axis], flow.size)) is None:
            raise Inexact("cuts that axis into pieces")
    return x.moved(len(after), places, outer)


def _transpose(node: Node, flow: Flow) -> Contents:
    x = flow[node.inputs[0]]
    order = list(node.attrs.get("perm", reversed(range(x.rank))))
    return x.moved(x.rank, {axis: order.index(axis) for axis in x.axes})


def _expand(node: Node, flow: Flow) -> Contents:
    """Also ConstantOfShape. An axis that is new holds the same values at every kind of position."""
    flow.require_sizes(node.inputs[-1])
    rank = len(node.outputs[0].shape)
    x = flow[node.inputs[0]] if node.op == "Expand" else Contents.of(0, {}, bounds_of(fill_value(node)))
    wanted = zip(reversed(flow.facts.vector(node.inputs[-1]) or []), reversed(flow.dims(node.outputs[0])), strict=False)
    if any(flow.grows(size) and size != result for size, result in wanted):
        raise Inexact("has a shape that is not known")
    x = x.widened(rank)
    return Contents.of(rank, {**dict.fromkeys(flow.growing_axes(node.outputs[0]), 1), **x.axes}, x.values)


def _tile(node: Node, flow: Flow) -> Contents:
    x, repeats = flow[node.inputs[0]], flow.facts.vector(node.inputs[1])
    flow.require_sizes(node.inputs[1])
    axes = {axis: multiply(outer, repeats[axis] if repeats else None) for axis, outer in x.axes.items()}
    return Contents.of(x.rank, {**dict.fromkeys(flow.growing_axes(node.outputs[0]), 1), **axes}, x.values)


def _concat(node: Node, flow: Flow) -> Contents:
    parts = [flow[tensor] for tensor in node.inputs]
    for part in parts:
        part.require_unpadded([node.attrs["axis"]], "joins tensors along")
    return combine(lambda *values: functools.reduce(iv.union, values), *parts)


def _split(node: Node, flow: Flow) -> Contents:
    flow.require_steady(node.input(1))
    (x := flow[node.inputs[0]]).require_unpadded([node.attrs.get("axis", 0)], "splits")
    return x


def _integers(node: Node, flow: Flow, index: int, default: Sequence[int]) -> Sequence[int]:
    if node.input(index) is None:
        return default
    if (values := flow.facts.value(node.inputs[index])) is None:
        raise Inexact("works along axes that are not known")
    return values.ravel().tolist()


def _slice(node: Node, flow: Flow) -> Contents:
    x, before, after = flow[node.inputs[0]], flow.dims(node.inputs[0]), flow.dims(node.outputs[0])
    flow.require_steady(node.inputs[1])
    flow.require_sizes(node.inputs[2])
    starts, ends = flow.facts.vector(node.inputs[1]) or [], flow.facts.vector(node.inputs[2]) or []
    axes, steps = _integers(node, flow, 3, range(len(starts))), _integers(node, flow, 4, [1] * len(starts))
    if len({len(starts), len(ends), len(axes), len(steps)}) > 1:
        raise Inexact("works along axes that are not known")
    for axis, start, end, step in zip((axis % x.rank for axis in axes), starts, ends, steps, strict=True):
        if axis not in x.axes and not flow.grows(end):
            continue
        if (start, step) == (0, 1) and after[axis] == (before[axis] if axis in x.axes else flow.size):
            if axis not in x.axes:  # the start of a table, such as that of the positions
                x = Contents.of(x.rank, {**x.axes, axis: 1}, x.values)
                flow.along.add(node)
        elif axis in x.axes and step > 0 and isinstance(start, int) and isinstance(end, int):
            x = _picked(x, axis, start, end - 1, node, flow)
        else:
            raise Inexact(_SELECTS)
    return _with_triangle(x, node, flow)


def _with_triangle(x: Contents, node: Node, flow: Flow) -> Contents:
    """In the corner of a stored causal mask, the real rows meet the padded columns only above the diagonal."""
    source = node.inputs[0]
    earlier = producer(source, "Slice")
    if earlier is not None and earlier in flow.along and set(flow.facts.vector(earlier.inputs[1]) or []) == {0}:
        source = earlier.inputs[0]
    table = flow.facts.value(source)
    if table is None or sorted(x.axes) != [x.rank - 2, x.rank - 1]:
        return x
    rows, columns = np.indices(table.shape[-2:])
    kinds = np.arange(3)[:, None, None], np.arange(3)[:, None]
    above = (kinds[0] != PADDED) & (kinds[1] == PADDED)
    values = iv.choose(above, bounds_of(table[..., columns > rows]), x.values)
    return x.holding(iv.choose(kinds[1] == FIRST, bounds_of(table[..., 0]), values))


def _picked(x: Contents, axis: int, low: float, high: float, node: Node, flow: Flow) -> Contents:
    """Positions that every call has, counted from the front."""
    if flow.dims(node.inputs[0])[axis] != flow.size or not 0 <= low <= high < flow.dimension.low:
        raise Inexact(_SELECTS)
    flow.along.add(node)
    return x.dropping(axis, x.values.take(axis, REAL if high else FIRST))


def _followed_axis(index: Tensor, formula: Formula | None, size: Entry, outer: Entry, flow: Flow) -> int:
    """The axis of `index` along which it counts through a padded axis of this size, leaving each position in place."""
    dims, inner = flow.dims(index), divide(size, multiply(outer, flow.size))
    counting = [axis for axis in formula.steps if flow.grows(dims[axis])] if formula else []
    if formula is None or len(counting) != 1 or (dims[counting[0]], formula.steps[counting[0]]) != (flow.size, inner):
        raise Inexact(_SELECTS)
    block = multiply(inner, flow.size)
    rest = {axis: step for axis, step in formula.without(counting[0]).steps.items() if divide(step, block) is None}
    least, most = Formula(formula.start, rest).ends(dims)
    if not (at_most(0, least) and at_most(most, subtract(inner, 1))) or flow.grows(most):
        raise Inexact(_SELECTS)
    return counting[0] + len(dims)


def _gather(node: Node, flow: Flow) -> Contents:
    x, index, rank = flow[node.inputs[0]], node.inputs[1], len(node.outputs[0].shape)
    axis, count = node.attrs.get("axis", 0) % x.rank, len(index.shape)
    places = {other: other if other < axis else other + count - 1 for other in x.axes}
    if axis in x.axes and flow.growing_axes(index):
        flow.along.add(node)
        size = flow.dims(node.inputs[0])[axis]
        places[axis] = axis + _followed_axis(index, flow.positions.of(index), size, x.axes[axis], flow)
        return x.moved(rank, places, {**x.axes, axis: 1})
    indices = flow[index]
    if axis in x.axes:
        x = _picked(x, axis, indices.bounds.low.min(), indices.bounds.high.max(), node, flow)
    indices = indices.moved(rank, {other: other + axis for other in indices.axes})
    return combine(lambda table, _: table, x.moved(rank, places), indices)


def _gather_elements(node: Node, flow: Flow) -> Contents:
    x, indices = flow[node.inputs[0]], flow[node.inputs[1]]
    x.require_unpadded([axis := node.attrs.get("axis", 0) % x.rank], "selects along")
    if x.axes.keys() != indices.axes.keys() - {axis}:
        raise Inexact(_SELECTS)
    return combine(lambda table, _: table, x, indices)


def _gather_nd(node: Node, flow: Flow) -> Contents:
    """The indices of a padded axis must count through it, as in `mask[rows[:, None], columns]`."""
    x, index, rank = flow[node.inputs[0]], node.inputs[1], len(node.outputs[0].shape)
    depth, count = index.shape[-1], len(index.shape) - 1
    if node.attrs.get("batch_dims") or not isinstance(depth, int):
        raise Inexact(_SELECTS)
    indices, joined = flow[index], producer(index, "Concat")
    parts = joined.inputs if joined is not None and joined.attrs["axis"] in (-1, count) else [index]
    places, outer = {axis: axis - depth + count for axis in x.axes}, dict(x.axes)
    for axis in [axis for axis in x.axes if axis < depth]:
        if len(parts) != depth or any(part.shape[-1] != 1 for part in parts):
            raise Inexact(_SELECTS)
        size = flow.dims(node.inputs[0])[axis]
        places[axis] = _followed_axis(parts[axis], flow.positions.of(parts[axis]), size, x.axes[axis], flow)
        outer[axis] = 1
        flow.along.add(node)
    if len(set(places.values())) < len(places):
        raise Inexact(_SELECTS)
    indices = indices.moved(rank, {axis: axis for axis in indices.axes})
    return combine(lambda table, _: table, x.moved(rank, places, outer), indices)


def _pad(node: Node, flow: Flow) -> Contents:
    x, pads = flow[node.inputs[0]], flow.facts.vector(node.inputs[1])
    flow.require_steady(*node.inputs[1:])
    axes = _integers(node, flow, 3, range(x.rank))
    x.require_unpadded(axis for i, axis in enumerate(axes) if not pads or (pads[i], pads[i + len(axes)]) != (0, 0))
    filled = iv.ZERO if node.input(2) is None else flow[node.inputs[2]].moved(0, {}).values
    return x.holding(iv.union(x.values, filled))


def _resize(node: Node, flow: Flow) -> Contents:
    """That the padded axes keep their length is seen in the shape of the result."""
    x, before, after = flow[node.inputs[0]], flow.dims(node.inputs[0]), flow.dims(node.outputs[0])
    flow.require_steady(node.input(1), node.input(2))
    if node.input(3) is not None:
        flow.require_sizes(node.inputs[3])
    shifts = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    x.require_unpadded(axis for axis in x.axes if shifts or axis or before[axis] != after[axis])
    return x.holding(iv.ANYTHING)


RULES: dict[str, Rule] = {
    **dict.fromkeys(RESHAPES, _reshape),
    "Concat": _concat,
    "ConstantOfShape": _expand,
    "Expand": _expand,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
    "Tile": _tile,
    "Transpose": _transpose,
}
