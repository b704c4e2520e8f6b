"""Embeddings, bags of them, `gather`, and one-hot codes whose width comes from the data."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxtrt.core.lookups import NO_NEGATIVE_INDICES
from onnxtrt.symbolic.registry import decomposition, symbolic, while_tracing
from onnxtrt.symbolic.toolkit import INT64, Value, cast, op, rank, with_rank

_MEAN, _MAX = 1, 2


def without_negative_indices(result: Value) -> Value:
    """Mark the lookup that made `result`: PyTorch refuses a negative index, which ONNX counts from the end."""
    result.producer().metadata_props[NO_NEGATIVE_INDICES] = "true"
    return result


@symbolic("embedding")
def embedding(table: Value, ids: Value, *_: Any) -> Value:
    return without_negative_indices(op.Gather(table, ids))


@symbolic("gather")
def gather(x: Value, axis: int, places: Value) -> Value:
    """PyTorch takes a 0-D tensor for a 1-D one."""
    dimensions = max(rank(x), 1)
    result = op.GatherElements(with_rank(x, dimensions), with_rank(cast(places, INT64), dimensions), axis=axis)
    return with_rank(without_negative_indices(result), rank(places))


@decomposition("embedding_bag")
def embedding_bag(table: Tensor, ids: Tensor, offsets: Tensor, *options: Any) -> Any:
    """Padding goes to a spare bag, which is dropped. An empty bag is zeros."""
    _, mode, _, weights, has_end, *padding = options
    count = offsets.shape[0] - has_end
    bags = torch.bucketize(torch.arange(ids.shape[0]), offsets.long(), right=True) - 1
    if padding and padding[0] is not None:
        bags = bags.masked_fill(ids == padding[0] % table.shape[0], count)
    rows = F.embedding(ids, table) if weights is None else F.embedding(ids, table) * weights[:, None]
    result = table.new_zeros(count + 1, table.shape[1])
    if mode in (_MEAN, _MAX):
        result = result.index_reduce(0, bags, rows, "mean" if mode == _MEAN else "amax", include_self=False)
    else:
        result = result.index_add(0, bags, rows)
    return result[:count], None, None, None


@while_tracing(F.one_hot)
def one_hot(tensor: Tensor, num_classes: Any = -1) -> Any:
    """Without a width, PyTorch's own reads the largest class as a Python number."""
    if not isinstance(num_classes, int) or num_classes != -1:
        return NotImplemented
    count = (tensor.max() + 1).item()
    torch._check(count >= 1)
    return (tensor[..., None] == torch.arange(count)).long()
