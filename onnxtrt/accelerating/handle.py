"""`fast.onnxtrt`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from onnxtrt.accelerating.built import Built
from onnxtrt.accelerating.standin import copy_of, state_of, weight_groups
from onnxtrt.accelerating.wiring import StandIn
from onnxtrt.capture.hosting.switch import NO_COPIES, CallCounter
from onnxtrt.capture.weights import checked_weights, install
from onnxtrt.errors import InputError
from onnxtrt.report import Report
from onnxtrt.runtime import archive
from onnxtrt.runtime.model import NOT_UPDATABLE, first_call_notice


class Handle:
    """With `__slots__`, it is closed to what walks through the model that holds it."""

    __slots__ = ("_shared",)

    def __init__(self, built: Built) -> None:
        self._shared = shared = _Shared(built)
        shared.stand_in = StandIn(built.wiring, shared.counter, self, self._load_state_dict)

    @property
    def report(self) -> Report:
        """What was done and checked, for the whole job."""
        return self._shared.built.contents.report

    def calls(self) -> dict[str, int]:
        """How many calls of the converted modules have run in "tensorrt", and how many in "torch"."""
        return dict(self._shared.counter.counts)

    def save(self, path: archive.File) -> None:
        """Write a `.onnxtrt` file, for `onnxtrt.load(path, into=subject)`."""
        if isinstance(path, str | os.PathLike) and Path(path).suffix.lower() != ".onnxtrt":
            raise InputError(f"a job has Python around its engines, so it cannot be {path}. End the name in .onnxtrt.")
        archive.write(path, self._shared.built.contents)

    def update_weights(self, state_dict: Mapping[str, Any]) -> None:
        """Take new weights, and check the job with them. If that fails, the old ones go on serving.

        For an object that holds several modules, a key begins with the module's path, as in `unet.conv_in.weight`,
        and a module that has no key keeps its weights.
        """
        shared = self._shared
        if shared.built.update is None:
            raise InputError(NOT_UPDATABLE)
        with torch.inference_mode(False):
            groups = weight_groups(subject := copy_of(shared.built.subject))
            given = state_dict if isinstance(state_dict, Mapping) else {}
            named = [group for group in groups if not group.keys().isdisjoint(given)] or groups
            values = checked_weights(state_dict, {key: tensor for group in named for key, tensor in group.items()})
            install(state_of(subject), values)
            built = shared.built.update(subject)
            shared.stand_in.rewire(built.wiring, lambda copy: install(state_of(copy), values))
        shared.built = built

    def _load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """A module's own would write into the weights that it shares with the original, and not into the engines."""
        self.update_weights(state_dict)
        return torch.nn.Module().load_state_dict({})  # which says that no key was missing or unexpected

    def __reduce__(self) -> Any:
        raise InputError(NO_COPIES)


class _Shared:
    """What changes is kept apart, so that the handle looks the same to those who watch the model's attributes."""

    stand_in: StandIn

    def __init__(self, built: Built) -> None:
        self.built, self.counter = built, CallCounter(first_call_notice(built.contents.parts, built.target))


def stand_in_for(built: Built) -> Any:
    return Handle(built)._shared.stand_in.subject
