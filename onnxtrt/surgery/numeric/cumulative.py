"""CumProd, which TensorRT lacks."""

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import narrow


@rewrite("CumProd", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_cumulative_product(node: Node, op: Emitter) -> Replacement:
    """Write CumProd as products with copies shifted by 1, 2, 4 and so on.

    Unlike a sum of logarithms, this is right for zeros, negative numbers and integers.
    """
    x = node.inputs[0]
    axis = op.known(node.inputs[1], "axis").item() % op.rank(x)
    length = op.dim(x, axis)
    longest = length if isinstance(length, int) else op.largest(x)[axis]

    def shifted(tensor: Tensor, by: int) -> Tensor:
        start = by if node.attrs.get("reverse") else 0
        padded = op.Pad(tensor, [by - start, start], op.const(1, op.dtype(x)), [axis])
        return narrow(op, padded, axis, start, op.size("Add", length, start))

    product = shifted(x, 1) if node.attrs.get("exclusive") else x
    for step in range(max(longest - 1, 0).bit_length()):
        product = op.Mul(product, shifted(product, 2**step))
    return product
