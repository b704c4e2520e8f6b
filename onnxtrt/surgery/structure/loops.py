"""Loop and Scan in the forms that TensorRT takes: carried tensors of fixed shape, and a count for what is collected."""

from __future__ import annotations

import numpy as np

from onnxtrt.ir.analysis.bodies import runs_to_its_count
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Constant, Graph, Node, Tensor, Variable, constant, number, producer, reads
from onnxtrt.ir.passes import Context, Kind, Replacement, graph_pass, output_names, rewire, rewrite
from onnxtrt.surgery.indexing.idioms import move_axis, reshape
from onnxtrt.surgery.structure.copies import stack
from onnxtrt.surgery.structure.sequences import items_of

_NO_LIMIT = 2**31 - 1  # TensorRT takes a count from here on to mean that there is none


def has_invariant_shape(tensor: Tensor, loop: Node, graph: Graph) -> bool:
    """Whether a tensor of the body is known to have the same shape in every step."""
    outer = {size for known in (*graph.inputs, *reads(loop)) for size in known.shape or () if isinstance(size, str)}
    return tensor.shape is not None and all(isinstance(size, int) or size in outer for size in tensor.shape)


@graph_pass("Loop", kind=Kind.ALWAYS)
def simplify_loops(context: Context) -> int:
    """Drops a Loop's condition if it never ends the loop, and the values that it only passes on or never gives out."""
    loops = context.find("Loop")
    pinned = output_names(context.graph) if loops else set()
    changed = [
        loop
        for loop in loops
        if _settle_condition(loop, context.graph) | _bypass_invariants(loop) | _drop_unread(loop, pinned)
    ]
    for loop in changed:
        context.changed(loop)
    return len(changed)


def _settle_condition(loop: Node, graph: Graph) -> bool:
    """TensorRT ignores the body's condition unless the node has one, and then asks the host in every step."""
    condition = loop.attrs["body"].inputs[1]
    true = np.ones(condition.shape or (), bool)
    if not runs_to_its_count(loop, constant):
        if absent := loop.input(1) is None:
            loop.inputs[1] = Constant(graph.names.fresh(f"{loop.name}~go"), true)
        return absent
    if loop.input(1) is None and not condition.outputs:
        return False
    rewire(condition, Constant(graph.names.fresh(f"{loop.name}~go"), true))
    loop.inputs[1] = Variable.empty()
    return True


def _carried(loop: Node) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Each carried value as it enters the loop, enters a step, and leaves a step."""
    body = loop.attrs["body"]
    return list(zip(loop.inputs[2:], body.inputs[2:], body.outputs[1:], strict=False))


def _bypass_invariants(loop: Node) -> bool:
    changed = False
    for first, before, after in _carried(loop):
        if (copy := producer(after, "Identity")) and copy.inputs[0] is before:
            rewire(before, first)
            changed = True
    return changed


def _drop_unread(loop: Node, pinned: set[str]) -> bool:
    body, carried, before = loop.attrs["body"], len(loop.inputs) - 2, len(loop.outputs)
    for place, output in reversed(list(enumerate(loop.outputs))):
        if output.outputs or output.name in pinned or (place < carried and body.inputs[place + 2].outputs):
            continue
        del loop.outputs[place], body.outputs[place + 1]
        if place < carried:
            del loop.inputs[place + 2], body.inputs[place + 2]
    return len(loop.outputs) < before


@rewrite("Loop", kind=Kind.ALWAYS)
def collect_appended_tensors(node: Node, op: Emitter) -> Replacement:
    """Turns a sequence that a Loop appends one tensor to in each step into a scan output."""
    for place, (first, before, after) in enumerate(_carried(node)):
        append, earlier = producer(after, "SequenceInsert"), items_of(first)
        if append is None or append.input(2) or list(before.outputs) != [append] or after.outputs or earlier is None:
            continue
        item = append.inputs[1]
        if append.inputs[0] is not before or not has_invariant_shape(item, node, op.context.graph):
            continue
        if any(other.shape is None or list(other.shape) != list(item.shape) for other in earlier):
            continue
        rows, results = _collect(node, op, place, item)
        rows = op.Concat(stack(op, earlier), rows, axis=0) if earlier else rows
        results.insert(place, op.SplitToSequence(rows, axis=0, keepdims=0))
        return results
    return None


@rewrite("Loop", kind=Kind.WHEN_REJECTED)
def collect_joined_tensors(node: Node, op: Emitter) -> Replacement:
    """Turns a tensor that a Loop lengthens by a Concat in each step, and reads nowhere else, into a scan output."""
    for place, (first, before, after) in enumerate(_carried(node)):
        join = producer(after, "Concat")
        if join is None or len(join.inputs) != 2 or join.inputs[0] is not before or after.outputs:
            continue
        item = join.inputs[1]
        if list(before.outputs) != [join] or not has_invariant_shape(item, node, op.context.graph):
            continue
        axis, sizes = join.attrs["axis"] % op.rank(item), op.dims(first)
        rows, results = _collect(node, op, place, item)
        rows.shape = rows.shape or [None, *item.shape]
        sizes[axis] = op.size("Mul", op.dim(rows, 0), op.dim(rows, axis + 1))
        results.insert(place, op.Concat(first, reshape(op, move_axis(op, rows, 0, axis), sizes), axis=axis))
        return results
    return None


def _collect(loop: Node, op: Emitter, place: int, item: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The loop with a scan output of `item` instead of one carried value: its rows, and the other results."""
    body = loop.attrs["body"]
    del body.inputs[place + 2], body.outputs[place + 1]
    body.outputs.append(op.inside(body).Identity(item))
    *results, rows = op.take_over(loop, [*loop.inputs[: place + 2], *loop.inputs[place + 3 :]], len(loop.outputs))
    return rows, results


