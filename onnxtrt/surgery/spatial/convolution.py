"""The forms of Conv and ConvTranspose that TensorRT misreads or refuses."""

import numpy as np

from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Node, Tensor, constant, fill_value, producer
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import place, same_size


@rewrite("ConvTranspose", kind=Kind.ALWAYS)
def spell_out_deconvolution_padding(node: Node, op: Emitter) -> Replacement:
    """Give ConvTranspose explicit pads in place of an `output_shape`, or of `auto_pad` with `output_padding`.

    ConvTranspose<auto_pad="SAME_UPPER", output_shape=[7]>  ->  ConvTranspose<pads=[...], output_padding=[...]>

    With `auto_pad` TensorRT ignores the other two, and in 1-D it works out wrong pads from `output_shape`.
    The fault is known from the source of NVIDIA's ONNX parser, and was not seen in an engine.
    """
    attrs, padding = node.attrs, node.attrs.get("auto_pad", "NOTSET")
    if not attrs.get("output_shape") and (padding == "NOTSET" or not any(attrs.get("output_padding", ()))):
        return None
    sizes, kernel = op.dims(node.inputs[0])[2:], op.fixed_shape(node.inputs[1], "weights")[2:]
    rank = len(kernel)
    strides, dilations = (np.array(attrs.get(key) or [1] * rank) for key in ("strides", "dilations"))
    extra = np.array(attrs.get("output_padding") or [0] * rank)
    surplus = (np.array(kernel) - 1) * dilations + 1 + extra - strides  # over `size * stride`
    if attrs.get("output_shape"):
        if not all(isinstance(size, int) for size in sizes):
            raise Decline("it has an `output_shape`, and the size of its input is not fixed")
        surplus += np.array(sizes) * strides - attrs["output_shape"][-rank:]
    elif padding == "VALID":
        surplus *= 0
    total = np.maximum(surplus, 0)
    before = total // 2 if padding == "SAME_UPPER" else total - total // 2
    extra = extra + total - surplus if attrs.get("output_shape") else extra
    explicit = {"pads": [*before.tolist(), *(total - before).tolist()], "output_padding": extra.tolist()}
    return op.ConvTranspose(*node.inputs, **(attrs | explicit | {"auto_pad": None, "output_shape": None}))


@rewrite("ConvTranspose", kind=Kind.ALWAYS)
def detach_deconvolution_bias(node: Node, op: Emitter) -> Replacement:
    """Add a computed bias after a ConvTranspose that pads its output, where TensorRT leaves it out of the padding.

    ConvTranspose<output_padding=[1]>(x, w, b)  ->  ConvTranspose<output_padding=[1]>(x, w) + b
    The fault is known from the source of NVIDIA's ONNX parser, and was not seen in an engine.
    """
    bias, padded = node.input(2), node.attrs.get("output_shape") or any(node.attrs.get("output_padding", ()))
    if bias is None or constant(bias) is not None or not padded:
        return None
    return op.Add(op.ConvTranspose(*node.inputs[:2], **node.attrs), place(op, bias, 1, op.rank(node.inputs[0])))


@rewrite("ConvTranspose", kind=Kind.WHEN_REJECTED)
def fill_dilated_deconvolution(node: Node, op: Emitter) -> Replacement:
    """Write the gaps of a dilated ConvTranspose into its kernel as zeros.

    TensorRT-RTX takes a stride or a dilation, but not both.
    """
    dilations = node.attrs.get("dilations", ())
    if all(step == 1 for step in dilations):
        return None
    kernel = op.fixed_shape(node.inputs[1], "weights")[2:]
    weights = op.Pad(node.inputs[1], [0, 0, *[0] * len(kernel), 0, 0, *[1] * len(kernel)])
    for axis, (taps, step) in enumerate(zip(kernel, dilations, strict=True), 2):
        index = np.full((taps - 1) * step + 1, taps, np.int64)  # the zero that was just appended
        index[::step] = range(taps)
        weights = op.Gather(weights, index, axis=axis)
    attrs = node.attrs | {"dilations": None, "kernel_shape": None}
    return op.ConvTranspose(node.inputs[0], weights, node.input(2), **attrs)


@rewrite("Add", "Sub", kind=Kind.ALWAYS, accuracy="rounding")
def spread_offset_over_channels(node: Node, op: Emitter) -> Replacement:
    """Repeat a number that is added to a 1-D Conv for each channel, or TensorRT-RTX fails on it as the bias.

    Conv(x, w) + 1  ->  Conv(x, w) + [[[1], [1], ...]]

    With a single channel the number goes into the Conv's own bias.
    """
    for result, offset in (node.inputs, node.inputs[::-1]) if node.op == "Add" else (node.inputs,):
        conv, value = producer(result, "Conv"), _one_number(offset)
        if conv is None or value is None or not _may_become_bias(op, offset, result):
            continue
        if (channels := result.shape[1]) > 1:
            return op.node(node.op, result, np.full((1, channels, 1), value.flat[0], value.dtype))
        bias = op.node(node.op, np.zeros(1, value.dtype) if conv.input(2) is None else conv.inputs[2], value.reshape(1))
        return op.Conv(*conv.inputs[:2], bias, **conv.attrs)
    return None


def _may_become_bias(op: Emitter, offset: Tensor, result: Tensor) -> bool:
    readers = [reader for reader in result.outputs if reader.operator != "Shape"]
    if len(readers) > 1 or op.rank(result) != 3 or op.rank(offset) > 3 or not isinstance(result.shape[1], int):
        return False
    return all(offset.shape[axis] == 1 or same_size(offset, result, axis) for axis in range(-op.rank(offset), 0))


def _one_number(tensor: Tensor) -> np.ndarray | None:
    """The constant of one element that a tensor is, or is filled with."""
    if fill := producer(tensor, "ConstantOfShape"):
        return fill_value(fill)
    values = constant(expand.inputs[0] if (expand := producer(tensor, "Expand")) else tensor)
    return values if values is not None and values.size == 1 else None
