"""What a report holds. The field names are the keys of its JSON form, and are public."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import onnx

from onnxtrt.core.files import PathLike, write_bytes
from onnxtrt.core.network import Origin, operator_of
from onnxtrt.errors import InputError
from onnxtrt.report.plain import from_plain, to_plain
from onnxtrt.report.terminal import summary


@dataclasses.dataclass
class NodeNote:
    """A node in the user's terms, and what there is to say about it."""

    name: str
    op: str
    module: str = ""
    source: str = ""
    reason: str = ""

    @classmethod
    def of(cls, node: onnx.NodeProto, reason: str = "") -> NodeNote:
        origin = Origin.of(node)
        return cls(node.name, operator_of(node), origin.module, origin.source, reason)


@dataclasses.dataclass
class ModuleInfo:
    """The nodes of one module that compute in one precision. Those in no module go by their operator, `op`."""

    module: str
    op: str = ""
    precision: str = ""
    flops: float = 0.0


@dataclasses.dataclass
class SegmentInfo:
    """`backend` is "tensorrt", "torch" or "onnxruntime". Outside TensorRT, `nodes` says why each node is there.

    `inputs` and `outputs` are the tensors that enter and leave it.
    """

    backend: str
    part: str = ""
    reason: str = ""
    node_count: int = 0
    flops: float = 0.0
    plan_bytes: int = 0
    nodes: list[NodeNote] = dataclasses.field(default_factory=list)
    modules: list[ModuleInfo] = dataclasses.field(default_factory=list)
    inputs: list[Binding] = dataclasses.field(default_factory=list)
    outputs: list[Binding] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class RewriteInfo:
    """What one pass did. `kind` is "always", "when rejected" or "for speed"; `accuracy` is "exact", "rounding" or
    "approximate". `nodes` are the first few that it changed."""

    name: str
    kind: str
    accuracy: str
    summary: str
    count: int = 0
    nodes: list[NodeNote] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class OutputError:
    """One output at one stage, on the trial where it is worst.

    `error` is the figure that is compared with `tolerance`: the largest difference as a fraction of the scale.
    `histogram` counts elements by that fraction: exactly 0 or below 1e-7, then a decade a bin, then 1 and above.
    `excused` counts the elements whose difference was excused; `raw_error` is the error before any excuse, and None
    if there was none. `relative_l2` is the relative L2 error, where that is tested too. A quantised model is held
    to the original on all trials together: `error` is then that L2 error, and `top1` the fraction of rows whose
    largest value stays in its place.
    """

    output: str
    trial: str
    passed: bool
    error: float
    tolerance: float
    max_abs: float = 0.0
    cosine: float = 1.0
    histogram: list[int] = dataclasses.field(default_factory=list)
    note: str = ""
    excused: int = 0
    raw_error: float | None = None
    relative_l2: float | None = None
    top1: float | None = None


@dataclasses.dataclass
class StageInfo:
    """One check: "export", "surgery", "quantisation", "precision", "engine", "host", "call", or "diff".

    A check that could not be run has `checked` false and says why in `note`. `verdict` is "" when all is well, else
    "wrong", "sensitive" (the model itself magnifies rounding), "unstable" (results change from run to run) or
    "inexact" (a quantised model is too far from its original).
    """

    name: str
    reference: str
    candidate: str
    part: str = ""
    checked: bool = True
    passed: bool = True
    verdict: str = ""
    note: str = ""
    trials: list[str] = dataclasses.field(default_factory=list)
    outputs: list[OutputError] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class TensorError:
    """The error of one inner tensor. `position` is its node's place in the graph."""

    position: int
    tensor: str
    error: float
    node: NodeNote


@dataclasses.dataclass
class Divergence:
    """Where a stage first goes wrong, and what was done about it, if anything."""

    stage: str
    first: TensorError
    part: str = ""
    remedy: str = ""


@dataclasses.dataclass
class PrecisionInfo:
    """`matrix_share` is the fraction of the matrix arithmetic that runs in the requested precision."""

    requested: str
    part: str = ""
    matrix_share: float = 0.0
    casts: int = 0
    kept: list[NodeNote] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class LayerInfo:
    """A matrix product or convolution, with its `share` of its part's matrix arithmetic.

    `precision` is "int8" or "fp8" if TensorRT gets both operands in that type; else it is "", and the node has the
    reason. `sensitivity` is the error of the outputs when this layer alone is quantised, if that was measured.
    """

    node: NodeNote
    precision: str = ""
    share: float = 0.0
    sensitivity: float | None = None


@dataclasses.dataclass
class QuantisationInfo:
    """`matrix_share` is the fraction of the matrix arithmetic that runs in `precision`, "int8" or "fp8".

    `calibration_calls` is 0 for a model that arrived quantised. `lost` says what could not be quantised or kept so,
    and the way to get it. On a GPU, the times are those of the engines on the sample, and of the same ones in fp16.
    """

    precision: str
    part: str = ""
    matrix_share: float = 0.0
    calibration_calls: int = 0
    layers: list[LayerInfo] = dataclasses.field(default_factory=list)
    lost: list[str] = dataclasses.field(default_factory=list)
    quantised_ms: float | None = None
    fp16_ms: float | None = None


