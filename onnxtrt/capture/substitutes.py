"""Traceable stand-ins for functions that would fix a size or a value, put in the user's globals during a trace."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from onnxtrt.capture.source import Place


class _Builtin(type):
    """Makes a stand-in pass for the built-in type in `isinstance` and in comparisons."""

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.__mro__[1])

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, cls.__mro__[1])

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__mro__[1]

    def __hash__(cls) -> int:
        return hash(cls.__mro__[1])


class _Int(int, metaclass=_Builtin):
    def __new__(cls, value: Any = 0, *args: Any, **kwargs: Any) -> Any:
        return int(value, *args, **kwargs) if args or kwargs else to_int(value)


class _Float(float, metaclass=_Builtin):
    def __new__(cls, value: Any = 0.0) -> Any:
        return to_float(value)


def to_int(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.long().item()
    return torch.sym_int(value)


def to_float(value: Any) -> Any:
    return torch.sym_float(value.item() if isinstance(value, torch.Tensor) else value)


def length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)


_BUILTINS = {"int": _Int, "float": _Float, "len": length}


class Substitutes:
    """Python insists that `int`, `float` and `len` give plain numbers, so they are shadowed where one is in the way."""

    def __init__(self) -> None:
        self._shadowed: dict[tuple[int, str], dict[str, Any]] = {}

    def learn(self, place: Place) -> bool:
        """True if the code that stopped a trace uses a built-in that is not shadowed yet."""
        scope = place.scope
        names = [name for name in _BUILTINS if name in place.names and name not in scope]
        new = {(id(scope), name): scope for name in names if (id(scope), name) not in self._shadowed}
        self._shadowed |= new
        return bool(new)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        for (_, name), scope in self._shadowed.items():
            scope[name] = _BUILTINS[name]
        try:
            yield
        finally:
            for (_, name), scope in self._shadowed.items():
                del scope[name]
