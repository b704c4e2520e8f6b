"""What the report's picture is drawn from: each segment's modules, and the shapes of the tensors around it."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
from onnx import TensorProto

from onnxtrt.core.flops import MATRIX_OPERATORS
from onnxtrt.core.network import Network, Origin, Shape, operator_of
from onnxtrt.core.program import Part
from onnxtrt.core.tensors import declared_dtype, dtype_name
from onnxtrt.ir.analysis.formulas import Formulas, Size, spelled
from onnxtrt.ir.analysis.polynomial import Bounded
from onnxtrt.ir.serde import to_graph
from onnxtrt.partition.inference import infer_shapes
from onnxtrt.partition.tensor_info import TensorInfo
from onnxtrt.report.data import Binding, ModuleInfo
from onnxtrt.surgery import operate
from onnxtrt.surgery.structure import functions, opset

_MADE_UP_SYMBOL = re.compile(r"[su]\d+|.*_dim\d+_*|unk__\d+")
_PRECISIONS: dict[int, str] = {
    TensorProto.FLOAT: "fp32",
    TensorProto.FLOAT16: "fp16",
    TensorProto.BFLOAT16: "bf16",
    TensorProto.DOUBLE: "fp64",
}


class Anatomy:
    """Of one part's graph as it was built. Nothing is run for this, and a graph of fixed shapes is not analysed."""

    def __init__(self, part: Part, tensor_info: TensorInfo) -> None:
        self._part, self._info = part, tensor_info
        self._fixed = tensor_info.usual_shapes(measure=False)
        self._axes: dict[str, list[int | str]] = {}
        self._sizes: dict[Any, Size] = {}
        for spec in part.signature.inputs:
            self._axes[spec.name] = axes = list[int | str](spec.low)
            for axis, (symbol, low, high) in enumerate(zip(spec.symbols, spec.low, spec.high, strict=True)):
                if low != high:
                    place = f"{spec.name}.shape[{axis}]"
                    axes[axis] = key = symbol or place
                    size = Size(place if _MADE_UP_SYMBOL.fullmatch(key) else key, spec.opt[axis])
                    self._sizes.setdefault(Bounded(key, max(low, 1), high), size)

    @functools.cached_property
    def _built(self) -> Formulas:
        return self._formulas(self._info.network)

    @functools.cached_property
    def _original(self) -> Formulas:
        return self._formulas(
            operate(self._part.network, [opset.raise_opset, functions.inline_local_functions]).network
        )

    def _formulas(self, network: Network) -> Formulas:
        graph = to_graph(network)
        for tensor in graph.inputs:
            tensor.shape = list(self._axes[tensor.name])
        return Formulas(graph, self._sizes)

    def usual_shapes(self) -> dict[str, Shape]:
        """Those that follow from the inputs' usual shapes."""
        if not self._sizes:
            return self._fixed
        known = ((name, self._built.of(name)) for name in self._built.tensors)
        shapes = {name: tuple(int(x or 0) for x in sizes) for name, sizes in known if sizes and None not in sizes}
        products = (node for node in self._info.network.nodes if node.op_type in MATRIX_OPERATORS)
        if any(node.output[0] not in shapes for node in products):  # no formula reaches it, but numbers may
            inferred = infer_shapes(self._info.network, {spec.name: spec.opt for spec in self._part.signature.inputs})
            shapes |= {name: tuple(x or 0 for x in sizes) for name, sizes in inferred.items() if None not in sizes}
        return shapes | self._fixed

    def shape_text(self, name: str) -> str:
        """A rewrite may compute a size that the original graph states."""
        if name in self._fixed:
            return str(list(self._fixed[name]))
        if name in self._axes:
            return f"[{', '.join(str(self._sizes.get(size, size)) for size in self._axes[name])}]"
        sizes = self._built.of(name)
        if self._sizes and sizes and None in sizes and len(earlier := self._original.of(name) or ()) == len(sizes):
            sizes = [size or other for size, other in zip(sizes, earlier, strict=True)]
        return spelled(sizes)

    def dimension_names(self, name: str) -> str:
        """An input's shape in the names that the file gives its dimensions, if it gives any."""
        is_named = any(".shape[" not in str(self._sizes[size]) for size in self._axes[name] if isinstance(size, str))
        return self.shape_text(name) if is_named else ""

    def bindings(self, values: Iterable[onnx.ValueInfoProto]) -> list[Binding]:
        typed = ((value.name, declared_dtype(value)) for value in values)
        return [Binding(name, dtype_name(dtype) if dtype else "", self.shape_text(name)) for name, dtype in typed]

    def modules(
        self, nodes: Sequence[onnx.NodeProto], counts: Sequence[float], quantised: Mapping[str, str]
    ) -> list[ModuleInfo]:
        """In the order in which they first run. Casts only join the others, and have no precision of their own."""
        found: dict[tuple[str, str, str], ModuleInfo] = {}
        for node, count in zip(nodes, counts, strict=True):
            types = map(self._info.element_type, (*node.output, *node.input))
            precision = quantised.get(node.name) or next(filter(None, map(_PRECISIONS.get, types)), "")
            if node.op_type not in ("Cast", "QuantizeLinear", "DequantizeLinear"):
                module = Origin.of(node).module
                key = module, "" if module else operator_of(node), precision
                found.setdefault(key, ModuleInfo(*key)).flops += count
        return list(found.values())
