"""The forms that a layer with another kernel has in a graph. Each is matched from its last node."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxtrt.ir.graph import Node, Tensor, constant, number, producer, same_shape, static_shape
from onnxtrt.kernels import hot_layers as kernels
from onnxtrt.surgery.speed.gelu import tanh_gelu_input
from onnxtrt.surgery.speed.patterns import (
    HIDDEN_SCORE,
    Convolution,
    Linear,
    along,
    either_order,
    sole_reader,
    unscaled,
    with_constant,
)

_HALVES = ("float16", "bfloat16")
_WIDEST_HEAD = 128  # that one program of the Triton kernel holds in its registers


@dataclasses.dataclass(frozen=True)
class Match:
    """The node that stands for a layer. `inner` are tensors on the way to its result, and `core` names the layer."""

    operator: str
    operands: Sequence[Tensor]
    attributes: Mapping[str, Any]
    choices: Sequence[str]
    flops: int
    weights: Sequence[np.ndarray | None] = ()
    inner: Sequence[Tensor] = ()
    core: Node | None = None


def match(node: Node) -> Match | None:
    if len(node.outputs) != 1 or not _is_half(node.outputs[0]):
        return None
    for pattern in (_convolution, _group_norm, _linear_gelu, _linear, _attention, _gated_attention):
        if (found := pattern(node)) and all(map(static_shape, found.operands)) and _is_half(found.operands[0]):
            return found
    return None


def _is_half(tensor: Tensor) -> bool:
    return tensor.dtype is not None and tensor.dtype.name in _HALVES and bool(static_shape(tensor))


def _convolution(node: Node) -> Match | None:
    """One with groups, and the ReLU after it."""
    relu = node.operator == "Relu"
    source = node.inputs[0] if relu else node.outputs[0]
    if (conv := Convolution.making(source)) is None or (relu and not sole_reader(source)):
        return None
    if conv.group == 1 or conv.pads[:2] != conv.pads[2:]:
        return None
    choices = [kernels.CUDNN, *([kernels.CUDNN_FUSED] if relu else [])]
    choices += [kernels.TRITON] if conv.weight.shape[:2] == (conv.group, 1) else []
    attributes = {"group": conv.group, "pads": list(conv.pads[:2]), "relu": int(relu), "strides": list(conv.strides)}
    flops, weights = 2 * math.prod(node.outputs[0].shape) * conv.weight[0].size, [conv.weight, conv.bias]
    inner = [source] if relu else []
    return Match(kernels.CONVOLUTION, [conv.x], attributes, choices, flops, weights, inner, producer(source))


def _group_norm(node: Node) -> Match | None:
    """A group or instance norm, any scales and shifts by channel after it, and a ReLU or a SiLU."""
    if len(shape := node.outputs[0].shape) != 4:
        return None
    tensor, activation, inner = _before_activation(node)
    channels = shape[1]
    scale, shift = np.ones(channels), np.zeros(channels)
    while (step := producer(tensor, "Add", "Mul")) and (found := with_constant(step)):
        if (values := along(found[1].astype(np.float64), -3, channels)) is None or not sole_reader(found[0]):
            return None
        scale, shift = (scale * values, shift) if step.op == "Mul" else (scale, shift + scale * values)
        inner.append(tensor := found[0])
    if static_shape(tensor) != tuple(shape) or (found_norm := _norm_making(tensor)) is None:
        return None
    norm, x, groups = found_norm
    own = [values for values in map(constant, norm.inputs[1:]) if values is not None and not channels % values.size]
    if static_shape(x) != tuple(shape) or len(own) != 2:
        return None
    own_scale, own_shift = (each.astype(np.float64).repeat(channels // each.size) for each in own)
    affine = np.array([scale * own_scale, shift + scale * own_shift], np.float32)
    attributes = {"activation": activation, "epsilon": _epsilon(norm), "groups": groups}
    return Match(kernels.GROUP_NORM, [x], attributes, [kernels.TRITON], 0, [affine], inner, norm)


def _before_activation(node: Node) -> tuple[Tensor, str, list[Tensor]]:
    """The input of the activation that this node ends, its name, and its inner tensors; or else the node's result."""
    if node.operator == "Relu" and sole_reader(node.inputs[0]):
        return node.inputs[0], "relu", [node.inputs[0]]
    for x, other in either_order(node) if node.operator == "Mul" else ():
        if (gate := producer(other, "Sigmoid")) and gate.inputs[0] is x and len(x.outputs) == 2 and sole_reader(other):
            return x, "silu", [x, other]
    return node.outputs[0], "none", []


