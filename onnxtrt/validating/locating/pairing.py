"""Finding which tensors of two networks stand for the same thing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

import onnx

from onnxtrt.core.network import Network, reads
from onnxtrt.reference.flow import data_tensors


def pair_tensors(reference: Network, candidate: Network) -> dict[str, str]:
    """{the candidate's name: the reference's} for the outputs and for what is computed from the inputs' values.

    Our own stages keep tensors' names. Unrelated files may not, or may use the same names for other things, so tensors
    are paired by the graph's structure if that pairs more of them.
    """
    theirs, ours = data_tensors(reference), data_tensors(candidate)
    inputs = pair_ends(reference.input_names, candidate.input_names)
    outputs = pair_ends(reference.output_names, candidate.output_names)
    by_name = {name: name for name in ours & theirs}
    keys: dict[Hashable, int] = {}
    named = {key: name for name, key in _keys(reference, theirs, {n: n for n in inputs.values()}, keys).items()}
    by_structure = _from_the_outputs(reference, candidate, outputs, theirs, ours)
    by_structure |= {name: named[key] for name, key in _keys(candidate, ours, inputs, keys).items() if key in named}
    return (by_structure if len(by_structure) > len(by_name) else by_name) | inputs | outputs


def pair_ends(theirs: list[str], ours: list[str]) -> dict[str, str]:
    """{ours: theirs} for inputs or outputs: by name, and those left over by position, if their numbers agree."""
    shared = {name: name for name in ours if name in theirs}
    left = [[name for name in names if name not in shared] for names in (ours, theirs)]
    return shared | (dict(zip(*left, strict=True)) if len(left[0]) == len(left[1]) else {})


def _keys(network: Network, data: set[str], inputs: dict[str, str], table: dict[Hashable, int]) -> dict[str, int]:
    """A number for each tensor, the same wherever the same operators make it from the inputs."""
    keys = {name: table.setdefault(common, len(table)) for name, common in inputs.items()}
    seen = Counter[Hashable]()
    for node in network.nodes:
        recipe = (node.op_type, tuple(keys.get(name) for name in reads(node) if name in data))
        if data.intersection(node.output):
            seen[recipe] += 1
            for place, name in enumerate(node.output):
                keys[name] = table.setdefault((recipe, seen[recipe], place), len(table))
    keys.pop("", None)
    return keys


def _from_the_outputs(
    reference: Network, candidate: Network, outputs: dict[str, str], theirs: set[str], ours: set[str]
) -> dict[str, str]:
    """Walk back through both while the operators agree, which pairs what follows a changed operator."""
    their_makers, our_makers = _makers(reference), _makers(candidate)
    pairs, waiting = dict(outputs), list(outputs.items())
    while waiting:
        our_name, their_name = waiting.pop()
        mine, other = our_makers.get(our_name), their_makers.get(their_name)
        if mine is None or other is None or mine.op_type != other.op_type:
            continue
        sources = [name for name in reads(mine) if name in ours], [name for name in reads(other) if name in theirs]
        if len(sources[0]) == len(sources[1]):
            fresh = [(a, b) for a, b in zip(*sources, strict=True) if a not in pairs]
            pairs.update(fresh)
            waiting += fresh
    return pairs


def _makers(network: Network) -> dict[str, onnx.NodeProto]:
    return {name: node for node in network.nodes for name in node.output}
