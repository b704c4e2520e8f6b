"""The layers that the user holds in a precision, by the names of nodes or of modules."""

from __future__ import annotations

from collections.abc import Collection

from onnxtrt.core.network import Network, Origin, all_nodes, reads
from onnxtrt.core.subgraph import ancestors
from onnxtrt.core.wildcards import expanded
from onnxtrt.errors import InputError
from onnxtrt.pipeline.task import Task


def held_in_fp32(task: Task, network: Network) -> dict[str, str]:
    return held_in(task, network, "fp32")


def held_in(task: Task, network: Network, wanted: str) -> dict[str, str]:
    """The nodes of this form of the graph, with the reason. Those that a rewrite made count as those they replaced."""
    if not task.job.options.layer_precisions:
        return {}
    reason = f"it was asked for in {wanted}"
    if task.choice is None:
        asked = _named(task, wanted)
    else:  # the part is now the quantised graph, whose nodes were found before it was made
        asked = {name for name, why in task.choice.reasons.items() if why == reason}
    renamed = (node.name for node in all_nodes(network.nodes) if asked & {node.name, node.name.partition("~")[0]})
    return dict.fromkeys([*renamed, *_replacements(task.part.network, asked, network)], reason)


def _named(task: Task, wanted: str) -> set[str]:
    given = task.job.options.layer_precisions
    modules = {node.name: Origin.of(node).module for node in all_nodes(task.part.network.nodes)}
    names = {*modules, *modules.values()} - {""}
    chosen = expanded(given, names)
    if (unknown := chosen.keys() - names) and not task.part.name:
        raise InputError(
            f"a precision is given for the layer '{min(unknown)}', but no node or module has that name. "
            "Use the names in the ONNX file, with * for any text."
        )
    return {
        name
        for name, module in modules.items()
        if (given.get(name) or given.get(module) or chosen.get(name) or chosen.get(module)) == wanted
    }


def _replacements(original: Network, asked: Collection[str], rewritten: Network) -> list[str]:
    """A fused node has the name of only one of its sources. So it is found by the tensors that both graphs have."""
    before, after = ({name for node in each.nodes for name in node.output if name} for each in (original, rewritten))
    gone, ends = set[str](), set[str]()
    after |= {tensor.name for tensor in rewritten.model.graph.initializer}
    for node in original.nodes:
        if node.name in asked or not gone.isdisjoint(reads(node)):
            gone |= set(node.output) - after - {""}
            ends |= set(node.output) & after
    return [node.name for node in ancestors(rewritten, ends, stop=(before & after) - ends)]
