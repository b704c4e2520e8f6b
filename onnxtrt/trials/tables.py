"""Ids from the whole of each table that an input looks up, with the rows that are most likely to overflow."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import onnx

from onnxtrt.core.network import Feed, Network, all_nodes
from onnxtrt.core.program import Part
from onnxtrt.core.subgraph import ancestors, extract, free_inputs, untyped
from onnxtrt.errors import ConversionError
from onnxtrt.reference import open_reference
from onnxtrt.reference.runner import Reference
from onnxtrt.samples import Variation
from onnxtrt.surgery import operate
from onnxtrt.surgery.structure import functions, opset

# What ids may pass through on their way to a table. Running the nodes shows what these really do to them.
_PASSING = {
    *("Abs", "Add", "Cast", "Clip", "Concat", "Expand", "Flatten", "Gather", "Identity", "Max", "Min", "Mod", "Pad"),
    *("Reshape", "Slice", "Split", "Squeeze", "Sub", "Tile", "Transpose", "Unsqueeze", "Where"),
}
# The inputs of an operator that are (ids, their table).
_LOOKUPS = {"Gather": [(1, 0)], "GatherBlockQuantized": [(1, 0)], "EmbedLayerNormalization": [(0, 2), (1, 4)]}
_ENOUGH_IDS = 8
_LARGE_ROWS = 8
_MOST_TRIALS = 4
_ROWS_AT_ONCE = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class _Lookup:
    """The flat input's element `places[k]`, plus `offsets[k]`, is a row of a table with `size` rows."""

    places: np.ndarray
    offsets: np.ndarray
    size: int
    required: list[int]
    desirable: list[int]

    def rows(self, ids: np.ndarray) -> set[int]:
        return set((ids.reshape(-1)[self.places] + self.offsets).tolist())


def across_tables(part: Part) -> Iterator[Variation]:
    """One trial; more only if an input holds too few ids, and none if the trials have reached those rows already."""
    state = {item.input for item in part.state}
    names = [
        spec.name for spec in part.signature.inputs if np.dtype(spec.dtype).kind in "iu" and spec.name not in state
    ]
    network = part.network
    if names and network.model.functions:
        network = operate(network, [opset.raise_opset, functions.inline_local_functions]).network
    pairs = {name: found for name in names if (found := _tables_of(network, name))}
    if not pairs:
        return
    feeds = [trial.feed for trial in part.trials]
    counts = [max(feed[name].size for name in pairs) for feed in feeds]
    base = feeds[counts.index(next((count for count in counts if count >= _ENOUGH_IDS), max(counts)))]
    lookups = {name: _measure(network, part, base, name, found) for name, found in pairs.items()}
    alike = [feed for feed in feeds if all(feed[name].shape == base[name].shape for name in pairs)]
    rng = np.random.default_rng(0)
    for number in range(_MOST_TRIALS):
        spread, few = dict(base), dict(base)
        for name in lookups:
            if (made := _ids(base[name], lookups[name], [feed[name] for feed in alike], rng)) is not None:
                spread[name], few[name] = made
        if all(spread[name] is base[name] for name in lookups):
            return
        alike.append(spread)
        suffix = f" {number + 1}" if number else ""
        yield Variation.of(f"ids across the table{suffix}", [spread, few], f"first, last and largest rows{suffix}")


def _tables_of(network: Network, name: str) -> list[tuple[str, str, int]]:
    """(indices, table, axis) for each lookup that this input reaches, in a table that no input changes."""
    reached, found = {name}, []
    fixed = {tensor.name for tensor in network.model.graph.initializer}
    for node in network.nodes:
        for inner in all_nodes([node]):
            axis = next((attribute.i for attribute in inner.attribute if attribute.name in ("axis", "gather_axis")), 0)
            for ids, table in _LOOKUPS.get(inner.op_type, ()):
                if max(ids, table) < len(inner.input) and inner.input[ids] in reached and inner.input[table] in fixed:
                    found.append((inner.input[ids], inner.input[table], axis))
        if node.op_type in _PASSING and reached.intersection(node.input[: 1 if node.op_type == "Gather" else None]):
            reached.update(node.output)
        elif fixed.issuperset(filter(None, node.input)) and not _has_body(node):
            fixed.update(node.output)
    return list(dict.fromkeys(found))


