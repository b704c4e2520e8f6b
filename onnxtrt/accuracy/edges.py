"""Other results that a network may rightly give, because a value sits within rounding of a step or of a rival.

A step is a threshold, a rounding or a quantisation; a rival is the next score in an argmax, a top-k or a sort.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper

from onnxtrt.accuracy.flow import FLOAT_TYPES, data_tensors, tainted
from onnxtrt.accuracy.limits import Rounding
from onnxtrt.accuracy.measure import numeric, scale_of
from onnxtrt.accuracy.noise import BIAS, SPREAD, with_nudges
from onnxtrt.accuracy.probe import Probe
from onnxtrt.errors import ConversionError
from onnxtrt.network import Feed, Network
from onnxtrt.reference import Reference
from onnxtrt.subgraph import ancestors, extract, free_inputs, typed_like, untyped

_RANKS = {"ArgMax", "ArgMin", "TopK"}
_QUANTISERS = {"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
_OUTPUT_SCALES = {  # these round what they compute themselves, so it is their output's scale that is nudged
    **dict.fromkeys(("QLinearAdd", "QLinearConv", "QLinearMatMul", "QLinearMul"), 6),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearLeakyRelu", "QLinearSigmoid"), 3),
    "QLinearConcat": 0,
}
_CHOICES = {"NonMaxSuppression", "MaxPool", "Hardmax"}
_STEPS = {"Floor", "Ceil", "Round", "Sign", "Mod", "ThresholdedRelu", "Shrink"} | _QUANTISERS
_COMPARISONS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_RELABELLING = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}

_MARGIN = 2
_LEAST_REACH = 1e-5  # of a computed tensor's scale
_DIVISION = 2.0**-22  # a quantiser may divide by its scale or multiply by the reciprocal
_NUDGES = [(1, 0), (-1, 0), (0, 1), (0, 1), (1 / 8, 0), (-1 / 8, 0), (0, 1 / 4), (0, 1 / 4), (0, 1), (0, 1)]
_FURTHEST_SWAP = 32


@dataclasses.dataclass(frozen=True)
class Reach:
    """How near counts as near: what `rounding` moves a tensor by, kept between two shares of its scale.

    A value that no arithmetic has touched is exact. It is on an edge only with `exact_too`, and only if right on it.
    """

    rounding: Rounding
    least: float
    most: float
    exact_too: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Alternative:
    """`between` says that values between this and the reference's are as good, as they are for steps."""

    results: Feed
    between: bool
    reason: str


def alternatives(probe: Probe, feed: Feed, reach: Reach, other: Feed) -> Iterator[Alternative]:
    """For the outputs in `other`, which are the results in question. Lazy, since each costs a run."""
    network, data = probe.network, data_tensors(probe.network)
    upstream = {name for node in ancestors(network, other) for name in node.output}
    edges = [
        (position, place)
        for position, node in enumerate(network.nodes)
        for place in _edge_inputs(node)
        if node.input[place] in data and not upstream.isdisjoint(node.output)
    ]
    edges = [(at, place) for at, place in edges if probe.types.get(network.nodes[at].input[place]) in FLOAT_TYPES]
    scales = [
        (position, _OUTPUT_SCALES[node.op_type])
        for position, node in enumerate(network.nodes)
        if reach.exact_too and node.op_type in _OUTPUT_SCALES and not upstream.isdisjoint(node.output)
    ]
    if not (edges := edges + scales):
        return
    with contextlib.suppress(ConversionError):  # an alternative that does not run excuses nothing
        values = probe.values(feed, list(dict.fromkeys(network.nodes[at].input[place] for at, place in edges)))
        moved = probe.movement(feed, reach.rounding, values)
        nudges, whole = {}, _made_whole(network, values)
        for position, place in edges:
            node = network.nodes[position]
            name = node.input[place]
            near = _near(node, values[name], moved[name], reach)
            if node.op_type in _RANKS and near is not None:
                yield from _swaps(probe, feed, node, numeric(values[name]), near, other)
            elif near and (name not in whole or node.op_type in _CHOICES | _QUANTISERS):
                nudges[position, place] = near
        if nudges:
            yield from _nudged(probe, feed, nudges, list(other))


def _made_whole(network: Network, values: Feed) -> set[str]:
    """Whole numbers that an earlier step made. They lie right on a later step's edge, but no rounding moves them."""
    makers = {"Floor", "Ceil", "Round", "Sign"} | _COMPARISONS
    stepped = tainted(network, (node.output[0] for node in network.nodes if node.op_type in makers))
    return {name for name in stepped.intersection(values) if (values[name] == np.floor(values[name])).all()}


def _edge_inputs(node: onnx.NodeProto) -> Sequence[int]:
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


def _near(node: onnx.NodeProto, value: np.ndarray, moved: np.ndarray, reach: Reach) -> float | None:
    top = scale_of(value).top
    if node.op_type in _OUTPUT_SCALES:
        return _LEAST_REACH * top
    furthest = float(moved[np.abs(numeric(value)) <= top].max(initial=0))
    if furthest or reach.least:
        return min(max(_MARGIN * furthest, max(reach.least, _LEAST_REACH) * top), reach.most * top)
    if reach.exact_too and node.op_type in _RANKS | _QUANTISERS:
        return _DIVISION * top if node.op_type in _QUANTISERS else 0.0
    return None


