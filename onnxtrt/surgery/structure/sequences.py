"""Sequences and optionals, which TensorRT has no type for.

A sequence is resolved where it is read. What built it then has no consumer left, and goes with the dead code.
"""

from __future__ import annotations

import numpy as np

from onnxtrt.ir.emit import Decline, Emitter, Size
from onnxtrt.ir.graph import Node, Tensor, constant, producer, static_shape
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.ir.serde import container_type
from onnxtrt.surgery.indexing.idioms import as_size, ceil_div
from onnxtrt.surgery.structure.copies import Template, stack

_LONGEST_SPLIT = 1024


def items_of(sequence: Tensor) -> list[Tensor] | None:
    """The tensors in a sequence, if it is built from a known list by changes at known places."""
    changes = []
    while node := producer(sequence, "SequenceInsert", "SequenceErase"):
        changes.append(node)
        sequence = node.inputs[0]
    if (start := producer(sequence, "SequenceConstruct", "SequenceEmpty")) is None:
        return None
    items = list(start.inputs)
    for node in reversed(changes):
        inserts = node.op == "SequenceInsert"
        place = len(items) - (not inserts)
        if (position := node.input(2 if inserts else 1)) is not None:
            if constant(position) is None:
                return None
            place = int(position.values.item())
        if not -len(items) <= place < len(items) + inserts:
            return None
        if inserts:
            items.insert(place, node.inputs[1])
        else:
            del items[place]
    return items


def _known_items(sequence: Tensor) -> list[Tensor]:
    if (items := items_of(sequence)) is None:
        raise Decline(f"the length of the sequence '{sequence.name}' is not known")
    return items


@rewrite("SplitToSequence", kind=Kind.ALWAYS)
def split_to_known_sequence(node: Node, op: Emitter) -> Replacement:
    """Turns SplitToSequence into Split where the number of pieces is known."""
    data, split, axis = node.inputs[0], node.input(1), node.attrs.get("axis", 0)
    if data.shape is None or _is_restacked(node):
        return None
    sizes: Tensor | list[int]
    if split is not None and split.shape is not None and len(split.shape) == 1 and static_shape(split):
        sizes, count = op.cast(split, np.int64), split.shape[0]
    else:
        whole, chunk = data.shape[axis], np.array(1) if split is None else constant(split)
        if not isinstance(whole, int) or chunk is None or not 0 < whole <= _LONGEST_SPLIT * chunk:
            return None
        sizes = [min(int(chunk), whole - start) for start in range(0, whole, int(chunk))]
        count = len(sizes)
    pieces = [data] if count == 1 else op.Split(data, sizes, axis=axis, outputs=count)
    return op.SequenceConstruct(*(op.Squeeze(piece, [axis]) if _drops_axis(node) else piece for piece in pieces))


def _drops_axis(split: Node) -> bool:
    return split.input(1) is None and not split.attrs.get("keepdims", 1)


def _is_restacked(split: Node) -> bool:
    readers = split.outputs[0].outputs
    return _drops_axis(split) and bool(readers) and all(node.operator == "ConcatFromSequence" for node in readers)


@rewrite("SequenceAt", kind=Kind.ALWAYS)
def resolve_sequence_at(node: Node, op: Emitter) -> Replacement:
    """Reads the tensor itself, a slice of what was split, or at a computed place a row of the stacked tensors."""
    sequence, position = node.inputs
    if split := producer(sequence, "SplitToSequence"):
        return _piece(split, position, op)
    items = _known_items(sequence)
    if (place := constant(position)) is not None:
        if not -len(items) <= place.item() < len(items):
            raise Decline(f"it reads item {place.item()} of {len(items)}")
        return items[place.item()]
    shapes = {None if item.shape is None or None in item.shape else tuple(item.shape) for item in items}
    if len(shapes) != 1 or None in shapes:
        raise Decline("its position is computed, and the tensors may differ in shape")
    return op.Gather(stack(op, items), op.scalar(_counted_from_start(position, len(items), op)), axis=0)


