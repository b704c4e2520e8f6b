"""Log1p and Expm1, which TensorRT lacks."""

import numpy as np

from onnxtrt.core import series
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node
from onnxtrt.ir.passes import Kind, Replacement, rewrite


@rewrite("Log1p", "Expm1", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_log1p_and_expm1(node: Node, op: Emitter) -> Replacement:
    """Write Log1p and Expm1 with Log and Exp, and as their series near zero, where those would lose the digits."""
    x = op.cast(node.inputs[0], np.float32)
    function = series.log1p if node.op == "Log1p" else series.expm1
    return op.cast(function(op, x), op.dtype(node.inputs[0]))
