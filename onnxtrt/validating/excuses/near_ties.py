"""Other results that a network may rightly give, because a value is within rounding of a threshold or of a rival.

A threshold is that of a comparison, a rounding or a quantiser; a rival is the next score in an argmax or a top-k.
Near-ties inside the body of an If or a Loop are not looked for.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper

from onnxtrt.core.deadline import Deadline
from onnxtrt.core.network import Feed, Network, Shape
from onnxtrt.core.subgraph import ancestors, extract, free_inputs, typed_like, untyped
from onnxtrt.errors import ConversionError
from onnxtrt.reference.flow import FLOAT_TYPES, data_tensors, tainted
from onnxtrt.validating.excuses.detections import other_detections
from onnxtrt.validating.excuses.evidence import RUNS, SIZES, Alternatives, Nearness
from onnxtrt.validating.excuses.noise import BIAS, SPREAD, with_nudges
from onnxtrt.validating.excuses.probe import Probe
from onnxtrt.validating.limits import Rounding
from onnxtrt.validating.measure import numeric, scale_of

_RANKS = {"ArgMax", "ArgMin", "TopK"}
_QUANTISERS = {"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
_OUTPUT_SCALES = {  # these round what they compute themselves, so it is their output's scale that is nudged
    **dict.fromkeys(("QLinearAdd", "QLinearConv", "QLinearMatMul", "QLinearMul"), 6),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearLeakyRelu", "QLinearSigmoid"), 3),
    "QLinearConcat": 0,
}
_CHOICES = {"MaxPool", "Hardmax"}
_STEPS = {"Floor", "Ceil", "Round", "Sign", "Mod", "ThresholdedRelu", "Shrink"} | _QUANTISERS
_COMPARISONS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_RELABELLING = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}

_SECONDS = 30  # for the runs on one trial
_MARGIN = 2
_LEAST_REACH = 1e-5  # of a computed tensor's scale
_DIVISION = 2.0**-22  # a quantiser may divide by its scale or multiply by the reciprocal


@dataclasses.dataclass(frozen=True, eq=False)
class GraphEvidence:
    """Evidence from a network. `results` gives its outputs for `feed`, and is not called until they are needed."""

    probe: Probe
    feed: Feed
    results: Callable[[], Feed]

    @property
    def plain(self) -> Feed:
        return self.results()

    def movement(self, rounding: Rounding, thorough: bool = False) -> Feed:
        return self.probe.movement(self.feed, rounding, self.plain, thorough)

    def alternatives(self, nearness: Nearness, other: Feed, failed: Collection[str]) -> Iterator[Alternatives]:
        probe, network = self.probe, self.probe.network
        if not (decisions := _decisions(probe, failed, nearness.exact_too)):
            return
        with contextlib.suppress(ConversionError):  # an alternative that does not run excuses nothing
            if any(network.nodes[position].op_type == "NonMaxSuppression" for position, _ in decisions):
                downstream = functools.partial(_downstream, probe, self.feed, outputs=list(other))
                yield from other_detections(probe, self.feed, nearness, [at for at, _ in decisions], downstream)
                return
            values = probe.values(self.feed, list(dict.fromkeys(network.nodes[i].input[j] for i, j in decisions)))
            moved = probe.movement(self.feed, nearness.rounding, values)
            nudges, whole = {}, _made_whole(network, values)
            for position, place in decisions:
                node = network.nodes[position]
                name = node.input[place]
                near = _near(node, values[name], moved[name], nearness)
                if near is not None and node.op_type in _RANKS:
                    if swaps := _shown_swaps(probe, self.feed, node, numeric(values[name]), near, other):
                        yield swaps
                        if len(decisions) == 1:
                            return
                    # Both rivals move, so each by half. The least nudge is enough to break an exact tie.
                    nudges[position, place] = max(near / 2, _DIVISION * scale_of(values[name]).top)
                elif near and (name not in whole or node.op_type in _CHOICES | _QUANTISERS):
                    nudges[position, place] = near
            if nudges:
                yield from _nudged(probe, self.feed, nudges, list(other))


def _decisions(probe: Probe, outputs: Collection[str], exact_too: bool) -> list[tuple[int, int]]:
    """(node, input) for each real number on the way to these outputs that a node makes a discrete choice from."""
    data = data_tensors(probe.network)
    upstream = {name for node in ancestors(probe.network, outputs) for name in node.output}
    found = []
    for position, node in enumerate(probe.network.nodes):
        if upstream.isdisjoint(node.output):
            continue
        for place in _deciding_inputs(node):
            if node.input[place] in data and probe.types.get(node.input[place]) in FLOAT_TYPES:
                found.append((position, place))
        if exact_too and node.op_type in _OUTPUT_SCALES:
            found.append((position, _OUTPUT_SCALES[node.op_type]))
    return found


def _made_whole(network: Network, values: Feed) -> set[str]:
    """Whole numbers that an earlier step made. They lie right on a later threshold, but no rounding moves them."""
    makers = {"Floor", "Ceil", "Round", "Sign"} | _COMPARISONS
    stepped = tainted(network, (node.output[0] for node in network.nodes if node.op_type in makers))
    return {name for name in stepped.intersection(values) if (values[name] == np.floor(values[name])).all()}


def _deciding_inputs(node: onnx.NodeProto) -> Sequence[int]:
    attributes = _attributes(node) if node.op_type in ("Cast", "GridSample") else {}
    if node.op_type in _COMPARISONS or node.op_type == "NonMaxSuppression":
        return (0, 1)
    if node.op_type == "GridSample":
        return (1,) if attributes.get("mode") == b"nearest" else ()
    if node.op_type == "Cast":
        return (0,) if attributes["to"] not in (*FLOAT_TYPES, TensorProto.BOOL, TensorProto.STRING) else ()
    if node.op_type in ("MaxPool", "TopK"):
        return (0,) if len(node.output) > 1 and node.output[1] else ()
    return (0,) if node.op_type in _RANKS | _STEPS | _CHOICES else ()


def _attributes(node: onnx.NodeProto) -> dict[str, int | bytes]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _near(node: onnx.NodeProto, value: np.ndarray, moved: np.ndarray, nearness: Nearness) -> float | None:
    top = scale_of(value).top
    if node.op_type in _OUTPUT_SCALES:
        return _LEAST_REACH * top
    if furthest := float(moved[np.abs(numeric(value)) <= top].max(initial=0)):
        return min(max(_MARGIN * furthest, _LEAST_REACH * top), nearness.most * top)
    if nearness.exact_too and node.op_type in _RANKS | _QUANTISERS:
        return _DIVISION * top if node.op_type in _QUANTISERS else 0.0
    return None


def _nudged(
    probe: Probe, feed: Feed, nudges: dict[tuple[int, int], float], outputs: list[str]
) -> Iterator[Alternatives]:
    """Runs with each deciding value moved up or down: first all of them the same way, then each at random."""
    nodes = [probe.network.nodes[position] for position, _ in nudges]
    operators = " or ".join(sorted({node.op_type for node in nodes}))
    reason = f"near-ties of {operators} went the other way"
    indices = probe.values(feed, [node.output[1] for node in nodes if node.op_type == "TopK"])
    shapes = (np.moveaxis(indices[node.output[1]], _axis(node), -1).shape for node in nodes if node.op_type == "TopK")
    rankings: list[Shape] = [shape for shape in shapes if shape[-1] > 1]
    nudged = with_nudges(probe.network, probe.types, nudges)
    run = _downstream(probe, feed, nudged, {BIAS: np.zeros((), np.float32), SPREAD: np.zeros((), np.float32)}, outputs)
    steps = itertools.chain([(1.0, 0.0), (-1.0, 0.0)], ((0.0, size) for size in itertools.cycle(SIZES)))
    runs: list[Feed] = []
    deadline = Deadline(_SECONDS)
    for count, (bias, spread) in enumerate(itertools.islice(steps, RUNS[-1]), 1):
        probe.progress(f"trying whether near-ties explain a difference, run {count} of at most {RUNS[-1]}")
        with contextlib.suppress(ConversionError):
            runs.append(run({BIAS: np.array(bias, np.float32), SPREAD: np.array(spread, np.float32)}))
        is_last = count >= RUNS[0] and deadline.has_passed
        if count in RUNS or is_last:
            yield Alternatives(list(runs), reason, rankings)
        if is_last:
            return


def _downstream(
    probe: Probe, feed: Feed, network: Network, changing: Feed, outputs: Sequence[str]
) -> Callable[[Feed], Feed]:
    """A function from new values of the tensors `changing` to the outputs that depend on them.

    It runs only the nodes in between; what else these read is computed once.
    """
    follows = tainted(network, changing)
    outputs = [name for name in outputs if name in follows]
    unchanged = {*probe.network.input_names, *(name for node in probe.network.nodes for name in node.output)} - follows
    nodes = ancestors(network, outputs, [*changing, *unchanged])
    known = probe.values(feed, [name for name in free_inputs(network, nodes) if name not in changing])
    inputs = [typed_like(name, value) for name, value in (known | changing).items()]
    rest = probe.open_graph(extract(network, nodes, inputs, list(map(untyped, outputs))), probe.calls)
    return lambda values: rest.run(known | values)


def _axis(node: onnx.NodeProto) -> int:
    return int(_attributes(node).get("axis", -1 if node.op_type == "TopK" else 0))


def _shown_swaps(
    probe: Probe, feed: Feed, node: onnx.NodeProto, scores: np.ndarray, near: float, other: Feed
) -> Alternatives | None:
    """If an output shows the other side's indices, and their scores are as good, run what follows on those."""
    name, axis, attributes = node.output[-1], _axis(node), _attributes(node)
    if (shown := _shown_indices(probe, name, other)) is None:
        return None
    indices = probe.values(feed, [name])[name]
    if shown.size != indices.size:
        return None
    chosen = indices if indices.ndim == scores.ndim else np.expand_dims(indices, axis)
    falling = node.op_type == "ArgMax" or (node.op_type == "TopK" and attributes.get("largest", 1))
    keys, chosen, shown = (
        np.moveaxis(x, axis, -1) for x in (-scores if falling else scores, chosen, shown.reshape(chosen.shape))
    )
    choice = _valid_choice(keys, chosen, shown, near, attributes.get("sorted", 1) == 1)
    swapped = {name: np.array(np.moveaxis(choice, -1, axis).reshape(indices.shape), indices.dtype, order="C")}
    reason = f"indices of {node.op_type} swapped between scores that are within {near:.2g} of each other"
    return Alternatives(
        [_downstream(probe, feed, probe.network, swapped, list(other))(swapped)], reason, proven=chosen.shape[-1] > 1
    )


def _shown_indices(probe: Probe, indices: str, other: Feed) -> np.ndarray | None:
    """The indices that the other side picked, if an output shows them."""
    same = {indices}
    for node in probe.network.nodes:
        if node.op_type in _RELABELLING and node.input[0] in same:
            same.add(node.output[0])
    return next((value.astype(np.int64) for name, value in other.items() if name in same), None)


def _valid_choice(keys: np.ndarray, chosen: np.ndarray, shown: np.ndarray, near: float, ordered: bool) -> np.ndarray:
    """Takes each row from `shown` if its indices are distinct and their scores tie with ours; else from `chosen`."""
    inside = shown.clip(0, keys.shape[-1] - 1)
    ours, theirs = np.take_along_axis(keys, inside, -1), np.take_along_axis(keys, chosen, -1)
    tied = _tied(ours, theirs, near) if ordered else _tied(np.sort(ours), np.sort(theirs), near)
    valid = (tied & (inside == shown)).all(-1) & (np.diff(np.sort(shown)) != 0).all(-1)
    return np.where(valid[..., None], shown, chosen)


def _tied(a: np.ndarray, b: np.ndarray, near: float) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return (a == b) | (np.abs(a - b) <= near)
