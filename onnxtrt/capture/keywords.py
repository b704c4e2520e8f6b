"""Finding the keywords that callers pass out of habit, and that change nothing."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from onnxtrt.capture.arguments import signature_of
from onnxtrt.capture.eager.sandbox import Sandbox
from onnxtrt.capture.graph import Captured
from onnxtrt.runtime.calling.layout import Constant, Leaf, Tensors

_LEFT_OUT = object()
# What libraries of models pass to ask for the usual result.
_USUAL = {"return_dict": True, "output_attentions": False, "output_hidden_states": False}


def with_inert_keywords(graph: Captured, start: Sandbox, sample: Tensors) -> Captured:
    """The graph also takes those keywords with each value that gives the very same result on the sample.

    An optional tensor that it never reads may be left out in the same way.
    """
    parameters, declared = graph.convention.parameters, signature_of(start.model).parameters
    takes_any = any(item.kind is item.VAR_KEYWORD for item in declared.values())
    given = {name: layout for name, layout in parameters.arguments.items() if name in _USUAL}
    names = [
        name
        for name in _USUAL
        if (takes_any or name in declared)
        and name not in parameters.positional[: parameters.by_position]
        and (name not in given or given[name] in [Constant(True), Constant(False), Constant(None)])
    ]
    placeholders = [x for x in graph.program.graph.nodes if x.name in graph.program.graph_signature.user_inputs]
    unused = [
        name
        for name, node in zip(graph.input_names, placeholders, strict=True)
        if not node.users
        and parameters.arguments.get(name) == Leaf(name)
        and name in declared
        and declared[name].default is None
        and name not in parameters.positional[: parameters.by_position]
    ]
    if not names and not unused:
        return graph
    probe = start.fork()
    probe.use_gpu(sample)

    def changes_nothing(values: Mapping[str, Any]) -> bool:
        kept = {name: layout for name, layout in parameters.arguments.items() if name not in values}
        arguments = kept | {name: Constant(value) for name, value in values.items() if value is not _LEFT_OUT}
        if arguments == parameters.arguments:
            return True
        sandbox = probe if graph.first.is_pure else start.fork()
        if (run := sandbox.attempt(dataclasses.replace(parameters, arguments=arguments), sample)) is None:
            return False
        first = dataclasses.replace(graph.first, arguments={name: graph.first.arguments[name] for name in kept})
        return dataclasses.replace(run, arguments={name: run.arguments[name] for name in kept}).agrees_with(first)

    inert: dict[str, list[Any]] = {name: [] for name in names}
    for values in (dict.fromkeys(names, _LEFT_OUT), {name: _USUAL[name] for name in names}, dict.fromkeys(names)):
        all_at_once = changes_nothing(values)
        for name, value in values.items():
            inert[name] += [value] if all_at_once or changes_nothing({name: value}) else []
    found = {name: tuple(values[1:]) for name, values in inert.items() if values[:1] == [_LEFT_OUT]}
    kept = {name: sample[name] for name in unused if name not in parameters.kept and changes_nothing({name: _LEFT_OUT})}
    optional = parameters.optional | (given.keys() & found) | kept.keys()
    parameters = dataclasses.replace(parameters, inert=found, optional=optional, kept=parameters.kept | kept)
    return dataclasses.replace(graph, convention=dataclasses.replace(graph.convention, parameters=parameters))
