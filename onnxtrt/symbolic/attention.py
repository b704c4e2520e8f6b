"""Attention under a mask. PyTorch gives zeros to a query whose keys are all hidden; the stock translation does not.

The zeros are put in behind the second product, so that TensorRT still fuses MatMul, Softmax and MatMul.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from onnxtrt.symbolic.registry import Site, symbolic, while_tracing
from onnxtrt.symbolic.toolkit import (
    BOOL,
    FLOAT,
    INT32,
    Size,
    Value,
    along,
    cast,
    count_to,
    is_value,
    known,
    op,
    quotient,
    rank,
    reshaped,
    size,
    sizes,
    transposed,
    vector,
    with_rank,
)


@symbolic("scaled_dot_product_attention")
def scaled_dot_product_attention(
    q: Value, k: Value, v: Value, mask: Any, dropout: Any, causal: bool, *, scale: Any, site: Site, enable_gqa: bool
) -> Any:
    if mask is None or is_value(dropout) or dropout:
        return NotImplemented
    if enable_gqa:
        wanted = site.args[0].shape[-3]
        k, v = (
            x if known(fake.shape[-3] == wanted) else _repeat_heads(x, size(q, -3))
            for x, fake in zip((k, v), site.args[1:], strict=False)
        )
    mask = with_rank(mask, max(rank(mask), 2))
    if causal:
        earlier = op.LessOrEqual(along(count_to(size(k, -2)), 1, 2), along(count_to(size(q, -2)), 0, 2))
        hidden = cast(-math.inf, mask.dtype)
        mask = op.And(earlier, mask) if mask.dtype == BOOL else op.Where(earlier, mask, hidden)
    bias, sees_a_key = _bias(mask, q)
    weights = op.Softmax(op.Add(_scores(q, k, scale), bias), axis=-1)
    return op.Where(sees_a_key, op.MatMul(weights, v), cast(0, q.dtype))


@symbolic("_scaled_dot_product_flash_attention_for_cpu")
def cpu_attention(
    q: Value, k: Value, v: Value, dropout: Any, causal: bool, *, attn_mask: Any, scale: Any, site: Site
) -> Any:
    """The kernel that a partly decomposed program names. Its second result is for training."""
    y = scaled_dot_product_attention(q, k, v, attn_mask, dropout, causal, scale=scale, site=site, enable_gqa=True)
    return y if y is NotImplemented else [y, None]


def _repeat_heads(x: Value, wanted: Size) -> Value:
    """Repeat each key or value head for the query heads of its group."""
    *batch, heads, length, width = sizes(x)
    repeated = op.Expand(
        op.Unsqueeze(x, [rank(x) - 2]), vector([*batch, heads, quotient(wanted, heads), length, width])
    )
    return reshaped(repeated, [*batch, wanted, length, width])


def _scores(q: Value, k: Value, scale: Any) -> Value:
    """Queries and keys each take the root of the scale, which keeps their product within the range of fp16."""
    if scale is None:
        width = size(q, -1)
        scale = op.Reciprocal(op.Sqrt(cast(width, FLOAT))) if is_value(width) else max(width, 1) ** -0.5
    if is_value(scale):
        for_keys = op.Sqrt(op.Abs(scale))
        for_queries = op.Mul(for_keys, op.Sign(scale))
    else:
        for_keys = math.sqrt(abs(scale))
        for_queries = math.copysign(for_keys, scale)
    keys = transposed(k, [*range(rank(k) - 2), rank(k) - 1, rank(k) - 2])
    return op.MatMul(op.Mul(q, cast(for_queries, q.dtype)), op.Mul(keys, cast(for_keys, q.dtype)))


def _bias(mask: Value, q: Value) -> tuple[Value, Value]:
    """What is added to the scores, which leaves no row at minus infinity; and for each query, whether it sees a key."""
    zero = cast(0, q.dtype)
    visible = mask if mask.dtype == BOOL else op.Not(op.IsInf(mask, detect_positive=0))
    sees_a_key = op.Greater(op.ReduceMax(cast(visible, INT32), [-1], keepdims=1), cast(0, INT32))
    if mask.dtype == BOOL:
        return op.Where(mask, zero, cast(q.dtype.min, q.dtype)), sees_a_key
    return op.Where(sees_a_key, cast(mask, q.dtype), zero), sees_a_key


@while_tracing(torch.nn.functional.scaled_dot_product_attention)
def tie_keys_to_values(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> Any:
    """The CPU's kernel does not check that each key has a value, so no run of the model would show that it must."""
    if not key.is_nested:
        torch._check(key.shape[-2] == value.shape[-2])
    return NotImplemented
