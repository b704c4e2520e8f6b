"""The parts of attention that its rewrites have in common. Heads are laid out [batch, head, token, size]."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from onnxtrt.ir.emit import Decline, Emitter, Size
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.surgery.contrib.fused import optional_add
from onnxtrt.surgery.indexing.idioms import iota, reshape


def split_heads(op: Emitter, x: Tensor, heads: int, *, explicit: bool = False) -> Tensor:
    """`explicit` spells out every size, which needs the rank of `x`, instead of leaving them to 0 and -1."""
    if not explicit:
        return swap_heads(op, op.Reshape(x, [0, 0, heads, -1]))
    batch, length, width = op.dims(x)
    return swap_heads(op, reshape(op, x, [batch, length, heads, op.size("Div", width, heads)]))


def swap_heads(op: Emitter, x: Tensor) -> Tensor:
    return op.Transpose(x, perm=[0, 2, 1, 3])


def merge_heads(op: Emitter, x: Tensor, width: Size = -1) -> Tensor:
    return op.Reshape(swap_heads(op, x), [0, 0, width])


def attend(
    node: Node, op: Emitter, q: Tensor, k: Tensor, v: Tensor, *biases: Tensor | None, visible: Tensor | None = None
) -> Tensor:
    """[batch, token, hidden], with the node's `scale` and `softcap`. Keys that are not `visible` get no weight."""
    dtype, size = op.dtype(q), op.dim(q, 3)
    scale = node.attrs.get("scale") or (size**-0.5 if isinstance(size, int) else op.Pow(op.cast(size, dtype), -0.5))
    scores = op.MatMul(op.Mul(q, scale), op.Transpose(k, perm=[0, 1, 3, 2]))
    if cap := node.attrs.get("softcap"):
        scores = op.Mul(op.Tanh(op.Div(scores, cap)), cap)
    scores = optional_add(op, scores, *biases)
    if visible is not None:
        scores = op.Where(visible, scores, float(ml_dtypes.finfo(dtype).min))
    return merge_heads(op, op.MatMul(op.Softmax(scores, axis=-1), v))


def causal(node: Node, op: Emitter, q: Tensor, k: Tensor, past: Size) -> Tensor | None:
    """What each query sees, if the node is `unidirectional`. ONNX Runtime hides no key from the last query."""
    if not node.attrs.get("unidirectional"):
        return None
    count = op.dim(q, 2)
    queries = op.Unsqueeze(iota(op, count), [1])
    earlier = op.LessOrEqual(iota(op, op.dim(k, 2)), op.Add(queries, past))
    return op.Or(earlier, op.Equal(queries, op.size("Sub", count, 1)))


def mask_bias(node: Node, op: Emitter, mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    """What a mask adds to the scores. The mask has 0 or 1 for each key (or query and key), or each sequence's end."""
    if mask is None:
        return None
    if (rank := op.rank(mask)) > 3:
        raise Decline("a mask of four dimensions has no rewrite")
    kept = _within_ends(op, mask, q, k) if rank == 1 else op.Greater(mask, 0)
    dtype = op.dtype(q)
    hidden = max(node.attrs.get("mask_filter_value", -10000.0), float(ml_dtypes.finfo(dtype).min))
    return op.Where(op.Unsqueeze(kept, [1] if rank == 3 else [1, 2]), np.zeros((), dtype), hidden)


def _within_ends(op: Emitter, mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """The mask has an end for each batch item, and perhaps after those a start for each."""
    keys, batch = op.cast(iota(op, op.dim(k, 2)), op.dtype(mask)), op.dim(q, 0)
    if mask.shape[0] is not None and mask.shape[0] == q.shape[0]:
        return op.Less(keys, op.Unsqueeze(mask, [1]))
    if isinstance(batch, int) and isinstance(mask.shape[0], int) and mask.shape[0] != 2 * batch:
        raise Decline("a mask for packed sequences has no rewrite")
    ends = op.Slice(mask, [0], [batch])
    starts = op.Slice(op.Concat(mask, op.Mul(ends, 0), axis=0), [batch], [op.size("Mul", batch, 2)])
    return op.And(op.Less(keys, op.Unsqueeze(ends, [1])), op.GreaterOrEqual(keys, op.Unsqueeze(starts, [1])))
