"""The grouped product of a mixture of experts: rows that are sorted by expert, each times its own expert's matrix."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnxtrt.errors import Untranslatable
from onnxtrt.symbolic.registry import decomposition
from onnxtrt.symbolic.toolkit import all_fixed, upper_bound

# Up to about this many rows, a GPU multiplies as fast as it reads the matrices.
_FREE_ROWS = 256
# Weights to read, and multiplications, that take about as long as leaving the engine and coming back.
_FREE_WEIGHTS, _FREE_WORK = 2**24, 2**32


@decomposition("_grouped_mm", "transformers::grouped_mm_fallback")
def grouped_product(x: Tensor, matrices: Tensor, ends: Tensor | None = None, bias: Any = None, *_: Any) -> Any:
    """`ends` has where each expert's rows end.

    A few rows gather their experts' matrices. More are multiplied by every expert, and each keeps its own result.
    """
    if ends is None or bias is not None or (x.dim(), matrices.dim()) != (2, 3):
        return NotImplemented
    experts, rows = matrices.shape[0], upper_bound(x.shape[0])
    if rows is None or not all_fixed(*matrices.shape):
        return NotImplemented
    owner = (torch.arange(x.shape[0])[:, None] >= ends).sum(1)
    is_small = matrices.numel() <= _FREE_WEIGHTS and rows * matrices.numel() <= _FREE_WORK
    if rows < experts and rows * matrices[0].numel() <= _FREE_WEIGHTS and not is_small:
        return (x[:, None] @ matrices.index_select(0, owner.clamp(0, experts - 1)))[:, 0]
    if not is_small and not (2 * experts <= rows <= _FREE_ROWS and all_fixed(x.shape[0])):
        raise Untranslatable("for this many rows and weights, running every expert on every row would be slower")
    is_own = torch.arange(experts)[:, None] == owner
    return torch.where(is_own[..., None], x @ matrices, 0).sum(0)


@decomposition("histc")
def histogram(x: Tensor, bins: int, low: float, high: float) -> Any:
    """A router counts each expert's rows with it. Without a range, the data's own would decide the bins."""
    if not all_fixed(bins, low, high) or low >= high or (upper_bound(x.numel()) or _FREE_WORK) * bins > _FREE_WEIGHTS:
        return NotImplemented
    values = x.flatten()[:, None]
    place = ((values - low) * bins / (high - low)).long().clamp(max=bins - 1)
    return ((place == torch.arange(bins)) & (values >= low) & (values <= high)).sum(0).to(x.dtype)
