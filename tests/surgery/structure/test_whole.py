"""All of surgery at once: on random graphs, and on very large ones."""

import random
import time

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxtrt.core.signature import evaluate
from onnxtrt.reference.runner import Reference
from onnxtrt.surgery import operate
from tests.graphs import network, normal
from tests.surgery.structure.common import declared_shape, ints
from tests.surgery.support import assert_builds, assert_same

# Each makes the matrix {y} from the matrices {a} and {b}, whatever their sizes. Other names are local to the recipe.
RECIPES = [
    "{y} = Tanh({a})",
    "{y} = Identity({a})",
    "{y} = Dropout({a})",
    "{y} = Softmax<axis=0>({a})",
    "{y} = Transpose<perm=[1,0]>({a})",
    "{y} = Add({a}, {a})",
    "{y} = Concat<axis=1>({a}, {a})",
    "{y} = Pad({a}, margins)",
    "{y} = Tile({a}, twice)",
    "{y} = Slice({a}, zero1, two1, one1)",
    "{y} = Slice({a}, minus1, far, zero1, minus1)",
    "{y} = Flatten<axis=0>({a})",
    "{y}d = Cast<to=11>({a}) {y}e = Mul({y}d, third) {y} = CastLike({y}e, {b})",
    "{y}s = Shape({a}) {y}t = Gather({y}s, swap) {y} = Reshape({a}, {y}t)",
    "{y}s = Shape({a}) {y}r = Gather({y}s, one1) {y}t = Concat<axis=0>({y}r, minus1) {y} = Reshape({a}, {y}t)",
    "{y}s = Shape({b}) {y}m = ReduceMean({a}) {y} = Expand({y}m, {y}s)",
    "{y}s = Size({b}) {y}f = Cast<to=1>({y}s) {y} = Div({a}, {y}f)",
    "{y}s = Shape({a}) {y}c = ConstantOfShape({y}s) {y} = Max({a}, {y}c)",
    "{y}s = Shape({a}) {y}n = Gather({y}s, one) {y}r = Range(zero, {y}n, one) {y}f = CastLike({y}r, {a}) "
    "{y} = Add({a}, {y}f)",
    "{y}s = SplitToSequence<axis=1>({a}, two) {y} = SequenceAt({y}s, minus)",
    "{y}s = SequenceConstruct({a}, {b}) {y}t = SequenceErase({y}s, zero) {y} = ConcatFromSequence<axis=0>({y}t)",
    "{y}s = Shape<end=1>({b}) {y}c = Greater({y}s, two1) {y} = If({y}c) "
    "<then_branch = t () => ({y}t) {{ {y}t = Neg({a}) }}, else_branch = e () => ({y}e) {{ {y}e = Identity({a}) }}>",
    "{y} = Loop(two, yes, {a}) <body = b (int64 {y}i, bool {y}c, float[] {y}v) => (bool {y}g, {y}w) "
    "{{ {y}g = Identity({y}c) {y}w = Add({y}v, {a}) }}>",
    "{y} = Loop(two, yes, {a}) <body = b (int64 {y}i, bool {y}c, float[] {y}v) => (bool {y}g, {y}w) "
    "{{ {y}g = Identity({y}c) {y}w = Concat<axis=0>({y}v, {a}) }}>",
]
CONSTANTS = {
    **{name: np.int64(value) for name, value in {"zero": 0, "one": 1, "two": 2, "minus": -1}.items()},
    **{name: ints(value) for name, value in {"zero1": 0, "one1": 1, "two1": 2, "minus1": -1, "far": -(2**62)}.items()},
    "margins": ints(1, 0, 0, 2),
    "twice": ints(2, 1),
    "swap": ints(1, 0),
    "third": np.float64(1 / 3),
    "yes": np.array(True),
    "w": normal(2, 3),
}


