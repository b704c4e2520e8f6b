"""Changing which tensors a graph returns, and the types in which it takes and returns them.

This comes before all else, so the changed graph is the original that every check compares with.
"""

from __future__ import annotations

import difflib
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from onnxtrt.core.dtypes import is_float
from onnxtrt.core.network import Network, all_graphs, all_nodes, declared_types, reads
from onnxtrt.core.options import Boundary
from onnxtrt.core.program import Trial
from onnxtrt.core.subgraph import ancestors, extract, untyped
from onnxtrt.core.wildcards import matches
from onnxtrt.errors import InputError
from onnxtrt.onnx_source.structure import unused


def with_boundary(network: Network, boundary: Boundary) -> Network:
    if boundary.outputs:
        network = _cut_at(network, boundary.outputs)
    if any((*boundary.input_types, *boundary.output_types)):
        network = network.copy()
        _retype(network, "input", network.inputs, boundary.input_types)
        _retype(network, "output", network.model.graph.output, boundary.output_types)
    return network


def overflow_notes(original: Network, changed: Network, trials: Sequence[Trial]) -> list[str]:
    """The checks cannot find that a narrower type overflows, since their reference has that type too."""
    before = declared_types(original.model.graph)
    outputs = [(value.name, value.type.tensor_type.elem_type) for value in changed.model.graph.output]
    narrowed = [name for name, number in outputs if number == onnx.TensorProto.FLOAT16 != before.get(name)]
    results = [trial.computed.results for trial in trials if trial.computed and changed is not original]
    return [
        f"The output '{name}' has infinite values in fp16, whose largest number is 65504. Leave it in fp32."
        for name in narrowed
        if any(np.isinf(each[name]).any() for each in results)
    ]


def _cut_at(network: Network, wanted: Sequence[str]) -> Network:
    """Inputs and nodes that the wanted tensors do not depend on are dropped."""
    names = list(dict.fromkeys(name for pattern in wanted for name in _tensors_named(network, pattern)))
    nodes, graph = ancestors(network, names), onnx.shape_inference.infer_shapes(network.model).graph
    declared = {value.name: value for value in (*graph.value_info, *graph.output)}
    needed = {name for node in nodes for name in reads(node)}.union(names)
    inputs = [value for value in network.inputs if value.name in needed]
    return extract(network, nodes, inputs, [declared.get(name, untyped(name)) for name in names])


def _tensors_named(network: Network, pattern: str) -> list[str]:
    """Outputs come first, then inner tensors, then the results of nodes of that name."""
    made = [name for node in network.nodes for name in node.output if name]
    found = (
        [name for name in network.output_names if matches(pattern, name)]
        or [name for name in made if matches(pattern, name)]
        or [name for node in network.nodes if matches(pattern, node.name) for name in node.output if name]
    )
    if not found:
        near = difflib.get_close_matches(pattern, made)
        hint = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
        raise InputError(
            f"--outputs names '{pattern}', but no node makes a tensor of that name.{hint} "
            f"The model's own outputs are: {', '.join(map(repr, network.output_names))}."
        )
    return found


def _retype(network: Network, side: str, values: Sequence[onnx.ValueInfoProto], types: Sequence[str | None]) -> None:
    """One type for several tensors is for those of its kind alone, so that fp16 leaves token ids as they are."""
    flag, is_for_all = f"--{side}IOFormats", len(types) == 1 < len(values)
    if types and not is_for_all and len(types) != len(values):
        names = ", ".join(repr(value.name) for value in values)
        raise InputError(f"{flag} has {len(types)} formats. Give one for all, or one for each of {names}.")
    for value, name in zip(values, [*types] * len(values) if is_for_all else types, strict=False):
        if name is None:
            continue
        if not (own := value.type.tensor_type.elem_type):
            raise InputError(f"{flag} cannot change '{value.name}', whose type is not known. Leave the flag out.")
        old, new = helper.tensor_dtype_to_np_dtype(own), np.dtype(name)
        if (is_float(old) and is_float(new)) or (old.kind == "i" and name in ("int32", "int64")):
            if new != old:
                _cast_at_edge(network.model.graph, side, value, helper.np_dtype_to_tensor_dtype(new))
        elif new != old and not (is_for_all and (is_float(new) or name in ("int32", "int64"))):
            raise InputError(
                f"{flag} asks for {name}, but '{value.name}' is {old.name}, and a cast would change its values. "
                "Put the conversion, with its scale, into the model."
            )


def _cast_at_edge(graph: onnx.GraphProto, side: str, value: onnx.ValueInfoProto, new: int) -> None:
    """The outer tensor keeps its name, and the nodes get a new one."""
    if sum(other.name == value.name for other in (*graph.input, *graph.output)) > 1:
        raise InputError(f"'{value.name}' is both an input and an output. Leave --{side}IOFormats out.")
    nodes = list(all_nodes(graph.node))
    taken = {name for node in nodes for name in (node.name, *node.input, *node.output)}
    inner = unused(f"{value.name}_uncast", taken)
    for names in (names for node in nodes for names in (node.input, node.output)):
        names[:] = [inner if name == value.name else name for name in names]
    bodies = all_graphs(graph)[1:]
    stored = (*graph.initializer, *graph.value_info)
    for other in (*stored, *(other for body in bodies for other in (*body.input, *body.output, *body.initializer))):
        other.name = inner if other.name == value.name else other.name
    name = unused(f"{value.name}_cast", taken)
    if side == "input":
        graph.node.insert(0, helper.make_node("Cast", [value.name], [inner], name, to=value.type.tensor_type.elem_type))
    else:
        graph.node.append(helper.make_node("Cast", [inner], [value.name], name, to=new))
    value.type.tensor_type.elem_type = new
