"""Workarounds for two faults of the flash attention kernel, each of which shows only at some sizes."""

from __future__ import annotations

import numpy as np

from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Constant, Node, Tensor, producer, static_shape
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.speed.patterns import sole_reader, unscaled
from onnxtrt.tensorrt_api import Fault

_BEFORE_SOFTMAX = ("Add", "Cast", "Div", "Max", "Mul", "Reshape", "Where")
_FURTHEST_PRODUCT = 8  # nodes between the first MatMul and the Softmax
_FEW_QUERIES = 256


@rewrite("Attention", kind=Kind.ALWAYS, accuracy="rounding", fault=Fault.CAUSAL_SCALE)
def scale_queries_beforehand(node: Node, op: Emitter) -> Replacement:
    """Scale the queries of causal attention outside the flash kernel, which may apply its scale twice.

    Attention<scale=s>(q, k, v)  ->  Attention<scale=1>(Neg(q * -s), k, v)

    TensorRT would take a plain Mul back into the kernel. It leaves one that is behind a Neg in the kernel that lays
    out the heads, where neither costs anything.
    On an H200 with TensorRT-RTX 1.4 and heads of 64, the kernel was wrong at 512 tokens, and right at 128 and 1,024.
    """
    if not node.attrs.get("is_causal") or len(node.outputs) != 1:
        return None
    (q, a), (k, b) = map(unscaled, node.inputs[:2])
    if (scale := node.attrs.get("scale")) is None:
        if not isinstance(width := op.dim(q, -1), int):
            raise Decline("the size of its heads is not known")
        scale = (width / node.attrs["q_num_heads"] if op.rank(q) == 3 else width) ** -0.5
    if scale == a == b == 1:
        return None
    return op.Attention(op.Neg(op.Mul(q, -scale * a * b)), k, *node.inputs[2:], **(node.attrs | {"scale": 1.0}))


@rewrite("Softmax", kind=Kind.ALWAYS, fault=Fault.ADDED_MASK)
def avoid_flash_kernel(node: Node, op: Emitter) -> Replacement:
    """Keep attention whose mask is added to the scores from the flash kernel, which may get it wrong.

    p  ->  Where(IsNaN(p), NaN, p)

    This changes no value, but makes TensorRT take its older fused kernel or separate ones. Attention of a fixed shape
    with few queries is left: the fault has not been seen there, and at a fixed shape validation would see it.
    On an H200 it was wrong, with any scale, for 2x9 heads of 1,024 tokens, and right for 4x6 heads of 512.
    """
    scores, reader = node.inputs[0], sole_reader(node.outputs[0])
    if reader is not None and reader.operator == "Cast":
        reader = sole_reader(reader.outputs[0])
    if reader is None or reader.operator != "MatMul" or not _is_product_plus_mask(scores):
        return None
    if (shape := static_shape(scores)) is not None and (len(shape) < 2 or shape[-2] <= _FEW_QUERIES):
        return None
    weights = op.Softmax(scores, **node.attrs)
    return op.Where(op.IsNaN(weights), np.nan, weights)


def _is_product_plus_mask(tensor: Tensor, added: bool = False, depth: int = _FURTHEST_PRODUCT) -> bool:
    if (product := producer(tensor, "MatMul")) is not None:
        is_linear_layer = isinstance(keys := product.inputs[1], Constant) and keys.values.ndim < 3
        return added and not is_linear_layer
    if not depth or (node := producer(tensor, *_BEFORE_SOFTMAX)) is None:
        return False
    return any(_is_product_plus_mask(operand, added or node.op == "Add", depth - 1) for operand in node.inputs)
