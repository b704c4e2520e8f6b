"""Eager PyTorch on a private copy of the model: the reference for everything else."""

from __future__ import annotations

import contextlib
import dataclasses
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from onnxtrt.capture.arguments import private
from onnxtrt.capture.eager import slots
from onnxtrt.capture.eager.copies import copy_model, storage_id
from onnxtrt.capture.eager.gpu import AsOnCpu, NeedsCpu, OnGpu, functions_on_any_device
from onnxtrt.capture.eager.modes import OnCpu, Watcher
from onnxtrt.capture.eager.slots import Path
from onnxtrt.capture.eager.visits import Change, Version, Visit
from onnxtrt.capture.formats.quantised import has_packed_weights
from onnxtrt.core import true_fp32
from onnxtrt.core.tolerances import is_close
from onnxtrt.fx.memory import is_dense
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
    raised: frozenset[str] = frozenset()

    @property
    def has_memory(self) -> bool:
        """Whether the call changed something that the model holds."""
        return bool(self.reshaped or self.moved)

    @property
    def is_pure(self) -> bool:
        """Whether the call changed nothing but its arguments, and used no random numbers."""
        return not (self.has_memory or self.outside or self.generators_used)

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
    """A copy of a model that can be called, and forked to keep its present state. `watcher` is its latest call's.

    `gpu` is the one that `use_gpu` may take.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        share_weights: bool,
        stopwatch: Stopwatch | None = None,
        gpu: torch.device | None = None,
    ) -> None:
        self.model = copy_model(model, torch.device("cpu"), share_weights)
        self.stopwatch = stopwatch or Stopwatch()
        self.gpu = None if gpu is None or has_packed_weights(self.model) else gpu
        self.outside = Version()
        self._share_weights = share_weights
        self._protected = set(map(storage_id, self.model.parameters())) if share_weights else set()
        self._on_gpu: torch.nn.Module | None = None

    def fork(self, module: str = "") -> Sandbox:
        duplicate = Sandbox(self.model.get_submodule(module), self._share_weights, self.stopwatch, self.gpu)
        duplicate.outside = self.outside
        return duplicate

    @property
    def is_on_gpu(self) -> bool:
        return self._on_gpu is not None

    def use_gpu(self, sample: Tensors) -> None:
        """If the model is large, a copy on the GPU makes this sandbox's calls, until one of them changes anything."""
        size = sum(tensor.nbytes for tensor in (*self.model.parameters(), *sample.values()) if is_dense(tensor))
        if self.gpu is not None and size >= true_fp32.LEAST_BYTES:
            with contextlib.suppress(RuntimeError), self.stopwatch.running():  # it may not fit
                self._on_gpu = copy_model(self.model, self.gpu)

    def leave_gpu(self) -> None:
        self._on_gpu = None

    def run(
        self, parameters: Parameters, tensors: Mapping[str, torch.Tensor], seed: int = 0, aliased: Sequence[str] = ()
    ) -> EagerRun:
        """Call the model on copies of the tensors, with one copy for all in `aliased`. Raises what the model raises."""
        if self._on_gpu is not None:
            with contextlib.suppress(Exception, NeedsCpu):  # the CPU then says whether the model itself fails
                return self._run_on_gpu(self._on_gpu, parameters, tensors, seed, aliased)
        on_cpu = OnCpu()
        with functions_on_any_device():
            run, self.outside = self._run(self.model, [on_cpu], parameters, private(tensors), seed, aliased)
        self.leave_gpu()  # what the CPU can do and the GPU cannot is likely to come again
        return dataclasses.replace(run, is_foreign=run.is_foreign or on_cpu.is_foreign, raised=frozenset(on_cpu.raised))

    def _run_on_gpu(
        self,
        model: torch.nn.Module,
        parameters: Parameters,
        tensors: Mapping[str, torch.Tensor],
        seed: int,
        aliased: Sequence[str],
    ) -> EagerRun:
        assert self.gpu is not None
        inputs = {name: tensor.to(self.gpu) for name, tensor in private(tensors).items()}
        gpus = [self.gpu] if self.gpu.type == "cuda" else []
        with true_fp32.true_fp32(), torch.random.fork_rng(gpus), torch.autocast("cuda", enabled=False):
            before = list(map(torch.cuda.get_rng_state, gpus))
            run, _ = self._run(model, [AsOnCpu(), OnGpu(self.gpu)], parameters, inputs, seed, aliased)
            is_random = not all(map(torch.equal, before, map(torch.cuda.get_rng_state, gpus)))
        if is_random or run.is_foreign or not run.is_pure:
            raise NeedsCpu
        result, arguments, inputs = _mapped((run.result, run.arguments, run.inputs), torch.Tensor.cpu)
        return dataclasses.replace(run, result=result, arguments=arguments, inputs=inputs)

    def _run(
        self,
        model: torch.nn.Module,
        modes: Sequence[Any],
        parameters: Parameters,
        inputs: Tensors,
        seed: int,
        aliased: Sequence[str],
    ) -> tuple[EagerRun, Version]:
        """The call, and what it leaves outside the model."""
        inputs |= dict.fromkeys(aliased, inputs[aliased[0]]) if aliased else {}
        arguments = parameters.build(inputs)
        args, kwargs = parameters.split(arguments)
        before = slots.walk(model)
        outline, old = slots.outline(before), slots.tensors(before)
        memory = {path: storage_id(tensor) for path, tensor in old.items()}
        with seeded(seed), torch.no_grad(), Visit(model, self.outside) as visit:
            self.watcher = watcher = Watcher(self._protected, inputs.values(), visit.before_write)
            start = _generator_states()
            with contextlib.ExitStack() as entered:
                for context in (*modes, watcher, self.stopwatch.running()):
                    entered.enter_context(context)
                result = model(*args, **kwargs)
            generators_used = frozenset(name for name, state in _generator_states().items() if state != start[name])
            after = slots.walk(model)
            new = {path: storage_id(tensor) for path, tensor in slots.tensors(after).items()}
            # The model may keep parts of its result, and change them in its next call.
            held = {*new.values(), *(storage_id(tensor) for tensor, _ in visit.reach.tensors)}
            result = _mapped(result, lambda tensor: tensor.clone() if storage_id(tensor) in held else tensor)
        in_place = [path for path in old if memory[path] in watcher.written]
        moved = [path for path in new if after[path] is not old.get(path) or new[path] != memory[path]]
        moved += [path for path in in_place if path in new and path not in moved]
        run = EagerRun(
            result,
            arguments,
            inputs,
            frozenset(name for name, tensor in inputs.items() if storage_id(tensor) in watcher.written),
            slots.differences(outline, slots.outline(after)),
            moved,
            in_place,
            [path for path in moved if new[path] in watcher.tainted],
            generators_used,
            watcher.is_foreign,
            visit.changes,
            [change for change in visit.changes if not watcher.read.isdisjoint(map(storage_id, change.old))],
        )
        return run, visit.version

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
    return {"torch": torch.get_rng_state().numpy().tobytes(), "python": python_random_state()}


def python_random_state() -> tuple[Any, ...]:
    _, key, position, *_ = np.random.get_state()
    return np.asarray(key).tobytes(), position, random.getstate()


def _mapped(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    describer = Describer(merge=True)
    layout = describer.describe(value, "")
    return builder(layout)({name: change(tensor) for name, tensor in describer.tensors.items()})
