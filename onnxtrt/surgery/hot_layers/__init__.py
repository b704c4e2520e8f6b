"""Finding the layers of a graph that other kernels can compute, and handing them over."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from onnxtrt import surgery
from onnxtrt.core.network import Network, Origin, Shape
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor, constant, producer, same_shape, static_shape
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.ir.serde import to_graph
from onnxtrt.kernels import hot_layers as kernels
from onnxtrt.kernels.registry import OWN_DOMAIN, VIEWS
from onnxtrt.surgery.hot_layers.patterns import Match, match
from onnxtrt.surgery.indexing.idioms import ELEMENTWISE
from onnxtrt.surgery.speed.patterns import sole_reader

_NORMS = ("LayerNormalization", "RMSNormalization", "ReduceMean")


@dataclasses.dataclass(frozen=True)
class Form:
    """What the time of a layer depends on. `choices` are the kernels that can compute it."""

    operator: str
    shapes: tuple[Shape, ...]
    dtype: str
    settings: str
    choices: tuple[str, ...]
    flops: int


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """Elementwise nodes after a product, which TensorRT fuses with it. `inputs` are what else they read.

    If a norm reads their `output`, they can be fused with the norm instead.
    """

    operators: Sequence[str]
    inputs: Sequence[str]
    output: str
    feeds_norm: bool


@dataclasses.dataclass(frozen=True)
class Layer:
    """`result` is the tensor that the kernel makes. The `views` around it are nodes that cost nothing in PyTorch, and
    with them the layer reaches from the tensors `inputs` to `output`. `query` is attention's, if views
    follow the result and none makes the query."""

    form: Form
    result: str
    views: Sequence[str]
    inputs: Sequence[str]
    output: str
    origin: Origin
    epilogue: Epilogue | None
    query: str


@dataclasses.dataclass(frozen=True)
class Win:
    """For `layers` of one form: the fastest kernel, and the seconds that one of them takes in it and in TensorRT."""

    layers: Sequence[Layer]
    choice: str
    seconds: float
    tensorrt_seconds: float

    @property
    def operator(self) -> str:
        return self.layers[0].form.operator

    @property
    def saving(self) -> float:
        return self.tensorrt_seconds - self.seconds


def find_layers(network: Network) -> list[Layer]:
    """Only in half precision and at fixed shapes. Of a layer and a part of it, only the whole is given."""
    matches = {node: found for node in to_graph(network).nodes if (found := match(node))}
    inner = {tensor.name for found in matches.values() for tensor in found.inner}
    return [_layer(node, found) for node, found in matches.items() if node.outputs[0].name not in inner]


def handed_over(network: Network, choices: Mapping[str, str]) -> Network:
    """The graph with one node for each layer whose result has a kernel in `choices`."""

    @rewrite(kind=Kind.FOR_SPEED)
    def hand_over(node: Node, op: Emitter) -> Replacement:
        if (choice := choices.get(node.outputs[0].name)) is None or (found := match(node)) is None:
            return None
        weights = [x if x is None or x.ndim < 4 else x.transpose(kernels.WEIGHT_ORDERS[choice]) for x in found.weights]
        return op.node(found.operator, *found.operands, *weights, domain=OWN_DOMAIN, choice=choice, **found.attributes)

    return surgery.operate(network, [hand_over]).network


def _layer(node: Node, found: Match) -> Layer:
    views, inputs, output = list[Node](), list(found.operands), node.outputs[0]
    if found.operator == kernels.ATTENTION:
        views, inputs = _views_before(node, inputs)
        while (view := sole_reader(output, *VIEWS)) and _has_fixed_settings(view):
            views.append(view)
            output = view.outputs[0]
    shapes = [*(tuple(x.shape) for x in found.operands), *(x.shape for x in found.weights if x is not None)]
    choices = tuple(choice for choice in found.choices if choice in kernels.INSTALLED)
    epilogue = _epilogue(output) if found.operator == kernels.LINEAR else None
    settings = repr((found.attributes, epilogue and epilogue.operators))
    form = Form(found.operator, tuple(shapes), output.dtype.name, settings, choices, found.flops)
    names = list(dict.fromkeys(tensor.name for tensor in inputs))
    query = names[0] if inputs[0] is found.operands[0] and output is not node.outputs[0] else ""
    origin = (found.core or node).origin
    return Layer(form, node.outputs[0].name, [view.name for view in views], names, output.name, origin, epilogue, query)


def _epilogue(tensor: Tensor) -> Epilogue | None:
    operators, inputs = list[str](), list[str]()
    while (step := sole_reader(tensor, *ELEMENTWISE)) and step.op != "Cast" and same_shape(step.outputs[0], tensor):
        others = [x for x in step.inputs if x.name and x is not tensor and constant(x) is None]
        if any(static_shape(x) is None for x in others):
            break
        operators.append(step.op)
        inputs += [x.name for x in others]
        tensor = step.outputs[0]
    return Epilogue(operators, inputs, tensor.name, _feeds_norm(tensor)) if operators else None


def _feeds_norm(tensor: Tensor) -> bool:
    return any(
        _feeds_norm(reader.outputs[0]) if reader.operator in ("Cast", "Pow") else reader.operator in _NORMS
        for reader in tensor.outputs
    )


def _views_before(last: Node, operands: Sequence[Tensor]) -> tuple[list[Node], list[Tensor]]:
    """The views that only this layer needs, and the tensors that it reads through them."""
    views, inputs = list[Node](), list(operands)
    while view := next(filter(None, (_own_view(tensor, last, views) for tensor in inputs)), None):
        views.append(view)
        inputs = [view.inputs[0] if tensor is view.outputs[0] else tensor for tensor in inputs]
    return views, inputs


def _own_view(tensor: Tensor, last: Node, views: Sequence[Node]) -> Node | None:
    view = producer(tensor, *VIEWS)
    is_own = _leads_only_to(tensor, last) or all(reader in views for reader in tensor.outputs)
    return view if view is not None and is_own and _has_fixed_settings(view) else None


def _leads_only_to(tensor: Tensor, last: Node) -> bool:
    """Whether no other layer needs the tensor, or anything that the layer makes from it on the way."""
    while len(tensor.outputs) == 1 and (reader := tensor.outputs[0]) is not last and len(reader.outputs) == 1:
        tensor = reader.outputs[0]
    return list(tensor.outputs) == [last]


def _has_fixed_settings(view: Node) -> bool:
    return static_shape(view.inputs[0]) is not None and all(constant(x) is not None for x in view.inputs[1:])
