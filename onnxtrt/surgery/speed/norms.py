"""Instance norms that leave the image in the layout of the convolutions around them."""

import math

import numpy as np

from onnxtrt.surgery.emit import Emitter
from onnxtrt.surgery.ir import Node, constant
from onnxtrt.surgery.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.speed.patterns import image_size

_SMALLEST_IMAGE = 64 * 64


@rewrite("InstanceNormalization", kind=Kind.FOR_SPEED, accuracy="approximate")
def normalise_by_moments(node: Node, op: Emitter) -> Replacement:
    """Computes an instance norm from the mean and the mean square, which reads the image twice and writes it once.

    TensorRT's own layer needs the image transposed before and after. The moments are taken down the columns first, so
    that there is work for every multiprocessor. Their difference is exact enough for values that had half precision.
    """
    x, (scale, bias) = node.inputs[0], map(constant, node.inputs[1:])
    if scale is None or bias is None or x.dtype != np.float32 or math.prod(image_size(x) or (0,)) < _SMALLEST_IMAGE:
        return None
    mean, square = (op.ReduceMean(op.ReduceMean(moment, [2]), [3]) for moment in (x, op.Mul(x, x)))
    variance = op.Max(op.Sub(square, op.Mul(mean, mean)), 0)
    deviation = op.Sqrt(op.Add(variance, node.attrs.get("epsilon", 1e-5)))
    return op.Add(op.Mul(op.Sub(x, mean), op.Div(scale[:, None, None], deviation)), bias[:, None, None])
