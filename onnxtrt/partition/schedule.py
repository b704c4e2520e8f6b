"""Which nodes run together, and in which order."""

from __future__ import annotations

import collections
from collections.abc import Container, Iterable, Mapping, Sequence

from onnxtrt.core.flops import MATRIX_OPERATORS
from onnxtrt.core.network import Network, declared_types, is_call, is_random, reads
from onnxtrt.core.segments import ONNXRUNTIME, TENSORRT, TORCH
from onnxtrt.kernels import kernel_for
from onnxtrt.kernels.registry import OWN_DOMAIN, VIEWS

# This many light nodes between two segments of one backend run there too. Launching an engine on new shapes takes the
# host as long as a dozen of PyTorch's operators, and each CUDA graph needs another execution context for it.
_NOT_WORTH_AN_ENGINE = {ONNXRUNTIME: 3, TORCH: 12}
_CALL = "call"  # a call of one of PyTorch's own operators, which is a segment by itself

Group = tuple[str, list[int]]


class Schedule:
    """Groups of node indices, each with its backend.

    A node that depends only on constants and on shapes is `floating`: it is in no group, and each segment that needs
    it gets a copy. So sizes never cross between segments as values, and weights stay beside their operators. An Expand
    that is read outside TensorRT floats too, since PyTorch broadcasts without a copy.

    The nodes named in `outside` run in PyTorch if they have a kernel, unless they are among `in_onnx_runtime`.
    """

    def __init__(self, network: Network, outside: Container[str], in_onnx_runtime: Container[str] = ()) -> None:
        self.nodes = list(network.nodes)
        self.reads = [reads(node) for node in self.nodes]
        self.producer = {name: index for index, node in enumerate(self.nodes) for name in node.output if name}
        self._outside, self._in_onnx_runtime = outside, in_onnx_runtime
        self._types, self._opset = declared_types(network.model.graph), network.opset
        self._is_raced = any(node.domain == OWN_DOMAIN for node in self.nodes)
        read_outside = {name for node in self.nodes if node.name in outside for name in node.input}
        read_outside -= {name for node in self.nodes if is_call(node) for name in node.input}
        self.floating: set[int] = set()
        fixed = {tensor.name for tensor in network.model.graph.initializer}
        for index, node in enumerate(self.nodes):
            independent = node.op_type in ("Shape", "Size") or fixed.issuperset(self.reads[index])
            if node.name in outside or is_random(node):
                continue
            if independent:
                self.floating.add(index)
                fixed.update(node.output)
            elif node.op_type == "Expand" and node.input[1] in fixed and node.output[0] in read_outside:
                self.floating.add(index)
        self._results = {self.producer[name] for name in network.output_names if name in self.producer}
        self.groups = [(TORCH if kind == _CALL else kind, indices) for kind, indices in self._merge(self._greedy())]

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

    def join(self, followers: Mapping[str, str]) -> None:
        """Move each node, by its name, into the group of another, which must be its only reader or its source."""
        index_of = {node.name: index for index, node in enumerate(self.nodes)}
        place = {index: number for number, (_, indices) in enumerate(self.groups) for index in indices}
        place |= {index_of[name]: place[index_of[leader]] for name, leader in followers.items()}
        members = ([index for index in sorted(place) if place[index] == number] for number in range(len(self.groups)))
        self.groups[:] = [(group[0], indices) for group, indices in zip(self.groups, members, strict=True) if indices]

    def _backend(self, index: int) -> str:
        node = self.nodes[index]
        if index in self.floating and index not in self._results:
            return ""
        if is_call(node):
            return _CALL
        return TENSORRT if node.name not in self._outside else TORCH if self._has_kernels([index]) else ONNXRUNTIME

    def _has_kernels(self, indices: Iterable[int]) -> bool:
        """Whether PyTorch can run these nodes and the floating ones that they need."""
        for node in (self.nodes[index] for index in self.with_floating(indices)):
            kernel = None if node.name in self._in_onnx_runtime else kernel_for(node, self._opset)
            if kernel is None or not kernel.takes([self._types.get(name, 0) for name in node.input if name]):
                return False
        return True

    def _greedy(self) -> list[Group]:
        """An engine starts only when nothing else can run, and takes all that it can: that makes the fewest."""
        users = collections.defaultdict(list)
        waiting = []
        for index, names in enumerate(self.reads):
            sources = {self.producer[name] for name in names if name in self.producer}
            waiting.append(len(sources))
            for source in sources:
                users[source].append(index)
        ready = {kind: collections.deque[int]() for kind in ("", ONNXRUNTIME, TORCH, _CALL, TENSORRT)}
        for index, count in enumerate(waiting):
            if not count:
                ready[self._backend(index)].append(index)
        groups: list[Group] = []
        current = ""
        while any(ready.values()):
            backend = next(name for name in ("", current, *ready) if ready[name])
            index = ready[backend].popleft()
            if backend:
                if backend != current or backend == _CALL:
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
            if backend in _NOT_WORTH_AN_ENGINE and [name for name, _ in merged[-2:]] == [backend, TENSORRT]:
                between = merged[-1][1]
                if self._is_not_worth_an_engine(between, backend):
                    merged.pop()
                    merged[-1][1].extend(between + indices)
                    continue
            merged.append((backend, indices))
        return [(backend, sorted(indices)) for backend, indices in merged]

    def _is_not_worth_an_engine(self, indices: Sequence[int], backend: str) -> bool:
        operators = {self.nodes[index].op_type for index in indices}
        if self._is_raced:  # one CUDA graph of fixed shapes launches it all, so only the kernels' own time counts
            return operators.issubset(VIEWS)
        is_light = len(indices) <= _NOT_WORTH_AN_ENGINE[backend] and operators.isdisjoint(MATRIX_OPERATORS)
        return is_light and (backend != TORCH or self._has_kernels(indices))
