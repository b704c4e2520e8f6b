import numpy as np
import onnx
import pytest

from onnxtrt import InputError
from onnxtrt.ir.analysis import evaluate
from onnxtrt.surgery import operate
from onnxtrt.surgery.structure import NORMALISE
from tests.graphs import integers, network, normal
from tests.surgery.structure.common import declared_shape, ints, repaired
from tests.surgery.support import assert_same, operators

SIZES = {"zero": np.int64(0), "one": np.int64(1), "first": ints(0), "second": ints(1), "rest": ints(-1)}


def normalised(before):
    return operate(before, NORMALISE).network


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Div(signed, divisors)",
        "y = Mod(signed, divisors)",
        "y = Slice(signed, far, farther, first, rest)",
        "y = Slice(signed, rest, farther, first, rest)",
        "y = Gather(signed, rest)",
        "f = Cast<to=1>(signed) g = Mul(f, half) y = Cast<to=7>(g)",
        "a, y = Split<num_outputs=2>(signed)",
        "y = NonZero(signed)",
        "y = Range(zero, nine, four)",
        "y = ConstantOfShape<value = int32[1] {7}>(second)",
    ],
)
def test_a_folded_value_is_what_the_operator_gives(nodes):
    constants = {"signed": ints(-7, 7, 0, -9), "divisors": ints(2, -2, 3, -4), "far": ints(-9), "farther": ints(-99)}
    constants |= {"half": np.float32(0.5), "nine": np.int64(9), "four": np.int64(4)}
    before = network(f"(float[1] x) => (y) {{ {nodes} }}", **constants, **SIZES)
    assert operators(repaired(before, {"x": normal(1)})) == ["Identity"]


def test_random_values_quantised_weights_and_large_results_stay():
    text = """(float[4] x) => (a, b, c, d) { a = RandomNormal<shape=[4]>() b = DequantizeLinear(q, s)
        c = Expand(s, large) d = my.ops.Noise(s) }"""
    before = network(text, q=np.int8([1, 2]), s=np.float32(2), large=ints(2048, 2048))
    assert operators(normalised(before)) == operators(before)


def test_large_weights_are_transposed_and_cast_under_the_results_name():
    text = "(float[1,1100] x) => (y) { t = Transpose(w) wide = Cast<to=1>(t) y = MatMul(x, wide) }"
    after = repaired(network(text, w=normal(1000, 1100, dtype=np.float16)), {"x": normal(1, 1100)})
    assert (operators(after), list(after.weights)) == (["MatMul"], ["wide"])


def test_a_node_that_cannot_run_does_not_stop_the_others():
    before = network("(float[1] x) => (a, b) { a = Div(second, first) b = Neg(second) }", **SIZES)
    assert operators(normalised(before)) == ["Div", "Identity"]


def test_outputs_that_are_weights_or_repeat_a_tensor_build():
    before = network("(float[3] x) => (float[3] w, a, b) { a = Relu(x) b = Identity(a) }", w=normal(3))
    repaired(before, {"x": normal(3)})


def test_a_constant_beyond_the_limit_is_refused_without_being_made():
    with pytest.raises(InputError, match="makes a constant of"):
        operate(network("(float[1] x) => (y) { c = ConstantOfShape(s) y = Add(x, c) }", s=ints(10**6, 10**6)))


def test_the_total_that_folding_adds_is_limited(monkeypatch):
    monkeypatch.setattr(evaluate, "TOTAL_GROWTH_BYTES", 6000)
    text = "(float[1] x) => (a, b) { a = ConstantOfShape(p) b = ConstantOfShape(q) }"
    operate(network(text, p=ints(1000), q=ints(1000)))  # equal results are shared
    with pytest.raises(InputError, match="would add more than"):
        operate(network(text, p=ints(1000), q=ints(1001)))


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("t = Concat<axis=0>(lead, rest, two) y = Reshape(x, t)", ["n", "3*m", 2]),
        ("t = Concat<axis=0>(rest, two) y = Reshape(x, t)", ["3*m*n", 2]),
        ("k = Gather(s, one) e = Add(k, one) y = Range(zero, e, one)", ["m+1"]),
        ("q = Equal(s, rest) t = Where(q, second, s) y = Expand(one, t)", ["n", "m", 6]),
        ("c = Concat<axis=0>(x, x) y = Slice(c, first, lead, first)", ["n", "m", 6]),
        ("t = Concat<axis=0>(second, two, second) y = Tile(x, t)", ["n", "2*m", 6]),
        ("y = Slice(x, first, two, second)", ["n", "y.1", 6]),
        ("y = Flatten<axis=2>(x)", ["m*n", 6]),
    ],
)
def test_sizes_are_followed_as_symbols(nodes, shape):
    text = f"(float[n,m,6] x) => (y) {{ s = Shape(x) lead = Gather(s, first) {nodes} }}"
    after = repaired(network(text, two=ints(2), **SIZES), {"x": normal(1, 1, 6)}, {"x": normal(3, 4, 6)})
    assert declared_shape(after, "y") == shape


def test_the_static_part_of_a_dynamic_shape_folds():
    text = "(float[n,6] x) => (y) { s = Shape(x) k = Gather(s, one) f = Cast<to=1>(k) r = Sqrt(f) y = Div(x, r) }"
    assert operators(repaired(network(text, **SIZES), {"x": normal(2, 6)})) == ["Div"]