def _nudged(
    probe: Probe, feed: Feed, nudges: dict[tuple[int, int], float], outputs: list[str]
) -> Iterator[Alternative]:
    operators = sorted({probe.network.nodes[position].op_type for position, _ in nudges})
    reason = f"values that sit within rounding of an edge of {' or '.join(operators)} fell on its other side"
    reference = Reference(with_nudges(probe.network, probe.types, nudges), probe.calls, outputs)
    for bias, spread in _NUDGES:
        with contextlib.suppress(ConversionError):
            results = reference.run(feed | {BIAS: np.array(bias, np.float32), SPREAD: np.array(spread, np.float32)})
            yield Alternative(results, _CHOICES.isdisjoint(operators), reason)


def _swaps(
    probe: Probe, feed: Feed, node: onnx.NodeProto, scores: np.ndarray, near: float, other: Feed
) -> Iterator[Alternative]:
    """Run what follows a ranking again, on other indices whose scores are as good to within `near`."""
    network, indices = probe.network, node.output[-1]
    follows = tainted(network, [indices])
    outputs = [name for name in other if name in follows]
    if not outputs:
        return
    nodes = [later for later in ancestors(network, outputs, [indices]) if not follows.isdisjoint(later.output)]
    nodes = [later for later in nodes if indices not in later.output]
    known = probe.values(feed, list(dict.fromkeys([indices, *free_inputs(network, nodes)])))
    inputs = [typed_like(name, value) for name, value in known.items()]
    rest = Reference(extract(network, nodes, inputs, list(map(untyped, outputs))), probe.calls)
    attributes = _attributes(node)
    axis = int(attributes.get("axis", -1 if node.op_type == "TopK" else 0))
    falling = node.op_type == "ArgMax" or (node.op_type == "TopK" and attributes.get("largest", 1))
    chosen = known[indices] if known[indices].ndim == scores.ndim else np.expand_dims(known[indices], axis)
    shown = _shown_indices(probe, indices, other, chosen)
    reason = f"indices of {node.op_type} swapped between scores that are within {near:.2g} of each other"
    keys, chosen = np.moveaxis(-scores if falling else scores, axis, -1), np.moveaxis(chosen, axis, -1)
    if shown is None:
        choices = _shifted(keys, chosen, near)
    else:
        choices = _proven(keys, chosen, np.moveaxis(shown, axis, -1), near, attributes.get("sorted", 1) == 1)
    for choice in choices:
        swapped = np.array(np.moveaxis(choice, -1, axis).reshape(known[indices].shape), known[indices].dtype, order="C")
        yield Alternative(rest.run(known | {indices: swapped}), False, reason)


def _shown_indices(probe: Probe, indices: str, other: Feed, chosen: np.ndarray) -> np.ndarray | None:
    """The indices that the other side picked, if an output shows them."""
    same = {indices}
    for node in probe.network.nodes:
        if node.op_type in _RELABELLING and node.input[0] in same:
            same.add(node.output[0])
    arrays = (value for name, value in other.items() if name in same and isinstance(value, np.ndarray))
    return next((array.astype(np.int64).reshape(chosen.shape) for array in arrays if array.size == chosen.size), None)


def _proven(
    keys: np.ndarray, chosen: np.ndarray, shown: np.ndarray, near: float, ordered: bool
) -> Iterator[np.ndarray]:
    """`shown`, in the rows where it repeats no index and has the right score, to within `near`, in each place."""
    inside = shown.clip(0, keys.shape[-1] - 1)
    ours, theirs = np.take_along_axis(keys, inside, -1), np.take_along_axis(keys, chosen, -1)
    tied = _tied(ours, theirs, near) if ordered else _tied(np.sort(ours), np.sort(theirs), near)
    valid = (tied & (inside == shown)).all(-1) & (np.diff(np.sort(shown)) != 0).all(-1)
    yield np.where(valid[..., None], shown, chosen)


def _shifted(keys: np.ndarray, chosen: np.ndarray, near: float) -> Iterator[np.ndarray]:
    """Each place given to the index that ranks 0, 1, 2, ... places later or earlier, wherever that is a near tie."""
    order, theirs = np.argsort(keys, kind="stable"), np.take_along_axis(keys, chosen, -1)
    places = np.arange(chosen.shape[-1])
    for distance in range(min(_FURTHEST_SWAP + 1, keys.shape[-1])):
        found = False
        for shift in {distance, -distance}:
            rivals = order[..., (places + shift).clip(0, keys.shape[-1] - 1)]
            tied = _tied(np.take_along_axis(keys, rivals, -1), theirs, near) & (rivals != chosen)
            if tied.any():
                found = True
                yield np.where(tied, rivals, chosen)
        if distance and not found:
            return


def _tied(a: np.ndarray, b: np.ndarray, near: float) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return (a == b) | (np.abs(a - b) <= near)
