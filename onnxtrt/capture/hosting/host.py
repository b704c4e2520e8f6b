"""Python that stays Python, around the submodules that are converted."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from onnxtrt.capture.arguments import tensors_in
from onnxtrt.capture.eager import slots
from onnxtrt.capture.eager.copies import copy_model
from onnxtrt.capture.eager.visits import Version, Visit
from onnxtrt.capture.hosting.watching import Baseline, interior, surroundings
from onnxtrt.capture.source import NeedsHost
from onnxtrt.capture.trials import as_feed
from onnxtrt.core.network import Feed
from onnxtrt.errors import InputError
from onnxtrt.fx.modules import call_unrouted, route
from onnxtrt.runtime.calling.layout import Tensors, builder
from onnxtrt.runtime.calling.python import Parameters

Replay = tuple[str, Tensors, Feed]


class PythonHost:
    """Runs a private copy of the model on its own device. `replays` has (label, inputs, PyTorch's results).

    `changed` has what those calls changed outside the model. The copy shares that with the user's model.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        device: torch.device,
        parameters: Parameters,
        problem: NeedsHost,
        replays: Sequence[Replay],
        changed: Version,
    ) -> None:
        self.reason, self.source = problem.reason, problem.place.text
        # The copy to go back to needs no room on the GPU, unless it has to remember which tensor is where.
        devices = {tensor.device for tensor in slots.tensors(slots.walk(model)).values()}
        self._home = devices.pop() if len(devices) == 1 else None
        self._initial = copy_model(model, self._home and torch.device("cpu"))
        self._device, self._parameters, self._replays = device, parameters, replays
        self._outside = changed.present()
        self._shared: dict[str, Baseline] = {}
        self._runners: Mapping[str, Callable[..., Any]] = {}
        self._lock = threading.RLock()
        self.reset_state()

    def attach(self, runners: Mapping[str, Callable[..., Any]]) -> None:
        self._runners = dict(runners)
        self._outside.install()
        self._shared = {name: surroundings(self._initial.get_submodule(name)) for name in runners}
        self.reset_state()

    def reset_state(self) -> None:
        model = copy_model(self._initial, self._home)
        switches = {name: _Switch(model.get_submodule(name), runner, name) for name, runner in self._runners.items()}
        for name, switch in switches.items():
            switch.watch(self._shared[name])
        with self._lock:
            self._outside.install()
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
        with Visit(self._model, self._outside):
            for label, tensors, expected in self._replays:
                given = {key: item.to(self._device, copy=True) for key, item in tensors.items()}
                args, kwargs = self._parameters.split(self._parameters.build(given))
                result = (self if model is None else model)(*args, **kwargs)
                found.append((label, as_feed(tensors_in(result)), expected))
        return found


class _Switch:
    """Calls a converted part, or the original if the call or the module is not what the part was made for."""

    def __init__(self, module: torch.nn.Module, runner: Callable[..., Any], name: str) -> None:
        self._module, self._runner, self._name = module, runner, name
        self._has_warned = False
        route(module, self)

    def watch(self, shared: Baseline) -> None:
        """The Python around a part may change its attributes or its weights, in a branch that no trial took."""
        self._shared, self._own = shared, interior(self._module, shared)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The model may turn gradients on to differentiate a part, as for forces or saliency.
        if torch.is_grad_enabled():
            cause = "the model calls it with gradients on"
        elif not (self._own.holds() and self._shared.holds()):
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
        return call_unrouted(self._module, *args, **kwargs)
