"""RNN, GRU and LSTM layers as ONNX's operators, for any length. Backward passes run forwards on reversed data."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from onnxtrt.errors import Untranslatable
from onnxtrt.symbolic.registry import decomposition, symbolic
from onnxtrt.symbolic.toolkit import (
    END,
    FLOAT,
    INT32,
    INT64,
    Value,
    along,
    cast,
    constant,
    count_to,
    cut,
    join,
    op,
    size,
    sizes,
    spread,
    vector,
)

# ONNX's operator, and its gates as positions in PyTorch's order.
_KINDS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", [0], {"activations": ["Tanh"]}),
    "rnn_relu": ("RNN", [0], {"activations": ["Relu"]}),
}
KINDS = tuple(_KINDS)


@torch.library.custom_op("onnxtrt::recurrent", mutates_args=())
def recurrent(
    kind: str,
    x: Tensor,
    lengths: Tensor | None,
    state: list[Tensor],
    weights: list[Tensor],
    biased: bool,
    layers: int,
    both_ways: bool,
) -> list[Tensor]:
    """The output and the last state for time-major `x`. Unlike PyTorch's operators, it is traced without unrolling."""
    if kind not in _KINDS:
        raise ValueError(f"{kind!r} is no kind of recurrent layer")
    start = state if kind == "lstm" else state[0]
    if lengths is None:
        results = getattr(torch, kind)(x, start, weights, biased, layers, 0.0, False, both_ways, False)
        return [result.contiguous() for result in results]
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths.cpu())
    data, *last = getattr(torch, kind)(*packed[:2], start, weights, biased, layers, 0.0, False, both_ways)
    return [torch.nn.utils.rnn.pad_packed_sequence(packed._replace(data=data), total_length=len(x))[0], *last]


@recurrent.register_fake
def _(kind: str, x: Tensor, lengths: Any, state: Any, weights: Any, biased: bool, layers: int, both_ways: bool) -> Any:
    output = x.new_empty(*x.shape[:2], state[0].shape[-1] * (1 + both_ways))
    return [output, *(item.new_empty(item.shape) for item in state)]


def run_padded(kind: str, x: Tensor, state: Any, weights: Any, *options: Any) -> Any:
    """`torch.lstm` and its like on padded input, by way of `recurrent`."""
    biased, layers, dropout, training, both_ways, batch_first = options
    if training and dropout:
        return NotImplemented
    x = x.transpose(0, 1) if batch_first else x
    output, *last = recurrent(kind, x, None, spread(state, 1), list(weights), biased, layers, both_ways)
    return output.transpose(0, 1) if batch_first else output, *last


for _kind in _KINDS:
    decomposition(f"{_kind}.input")(functools.partial(run_padded, _kind))


@symbolic("onnxtrt::recurrent")
def layers_of(
    kind: str, x: Value, lengths: Any, state: Any, weights: Any, biased: bool, layers: int, both_ways: bool
) -> list[Value]:
    ways, each = 1 + both_ways, 4 if biased else 2
    if len(weights) != layers * ways * each:
        raise Untranslatable("ONNX's LSTM has no projection")
    lengths = None if lengths is None else cast(lengths, INT64)
    if x.dtype == ir.DataType.DOUBLE:  # which neither ONNX Runtime nor TensorRT has these operators for
        x, state, weights = cast(x, FLOAT), *([cast(item, FLOAT) for item in items] for items in (state, weights))
    last = []
    for layer in range(layers):
        outputs = []
        for number in range(layer * ways, (layer + 1) * ways):
            turn = functools.partial(_reversed, lengths=lengths) if number % ways else lambda item: item
            start = [cut(item, 0, number, number + 1) for item in state]
            output, *ends = _one_pass(kind, turn(x), lengths, start, weights[number * each : (number + 1) * each])
            outputs.append(turn(output))
            last.append(ends)
        x = join(outputs, 2)
    if lengths is not None:
        inside = op.Less(op.Unsqueeze(count_to(size(x, 0)), [1]), lengths)
        x = op.Where(op.Unsqueeze(inside, [2]), x, cast(0, x.dtype))
    return [x, *(join(items, 0) for items in zip(*last, strict=True))]


def _one_pass(kind: str, x: Value, lengths: Any, start: list[Value], weights: Sequence[Value]) -> list[Value]:
    name, gates, attributes = _KINDS[kind]
    hidden = start[0].shape[2]
    rows = constant(np.concatenate([np.arange(hidden) + gate * hidden for gate in gates]), INT64)
    inner, outer, *biases = (op.Unsqueeze(op.Gather(weight, rows), [0]) for weight in weights)
    run = functools.partial(getattr(op, name), x, inner, outer, join(biases, 1) if biases else None)
    output, *last = run(None, *start, hidden_size=hidden, **attributes)
    output = op.Squeeze(output, [1])
    if lengths is not None:  # the padding comes after each sequence, so it changes nothing but the last state
        last[0] = op.GatherElements(output, op.Expand(along(lengths - 1, 1, 3), op.Shape(start[0])), axis=0)
        if kind == "lstm":
            last[1] = run(cast(lengths, INT32), *start, hidden_size=hidden)[2]
    return [output, *last]


def _reversed(x: Value, lengths: Any) -> Value:
    if lengths is None:
        return cut(x, 0, -1, -END, -1)
    places = op.Max(lengths - 1 - op.Unsqueeze(count_to(size(x, 0)), [1]), 0)
    return op.GatherElements(x, op.Expand(op.Unsqueeze(places, [2]), vector(sizes(x))), axis=0)
