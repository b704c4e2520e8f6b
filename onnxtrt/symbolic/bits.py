"""Bit operators. Booleans use the logical operators, and shifts are arithmetic, as BitShift takes no signed type."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from onnxtrt.symbolic.arithmetic import floor_quotient
from onnxtrt.symbolic.registry import Site, symbolic
from onnxtrt.symbolic.toolkit import BOOL, INT64, Value, cast, constant, countable, is_value, op

_NAMES = {f"aten::{form.format(n)}": n.title() for n in ("and", "or", "xor") for form in ("bitwise_{}", "__{}__")}


@symbolic(*_NAMES)
def bitwise(x: Any, y: Any, *, site: Site) -> Value:
    prefix = "" if site.result.dtype == torch.bool else "Bitwise"
    return getattr(op, prefix + _NAMES[site.target._schema.name])(
        cast(x, site.result.dtype), cast(y, site.result.dtype)
    )


@symbolic("bitwise_not")
def invert(x: Value) -> Value:
    return op.Not(x) if x.dtype == BOOL else op.Sub(cast(-1, x.dtype), x)


@symbolic("bitwise_left_shift", "__lshift__")
def shift_left(x: Any, count: Any, *, site: Site) -> Value:
    x = countable(cast(x, site.result.dtype))
    bits = 8 * site.result.dtype.itemsize
    return op.Mul(x, _by_count([2**n for n in range(bits)] + [0], count, x.dtype))


@symbolic("bitwise_right_shift", "__rshift__")
def shift_right(x: Any, count: Any, *, site: Site) -> Value:
    x = countable(cast(x, site.result.dtype))
    most = x.dtype.bitwidth - 2  # the largest power of two that the type holds
    last = min(8 * site.result.dtype.itemsize, most + 1)
    result = floor_quotient(x, _by_count([2 ** min(n, most) for n in range(last + 1)], count, x.dtype))
    if last > most and (is_value(count) or not 0 <= count <= most):
        result = floor_quotient(result, _by_count([1] * last + [2], count, x.dtype))
    return result


def _by_count(table: list[int], count: Any, dtype: ir.DataType) -> Value:
    """The last entry is for every count that is too large or negative."""
    entries, last = np.array(table, np.uint64), len(table) - 1
    if not is_value(count):
        return constant(entries[count if 0 <= count < last else last], dtype)
    count = cast(count, INT64)
    return op.Gather(constant(entries, dtype), op.Where(op.Less(count, 0), cast(last, INT64), op.Min(count, last)))
