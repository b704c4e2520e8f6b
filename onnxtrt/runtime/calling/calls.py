"""PyTorch calls that stand in a graph as placeholder nodes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from onnxtrt.errors import ConversionError
from onnxtrt.runtime.calling.cuda_only import call_on_any_device
from onnxtrt.runtime.calling.layout import as_real

_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float32}


@dataclasses.dataclass(frozen=True)
class Slot:
    """The place of one of the node's inputs among the arguments. `kind`: tensor, complex (as pairs) or number."""

    index: int
    kind: str


@dataclasses.dataclass(frozen=True)
class Extent:
    """An output's size: (the product of some `measures` of the inputs * scale + offset) // divisor."""

    factors: tuple[int, ...]
    scale: int = 1
    offset: int = 0
    divisor: int = 1

    def of(self, measures: Sequence[Any]) -> Any:
        total = math.prod(measures[index] for index in self.factors) * self.scale + self.offset
        return total if self.divisor == 1 else total // self.divisor


Shape = tuple[Extent | None, ...]  # None where the data decides


@dataclasses.dataclass(frozen=True, eq=False)
class TorchCall:
    """`target(*args, **kwargs)`, with a Slot for each input.

    Its outputs are the tensors and numbers that it returns, then the new value of each input in `written`.
    `shapes` are the sizes that the graph was traced with, where these had to be found by experiment.
    """

    name: str
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reason: str
    written: tuple[int, ...] = ()
    shapes: tuple[Shape, ...] | None = None

    @classmethod
    def around(cls, name: str, target: Any, args: Any, kwargs: Any, reason: str) -> tuple[TorchCall, list[Any]]:
        """The call, and its inputs: the tensors and symbolic numbers among the arguments."""
        inputs: list[Any] = []

        def slot(item: Any) -> Any:
            if not isinstance(item, (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)):
                return item
            inputs.append(item)
            kind = "number" if not isinstance(item, torch.Tensor) else "complex" if item.is_complex() else "tensor"
            return Slot(len(inputs) - 1, kind)

        args, kwargs = map_aggregate((tuple(args), dict(kwargs)), slot)
        return cls(name, target, args, dict(kwargs), reason), inputs

    @property
    def slots(self) -> list[Slot]:
        found: list[Any] = []
        map_aggregate((self.args, self.kwargs), found.append)
        return [item for item in found if isinstance(item, Slot)]

    def arguments(self, inputs: Sequence[Any], device: torch.device | None = None) -> tuple[Any, Any]:
        def fill(item: Any) -> Any:
            if isinstance(item, Slot):
                return inputs[item.index]
            return device if device is not None and isinstance(item, torch.device) else item

        return _rebuilt(self.args, fill), _rebuilt(self.kwargs, fill)

    def run(self, inputs: Sequence[Any], device: torch.device | None = None) -> tuple[Any, list[torch.Tensor]]:
        """What the target returns, and the new values of the inputs that it writes. It takes them as PyTorch would."""
        inputs = [item.clone() if index in self.written else item for index, item in enumerate(inputs)]
        args, kwargs = self.arguments(inputs, device)
        return call_on_any_device(self.target, args, kwargs), [inputs[index] for index in self.written]

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        device = next((tensor.device for tensor in inputs if tensor.device.type != "cpu"), torch.device("cpu"))
        natives = [_native(inputs[slot.index], slot.kind, device) for slot in self.slots]
        with torch.no_grad():
            try:
                results = self.run(natives, device)
            except (NotImplementedError, RuntimeError, TypeError) as error:
                if device.type == "cpu" or isinstance(error, torch.OutOfMemoryError):
                    raise
                # The model was traced on the CPU, and some kernels exist only there.
                results = self.run([item.cpu() if torch.is_tensor(item) else item for item in natives])
        outputs = [_tensor(leaf).to(device) for leaf in tree_leaves(results) if is_output(leaf)]
        self._check(natives, outputs)
        return [as_real(item).contiguous() for item in outputs]

    def _check(self, inputs: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
        if self.shapes is None:
            return
        known = measures(inputs)
        traced = [[extent and extent.of(known) for extent in shape] for shape in self.shapes]
        found = [list(output.shape) for output in outputs]
        if list(map(len, traced)) != list(map(len, found)) or any(
            want not in (None, got) for pair in zip(traced, found, strict=True) for want, got in zip(*pair, strict=True)
        ):
            raise ConversionError(
                f"{self.name} returned shapes {found}, but the model was converted for {traced}: "
                "make it a torch.library.custom_op with a register_fake kernel that states its shapes"
            )


def is_output(leaf: Any) -> bool:
    return isinstance(leaf, (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, bool, int, float))


def measures(inputs: Sequence[Any]) -> list[Any]:
    """Every size of every tensor, and every number."""
    return [size for item in inputs for size in (item.shape if isinstance(item, torch.Tensor) else [item])]


def written_arguments(func: Any, args: Any, kwargs: Any) -> list[Any]:
    schema = getattr(func, "_schema", None)
    if schema is None or not schema.is_mutable:
        return []
    return [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def name_of(target: Any) -> str:
    return target._schema.name if isinstance(target, OpOverload) else getattr(target, "__name__", str(target))


def free_key(name: str, taken: Mapping[str, Any]) -> str:
    keys = (name if number == 1 else f"{name}#{number}" for number in range(1, len(taken) + 2))
    return next(key for key in keys if key not in taken)


def _rebuilt(tree: Any, fill: Callable[[Any], Any]) -> Any:
    """Like FX's map_aggregate, but with plain containers, which the target may change."""
    if isinstance(tree, dict):
        return {key: _rebuilt(item, fill) for key, item in tree.items()}
    if isinstance(tree, list):
        return [_rebuilt(item, fill) for item in tree]
    if isinstance(tree, tuple):
        return getattr(tree, "_make", tuple)(_rebuilt(item, fill) for item in tree)
    return fill(tree)


def _native(tensor: torch.Tensor, kind: str, device: torch.device) -> Any:
    if kind == "number":
        return tensor.item()
    return torch.view_as_complex(tensor.to(device).contiguous()) if kind == "complex" else tensor.to(device)


def _tensor(leaf: Any) -> torch.Tensor:
    return leaf.detach() if isinstance(leaf, torch.Tensor) else torch.tensor(leaf, dtype=_NUMBER_TYPES[type(leaf)])
