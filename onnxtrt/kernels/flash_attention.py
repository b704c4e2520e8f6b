"""Attention with a Boolean mask in Triton. Importing this module needs Triton, which is optional."""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 64  # queries for each program, and keys for each of its rounds
_STAGES = 2  # rounds whose keys and values are loaded at a time
_LOWEST = -3e38  # finite in fp32
_LEAST_WIDTH = 16  # of a product on tensor cores


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    is_causal: bool,
    visible: Tensor | None,
    hidden: float,
    kept: Tensor | None,
) -> Tensor:
    """All are [batch, head, token, feature], and are read in place. The result has each token's heads side by side.

    A score that is not `visible` becomes `hidden`, which must be finite. A query that is not `kept` gives zeros.
    """
    batch, heads, queries, width = query.shape
    keys, y = key.shape[2], query.new_empty(batch, queries, heads, width).transpose(1, 2)
    mask = query if visible is None else visible.expand(batch, heads, queries, keys)
    gate = query if kept is None else kept.expand(batch, heads, queries, 1)
    if any(x.stride(2) * x.shape[2] >= 2**30 for x in (query, key, value, mask, y)):
        raise NotImplementedError("its offsets within a head have 32 bits")
    _attend[batch * heads * triton.cdiv(queries, _BLOCK),](
        *((x, x.stride()) for x in (query, key, value, mask, gate, y)),
        *(heads, heads // key.shape[1], queries, keys, scale / math.log(2), max(hidden / math.log(2), _LOWEST)),
        *(is_causal, visible is not None, kept is not None),
        *(width, max(triton.next_power_of_2(width), _LEAST_WIDTH), _BLOCK),
        num_stages=_STAGES,
    )
    return y


@triton.jit(do_not_specialize=["heads", "repeats", "queries"])
def _attend(
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    visible: tl.tuple,
    kept: tl.tuple,
    y: tl.tuple,
    heads: tl.int32,
    repeats: tl.int32,
    queries: tl.int32,
    keys: tl.tensor,
    scale: tl.float32,
    hidden: tl.float32,
    CAUSAL: tl.constexpr,
    MASKED: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    FEATURES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each tensor comes with its strides. Scores are powers of two, and the sums so far follow the `largest` one."""
    blocks = (queries + BLOCK - 1) // BLOCK
    first, plane = tl.program_id(0) % blocks * BLOCK, (tl.program_id(0) // blocks).to(tl.int64)
    item, head = plane // heads, plane % heads
    row, feature = first + tl.arange(0, BLOCK)[:, None], tl.arange(0, FEATURES)[None, :]
    is_query = (row < queries) & (feature < WIDTH)
    asked = tl.load(_at(query, item, head, row, feature), is_query, 0.0)
    largest, total = tl.full((BLOCK,), -float("inf"), tl.float32), tl.full((BLOCK,), 0.0, tl.float32)
    result = tl.full((BLOCK, FEATURES), 0.0, tl.float32)
    factor = 1.0 if MASKED else scale  # scaled last, a score needs no multiplication of its own
    for start in range(0, tl.minimum(first + BLOCK, keys) if CAUSAL else keys, BLOCK):
        token = start + tl.arange(0, BLOCK)
        is_key = (token[:, None] < keys) & (feature < WIDTH)
        offered = tl.load(_at(key, item, head // repeats, token[:, None], feature), is_key, 0.0)
        scores, counts = tl.dot(asked, tl.trans(offered)), token[None, :] < keys
        if MASKED:
            sees = tl.load(_at(visible, item, head, row, token[None, :]), (row < queries) & counts, 0)
            scores = tl.where(sees, scores * scale, hidden)
        if start + BLOCK > (first if CAUSAL else keys):  # only the last round has keys that do not count
            scores = tl.where(counts & (token[None, :] <= row) if CAUSAL else counts, scores, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1) * factor)
        weights, decay = tl.exp2(scores * factor - new_largest[:, None]), tl.exp2(largest - new_largest)
        values = tl.load(_at(value, item, head // repeats, token[:, None], feature), is_key, 0.0)
        result = tl.dot(weights.to(values.dtype), values, result * decay[:, None])
        largest, total = new_largest, total * decay + tl.sum(weights, 1)
    result /= total[:, None]
    if GATED:
        result = tl.where(tl.load(_at(kept, item, head, row, 0), row < queries, 0), result, 0.0)
    tl.store(_at(y, item, head, row, feature), result.to(asked.dtype), is_query)


@triton.jit
def _at(tensor: tl.tuple, item: tl.tensor, head: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    start, strides = tensor
    return start + (item * strides[0] + head * strides[1]) + (row * strides[2] + column * strides[3])
