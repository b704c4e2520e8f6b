"""Valid spellings of shape operators that TensorRT refuses."""

from __future__ import annotations

import math

from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Node, Tensor, producer, static_shape
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import LARGEST_RANK


@rewrite("Squeeze", kind=Kind.ALWAYS)
def name_squeeze_axes(node: Node, op: Emitter) -> Replacement:
    """Lists the axes of a Squeeze that has none, if each dynamic size is either always or never 1."""
    data = node.inputs[0]
    if node.input(1) is not None and static_shape(node.inputs[1]) != (0,):
        return None
    bounds = (shape, shape) if (shape := static_shape(data)) is not None else op.context.bounds(data.name)
    if bounds is None:
        raise Decline(f"it has no axes, and the sizes of '{data.name}' are not known")
    axes = []
    for axis, (low, high) in enumerate(zip(*bounds, strict=True)):
        if low == high == 1:
            axes.append(axis)
        elif low <= 1 <= high:
            raise Decline(f"axis {axis} ranges from {low} to {high}, so the rank of its result varies")
    return op.Squeeze(data, axes) if axes else data


@rewrite("Slice", kind=Kind.ALWAYS)
def name_slice_axes(node: Node, op: Emitter) -> Replacement:
    """Lists the axes of a Slice that has none and cuts only the leading ones."""
    data, starts, ends = node.inputs[:3]
    count = static_shape(starts)
    if node.input(3) is not None or not count or count[0] == op.rank(data):
        return None
    return op.Slice(data, starts, ends, list(range(count[0])), node.input(4))


@rewrite("Range", kind=Kind.ALWAYS)
def make_range_inputs_scalar(node: Node, op: Emitter) -> Replacement:
    """Makes scalars of the one-element vectors that some files give to Range, on which shape inference fails."""
    if not any(tensor.shape for tensor in node.inputs):
        return None
    return op.Range(*(op.Reshape(tensor, []) for tensor in node.inputs), **node.attrs)


@rewrite("Concat", kind=Kind.ALWAYS)
def drop_empty_operands(node: Node, op: Emitter) -> Replacement:
    """Leaves out the inputs of a Concat that add nothing to it."""
    axis = node.attrs["axis"]

    def is_empty(tensor: Tensor) -> bool:
        shape = list(tensor.shape or ())
        return shape == [0] or (-len(shape) <= axis < len(shape) and shape[axis] == 0)

    kept = [tensor for tensor in node.inputs if not is_empty(tensor)]
    return op.Concat(*kept, axis=axis) if 0 < len(kept) < len(node.inputs) else None


@rewrite("BatchNormalization", "Conv", "ConvTranspose", "InstanceNormalization", kind=Kind.WHEN_REJECTED)
def fix_channel_count(node: Node, op: Emitter) -> Replacement:
    """States the number of channels of an input where it is symbolic although the weights fix it."""
    data, weights = node.inputs[0], static_shape(node.inputs[1])
    if weights is None or op.rank(data) < 2 or isinstance(data.shape[1], int):
        return None
    channels = weights[1] * node.attrs.get("group", 1) if node.op == "Conv" else weights[0]
    fixed = op.Reshape(data, [0, channels] + [0] * (op.rank(data) - 2))
    return op.node(node.op, fixed, *node.inputs[1:], outputs=len(node.outputs), **node.attrs)


@rewrite("Reshape", "Flatten", kind=Kind.ALWAYS)
def lower_transpose_rank(node: Node, op: Emitter) -> Replacement:
    """Does a Reshape, Transpose and Reshape through more than 8 axes, TensorRT's limit, in steps of 4 axes."""
    transpose = producer(node.inputs[0], "Transpose")
    first = transpose and producer(transpose.inputs[0], "Reshape")
    if transpose is None or first is None or len(dims := first.outputs[0].shape or ()) <= LARGEST_RANK:
        return None
    result = node.outputs[0].shape
    if result is None or any(0 in shape or sum(not isinstance(s, int) for s in shape) > 1 for shape in (dims, result)):
        raise Decline("more than one of its sizes is dynamic")

    def merged(axes: list[int]) -> int:
        return math.prod(dims[axis] for axis in axes) if all(isinstance(dims[axis], int) for axis in axes) else -1

    data, order = first.inputs[0], list(range(len(dims)))
    for place, axis in enumerate(transpose.attrs.get("perm", order[::-1])):
        if (found := order.index(axis)) != place:
            groups = order[:place], order[place:found], [axis], order[found + 1 :]
            data = op.Transpose(op.Reshape(data, [merged(group) for group in groups]), perm=[0, 2, 1, 3])
            order.insert(place, order.pop(found))
    return op.Reshape(data, [size if isinstance(size, int) else -1 for size in result])
