"""What a user can ask of a conversion, from Python or from the command line."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from onnxtrt.core.settings import BuilderSettings
from onnxtrt.errors import InputError

EIGHT_BITS = ("int8", "fp8")
PRECISIONS = ("fp32", "fp16", "bf16", *EIGHT_BITS)
Tolerance = float | Mapping[str, float] | None


@dataclasses.dataclass(frozen=True)
class Boundary:
    """Changes to an ONNX model's inputs and outputs. A list of types has one for all tensors, or one for each."""

    outputs: Sequence[str] = ()
    input_types: Sequence[str | None] = ()
    output_types: Sequence[str | None] = ()


@dataclasses.dataclass(frozen=True)
class Options:
    """The first five are `convert`'s. `progress` is told what is about to be done, in a few words."""

    shapes: Mapping[str, Sequence[Sequence[int]]] | None = None
    precision: str | None = None
    inputs: Sequence[Any] = ()
    tolerance: Tolerance = None
    fallback: bool = True
    one_engine: bool = False
    settings: BuilderSettings = dataclasses.field(default_factory=BuilderSettings)
    timing_cache: Path | None = None
    layer_precisions: Mapping[str, str] = dataclasses.field(default_factory=dict)
    boundary: Boundary = dataclasses.field(default_factory=Boundary)
    plugins: tuple[str, ...] = ()
    require_gpu: bool = False
    cache: bool = True
    error_plot: bool = False
    reproducer: Path | None = None
    progress: Callable[[str], None] = lambda step: None

    @property
    def may_fall_back(self) -> bool:
        return self.fallback and not self.one_engine

    def __post_init__(self) -> None:
        if self.precision is not None and self.precision not in PRECISIONS:
            raise InputError(f"precision is {self.precision!r}. Use one of {', '.join(map(repr, PRECISIONS))} or None.")
        limits = self.tolerance.values() if isinstance(self.tolerance, Mapping) else [self.tolerance]
        if self.tolerance is not None and not all(isinstance(x, Real) and 0 <= float(x) < math.inf for x in limits):
            raise InputError(f"tolerance is {self.tolerance!r}. Give a number such as 0.01, or {{output: number}}.")
        if self.shapes is not None and not isinstance(self.shapes, Mapping):
            raise InputError("shapes must be a mapping: {input name: (min_shape, opt_shape, max_shape)}.")
        if not isinstance(self.inputs, list | tuple):
            raise InputError("inputs must be a list of calls, each in the form of `sample`.")
