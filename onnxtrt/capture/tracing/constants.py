"""Letting Python read, during a trace, a tensor that follows from the weights alone, such as a flag in a buffer."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from onnxtrt.fx.dispatch import without_modes
from onnxtrt.fx.fakes import is_fake
from onnxtrt.fx.memory import storage_address
from onnxtrt.fx.tracer import current_tracer, node_of
from onnxtrt.runtime.calling.calls import written_arguments

_READS = {
    getattr(torch.Tensor, name)
    for name in ("__bool__", "__float__", "__format__", "__index__", "__int__", "item", "tolist")
}


class ReadsConstants(TorchFunctionMode):
    """`weights` pairs the tracer's stand-in for each of the model's tensors with the real one."""

    def __init__(self, weights: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        super().__init__()
        self._weights, self.has_read = list(weights), False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_read = not torch.compiler.is_dynamo_compiling() and func in _READS
        if is_read and func is torch.Tensor.__format__ and not is_fake(args[0]):  # a plain attribute
            with without_modes():
                return func(*args)
        if is_read and (tracer := current_tracer()) and (real := self._value(args[0], tracer)) is not None:
            with without_modes():
                return func(real, *args[1:])
        return func(*args, **(kwargs or {}))

    def _value(self, tensor: torch.Tensor, tracer: Any) -> torch.Tensor | None:
        values: dict[Any, Any] = {node_of(fake, tracer): real for fake, real in self._weights}
        last = node_of(tensor, tracer)
        needed = _ancestors(last, values) if last else None
        if needed is None or _is_written(needed, tracer.graph):
            return None
        self.has_read |= not needed.isdisjoint(values)
        with without_modes():
            for node in sorted(needed - values.keys()):
                if node.op == "get_attr":
                    values[node] = operator.attrgetter(str(node.target))(tracer.root)
                else:
                    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                    values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return None if is_fake(values[last]) else values[last]


def _ancestors(last: Node, weights: Any) -> set[Node] | None:
    """None if an input, a state, a dynamic size or a random operator is among them."""
    found, waiting = {last}, [last]
    while waiting:
        node = waiting.pop()
        if node not in weights and node.op != "get_attr" and not _is_repeatable(node.target):
            return None
        waiting += [item for item in node.all_input_nodes if item not in found]
        found.update(node.all_input_nodes)
    return found


def _is_repeatable(target: Any) -> bool:
    if not isinstance(target, torch._ops.OpOverload):
        return target is operator.getitem
    is_random = torch.Tag.nondeterministic_seeded in target.tags
    return target.namespace == "aten" and not is_random and "empty" not in target.name()


def _is_written(nodes: Iterable[Node], graph: torch.fx.Graph) -> bool:
    """A write through a view does not show among a node's ancestors."""
    written = (written_arguments(node.target, node.args, node.kwargs) for node in graph.nodes)
    return not _memory(nodes).isdisjoint(_memory(item for item in tree_leaves(list(written)) if isinstance(item, Node)))


def _memory(nodes: Iterable[Node]) -> set[int]:
    fakes = tree_leaves([node.meta.get("val") for node in nodes])
    return {storage_address(fake) for fake in fakes if torch.is_tensor(fake) and fake.layout is torch.strided}
