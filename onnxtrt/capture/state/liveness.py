"""Telling from a graph whether a tensor's value after one call can affect the next."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node

from onnxtrt.capture.tracing.trace import Trace
from onnxtrt.runtime.calling.calls import written_arguments

_OVERWRITES = {"copy_", "fill_", "zero_"}
_METADATA = {"_assert_tensor_metadata", "sym_numel", "sym_size", "sym_stride"}
# Views that always share memory with their source, so that writing to one is sure to write to it.
_SURE_VIEWS = {"alias", "detach", "narrow", "permute", "select", "slice", "squeeze", "transpose", "unsqueeze", "view"}


def live_state(made: Trace) -> list[str]:
    """The state inputs that must be carried. The others can start every call from their present value."""
    graph = made.program.graph
    placeholders = [node for node in graph.nodes if node.name in made.program.graph_signature.user_inputs]
    inputs = dict(zip(made.input_names, placeholders, strict=True))
    outputs = dict(zip(made.output_names, graph.output_node().args[0], strict=True))
    return [name for name, output in made.next_state.items() if _is_live(inputs[name], outputs[output], outputs)]


def _is_live(placeholder: Node, next_value: Any, outputs: dict[str, Any]) -> bool:
    """A tensor is dead if every write fills a fixed region before any read, or if it is replaced and never read."""
    copy = next((user for user in placeholder.users if _name(user) == "clone"), placeholder)
    fixed, whole, views = {copy}, {copy}, {copy}
    is_read = False
    for node in placeholder.graph.nodes:
        used = views.intersection(node.all_input_nodes)
        if not used or _name(node) in _METADATA or node.op == "output":
            continue
        source = node.args[0] if node.args and isinstance(node.args[0], Node) else None
        if _name(node) in _OVERWRITES and used == {source} and source in fixed and not is_read:
            if source in whole:
                return False
            fixed.add(node)
            views.add(node)
        elif _may_write(node, views):
            return True
        elif used == {source} and (node.target is operator.getitem or getattr(node.target, "is_view", False)):
            views.add(node)
            if source in fixed and _name(node) in _SURE_VIEWS and node.all_input_nodes == [source]:
                fixed.add(node)
                if source in whole and node.meta["val"].numel() == copy.meta["val"].numel():
                    whole.add(node)
            elif _name(node) not in _SURE_VIEWS:
                is_read = True  # it may be a copy
        else:
            is_read = True
    if next_value is copy:
        return False
    return is_read or not views.isdisjoint(outputs.values())


def _may_write(node: Node, views: set[Node]) -> bool:
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return True
    targets: list[Node] = []
    torch.fx.node.map_arg(written_arguments(node.target, node.args, node.kwargs), targets.append)
    return not views.isdisjoint(targets)


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]
