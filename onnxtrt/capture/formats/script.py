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
from onnxtrt.capture.source import made_from
from onnxtrt.fx import torchscript
from onnxtrt.fx.torchscript import SourceLine, source_line


@dataclasses.dataclass(frozen=True)
class _Block:
    inputs: list[int]
    steps: list[_ScriptNode]
    outputs: list[int]


@dataclasses.dataclass(frozen=True)
class _ScriptNode:
    """One node. `detail` is a constant's value, an attribute's or a method's name, or the class of a tuple."""

    kind: str
    inputs: list[int]
    outputs: list[int]
    blocks: list[_Block]
    detail: Any
    operator: Operator | None
    source: SourceLine | None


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
        self.training = False
        tables: Any = {
            "module": self._modules,
            "parameter": self._parameters,
            "buffer": self._buffers,
            "other": vars(self),
        }
        for kind, name, value in torchscript.attributes(script):
            if kind == "parameter":
                value = torch.nn.Parameter(value.detach(), requires_grad=False)
            tables[kind][name] = ScriptedModule(value) if kind == "module" else value
        self.script_constants: list[torch.Tensor] = []
        methods = torchscript.methods(script)
        self.script_methods = _Methods({name: self._compile(graph) for name, (graph, _) in methods.items()})
        if "forward" in methods:
            self.call_signature = _signature(methods["forward"][1])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        bound = self.call_signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return self.run_method("forward", bound.args)

    def run_method(self, name: str, args: Sequence[Any]) -> Any:
        return script_ops.plain(self._run(self.script_methods.blocks[name], [self, *args], {})[0])

    def _compile(self, block: Any) -> _Block:
        steps = [
            _ScriptNode(
                node.kind(),
                _numbers(node.inputs()),
                _numbers(node.outputs()),
                [self._compile(inner) for inner in node.blocks()],
                self._detail(node),
                script_ops.operator_for(node),
                None if node.kind() in ("prim::Constant", "prim::GetAttr") else source_line(node.sourceRange()),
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
        return _ConstantIndex(len(self.script_constants) - 1)

    def _run(self, block: _Block, inputs: Sequence[Any], values: dict[int, Any]) -> list[Any]:
        values.update(zip(block.inputs, inputs, strict=True))
        for script_step in block.steps:
            source = script_step.source
            text = f'  File "{source[0]}", line {source[1]}, in forward\n    {source[2]}\n' if source else ""
            with made_from(text):
                results = self._step(script_step, [values[number] for number in script_step.inputs], values)
            values.update(zip(script_step.outputs, results, strict=False))
        return [values[number] for number in block.outputs]

    def _step(self, step: _ScriptNode, args: list[Any], values: dict[int, Any]) -> Sequence[Any]:
        if step.operator is not None:
            result = step.operator(args)
            return result if len(step.outputs) > 1 else [result]
        if step.kind == "prim::Constant":
            value = self.script_constants[step.detail.index] if isinstance(step.detail, _ConstantIndex) else step.detail
            return [value.copy() if isinstance(value, list | dict) else value]
        if step.kind == "prim::If":
            return self._run(step.blocks[0 if args[0] else 1], [], values)
        if step.kind == "prim::Loop":
            limit, continues, *carried = args
            iteration = 0
            while iteration < limit and continues:
                continues, *carried = self._run(step.blocks[0], [iteration, *carried], values)
                iteration += 1
            return carried
        return _structural(step, [script_ops.plain(item) for item in args])


@dataclasses.dataclass(frozen=True)
class _ConstantIndex:
    index: int


def _structural(step: _ScriptNode, args: list[Any]) -> Sequence[Any]:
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
            return [slots.read(args[0], (args[1],)) if isinstance(args[1], str) else [*args[0].children()][args[1]]]
        case "CallMethod":
            return [getattr(args[0], step.detail)(*args[1:])]
    raise NotImplementedError(f"TorchScript's {step.kind} is not supported")


def _numbers(values: Any) -> list[int]:
    return [value.unique() for value in values]


def _signature(schema: Any) -> inspect.Signature:
    parameters = []
    for argument in schema.arguments[1:]:
        name = re.sub(r"\W", "_", argument.name)
        default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
        parameters.append(inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default))
    return inspect.Signature(parameters)
