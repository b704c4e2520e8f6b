"""Telling, in each call, whether a submodule is still what its engine was made from."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import torch

from onnxtrt.capture.eager import slots
from onnxtrt.capture.eager.outside import Holder, Reach, around
from onnxtrt.capture.hosting.unread import Unread, hidden
from onnxtrt.capture.hosting.writes import WriteDetector
from onnxtrt.fx.modules import UNREAD_TABLES


class Baseline:
    """The present contents of some holders and tensors."""

    def __init__(self, holders: list[Holder], tensors: list[torch.Tensor]) -> None:
        self.keys = {holder.key for holder in holders} | set(map(id, tensors))
        tables = {holder: _table(holder) for holder in holders}
        # Nearly all are plain dicts and lists, which one comparison covers without running any Python.
        self._empty = [table for table in tables.values() if table is not None and not table]
        self._tables = [table for table in tables.values() if table]
        self._copies = [table.copy() for table in self._tables]
        self._others = [holder for holder, table in tables.items() if table is None]
        self._values = [holder.read() for holder in self._others]
        self._contents = WriteDetector(tensors)
        self._digest = self._contents.digest()

    def holds(self) -> bool:
        return self.has_same_attributes() and (
            (digest := self._contents.digest()) is self._digest or digest == self._digest
        )

    def has_same_attributes(self) -> bool:
        try:
            if any(self._empty) or self._tables != self._copies or list(map(Holder.read, self._others)) != self._values:
                return False
        except (RuntimeError, ValueError):  # a tensor or an array was replaced, and so compared by value
            return False
        return True


class Watch:
    """The Python around a part may change its attributes or its weights, in a branch that no trial took."""

    def __init__(self, module: Callable[[], torch.nn.Module], unread: Unread = ()) -> None:
        self._module, self._unread = module, unread

    def start(self, shared: Baseline) -> None:
        self._shared, self._own = shared, interior(self._module(), shared, self._unread)

    def restart(self) -> None:
        """Take the module's present weights for the right ones."""
        self.start(self._shared)

    def holds(self) -> bool:
        return self._own.holds() and self._shared.holds()

    def has_same_attributes(self) -> bool:
        return self._own.has_same_attributes()


def surroundings(module: torch.nn.Module) -> Baseline:
    """Of the closures, globals and classes that the module's code reaches."""
    reach, _ = around(module)
    return Baseline(list(reach.holders.values()), [tensor for tensor, _ in reach.tensors])


def interior(module: torch.nn.Module, known: Baseline, unread: Unread = ()) -> Baseline:
    """Of everything that the module reaches and that `known` does not cover, apart from the insides of `unread`."""
    with hidden(module, unread):
        values = list(slots.walk(module).values())
        modules = (vars(value) for value in values if isinstance(value, torch.nn.Module))
        reach = Reach(values, [table[name] for table in modules for name in UNREAD_TABLES & table.keys()])
    objects = (Holder(value, "", as_object=True) for value in values if slots.is_record(value))
    holders = reach.holders | {holder.key: holder for holder in objects}
    return Baseline(
        [holder for key, holder in holders.items() if key not in known.keys],
        [tensor for tensor, _ in reach.tensors if id(tensor) not in known.keys],
    )


def _table(holder: Holder) -> Any:
    target = holder.target
    if holder.as_object:
        has_slots = any(vars(base).get("__slots__") for base in type(target).__mro__)
        return None if has_slots else getattr(target, "__dict__", None)
    is_plain = type(target) in (dict, collections.OrderedDict, list, set, collections.deque)
    return target if is_plain and holder.names is None else None
