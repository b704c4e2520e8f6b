"""What a graph has quantised, whoever wrote it."""

from __future__ import annotations

from onnxtrt.core.flops import MATRIX_OPERATORS
from onnxtrt.core.network import Network, model_nodes
from onnxtrt.ir.graph import Node, Tensor, producer
from onnxtrt.quantisation.formats import FORMATS

INTEGER_LAYERS = frozenset(
    {"ConvInteger", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat"}
    | {"MatMulNBits", "QAttention", "QGemm", "QLinearConv", "QLinearMatMul"}
)
# TensorRT moves a DQ past these, to fuse it with the layer behind them.
_COMMUTING = ("Flatten", "Identity", "MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_NAMES = {form.dtype: form.name for form in FORMATS.values()}


def is_quantised(network: Network) -> bool:
    operators = {node.op_type for node in model_nodes(network.model)}
    has_pairs = "DequantizeLinear" in operators and not operators.isdisjoint(MATRIX_OPERATORS)
    return has_pairs or not operators.isdisjoint(INTEGER_LAYERS)


def dequantiser(tensor: Tensor) -> Node | None:
    """The DQ that the values of a tensor come from."""
    while (node := producer(tensor, *_COMMUTING)) is not None:
        tensor = node.inputs[0]
    return producer(tensor, "DequantizeLinear", "com.microsoft.DequantizeLinear")


def eight_bit_type(layer: Node) -> str:
    """The name of the format in which TensorRT gets both operands of a product; else an empty string."""
    sources = [dequantiser(tensor) for tensor in layer.inputs[:2]]
    names = {_NAMES.get(node.inputs[0].dtype, "") if node else "" for node in sources}
    return names.pop() if len(names) == 1 and layer.op in ("Conv", "ConvTranspose", "Gemm", "MatMul") else ""


def is_quantised_layer(node: Node) -> bool:
    """Whether its author had it compute on quantised values, in whatever form."""
    return node.op in INTEGER_LAYERS or (node.op in MATRIX_OPERATORS and all(map(dequantiser, node.inputs[:2])))
