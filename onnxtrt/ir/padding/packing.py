"""Finding the layers that can skip the padding of a batch of texts, by working on rows that each hold several texts.

If padding a row's tokens is exact whatever the other inputs hold there, and rows do not mix, then each row's results
depend only on its tokens up to the last visible one. Layers that treat every token alike do not care where a token
lies, and attention does not either, once the other texts in its row are hidden in the way that padding is.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from onnxtrt.core.lookups import OUTSIDE
from onnxtrt.ir.analysis.polynomial import symbols_in
from onnxtrt.ir.analysis.positions import RESHAPES
from onnxtrt.ir.graph import Node, Tensor, constant, producer, reads
from onnxtrt.ir.padding import RULES, Verdict
from onnxtrt.ir.padding.arithmetic import before_casts
from onnxtrt.ir.padding.contents import PADDED
from onnxtrt.ir.padding.flow import Analysed, Flow
from onnxtrt.ir.padding.intervals import LARGE, Interval

PRODUCTS = ("Einsum", "Gemm", "MatMul")
_HIDDEN, _MODERATE = -1e4, 1e3
_LEAST_FRACTION = 0.5  # of the weights of all products, for packing to be worth its cost


@dataclasses.dataclass(frozen=True)
class Body:
    """The `nodes` that can work on packed rows. `mask` is the input whose trailing fill values mark the padding.

    `rows` and `tokens` have followed the two dimensions. `hiding` has, for each node that applies a mask to attention
    scores, the place of the mask among its inputs and the value that hides a key.
    """

    mask: str
    rows: Flow
    tokens: Flow
    nodes: list[Node]
    hiding: Mapping[Node, tuple[int, float]]


def find_body(known: Analysed, verdict: Verdict) -> Body | None:
    """`known` must cover texts as short as one token.

    Inputs of floats rule packing out, because a NaN in one text would reach the others in its row.
    """
    graph = known.graph
    batched = [tensor for tensor in graph.inputs if tensor.name in verdict.axes]
    if len(known.sizes) != 2 or len(verdict.exact) != 2 or any(tensor.dtype.kind not in "biu" for tensor in batched):
        return None
    fill = {name: (value, value) for name, value in verdict.fill.items()}
    first = {name: (low, high) for name, (_, low, high) in verdict.first.items()}
    counts = {tensor.name for node in graph.nodes for tensor in node.outputs if OUTSIDE in tensor.name}
    for mask in reversed([tensor for tensor in batched if sorted(map(str, tensor.shape)) == sorted(verdict.exact)]):
        if any((name, axis) != (mask.name, 1) for name, (axis, _, _) in verdict.first.items()):
            continue
        anything = {tensor.name: (0, 1) if tensor.dtype == bool else (-LARGE, LARGE) for tensor in batched}
        rows = Flow(known, mask.shape[0], fill, {}, counts)
        tokens = Flow(known, mask.shape[1], anything | {mask.name: fill[mask.name]}, first, counts)
        if tokens.run(RULES) or rows.run(RULES) or any(_mixes_rows(node, rows) for node in rows.along):
            continue
        if not any(tokens.growing_axes(tensor) for tensor in graph.outputs):
            return _largest_body(mask.name, rows, tokens, counts)
    return None


def _mixes_rows(node: Node, rows: Flow) -> bool:
    """A lookup whose indices count through the rows leaves each where it is."""
    is_lookup = node.op in ("Gather", "GatherND") and bool(rows.growing_axes(node.inputs[1]))
    return node.outputs[0].name in rows.analysed.from_data and not is_lookup


def is_size(tensor: Tensor, known: Analysed) -> bool:
    """Whether a tensor holds nothing but sizes that can be computed from the shapes of the inputs."""
    entries = known.facts.vector(tensor) if tensor.name in known.facts.partial and tensor.dtype != bool else None
    return entries is not None and all(x is not None and symbols_in(x) <= known.sizes.keys() for x in entries)


def _largest_body(mask: str, rows: Flow, tokens: Flow, counts: set[str]) -> Body | None:
    """It begins at the first products with weights, and nothing that has left it comes back."""
    known = rows.analysed
    nodes: list[Node] = []
    hiding: dict[Node, tuple[int, float]] = {}
    inside, after = set[str](), set[str]()
    for node in known.graph.nodes:
        operands = {tensor.name for tensor in reads(node) if not is_size(tensor, known)}
        results = {tensor.name for tensor in node.outputs if tensor.name}
        if operands & after or (operands & inside and not _can_be_packed(node, rows, tokens, inside, hiding)):
            after |= results
        elif operands & inside or (_weight_count(node) and _can_be_packed(node, rows, tokens, inside, hiding)):
            nodes.append(node)
            inside |= results
    members = set(nodes)
    outside = (node for node in known.graph.nodes if node not in members and not is_size(node.outputs[0], known))
    leaving = [tensor for node in outside for tensor in reads(node) if tensor.name in inside]
    if counts & after or any(padding_value(tensor, rows, tokens) is None for tensor in leaving):
        return None
    if not nodes or sum(map(_weight_count, nodes)) < _LEAST_FRACTION * sum(map(_weight_count, known.graph.nodes)):
        return None
    return Body(mask, rows, tokens, nodes, hiding)


def _weight_count(node: Node) -> int:
    if node.operator not in ("Gemm", "MatMul"):
        return 0
    dequantiser = producer(node.inputs[1], "DequantizeLinear")
    weights = constant(dequantiser.inputs[0] if dequantiser else node.inputs[1])
    return 0 if weights is None else weights.size


def _can_be_packed(
    node: Node, rows: Flow, tokens: Flow, inside: set[str], hiding: dict[Node, tuple[int, float]]
) -> bool:
    """Adds to `hiding` for a Softmax that can."""
    results = [tensor for tensor in node.outputs if tensor.name]
    if node in rows.along or not all(len(rows.growing_axes(t)) == 1 and tokens.growing_axes(t) for t in results):
        return False
    entering = (t for t in node.inputs if t.name and t.name not in inside and not is_size(t, rows.analysed))
    if not all(frame(t, node, rows, tokens) for t in entering if rows.growing_axes(t) or tokens.growing_axes(t)):
        return False
    if node not in tokens.along:
        return True
    if node.op == "MatMul":
        return _is_attention(node.inputs[0], inside) and len(tokens.growing_axes(node.inputs[1])) == 1
    last = len(results[0].shape) - 1
    if node.op != "Softmax" or node.attrs.get("axis", -1) not in (-1, last):
        return False
    logits = producer(before_casts(node.inputs[0]), "Add", "Where")
    if logits is None or logits.outputs[0].name not in inside or tokens.growing_axes(results[0]) != [last - 1, last]:
        return False
    if not _is_plain(results[0], rows, tokens) or (found := _mask_of(logits, tokens, inside)) is None:
        return False
    hiding[logits] = found
    return True


def _is_attention(weights: Tensor, inside: set[str]) -> bool:
    """Whether these are the results of a packed Softmax, and so zero for the keys of other texts."""
    while (node := producer(weights, "Cast", "Where", *RESHAPES)) is not None:
        if node.op == "Where" and not _keeps_zeros(node):
            return False
        weights = node.inputs[2 if node.op == "Where" else 0]
    softmax = producer(weights, "Softmax")
    is_over_keys = softmax is not None and softmax.attrs.get("axis", -1) in (-1, len(weights.shape) - 1)
    return is_over_keys and weights.name in inside


def _keeps_zeros(where: Node) -> bool:
    """Whether it replaces values by zero, or NaN by NaN, as `avoid_flash_kernel` does."""
    condition, replacement, kept = where.inputs
    if (values := constant(replacement)) is None:
        return False
    test = producer(condition, "IsNaN")
    return not values.any() or (test is not None and test.inputs[0] is kept and bool(np.isnan(values).all()))


def _mask_of(logits: Node, tokens: Flow, inside: set[str]) -> tuple[int, float] | None:
    """The operand that hides padded keys all by itself, and the value with which it does."""
    for place, mask in enumerate(logits.inputs[: 1 if logits.op == "Where" else 2]):
        if mask.name in inside or (last := tokens[mask].rank - 1) not in tokens[mask].axes:
            continue
        contents = tokens[mask]
        padded = contents.bounds.take(last, PADDED)
        value = float(padded.low.flat[0])
        if not contents.where_real(padded.equals(value), last):
            continue
        if logits.op == "Where":
            hidden, scores = logits.inputs[1:] if value else logits.inputs[:0:-1]
            level = float(tokens[hidden].bounds.high.max())
        else:
            level, scores = value, logits.inputs[1 - place]
        rest = tokens[scores].apart_from_scores
        if level <= _HIDDEN and rest.low.min() > -_MODERATE and rest.high.max() < _MODERATE:
            return place, value
    return None


def _is_plain(tensor: Tensor, rows: Flow, tokens: Flow) -> bool:
    """Whether each axis is fixed, or is one of the two dimensions and nothing more."""
    return all(isinstance(size, int) or size in (rows.size, tokens.size) for size in rows.dims(tensor))


def frame(tensor: Tensor, reader: Node, rows: Flow, tokens: Flow) -> tuple[int, list[int]] | None:
    """The axes, counted from the end, on which a tensor that enters the body gets packed rows and their tokens.

    Where it lacks one of the two, such as a table of positions does, broadcasting in its reader shows the place.
    """
    result, found = reader.outputs[0], []
    for flow in (rows, tokens):
        axes = [axis - len(tensor.shape) for axis in flow.growing_axes(tensor)]
        if not axes and reader.op in ("Add", "And", "Div", "Max", "Min", "Mul", "Or", "Sub", "Where"):
            axis = flow.growing_axes(result)[0] - len(result.shape)
            is_free = -axis > len(tensor.shape) or tensor.shape[axis] == 1
            axes = [axis] if is_free and flow.dims(result)[axis] == flow.size else []
        found.append(axes)
    fits = len(found[0]) == 1 and len(found[1]) in (1, 2) and _is_plain(tensor, rows, tokens)
    return (found[0][0], found[1]) if fits else None


def padding_value(tensor: Tensor, rows: Flow, tokens: Flow) -> float | None:
    """What a tensor that leaves the body gets at the skipped positions: a value that it could have had there."""
    axes = tokens.growing_axes(tensor)
    if len(axes) != 1 or not _is_plain(tensor, rows, tokens) or tensor.dtype == bool:
        return None
    padded: Interval = tokens[tensor].values.take(axes[0], PADDED)
    low, high = padded.low.max(), padded.high.min()
    return float(np.clip(0, low, high)) if low <= high else None
