"""Which operators could fail on a side that is computed although it is not taken, and how some are kept from that.

Such a side may have fewer rows than its code relies on: `topk(k)` under `if n > k`, `boxes[0]` or `scores.max()` after
the early return for no boxes, or the turn of a loop for an image that is not there.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from onnxtrt.capture.branching.terms import CannotMerge, Term, ancestors
from onnxtrt.fx.conditions import answering, expression_of

_EXTREMES = {"amax": -1, "argmax": -1, "max": -1, "amin": 1, "argmin": 1, "min": 1}  # the sign of what never wins
_LOOKUPS = ("embedding", "gather", "index", "one_hot", "scatter", "take", "put", "nll_loss", "cross_entropy")
_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")
_PARTICULAR = ("aminmax", "bincount", "cholesky", "inv", "kthvalue", "median", "quantile", "repeat_interleave", "solve")
_MOVES = ("select", "slice", "squeeze", "unsqueeze", "reshape", "flatten", "expand", "unbind", "index")
_FACTORIES = ("empty", "full", "ones", "zeros")
_INTEGERS = (torch.int32, torch.int64)


def may_fail(term: Term) -> bool:
    """Whether some values make it fail, such as integers that are used as indices or sizes, or divided by."""
    if any(word in term.name for word in _PARTICULAR) or (term.kind.dtype and any(map(_is_read, term.operands))):
        return True
    integers = [item for item in term.operands[term.name != "one_hot" :] if item.kind.dtype in _INTEGERS]
    if term.name in _DIVISIONS:
        return bool(integers) and term.kind.dtype in _INTEGERS
    return any(word in term.name for word in _LOOKUPS) and not all(map(_are_positions, integers))


def _is_read(number: Term) -> bool:
    """Whether it is a whole number that comes from the value of a tensor, other than a position."""
    if not getattr(number.kind.expression, "is_integer", False):
        return False
    steps = ancestors([number], lambda term: [item for item in term.operands if item.kind.expression is not None])
    return any(term.name in ("item", "_local_scalar_dense") and not _are_positions(term.args[0]) for term in steps)


def _are_positions(term: Term) -> bool:
    """Whether an operator such as `topk` or `nonzero` has found these indices, or the model has clamped them."""
    if term.name == "getitem":
        source, place = term.args
        if source.name in ("max", "min", "sort", "topk"):
            return place == 1
        return source.name in ("nonzero_numpy", "where") or _are_positions(source)
    if term.name in _MOVES:
        return _are_positions(term.args[0])
    return term.name in ("argmax", "argmin", "argsort", "clamp", "nms", "nonzero")


def harmless_arguments(term: Term, args: list[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """They give the same result wherever the original ones give any."""
    if term.name == "topk" and args[0].dim():
        return [args[0], torch.sym_min(args[1], args[0].shape[args[2] if args[2:] else -1]), *args[2:]]
    if term.name == "reshape":  # -1 is ambiguous without rows
        sizes = zip(args[1], term.kind.shape, strict=True)
        return [args[0], [int(n) if type(given) is int and n.is_Integer else given for given, n in sizes]]
    if term.name.removeprefix("new_") in _FACTORIES:
        place = int(term.name.startswith("new_"))
        shape = [size if statically_known_true(size >= 0) else torch.sym_max(size, 0) for size in args[place]]
        return [*args[:place], shape, *args[place + 1 :]]
    if term.name in ("select", "select_scatter") and isinstance(args[-1], int):
        return _with_valid_index(term.name, args)
    if term.name in ("select", "index_select", "gather"):
        return [_with_a_row_for(args[2], args[0], args[1]), *args[1:]]
    if term.name == "index":
        for axis, index in enumerate(args[1]):
            if index is not None and index.dtype not in _INTEGERS:
                break
            args = args if index is None else [_with_a_row_for(index, args[0], axis), *args[1:]]
    if term.name in _EXTREMES and torch.is_tensor(args[0]) and not any(map(torch.is_tensor, args[1:])):
        return _with_a_row(_EXTREMES[term.name], args, kwargs.get("dim"))
    return args


def relying_on_no_count() -> contextlib.AbstractContextManager[None]:
    """Raises CannotMerge if an operator asserts something about one count of rows, which only its side may ensure."""

    def refuse(condition: torch.SymBool) -> None:
        if len(counts := free_unbacked_symbols(condition)) != 1 or statically_known_true(condition):
            return
        formula = expression_of(condition)
        numbers = {0, 2**20, *(abs(number) for number in formula.atoms(sympy.Integer))}
        tried = (dict.fromkeys(counts, sympy.Integer(max(n + step, 0))) for n in numbers for step in (-1, 0, 1))
        if any(formula.xreplace(count) == sympy.false for count in tried):
            raise CannotMerge("one side fails on the number of rows for which the other is taken")

    return answering(lambda _: None, refuse)


def _with_valid_index(name: str, args: list[Any]) -> list[Any]:
    tensor, *_, axis, index = args
    size, needed = tensor.shape[axis], max(index + 1, -index)
    if statically_known_true(size >= needed):
        return args
    if statically_known_true(size > 0):
        index = torch.sym_min(index, size - 1) if index >= 0 else torch.sym_max(size + index, 0)
        torch._check(index >= 0)
        torch._check(index < size)
        return [*args[:-1], index]
    if name == "select_scatter":
        raise CannotMerge("one side writes to a row that the other may not have")
    return [_padded(tensor, axis, (0, needed) if index >= 0 else (needed, 0), 0), axis, index]


def _with_a_row_for(index: Any, table: torch.Tensor, axis: int) -> torch.Tensor:
    """An index from `argmax` is 0 where there are no rows. One from `nonzero` or `topk` is then empty itself."""
    is_never_empty = not torch.is_tensor(index) or statically_known_true(index.numel() > 0)
    if not is_never_empty or not table.dim() or statically_known_true(table.shape[axis] > 0):
        return table
    return _padded(table, axis, (0, torch.sym_max(1 - table.shape[axis], 0)), 0)


def _with_a_row(sign: int, args: list[Any], axes: Any) -> list[Any]:
    tensor, axes = args[0], args[1] if args[1:] else axes
    axes = [axes] if isinstance(axes, int) else axes
    if not axes and tensor.dim() > 1 and not statically_known_true(tensor.numel() > 0):
        if any(args[2:]):
            raise CannotMerge("one side reduces a tensor that may be empty on the other")
        tensor = tensor.flatten()
    for axis in axes or range(tensor.dim()):
        if tensor.dim() and not statically_known_true(tensor.shape[axis] > 0):
            tensor = _padded(tensor, axis, (0, 1), _loser(tensor.dtype, sign))
    return [tensor, *args[1:]]


def _loser(dtype: torch.dtype, sign: int) -> float:
    if dtype == torch.bool:
        return sign > 0
    if dtype.is_floating_point:
        return sign * math.inf
    return torch.iinfo(dtype).max if sign > 0 else torch.iinfo(dtype).min


def _padded(tensor: torch.Tensor, axis: int, amounts: tuple[int, Any], value: float) -> torch.Tensor:
    return torch.ops.aten.constant_pad_nd(tensor, [*[0, 0] * (tensor.dim() - 1 - axis % tensor.dim()), *amounts], value)
