import numpy as np
import onnx
import pytest

from onnxtrt.reference.runner import Reference
from onnxtrt.surgery.datatypes.doubles import double_to_float
from tests.graphs import from_proto, network, normal, proto
from tests.surgery.support import apply, assert_declines, assert_fires

X = {"x": normal(2, 3, dtype=np.float64)}


def types_of(model):
    graph = onnx.shape_inference.infer_shapes(model.to_proto(), check_type=True, strict_mode=True).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    return {v.name: v.type.tensor_type.elem_type for v in values} | {t.name: t.data_type for t in graph.initializer}


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Mul(x, w)",
        "f = Cast<to=1>(x) r = Relu(f) d = Cast<to=11>(r) y = Add(d, w)",
        "s = Shape(x) c = ConstantOfShape<value=double[1] {0.1}>(s) y = Add(x, c)",
        """s = ReduceSum<keepdims=0>(x) z = Constant<value=double {0}>() c = Less(s, z)
           y = If(c) <then_branch = a () => (double[n,3] t) { t = Add(x, w) },
                      else_branch = b () => (double[n,3] e) { k = Constant<value=double {0.3}>() e = Mul(x, k) }>""",
    ],
    ids=["initializer", "cast", "attribute", "bodies"],
)
def test_no_double_is_left(nodes):
    before = network(f"(double[n,3] x) => (double[n,3] y) {{ {nodes} }}", w=normal(3, dtype=np.float64))
    after = assert_fires(double_to_float, before, X, {"x": -X["x"]})
    assert onnx.TensorProto.DOUBLE not in types_of(after).values()


def test_values_that_do_not_fit_are_reported_and_infinities_kept():
    values = np.array([np.inf, -np.inf, -1e300, 1e-300, 0, 2])
    outcome = apply(double_to_float, network("(double[6] x) => (double[6] y) { y = Mul(x, w) }", w=values))
    limits = np.finfo(np.float32)
    got = Reference(outcome.network).run({"x": np.ones(6, np.float32)})["y"]
    assert got.tolist() == [np.inf, -np.inf, limits.min, limits.smallest_normal, 0, 2]
    large, small = next(entry.notes for entry in outcome.rewrites if entry.name == "double_to_float")
    assert "'w'" in large and "-1e+300" in large and "1e-300" in small


def test_a_foreign_operator_keeps_its_doubles():
    text = "(double[3] x) => (double[3] y) { a = Mul(x, w) b = my.ops.Exact(a, w) y = Add(b, a) }"
    model = proto(text, w=np.array([0.1, 0.2, 0.3]))
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("b", onnx.TensorProto.DOUBLE, [3]))
    after = apply(double_to_float, from_proto(model)).network
    types, foreign = types_of(after), next(node for node in after.nodes if node.domain)
    assert {name for name, kind in types.items() if kind == onnx.TensorProto.DOUBLE} == {*foreign.input, "b"}
    assert_declines(double_to_float, after)


def test_a_float_graph_is_left_alone():
    assert_declines(double_to_float, network("(float[3] x) => (float[3] y) { y = Relu(x) }"))


def test_integers_that_went_through_doubles_are_reported():
    text = "(int64[3] x) => (double[3] y) { d = Cast<to=11>(x) y = Sqrt(d) }"
    (entry,) = (entry for entry in apply(double_to_float, network(text)).rewrites if entry.name == "double_to_float")
    assert "2^24" in entry.notes[0]
