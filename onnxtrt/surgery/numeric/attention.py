"""The Attention and RotaryEmbedding operators of opset 23, as plain operators that TensorRT fuses."""

from __future__ import annotations

import functools
import math

import ml_dtypes
import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor, type_attribute
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.contrib.heads import merge_heads, split_heads
from onnxtrt.surgery.contrib.rotary import rotate
from onnxtrt.surgery.indexing.idioms import as_float, iota, place, reshape, same_size

_PLAIN_ATTRIBUTES = ("is_causal", "scale", "q_num_heads", "kv_num_heads")
_DEFAULTS = {"softcap": 0, "qk_matmul_output_mode": 0, "left_window_size": -1, "right_window_size": -1}


@rewrite("Attention", kind=Kind.ALWAYS, accuracy="rounding")
def expand_misread_attention(node: Node, op: Emitter) -> Replacement:
    """Write Attention with a mask, a cache or a rare option as MatMul, Softmax and MatMul, which TensorRT fuses too.

    Attention(q, k, v, mask)  ->  Where(sees a key, MatMul(Softmax(scale * MatMul(q, Transpose(k)) + bias), v), 0)

    ONNX gives zeros to a query that may attend to no key, which TensorRT's layer does not promise. The layer also
    ignores `nonpad_kv_seqlen` in a causal mask, and crashes the builder when one float32 tensor is Q, K and V.
    """
    return None if _is_plain(node) else _attend(node, op)


