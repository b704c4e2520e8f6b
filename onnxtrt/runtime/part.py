"""One converted graph: the data that can be saved, and the callable that is made from it."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from onnxtrt.core.network import Feed, Network
from onnxtrt.core.padding import Padding
from onnxtrt.core.program import Call, Convention, State, carried_outputs
from onnxtrt.core.segments import TENSORRT, Plan, Segment
from onnxtrt.core.signature import Signature
from onnxtrt.core.tensors import as_tensors, dtype_name, to_numpy
from onnxtrt.kernels.registry import OWN_DOMAIN
from onnxtrt.runtime.counts import Trimmer
from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.indices import IndexCheck

_FORMS_REMEMBERED = 1024  # combinations of the inputs' shapes and types that need no second check


@dataclasses.dataclass(frozen=True, eq=False)
class BuiltPart:
    """`network` is the whole repaired graph. `feeds` are the calls that it was validated on, for a later rebuild."""

    name: str
    network: Network
    segments: Sequence[Segment]
    signature: Signature
    outputs: Mapping[str, torch.dtype]
    convention: Convention
    state: Sequence[State]
    calls: Mapping[str, Call]
    feeds: Sequence[Feed]
    padding: Padding | None = None
    original: Network | None = None  # if `outputs` has the counts of a detector, the graph from before it had them
    bare_plan: Plan | None = None  # of the model as one engine, if something else serves

    @property
    def has_other_kernels(self) -> bool:
        """Whether the model is one engine, and yet hands some layers to faster kernels."""
        return any(node.domain == OWN_DOMAIN for segment in self.segments for node in segment.network.nodes)

    @property
    def reported_segments(self) -> Sequence[Segment]:
        return [Segment(TENSORRT, self.network, plan=self.bare_plan)] if self.has_other_kernels else self.segments

    @property
    def is_one_engine(self) -> bool:
        return [segment.backend for segment in self.reported_segments] == [TENSORRT]


class PartRunner:
    """Called like the model or submodule that it was made from, from any thread."""

    def __init__(self, part: BuiltPart, executor: Executor, home: torch.device) -> None:
        self.part, self.executor = part, executor
        self._home = home
        self._lock, self._check_lock = threading.Lock(), threading.Lock()
        self._accepted: set[tuple[Any, ...]] = set()
        self._trim = part.original and Trimmer(part.original, part.calls, part.outputs, executor.device)
        outputs = self._trim.outputs if self._trim else part.outputs
        self._indices = IndexCheck(part.network, part.calls, outputs, carried_outputs(part.state, part.convention))
        self.reset_state()
        executor.warm_up(part.feeds, is_whole=not part.name)

    def reset_state(self) -> None:
        with self._lock:
            self._state = {state.input: state.initial for state in self.part.state}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        part = self.part
        values = part.convention.bind(args, kwargs)
        place = next(iter(values.values())).device if values else self._home
        if part.state:
            with self._lock:
                outputs = self._run(values | self._state, place)
                self._advance(outputs)
        else:
            outputs = self._run(values, place)
        if place != self.executor.device:
            outputs = {name: tensor.to(place) for name, tensor in outputs.items()}
        return part.convention.finish(outputs, args, kwargs)

    def run_feed(self, feed: Feed) -> Feed:
        """The graph alone: the caller supplies the state, and checks the inputs."""
        values = as_tensors(feed)
        outputs = self._trim(values, self.executor(values)) if self._trim else self.executor(values)
        return {name: to_numpy(tensor) for name, tensor in outputs.items()}

    def _run(self, values: dict[str, torch.Tensor], place: torch.device) -> dict[str, torch.Tensor]:
        for name, tensor in values.items():
            if tensor.requires_grad:
                values[name] = tensor.detach()
        form = tuple([(name, tensor.shape, tensor.dtype) for name, tensor in values.items()])
        if form not in self._accepted:
            self._accept(form)
        outputs, indices = self.executor(values), self._indices
        if self._trim:
            outputs = self._trim(values, outputs)
        if indices.is_needed_on_gpu or (indices.is_needed_on_cpu and place.type == "cpu"):
            with self._check_lock:
                indices(values, outputs)
        return outputs

    def _accept(self, form: tuple[Any, ...]) -> None:
        shapes = {name: shape for name, shape, _ in form}
        self.part.signature.check(shapes, {name: dtype_name(dtype) for name, _, dtype in form})
        if len(self._accepted) < _FORMS_REMEMBERED:
            self._accepted.add(form)

    def _advance(self, outputs: Mapping[str, torch.Tensor]) -> None:
        for tensor in self._state.values():
            if tensor.is_cuda:  # it may have been made on another stream, which would reuse it too early
                tensor.record_stream(torch.cuda.current_stream(tensor.device))
        self._state = {state.input: outputs[state.output] for state in self.part.state}
