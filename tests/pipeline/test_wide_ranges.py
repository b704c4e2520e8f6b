"""Where the largest shapes are not run, the engines must take them all the same."""

import numpy as np
import pytest
import torch

import onnxtrt
from onnxtrt.onnx_source import open_onnx
from onnxtrt.samples import capacity
from onnxtrt.samples.capacity import Cost
from tests.graphs import normal, proto

pytestmark = pytest.mark.filterwarnings("ignore:.*there is no GPU")
SHAPES = {"x": ((1, 8), (2, 8), (5000, 8))}
X, TOP = torch.from_numpy(normal(2, 8)), torch.from_numpy(normal(5000, 8))


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    monkeypatch.setattr(capacity, "budget", lambda device: Cost(2e5, 1e9))


def largest_inputs(converted):
    """For each engine, the largest shapes that it takes."""
    segments = [segment for runner in converted._runners for segment in runner.part.segments if segment.plan]
    widest = [max(segment.profiles, key=lambda profile: profile.width) for segment in segments]
    return [[high for _, _, high in profile.shapes.values()] for profile in widest]


def assert_capped(converted):
    assert "Not checked on the largest shapes: they need more memory" in str(converted.report)
    assert all("largest shapes" not in stage.trials for stage in converted.report.stages)


def test_an_engine_behind_another_segment_takes_the_top_of_the_range():
    text = """(float[n, 8] x) => (y) {
        a = MatMul(x, w)  b = Concat<axis=0>(a, a)  c = Reshape(b, squares)  d = Add(c, eye)
        s = Cast<to=8>(d)  e = Cast<to=1>(s)  f = Reshape(e, rows)  y = Gemm(f, w) }"""
    model = proto(text, w=normal(8, 8) / 20, eye=4 * np.eye(2, dtype=np.float32), squares=[-1, 2, 2], rows=[-1, 8])
    converted = onnxtrt.convert(model, X.numpy(), shapes=SHAPES)
    assert_capped(converted)
    assert largest_inputs(converted) == [[(5000, 8)], [(20_000, 2, 2)]]


def test_a_fused_attention_counts_with_its_scores():
    model = proto("(float[1, 2, n, 2] x) => (y) { y = Attention(x, x, x) }", opset=23)
    shapes = {"x": ((1, 2, 1, 2), (1, 2, 4, 2), (1, 2, 300, 2))}
    assert_capped(onnxtrt.convert(model, normal(1, 2, 4, 2), shapes=shapes))


def test_a_rewrite_that_needs_the_largest_size_gets_the_true_one():
    """TensorRT's TopK stops at k = 3840, which no trial reaches."""
    text = "(float[n] x) => (y, i) { a = Concat<axis=0>(x, x)  k = Shape(x)  y, i = TopK(a, k) }"
    converted = onnxtrt.convert(proto(text), normal(4), shapes={"x": ((1,), (4,), (4000,))})
    assert_capped(converted)
    x = normal(4000)
    np.testing.assert_array_equal(converted(x)["y"], np.sort(np.tile(x, 2))[::-1][:4000])
    assert any("top" in rewrite.name for rewrite in converted.report.rewrites)


def test_a_branch_that_only_huge_inputs_take_is_reported_and_not_run():
    text = """(float[n, 8] x) => (y) { s = Shape<end=1>(x)  c = Greater(s, huge)
        y = If(c) <then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Tanh(x) }> }"""
    part = open_onnx(proto(text, huge=[4000]), X.numpy(), SHAPES)
    assert max(len(trial.feed["x"]) for trial in part.trials) < 1000
    assert any("branch" in note for note in part.notes)
