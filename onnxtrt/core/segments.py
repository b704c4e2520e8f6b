"""A converted graph is a list of segments. Each runs as an engine, in PyTorch or in ONNX Runtime."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from onnxtrt.core.network import Network
from onnxtrt.core.signature import ShapeRange

TENSORRT, TORCH, ONNXRUNTIME = "tensorrt", "torch", "onnxruntime"

Ranges = dict[str, ShapeRange]


@dataclasses.dataclass(frozen=True)
class Profile:
    """The smallest, usual and largest shape of each dynamic input."""

    shapes: Mapping[str, ShapeRange] = dataclasses.field(default_factory=dict)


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
    """A graph and what runs it. An engine has the `ranges` of shapes that it is for, and once built a `plan`."""

    backend: str
    network: Network
    ranges: Ranges = dataclasses.field(default_factory=dict)
    plan: Plan | None = None
