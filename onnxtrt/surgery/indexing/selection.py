"""Operators that pick or mark elements, in the forms that TensorRT refuses."""

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, fill_value, producer, type_attribute
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import as_size, element, from_front, iota, select


@rewrite("Compress", kind=Kind.WHEN_REJECTED)
def replace_constant_compress(node: Node, op: Emitter) -> Replacement:
    """Turn a Compress with a constant condition into a Gather.

    Compress(x, [1, 0, 1])  ->  Gather(x, [0, 2])

    TensorRT has no Compress.
    """
    index = np.flatnonzero(op.known(node.inputs[1], "condition")).astype(np.int64)
    x = node.inputs[0] if "axis" in node.attrs else op.Reshape(node.inputs[0], [-1])
    return op.Gather(x, index, axis=node.attrs.get("axis", 0))


@rewrite("NonZero", kind=Kind.ALWAYS)
def replace_non_zero_of_ones(node: Node, op: Emitter) -> Replacement:
    """Turn NonZero of a vector of ones, which is how `arange` was exported before opset 11, into Range.

    NonZero(ConstantOfShape<value=1>([n]))  ->  Unsqueeze(Range(0, n, 1), 0)
    """
    ones = node.inputs[0]
    while cast := producer(ones, "Cast"):
        ones = cast.inputs[0]
    fill = producer(ones, "ConstantOfShape")
    if fill is None or fill_value(fill).item() != 1 or op.rank(ones) != 1:
        return None
    return iota(op, element(op, fill.inputs[0], 0), 1, 2)


@rewrite("EyeLike", kind=Kind.WHEN_REJECTED)
def expand_eye_like(node: Node, op: Emitter) -> Replacement:
    """Write EyeLike as a comparison of row and column numbers.

    TensorRT has it only for fixed sizes.
    """
    x = node.inputs[0]
    diagonal = op.Equal(op.Add(iota(op, op.dim(x, 0), 0, 2), node.attrs.get("k", 0)), iota(op, op.dim(x, 1), 1, 2))
    return op.cast(diagonal, type_attribute(node, "dtype") or op.dtype(x))


@rewrite("ArgMax", "ArgMin", kind=Kind.WHEN_REJECTED)
def lift_vector_arg_max(node: Node, op: Emitter) -> Replacement:
    """Give ArgMax or ArgMin of a vector a second dimension, which TensorRT asks for.

    ArgMax(x)  ->  Squeeze(ArgMax<axis=1>(Unsqueeze(x, 0)), 0)
    """
    if op.rank(node.inputs[0]) != 1:
        return None
    return op.Squeeze(op.node(node.op, op.Unsqueeze(node.inputs[0], [0]), **(node.attrs | {"axis": 1})), [0])


@rewrite("Hardmax", kind=Kind.WHEN_REJECTED)
def expand_hardmax(node: Node, op: Emitter) -> Replacement:
    """Write Hardmax as a comparison with ArgMax.

    TensorRT-RTX has it only along an axis of fixed length.
    """
    x, axis = node.inputs[0], node.attrs.get("axis", -1)
    return op.cast(op.Equal(op.ArgMax(x, axis=axis), iota(op, op.dim(x, axis), axis, op.rank(x))), op.dtype(x))


@rewrite("OneHot", kind=Kind.WHEN_REJECTED)
def expand_one_hot(node: Node, op: Emitter) -> Replacement:
    """Write OneHot as a comparison and a Where.

    TensorRT-RTX has it only for a fixed depth.
    """
    indices, depth, values = node.inputs
    axis, size = node.attrs.get("axis", -1), as_size(op, depth)
    wanted = from_front(op, op.Unsqueeze(indices, [axis]), size)
    hot = op.Equal(wanted, iota(op, size, axis, op.rank(indices) + 1))
    return op.Where(hot, select(op, values, 0, 1), select(op, values, 0, 0))
