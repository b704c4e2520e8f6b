"""The calls that a submodule gets, and the ranges of shapes that follow from them."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import torch

from onnxtrt.capture.arguments import Arguments, describe_call
from onnxtrt.capture.eager.sandbox import Sandbox
from onnxtrt.capture.graph import CaptureRequest
from onnxtrt.capture.trials import feeds_at
from onnxtrt.core.signature import Shape, ShapeRange
from onnxtrt.errors import InputError
from onnxtrt.runtime.calling.layout import Tensors
from onnxtrt.runtime.calling.python import Parameters

_CALLS_ALIKE = 2
_CALLS_KEPT = 8
_MIN_ROWS = 128


@dataclasses.dataclass(frozen=True, eq=False)
class InnerCall:
    """`given` says that it comes from the user's own data. `outer` numbers the whole model's call that made it."""

    parameters: Parameters
    tensors: Tensors
    given: bool
    outer: int = 0

    def arguments(self) -> Arguments:
        return self.parameters.split(self.parameters.build(self.tensors))

    def is_like(self, other: InnerCall) -> bool:
        """Whether one graph with dynamic shapes could serve both."""
        kinds = [{name: (item.dim(), item.dtype) for name, item in call.tensors.items()} for call in (self, other)]
        return self.parameters.arguments == other.parameters.arguments and kinds[0] == kinds[1]

    def shapes(self) -> dict[str, Shape]:
        return {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}


@dataclasses.dataclass(eq=False)
class SubmoduleCalls:
    """The calls of one submodule. `sized_by_data` says that the data decides how many rows they have."""

    sized_by_data: bool
    calls: list[InnerCall] = dataclasses.field(default_factory=list)

    def add(self, module: torch.nn.Module, arguments: Arguments, given: bool, outer: int = 0) -> None:
        """Each of the user's own calls leaves at least one, since calibration needs them all."""
        with contextlib.suppress(InputError):
            call = InnerCall(*describe_call(module, arguments), given, outer)
            alike = [other for other in self.calls if other.is_like(call) and other.shapes() == call.shapes()]
            if len(alike) < _CALLS_ALIKE or (given and all(other.outer != outer for other in alike)):
                self.calls.append(call)

    def request(self, name: str, start: Sandbox) -> CaptureRequest | None:
        """What to capture: the calls that one graph could serve along with the first. None if they hold no tensor."""
        alike = [call for call in self.calls if call.is_like(self.calls[0])]
        calls = [call for call in alike if all(tensor.numel() for tensor in call.tensors.values())]
        if alike and not calls and self.sized_by_data:
            calls = list(itertools.islice(_with_rows(alike[0], start), 1))
        calls = calls or alike
        if not calls or not calls[0].tensors:
            return None
        ranges = {key: self._range([call.shapes()[key] for call in calls]) for key in calls[0].tensors}
        firsts = {call.outer: call for call in reversed(calls) if call.given}.values()
        kept = [call for place, call in enumerate(calls) if place < _CALLS_KEPT or call in firsts]
        given = sum(call.given for call in kept)
        return CaptureRequest(name, start, kept[0].parameters, [call.tensors for call in kept], given, ranges)

    def _range(self, shapes: Sequence[Shape]) -> ShapeRange:
        axes = list(zip(*shapes, strict=True))
        low, high = [min(sizes) for sizes in axes], [max(sizes) for sizes in axes]
        if self.sized_by_data and axes:
            # No run shows how many proposals or detections there can be, so leave room.
            low[0], high[0] = min(low[0], 1), max(_MIN_ROWS, 1 << (high[0] - 1).bit_length())
        return tuple(low), shapes[0], tuple(high)


def _with_rows(empty: InnerCall, start: Sandbox) -> Iterator[InnerCall]:
    """Made-up calls for a submodule that the data has only ever sent no rows."""
    shapes = {name: (shape[0] or 2, *shape[1:]) if shape else () for name, shape in empty.shapes().items()}
    for tensors in feeds_at(empty.tensors, shapes):
        if start.fork().attempt(empty.parameters, tensors):
            yield InnerCall(empty.parameters, tensors, False)
