"""The Einsum equations that TensorRT refuses or gets wrong."""

import collections
import string

from onnxtrt.core.dtypes import is_float
from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import check_budget, iota


@rewrite("Einsum", kind=Kind.ALWAYS, accuracy="rounding")
def expand_einsum_with_diagonal(node: Node, op: Emitter) -> Replacement:
    """Break up an Einsum that repeats a letter in one operand, where TensorRT turns a nearby infinity into NaN."""
    terms = node.attrs["equation"].partition("->")[0].split(",")
    repeats = any(letter.isalpha() and term.count(letter) > 1 for term in terms for letter in term)
    return _expand(node, op) if repeats else None


@rewrite("Einsum", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_einsum(node: Node, op: Emitter) -> Replacement:
    """Break an Einsum into products of two operands in plain lower-case letters, or into Mul and ReduceSum.

    Einsum<"...Ab,bc,cd">  ->  Einsum<"abc,cd->abd">, Einsum<"abd,de->abe">

    TensorRT refuses capital letters and integers, and some releases an ellipsis or a third operand. What is refused
    although it is plain is multiplied out.
    """
    return _expand(node, op)


def _expand(node: Node, op: Emitter) -> Tensor:
    terms, result = _parse(node.attrs["equation"], [op.rank(x) for x in node.inputs])
    plain = node.attrs["equation"] == _equation(terms, result) and len(terms) == 2
    multiply_out = (plain and all(len(set(term)) == len(term) for term in terms)) or not is_float(
        op.dtype(node.inputs[0])
    )
    if multiply_out and len(terms) > 1:
        sizes: dict[str, int] = collections.defaultdict(int)
        for tensor, term in zip(node.inputs, terms, strict=True):
            sizes |= {letter: max(size, sizes[letter]) for letter, size in zip(term, op.largest(tensor), strict=True)}
        check_budget("multiplying it out", *sizes.values())
    (x, letters), *others = (_diagonal(op, tensor, term) for tensor, term in zip(node.inputs, terms, strict=True))
    for index, (y, own) in enumerate(others, 1):
        both, later = _unique(letters + own), result + "".join(term for _, term in others[index:])
        kept = "".join(letter for letter in both if letter in later)
        if multiply_out:
            x = _arrange(op, op.Mul(_arrange(op, x, letters, both), _arrange(op, y, own, both)), both, kept)
        else:
            x = op.Einsum(x, y, equation=_equation(*_rename([letters, own], kept)))
        letters = kept
    return _arrange(op, x, letters, result)


def _parse(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with the ellipsis and an implicit result written out."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [rank - len(term.replace("...", "")) for rank, term in zip(ranks, terms, strict=True)]
    batch = string.digits[: max(hidden)]
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    terms = [term.replace("...", batch[len(batch) - count :]) for term, count in zip(terms, hidden, strict=True)]
    return _rename(terms, right.replace("...", batch))


def _rename(terms: list[str], result: str) -> tuple[list[str], str]:
    letters = _unique("".join(terms))
    if len(letters) > len(string.ascii_lowercase):
        raise Decline("it has more than 26 different axes")
    table = str.maketrans(letters, string.ascii_lowercase[: len(letters)])
    return [term.translate(table) for term in terms], result.translate(table)


def _equation(terms: list[str], result: str) -> str:
    return f"{','.join(terms)}->{result}"


def _unique(letters: str) -> str:
    return "".join(dict.fromkeys(letters))


def _diagonal(op: Emitter, x: Tensor, letters: str) -> tuple[Tensor, str]:
    """Keep one axis for each letter."""
    for axis in reversed(range(len(letters))):
        if (first := letters.index(letters[axis])) < axis:
            size, rank = op.dim(x, axis), len(letters)
            on_diagonal = op.Equal(iota(op, size, first, rank), iota(op, size, axis, rank))
            x, letters = (
                op.ReduceSum(op.Where(on_diagonal, x, 0), [axis], keepdims=0),
                letters[:axis] + letters[axis + 1 :],
            )
    return x, letters


def _arrange(op: Emitter, x: Tensor, letters: str, wanted: str) -> Tensor:
    """Sum over the axes that are not wanted, order the rest, and add a dimension of 1 for each that is missing."""
    if summed := [axis for axis, letter in enumerate(letters) if letter not in wanted]:
        x, letters = op.ReduceSum(x, summed, keepdims=0), "".join(letter for letter in letters if letter in wanted)
    order = [letters.index(letter) for letter in wanted if letter in letters]
    x = x if order == sorted(order) else op.Transpose(x, perm=order)
    missing = [axis for axis, letter in enumerate(wanted) if letter not in letters]
    return op.Unsqueeze(x, missing) if missing else x
