"""If nodes that TensorRT refuses, or need not see."""

from __future__ import annotations

import numpy as np

from onnxtrt.ir.analysis.facts import is_tracked
from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Graph, Node, Tensor, constant, producer, same_shape, static_shape
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.ir.serde import container_type
from onnxtrt.surgery.structure.sequences import items_of

_BRANCHES = ("then_branch", "else_branch")
_NEVER_FAIL = {
    *("Abs", "Cast", "Ceil", "Clip", "Cos", "Erf", "Exp", "Flatten", "Floor", "Gelu", "Identity", "LeakyRelu", "Log"),
    *("Neg", "Not", "ReduceMean", "ReduceProd", "ReduceSum", "Relu", "Shape", "Sigmoid", "Sin", "Size", "Slice"),
    *("Softmax", "Sqrt", "Tanh", "Transpose", "Unsqueeze"),
}
_BROADCASTING = {"Add", "And", "Equal", "Greater", "Less", "Max", "Min", "Mul", "Or", "Sub", "Where"}
_KEEP_ONE_VALUE = ("Cast", "Reshape", "Squeeze", "Unsqueeze")


@rewrite("If", kind=Kind.ALWAYS)
def inline_decided_if(node: Node, op: Emitter) -> Replacement:
    """Replaces an If by one branch, if its condition is constant or tests for a size outside the range of shapes."""
    condition = _decide(node.inputs[0], op)
    return None if condition is None else _hoist(node, op, _BRANCHES[not condition])


def _decide(condition: Tensor, op: Emitter) -> bool | None:
    if (known := constant(condition)) is not None:
        return bool(known.all())
    negated = False
    while (node := producer(condition, "Not", *_KEEP_ONE_VALUE)) and node.inputs[0].dtype == condition.dtype:
        condition, negated = node.inputs[0], negated != (node.op == "Not")
    test = producer(condition, "Equal", "Greater", "Less")
    holds = None if test is None else _compare(test, op)
    return None if holds is None else holds != negated


def _compare(test: Node, op: Emitter) -> bool | None:
    left, right = (_span(tensor, op) for tensor in (test.inputs[::-1] if test.op == "Less" else test.inputs))
    if left is None or right is None:
        return None
    if test.op == "Equal":
        return False if left[1] < right[0] or right[1] < left[0] else None
    return True if left[0] > right[1] else False if left[1] <= right[0] else None


def _span(tensor: Tensor, op: Emitter) -> tuple[int, int] | None:
    """The least and greatest value of a constant, or of a size that a graph input has too."""
    if (known := constant(tensor)) is not None:
        return (known.item(), known.item()) if known.size == 1 else None
    while (node := producer(tensor, *_KEEP_ONE_VALUE)) and tensor.dtype == np.int64:
        tensor = node.inputs[0]
    index = np.array(0)
    if (pick := producer(tensor, "Gather")) and constant(pick.inputs[1]) is not None:
        tensor, index = pick.inputs[0], pick.inputs[1].values
    shape = producer(tensor, "Shape")
    if shape is None or index.size != 1 or shape.inputs[0].shape is None:
        return None
    sizes = shape.inputs[0].shape[shape.attrs.get("start", 0) : shape.attrs.get("end")]
    size = sizes[index.item()] if -len(sizes) <= index.item() < len(sizes) else None
    for source in op.context.graph.inputs:  # only an input's range is sure to hold between its ends
        if size is not None and size in (source.shape or ()) and (bounds := op.context.bounds(source.name)):
            return bounds[0][source.shape.index(size)], bounds[1][source.shape.index(size)]
    return None


def _hoist(node: Node, op: Emitter, name: str) -> list[Tensor]:
    branch = node.attrs.pop(name)
    op.nodes += branch.nodes
    return branch.outputs


