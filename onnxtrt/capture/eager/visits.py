"""Running a model without changing the closures, globals and class attributes that it shares with the user's.

A sandbox keeps its own version of the holders that its calls have changed. That version is in place only while the
model runs.
"""

from __future__ import annotations

import copy
import dataclasses
import types
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from onnxtrt.capture.eager import slots
from onnxtrt.capture.eager.copies import storage_id
from onnxtrt.capture.eager.outside import Holder, around, joined_label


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
        memo: dict[int, Any] = {}
        for key, contents in self._before.items():
            # An iterator cannot be wound back, so the model gets a copy.
            if copies := {name: copy.deepcopy(item, memo) for name, item in contents.items() if slots.is_opaque(item)}:
                self.reach.holders[key].write(contents | copies)
        return self

    def before_write(self, targets: set[int]) -> None:
        """Call this before the model writes to the memory that has these `storage_id`s."""
        for tensor, label in self.reach.tensors:
            if storage_id(tensor) in targets and id(tensor) not in self._written:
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

    def _change(self, holder: Holder, name: Any, old: dict[Any, Any], new: dict[Any, Any]) -> Change | None:
        before, after = (slots.walk(side[name]) if name in side else {} for side in (old, new))
        is_python = slots.outline(before) != slots.outline(after)
        if not is_python and not slots.tensors(after):
            return None
        label = holder.label if isinstance(holder.target, types.CellType) else joined_label(holder.label, name)
        return Change(label, is_python, holder.key in self._observations, list(slots.tensors(before).values()))
