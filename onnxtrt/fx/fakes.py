"""Working with the fake tensors of a traced program without narrowing the sizes that it holds for."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves

from onnxtrt.errors import Untranslatable

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def is_fake(value: Any) -> bool:
    return isinstance(value, FakeTensor)


def fake_mode_of(tree: Any) -> FakeTensorMode | None:
    """That of the fake tensors in `tree`, or else the active one. Fake tensors have no public API."""
    return next((leaf.fake_mode for leaf in tree_leaves(tree) if is_fake(leaf)), torch._guards.active_fake_mode())


def new_fake_mode() -> FakeTensorMode:
    return FakeTensorMode(shape_env=ShapeEnv())


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Operators still run on fake tensors, but neither the tracer nor a function mode sees them."""
    with disable_proxy_modes_tracing(), torch._C.DisableTorchFunction():
        yield


@contextlib.contextmanager
def decomposing(mode: FakeTensorMode) -> Iterator[None]:
    """Only the Python dispatcher has the versions of composite operators that keep sizes symbolic."""
    with mode, enable_python_dispatcher(), for_all_sizes(mode), torch.no_grad():
        yield


def has_complex(tree: Any) -> bool:
    return any(
        leaf.is_complex() if isinstance(leaf, torch.Tensor) else isinstance(leaf, complex) for leaf in tree_leaves(tree)
    )


def blank(item: Any) -> Any:
    """A new contiguous tensor like `item`, which the tracer has no record of. Call it in the fake mode."""
    return torch.empty(item.shape, dtype=item.dtype, device=item.device) if isinstance(item, torch.Tensor) else item


def simplified(number: Any) -> Any:
    """A symbolic number as a plain one, if it has only one value."""
    if isinstance(number, torch.SymInt) and number.node.expr.is_number:
        return int(number.node.expr)
    return number


def value_at(number: Any, sizes: Mapping[str, int]) -> Any:
    """A number's value when the symbols with these names have these sizes. None if it depends on other symbols."""
    if not isinstance(number, SYMBOLIC):
        return number
    expression = number.node.expr
    result = expression.subs({symbol: sizes[str(symbol)] for symbol in expression.free_symbols if str(symbol) in sizes})
    return None if result.free_symbols else number.node.pytype(result)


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
        if (environment := mode.shape_env) is not None:
            # It is called before each guard is added. The public `freeze` only logs the guards that it drops.
            stack.callback(setattr, environment, "_check_frozen", environment._check_frozen)
            vars(environment)["_check_frozen"] = check
            stack.enter_context(environment.ignore_fresh_unbacked_symbols())
        yield


def _is_harmless(fact: sympy.Basic) -> bool:
    """PyTorch asks whether a size is 0 or 1 to choose strides, and asserts things about sizes that data decides."""
    if any(symbol.name.startswith(("u", "zu")) for symbol in fact.free_symbols):
        return True
    return isinstance(fact, sympy.Ne) and (fact.rhs in (0, 1) or fact.lhs in (0, 1))
