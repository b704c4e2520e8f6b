"""Asking the builder which nodes it refuses, in few builds."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Hashable, Sequence

import onnx

from onnxtrt.build import Builder, Refusal
from onnxtrt.core.deadline import Deadline
from onnxtrt.core.flops import MATRIX_OPERATORS
from onnxtrt.core.network import all_nodes, raw_bytes
from onnxtrt.core.segments import TENSORRT, Segment
from onnxtrt.core.subgraph import ancestors
from onnxtrt.partition import Partition
from onnxtrt.pipeline.job import Job
from onnxtrt.tensorrt_api import names_in

_BUILDS, _SECONDS = 400, 240
_GUESSES = 2  # nodes named in an error message that are tried alone before bisecting
_LONG = 64  # nodes; a longer run of them costs enough to build that it pays to drop its beginning
_RARE = 16  # nodes of one operator in an engine
_FORM_ELEMENTS = 16  # constants up to this size are settings of a node, such as axes


def attempt(builder: Builder, partition: Partition, indices: Sequence[int], build: bool) -> Segment | Refusal:
    """Parse or build these nodes as one engine, with the widest profile that TensorRT takes."""
    return _first_accepted(builder, partition.candidates(TENSORRT, indices), build)


def _first_accepted(builder: Builder, candidates: Sequence[Segment], build: bool) -> Segment | Refusal:
    def ask(segment: Segment) -> Segment | Refusal:
        result = (builder.build if build else builder.parse)(segment.network, *segment.profiles)
        return result if isinstance(result, Refusal) else dataclasses.replace(segment, plan=result)

    widest, *others = candidates
    if not isinstance(result := ask(widest), Refusal) or not others:
        return result
    if isinstance(narrowest := ask(others.pop()), Refusal):  # its shapes have run, so they are not the cause
        return narrowest
    return next((result for result in map(ask, others) if not isinstance(result, Refusal)), narrowest)


class RefusalSearch:
    """Finds the nodes behind each refusal of one graph, all within one budget of builds and of time.

    Once that is spent, every node that has not been cleared counts as refused, so the conversion still ends.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self._accepted: list[Segment] = []
        self._blamed: list[tuple[str, Refusal]] = []

    def attempt(self, partition: Partition, indices: Sequence[int], build: bool) -> Segment | Refusal:
        """As the function `attempt`. An engine that was accepted beside a refused one is not built again."""
        candidates = partition.candidates(TENSORRT, indices)
        for known, candidate in itertools.product(self._accepted, candidates):
            if _is_same_engine(known, candidate):
                return dataclasses.replace(candidate, plan=known.plan)
        if not isinstance(result := _first_accepted(self.job.builder, candidates, build), Refusal):
            self._accepted.append(result)
        return result

    @functools.cached_property
    def _budget(self) -> tuple[int, Deadline]:
        """Counted from the first refusal."""
        return self.job.builder.builds + _BUILDS, self.job.deadline(_SECONDS)

    @property
    def is_over(self) -> bool:
        last_build, deadline = self._budget
        return self.job.builder.builds >= last_build or deadline.has_passed

    def culprits(self, partition: Partition, indices: Sequence[int], refusal: Refusal, build: bool) -> dict[str, str]:
        """The nodes behind a refusal, by name, with reasons. Never empty.

        The parser stops at the first node that it cannot import, and a failed build names none. So the first is found,
        by bisection if need be, and then each other form of the same operator is tried alone.
        """
        group = _RefusedGroup(self, partition, indices, refusal, build)
        if self.is_over:
            return group.bisect() | _named(partition, indices, refusal)
        found = _named(partition, indices, refusal) or group.mentioned() or group.bisect()
        found = group.others_like(found) | found
        return found if refusal.nodes else self._repeats(partition, indices, found) | found

    def _repeats(self, partition: Partition, indices: Sequence[int], found: dict[str, str]) -> dict[str, str]:
        """An operator that brings the same refusal for the second time is given up, if it is rare and light."""
        nodes = [partition.schedule.nodes[index] for index in indices]
        blamed = [(node.op_type, Refusal(found[node.name])) for node in nodes if node.name in found]
        again = {
            operator: refusal.message
            for (operator, refusal), (earlier, message) in itertools.product(blamed, self._blamed)
            if operator == earlier and operator not in MATRIX_OPERATORS and _is_alike(refusal, message)
        }
        self._blamed += blamed
        counts = collections.Counter(node.op_type for node in nodes)
        return {n.name: again[n.op_type] for n in nodes if n.op_type in again and counts[n.op_type] <= _RARE}


