"""TorchScript as ordinary modules whose methods are interpreted in Python.

State, branches and dynamic sizes are then found in the same way as for any other module.
"""

from __future__ import annotations

import dataclasses
import inspect
import re
import types
from collections.abc import Sequence
from typing import Any

import torch

from onnxtrt.capture.eager import slots
from onnxtrt.capture.formats import script_ops
from onnxtrt.capture.formats.script_ops import Number, Operator
from onnxtrt.capture.source import LIBRARIES, made_from

Source = tuple[str, int, str]

_NATIVE: Any = torch._C  # whose stubs lack much of TorchScript
_CALL = "onnxtrt::call"
_TRACED = re.compile(r"^(.+?)\((\d+)\): \S+$", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class _Block:
    inputs: list[int]
    steps: list[_Step]
    outputs: list[int]


@dataclasses.dataclass(frozen=True)
class _Step:
    """One node. `detail` is a constant's value, an attribute's or a method's name, or the class of a tuple."""

    kind: str
    inputs: list[int]
    outputs: list[int]
    blocks: list[_Block]
    detail: Any
    operator: Operator | None
    source: Source | None


@dataclasses.dataclass(frozen=True, slots=True)
class _Methods:
    """Shared by copies, and without a `__dict__` so that it is not searched for state."""

    blocks: dict[str, _Block]

    def __deepcopy__(self, memo: Any) -> _Methods:
        return self


class ScriptedModule(torch.nn.Module):
    """Shares its tensors with the script module that it is made from."""

    def __init__(self, script: Any) -> None:
        super().__init__()
        compiled = getattr(script, "_c", script)
        weights, buffers = (dict(table(compiled).items()) for table in (_NATIVE.ParameterDict, _NATIVE.BufferDict))
        self.training = False
        for name, value in _NATIVE._jit_debug_module_iterators(compiled)["named_attributes"]:
            if isinstance(value, torch._C.ScriptModule):
                self._modules[name] = ScriptedModule(value)
            elif isinstance(value, torch.Tensor) and name in weights:
                self._parameters[name] = torch.nn.Parameter(value.detach(), requires_grad=False)
            else:
                (self._buffers if name in buffers else vars(self))[name] = value
        self.script_constants: list[torch.Tensor] = []
        methods = {name: compiled._get_method(name) for name in compiled._method_names()}
        classes = {str(item._type()) for item in _family(compiled)}
        graphs = {name: _flat(method.graph, classes) for name, method in methods.items()}
        self.script_methods = _Methods({name: self._compile(graph) for name, graph in graphs.items()})
        if "forward" in methods:
            self.call_signature = _signature(methods["forward"].schema)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        bound = self.call_signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return self.run_method("forward", bound.args)

    def run_method(self, name: str, args: Sequence[Any]) -> Any:
        return script_ops.plain(self._run(self.script_methods.blocks[name], [self, *args], {})[0])

    def _compile(self, block: Any) -> _Block:
        steps = [
            _Step(
                node.kind(),
                _numbers(node.inputs()),
                _numbers(node.outputs()),
                [self._compile(inner) for inner in node.blocks()],
                self._detail(node),
                script_ops.operator_for(node),
                None if node.kind() in ("prim::Constant", "prim::GetAttr") else _source(node.sourceRange()),
            )
            for node in block.nodes()
        ]
        return _Block(_numbers(block.inputs()), steps, _numbers(block.outputs()))

    def _detail(self, node: Any) -> Any:
        if node.kind() == "prim::TupleConstruct":
            return script_ops.tuple_class(node)
        if node.kind() == "prim::isinstance":
            return node.tys("types")
        if node.kind() != "prim::Constant":
            return node.s("name") if node.hasAttribute("name") else None
        value = None if node.output().type().kind() == "FunctionType" else node.output().toIValue()
        if not isinstance(value, torch.Tensor):
            return value
        if value.dim() == 0 and value.dtype in (torch.int64, torch.float64):
            return Number(value.item())
        # Held by the module, so that it is copied and moved like any attribute.
        self.script_constants.append(value.detach())
        return _Held(len(self.script_constants) - 1)

    def _run(self, block: _Block, inputs: Sequence[Any], values: dict[int, Any]) -> list[Any]:
        values.update(zip(block.inputs, inputs, strict=True))
        for script_step in block.steps:
            source = script_step.source
            text = f'  File "{source[0]}", line {source[1]}, in forward\n    {source[2]}\n' if source else ""
            with made_from(text):
                results = self._step(script_step, [values[number] for number in script_step.inputs], values)
            values.update(zip(script_step.outputs, results, strict=False))
        return [values[number] for number in block.outputs]

    def _step(self, step: _Step, args: list[Any], values: dict[int, Any]) -> Sequence[Any]:
        if step.operator is not None:
            result = step.operator(args)
            return result if len(step.outputs) > 1 else [result]
        if step.kind == "prim::Constant":
            value = step.detail
            return [self.script_constants[value.index] if isinstance(value, _Held) else script_ops.fresh(value)]
        if step.kind == "prim::If":
            return self._run(step.blocks[0 if args[0] else 1], [], values)
        if step.kind == "prim::Loop":
            limit, going, *carried = args
            turn = 0
            while turn < limit and going:
                going, *carried = self._run(step.blocks[0], [turn, *carried], values)
                turn += 1
            return carried
        return _structural(step, [script_ops.plain(item) for item in args])


@dataclasses.dataclass(frozen=True)
class _Held:
    index: int


def _structural(step: _Step, args: list[Any]) -> Sequence[Any]:
    match step.kind.partition("::")[2]:
        case "call":
            return [args[0](*args[1:]) if step.detail == "forward" else args[0].run_method(step.detail, args[1:])]
        case "GetAttr":
            return [getattr(args[0], step.detail)]
        case "SetAttr":
            slots.write(args[0], (step.detail,), args[1])
            return []
        case "TupleConstruct":
            return [tuple.__new__(step.detail, args)]
        case "ListConstruct":
            return [args]
        case "DictConstruct":
            return [dict(zip(args[::2], args[1::2], strict=True))]
        case "TupleUnpack" | "ListUnpack":
            if len(args[0]) != len(step.outputs):
                raise ValueError(f"expected {len(step.outputs)} values to unpack, found {len(args[0])}")
            return args[0]
        case "CreateObject":
            return [types.SimpleNamespace()]
        case "isinstance":
            return [script_ops.is_instance(args[0], step.detail)]
        case "ModuleContainerIndex":
            return [args[0]._modules[args[1]] if isinstance(args[1], str) else [*args[0].children()][args[1]]]
        case "CallMethod":
            return [getattr(args[0], step.detail)(*args[1:])]
    raise NotImplementedError(f"TorchScript's {step.kind} is not supported")


def _flat(graph: Any, modules: set[str]) -> Any:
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
    torch._C._jit_pass_inline(graph)
    return graph


def _family(compiled: Any) -> list[Any]:
    return [compiled, *(item for _, child in torch._C.ModuleDict(compiled).items() for item in _family(child))]


def _numbers(values: Any) -> list[int]:
    return [value.unique() for value in values]


def _source(text: str) -> Source | None:
    """The file, line and code in a node's `sourceRange()`, which has one form if scripted and another if traced."""
    if "<--- HERE" in text:
        files = re.findall(r'File "(.+?)", line (\d+)', text)
        code = re.findall(r"(.*)\n.*<--- HERE", text)
        return (files[-1][0], int(files[-1][1]), code[-1].strip()) if files and code else None
    frames = [(file, int(line), "") for file, line in _TRACED.findall(text)]
    return next((frame for frame in frames if not frame[0].startswith(LIBRARIES)), frames[0] if frames else None)


def _signature(schema: Any) -> inspect.Signature:
    parameters = []
    for argument in schema.arguments[1:]:
        name = re.sub(r"\W", "_", argument.name)
        default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
        parameters.append(inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default))
    return inspect.Signature(parameters)
