"""Bringing a count out of the bodies of If, Loop and Scan, so that the main graph can read it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Graph, Node, Tensor, Variable
from onnxtrt.ir.passes import Context

CONTROL_FLOW = ("If", "Loop", "Scan")


def add_up(counts: Sequence[Tensor], op: Emitter, by: str = "Add") -> Tensor:
    return functools.reduce(getattr(op, by), counts)


def total_of_bodies(
    node: Node, context: Context, counts_in: Callable[[Graph], Sequence[Tensor]], zero: np.ndarray, by: str = "Add"
) -> Tensor | None:
    """Give a node one more output: the sum of its bodies' counts, over every time that one of them runs.

    `counts_in` adds nodes to a body, and returns tensors with the type and shape of `zero`. If it returns none, the
    node is left as it is. `by` may name another operator than Add, for which `zero` is then the neutral value.
    """
    found = [counts_in(body) for body in node.bodies] if node.operator in CONTROL_FLOW else []
    if not any(found):
        return None

    def fresh() -> Tensor:
        return Variable(context.graph.names.fresh(f"{node.name}~total"), zero.dtype, list(zero.shape))

    total, op = fresh(), Emitter(context, node)
    for body, counts in zip(node.bodies, found, strict=True):
        inside = op.inside(body)
        if node.op == "If":
            body.outputs.append(inside.Identity(add_up(counts, inside, by) if counts else zero))
            continue
        # It becomes the first of the carried values, which a Loop has after its trip count and condition.
        first = 2 * (node.op == "Loop")
        body.inputs.insert(first, so_far := fresh())
        body.outputs.insert(first // 2, add_up([so_far, *counts], inside, by))
        node.inputs.extend([Variable.empty() for _ in range(first - len(node.inputs))])
        node.inputs.insert(first, op.const(zero))
    node.outputs.insert(len(node.outputs) if node.op == "If" else 0, total)
    return total
