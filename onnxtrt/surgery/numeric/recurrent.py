"""RNN, GRU and LSTM: bringing them to the layout and the direction that TensorRT gets right."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import flip, narrow
from onnxtrt.surgery.numeric.cells import activations_of, run_cell
from onnxtrt.tensorrt_api import Fault

_LENGTHS = 4
_STATES = (5, 6)

Forward = Callable[[list[Tensor | None], int], Sequence[Tensor]]


@rewrite("RNN", "GRU", "LSTM", kind=Kind.ALWAYS)
def put_time_first(node: Node, op: Emitter) -> Replacement:
    """Transpose around a recurrent layer with `layout=1`, which TensorRT ignores.

    GRU<layout=1>(x)  ->  Transpose(GRU(Transpose(x)))
    """
    if not node.attrs.get("layout"):
        return None
    inputs = [
        op.Transpose(x, perm=[1, 0, 2]) if index in (0, *_STATES) and x.name else x
        for index, x in enumerate(node.inputs)
    ]
    y, *states = op.node(node.op, *inputs, outputs=3 if node.op == "LSTM" else 2, **(node.attrs | {"layout": None}))
    return [op.Transpose(y, perm=[2, 0, 1, 3]), *(op.Transpose(state, perm=[1, 0, 2]) for state in states)]


@rewrite("RNN", "GRU", "LSTM", kind=Kind.ALWAYS, accuracy="rounding")
def expand_misread_recurrence(node: Node, op: Emitter) -> Replacement:
    """Write out the cell of a recurrent layer with options that TensorRT gets wrong.

    TensorRT applies `clip` to an LSTM's cell state too, and keeps the initial state of an empty sequence. For RNN and
    GRU it pairs `activation_alpha` and `activation_beta` with the activations by position, where ONNX skips those that
    take none.
    The fault is known from the source of NVIDIA's ONNX parser, and was not seen in an engine.
    """
    options = ("clip",) if node.op == "LSTM" else ("activation_alpha", "activation_beta")
    misread = any(node.attrs.get(option) for option in options) or node.input(_LENGTHS) is not None
    return _expand(node, op) if misread else None


@rewrite("GRU", kind=Kind.ALWAYS, accuracy="rounding", fault=Fault.GRU_HANG)
def give_gru_a_spare_row(node: Node, op: Emitter) -> Replacement:
    """Write out the cell of a GRU without `linear_before_reset` with a spare row, since it hangs on a batch of one."""
    return _expand(node, op) if _may_hang(node) else None


@rewrite("GRU", kind=Kind.ALWAYS, fault=Fault.GRU_HANG)
def run_gru_forwards(node: Node, op: Emitter) -> Replacement:
    """Run the reverse direction of a GRU forwards over a flipped input, the only way known not to hang.

    GRU<direction="reverse">(x)  ->  flip(GRU(flip(x)))
    """
    if node.attrs.get("direction", "forward") == "forward":
        return None

    def forward(inputs: list[Tensor | None], side: int) -> Sequence[Tensor]:
        own: dict[str, Any] = {
            "direction": None,
            "activations": node.attrs.get("activations", [])[2 * side :][:2] or None,
        }
        return op.GRU(*inputs, outputs=2, **(node.attrs | own))

    return _each_direction(node, op, forward)


@rewrite("RNN", "GRU", "LSTM", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_recurrence(node: Node, op: Emitter) -> Replacement:
    """Write out the cell of a recurrent layer that TensorRT refuses.

    TensorRT refuses `input_forget` and activations that differ by direction, and RTX 1.4 an fp16 RNN or GRU that has
    no initial state.
    """
    return _expand(node, op)


def _expand(node: Node, op: Emitter) -> list[Tensor]:
    activations = activations_of(node)

    def forward(inputs: list[Tensor | None], side: int) -> Sequence[Tensor]:
        if Fault.GRU_HANG not in op.context.faults or not _may_hang(node):
            return run_cell(node, op, inputs, activations[side])
        for index, axis in ((0, 1), (_LENGTHS, 0), (_STATES[0], 1)):
            inputs[index] = None if inputs[index] is None else op.Pad(inputs[index], [0, 1], None, [axis])
        batch = op.dim(node.inputs[0], 1)
        return [narrow(op, result, -2, 0, batch) for result in run_cell(node, op, inputs, activations[side])]

    return _each_direction(node, op, forward)


def _may_hang(node: Node) -> bool:
    """Two products in a row, the second of the first's gate, hang when they have a single row."""
    batch = (node.inputs[0].shape or [None] * 3)[1]
    return node.op == "GRU" and not node.attrs.get("linear_before_reset") and not (isinstance(batch, int) and batch > 1)


def _each_direction(node: Node, op: Emitter, forward: Forward) -> list[Tensor]:
    """`forward` gets the inputs of one direction and its number, and returns the layer's outputs for it."""
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    sides, lengths, results = backwards[node.attrs.get("direction", "forward")], node.input(_LENGTHS), []

    def turn(x: Tensor) -> Tensor:
        return flip(op, x, 0) if lengths is None else op.ReverseSequence(x, op.cast(lengths, np.int64))

    for side, backward in enumerate(sides):
        inputs = [
            narrow(op, x, 0, side, side + 1) if x is not None and index not in (0, _LENGTHS) and len(sides) > 1 else x
            for index, x in enumerate(map(node.input, range(8 if node.op == "LSTM" else 6)))
        ]
        y, *states = forward([turn(node.inputs[0]), *inputs[1:]] if backward else inputs, side)
        results.append([op.Unsqueeze(turn(op.Squeeze(y, [1])), [1]) if backward else y, *states])
    if len(results) == 1:
        return results[0]
    return [op.Concat(*pair, axis=0 if index else 1) for index, pair in enumerate(zip(*results, strict=True))]
