"""`torch.compile(model, backend="onnxtrt")`, found through the package's entry point."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from onnxtrt.capture.arguments import describe_call
from onnxtrt.capture.eager.sandbox import Sandbox
from onnxtrt.capture.hosting.writes import WriteDetector
from onnxtrt.errors import InputError
from onnxtrt.fx.modules import detach_for_data
from onnxtrt.pipeline import convert

_OPTIONS = ("precision", "tolerance", "fallback")
MAX_VARIANTS = 32


def compile_graph(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """For inference. `options` may hold `convert`'s precision, tolerance and fallback."""
    options = dict(options or {})
    if unknown := options.keys() - set(_OPTIONS):
        raise InputError(f"the onnxtrt backend has no option {sorted(unknown)}. It takes {', '.join(_OPTIONS)}.")
    detach_for_data(graph.graph)
    return _Compiled(torch.fx.GraphModule(graph, graph.graph), options)  # Dynamo's own module changes at its first call


class _Compiled:
    """Dynamo passes the weights as arguments and gives no ranges for sizes.

    So the weights are bound into the graph, which is converted for each shape at its first call, and again when the
    values of the weights change.
    """

    def __init__(self, graph: torch.fx.GraphModule, options: Mapping[str, Any]) -> None:
        self._graph, self._options = graph, options
        self._variants: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._weights: dict[tuple[int, ...], WriteDetector] = {}
        self._is_data: list[bool] | None = None

    def __call__(self, *args: Any) -> Any:
        if torch.is_grad_enabled() and any(getattr(arg, "requires_grad", False) for arg in args):
            raise InputError("the onnxtrt backend computes no gradients. Call the model under torch.no_grad().")
        if self._is_data is None:
            self._is_data = _find_data(self._graph, args)
        key = tuple(map(_form, args, self._is_data)), self._detector(args, self._is_data).digest()
        data = list(itertools.compress(args, self._is_data))
        if key not in self._variants:
            if len(self._variants) >= MAX_VARIANTS:
                del self._variants[next(iter(self._variants))]
            self._variants[key] = convert(_Bound(self._graph, args, self._is_data), tuple(data), **self._options)
        return self._variants[key](*data)

    def _detector(self, args: Sequence[Any], is_data: Sequence[bool]) -> WriteDetector:
        """Models of one class share a graph. A detector keeps its weights alive, so their ids are not reused."""
        weights = [arg for arg, flag in zip(args, is_data, strict=True) if not flag and isinstance(arg, torch.Tensor)]
        if (key := tuple(map(id, weights))) not in self._weights:
            if len(self._weights) >= MAX_VARIANTS:
                del self._weights[next(iter(self._weights))]
            self._weights[key] = WriteDetector([*weights, *self._graph.parameters(), *self._graph.buffers()])
        return self._weights[key]


class _Bound(torch.nn.Module):
    """The graph as a function of its data alone."""

    def __init__(self, graph: torch.fx.GraphModule, args: Sequence[Any], is_data: Sequence[bool]) -> None:
        super().__init__()
        self.graph = graph
        self.is_data = list(is_data)
        for index, arg in enumerate(args):
            if not self.is_data[index]:
                # A copy, since this conversion is used again if the weights return to their present values.
                setattr(self, f"bound_{index}", copy.deepcopy(arg))
        self.training = False

    def forward(self, *data: torch.Tensor) -> Any:
        given = iter(data)
        args = [next(given) if flag else getattr(self, f"bound_{index}") for index, flag in enumerate(self.is_data)]
        return self.graph(*args)


def _find_data(graph: torch.fx.GraphModule, args: Sequence[Any]) -> list[bool]:
    """Buffers count as data, and so do weights that the graph writes to, so that the writes reach the user's model."""
    is_tensor = [isinstance(arg, torch.Tensor) for arg in args]
    tensors = tuple(itertools.compress(args, is_tensor))
    sandbox = Sandbox(_Bound(graph, args, is_tensor), share_weights=False)
    parameters, named = describe_call(sandbox.model, (tensors, {}))
    run = sandbox.attempt(parameters, named)
    written = {id(tensor) for name, tensor in zip(named, tensors, strict=True) if run and name in run.written}
    return [
        flag and (id(arg) in written or not isinstance(arg, torch.nn.Parameter))
        for arg, flag in zip(args, is_tensor, strict=True)
    ]


def _form(arg: Any, is_data: bool) -> Any:
    if is_data:
        return arg.shape, arg.dtype, arg.device
    return None if isinstance(arg, torch.Tensor) else arg
