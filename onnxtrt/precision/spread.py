"""Which nodes follow their neighbours into fp32, because that saves casts or keeps a fusion whole."""

from collections.abc import Container

import numpy as np

from onnxtrt.ir.graph import Graph, Node, Tensor, producer, walk
from onnxtrt.precision import kinds
from onnxtrt.precision.kinds import FLOAT, closure, consumers, is_free, producers, variables

_CHEAP = kinds.POINTWISE | kinds.ACTIVATIONS


def wide_nodes(graph: Graph, kept: Container[str], dtype: np.dtype) -> set[Node]:
    """The free nodes that compute in fp32: those kept, those that cannot take `dtype`, and their followers."""
    free = [node for node in walk(graph) if is_free(node)]
    wide = [node for node in walk(graph) if not is_free(node) and _is_wide_quantiser(node)]
    wide += [node for node in free if node.name in kept or not kinds.takes(node, dtype, graph.opset)]
    spread = _Spread(graph, set(filter(is_free, closure(wide, _fused_by_quantisation, lambda node: True))))
    for node in free:
        if spread.ends_a_product(node):
            spread.wide.add(node)
    spread.fill_islands(free)
    spread.carry(free)
    return spread.wide


def _only_decides(node: Node) -> bool:
    return not kinds.floats(node.outputs) and node.op not in kinds.QUANTISING


def _is_wide_quantiser(node: Node) -> bool:
    return node.operator in kinds.QUANTISING and node.inputs[1].dtype == FLOAT


def _fused_by_quantisation(node: Node) -> list[Node]:
    """A Q, its DQ and the product behind them need one type: a cast would keep TensorRT from its 8-bit kernels."""
    if node.operator == "QuantizeLinear":
        return list(node.outputs[0].outputs)
    if node.operator == "DequantizeLinear":
        moves = closure([node], consumers, lambda user: user.operator in kinds.RESHAPING)
        layers = [user for move in moves for user in consumers(move) if dequantisers(user)]
        return [*layers, *filter(None, [producer(node.inputs[0], "QuantizeLinear")])]
    return dequantisers(node)


def dequantisers(node: Node) -> list[Node]:
    """The DQs of a product's operands, if both have one."""
    found: list[Node] = []
    for tensor in node.inputs[:2] if node.operator in kinds.PRODUCTS else ():
        while (move := producer(tensor, *kinds.RESHAPING)) is not None:
            tensor = move.inputs[0]
        found += filter(None, [producer(tensor, "DequantizeLinear")])
    return found if len(found) == 2 else []


class _Spread:
    def __init__(self, graph: Graph, wide: set[Node]) -> None:
        self.wide = wide
        self.outputs = kinds.interface(graph)
        self.fused = {node for node in wide if node.op in kinds.PRODUCTS}

    def arrives_wide(self, tensor: Tensor) -> bool:
        maker = producer(tensor)
        return maker in self.wide if maker is not None and is_free(maker) else tensor.dtype == FLOAT

    def wide_uses(self, node: Node) -> list[bool]:
        """For each use of the node's results, whether it is in fp32."""
        uses = [self.outputs[tensor.name] == FLOAT for tensor in node.outputs if tensor.name in self.outputs]
        for user in consumers(node):
            if not is_free(user):
                uses.append(node.outputs[0].dtype == FLOAT)
            else:
                uses.append(user in self.wide or _only_decides(user))
        return uses

    def ends_a_product(self, node: Node) -> bool:
        """A bias or activation that TensorRT runs in one kernel with a product in fp32."""
        sources = producers(node)
        if len(variables(node.inputs)) != 1 or not sources or sources[0] not in self.fused:
            return False
        if consumers(sources[0]) != [node] or (node.op != "Add" and node.op not in kinds.ACTIVATIONS):
            return False
        if node.op == "Add":
            self.fused.add(node)
        return True

    def fill_islands(self, free: list[Node]) -> None:
        """Cheap nodes with nothing but fp32 around them would cost two casts and gain nothing."""
        cheap = {node for node in free if node.op in _CHEAP and node not in self.wide and kinds.floats(node.outputs)}
        for node in free:
            if node not in cheap:
                continue
            island = set(closure([node], lambda member: producers(member) + consumers(member), cheap.__contains__))
            cheap -= island
            touches = any(other in self.wide for member in island for other in producers(member) + consumers(member))
            self.wide |= island
            surrounded = all(
                all(map(self.arrives_wide, variables(member.inputs))) and all(self.wide_uses(member))
                for member in island
            )
            if not (touches and surrounded):
                self.wide -= island

    def carry(self, free: list[Node]) -> None:
        """Keep in fp32 the nodes that only move values between fp32 nodes, or only compare fp32 values."""
        moving = [node for node in free if node.op in kinds.MOVING or node.op == "Cast"]
        fed = []
        for node in moving:
            if node not in self.wide and all(map(self.arrives_wide, variables(node.inputs))):
                self.wide.add(node)
                fed.append(node)
        for node in reversed(fed):
            # Weights take twice the memory in fp32, so they stay in it only if every reader is in fp32.
            if not (any if variables(node.inputs) else all)(self.wide_uses(node)):
                self.wide.remove(node)
        for node in free:
            if _only_decides(node) and any(map(self.arrives_wide, variables(node.inputs))):
                self.wide.add(node)