@dataclasses.dataclass
class Binding:
    """An input or output. `engine_dtype` differs from `dtype` where the plan takes another type than the model;
    `state` names, for an input, the output that the caller of a bare plan must feed to it in the next call.
    `dimensions` is an input's shape in the names that other shapes use, if its file names any."""

    name: str
    dtype: str
    shape: str
    engine_dtype: str = ""
    state: str = ""
    dimensions: str = ""


@dataclasses.dataclass
class SpeedInfo:
    """The milliseconds of a call on the sample. `original` says what ran the original, if that was timed too.

    `gpu_bytes` is the GPU memory of the engines: their plans, and the scratch memory of every lane.
    """

    converted_ms: float
    original: str = ""
    original_ms: float | None = None
    speedup: float | None = None
    gpu_bytes: int = 0


@dataclasses.dataclass
class ProfileInfo:
    """The input `shapes` of each fixed profile. Calls are padded up to them along the `padded` axes, and `not_padded`
    says why the other dynamic axes are not. `packed` has, if texts are packed, the rows and width of each profile."""

    part: str = ""
    shapes: list[dict[str, list[int]]] = dataclasses.field(default_factory=list)
    padded: list[str] = dataclasses.field(default_factory=list)
    not_padded: dict[str, str] = dataclasses.field(default_factory=dict)
    packed: list[list[int]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class KernelInfo:
    """Layers of one form that another `kernel` than TensorRT's computes. `modules` has an entry for each, and the times
    are those of one of them alone, with the launch and a copy of its inputs."""

    part: str = ""
    operator: str = ""
    shapes: list[list[int]] = dataclasses.field(default_factory=list)
    modules: list[str] = dataclasses.field(default_factory=list)
    kernel: str = ""
    microseconds: float = 0.0
    tensorrt_microseconds: float = 0.0


@dataclasses.dataclass
class Report:
    """What was done to a model, and what was and was not checked."""

    model: str = ""
    failure: str = ""
    inputs: list[Binding] = dataclasses.field(default_factory=list)
    outputs: list[Binding] = dataclasses.field(default_factory=list)
    segments: list[SegmentInfo] = dataclasses.field(default_factory=list)
    rewrites: list[RewriteInfo] = dataclasses.field(default_factory=list)
    precision: list[PrecisionInfo] = dataclasses.field(default_factory=list)
    stages: list[StageInfo] = dataclasses.field(default_factory=list)
    divergences: list[Divergence] = dataclasses.field(default_factory=list)
    error_profile: list[TensorError] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    speed: SpeedInfo | None = None
    profiles: list[ProfileInfo] = dataclasses.field(default_factory=list)
    quantisation: list[QuantisationInfo] = dataclasses.field(default_factory=list)
    kernels: list[KernelInfo] = dataclasses.field(default_factory=list)

    @property
    def passed(self) -> bool:
        """Whether every check that ran passed."""
        return not self.failure and all(stage.passed for stage in self.stages if stage.checked)

    @property
    def engine_checked(self) -> bool:
        """Whether the engines ran on a GPU. A model without any has that stage too, for its segments in PyTorch."""
        stages = [stage for stage in self.stages if stage.name == "engine"]
        lacks_engine = bool(self.segments) and all(segment.backend != "tensorrt" for segment in self.segments)
        return bool(stages) and not lacks_engine and all(stage.checked for stage in stages)

    @property
    def tensorrt_share(self) -> float:
        """The fraction of the arithmetic that is in TensorRT. It is 1 only if nothing runs elsewhere."""
        total = sum(segment.flops for segment in self.segments)
        inside = [segment for segment in self.segments if segment.backend == "tensorrt"]
        part = sum(segment.flops for segment in inside) / total if total else len(inside) / max(len(self.segments), 1)
        return part if len(inside) == len(self.segments) else min(part, math.nextafter(1, 0))

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON values: a figure that is infinite or NaN is None."""
        derived = {key: getattr(self, key) for key in ("passed", "engine_checked", "tensorrt_share")}
        return to_plain(derived) | to_plain(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Report:
        """The inverse of `to_dict`, for data that may be damaged or come from a later release."""
        try:
            return from_plain(cls, data)
        except TypeError as error:
            raise InputError(f"the saved report is damaged: {error}. Convert the model again.") from error

    def save(self, path: PathLike) -> None:
        """Write `.json`, or `.html`: one page that needs no network."""
        from onnxtrt.report.page import page

        suffix = Path(path).suffix.lower()
        if suffix not in (".json", ".html"):
            raise InputError(f"cannot tell what kind of report {path} is. End its name in .json or .html.")
        text = json.dumps(self.to_dict(), indent=2, allow_nan=False) if suffix == ".json" else page(self)
        write_bytes(path, f"{text}\n".encode())

    def __str__(self) -> str:
        return summary(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from onnxtrt.report.page import frame

        return frame(self)


def merged_rewrites(entries: Iterable[RewriteInfo]) -> list[RewriteInfo]:
    """One entry for each pass."""
    merged: dict[str, RewriteInfo] = {}
    for entry in entries:
        if (first := merged.get(entry.name)) is not None:
            notes = list(dict.fromkeys(first.notes + entry.notes))
            count, nodes = first.count + entry.count, first.nodes or entry.nodes
            entry = dataclasses.replace(first, count=count, nodes=nodes, notes=notes)
        merged[entry.name] = entry
    return list(merged.values())
