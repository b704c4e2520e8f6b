"""ONNX Runtime's GroupQueryAttention, in which each batch item has its own length within the cache."""

from __future__ import annotations

import numpy as np

from onnxtrt.ir.emit import Decline, Emitter, Size
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Replacement
from onnxtrt.surgery.contrib.fused import decline_others, fused, microsoft
from onnxtrt.surgery.contrib.heads import attend, split_heads
from onnxtrt.surgery.contrib.rotary import rotate
from onnxtrt.surgery.indexing.idioms import iota

_ATTRIBUTES = (
    *("num_heads", "kv_num_heads", "scale", "softcap", "local_window_size", "do_rotary", "rotary_interleaved"),
    *("causal", "smooth_softmax", "qk_norm_epsilon"),
)


@fused(*microsoft("GroupQueryAttention"))
def expand_grouped_attention(node: Node, op: Emitter) -> Replacement:
    """Writes GroupQueryAttention as its rotation, an update of the cache, and causal attention within a window."""
    decline_others(node, _ATTRIBUTES, inputs=11)
    if node.attrs.get("smooth_softmax") == 1 or not node.attrs.get("causal", 1):
        raise Decline("only causal attention with a plain softmax has a rewrite")
    q, k, v = _heads(node, op)
    count, total = op.dim(q, 2), op.Reshape(op.cast(node.inputs[6], np.int64), [1])
    lengths = op.Add(op.Reshape(op.cast(node.inputs[5], np.int64), [-1, 1]), 1)
    # A first prompt may be padded at its end, and starts at 0 all the same.
    starts = op.Where(op.Equal(total, op.vector([count])), 0, op.Sub(lengths, op.vector([count])))
    places = op.Add(starts, iota(op, count))
    if node.attrs.get("do_rotary"):
        given, interleaved = node.input(9), node.attrs.get("rotary_interleaved", 0)
        cosines, sines = node.inputs[7:9]
        q, k = (rotate(op, x, places if given is None else given, cosines, sines, interleaved) for x in (q, k))
    if (past := node.input(3)) is not None:
        size = op.size("Max", total, op.dim(past, 2))
        k, v = _append(op, past, k, starts, size), _append(op, node.inputs[4], v, starts, size)
    groups = np.arange(node.attrs["num_heads"]) // (node.attrs["num_heads"] // node.attrs["kv_num_heads"])
    keys, values = (op.Gather(op.Slice(x, [0], total, [2]), groups, axis=1) for x in (k, v))
    visible = _visible(op, places, lengths, total, node.attrs.get("local_window_size", -1))
    return [attend(node, op, q, keys, values, node.input(10), visible=visible), k, v]


def _heads(node: Node, op: Emitter) -> list[Tensor]:
    counts = [node.attrs["num_heads"], node.attrs["kv_num_heads"], node.attrs["kv_num_heads"]]
    if node.input(1) is None:
        return op.Split(split_heads(op, node.inputs[0], sum(counts)), counts, axis=1, outputs=3)
    return [split_heads(op, x, count) for x, count in zip(node.inputs, counts, strict=False)]


def _append(op: Emitter, past: Tensor, new: Tensor, starts: Tensor, size: Size) -> Tensor:
    """A cache of `size` tokens that has, for each batch item, the past up to its start, the new tokens, and zeros."""
    batch, heads, count, width = op.dims(new)
    places = iota(op, size)
    offsets = op.Sub(places, starts)
    filled = op.Less(offsets, op.vector([count]))
    source = op.Where(op.Less(offsets, 0), places, op.Add(offsets, op.vector([op.dim(past, 2)])))
    index = op.Expand(op.Unsqueeze(op.Where(filled, source, 0), [1, 3]), [batch, heads, size, width])
    return op.Where(op.Unsqueeze(filled, [1, 3]), op.GatherElements(op.Concat(past, new, axis=2), index, axis=2), 0)


def _visible(op: Emitter, places: Tensor, lengths: Tensor, total: Tensor, window: int) -> Tensor:
    """A query in the padding sees what the last real one does."""
    behind = op.Sub(op.Unsqueeze(op.Min(places, op.Sub(lengths, 1)), [1, 3]), iota(op, total))
    visible = op.GreaterOrEqual(behind, 0)
    return op.And(visible, op.Less(behind, window)) if window >= 0 else visible
