"""The nodes that are unsafe in half precision by their structure, whatever values were measured."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from onnxtrt.core.counts import OVERLAPS, RANKING
from onnxtrt.ir.graph import Graph, Node, Tensor, constant, graphs, is_integer, number, producer, walk
from onnxtrt.precision import kinds
from onnxtrt.precision.kinds import FLOAT, POINTWISE, closure, consumers, floats, producers, variables
from onnxtrt.precision.magnitudes import operands
from onnxtrt.precision.masks import MASK_LEVEL

_REDUCING = kinds.SUMS | kinds.AVERAGES
_KEEPS_MASK = POINTWISE | {"ReduceMax", "ReduceMin"}  # of a row that is all masked
_LONG = 1024  # terms
_EPSILON = 2.0**-14  # float16's smallest normal number
_LARGE_FACTOR = 1e4
_FEW = 4  # terms in a product that transforms coordinates
# By operator, the inputs in which a rounding error picks another place, size, phase or level.
_EXACT_INPUTS = {
    **dict.fromkeys(("Floor", "Ceil", "Round", "Sin", "Cos", "Tan", "AffineGrid", "DynamicQuantizeLinear"), (0,)),
    **dict.fromkeys(("Mod", "NonMaxSuppression"), (0, 1)),
    **dict.fromkeys(("GridSample", "RoiAlign", *kinds.QUANTISING), (1,)),
    "DeformConv": (2,),
    "Resize": (1, 2),
    "Range": (0, 1, 2),
}


def risks(graph: Graph, masked: Mapping[Node, Tensor]) -> Iterator[tuple[Node, str]]:
    """`masked` holds the nodes whose mask is saturated instead."""
    nodes = list(walk(graph))
    rules = {
        "part of a sum of squares, such as a norm's variance": _squares(nodes),
        "it carries a mask's large negative value": _masks(graph, masked),
        "it works on an exponential": _unbounded(node for node in nodes if node.operator in ("Exp", "ReduceProd")),
        "it leads to a logarithm": _logarithms(nodes),
        "it relies on a tiny constant": _unbounded(filter(_adds_epsilon, nodes)),
        "part of a long accumulation": _accumulations(nodes),
        "it computes positions, sizes, phases or quantisation levels": _exact(nodes),
        "it computes the scores that rank boxes, which rounding would tie": _scores(nodes),
        "it computes with whole numbers": _counts(nodes),
        "float16 does not hold its scale": filter(_has_fine_scale, nodes),
        "it leads from an input straight to an output, as state does": _carried(graph),
        "the model itself computes it in fp32": _declared_wide(nodes),
    }
    for reason, found in rules.items():
        yield from ((node, reason) for node in found)


def _among(operators: Iterable[str]) -> Callable[[Node], bool]:
    names = frozenset(operators)
    return lambda node: node.operator in names


def _with_readers(nodes: list[Node]) -> list[Node]:
    """These nodes and their readers, whose inputs would otherwise be rounded. Products are too costly to include."""
    return nodes + [user for node in nodes for user in consumers(node) if user.op not in kinds.PRODUCTS]


def _before(tensor: Tensor, *operators: str) -> Tensor:
    """The tensor at the start of a chain of these operators."""
    while (maker := producer(tensor, *operators)) is not None:
        tensor = maker.inputs[0]
    return tensor


def _unbounded(start: Iterable[Node]) -> list[Node]:
    """Follow values of a wide range up to the node that brings them back, such as the division in a norm."""

    def passes_on(node: Node) -> bool:
        if node.operator in ("Mul", "Div"):
            return len(variables(node.inputs)) == 1
        return node.operator in POINTWISE or node.operator in _REDUCING

    return _with_readers(closure(start, consumers, passes_on))


def _is_square(node: Node) -> bool:
    if node.operator == "Pow":
        return (number(node.inputs[1]) or 0) >= 2
    if node.operator in ("MatMul", "Gemm", "Einsum") and len(node.inputs) == 2:
        return _before(node.inputs[0], *kinds.RESHAPING) is _before(node.inputs[1], *kinds.RESHAPING)
    return node.operator == "Mul" and node.inputs[0] is node.inputs[1]


def _weighs_squares(reader: Node) -> bool:
    """Whether a product's result goes under a root or a logarithm, as a mel filter's does."""
    if reader.operator not in kinds.PRODUCTS:
        return False
    chain = closure([reader], consumers, kinds.has_one_source)
    return any(user.operator in ("Sqrt", "Log") for node in chain for user in consumers(node))


def _squares(nodes: list[Node]) -> Iterator[Node]:
    yield from _unbounded(filter(_among(("ReduceL2", "ReduceSumSquare")), nodes))
    for square in filter(_is_square, nodes):
        region = _unbounded([square])
        region += _unbounded(filter(_weighs_squares, [user for node in region for user in consumers(node)]))
        if any(node.op in _REDUCING or node.op == "Sqrt" or _weighs_squares(node) for node in region):
            yield from region
            yield from closure([square], producers, _among(("Sub", "ReduceMean", "Abs")))


def _holds_mask_value(node: Node) -> bool:
    """Infinity does not count: every type has it. In `(mask - 1) * 1e9` the value is positive."""
    if node.operator not in POINTWISE and node.operator != "ConstantOfShape":
        return False
    arrays = [*map(constant, floats(operands(node))), node.attrs.get("value")]
    return any(
        -math.inf < float(values.min()) <= MASK_LEVEL or (node.op == "Mul" and float(values.max()) >= _LARGE_FACTOR)
        for values in arrays
        if values is not None and values.size
    )


def _adds_given_mask(node: Node, graph: Graph) -> bool:
    def is_given(tensor: Tensor) -> bool:
        source = _before(tensor, *kinds.RESHAPING, "Slice", "Cast")
        return any(source is given for given in floats(graph.inputs))

    before_softmax = node.operator == "Add" and any(map(_among(("Softmax", "LogSoftmax")), consumers(node)))
    return before_softmax and any(map(is_given, node.inputs))


def _masks(graph: Graph, masked: Mapping[Node, Tensor]) -> list[Node]:
    """A sample with nothing masked never shows the large value, so it is followed from where it enters."""
    reached: set[Node] = set()
    for node in walk(graph):
        if node in masked:
            carries = producer(masked[node]) in reached
        else:
            passes_on = node.operator in _KEEPS_MASK and not reached.isdisjoint(producers(node))
            carries = passes_on or _holds_mask_value(node) or _adds_given_mask(node, graph)
        if carries:
            reached.add(node)
    return [node for node in _with_readers(list(reached)) if node in reached or node not in masked]


def _logarithms(nodes: list[Node]) -> list[Node]:
    sources = kinds.MOVING | {"Add", "Sub", "Div", "Neg", "Abs", "Max", "Clip", "Softmax", "Sigmoid"}
    return closure(filter(_among(["Log"]), nodes), producers, _among(sources))


def _adds_epsilon(node: Node) -> bool:
    values = filter(None, map(number, floats(node.inputs)))
    return node.operator in ("Add", "Sub", "Max", "Clip", "Where") and any(abs(value) < _EPSILON for value in values)


def _terms(node: Node) -> float:
    """How many values make up one result, or infinity if that is not known."""
    shape = node.inputs[0].shape
    if node.op == "AveragePool":
        return math.prod(node.attrs["kernel_shape"])
    if shape is None:
        return math.inf
    if node.op == "GlobalAveragePool":
        sizes = shape[2:]
    elif node.input(1) is None:
        sizes = shape
    elif (axes := constant(node.inputs[1])) is not None:
        sizes = [shape[axis] for axis in axes.ravel().tolist()] or shape
    else:
        return math.inf
    return math.prod(sizes) if all(isinstance(size, int) for size in sizes) else math.inf


def _accumulations(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        adds = node.operator in ("ScatterND", "ScatterElements") and node.attrs.get("reduction") in ("add", "mul")
        if adds or node.operator == "CumSum":
            yield node
        elif node.operator in _REDUCING and floats(node.outputs) and _terms(node) > _LONG:
            yield from _unbounded([node]) if node.op in kinds.SUMS else [node]


def _exact(nodes: list[Node]) -> list[Node]:
    whole = _from_integers(nodes, bytes_too=True)

    def is_coordinate_work(node: Node) -> bool:
        if (sources := producers(node)) and whole.issuperset(sources):  # an integer product or pooling, in floats
            return True
        if node.operator in ("MatMul", "Einsum") and (shape := node.inputs[0].shape):
            return len(shape) == 1 or (isinstance(shape[-1], int) and shape[-1] <= _FEW)
        return node.operator in POINTWISE or node.operator in ("CumSum", "Relu", "Exp", "Log", "Resize")

    tensors: list[Tensor | None] = []
    for node in nodes:
        to_integer = node.operator == "Cast" and is_integer(node.outputs[0])
        tensors += map(
            node.input, (0,) if to_integer or OVERLAPS in node.outputs[0].name else _EXACT_INPUTS.get(node.operator, ())
        )
    makers = (producer(tensor) for tensor in tensors if tensor is not None and kinds.is_engine_float(tensor))
    return closure((node for node in makers if node and is_coordinate_work(node)), producers, is_coordinate_work)


def _scores(nodes: list[Node]) -> list[Node]:
    """From the last layer to the suppression. A sigmoid or a softmax maps distinct logits to few half floats."""
    is_scoring = _among(POINTWISE | {"Sigmoid", "Softmax", "ReduceMax", "TopK"})
    scores = [node.inputs[0] for node in nodes if RANKING in node.outputs[0].name]
    scores += [node.inputs[1] for node in nodes if node.operator == "NonMaxSuppression"]
    return closure((node for node in map(producer, scores) if node and is_scoring(node)), producers, is_scoring)


def _from_integers(nodes: list[Node], bytes_too: bool) -> set[Node]:
    """The nodes that make floats of whole numbers, and the arithmetic on nothing but those and constants."""

    def makes_whole(node: Node) -> bool:
        source = node.inputs[0].dtype if node.operator == "Cast" else None
        widens = source is not None and source.kind in "iu" and (bytes_too or source.itemsize > 1)
        return bool(floats(node.outputs)) and (widens or node.operator in ("Range", "Floor", "Ceil", "Round"))

    found: set[Node] = set()
    for node in nodes:
        sources = [producer(tensor) for tensor in variables(node.inputs)]
        if makes_whole(node) or (node.operator in POINTWISE and sources and found.issuperset(sources)):
            found.add(node)
    return found


def _counts(nodes: list[Node]) -> list[Node]:
    """float16 holds the whole numbers only up to 2048, and bfloat16 up to 256."""
    return _with_readers(list(_from_integers(nodes, bytes_too=False)))


def _has_fine_scale(node: Node) -> bool:
    if node.operator not in kinds.QUANTISING or (scale := constant(node.inputs[1])) is None:
        return False
    return not np.allclose(kinds.converted(scale, kinds.HALF).astype(FLOAT), scale.astype(FLOAT), rtol=2.0**-10, atol=0)


def _carried(graph: Graph) -> Iterator[Node]:
    enter = _among(POINTWISE)
    for body in graphs(graph):
        first = [user for tensor in floats(body.inputs) if tensor.dtype == FLOAT for user in tensor.outputs]
        last = [maker for tensor in floats(body.outputs) if tensor.dtype == FLOAT for maker in tensor.inputs]
        after = set(closure(filter(enter, first), consumers, enter))
        yield from filter(after.__contains__, closure(filter(enter, last), producers, enter))


def _declared_wide(nodes: list[Node]) -> list[Node]:
    """In a model whose products are in a half type already, the rest is in fp32 on purpose."""
    if all(tensor.dtype == FLOAT for node in nodes if node.op in kinds.PRODUCTS for tensor in floats(node.outputs)):
        return []
    wide = (node for node in nodes if any(tensor.dtype == FLOAT for tensor in floats(node.outputs)))
    return [node for node in wide if node.op not in kinds.PRODUCTS]
