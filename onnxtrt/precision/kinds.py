"""The floating-point types, and the classes of operators that matter when choosing between them."""

from collections.abc import Callable, Iterable

import ml_dtypes
import numpy as np

from onnxtrt.core.threads import map_in_threads
from onnxtrt.ir.graph import Constant, Graph, Node, Tensor, graphs
from onnxtrt.ir.shapes import schema
from onnxtrt.surgery.speed.attention import raised_opset

FLOAT, HALF, BFLOAT = np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
TYPES = {"fp32": FLOAT, "fp16": HALF, "bf16": BFLOAT}
_CHUNK = 2**19  # values that one thread converts at a time
_BFLOAT_OPSET = 22  # the first whose convolutions and poolings take bfloat16
_SCHEMA_NAMES = {FLOAT: "tensor(float)", HALF: "tensor(float16)", BFLOAT: "tensor(bfloat16)"}


def _operators(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The output holds the same values as the first input.
RESHAPING = _operators("Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile DepthToSpace SpaceToDepth")
# The outputs hold values of the inputs, so there is nothing to round.
MOVING = RESHAPING | _operators("Slice Split Concat Gather GatherElements GatherND Pad Where Trilu")
ARITHMETIC = _operators("Add Sub Mul Div Neg Abs Sum Mean Min Max Clip Sqrt Reciprocal Pow Cast")
POINTWISE = MOVING | ARITHMETIC
ACTIVATIONS = _operators("Relu LeakyRelu PRelu Elu Selu Gelu Erf Sigmoid HardSigmoid HardSwish Tanh Softplus Softsign")
PRODUCTS = _operators("MatMul Gemm Conv ConvTranspose Einsum Attention LSTM GRU RNN")
NORMS = _operators("LayerNormalization InstanceNormalization GroupNormalization RMSNormalization BatchNormalization")
AVERAGES = _operators("ReduceMean AveragePool GlobalAveragePool")
SUMS = _operators("ReduceSum ReduceL1 CumSum")
# They make no floats, and so read theirs in whichever type is at hand.
DECISIONS = _operators("Equal Less LessOrEqual Greater GreaterOrEqual IsNaN IsInf ArgMax ArgMin")
QUANTISING = _operators("QuantizeLinear DequantizeLinear")

_IN_HALF = (POINTWISE | ACTIVATIONS | PRODUCTS | NORMS | AVERAGES | SUMS | DECISIONS | QUANTISING) | _operators(
    "Softmax LogSoftmax MaxPool GlobalMaxPool ReduceMax ReduceMin TopK Resize ScatterND ScatterElements Sign Mish"
    " RotaryEmbedding"
)
_NOT_IN_BFLOAT = _operators("HardSwish Mish ConvTranspose LSTM GRU RNN") | QUANTISING  # refused by TensorRT, or untried
_TYPE_ATTRIBUTES = ("dtype", "value", "output_datatype", "output_dtype")


def is_engine_float(tensor: Tensor) -> bool:
    """Whether the tensor has one of the three float types that an engine computes in."""
    return tensor.dtype is not None and tensor.dtype in _SCHEMA_NAMES


def floats(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.name and is_engine_float(tensor)]


def variables(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in floats(tensors) if not isinstance(tensor, Constant)]


def consumers(node: Node) -> list[Node]:
    """The nodes that read the values, not just the shape, of this node's floats."""
    users = (user for tensor in floats(node.outputs) for user in tensor.outputs)
    return [user for user in dict.fromkeys(users) if user.operator not in ("Shape", "Size")]


def producers(node: Node) -> list[Node]:
    return [tensor.inputs[0] for tensor in variables(node.inputs) if tensor.inputs]


def has_one_source(node: Node) -> bool:
    """Whether the node works on one tensor, value by value, with nothing but constants beside it."""
    return node.operator in POINTWISE and len(variables(node.inputs)) == 1


def closure(start: Iterable[Node], step: Callable[[Node], Iterable[Node]], enter: Callable[[Node], bool]) -> list[Node]:
    """`start`, and every node that `step` reaches from it by way of nodes that `enter` accepts."""
    found = dict.fromkeys(start)
    waiting = list(found)
    while waiting:
        for node in step(waiting.pop()):
            if node not in found and enter(node):
                found[node] = None
                waiting.append(node)
    return list(found)


def interface(graph: Graph) -> dict[str, np.dtype]:
    """The float outputs of the graph and its bodies, whose types must not change."""
    return {tensor.name: tensor.dtype for body in graphs(graph) for tensor in floats(body.outputs)}


def is_free(node: Node) -> bool:
    """Whether the node handles floats, and their type is ours to choose."""
    tensors = [tensor for tensor in (*node.inputs, *node.outputs) if tensor.name]
    return (
        not (node.domain or node.bodies or node.op in ("Shape", "Size", "BitCast", "DynamicQuantizeLinear"))
        and (node.op not in QUANTISING or isinstance(node.inputs[1], Constant))
        and not node.op.startswith("QLinear")
        and not any(name in node.attrs for name in _TYPE_ATTRIBUTES)
        and all(tensor.dtype is not None for tensor in tensors)
        and any(map(is_engine_float, tensors))
    )


def takes(node: Node, dtype: np.dtype, opset: int) -> bool:
    """Whether both TensorRT and the operator's definition let a free node compute in `dtype`."""
    if dtype == FLOAT:
        return True
    definition = schema(node.op, "", opset)
    if definition is None or node.op not in _IN_HALF or (dtype == BFLOAT and node.op in _NOT_IN_BFLOAT):
        return False
    return any(_SCHEMA_NAMES[dtype] in constraint.allowed_type_strs for constraint in definition.type_constraints)


def input_type(node: Node, index: int, dtype: np.dtype) -> np.dtype:
    """The type of a float input of a node that computes in `dtype`."""
    return FLOAT if node.op == "Resize" and index else dtype


def output_type(node: Node, index: int, dtype: np.dtype) -> np.dtype:
    return FLOAT if node.op == "LayerNormalization" and index else dtype


def opset_for(graph: Graph, dtype: np.dtype) -> int:
    return raised_opset(graph, _BFLOAT_OPSET) if dtype == BFLOAT else graph.opset


def converted(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The values in another float type. Finite ones that are out of its range are clipped, so they stay finite."""
    if values.size <= _CHUNK:
        return _converted(values, dtype)
    source, result = values.reshape(-1), np.empty(values.shape, dtype)

    def convert(start: int) -> None:
        result.reshape(-1)[start : start + _CHUNK] = _converted(source[start : start + _CHUNK], dtype)

    map_in_threads(convert, range(0, values.size, _CHUNK))
    return result


def _converted(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    limit = float(ml_dtypes.finfo(dtype).max)
    wide = values.astype(FLOAT, copy=False)
    if not (-limit <= wide.min(initial=0) and wide.max(initial=0) <= limit):
        wide = np.where(np.isfinite(wide), wide.clip(-limit, limit), wide)
    return wide.astype(dtype, copy=False)
