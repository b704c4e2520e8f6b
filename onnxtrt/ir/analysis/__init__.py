"""One sweep that works out every tensor's type and shape, and its value where that does not depend on the data.

It starts afresh from the graph's inputs, because the shapes in a file are often stale. What was declared survives
only where nothing can be inferred. A size that is not a number gets a symbol, and equal symbols are equal sizes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from onnxtrt.core.network import CALL_DOMAIN
from onnxtrt.ir.analysis.bodies import CONTROL_FLOW
from onnxtrt.ir.analysis.dimensions import RULES, SHAPED_LIKE_INPUT
from onnxtrt.ir.analysis.entries import propagate
from onnxtrt.ir.analysis.evaluate import Evaluator
from onnxtrt.ir.analysis.facts import Facts
from onnxtrt.ir.analysis.polynomial import Bounded, symbol
from onnxtrt.ir.graph import Graph, Node, Tensor, Variable, fingerprint, static_shape, type_attribute
from onnxtrt.ir.serde import Dims, check_depth, container_type, declare
from onnxtrt.ir.shapes import DATA_ELEMENTS, output_types, schema_of


def analyse(graph: Graph, bounded: Sequence[Bounded] = ()) -> Facts:
    """Set `dtype` and `shape` throughout a sorted graph of opset 20 or later. Its nodes stay as they are.

    With `bounded`, which are symbols of the inputs' shapes, the results hold only for sizes within those bounds.
    """
    sweep = Sweep(graph, bounded)
    sweep.visit(graph)
    if sweep.stale and sweep.trusted:
        for tensor in sweep.trusted:
            tensor.shape = tensor.shape and [None] * len(tensor.shape)
        sweep = Sweep(graph, bounded)
        sweep.visit(graph)
    return sweep.facts


class Sweep:
    """One visit of every node. `trusted` has the tensors whose declared sizes were kept because none could be inferred.

    `stale` says that some other declared size proved wrong, so that those cannot be trusted either.
    """

    def __init__(self, graph: Graph, bounded: Sequence[Bounded] = ()) -> None:
        self.graph, self.facts = graph, Facts()
        for name in bounded:
            self.facts.label(symbol(name))
        self.depth = -1
        self.stale = False
        self.trusted: list[Tensor] = []
        self._evaluate = Evaluator(graph)
        self._declared: dict[str, Dims | None] = {}
        self._input_symbols = {size for t in graph.inputs for size in t.shape or () if isinstance(size, str)}

    def visit(self, body: Graph) -> None:
        self.depth += 1
        check_depth(self.depth)
        for node in body.nodes:
            for tensor in node.outputs:
                self.facts.forget(tensor)
            if node.operator in CONTROL_FLOW:
                CONTROL_FLOW[node.op](node, self)
            elif node.domain or schema_of(node, self.graph) is None:
                self._foreign(node)
            else:
                self._standard(node)
        self.depth -= 1

    def assign(self, tensor: Tensor, dtype: Any, shape: Dims | None, container: onnx.TypeProto | None = None) -> None:
        if not tensor.name:
            return
        if tensor.name not in self._declared:
            self._declared[tensor.name] = tensor.shape
            self.stale |= self.depth == 0 and self._contradicts(tensor.shape, shape)
        if container is not None:
            tensor.type = container
        elif dtype is not None:
            tensor.dtype, tensor.type = dtype, "tensor_type"
        named = (f"{tensor.name}.{axis}" if size is None else size for axis, size in enumerate(shape or ()))
        tensor.shape = None if shape is None else list(named)

    def keep_declared_sizes(self, tensor: Tensor) -> None:
        """Put back the numbers that were declared where nothing was inferred, once nothing more will be inferred."""
        declared = self._declared.get(tensor.name)
        if declared and tensor.shape and len(declared) == len(tensor.shape):
            tensor.shape = [
                old if isinstance(old, int) and isinstance(new, str) and new not in self._input_symbols else new
                for old, new in zip(declared, tensor.shape, strict=True)
            ]
            self.trusted.append(tensor)

    def _contradicts(self, declared: Dims | None, found: Dims | None) -> bool:
        return any(
            isinstance(old, int) and old != new and (isinstance(new, int) or new in self._input_symbols)
            for old, new in zip(declared or (), found or (), strict=False)
        )

    def _foreign(self, node: Node) -> None:
        """The declared shapes of a placeholder come from our own export. Other nodes' declared symbols are dropped."""
        dynamic = any(tensor.shape is not None and static_shape(tensor) is None for tensor in node.inputs)
        for tensor, found in zip(node.outputs, self._inferred(node), strict=True):
            shape = tensor.shape
            if shape and node.domain != CALL_DOMAIN:
                frozen = dynamic and static_shape(tensor) is not None
                shape = [size if isinstance(size, int) and not frozen else None for size in shape]
                self.trusted.append(tensor)
            self.assign(tensor, found.dtype, shape, container_type(found))

    def _standard(self, node: Node) -> None:
        for tensor, found in zip(node.outputs, self._inferred(node), strict=True):
            shape = self._refined(node, found.shape)
            if shape is None and container_type(found) is None:
                shape = self._declared_rank(node, tensor)
            self.assign(
                tensor, _stated_type(node) if found.dtype is None else found.dtype, shape, container_type(found)
            )
        inputs = [self.facts.value(tensor) for tensor in node.inputs]
        known = all(value is not None or not tensor.name for tensor, value in zip(node.inputs, inputs, strict=True))
        if not known or node.op in ("Shape", "Size"):
            propagate(node, self.facts)
        elif results := self._evaluate(node, inputs):
            for tensor, value in zip((t for t in node.outputs if t.name), results, strict=True):
                self.facts.values[tensor.name], tensor.shape = value, list(value.shape)

    def _declared_rank(self, node: Node, tensor: Tensor) -> Dims | None:
        declared = self._declared.get(tensor.name, tensor.shape)
        if node.op == "Squeeze" or any(source.name and source.shape is None for source in node.inputs):
            return None
        return declared and [None] * len(declared)

    def _refined(self, node: Node, shape: Dims | None) -> Dims | None:
        if node.op == "Squeeze" and (node.input(1) is None or static_shape(node.inputs[1]) == (0,)):
            known = static_shape(node.inputs[0])  # runtimes take an empty list of axes as none, and onnx does not
            return known and [size for size in known if size != 1]
        sizes = None
        if node.op in RULES:
            with contextlib.suppress(IndexError, ValueError):  # the node fails at run time too, if it is reached
                sizes = RULES[node.op](node, self.facts, self.facts.dims(node.inputs[0]))
        if sizes is None:
            return shape
        labels = [self.facts.label(size) for size in sizes]
        if shape is None or len(shape) != len(labels):
            return labels
        return [
            old if new is None or (isinstance(old, int) and isinstance(new, str)) else new
            for old, new in zip(shape, labels, strict=True)
        ]

    def _inferred(self, node: Node) -> Sequence[Variable]:
        """What onnx infers for each output. That is slow, so the answers are cached across sweeps."""
        values = [self.facts.value(tensor) for tensor in node.inputs]
        data = {
            tensor.name: value
            for tensor, value in zip(node.inputs, values, strict=True)
            if value is not None and value.size <= DATA_ELEMENTS and _may_be_size(node, value)
        }
        inputs = (
            (bool(t.name), type(t.dtype), repr(t.shape), str(container_type(t)), fingerprint(data.get(t.name)))
            for t in node.inputs
        )
        attributes = fingerprint(node.attrs) if not node.bodies else object()
        key = node.operator, attributes, tuple(bool(t.name) for t in node.outputs), *inputs
        if key not in self.graph.memo:
            types = output_types(node, self.graph, data)
            self.graph.memo[key] = found = [Variable(tensor.name) for tensor in node.outputs]
            for variable in found:
                if variable.name in types:
                    declare(variable, types[variable.name])
        return self.graph.memo[key]


def _may_be_size(node: Node, value: np.ndarray) -> bool:
    return value.dtype.kind == "i" or node.op in ("OneHot", "Range", "Resize")


def _stated_type(node: Node) -> np.dtype | None:
    """The output type of a node that names it, which holds even if the type of its input is unknown."""
    if node.op == "Cast":
        return type_attribute(node, "to")
    if node.op in SHAPED_LIKE_INPUT:
        return node.inputs[0].dtype
    return np.dtype(np.int64) if node.op in ("Shape", "Size") else None
