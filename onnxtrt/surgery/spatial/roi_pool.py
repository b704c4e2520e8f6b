"""MaxRoiPool, which TensorRT lacks."""

import numpy as np

from onnxtrt.ir.emit import Emitter, Size
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import check_budget, iota, narrow, select


@rewrite("MaxRoiPool", kind=Kind.WHEN_REJECTED)
def expand_max_roi_pool(node: Node, op: Emitter) -> Replacement:
    """Write MaxRoiPool as a masked maximum over the columns and then over the rows.

    Each box looks at the whole image, so many boxes on large features are declined and run outside TensorRT.
    """
    x, boxes = node.inputs[0], op.cast(node.inputs[1], np.float32)
    height, width = node.attrs["pooled_shape"]
    check_budget(
        "masking the image for each box", op.largest(node.inputs[1])[0], max(height, width), *op.largest(x)[1:]
    )
    scaled = op.Mul(boxes, node.attrs.get("spatial_scale", 1.0))
    corners = op.Mul(op.Sign(scaled), op.Floor(op.Add(op.Abs(scaled), 0.5)))  # halves round away from zero
    rows, columns = _bins(op, corners, 2, height, op.dim(x, 2)), _bins(op, corners, 1, width, op.dim(x, 3))
    images = op.Gather(x, op.cast(select(op, boxes, 1, 0), np.int64), axis=0)
    across = op.ReduceMax(op.Where(op.Unsqueeze(columns, [1, 3]), op.Unsqueeze(images, [2]), -np.inf), [4], keepdims=0)
    best = op.ReduceMax(op.Where(op.Unsqueeze(rows, [1, 3]), op.Unsqueeze(across, [2]), -np.inf), [4], keepdims=0)
    filled = (op.ReduceMax(op.cast(bins, np.int32), [2], keepdims=0) for bins in (rows, columns))
    area = op.Mul(op.Unsqueeze(next(filled), [1, 3]), op.Unsqueeze(next(filled), [1, 2]))
    return op.Where(op.Greater(area, 0), best, 0)


def _bins(op: Emitter, corners: Tensor, column: int, count: int, size: Size) -> Tensor:
    """[boxes, bins, pixels]: which pixels lie in each bin."""
    start, stop = (op.Unsqueeze(narrow(op, corners, 1, index, index + 1), [2]) for index in (column, column + 2))
    length = op.Div(op.Max(op.Add(op.Sub(stop, start), 1), 1), count)
    steps = np.arange(count, dtype=np.float32)[:, None]
    pixel = op.Sub(op.cast(iota(op, size, 2, 3), np.float32), start)
    first, end = op.Floor(op.Mul(length, steps)), op.Ceil(op.Mul(length, steps + np.float32(1)))
    return op.And(op.GreaterOrEqual(pixel, first), op.Less(pixel, end))
