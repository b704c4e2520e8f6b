"""Conditions on symbolic numbers while a model is traced, and the operator that stands for one of its checks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode

from onnxtrt.core.lookups import CHECK
from onnxtrt.fx.patches import patch_attribute
from onnxtrt.fx.tracer import as_python


@contextlib.contextmanager
def answering(
    answer: Callable[[torch.SymBool], bool | None], assume: Callable[[torch.SymBool], None]
) -> Iterator[None]:
    """Lets `answer` say what Python gets for a symbolic truth value. If it gives None, the tracer decides as usual.

    `assume` is told of what `torch._check` asserts. PyTorch has a hook for neither.
    """
    as_bool, expect_true = torch.SymBool.__bool__, SymNode.expect_true

    def decide(condition: torch.SymBool) -> bool:
        found = answer(condition)
        return as_bool(condition) if found is None else found

    def expect(node: SymNode, *args: Any) -> Any:
        assume(torch.SymBool(node))
        return expect_true(node, *args)

    with patch_attribute(torch.SymBool, "__bool__", decide), patch_attribute(SymNode, "expect_true", expect):
        yield


def counting(answer: Callable[[torch.SymInt], int | None]) -> contextlib.AbstractContextManager[None]:
    """Lets `answer` say what Python gets where it needs a plain integer, as in `range`. None leaves it to PyTorch."""
    as_index = torch.SymInt.__index__

    def decide(size: torch.SymInt) -> int:
        found = answer(size)
        return as_index(size) if found is None else found

    return patch_attribute(torch.SymInt, "__index__", decide)


def values_of(size: torch.SymInt, most: int) -> range:
    """The values between the bounds that the tracer knows. Empty if there are more than `most`."""
    node: Any = size.node
    bounds = node.shape_env.bound_sympy(node.expr)
    return range(bounds.lower, bounds.upper + 1) if bounds.upper - bounds.lower < most else range(0)


def expression_of(number: Any) -> sympy.Basic:
    return number.node.expr if hasattr(number, "node") else sympy.sympify(number)


def traced_value(condition: torch.SymBool) -> bool:
    """Its value at the sizes that are being traced. Unlike `bool`, this leaves no guard."""
    return bool(condition.node.hint)


def size_from(expression: sympy.Basic, sizes: Mapping[str, Any]) -> Any:
    """Computes a size of another trace from this one's symbolic sizes. Python's own `max` would leave a guard."""
    if isinstance(expression, sympy.Max | sympy.Min):
        combine = torch.sym_max if isinstance(expression, sympy.Max) else torch.sym_min
        return functools.reduce(combine, (size_from(item, sizes) for item in expression.args))
    return as_python(expression, list(sizes))[0](*sizes.values())


def _run(holds: torch.Tensor) -> torch.Tensor:
    if not holds:
        raise AssertionError("the call fails a check in the model")
    return torch.ones(())


torch.library.define(f"onnxtrt::{CHECK}", "(Tensor holds) -> Tensor")
torch.library.impl(f"onnxtrt::{CHECK}", "CompositeExplicitAutograd", _run)
torch.library.register_fake(f"onnxtrt::{CHECK}", lambda holds: holds.new_empty((), dtype=torch.float32))
# Gives the number 1, and fails unless its argument is true.
ONE_IF = getattr(torch.ops.onnxtrt, CHECK).default
