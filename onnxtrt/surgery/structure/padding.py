"""Padding that was written as an assignment: `frame = zeros(...); frame[:, :, 2:-2, 2:-2] = x`.

PyTorch's TorchScript exporter makes that one ScatterND with an index for every element. The newer one makes a
ScatterND between two Transposes for each axis. Either way the indices fill a box.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from onnxtrt.ir.analysis import analyse
from onnxtrt.ir.analysis.facts import Facts
from onnxtrt.ir.analysis.polynomial import add, subtract
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Constant, Node, Tensor, constant, fill_value, number, producer
from onnxtrt.ir.passes import Context, Kind, Replacement, graph_pass, rewrite

_REARRANGING = ("Expand", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_LONGEST_CHAIN = 16


@dataclasses.dataclass(frozen=True)
class Ramp:
    """A tensor that counts up from `start` along a negative `axis`, or is `start` throughout if that is None."""

    start: int
    axis: int | None


@graph_pass("ScatterND", kind=Kind.ALWAYS)
def assignment_as_pad(context: Context) -> int:
    """Turns an assignment to a box of a tensor that is otherwise one value, such as zeros, into Pad."""
    scatters = {
        node
        for node in context.find("ScatterND")
        if node.attrs.get("reduction", "none") == "none"
        and (isinstance(node.inputs[0], Constant) or _fill(node.inputs[0]) is not None)
    }
    if not scatters:
        return 0
    facts = analyse(context.graph)
    return context.apply_rule(lambda node, op: _as_pad(node, op, facts), scatters.__contains__)


def _as_pad(node: Node, op: Emitter, facts: Facts) -> Replacement:
    base, indices, updates = node.inputs
    outer, inner, starts = facts.dims(base), facts.dims(updates), _corner(indices)
    if outer is None or inner is None or starts is None or len(outer) != len(inner) or op.dtype(base).kind == "b":
        return None
    before = starts + [0] * (len(outer) - len(starts))
    after = [subtract(whole, add(part, start)) for whole, part, start in zip(outer, inner, before, strict=True)]
    if not all(isinstance(amount, int) and amount >= 0 for amount in (*before, *after)):
        return None
    if not any((*before, *after)):
        return updates
    value = _border(base.values, before, updates) if isinstance(base, Constant) else _fill(base)
    return None if value is None else op.Pad(updates, [*before, *after], value)


def _fill(tensor: Tensor) -> np.ndarray | None:
    """The one value that a tensor has throughout."""
    while node := producer(tensor, *_REARRANGING):
        tensor = node.inputs[0]
    if node := producer(tensor, "ConstantOfShape"):
        return fill_value(node)
    return None if (values := constant(tensor)) is None else _only_value(values)


def _border(frame: np.ndarray, corner: list[int], box: Tensor) -> np.ndarray | None:
    """The one value outside the box. A frame that the model has used before holds old results inside it."""
    outside = np.ones(frame.shape, bool)
    outside[tuple(slice(start, start + size) for start, size in zip(corner, box.shape, strict=True))] = False
    return _only_value(frame[outside])


def _only_value(values: np.ndarray) -> np.ndarray | None:
    return np.array(values.flat[0], values.dtype) if values.size and (values == values.flat[0]).all() else None


def _corner(indices: Tensor) -> list[int] | None:
    """The first index, if the indices list a box in order."""
    if indices.shape is None or indices.shape[-1] != len(indices.shape) - 1:
        return None
    count = indices.shape[-1]
    if isinstance(indices, Constant):
        ramps = [_constant_ramp(indices.values[..., axis : axis + 1]) for axis in range(count)]
    elif count == 1:
        ramps = [_ramp(indices)]
    elif (join := producer(indices, "Concat")) and join.attrs["axis"] in (-1, count) and len(join.inputs) == count:
        ramps = [_ramp(part) for part in join.inputs]
    else:
        return None
    starts = [
        ramp.start
        for axis, ramp in enumerate(ramps)
        if ramp and (ramp.axis == axis - count - 1 or (ramp.axis is None and indices.shape[axis] == 1))
    ]
    return starts if len(starts) == count else None


def _constant_ramp(values: np.ndarray) -> Ramp | None:
    if not values.size:
        return None
    offsets = values - (start := int(values.flat[0]))
    if not offsets.any():
        return Ramp(start, None)
    for axis in range(-values.ndim, 0):
        if (offsets == np.arange(values.shape[axis]).reshape(-1, *[1] * (-axis - 1))).all():
            return Ramp(start, axis)
    return None


def _ramp(tensor: Tensor, depth: int = 0) -> Ramp | None:
    if isinstance(tensor, Constant):
        return _constant_ramp(tensor.values)
    node = producer(tensor, "Range", "Slice", "Expand", "Reshape", "Unsqueeze")
    if node is None or depth > _LONGEST_CHAIN:
        return None
    if node.op == "Range":
        start = number(node.inputs[0])
        return Ramp(start, -1) if start is not None and number(node.inputs[2]) == 1 else None
    source, before, after = _ramp(node.inputs[0], depth + 1), node.inputs[0].shape, tensor.shape
    if source is None or source.axis is None or before is None or after is None:
        return source if source and source.axis is None else None
    if node.op == "Slice":
        start, step = number(node.inputs[1]), number(node.inputs[4]) if node.input(4) else 1
        return Ramp(source.start + start, -1) if len(before) == step == 1 and start is not None and start >= 0 else None
    if node.op == "Expand":
        return source if before[source.axis] == after[source.axis] else None
    old, new = ([axis for axis in range(-len(shape), 0) if shape[axis] != 1] for shape in (before, after))
    same = [before[axis] for axis in old] == [after[axis] for axis in new]
    return Ramp(source.start, new[old.index(source.axis)]) if same and source.axis in old else None


def _is_plain(pad: Node) -> bool:
    known = all(isinstance(given, Constant) for given in pad.inputs[1:] if given.name)
    return known and pad.attrs.get("mode", "constant") == "constant" and pad.input(3) is None


def _pad_before(node: Node) -> Node | None:
    """The Pad of constant amounts and value that feeds only this node."""
    pad = producer(node.inputs[0], "Pad")
    return pad if pad is not None and len(node.inputs[0].outputs) == 1 and _is_plain(pad) else None


@rewrite("Transpose", kind=Kind.ALWAYS)
def merge_transposes(node: Node, op: Emitter) -> Replacement:
    """Makes one Transpose of two that follow each other, also with a Pad between them."""
    pad = _pad_before(node)
    first = producer((pad or node).inputs[0], "Transpose")
    if first is None or "perm" not in first.attrs or "perm" not in node.attrs:
        return None
    order = node.attrs["perm"]
    moved = op.Transpose(first.inputs[0], perm=[first.attrs["perm"][axis] for axis in order])
    return op.Pad(moved, pad.inputs[1].values.reshape(2, -1)[:, order].ravel(), pad.input(2)) if pad else moved


@rewrite("Pad", kind=Kind.ALWAYS)
def merge_pads(node: Node, op: Emitter) -> Replacement:
    """Makes one Pad of two that follow each other and add the same value."""
    if (first := _pad_before(node)) is None or not _is_plain(node):
        return None
    amounts = [pad.inputs[1].values for pad in (first, node)]
    values = [pad.inputs[2].values.item() if pad.input(2) else 0 for pad in (first, node)]
    if values[0] != values[1] or (np.minimum(*amounts) < 0).any():
        return None
    return op.Pad(first.inputs[0], amounts[0] + amounts[1], node.input(2))
