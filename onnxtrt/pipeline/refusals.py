"""Asking the builder which nodes it refuses, in few builds."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence

import onnx

from onnxtrt.build import Builder, Refusal
from onnxtrt.core.network import all_nodes
from onnxtrt.core.segments import TENSORRT, Segment
from onnxtrt.partition import Partition
from onnxtrt.tensorrt_api import names_in

_GUESSES = 2  # nodes named in an error message that are tried alone before bisecting
_FORM_ELEMENTS = 16  # constants up to this size are settings of a node, such as axes


def attempt(builder: Builder, partition: Partition, indices: Sequence[int], build: bool) -> Segment | Refusal:
    """Parse or build these nodes as one engine."""
    refusal = None
    for segment in partition.candidates(TENSORRT, indices):
        result = (builder.build if build else builder.parse)(segment.network, *segment.profiles)
        if not isinstance(result, Refusal):
            return dataclasses.replace(segment, plan=result)
        refusal = result
    assert refusal is not None
    return refusal


def culprits(
    builder: Builder, partition: Partition, indices: Sequence[int], refusal: Refusal, build: bool
) -> dict[str, str]:
    """The nodes behind a refusal, by name, with reasons. Never empty.

    The parser stops at the first node that it cannot import, and a failed build names none. So the first is found,
    by bisection if need be, and then each other form of the same operator is tried alone.
    """
    nodes = partition.schedule.nodes
    found = (
        _named(partition, indices, refusal)
        or _mentioned(builder, partition, indices, refusal, build)
        or _bisect(builder, partition, indices, refusal, build)
    )
    operators = {node.op_type for node in nodes if node.name in found}
    verdicts: dict[Hashable, Segment | Refusal] = {}
    forms = Forms(partition)
    for index in indices:
        if (node := nodes[index]).op_type in operators and node.name not in found:
            if (form := forms.of(node)) not in verdicts:
                verdicts[form] = attempt(builder, partition, [index], build and not refusal.nodes)
            if isinstance(verdict := verdicts[form], Refusal) and bool(verdict.nodes) == bool(refusal.nodes):
                found[node.name] = next(iter(verdict.nodes.values()), verdict.message)
    return found


def _named(partition: Partition, indices: Sequence[int], refusal: Refusal) -> dict[str, str]:
    """A node inside a body is named together with the If or Loop around it."""
    found = {}
    for index in partition.schedule.with_floating(indices):
        node = partition.schedule.nodes[index]
        for inner in all_nodes([node]):
            if inner.name in refusal.nodes:
                found[inner.name] = found[node.name] = refusal.nodes[inner.name]
    return found


def _mentioned(
    builder: Builder, partition: Partition, indices: Sequence[int], refusal: Refusal, build: bool
) -> dict[str, str]:
    """A node that the message speaks of, if it is refused alone too."""
    words = names_in(refusal.message)
    mentioned = [index for index in indices if partition.schedule.nodes[index].name in words]
    for index in mentioned[:_GUESSES] if len(indices) > 1 else ():
        if isinstance(result := attempt(builder, partition, [index], build), Refusal):
            return {partition.schedule.nodes[index].name: result.message}
    return {}


def _bisect(
    builder: Builder, partition: Partition, indices: Sequence[int], refusal: Refusal, build: bool
) -> dict[str, str]:
    """The last node of the shortest prefix that is refused."""
    good, bad = 0, len(indices)
    while bad - good > 1:
        middle = (good + bad) // 2
        if isinstance(result := attempt(builder, partition, indices[:middle], build), Refusal):
            bad, refusal = middle, result
        else:
            good = middle
    return {partition.schedule.nodes[indices[bad - 1]].name: refusal.message}


class Forms:
    """Nodes of one form differ only in the values of their weights and data, so the builder treats them alike."""

    def __init__(self, partition: Partition) -> None:
        self._tensor_info = partition.tensor_info
        self._shapes = partition.tensor_info.usual_shapes(measure=False)
        self._constants = {tensor.name: tensor for tensor in partition.network.model.graph.initializer}

    def of(self, node: onnx.NodeProto) -> Hashable:
        attributes = tuple(attribute.SerializeToString() for attribute in node.attribute)
        return node.op_type, attributes, tuple(map(self._operand, node.input)), tuple(map(bool, node.output))

    def _operand(self, name: str) -> Hashable:
        if (tensor := self._constants.get(name)) is None:
            return self._tensor_info.element_type(name), self._shapes.get(name, name)
        small = len(tensor.raw_data) <= 8 * _FORM_ELEMENTS and tensor.data_type != onnx.TensorProto.FLOAT
        return "constant", tensor.data_type, tuple(tensor.dims), tensor.raw_data if small else None
