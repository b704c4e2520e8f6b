"""The Attention and RotaryEmbedding operators of opset 23, as the plain operators that TensorRT fuses."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from onnxtrt.surgery.contrib.rotary import rotate
from onnxtrt.surgery.emit import Emitter, Size
from onnxtrt.surgery.indexing.idioms import as_float, iota, place, reshape, same_size
from onnxtrt.surgery.ir import Node, Tensor, type_attribute
from onnxtrt.surgery.passes import Kind, Replacement, rewrite

_NATIVE = "~native"


@rewrite("Attention", kind=Kind.ALWAYS, accuracy="rounding")
def expand_attention(node: Node, op: Emitter) -> Replacement:
    """Write Attention as MatMul, Softmax and MatMul, because TensorRT's own layer crashes or errs on some forms.

    Attention(q, k, v, mask)  ->  MatMul(Softmax(scale * MatMul(q, Transpose(k)) + bias), v)

    The layer ignores `nonpad_kv_seqlen` in a causal mask, and crashes the builder when one float32 tensor is Q, K and
    V. With a mask it leaves a deep fp16 Llama 18% off on RTX 1.4. A query that may attend to no key gives zeros.
    """
    if _chosen_for_speed(node):
        return None
    if node.input(3) is not None and op.dtype(node.inputs[0]).itemsize == 2:
        op.context.note(
            "These Attention nodes are where TensorRT alone goes wrong: with a mask in half precision, "
            "RTX 1.4's own kernel leaves a deep model 18% off. They are written in a form that avoids it."
        )
    return _attend(node, op)


@rewrite("Attention", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_refused_attention(node: Node, op: Emitter) -> Replacement:
    """Write an Attention that was brought in for speed as MatMul, Softmax and MatMul again, if TensorRT refuses it."""
    return _attend(node, op)


@rewrite("RotaryEmbedding", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_refused_rotary_embedding(node: Node, op: Emitter) -> Replacement:
    """Write RotaryEmbedding as products and sums.

    RotaryEmbedding(x, cos, sin)  ->  Concat(x1 * cos - x2 * sin, x1 * sin + x2 * cos)

    TensorRT has the operator only from 10.15.
    """
    x, cosines, sines = node.inputs[:3]
    packed = op.rank(x) == 3
    heads = _split_heads(op, x, node.attrs["num_heads"]) if packed else x
    y = rotate(op, heads, node.input(3), cosines, sines, node.attrs.get("interleaved", 0))
    return _merge_heads(op, y, op.dim(x, 2)) if packed else y


def native_attention(op: Emitter, q: Tensor, k: Tensor, v: Tensor, **attrs: Any) -> Tensor:
    """An Attention that is not expanded again if it is causal. The mark is in its name, which outlasts this run."""
    result = op.Attention(q, k, v, **attrs)
    op.nodes[-1].name = op.context.graph.names.fresh(op.nodes[-1].name + _NATIVE)
    return result


def _chosen_for_speed(node: Node) -> bool:
    """The plain causal form, whose kernel skips the masked blocks, is kept where a rewrite has asked for it."""
    return _NATIVE in node.name and len(node.inputs) == 3 and bool(node.attrs.get("is_causal"))


def _attend(node: Node, op: Emitter) -> Replacement:
    packed = op.rank(node.inputs[0]) == 3
    q, k, v = (
        _split_heads(op, x, node.attrs[key]) if packed else x
        for x, key in zip(node.inputs, ("q_num_heads", "kv_num_heads", "kv_num_heads"), strict=False)
    )
    if node.input(4) is not None:
        k, v = op.Concat(node.inputs[4], k, axis=2), op.Concat(node.inputs[5], v, axis=2)
    for_queries, for_keys = _scales(node, op, q)
    keys = op.Transpose(_share(op, k, q), perm=[0, 1, 3, 2])
    scores = op.MatMul(op.Mul(q, for_queries), op.Mul(keys, for_keys))
    cap = node.attrs.get("softcap", 0.0)
    capped = op.Mul(op.Tanh(op.Div(scores, cap)), cap) if cap > 0 else scores
    bias = _bias(node, op, q, k)
    biased = capped if bias is None else op.Add(capped, bias)
    weights = _softmax(node, op, biased)
    if node.input(3) is not None or node.input(6) is not None or node.attrs.get("left_window_size", -1) >= 0:
        # Behind the second MatMul, this guard would let in a kernel that gets deep fp16 models wrong on RTX 1.4.
        weights = op.Where(op.Equal(op.ReduceMax(bias, [-1]), -np.inf), 0, weights)
    y = op.MatMul(weights, _share(op, v, q))
    if packed:
        y = _merge_heads(op, y, op.size("Mul", op.dim(q, 1), op.dim(v, 3)))
    return y, k, v, (scores, capped, biased, weights)[node.attrs.get("qk_matmul_output_mode", 0)]


def _split_heads(op: Emitter, x: Tensor, heads: int) -> Tensor:
    batch, length, width = op.dims(x)
    return op.Transpose(reshape(op, x, [batch, length, heads, op.size("Div", width, heads)]), perm=[0, 2, 1, 3])


def _merge_heads(op: Emitter, x: Tensor, width: Size) -> Tensor:
    return op.Reshape(op.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, width])


def _share(op: Emitter, x: Tensor, q: Tensor) -> Tensor:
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


def _bias(node: Node, op: Emitter, q: Tensor, k: Tensor) -> Tensor | None:
    """What is added to the scores: the given mask, and minus infinity for each key that is out of sight."""
    dtype, mask = op.dtype(q), node.input(3)
    hidden, bias = op.const(-np.inf, dtype), None
    if mask is not None:
        bias = op.Where(mask, op.const(0, dtype), hidden) if op.dtype(mask).kind == "b" else op.cast(mask, dtype)
    if conditions := _conditions(node, op, q, k):
        return op.Where(functools.reduce(op.And, conditions), op.const(0, dtype) if bias is None else bias, hidden)
    return bias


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
