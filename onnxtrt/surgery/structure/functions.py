"""Replacing a node by a function's body: one that the model defines, or the operator's own in the standard."""

from __future__ import annotations

from collections.abc import Mapping, MutableSequence, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, helper

from onnxtrt.core.network import Origin, all_nodes
from onnxtrt.errors import InputError
from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Graph, Node, Tensor, Variable, walk
from onnxtrt.ir.passes import Context, Kind, Replacement, graph_pass, rewrite
from onnxtrt.ir.serde import domain_of, node_proto, read_fragment, value_info
from onnxtrt.ir.shapes import infer, schema_of
from onnxtrt.surgery.structure.opset import adapt, upgrade

DEEPEST_CALL = 100
MOST_INLINED_NODES = 1_000_000

_NO_BETTER_INLINED = ("Bernoulli", "CastLike", "Range")

Key = tuple[str, str, str]


@graph_pass(kind=Kind.ALWAYS)
def inline_local_functions(context: Context) -> int:
    """Replaces each call of a function that the model defines by the function's body."""
    graph = context.graph
    functions = {(domain_of(f.domain), f.name, f.overload): f for f in graph.header.functions}
    if not functions:
        return 0
    sizes: dict[Key, int] = {}
    if sum(_size(key, functions, sizes) for key in map(_key, context.find()) if key in functions) > MOST_INLINED_NODES:
        raise InputError(f"the model's functions expand to more than {MOST_INLINED_NODES} nodes. Split the model.")
    made: dict[int, list[Node]] = {}

    def rule(node: Node, op: Emitter) -> Replacement:
        function = functions[_key(node)]
        results = _instantiate(function, node, op)
        made.setdefault(_opset(function, graph), []).extend(walk(Graph(op.nodes)))
        return results

    def is_call(node: Node) -> bool:
        return _key(node) in functions and node.operator not in context.claimed and schema_of(node, graph) is None

    total = 0
    while count := context.apply_rule(rule, is_call):
        total += count
    for opset, nodes in made.items():
        upgrade(context, nodes, opset)
    if not any(_key(node) in functions for node in context.find()):
        graph.header.ClearField("functions")
    return total


@rewrite(kind=Kind.WHEN_REJECTED, accuracy="rounding")
def inline_operator_body(node: Node, op: Emitter) -> Replacement:
    """Replaces an operator by the function body that the standard defines it with."""
    definition: Any = schema_of(node, op.context.graph)  # onnx's type stubs lack what concerns functions
    if definition is None or node.op in _NO_BETTER_INLINED:
        return None
    return function_body(node, op) if definition.has_function or definition.has_context_dependent_function else None


def function_body(node: Node, op: Emitter) -> Replacement:
    """For any rule: emit the standard's definition of the node and return its outputs, or decline."""
    graph = op.context.graph
    function = _standard_function(node, op)
    start = len(op.nodes)
    results = _instantiate(function, node, op)
    body = Graph(op.nodes[start:], [], [tensor for tensor in results if tensor is not None])
    adapt(op.context, body, _opset(function, graph))
    op.nodes[start:] = body.nodes
    for new in walk(body):
        infer(new, graph)
    return results


def _standard_function(node: Node, op: Emitter) -> FunctionProto:
    graph = op.context.graph
    definition: Any = schema_of(node, graph)
    if definition is None:
        raise Decline(f"{node.operator} is not an operator of opset {graph.opset}")
    opset = graph.opsets[node.domain] if node.domain else graph.opset
    dependent = definition.has_context_dependent_function
    versions = definition.context_dependent_function_opset_versions if dependent else definition.function_opset_versions
    version = max((version for version in versions if version <= opset), default=0)
    data = b""
    if version and dependent:
        types = [value_info(tensor).type for tensor in node.inputs]
        if any(tensor.name and not kind.WhichOneof("value") for tensor, kind in zip(node.inputs, types, strict=True)):
            raise Decline("the types of its inputs are not known")
        data = definition.get_context_dependent_function_with_opset_version(
            version, node_proto(node).SerializeToString(), [kind.SerializeToString() for kind in types]
        )
    elif version:
        data = definition.get_function_with_opset_version(version)
    if not (function := FunctionProto.FromString(data)).node:
        raise Decline(f"the standard has no function body for this form of {node.op}")
    function.attribute_proto.extend(a.default_value for a in definition.attributes.values() if a.default_value.name)
    return function


def _instantiate(function: FunctionProto, node: Node, op: Emitter) -> list[Tensor | None]:
    graph = op.context.graph
    wanted = [name for index, name in enumerate(function.output) if node.output(index)]
    proto = helper.make_graph(function.node, function.name, [], [onnx.ValueInfoProto(name=name) for name in wanted])
    _bind(proto.node, {entry.name: entry for entry in (*function.attribute_proto, *node_proto(node).attribute)})
    given = {name: node.input(index) or Variable.empty() for index, name in enumerate(function.input)}
    fragment = read_fragment(proto, given, graph, node.name.split("~")[0])
    for new in walk(fragment):
        new.origin = Origin(node.origin.module or new.origin.module, node.origin.source or new.origin.source)
        while new.inputs and not new.inputs[-1].name and not new.bodies:
            new.inputs.pop()
    for entry in function.opset_import:
        graph.opsets.setdefault(domain_of(entry.domain), entry.version)
    op.nodes += fragment.nodes
    outputs = iter(fragment.outputs)
    return [next(outputs) if node.output(index) else None for index in range(len(function.output))]


def _bind(nodes: Sequence[onnx.NodeProto], values: Mapping[str, AttributeProto]) -> None:
    """Put the caller's attributes in place of references to them."""
    for node in list(all_nodes(nodes)):
        attributes: MutableSequence[AttributeProto] = node.attribute
        for index, attribute in reversed(list(enumerate(attributes))):
            if attribute.ref_attr_name in values:
                name = attribute.name
                attribute.CopyFrom(values[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del attributes[index]


def _key(node: Node) -> Key:
    return node.domain, node.op, node.overload


def _opset(function: FunctionProto, graph: Graph) -> int:
    return next((entry.version for entry in function.opset_import if not domain_of(entry.domain)), graph.opset)


def _size(key: Key, functions: Mapping[Key, FunctionProto], sizes: dict[Key, int], depth: int = 0) -> int:
    """How many nodes a call becomes."""
    if depth > DEEPEST_CALL:
        raise InputError(
            f"the function '{key[1]}' calls itself, or calls are nested more than {DEEPEST_CALL} deep. "
            "Export the model without functions."
        )
    if key not in sizes:
        inner = ((domain_of(node.domain), node.op_type, node.overload) for node in all_nodes(functions[key].node))
        sizes[key] = 1 + sum(_size(other, functions, sizes, depth + 1) if other in functions else 1 for other in inner)
    return sizes[key]
