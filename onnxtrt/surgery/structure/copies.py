"""Writing out a body in place, as often as needed."""

from collections.abc import Sequence

from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Graph, Node, Tensor, reads, walk
from onnxtrt.ir.serde import graph_proto, read_fragment
from onnxtrt.ir.shapes import infer

MOST_COPIED_NODES = 50_000  # in one run of surgery, so that nested loops cannot multiply without end


class Template:
    """Makes copies of a node's body. It declines if `copies` of them would exceed the limit on nodes."""

    def __init__(self, node: Node, op: Emitter, copies: int) -> None:
        body: Graph = node.attrs["body"]
        size = copies * sum(1 for _ in walk(body))
        if op.context.copied + size > MOST_COPIED_NODES:
            raise Decline(f"{copies} copies of its body would pass the limit of {MOST_COPIED_NODES} nodes")
        op.context.copied += size
        self._op, self._prefix = op, node.name.split("~")[0]
        self._inputs = [tensor.name for tensor in body.inputs]
        self._captured = {tensor.name: tensor for tensor in reads(node)}
        self._proto = graph_proto(body)
        self._proto.ClearField("input")
        self._proto.ClearField("value_info")  # a symbol in it may stand for another size in each copy
        for output in self._proto.output:
            output.ClearField("type")

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        graph = self._op.context.graph
        given = self._captured | dict(zip(self._inputs, inputs, strict=True))
        copy = read_fragment(self._proto, given, graph, self._prefix)
        for node in copy.nodes:
            infer(node, graph)
        self._op.nodes += copy.nodes
        return copy.outputs


def stack(op: Emitter, items: Sequence[Tensor], axis: int = 0) -> Tensor:
    return op.Concat(*(op.Unsqueeze(item, [axis]) for item in items), axis=axis)
