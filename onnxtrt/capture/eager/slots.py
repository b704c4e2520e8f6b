"""Everything that a model holds, by path: weights, buffers, attributes, and what is inside those."""

from __future__ import annotations

import array
import collections
import contextlib
import copyreg
import enum
import functools
import logging
import numbers
import pickle
import random
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from onnxtrt.capture.tracing import code
from onnxtrt.fx.modules import HOOK_TABLES, MEMBER_TABLES, members

Path = tuple[Any, ...]
Slots = dict[Path, Any]

_CLOSED = (
    torch.Tensor,
    torch.jit.ScriptModule,
    type,
    enum.Enum,
    logging.Logger,
    types.FunctionType,
    types.MethodType,
    types.ModuleType,
)
_slot_names: Any = functools.lru_cache(maxsize=1024)(copyreg._slotnames)  # type: ignore[attr-defined]
_OPAQUE = (Iterator, random.Random, np.random.Generator, np.random.RandomState, bytearray, array.array)


def walk(model: Any) -> Slots:
    """Every value, containers included. What is reached twice is opened once."""
    return dict(_walk(model, (), set()))


def tensors(slots: Slots) -> dict[Path, torch.Tensor]:
    return {path: value for path, value in slots.items() if isinstance(value, torch.Tensor)}


def outline(slots: Slots) -> dict[Path, Any]:
    """What a trace takes as fixed: the Python values, and the shapes and types of the tensors."""
    return {path: _outline(value) for path, value in slots.items()}


def attributes(value: Any) -> dict[str, Any]:
    """Those of an object, whether it has them in `__dict__` or in `__slots__`."""
    names = _slot_names(type(value))
    return {name: getattr(value, name) for name in names if hasattr(value, name)} | dict(getattr(value, "__dict__", {}))


def hooks_of(values: Iterable[Any]) -> list[Any]:
    modules = (value for value in values if isinstance(value, torch.nn.Module))
    return [hook for module in modules for table in HOOK_TABLES for hook in vars(module).get(table, {}).values()]


def is_record(value: Any) -> bool:
    """Whether `walk` looks into its attributes."""
    return not isinstance(value, _CLOSED) and bool(getattr(value, "__dict__", None) or _slot_names(type(value)))


def is_opaque(value: Any) -> bool:
    """Whether its state shows only when it is pickled, as that of an iterator or a random generator does."""
    return _pickled(value) is not None


def differences(first: Mapping[Path, Any], second: Mapping[Path, Any]) -> list[Path]:
    missing = object()
    return [path for path in {**first, **second} if first.get(path, missing) != second.get(path, missing)]


def label(path: Path) -> str:
    return ".".join(map(str, path))


def read(holder: Any, path: Path) -> Any:
    return functools.reduce(lambda value, key: _children(value)[key], path, holder)


def write(holder: Any, path: Path, value: Any) -> Any:
    """Put a value at a path, past any `__setattr__`. Returns the holder, which is new if it is a tuple."""
    key = path[0]
    if len(path) > 1:
        inner = _children(holder)[key]
        if (value := write(inner, path[1:], value)) is inner:
            return holder
    if isinstance(holder, tuple):
        return tuple.__new__(type(holder), (*holder[:key], value, *holder[key + 1 :]))
    is_item = isinstance(holder, dict) and (key in holder or key not in attributes(holder))
    if isinstance(holder, torch.nn.Module):
        next((vars(holder)[name] for name in MEMBER_TABLES if key in vars(holder)[name]), vars(holder))[key] = value
    elif is_item or isinstance(holder, list | collections.deque):
        holder[key] = value
    elif key in _slot_names(type(holder)):
        object.__setattr__(holder, key, value)
    else:
        vars(holder)[key] = value
    return holder


def _walk(value: Any, path: Path, seen: set[int]) -> Iterator[tuple[Path, Any]]:
    yield path, value
    if id(value) in seen:
        return
    children = _children(value)
    if children and not isinstance(value, tuple):
        seen.add(id(value))
    for key, child in children.items():
        yield from _walk(child, (*path, key), seen)


def _children(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, types.MethodType | types.MethodWrapperType):
        return {"__self__": value.__self__}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, _CLOSED) or type(value) in (str, int, float, bool):
        return {}
    if isinstance(value, torch.nn.Module):
        return members(value)
    if isinstance(value, dict):
        own = attributes(value) if code.is_own_module(type(value).__module__) else {}
        return own | dict(value) if own else value
    if isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value))
    # The slots of other classes hold caches, such as the text of a path.
    return attributes(value) if code.is_own_module(type(value).__module__) else getattr(value, "__dict__", {})


def _pickled(value: Any) -> bytes | None:
    if isinstance(value, _OPAQUE) and not code.is_own_module(type(value).__module__):
        with contextlib.suppress(Exception):  # an open file or a generator cannot be pickled
            return pickle.dumps(value)
    return None


def _outline(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), value.dtype
    if isinstance(value, np.ndarray):
        return value.shape, hash(value.tobytes())
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, float | np.generic):
        return repr(value)  # NaN must equal itself
    if value is None or isinstance(value, int | str | bytes | enum.Enum | torch.dtype):
        return value
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
        return getattr(value, "__code__", value.__name__)
    if isinstance(value, numbers.Number):
        return repr(value)
    return "sequence" if isinstance(value, list | tuple) else _pickled(value) or type(value).__name__
