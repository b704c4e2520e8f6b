"""Following counts through the small integer tensors that a graph computes its sizes with."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxtrt.ir.analysis.entries import ELEMENTWISE, product
from onnxtrt.ir.analysis.facts import is_tracked
from onnxtrt.ir.analysis.kernels import MOVES
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor, constant
from onnxtrt.surgery.counted.sizes import Counts


def computed(node: Node, op: Emitter, counts: Counts, entries: Callable[[Tensor], np.ndarray | None]) -> Any:
    """The entries of the node's result, as an array of objects. None if they do not follow from the counts."""
    if node.domain or len(node.outputs) != 1 or not is_tracked(node.outputs[0]):
        return None
    moves = node.op in MOVES and node.op != "Concat"
    is_setting = [bool(index) and (moves or node.op.startswith("Reduce")) for index in range(len(node.inputs))]
    inputs = [constant(t) if setting else entries(t) for t, setting in zip(node.inputs, is_setting, strict=True)]
    if any(array is None and tensor.name for tensor, array in zip(node.inputs, inputs, strict=True)):
        return None
    if node.op in MOVES:
        result = MOVES[node.op](node, *inputs)
    elif node.op == "Cast" and node.outputs[0].dtype != bool and node.inputs[0].dtype != bool:
        result = inputs[0]
    elif (combine := _combination(node.op.removeprefix("Reduce"), op, counts)) is None:
        return None
    elif not node.op.startswith("Reduce"):
        result = np.frompyfunc(combine, len(inputs), 1)(*inputs)
    elif node.outputs[0].shape in ([], [1]):
        result = combine(*np.ravel(np.asarray(inputs[0])))
    else:
        return None
    result = np.array(result, object).reshape(node.outputs[0].shape)
    return result if node.op in MOVES or None not in result.ravel().tolist() else None


def _combination(operator: str, op: Emitter, counts: Counts) -> Callable[..., Any] | None:
    if operator in ("Min", "Max"):
        return lambda *sizes: functools.reduce(functools.partial(counts.extreme, op, operator), sizes)
    return (lambda *sizes: product(list(sizes))) if operator == "Prod" else ELEMENTWISE.get(operator)
