"""NumPy for a trace: a call that gets a dynamic size is made with PyTorch's implementation of NumPy instead.

That implementation is private, because only Dynamo is meant to use it.
"""

from __future__ import annotations

import contextlib
import functools
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch._numpy as traced
from torch.utils._pytree import tree_leaves, tree_map

from onnxtrt.fx.patches import wrap_method

_NUMBERS = (torch.SymInt, torch.SymFloat)
# Their results are often sizes again, which a tensor's value cannot be.
_ON_A_NUMBER: dict[str, Callable[[Any], Any]] = {
    "ceil": lambda value: torch.sym_float(math.ceil(value)),
    "floor": lambda value: torch.sym_float(math.floor(value)),
    "sqrt": torch.sym_sqrt,
}


class _Overlay:
    """A module with some of its members replaced."""

    def __init__(self, module: types.ModuleType, replace: Callable[[str, Any], Any]) -> None:
        self._module, self._replace = module, replace

    def __getattr__(self, name: str) -> Any:
        return self._replace(name, getattr(self._module, name))


def _numpy_member(name: str, member: Any) -> Any:
    if not callable(member) or isinstance(member, type) or not hasattr(traced, name):
        return member

    def call(*args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(leaf, (*_NUMBERS, traced.ndarray)) for leaf in _leaves((args, kwargs))):
            return member(*args, **kwargs)
        if name in _ON_A_NUMBER and len(args) == 1 and not kwargs and isinstance(args[0], _NUMBERS):
            return _ON_A_NUMBER[name](args[0])
        if name == "prod" and len(args) == 1 and not kwargs and isinstance(args[0], tuple | list):
            return math.prod(args[0])
        args, kwargs = tree_map(_translated, (args, kwargs))
        return getattr(traced, name)(*args, **kwargs)

    return functools.update_wrapper(call, member)


def _torch_member(name: str, member: Any) -> Any:
    if name not in ("from_numpy", "as_tensor", "tensor"):
        return member

    def call(data: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(data, traced.ndarray):
            return member(data, *args, **kwargs)
        return torch.as_tensor(data.tensor.clone() if name == "tensor" else data.tensor, *args, **kwargs)

    return call


def _leaves(tree: Any) -> list[Any]:
    return [item for leaf in tree_leaves(tree) for item in (leaf if isinstance(leaf, torch.Size) else [leaf])]


def _translated(value: Any) -> Any:
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    return traced.ndarray(torch.tensor(value)) if isinstance(value, np.ndarray) else value


def numpy_types() -> contextlib.AbstractContextManager[Any]:
    """Inside this, PyTorch's arrays take NumPy's own types, as in `astype(np.float32)`."""
    return wrap_method(
        traced.ndarray,
        "astype",
        lambda astype, array, dtype, *args, **kwargs: astype(array, _translated(dtype), *args, **kwargs),
    )


NUMPY, TORCH = _Overlay(np, _numpy_member), _Overlay(torch, _torch_member)
