"""`precision="int8"` and `"fp8"`, from the call to the report."""

import dataclasses
import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnxtrt
from onnxtrt.build import Builder
from onnxtrt.core.options import Options
from onnxtrt.pipeline import convert_with, converting, profiles
from onnxtrt.pipeline.job import open_job
from onnxtrt.pipeline.quantising.timing import in_fp16
from onnxtrt.pipeline.speedup import warn_if_slower
from onnxtrt.reference import open_reference
from onnxtrt.report.page import page
from onnxtrt.runtime import archive
from tests.graphs import from_proto, integers, network, normal, proto
from tests.pipeline import test_packing
from tests.quantisation.support import builds, calls, mlp, relative_error, residual

DATA, NEW = calls(16, 32, count=9), {"x": normal(16, 32, seed=99)}


@pytest.fixture(autouse=True)
def needs_int8():
    if not builds("MatMul"):
        pytest.skip("this TensorRT builds no Q/DQ nodes on this machine")


def convert(model=None, precision="int8", **options):
    return onnxtrt.convert(model or mlp(), DATA[0], precision=precision, **{"inputs": DATA[1:]} | options)


def error(fast, model=None, feed=NEW):
    return relative_error(fast(**feed)["y"], open_reference(from_proto(model or mlp())).run(feed)["y"])


def layers(report):
    return {layer.node.name: layer for layer in report.quantisation[0].layers}


@pytest.mark.parametrize(("name", "dtype", "limit"), [("int8", np.int8, 0.04), ("fp8", ml_dtypes.float8_e4m3fn, 0.12)])
def test_every_layer_is_quantised_and_the_rest_is_fp16(name, dtype, limit, tmp_path):
    if not builds("MatMul", dtype):
        pytest.skip(f"this card has no {name}")
    fast = convert(precision=name, shapes={"x": ((1, 32), (16, 32), (32, 32))})
    assert limit / 10 < error(fast) < limit
    (info,), (summary,) = fast.report.quantisation, fast.report.precision
    assert (info.precision, info.matrix_share, info.calibration_calls, info.lost) == (name, 1, 6, [])
    assert (summary.requested, summary.matrix_share, summary.kept) == (name, 1, [])
    assert all(0 < layer.sensitivity < limit for layer in info.layers)
    assert [layer.share for layer in info.layers] == pytest.approx(np.array([32 * 64, 64 * 48, 48 * 8]) / 5504)
    stages = {stage.name: stage for stage in fast.report.stages}
    assert stages["quantisation"].trials == stages["call"].trials == ["given input 5", "given input 9"]
    assert stages["quantisation"].outputs[0].cosine > 0.99 and stages["quantisation"].outputs[0].top1 > 0.8
    assert stages["engine"].reference.startswith("quantised graph")
    assert f"100% of the matrix arithmetic runs in {name}" in str(fast.report) and "Sensitivity" in page(fast.report)
    fast.save(tmp_path / "m.onnx")
    stored = {
        onnx.helper.tensor_dtype_to_np_dtype(t.data_type) for t in onnx.load(tmp_path / "m.onnx").graph.initializer
    }
    assert stored == {np.dtype(dtype), np.dtype(np.float16)}


@pytest.mark.parametrize("inputs", [[], [DATA[0]], [DATA[0], DATA[0]]], ids=["none", "the sample", "copies"])
def test_it_refuses_without_different_real_calls(inputs):
    with pytest.raises(onnxtrt.InputError, match=r"real data.*--inputs"):
        convert(inputs=inputs)


def test_a_made_up_sample_does_not_set_the_ranges():
    assert error(onnxtrt.convert(mlp(), {"x": 100 * NEW["x"]}, precision="int8", inputs=DATA)) < 0.04


def test_the_layer_that_hurts_goes_back_to_fp16():
    """Its input varies little about a large mean, which a bias then takes away."""
    text = """(float[n,32] x) => (float[n,8] y) {
        [first] a = MatMul(x, u) b = Add(a, mean) [second] c = Gemm(b, v, k) d = Relu(c) [third] y = MatMul(d, w) }"""
    v = normal(32, 32, seed=1) / 6
    model = proto(text, u=normal(32, 32) / 6, mean=np.float32(12), v=v, k=-12 * v.sum(0), w=normal(32, 8))
    fast = convert(model, tolerance=0.04)
    found = layers(fast.report)
    assert [layer.precision for layer in found.values()] == ["int8", "", "int8"]
    assert "went back to fp16" in found["second"].node.reason
    assert found["second"].sensitivity > 4 * found["first"].sensitivity and error(fast, model) < 0.04


