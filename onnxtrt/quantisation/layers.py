"""The layers of a float graph that can be quantised."""

from __future__ import annotations

import dataclasses

import numpy as np

from onnxtrt.core.network import Network
from onnxtrt.ir.graph import Node, Tensor, constant, same_shape
from onnxtrt.ir.serde import to_graph


@dataclasses.dataclass(frozen=True)
class Residual:
    """The Add that joins a layer's result to a skip connection, and the name of the tensor on that connection."""

    add: str
    skip: str


@dataclasses.dataclass(frozen=True)
class Layer:
    """The node `name` multiplies the tensor `source` by constant `weights`, whose output channels lie along `axis`.

    Layers of one `kind` need the same sort of kernel. One that `is_linear` sums over the last axis of `source`.
    """

    name: str
    kind: str
    source: str
    weights: str
    axis: int
    is_linear: bool
    residual: Residual | None = None

    @property
    def activations(self) -> list[str]:
        return [self.source, *([self.residual.skip] if self.residual else [])]


def find_layers(network: Network) -> list[Layer]:
    """Those of the main graph. Products of two activations are left to TensorRT's fused attention, in fp16."""
    layers, joined = [], set[str]()
    for node in to_graph(network).nodes:
        if (axis := _channel_axis(node)) is None:
            continue
        residual = _residual(node)
        if residual is not None and residual.add in joined:  # one side must reach the Add unquantised, to be fused
            residual = None
        joined.update([residual.add] if residual else [])
        is_linear = node.op in ("Gemm", "MatMul") and not node.attrs.get("transA")
        source, weights = node.inputs[0].name, node.inputs[1].name
        layers.append(Layer(node.name, _kind(node), source, weights, axis, is_linear, residual))
    return layers


def _channel_axis(node: Node) -> int | None:
    if node.operator not in ("Conv", "ConvTranspose", "Gemm", "MatMul") or constant(node.inputs[0]) is not None:
        return None
    weights = constant(node.inputs[1])
    if weights is None or weights.dtype != np.float32 or not weights.size or not np.isfinite(weights).all():
        return None
    match node.op:
        case "Conv":
            return 0
        case "ConvTranspose":
            return 1 if node.attrs.get("group", 1) == 1 else None
        case "Gemm":
            return 0 if node.attrs.get("transB") else 1
    return 1 if weights.ndim == 2 else None


def _kind(node: Node) -> str:
    if node.op in ("Gemm", "MatMul"):
        return "matrix products"
    form = "transposed " if node.op == "ConvTranspose" else "grouped " if node.attrs.get("group", 1) > 1 else ""
    return f"{form}{node.inputs[1].values.ndim - 2}-D convolutions"


def _residual(layer: Node) -> Residual | None:
    """TensorRT fuses a convolution with its Add, and stays in 8 bits, only if the skip connection is quantised too.

    A transformer's residual stream has outliers that 8 bits cannot hold, so matrix products are left alone.
    """
    result = layer.outputs[0]
    readers = [node for node in result.outputs if node.operator != "Shape"]
    if layer.op != "Conv" or len(readers) != 1 or (add := readers[0]).operator != "Add":
        return None
    skip: Tensor = add.inputs[1] if add.inputs[0] is result else add.inputs[0]
    return Residual(add.name, skip.name) if constant(skip) is None and same_shape(skip, result) else None
