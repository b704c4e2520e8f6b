"""Slices whose start comes from a tensor's values, and whose length does not: `table[start : start + n]`.

TensorRT cannot bound the size of such a Slice. A Gather has the size of its indices, whatever their values.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from onnxtrt.fx.fakes import simplified
from onnxtrt.symbolic.embedding import without_negative_indices
from onnxtrt.symbolic.registry import Site
from onnxtrt.symbolic.toolkit import EXPRESSION, INT64, Size, Value, cast, count_to, is_value, op, rank, size

_FARTHEST = 32  # values behind the end of a slice, among which its length is looked for


def is_from_data(fake: Any) -> bool:
    return isinstance(fake, torch.SymInt) and bool(free_unbacked_symbols(fake))


def window_of(x: Value, axis: int, start: Size, end: Size, step: Size, site: Site) -> Value | None:
    """The slice as a Gather, if the code that follows needs it to have a length that the data does not decide."""
    length = simplified(site.result.shape[axis])
    if not any(map(is_from_data, site.args[2:4])) or is_from_data(length) or is_value(step) or step != 1:
        return None
    if not isinstance(length, int) and (length := _find(str(length), [start, end])) is None:
        return None
    total = cast(size(x, axis), INT64)
    first, last = (_clamped(cast(item, INT64), total) for item in (start, end))
    return gathered_window(x, axis, first, length, op.Equal(op.Max(last - first, 0), cast(length, INT64)))


def gathered_window(x: Value, axis: int, start: Size, length: Size, is_valid: Value) -> Value:
    """Where the original raises, the indices are put outside the table, so that the call gets no plausible answer."""
    places = count_to(length) + op.Where(is_valid, start, cast(size(x, axis), INT64))
    return without_negative_indices(op.Gather(x, places, axis=axis % rank(x)))


def _clamped(index: Value, total: Value) -> Value:
    return op.Min(op.Where(op.Less(index, 0), op.Max(op.Min(index, 0) + total, 0), index), total)


def _find(expression: str, ends: list[Any]) -> Value | None:
    values = [item for item in ends if is_value(item)]
    for value in values:
        if value.meta.get(EXPRESSION) == expression:
            return value
        if (node := value.producer()) is not None and len(values) < _FARTHEST:
            values += [item for item in node.inputs if item is not None and all(item is not v for v in values)]
    return None