def test_if_the_engines_miss_the_tolerance_more_layers_go_back(monkeypatch):
    answers = iter([False])
    meets = converting.meets_tolerance
    monkeypatch.setattr(converting, "meets_tolerance", lambda *given: next(answers, True) and meets(*given))
    second, first = convert(tolerance=0.04).report, convert(tolerance=0.04).report
    assert second.quantisation[0].matrix_share < first.quantisation[0].matrix_share == 1
    assert [stage.name for stage in second.stages].count("engine") == 1
    assert len(second.quantisation) == len(second.segments) == 1


def test_if_no_layer_can_stay_the_summary_says_so_first():
    report = convert(tolerance=5e-3).report
    assert report.quantisation[0].matrix_share == 0
    assert "int8 was asked for, but only 0%" in str(report).splitlines()[1]


def test_a_layer_that_the_user_names_is_left_alone():
    options = Options(precision="int8", inputs=DATA, layer_precisions={"first": "fp16", "third": "fp32"})
    found = layers(convert_with(mlp(), None, None, options).report)
    assert [layer.node.reason for layer in found.values()] == [
        "it was asked for in fp16",
        "",
        "it was asked for in fp32",
    ]


def test_convolutions_are_quantised_or_the_summary_says_that_tensorrt_does_not_build_them():
    data = calls(2, 16, 6, 6, count=5)
    fast = onnxtrt.convert(residual(), precision="int8", inputs=data[1:])
    assert error(fast, residual(), data[0]) < 0.05
    assert fast.report.quantisation[0].matrix_share == builds("Conv")
    assert ("does not build 2-D convolutions in int8" in str(fast.report).partition("\n\n")[0]) != builds("Conv")


def test_the_parser_sees_the_scales_of_a_large_model():
    text = "(float[1,8] x) => (float[1,2048] y) { v = DequantizeLinear(w, s) h = MatMul(x, v) y = Add(h, big) }"
    weights = {"w": np.ones((8, 2048), np.int8), "s": np.ones(2048, np.float32), "big": np.ones((2100, 2048), "f")}
    with Builder() as builder:
        assert builder.parse(network(text.replace("[1,2048]", "[2100,2048]"), **weights)) is None


def test_the_cache_keeps_the_choice_and_the_call_is_checked_again(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXTRT_CACHE", str(tmp_path))
    first, second = convert(), convert()
    assert second.report.environment["builds"] == "0" and "quantise" not in second.report.seconds
    assert second.report.quantisation == first.report.quantisation and second.report.stages[-1].outputs[0].top1
    np.testing.assert_array_equal(second(**NEW)["y"], first(**NEW)["y"])
    assert "quantise" in convert(inputs=DATA[2:]).report.seconds


def test_fixed_profiles_and_a_rebuild_keep_the_quantisation(monkeypatch, tmp_path):
    monkeypatch.setattr(profiles, "can_check_profiles", lambda job: True)
    fast = convert(shapes={"x": ((1, 32), (16, 32), (64, 32))}, tolerance=0.1)
    assert fast.report.profiles[0].padded
    fast.save(path := tmp_path / "m.onnxtrt")
    saved = archive.read(path)
    archive.write(path, dataclasses.replace(saved, platform={**saved.platform, "gpu": "An older card"}))
    with pytest.warns(RuntimeWarning, match="built again"):
        loaded = onnxtrt.load(path)
    assert loaded.report.quantisation[0].layers == fast.report.quantisation[0].layers
    assert loaded.report.quantisation[0].calibration_calls == 6
    assert all(row.tolerance < 0.1 for row in loaded.report.stages[-2].outputs)
    assert 4e-3 < error(loaded, feed={"x": NEW["x"][:11]}) < 0.04


def test_quantised_layers_work_on_packed_texts(monkeypatch):
    monkeypatch.setattr(profiles, "can_check_profiles", lambda job: True)
    monkeypatch.setattr(profiles.packed, "_LEAST_LOAD", 0)
    data = [test_packing.SAMPLE | {"ids": integers(0, 30, 4, 8, seed=seed)} for seed in range(9)]
    fast = onnxtrt.convert(test_packing.encoder(), shapes=test_packing.SHAPES, precision="int8", inputs=data)
    assert fast.report.profiles[0].packed and fast.report.quantisation[0].matrix_share > 0
    assert 1e-3 < error(fast, test_packing.encoder(), data[0]) < 0.1


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(32, 32), nn.ReLU()), nn.Linear(32, 8)

    def forward(self, x):
        hidden = self.body(x)
        return self.head(hidden[: 2 + len(str(int(hidden.max() > -1)))])