@pytest.mark.parametrize(
    "node",
    ["MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)", 'Resize(x, "", scales)'],
)
def test_a_folded_shape_is_the_runtimes_where_onnx_infers_another(node):
    text = f"(float[1,1,5,10] x) => (y) {{ r = {node} y = Shape(r) }}"
    repaired(network(text, scales=np.float32([1, 1, 1, 0.7])), {"x": normal(1, 1, 5, 10)})


def test_a_symbolic_length_in_attention_is_not_folded_as_zero():
    text = """(float[1,1,2,4] q, float[1,1,n,4] k) => (y) {
        a, "", "", scores = Attention(q, k, k) y = Shape<start=3>(scores) }"""
    assert "Shape" in operators(normalised(network(text, 23)))


@pytest.mark.parametrize("stale", ["float[1,4] r", "float[7] r", "int64[n,9] r"])
def test_a_stale_declaration_is_not_folded(stale):
    text = "(float[n,4] x) => (int64[2] y) <%s> { r = Relu(x) y = Shape(r) }"
    after = operate(network(text % stale)).network
    assert_same(network(text % "float[n,4] r"), after, [{"x": normal(3, 4)}])


@pytest.mark.parametrize(("batch", "before_it", "folds"), [("1", "1", True), ("n", "n", False), ("8", "1", False)])
def test_a_foreign_nodes_declared_shape_is_believed_unless_the_file_is_stale(batch, before_it, folds):
    text = f"""(float[{batch},4] x) => (y) <float[{before_it},4] r, float[1,4] f>
        {{ r = Relu(x) f = my.ops.Mystery(r) y = Shape(f) }}"""
    assert ("Shape" not in operators(normalised(network(text)))) == folds


def test_a_carried_shape_that_grows_is_not_folded_to_its_first_value():
    text = """(float[2] x, int64 n) => (y, sizes) { y, sizes = Loop(n, "", x)
        <body = b (int64 i, bool c, float[2] v) => (bool go, w, s) {
            go = Identity(c) w = Concat<axis=0>(v, x) s = Shape(v) }> }"""
    repaired(network(text), {"x": normal(2), "n": np.array(3)}, builds=False)


def test_outputs_get_a_type():
    after = operate(network("(float[n] x) => (a, b) { a = ArgMax(x) f = my.ops.F(x) b = Cast<to=10>(f) }")).network
    assert [value.type.tensor_type.elem_type for value in after.model.graph.output] == [7, 10]


@pytest.mark.parametrize(
    "node",
    [
        "Identity(x)",
        "Dropout(x)",
        "Cast<to=1>(x)",
        "CastLike(x, x)",
        "Reshape(x, s)",
        "Expand(x, second)",
        "Transpose<perm=[0,1]>(x)",
        "Slice(x, first, end, first)",
        "Concat<axis=0>(x)",
    ],
)
def test_a_node_that_does_nothing_goes(node):
    text = f"(float[n,3] x) => (y) {{ s = Shape(x) unused = Exp(x) a = {node} y = Relu(a) }}"
    assert operators(repaired(network(text, end=ints(2**63 - 1), **SIZES), {"x": normal(2, 3)})) == ["Relu"]


@pytest.mark.parametrize("node", ["Slice(x, rest, end, first, rest)", "Transpose(x)", "Dropout(x, half, yes)"])
def test_a_node_that_only_keeps_the_shape_stays(node):
    constants = {"end": ints(-99), "half": np.float32(0.5), "yes": np.array(True)}
    before = network(f"(float[3,3] x) => (y) {{ y = {node} }}", **constants, **SIZES)
    assert operators(normalised(before)) == operators(before)


def test_an_unread_optional_output_goes_and_a_read_mask_is_all_true():
    text = "(float[2,3] x) => (y, mask) { a, mean, spread = LayerNormalization(x, s) y, mask = Dropout(a) }"
    after = repaired(network(text, s=normal(3)), {"x": normal(2, 3)})
    assert [len(node.output) for node in after.nodes] == [1, 1]


def test_equal_computations_are_shared_but_not_random_or_different_ones():
    text = """(float[3] x) => (y) { a = Mul(x, p) b = Mul(x, q) c = Mul(x, r)
        d = Elu<alpha=1.0>(x) e = Elu<alpha=2.0>(x)
        f = RandomNormalLike(x) g = RandomNormalLike(x) y = Sum(a, b, c, d, e, f, g) }"""
    after = normalised(network(text, p=np.float32(2), q=np.float32(2), r=np.float32(3)))
    assert operators(after) == ["Mul", "Mul", "Elu", "Elu", "RandomNormalLike", "RandomNormalLike", "Sum"]


def test_weights_listed_as_inputs_and_unsorted_nodes():
    before = network("(float[3] x, int64[2] at) => (y) { a = Relu(x) y = Gather(a, at) }", 7, at=integers(0, 3, 2))
    shuffled = before.copy()
    shuffled.model.graph.node.reverse()
    after = operate(shuffled).network
    assert [value.name for value in after.model.graph.input] == ["x"]
    onnx.checker.check_model(after.model)
    assert_same(before, after, [{"x": normal(3)}])
