"""GELU in the form that TensorRT runs in the kernel of the product before it."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.polynomial import Polynomial

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor, constant, producer
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.speed.patterns import either_order, unscaled, with_constant

_CLOSE = 1e-3  # the constants may have been rounded to float16
_CUBIC = (0, math.sqrt(2 / math.pi), 0, 0.044715 * math.sqrt(2 / math.pi))
_DEEPEST = 6


@rewrite("Gelu", "Mul", kind=Kind.FOR_SPEED, accuracy="approximate")
def approximate_gelu(node: Node, op: Emitter) -> Replacement:
    """Computes GELU with tanh in place of erf, which moves it by less than 0.0005.

    Gelu(x), or x * (1 + Erf(x / sqrt(2))) * 0.5 in any order  ->  Gelu(x, approximate="tanh")
    """
    if node.op == "Gelu":
        return None if node.attrs.get("approximate") == "tanh" else op.Gelu(node.inputs[0], approximate="tanh")
    for x, gate, factor in _gated(node, "Erf"):
        argument, scale = unscaled(gate)
        if argument is x and _close(factor, 0.5) and _close(scale, math.sqrt(0.5)):
            return op.Gelu(x, approximate="tanh")
    return None


@rewrite("Mul", kind=Kind.FOR_SPEED, accuracy="approximate")
def recognise_tanh_gelu(node: Node, op: Emitter) -> Replacement:
    """Turns a tanh GELU that is written out, as in GPT-2, into the operator, whose cube need not be kept in fp32."""
    for x, gate, factor in _gated(node, "Tanh"):
        if _close(factor, 0.5) and _is_cubic(gate, x, 1):
            return op.Gelu(x, approximate="tanh")
    return None


@rewrite("Gelu", kind=Kind.FOR_SPEED, accuracy="approximate")
def gate_gelu_by_sigmoid(node: Node, op: Emitter) -> Replacement:
    """Writes a tanh GELU with Sigmoid, which TensorRT computes with one hardware instruction, unlike Tanh.

    x * (1 + Tanh(u)) / 2  ->  x * Sigmoid(2 * u)

    On a sequence of tokens TensorRT fuses only the operator into the product, so that case is left.
    """
    x = node.inputs[0]
    if node.attrs.get("approximate") != "tanh" or x.shape is None or len(x.shape) == 3:
        return None
    return op.Mul(x, op.Sigmoid(op.Mul(x, op.Add(op.Mul(op.Mul(x, 2 * _CUBIC[3]), x), 2 * _CUBIC[1]))))


def tanh_gelu_input(node: Node) -> Tensor | None:
    """If the node ends a tanh GELU in a form that these rewrites leave: its input."""
    if node.operator == "Gelu":
        return node.inputs[0] if node.attrs.get("approximate") == "tanh" else None
    for x, other in either_order(node) if node.operator == "Mul" else ():
        if (gate := producer(other, "Sigmoid")) and _is_cubic(gate.inputs[0], x, 2):
            return x
    return None


def _is_cubic(tensor: Tensor, x: Tensor, factor: float) -> bool:
    """Whether the tensor is this multiple of what a GELU of `x` takes the tanh of."""
    terms = _polynomial(tensor, x, _DEEPEST)
    return terms is not None and terms.degree() == 3 and np.allclose(terms.coef, np.multiply(_CUBIC, factor), _CLOSE, 0)


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_CLOSE)


def _gated(node: Node, function: str) -> Iterator[tuple[Tensor, Tensor, float]]:
    """`x`, `u` and `c` for each way in which the node computes `c * x * (1 + function(u))`."""
    product, outer = unscaled(node.outputs[0])
    multiplication = producer(product, "Mul")
    for first, second in either_order(multiplication) if multiplication is not None else ():
        (x, a), (gate, b) = unscaled(first), unscaled(second)
        found = with_constant(producer(gate, "Add"))
        if found and found[1].size == 1 and found[1].item() == 1 and (inner := producer(found[0], function)):
            yield x, inner.inputs[0], outer * a * b


def _polynomial(tensor: Tensor, x: Tensor, depth: int) -> Polynomial | None:
    if tensor is x:
        return Polynomial([0, 1])
    if (values := constant(tensor)) is not None:
        return Polynomial([float(values.item())]) if values.size == 1 and values.ndim <= len(x.shape or ()) else None
    if not depth or (node := producer(tensor, "Add", "Mul", "Pow")) is None:
        return None
    a, b = (_polynomial(operand, x, depth - 1) for operand in node.inputs)
    if a is None or b is None:
        return None
    if node.op == "Pow":
        return a ** int(b.coef[0]) if b.coef.tolist() in ([2], [3]) else None
    return a + b if node.op == "Add" else a * b
