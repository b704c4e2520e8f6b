"""`torch.compile(model, backend="onnxtrt")`, found through the package's entry point."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from onnxtrt.capture.writes import Contents
from onnxtrt.errors import InputError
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
    return _Compiled(torch.fx.GraphModule(graph, graph.graph), options)  # Dynamo's rewrites itself at its first call


class _Compiled:
    """Dynamo passes the weights as arguments and gives no ranges for sizes.

    So the weights are bound into the graph, which is converted for each shape at its first call, and again when the
    values of the weights change.
    """

    def __init__(self, graph: torch.fx.GraphModule, options: Mapping[str, Any]) -> None:
        self._graph, self._options = graph, options
        self._variants: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._weights: dict[tuple[int, ...], Contents] = {}

    def __call__(self, *args: Any) -> Any:
        if torch.is_grad_enabled() and any(getattr(arg, "requires_grad", False) for arg in args):
            raise InputError("the onnxtrt backend computes no gradients. Call the model under torch.no_grad().")
        key = tuple(map(_form, args)), self._contents(args).digest()
        data = [arg for arg in args if _is_data(arg)]
        if key not in self._variants:
            if len(self._variants) >= MAX_VARIANTS:
                del self._variants[next(iter(self._variants))]
            self._variants[key] = convert(_Bound(self._graph, args), tuple(data), **self._options)
        return self._variants[key](*data)

    def _contents(self, args: Sequence[Any]) -> Contents:
        """Models of one class share a graph. `Contents` keeps the weights alive, so their identities stay theirs."""
        weights = [arg for arg in args if isinstance(arg, torch.nn.Parameter)]
        if (key := tuple(map(id, weights))) not in self._weights:
            if len(self._weights) >= MAX_VARIANTS:
                del self._weights[next(iter(self._weights))]
            self._weights[key] = Contents([*weights, *self._graph.parameters(), *self._graph.buffers()])
        return self._weights[key]


class _Bound(torch.nn.Module):
    """The graph as a function of its data alone."""

    def __init__(self, graph: torch.fx.GraphModule, args: Sequence[Any]) -> None:
        super().__init__()
        self.graph = graph
        self.is_data = [_is_data(arg) for arg in args]
        for index, arg in enumerate(args):
            if not self.is_data[index]:
                # A copy, since this conversion serves again when the weights get their present values back.
                setattr(self, f"bound_{index}", copy.deepcopy(arg))
        self.training = False

    def forward(self, *data: torch.Tensor) -> Any:
        given = iter(data)
        args = [next(given) if flag else getattr(self, f"bound_{index}") for index, flag in enumerate(self.is_data)]
        return self.graph(*args)


def _is_data(arg: Any) -> bool:
    """Buffers count as data, so that what the graph writes into them reaches the user's model."""
    return isinstance(arg, torch.Tensor) and not isinstance(arg, torch.nn.Parameter)


def _form(arg: Any) -> Any:
    if _is_data(arg):
        return arg.shape, arg.dtype, arg.device
    return None if isinstance(arg, torch.Tensor) else arg
