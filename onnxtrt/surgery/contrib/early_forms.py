"""Operators that ONNX Runtime had before the standard did."""

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node
from onnxtrt.ir.passes import Replacement
from onnxtrt.surgery.contrib.fused import fused, microsoft

_MODES = {"bilinear": "linear", "bicubic": "cubic"}


@fused(*microsoft("ExpandDims", "GatherND", "GridSample", "Range", "Trilu"), accuracy="exact")
def use_standard_operator(node: Node, op: Emitter) -> Replacement:
    """Replaces ONNX Runtime's early forms of standard operators by those operators."""
    x, attrs = node.inputs[0], node.attrs
    match node.op:
        case "ExpandDims":
            return op.Unsqueeze(x, op.known(node.inputs[1], "axis").astype("int64").reshape(1))
        case "GatherND":
            return op.GatherND(x, op.cast(node.inputs[1], "int64"))
        case "Range":
            start, limit, *step = (op.Squeeze(t, [0]) if op.rank(t) else t for t in node.inputs if t.name)
            return op.Range(start, limit, *(step or [1]))
        case "GridSample" if attrs.get("mode") in _MODES:
            attrs = attrs | {"mode": _MODES[attrs["mode"]]}
    return op.node(node.op, *node.inputs, **attrs)
