"""Weights that ONNX Runtime packs in blocks of 2, 4 or 8 bits.

TensorRT's own 4-bit weights take neither the zero points nor the negative scales that these files have.
"""

from __future__ import annotations

import numpy as np

from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Node
from onnxtrt.ir.passes import Replacement
from onnxtrt.surgery.contrib.fused import decline_others, fused, microsoft, optional_add


@fused(*microsoft("MatMulNBits"))
def unpack_matmul_weights(node: Node, op: Emitter) -> Replacement:
    """Writes MatMulNBits as MatMul with its weights unpacked to floats."""
    decline_others(node, ("K", "N", "bits", "block_size", "accuracy_level"), inputs=6)
    x, packed, scale, zero, order, bias = map(node.input, range(6))
    depth, count, bits = node.attrs["K"], node.attrs["N"], node.attrs.get("bits", 4)
    blocks = np.arange(depth) // node.attrs["block_size"] if order is None else op.known(order, "order")[:depth]
    weights = _unpack(op.known(packed, "weights").reshape(count, -1), bits)[:, :depth].astype(np.float32)
    if zero is None:
        weights -= 1 << bits - 1
    else:
        zeros = op.known(zero, "zero point").reshape(count, -1)
        weights -= (_unpack(zeros, bits) if zeros.dtype == np.uint8 else zeros.astype(np.float32))[:, blocks]
    weights *= op.known(scale, "scale").reshape(count, -1).astype(np.float32)[:, blocks]
    return optional_add(op, op.MatMul(x, np.ascontiguousarray(weights.T, op.dtype(scale))), bias)


@fused(*microsoft("GatherBlockQuantized"))
def unpack_embedding(node: Node, op: Emitter) -> Replacement:
    """Writes GatherBlockQuantized as Gather from its table unpacked to floats."""
    decline_others(node, ("bits", "block_size", "gather_axis", "quantize_axis"), inputs=4)
    levels, scale = op.known(node.inputs[0], "table"), op.known(node.inputs[2], "scale")
    zeros = None if node.input(3) is None else op.known(node.inputs[3], "zero point")
    axis, bits, middle = node.attrs.get("quantize_axis", 1), node.attrs.get("bits", 4), 0
    if levels.dtype == np.uint8:
        levels, zeros, middle = _unpack(levels, bits), None if zeros is None else _unpack(zeros, bits), 1 << bits - 1
    blocks = np.arange(levels.shape[axis]) // node.attrs.get("block_size", 128)
    table = levels.astype(np.float32) - (middle if zeros is None else zeros.astype(np.float32).take(blocks, axis))
    table *= scale.astype(np.float32).take(blocks, axis)
    return op.Gather(table.astype(scale.dtype), node.inputs[1], axis=node.attrs.get("gather_axis", 0))


def _unpack(packed: np.ndarray, bits: int) -> np.ndarray:
    """Along the last axis, the lowest bits of each byte first."""
    if bits not in (2, 4, 8) or packed.dtype != np.uint8:
        raise Decline(f"values of {bits} bits in {packed.dtype} have no rewrite")
    fields = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return fields.reshape(*packed.shape[:-1], -1)
