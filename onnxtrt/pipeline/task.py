"""What stays the same through every attempt to convert one graph."""

from __future__ import annotations

import dataclasses

from onnxtrt.core.network import Feed, Network, cast_feed
from onnxtrt.core.program import Part
from onnxtrt.partition.tensor_info import TensorInfo
from onnxtrt.pipeline.job import Job
from onnxtrt.validate import Validator


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    job: Job
    part: Part
    validator: Validator

    def feeds_for(self, network: Network) -> list[Feed]:
        """The trials' inputs, in the types that this form of the graph takes."""
        return [cast_feed(network, feed) for feed in self.validator.feeds]

    def tensor_info(self, network: Network) -> TensorInfo:
        return TensorInfo(network, self.part.signature, self.validator.feeds, self.part.calls)
