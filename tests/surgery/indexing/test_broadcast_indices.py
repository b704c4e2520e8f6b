import numpy as np
import pytest

import onnxtrt
from onnxtrt import surgery
from onnxtrt.core.lookups import OUTSIDE
from onnxtrt.reference.runner import Reference
from onnxtrt.surgery.indexing.broadcast_indices import fill_scattered_rows, measure_inputs
from onnxtrt.surgery.indexing.guards import guard_for
from tests.graphs import integers, network, normal
from tests.surgery.support import apply, assert_declines, assert_fires, assert_same, operators


def scatter(width=3, updates="Expand(number, shape)", reduction="none"):
    return network(
        f"""(float[n,3] x, int64[e,1] i, float[e,{width}] v) => (float[n,3] y) {{
            shape = Shape(v)  wide = Expand(i, shape)  u = {updates}
            y = ScatterElements<reduction="{reduction}">(x, wide, u) }}""",
        number=np.float32(-np.inf),
    )


def feed(nodes, edges, width=3):
    return {"x": normal(nodes, 3), "i": integers(-nodes, nodes, edges, 1), "v": normal(edges, width)}


@pytest.mark.parametrize("updates", ["Expand(number, shape)", "ConstantOfShape(shape)"])
def test_one_number_scattered_into_whole_rows_becomes_a_where(updates):
    result = assert_fires(fill_scattered_rows, scatter(updates=updates), feed(4, 2), feed(9, 12))
    assert "ScatterElements" not in operators(result)


def test_rows_may_lie_along_any_axis():
    graph = network(
        """(int64[2,5,3] x, int32[1,7,1] i) => (int64[2,5,3] y) {
            wide = Expand(i, shape)  y = ScatterElements<axis=-2>(x, wide, u) }""",
        shape=np.array([2, 7, 3]),
        u=np.full((2, 7, 3), 9),
    )
    assert_fires(fill_scattered_rows, graph, {"x": integers(0, 9, 2, 5, 3), "i": integers(0, 3, 1, 7, 1, dtype="i4")})


@pytest.mark.parametrize("form", [{"width": 2}, {"updates": "Neg(v)"}, {"reduction": "add"}])
def test_parts_of_rows_other_updates_and_reductions_are_kept(form):
    assert_declines(fill_scattered_rows, scatter(**form))


def measured(reduction="add", tensor="s"):
    return network(
        f"""(float[n,3] x, int64[e,3] i, float[e,3] v) => (float[n,3] s, int64[2] y) {{
            s = ScatterElements<reduction="{reduction}">(x, i, v)
            longer = Concat<axis=0>(s, v)  y = Shape({tensor}) }}"""
    )


def test_a_scatter_s_result_is_measured_on_the_input_of_that_size():
    feeds = [{"x": normal(n, 3), "i": integers(0, n, e, 3), "v": normal(e, 3)} for n, e in ((4, 2), (9, 12))]
    result = apply(measure_inputs, measured()).network
    assert_same(measured(), result, feeds)
    assert [node.input[0] for node in result.nodes if node.op_type == "Shape"] == ["x"]


@pytest.mark.parametrize("form", [{"reduction": "none"}, {"tensor": "longer"}])
def test_other_graphs_and_sizes_that_no_input_has_are_measured_as_before(form):
    assert_declines(measure_inputs, measured(**form))


def guarded(graph):
    repaired = surgery.operate(graph).network
    result = surgery.operate(repaired, [guard_for(graph, {})]).network
    return result, [name for node in result.nodes for name in node.output if OUTSIDE in name]


def test_an_index_is_checked_once_and_not_for_each_feature():
    graph, (count,) = guarded(scatter(updates="Neg(v)", reduction="max"))
    inputs = feed(4, 6)
    inputs["i"][2] = 4
    results = Reference(graph, outputs=["y", count]).run(inputs)
    assert results[count] == 1 and np.isnan(results["y"]).all()


def test_an_index_that_is_expanded_to_nothing_is_no_fault():
    graph, _ = guarded(
        network(
            """(float[4,3] x, int64[2,1] i, float[2,k] v) => (float[4,3] y) {
                shape = Shape(v)  wide = Expand(i, shape)  y = ScatterElements(x, wide, v) }"""
        )
    )
    inputs = {"x": normal(4, 3), "i": np.array([[9], [0]]), "v": normal(2, 0)}
    np.testing.assert_array_equal(Reference(graph).run(inputs)["y"], inputs["x"])


def test_the_converted_model_counts_negative_rows_from_the_end():
    graph, inputs = scatter(updates="ConstantOfShape(shape)"), feed(30, 12)
    assert (inputs["i"] < 0).any()
    converted = onnxtrt.convert(graph.to_proto(), inputs, fallback=False)
    np.testing.assert_array_equal(converted(**inputs)["y"], Reference(graph).run(inputs)["y"])
