"""Which nodes run together, and in which order."""

from __future__ import annotations

import collections
from collections.abc import Container, Iterable

from onnxtrt.core.flops import MATRIX_OPERATORS
from onnxtrt.core.network import Network, is_call, is_random, reads
from onnxtrt.core.segments import ONNXRUNTIME, TENSORRT, TORCH

_NOT_WORTH_AN_ENGINE = 3  # this many light nodes between two segments in ONNX Runtime run there too

Group = tuple[str, list[int]]


class Schedule:
    """Groups of node indices, each with its backend.

    A node that depends only on constants and on shapes is `floating`: it is in no group, and each segment that needs
    it gets a copy. So sizes never cross between segments as values, and weights stay beside their operators.
    """

    def __init__(self, network: Network, outside: Container[str]) -> None:
        self.nodes = list(network.nodes)
        self.reads = [reads(node) for node in self.nodes]
        self.producer = {name: index for index, node in enumerate(self.nodes) for name in node.output if name}
        self._outside = outside
        self.floating: set[int] = set()
        fixed = {tensor.name for tensor in network.model.graph.initializer}
        for index, node in enumerate(self.nodes):
            independent = node.op_type in ("Shape", "Size") or fixed.issuperset(self.reads[index])
            if independent and node.name not in outside and not is_random(node):
                self.floating.add(index)
                fixed.update(node.output)
        self._results = {self.producer[name] for name in network.output_names if name in self.producer}
        self.groups = self._merge(self._greedy())

    def with_floating(self, indices: Iterable[int]) -> list[int]:
        """These nodes and the floating ones that they need, in order."""
        found = set(indices)
        waiting = list(found)
        while waiting:
            for name in self.reads[waiting.pop()]:
                if (source := self.producer.get(name)) in self.floating and source not in found:
                    found.add(source)
                    waiting.append(source)
        return sorted(found)

    def _backend(self, index: int) -> str:
        node = self.nodes[index]
        if index in self.floating and index not in self._results:
            return ""
        return TORCH if is_call(node) else ONNXRUNTIME if node.name in self._outside else TENSORRT

    def _greedy(self) -> list[Group]:
        """An engine starts only when nothing else can run, and takes all that it can: that makes the fewest."""
        users = collections.defaultdict(list)
        waiting = []
        for index, names in enumerate(self.reads):
            sources = {self.producer[name] for name in names if name in self.producer}
            waiting.append(len(sources))
            for source in sources:
                users[source].append(index)
        ready: dict[str, collections.deque[int]] = {k: collections.deque() for k in ("", ONNXRUNTIME, TORCH, TENSORRT)}
        for index, count in enumerate(waiting):
            if not count:
                ready[self._backend(index)].append(index)
        groups: list[Group] = []
        current = ""
        while any(ready.values()):
            backend = next(name for name in ("", current, *ready) if ready[name])
            index = ready[backend].popleft()
            if backend:
                if backend != current or backend == TORCH:
                    groups.append((backend, []))
                groups[-1][1].append(index)
                current = backend
            for user in users[index]:
                waiting[user] -= 1
                if not waiting[user]:
                    ready[self._backend(user)].append(user)
        return groups

    def _merge(self, groups: list[Group]) -> list[Group]:
        merged: list[Group] = []
        for backend, indices in groups:
            if backend == ONNXRUNTIME and [name for name, _ in merged[-2:]] == [ONNXRUNTIME, TENSORRT]:
                between = merged[-1][1]
                if len(between) <= _NOT_WORTH_AN_ENGINE and all(
                    self.nodes[index].op_type not in MATRIX_OPERATORS for index in between
                ):
                    merged.pop()
                    merged[-1][1].extend(between + indices)
                    continue
            merged.append((backend, indices))
        return [(backend, sorted(indices)) for backend, indices in merged]
