"""`torch.compile(model, backend="onnxtrt")`, found through the package's entry point."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from onnxtrt.capture.arguments import describe_call
from onnxtrt.capture.eager.sandbox import Sandbox
from onnxtrt.capture.hosting.writes import WriteDetector
from onnxtrt.errors import InputError, OnnxTrtError
from onnxtrt.fx.modules import detach_for_data
from onnxtrt.pipeline import convert
from onnxtrt.samples.ranges import FEWEST_TOKENS, rounded_up

_OPTIONS = ("precision", "tolerance", "fallback")
MAX_VARIANTS = 32
_SMALLEST = 2  # Dynamo makes another graph for the sizes 0 and 1

Symbols = Sequence[Sequence[str | None]]  # for each argument: of a tensor's dynamic sizes, or of a dynamic number


def compile_graph(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """For inference. `options` may hold `convert`'s precision, tolerance and fallback."""
    options = dict(options or {})
    if unknown := options.keys() - set(_OPTIONS):
        raise InputError(f"the onnxtrt backend has no option {sorted(unknown)}. It takes {', '.join(_OPTIONS)}.")
    detach_for_data(graph.graph)
    symbols = [_symbols_of(node.meta.get("example_value")) for node in graph.graph.find_nodes(op="placeholder")]
    return _Compiled(torch.fx.GraphModule(graph, graph.graph), options, symbols)  # Dynamo's changes at its first call


@dataclasses.dataclass(frozen=True)
class _Variant:
    """`most` has the largest size of each dynamic (argument, axis). `model` is None if that range did not convert."""

    most: Mapping[tuple[int, int], int]
    model: Callable[..., Any] | None = None

    def is_outgrown_by(self, args: Sequence[Any]) -> bool:
        return self.model is not None and any(args[i].shape[axis] > size for (i, axis), size in self.most.items())


class _Compiled:
    """Dynamo passes the weights as arguments and gives no ranges for sizes.

    So the weights are bound into the graph, which is converted at its first call, and again when their values change.
    The sizes that Dynamo has made dynamic get a range with room to grow, and a wider one when a call outgrows it.
    """

    def __init__(self, graph: torch.fx.GraphModule, options: Mapping[str, Any], symbols: Symbols) -> None:
        self._graph, self._options, self._symbols = graph, options, symbols
        self._variants: dict[tuple[Any, ...], _Variant] = {}
        self._weights: dict[tuple[int, ...], WriteDetector] = {}
        self._is_data: list[bool] | None = None

    def __call__(self, *args: Any) -> Any:
        if torch.is_grad_enabled() and any(getattr(arg, "requires_grad", False) for arg in args):
            raise InputError("the onnxtrt backend computes no gradients. Call the model under torch.no_grad().")
        if self._is_data is None:
            self._is_data = _find_data(self._graph, args)
        data, weights = list(itertools.compress(args, self._is_data)), self._detector(args, self._is_data).digest()
        dynamic, sizes = _dynamic_axes(self._symbols, self._is_data)
        fixed = tuple(map(_form, args, self._is_data)), weights
        if dynamic and fixed not in self._variants:
            forms = [
                _form(arg, flag, dynamic.get(index, ()))
                for index, (arg, flag) in enumerate(zip(args, self._is_data, strict=True))
            ]
            key = tuple(None if index in sizes else form for index, form in enumerate(forms)), weights
            # If a range does not convert, or does not serve this call, the call gets engines for its own shapes.
            with contextlib.suppress(OnnxTrtError):
                if (variant := self._variants.get(key)) is None or variant.is_outgrown_by(args):
                    variant = self._convert(key, args, self._is_data, dynamic, sizes)
                if variant.model is not None:
                    return variant.model(*data)
        model = (self._variants.get(fixed) or self._convert(fixed, args, self._is_data, {}, {})).model
        assert model is not None
        return model(*data)

    def _convert(
        self,
        key: tuple[Any, ...],
        args: Sequence[Any],
        is_data: Sequence[bool],
        dynamic: Mapping[int, Sequence[int]],
        sizes: Mapping[int, tuple[int, int]],
    ) -> _Variant:
        earlier = self._variants.pop(key, _Variant({})).most
        if len(self._variants) >= MAX_VARIANTS:
            del self._variants[next(iter(self._variants))]
        most = {
            (index, axis): _room(args[index], axis, earlier.get((index, axis), 0))
            for index, axes in dynamic.items()
            for axis in axes
        }
        for (index, axis), size in list(most.items()):  # axes with one symbol need one range
            alike = [other for other in most if self._symbols[other[0]][other[1]] == self._symbols[index][axis]]
            most[index, axis] = max(size, *map(most.__getitem__, alike))
        shapes = {
            f"data.{number}": (
                tuple(_SMALLEST if (index, axis) in most else size for axis, size in enumerate(args[index].shape)),
                tuple(args[index].shape),
                tuple(most.get((index, axis), size) for axis, size in enumerate(args[index].shape)),
            )
            for number, index in enumerate(itertools.compress(range(len(args)), is_data))
        }
        if most:  # a failure is remembered, so that it costs one attempt
            self._variants[key] = _Variant(most)
        data = tuple(itertools.compress(args, is_data))
        model = convert(_Bound(self._graph, args, is_data, sizes), data, shapes=shapes, **self._options)
        variant = self._variants[key] = _Variant(most, model)
        return variant

    def _detector(self, args: Sequence[Any], is_data: Sequence[bool]) -> WriteDetector:
        """Models of one class share a graph. A detector keeps its weights alive, so their ids are not reused."""
        weights = [arg for arg, flag in zip(args, is_data, strict=True) if not flag and isinstance(arg, torch.Tensor)]
        if (key := tuple(map(id, weights))) not in self._weights:
            if len(self._weights) >= MAX_VARIANTS:
                del self._weights[next(iter(self._weights))]
            self._weights[key] = WriteDetector([*weights, *self._graph.parameters(), *self._graph.buffers()])
        return self._weights[key]


