"""Where classic TensorRT's NonMaxSuppression is not ONNX's.

It builds the operator, but by the documentation of `INMSLayer` with another meaning in three ways. Each shows only on
some data, so validation cannot be relied on to find it.
"""

from __future__ import annotations

import onnx

from onnxtrt.core.network import all_nodes
from onnxtrt.partition.tensor_info import TensorInfo

_MOST_BOXES = 5000
_OPERATOR = "NonMaxSuppression"


def classic_difference(node: onnx.NodeProto, tensor_info: TensorInfo) -> str | None:
    """Why classic TensorRT could give another result for this node or one in its bodies. None if it cannot."""
    for inner in all_nodes([node]):
        if inner.op_type == _OPERATOR and not inner.domain and (difference := _difference(inner, tensor_info)):
            return f"classic TensorRT's {_OPERATOR} {difference}"
    return None


def _difference(node: onnx.NodeProto, tensor_info: TensorInfo) -> str | None:
    if len(node.input) < 5 or not node.input[4]:
        return "takes a missing score threshold for 0, and would lose the boxes that score no more"
    _, classes, boxes = tensor_info.declared_largest(node.input[1]) or (None, None, None)
    if classes != 1:
        return "gives the boxes of several classes in another order, and this node may have several"
    if boxes is None or boxes > _MOST_BOXES:
        return f"looks only at the best {_MOST_BOXES:,} boxes, and this node may get more"
    return None
