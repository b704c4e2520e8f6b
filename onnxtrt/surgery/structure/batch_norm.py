"""Folding BatchNormalization into the weights before it."""

from __future__ import annotations

import numpy as np

from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Constant, Node, producer
from onnxtrt.ir.passes import Kind, Replacement, rewrite


@rewrite("BatchNormalization", kind=Kind.ALWAYS, accuracy="rounding")
def fold_batch_norm(node: Node, op: Emitter) -> Replacement:
    """Folds BatchNormalization into the weights of a Conv, ConvTranspose or Gemm that feeds only it."""
    layer = producer(node.inputs[0], "Conv", "ConvTranspose", "Gemm")
    if layer is None or len(node.inputs[0].outputs) > 1 or node.attrs.get("training_mode"):
        return None
    if not all(isinstance(tensor, Constant) for tensor in (*node.inputs[1:], *layer.inputs[1:]) if tensor.name):
        return None
    scale, shift, mean, variance = (tensor.values.astype(np.float64) for tensor in node.inputs[1:])
    weights, attrs = layer.inputs[1].values, dict(layer.attrs)
    beta = attrs.pop("beta", 1)
    bias = layer.inputs[2].values.astype(np.float64) * beta if layer.input(2) else 0
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
        folded = [array.astype(weights.dtype) for array in (_scaled(layer, factor), (bias - mean) * factor + shift)]
    if not all(np.isfinite(array).all() for array in folded):
        raise Decline(f"the folded weights do not fit {weights.dtype}")
    operands = folded if folded[1].any() else folded[:1]  # TensorRT spends time on adding zeros
    result = op.node(layer.op, layer.inputs[0], *operands, **attrs)
    op.nodes[-1].origin = layer.origin
    return result


def _scaled(layer: Node, factor: np.ndarray) -> np.ndarray:
    """The layer's weights, with those of each output channel multiplied."""
    weights = layer.inputs[1].values
    if layer.op == "ConvTranspose":
        groups = layer.attrs.get("group", 1)
        grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
        return (grouped * factor.reshape(groups, 1, -1, 1)).reshape(weights.shape)
    channels_first = layer.op == "Conv" or layer.attrs.get("transB", 0)
    return weights * (factor.reshape(-1, *[1] * (weights.ndim - 1)) if channels_first else factor)
