"""Gathers and scatters. No index reaches PyTorch unchecked: on a GPU, a bad one would end all work in the process."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from onnxtrt.kernels.registry import Unsupported, kernel, unbroadcast

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def inside(indices: Tensor, size: int, checked: bool) -> Tensor:
    """The indices as int64, counted from the front, and all within `size`."""
    distinct = unbroadcast(indices).long()
    if indices.numel() and (checked or not size):
        low, high = torch.stack(distinct.aminmax()).tolist()
        if low < -size or high >= size:
            raise IndexError(f"the index {high if high >= size else low} is outside a table of {size}")
        if low >= 0:
            return distinct.expand(indices.shape)
    return distinct.remainder(max(size, 1)).expand(indices.shape)


@kernel("Gather")
def gather(x: Tensor, indices: Tensor, *, checked: bool, axis: int = 0) -> Tensor:
    rows = x.index_select(axis, inside(indices, x.shape[axis], checked).reshape(-1))
    return rows.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis % x.ndim + 1 :]))


@kernel("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, checked: bool, axis: int = 0) -> Tensor:
    return x.gather(axis, inside(indices, x.shape[axis], checked))


@kernel("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, checked: bool, batch_dims: int = 0) -> Tensor:
    if x.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise Unsupported("the batch dimensions differ")
    depth = batch_dims + indices.shape[-1]
    batches = torch.arange(math.prod(x.shape[:batch_dims]), device=x.device) if batch_dims else None
    rows = _rows(indices, x.shape[batch_dims:depth], checked)
    if batches is not None:
        first = batches * math.prod(x.shape[batch_dims:depth])
        rows = rows + first.reshape(*x.shape[:batch_dims], *[1] * (rows.ndim - batch_dims))
    table = x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:])
    return table.index_select(0, rows.reshape(-1)).reshape((*rows.shape, *x.shape[depth:]))


def _rows(indices: Tensor, sizes: torch.Size, checked: bool) -> Tensor:
    """Index tuples as single indices into the flattened dimensions of these sizes."""
    if not sizes:
        raise Unsupported("the index tuples are empty")
    first, *others = (inside(index, size, checked) for index, size in zip(indices.unbind(-1), sizes, strict=True))
    for index, size in zip(others, sizes[1:], strict=True):
        first = torch.add(index, first, alpha=size)
    return first


@kernel("Scatter")
@kernel("ScatterElements", reduction=("none", *_REDUCTIONS))
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, checked: bool, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _scatter(x, axis, inside(indices, x.shape[axis], checked), updates, reduction)


@kernel("ScatterND", reduction=("none", *_REDUCTIONS))
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, checked: bool, reduction: str = "none") -> Tensor:
    depth = indices.shape[-1]
    rows, width = _rows(indices, x.shape[:depth], checked).reshape(-1, 1), math.prod(x.shape[depth:])
    table, updates = x.reshape(math.prod(x.shape[:depth]), width), updates.reshape(len(rows), width)
    return _scatter(table, 0, rows.expand(updates.shape), updates, reduction).reshape(x.shape)


def _scatter(x: Tensor, axis: int, indices: Tensor, updates: Tensor, reduction: str) -> Tensor:
    if not updates.numel():
        return x
    if reduction == "none":
        # Where an index repeats the last update wins, as in ONNX Runtime. A GPU would take any of them.
        order = torch.arange(updates.shape[axis], device=x.device).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
        distinct = unbroadcast(indices)
        distinct = distinct.expand(torch.broadcast_shapes(distinct.shape, order.shape))
        sizes = list(distinct.shape)
        sizes[axis] = x.shape[axis]
        last = order.new_zeros(sizes).scatter_reduce_(axis, distinct, order.expand(distinct.shape), "amax")
        return x.scatter(axis, indices, updates.gather(axis, last.gather(axis, distinct).expand(indices.shape)))
    if reduction == "mean" and not x.is_floating_point():
        raise Unsupported("it averages integers")
    if x.dtype == torch.bool:
        either = "max" if reduction in ("add", "max") else "min"
        return _scatter(x.int(), axis, indices, updates.int(), either).bool()
    if x.is_floating_point() and x.itemsize < 4 and reduction not in ("max", "min"):  # a GPU rounds after each update
        return _scatter(x.float(), axis, indices, updates.float(), reduction).to(x.dtype)
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])
