"""Traceable stand-ins for functions that would fix a size or a value, put in the user's globals during a trace."""

from __future__ import annotations

import builtins
import contextlib
import functools
import math
import types
from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np
import torch

from onnxtrt.capture.eager import slots
from onnxtrt.capture.eager.outside import own_functions
from onnxtrt.capture.source import NeedsHost, first_line
from onnxtrt.capture.tracing import code
from onnxtrt.fx.patches import patch_global
from onnxtrt.fx.symbolic_numpy import NUMPY, TORCH, numpy_types
from onnxtrt.fx.vision import vision_stand_ins

_PLAIN: dict[Any, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_NUMBER_TYPES = {"int", "float", "bool", "numbers", "Number", "Integral", "Real"}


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


class _Type(type, metaclass=_Builtin):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        found = type(*args, **kwargs)
        return _PLAIN.get(found, found)


def is_instance(value: Any, kinds: Any) -> bool:
    return isinstance(value, kinds) or (type(value) in _PLAIN and issubclass(_PLAIN[type(value)], kinds))


def to_int(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.long().item()
    return torch.sym_int(value)


def to_float(value: Any) -> Any:
    return torch.sym_float(value.item() if isinstance(value, torch.Tensor) else value)


def length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)


class _UnhashedDict(MutableMapping):
    """A dict whose keys may hold dynamic sizes, which have no hash. Each comparison of keys leaves a guard."""

    def __init__(self, table: dict[Any, Any]) -> None:
        self._keys, self._values = list(table), list(table.values())

    def __getitem__(self, key: Any) -> Any:
        if key not in self._keys:
            raise KeyError(key)
        return self._values[self._keys.index(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        if key in self._keys:
            self._values[self._keys.index(key)] = value
        else:
            self._keys.append(key)
            self._values.append(value)

    def __delitem__(self, key: Any) -> None:
        place = self._keys.index(key)
        del self._keys[place], self._values[place]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


_MEMOISED = type(functools.cache(len))
_MATH = types.SimpleNamespace(**vars(math) | {"sqrt": torch.sym_sqrt})
_STAND_INS = (
    (int, _Int),
    (float, _Float),
    (len, length),
    (math, _MATH),
    (math.sqrt, torch.sym_sqrt),
)


class Substitutes:
    """`int`, `float`, `len`, `sqrt`, NumPy and caches need plain numbers, and are shadowed where they stop a trace."""

    def __init__(self) -> None:
        self._shadowed: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}
        self._tables: set[str] = set()

    def learn(self, problem: NeedsHost) -> bool:
        """True if the code that stopped a trace uses one that is not shadowed yet. The simplest are tried first."""
        scope, names = problem.place.scope, problem.place.names
        used = {name: scope.get(name, vars(builtins).get(name)) for name in names}
        if self._shadow(scope, {name: new for name in used for old, new in _STAND_INS if used[name] is old}):
            return True
        is_unhashable = problem.__cause__ is not None and "unhashable" in first_line(problem.__cause__)
        if is_unhashable and not self._tables.issuperset(names):
            self._tables.update(names)
            self._shadow(scope, {name: item.__wrapped__ for name, item in used.items() if isinstance(item, _MEMOISED)})
            return True
        # `torch.from_numpy` must take the arrays that NumPy's stand-in makes.
        modules = {name: NUMPY if item is np else TORCH for name, item in scope.items() if item is np or item is torch}
        return any(item is np for item in used.values()) and self._shadow(scope, modules)

    def _shadow(self, scope: dict[str, Any], stand_ins: dict[str, Any]) -> bool:
        count = len(self._shadowed)
        self._shadowed |= {(id(scope), name): (scope, stand_in) for name, stand_in in stand_ins.items()}
        return len(self._shadowed) > count

    @contextlib.contextmanager
    def applied(self, model: torch.nn.Module) -> Iterator[None]:
        """`model` is a copy for one trace, and is not put back."""
        for path, value in slots.walk(model).items() if self._tables else ():
            if type(value) is dict and path[-1] in self._tables:
                slots.write(model, path, _UnhashedDict(value))
        # Asking for the type of a symbolic number gives a wrong answer and no error, so that is shadowed beforehand.
        for function in own_functions(model):
            scope, (names, _) = function.__globals__, code.names_used(function.__code__)
            if not names.isdisjoint(_NUMBER_TYPES):
                stand_ins = {"isinstance": is_instance, "type": _Type}
                self._shadow(scope, {name: stand_ins[name] for name in names & stand_ins.keys() if name not in scope})
        scopes = [function.__globals__ for function in own_functions(model)]
        with numpy_types(), vision_stand_ins(scopes), contextlib.ExitStack() as stack:
            for (_, name), (scope, stand_in) in self._shadowed.items():
                stack.enter_context(patch_global(scope, name, stand_in))
            yield