def _has_body(node: onnx.NodeProto) -> bool:
    return len(list(all_nodes([node]))) > 1


def _measure(
    network: Network, part: Part, base: Feed, name: str, pairs: Sequence[tuple[str, str, int]]
) -> list[_Lookup]:
    """Three runs of the few nodes before each table show which elements of the input reach it, and their offsets."""
    ids = base[name]
    steps = [np.zeros(ids.size, np.int64), np.arange(ids.size), np.arange(ids.size)[::-1]]
    found = []
    for indices, table, axis in pairs:
        try:
            run = _only(network, part, indices).run
            feeds = (base | {name: (1 + step).astype(ids.dtype).reshape(ids.shape)} for step in steps)
            level, rising, falling = (run(feed)[indices].astype(np.int64).reshape(-1) for feed in feeds)
            rows = np.moveaxis(_values(network, part, table), axis, 0)
        except ConversionError:  # the ids go through another table first, whose own trial reaches this one
            continue
        if not level.size == rising.size == falling.size or not rows.size:
            continue
        places = rising - level
        arrives = (places >= 0) & (places < ids.size) & (falling - level == ids.size - 1 - places)
        if arrives.any():
            found.append(_Lookup(places[arrives], level[arrives] - 1, len(rows), *_extreme_rows(rows)))
    return found


def _only(network: Network, part: Part, tensor: str) -> Reference:
    nodes = ancestors(network, [tensor])
    needed = {tensor, *free_inputs(network, nodes)}
    inputs = [value for value in network.inputs if value.name in needed]
    return open_reference(extract(network, nodes, inputs, [untyped(tensor)]), part.calls)


def _values(network: Network, part: Part, table: str) -> np.ndarray:
    stored = next((tensor for tensor in network.model.graph.initializer if tensor.name == table), None)
    return _only(network, part, table).run({})[table] if stored is None else network.constant(stored)


def _extreme_rows(table: np.ndarray) -> tuple[list[int], list[int]]:
    """The rows that must be tried; and those that are tried if there is room: the smallest, and more large ones."""
    measured = []
    for start in range(0, len(table), _ROWS_AT_ONCE):
        rows = table[start : start + _ROWS_AT_ONCE]
        rows = np.abs(rows.reshape(len(rows), -1).astype(np.float32)) if table.dtype != object else np.ones((1, 1))
        measured.append(np.stack([rows.max(1), rows.mean(1)]))
    peaks, means = np.nan_to_num(np.concatenate(measured, 1), nan=0, posinf=0)
    required = [int(peaks.argmax()), len(table) - 1, int(means.argmax()), 0]
    smallest = int(np.where(peaks > 0, peaks, np.inf).argmin())
    return list(dict.fromkeys(required)), [smallest, *np.argsort(-peaks, kind="stable")[1:_LARGE_ROWS].tolist()]


def _ids(
    sample: np.ndarray, lookups: Sequence[_Lookup], tried: Sequence[np.ndarray], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray] | None:
    """Ids spread over the tables, and the sample's; both with the required rows. None if no such row is new."""
    ends = np.full(sample.size, min(np.iinfo(sample.dtype).max + 1, 2**62))
    free = np.zeros(sample.size, bool)
    for lookup in lookups:
        np.minimum.at(ends, lookup.places, lookup.size - lookup.offsets)
        free[lookup.places] = True
    free &= ends > 0
    spread, few = sample.flatten(), sample.flatten()
    count = int(free.sum())
    spread[free] = (rng.permutation(count) + rng.random(count)) / max(count, 1) * ends[free]

    def place(lookup: _Lookup, row: int, *targets: np.ndarray) -> bool:
        ids = row - lookup.offsets
        for slot in np.flatnonzero(free[lookup.places] & (ids >= 0) & (ids < ends[lookup.places]))[:1]:
            for target in targets:
                target[lookup.places[slot]] = ids[slot]
            free[lookup.places[slot]] = False
            return True
        return False

    is_new = False
    for lookup in lookups:
        seen = set().union(*map(lookup.rows, tried))
        for row in lookup.required:
            is_new |= row not in seen and place(lookup, row, spread, few)
    for lookup in lookups:
        for row in lookup.desirable[: int(free.sum()) // 2]:
            if row not in lookup.rows(spread):
                place(lookup, row, spread)
    return (spread.reshape(sample.shape), few.reshape(sample.shape)) if is_new else None
