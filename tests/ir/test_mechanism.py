import numpy as np
import pytest

from docs import rewrite_table
from onnxtrt import ConversionError, InputError, surgery
from onnxtrt.core.network import Origin, all_nodes
from onnxtrt.ir.emit import Decline
from onnxtrt.ir.passes import Context, Kind, rewrite
from onnxtrt.surgery import operate
from onnxtrt.surgery.order import ORDER
from tests.graphs import network, normal
from tests.surgery.support import assert_builds, assert_same, operators


@rewrite("Relu", kind=Kind.ALWAYS)
def relu_as_max(node, op):
    """Relu as Max."""
    return op.Max(node.inputs[0], 0)


@rewrite("Neg", kind=Kind.WHEN_REJECTED)
def neg_as_mul(node, op):
    if op.rank(node.inputs[0]) > 1:
        raise Decline("too many axes")
    return op.Mul(node.inputs[0], -1)


BRANCHES = """(float[3] x, bool c) => (float[3] y) {
    a = Relu(x)
    y = If(c) <then_branch = t () => (float[3] r) { r = Relu(x) }, else_branch = e () => (float[3] r) { r = Neg(a) }>
}"""


def test_a_rewrite_reaches_into_bodies_and_is_reported():
    before = network(BRANCHES)
    outcome = operate(before, [relu_as_max])
    feeds = [{"x": normal(3), "c": np.array(flag)} for flag in (True, False)]
    assert operators(outcome.network) == ["Max", "If", "Max", "Neg"]
    assert [(entry.name, entry.count, entry.summary) for entry in outcome.rewrites] == [
        ("relu_as_max", 2, "Relu as Max.")
    ]
    assert_same(before, outcome.network, feeds)
    assert_builds(outcome.network, feeds)


def test_new_nodes_keep_the_provenance_and_tensor_names_of_the_old():
    before = network("(float[3] x) => (float[3] y) { a = Relu(x)  y = Abs(a) }")
    Origin("block.act", "net.py:7: x.relu()").stamp(before.nodes[0])
    node = operate(before, [relu_as_max]).network.nodes[0]
    assert (Origin.of(node), list(node.output)) == (Origin("block.act", "net.py:7: x.relu()"), ["a"])


def test_a_when_rejected_rewrite_touches_only_rejected_nodes_and_says_why_it_declines():
    before = network("(float[3] x, float[2,2] m) => (a, b, c) { [p] a = Neg(x) [q] b = Neg(x) [r] c = Neg(m) }")
    outcome = operate(before, [neg_as_mul], rejected={"q", "r"})
    assert operators(outcome.network) == ["Neg", "Mul", "Neg"]
    assert outcome.declined == {"r": "neg_as_mul declined: too many axes"}


def test_a_foreign_operator_is_not_taken_for_the_standard_one():
    outcome = operate(network("(float[3] x) => (float[3] y) { y = my.ops.Relu(x) }"), [relu_as_max])
    assert not outcome.rewrites


def test_a_result_that_is_an_input_still_gives_the_named_output():
    passthrough = rewrite("Abs", kind=Kind.ALWAYS)(lambda node, op: node.inputs[0])
    after = operate(network("(float[3] x) => (float[3] y) { y = Abs(x) }"), [passthrough]).network
    assert (operators(after), after.output_names) == (["Identity"], ["y"])


def test_every_node_gets_a_name_of_its_own():
    names = [node.name for node in all_nodes(operate(network(BRANCHES), []).network.nodes)]
    assert all(names) and len(set(names)) == 4


def test_large_weights_are_shared_not_copied():
    before = network("(float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    after = operate(before, []).network
    assert after.weights["w"] is before.weights["w"]
    assert_same(before, after, [{"x": normal(1, 64)}])
    assert_builds(after, [{"x": normal(1, 64)}])


@pytest.mark.parametrize(
    ("nodes", "words"),
    [("a = Neg(y) y = Neg(a)", "cycle"), ("y = Neg(ghost)", "'ghost'"), ("y = Neg(x) y = Abs(x)", "twice")],
)
def test_a_malformed_graph_is_bad_input(nodes, words):
    with pytest.raises(InputError, match=words):
        operate(network(f"(float[3] x) => (float[3] y) {{ {nodes} }}"), [])


def test_a_rewrite_that_raises_is_named():
    @rewrite("Abs", kind=Kind.ALWAYS)
    def clumsy(node, op):
        return node.inputs[5]

    with pytest.raises(ConversionError, match="clumsy"):
        operate(network("(float[3] x) => (float[3] y) { y = Abs(x) }"), [clumsy])


def test_a_pass_for_an_absent_operator_does_not_walk_the_graph(monkeypatch):
    monkeypatch.setattr(Context, "apply_rule", lambda *_: pytest.fail("walked"))
    assert not operate(network("(float[3] x) => (float[3] y) { y = Abs(x) }"), [relu_as_max]).rewrites


def test_a_long_chain_of_rewrites_that_wait_for_each_others_types_is_finished():
    def needs_rank(node, op):
        op.rank(node.inputs[0])
        return op.Neg(node.inputs[0])

    passes = [rewrite(name, kind=Kind.ALWAYS)(needs_rank) for name in ("my.ops.A", "my.ops.B")]
    nodes = " ".join(f"t{index + 1} = my.ops.{'AB'[index % 2]}(t{index})" for index in range(60))
    assert operators(operate(network(f"(float[3] t0) => (t60) {{ {nodes} }}"), passes).network) == ["Neg"] * 60


def test_a_registered_pass_sees_opset_20_and_is_reported(monkeypatch):
    monkeypatch.setattr(surgery, "_user_passes", [])

    @surgery.register_pass("Clip")
    def clip_as_max(node, op):
        return op.Max(node.inputs[0], op.known(node.inputs[1], "lower bound"))

    before = network("(float[3] x) => (float[3] y) { y = Clip<min=0.25>(x) }", 9)
    outcome = operate(before)
    assert "clip_as_max" in [entry.name for entry in outcome.rewrites]
    assert_same(before, outcome.network, [{"x": normal(3)}])


def test_a_pass_of_an_unknown_kind_is_bad_input():
    with pytest.raises(InputError, match="kind"):
        surgery.register_pass("Relu", kind="sometimes")


def test_a_pass_of_an_unknown_accuracy_is_bad_input():
    with pytest.raises(InputError, match="accuracy"):
        surgery.register_pass("Relu", accuracy="close")


def test_passes_have_different_names_as_the_report_lists_them_by_name():
    assert len({step.name for step in ORDER}) == len(ORDER)


def test_the_table_in_the_manual_is_current():
    page = rewrite_table.PAGE.read_text()
    assert page == rewrite_table.updated(page), "run: python -m docs.rewrite_table"
