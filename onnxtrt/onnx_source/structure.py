"""Checking that a graph is well formed, and putting its nodes in order under names of their own."""

from __future__ import annotations

import graphlib
from collections.abc import Set

import onnx

from onnxtrt.core.network import MAX_NESTING, all_graphs, all_nodes, describe, reads, subgraphs
from onnxtrt.core.ordering import topological_order
from onnxtrt.errors import InputError

MAX_CALL_DEPTH = 64
TOO_DEEP = f"has If, Loop or Scan bodies nested more than {MAX_NESTING} deep. Export it with flatter control flow."
_AGAIN = "Export the model again."


def check_depth(model: onnx.ModelProto) -> None:
    """Refuse what would exhaust the stack. Everything else may then recurse."""
    level = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    for _ in range(MAX_NESTING + 1):
        level = [inner for node in level for body in subgraphs(node) for inner in body.node]
    if level:
        raise InputError(f"the model {TOO_DEEP}")
    _check_calls(model)


def check_names(model: onnx.ModelProto) -> None:
    """A string that is not UTF-8 comes out of a protocol buffer as bytes."""
    nodes, graphs = all_nodes(model.graph.node), all_graphs(model.graph)
    values = [value for graph in graphs for value in (*graph.input, *graph.output, *graph.initializer)]
    names = [text for node in nodes for text in (node.name, node.op_type, node.domain, *node.input, *node.output)]
    for name in (*names, *(value.name for value in values)):
        if not isinstance(name, str):
            raise InputError(f"the model is damaged: the name {name!r} is not UTF-8 text. {_AGAIN}")


def sort_nodes(graph: onnx.GraphProto, outer: Set[str] = frozenset()) -> None:
    """Put producers before consumers, in bodies too, keeping the file's order where it is free."""
    given = {value.name for value in (*graph.input, *graph.initializer)}
    given.update(tensor.values.name for tensor in graph.sparse_initializer)
    made_by: dict[str, int] = {}
    for index, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if name in made_by or name in given:
                raise InputError(f"the graph defines the tensor '{name}' twice. {_AGAIN}")
            made_by[name] = index
    visible = given | made_by.keys() | outer
    for name in (*(name for node in graph.node for name in node.input if name), *(out.name for out in graph.output)):
        if name not in visible:
            raise InputError(f"the graph uses the tensor '{name}', which nothing defines. {_AGAIN}")
    for node in graph.node:
        for body in subgraphs(node):
            sort_nodes(body, visible)
    order = _order(graph, made_by)
    if order != sorted(order):
        nodes = [graph.node[index] for index in order]
        graph.ClearField("node")
        graph.node.extend(nodes)


def name_nodes(graph: onnx.GraphProto) -> None:
    """The first node to have a name keeps it."""
    nodes = list(all_nodes(graph.node))
    written, used = {node.name for node in nodes}, {""}
    for position, node in enumerate(nodes):
        if node.name in used:
            node.name = unused(f"{node.name or node.op_type}_{position}", written)
        used.add(node.name)


def unused(name: str, taken: set[str]) -> str:
    """A name like this one that is not in `taken`, to which it is added."""
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _order(graph: onnx.GraphProto, made_by: dict[str, int]) -> list[int]:
    sources = [{made_by[name] for name in reads(node) if name in made_by} for node in graph.node]
    order = topological_order(sources)
    if stuck := set(range(len(sources))).difference(order):
        index, visited = min(stuck), set()
        while index not in visited:  # walking back from any stuck node ends on the cycle itself
            visited.add(index)
            index = min(sources[index] & stuck)
        raise InputError(f"the graph has a cycle through {describe(graph.node[index])}. {_AGAIN}")
    return order


def _check_calls(model: onnx.ModelProto) -> None:
    bodies = {(function.domain, function.name, function.overload): function.node for function in model.functions}
    callees = {
        key: {(node.domain, node.op_type, node.overload) for node in all_nodes(nodes)} & bodies.keys()
        for key, nodes in bodies.items()
    }
    depths: dict[tuple[str, str, str], int] = {}
    try:
        for key in graphlib.TopologicalSorter(callees).static_order():
            depths[key] = 1 + max((depths[callee] for callee in callees[key]), default=0)
    except graphlib.CycleError as error:
        raise InputError(
            f"the model has a cycle: its function '{error.args[1][0][1]}' calls itself. {_AGAIN}"
        ) from None
    if max(depths.values(), default=0) > MAX_CALL_DEPTH:
        raise InputError(f"the model's functions are nested more than {MAX_CALL_DEPTH} deep. Export it without them.")
