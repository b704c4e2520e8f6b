"""Python that stays Python, around the submodules that are converted."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from onnxtrt.capture.convention import Parameters
from onnxtrt.capture.copies import copy_model
from onnxtrt.capture.layout import Describer, Tensors, builder
from onnxtrt.capture.source import NeedsHost
from onnxtrt.capture.trials import as_feed
from onnxtrt.errors import InputError
from onnxtrt.network import Feed


def flatten(result: Any) -> Feed:
    describer = Describer()
    describer.describe(result, "")
    return as_feed(describer.tensors)


def route(module: torch.nn.Module, function: Callable[..., Any] | None) -> None:
    """Send a module's calls, hooks and all, to `function`, in the way that `Module.compile` does."""
    vars(module)["_compiled_call_impl"] = function


class PythonHost:
    """Runs a private copy of the model on its own device. `replays` has (label, inputs, PyTorch's results)."""

    def __init__(
        self,
        model: torch.nn.Module,
        device: torch.device,
        parameters: Parameters,
        problem: NeedsHost,
        replays: Sequence[tuple[str, Tensors, Feed]],
        writes_weights: bool,
    ) -> None:
        self.reason, self.source = problem.reason, problem.place.text
        self._initial = copy_model(model, None)
        self._device, self._parameters, self._replays = device, parameters, replays
        self._writes_weights = writes_weights
        self._runners: Mapping[str, Callable[..., Any]] = {}
        self._lock = threading.RLock()
        self.reset_state()

    def attach(self, runners: Mapping[str, Callable[..., Any]]) -> None:
        self._runners = dict(runners)
        self.reset_state()

    def reset_state(self) -> None:
        model = copy_model(self._initial, None, share_weights=not self._writes_weights)
        for name, runner in self._runners.items():
            _Switch(model.get_submodule(name), runner, name)
        with self._lock:
            self._model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        parameters = self._parameters
        given = {*parameters.positional[: len(args)], *kwargs}
        kept = {name: builder(parameters.arguments[name])(parameters.kept) for name in parameters.optional - given}
        with self._lock, torch.no_grad():
            return self._model(*args, **kwargs, **kept)

    def replay(self, model: Callable[..., Any] | None = None) -> list[tuple[str, Feed, Feed]]:
        self.reset_state()
        found = []
        for label, tensors, expected in self._replays:
            values = self._parameters.build({key: item.to(self._device, copy=True) for key, item in tensors.items()})
            args, kwargs = self._parameters.split(values)
            found.append((label, flatten((self if model is None else model)(*args, **kwargs)), expected))
        return found


class _Switch:
    """Calls a converted part, or the original if the call or the module is not what the part was made for."""

    def __init__(self, module: torch.nn.Module, runner: Callable[..., Any], name: str) -> None:
        self._module, self._runner, self._name = module, runner, name
        self._has_warned = False
        route(module, self)
        tables: list[Any] = [t for item in module.modules() for t in (vars(item), item._parameters, item._buffers) if t]
        self._tables = [(table, dict(table)) for table in tables]
        self._tensors = [*module.parameters(), *module.buffers()]
        self._versions = self._count_writes()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The model may turn gradients on to differentiate a part, as for forces or saliency.
        if torch.is_grad_enabled():
            cause = "the model calls it with gradients on"
        elif not self._is_unchanged():
            cause = "its weights or attributes have changed since it was converted"
        else:
            try:
                return self._runner(*args, **kwargs)
            except InputError as error:
                cause = f"its engine was not built for this call: {error}"
        if not self._has_warned:
            self._has_warned = True
            message = f"onnxtrt: '{self._name}' runs in PyTorch, not in TensorRT, because {cause.rstrip('.')}."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return self._module._call_impl(*args, **kwargs)

    def _count_writes(self) -> int:
        return sum(tensor._version for tensor in self._tensors)

    def _is_unchanged(self) -> bool:
        """The Python around a part may set its attributes or write to its buffers, in a branch that no trial took."""
        try:
            return self._count_writes() == self._versions and all(table == old for table, old in self._tables)
        except (RuntimeError, ValueError):  # a tensor or an array was replaced, and so compared by value
            return False
