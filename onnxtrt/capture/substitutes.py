"""Traceable stand-ins for functions that would fix a size or a value, put in the user's globals during a trace."""

from __future__ import annotations

import builtins
import contextlib
import math
import types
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


_MATH = types.SimpleNamespace(**vars(math) | {"sqrt": torch.sym_sqrt})
_STAND_INS = ((int, _Int), (float, _Float), (len, length), (math, _MATH), (math.sqrt, torch.sym_sqrt))


class Substitutes:
    """Python makes `int`, `float`, `len` and `math.sqrt` give plain numbers, so they are shadowed where in the way."""

    def __init__(self) -> None:
        self._shadowed: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}

    def learn(self, place: Place) -> bool:
        """True if the code that stopped a trace uses one that is not shadowed yet."""
        count, scope = len(self._shadowed), place.scope
        for name in place.names:
            found = scope.get(name, vars(builtins).get(name))
            self._shadowed |= {(id(scope), name): (scope, new) for old, new in _STAND_INS if found is old}
        return len(self._shadowed) > count

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for (_, name), (scope, stand_in) in self._shadowed.items():
                undo: Any = (scope.__setitem__, name, scope[name]) if name in scope else (scope.__delitem__, name)
                stack.callback(*undo)
                scope[name] = stand_in
            yield
