"""The shapes of a graph's tensors for given input shapes, worked out without running it."""

from __future__ import annotations

from collections.abc import Mapping

from onnxtrt.core.network import CALL_DOMAIN, Network, Shape
from onnxtrt.core.signature import evaluate
from onnxtrt.errors import OnnxTrtError
from onnxtrt.ir.analysis import analyse
from onnxtrt.ir.graph import walk
from onnxtrt.ir.serde import to_graph
from onnxtrt.surgery import operate
from onnxtrt.surgery.structure import functions, opset


def infer_shapes(network: Network, inputs: Mapping[str, Shape]) -> dict[str, list[int | None]]:
    """A size that cannot be inferred is None, and a tensor of unknown rank is missing."""
    try:
        graph = to_graph(operate(network, [opset.raise_opset, functions.inline_local_functions]).network)
        symbols: dict[str, int] = {}
        for tensor in graph.inputs:
            pairs = zip(tensor.shape or (), inputs[tensor.name], strict=False)
            symbols |= {symbol: size for symbol, size in pairs if isinstance(symbol, str)}
            tensor.shape = list(inputs[tensor.name])
        for tensor in (tensor for node in walk(graph) if node.domain == CALL_DOMAIN for tensor in node.outputs):
            tensor.shape = tensor.shape and [_substituted(size, symbols) for size in tensor.shape]
        analyse(graph)
    except OnnxTrtError:  # at these shapes, a constant that the graph makes is too large to work out
        return {}
    made = (tensor for node in graph.nodes for tensor in node.outputs if tensor.shape is not None)
    return {tensor.name: [size if isinstance(size, int) else None for size in tensor.shape] for tensor in made}


def _substituted(size: int | str | None, symbols: Mapping[str, int]) -> int | str | None:
    """A PyTorch operator declares its results' sizes as SymPy's expressions of the inputs' symbols."""
    if not isinstance(size, str):
        return size
    try:
        return int(evaluate(size.replace("Max(", "max(").replace("Min(", "min("), symbols))
    except (ArithmeticError, SyntaxError, ValueError):
        return size
