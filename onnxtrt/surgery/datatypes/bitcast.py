"""BitCast, which TensorRT lacks."""

from onnxtrt.surgery.datatypes.arithmetic import is_integer
from onnxtrt.surgery.emit import Decline, Emitter
from onnxtrt.surgery.ir import Node
from onnxtrt.surgery.passes import Kind, Replacement, rewrite


@rewrite("BitCast", kind=Kind.ALWAYS)
def bitcast_as_cast(node: Node, op: Emitter) -> Replacement:
    """Writes BitCast between integer types as Cast, which wraps round to the same bits."""
    x, y = node.inputs[0], node.outputs[0]
    if op.dtype(x) != op.dtype(y) and not (is_integer(y) and x.dtype.kind in "iub"):
        raise Decline("arithmetic cannot see every bit of a float")
    return op.cast(x, y.dtype)
