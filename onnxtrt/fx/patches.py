"""Patches that only the thread which makes them can see, so that a trace leaves other threads' models alone."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

_lock = threading.RLock()  # patches must be undone in the reverse of the order that they were made in


@contextlib.contextmanager
def patch_attribute(cls: type, name: str, value: Any, elsewhere: Any = None) -> Iterator[None]:
    """Replaces a method or an attribute of a class. Other threads get `elsewhere`, or by default the present one."""
    with _lock:
        original, is_inherited = inspect.getattr_static(cls, name), name not in vars(cls)
        setattr(cls, name, _Attribute(value, elsewhere or original))
        try:
            yield
        finally:
            delattr(cls, name) if is_inherited else setattr(cls, name, original)


def wrap_method(cls: type, name: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Sends calls of a method to `wrapper`, with the method as the first argument."""
    method = getattr(cls, name)
    return patch_attribute(cls, name, lambda *args, **kwargs: wrapper(method, *args, **kwargs))


@contextlib.contextmanager
def patch_global(scope: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    """Replaces a function or an object among a module's globals, or shadows a builtin there."""
    with _lock, contextlib.ExitStack() as undo:
        if name in scope:
            undo.callback(scope.__setitem__, name, scope[name])
            scope[name] = PatchedGlobal(value, scope[name])
        else:
            undo.callback(scope.__delitem__, name)
            scope[_Name(name)] = value
        yield


def _chooser(here: Any, elsewhere: Any) -> Callable[[], Any]:
    thread = threading.get_ident()
    # Dynamo reads the body of a torch.cond, and cannot follow a question about threads.
    return lambda: here if torch.compiler.is_dynamo_compiling() or threading.get_ident() == thread else elsewhere


class _Attribute:
    """A descriptor adds no frame to the stack, which matters to the code that looks for the caller."""

    def __init__(self, here: Any, elsewhere: Any) -> None:
        self._choose = _chooser(here, elsewhere)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        chosen = self._choose()
        return chosen.__get__(instance, owner) if hasattr(chosen, "__get__") else chosen


class PatchedGlobal:
    def __init__(self, stand_in: Any, original: Any) -> None:
        self.stand_in, self._choose = stand_in, _chooser(stand_in, original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._choose(), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._choose()(*args, **kwargs)


class _Name(str):
    """A key that other threads do not find, so they go on to the builtin.

    No stand-in could pass for the builtin itself in `kind is int` or `np.zeros(3, dtype=int)`.
    """

    __hash__ = str.__hash__

    def __init__(self, name: str) -> None:
        self._thread = threading.get_ident()

    def __eq__(self, other: object) -> bool:
        return threading.get_ident() == self._thread and str.__eq__(self, other)
