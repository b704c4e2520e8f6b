"""Traced programs as shared expressions: what two traces compute in the same way is one object."""

from __future__ import annotations

import dataclasses
import operator
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from onnxtrt.fx.conditions import expression_of
from onnxtrt.fx.fakes import SYMBOLIC

# The targets of terms that are not operators. A resized tensor is cut or padded to the shape in its `kind`.
# A choice has the arguments (test, if true, if false, shapes, on sizes, computes both even if they are costly).
# A choice of rows has (test, if true, if false, axis).
INPUT, WEIGHT, CONSTANT, CHOICE, RESIZED = "input", "weight", "constant", "choice", "resized"
CHOICE_OF_ROWS = "choice of rows"

Shape = tuple[sympy.Basic, ...]


class CannotMerge(Exception):
    """The message says why, as a clause that can follow "and"."""


@dataclasses.dataclass(frozen=True)
class Kind:
    """A tensor has a `dtype` and a `shape`, a number has an `expression`, and a tuple of results has neither."""

    dtype: torch.dtype | None = None
    shape: Shape = ()
    expression: sympy.Basic | None = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Term:
    """`arguments` is (args, kwargs). A term's `serial` is higher than those of its operands.

    `origin` is the stack trace and the module stack. `counts` has the symbols of the sizes that its data decides.
    """

    serial: int
    target: Any
    arguments: Any
    kind: Kind
    origin: tuple[str, Any] = ("", None)
    counts: tuple[sympy.Symbol, ...] = ()

    @property
    def args(self) -> Sequence[Any]:
        return self.arguments[0]

    @property
    def operands(self) -> list[Term]:
        return [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, Term)]

    @property
    def name(self) -> str:
        """Of its operator, without the overload."""
        return getattr(self.target, "__name__", str(self.target)).partition(".")[0]


class Terms:
    def __init__(self) -> None:
        self._known: dict[Hashable, Term] = {}

    def make(self, target: Any, arguments: Any, kind: Kind, origin: Any = ("", None), counts: Any = ()) -> Term:
        key = _key(target, arguments)
        return self._known.setdefault(key, Term(len(self._known), target, arguments, kind, origin, tuple(counts)))

    def read(self, program: ExportedProgram) -> tuple[list[Term], dict[sympy.Basic, sympy.Basic]]:
        """The program's outputs, and the names that its data-dependent symbols have in every trace."""
        program = _functional(program)
        specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
        terms: dict[torch.fx.Node, Term] = {}
        names: dict[sympy.Basic, sympy.Basic] = {}
        *nodes, output = program.graph.nodes
        for node in nodes:
            if node.op == "placeholder":
                target, arguments = _leaf(program, specs[node.name])
            else:
                target = _operator(node)
                arguments = tree_map_only(torch.fx.Node, terms.__getitem__, _plain((node.args, node.kwargs)))
            value = node.meta.get("val")
            if target is torch.ops.aten.slice.Tensor:
                names = _sliced_size(value, *arguments[0]) | names
            new = [symbol for symbol in _counted(value) if symbol not in names]
            known = self._known.get(_key(target, arguments))
            serial = len(self._known) if known is None else known.serial
            names |= {symbol: sympy.Symbol(f"u{serial}_{n}", integer=True) for n, symbol in enumerate(new)}
            origin = node.meta.get("stack_trace") or "", node.meta.get("nn_module_stack")
            terms[node] = self.make(target, arguments, _kind(value, names), origin, map(names.__getitem__, new))
        return [terms[node] for node in output.args[0]], names


def ancestors(ends: Iterable[Term], operands: Callable[[Term], Iterable[Term]] = lambda t: t.operands) -> set[Term]:
    """With the ends themselves."""
    waiting = list(ends)
    found = set(waiting)
    while waiting:
        new = set(operands(waiting.pop())) - found
        found |= new
        waiting += new
    return found


def in_order(terms: Iterable[Term]) -> list[Term]:
    return sorted(terms, key=lambda term: term.serial)


def _functional(program: ExportedProgram) -> ExportedProgram:
    def needs_tracing(target: Any) -> bool:
        is_mutable = isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable
        return is_mutable or isinstance(target, torch._ops.HigherOrderOperator)

    if any(needs_tracing(node.target) for node in program.graph.nodes):
        try:
            program = program.run_decompositions({})
        except Exception as error:
            raise CannotMerge("one side writes in place in a way that a graph cannot") from error
    if any(spec.kind != OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs):
        raise CannotMerge("one side writes to a weight or an argument")
    return program


