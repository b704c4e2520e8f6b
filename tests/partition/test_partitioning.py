"""Unique, which TensorRT lacks and no rewrite replaces, stands for any operator that must fall back."""

import numpy as np
import onnxruntime
import pytest

import onnxtrt
from onnxtrt import surgery
from onnxtrt.core.network import Origin
from tests.graphs import integers, normal, proto


def backends(converted):
    return [segment["backend"] for segment in converted.report.to_dict()["segments"]]


def assert_right(converted, model, *feeds):
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    for feed in feeds:
        for got, want in zip(converted(**feed).values(), session.run(None, feed), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-2, atol=1e-2, strict=True)


def test_one_operator_costs_one_segment_and_is_explained():
    model = proto(
        """(float[8,4] x) => (float[n,4] y) {
            a = MatMul(x, w)  r = Round(a)  [distinct] u = Unique<axis=0>(r)  y = MatMul(u, w) }""",
        w=np.eye(4, dtype=np.float32),
    )
    Origin("head", "net.py:9: x.unique(dim=0)").stamp(model.graph.node[2])
    feeds = [{"x": integers(0, high, 8, 4).astype(np.float32)} for high in (2, 1, 50)]
    converted = onnxtrt.convert(model, feeds[0])
    assert backends(converted) == ["tensorrt", "torch", "tensorrt"]
    report = converted.report.to_dict()
    (node,) = report["segments"][1]["nodes"]
    assert (node["name"], node["module"], node["source"]) == ("distinct", "head", "net.py:9: x.unique(dim=0)")
    assert node["reason"] and 0.8 < report["tensorrt_share"] < 1
    assert_right(converted, model, *feeds)


def test_refused_nodes_side_by_side_cost_no_extra_engines():
    branches = " ".join(f"a{i} = Add(x, c{i})  u{i} = Unique(a{i})  s{i} = ReduceSum(u{i})" for i in range(6))
    total = ", ".join(f"s{i}" for i in range(6))
    model = proto(
        f"(int64[9] x) => (int64[6] y) {{ {branches}  y = Concat<axis=0>({total}) }}",
        **{f"c{i}": np.int64(i + 1) for i in range(6)},
    )
    converted = onnxtrt.convert(model, {"x": integers(0, 5, 9)})
    assert backends(converted) == ["tensorrt", "torch", "tensorrt"]
    assert int(converted.report.environment["builds"]) <= 4
    assert_right(converted, model, {"x": integers(0, 50, 9)})


def test_without_fallback_every_offender_is_listed():
    model = proto(
        """(int64[9] x) => (int64[n] y) {
            [first] a = Unique(x)  b = Div(a, two)  [second] c = Unique(b)  y = Neg(c) }""",
        two=np.int64(2),
    )
    with pytest.raises(onnxtrt.ConversionError, match=r"(?s)'first'.*'second'.*fallback=True") as caught:
        onnxtrt.convert(model, {"x": integers(0, 9, 9)}, fallback=False)
    assert not caught.value.report.to_dict()["passed"]


def test_fallback_stays_forbidden_when_the_rewrites_for_speed_are_dropped(monkeypatch):
    monkeypatch.setattr(surgery, "_user_passes", [])
    onnxtrt.register_pass("Unique", kind="for speed")(lambda node, op: op.Neg(node.inputs[0]))
    model = proto("(int64[9] x) => (int64[n] y) { a = Abs(x)  y = Unique(a) }")
    with pytest.raises(onnxtrt.ConversionError, match=r"(?s)Unique.*fallback=True"):
        onnxtrt.convert(model, {"x": integers(0, 5, 9)}, fallback=False)


def test_inner_ranges_follow_from_the_inputs_and_sizes_are_not_passed_as_values():
    model = proto(
        """(float[n,4] x, int64[5] ids) => (float[n,2,2] y) {
            a = Relu(x)  u = Unique(ids)  m = ReduceMax(u)  f = Cast<to=1>(m)  b = Mul(a, f)
            n = Shape<end=1>(x)  s = Concat<axis=0>(n, rest)  y = Reshape(b, s) }""",
        rest=np.array([2, 2]),
    )
    feeds = [{"x": normal(rows, 4), "ids": integers(1, 9, 5)} for rows in (3, 1, 7)]
    converted = onnxtrt.convert(model, feeds[0], shapes={"x": ((1, 4), (3, 4), (7, 4))})
    assert backends(converted) == ["torch", "tensorrt"]
    assert_right(converted, model, *feeds)


def test_sizes_that_depend_on_the_data_may_be_empty_or_larger_than_any_seen():
    model = proto(
        """(float[400] x) => (float[n] y) { m = Greater(x, limit)  k = Compress(x, m)  y = Sqrt(k) }""",
        limit=np.float32(2.5),
    )
    sample = normal(400)
    converted = onnxtrt.convert(model, {"x": sample})
    assert_right(converted, model, {"x": sample}, {"x": -np.abs(sample)}, {"x": np.abs(sample) + 3})


def test_a_size_read_from_data_is_found_by_bisection():
    chain = " ".join(f"t{i + 1} = Sin(t{i})" for i in range(40))
    model = proto(
        f"""(float[6] t0, int64[2] s) => (float[a,b] y) {{ {chain}  [resize] r = Reshape(t40, s)  y = Exp(r) }}"""
    )
    converted = onnxtrt.convert(model, {"t0": normal(6), "s": np.array([2, 3])})
    (outside,) = [segment for segment in converted.report.segments if segment.backend != "tensorrt"]
    assert [node.name for node in outside.nodes] == ["resize"]
    assert_right(converted, model, {"t0": normal(6), "s": np.array([6, 1])})


def test_a_foreign_operator_never_reaches_the_parser():
    model = proto("(float[2,8] x) => (float[2,8] y) { a = Abs(x)  y = com.microsoft.Trilu(a) }")
    converted = onnxtrt.convert(model, {"x": normal(2, 8)})
    assert_right(converted, model, {"x": normal(2, 8, seed=1)})
    for segment in converted._runners[0].part.segments:
        assert segment.backend != "tensorrt" or not any(node.domain for node in segment.network.nodes)


def test_a_model_in_several_segments_is_not_saved_as_a_bare_plan(tmp_path):
    model = proto("(int64[9] x) => (int64[n] y) { a = Neg(x)  y = Unique(a) }")
    converted = onnxtrt.convert(model, {"x": integers(0, 9, 9)})
    with pytest.raises(onnxtrt.ConversionError, match=r"\.onnxtrt"):
        converted.save(tmp_path / "model.engine")
    assert not list(tmp_path.iterdir())
