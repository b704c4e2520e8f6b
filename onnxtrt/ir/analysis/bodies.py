"""Types and shapes through If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx

from onnxtrt.errors import InputError
from onnxtrt.ir.graph import Graph, Node, Tensor, producer
from onnxtrt.ir.serde import Dims, container_type, copy_container

if TYPE_CHECKING:
    from onnxtrt.ir.analysis import Sweep

_DEEPEST_SEARCH = 4  # the search for the shapes that a loop keeps costs twice as much with each level


def keeps_going(body: Graph, value: Callable[[Tensor], np.ndarray | None]) -> bool:
    """Whether a Loop's body never ends it: its condition is true, or is the one that it was given."""
    condition = body.outputs[0]
    while copy := producer(condition, "Identity"):
        condition = copy.inputs[0]
    return condition is body.inputs[1] or _is_true(value(condition))


def runs_to_its_count(loop: Node, value: Callable[[Tensor], np.ndarray | None]) -> bool:
    starts = loop.input(1) is None or _is_true(value(loop.inputs[1]))
    return loop.input(0) is not None and starts and keeps_going(loop.attrs["body"], value)


def _is_true(flag: np.ndarray | None) -> bool:
    return flag is not None and bool(flag.all())


def _if(node: Node, sweep: Sweep) -> None:
    branches = [node.attrs["then_branch"], node.attrs["else_branch"]]
    _require(node, all(len(branch.outputs) == len(node.outputs) for branch in branches))
    if (condition := sweep.facts.value(node.inputs[0])) is not None:
        branches = branches[:1] if condition.all() else branches[1:]
    for branch in branches:
        sweep.visit(branch)
    for output, a, b in zip(node.outputs, branches[0].outputs, branches[-1].outputs, strict=True):
        sweep.assign(output, b.dtype if a.dtype is None else a.dtype, _common(a.shape, b.shape), _shapeless(a))
        for table in (sweep.facts.values, sweep.facts.partial):
            if a is b and a.name in table and output.name:
                table[output.name] = table[a.name]


def _loop(node: Node, sweep: Sweep) -> None:
    body, initial = node.attrs["body"], node.inputs[2:]
    _require(node, len(body.inputs) == len(initial) + 2 and len(initial) <= len(node.outputs) == len(body.outputs) - 1)
    for tensor, dtype in zip(body.inputs, (np.int64, bool), strict=False):
        sweep.assign(tensor, np.dtype(dtype), [1] * len(tensor.shape or ()))
    _carry(node, sweep, initial, body.inputs[2:], body.outputs[1:])
    count = sweep.facts.value(node.input(0)) if runs_to_its_count(node, sweep.facts.value) else None
    steps = None if count is None else max(int(count.item()), 0)
    for output, each in list(zip(node.outputs, body.outputs[1:], strict=True))[len(initial) :]:
        sweep.assign(output, each.dtype, None if each.shape is None else [steps, *each.shape])
        if not steps:  # with no step to measure, runtimes take the shape of a row from its declaration
            sweep.keep_declared_sizes(each)


def _scan(node: Node, sweep: Sweep) -> None:
    body, states = node.attrs["body"], len(node.inputs) - node.attrs["num_scan_inputs"]
    _require(node, len(body.inputs) == len(node.inputs) and states <= len(node.outputs) == len(body.outputs))
    steps = None
    for place, (whole, each) in enumerate(zip(node.inputs[states:], body.inputs[states:], strict=True)):
        shape = list(whole.shape) if whole.shape else None
        if shape:
            steps = shape.pop(scan_setting(node, "input_axes", place))
        sweep.assign(each, whole.dtype, shape)
    _carry(node, sweep, node.inputs[:states], body.inputs[:states], body.outputs)
    for place, (whole, each) in enumerate(zip(node.outputs[states:], body.outputs[states:], strict=True)):
        shape = None if each.shape is None else list(each.shape)
        if shape is not None:
            shape.insert(scan_setting(node, "output_axes", place) % (len(shape) + 1), steps)
        sweep.assign(whole, each.dtype, shape)


def scan_setting(scan: Node, name: str, place: int) -> int:
    """One of a Scan's `input_axes`, `input_directions`, `output_axes` or `output_directions`."""
    values = scan.attrs.get(f"scan_{name}")
    return values[place] if values else 0


def _carry(
    node: Node, sweep: Sweep, initial: Sequence[Tensor], before: Sequence[Tensor], after: Sequence[Tensor]
) -> None:
    """Assume that the carried values keep their shapes, and mark sizes as unknown until the body agrees."""
    shapes = [tensor.shape if sweep.depth < _DEEPEST_SEARCH else None for tensor in initial]
    while True:
        for first, tensor, shape in zip(initial, before, shapes, strict=True):
            sweep.assign(tensor, first.dtype, shape, None if _is_optional(tensor) else _shapeless(first))
        sweep.visit(node.attrs["body"])
        kept = [_common(shape, tensor.shape) for shape, tensor in zip(shapes, after, strict=False)]
        if all(a is b or list(a or ()) == b for a, b in zip(shapes, kept, strict=True)):
            break
        shapes = kept
    for output, tensor, shape in zip(node.outputs, after, shapes, strict=False):
        sweep.assign(output, tensor.dtype, shape, _shapeless(tensor))


def _common(a: Dims | None, b: Dims | None) -> Dims | None:
    if a is None or b is None or len(a) != len(b):
        return None
    return [x if x == y else None for x, y in zip(a, b, strict=True)]


def _is_optional(tensor: Tensor) -> bool:
    return container_type(tensor) is not None and tensor.type.HasField("optional_type")


def _shapeless(tensor: Tensor) -> onnx.TypeProto | None:
    """The type of a sequence or optional, without the shape of its elements."""
    if (declared := container_type(tensor)) is None:
        return None
    loose, inner = copy_container(declared)
    if inner.HasField("tensor_type"):
        inner.tensor_type.ClearField("shape")
    return loose


def _require(node: Node, holds: bool) -> None:
    if not holds:
        raise InputError(f"the inputs or outputs of {node.op} '{node.name}' do not match its body's. Export it again.")


CONTROL_FLOW: dict[str, Callable[[Node, Sweep], None]] = {"If": _if, "Loop": _loop, "Scan": _scan}
