"""Coordinate grids and gathers whose PyTorch implementations would fix a dynamic size while they are traced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onnxtrt.symbolic.registry import while_tracing
from onnxtrt.symbolic.toolkit import all_fixed, known


@while_tracing(torch.linspace)
def linspace(
    start: Any, end: Any, steps: Any, *, dtype: torch.dtype | None = None, device: Any = None, **rest: Any
) -> Any:
    dtype = dtype or torch.get_default_dtype()
    if all_fixed(start, end, steps) or not dtype.is_floating_point or rest.get("out") is not None:
        return NotImplemented
    counter = torch.arange(steps, dtype=torch.promote_types(dtype, torch.float32), device=device)
    step = (counter.new_ones(()) * (end - start)) / counter.new_full((), steps - 1).clamp(min=1)
    # Each half counts from its own end, as in PyTorch, so that both ends are exact.
    return torch.where(counter * 2 < steps, start + counter * step, end - (steps - 1 - counter) * step).to(dtype)


@while_tracing(torch.nn.functional.affine_grid)
def affine_grid(theta: Tensor, size: Sequence[Any], align_corners: bool | None = None) -> Any:
    if all_fixed(*size):
        return NotImplemented
    count = len(size) - 2
    grid = theta[:, :, count].reshape(-1, *[1] * count, count)
    for column, length in enumerate(reversed(size[2:])):
        centred = torch.arange(length, dtype=theta.dtype, device=theta.device) * 2 + 1 - length
        places = centred / centred.new_full((), length - int(bool(align_corners))).clamp(min=1)
        grid = grid + places.reshape(-1, *[1] * (column + 1)) * theta[:, :, column].reshape(-1, *[1] * count, count)
    return grid


@while_tracing(torch.take_along_dim, Tensor.take_along_dim)
def take_along(x: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    if dim is None or all_fixed(*x.shape, *indices.shape):
        return NotImplemented
    shape = [other if known(own == 1) else own for own, other in zip(x.shape, indices.shape, strict=True)]
    shape[dim] = -1
    return x.expand(shape).gather(dim, torch.where(indices < 0, indices + x.shape[dim], indices).expand(shape))
