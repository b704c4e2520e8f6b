"""Operators that pick or mark elements, in the forms that TensorRT refuses."""

import numpy as np
from onnx import helper

from onnxtrt.surgery.emit import Emitter
from onnxtrt.surgery.indexing.idioms import iota
from onnxtrt.surgery.ir import Node
from onnxtrt.surgery.passes import Kind, Replacement, rewrite


@rewrite("Compress", kind=Kind.WHEN_REJECTED)
def replace_constant_compress(node: Node, op: Emitter) -> Replacement:
    """Turn a Compress with a constant condition into a Gather.

    Compress(x, [1, 0, 1])  ->  Gather(x, [0, 2])

    TensorRT has no Compress.
    """
    index = np.flatnonzero(op.known(node.inputs[1], "condition")).astype(np.int64)
    x = node.inputs[0] if "axis" in node.attrs else op.Reshape(node.inputs[0], [-1])
    return op.Gather(x, index, axis=node.attrs.get("axis", 0))


@rewrite("EyeLike", kind=Kind.WHEN_REJECTED)
def expand_eye_like(node: Node, op: Emitter) -> Replacement:
    """Write EyeLike as a comparison of row and column numbers.

    TensorRT has it only for fixed sizes.
    """
    x, code = node.inputs[0], node.attrs.get("dtype")
    diagonal = op.Equal(op.Add(iota(op, op.dim(x, 0), 0, 2), node.attrs.get("k", 0)), iota(op, op.dim(x, 1), 1, 2))
    return op.cast(diagonal, helper.tensor_dtype_to_np_dtype(code) if code else op.dtype(x))
