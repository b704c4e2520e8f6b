"""Inputs that take each branch of an If, and a note for a branch that none takes."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from onnxtrt import samples
from onnxtrt.core.dtypes import is_float
from onnxtrt.core.network import Feed, Network, Shape, cast_feed, describe, model_nodes
from onnxtrt.core.program import Part
from onnxtrt.errors import ConversionError
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Graph, Node, Tensor, constant, producer, reads, walk
from onnxtrt.ir.passes import Context
from onnxtrt.ir.serde import node_proto, to_graph, to_network
from onnxtrt.ir.totals import add_up, total_of_bodies
from onnxtrt.reference import open_reference
from onnxtrt.samples.choosing import Chooser, Refused, shapes_of
from onnxtrt.samples.sizes import Space
from onnxtrt.surgery import operate
from onnxtrt.surgery.random_numbers import pin_random_numbers
from onnxtrt.surgery.structure import conditionals, folding, functions, opset

# What is left after these is a branch that some call in the range of shapes may take.
_MOST_GROWTH = 4  # over the largest trial, which may be as large as the machine allows
_SIMPLIFY = (
    opset.raise_opset,
    functions.inline_local_functions,
    folding.fold_constants,
    conditionals.inline_decided_if,
)
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_SMALL_MODEL_BYTES = 2**23
_SEARCH_RUNS, _SEARCH_RUNS_IF_LARGE = 400, 32
_MOST_STEPS = 4096  # of a loop, on an input that is made up and may never end it
_FEW = 8
_NAMED = 5


@dataclasses.dataclass(frozen=True, eq=False)
class _Branch:
    node: Node
    side: str

    @property
    def body(self) -> Graph:
        return self.node.attrs[f"{self.side}_branch"]


def take_branches(part: Part, network: Network, chooser: Chooser) -> None:
    """Add a trial for each branch of `network`, which has the inputs of `part`, that the chooser's trials miss."""
    if not any(node.op_type == "If" for node in model_nodes(network.model)):
        return
    bounds: dict[str, tuple[Shape, Shape]] = {spec.name: (spec.low, spec.high) for spec in part.signature.inputs}
    search = _Search(part, operate(pin_random_numbers(network), _SIMPLIFY, bounds=bounds.get).network, chooser)
    try:
        missed = search.run()
    except ConversionError as error:
        chooser.note(f"It is not known whether the trials take each branch of an If: {error}")
        return
    if missed:
        listed = "; ".join(
            f"the {branch.side} branch of {describe(node_proto(branch.node))}" for branch in missed[:_NAMED]
        )
        more = f"; and {len(missed) - _NAMED} more" if missed[_NAMED:] else ""
        chooser.note(
            f"Not checked, because no trial takes it: {listed}{more}. Give data that does, as `inputs` or --inputs."
        )


class _Search:
    """Runs only what the conditions need, and counts how often each body is entered."""

    def __init__(self, part: Part, network: Network, chooser: Chooser) -> None:
        self._part, self._network, self._chooser = part, network, chooser
        self._runs_left = _SEARCH_RUNS if network.weight_bytes < _SMALL_MODEL_BYTES else _SEARCH_RUNS_IF_LARGE
        graph = to_graph(network)
        nodes = list(walk(graph))
        self._branches = [_Branch(node, side) for node in nodes if node.operator == "If" for side in ("then", "else")]
        self._loops = [node for node in nodes if node.operator == "Loop"]
        self._causes = {branch: _causes(branch.node, graph) for branch in self._branches}
        self._graph, self._taken = graph, np.zeros(len(self._branches), bool)

    def run(self) -> list[_Branch]:
        """Search for inputs, add them as trials, and return the branches that are still not taken."""
        if not self._branches:
            return []
        self._counter = open_reference(self._instrumented(), self._part.calls)
        starts: list[tuple[Feed, np.ndarray]] = []
        for trial in self._chooser.trials:
            if not self._taken.all():
                starts.append((trial.feed, self._counts(trial.feed)[: len(self._branches)] > 0))
                self._taken |= starts[-1][1]
        for number, branch in enumerate(self._branches):  # an outer If comes before those inside it
            start = next((feed for feed, taken in starts if taken[number ^ 1]), None)
            if start is None or self._taken[number]:
                continue
            for feed in _candidates(self._part, start, *self._causes[branch]):
                if self._taken[number] or not self._runs_left:
                    break
                with contextlib.suppress(ConversionError, Refused):
                    starts += self._try(feed)
        # Where an If is never reached, the branch around it is the one to name.
        return [b for n, b in enumerate(self._branches) if not self._taken[n] and self._is_missed(n)]

    def _is_missed(self, number: int) -> bool:
        node = self._branches[number].node
        around = (place for place, branch in enumerate(self._branches) if node in walk(branch.body))
        return all(self._taken[place] for place in around)

    def _try(self, feed: Feed) -> list[tuple[Feed, np.ndarray]]:
        self._runs_left -= 1
        entered, steps = np.split(self._counts(feed), [len(self._branches)])
        new = np.flatnonzero((entered > 0) & ~self._taken)
        if not new.size or (steps >= _MOST_STEPS).any():
            return []
        branch = self._branches[new[0]]
        self._chooser.require(samples.Variation.of(f"{branch.side} branch of '{branch.node.name}'", [feed]))
        self._taken[new] = True
        return [(feed, entered > 0)]

    def _counts(self, feed: Feed) -> np.ndarray:
        (counts,) = self._counter.run(cast_feed(self._network, feed)).values()
        return counts

    def _instrumented(self) -> Network:
        context = Context(self._graph)
        bodies = [branch.body for branch in self._branches] + [loop.bodies[0] for loop in self._loops]
        zero = np.zeros(len(bodies), np.int32)

        def counts_in(body: Graph) -> list[Tensor]:
            found: list[Tensor] = []
            nodes = []
            for node in body.nodes:
                op = Emitter(context, node)
                if node.operator == "Loop":
                    limit = np.int64(_MOST_STEPS)
                    node.inputs[0] = op.const(limit) if node.input(0) is None else op.Min(node.inputs[0], limit)
                total = total_of_bodies(node, context, counts_in, zero)
                found += [] if total is None else [total]
                nodes += [*op.nodes, node]
            body.nodes = nodes
            if body in bodies:
                entry = np.arange(len(bodies)) == bodies.index(body)
                found.append(Emitter(context, self._branches[0].node).const(entry, zero.dtype))
            return found

        counts = counts_in(self._graph)
        self._graph.outputs = [add_up(counts, Emitter(context, self._branches[0].node).inside(self._graph))]
        return to_network(self._graph)


