"""State that a model's code reaches but that copies of the model share: closures, globals and class attributes.

Each of these is a *holder* of named values. A sandbox keeps its own version of the holders that its calls have
changed. That version is in place only while the model runs, so converting leaves the user's own as it was.
"""

from __future__ import annotations

import argparse
import collections
import copy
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
        return dict(target) if isinstance(target, dict) else dict(enumerate(target))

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
        else:
            target.clear()
            if isinstance(target, dict):
                for key, item in contents.items():
                    target[key] = item
            else:
                (target.update if isinstance(target, set) else target.extend)(contents.values())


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
        return [(_joined(holder.label, key), item) for key, item in holder.read().items()]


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
    """Differs once a generator that the model reaches has moved on."""
    found = (value for value in around(model)[0].seen.values() if isinstance(value, types.GeneratorType))
    return [(inspect.getgeneratorstate(item), slots.outline(slots.walk(gc.get_referents(item)))) for item in found]


def _only_observes(hook: Any) -> bool:
    """A hook with no branch does in every call what it is seen to do in the first ones."""
    while isinstance(hook, functools.partial | types.MethodType):
        hook = hook.func if isinstance(hook, functools.partial) else hook.__func__
    body = getattr(hook if isinstance(hook, types.FunctionType) else type(hook).__call__, "__code__", None)
    return body is None or not code.chooses_its_result(body)


@dataclasses.dataclass(frozen=True, eq=False)
class Change:
    """One value that a call has changed.

    `is_python` is false if tensors have only been replaced by others of their shapes. `old` has the earlier ones.
    `is_observation` says that only hooks which leave the model's result alone can reach it.
    """

    label: str
    is_python: bool
    is_observation: bool
    old: Iterable[torch.Tensor] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Version:
    """The contents of the holders, and the values of the tensors, that differ from the user's own."""

    contents: Mapping[Hashable, tuple[Holder, dict[Any, Any]]] = dataclasses.field(default_factory=dict)
    values: Mapping[int, tuple[torch.Tensor, torch.Tensor]] = dataclasses.field(default_factory=dict)

    def present(self) -> Version:
        """What the same holders and tensors have now."""
        return Version(
            {key: (holder, holder.read()) for key, (holder, _) in self.contents.items()},
            {key: (tensor, tensor.detach().clone()) for key, (tensor, _) in self.values.items()},
        )

    def install(self) -> None:
        for holder, contents in self.contents.values():
            holder.write(contents)
        for tensor, value in self.values.values():
            tensor.data.copy_(value)

    def __or__(self, other: Version) -> Version:
        return Version({**self.contents, **other.contents}, {**self.values, **other.values})


class Visit:
    """A context in which a model runs on `version` of the state outside it. Leaving it puts the user's own back.

    Afterwards `changes` says what the model did, `version` includes that, and `earlier` has what it overwrote.
    """

    def __init__(self, model: torch.nn.Module, version: Version) -> None:
        self._model, self.version = model, version
        self.changes: list[Change] = []
        self.earlier = Version()
        self._written: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __enter__(self) -> Visit:
        self._own = self.version.present()
        self.version.install()
        self.reach, self._observations = around(self._model)
        self._before = {key: holder.read() for key, holder in self.reach.holders.items()}
        self._twins: dict[int, Any] = {}
        for key, contents in self._before.items():
            # An iterator cannot be wound back, so the model gets a copy.
            if twins := {name: self._twin(item) for name, item in contents.items() if slots.is_opaque(item)}:
                self.reach.holders[key].write(contents | twins)
        return self

    def before_write(self, tensor: torch.Tensor, label: str) -> None:
        """Call this before the model writes to one of `reach.tensors`."""
        if id(tensor) not in self._written:
            self._written[id(tensor)] = tensor, tensor.detach().clone()
            self.changes.append(Change(label, is_python=True, is_observation=False))

    def __exit__(self, *error: Any) -> None:
        touched = {}
        for key, holder in self.reach.holders.items():
            old, new = self._before[key], holder.read()
            names = [name for name in old | new if name not in old or name not in new or old[name] is not new[name]]
            changes = [found for name in names if (found := self._change(holder, name, old, new))]
            if changes or (names and not isinstance(holder.target, np.ndarray)):
                touched[key] = holder, old
                self.changes += changes
        self.earlier = Version(touched, self._written)
        self.version = self.version | self.earlier.present()
        self.earlier.install()
        self._own.install()

    def _twin(self, value: Any) -> Any:
        if id(value) not in self._twins:
            self._twins[id(value)] = copy.deepcopy(value)
        return self._twins[id(value)]

    def _change(self, holder: Holder, name: Any, old: dict[Any, Any], new: dict[Any, Any]) -> Change | None:
        before, after = (slots.walk(side[name]) if name in side else {} for side in (old, new))
        is_python = slots.outline(before) != slots.outline(after)
        if not is_python and not slots.tensors(after):
            return None
        label = holder.label if isinstance(holder.target, types.CellType) else _joined(holder.label, name)
        return Change(label, is_python, holder.key in self._observations, list(slots.tensors(before).values()))


def _joined(label: str, key: Any) -> str:
    return label if not isinstance(key, str) or key == label else f"{label}.{key}" if label else key
