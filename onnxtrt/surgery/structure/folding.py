"""Constant folding."""

from onnxtrt.ir.analysis import analyse
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Constant, Node, graphs
from onnxtrt.ir.passes import Context, Kind, graph_pass, rewire


@graph_pass(kind=Kind.ALWAYS, accuracy="rounding")
def fold_constants(context: Context) -> int:
    """Infers every shape afresh, and replaces what does not depend on the data by its value.

    Random operators, foreign nodes, quantisation of weights and results that grow past a limit are left.
    """
    values = analyse(context.graph).values
    count = 0
    for body in graphs(context.graph):
        pinned = {tensor.name for tensor in body.outputs}
        nodes = []
        for node in body.nodes:
            outputs = [tensor for tensor in node.outputs if tensor.name]
            if not outputs or not all(tensor.name in values for tensor in outputs) or _is_folded(node, pinned):
                nodes.append(node)
                continue
            context.changed(node)
            count += 1
            node.detach()
            for tensor in outputs:
                name = context.graph.names.fresh(tensor.name) if tensor.name in pinned else tensor.name
                rewire(tensor, value := Constant(name, values[tensor.name]))
                if tensor.name in pinned:
                    op = Emitter(context, node)
                    op.assign(tensor, op.Identity(value))
                    nodes += op.nodes
        body.nodes = nodes
    return count


def _is_folded(node: Node, pinned: set[str]) -> bool:
    """An output must come from a node, so a constant one stays behind an Identity."""
    return node.op == "Identity" and isinstance(node.inputs[0], Constant) and node.outputs[0].name in pinned