def _causes(node: Node, graph: Graph) -> tuple[list[str], list[float]]:
    """The inputs whose values a condition reads, and the constants that it compares with; the nearest first."""
    inputs = {tensor.name for tensor in graph.inputs}
    holders = {tensor.name: outer for outer in walk(graph) for body in outer.bodies for tensor in body.inputs}
    names: list[str] = []
    numbers: list[float] = []
    waiting, seen = [node.inputs[0]], set()
    for tensor in waiting:
        maker = producer(tensor) or holders.get(tensor.name)
        names += [tensor.name] * (tensor.name in inputs)
        if maker is None or maker in seen or maker.operator in ("Shape", "Size"):
            continue
        seen.add(maker)
        waiting += reads(maker)
        for values in map(constant, maker.inputs) if maker.operator in _COMPARISONS else ():
            if values is not None and values.size <= _FEW and values.dtype != object:
                numbers += [float(value) for value in values.flat if abs(float(value)) < 2**31]
    return list(dict.fromkeys(names)), list(dict.fromkeys(numbers))[:_FEW]


def _candidates(part: Part, start: Feed, names: Sequence[str], numbers: Sequence[float]) -> Iterator[Feed]:
    """`start` with one input changed; then with other sizes; then with several inputs changed together."""
    state = {item.input for item in part.state}
    choices = {name: list(_other_values(start[name], numbers)) for name in names if name not in state}
    for values in itertools.zip_longest(*choices.values()):
        yield from (start | {name: value} for name, value in zip(choices, values, strict=True) if value is not None)
    space = Space(part.signature, shapes_of(start))
    most = _MOST_GROWTH * max(sum(array.size for array in trial.feed.values()) for trial in part.trials)
    for symbol, number, step in itertools.product(space.low, numbers, (0, 1, -1)):
        size = int(number) + step
        if space.low[symbol] <= size <= space.high[symbol] and (sizes := space.nearest(space.sample | {symbol: size})):
            fits = sum(map(math.prod, space.shapes(sizes).values())) <= most
            yield from itertools.islice(samples.feeds_of(space, start, "branch", [sizes] if fits else []), 1)
    for count in range(2, len(choices) + 1):
        for group in itertools.combinations(choices, count):
            for values in itertools.product(*(choices[name] for name in group)):
                yield start | dict(zip(group, values, strict=True))


def _other_values(sample: np.ndarray, numbers: Sequence[float]) -> Iterator[np.ndarray]:
    """Floats keep their variety for as long as possible: a constant tensor is full of ties."""
    options: list[np.ndarray | float]
    if sample.dtype == bool:
        options = [~sample, True, False]
    elif not is_float(sample.dtype):
        limits = np.iinfo(sample.dtype)
        near = [int(number) + step for step in (0, 1, -1) for number in numbers]
        options = [number for number in dict.fromkeys([*near, 0, 1]) if limits.min <= number <= limits.max]
    else:
        x = sample.astype(np.float64)
        margin = np.abs(x) + 0.1
        options = [-x, *(number + sign * margin for number in numbers for sign in (1, -1))]
        options += [x * 8, x / 8, x * 100, x / 1000, *numbers, 0]
    for option in options:
        with np.errstate(over="ignore"):
            value = np.array(np.broadcast_to(option, sample.shape), sample.dtype, order="C")
        if not np.array_equal(value, sample):
            yield value
