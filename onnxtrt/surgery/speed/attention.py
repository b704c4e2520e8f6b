"""Attention in the forms for which TensorRT has its quickest kernels."""

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Graph, Node, Tensor, producer, static_shape, walk
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.speed.masks import guarded, mask_values, masked_product
from onnxtrt.surgery.speed.patterns import HIDDEN_SCORE, sole_reader, unscaled

_ATTENTION_OPSET = 23
_HEAD_SIZES = range(16, 129, 8)
_SHORTEST_CAUSAL = 256  # the kernel skips blocks of up to 128 keys


def raised_opset(graph: Graph, wanted: int) -> int:
    """From 20 to 23 opsets only add types and options, except that GroupNormalization changes its meaning at 21."""
    changes = graph.opset < 21 and any(node.operator == "GroupNormalization" for node in walk(graph))
    return graph.opset if changes or graph.opset < 20 else max(graph.opset, wanted)


@rewrite("MatMul", kind=Kind.FOR_SPEED, accuracy="approximate")
def use_causal_attention(node: Node, op: Emitter) -> Replacement:
    """Turns attention under a constant causal mask into TensorRT's causal kernel, which skips the hidden half.

    MatMul(Softmax(MatMul(q, k) * scale + causal mask), v)  ->  Attention(q, Transpose(k), v, is_causal=1)

    It is as exact as the original, but the kernel exists only for the half types.
    """
    graph, v = op.context.graph, node.inputs[1]
    softmax = guarded(node.inputs[0]) or producer(node.inputs[0], "Softmax")  # a causal mask empties no row
    if softmax is None or softmax.attrs.get("axis", -1) not in (-1, 3) or sole_reader(node.inputs[0]) is not node:
        return None
    if (found := masked_product(softmax.inputs[0])) is None or len(shape := list(v.shape or ())) != 4:
        return None
    scores, outer = unscaled(found[0])
    (q, a), (k, b) = map(unscaled, scores.inputs[0].inputs)
    batch, heads, length, width = shape
    shapes = [list(tensor.shape or ()) for tensor in (q, k, node.outputs[0])]
    if None in shape or shapes != [shape, [batch, heads, width, length], shape] or width not in _HEAD_SIZES:
        return None
    if not isinstance(length, int) or length < _SHORTEST_CAUSAL or outer * a * b <= 0 or q is v:
        return None
    if not _is_causal(mask_values(found[1], graph), length) or raised_opset(graph, _ATTENTION_OPSET) < _ATTENTION_OPSET:
        return None
    graph.opset = raised_opset(graph, _ATTENTION_OPSET)
    return op.Attention(q, op.Transpose(k, perm=[0, 1, 3, 2]), v, is_causal=1, scale=outer * a * b)


def _is_causal(mask: np.ndarray | None, length: int) -> bool:
    if mask is None or mask.shape[-2:] != (length, length):
        return False
    return bool(np.where(np.tri(length, dtype=bool), mask == 0, mask <= HIDDEN_SCORE).all())


@rewrite("Attention", kind=Kind.FOR_SPEED)
def share_key_value_heads(node: Node, op: Emitter) -> Replacement:
    """Gives the attention kernel grouped keys and values as they are, instead of a copy for each query head."""
    if len(node.inputs) != 3 or len(node.outputs) != 1:
        return None
    k, v = map(_before_repetition, node.inputs[1:])
    if k is None or v is None or static_shape(k) != static_shape(v):
        return None
    return op.Attention(node.inputs[0], op.Squeeze(k, [2]), op.Squeeze(v, [2]), **node.attrs)


def _before_repetition(tensor: Tensor) -> Tensor | None:
    """The [batch, groups, 1, length, width] that was expanded and reshaped to [batch, heads, length, width]."""
    reshape = producer(tensor, "Reshape")
    if reshape is None or (expand := producer(reshape.inputs[0], "Expand")) is None:
        return None
    small, large = static_shape(expand.inputs[0]), static_shape(expand.outputs[0])
    if small is None or large is None or len(large) != 5 or small != (*large[:2], 1, *large[3:]):
        return None
    return expand.inputs[0] if static_shape(tensor) == (large[0], large[1] * large[2], *large[3:]) else None
