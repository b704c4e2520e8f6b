"""The rules for operators that compute: elementwise ones, reductions, products, Softmax and layers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from onnxtrt.core.dtypes import is_float
from onnxtrt.ir.analysis.polynomial import extremes
from onnxtrt.ir.analysis.positions import Formula
from onnxtrt.ir.graph import Node, Tensor, number, producer
from onnxtrt.ir.padding import intervals as iv
from onnxtrt.ir.padding.contents import FIRST, PADDED, Contents, Inexact, combine, contracted, scores, summed
from onnxtrt.ir.padding.flow import Flow, Rule
from onnxtrt.ir.padding.intervals import ANYTHING, FINITE, LARGE, ZERO, Interval, interval

_HIDING = 9e3  # a mask that lowers a score by this much, as the usual -10000 does, leaves it no weight
_NEVER_LARGEST = -1e9  # what masked maximum pooling puts in place of a hidden value
_PLAIN_ATTENTION = {"is_causal", "scale", "q_num_heads", "kv_num_heads", "softcap", "qk_matmul_output_mode"}


def _vanishing(a: Interval, *others: Interval) -> Interval:
    """An activation function that is zero at zero."""
    return iv.choose(a.equals(0), ZERO, iv.finite_if(a, *others))


def _bounded(a: Interval) -> Interval:
    return interval(-1, 1, ~a.is_finite)


def _power(base: Interval, exponent: Interval) -> Interval:
    power = float(exponent.low.min())
    if power != exponent.high.max() or exponent.nan.any():
        return ANYTHING
    positive = iv.rising(lambda x: x ** abs(power), iv.absolute(base) if power % 2 == 0 else base)
    return positive if power >= 0 else iv.reciprocal(positive)


def _many(function: Callable[[Interval, Interval], Interval]) -> Callable[..., Interval]:
    return lambda *operands: functools.reduce(function, operands)


# These carry a mask to the scores, so they apply to both kinds of bounds.
_LINEAR: dict[str, Callable[..., Interval]] = {
    "Add": iv.add,
    "Div": lambda a, b: iv.multiply(a, iv.reciprocal(b.take(-1, 0))),
    "Max": _many(iv.maximum),
    "Min": _many(iv.minimum),
    "Mul": iv.multiply,
    "Neg": iv.negate,
    "Sub": iv.subtract,
    "Sum": _many(iv.add),
}
_RISING: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Atan": np.arctan,
    "Ceil": np.ceil,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Floor": np.floor,
    "Log": np.log,
    "Log1p": np.log1p,
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.round,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
}
_COMPARISONS: dict[str, Callable[[Interval, Interval], Interval]] = {
    "Equal": iv.equal,
    "Greater": lambda a, b: iv.less(b, a),
    "GreaterOrEqual": lambda a, b: iv.less(b, a, or_equal=True),
    "Less": iv.less,
    "LessOrEqual": lambda a, b: iv.less(a, b, or_equal=True),
}
_ACTIVATIONS = ("Celu", "Elu", "Gelu", "HardSwish", "LeakyRelu", "Mish", "PRelu", "Selu", "Softsign", "Swish")
_UNBOUNDED = ("Acos", "Acosh", "Asin", "Asinh", "Atanh", "Cosh", "Mean", "Mod", "Shrink", "Sinh", "Tan")
_BITWISE = ("BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor")
_OTHERS: dict[str, Callable[..., Interval]] = {
    **{name: functools.partial(iv.rising, function) for name, function in _RISING.items()},
    **dict.fromkeys(_ACTIVATIONS, _vanishing),
    **dict.fromkeys(("Cos", "Erf", "HardSigmoid", "Sin"), _bounded),
    **dict.fromkeys(("Softplus", "ThresholdedRelu"), iv.finite_if),
    **dict.fromkeys((*_UNBOUNDED, *_BITWISE), lambda *operands: ANYTHING),
    "Abs": iv.absolute,
    "And": iv.minimum,
    "IsNaN": lambda a: interval(0, a.nan),
    "Not": iv.invert,
    "Or": iv.maximum,
    "Pow": _power,
    "Reciprocal": iv.reciprocal,
    "Xor": lambda a, b: iv.invert(iv.equal(a, b)),
}


def _elementwise(node: Node, flow: Flow) -> Contents:
    operands = [flow[tensor] for tensor in node.inputs]
    if node.op in ("Div", "Mod") and node.outputs[0].dtype.kind in "iu":
        if any(operands[1].bounds.take(axis, PADDED).may_be_zero.any() for axis in operands[1].axes):
            raise Inexact("may divide an integer by a zero in the padding", by_value=True)
        quotient = combine(_LINEAR["Div"], *operands)  # a reciprocal is rounded, so the truncation may be one off
        return quotient.holding(iv.add(quotient.bounds, interval(-1, 1)) if node.op == "Div" else ANYTHING)
    if node.op == "Mul" and node.inputs[0] is node.inputs[1]:
        return operands[0].holding(_power(operands[0].bounds, interval(2, 2)))
    if node.op in _LINEAR:
        return combine(_LINEAR[node.op], *operands)
    return combine(_OTHERS[node.op], *(operand.holding(operand.bounds) for operand in operands))


def _compare(node: Node, flow: Flow) -> Contents:
    """Two positions are compared by their difference, which shows that a padded key comes after any real query."""
    a, b = map(flow.positions.of, node.inputs)
    if a is not None and b is not None:
        difference = flow.counted(a.plus(b, -1), node.outputs[0])
        return difference.holding(_COMPARISONS[node.op](difference.bounds, ZERO))
    return combine(_COMPARISONS[node.op], *(x.holding(x.bounds) for x in map(flow.__getitem__, node.inputs)))


def _is_infinite(node: Node, flow: Flow) -> Contents:
    x = flow[node.inputs[0]]
    signs = [sign for sign, name in ((-1, "detect_negative"), (1, "detect_positive")) if node.attrs.get(name, 1)]
    tests = (iv.equal(x.bounds, interval(sign * np.inf, sign * np.inf)) for sign in signs)
    return x.holding(functools.reduce(iv.maximum, tests, ZERO))


def _where(node: Node, flow: Flow) -> Contents:
    condition, chosen, other = map(flow.__getitem__, node.inputs)
    if (test := producer(node.inputs[0], "IsNaN")) is not None and test.inputs[0] is node.inputs[2]:
        other = other.holding(dataclasses.replace(other.values, nan=np.zeros_like(other.values.nan)))
    return combine(iv.where, condition, chosen, other)


def _clip(node: Node, flow: Flow) -> Contents:
    x = flow[node.inputs[0]]
    for function, limit in ((iv.maximum, node.input(1)), (iv.minimum, node.input(2))):
        x = x if limit is None else combine(function, x, flow[limit])
    return x


def _triangle(node: Node, flow: Flow) -> Contents:
    x, diagonal = flow[node.inputs[0]], 0 if node.input(1) is None else number(node.inputs[1])
    if diagonal is None or any(x.axes.get(axis, 1) != 1 for axis in (x.rank - 1, x.rank - 2)):
        raise Inexact("works along that axis")
    flow.along.add(node)
    above = flow.counted(Formula(-diagonal, {-1: 1, -2: -1}), node.outputs[0]).bounds
    kept = iv.less(ZERO, above, True) if node.attrs.get("upper", 1) else iv.less(above, ZERO, True)
    return x.holding(iv.where(kept, x.values, ZERO))


def _reduce(node: Node, flow: Flow) -> Contents:
    x, given = flow[node.inputs[0]], flow.facts.value(node.input(1))
    if given is None and node.input(1) is not None:
        raise Inexact("works along axes that are not known")
    named = (
        [node.attrs.get("axis", 0)] if node.op.startswith("Arg") else [] if given is None else given.ravel().tolist()
    )
    axes = [axis % x.rank for axis in named or ([] if node.attrs.get("noop_with_empty_axes") else range(x.rank))]
    if x.axes.keys() & axes:
        flow.along.add(node)
    if node.op in ("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare"):
        x = summed(x if node.op == "ReduceSum" else x.holding(iv.absolute(x.bounds)), axes)
        x = x if node.op == "ReduceSum" else x.holding(iv.multiply(x.bounds, interval(0, LARGE)))
    elif node.op in ("ReduceMax", "ReduceMin"):
        flip = iv.negate if node.op == "ReduceMin" else lambda values: values
        x = functools.reduce(_largest, x.axes.keys() & axes, x.holding(flip(x.values)))
        x = x.holding(flip(x.values))
    else:
        x.require_unpadded(axes, "takes a mean along" if node.op == "ReduceMean" else "works along")
        x = x if node.op == "ReduceMean" else x.holding(interval(0, 2**31) if "Arg" in node.op else ANYTHING)
    if node.attrs.get("keepdims", 1):
        return x
    return x.moved(x.rank - len(axes), {axis: axis - sum(other < axis for other in axes) for axis in x.axes})


def _largest(x: Contents, axis: int) -> Contents:
    first, padded = x.values.take(axis, FIRST), x.values.take(axis, PADDED)
    below = (padded.high <= first.low) & ~padded.nan[..., :1]
    if not x.where_real(below[..., :1] | below[..., 1:] & (padded.high[..., :1] <= _NEVER_LARGEST), axis):
        raise Inexact("takes an extreme along that axis, and it may lie in the padding", by_value=True)
    return x.dropping(axis, iv.maximum(first, x.values.hull(axis)))


def _running_sum(node: Node, flow: Flow) -> Contents:
    x, given = flow[node.inputs[0]], number(node.inputs[1])
    if given is None:
        raise Inexact("works along an axis that is not known")
    if (axis := given % x.rank) not in x.axes:
        return x.holding(iv.multiply(x.bounds, interval(0, min(extremes(flow.dims(node.inputs[0])[axis])[1], LARGE))))
    if node.attrs.get("reverse") or flow.dims(node.inputs[0])[axis] != flow.size:
        raise Inexact("works along that axis")
    flow.along.add(node)
    return x.holding(iv.multiply(x.bounds.hull(axis), interval(0, flow.dimension.high)))


def _product(node: Node, flow: Flow) -> Contents:
    operands = [flow[tensor] for tensor in (node.inputs if node.op == "Einsum" else node.inputs[:2])]
    if node.op == "Einsum":
        equation = node.attrs["equation"].replace(" ", "")
    elif node.op == "Gemm":
        equation = f"{'km' if node.attrs.get('transA') else 'mk'},{'nk' if node.attrs.get('transB') else 'kn'}->mn"
    else:
        rows, columns = ("m" if operands[0].rank > 1 else ""), ("n" if operands[1].rank > 1 else "")
        equation = f"...{rows}k,...k{columns}->...{rows}{columns}"
    terms = equation.replace("->", ",").split(",")
    ranks = [len(tensor.shape) for tensor in (*node.inputs[: len(operands)], node.outputs[0])]
    labels = [_labels(term, rank) for term, rank in zip(terms, ranks, strict=False)]
    if "->" not in equation or [len(set(names)) for names in labels] != ranks:
        raise Inexact("is not known to keep the padding apart")
    if any(names[axis] not in labels[-1] for x, names in zip(operands, labels, strict=False) for axis in x.axes):
        flow.along.add(node)
    result = contracted(operands, labels[:-1], labels[-1])
    if node.op != "Gemm":
        return result
    summands = [result, *(flow[tensor] for tensor in node.inputs[2:] if tensor.name)]
    return combine(lambda *parts: scores(iv.finite_if(*parts)), *summands)


def _labels(term: str, rank: int) -> list[object]:
    """The axes of an ellipsis are numbered from its end, as they broadcast."""
    before, dots, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - rank if dots else 0, 0), *after]


def _softmax(node: Node, flow: Flow) -> Contents:
    x = flow[node.inputs[0]]
    axis, bounds = node.attrs.get("axis", -1) % x.rank, x.bounds
    if axis not in x.axes:
        return x.holding(interval(0, 1, ~bounds.is_finite) if node.op == "Softmax" else iv.finite_if(bounds))
    flow.along.add(node)
    padded, mask = bounds.take(axis, PADDED), x.apart_from_scores
    seen = ZERO if _drops_empty_rows(node, flow) else mask.take(axis, FIRST)
    hidden = (padded.high == -np.inf) | (seen.low - mask.take(axis, PADDED).high >= _HIDING)
    hidden &= ~padded.nan & (padded.high < np.inf)
    if node.op != "Softmax" or not x.where_real(hidden, axis):
        raise Inexact("normalises along that axis, and no mask is known to hide the padding", by_value=True)
    whole = bounds.hull(axis)
    nan = whole.nan | (whole.high == np.inf) | (bounds.take(axis, FIRST).low == -np.inf)
    weights = interval(0, 1, nan)
    return x.holding(iv.stacked([weights, weights, interval(0, ~hidden, nan)], axis))


def _drops_empty_rows(softmax: Node, flow: Flow) -> bool:
    """Whether this is attention as onnxtrt exports it, in which a query that sees no key gets zeros.

    Where(any(visible), MatMul(Softmax(scores + Where(visible, 0, hidden)), values), other)

    In half precision, the scores are in place of the 0.
    """
    logits = producer(before_casts(softmax.inputs[0]), "Add", "Where")
    choice = logits if logits is None or logits.op == "Where" else producer(before_casts(logits.inputs[1]), "Where")
    product = _only_reader(softmax.outputs[0], "MatMul", 0, flow)
    select = product and _only_reader(product.outputs[0], "Where", 1, flow)
    test = select and producer(select.inputs[0], "Greater")
    most = test and producer(test.inputs[0], "ReduceMax")
    cast = most and producer(most.inputs[0], "Cast")
    if not (logits and choice and test and most and cast) or cast.inputs[0] is not choice.inputs[0]:
        return False
    last = softmax.attrs.get("axis", -1) in (-1, len(softmax.inputs[0].shape) - 1) and number(most.inputs[-1]) == -1
    shown = [choice.inputs[1]] if choice is logits else [choice.inputs[1], logits.inputs[0]]
    plain = all(flow[tensor].apart_from_scores.equals(0).all() for tensor in shown)
    return bool(last and plain and most.attrs.get("keepdims", 1) and number(test.inputs[1]) == 0)


def before_casts(tensor: Tensor) -> Tensor:
    """The tensor before any changes from one type of float to another."""
    while (cast := producer(tensor, "Cast")) is not None and is_float(cast.inputs[0].dtype) and is_float(tensor.dtype):
        tensor = cast.inputs[0]
    return tensor


def _only_reader(tensor: Tensor, operator: str, place: int, flow: Flow) -> Node | None:
    """Casts on the way do not count."""
    if len(tensor.outputs) != 1 or any(tensor is output for output in flow.analysed.graph.outputs):
        return None
    if (node := tensor.outputs[0]).operator == "Cast":
        return _only_reader(node.outputs[0], operator, place, flow)
    return node if node.operator == operator and node.inputs[place] is tensor else None


def _layer(apart: Callable[[Node, int], range]) -> Rule:
    """A layer with weights that treats the positions along some axes of its first input separately."""

    def rule(node: Node, flow: Flow) -> Contents:
        x, weights = flow[node.inputs[0]], [tensor for tensor in node.inputs[1:] if tensor.name]
        flow.require_steady(*weights)
        x.require_unpadded(axis for axis in range(x.rank) if axis not in apart(node, x.rank))
        if x.axes and (node.attrs.get("training_mode") or (node.op == "MaxPool" and node.output(1) is not None)):
            raise Inexact("works along that axis")
        operands = [x.bounds, *(flow[tensor].moved(0, {}).bounds for tensor in weights)]
        divides_by_zero = node.op == "LpNormalization" or node.attrs.get("epsilon") == 0
        return x.holding(ANYTHING if divides_by_zero else scores(iv.finite_if(*operands)))

    return rule


def _grid_sample(node: Node, flow: Flow) -> Contents:
    x, grid = map(flow.__getitem__, node.inputs)
    x.require_unpadded(range(1, x.rank))
    if x.axes != grid.axes:
        raise Inexact("works along that axis")
    return x.holding(ANYTHING)


def _attention(node: Node, flow: Flow) -> Contents:
    """Only the plain form gets here, since a rewrite writes out any that has a mask or a cache."""
    q, k, v, *others = (flow[tensor] for tensor in node.inputs if tensor.name)
    if others or any(tensor.name for tensor in node.outputs[1:]) or node.attrs.keys() - _PLAIN_ATTENTION:
        raise Inexact("is not known to keep the padding apart")
    is_causal = node.attrs.get("is_causal") and q.axes == {q.rank - 2: 1}
    if not (q.axes == k.axes == v.axes and (is_causal or q.axes.keys() == {0})):
        raise Inexact("attends along that axis, and no mask is known to hide the padding")
    if not is_causal:
        return q.holding(ANYTHING)
    flow.along.add(node)
    if not all(x.bounds.is_finite.all() for x in (q, k, v)):
        raise Inexact("attends along that axis, and the padding may not be finite there", by_value=True)
    return q.holding(scores(FINITE))


def _rotate(node: Node, flow: Flow) -> Contents:
    """The angles, or else their positions, come with a batch and a token axis."""
    x, *tables = (flow[tensor] for tensor in node.inputs if tensor.name)
    places = {0: 0, 1: x.rank - 2}
    x.require_unpadded(axis for axis in range(x.rank) if axis not in places.values())
    if node.input(3) is not None:
        flow.require_steady(*node.inputs[1:3])
    for table in tables:
        table.require_unpadded(range(2, table.rank))
    moved = (table.moved(x.rank, places) for table in tables)
    return combine(lambda *operands: scores(iv.finite_if(*operands)), x, *moved)


def _recurrent(node: Node, flow: Flow) -> Contents:
    x = flow[node.inputs[0]]
    flow.require_steady(*node.inputs[1:4], node.input(7))
    states = [flow[tensor] for tensor in node.inputs[5:7] if tensor.name]
    if node.attrs.get("layout") or node.input(4) is not None or any(y.axes != {1: 1} for y in (x, *states)):
        raise Inexact("works along that axis")
    return x.holding(ANYTHING)


_ON_IMAGES = (
    *("AveragePool", "Conv", "ConvTranspose", "DepthToSpace", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool"),
    *("GroupNormalization", "InstanceNormalization", "LRN", "LpPool", "MaxPool", "SpaceToDepth"),
)
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
_before_axis = _layer(lambda node, rank: range(node.attrs.get("axis", -1) % rank))

RULES: dict[str, Rule] = {
    **dict.fromkeys((*_LINEAR, *_OTHERS), _elementwise),
    **dict.fromkeys(_COMPARISONS, _compare),
    **dict.fromkeys(("ArgMax", "ArgMin", *(f"Reduce{name}" for name in _REDUCTIONS)), _reduce),
    **dict.fromkeys(("Einsum", "Gemm", "MatMul"), _product),
    **dict.fromkeys(("LogSoftmax", "Softmax"), _softmax),
    **dict.fromkeys(_ON_IMAGES, _layer(lambda node, rank: range(1))),
    **dict.fromkeys(("LayerNormalization", "LpNormalization", "RMSNormalization", "TopK"), _before_axis),
    **dict.fromkeys(("BatchNormalization", "DequantizeLinear", "QuantizeLinear"), _layer(lambda node, n: range(n))),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
    "Attention": _attention,
    "Cast": lambda node, flow: flow[node.inputs[0]],
    "Clip": _clip,
    "CumSum": _running_sum,
    "GridSample": _grid_sample,
    "IsInf": _is_infinite,
    "RotaryEmbedding": _rotate,
    "Trilu": _triangle,
    "Where": _where,
}
