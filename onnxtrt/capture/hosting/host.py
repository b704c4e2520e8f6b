"""Python that stays Python, around the submodules that are converted."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from onnxtrt.capture.arguments import tensors_in
from onnxtrt.capture.eager import slots
from onnxtrt.capture.eager.copies import copy_model
from onnxtrt.capture.eager.encoders import keep_padding_zero
from onnxtrt.capture.eager.sandbox import Sandbox
from onnxtrt.capture.eager.visits import Version, Visit
from onnxtrt.capture.hosting.switch import CallCounter, Switch
from onnxtrt.capture.hosting.watching import Baseline, surroundings
from onnxtrt.capture.source import NeedsHost, Place
from onnxtrt.capture.trials import as_feed
from onnxtrt.core.network import Feed
from onnxtrt.errors import InputError
from onnxtrt.runtime.calling import python
from onnxtrt.runtime.calling.known_names import KnownNames
from onnxtrt.runtime.calling.layout import Constant, Tensors, builder
from onnxtrt.runtime.calling.python import Parameters, PythonConvention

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

    def to_dict(self) -> dict[str, Any]:
        """A call is passed on as it comes, so only the arguments that it may leave out are needed."""
        parameters = self._parameters
        optional = {name: parameters.arguments[name] for name in parameters.optional}
        convention = PythonConvention(dataclasses.replace(parameters, arguments=optional, unused={}), Constant(None))
        return {"reason": self.reason, "source": self.source, "convention": convention.to_dict()}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], model: torch.nn.Module, device: torch.device) -> PythonHost:
        parameters = python.from_dict(data["convention"], KnownNames()).parameters
        return cls(model, device, parameters, NeedsHost(data["reason"], Place(data["source"]), ""), (), Version())

    def with_model(self, model: torch.nn.Module) -> PythonHost:
        """For a model with other weights, and so with other results for the same calls."""
        sandbox, replays = Sandbox(model, share_weights=False), []
        keep_padding_zero(sandbox.model)
        for label, tensors, earlier in self._replays:
            if run := sandbox.attempt(self._parameters, tensors):
                results = as_feed(tensors_in(run.result))
                replays.append((label, tensors, {name: x for name, x in results.items() if name in earlier}))
            elif not replays:
                raise InputError("with these weights the model fails on the sample. Check the checkpoint.")
        problem = NeedsHost(self.reason, Place(self.source), "")
        return PythonHost(model, self._device, self._parameters, problem, replays, sandbox.outside)

    def sample(self) -> Any:
        """In a form that `convert` takes."""
        args, kwargs = self._parameters.split(self._parameters.build(self._replays[0][1]))
        return args or kwargs

    def attach(self, runners: Mapping[str, Callable[..., Any]]) -> None:
        self._runners = dict(runners)
        self._outside.install()
        self._shared = {name: surroundings(self._initial.get_submodule(name)) for name in runners}
        self.reset_state()

    def reset_state(self) -> None:
        model = copy_model(self._initial, self._home)
        counter = CallCounter()
        switches = {
            name: Switch(model.get_submodule(name), [runner], name, counter, gradients_are_off=True)
            for name, runner in self._runners.items()
        }
        for name, switch in switches.items():
            switch.watch.start(self._shared[name])
        with self._lock:
            self._outside.install()
            self.model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        parameters = self._parameters
        given = {*parameters.positional[: len(args)], *kwargs}
        kept = {name: builder(parameters.arguments[name])(parameters.kept) for name in parameters.optional - given}
        with self._lock, torch.no_grad():
            return self.model(*args, **kwargs, **kept)

    def replay(self, model: Callable[..., Any] | None = None) -> list[tuple[str, Feed, Feed]]:
        self.reset_state()
        found = []
        with Visit(self.model, self._outside):
            for label, tensors, expected in self._replays:
                given = {key: item.to(self._device, copy=True) for key, item in tensors.items()}
                args, kwargs = self._parameters.split(self._parameters.build(given))
                result = (self if model is None else model)(*args, **kwargs)
                found.append((label, as_feed(tensors_in(result)), expected))
        return found
