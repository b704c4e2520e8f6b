"""Operators that take graphs as arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import onnx_ir as ir
import torch
from torch.fx import GraphModule

from onnxtrt.exporting.values import value_like
from onnxtrt.symbolic.recorder import emit
from onnxtrt.symbolic.toolkit import BOOL, Value, cast, is_value, op

if TYPE_CHECKING:
    from onnxtrt.exporting.translate import Translator

_OPERATORS = torch.ops.higher_order
_MODULE_POSITIONS = {_OPERATORS.wrap_with_set_grad_enabled: 1, _OPERATORS.wrap_with_autocast: 4}


def wrapped_module(target: Any, args: Sequence[Any]) -> tuple[GraphModule, Sequence[Any]] | None:
    """The module and inputs of a `no_grad` or disabled `autocast` block, which changes no value."""
    position = _MODULE_POSITIONS.get(target)
    return None if position is None else (args[position], args[position + 1 :])


def bodies(node: ir.Node) -> list[ir.Graph]:
    return [entry.as_graph() for entry in node.attributes.values() if entry.type == ir.AttributeType.GRAPH]


def _cond(translator: Translator, test: Any, then: GraphModule, otherwise: GraphModule, operands: Any) -> Any:
    if not is_value(test):
        return translator.nested(then if test else otherwise, operands)
    first = translator.body(lambda: translator.nested(then, operands))
    second = translator.body(lambda: translator.nested(otherwise, operands))
    return emit("If", [_flag(test)], len(first.outputs), then_branch=first, else_branch=second)


def _while_loop(translator: Translator, test: GraphModule, step: GraphModule, carried: Any, others: Any) -> Any:
    inner = [value_like(node.meta["val"]) for node in step.graph.find_nodes(op="placeholder")[: len(carried)]]
    start = [cast(item, like.dtype) for item, like in zip(carried, inner, strict=True)]

    def iterate() -> list[Value]:
        results = translator.nested(step, [*inner, *others])
        return [_flag(translator.nested(test, [*results, *others])[0]), *results]

    body = translator.body(iterate, [value_like(0), value_like(True), *inner])
    return emit("Loop", [None, _flag(translator.nested(test, [*start, *others])[0]), *start], len(carried), body=body)


def _flag(item: Any) -> Value:
    flag = cast(item, BOOL)
    return op.Squeeze(flag) if len(flag.shape) else flag


STRUCTURES: dict[Any, Callable[..., Any]] = {_OPERATORS.cond: _cond, _OPERATORS.while_loop: _while_loop}
