"""Making a stand-in: a copy of the subject whose converted modules call their engines."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from onnxtrt.accelerating.standin import copy_of, modules_of
from onnxtrt.capture.hosting.switch import CallCounter, Switch, replace_method
from onnxtrt.capture.hosting.unread import Unread
from onnxtrt.capture.hosting.watching import surroundings

if TYPE_CHECKING:
    from onnxtrt.generation.generator import Engines, Generator, Teacher


@dataclasses.dataclass(frozen=True)
class ConvertedModule:
    """The names of its parts, and the attributes that they do not depend on."""

    parts: Sequence[str]
    unread: Unread


@dataclasses.dataclass(frozen=True, eq=False)
class Wiring:
    """`subject` is a private copy. `runners` run the parts of the modules in `switches`.

    `generators` has the engines of each module that generates text.
    """

    subject: Any
    switches: Mapping[str, ConvertedModule]
    runners: Mapping[str, Callable[..., Any]]
    generators: Mapping[str, Engines]


class StandIn:
    """`subject` is what the user gets, with `handle` as its attribute `onnxtrt`."""

    def __init__(
        self,
        wiring: Wiring,
        counter: CallCounter,
        handle: object = None,
        load_state_dict: Callable[..., Any] | None = None,
        teachers: Mapping[str, Teacher] | None = None,
    ) -> None:
        self.subject = copy_of(wiring.subject)
        modules = modules_of(self.subject)
        shared = {name: surroundings(modules[name]) for name in {*wiring.switches, *wiring.generators}}
        self._switches = {
            name: Switch(modules[name], [], name, counter, unread=each.unread) for name, each in wiring.switches.items()
        }
        self._generators: dict[str, Generator] = {}
        for name, engines in wiring.generators.items():
            from onnxtrt.generation import generator

            has_switch, teacher = name in wiring.switches, (teachers or {}).get(name)
            self._generators[name] = generator.Generator(modules[name], engines, name, counter, has_switch, teacher)
        vars(self.subject)["onnxtrt"] = handle
        if load_state_dict and isinstance(self.subject, torch.nn.Module):
            replace_method(self.subject, "load_state_dict", load_state_dict)
        self._connect(wiring)
        self._watches = [(name, each.watch) for name, each in self._switches.items()]
        self._watches += [(name, each.watch) for name, each in self._generators.items()]
        for name, watch in self._watches:  # last, since the above changes attributes
            watch.start(shared[name])

    def rewire(self, wiring: Wiring, install_weights: Callable[[Any], None]) -> None:
        """A module whose other attributes have been changed goes on running in PyTorch."""
        intact = [watch for _, watch in self._watches if watch.has_same_attributes()]
        install_weights(self.subject)
        self._connect(wiring)
        for watch in intact:
            watch.restart()

    def _connect(self, wiring: Wiring) -> None:
        for name, switch in self._switches.items():
            switch.runners = [wiring.runners[part] for part in wiring.switches[name].parts]
        for name, generator in self._generators.items():
            generator.use(wiring.generators[name])