def test_the_parts_of_a_model_that_keeps_python_are_quantised():
    torch.manual_seed(0)
    model, (x, *data) = Branching().eval(), torch.randn(9, 16, 32)
    fast = onnxtrt.convert(model, x, precision="int8", inputs=data)
    assert [(q.part, q.matrix_share, q.calibration_calls) for q in fast.report.quantisation] == [
        ("body", 1, 6),
        ("head", 1, 6),
    ]
    assert fast.report.stages[-1].trials == [f"inputs[{number}]" for number in range(8)]
    assert 1e-3 < relative_error(fast(x).cpu(), model(x).detach().numpy()) < 0.05


def test_the_rival_in_fp16_has_the_same_layers_and_no_quantisers():
    (segment,) = convert()._runners[0].part.segments
    with open_job("rival", Options(), torch.device("cpu")) as job:
        rival = in_fp16(job, segment)
    assert [node.op_type for node in rival.network.nodes if node.op_type != "Cast"] == [
        n.op_type for n in mlp().graph.node
    ]
    assert rival.plan.data != segment.plan.data and {w.dtype.name for w in rival.network.weights.values()} == {
        "float16"
    }
    want = open_reference(from_proto(mlp())).run(NEW)["y"]
    assert relative_error(open_reference(rival.network).run(NEW)["y"], want) < 0.02


@pytest.mark.parametrize(("ms", "is_told"), [(2.0, True), (0.5, False)])
def test_the_user_is_told_when_fp16_would_be_faster(ms, is_told):
    report = convert().report
    report.quantisation[0].quantised_ms, report.quantisation[0].fp16_ms = ms, 1.0
    assert ("fp16 would be faster" in str(report).partition("\n\n")[0]) == is_told
    assert ("fp16 would be faster" in page(report)) == is_told and "against 1.000 ms in fp16" in str(report)
    with warnings.catch_warnings(record=True, action="always") as caught:
        warn_if_slower(dataclasses.replace(report, speed=None))
    assert ["fp16 would be faster" in str(each.message) for each in caught] == [True] * is_told


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["int8", "fp8"])
def test_a_deep_engine_is_checked_and_timed_against_fp16(name):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range(6)]
    model, (x, *data) = nn.Sequential(*blocks).eval().cuda(), torch.randn(9, 64, 256, device="cuda")
    shapes = {"input": ((1, 256), (64, 256), (128, 256))}
    report = onnxtrt.convert(model, x, shapes=shapes, precision=name, inputs=data, tolerance=0.25).report
    (info,) = report.quantisation
    assert report.engine_checked and info.matrix_share == 1 and info.quantised_ms > 0 and info.fp16_ms > 0


def test_new_weights_are_calibrated_anew():
    torch.manual_seed(0)
    old, new = (nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8)).eval() for _ in range(2))
    new[0].weight.data *= 8
    x, *data = torch.randn(9, 16, 32)
    fast = onnxtrt.convert(old, x, precision="int8", inputs=data)
    fast.update_weights(new.state_dict())
    assert fast.report.quantisation[0].matrix_share == 1
    assert 1e-3 < relative_error(fast(x).cpu(), new(x).detach().numpy()) < 0.05


def test_if_a_selection_hides_how_close_the_results_are_the_summary_says_so():
    text = "(float[n,32] x) => (int64[n,32] y) { h = MatMul(x, w) v, y = TopK(h, k) }"
    report = convert(proto(text, w=normal(32, 64), k=[32])).report
    assert report.quantisation[0].matrix_share == 0 and "After TopK" in str(report).partition("\n\n")[0]
