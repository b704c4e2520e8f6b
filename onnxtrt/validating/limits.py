"""How far each output of a comparison may be off, and how coarsely it is rounded."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from onnxtrt.core.dtypes import is_float
from onnxtrt.core.options import Tolerance
from onnxtrt.core.tolerances import CPU_TOLERANCE, SPACING, TOLERANCES, Precision
from onnxtrt.errors import InputError
from onnxtrt.validating.measure import as_array

CPU_STAGES = ("export", "surgery")
_TIGHTEST_ON_CPU = 1e-5  # two CPU libraries that sum in different orders are this far apart


@dataclasses.dataclass(frozen=True)
class Rounding:
    """The relative size of one rounding: of any result, and of the operands of a matrix product."""

    element: float
    matrix: float


FINEST = Rounding(SPACING["fp32"], SPACING["fp32"])


@dataclasses.dataclass(frozen=True)
class Limits:
    """`precision` holds for every output, and `outputs` has those that are computed more coarsely than that.

    A user's `tolerance` replaces the default, down to `tightest`. The `quantised` outputs come from layers with
    quantised activations, on both sides. If `precision` is one of 8 bits, only the candidate is quantised.
    """

    on_cpu: bool
    precision: str | None = None
    tolerance: Tolerance = None
    outputs: Mapping[str, Precision] = dataclasses.field(default_factory=dict)
    tightest: float = 0.0
    quantised: Collection[str] = ()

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
        spacing = SPACING[self._precision(names).name]
        return Rounding(spacing, spacing if self.on_cpu else max(spacing, SPACING["fp16"]))  # TF32 has fp16's mantissa

    def limit(self, name: str, want: Any) -> float | None:
        """None for integers, booleans and text, which must be equal unless the user names that very output."""
        dtype = as_array(want).dtype
        if isinstance(self.tolerance, Mapping):
            if name in self.tolerance and dtype.kind not in "OSU":
                return max(float(self.tolerance[name]), self.tightest)
        elif self.tolerance is not None and is_float(dtype):
            return max(float(self.tolerance), self.tightest)
        return self.default(name) if is_float(dtype) else None

    def is_given(self, name: str) -> bool:
        return name in self.tolerance if isinstance(self.tolerance, Mapping) else self.tolerance is not None

    def _precision(self, names: Iterable[str]) -> Precision:
        own = (self.outputs[name] for name in names if name in self.outputs)
        return Precision.coarsest([Precision.computed_in(self.precision), *own])


def precisions_of(results: Mapping[str, Any]) -> dict[str, Precision]:
    """For results whose graph is not at hand, the precision that each one's type shows."""
    halves = {"float16": "fp16", "bfloat16": "bf16"}
    return {name: Precision.computed_in(halves.get(as_array(value).dtype.name)) for name, value in results.items()}


def check_names(tolerance: Tolerance, outputs: Collection[str]) -> None:
    for name in tolerance if isinstance(tolerance, Mapping) else ():
        if name not in outputs:
            known = ", ".join(map(repr, outputs))
            raise InputError(f"tolerance names {name!r}, which is not an output. The outputs are: {known}.")
