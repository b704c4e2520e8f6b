import numpy as np
import pytest

import onnxtrt
from onnxtrt.tools.diff import diff
from tests.graphs import network, normal
from tests.validating.support import layers

LINEAR = "({0}[n,8] {1}) => ({0}[n,8] {2}) {{ {2} = MatMul({1}, w) }}"
SHAPES = {"x": ((1, 8), (2, 8), (4, 8))}


@pytest.fixture
def compare(tmp_path):
    def run(reference, candidate, **options):
        reference.save(tmp_path / "a.onnx")
        candidate.save(tmp_path / "b.onnx")
        return diff(tmp_path / "a.onnx", tmp_path / "b.onnx", **options)

    return run


def linear(kind="float", x="x", y="y", seed=0):
    return network(LINEAR.format(kind, x, y), w=normal(8, 8, seed=seed, dtype="f" if kind == "float" else "e"))


def test_equal_files_pass_with_a_flat_profile(compare):
    report = compare(layers(5), layers(5))
    assert report.passed
    assert not report.engine_checked
    assert [error.error for error in report.error_profile] == [0] * 15


def test_one_changed_weight_in_fifty_layers_is_named(compare, tmp_path):
    report = compare(layers(50), layers(50, w31=normal(8, 8, seed=31) / 7), reproducer=tmp_path / "case")
    assert not report.passed
    assert report.stages[0].verdict == "wrong"
    assert [found.first.node.name for found in report.divergences] == ["matmul31"]
    assert (tmp_path / "case" / "model.onnx").exists()


def test_the_tolerance_is_the_users_however_tight(compare):
    nearly = layers(3, w1=normal(8, 8, seed=1) / 8.0001)
    assert compare(layers(3), nearly).passed
    assert compare(layers(3), nearly, tolerance=1e-7).divergences[0].first.node.name == "matmul1"


def test_other_names_and_half_types_are_matched_and_noted(compare):
    report = compare(linear(), linear("float16", "in", "out"), shapes=SHAPES)
    assert report.passed
    assert 0 < report.stages[0].outputs[0].error < 2e-3
    assert "'out' is taken for 'y'" in " ".join(report.notes)
    assert "float16, not float32" in " ".join(report.notes)


def test_overflow_in_a_half_file_is_not_hidden(compare):
    text = "({0}[4] x) => ({0}[4] y) {{ [square] s = Mul(x, x) [back] y = Div(s, x) }}"
    report = compare(network(text.format("float")), network(text.format("float16")), inputs=[np.full(4, 300, "f")])
    assert not report.passed
    assert report.divergences[0].first.node.name == "square"


def test_a_missing_output_fails(compare):
    both = network("(float[2] x) => (float[2] a, float[2] b) { a = Relu(x) b = Neg(x) }")
    report = compare(both, network("(float[2] x) => (float[2] a) { a = Relu(x) }"))
    assert [(row.passed, row.note) for row in report.stages[0].outputs] == [(True, ""), (False, "it is missing")]


def test_a_candidate_that_fails_at_one_size_is_traced_to_the_node(compare):
    text = "(float[n,8] x) => (float[n,8] y) { a = Relu(x) [fold] b = Reshape(a, shape) y = Neg(b) }"
    report = compare(network(text, shape=[-1, 8]), network(text, shape=[2, 8]), shapes=SHAPES)
    assert not report.passed
    assert report.divergences[0].first.node.name == "fold"


def test_files_with_other_inputs_are_refused(compare):
    with pytest.raises(onnxtrt.InputError, match=r"takes \['p', 'q'\]"):
        compare(layers(1), network("(float[2] p, float[2] q) => (float[2] y) { y = Add(p, q) }"))


def test_a_saved_model_is_compared_over_its_own_range(tmp_path):
    linear().save(tmp_path / "same.onnx")
    linear(seed=1).save(tmp_path / "other.onnx")
    converted = onnxtrt.convert(tmp_path / "same.onnx", shapes=SHAPES)
    converted.save(tmp_path / "net.onnxtrt")
    report = diff(tmp_path / "same.onnx", tmp_path / "net.onnxtrt")
    assert report.passed
    assert "largest shapes" in report.stages[0].trials
    assert report.engine_checked == converted.report.engine_checked
    assert diff(tmp_path / "other.onnx", tmp_path / "net.onnxtrt").divergences[0].first.node.op == "MatMul"
