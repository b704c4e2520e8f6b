"""Finding the objects that a module holds but that its calls never touch, such as a tokenizer.

They need not be copied for each trial, and a change in them is no reason to leave the engine.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from onnxtrt.capture.eager import slots
from onnxtrt.capture.eager.copies import copy_model
from onnxtrt.capture.eager.sandbox import Sandbox
from onnxtrt.capture.hosting.inner_calls import InnerCall
from onnxtrt.fx.modules import members

Unread = Sequence[Sequence[str]]  # the path of a submodule, and the name of its attribute


class _Hidden:
    """Stands in for an object, and fails if anything is asked of it."""

    __slots__ = ("_report",)

    def __init__(self, report: Callable[[], None]) -> None:
        self._report = report

    def __deepcopy__(self, memo: Any) -> _Hidden:
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._fail()

    def _fail(self, *args: Any, **kwargs: Any) -> Any:
        self._report()
        raise RuntimeError("the model uses an attribute that none of the recorded calls used")

    __bool__ = __call__ = __contains__ = __getitem__ = __iter__ = __len__ = _fail


@contextlib.contextmanager
def hidden(module: torch.nn.Module, unread: Unread) -> Iterator[list[type]]:
    """Yields the classes of the objects that have been asked for since, also in copies that were made in the block."""
    touched: list[type] = []
    held = [(table := vars(module.get_submodule(path)), name, table[name]) for path, name in unread]
    for table, name, value in held:
        table[name] = _Hidden(functools.partial(touched.append, type(value)))
    try:
        yield touched
    finally:
        for table, name, value in held:
            table[name] = value


def without(module: torch.nn.Module, unread: Unread) -> torch.nn.Module:
    with hidden(module, unread):
        return copy_model(module, None, share_weights=True)


def find_unread(start: Sandbox, calls: Sequence[InnerCall]) -> Unread:
    """Hides every object, and puts back those of each class that a call asks for. The results must stay the same."""
    objects = {
        (path, name): type(value)
        for path, each in start.model.named_modules()
        for name, value in members(each).items()
        if slots.is_record(value) and not isinstance(value, torch.nn.Module | dict | list | tuple)
    }

    def runs() -> list[Any]:
        sandbox = start.fork()
        sandbox.use_gpu(calls[0].tensors)
        return [sandbox.attempt(call.parameters, call.tensors) for call in calls]

    while objects:
        with hidden(start.model, list(objects)) as touched:
            found = runs()
        if not touched:
            is_same = (
                a and b and a.is_pure == b.is_pure and a.agrees_with(b) for a, b in zip(found, runs(), strict=True)
            )
            return list(objects) if all(is_same) else []
        objects = {place: kind for place, kind in objects.items() if kind not in touched}
    return []