class _RefusedGroup:
    """The nodes of one engine, by their `indices`, and what the builder said of them."""

    def __init__(
        self, search: RefusalSearch, partition: Partition, indices: Sequence[int], refusal: Refusal, build: bool
    ) -> None:
        self._search, self._partition, self._indices, self._refusal = search, partition, indices, refusal
        self._nodes, self._build = partition.schedule.nodes, build and not refusal.nodes
        self._needs_optimiser: bool | None = None

    def mentioned(self) -> dict[str, str]:
        """A node that the message speaks of, if it is refused alone too; or else the source of its sizes."""
        words = names_in(self._refusal.message) - {""}
        mentioned = [i for i in self._indices if not words.isdisjoint((self._nodes[i].name, *self._nodes[i].output))]
        if len(self._indices) == 1:
            return {}
        for index in mentioned[:_GUESSES]:
            if refusal := self._ask([index]):
                return {self._nodes[index].name: refusal.message}
        return self._sources_of_sizes(mentioned[0], self._refusal) if mentioned else {}

    def bisect(self) -> dict[str, str]:
        """The last node of the shortest run that is refused. `indices[start:bad]` is, and `[start:good]` is not."""
        indices, refusal = self._indices, self._refusal
        start, good, bad = 0, 0, len(indices)
        while bad - good > 1 and not self._search.is_over:
            middle = (good + bad) // 2
            if result := self._ask(indices[start:middle]):
                bad, refusal = middle, result
            elif middle - start > _LONG and _is_alike(self._ask(indices[middle:bad]), refusal):
                start = good = middle
            elif (start, bad) == (0, len(indices)) and self._turns_out_to_need_optimiser():
                good = 0
            else:
                good = middle
        if bad - good > 1:
            self._search.job.note(
                "The search for the nodes that TensorRT refuses ran out of builds or time. "
                "All that it had not cleared count as refused."
            )
            reason = f"it is among {bad - good} nodes of which TensorRT refuses some: {refusal.message}"
            return {self._nodes[index].name: reason for index in indices[good:bad]}
        last = indices[bad - 1]
        return self._sources_of_sizes(last, refusal) or {self._nodes[last].name: refusal.message}

    def others_like(self, found: dict[str, str]) -> dict[str, str]:
        """The other nodes of these nodes' operators that are refused alone."""
        operators = {node.op_type for node in self._nodes if node.name in found}
        verdicts: dict[Hashable, Refusal | None] = {}
        forms, others = Forms(self._partition), {}
        for index in self._indices:
            if (node := self._nodes[index]).op_type in operators and node.name not in found:
                if (form := forms.of(node)) not in verdicts:
                    verdicts[form] = None if self._search.is_over else self._ask([index])
                if (verdict := verdicts[form]) and bool(verdict.nodes) == bool(self._refusal.nodes):
                    others[node.name] = next(iter(verdict.nodes.values()), verdict.message)
        return others

    def _sources_of_sizes(self, index: int, refusal: Refusal) -> dict[str, str]:
        """The nodes of this engine that size this node's inputs by the data, if it is accepted without them.

        TensorRT takes such a size in few operators, but in all of them once it is the size of an engine's input.
        """
        info, node = self._partition.tensor_info, self._nodes[index]
        names = {each.name for each in ancestors(self._partition.network, node.output)} & info.sizing_by_data
        sources = [each for each in self._indices if each != index and self._nodes[each].name in names]
        if not sources or self._ask([each for each in self._indices if sources[-1] < each <= index]):
            return {}
        reason = f"the data sets the size of its result, which TensorRT refuses further on: {refusal.message}"
        return {self._nodes[each].name: reason for each in sources}

    def _ask(self, indices: Sequence[int]) -> Refusal | None:
        """With the narrowest profile, and at the lowest optimisation level if that shows the refusal."""
        job, segment = self._search.job, self._partition.candidates(TENSORRT, indices)[-1]
        network, profiles = segment.network, segment.profiles
        with job.step(f"looking for what TensorRT refuses, in {len(indices)} of {len(self._indices)} nodes"):
            if not self._build:
                return job.builder.parse(network, *profiles)
            if not self._needs_optimiser:
                quick = job.builder.supports(network, *profiles)
                if quick is None or _is_alike(quick, self._refusal):
                    return quick
            result = job.builder.build(network, *profiles)  # it has kernels that a quick build lacks
            return result if isinstance(result, Refusal) else None

    def _turns_out_to_need_optimiser(self) -> bool:
        """True once, if the whole group is refused only in a full build. All later questions are such builds."""
        if self._needs_optimiser is not None or not self._build:
            return False
        self._needs_optimiser = self._ask(self._indices) is None
        return self._needs_optimiser


def _is_same_engine(one: Segment, other: Segment) -> bool:
    ours, theirs = one.network, other.network
    if list(one.profiles) != list(other.profiles) or ours.model != theirs.model:
        return False
    pairs = ((array, theirs.weights[name]) for name, array in ours.weights.items())
    return all(a is b or raw_bytes(a) == raw_bytes(b) for a, b in pairs)


def _is_alike(one: Refusal | None, other: Refusal) -> bool:
    """TensorRT numbers its layers and temporary tensors differently in each network."""
    return one is not None and re.sub(r"\d+", "", one.message) == re.sub(r"\d+", "", other.message)


def _named(partition: Partition, indices: Sequence[int], refusal: Refusal) -> dict[str, str]:
    """A node inside a body is named together with the If or Loop around it."""
    found = {}
    for index in partition.schedule.with_floating(indices):
        node = partition.schedule.nodes[index]
        for inner in all_nodes([node]):
            if inner.name in refusal.nodes:
                found[inner.name] = found[node.name] = refusal.nodes[inner.name]
    return found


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
