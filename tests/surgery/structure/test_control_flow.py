import numpy as np
import onnx
import pytest

from onnxtrt import InputError
from onnxtrt.core.network import MAX_NESTING
from onnxtrt.surgery import operate
from onnxtrt.surgery.structure import conditionals, loops, unrolling
from tests.graphs import from_proto, network, normal, proto
from tests.surgery.structure.common import ints, repaired
from tests.surgery.support import assert_declines, assert_fires, operators

CONSTANTS = {
    "first": ints(0),
    "one": ints(1),
    "three": np.int64(3),
    "never": np.int64(0),
    "many": np.int64(10**6),
    "forever": np.int64(2**63 - 1),
    "yes": np.array(True),
    "limit": np.float32(40),
}


def rows(*counts):
    return [{"x": np.abs(normal(count, 4))} for count in counts]


def choice(then, otherwise, size="Shape<end=1>(x)", after="y = Neg(r)"):
    text = f"""(float[n,4] x) => (y) {{ s = {size} c = Equal(s, one)
        r = If(c) <then_branch = a () => (t) {{ t = {then} }}, else_branch = b () => (e) {{ e = {otherwise} }}>
        {after} }}"""
    return network(text, **CONSTANTS)


def test_an_if_on_a_static_size_is_inlined():
    after = repaired(choice("Squeeze(x, one)", "Relu(x)", "Shape<start=1>(x)"), *rows(1, 3))
    assert operators(after) == ["Relu", "Neg"]


def test_an_if_on_a_dynamic_size_is_inlined_only_if_the_range_decides_it():
    before = choice("Squeeze(x, first)", "Relu(x)")
    assert "If" not in operators(assert_fires(conditionals.inline_decided_if, before, *rows(2, 5)))
    assert_declines(conditionals.inline_decided_if, before, *rows(1, 5))
    assert_declines(conditionals.run_both_branches, before, *rows(1, 5), reason="either may be taken")


@pytest.mark.parametrize(
    ("test", "left"),
    [("Greater(s, one)", "Abs"), ("Less(s, one)", "Relu"), ("Less(one, s) c = Not(d)", "Relu"), ("Less(s, s)", "Relu")],
)
def test_comparisons_of_a_size_are_decided_by_its_range(test, left):
    text = f"""(float[n,4] x) => (y) {{ s = Shape<end=1>(x) {"d" if "Not" in test else "c"} = {test}
        y = If(c) <then_branch = a () => (t) {{ t = Abs(x) }}, else_branch = b () => (e) {{ e = Relu(x) }}> }}"""
    assert operators(repaired(network(text, **CONSTANTS), *rows(2, 5))) == [left]


@pytest.mark.parametrize("then", ["Concat<axis=1>(x, x)", "Add(x, limit)"])
def test_both_branches_of_a_rejected_if_run_and_one_is_selected(then):
    assert "If" not in operators(assert_fires(conditionals.run_both_branches, choice(then, "Relu(x)"), *rows(1, 3)))


def test_a_branch_that_could_fail_is_not_run_regardless():
    before = choice("Add(x, other)", "Relu(x)", "Shape<end=1>(x) other = Transpose(x)")
    assert_declines(conditionals.run_both_branches, before, reason="may fail")


def test_an_if_that_chooses_a_shape_becomes_where():
    assert_declines(conditionals.select_sizes, choice("Abs(x)", "Relu(x)"))
    assert_fires(
        conditionals.select_sizes, choice("Add(s, s)", "Identity(s)", after="y = Expand(limit, r)"), *rows(1, 3)
    )


def test_sequences_of_equal_length_pass_through_an_if():
    pair = "Shape<end=1>(x) m = Neg(x)"
    before = choice("SequenceConstruct(x, m)", "SequenceConstruct(m, m)", pair, "y = ConcatFromSequence<axis=1>(r)")
    assert_fires(conditionals.split_sequences_of_if, before, *rows(1, 3))


def loop(limits, step, outputs="y, z"):
    """`step` makes the next `w` from `v`, the condition `go` and the collected `o`."""
    text = f"""(float[n,4] x) => ({outputs}) {{ s = Shape<end=1>(x) count = Squeeze(s)
        y, z = Loop({limits}, x) <body = b (int64 i, bool c, float[] v) => (bool go, w, o) {{ {step} }}> }}"""
    return network(text, **CONSTANTS)


COUNTED = "w = Add(v, x) o = Neg(w) go = Identity(c)"
UNTIL = "f = Cast<to=1>(i) w = Add(v, f) o = Neg(w) sum = ReduceSum<keepdims=0>(w) go = Less(sum, limit)"
GROWING = "w = Concat<axis=0>(v, x) o = Neg(x) go = Identity(c)"


@pytest.mark.parametrize("limits", ["count, yes", 'three, ""'])
def test_a_counted_loop_stays_a_loop_without_a_condition(limits):
    after = assert_fires(loops.simplify_loops, loop(limits, COUNTED), *rows(1, 3))
    assert [node.input[1] for node in after.nodes if node.op_type == "Loop"] == [""]


@pytest.mark.parametrize("limits", ['"", yes', "forever, yes", 'forever, ""'])
def test_a_loop_without_a_limit_gets_its_step_number_from_a_counter(limits):
    assert_fires(loops.count_loop_steps, loop(limits, UNTIL, "y"), *rows(1, 3))


