"""Eager PyTorch on a private copy of the model on the CPU: the reference for everything else."""

from __future__ import annotations

import contextlib
import dataclasses
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from onnxtrt.capture.arguments import private
from onnxtrt.capture.eager import slots
from onnxtrt.capture.eager.copies import copy_model, storage_id
from onnxtrt.capture.eager.modes import OnCpu, Watcher
from onnxtrt.capture.eager.slots import Path
from onnxtrt.capture.eager.visits import Change, Version, Visit
from onnxtrt.core.tolerances import is_close
from onnxtrt.runtime.calling.layout import Describer, Layout, Tensors, builder
from onnxtrt.runtime.calling.python import Parameters


@dataclasses.dataclass(frozen=True, eq=False)
class EagerRun:
    """One call. `arguments` and `inputs` are as the call left them, and `written` names the inputs that it wrote to.

    Of what the model holds, `reshaped` has the Python values and shapes that changed, `moved` the tensors that were
    replaced or written, `in_place` those that were written, and `tainted` those computed from the inputs' values.
    `generators_used` names the sources of its random numbers: "torch", and "python" for NumPy's and Python's own.
    `outside` has what it changed outside the model, and `recalled` those of the changes that it read first.
    `raised` has the places at which the model caught an operator's error.
    """

    result: Any
    arguments: Mapping[str, Any]
    inputs: Tensors
    written: frozenset[str]
    reshaped: list[Path]
    moved: list[Path]
    in_place: list[Path]
    tainted: list[Path]
    generators_used: frozenset[str]
    is_foreign: bool
    outside: Sequence[Change]
    recalled: Sequence[Change]
    raised: frozenset[str]

    @property
    def has_memory(self) -> bool:
        """Whether the call changed something that the model holds."""
        return bool(self.reshaped or self.moved)

    def outcome(self) -> tuple[Layout, Tensors]:
        describer = Describer()
        return describer.describe((self.result, self.arguments), ""), describer.tensors

    def agrees_with(self, other: EagerRun) -> bool:
        (layout, tensors), (other_layout, others) = self.outcome(), other.outcome()
        return layout == other_layout and all(is_close(tensor, others[name]) for name, tensor in tensors.items())


class Stopwatch:
    seconds = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - start


class Sandbox:
    """A copy of a model that can be called, and forked to keep its present state. `watcher` is its latest call's."""

    def __init__(self, model: torch.nn.Module, share_weights: bool, stopwatch: Stopwatch | None = None) -> None:
        self.stopwatch = stopwatch or Stopwatch()
        self.model = copy_model(model, torch.device("cpu"), share_weights)
        self.outside = Version()
        self._share_weights = share_weights
        self._protected = set(map(storage_id, self.model.parameters())) if share_weights else set()

    def fork(self, module: str = "") -> Sandbox:
        duplicate = Sandbox(self.model.get_submodule(module), self._share_weights, self.stopwatch)
        duplicate.outside = self.outside
        return duplicate

    def run(
        self, parameters: Parameters, tensors: Mapping[str, torch.Tensor], seed: int = 0, aliased: Sequence[str] = ()
    ) -> EagerRun:
        """Call the model on copies of the tensors, with one copy for all in `aliased`. Raises what the model raises."""
        inputs = private(tensors)
        inputs |= dict.fromkeys(aliased, inputs[aliased[0]]) if aliased else {}
        arguments = parameters.build(inputs)
        args, kwargs = parameters.split(arguments)
        before = slots.walk(self.model)
        outline, old = slots.outline(before), slots.tensors(before)
        memory = {path: storage_id(tensor) for path, tensor in old.items()}
        with seeded(seed), torch.no_grad(), Visit(self.model, self.outside) as visit:
            self.watcher = watcher = Watcher(self._protected, inputs.values(), visit.before_write)
            start = _generator_states()
            with OnCpu() as on_cpu, watcher, self.stopwatch.running():
                result = self.model(*args, **kwargs)
            generators_used = frozenset(name for name, state in _generator_states().items() if state != start[name])
            after = slots.walk(self.model)
            new = {path: storage_id(tensor) for path, tensor in slots.tensors(after).items()}
            result = _detached(result, {*new.values(), *(storage_id(tensor) for tensor, _ in visit.reach.tensors)})
        self.outside = visit.version
        in_place = [path for path in old if memory[path] in watcher.written]
        moved = [path for path in new if after[path] is not old.get(path) or new[path] != memory[path]]
        moved += [path for path in in_place if path in new and path not in moved]
        return EagerRun(
            result,
            arguments,
            inputs,
            frozenset(name for name, tensor in inputs.items() if storage_id(tensor) in watcher.written),
            slots.differences(outline, slots.outline(after)),
            moved,
            in_place,
            [path for path in moved if new[path] in watcher.tainted],
            generators_used,
            on_cpu.is_foreign or watcher.is_foreign,
            visit.changes,
            [change for change in visit.changes if not watcher.read.isdisjoint(map(storage_id, change.old))],
            frozenset(on_cpu.raised),
        )

    def attempt(
        self, parameters: Parameters, tensors: Mapping[str, torch.Tensor], aliased: Sequence[str] = ()
    ) -> EagerRun | None:
        """None if the model does not accept these inputs. Its state may have advanced even so."""
        try:
            return self.run(parameters, tensors, aliased=aliased)
        except Exception:
            return None


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the CPU's global generators, and puts them back afterwards."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


def _generator_states() -> dict[str, Any]:
    _, key, position, *_ = np.random.get_state()
    python = np.asarray(key).tobytes(), position, random.getstate()
    return {"torch": torch.get_rng_state().numpy().tobytes(), "python": python}


def _detached(result: Any, held: set[int]) -> Any:
    """The result as it is now: the model may keep parts of it, and change them in its next call."""
    describer = Describer(merge=True)
    layout = describer.describe(result, "")
    tensors = {name: item.clone() if storage_id(item) in held else item for name, item in describer.tensors.items()}
    return builder(layout)(tensors)
