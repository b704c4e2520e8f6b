"""State that a model's code reaches but that copies of the model share: closures, globals and class attributes.

Each of these is a *holder* of named values.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import functools
import gc
import inspect
import threading
import types
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from onnxtrt.capture.eager import slots
from onnxtrt.capture.tracing import code
from onnxtrt.fx.patches import PatchedGlobal

_CONTAINERS = (dict, list, collections.deque, set, np.ndarray, types.CellType)
_RECORDS = (torch.nn.Module, types.SimpleNamespace, argparse.Namespace, threading.local)
_CACHED_ON_CLASSES = ("__slotnames__", "__annotations__", "_abc_impl")
# What a model may hold, but a copy of the model shares or reaches shared things through.
_SHARED = (types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial, type, threading.local)
_ATOMS = (str, int, float, bytes, types.NoneType)


@dataclasses.dataclass(frozen=True, eq=False)
class Holder:
    """`names` limits a dict of globals to those that the code uses. `label` is what the code calls it."""

    target: Any
    label: str
    names: frozenset[str] | None = None
    as_object: bool = False

    @property
    def key(self) -> Hashable:
        return id(self.target), self.names, self.as_object

    def read(self) -> dict[Any, Any]:
        target = self.target
        if self.names is not None:
            return {name: target[name] for name in self.names if name in target}
        if self.as_object:
            return slots.attributes(target)
        if isinstance(target, types.CellType):
            try:
                return {self.label: target.cell_contents}
            except ValueError:
                return {}
        if isinstance(target, type):
            return {name: item for name, item in vars(target).items() if name not in _CACHED_ON_CLASSES}
        if isinstance(target, np.ndarray):
            return {0: target.tobytes()}
        if isinstance(target, set):
            return {item: item for item in target}
        return dict(_plain_dict(target).items(target)) if isinstance(target, dict) else dict(enumerate(target))

    def write(self, contents: Mapping[Any, Any]) -> None:
        target, present = self.target, self.read()
        if self.names is not None:
            for name in present.keys() - contents.keys():
                del target[name]
            target.update(contents)
        elif self.as_object or isinstance(target, type):
            # Past any `__setattr__` of the class. A thread's locals take only their own.
            base: Any = next(kind for kind in (type, threading.local, object) if isinstance(target, kind))
            for name in present.keys() - contents.keys():
                base.__delattr__(target, name)
            for name, item in contents.items():
                if name not in present or present[name] is not item:
                    base.__setattr__(target, name, item)
        elif isinstance(target, types.CellType):
            if contents:
                (target.cell_contents,) = contents.values()
            else:
                del target.cell_contents
        elif isinstance(target, np.ndarray):
            target[...] = np.frombuffer(contents[0], target.dtype).reshape(target.shape)
        elif isinstance(target, dict):
            _plain_dict(target).clear(target)
            for key, item in contents.items():
                _plain_dict(target).__setitem__(target, key, item)
        else:
            target.clear()
            (target.update if isinstance(target, set) else target.extend)(contents.values())


def _plain_dict(target: dict[Any, Any]) -> Any:
    """The built-in base of a dict. A subclass may give out other things than it stores, as a registry does."""
    return collections.OrderedDict if isinstance(target, collections.OrderedDict) else dict


class Reach:
    """The holders, tensors and functions that can be reached from some values, without going through `skipped`.

    The globals, classes and objects of installed packages are not opened: they hold caches, loggers and locks.
    """

    def __init__(self, roots: Iterable[Any], skipped: Iterable[Any] = ()) -> None:
        self.holders: dict[Hashable, Holder] = {}
        self.tensors: list[tuple[torch.Tensor, str]] = []
        self.functions: list[types.FunctionType] = []
        self.seen = {id(value): value for value in skipped}
        self.add(roots)

    def add(self, roots: Iterable[Any]) -> None:
        waiting = [("", root) for root in roots]
        while waiting:
            label, value = waiting.pop()
            if type(value) not in _ATOMS and id(value) not in self.seen:
                self.seen[id(value)] = value
                waiting += self._open(label, value)

    def _open(self, label: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, torch.Tensor):
            self.tensors.append((value, label))
        elif isinstance(value, types.FunctionType):
            yield from self._open_function(value)
        elif isinstance(value, types.MethodType):
            yield from ((label, value.__func__), (label, value.__self__))
        elif isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
            yield label, value.__self__
        elif isinstance(value, PatchedGlobal):
            yield label, value.stand_in
        elif isinstance(value, functools.partial):
            yield from ((label, item) for item in (value.func, *value.args, *value.keywords.values()))
        elif isinstance(value, staticmethod | classmethod | property):
            yield label, value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, type):
            if code.is_own_module(value.__module__):
                yield from self._hold(Holder(value, value.__name__))
                yield from ((label, base) for base in value.__bases__)
        elif not isinstance(value, types.ModuleType | torch.jit.ScriptModule):
            yield label, type(value)
            if isinstance(value, tuple):
                yield from ((label, item) for item in value)
            elif isinstance(value, _CONTAINERS) and not (isinstance(value, np.ndarray) and value.dtype.hasobject):
                yield from ((label, item) for _, item in self._hold(Holder(value, label)))
            if isinstance(value, _RECORDS) or code.is_own_module(type(value).__module__):
                yield from self._hold(Holder(value, label, as_object=True))

    def _open_function(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        body = function.__code__
        self.functions.append(function)
        if not code.is_own_file(body.co_filename):
            # A decorator leads to the user's function.
            cells = (Holder(cell, "").read() for cell in function.__closure__ or ())
            yield from (("", item) for cell in cells for item in cell.values() if isinstance(item, types.FunctionType))
            return
        yield from zip(body.co_freevars, function.__closure__ or (), strict=True)
        yield from ((body.co_name, item) for item in (function.__defaults__, function.__kwdefaults__, vars(function)))
        names, attributes = code.names_used(body)
        for name, value in self._hold(Holder(function.__globals__, "", names)) if names else ():
            yield name, value
            if isinstance(value, types.ModuleType) and code.is_own_module(value.__name__):
                yield from self._hold(Holder(vars(value), name, attributes))

    def _hold(self, holder: Holder) -> list[tuple[str, Any]]:
        self.holders[holder.key] = holder
        return [(joined_label(holder.label, key), item) for key, item in holder.read().items()]


def around(model: torch.nn.Module) -> tuple[Reach, set[Hashable]]:
    """What the model reaches outside itself, and the keys of the holders that only its observing hooks reach."""
    values = list(slots.walk(model).values())
    held = [value for value in values if isinstance(value, _SHARED)]
    found = Reach([*set(map(type, values)), *held], [value for value in values if not isinstance(value, _SHARED)])
    hooks = slots.hooks_of(values)
    found.add(hook for hook in hooks if not _only_observes(hook))
    others = set(found.holders)
    found.add(hooks)
    return found, found.holders.keys() - others


def own_functions(model: torch.nn.Module) -> list[types.FunctionType]:
    """The functions that the model can reach in the user's own files."""
    return [item for item in around(model)[0].functions if code.is_own_file(item.__code__.co_filename)]


def generator_states(model: torch.nn.Module) -> list[Any]:
    """A snapshot that compares unequal once a Python generator that the model reaches has advanced."""
    found = (value for value in around(model)[0].seen.values() if isinstance(value, types.GeneratorType))
    return [(inspect.getgeneratorstate(item), slots.outline(slots.walk(gc.get_referents(item)))) for item in found]


def _only_observes(hook: Any) -> bool:
    """Whether a hook has no branch that decides its result, so that the first calls show all that it does to it."""
    while isinstance(hook, functools.partial | types.MethodType):
        hook = hook.func if isinstance(hook, functools.partial) else hook.__func__
    body = getattr(hook if isinstance(hook, types.FunctionType) else type(hook).__call__, "__code__", None)
    return body is None or not code.chooses_its_result(body)


def joined_label(label: str, key: Any) -> str:
    return label if not isinstance(key, str) or key == label else f"{label}.{key}" if label else key
