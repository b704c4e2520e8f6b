"""The layers that the user holds in fp32, by the names of nodes or of modules."""

from __future__ import annotations

from onnxtrt.core.network import Network, Origin, all_nodes
from onnxtrt.core.wildcards import expanded
from onnxtrt.errors import InputError
from onnxtrt.pipeline.task import Task


def held_in_fp32(task: Task, network: Network) -> dict[str, str]:
    return held_in(task, network, "fp32")


def held_in(task: Task, network: Network, wanted: str) -> dict[str, str]:
    """The nodes of this form of the graph, with the reason. One that a rewrite made counts as the one it replaced."""
    if not (given := task.job.options.layer_precisions):
        return {}
    modules = {node.name: Origin.of(node).module for node in all_nodes(task.part.network.nodes)}
    names = {*modules, *modules.values()} - {""}
    chosen = expanded(given, names)
    if (unknown := chosen.keys() - names) and not task.part.name and task.choice is None:
        raise InputError(
            f"a precision is given for the layer '{min(unknown)}', but no node or module has that name. "
            "Use the names in the ONNX file, with * for any text."
        )
    exact = {name: precision for name, precision in given.items() if name in names}
    held = {}
    for node in all_nodes(network.nodes):
        own, module = node.name.partition("~")[0], Origin.of(node).module
        choices = exact.get(own), exact.get(module), chosen.get(own), chosen.get(module)
        if next(filter(None, choices), None) == wanted:
            held[node.name] = f"it was asked for in {wanted}"
    return held
