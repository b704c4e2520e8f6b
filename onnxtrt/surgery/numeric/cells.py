"""The cells of RNN, GRU and LSTM, run forwards step by step if the sequence is short and fixed, or else in a Scan."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Graph, Node, Tensor, Variable
from onnxtrt.surgery.indexing.idioms import full, iota, narrow, place, select

_UNROLLED_STEPS = 8
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_PARAMETERS: dict[str, dict[str, float]] = {
    "Relu": {},
    "Tanh": {},
    "Sigmoid": {},
    "Softsign": {},
    "Softplus": {},
    "Elu": {"alpha": 1.0},
    "LeakyRelu": {"alpha": 0.01},
    "ThresholdedRelu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
}


@dataclasses.dataclass(frozen=True)
class Activation:
    name: str
    parameters: dict[str, Any]
    clip: float | None

    def __call__(self, op: Emitter, x: Tensor, *, clipped: bool = True) -> Tensor:
        x = op.Clip(x, -self.clip, self.clip) if self.clip and clipped else x
        if self.name == "Affine":
            return op.Add(op.Mul(x, self.parameters["alpha"]), self.parameters["beta"])
        if self.name == "ScaledTanh":
            return op.Mul(op.Tanh(op.Mul(x, self.parameters["beta"])), self.parameters["alpha"])
        return op.node(self.name, x, **self.parameters)


def activations_of(node: Node) -> list[list[Activation]]:
    """The node's activations, as one list for each direction."""
    usual, spellings = _USUAL[node.op], {name.lower(): name for name in _PARAMETERS}
    values = {key: iter(node.attrs.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    found = []
    for given in node.attrs.get("activations") or usual * 2:
        if (name := spellings.get(given.lower())) is None:
            raise Decline(f"its activation '{given}' is not one of ONNX's")
        parameters = {key: next(values[key], default) for key, default in _PARAMETERS[name].items()}
        found.append(Activation(name, parameters, node.attrs.get("clip")))
    return [found[: len(usual)], found[len(usual) :]]


def run_cell(node: Node, op: Emitter, inputs: list[Tensor | None], activations: list[Activation]) -> list[Tensor]:
    """The layer's outputs for one direction, given that direction's inputs. All steps' inputs are projected at once."""
    x, weights, recurrent, bias, lengths, *rest = inputs
    assert x is not None and weights is not None and recurrent is not None
    if not isinstance(hidden := op.dim(recurrent, 2), int):
        raise Decline("its hidden size is not fixed")
    dtype, gates, shape = op.dtype(x), {"RNN": 1, "GRU": 3, "LSTM": 4}[node.op] * hidden, [op.dim(x, 1), hidden]
    bias = op.const(np.zeros((1, 2 * gates)), dtype) if bias is None else bias
    sequences = [op.Add(op.MatMul(x, op.Transpose(op.Squeeze(weights, [0]))), narrow(op, bias, 1, 0, gates))]
    if lengths is not None:
        sequences.append(op.Less(iota(op, op.dim(x, 0), 0, 3), place(op, op.cast(lengths, np.int64), 1, 3)))
    states = [full(op, shape, 0, dtype) if state is None else op.Squeeze(state, [0]) for state in rest[:2]]
    peepholes = rest[2] if len(rest) > 2 else None
    feedback = op.Transpose(op.Squeeze(recurrent, [0]))
    cell = _Cell(node, activations, feedback, narrow(op, bias, 1, gates, 2 * gates), peepholes, hidden)
    steps = op.dim(x, 0)
    if isinstance(steps, int) and 0 < steps <= _UNROLLED_STEPS:
        y, *last = _unroll(op, cell, states, sequences, steps)
    else:
        body = _body(op, cell, states, sequences)
        *last, y = op.Scan(*states, *sequences, outputs=len(states) + 1, body=body, num_scan_inputs=len(sequences))
    if lengths is not None:  # ONNX Runtime gives zeros for an empty sequence, not its initial state
        y, last = op.Where(sequences[1], y, 0), [op.Where(select(op, sequences[1], 0, 0), state, 0) for state in last]
    return [op.Unsqueeze(y, [1]), *(op.Unsqueeze(state, [0]) for state in last)]


def _unroll(op: Emitter, cell: _Cell, states: list[Tensor], sequences: list[Tensor], steps: int) -> list[Tensor]:
    rows = []
    for step in range(steps):
        states = cell.step(op, states, *(select(op, sequence, 0, step) for sequence in sequences))
        rows.append(op.Unsqueeze(states[0], [0]))
    return [op.Concat(*rows, axis=0), *states]


def _body(outer: Emitter, cell: _Cell, states: list[Tensor], sequences: list[Tensor]) -> Graph:
    def variable(like: Tensor, width: int | None) -> Tensor:
        return Variable(outer.context.graph.names.fresh(f"{outer.source.name}~step"), outer.dtype(like), [None, width])

    olds, rows = [variable(state, cell.hidden) for state in states], [variable(x, None) for x in sequences]
    op = Emitter(outer.context, outer.source)
    news = cell.step(op, olds, *rows)
    outputs = [*news, op.Identity(news[0])]
    return Graph(op.nodes, [*olds, *rows], outputs, name="cell")


@dataclasses.dataclass(frozen=True)
class _Cell:
    """Each kind of cell takes a step's projected input and the states, and returns the new states."""

    node: Node
    activations: list[Activation]
    recurrent: Tensor
    bias: Tensor
    peepholes: Tensor | None
    hidden: int

    def step(self, op: Emitter, states: list[Tensor], x: Tensor, running: Tensor | None = None) -> list[Tensor]:
        """A sequence that is no longer `running` keeps its states."""
        news = {"RNN": self._rnn, "GRU": self._gru, "LSTM": self._lstm}[self.node.op](op, x, states)
        return news if running is None else [op.Where(running, *pair) for pair in zip(news, states, strict=True)]

    def _rnn(self, op: Emitter, x: Tensor, states: list[Tensor]) -> list[Tensor]:
        return [self.activations[0](op, op.Add(x, self._feedback(op, states[0], 0, 1)))]

    def _gru(self, op: Emitter, x: Tensor, states: list[Tensor]) -> list[Tensor]:
        h = states[0]
        gates = self.activations[0](op, op.Add(self._gates(op, x, 0, 2), self._feedback(op, h, 0, 2)))
        update, reset = self._gates(op, gates, 0, 1), self._gates(op, gates, 1, 2)
        if self.node.attrs.get("linear_before_reset"):
            feedback = op.Mul(reset, self._feedback(op, h, 2, 3))
        else:
            feedback = self._feedback(op, op.Mul(reset, h), 2, 3)
        candidate = self.activations[1](op, op.Add(self._gates(op, x, 2, 3), feedback))
        return [op.Add(op.Mul(op.Sub(1, update), candidate), op.Mul(update, h))]

    def _lstm(self, op: Emitter, x: Tensor, states: list[Tensor]) -> list[Tensor]:
        sums = op.Add(x, self._feedback(op, states[0], 0, 4))

        def gate(index: int, memory: Tensor) -> Tensor:
            total = self._gates(op, sums, index, index + 1)
            if self.peepholes is not None:
                total = op.Add(total, op.Mul(self._gates(op, self.peepholes, index, index + 1), memory))
            return self.activations[0](op, total)

        admit = gate(0, states[1])
        retain = op.Sub(1, admit) if self.node.attrs.get("input_forget") else gate(2, states[1])
        memory = op.Add(op.Mul(retain, states[1]), op.Mul(admit, self.activations[1](op, self._gates(op, sums, 3, 4))))
        return [op.Mul(gate(1, memory), self.activations[2](op, memory, clipped=False)), memory]

    def _gates(self, op: Emitter, x: Tensor, start: int, stop: int) -> Tensor:
        return narrow(op, x, 1, start * self.hidden, stop * self.hidden)

    def _feedback(self, op: Emitter, h: Tensor, start: int, stop: int) -> Tensor:
        product = op.MatMul(h, self._gates(op, self.recurrent, start, stop))
        return op.Add(product, self._gates(op, self.bias, start, stop))
