"""Reductions, running sums, softmax and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onnxtrt.kernels.layout import flatten
from onnxtrt.kernels.registry import Ints, Unsupported, kernel, single

Reduction = Callable[[Tensor, Ints], Tensor]


def extreme(dtype: torch.dtype, largest: bool) -> float:
    """The value that nothing of this type is above, or below."""
    if dtype == torch.bool:
        return largest
    if dtype.is_floating_point:
        return math.inf if largest else -math.inf
    return torch.iinfo(dtype).max if largest else torch.iinfo(dtype).min


def _sum(x: Tensor, axes: Ints) -> Tensor:
    return x.sum(axes, keepdim=True)


def _mean(x: Tensor, axes: Ints) -> Tensor:
    if not x.numel():
        raise Unsupported("the mean is of an empty tensor")
    if x.is_floating_point():
        return x.mean(axes, keepdim=True)
    return torch.div(_sum(x, axes), math.prod(x.shape[axis] for axis in axes), rounding_mode="trunc")


def _product(x: Tensor, axes: Ints) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x


def _extremum(largest: bool) -> Reduction:
    def reduce(x: Tensor, axes: Ints) -> Tensor:
        if not x.numel():
            return torch.full_like(_sum(x, axes), extreme(x.dtype, not largest), dtype=x.dtype)
        return (torch.amax if largest else torch.amin)(x, axes, keepdim=True)

    return reduce


def _wide(x: Tensor) -> Tensor:
    """`x` in a type in which its square does not overflow early, and its root can be taken."""
    return x.double() if not x.is_floating_point() else x.float() if x.itemsize < 4 else x


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": lambda x, axes: _sum(x.abs(), axes),
    "ReduceL2": lambda x, axes: _sum(_wide(x).square(), axes).sqrt(),
    "ReduceLogSum": lambda x, axes: _sum(_wide(x), axes).log(),
    "ReduceLogSumExp": lambda x, axes: _wide(x).logsumexp(axes, keepdim=True),
    "ReduceMax": _extremum(largest=True),
    "ReduceMean": _mean,
    "ReduceMin": _extremum(largest=False),
    "ReduceProd": _product,
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
}


def _reducing(reduction: Reduction) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        if isinstance(axes, int):
            axes = [axes]
        if not x.ndim or (not axes and noop_with_empty_axes):
            return reduction(x.unsqueeze(0), [0]).squeeze(0).to(x.dtype)
        axes = sorted({axis + x.ndim if axis < 0 else axis for axis in axes or range(x.ndim)})
        result = reduction(x, axes).to(x.dtype)
        return result if keepdims else result.squeeze(axes)

    return reduce


def _locating(locate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - locate(x.flip(axis), axis, bool(keepdims))
        return locate(x, axis, bool(keepdims))

    return reduce


def _normalizing(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def normalize(x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(flatten(x, axis=1 if axis is None else axis), 1).reshape(x.shape)

    return normalize


for _name, _reduction in _REDUCTIONS.items():
    kernel(_name, "axes", floats="Log" in _name)(_reducing(_reduction))
kernel("ArgMax")(_locating(torch.argmax))
kernel("ArgMin")(_locating(torch.argmin))
kernel("Softmax")(_normalizing(torch.softmax))
kernel("LogSoftmax")(_normalizing(torch.log_softmax))


@kernel("CumSum", "axis")
def cumulative_sum(x: Tensor, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = single(axis)
    x = x.flip(axis) if reverse else x
    if exclusive and x.shape[axis]:
        x = torch.cat([torch.zeros_like(x.narrow(axis, 0, 1)), x.narrow(axis, 0, x.shape[axis] - 1)], axis)
    x = x.cumsum(axis, dtype=x.dtype)
    return x.flip(axis) if reverse else x


@kernel("TopK", "k", outputs=2)
def top_k(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    """Of equal values the earlier comes first, which a stable sort promises and `torch.topk` does not."""
    return [part.narrow(axis, 0, single(k)) for part in x.sort(dim=axis, descending=bool(largest), stable=True)]
