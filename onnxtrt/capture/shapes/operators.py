"""A trace as a list of operators at given sizes, so that two traces can be compared."""

from __future__ import annotations

from typing import Any

import torch

from onnxtrt.capture.shapes.guards import Sizes
from onnxtrt.capture.tracing.trace import Trace
from onnxtrt.core.tolerances import is_close
from onnxtrt.fx.fakes import value_at

# Operators that only rearrange, and that tracing adds or leaves out by the strides and sizes at hand.
_INCIDENTAL = {"alias", "clone", "contiguous", "detach", "expand", "reshape", "slice", "squeeze", "to", "view"}


def operators_at(made: Trace, sizes: Sizes) -> list[Any]:
    """Each operator with its arguments at these sizes: numbers by their values, and tensors by where they come from."""
    program = made.program
    held = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    # At a size of 1 a flag may differ without effect, as `is_causal` does for one query.
    flags_count = all(size > 1 for size in sizes.values())
    values: dict[torch.fx.Node, Any] = {}
    found: list[Any] = []

    def plain(item: Any) -> Any:
        if isinstance(item, torch.fx.Node):
            return values[item]
        return repr(item) if flags_count or not isinstance(item, bool) else None

    for node in program.graph.nodes:
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
            values[node] = plain(value_at(value, sizes))
        elif node.op == "placeholder":
            constant = program.constants.get(held[node.name] or "")
            values[node] = _Constant(constant) if isinstance(constant, torch.Tensor) else held[node.name] or node.name
        elif node.op == "output":
            found.append(torch.fx.node.map_aggregate(node.args, plain))
        elif node.op != "call_function" or not isinstance(value, torch.Tensor | tuple | list):
            values[node] = None
        elif node.target.__name__.partition(".")[0] in _INCIDENTAL:
            values[node] = plain(node.args[0])
        else:
            values[node] = len(found)
            found.append((str(node.target), torch.fx.node.map_aggregate((node.args, node.kwargs), plain)))
    return found


class _Constant:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and is_close(self.tensor, other.tensor, 0)
