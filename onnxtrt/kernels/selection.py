"""Operators whose data decides the size of their result. Each waits for the GPU to learn that size."""

from __future__ import annotations

import torch
from torch import Tensor

from onnxtrt.kernels.registry import kernel

kernel("NonZero", capturable=False)(lambda x: torch.atleast_1d(x).nonzero().T)


@kernel("Compress", capturable=False)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    return x.index_select(axis, condition.reshape(-1)[: x.shape[axis]].nonzero()[:, 0])


@kernel("Unique", outputs=4, capturable=False)
def unique(x: Tensor, *, outputs: int, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    if sorted and outputs == 1:
        return (x.unique(dim=axis),)
    values, inverse, counts = x.unique(dim=axis, return_inverse=True, return_counts=True)
    inverse = inverse.reshape(-1)
    places = torch.arange(len(inverse), device=x.device)
    first = torch.full_like(counts, len(inverse)).scatter_reduce_(0, inverse, places, "amin")
    if sorted:
        return values, first, inverse, counts
    first, order = first.sort()
    return values.index_select(axis or 0, order), first, order.argsort()[inverse], counts[order]
