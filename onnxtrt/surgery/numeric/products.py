"""Matrix products that TensorRT misshapes or refuses."""

from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Node
from onnxtrt.ir.passes import Kind, Replacement, rewrite


@rewrite("MatMul", kind=Kind.ALWAYS)
def promote_vector_product(node: Node, op: Emitter) -> Replacement:
    """Make a row of the vector in a product with a batch of matrices, from which TensorRT drops the wrong axis.

    MatMul(v, m)  ->  Squeeze(MatMul(Unsqueeze(v, 0), m), -2)
    The fault is known from the layers that the RTX 1.4 parser makes, and was not seen in an engine.
    """
    vector, matrices = node.inputs
    if vector.shape is None or matrices.shape is None or len(vector.shape) != 1 or len(matrices.shape) < 3:
        return None
    return op.Squeeze(op.MatMul(op.Unsqueeze(vector, [0]), matrices), [-2])


@rewrite("Gemm", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_gemm(node: Node, op: Emitter) -> Replacement:
    """Write Gemm as MatMul, Mul and Add.

    Gemm<alpha, beta>(a, b, c)  ->  MatMul(a, b) * alpha + c * beta

    RTX 1.4 makes float32 constants of `alpha` and `beta`, and then refuses to mix them with fp16.
    """
    a, b = (
        op.Transpose(x) if node.attrs.get(key) else x for x, key in zip(node.inputs, ("transA", "transB"), strict=False)
    )
    alpha, beta = node.attrs.get("alpha", 1.0), node.attrs.get("beta", 1.0)
    if op.dtype(a).kind in "iu" and (alpha != int(alpha) or beta != int(beta)):
        raise Decline("it scales integers by a fraction")
    product = op.MatMul(a, b) if alpha == 1 else op.Mul(op.MatMul(a, b), alpha)
    if (bias := node.input(2)) is None or beta == 0:
        return product
    return op.Add(product, bias if beta == 1 else op.Mul(bias, beta))
