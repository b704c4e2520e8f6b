"""torch_scatter's scatters in terms of PyTorch's own, which can be traced and translated."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _expanded(index: Tensor, src: Tensor, dim: int) -> Tensor:
    """An index for each element of `src`. A 1-D one runs along `dim`; others cover the leading axes."""
    shape = [1] * (dim % src.ndim if index.ndim == 1 else 0) + list(index.shape)
    return index.reshape(shape + [1] * (src.ndim - len(shape))).expand(src.shape)


def _start(src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: Any, fill: Any) -> Tensor:
    if out is not None:
        return out
    if dim_size is None:
        dim_size = (F.pad(index.flatten(), (0, 1), value=-1).max() + 1).item()
        torch._check(dim_size >= 0)
    shape = list(src.shape)
    shape[dim] = dim_size
    return src.new_full(shape, fill)


def _stored(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None else out.copy_(result)


def _accumulate(reduce: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: Any) -> Tensor:
    places = _expanded(index, src, dim)
    start = _start(src, index, dim, out, dim_size, int(reduce == "prod"))
    result = start.scatter_reduce(dim, places, src, "sum" if reduce == "mean" else reduce)
    if reduce == "mean":
        counts = torch.zeros_like(result).scatter_add(dim, places, torch.ones_like(src)).clamp(min=1)
        result = result.div(counts, rounding_mode=None if src.is_floating_point() else "floor")
    return _stored(result, out)


def _extreme(
    reduce: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: Any
) -> tuple[Tensor, Tensor]:
    """The extremes, and the first position of each. A place that nothing wins has 0 and the length of `src`."""
    beats = torch.gt if reduce == "amax" else torch.lt
    limits = torch.finfo(src.dtype) if src.is_floating_point() else torch.iinfo(src.dtype)
    limit = limits.min if reduce == "amax" else limits.max
    nothing = math.copysign(math.inf, limit) if src.is_floating_point() else limit
    places, start = _expanded(index, src, dim), _start(src, index, dim, out, dim_size, nothing)
    competes = beats(src, limit if out is None else start.gather(dim, places))  # NaN never does
    best = start.scatter_reduce(dim, places, src.masked_fill(~competes, nothing), reduce)
    length = src.shape[dim]
    positions = _expanded(torch.arange(length, device=src.device), src, dim)
    winners = torch.where(competes & (src == best.gather(dim, places)), positions, length)
    first = places.new_full(best.shape, length).scatter_reduce(dim, places, winners, "amin")
    return (best.masked_fill(best == nothing, 0) if out is None else out.copy_(best)), first


TORCH_SCATTER: dict[str, Callable[..., Any]] = {
    "torch_scatter::scatter_sum": functools.partial(_accumulate, "sum"),
    "torch_scatter::scatter_mul": functools.partial(_accumulate, "prod"),
    "torch_scatter::scatter_mean": functools.partial(_accumulate, "mean"),
    "torch_scatter::scatter_max": functools.partial(_extreme, "amax"),
    "torch_scatter::scatter_min": functools.partial(_extreme, "amin"),
}
