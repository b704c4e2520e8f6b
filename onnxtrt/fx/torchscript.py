"""Reading TorchScript. A loaded module's public API hides its attributes, and its graphs can be read only in C++."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch

from onnxtrt.fx.origin import LIBRARIES

SourceLine = tuple[str, int, str]

_NATIVE: Any = torch._C  # whose stubs lack much of TorchScript
_CALL = "onnxtrt::call"
_TRACED = re.compile(r"^(.+?)\((\d+)\): \S+$", re.MULTILINE)


def attributes(script: Any) -> Iterator[tuple[str, str, Any]]:
    """The kind, name and value of each: "module", "parameter", "buffer" or "other"."""
    compiled = getattr(script, "_c", script)
    weights, buffers = (dict(table(compiled).items()) for table in (_NATIVE.ParameterDict, _NATIVE.BufferDict))
    for name, value in _NATIVE._jit_debug_module_iterators(compiled)["named_attributes"]:
        if isinstance(value, _NATIVE.ScriptModule):
            yield "module", name, value
        elif isinstance(value, torch.Tensor) and name in weights:
            yield "parameter", name, value
        else:
            yield "buffer" if name in buffers else "other", name, value


def methods(script: Any) -> dict[str, tuple[Any, Any]]:
    """The graph and the schema of each. In the graphs, a call of a submodule is an "onnxtrt::call" node."""
    compiled = getattr(script, "_c", script)
    classes = {str(item._type()) for item in _family(compiled)}
    found = {name: compiled._get_method(name) for name in compiled._method_names()}
    return {name: (_inlined(method.graph, classes), method.schema) for name, method in found.items()}


def overload_name(schema: str) -> str:
    """A node gives its operator's schema only as text."""
    return _NATIVE.parse_schema(schema).overload_name or "default"


def source_line(text: str) -> SourceLine | None:
    """The file, line and code in a node's `sourceRange()`, which has one form if scripted and another if traced."""
    if "<--- HERE" in text:
        files = re.findall(r'File "(.+?)", line (\d+)', text)
        code = re.findall(r"(.*)\n.*<--- HERE", text)
        return (files[-1][0], int(files[-1][1]), code[-1].strip()) if files and code else None
    frames = [(file, int(line), "") for file, line in _TRACED.findall(text)]
    return next((frame for frame in frames if not frame[0].startswith(LIBRARIES)), frames[0] if frames else None)


def _inlined(graph: Any, modules: set[str]) -> Any:
    """A copy with functions inlined, but with calls of submodules kept, under a name that the inliner does not know."""
    graph = graph.copy()
    for node in graph.findAllNodes("prim::CallMethod"):
        owner = next(node.inputs()).type()
        if owner.kind() == "InterfaceType" or str(owner) in modules:
            call = graph.create(_CALL, list(node.inputs())).s_("name", node.s("name"))
            call.insertBefore(node).copyMetadata(node)
            call.output().setType(node.output().type())
            node.output().replaceAllUsesWith(call.output())
            node.destroy()
    _NATIVE._jit_pass_inline(graph)
    return graph


def _family(compiled: Any) -> list[Any]:
    return [compiled, *(item for _, child in _NATIVE.ModuleDict(compiled).items() for item in _family(child))]
