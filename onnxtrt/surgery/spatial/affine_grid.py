"""AffineGrid, which TensorRT lacks."""

import numpy as np

from onnxtrt.ir.emit import Emitter, Size
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import as_float, element, iota, select


@rewrite("AffineGrid", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_affine_grid(node: Node, op: Emitter) -> Replacement:
    """Write AffineGrid as a sum of scaled ramps.

    AffineGrid(theta, size)  ->  theta[..., 0] * xs + theta[..., 1] * ys + theta[..., 2]

    A MatMul would round the coordinates to TF32, which is a quarter of a pixel in an image 1000 wide.
    """
    theta, size = node.inputs
    count = op.fixed_shape(size, "list of sizes")[0] - 2
    columns = op.Unsqueeze(op.cast(theta, np.float32), list(range(1, count + 1)))
    grid = select(op, columns, -1, count)
    for axis in range(count):
        ramp = _ramp(op, element(op, size, 2 + axis), 1 + axis, count + 2, node.attrs.get("align_corners", 0))
        grid = op.Add(grid, op.Mul(select(op, columns, -1, count - 1 - axis), ramp))
    return op.cast(grid, op.dtype(theta))


def _ramp(op: Emitter, size: Size, axis: int, rank: int, aligned: bool) -> Tensor:
    doubled = op.Mul(iota(op, size, axis, rank), 2)
    span = op.size("Max", op.size("Sub", size, 1), 1) if aligned else size
    steps = doubled if aligned else op.Add(doubled, 1)
    return op.Sub(op.Div(op.cast(steps, np.float32), as_float(op, span)), 1)
