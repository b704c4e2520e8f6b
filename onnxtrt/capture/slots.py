"""Everything that a model holds, by path: weights, buffers, attributes, and what is inside those."""

from __future__ import annotations

import collections
import enum
import functools
import logging
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

Path = tuple[Any, ...]
Slots = dict[Path, Any]

_TABLES = ("_parameters", "_buffers", "_modules")
_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"} | {
    "_compiled_call_impl",
    "_flat_weight_refs",
    "_graph",
    "meta",
}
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


def walk(model: torch.nn.Module) -> Slots:
    """Every value, containers included. What is reached twice is opened once."""
    return dict(_walk(model, (), set()))


def tensors(slots: Slots) -> dict[Path, torch.Tensor]:
    return {path: value for path, value in slots.items() if isinstance(value, torch.Tensor)}


def outline(slots: Slots) -> dict[Path, Any]:
    """What a trace takes as fixed: the Python values, and the shapes and types of the tensors."""
    return {path: _outline(value) for path, value in slots.items()}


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
        value = write(_children(holder)[key], path[1:], value)
    if isinstance(holder, tuple):
        return tuple.__new__(type(holder), (*holder[:key], value, *holder[key + 1 :]))
    if isinstance(holder, torch.nn.Module):
        next((vars(holder)[name] for name in _TABLES if key in vars(holder)[name]), vars(holder))[key] = value
    elif isinstance(holder, dict | list | collections.deque):
        holder[key] = value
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
    if isinstance(value, _CLOSED):
        return {}
    if isinstance(value, torch.nn.Module):
        hidden = _BOOKKEEPING if isinstance(value, torch.fx.GraphModule) else _BOOKKEEPING - {"_graph", "meta"}
        registered = {key: item for name in _TABLES for key, item in vars(value)[name].items()}
        return registered | {key: item for key, item in vars(value).items() if key not in hidden}
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value))
    return getattr(value, "__dict__", {})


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
    return "sequence" if isinstance(value, list | tuple) else type(value).__name__
