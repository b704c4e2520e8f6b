"""Which inputs a graph accepts: their types, their ranges of shapes, and conditions between their sizes."""

from __future__ import annotations

import ast
import dataclasses
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnxtrt.core.size_words import in_words, nearest_in_words
from onnxtrt.errors import InputError

Shape = tuple[int, ...]
ShapeRange = tuple[Shape, Shape, Shape]

_REACH = 2048  # how far from a refused size the valid ones are looked for


def within(shape: Sequence[int], low: Shape, high: Shape) -> bool:
    return len(shape) == len(low) and all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True))


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """One input. `dtype` is NumPy's name for the type; `symbols` names each dynamic dimension, else has None.

    Dimensions with the same symbol must be equal. Symbols that appear in conditions are Python identifiers.
    """

    name: str
    dtype: str
    low: Shape
    opt: Shape
    high: Shape
    symbols: tuple[str | None, ...]

    @classmethod
    def fixed(cls, name: str, dtype: str, shape: Sequence[int]) -> TensorSpec:
        size = tuple(shape)
        return cls(name, dtype, size, size, size, (None,) * len(size))

    def admits(self, shape: Sequence[int]) -> bool:
        return within(shape, self.low, self.high)

    def allowed(self) -> str:
        sizes = (str(low) if low == high else f"{low}..{high}" for low, high in zip(self.low, self.high, strict=True))
        return f"[{', '.join(sizes)}]"


@dataclasses.dataclass(frozen=True)
class Signature:
    """`conditions` are Python expressions over the symbols, such as `s0 % 16 == 0`; see `evaluate`."""

    inputs: tuple[TensorSpec, ...]
    conditions: tuple[str, ...] = ()

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Signature:
        """The inverse of `dataclasses.asdict`."""
        specs = (
            TensorSpec(item["name"], item["dtype"], *(tuple(item[key]) for key in ("low", "opt", "high", "symbols")))
            for item in data["inputs"]
        )
        return cls(tuple(specs), tuple(data["conditions"]))

    @property
    def is_dynamic(self) -> bool:
        return any(spec.low != spec.high for spec in self.inputs)

    def check(self, shapes: Mapping[str, Sequence[int]], dtypes: Mapping[str, str] | None = None) -> None:
        """Raise an InputError that names the argument, what came and what is allowed."""
        if problem := self.problem(shapes, dtypes, with_advice=True):
            raise InputError(problem)

    def problem(
        self, shapes: Mapping[str, Sequence[int]], dtypes: Mapping[str, str] | None = None, with_advice: bool = False
    ) -> str | None:
        """What is wrong with these inputs, if anything. The advice on valid sizes takes a search."""
        sizes: dict[str, int] = {}
        places: dict[str, str] = {}
        for spec in self.inputs:
            shape = shapes[spec.name]
            if dtypes is not None and dtypes[spec.name] != spec.dtype:
                return f"'{spec.name}' has type {dtypes[spec.name]}, but the model was converted for {spec.dtype}."
            if not spec.admits(shape):
                return (
                    f"'{spec.name}' has shape {list(shape)}, but the model was converted for {spec.allowed()}. "
                    "Convert it with `shapes` (or --min-shapes and --max-shapes) that cover this size."
                )
            for axis, (symbol, size) in enumerate(zip(spec.symbols, shape, strict=True)):
                if symbol is None:
                    continue
                place = f"{spec.name}.shape[{axis}]"
                if sizes.setdefault(symbol, size) != size:
                    return f"{place} is {size}, but it must equal {places[symbol]}, which is {sizes[symbol]}."
                places.setdefault(symbol, place)
        for condition in self.conditions:
            if not holds(condition, sizes):
                used = [word for word in dict.fromkeys(re.findall(r"\w+", condition)) if word in places]
                text = re.sub(r"\w+", lambda word: places.get(word[0], word[0]), condition)
                came = ", ".join(f"{places[symbol]} is {sizes[symbol]}" for symbol in used)
                advice = self._advice(condition, {s: places[s] for s in used}, sizes) if with_advice else None
                return advice or f"the model needs {text}, but {came}."
        return None

    def _advice(self, condition: str, places: Mapping[str, str], sizes: Mapping[str, int]) -> str | None:
        """How to change one of the sizes in `places` so that the condition holds, if that is possible."""
        ranges = {s: ends for spec in self.inputs for s, *ends in zip(spec.symbols, spec.low, spec.high, strict=True)}
        for symbol in reversed(list(places)):
            size, (low, high) = sizes[symbol], ranges[symbol]
            low, high = max(low, size - _REACH), min(high, size + _REACH)
            others = tuple((name, value) for name, value in sizes.items() if name != symbol)
            # A second condition on this size alone counts too; one that ties it to another gets its own message.
            own = [text for text in self.conditions if set(re.findall(r"\w+", text)) & sizes.keys() == {symbol}]
            if valid := valid_sizes((condition, *own), symbol, low, high, others):
                words = in_words(valid, low, high) or "another size"
                given = " and ".join(f"{place} is {sizes[name]}" for name, place in places.items() if name != symbol)
                return (
                    f"the model needs {places[symbol]} to be {words}{given and f' when {given}'}, "
                    f"but {places[symbol]} is {size}. {nearest_in_words(valid, size)}"
                )
        return None


@functools.lru_cache(maxsize=64)
def valid_sizes(
    conditions: tuple[str, ...], symbol: str, low: int, high: int, others: tuple[tuple[str, int], ...] = ()
) -> list[int]:
    """The sizes of one symbol, from `low` to `high`, that meet the conditions while the others keep theirs."""
    trials = (dict(others) | {symbol: size} for size in range(low, high + 1))
    return [sizes[symbol] for sizes in trials if all(holds(condition, sizes) for condition in conditions)]


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "ceil": math.ceil,
    "float": float,
    "floor": math.floor,
    "int": int,
    "max": max,
    "min": min,
    "round": round,
    "sqrt": math.sqrt,
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # in floats, so that a saved condition cannot ask for a number of unbounded size
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def evaluate(expression: str, sizes: Mapping[str, int]) -> Any:
    """Work out arithmetic, comparisons, `and`, `or`, `not`, `a if c else b` and the functions in `_FUNCTIONS`.

    Conditions are read from saved models, so they are interpreted and never given to `eval`.
    """
    return _value(_parse(expression), sizes)


def holds(condition: str, sizes: Mapping[str, int]) -> bool:
    try:
        return bool(evaluate(condition, sizes))
    except ArithmeticError:
        return False


@functools.lru_cache(maxsize=1024)
def _parse(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body


def _value(node: ast.expr, sizes: Mapping[str, int]) -> Any:
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name) if name in sizes:
            return sizes[name]
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(operand, sizes))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(left, sizes), _value(right, sizes))
        case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(left, sizes), _value(right, sizes))
        case ast.BoolOp(op=op, values=values):
            return (all if isinstance(op, ast.And) else any)(_value(value, sizes) for value in values)
        case ast.IfExp(test=test, body=body, orelse=orelse):
            return _value(body if _value(test, sizes) else orelse, sizes)
        case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*(_value(argument, sizes) for argument in args))
    raise ValueError(f"not a condition on sizes: {ast.unparse(node)}")
