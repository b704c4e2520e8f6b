"""Writing out every step of a Loop or Scan whose number of steps is known."""

from __future__ import annotations

import numpy as np

from onnxtrt.ir.analysis.bodies import runs_to_its_count, scan_setting
from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Node, Tensor, constant, static_shape
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.structure.copies import Template, stack
from onnxtrt.surgery.structure.loops import has_invariant_shape


@rewrite("Loop", kind=Kind.ALWAYS)
def unroll_changing_loop(node: Node, op: Emitter) -> Replacement:
    """Unrolls a Loop of known count whose body has sequences, or shapes that may change from step to step.

    A Loop of one step or none is unrolled whatever its body.
    """
    if (steps := _steps(node)) is None:
        return None
    body = node.attrs["body"]
    tensors = [*body.inputs, *(tensor for inner in body.nodes for tensor in inner.outputs if tensor.name)]
    shapes = {str(tensor.shape): tensor for tensor in tensors}
    if steps > 1 and all(has_invariant_shape(tensor, node, op.context.graph) for tensor in shapes.values()):
        return None
    return _unroll_loop(node, op, steps)


@rewrite("Loop", "Scan", kind=Kind.WHEN_REJECTED)
def unroll(node: Node, op: Emitter) -> Replacement:
    """Unrolls a Loop or Scan whose number of steps is known."""
    if node.op == "Scan":
        return _unroll_scan(node, op)
    if (steps := _steps(node)) is None:
        raise Decline("its number of steps is not a constant")
    return _unroll_loop(node, op, steps)


def _steps(loop: Node) -> int | None:
    if (condition := constant(loop.input(1))) is not None and not condition.all():
        return 0
    count = constant(loop.input(0)) if runs_to_its_count(loop, constant) else None
    return None if count is None else max(int(count.item()), 0)


def _unroll_loop(node: Node, op: Emitter, steps: int) -> list[Tensor]:
    body, carried = node.attrs["body"], list(node.inputs[2:])
    if not steps:
        return carried + [_no_rows(tensor, op) for tensor in body.outputs[1 + len(carried) :]]
    run, collected = Template(node, op, steps), []
    go = op.const(np.ones(body.inputs[1].shape or (), bool))
    for step in range(steps):
        _, *results = run(op.const(np.full(body.inputs[0].shape or (), step, np.int64)), go, *carried)
        carried = results[: len(carried)]
        collected.append(results[len(carried) :])
    return carried + [stack(op, rows) for rows in zip(*collected, strict=True)]


def _no_rows(row: Tensor, op: Emitter) -> Tensor:
    if (shape := static_shape(row)) is None:
        raise Decline("it runs no step, and the shape of what it would collect is not known")
    return op.const(np.zeros((0, *shape), op.dtype(row)))


def _unroll_scan(node: Node, op: Emitter) -> list[Tensor]:
    count = len(node.inputs) - node.attrs["num_scan_inputs"]
    states, scanned = list(node.inputs[:count]), node.inputs[count:]
    steps = op.dim(scanned[0], scan_setting(node, "input_axes", 0))
    if not isinstance(steps, int) or not steps:
        raise Decline("its number of steps is not a constant above zero")

    def row(place: int, step: int) -> Tensor:
        index = steps - 1 - step if scan_setting(node, "input_directions", place) else step
        return op.Gather(scanned[place], np.int64(index), axis=scan_setting(node, "input_axes", place))

    run, collected = Template(node, op, steps), []
    for step in range(steps):
        results = run(*states, *(row(place, step) for place in range(len(scanned))))
        states = list(results[:count])
        collected.append(results[count:])
    for place, rows in enumerate(zip(*collected, strict=True)):
        backwards = scan_setting(node, "output_directions", place)
        states.append(stack(op, rows[::-1] if backwards else rows, scan_setting(node, "output_axes", place)))
    return states