class _Bound(torch.nn.Module):
    """The graph as a function of its data alone. `sizes` has the (argument, axis) that some numbers are the size of."""

    def __init__(
        self,
        graph: torch.fx.GraphModule,
        args: Sequence[Any],
        is_data: Sequence[bool],
        sizes: Mapping[int, tuple[int, int]],
    ) -> None:
        super().__init__()
        self.graph = graph
        self.is_data, self.sizes = list(is_data), dict(sizes)
        for index, arg in enumerate(args):
            if not self.is_data[index]:
                # A copy, since this conversion is used again if the weights return to their present values.
                setattr(self, f"bound_{index}", copy.deepcopy(arg))
        self.training = False

    def forward(self, *data: torch.Tensor) -> Any:
        given = iter(data)
        args = [next(given) if flag else getattr(self, f"bound_{index}") for index, flag in enumerate(self.is_data)]
        for index, (tensor, axis) in self.sizes.items():
            args[index] = args[tensor].shape[axis]
        return self.graph(*args)


def _find_data(graph: torch.fx.GraphModule, args: Sequence[Any]) -> list[bool]:
    """Buffers count as data, and so do weights that the graph writes to, so that the writes reach the user's model."""
    is_tensor = [isinstance(arg, torch.Tensor) for arg in args]
    tensors = tuple(itertools.compress(args, is_tensor))
    sandbox = Sandbox(_Bound(graph, args, is_tensor, {}), share_weights=False)
    parameters, named = describe_call(sandbox.model, (tensors, {}))
    run = sandbox.attempt(parameters, named)
    written = {id(tensor) for name, tensor in zip(named, tensors, strict=True) if run and name in run.written}
    return [
        flag and (id(arg) in written or not isinstance(arg, torch.nn.Parameter))
        for arg, flag in zip(args, is_tensor, strict=True)
    ]


def _symbols_of(example: Any) -> list[str | None]:
    sizes = example.shape if isinstance(example, torch.Tensor) else [example]
    return [str(size) if isinstance(size, torch.SymInt) and not str(size).isdigit() else None for size in sizes]


def _dynamic_axes(symbols: Symbols, is_data: Sequence[bool]) -> tuple[dict[int, list[int]], dict[int, tuple[int, int]]]:
    """Those of each argument that is data, and the (argument, axis) that each of the numbers is the size of."""
    axes = {
        i: [axis for axis, name in enumerate(names) if name]
        for i, names in enumerate(symbols)
        if is_data[i] and any(names)
    }
    places = {symbols[index][axis]: (index, axis) for index, each in axes.items() for axis in each}
    numbers = ((index, names[0]) for index, names in enumerate(symbols) if not is_data[index] and len(names) == 1)
    return axes, {index: places[name] for index, name in numbers if name in places}


def _room(tensor: torch.Tensor, axis: int, earlier: int) -> int:
    """A batch or a text can be much longer for little; the sides of an image multiply."""
    size = rounded_up(tensor.shape[axis])
    if tensor.shape[axis] <= earlier:
        return earlier
    return 2 * size if tensor.dim() > 3 else max(4 * size, FEWEST_TOKENS)


def _form(arg: Any, is_data: bool, dynamic: Sequence[int] = ()) -> Any:
    if is_data:
        return tuple(None if axis in dynamic else size for axis, size in enumerate(arg.shape)), arg.dtype, arg.device
    return None if isinstance(arg, torch.Tensor) else arg