def test_what_a_loop_collects_is_cut_to_the_steps_that_ran():
    after = assert_fires(loops.count_loop_steps, loop("many, yes", UNTIL), *rows(1, 3))
    assert operators(operate(after).network).count("Slice") == 1


def test_a_loop_whose_shapes_change_is_unrolled_and_a_steady_one_is_not():
    assert "Loop" not in operators(
        assert_fires(unrolling.unroll_changing_loop, loop("three, yes", GROWING), *rows(1, 3))
    )
    assert_declines(unrolling.unroll_changing_loop, loop("three, yes", COUNTED))


def test_a_loop_of_no_steps_gives_its_first_values():
    assert operators(repaired(loop("never, yes", COUNTED, "y"), *rows(2))) == ["Identity"]


def test_a_loop_that_runs_no_step_collects_rows_of_the_declared_shape():
    text = """(float[5] x, int64 steps) => (y) { y = Loop(steps, yes)
        <body = b (int64 i, bool c) => (bool go, float[1] o)
        { go = Identity(c) from = Unsqueeze(i, first) until = Add(from, one) o = Slice(x, from, until) }> }"""
    feeds = [{"x": normal(5), "steps": np.array(steps)} for steps in (0, 3)]
    repaired(network(text, **CONSTANTS), *feeds, builds=False)


def test_a_rejected_loop_is_unrolled_if_its_count_is_known_and_modest():
    assert_fires(unrolling.unroll, loop("three, yes", COUNTED), *rows(1, 3))
    assert_declines(unrolling.unroll, loop("count, yes", COUNTED), reason="not a constant")
    assert_declines(unrolling.unroll, loop("three, yes", UNTIL), reason="not a constant")
    assert_declines(unrolling.unroll, loop("many, yes", COUNTED), reason="would pass the limit")


def appending(count, start, step):
    text = f"""(float[n,4] x) => (y) {{ s = Shape<end=1>(x) count = Squeeze(s) top = Gather(x, never) list = {start}
        full = Loop({count}, yes, list) <body = b (int64 i, bool c, seq(float[]) v) => (bool go, seq(float[]) w) {{
            go = Identity(c) {step} w = SequenceInsert(v, item) }}>
        y = ConcatFromSequence<axis=0>(full) }}"""
    return network(text, **CONSTANTS)


@pytest.mark.parametrize("start", ["SequenceEmpty()", "SequenceConstruct(top)"])
def test_a_list_that_grows_by_one_tensor_a_step_becomes_a_scan_output(start):
    after = assert_fires(loops.collect_appended_tensors, appending("count", start, "item = Gather(x, i)"), *rows(1, 3))
    assert "Loop" in operators(after)


def test_a_list_of_tensors_of_different_shapes_is_unrolled_instead():
    before = appending("three", "SequenceEmpty()", "end = Unsqueeze(i, first) item = Slice(x, first, end)")
    assert_declines(loops.collect_appended_tensors, before)
    assert "Loop" not in operators(repaired(before, *rows(3, 5)))


def scan(length, settings):
    text = f"""(float[4] h, float[{length},4] x) => (y, z) {{ y, z = Scan(h, x) <num_scan_inputs=1, {settings},
        body = b (float[4] a, float[4] e) => (float[4] sum, float[4] out) {{ sum = Add(a, e) out = Tanh(sum) }}> }}"""
    return network(text)


@pytest.mark.parametrize(
    "settings", ["scan_input_directions=[1]", "scan_output_directions=[1], scan_output_axes=[1]", "scan_input_axes=[1]"]
)
def test_a_rejected_scan_is_unrolled(settings):
    assert_fires(unrolling.unroll, scan(4, settings), {"h": normal(4), "x": normal(4, 4)})


def test_negative_axes_of_a_scan_are_counted_from_the_front():
    feeds = [{"h": normal(4)} | feed for feed in rows(1, 3)]
    assert_fires(loops.count_scan_axes_from_front, scan("n", "scan_output_axes=[-1]"), *feeds)
    assert_declines(loops.count_scan_axes_from_front, scan("n", "scan_output_axes=[1]"))


def nested(depth):
    model = proto("(float[3] x, bool c) => (y) { y = Neg(x) }")
    other = proto("() => (e) { e = Abs(x) }").graph
    for _ in range(depth):
        inner = onnx.helper.make_graph(model.graph.node, "inner", [], model.graph.output)
        del model.graph.node[:]
        model.graph.node.append(onnx.helper.make_node("If", ["c"], ["y"], then_branch=inner, else_branch=other))
    return from_proto(model)


def test_bodies_may_nest_to_the_limit_and_no_deeper():
    assert operators(operate(nested(MAX_NESTING)).network).count("If") == MAX_NESTING
    with pytest.raises(InputError, match="nested more than"):
        operate(nested(MAX_NESTING + 1))


def test_a_body_that_does_not_fit_its_node_is_bad_input():
    text = """(float[3] x, bool c) => (y, z) {
        y, z = If(c) <then_branch = a () => (t) { t = Neg(x) }, else_branch = b () => (e) { e = Abs(x) }> }"""
    with pytest.raises(InputError, match="do not match"):
        operate(network(text))