@rewrite("Loop", kind=Kind.ALWAYS)
def count_loop_steps(node: Node, op: Emitter) -> Replacement:
    """Counts the steps of a Loop that may end early, for its step number and to cut what it collects to length.

    TensorRT gives a scan output one row for each step of the limit, however many steps ran. Without a limit it has no
    step number.
    """
    if runs_to_its_count(node, constant):
        return None
    body, carried, limit = node.attrs["body"], len(node.inputs) - 2, number(node.input(0))
    unlimited = node.input(0) is None or (limit is not None and limit >= _NO_LIMIT)
    uncut = not unlimited and any(not _is_cut(rows, node) for rows in node.outputs[carried:])
    if not uncut and not (unlimited and body.inputs[0].outputs):
        return None
    step = Variable(op.context.graph.names.fresh(f"{node.name}~step"), np.dtype(np.int64), body.inputs[0].shape)
    rewire(body.inputs[0], step)
    body.inputs.insert(2, step)
    body.outputs.insert(1, op.inside(body).Add(step, 1))
    inputs = [*node.inputs[:2], np.zeros(step.shape or (), np.int64), *node.inputs[2:]]
    count, *results = op.take_over(node, inputs, len(node.outputs) + 1)
    end = op.Reshape(count, [1])
    return results[:carried] + [op.Slice(rows, [0], end, [0]) if uncut else rows for rows in results[carried:]]


def _is_cut(rows: Tensor, loop: Node) -> bool:
    def ends_at_count(node: Node) -> bool:
        end = producer(node.inputs[2], "Reshape") if node.operator == "Slice" else None
        return node.operator == "Slice" and producer(end.inputs[0] if end else node.inputs[2]) is loop

    return bool(rows.outputs) and all(map(ends_at_count, rows.outputs))


@rewrite("Scan", kind=Kind.ALWAYS)
def count_scan_axes_from_front(node: Node, op: Emitter) -> Replacement:
    """Spells out the negative axes of a Scan, which TensorRT misreads."""
    attrs, states = {}, len(node.inputs) - node.attrs["num_scan_inputs"]
    for name, tensors in (("scan_input_axes", node.inputs), ("scan_output_axes", node.outputs)):
        if any(axis < 0 for axis in node.attrs.get(name, ())):
            attrs[name] = [axis % op.rank(t) for axis, t in zip(node.attrs[name], tensors[states:], strict=True)]
    if not attrs:
        return None
    node.attrs |= attrs
    return op.take_over(node, node.inputs, len(node.outputs))
