"""Which function translates which operator."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, overload

from torch._ops import OpOverload, OpOverloadPacket

from onnxtrt.errors import InputError
from onnxtrt.runtime.calling.operators import find_operator, full_name

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Site:
    """One use of an operator. `args`, `kwargs` and `result` hold fake tensors and symbolic numbers."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def name(self) -> str:
        """The operator's name without its overload, such as `aten::add`."""
        return self.target._schema.name


class Table:
    """Functions by operator. A name without an overload stands for all of them; a Python function for itself.

    A function gets every positional argument of the schema, and those keyword-only ones that it names. It may also
    name `site`, and `inputs` for (args, kwargs) as given. It returns NotImplemented to leave a use to the next table.
    """

    def __init__(self) -> None:
        self.functions: dict[Any, Callable[..., Any]] = {}

    def __call__(self, *operators: Any) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            for operator in operators:
                is_short = isinstance(operator, str) and "::" not in operator
                self.functions[f"aten::{operator}" if is_short else operator] = function
            return function

        return register

    def find(self, target: Any) -> Callable[..., Any] | None:
        if isinstance(target, OpOverload):
            return self.functions.get(full_name(target)) or self.functions.get(target._schema.name)
        return self.functions.get(target)


registered = Table()  # the user's
symbolic = Table()  # ONNX values to ONNX values
decomposition = Table()  # real tensors, in terms of simpler PyTorch operators
complex_symbolic, complex_decomposition = Table(), Table()  # the same, where an argument or a result is complex
while_tracing = Table()  # by Python function, with its own arguments: for calls that tracing would spoil


@overload
def register_symbolic(operator: Any, function: None = None) -> Callable[[Function], Function]: ...
@overload
def register_symbolic(operator: Any, function: Function) -> Function: ...
def register_symbolic(operator: Any, function: Any = None) -> Any:
    """Translate `operator` with `function` from now on, in place of any built-in translation. Also a decorator.

    `operator` is `torch.ops.ns.name`, one overload of it, or "ns::name". `function` gets the operator's arguments,
    with ONNX values for the tensors, and builds the result with `onnxscript.opset20`.
    """
    name = _name(operator)

    def register(function: Function) -> Function:
        if not callable(function):
            raise InputError(f"the symbolic function for {name} must be callable, not {type(function).__name__}")
        return registered(name)(function)

    return register if function is None else register(function)


def _name(operator: Any) -> str:
    found = find_operator(operator) if isinstance(operator, str) else getattr(operator, "_opoverload", operator)
    if isinstance(found, OpOverload):
        return full_name(found)
    if isinstance(found, OpOverloadPacket):
        return found._qualified_op_name
    if isinstance(operator, str):
        raise InputError(f"PyTorch has no operator {operator!r}: write it as 'ns::name', and import its package first")
    raise InputError(f"{operator!r} is not an operator: give torch.ops.ns.name, one of its overloads, or 'ns::name'")
