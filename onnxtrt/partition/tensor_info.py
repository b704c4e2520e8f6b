"""The types and shape ranges of a network's inner tensors, from its declarations and from runs on the trials.

Where the optimal or the largest shapes were too large to run, shape inference stands in for that run.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper

from onnxtrt.core.network import Feed, Network, Shape, cast_feed, is_call, reads
from onnxtrt.core.program import Call
from onnxtrt.core.segments import Profile
from onnxtrt.core.signature import ShapeRange, Signature
from onnxtrt.core.subgraph import typed_like, untyped
from onnxtrt.errors import ConversionError
from onnxtrt.partition.inference import infer_shapes
from onnxtrt.reference.flow import data_tensors
from onnxtrt.reference.shapes import ShapeProbe

_SIZED_BY_DATA = frozenset({"Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Unique"})
_SIZE_OPERAND_ELEMENTS = 8
_HEADROOM = 4  # times the largest size seen, for a size that depends on the data

# By a tensor's name and then by its declared sizes, its shape on each trial.
Measured = Mapping[str, dict[tuple[int | str | None, ...], list[Shape]]]


class TensorInfo:
    """Runs the network only when a question cannot be answered from its declarations, and then only once.

    The forms of one graph may share `measured`, which has an entry for each of the original's tensors. A rewrite may
    pad a tensor and keep its name, so what one form measured serves another only if both declare the same sizes.
    """

    def __init__(
        self,
        network: Network,
        signature: Signature,
        feeds: Sequence[Feed],
        calls: Mapping[str, Call],
        measured: Measured | None = None,
    ) -> None:
        self._measured: Measured = {} if measured is None else measured
        self._runs: dict[int, dict[str, Shape]] = {}
        self.network = network
        self._specs = {spec.name: spec for spec in signature.inputs}
        self._feeds, self._calls = feeds, calls
        graph = network.model.graph
        self._declared = {v.name: v for v in (*graph.value_info, *graph.output, *graph.input) if v.HasField("type")}
        self._static = {name: shape for name, v in self._declared.items() if (shape := _static_shape(v)) is not None}
        self._static |= {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
        self._opt = {spec.name: spec.opt for spec in signature.inputs}
        self._top = {spec.name: spec.high for spec in signature.inputs}
        self.usual = self._trial_at(self._opt) or 0

    def is_plain(self, name: str) -> bool:
        """False for what no engine can take or give: sequences, optionals, maps and strings."""
        declared = self._declared.get(name)
        return declared is None or (
            declared.type.HasField("tensor_type") and declared.type.tensor_type.elem_type != TensorProto.STRING
        )

    def element_type(self, name: str) -> int:
        return self._declared[name].type.tensor_type.elem_type if name in self._declared else TensorProto.UNDEFINED

    def declare(self, name: str, sizes: ShapeRange | None = None) -> onnx.ValueInfoProto:
        """As an input with this range of shapes, or else with its type alone."""
        if name not in self._declared:
            self._run(self.usual)
        if not self.is_plain(name):
            return self._declared[name]
        if sizes is None:
            return helper.make_tensor_value_info(name, self.element_type(name), None)
        symbols = _dims(self._declared[name]) if name in self._specs else None
        shape = [
            low if low == high else symbol if isinstance(symbol, str) else None
            for low, high, symbol in zip(sizes[0], sizes[2], symbols or sizes[0], strict=True)
        ]
        return helper.make_tensor_value_info(name, self.element_type(name), shape)

    def shapes(self, name: str) -> list[Shape]:
        """One for each trial."""
        if name in self._specs:
            return [feed[name].shape for feed in self._feeds]
        if name in self._static:
            return [self._static[name]] * len(self._feeds)
        if known := self._measured.get(name, {}).get(self._declared_sizes(name)):
            return known
        runs = [self._run(trial) for trial in range(len(self._feeds))]
        for other in self._measured.keys() & runs[0].keys():
            if sizes := self._declared_sizes(other):
                self._measured[other][sizes] = [run[other] for run in runs if other in run]
        if not (shapes := [run[name] for run in runs if name in run]):
            raise KeyError(name)
        return shapes

    def _declared_sizes(self, name: str) -> tuple[int | str | None, ...]:
        return tuple(_dims(self._declared[name]) or ()) if name in self._declared else ()

    def usual_shapes(self, measure: bool) -> dict[str, Shape]:
        """Every shape that is declared; with `measure`, the others too, at the inputs' usual size."""
        return self.shapes_on(self.usual) if measure else self._static

    def shapes_on(self, trial: int) -> dict[str, Shape]:
        """The shape of every tensor on one of the feeds."""
        inputs = {name: self._feeds[trial][name].shape for name in self._specs}
        return inputs | self._run(trial) | self._static

    @property
    def usual_feed(self) -> Feed:
        return cast_feed(self.network, self._feeds[self.usual])

    def declared_largest(self, name: str) -> list[int | None] | None:
        """The largest size of each axis, where the declarations alone guarantee one. None if the rank is unknown."""
        if name in self._static:
            return list(self._static[name])
        if name in self._specs:
            return list(self._specs[name].high)
        if name not in self._declared or (dims := _dims(self._declared[name])) is None:
            return None
        largest = {
            dim: size
            for spec in self._specs.values()
            for dim, size in zip(_dims(self._declared[spec.name]) or (), spec.high, strict=False)
            if isinstance(dim, str)
        }
        return [largest.get(dim) if isinstance(dim, str) else dim for dim in dims]

    def bounds(self, name: str) -> tuple[Shape, Shape] | None:
        """The smallest and largest shape, or None if they depend on the data or cannot be measured."""
        try:
            if name in self._sized_by_data and self._open_axes(name):
                return None
            low, _, high = self._promised(name)
        except (KeyError, ValueError, ConversionError):
            return None
        if self._trial_at(self._top) is not None:
            return low, high
        top = self._inferred_top(name)
        return (low, high) if top is not None and len(top) == len(high) and None not in top else None

    def profiles(self, names: Iterable[str]) -> list[Profile]:
        """Profiles to try, one at a time, for an engine with these inputs. The widest comes first.

        TensorRT wants the smallest shapes to be valid together, and likewise the largest. The last candidate is what
        the trials showed, so it is valid. A call outside the profile that was built runs that segment in ONNX Runtime.
        """
        names = list(names)
        candidates = [
            {name: self._widened(name, varying_only=False) for name in names},
            {name: self._widened(name, varying_only=True) for name in names},
            {name: self._promised(name) for name in names},
            {name: self._observed(name) for name in names},
        ]
        return [Profile(ranges) for index, ranges in enumerate(candidates) if ranges not in candidates[:index]]

    def _promised(self, name: str) -> ShapeRange:
        spec = self._specs.get(name)
        if spec:
            return spec.low, spec.opt, spec.high
        low, usual, high = self._observed(name)
        if self._trial_at(self._top) is None:
            ends = zip(low, high, strict=True)
            guessed = tuple(most if least == most else math.ceil(most * self._shortfall) for least, most in ends)
            high = tuple(map(max, high, _filled(self._inferred_top(name), guessed)))
        if self._trial_at(self._opt) is None and name not in self._static:
            usual = tuple(map(min, high, map(max, low, _filled(self._inferred_at_opt.get(name), usual))))
        return low, usual, high

    def _trial_at(self, shapes: Mapping[str, Shape]) -> int | None:
        alike = (all(feed[name].shape == shape for name, shape in shapes.items()) for feed in self._feeds)
        return next((index for index, found in enumerate(alike) if found), None)

    def _inferred_top(self, name: str) -> list[int | None] | None:
        declared = self.declared_largest(name)
        if declared is not None and None not in declared:
            return declared
        return self._inferred_at_top.get(name, declared)

    @functools.cached_property
    def _inferred_at_top(self) -> dict[str, list[int | None]]:
        return infer_shapes(self.network, self._top)

    @functools.cached_property
    def _inferred_at_opt(self) -> dict[str, list[int | None]]:
        return infer_shapes(self.network, self._opt)

    @functools.cached_property
    def _shortfall(self) -> float:
        """How many times larger an input can be than in any trial."""
        largest = {name: max(1, *map(math.prod, self.shapes(name))) for name in self._top}
        return max(1, *(math.prod(shape) / largest[name] for name, shape in self._top.items()))

    def _observed(self, name: str) -> ShapeRange:
        shapes = self.shapes(name)
        usual = shapes[self.usual]
        alike = [shape for shape in shapes if len(shape) == len(usual)]
        alike = [shape for shape in alike if math.prod(shape)] or alike  # ONNX Runtime takes the empty case
        sizes = list(zip(*alike, strict=True))
        return tuple(map(min, sizes)), usual if usual in alike else alike[0], tuple(map(max, sizes))

    def _widened(self, name: str, varying_only: bool) -> ShapeRange:
        low, usual, high = map(list, self._promised(name))
        for axis in self._open_axes(name) if name in self._sized_by_data else ():
            if low[axis] != high[axis] or not varying_only:
                low[axis], usual[axis], high[axis] = 1, max(usual[axis], 1), _HEADROOM * max(high[axis], 1)
        return tuple(low), tuple(usual), tuple(high)

    def _open_axes(self, name: str) -> list[int]:
        """The axes that are neither fixed nor the size of an input."""
        rank = len(self.shapes(name)[self.usual])
        dims = _dims(self._declared[name]) if name in self._declared else None
        if dims is None or len(dims) != rank:
            return list(range(rank))
        return [axis for axis, dim in enumerate(dims) if not isinstance(dim, int) and dim not in self._input_symbols]

    @functools.cached_property
    def _input_symbols(self) -> set[str]:
        return {dim for value in self.network.inputs for dim in _dims(value) or () if isinstance(dim, str)}

    @functools.cached_property
    def _sized_by_data(self) -> set[str]:
        """The tensors whose shape may depend on the values of the inputs."""
        data, sized = set(self._specs), set[str]()
        for node in self.network.nodes:
            names = reads(node)
            if is_call(node) or not sized.isdisjoint(names) or self._takes_sizes_from(node, data):
                sized.update(name for name in node.output if name not in self._static)
            if not (sized if node.op_type in ("Shape", "Size") else data).isdisjoint(names):
                data.update(node.output)
        return sized

    @functools.cached_property
    def sizing_by_data(self) -> set[str]:
        """The nodes that turn values of the data into the size of a tensor, by name."""
        values = data_tensors(self.network)
        nodes = (node for node in self.network.nodes if not self._sized_by_data.isdisjoint(node.output))
        return {node.name for node in nodes if self._takes_sizes_from(node, values)}

    def _takes_sizes_from(self, node: onnx.NodeProto, data: Container[str]) -> bool:
        sizes = node.input if node.op_type in ("ConstantOfShape", "Range") else node.input[1:]
        return node.op_type in _SIZED_BY_DATA or any(
            name in data and (node.op_type == "Range" or self._could_be_sizes(name)) for name in sizes
        )

    def _could_be_sizes(self, name: str) -> bool:
        shape = self._static.get(name)
        small = shape is not None and len(shape) <= 1 and math.prod(shape) <= _SIZE_OPERAND_ELEMENTS
        return small and self.element_type(name) in (TensorProto.INT32, TensorProto.INT64)

    def _run(self, trial: int) -> dict[str, Shape]:
        """The shapes of the inner tensors on one trial. The run also declares those that had no type."""
        if trial not in self._runs:
            shapes, values = self._probe.run(cast_feed(self.network, self._feeds[trial])) if self._probe else ({}, {})
            for name, value in values.items():
                if value is not None or name not in self._declared:
                    self._declared[name] = untyped(name) if value is None else typed_like(name, value)
            self._runs[trial] = shapes | {name: x.shape for name, x in values.items() if isinstance(x, np.ndarray)}
        return self._runs[trial]

    @functools.cached_property
    def _probe(self) -> ShapeProbe | None:
        made = [name for node in self.network.nodes for name in node.output if name and name not in self._static]
        typed = [name for name in made if name in self._declared and self.is_plain(name)]
        whole = [name for name in made if name not in self._declared]
        return ShapeProbe(self.network, self._calls, typed, whole) if typed or whole else None


def _filled(sizes: Sequence[int | None] | None, others: Shape) -> Shape:
    """The sizes that are known, and the others in place of the rest."""
    if sizes is None or len(sizes) != len(others):
        return others
    return tuple(other if size is None else size for size, other in zip(sizes, others, strict=True))


def _dims(value: onnx.ValueInfoProto) -> list[int | str | None] | None:
    if not value.type.tensor_type.HasField("shape"):
        return None
    dims = value.type.tensor_type.shape.dim
    return [dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in dims]


def _static_shape(value: onnx.ValueInfoProto) -> Shape | None:
    dims = _dims(value)
    fixed = [dim for dim in dims or () if isinstance(dim, int)]
    return tuple(fixed) if dims is not None and len(fixed) == len(dims) else None
