"""Following sizes through the small integer tensors that a dynamic graph computes its shapes with."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxtrt.ir.analysis.facts import Facts, is_tracked
from onnxtrt.ir.analysis.kernels import MOVES
from onnxtrt.ir.analysis.polynomial import Entry, add, at_most, divide, equal, multiply, subtract
from onnxtrt.ir.graph import Node


def _not(a: Entry) -> Entry:
    return None if a is None else not a


def _and(a: Entry, b: Entry) -> Entry:
    return False if a is False or b is False else a and b


def _where(condition: Entry, a: Entry, b: Entry) -> Entry:
    return a if a == b else None if condition is None else a if condition else b


def _smaller(a: Entry, b: Entry) -> Entry:
    return a if at_most(a, b) else b if at_most(b, a) else None


def _larger(a: Entry, b: Entry) -> Entry:
    return b if at_most(a, b) else a if at_most(b, a) else None


def _quotient(a: Entry, b: Entry) -> Entry:
    return a // b if isinstance(a, int) and isinstance(b, int) and a >= 0 and b > 0 else divide(a, b)


ELEMENTWISE: dict[str, Callable[..., Entry]] = {
    "Abs": lambda a: _larger(a, multiply(a, -1)),
    "Add": add,
    "And": _and,
    "Div": _quotient,
    "Equal": equal,
    "Greater": lambda a, b: _not(at_most(a, b)),
    "GreaterOrEqual": lambda a, b: at_most(b, a),
    "Less": lambda a, b: _not(at_most(b, a)),
    "LessOrEqual": at_most,
    "Max": lambda *values: functools.reduce(_larger, values),
    "Min": lambda *values: functools.reduce(_smaller, values),
    "Mod": lambda a, b: None if divide(a, b) is None else 0,
    "Mul": multiply,
    "Neg": lambda a: multiply(a, -1),
    "Not": _not,
    "Or": lambda a, b: _not(_and(_not(a), _not(b))),
    "Sub": subtract,
    "Where": _where,
}


def product(entries: list[Entry]) -> Entry:
    total: Entry = 1
    return functools.reduce(multiply, entries, total)


def propagate(node: Node, facts: Facts) -> None:
    """Record what is known of the entries of a standard node's output."""
    measures = node.op in ("Shape", "Size")
    if not measures and not any(tensor.name in facts.partial for tensor in node.inputs):
        return
    if len(node.outputs) != 1 or not is_tracked(output := node.outputs[0]):
        return
    try:
        result = _measure(node, facts) if measures else _compute(node, facts)
        if result is not None:
            facts.record(output, np.array(result, object).reshape(output.shape))
    except (IndexError, ValueError):
        pass  # the node fails at run time too, if it is ever reached


def _measure(node: Node, facts: Facts) -> list[Entry] | None:
    if (dims := facts.dims(node.inputs[0])) is None:
        return None
    return [product(dims)] if node.op == "Size" else dims[node.attrs.get("start", 0) : node.attrs.get("end")]


def _compute(node: Node, facts: Facts) -> Any:
    moved = node.op in MOVES and node.op != "Concat"
    inputs = [facts.value(t) if moved and place else facts.entries(t) for place, t in enumerate(node.inputs)]
    if any(array is None and tensor.name for tensor, array in zip(node.inputs, inputs, strict=True)):
        return None
    if node.op in MOVES:
        return MOVES[node.op](node, *inputs)
    if node.op == "Cast":
        to_bool = node.outputs[0].dtype == bool
        return np.frompyfunc(lambda a: _not(equal(a, 0)) if to_bool else add(a, 0), 1, 1)(inputs[0])
    if node.op == "ReduceProd" and node.outputs[0].shape in ([], [1]):
        return [product(facts.vector(node.inputs[0]) or [])]
    return np.frompyfunc(ELEMENTWISE[node.op], len(inputs), 1)(*inputs) if node.op in ELEMENTWISE else None
