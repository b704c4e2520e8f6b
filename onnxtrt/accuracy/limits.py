"""What each link of the chain may be off by, and how coarsely it rounds."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from onnx import TensorProto

from onnxtrt.accuracy.kinds import is_float
from onnxtrt.accuracy.measure import as_array
from onnxtrt.errors import InputError
from onnxtrt.network import Network, all_nodes
from onnxtrt.options import Tolerance

CPU_STAGES = ("export", "surgery")
CPU_TOLERANCE = 1e-3
TOLERANCES = {"fp32": 1e-2, "fp16": 3e-2, "bf16": 1e-1}
_TIGHTEST_ON_CPU = 1e-5  # two CPU libraries that sum in different orders are this far apart
# The spacing of each type's values; for fp32 a few times that, since long sums lose more than one rounding.
_SPACING = {"fp32": 2.0**-21, "fp16": 2.0**-10, "bf16": 2.0**-7}


@dataclasses.dataclass(frozen=True)
class Rounding:
    """The relative size of one rounding: of any result, and of the operands of a matrix product."""

    element: float
    matrix: float


FINEST = Rounding(_SPACING["fp32"], _SPACING["fp32"])


@dataclasses.dataclass(frozen=True)
class Limits:
    """A user's `tolerance` replaces `default`, down to `tightest`."""

    default: float
    rounding: Rounding
    tolerance: Tolerance = None
    tightest: float = 0.0

    @classmethod
    def of(cls, on_cpu: bool, precision: str | None, tolerance: Tolerance = None, tightest: bool = False) -> Limits:
        """With `tightest`, for a link that the user's tolerance is not meant for, a tolerance has a floor."""
        precision = precision or "fp32"
        spacing = _SPACING[precision]
        if precision != "fp32":
            default = TOLERANCES[precision]
            return cls(default, Rounding(spacing, spacing), tolerance, default if tightest else 0)
        if on_cpu:
            return cls(CPU_TOLERANCE, FINEST, tolerance, _TIGHTEST_ON_CPU if tightest else 0)
        return cls(TOLERANCES["fp32"], Rounding(spacing, _SPACING["fp16"]), tolerance)  # TF32 has fp16's mantissa

    def limit(self, name: str, want: Any) -> float | None:
        """None for integers, booleans and text, which must be equal unless the user names that very output."""
        dtype = as_array(want).dtype
        if isinstance(self.tolerance, Mapping):
            if name in self.tolerance and dtype.kind not in "OSU":
                return max(float(self.tolerance[name]), self.tightest)
        elif self.tolerance is not None and is_float(dtype):
            return max(float(self.tolerance), self.tightest)
        return self.default if is_float(dtype) else None


def check_names(tolerance: Tolerance, outputs: Collection[str]) -> None:
    for name in tolerance if isinstance(tolerance, Mapping) else ():
        if name not in outputs:
            known = ", ".join(map(repr, outputs))
            raise InputError(f"tolerance names {name!r}, which is not an output. The outputs are: {known}.")


def coarsest(*precisions: str | None) -> str:
    return max((precision or "fp32" for precision in precisions), key=_SPACING.__getitem__)


def own_precision(network: Network) -> str:
    """The coarsest type that a network computes in. Weights that are only stored in a half type do not count."""
    graph, nodes = network.model.graph, list(all_nodes(network.nodes))
    used = {name for node in nodes if node.op_type != "Cast" for name in node.input}
    types = {value.type.tensor_type.elem_type for value in graph.output}
    types |= {value.type.tensor_type.elem_type for value in graph.input if value.name in used}
    types |= {tensor.data_type for tensor in graph.initializer if tensor.name in used}
    types |= {attribute.i for node in nodes for attribute in node.attribute if attribute.name == "to"}
    return "bf16" if TensorProto.BFLOAT16 in types else "fp16" if TensorProto.FLOAT16 in types else "fp32"
