"""Interpolation. Resize is used where it samples the places that PyTorch does, and Gather elsewhere."""

from __future__ import annotations

import dataclasses
import functools
import operator
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from onnxtrt.core.filters import cubic_kernel
from onnxtrt.errors import Untranslatable
from onnxtrt.symbolic.numbers import whole_function
from onnxtrt.symbolic.registry import Site, symbolic, while_tracing
from onnxtrt.symbolic.toolkit import (
    FLOAT,
    INT64,
    Size,
    Value,
    all_fixed,
    along,
    cast,
    constant,
    count_to,
    known,
    op,
    rank,
    size,
    sizes,
    spread,
    vector,
)

_NEAREST = [f"{name}{count}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for count in (1, 2, 3)]
_SMOOTH = ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"]
_ON_TENSORS = types.SimpleNamespace(
    Abs=abs,
    Add=operator.add,
    Less=operator.lt,
    Min=torch.clamp_max,
    Mul=operator.mul,
    Sub=operator.sub,
    Where=torch.where,
)


@dataclasses.dataclass(frozen=True)
class _Axis:
    """`scale` is the user's factor where PyTorch samples by it, and not by the ratio of the sizes."""

    number: int
    length: Size
    wanted: Size
    scale: float | None
    whole_ratio: int | None

    def step(self) -> Value:
        if self.scale:
            return cast(1 / self.scale, FLOAT)
        if all_fixed(self.length, self.wanted):
            return cast(np.float32(self.length) / np.float32(self.wanted), FLOAT)
        return cast(self.length, FLOAT) / cast(self.wanted, FLOAT)

    def counter(self) -> Value:
        return cast(count_to(self.wanted), FLOAT)

    def take(self, x: Value, places: Value) -> Value:
        return op.Gather(x, op.Max(op.Min(cast(places, INT64), self.length - 1), 0), axis=self.number)


def _axes(x: Value, shape: Sequence[Size] | None, factors: Sequence[Any], site: Site) -> list[_Axis]:
    count = rank(x) - 2
    factors = (factors[0] or [None] * count) if site.target._overloadname == "vec" else factors
    if not all_fixed(*factors):
        raise Untranslatable("its scale factor is computed at run time")
    return [_axis(x, 2 + n, shape[n] if shape else None, factor, site) for n, factor in enumerate(factors)]


def _axis(x: Value, number: int, wanted: Size | None, factor: Any, site: Site) -> _Axis:
    length, fake, result = size(x, number), site.args[0].shape[number], site.result.shape[number]
    if factor and float(factor).is_integer() and (wanted is None or known(result == int(factor) * fake)):
        return _Axis(number, length, length * int(factor), None, int(factor))
    if isinstance(result, int):
        wanted = result
    elif wanted is None:
        wanted = whole_function(length, fake, functools.partial(operator.mul, factor), np.floor)
    if factor and not (all_fixed(length, wanted) and length * factor == wanted):
        return _Axis(number, length, wanted, factor, None)
    return _Axis(
        number, length, wanted, None, next((n for n in (1, 2, 3, 4, 8, 16, 32) if known(result == n * fake)), None)
    )


def _resized(x: Value, axes: Sequence[_Axis], **attributes: Any) -> Value:
    if all(axis.whole_ratio for axis in axes):
        return op.Resize(x, None, constant([1, 1, *(axis.whole_ratio for axis in axes)], FLOAT), **attributes)
    return op.Resize(x, None, None, vector([*sizes(x)[:2], *(axis.wanted for axis in axes)]), **attributes)


@symbolic(*_NEAREST)
def nearest(x: Value, shape: Any, *factors: Any, site: Site) -> Value:
    """At ratios that are not whole, how a product rounds decides which pixel is taken."""
    axes = _axes(x, shape, factors, site)
    if x.dtype.is_floating_point() and all(axis.whole_ratio for axis in axes):
        return _resized(x, axes, mode="nearest", nearest_mode="floor", coordinate_transformation_mode="asymmetric")
    exact = "exact" in site.name
    for axis in axes:
        places = op.Floor((axis.counter() + 0.5 * exact) * axis.step())
        if axis.scale and not exact and rank(x) == 4:  # this kernel ignores the factor if the sizes are 1:1 or 1:2
            places = _unless_ratio(
                axis, 2, op.Floor(axis.counter() * 0.5), _unless_ratio(axis, 1, axis.counter(), places)
            )
        x = axis.take(x, places)
    return x


def _unless_ratio(axis: _Axis, ratio: int, special: Value, usual: Value) -> Value:
    return op.Where(op.Equal(cast(axis.wanted, INT64), axis.length * ratio), special, usual)


@symbolic(*_SMOOTH)
def smooth(x: Value, shape: Any, align: bool, *factors: Any, site: Site) -> Value:
    axes, cubic = _axes(_floating(x), shape, factors, site), "cubic" in site.name
    if align or not any(axis.scale for axis in axes):
        transformation = "align_corners" if align else "half_pixel"
        return _resized(x, axes, mode="cubic" if cubic else "linear", coordinate_transformation_mode=transformation)
    for axis in axes:
        places = (axis.counter() + 0.5) * axis.step() - 0.5
        places = places if cubic else _unless_ratio(axis, 1, axis.counter(), op.Max(places, 0.0))
        left = op.Floor(places)
        part = places - left
        weights = {n: cubic_kernel(op, part - n) for n in (-1, 0, 1, 2)} if cubic else {0: 1.0 - part, 1: part}
        terms = [axis.take(x, left + n) * along(cast(w, x.dtype), axis.number, rank(x)) for n, w in weights.items()]
        x = functools.reduce(op.Add, terms)
    return x


@symbolic("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")
def antialiased(x: Value, shape: Any, align: bool, *factors: Any, site: Site) -> Value:
    axes, cubic = _axes(_floating(x), shape, factors, site), "cubic" in site.name
    if not align and not any(axis.scale for axis in axes):
        mode = "cubic" if cubic else "linear"
        return _resized(x, axes, mode=mode, antialias=1, exclude_outside=1, cubic_coeff_a=-0.5)
    if not all_fixed(*(item for axis in axes for item in (axis.length, axis.wanted))):
        raise Untranslatable("ONNX's antialiasing samples other places with align_corners or a fractional factor")
    for axis in axes:  # the filter is linear, so its effect on the unit vectors is its matrix
        units = torch.eye(axis.length)[None, None]
        matrix = site.target.overloadpacket.default(units, [axis.length, axis.wanted], align, None, axis.scale)[0, 0]
        x = op.MatMul(constant(matrix.T, x.dtype), x) if axis.number == 2 else op.MatMul(x, constant(matrix, x.dtype))
    return x


@while_tracing(F.interpolate)
def by_computed_factors(
    x: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """PyTorch's operators take plain factors, so the tracer would fix the sizes that these are computed from."""
    factors = spread(scale_factor, x.dim() - 2)
    if size is not None or all_fixed(*factors) or len(factors) != x.dim() - 2 or not x.is_floating_point():
        return NotImplemented
    shape = [torch.sym_int(length * factor) for length, factor in zip(x.shape[2:], factors, strict=True)]
    if recompute_scale_factor or align_corners or mode == "area":  # the factors then only give the size
        return F.interpolate(x, shape, None, mode, align_corners, antialias=antialias)
    if antialias:
        return NotImplemented
    result = x.to(torch.promote_types(x.dtype, torch.float32))
    for axis, (wanted, factor) in enumerate(zip(shape, factors, strict=True), 2):
        result = _sampled(result, axis, wanted, torch.scalar_tensor(1 / factor), mode)
    return result.to(x.dtype)


def _sampled(x: torch.Tensor, axis: int, wanted: Any, step: torch.Tensor, mode: str) -> torch.Tensor:
    """As `nearest` and `smooth` sample one axis by a factor, in PyTorch's operators."""
    counter, length = torch.arange(wanted, dtype=torch.float32), x.shape[axis]

    def take(places: torch.Tensor) -> torch.Tensor:
        return x.index_select(axis, places.long().clamp(0, length - 1))

    def unless_ratio(ratio: int, usual: torch.Tensor) -> torch.Tensor:
        return torch.where(torch.scalar_tensor(wanted - ratio * length, dtype=torch.long) == 0, counter / ratio, usual)

    if mode.startswith("nearest"):
        places = (counter + 0.5 * (mode == "nearest-exact")) * step
        return take(unless_ratio(2, unless_ratio(1, places)) if mode == "nearest" and x.dim() == 4 else places)
    places = (counter + 0.5) * step - 0.5
    places = places if mode == "bicubic" else unless_ratio(1, places.clamp(min=0))
    left = places.floor()
    part = (places - left).reshape(wanted, *[1] * (x.dim() - 1 - axis))
    cubic = {n: cubic_kernel(_ON_TENSORS, part - n) for n in (-1, 0, 1, 2)} if mode == "bicubic" else None
    terms = [take(left + n) * weight for n, weight in (cubic or {0: 1 - part, 1: part}).items()]
    return functools.reduce(operator.add, terms)


def _floating(x: Value) -> Value:
    if not x.dtype.is_floating_point():
        raise Untranslatable("PyTorch interpolates integers in fixed-point arithmetic")
    return x