def _leaf(program: ExportedProgram, spec: InputSpec) -> tuple[str, Any]:
    if spec.kind == InputKind.USER_INPUT:
        return INPUT, ([program.graph_signature.user_inputs.index(spec.arg.name)], {})
    if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
        return WEIGHT, ([spec.target], {})
    return CONSTANT, ([program.constants[str(spec.target)]], {})


def _operator(node: torch.fx.Node) -> Any:
    target: Any = node.target
    if node.op != "call_function" or isinstance(target, torch._ops.HigherOrderOperator):
        raise CannotMerge("the model also has a torch.cond or a torch.while_loop")
    if isinstance(target, torch._ops.OpOverload):
        if target.namespace == "onnxtrt" or "as_strided" in target.name():
            raise CannotMerge("the model also makes a call that cannot be traced twice")
        if torch.Tag.nondeterministic_seeded in target.tags and not _is_idle(node):
            raise CannotMerge("the model also uses random numbers")
    is_view = str(target) in ("aten.view.default", "aten._unsafe_view.default")
    return torch.ops.aten.reshape.default if is_view else target  # a merged tensor may have other strides


def _is_idle(node: torch.fx.Node) -> bool:
    """Whether an operator that has dropout has it turned off."""
    schema = node.target._schema  # type: ignore[union-attr]
    given = {item.name: item.default_value for item in schema.arguments}
    given |= dict(zip(list(given), node.args, strict=False)) | dict(node.kwargs)
    return any(name in given and not given[name] for name in ("train", "training", "dropout_p"))


def _plain(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _plain(item) for key, item in tree.items()}
    return [_plain(item) for item in tree] if isinstance(tree, list | tuple) else tree


def _key(target: Any, arguments: Any) -> Hashable:
    def identity(leaf: Any) -> Hashable:
        if isinstance(leaf, torch.Tensor):
            contents = leaf.detach().resolve_conj().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
            return leaf.dtype, leaf.shape, contents
        return leaf if isinstance(leaf, Term) else repr(leaf)

    leaves, structure = tree_flatten(arguments)
    return target, str(structure), *map(identity, leaves)


def _sliced_size(
    result: torch.Tensor, tensor: Term, axis: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> dict[sympy.Basic, sympy.Basic]:
    """A formula for the length of a slice, if the tracer has made up a symbol for it, as PyTorch 2.11 does."""
    symbol, size = expression_of(result.shape[axis]), tensor.kind.shape[axis]
    ends: list[Any] = [0 if start is None else start, size if end is None or end == sys.maxsize else end]
    ends = [item.kind.expression if isinstance(item, Term) else sympy.sympify(item) for item in ends]
    is_plain = all(item == size or item.is_Integer or item.is_nonnegative for item in ends) and step == 1
    if not (is_plain and symbol.is_Symbol and is_from_data(symbol)):
        return {}
    first, last = (sympy.Max(size + item, 0) if item.is_negative else sympy.Min(item, size) for item in ends)
    return {symbol: last if ends[0] == 0 else sympy.Max(last - first, 0)}


def _counted(value: Any) -> list[sympy.Basic]:
    numbers = (size for leaf in tree_leaves(value) for size in (leaf.shape if torch.is_tensor(leaf) else [leaf]))
    symbols = (s for size in numbers if isinstance(size, SYMBOLIC) for s in expression_of(size).free_symbols)
    return sorted({symbol for symbol in symbols if is_from_data(symbol)}, key=operator.attrgetter("name"))


def is_from_data(expression: sympy.Basic) -> bool:
    return any(str(symbol).startswith(("u", "zu")) for symbol in expression.free_symbols)


def _kind(value: Any, names: dict[sympy.Basic, sympy.Basic]) -> Kind:
    if isinstance(value, torch.Tensor):
        return Kind(value.dtype, tuple(expression_of(size).xreplace(names) for size in value.shape))
    return Kind(expression=expression_of(value).xreplace(names)) if isinstance(value, (*SYMBOLIC, int)) else Kind()
