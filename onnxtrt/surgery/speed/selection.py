"""Computing only the rows that are used, such as a vision transformer's class token or a decoder's last position."""

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor, constant, number, producer
from onnxtrt.ir.passes import Kind, Replacement, output_names, rewrite
from onnxtrt.surgery.indexing.idioms import END
from onnxtrt.surgery.speed.patterns import permutation

_ACTIVATIONS = {"Gelu", "Relu", "LeakyRelu", "HardSwish", "Sigmoid", "Softplus", "Tanh"}
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Pow", "Neg", "Sqrt", "Reciprocal", "Cast", "Erf", *_ACTIVATIONS}
_LARGEST_FRACTION = 0.5

# For each input of a node, the axis that the rows lie along, from the end; None for an input that is used whole.
Axes = list[int | None]


@rewrite("Gather", "Slice", kind=Kind.FOR_SPEED, accuracy="rounding")
def select_rows_early(node: Node, op: Emitter) -> Replacement:
    """Moves a selection of a few rows ahead of the linear layers, norms and activations that treat each row alone.

    Gather(f(x), 0, axis=1)  ->  Squeeze(f(x[:, 0:1]), 1)
    """
    if (selection := _selection(node)) is None:
        return None
    axis, start, end = selection
    region = _region(node, axis, output_names(op.context.graph))
    if not any(member.op == "MatMul" for member in region):
        return None
    made: dict[tuple[str, int], Tensor] = {}

    def rows(tensor: Tensor, axis: int | None) -> Tensor:
        if axis is not None and (tensor.name, axis) not in made:
            made[tensor.name, axis] = op.Slice(tensor, [start], [end], [axis])
        return tensor if axis is None else made[tensor.name, axis]

    for member, (own, axes) in reversed(region.items()):
        inputs = [rows(tensor, place) for tensor, place in zip(member.inputs, axes, strict=True)]
        made[member.outputs[0].name, own] = op.node(member.op, *inputs, **member.attrs)
    result = rows(node.inputs[0], axis)
    return op.Squeeze(result, [axis]) if node.op == "Gather" else result


def _selection(node: Node) -> tuple[int, int, int] | None:
    """The axis (counted from the end), start and end of what the node selects, if that is a small part."""
    shape, numbers = node.inputs[0].shape, list(map(number, node.inputs[1:]))
    if not shape or None in numbers:
        return None
    start, *rest = numbers
    if node.op == "Gather":
        if node.inputs[1].shape:
            return None
        end, axis = start + 1 or END, node.attrs.get("axis", 0)
    else:
        end, axis, step = rest + [0, 1][len(rest) - 1 :]
        if step != 1:
            return None
    size = shape[axis]
    if size is None or (isinstance(size, int) and not 0 < len(range(size)[start:end]) <= size * _LARGEST_FRACTION):
        return None
    if isinstance(size, str) and (start, min(end, 2)) not in ((0, 1), (-1, 2)):
        return None
    return axis % len(shape) - len(shape), start, end


def _region(selector: Node, axis: int, pinned: set[str]) -> dict[Node, tuple[int, Axes]]:
    """The row-wise nodes whose results only the selection needs, each after its readers."""
    region: dict[Node, tuple[int, Axes]] = {}
    uses: dict[str, list[int | None]] = {selector.inputs[0].name: [axis]}
    waiting = [selector.inputs[0]]
    while waiting:
        tensor = waiting.pop()
        node, wanted = producer(tensor), uses[tensor.name]
        if node is None or node in region or tensor.name in pinned or len(wanted) != len(tensor.outputs):
            continue
        if (own := wanted[0]) is None or len(set(wanted)) > 1 or (axes := _input_axes(node, own)) is None:
            continue
        region[node] = own, axes
        for source, place in zip(node.inputs, axes, strict=True):
            uses.setdefault(source.name, []).append(place)
            waiting.append(source)
    return region


def _input_axes(node: Node, axis: int) -> Axes | None:
    shapes = [tensor.shape for tensor in (*node.inputs, *node.outputs)]
    if len(node.outputs) != 1 or any(shape is None for shape in shapes):
        return None
    rank, size = len(shapes[-1]), shapes[-1][axis]
    first_only: Axes = [axis, *[None] * (len(node.inputs) - 1)]
    match node.operator:
        case "Transpose":
            return [permutation(node)[axis] - rank]
        case "MatMul":
            return first_only if axis != -1 and len(shapes[1]) == 2 else None
        case "QuantizeLinear" | "DequantizeLinear":  # a Slice between them and their layer would keep them from fusing
            return first_only if number(node.inputs[1]) is not None else None
        case "LayerNormalization":
            shared = all(len(shape) < -axis for shape in shapes[1:-1])
            return first_only if shared and axis < node.attrs.get("axis", -1) % rank - rank else None
        case "ReduceMean":
            over = constant(node.input(1))
            apart = over is not None and over.size and axis + rank not in over % rank
            return first_only if apart and node.attrs.get("keepdims", 1) else None
        case operator if operator in _ELEMENTWISE:
            sizes = [shape[axis] if len(shape) >= -axis else 1 for shape in shapes[:-1]]
            known = size is not None and all(other in (1, size) for other in sizes)
            return [None if other == 1 else axis for other in sizes] if known else None
    return None
