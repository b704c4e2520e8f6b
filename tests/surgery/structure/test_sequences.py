import numpy as np
import pytest

from onnxtrt.surgery.structure import sequences
from tests.graphs import network, normal
from tests.surgery.structure.common import ints, repaired
from tests.surgery.support import assert_declines, operators

CONSTANTS = {"zero": np.int64(0), "two": np.int64(2), "last": np.int64(-1), "parts": ints(1, 4)}
FEEDS = [{"x": normal(3, 5), "i": np.array(-1)}, {"x": normal(6, 5), "i": np.array(1)}]


def graph(nodes):
    return network(f"(float[n,5] x, int64 i) => (y) {{ a = Relu(x) b = Neg(x) {nodes} }}", **CONSTANTS)


@pytest.mark.parametrize(
    "nodes",
    [
        "s = SequenceConstruct(a, b) y = SequenceAt(s, last)",
        "s = SequenceConstruct(a, b, x) y = SequenceAt(s, i)",
        "s = SequenceConstruct(a, b) t = SequenceInsert(s, x, last) y = ConcatFromSequence<axis=-1, new_axis=1>(t)",
        "e = SequenceEmpty() s = SequenceInsert(e, a) t = SequenceInsert(s, b) y = ConcatFromSequence<axis=0>(t)",
        "s = SequenceConstruct(a, b, x) t = SequenceErase(s, zero) u = SequenceErase(t) y = SequenceAt(u, zero)",
        "s = SequenceConstruct(a, b) y = SequenceLength(s)",
        "s = SplitToSequence<axis=1>(x, two) y = SequenceAt(s, last)",
        "s = SplitToSequence<axis=1>(x, parts) y = SequenceAt(s, last)",
        "s = SplitToSequence<axis=1, keepdims=0>(x) y = SequenceAt(s, two)",
        "s = SplitToSequence(x, two) y = SequenceAt(s, last)",
        "s = SplitToSequence(x, two) y = SequenceLength(s)",
        "s = SplitToSequence<keepdims=0>(x) y = SequenceAt(s, i)",
        "s = SplitToSequence<keepdims=0>(x) y = ConcatFromSequence<axis=1, new_axis=1>(s)",
        "s = SplitToSequence<axis=1, keepdims=0>(x) y = ConcatFromSequence<axis=-1>(s)",
        """s = SequenceConstruct(a, b) t = SequenceMap(s, x) <body = f (float[n,5] p, float[n,5] q) => (float[n,5] r)
            { r = Mul(p, q) }> y = ConcatFromSequence<axis=1>(t)""",
        "o = Optional(a) y = OptionalGetElement(o)",
        "o = Optional<type=float[1]>() y = OptionalHasElement(o)",
        "y = OptionalHasElement(x)",
    ],
)
def test_a_sequence_or_optional_is_resolved(nodes):
    after = repaired(graph(nodes), *FEEDS)
    assert not [name for name in operators(after) if "Sequence" in name or "Optional" in name]


def test_a_computed_position_among_different_shapes_is_declined():
    before = graph("c = Concat<axis=0>(a, b) s = SequenceConstruct(a, c) y = SequenceAt(s, i)")
    assert_declines(sequences.resolve_sequence_at, before, reason="differ in shape")


def test_an_insertion_at_a_computed_position_is_declined():
    before = graph("s = SequenceConstruct(a, b) t = SequenceInsert(s, x, i) y = ConcatFromSequence<axis=0>(t)")
    assert_declines(sequences.resolve_sequence_concat, before, reason="is not known")


def test_an_optional_input_is_declined():
    before = network("(optional(float[3]) x) => (y) { y = OptionalHasElement(x) }")
    assert_declines(sequences.resolve_optional, before, reason="has a value")
