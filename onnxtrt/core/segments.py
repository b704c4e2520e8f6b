"""A converted graph is a list of segments. Each runs as an engine, in PyTorch or in ONNX Runtime."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from onnxtrt.core.network import Network
from onnxtrt.core.signature import ShapeRange, within

TENSORRT, TORCH, ONNXRUNTIME = "tensorrt", "torch", "onnxruntime"


@dataclasses.dataclass(frozen=True)
class Profile:
    """One of an engine's optimization profiles: the smallest, usual and largest shape of each input."""

    shapes: Mapping[str, ShapeRange] = dataclasses.field(default_factory=dict)

    def holds(self, tensors: Mapping[str, Any]) -> bool:
        return all(within(tensors[name].shape, low, high) for name, (low, _, high) in self.shapes.items())

    @property
    def is_fixed(self) -> bool:
        return all(tuple(low) == tuple(high) for low, _, high in self.shapes.values())

    @property
    def width(self) -> int:
        """How many shapes it holds, summed over the inputs."""
        spans = [zip(low, high, strict=True) for low, _, high in self.shapes.values()]
        return sum(math.prod(high - low + 1 for low, high in span) for span in spans)


@dataclasses.dataclass(frozen=True)
class Plan:
    """A serialised engine, and the types of its inputs and outputs.

    `key` names it in the cache, if there is one. `kernels` are those that RTX has compiled for it on this GPU.
    """

    data: bytes = dataclasses.field(repr=False)
    types: Mapping[str, str]
    key: str = ""
    kernels: bytes | None = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Segment:
    """A graph and what runs it. An engine has one or more `profiles`, and once built a `plan`."""

    backend: str
    network: Network
    profiles: Sequence[Profile] = ()
    plan: Plan | None = None

    def profile_for(self, tensors: Mapping[str, Any]) -> int | None:
        """The index of the narrowest profile that holds the shapes of these inputs, if any does."""
        holding = [index for index, profile in enumerate(self.profiles) if profile.holds(tensors)]
        return min(holding, key=lambda index: self.profiles[index].width, default=None)
