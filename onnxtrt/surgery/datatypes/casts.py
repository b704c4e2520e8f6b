"""The casts that TensorRT lacks."""

from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Node, constant, is_integer
from onnxtrt.ir.passes import Kind, Replacement, rewrite


@rewrite("BitCast", kind=Kind.ALWAYS)
def bitcast_as_cast(node: Node, op: Emitter) -> Replacement:
    """Writes BitCast between integer types as Cast, which wraps round to the same bits."""
    x, y = node.inputs[0], node.outputs[0]
    if op.dtype(x) != op.dtype(y) and not (is_integer(y) and x.dtype.kind in "iub"):
        raise Decline("arithmetic cannot see every bit of a float")
    return op.cast(x, y.dtype)


@rewrite("Cast", kind=Kind.ALWAYS)
def widen_narrow_weights(node: Node, op: Emitter) -> Replacement:
    """Applies a Cast of weights that are stored in 8 bits or fewer now, as TensorRT reads those only through DQ."""
    values, target = constant(node.inputs[0]), node.outputs[0].dtype
    if values is None or values.itemsize > 1 or values.dtype == bool or target is None or target.itemsize == 1:
        return None
    return None if target.hasobject else op.const(values.astype(target))
