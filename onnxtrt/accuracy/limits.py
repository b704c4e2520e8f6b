"""How far each output of a comparison may be off, and how coarsely it is rounded."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import onnx
from onnx import TensorProto

from onnxtrt.accuracy.kinds import is_float
from onnxtrt.accuracy.measure import as_array
from onnxtrt.errors import InputError
from onnxtrt.network import Network, all_nodes, reads
from onnxtrt.options import Tolerance

CPU_STAGES = ("export", "surgery")
CPU_TOLERANCE = 1e-3
TOLERANCES = {"fp32": 1e-2, "fp16": 3e-2, "bf16": 1e-1}
_CAST_TOLERANCES = {"fp16": 1e-2, "bf16": 3e-2}  # for values that are cast to the type, but not computed in it
_TIGHTEST_ON_CPU = 1e-5  # two CPU libraries that sum in different orders are this far apart
# The spacing of each type's values; for fp32 a few times that, since long sums lose more than one rounding.
_SPACING = {"fp32": 2.0**-21, "fp16": 2.0**-10, "bf16": 2.0**-7}
_HALF_TYPES: dict[int, str] = {TensorProto.FLOAT16: "fp16", TensorProto.BFLOAT16: "bf16"}
_DECISIONS = {"ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"}


@dataclasses.dataclass(frozen=True)
class Rounding:
    """The relative size of one rounding: of any result, and of the operands of a matrix product."""

    element: float
    matrix: float


FINEST = Rounding(_SPACING["fp32"], _SPACING["fp32"])


@dataclasses.dataclass(frozen=True)
class Precision:
    """The coarsest type on the way to a tensor, and the tolerance that this calls for: 0 where it calls for none."""

    name: str = "fp32"
    tolerance: float = 0.0

    @classmethod
    def computed_in(cls, name: str | None) -> Precision:
        return cls() if name in (None, "fp32") else cls(name, TOLERANCES[name])

    @classmethod
    def coarsest(cls, precisions: Iterable[Precision]) -> Precision:
        found = [cls(), *precisions]
        return cls(coarsest(*(each.name for each in found)), max(each.tolerance for each in found))


@dataclasses.dataclass(frozen=True)
class Limits:
    """`precision` holds for every output, and `outputs` has those that are computed more coarsely than that.

    A user's `tolerance` replaces the default, down to `tightest`.
    """

    on_cpu: bool
    precision: str | None = None
    tolerance: Tolerance = None
    outputs: Mapping[str, Precision] = dataclasses.field(default_factory=dict)
    tightest: float = 0.0

    @classmethod
    def for_stage(
        cls, stage: str, precision: str | None, tolerance: Tolerance, outputs: Mapping[str, Precision]
    ) -> Limits:
        on_cpu = stage in CPU_STAGES
        return cls(on_cpu, precision, tolerance, outputs, _TIGHTEST_ON_CPU if on_cpu else 0.0)

    def no_finer_than(self, outputs: Mapping[str, Precision]) -> Limits:
        both = {name: Precision.coarsest([self.outputs.get(name, own), own]) for name, own in outputs.items()}
        return dataclasses.replace(self, outputs={**self.outputs, **both})

    def default(self, *names: str) -> float:
        return max(self._precision(names).tolerance, CPU_TOLERANCE if self.on_cpu else TOLERANCES["fp32"])

    def widest_tie(self, *names: str) -> float:
        """Values further apart than this fraction of their scale never count as tied."""
        return max(self.default(*names), Precision.computed_in(self._precision(names).name).tolerance)

    def rounding(self, *names: str) -> Rounding:
        spacing = _SPACING[self._precision(names).name]
        return Rounding(spacing, spacing if self.on_cpu else max(spacing, _SPACING["fp16"]))  # TF32 has fp16's mantissa

    def limit(self, name: str, want: Any) -> float | None:
        """None for integers, booleans and text, which must be equal unless the user names that very output."""
        dtype = as_array(want).dtype
        if isinstance(self.tolerance, Mapping):
            if name in self.tolerance and dtype.kind not in "OSU":
                return max(float(self.tolerance[name]), self.tightest)
        elif self.tolerance is not None and is_float(dtype):
            return max(float(self.tolerance), self.tightest)
        return self.default(name) if is_float(dtype) else None

    def _precision(self, names: Iterable[str]) -> Precision:
        own = (self.outputs[name] for name in names if name in self.outputs)
        return Precision.coarsest([Precision.computed_in(self.precision), *own])


def check_names(tolerance: Tolerance, outputs: Collection[str]) -> None:
    for name in tolerance if isinstance(tolerance, Mapping) else ():
        if name not in outputs:
            known = ", ".join(map(repr, outputs))
            raise InputError(f"tolerance names {name!r}, which is not an output. The outputs are: {known}.")


def coarsest(*precisions: str | None) -> str:
    return max((precision or "fp32" for precision in precisions), key=_SPACING.__getitem__)


def own_precision(network: Network) -> str:
    """The coarsest type on the way to any output."""
    return Precision.coarsest(output_precisions(network).values()).name


def output_precisions(network: Network) -> dict[str, Precision]:
    """A half type counts only for the outputs whose values pass through it. Weights that are only stored in one do not.

    A comparison of half values may go either way at a near-tie, but it adds no error to the values that it selects.
    """
    graph = network.model.graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    half = {name: _HALF_TYPES[number] for name, number in types.items() if number in _HALF_TYPES}
    found: dict[str, Precision] = {}
    for node in network.nodes:
        if node.op_type in ("Shape", "Size"):
            continue
        sources, made = [found[name] for name in reads(node) if name in found], _half_types_made(node)
        if node.op_type == "Cast":
            half |= dict.fromkeys(node.output, made[0]) if made else {}
            sources += [Precision(name, _CAST_TOLERANCES[name]) for name in made]
        else:
            sources += map(Precision.computed_in, [*made, *(half[name] for name in reads(node) if name in half)])
        if sources:
            result = Precision.coarsest(sources)
            found |= dict.fromkeys(node.output, Precision(result.name) if node.op_type in _DECISIONS else result)
    return {
        name: Precision.coarsest([found.get(name, Precision()), Precision.computed_in(half.get(name))])
        for name in network.output_names
    }


def _half_types_made(node: onnx.NodeProto) -> list[str]:
    """By the casts in a node or in its bodies."""
    targets = (attribute.i for inner in all_nodes([node]) for attribute in inner.attribute if attribute.name == "to")
    return [_HALF_TYPES[number] for number in targets if number in _HALF_TYPES]
