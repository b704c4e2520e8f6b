"""Padding, by any amounts: fixed or dynamic, and negative ones, which crop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnxtrt.symbolic.registry import Site, symbolic
from onnxtrt.symbolic.toolkit import (
    END,
    Size,
    Value,
    all_fixed,
    cast,
    count_to,
    countable,
    cut,
    join,
    known,
    larger,
    op,
    rank,
    size,
    vector,
)

_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}


@symbolic("pad")
def pad(x: Value, amounts: Sequence[Size], mode: str, fill: Any, *, site: Site) -> Value:
    axes = [rank(x) - 1 - pair for pair in range(len(amounts) // 2)]
    grow = [larger(amount, 0) for amount in amounts]
    crop = [0 if known(fake >= 0) else larger(-amount, 0) for amount, fake in zip(amounts, site.args[1], strict=True)]
    if mode == "circular":  # the only mode in which what is cropped cannot come back as padding
        x = _cropped(x, axes, crop)
        for axis, before, after in zip(axes, grow[::2], grow[1::2], strict=True):
            x = _wrapped(x, axis, before, after)
        return x
    return _cropped(padded(x, axes, grow, _MODES[mode], fill or 0), axes, crop)


@symbolic("constant_pad_nd")
def constant_pad(x: Value, amounts: Sequence[Size], fill: Any, *, site: Site) -> Value:
    return pad(x, amounts, "constant", fill, site=site)


@symbolic(*(f"{kind}_pad{count}d" for kind in ("reflection", "replication") for count in (1, 2, 3)), "_pad_circular")
def border_pad(x: Value, amounts: Sequence[Size], *, site: Site) -> Value:
    mode = "reflect" if "reflection" in site.name else "replicate" if "replication" in site.name else "circular"
    return pad(x, amounts, mode, None, site=site)


def padded(x: Value, axes: Sequence[int], amounts: Sequence[Size], mode: str = "constant", fill: Any = 0) -> Value:
    """`amounts` has a pair for each axis, none negative."""
    if all_fixed(*amounts) and not any(amounts):
        return x
    pads: list[Size] = [0] * (2 * rank(x))
    for axis, before, after in zip(axes, amounts[::2], amounts[1::2], strict=True):
        pads[axis], pads[axis + rank(x)] = before, after
    wide = countable(x)
    result = op.Pad(wide, vector(pads), countable(cast(fill, x.dtype)) if mode == "constant" else None, mode=mode)
    result.shape = ir.Shape([None] * rank(x)) if result.shape is None else result.shape
    return cast(result, x.dtype)


def _cropped(x: Value, axes: Sequence[int], amounts: Sequence[Size]) -> Value:
    for axis, before, after in zip(axes, amounts[::2], amounts[1::2], strict=True):
        if not all_fixed(before, after) or before or after:
            x = cut(x, axis, before, size(x, axis) - after)
    return x


def _wrapped(x: Value, axis: int, before: Size, after: Size) -> Value:
    if all_fixed(before, after):
        return join([cut(x, axis, -before, END)] * (before > 0) + [x] + [cut(x, axis, 0, after)] * (after > 0), axis)
    length = size(x, axis)
    places = count_to(length + before + after) + (length - before)
    return op.Gather(x, places - op.Div(places, length) * length, axis=axis)
