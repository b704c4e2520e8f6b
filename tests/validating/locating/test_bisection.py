import numpy as np
import onnx
import pytest

from onnxtrt import ConversionError
from onnxtrt.reference.runner import Reference
from onnxtrt.validating.locating.bisection import error_profile, locate
from onnxtrt.validating.locating.reproducer import save_reproducer
from tests.graphs import from_proto, network, normal
from tests.validating.support import layers

FEED = {"x": normal(4, 8)}
OTHER = normal(8, 8, seed=99) / 8


def on_cpu(piece):
    return Reference(piece).run


@pytest.mark.parametrize("layer", [0, 7, 19])
@pytest.mark.parametrize("prefix", ["", "other_"])
def test_a_changed_weight_is_found_by_name_or_by_structure(layer, prefix):
    pieces = []

    def run(piece):
        pieces.append(piece)
        return on_cpu(piece)

    found = locate(layers(20), layers(20, prefix, **{f"w{layer}": OTHER}), run, FEED, 1e-3)
    assert found.nodes == [f"{prefix}matmul{layer}"]
    assert found.first.tensor == f"{prefix}m{layer}"
    assert all((error.error > 0) == (error.position >= found.first.position) for error in found.profile)
    assert len(pieces) <= 14
    assert max(len(piece.output_names) for piece in pieces) <= 2


def test_nothing_is_found_in_a_right_candidate():
    assert locate(layers(3), layers(3), on_cpu, FEED, 1e-3) is None


def test_the_first_of_two_faults_is_found():
    assert locate(layers(9), layers(9, w2=OTHER, w6=OTHER * 5), on_cpu, FEED, 1e-3).nodes == ["matmul2"]


def test_a_changed_operator_is_found_between_files_that_share_no_names():
    candidate = layers(9, "other_")
    candidate.nodes[13].op_type = "Sigmoid"
    assert locate(layers(9), candidate, on_cpu, FEED, 1e-3).nodes == ["other_tanh4"]


def test_a_difference_that_does_not_reach_the_output_is_not_blamed():
    text = """(float[4,8] x) => (float[4,8] y) {
        [shift] a = Add(x, shift) [softmax] b = Softmax(a) [gain] c = Mul(b, gain) [tanh] y = Tanh(c) }"""
    reference = network(text, shift=np.float32(0), gain=np.float32(1))
    candidate = network(text, shift=np.float32(9), gain=np.float32(2))
    assert locate(reference, candidate, on_cpu, FEED, 1e-3).nodes == ["gain"]


def fusing(piece):
    """Like a builder whose kernel for one fused run of three nodes is wrong. An output in between stops the fusion."""
    together = {"matmul4", "tanh4", "add4"} <= {node.name for node in piece.nodes}
    if together and {"m4", "t4"}.isdisjoint(piece.output_names):
        piece = piece.copy()
        next(node for node in piece.nodes if node.name == "tanh4").op_type = "Relu"
    return on_cpu(piece)


def test_a_fault_that_needs_several_nodes_together_names_them_all():
    found = locate(layers(9), layers(9), fusing, FEED, 1e-3)
    assert found.nodes == ["matmul4", "tanh4", "add4"]
    assert found.first.node.name == "add4"


def test_pieces_that_cannot_be_built_are_cut_elsewhere():
    def fussy(piece):
        if piece.nodes[-1].op_type == "MatMul":
            raise ConversionError("cannot be built")
        return on_cpu(piece)

    assert locate(layers(9), layers(9, w5=OTHER), fussy, FEED, 1e-3).nodes == ["matmul5", "tanh5"]


def test_a_spent_budget_leaves_a_wider_group_that_holds_the_fault():
    found = locate(layers(20), layers(20, w7=OTHER), on_cpu, FEED, 1e-3, budget=3)
    assert "matmul7" in found.nodes
    assert len(found.nodes) == 30


def test_a_wrong_shape_and_a_wrong_index_are_traced():
    text = """(float[4,8] x) => (int64[] y) {
        [relu] a = Relu(x) [pad] b = Pad(a, pads) [pick] c = ArgMax<axis=%d>(b) [neg] y = Neg(c) }"""
    reference = network(text % 0, pads=[0, 1, 0, 0])
    assert locate(reference, network(text % 0, pads=[0, 1, 0, 1]), on_cpu, FEED, 0).nodes == ["pad"]
    assert locate(reference, network(text % 1, pads=[0, 1, 0, 0]), on_cpu, FEED, 0).nodes == ["pick"]


def test_nodes_with_several_outputs_and_sizes_worked_out_at_run_time_can_be_cut():
    text = """(float[n,8] x) => (float[n,8] y) {
        s = Shape(x) a, b = Split<axis=1, num_outputs=2>(x) [gain] c = Mul(a, gain) d = Tanh(b)
        e = Concat<axis=0>(c, d) y = Reshape(e, s) }"""
    found = locate(network(text, gain=np.float32(1)), network(text, gain=np.float32(2)), on_cpu, FEED, 1e-3)
    assert found.nodes == ["gain"]


def test_the_profile_is_bounded_and_rises_at_the_fault():
    profile = error_profile(layers(40), layers(40, w20=OTHER), FEED, points=30)
    assert len(profile) == 30
    assert profile[-1].tensor == "y"
    assert all((error.error > 0) == (error.position >= 60) for error in profile)


def test_the_reproducer_is_small_valid_and_shows_the_fault(tmp_path):
    path = save_reproducer(tmp_path / "case", locate(layers(9), layers(9, w5=OTHER), on_cpu, FEED, 1e-3))
    model = onnx.load(path)
    onnx.checker.check_model(model)
    assert [node.name for node in model.graph.node] == ["matmul5"]
    feed, expected = (dict(np.load(path.with_name(name))) for name in ("inputs.npz", "expected.npz"))
    np.testing.assert_allclose(expected["m5"], feed["h5"] @ (normal(8, 8, seed=5) / 8), atol=1e-5)
    assert np.abs(Reference(from_proto(model)).run(feed)["m5"] - expected["m5"]).max() > 0.1
