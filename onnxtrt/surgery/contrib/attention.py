"""ONNX Runtime's Attention and MultiHeadAttention. TensorRT ignores domains, and takes the first for the standard's."""

from __future__ import annotations

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Replacement
from onnxtrt.surgery.contrib.fused import decline_others, fused, microsoft, optional_add
from onnxtrt.surgery.contrib.heads import attend, causal, mask_bias, split_heads, swap_heads

ATTRIBUTES = ("num_heads", "unidirectional", "scale", "mask_filter_value", "qkv_hidden_sizes")


@fused(*microsoft("Attention"))
def expand_packed_attention(node: Node, op: Emitter) -> Replacement:
    """Writes ONNX Runtime's Attention as its projection, MatMul, masks, Softmax and MatMul."""
    decline_others(node, ATTRIBUTES, inputs=6)
    projected = optional_add(op, op.MatMul(*node.inputs[:2]), node.input(2))
    return attend_projected(node, op, projected, node.input(3), node.input(4), node.input(5))


def attend_projected(
    node: Node, op: Emitter, projected: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None = None
) -> Replacement:
    """The output, and the keys and values stacked. `projected` has queries, keys and values side by side."""
    sizes = node.attrs.get("qkv_hidden_sizes") or None
    parts = op.Split(projected, sizes, axis=2, num_outputs=None if sizes else 3, outputs=3)
    q, k, v = (split_heads(op, part, node.attrs["num_heads"]) for part in parts)
    if past is not None:
        k, v = (op.Concat(op.Gather(past, index), new, axis=2) for index, new in enumerate((k, v)))
    visible = causal(node, op, q, k, 0 if past is None else op.dim(past, 3))
    y = attend(node, op, q, k, v, mask_bias(node, op, mask, q, k), bias, visible=visible)
    return y if node.output(1) is None else [y, op.Concat(op.Unsqueeze(k, [0]), op.Unsqueeze(v, [0]), axis=0)]


@fused(*microsoft("MultiHeadAttention"))
def expand_multi_head_attention(node: Node, op: Emitter) -> Replacement:
    """Writes MultiHeadAttention, with separate or packed inputs and a growing cache, as MatMul, Softmax and MatMul."""
    decline_others(node, ATTRIBUTES, inputs=8)
    mask, bias, past_keys, past_values = map(node.input, range(4, 8))
    q, k, v = _heads(node, op)
    cached = past_keys is not None and (node.input(1) is None or op.rank(node.inputs[1]) != 4)
    if cached:
        k, v = op.Concat(past_keys, k, axis=2), op.Concat(past_values, v, axis=2)
    visible = causal(node, op, q, k, op.dim(past_keys, 2) if cached else 0)
    return [attend(node, op, q, k, v, mask_bias(node, op, mask, q, k), bias, visible=visible), k, v]


def _heads(node: Node, op: Emitter) -> list[Tensor]:
    """Queries, keys and values with their biases. Keys and values that come as heads already have theirs."""
    count, bias = node.attrs["num_heads"], node.input(3)
    parts: list[Tensor] = []
    projected = []
    for tensor in (tensor for tensor in node.inputs[:3] if tensor.name):
        if (rank := op.rank(tensor)) == 5:
            unpacked = [swap_heads(op, op.Gather(tensor, i, axis=3)) for i in range(3 - len(parts))]
        else:
            unpacked = [split_heads(op, tensor, count) if rank == 3 else tensor]
        parts += unpacked
        projected += [rank != 4] * len(unpacked)
    if bias is None:
        return parts
    width = op.size("Mul", count, op.dim(parts[0], 3))
    offsets = [0, width, op.size("Mul", width, 2), op.dim(bias, 0)]
    return [
        op.Add(part, op.Reshape(op.Slice(bias, [offsets[i]], [offsets[i + 1]]), [count, 1, -1]))
        if projected[i]
        else part
        for i, part in enumerate(parts)
    ]