def _norm_making(tensor: Tensor) -> tuple[Node, Tensor, int] | None:
    """The norm, its image and its number of groups. Before opset 21 a group norm is an instance norm of a view."""
    if norm := producer(tensor, "GroupNormalization"):
        return norm, norm.inputs[0], norm.attrs["num_groups"]
    if norm := producer(tensor, "InstanceNormalization"):
        return norm, norm.inputs[0], tensor.shape[1]
    back = producer(tensor, "Reshape")
    if back is None or (norm := producer(back.inputs[0], "InstanceNormalization")) is None:
        return None
    view, grouped = producer(norm.inputs[0], "Reshape"), static_shape(norm.inputs[0])
    if view is None or not grouped or grouped[0] != tensor.shape[0] or tensor.shape[1] % grouped[1]:
        return None
    return norm, view.inputs[0], grouped[1]


def _epsilon(norm: Node) -> float:
    return float(norm.attrs.get("epsilon", 1e-5))


def _linear_gelu(node: Node) -> Match | None:
    if (x := tanh_gelu_input(node)) is None or (linear := Linear.making(x)) is None:
        return None
    weights = [linear.weight.T, np.zeros_like(linear.weight[0]) if linear.bias is None else np.array(linear.bias)]
    flops, choices = 2 * math.prod(node.outputs[0].shape) * len(linear.weight), [kernels.CUBLAS]
    return Match(kernels.LINEAR_GELU, [linear.x], {}, choices, flops, weights, [x], producer(x))


def _linear(node: Node) -> Match | None:
    """With its bias, and a ReLU after it."""
    relu = node.operator == "Relu"
    source = node.inputs[0] if relu else node.outputs[0]
    if (last := producer(source)) is None or (linear := Linear.ending(last)) is None:
        return None
    if relu and (linear.bias is None or not sole_reader(source)):
        return None
    weights = [linear.weight.T, None if linear.bias is None else np.array(linear.bias)]
    flops, inner = 2 * math.prod(source.shape) * len(linear.weight), [source] if relu else []
    return Match(kernels.LINEAR, [linear.x], {"relu": int(relu)}, [kernels.CUBLAS], flops, weights, inner, last)


def _attention(node: Node) -> Match | None:
    """Without a mask, with the causal one, or with one of Booleans that selects the scores."""
    masks, hidden = list[Tensor](), 0.0
    if node.operator == "Attention" and len(node.inputs) == 3 and node.attrs.keys() <= {"is_causal", "scale"}:
        (query, a), (key, b), value = _signed_scale(node.inputs[0]), _signed_scale(node.inputs[1]), node.inputs[2]
        causal, scale = node.attrs.get("is_causal", 0), node.attrs.get("scale")
    elif node.operator == "MatMul" and (softmax := producer(node.inputs[0], "Softmax")):
        scores = softmax.inputs[0]
        if (where := producer(scores, "Where")) and (fill := number(where.inputs[2])) is not None:
            masks, scores, hidden = [where.inputs[0]], where.inputs[1], float(fill)
        scores, outer = unscaled(scores)
        if (product := producer(scores, "MatMul")) is None or softmax.attrs.get("axis", -1) not in (-1, 3):
            return None
        (query, a), (key, b) = map(_signed_scale, product.inputs)
        value, causal, scale = node.inputs[1], 0, outer
    else:
        return None
    transposed = node.operator == "MatMul"
    q, k, v = (static_shape(x) or () for x in (query, key, value))
    if not len(q) == len(k) == len(v) == 4 or any(constant(x) is not None for x in (query, key, value, *masks)):
        return None
    if not -math.inf < hidden <= (HIDDEN_SCORE if masks else 0) or static_shape(node.outputs[0]) != q:
        return None
    k = (*k[:2], k[3], k[2]) if transposed else k
    if k != v or (q[0], q[3]) != (k[0], k[3]) or not k[1] or q[1] % k[1] or (causal and q[2] != k[2]):
        return None
    if (scale := a * b * (q[3] ** -0.5 if scale is None else scale)) <= 0:
        return None
    attributes = {"hidden": hidden, "is_causal": causal, "scale": float(scale), "transposed_key": int(transposed)}
    choices = [] if masks else [kernels.CUDNN, kernels.PYTORCH]
    choices += [kernels.TRITON] if q[3] <= _WIDEST_HEAD else []
    return Match(kernels.ATTENTION, [query, key, value, *masks], attributes, choices, 4 * math.prod(q) * k[2])


def _gated_attention(node: Node) -> Match | None:
    """Masked attention, and the Where after it that gives zeros to a query that sees no key."""
    if (
        node.operator != "Where"
        or number(node.inputs[2]) != 0
        or (product := producer(node.inputs[1], "MatMul")) is None
    ):
        return None
    kept, result, _ = node.inputs
    if (found := _attention(product)) is None or len(found.operands) == 3 or not sole_reader(result):
        return None
    if constant(kept) is not None or (static_shape(kept) or ())[-1:] != (1,) or not same_shape(result, node.outputs[0]):
        return None
    return dataclasses.replace(found, operands=[*found.operands, kept], inner=[result])


def _signed_scale(tensor: Tensor) -> tuple[Tensor, float]:
    negation = producer(tensor, "Neg")
    source, factor = unscaled(negation.inputs[0] if negation else tensor)
    return source, -factor if negation else factor
