"""Removing a program's in-place writes, which ONNX cannot express."""

from __future__ import annotations

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import Node

from onnxtrt.errors import ConversionError
from onnxtrt.fx.dispatch import is_composite
from onnxtrt.fx.origin import origin_of

# Composite operators can return their argument without saying so in their schema. These never do.
_FRESH = {
    f"aten::{name}"
    for name in (
        *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "_convolution"),
        *("batch_norm", "group_norm", "instance_norm", "layer_norm", "linear", "matmul", "max_pool2d"),
    )
}


def functional(program: ExportedProgram) -> ExportedProgram:
    """Tracing again is slow, so it is left out when each write is to a tensor that nothing else can see."""
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    writer = next((node for graph in graphs for node in graph.nodes if _needs_tracing(node)), None)
    if writer is None:
        return program
    try:
        return program.run_decompositions({})
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConversionError(
            f"the model's writes in place cannot be expressed in ONNX ({cause}): "
            f"compute new tensors instead, starting at {origin_of(writer).source or writer.target}"
        ) from error


def mutates(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def out_of_place(operator: OpOverload) -> OpOverload | None:
    """`relu` for `relu_`."""
    name = operator._schema.name.partition("::")[2]
    reshapes = torch.Tag.inplace_view in operator.tags and name != "detach_"
    if operator.namespace != "aten" or not name.endswith("_") or reshapes:
        return None
    pure = getattr(getattr(torch.ops.aten, name[:-1], None), operator._overloadname, None)
    return pure if isinstance(pure, OpOverload) and _arguments(pure) == _arguments(operator) else None


def _arguments(operator: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in operator._schema.arguments[1:]]


def _needs_tracing(node: Node) -> bool:
    if node.target is torch.ops.higher_order.wrap_with_autocast:
        return bool(node.args[2])
    if not mutates(node):
        return False
    assert isinstance(node.target, OpOverload)
    written = node.args[0] if node.args else None
    if out_of_place(node.target) is None or not isinstance(written, Node):
        return True
    return not (
        (_is_fresh(written) or mutates(written))
        and all(user is node or (user < node and _is_fresh(user)) for user in written.users)
    )


def _is_fresh(node: Node) -> bool:
    operator = node.target
    if not isinstance(operator, OpOverload) or any(result.alias_info for result in operator._schema.returns):
        return False
    name = operator._schema.name
    return name in _FRESH or (operator.namespace == "aten" and "unsafe" not in name and not is_composite(operator))
