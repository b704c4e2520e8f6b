"""Writing new nodes the way one writes the maths: `op.Mul(op.Add(x, 1), y)`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from onnxtrt.ir.graph import Constant, Graph, Node, Tensor, Variable, static_shape
from onnxtrt.ir.shapes import infer, schema

if TYPE_CHECKING:
    from onnxtrt.ir.passes import Context

# A dimension: known now, or an int64 tensor of shape [1] that is known at run time.
Size: TypeAlias = int | Tensor

_SIZE_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "Min": min,
    "Max": max,
}


class Decline(Exception):
    """Raised by a rewrite that applies to a node but cannot do it right. The message is shown to the user."""


class Emitter:
    """Makes nodes at the graph's opset, with inferred types and shapes and the provenance of `source`.

    `op.Name(*inputs, outputs=1, **attributes)` makes a standard node. An input may be a tensor, None for an absent
    one, an array, a Python number or list (which takes the type that the schema asks for), or a list of sizes.
    """

    def __init__(self, context: Context, source: Node) -> None:
        self.context, self.source = context, source
        self.nodes: list[Node] = []

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if not name[0].isupper():
            raise AttributeError(name)
        return functools.partial(self.node, name)

    def node(self, op: str, /, *inputs: Any, outputs: int = 1, domain: str = "", **attrs: Any) -> Any:
        """Returns the output, or a list if there are several."""
        graph = self.context.graph
        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        name = self._name(op)
        results = [Variable(graph.names.fresh(f"{name}:{index}")) for index in range(outputs)]
        tensors = [self._tensor(op, given, index) for index in range(len(given))]
        attrs = {key: value for key, value in attrs.items() if value is not None}
        self.nodes.append(node := Node(op, name, attrs, tensors, results, domain, self.source.origin))
        infer(node, graph)
        return results[0] if outputs == 1 else results

    def inside(self, body: Graph) -> Emitter:
        """An emitter whose nodes go to the end of a body."""
        inner = Emitter(self.context, self.source)
        inner.nodes = body.nodes
        return inner

    def take_over(self, node: Node, inputs: Sequence[Any], outputs: int) -> list[Tensor]:
        """A copy of the node being replaced, with other inputs. It takes the node's bodies, so do not decline later."""
        attrs, node.attrs = node.attrs, {}
        results = self.node(node.op, *inputs, outputs=outputs, **attrs)
        return results if isinstance(results, list) else [results]

    def assign(self, tensor: Tensor, result: Tensor) -> Tensor:
        """Have the new node that makes `result` write `tensor` instead, whose name and readers stay as they are."""
        outputs = result.inputs[0].outputs
        outputs[outputs.index(result)] = tensor
        return tensor

    def const(self, values: Any, dtype: Any = None) -> Tensor:
        return Constant(self._name("const"), np.asarray(values, dtype))

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        same = tensor.dtype is not None and tensor.dtype == np.dtype(dtype)
        return tensor if same else self.Cast(tensor, to=np.dtype(dtype))

    def rank(self, tensor: Tensor) -> int:
        if tensor.shape is None:
            raise Decline(f"the rank of '{tensor.name}' is not known")
        return len(tensor.shape)

    def dtype(self, tensor: Tensor) -> np.dtype:
        if tensor.dtype is None:
            raise Decline(f"the type of '{tensor.name}' is not known")
        return tensor.dtype

    def known(self, tensor: Tensor, what: str) -> np.ndarray:
        """The values of an input that has to be constant."""
        if not isinstance(tensor, Constant):
            raise Decline(f"its {what} ('{tensor.name}') is not a constant")
        return tensor.values

    def fixed_shape(self, tensor: Tensor, what: str) -> tuple[int, ...]:
        """The shape of an input that must not have a dynamic size."""
        if (shape := static_shape(tensor)) is None:
            raise Decline(f"the shape of its {what} is not fixed")
        return shape

    def dim(self, tensor: Tensor, axis: int) -> Size:
        axis = range(self.rank(tensor))[axis]
        size = tensor.shape[axis]
        return size if isinstance(size, int) else self.Shape(tensor, start=axis, end=axis + 1)

    def dims(self, tensor: Tensor) -> list[Size]:
        return [self.dim(tensor, axis) for axis in range(self.rank(tensor))]

    def size(self, op: str, *sizes: Size) -> Size:
        """Add, Sub, Mul, Div (towards zero), Min or Max over sizes, worked out now where they are known."""

        def combine(a: Size, b: Size) -> Size:
            return _SIZE_ARITHMETIC[op](a, b) if isinstance(a, int) and isinstance(b, int) else self.node(op, a, b)

        return functools.reduce(combine, sizes) if sizes else {"Add": 0, "Mul": 1}[op]

    def vector(self, sizes: Sequence[Size]) -> Tensor:
        """A 1-D int64 tensor."""
        if not any(isinstance(size, Tensor) for size in sizes):
            return self.const(sizes, np.int64)
        parts = [size if isinstance(size, Tensor) else self.const([size], np.int64) for size in sizes]
        return parts[0] if len(parts) == 1 else self.Concat(*parts, axis=0)

    def scalar(self, size: Size) -> Tensor:
        """A 0-D int64 tensor."""
        return self.Squeeze(size, [0]) if isinstance(size, Tensor) else self.const(size, np.int64)

    def largest(self, tensor: Tensor) -> tuple[int, ...]:
        """The largest size of each dimension of a tensor that was in the graph when surgery began."""
        if (shape := static_shape(tensor)) is not None:
            return shape
        if (bounds := self.context.bounds(tensor.name)) is None:
            raise Decline(f"the largest size of '{tensor.name}' is not known")
        return bounds[1]

    def _name(self, what: str) -> str:
        return self.context.graph.names.fresh(f"{self.source.name.split('~')[0]}~{what}")

    def _tensor(self, op: str, inputs: Sequence[Any], index: int) -> Tensor:
        value = inputs[index]
        if value is None:
            return Variable.empty()
        if isinstance(value, Tensor):
            return value
        if isinstance(value, np.ndarray | np.generic):
            return self.const(value)
        if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
            return self.vector(value)
        array = np.asarray(value)
        default = np.int64 if not array.size or array.dtype.kind == "i" else bool if array.dtype == bool else np.float32
        return self.const(array.astype(self._partner_type(op, inputs, index) or default))

    def _partner_type(self, op: str, inputs: Sequence[Any], index: int) -> Any:
        """The type of another input that the schema ties to this one."""
        definition = schema(op, "", self.context.graph.opset)
        if definition is None:
            return None
        labels = [definition.inputs[min(place, len(definition.inputs) - 1)].type_str for place in range(len(inputs))]
        for label, other in zip(labels, inputs, strict=True):
            if label == labels[index] and isinstance(other, Tensor | np.ndarray | np.generic):
                return self.dtype(other).type if not label.startswith("tensor(") else None
        return None
