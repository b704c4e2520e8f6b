"""Sending a module's calls to its engines, or to PyTorch if no engine was made for them."""

from __future__ import annotations

import inspect
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from onnxtrt.capture.eager import slots
from onnxtrt.capture.hosting.unread import Unread
from onnxtrt.capture.hosting.watching import Watch
from onnxtrt.errors import InputError
from onnxtrt.fx.modules import call_unrouted, route

Function = Callable[..., Any]
NO_COPIES = "an accelerated model cannot be pickled or copied. Use its `onnxtrt.save`, and `onnxtrt.load`."
CHANGED = "its weights or attributes have changed since it was converted"


class CallCounter:
    """Where calls have run. `notice` is a warning for the first call that goes to an engine."""

    def __init__(self, notice: str = "") -> None:
        self.counts = {"tensorrt": 0, "torch": 0}
        self.causes: dict[str, str] = {}  # of each module's first call in PyTorch
        self._notice, self._lock = notice, threading.Lock()

    def in_engine(self) -> None:
        with self._lock:
            self.counts["tensorrt"] += 1
            notice, self._notice = self._notice, ""
        if notice:
            warnings.warn(f"onnxtrt: {notice}", RuntimeWarning, stacklevel=1)

    def in_torch(self, name: str, cause: str) -> None:
        with self._lock:
            self.counts["torch"] += 1
            if name in self.causes:
                return
            self.causes[name] = cause = cause.rstrip(".")
        message = f"onnxtrt: '{name}' runs in PyTorch, not in TensorRT, because {cause}."
        warnings.warn(message, RuntimeWarning, stacklevel=1)


class _Method:
    """Takes the place of a method on one object. With `__slots__`, it is closed to what walks through a model."""

    __slots__ = ("__name__", "__signature__", "__wrapped__", "_function")

    def __init__(self, function: Function, original: Function, name: str) -> None:
        self._function, self.__wrapped__ = function, original
        self.__name__, self.__signature__ = name, inspect.signature(original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> Any:
        raise InputError(NO_COPIES)


def replace_method(holder: object, name: str, function: Function) -> Function:
    """On this object alone, with the same signature. Returns the method that was there."""
    original = getattr(holder, name)
    vars(holder)[name] = _Method(function, original, name)
    return original


def intercept(module: torch.nn.Module, function: Function) -> Function:
    """Send the module's calls to `function`, and return what makes such a call in PyTorch.

    That includes direct calls of `forward`, unless the module has hooks, which those calls leave out.
    """
    if slots.hooks_of([module]):
        route(module, function)
        return lambda *args, **kwargs: call_unrouted(module, *args, **kwargs)
    return replace_method(module, "forward", function)


def needs_gradients(*arguments: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(leaf, "requires_grad", False) for leaf in tree_leaves(arguments))


class Switch:
    """Calls the first of a module's converted parts that takes the call, or else the original.

    `gradients_are_off` says that its caller turns gradients on only to differentiate it, as for forces or saliency.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        runners: Sequence[Function],
        name: str,
        counter: CallCounter,
        gradients_are_off: bool = False,
        unread: Unread = (),
    ) -> None:
        self.runners, self.watch, self._name, self._counter = runners, Watch(lambda: module, unread), name, counter
        self._gradients_are_off = gradients_are_off
        self._original = intercept(module, self.__call__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() if self._gradients_are_off else needs_gradients(args, kwargs):
            cause = "it is called with gradients on"
        elif not self.watch.holds():
            cause = CHANGED
        else:
            cause = ""
            for runner in self.runners:
                try:
                    result = runner(*args, **kwargs)
                except InputError as error:
                    cause = cause or f"its engine was not built for this call: {_first_sentence(error)}"
                else:
                    self._counter.in_engine()
                    return result
        self._counter.in_torch(self._name, cause)
        return self._original(*args, **kwargs)


def _first_sentence(error: InputError) -> str:
    """The rest is advice for a direct call of a converted model."""
    return str(error).partition(". Convert it ")[0]