def _counted_from_start(position: Tensor, count: Size, op: Emitter) -> Size:
    if isinstance(place := as_size(op, position), int):
        return place if place >= 0 else op.size("Add", count, place)
    return op.Where(op.Less(place, 0), op.Add(place, count), place)


def _chunks(split: Node, op: Emitter) -> tuple[Size, Size]:
    """The size and number of the equal pieces that SplitToSequence makes."""
    given, whole = split.input(1), op.dim(split.inputs[0], split.attrs.get("axis", 0))
    if given is None:
        return 1, whole
    if op.rank(given):
        raise Decline(f"the number of sizes in '{given.name}' is not known")
    size = as_size(op, given)
    return size, ceil_div(op, whole, size)


def _piece(split: Node, position: Tensor, op: Emitter) -> Tensor:
    data, axis = split.inputs[0], split.attrs.get("axis", 0)
    size, count = _chunks(split, op)
    place = _counted_from_start(position, count, op)
    if split.input(1) is None:  # unlike a slice, this has a shape that does not depend on the position
        return op.Gather(data, op.scalar(place) if _drops_axis(split) else op.vector([place]), axis=axis)
    start = op.size("Mul", place, size)
    return op.Slice(data, op.vector([start]), op.vector([op.size("Add", start, size)]), [axis])


@rewrite("SequenceLength", kind=Kind.ALWAYS)
def resolve_sequence_length(node: Node, op: Emitter) -> Replacement:
    """Counts a sequence's tensors now, or from the size of what was split."""
    split = producer(node.inputs[0], "SplitToSequence")
    return op.scalar(_chunks(split, op)[1] if split else len(_known_items(node.inputs[0])))


@rewrite("ConcatFromSequence", kind=Kind.ALWAYS)
def resolve_sequence_concat(node: Node, op: Emitter) -> Replacement:
    """Turns ConcatFromSequence into Concat, or into Transpose and Reshape if the sequence is a tensor's rows."""
    axis, stacks = node.attrs["axis"], node.attrs.get("new_axis", 0)
    split = producer(node.inputs[0], "SplitToSequence")
    if split is None or not _drops_axis(split):
        if not (items := _known_items(node.inputs[0])):
            raise Decline("the sequence is empty")
        return stack(op, items, axis) if stacks else op.Concat(*items, axis=axis)
    order = list(range(op.rank(split.inputs[0])))
    rows = order.pop(split.attrs.get("axis", 0))
    axis %= len(order) + stacks
    order.insert(axis, rows)
    moved = op.Transpose(split.inputs[0], perm=order)
    if stacks:
        return moved
    dims = op.dims(moved)
    return op.Reshape(moved, [*dims[:axis], op.size("Mul", *dims[axis : axis + 2]), *dims[axis + 2 :]], allowzero=1)


@rewrite("SequenceMap", kind=Kind.ALWAYS)
def unroll_sequence_map(node: Node, op: Emitter) -> Replacement:
    """Writes out the body of SequenceMap once for each tensor."""
    count = len(_known_items(node.inputs[0]))
    columns = [_known_items(tensor) if container_type(tensor) else [tensor] * count for tensor in node.inputs]
    if not count or any(len(column) != count for column in columns):
        raise Decline("its sequences are empty or differ in length")
    body = Template(node, op, count)
    results = [body(*row) for row in zip(*columns, strict=True)]
    return [op.SequenceConstruct(*column) for column in zip(*results, strict=True)]


@rewrite("OptionalGetElement", "OptionalHasElement", kind=Kind.ALWAYS)
def resolve_optional(node: Node, op: Emitter) -> Replacement:
    """Decides now whether an optional has its element, and reads that directly."""
    element = node.input(0)
    if maker := producer(element, "Optional"):
        element = maker.input(0)
    elif element is not None:
        container = container_type(element)
        if container.HasField("optional_type") if container else element.dtype is None:
            raise Decline(f"whether '{element.name}' has a value is not known")
    return element if node.op == "OptionalGetElement" else op.const(element is not None)
