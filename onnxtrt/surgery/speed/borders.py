"""Borders that repeat an image's own pixels, which TensorRT makes by slicing and concatenating."""

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, producer
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.speed.patterns import (
    ALIGNMENT,
    TO_FIRST,
    TO_LAST,
    image_padding,
    image_size,
    sole_reader,
    upsampling,
)


@rewrite("Pad", kind=Kind.FOR_SPEED)
def pad_with_channels_last(node: Node, op: Emitter) -> Replacement:
    """Makes a convolution's reflected or repeated border, and nearest upsampling before it, with the channels last.

    Otherwise TensorRT may pad and transpose in one slow kernel, and it writes an upsampled image twice.
    """
    found = image_padding(node.outputs[0])
    if found is None or found[1] not in ("reflect", "edge") or not sole_reader(node.outputs[0], "Conv"):
        return None
    x, mode, (top, left, bottom, right) = found
    scale = (sole_reader(x) and upsampling(x)) or 1
    if scale > 1 and (resize := producer(x)):
        x = resize.inputs[0]
    if (size := image_size(x)) is None or not isinstance(channels := x.shape[1], int) or channels % ALIGNMENT:
        return None
    image, (height, width) = op.Transpose(x, perm=list(TO_LAST)), size
    if scale > 1:
        copies = op.Expand(op.Reshape(image, [0, height, 1, width, 1, channels]), [1, 1, scale, 1, scale, 1])
        image = op.Reshape(copies, [0, height * scale, width * scale, channels])
    return op.Transpose(op.Pad(image, [0, top, left, 0, 0, bottom, right, 0], mode=mode), perm=list(TO_FIRST))
