"""Bit operators. Booleans use the logical operators, and shifts are arithmetic, as BitShift takes no signed type."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from onnxtrt.core.integers import Shift
from onnxtrt.symbolic.registry import Site, symbolic
from onnxtrt.symbolic.toolkit import BOOL, INT64, Value, cast, constant, countable, is_value, op

_NAMES = {f"aten::{form.format(n)}": n.title() for n in ("and", "or", "xor") for form in ("bitwise_{}", "__{}__")}


@symbolic(*_NAMES)
def bitwise(x: Any, y: Any, *, site: Site) -> Value:
    prefix = "" if site.result.dtype == torch.bool else "Bitwise"
    return getattr(op, prefix + _NAMES[site.name])(cast(x, site.result.dtype), cast(y, site.result.dtype))


@symbolic("bitwise_not")
def invert(x: Value) -> Value:
    return op.Not(x) if x.dtype == BOOL else op.Sub(cast(-1, x.dtype), x)


@symbolic("bitwise_left_shift", "__lshift__", "bitwise_right_shift", "__rshift__")
def shifted(x: Any, count: Any, *, site: Site) -> Value:
    x = countable(cast(x, site.result.dtype))
    amount = cast(count, INT64) if is_value(count) else np.asarray(count)
    shift = Shift(op, lambda table: constant(table, x.dtype), amount, 8 * site.result.dtype.itemsize, x.dtype.numpy())
    return shift.left(x) if site.name.endswith(("left_shift", "lshift__")) else shift.right(x)
