"""Pooling with `ceil_mode`, where TensorRT and ONNX disagree about the last window."""

from onnxtrt.ir.emit import Emitter, Size
from onnxtrt.ir.graph import Node
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.spatial.windows import Window, windows_of


@rewrite("MaxPool", "AveragePool", "LpPool", kind=Kind.ALWAYS)
def replace_ceil_mode_with_padding(node: Node, op: Emitter) -> Replacement:
    """Turn a pooling's `ceil_mode` into end padding, because TensorRT keeps a last window that ONNX drops.

    MaxPool<kernel_shape=[3], strides=[2], ceil_mode=1>  ->  MaxPool<kernel_shape=[3], strides=[2], pads=[0, 1]>

    ONNX drops a window that would start in the padding. An average that counts the padding must not count the added
    part, so its own padding becomes a Pad. Dilated pooling is refused by TensorRT, and expanded.
    """
    if not node.attrs.get("ceil_mode") or any(step != 1 for step in node.attrs.get("dilations", ())):
        return None
    x, attrs = node.inputs[0], node.attrs | {"ceil_mode": None}
    if not node.attrs.get("auto_pad", "").startswith("SAME"):
        windows = windows_of(node, op, op.dims(x)[2:], node.attrs["kernel_shape"])
        before, after = [window.before for window in windows], [window.after for window in windows]
        ends = [_end_padding(op, window) for window in windows]
        if node.attrs.get("count_include_pad") and ends != after:
            x = op.Pad(x, [0, 0, *before, 0, 0, *after]) if any(before + after) else x
            ends = [op.size("Sub", end, own) for end, own in zip(ends, after, strict=True)]
            before, attrs["count_include_pad"] = [0] * len(windows), None
        attrs |= {"pads": before + ends, "auto_pad": None}
    return op.node(node.op, x, outputs=len(node.outputs), **attrs)


def _end_padding(op: Emitter, window: Window) -> Size:
    """The least end padding that gives every window if the size is known, so that it stays symmetric if it can."""
    if not isinstance(window.size, int):
        return window.reach(op)
    covered = op.size("Add", op.size("Mul", window.count(op), window.stride), window.extent - window.stride)
    return op.size("Max", op.size("Sub", covered, window.size, window.before), window.after)
