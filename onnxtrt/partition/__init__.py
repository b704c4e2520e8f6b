"""Graph to segments: as few and as large engines as the nodes that must stay outside allow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx

from onnxtrt.core.network import Network, all_nodes, call_key, is_call, reads
from onnxtrt.core.program import Call
from onnxtrt.core.segments import TENSORRT, TORCH, Segment
from onnxtrt.core.signature import ShapeRange
from onnxtrt.core.subgraph import extract, free_inputs
from onnxtrt.partition.schedule import Schedule
from onnxtrt.partition.tensor_info import TensorInfo
from onnxtrt.tensorrt_api import has_own_kind_of_nms

# As the reason why a node is outside TensorRT, this also keeps it out of PyTorch.
KERNEL_FAILED = "TensorRT does not take it, and validation failed with it in PyTorch"


def never_for_tensorrt(
    tensor_info: TensorInfo, calls: Mapping[str, Call], plugins: bool, flavour: str
) -> dict[str, str]:
    """The nodes that the builder must not even be asked about, with the reasons.

    Its parser ignores domains, and would build a foreign operator as the standard one of the same name. Classic
    TensorRT would build some forms of NonMaxSuppression with another meaning.
    """
    reasons = {}
    for node in tensor_info.network.nodes:
        foreign = [
            f"{inner.domain}.{inner.op_type}"
            for inner in all_nodes([node])
            if inner.domain and (not plugins or onnx.defs.has(inner.op_type))
        ]
        if is_call(node):
            reasons[node.name] = calls[call_key(node)].reason
        elif foreign:
            reasons[node.name] = f"{foreign[0]} is not a standard operator, and no rewrite knows it"
        elif not all(map(tensor_info.is_plain, (*reads(node), *node.output))):
            reasons[node.name] = "TensorRT has no sequences, optionals or strings"
        elif has_own_kind_of_nms(flavour) and any(n.op_type == "NonMaxSuppression" for n in all_nodes([node])):
            reasons[node.name] = "classic TensorRT documents another meaning for NonMaxSuppression"
    return reasons


class Partition:
    """One way to cut a network, with the nodes named in `outside` left out of TensorRT."""

    def __init__(self, tensor_info: TensorInfo, outside: Mapping[str, str]) -> None:
        self.tensor_info, self.network = tensor_info, tensor_info.network
        self.schedule = Schedule(self.network, outside, {name for name, why in outside.items() if why == KERNEL_FAILED})
        self.groups = self.schedule.groups

    @property
    def is_whole(self) -> bool:
        return [backend for backend, _ in self.groups] == [TENSORRT]

    def nodes_with_kernels(self) -> list[str]:
        """The names of the ONNX nodes that run in PyTorch."""
        nodes = (self.schedule.nodes[index] for backend, group in self.groups if backend == TORCH for index in group)
        return [node.name for node in nodes if not is_call(node)]

    def candidates(self, backend: str, indices: Sequence[int]) -> list[Segment]:
        """These nodes as a segment: for an engine, one for each profile worth trying, the best first."""
        schedule, tensor_info = self.schedule, self.tensor_info
        members = set(indices)
        nodes = [schedule.nodes[index] for index in schedule.with_floating(members)]
        everything = self.is_whole and len(members) == len(self.groups[0][1])
        inputs = self.network.input_names if everything else free_inputs(self.network, nodes)
        outputs = [
            tensor_info.declare(name) for name in (self.network.output_names if everything else self._outputs(members))
        ]

        def graph(ranges: Mapping[str, ShapeRange]) -> Network:
            return extract(self.network, nodes, [tensor_info.declare(n, ranges.get(n)) for n in inputs], outputs)

        if backend != TENSORRT:
            return [Segment(backend, graph({}))]
        if everything:
            outputs = list(self.network.model.graph.output)
        return [Segment(backend, graph(profile.shapes), [profile]) for profile in tensor_info.profiles(inputs)]

    def _outputs(self, members: set[int]) -> list[str]:
        """The tensors that these nodes make for other segments or for the caller."""
        schedule = self.schedule
        results = set(self.network.output_names)
        elsewhere = schedule.with_floating(i for _, group in self.groups for i in group if i not in members)
        wanted = {name for index in elsewhere for name in schedule.reads[index]}
        return [
            name
            for index in sorted(members)
            for name in schedule.nodes[index].output
            if name in results or (name in wanted and index not in schedule.floating)
        ]
