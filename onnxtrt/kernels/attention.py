"""Attention and rotary embeddings."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from onnxtrt.kernels.indexing import gather
from onnxtrt.kernels.registry import Unsupported, kernel


def _heads(x: Tensor, count: int) -> Tensor:
    """As batch, head, token, feature."""
    return x if x.ndim == 4 else x.unflatten(2, (count, x.shape[2] // count)).transpose(1, 2)


@kernel("Attention", outputs=3, softmax_precision=(1,))
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    q, key, value = _heads(query, q_num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    past = 0
    if past_key is not None and past_value is not None:
        past, key, value = past_key.shape[2], torch.cat([past_key, key], 2), torch.cat([past_value, value], 2)
    wide = torch.promote_types(q.dtype, torch.float32)
    k, v = (x.to(wide).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = (q.to(wide) @ k.mT).mul_(q.shape[3] ** -0.5 if scale is None else scale)
    if softcap:
        scores.div_(softcap).tanh_().mul_(softcap)
    if mask is not None:
        if mask.shape[-1] != k.shape[2]:
            raise Unsupported("the mask is shorter than the keys")
        scores = scores.masked_fill_(~mask, -math.inf) if mask.dtype == torch.bool else scores.add_(mask)
    if is_causal:
        scores.masked_fill_(torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).triu(past + 1), -math.inf)
    result = scores.softmax(-1) @ v
    result = result.masked_fill_(scores.isneginf().all(-1, keepdim=True), 0).to(q.dtype)  # rows that see no key
    return result if query.ndim == 4 else result.transpose(1, 2).flatten(2), key, value


@kernel("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    checked: bool,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _heads(x, num_heads)
    half = (rotary_embedding_dim or heads.shape[3]) // 2
    if positions is not None:
        if checked and (positions < 0).any():
            raise IndexError("a position is negative")
        cos, sin = (gather(table, positions, checked=checked) for table in (cos, sin))
    cos, sin = cos[:, None, :, :half], sin[:, None, :, :half]
    pair = -1 if interleaved else -2
    a, b = heads[..., : 2 * half].unflatten(3, (half, 2) if interleaved else (2, half)).unbind(pair)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], pair).flatten(3)
    result = torch.cat([turned, heads[..., 2 * half :]], 3)
    return result if x.ndim == 4 else result.transpose(1, 2).flatten(2)