@rewrite("If", kind=Kind.ALWAYS)
def split_sequences_of_if(node: Node, op: Emitter) -> Replacement:
    """Gives an If one output for each tensor of a sequence that has the same known length in both branches."""
    branches = [node.attrs[name] for name in _BRANCHES]
    for place in (place for place, output in enumerate(node.outputs) if container_type(output)):
        lists = [items_of(branch.outputs[place]) or [] for branch in branches]
        if not (count := len(lists[0])) or count != len(lists[1]):
            continue
        for branch, items in zip(branches, lists, strict=True):
            inner = op.inside(branch)
            branch.outputs[place : place + 1] = [inner.Identity(item) for item in items]
        results = op.take_over(node, node.inputs, len(branches[0].outputs))
        results[place : place + count] = [op.SequenceConstruct(*results[place : place + count])]
        return results
    return None


@rewrite("If", kind=Kind.ALWAYS)
def select_sizes(node: Node, op: Emitter) -> Replacement:
    """Turns an If that chooses between small integer tensors into Where: TensorRT takes no shape from a branch."""
    small = all(map(is_tracked, node.outputs))
    return _run_both(node, op) if small and not any(map(_first_risk, node.bodies)) else None


@rewrite("If", kind=Kind.ALWAYS)
def select_computed_values(node: Node, op: Emitter) -> Replacement:
    """Turns an If whose branches only pass on tensors from outside into Where, which a CUDA graph can hold."""
    only_passes_on = all(inner.operator == "Identity" for branch in node.bodies for inner in branch.nodes)
    pairs = zip(*(branch.outputs for branch in node.bodies), strict=True)
    is_plain = not any(map(container_type, node.outputs))
    return _run_both(node, op) if only_passes_on and is_plain and all(same_shape(*pair) for pair in pairs) else None


@rewrite("If", kind=Kind.WHEN_REJECTED)
def run_both_branches(node: Node, op: Emitter) -> Replacement:
    """Computes both branches of an If and selects, also between results of different shapes, if neither can fail."""
    for a, b in zip(*(branch.outputs for branch in node.bodies), strict=True):
        if op.rank(a) != op.rank(b):
            raise Decline(f"its branches give ranks {op.rank(a)} and {op.rank(b)}, and either may be taken")
    for risky in filter(None, map(_first_risk, node.bodies)):
        raise Decline(f"{risky.op} '{risky.name}' may fail if it runs when its branch is not taken")
    return _run_both(node, op)


def _run_both(node: Node, op: Emitter) -> list[Tensor]:
    condition = op.Reshape(node.inputs[0], [])
    pairs = zip(*(_hoist(node, op, name) for name in _BRANCHES), strict=True)
    return [_select(condition, a, b, op) for a, b in pairs]


def _select(condition: Tensor, a: Tensor, b: Tensor, op: Emitter) -> Tensor:
    if same_shape(a, b):
        return op.Where(condition, a, b)
    both = op.Concat(op.Reshape(a, [-1]), op.Reshape(b, [-1]), axis=0)
    first = op.vector([op.size("Mul", *op.dims(a))])
    start, end = op.Where(condition, [0], first), op.Where(condition, first, op.Shape(both))
    return op.Reshape(op.Slice(both, start, end, [0]), op.Where(condition, op.Shape(a), op.Shape(b)), allowzero=1)


def _first_risk(branch: Graph) -> Node | None:
    return next((node for node in branch.nodes if not _cannot_fail(node)), None)


def _cannot_fail(node: Node) -> bool:
    if node.operator in _NEVER_FAIL:
        return True
    if any(tensor.name and (tensor.shape is None or None in tensor.shape) for tensor in (*node.inputs, *node.outputs)):
        return False
    result = node.outputs[0].shape
    if node.operator in _BROADCASTING:
        return all(a in (1, b) for t in node.inputs for a, b in zip(t.shape[::-1], result[::-1], strict=False))
    if node.operator == "Concat":
        others = [i for i in range(len(result)) if i != node.attrs["axis"] % len(result)]
        return all(len(t.shape) == len(result) and t.shape[i] == result[i] for t in node.inputs for i in others)
    picks = node.operator == "Gather" and constant(node.inputs[1]) is not None
    if picks and (shape := static_shape(node.inputs[0])):
        size = shape[node.attrs.get("axis", 0)]
        return all(-size <= index < size for index in node.inputs[1].values.flat)
    return node.operator in ("Reshape", "Squeeze") and None not in map(static_shape, (node.inputs[0], node.outputs[0]))
