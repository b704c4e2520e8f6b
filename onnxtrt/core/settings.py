"""What a user can ask of TensorRT's builder. One value reaches the worker, the cache's keys and a saved model."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from onnxtrt.core.signature import ShapeRange

# The members of TensorRT's enums that a setting may name.
FLAGS = (
    "DIRECT_IO",
    "DISABLE_COMPILATION_CACHE",
    "DISABLE_TIMING_CACHE",
    "SPARSE_WEIGHTS",
    "TF32",
    "VERSION_COMPATIBLE",
)
POOLS = ("WORKSPACE", "TACTIC_SHARED_MEMORY")
VERBOSITIES = ("LAYER_NAMES_ONLY", "DETAILED", "NONE")


@dataclasses.dataclass(frozen=True)
class BuilderSettings:
    """None and absent entries leave TensorRT's default.

    A `portable` plan is for Ampere and later cards; one for the `same_capability` is for all cards of this one's
    compute capability. `profiles` are those that a bare plan must have, in order, if the user gave several.
    """

    portable: bool = False
    same_capability: bool = False
    flags: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    pools: Mapping[str, int] = dataclasses.field(default_factory=dict)
    tactic_sources: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    optimization_level: int | None = None
    max_aux_streams: int | None = None
    timing_iterations: int | None = None
    verbosity: str | None = None
    profiles: Sequence[Mapping[str, ShapeRange]] = ()

    @property
    def is_version_compatible(self) -> bool:
        """Such a plan carries a runtime of its own, which TensorRT loads only when told to."""
        return self.flags.get("VERSION_COMPATIBLE", False)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> BuilderSettings:
        """The inverse of `dataclasses.asdict`, also after a trip through JSON."""
        profiles = tuple(
            {name: (tuple(low), tuple(opt), tuple(high)) for name, (low, opt, high) in profile.items()}
            for profile in data.get("profiles", ())
        )
        return cls(**{**data, "profiles": profiles})

    def __post_init__(self) -> None:
        unknown = (self.flags.keys() - FLAGS) | (self.pools.keys() - POOLS) | ({self.verbosity} - {None, *VERBOSITIES})
        if unknown:
            raise ValueError(f"unknown builder setting {unknown.pop()}")
