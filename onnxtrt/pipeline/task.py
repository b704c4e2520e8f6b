"""What stays the same through every attempt to convert one graph."""

from __future__ import annotations

import dataclasses
import functools

from onnxtrt.core.network import Feed, Network, cast_feed
from onnxtrt.core.program import Part
from onnxtrt.partition.tensor_info import Measured, TensorInfo
from onnxtrt.pipeline.job import Job
from onnxtrt.precision import RangeMeter
from onnxtrt.validate import Validator


@dataclasses.dataclass(frozen=True)
class Choice:
    """How a graph's layers were chosen for quantisation, by their names.

    `returned` went back to fp16 for accuracy, and `reasons` says why others were never tried. `refused` has a reason
    for each kind of layer that TensorRT does not build.
    """

    precision: str
    calibration_calls: int = 0
    sensitivities: dict[str, float] = dataclasses.field(default_factory=dict)
    returned: list[str] = dataclasses.field(default_factory=list)
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)
    refused: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """There is a `choice` if the part's graph is one that this conversion has quantised."""

    job: Job
    part: Part
    validator: Validator
    choice: Choice | None = None
    _meters: list[RangeMeter] = dataclasses.field(default_factory=list)

    def range_meter(self, network: Network) -> RangeMeter:
        """The same one for as long as the same graph is asked about, so that its runs are shared."""
        if not self._meters or self._meters[0].network is not network:
            self._meters[:] = [RangeMeter(network, self.part.calls)]
        return self._meters[0]

    def feeds_for(self, network: Network) -> list[Feed]:
        """The trials' inputs, in the types that this form of the graph takes."""
        return [cast_feed(network, feed) for feed in self.validator.feeds]

    def tensor_info(self, network: Network) -> TensorInfo:
        return TensorInfo(network, self.part.signature, self.validator.feeds, self.part.calls, self._measured_shapes)

    @functools.cached_property
    def _measured_shapes(self) -> Measured:
        return {name: {} for node in self.part.network.nodes for name in node.output}
