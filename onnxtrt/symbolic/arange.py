"""arange. Fixed ranges are constants; the others count in integers, so that their length is exact."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from onnxtrt.errors import Untranslatable
from onnxtrt.symbolic.numbers import whole_function
from onnxtrt.symbolic.registry import Site, symbolic
from onnxtrt.symbolic.toolkit import (
    FLOAT,
    INT64,
    Size,
    Value,
    all_fixed,
    cast,
    constant,
    count_to,
    is_value,
    known,
    onnx_type,
    op,
)

_LONGEST_CONSTANT = 2**16


@symbolic("arange")
def arange(*args: Any, site: Site) -> Value:
    start, end, step = _limits(args)
    dtype = onnx_type(site.result.dtype)
    if all_fixed(start, end, step) and len(site.result) <= _LONGEST_CONSTANT:
        exact = torch.arange(start, end, step, dtype=site.result.dtype)
        return constant((exact.double() if exact.is_floating_point() else exact).numpy(), dtype)
    if all(map(_is_integer, (start, end, step))):
        return cast(op.Range(*(cast(item, INT64) for item in (start, end, step))), dtype)
    if not dtype.is_floating_point():
        raise Untranslatable("it makes integers from a fractional range")
    counter = cast(count_to(_length((start, end, step), site)), FLOAT)
    return counter * cast(step, FLOAT) + cast(start, FLOAT)


@symbolic("prims::iota")
def iota(length: Size, *, start: Size, step: Size) -> Value:
    return count_to(length) * step + start


def _limits(args: Sequence[Any]) -> tuple[Any, Any, Any]:
    return (0, args[0], 1) if len(args) == 1 else (args[0], args[1], args[2] if len(args) > 2 else 1)


def _is_integer(item: Any) -> bool:
    return item.dtype == INT64 if is_value(item) else float(item).is_integer()


def _length(limits: tuple[Any, Any, Any], site: Site) -> Size:
    start, end, step = limits
    if all_fixed(*limits):
        return len(site.result)
    fake = _limits(site.args)[1]
    if all_fixed(start, step) and isinstance(fake, torch.SymInt) and known(fake >= 0):
        return whole_function(end, fake, lambda x: (x - start) / step, np.ceil)
    if all_fixed(step) and math.frexp(abs(step))[0] == 0.5:  # dividing by a power of two does not round
        return cast(op.Ceil((cast(end, FLOAT) - cast(start, FLOAT)) / step), INT64)
    raise Untranslatable("its length depends on how doubles round")
