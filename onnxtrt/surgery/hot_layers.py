"""Finding the layers of a graph that other kernels can compute, and handing them over."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxtrt import surgery
from onnxtrt.core.network import Network, Origin, Shape
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor, constant, producer, static_shape
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.ir.serde import to_graph
from onnxtrt.kernels import hot_layers as kernels
from onnxtrt.kernels.registry import OWN_DOMAIN
from onnxtrt.surgery.speed.patterns import Convolution, sole_reader, unscaled

_HALVES = ("float16", "bfloat16")
_VIEWS = ("Slice", "Transpose")


@dataclasses.dataclass(frozen=True)
class Form:
    """What the time of a layer depends on. `choices` are the kernels that can compute it."""

    operator: str
    shapes: tuple[Shape, ...]
    dtype: str
    attributes: str
    choices: tuple[str, ...]
    flops: int


@dataclasses.dataclass(frozen=True)
class Layer:
    """`result` is the tensor that the kernel makes. The `views` around it are nodes that cost nothing in PyTorch, and
    with them the layer reaches from the tensors `inputs` to `output`."""

    form: Form
    result: str
    views: Sequence[str]
    inputs: Sequence[str]
    output: str
    origin: Origin


@dataclasses.dataclass(frozen=True)
class Win:
    """For `layers` of one form: the fastest kernel, and the seconds that one of them takes in it and in TensorRT."""

    layers: Sequence[Layer]
    choice: str
    seconds: float
    tensorrt_seconds: float


@dataclasses.dataclass(frozen=True)
class _Match:
    operator: str
    operands: Sequence[Tensor]
    attributes: Mapping[str, Any]
    choices: Sequence[str]
    flops: int
    weights: Sequence[np.ndarray | None] = ()


def find_layers(network: Network) -> list[Layer]:
    """Only in half precision and at fixed shapes."""
    nodes = to_graph(network).nodes
    return [_layer(node, found) for node in nodes if (found := _match(node))]


def handed_over(network: Network, choices: Mapping[str, str]) -> Network:
    """The graph with one node for each layer whose result has a kernel in `choices`."""

    @rewrite("Attention", "Conv", "MatMul", "Relu", kind=Kind.FOR_SPEED)
    def hand_over(node: Node, op: Emitter) -> Replacement:
        if (choice := choices.get(node.outputs[0].name)) is None or (found := _match(node)) is None:
            return None
        weights = [x if x is None or x.ndim < 4 else x.transpose(kernels.WEIGHT_ORDERS[choice]) for x in found.weights]
        return op.node(found.operator, *found.operands, *weights, domain=OWN_DOMAIN, choice=choice, **found.attributes)

    return surgery.operate(network, [hand_over]).network


def _match(node: Node) -> _Match | None:
    result = node.outputs[0]
    if len(node.outputs) != 1 or result.dtype is None or result.dtype.name not in _HALVES or not static_shape(result):
        return None
    found = _convolution(node) if node.operator in ("Conv", "Relu") else _attention(node)
    return found if found and all(len(static_shape(x) or ()) == 4 for x in found.operands) else None


def _convolution(node: Node) -> _Match | None:
    """One with groups, and the ReLU after it."""
    relu = node.operator == "Relu"
    source = node.inputs[0] if relu else node.outputs[0]
    if (conv := Convolution.making(source)) is None or relu != bool(sole_reader(source, "Relu")):
        return None
    if conv.group == 1 or conv.pads[:2] != conv.pads[2:]:
        return None
    choices = [kernels.CUDNN, *([kernels.CUDNN_FUSED] if relu else [])]
    choices += [kernels.TRITON] if conv.weight.shape[:2] == (conv.group, 1) else []
    attributes = {"group": conv.group, "pads": list(conv.pads[:2]), "relu": int(relu), "strides": list(conv.strides)}
    flops = 2 * math.prod(node.outputs[0].shape) * conv.weight[0].size
    return _Match(kernels.CONVOLUTION, [conv.x], attributes, choices, flops, [conv.weight, conv.bias])


def _attention(node: Node) -> _Match | None:
    """Without a mask, or with the causal one."""
    if node.operator == "Attention" and len(node.inputs) == 3 and node.attrs.keys() <= {"is_causal", "scale"}:
        (query, key, value), causal, scale = node.inputs, node.attrs.get("is_causal", 0), node.attrs.get("scale")
    elif node.operator == "MatMul" and (softmax := producer(node.inputs[0], "Softmax")):
        scores, outer = unscaled(softmax.inputs[0])
        if (product := producer(scores, "MatMul")) is None or softmax.attrs.get("axis", -1) not in (-1, 3):
            return None
        (query, a), (key, b) = map(unscaled, product.inputs)
        value, causal, scale = node.inputs[1], 0, outer * a * b
    else:
        return None
    transposed = node.operator == "MatMul"
    q, k, v = (static_shape(x) or () for x in (query, key, value))
    if not len(q) == len(k) == len(v) == 4 or any(constant(x) is not None for x in (query, key, value)):
        return None
    k = (*k[:2], k[3], k[2]) if transposed else k
    if k != v or (q[0], q[3]) != (k[0], k[3]) or not k[1] or q[1] % k[1] or (causal and q[2] != k[2]):
        return None
    if (scale := q[3] ** -0.5 if scale is None else scale) <= 0:
        return None
    attributes = {"is_causal": causal, "scale": float(scale), "transposed_key": int(transposed)}
    choices = kernels.CUDNN, kernels.PYTORCH
    return _Match(kernels.ATTENTION, [query, key, value], attributes, choices, 4 * math.prod(q) * k[2])


def _layer(node: Node, found: _Match) -> Layer:
    views, inputs, output = [], list(found.operands), node.outputs[0]
    if found.operator == kernels.ATTENTION:
        for place, tensor in enumerate(inputs):
            while (view := producer(tensor, *_VIEWS)) and _leads_only_to(tensor, node) and _has_fixed_settings(view):
                views.append(view.name)
                inputs[place] = tensor = view.inputs[0]
        if view := sole_reader(output, "Transpose"):
            views.append(view.name)
            output = view.outputs[0]
    shapes = [*(tuple(x.shape) for x in found.operands), *(x.shape for x in found.weights if x is not None)]
    choices = tuple(choice for choice in found.choices if choice in kernels.INSTALLED)
    form = Form(found.operator, tuple(shapes), output.dtype.name, repr(found.attributes), choices, found.flops)
    names = list(dict.fromkeys(tensor.name for tensor in inputs))
    source = producer(node.inputs[0], "Conv") if node.operator == "Relu" else None
    return Layer(form, node.outputs[0].name, views, names, output.name, (source or node).origin)


def _leads_only_to(tensor: Tensor, last: Node) -> bool:
    """Whether no other layer needs the tensor, or anything that the layer makes from it on the way."""
    while len(tensor.outputs) == 1 and (reader := tensor.outputs[0]) is not last and len(reader.outputs) == 1:
        tensor = reader.outputs[0]
    return list(tensor.outputs) == [last]


def _has_fixed_settings(view: Node) -> bool:
    return static_shape(view.inputs[0]) is not None and all(constant(x) is not None for x in view.inputs[1:])
