"""Establishing from a graph which of its dynamic dimensions can be padded without changing any result.

A sweep (`flow`) follows one dimension through every node, with a rule for each operator (`arithmetic`, `layout`). What
no rule shows to be exact is not. The proof assumes that real inputs are finite, that the arithmetic on the padding
does not overflow, and that attention scores are far smaller than the mask that hides them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnxtrt.core.network import Feed, Network
from onnxtrt.ir.analysis.polynomial import Bounded
from onnxtrt.ir.graph import Tensor, number
from onnxtrt.ir.padding import arithmetic, layout
from onnxtrt.ir.padding.flow import Analysed, Failure, Flow, Span
from onnxtrt.ir.serde import to_graph

RULES = arithmetic.RULES | layout.RULES
_LARGEST_ID = 2.0**31 - 1


@dataclasses.dataclass(frozen=True)
class Verdict:
    """`axes`, `fill` and `first` are those of `core.padding.Padding`, for the `exact` dimensions.

    `reasons` says, for each of the other dimensions, which node stands in the way.
    """

    exact: Sequence[str]
    axes: Mapping[str, Sequence[str | None]]
    fill: Mapping[str, float]
    first: Mapping[str, tuple[int, float, float]]
    reasons: Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class _Guess:
    """What the padding holds, and what the first position of one input must hold for that to be exact."""

    fill: Mapping[str, float]
    first: Mapping[str, Span] = dataclasses.field(default_factory=dict)


def analysed(
    network: Network, shapes: Mapping[str, Sequence[int | str]], ranges: Mapping[str, tuple[int, int]]
) -> Analysed:
    """`shapes` names the dynamic dimensions of the inputs, and `ranges` has the least and greatest size of each."""
    graph = to_graph(network)
    for tensor in graph.inputs:
        tensor.shape = list(shapes[tensor.name])
    return Analysed(graph, [Bounded(name, max(low, 1), high) for name, (low, high) in ranges.items()])


def find_padding(known: Analysed, sample: Feed) -> Verdict:
    """The sample only suggests fill values and conditions to try."""
    graph, fill = known.graph, dict[str, float]()
    first: dict[str, tuple[int, float, float]] = {}
    exact, reasons = list[str](), dict[str, str]()
    # Tokens come after rows, and are particular about the fill value, so they choose first.
    for dimension in reversed(known.sizes):
        inputs = [tensor for tensor in graph.inputs if dimension in tensor.shape]
        guess, failure = _search(known, dimension, inputs, fill, sample if not first else None)
        if failure is not None:
            node = failure.node
            reasons[dimension] = f"{node.operator} '{node.name}'{node.origin.place} {failure.error}"
            continue
        exact.insert(0, dimension)
        fill |= guess.fill
        first |= {t.name: (t.shape.index(dimension), *guess.first[t.name]) for t in inputs if t.name in guess.first}
    axes = {
        tensor.name: tuple(str(size) if size in exact else None for size in tensor.shape)
        for tensor in (*graph.inputs, *graph.outputs)
        if any(size in exact for size in tensor.shape or ())
    }
    return Verdict(exact, axes, fill, first, reasons)


def _search(
    known: Analysed, dimension: str, inputs: Sequence[Tensor], settled: Mapping[str, float], sample: Feed | None
) -> tuple[_Guess, Failure | None]:
    """Start from zeros, and keep each change that takes the sweep further. Without a sample there is no condition."""

    def attempt(guess: _Guess) -> Failure | None:
        return Flow(known, dimension, {name: (x, x) for name, x in guess.fill.items()}, guess.first).run(RULES)

    guess = _Guess({tensor.name: settled.get(tensor.name, 0) for tensor in inputs})
    failure = attempt(guess)
    while failure is not None and failure.error.by_value:
        for changed in _changes(guess, dimension, inputs, settled, sample):
            if (later := attempt(changed)) is None or later.progress > failure.progress:
                guess, failure = changed, later
                break
        else:
            break
    return guess, failure


def _changes(
    guess: _Guess, dimension: str, inputs: Sequence[Tensor], settled: Mapping[str, float], sample: Feed | None
) -> Iterator[_Guess]:
    """Other fill values, and then conditions, since those cost each call a look at the data."""
    fills = {t.name: [guess.fill[t.name]] if t.name in settled else _fill_values(t) for t in inputs}
    for name, values in fills.items():
        yield from (_Guess({**guess.fill, name: x}, guess.first) for x in values if x != guess.fill[name])
    for tensor in inputs if sample is not None and not guess.first else ():
        assert sample is not None
        if tensor.shape.count(dimension) == 1 and sample[tensor.name].size:
            firsts = np.take(sample[tensor.name], 0, tensor.shape.index(dimension)).astype(float)
            for value in fills[tensor.name]:
                if (span := _visible(firsts, value, tensor)) is not None:
                    yield _Guess({**guess.fill, tensor.name: value}, {tensor.name: span})


def _fill_values(tensor: Tensor) -> list[float]:
    """Those of masks, and the ids that the graph compares the input with."""
    if tensor.dtype.kind == "b":
        return [0, 1]
    compared = (number(other) for node in tensor.outputs if node.operator == "Equal" for other in node.inputs)
    hidden = [] if tensor.dtype.kind in "iu" else [-np.inf]
    return list(dict.fromkeys([0, *(value for value in compared if value is not None), 1, *hidden]))


def _visible(firsts: np.ndarray, fill: float, tensor: Tensor) -> Span | None:
    """What marks a position as visible, to judge by the sample's first positions."""
    for value in (1.0, 0.0):
        if value != fill and np.isin(firsts, (value, fill)).all() and (firsts == value).any():
            return value, value
    return (fill + 1, _LARGEST_ID) if tensor.dtype.kind in "iu" and (firsts > fill).any() else None
