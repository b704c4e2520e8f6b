"""Working with the fake tensors of a traced program without narrowing the sizes that it holds for."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves

from onnxtrt.errors import Untranslatable

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def fake_mode_of(tree: Any) -> FakeTensorMode | None:
    return next((leaf.fake_mode for leaf in tree_leaves(tree) if isinstance(leaf, FakeTensor)), None)


def has_complex(tree: Any) -> bool:
    return any(
        leaf.is_complex() if isinstance(leaf, torch.Tensor) else isinstance(leaf, complex) for leaf in tree_leaves(tree)
    )


def blank(item: Any) -> Any:
    """A contiguous tensor like `item`, on which nothing is remembered. Call it in the fake mode."""
    return torch.empty(item.shape, dtype=item.dtype, device=item.device) if isinstance(item, torch.Tensor) else item


def simplified(number: Any) -> Any:
    """A symbolic number as a plain one, if it has only one value."""
    if isinstance(number, torch.SymInt) and number.node.expr.is_number:
        return int(number.node.expr)
    return number


@contextlib.contextmanager
def for_all_sizes(mode: FakeTensorMode, may_equate: bool = False) -> Iterator[None]:
    """Raise Untranslatable where the code inside would hold only for some of the dynamic sizes.

    `may_equate` lets it find that two sizes are equal, as `x + y` does while a model is first traced.
    """

    def check(condition: sympy.Basic, outcome: sympy.Basic) -> None:
        fact = sympy.Not(condition) if outcome == sympy.false else condition
        equates = isinstance(fact, sympy.Eq) and all(side.free_symbols for side in fact.args)
        if not (_is_harmless(fact) or (may_equate and equates)):
            raise Untranslatable("it depends on a dynamic size in a way that cannot be traced")

    with contextlib.ExitStack() as stack:
        if mode.shape_env is not None:
            stack.enter_context(mock.patch.object(mode.shape_env, "_check_frozen", check))
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        yield


def _is_harmless(fact: sympy.Basic) -> bool:
    """PyTorch asks whether a size is 0 or 1 to choose strides, and asserts things about sizes that data decides."""
    if any(symbol.name.startswith(("u", "zu")) for symbol in fact.free_symbols):
        return True
    return isinstance(fact, sympy.Ne) and (fact.rhs in (0, 1) or fact.lhs in (0, 1))
