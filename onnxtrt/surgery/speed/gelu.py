"""GELU in the form that TensorRT runs in the kernel of the product before it."""

import math

from onnxtrt.surgery.emit import Emitter
from onnxtrt.surgery.ir import Node, Tensor, producer
from onnxtrt.surgery.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.speed.patterns import either_order, unscaled, with_constant

_CLOSE = 1e-3  # the constants may have been rounded to float16


@rewrite("Gelu", "Mul", kind=Kind.FOR_SPEED, accuracy="approximate")
def approximate_gelu(node: Node, op: Emitter) -> Replacement:
    """Computes GELU with tanh in place of erf, which moves it by less than 0.0005.

    Gelu(x), or x * (1 + Erf(x / sqrt(2))) * 0.5 in any order  ->  Gelu(x, approximate="tanh")
    """
    if node.op == "Gelu":
        return None if node.attrs.get("approximate") == "tanh" else op.Gelu(node.inputs[0], approximate="tanh")
    product, outer = unscaled(node.outputs[0])
    if (multiplication := producer(product, "Mul")) is None:
        return None
    for first, second in either_order(multiplication):
        (x, a), (gate, b) = unscaled(first), unscaled(second)
        argument, c = _erf_argument(gate)
        # With z = sqrt(2) * c * x, the product is GELU(z) if the factors come to z / 2.
        if argument is x and math.isclose(outer * a * b, c / math.sqrt(2), rel_tol=_CLOSE):
            factor = c * math.sqrt(2)
            return op.Gelu(x if math.isclose(factor, 1, rel_tol=_CLOSE) else op.Mul(x, factor), approximate="tanh")
    return None


def _erf_argument(gate: Tensor) -> tuple[Tensor | None, float]:
    """`x` and `c` of `1 + Erf(c * x)`."""
    found = with_constant(producer(gate, "Add"))
    if found is None or found[1].size != 1 or found[1].item() != 1 or (erf := producer(found[0], "Erf")) is None:
        return None, 0.0
    return unscaled(erf.inputs[0])
