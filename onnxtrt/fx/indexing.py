"""Indexing by a number that comes from a tensor's values, for the releases of PyTorch whose tracer cannot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    free_unbacked_symbols,
    statically_known_true,
)
from torch.overrides import TorchFunctionMode

from onnxtrt.fx.tracer import erase_failed_node


class IndexesByValues(TorchFunctionMode):
    """In 2.11, `x[i]`, `x[i : i + n]` and `x[: len(keep)] = y` ask for plain integers. Their operators do not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or func not in (Tensor.__getitem__, Tensor.__setitem__):
            return func(*args, **(kwargs or {}))
        try:
            return func(*args)
        except GuardOnDataDependentSymNode:
            erase_failed_node()
        items = args[1] if isinstance(args[1], tuple) else (args[1],)
        prefixes = [item for item in items if args[2:] and _is_prefix(item, getattr(args[2], "shape", ()))]
        if len(prefixes) != 1 or any(isinstance(item, Tensor | list) for item in items):
            return func(*_view(args[0], items), *args[2:])
        # The length of a slice would get a symbol of its own, which the tracer cannot match with the value's.
        places = torch.arange(prefixes[0].stop)
        view, rest = _view(args[0], tuple(places if item is prefixes[0] else item for item in items))
        axis = next(axis for axis, item in enumerate(rest) if item is places)
        torch._assert(torch.scalar_tensor(prefixes[0].stop) <= view.shape[axis], "too many rows")
        return func(view, (*rest[:axis], places.clamp(max=view.shape[axis] - 1)), args[2].to(view.dtype))


def _view(tensor: Tensor, items: tuple[Any, ...]) -> tuple[Tensor, tuple[Any, ...]]:
    """As PyTorch does first: the view for the numbers, slices and new axes, and what is left to index it with."""
    skipped, axis = tensor.dim() - sum(map(_axes_taken, items)), 0
    rest: list[Any] = []
    for item in map(_as_number, items):
        if isinstance(item, int | torch.SymInt) and not isinstance(item, bool):
            tensor = tensor.select(axis, item)
        elif item is None or item is Ellipsis or isinstance(item, slice):
            if item is None:
                tensor = tensor.unsqueeze(axis)
            elif item is not Ellipsis and any(end is not None for end in (item.start, item.stop, item.step)):
                start, stop, step = map(_as_number, (item.start, item.stop, item.step))
                tensor = torch.ops.aten.slice.Tensor(tensor, axis, start, stop, 1 if step is None else step)
            count = skipped if item is Ellipsis else 1
            rest, axis = rest + [slice(None)] * count, axis + count
        else:
            rest, axis = [*rest, item], axis + _axes_taken(item)
    return tensor, tuple(rest)


def _is_prefix(item: Any, assigned: Sequence[Any]) -> bool:
    """Whether it is `:n` for a count `n` of the rows that are written."""
    if not isinstance(item, slice) or item.start is not None or item.step is not None:
        return False
    is_counted = isinstance(item.stop, torch.SymInt) and bool(free_unbacked_symbols(item.stop))
    return is_counted and any(statically_known_true(item.stop == size) for size in assigned)


def _axes_taken(item: Any) -> int:
    if torch.is_tensor(item) and item.dtype in (torch.bool, torch.uint8):
        return item.dim()
    return int(item is not None and item is not Ellipsis and not isinstance(item, bool))


def _as_number(item: Any) -> Any:
    is_number = torch.is_tensor(item) and not item.dim() and item.dtype in (torch.int32, torch.int64)
    return item.item() if is_number else item
