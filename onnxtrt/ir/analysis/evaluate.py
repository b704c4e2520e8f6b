"""Computing the outputs of a node whose inputs are all known, where that is safe and worth it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
from onnx import helper

from onnxtrt.core.network import Feed, Network, initializer
from onnxtrt.core.subgraph import untyped
from onnxtrt.errors import ConversionError, InputError
from onnxtrt.ir.analysis.kernels import KERNELS
from onnxtrt.ir.graph import Graph, Node, fingerprint, is_pure, static_shape
from onnxtrt.ir.serde import node_proto
from onnxtrt.reference import open_reference

GROWN_ELEMENTS = 2**20  # a result that is larger than this and than its inputs is left for run time
TOTAL_GROWTH_BYTES = 2**31
LARGEST_CONSTANT_BYTES = 2**34

_KEPT = ("DequantizeLinear", "QuantizeLinear")  # they tell TensorRT to use quantised kernels
_SELECTING = ("Compress", "NonMaxSuppression", "NonZero", "Unique")  # of a size that is unknown but modest

Inputs = Sequence[np.ndarray | None]


class Evaluator:
    """Computes constant nodes. Equal computations are done only once."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._results: dict[object, tuple[Inputs, list[np.ndarray] | None]] = {}
        self._growth = 0

    def __call__(self, node: Node, inputs: Inputs) -> list[np.ndarray] | None:
        """A value for each output that has a name, or None to leave the node."""
        if not is_pure(node) or node.op in _KEPT:
            return None
        present = tuple(bool(tensor.name) for tensor in node.outputs)
        key = node.op, fingerprint(node.attrs), present, *map(fingerprint, inputs)
        if key not in self._results:
            self._results[key] = inputs, self._compute(node, inputs) if self._affordable(node, inputs) else None
        return self._results[key][1]

    def _affordable(self, node: Node, inputs: Inputs) -> bool:
        outputs = [tensor for tensor in node.outputs if tensor.name]
        if any(tensor.dtype is None for tensor in outputs):
            return False
        if any(static_shape(tensor) is None for tensor in outputs):
            return node.op in _SELECTING
        elements = sum(math.prod(tensor.shape) for tensor in outputs)
        growth = max(elements - sum(array.size for array in inputs if array is not None), 0) * outputs[0].dtype.itemsize
        if growth > LARGEST_CONSTANT_BYTES:
            raise InputError(
                f"{node.op} '{node.name}' makes a constant of {growth >> 30} GiB, and the limit is "
                f"{LARGEST_CONSTANT_BYTES >> 30} GiB. Check the shape that it is given."
            )
        if growth and elements > GROWN_ELEMENTS:
            return False
        self._growth += growth
        if self._growth > TOTAL_GROWTH_BYTES:
            raise InputError(
                f"folding the graph's constants would add more than {TOTAL_GROWTH_BYTES >> 20} MiB, which is the "
                f"limit (reached at {node.op} '{node.name}'). Store such tensors as weights, or split the model."
            )
        return True

    def _compute(self, node: Node, inputs: Inputs) -> list[np.ndarray] | None:
        outputs = [tensor for tensor in node.outputs if tensor.name]
        try:
            with np.errstate(all="ignore"):
                quick = KERNELS[node.op](node, *inputs) if node.op in KERNELS else None
                results = self._in_session(node, inputs) if quick is None else [quick]
                arrays = [np.asarray(value, tensor.dtype) for tensor, value in zip(outputs, results, strict=True)]
        except (ArithmeticError, ConversionError, IndexError, TypeError, ValueError):
            return None  # it may sit in a branch that is never taken
        as_inferred = all(static_shape(t) in (None, array.shape) for t, array in zip(outputs, arrays, strict=True))
        return arrays if as_inferred else None

    def _in_session(self, node: Node, inputs: Inputs) -> list[np.ndarray]:
        given = {tensor.name: array for tensor, array in zip(node.inputs, inputs, strict=True) if array is not None}
        if any(t.name and t.dtype.isbuiltin == 2 and t.dtype.itemsize == 1 for t in (*node.inputs, *node.outputs)):
            raise TypeError("a session neither takes nor gives 8-bit floats and 4-bit integers")
        return run_nodes([node], given, [tensor.name for tensor in node.outputs if tensor.name], self._graph.opset)


def run_nodes(nodes: Iterable[Node], constants: Feed, outputs: Sequence[str], opset: int) -> list[np.ndarray]:
    """The values of `outputs`, from sorted standard nodes that read nothing but `constants` and each other."""
    weights = Feed()
    stored = [initializer(name, array, weights) for name, array in constants.items()]
    graph = helper.make_graph(list(map(node_proto, nodes)), "constant", [], list(map(untyped, outputs)), stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    return list(open_reference(Network(model, weights), threads=1).run({}).values())
