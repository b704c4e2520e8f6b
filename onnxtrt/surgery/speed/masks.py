"""Masks and guards around a Softmax that cost more than they need to."""

import numpy as np

from onnxtrt.ir.analysis.evaluate import run_nodes
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Constant, Graph, Node, Tensor, constant, is_pure, producer, same_shape
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.speed.patterns import either_order, sole_reader, unscaled

_DEEPEST = 64  # nodes that make a mask


def mask_values(mask: Tensor, graph: Graph) -> np.ndarray | None:
    """The values, up to broadcasting, of a mask that depends on no input. Folding leaves large ones as nodes."""
    while (expand := producer(mask, "Expand")) is not None:
        mask = expand.inputs[0]
    if isinstance(mask, Constant):
        return mask.values
    nodes: dict[Node, None] = {}
    constants: dict[str, np.ndarray] = {}

    def collect(tensor: Tensor, depth: int) -> bool:
        if isinstance(tensor, Constant):
            constants[tensor.name] = tensor.values
        if isinstance(tensor, Constant) or not tensor.name or (node := producer(tensor)) in nodes:
            return True
        if node is None or not is_pure(node) or not depth or not all(collect(t, depth - 1) for t in node.inputs):
            return False
        nodes[node] = None
        return True

    return run_nodes(nodes, constants, [mask.name], graph.opset)[0] if collect(mask, _DEEPEST) else None


def masked_product(tensor: Tensor) -> tuple[Tensor, Tensor] | None:
    """The scores and the mask of `scale * MatMul(..) + mask`."""
    add = producer(tensor, "Add")
    return next((pair for pair in either_order(add) if _is_product(pair[0])), None) if add is not None else None


def _is_product(tensor: Tensor) -> bool:
    return producer(unscaled(tensor)[0], "MatMul") is not None


def guarded(tensor: Tensor) -> Node | None:
    """The Softmax in `Where(IsNaN(p), 0, p)`, or in the same with NaN for the 0."""
    if (where := producer(tensor, "Where")) is None:
        return None
    test, fill, weights = producer(where.inputs[0], "IsNaN"), constant(where.inputs[1]), where.inputs[2]
    if test is None or test.inputs[0] is not weights or fill is None or fill.ndim > 1 or fill.size != 1:
        return None
    return producer(weights, "Softmax") if not fill.any() or np.isnan(fill).all() else None


def _over_last_axis(softmax: Node) -> bool:
    return softmax.attrs.get("axis", -1) in (-1, len(softmax.inputs[0].shape or ()) - 1)


@rewrite("Add", kind=Kind.FOR_SPEED)
def remove_empty_mask(node: Node, op: Emitter) -> Replacement:
    """Removes an attention mask that is known to be all zeros."""
    found = masked_product(node.outputs[0])
    if found is None or not sole_reader(node.outputs[0], "Softmax") or not same_shape(found[0], node.outputs[0]):
        return None
    values = mask_values(found[1], op.context.graph)
    return found[0] if values is not None and not values.any() else None


@rewrite("Where", kind=Kind.FOR_SPEED)
def remove_softmax_guard(node: Node, op: Emitter) -> Replacement:
    """Removes the exporter's NaN guard after the Softmax of attention with no mask, so that flash attention applies.

    Where(IsNaN(p), 0, p)  ->  p

    With the guard, TensorRT takes its older attention kernel. A NaN among the scores now shows, as it does in PyTorch.
    Masked attention keeps its guard, which is what gives zeros for a row of minus infinity.
    """
    if (softmax := guarded(node.outputs[0])) is None or not _over_last_axis(softmax):
        return None
    return softmax.outputs[0] if _is_product(softmax.inputs[0]) else None


@rewrite("Where", kind=Kind.FOR_SPEED)
def remove_idle_selection(node: Node, op: Emitter) -> Replacement:
    """Removes a Where whose condition is known to hold everywhere, such as attention's test that a query sees a key.

    Where(all true, x, y)  ->  x
    """
    condition, chosen, _ = node.inputs
    values = mask_values(condition, op.context.graph) if same_shape(chosen, node.outputs[0]) else None
    return chosen if values is not None and values.all() else None