@rewrite("Attention", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_refused_attention(node: Node, op: Emitter) -> Replacement:
    """Write any other Attention as MatMul, Softmax and MatMul, if TensorRT refuses it."""
    return _attend(node, op)


@rewrite("RotaryEmbedding", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_refused_rotary_embedding(node: Node, op: Emitter) -> Replacement:
    """Write RotaryEmbedding as products and sums.

    RotaryEmbedding(x, cos, sin)  ->  Concat(x1 * cos - x2 * sin, x1 * sin + x2 * cos)

    TensorRT has the operator only from 10.15.
    """
    x, cosines, sines = node.inputs[:3]
    packed = op.rank(x) == 3
    heads = split_heads(op, x, node.attrs["num_heads"], explicit=True) if packed else x
    y = rotate(op, heads, node.input(3), cosines, sines, node.attrs.get("interleaved", 0))
    return merge_heads(op, y, op.dim(x, 2)) if packed else y


def _is_plain(node: Node) -> bool:
    """Whether each query sees every key, or every key up to its own place. TensorRT's layer is kept for these."""
    q, k, v, *more = node.inputs
    if any(tensor.name for tensor in (*more, *node.outputs[1:])) or q is k is v:
        return False
    if any(value != _DEFAULTS.get(key) for key, value in node.attrs.items() if key not in _PLAIN_ATTRIBUTES):
        return False
    return not node.attrs.get("is_causal") or (q.shape is not None and k.shape is not None and same_size(q, k, -2))


def _attend(node: Node, op: Emitter) -> Replacement:
    packed = op.rank(node.inputs[0]) == 3
    q, k, v = (
        split_heads(op, x, node.attrs[key], explicit=True) if packed else x
        for x, key in zip(node.inputs, ("q_num_heads", "kv_num_heads", "kv_num_heads"), strict=False)
    )
    if node.input(4) is not None:
        k, v = op.Concat(node.inputs[4], k, axis=2), op.Concat(node.inputs[5], v, axis=2)
    for_queries, for_keys = _scales(node, op, q)
    keys = op.Transpose(_repeat_heads(op, k, q), perm=[0, 1, 3, 2])
    scores = op.MatMul(op.Mul(q, for_queries), op.Mul(keys, for_keys))
    cap = node.attrs.get("softcap", 0.0)
    capped = op.Mul(op.Tanh(op.Div(scores, cap)), cap) if cap > 0 else scores
    visible, added = _masks(node, op, q, k)
    bias = _bias(op, visible, added, op.const(-np.inf, op.dtype(q)))
    biased = capped if bias is None else op.Add(capped, bias)
    may_be_empty = node.input(3) is not None or node.input(6) is not None or node.attrs.get("left_window_size", -1) >= 0
    # No row may be all minus infinity, which Softmax turns into NaN.
    if added is None:
        sees_a_key = _any_in_row(op, visible) if visible is not None and may_be_empty else None
        lowest = max(float(ml_dtypes.finfo(op.dtype(q)).min), float(np.finfo(np.float32).min))
        finite = _bias(op, visible, None, op.const(lowest, op.dtype(q)))
    else:
        sees_a_key = _any_in_row(op, op.Not(op.IsInf(bias, detect_positive=0)))
        finite = op.Where(sees_a_key, bias, 0)
    weights = _softmax(node, op, capped if finite is None else op.Add(capped, finite))
    y = op.MatMul(weights, _repeat_heads(op, v, q))
    if sees_a_key is not None:
        # Zeroing the weights ahead of the second MatMul would keep TensorRT from fusing the three.
        y, weights = op.Where(sees_a_key, y, 0), op.Where(sees_a_key, weights, 0)
    if packed:
        y = merge_heads(op, y, op.size("Mul", op.dim(q, 1), op.dim(v, 3)))
    return y, k, v, (scores, capped, biased, weights)[node.attrs.get("qk_matmul_output_mode", 0)]


def _any_in_row(op: Emitter, flags: Tensor) -> Tensor:
    return op.Greater(op.ReduceMax(op.cast(flags, np.int32), [-1]), 0)


def _repeat_heads(op: Emitter, x: Tensor, q: Tensor) -> Tensor:
    """Repeat each key or value head for the query heads of its group."""
    if same_size(x, q, 1):
        return x
    batch, heads, length, width = op.dims(x)
    wanted = op.dim(q, 1)
    repeated = op.Expand(op.Unsqueeze(x, [2]), [1, 1, op.size("Div", wanted, heads), 1, 1])
    return reshape(op, repeated, [batch, wanted, length, width])


def _scales(node: Node, op: Emitter, q: Tensor) -> tuple[float | Tensor, float | Tensor]:
    """Queries and keys each take the root of the scale, as in the standard."""
    if (scale := node.attrs.get("scale")) is not None:
        return math.copysign(abs(scale) ** 0.5, scale), abs(scale) ** 0.5
    root = op.cast(op.Pow(as_float(op, op.dim(q, 3)), -0.25), op.dtype(q))
    return (op.Squeeze(root, [0]),) * 2


def _softmax(node: Node, op: Emitter, scores: Tensor) -> Tensor:
    own = op.dtype(scores)
    inner = type_attribute(node, "softmax_precision") or own
    return op.cast(op.Softmax(op.cast(scores, inner), axis=-1), own)


def _masks(node: Node, op: Emitter, q: Tensor, k: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Which keys each query sees, and the floats that are added to the scores. Either may be absent."""
    conditions, added = _conditions(node, op, q, k), node.input(3)
    if added is not None and op.dtype(added).kind == "b":
        conditions, added = [*conditions, added], None
    visible = functools.reduce(op.And, conditions) if conditions else None
    return visible, None if added is None else op.cast(added, op.dtype(q))


def _bias(op: Emitter, visible: Tensor | None, added: Tensor | None, hidden: Tensor) -> Tensor | None:
    """Both masks as one, with `hidden` for each key that is out of sight."""
    if visible is None:
        return added
    return op.Where(visible, op.const(0, op.dtype(hidden)) if added is None else added, hidden)


def _conditions(node: Node, op: Emitter, q: Tensor, k: Tensor) -> list[Tensor]:
    """Masks that a key must all pass to be seen by a query."""
    left = node.attrs.get("left_window_size", -1)
    right = 0 if node.attrs.get("is_causal") else node.attrs.get("right_window_size", -1)
    keys, conditions = iota(op, op.dim(k, 2), 3, 4), []
    offset = op.dim(node.inputs[4], 2) if node.input(4) is not None else 0
    if (lengths := node.input(6)) is not None:
        lengths = place(op, lengths, 0, 4)
        conditions.append(op.Less(keys, lengths))
        offset = op.Sub(lengths, op.dim(q, 2))
    queries = op.Add(iota(op, op.dim(q, 2), 2, 4), offset)
    if right >= 0:
        conditions.append(op.Less(keys, op.Add(queries, right + 1)))
    if left >= 0:
        conditions.append(op.Greater(keys, op.Sub(queries, left + 1)))
    return conditions
