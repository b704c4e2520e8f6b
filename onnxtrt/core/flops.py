"""How much arithmetic a node does, for the percentages that reports give."""

import math
from collections.abc import Mapping

import onnx

from onnxtrt.core.network import Shape

MATRIX_OPERATORS = frozenset(
    {"Attention", "Conv", "ConvTranspose", "DeformConv", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"}
)
_MOVES = frozenset({"Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze"})


def flops(node: onnx.NodeProto, shapes: Mapping[str, Shape]) -> float:
    """Two for each multiply-add of a matrix operator; else one for each element of the largest tensor it computes on.

    Tensors that `shapes` lacks count as empty.
    """
    if node.op_type in _MOVES:
        return 0.0
    inputs = [shapes[name] for name in node.input if name in shapes]
    outputs = [shapes[name] for name in node.output if name in shapes]
    known = outputs and len(inputs) == sum(map(bool, node.input))
    if node.domain or node.op_type not in MATRIX_OPERATORS or not known:
        tensors = outputs if node.op_type.startswith(("Gather", "Slice")) else inputs + outputs
        return float(max(map(math.prod, tensors), default=0))
    return 2.0 * _multiply_adds(node, inputs, outputs[0])


def _multiply_adds(node: onnx.NodeProto, inputs: list[Shape], output: Shape) -> float:
    attributes = {attribute.name: attribute for attribute in node.attribute}
    match node.op_type:
        case "MatMul":
            return math.prod(output) * inputs[0][-1]
        case "Gemm":
            return math.prod(inputs[0]) * output[1]
        case "Conv" | "DeformConv":
            return math.prod(output) * math.prod(inputs[1][1:])
        case "ConvTranspose":
            return math.prod(inputs[0]) * math.prod(inputs[1][1:])
        case "Attention":
            return (math.prod(inputs[0]) + math.prod(output)) * inputs[1][-2]
        case "Einsum":
            return _einsum_size(attributes["equation"].s.decode(), inputs)
        case _:
            return math.prod(inputs[0][:2]) * (math.prod(inputs[1]) + math.prod(inputs[2]))


def _einsum_size(equation: str, inputs: list[Shape]) -> float:
    sizes: dict[str, int] = {}
    for term, shape in zip(equation.replace(" ", "").split("->")[0].split(","), inputs, strict=False):
        before, _, after = term.partition("...")
        end = len(shape) - len(after)
        labelled = [*zip(before, shape, strict=False), *zip(after, shape[end:], strict=False)]
        for label, size in [*labelled, ("...", math.prod(shape[len(before) : end]))]:
            sizes[label] = max(size, sizes.get(label, 0))
    return math.prod(sizes.values())