@st.composite
def random_graphs(draw):
    tensors, nodes = ["w", "x"], []
    for index in range(draw(st.integers(3, 9))):
        a, b = draw(st.sampled_from(tensors[:-4:-1])), draw(st.sampled_from(tensors))
        nodes.append(draw(st.sampled_from(RECIPES)).format(y=f"t{index}", a=a, b=b))
        tensors.append(f"t{index}")
    outputs = dict.fromkeys([tensors[-1], *draw(st.lists(st.sampled_from(tensors[2:]), max_size=3))])
    declared, shapes = draw(st.sampled_from([("n,m", [(1, 1), (4, 5)]), ("n,3", [(1, 3), (4, 3)]), ("2,3", [(2, 3)])]))
    text = f"(float[{declared}] x) => ({', '.join(outputs)}) {{ {' '.join(nodes)} }}"
    return text, draw(st.sampled_from([15, 18, 21])), [{"x": normal(*shape)} for shape in shapes]


def assert_shapes_are_true(after, feed):
    """Numbers and polynomials in the input's sizes are right, and any other symbol has one size throughout."""
    names = [name for node in after.nodes for name in node.output]
    sizes = dict(zip("nm", feed["x"].shape, strict=True))
    for name, value in Reference(after, outputs=names, threads=1).run(feed).items():
        for claim, size in zip(declared_shape(after, name), value.shape, strict=True):
            known = set(str(claim)) <= set("nm0123456789*+-")
            assert size == (evaluate(str(claim), sizes) if known else sizes.setdefault(claim, size)), name


@settings(max_examples=60)
@given(random_graphs(), st.randoms())
def test_surgery_keeps_the_results_of_a_random_graph_in_any_order(case, rng):
    text, opset, feeds = case
    before = network(text, opset, **CONSTANTS)
    after = operate(shuffled(before, rng)).network
    onnx.checker.check_model(after.model, full_check=not after.weights)
    assert_same(before, after, feeds)
    for feed in feeds:
        assert_shapes_are_true(after, feed)
    assert not operate(after).rewrites
    assert_builds(after, feeds)


def shuffled(before, rng):
    nodes, copy = list(before.nodes), before.copy()
    rng.shuffle(nodes)
    del copy.model.graph.node[:]
    copy.model.graph.node.extend(nodes)
    return copy


LAYER = (
    "{y}s = Shape({a}) {y}n = Gather({y}s, zero1) {y}k = Gather({y}s, one1) {y}t = Concat<axis=0>({y}k, {y}n) "
    "{y}r = Reshape({a}, {y}t) {y}i = Identity({y}r) {y}c = CastLike(third, {y}i) {y}m = Mul({y}i, {y}c) "
    "{y}d = Softmax({y}m) {y} = Transpose({y}d)"
)


@pytest.mark.parametrize(("layer", "size"), [(LAYER, 10), ("{y} = Identity({a})", 1)], ids=["layers", "identities"])
def test_twenty_thousand_shuffled_nodes_take_under_thirty_seconds(layer, size):
    count = 20_000 // size
    nodes = " ".join(layer.format(y=f"t{index + 1}_", a=f"t{index}_") for index in range(count))
    before = network(f"(float[n,3] t0_) => (t{count}_) {{ {nodes} }}", 17, **CONSTANTS)
    disordered = shuffled(before, random.Random(0))
    start = time.process_time()
    after = operate(disordered).network
    assert time.process_time() - start < 30
    assert len(after.nodes) < len(before.nodes) == 20_000


def test_a_node_with_twenty_thousand_inputs_is_rewired_in_linear_time():
    names = [f"t{index}" for index in range(20_000)]
    nodes = " ".join(f"{name} = Identity(x)" for name in names)
    before = network(f"(float[3] x) => (y) {{ {nodes} y = Concat<axis=0>({', '.join(names)}) }}")
    start = time.process_time()
    after = operate(before).network
    assert time.process_time() - start < 30
    assert [list(node.input) for node in after.nodes] == [["x"] * 20_000]
