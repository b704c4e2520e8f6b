import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxtrt.core.network import Origin
from onnxtrt.precision import Assignment, choose, lower, simulate, summarise
from onnxtrt.reference.runner import Reference
from tests.graphs import normal
from tests.precision.support import build, convert, error, network, types

NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
CHAIN = """({0}[1,8,6,6] x) => ({0}[1,8,6,6] y, {0}[1,8,6,6] a) {{
    c = Conv<pads=[1,1,1,1]>(x, w) a = Relu(c) t = Transpose<perm=[0,1,3,2]>(a) d = Conv<pads=[1,1,1,1]>(t, w)
    y = Add(d, a) }}"""


def chain(given="fp32"):
    text = CHAIN.format(NAMES[given].replace("32", ""))
    return network(text, 22 if given == "bf16" else 20, w=(normal(8, 8, 3, 3) / 8).astype(NAMES[given]))


@pytest.mark.parametrize("wanted", NAMES)
@pytest.mark.parametrize("given", NAMES)
def test_a_model_of_any_type_takes_any_precision_and_keeps_its_interface(given, wanted):
    net, x = chain(given), normal(1, 8, 6, 6).astype(NAMES[given])
    result = convert(net, wanted, x=x)
    assert types(result.lowered)["d"] == NAMES[wanted]
    assert build(result.lowered).types == dict.fromkeys("xya", NAMES[given])
    assert result.error(x=x) <= (3e-2 if "bf16" in (given, wanted) else 3e-3)


@given(st.sets(st.sampled_from("catdy")), st.sampled_from(["fp16", "bf16"]))
def test_any_set_of_kept_nodes_gives_a_valid_graph_with_the_same_names(kept, name):
    net = chain()
    lowered = lower(net, Assignment(name, dict.fromkeys(kept, "")))
    onnx.checker.check_model(lowered.to_proto(), full_check=True)
    assert all(types(lowered)[node] == "float32" for node in kept)
    assert set("catdy") <= {tensor for node in lowered.nodes for tensor in node.output}
    assert error(net, lowered, {"x": normal(1, 8, 6, 6)}) < 3e-2


def test_casts_have_the_provenance_of_their_neighbours_and_weights_their_names():
    net = chain()
    for node in net.nodes:
        Origin("block", "net.py:3: f(x)").stamp(node)
    lowered = lower(net, Assignment("fp16"))
    assert {Origin.of(node).module for node in lowered.nodes} == {"block"}
    assert [(t.name, t.data_type) for t in lowered.model.graph.initializer] == [("w", onnx.TensorProto.FLOAT16)]


def test_an_activation_stays_with_a_product_in_fp32():
    assert types(lower(chain(), Assignment("fp16", {"c": ""})))["a"] == "float32"


def test_cheap_nodes_between_two_kept_ones_cost_no_casts():
    lowered = lower(chain(), Assignment("fp16", {"c": "", "d": ""}))
    assert "Cast" not in [node.op_type for node in lowered.nodes]


def test_values_that_are_only_moved_or_compared_are_not_rounded():
    net = network(
        """(float[4,4] x) => (float[4,4] t, bool[4,4] b, float[4,4] y) {
        t = Transpose(x) b = Less(x, k) y = MatMul(x, x) }""",
        k=np.float32(1),
    )
    x = np.full((4, 4), 0.9999, np.float32)
    got = Reference(simulate(lower(net, Assignment("fp16")))).run({"x": x})
    assert (got["t"] == x).all() and got["b"].all() and (got["y"] == 4).all()


def test_resize_scales_and_foreign_nodes_keep_their_types():
    net = network(
        """(float[1,1,4,4] x) => (float[1,1,8,8] y) <float[1,1,8,8] f> {
        a = Relu(x) r = Resize(a, , scales) f = my.ops.Thing(r) y = Tanh(f) }""",
        scales=np.array([1, 1, 2, 2], np.float32),
    )
    lowered = lower(net, Assignment("fp16"))
    found = types(lowered)
    thing = next(node for node in lowered.nodes if node.domain)
    assert (found["r"], found["f"], found["y"]) == ("float16", "float32", "float16")
    assert thing.input[0] == "r~float32"
    assert lowered.model.graph.initializer[0].data_type == onnx.TensorProto.FLOAT


def test_what_a_half_model_computes_in_fp32_stays_there_without_new_casts():
    net = network(
        """(float16[4,8] x) => (float16[4,8] y) {
        h = MatMul(x, w) up = Cast<to=1>(h) p = Softmax(up) down = Cast<to=10>(p) y = MatMul(down, w) }""",
        w=normal(8, 8, dtype=np.float16),
    )
    result = convert(net, x=normal(4, 8, dtype=np.float16))
    assert types(result.lowered) == types(net)


@pytest.mark.parametrize("name", ["fp16", "bf16"])
def test_the_simulation_rounds_exactly_as_the_type_does(name):
    net = network("(float[n] x) => (float[n] y) { y = Mul(x, x) }")
    x = np.concatenate([normal(2000) * 20, np.array([0, 1e-4, 300, np.inf, -np.inf, np.nan], np.float32)])
    with np.errstate(over="ignore"):
        want = (x.astype(NAMES[name]).astype(np.float32) ** 2).astype(NAMES[name]).astype(np.float32)
    np.testing.assert_array_equal(Reference(simulate(lower(net, Assignment(name)))).run({"x": x})["y"], want)


def test_a_large_constant_does_not_become_infinite():
    net = network("(float[2] x) => (float[2] y) { y = Mul(x, k) }", k=np.array([-3.4e38, np.inf], np.float32))
    lowered = lower(net, Assignment("bf16"))
    assert lowered.constant(lowered.model.graph.initializer[0]).tolist() == [ml_dtypes.finfo("bfloat16").min, np.inf]


def test_the_summary_counts_arithmetic_casts_and_every_node_in_fp32():
    net = chain()
    assignment = choose(net, "fp16", [{"x": normal(1, 8, 6, 6)}]).keeping({"c": "because"})
    info = summarise(net, lower(net, assignment), assignment)
    assert (info.requested, info.matrix_share, info.casts) == ("fp16", 0.5, 2)
    assert [(note.name, note.reason) for note in info.kept] == [("c", "because"), ("a", "its neighbours are in fp32")]
