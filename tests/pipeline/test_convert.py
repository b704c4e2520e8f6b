import copy
import json
import logging
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnxtrt
from onnxtrt.core.options import Options
from onnxtrt.pipeline import convert_with
from onnxtrt.tensorrt_api import RTX, Target
from tests.graphs import normal, proto

RANGE = {"x": ((1, 3, 8, 8), (2, 3, 8, 8), (4, 3, 12, 12))}


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.pad, self.conv = nn.ReflectionPad2d(1), nn.Conv2d(3, 64, 3)

    def forward(self, x):
        return self.conv(self.pad(x)).relu().mean((2, 3))


@pytest.fixture(scope="module")
def pair():
    torch.manual_seed(0)
    model = Small().eval()
    return model, onnxtrt.convert(model, torch.randn(2, 3, 8, 8), shapes=RANGE, precision="fp16")


def test_results_match_over_the_range_and_keep_their_type(pair):
    model, fast = pair
    for shape in ((1, 3, 8, 8), (4, 3, 12, 9)):
        x = torch.randn(shape)
        torch.testing.assert_close(fast(x), model(x).detach(), rtol=0, atol=5e-3)


def test_the_report_owns_up_to_what_was_checked(pair):
    report = json.loads(json.dumps(pair[1].report.to_dict(), allow_nan=False))
    checked = [stage["name"] for stage in report["stages"] if stage["checked"]]
    assert checked == ["export", "surgery", "engine" if torch.cuda.is_available() else "precision", "call"]
    assert report["passed"] and report["engine_checked"] == torch.cuda.is_available()
    assert [segment["backend"] for segment in report["segments"]] == ["tensorrt"]


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (torch.zeros(5, 3, 8, 8), r"'x' has shape \[5, 3, 8, 8\].*\[1\.\.4, 3, 8\.\.12, 8\.\.12\]"),
        (torch.zeros(3, 8, 8), r"'x' has shape \[3, 8, 8\]"),
        (torch.zeros(1, 3, 8, 8, dtype=torch.int32), "'x' has type int32.*float32"),
    ],
)
def test_a_wrong_argument_is_named_with_what_is_allowed(pair, x, words):
    with pytest.raises(onnxtrt.InputError, match=words):
        pair[1](x)


def test_save_writes_a_plan_or_a_graph_by_suffix(pair, tmp_path):
    pair[1].save(tmp_path / "net.PLAN")
    pair[1].save(tmp_path / "net.onnx")
    assert (tmp_path / "net.PLAN").read_bytes()[1:4] == b"trt"
    onnx.checker.check_model(tmp_path / "net.onnx")
    with pytest.raises(onnxtrt.InputError, match=r"\.onnxtrt"):
        pair[1].save(tmp_path / "net.bin")
    with pytest.raises(onnxtrt.InputError, match="cannot write"):
        pair[1].save(tmp_path / "missing" / "net.engine")


def test_hooks_run_and_copying_is_refused(pair):
    seen = []
    with pair[1].register_forward_hook(lambda module, args, result: seen.append(result.shape)):
        pair[1](torch.zeros(1, 3, 8, 8))
    assert seen == [(1, 64)]
    with pytest.raises(onnxtrt.InputError, match="save"):
        copy.deepcopy(pair[1])


def test_later_changes_to_the_original_do_not_reach_the_converted_model():
    model, x = nn.Linear(64, 64).eval(), torch.randn(2, 64)
    want, fast = model(x).detach(), onnxtrt.convert(model, x)
    model.weight.data.zero_()
    torch.testing.assert_close(fast(x), want, rtol=0, atol=1e-2)


def test_later_changes_do_not_reach_a_call_that_stays_in_pytorch():
    with torch.library._scoped_library("convert_test", "DEF") as library:
        library.define("scale(Tensor x, Tensor w) -> Tensor")
        library.impl("scale", torch.mul, "CompositeExplicitAutograd")
        model, x = nn.Linear(64, 64).eval(), torch.randn(64)
        model.forward = lambda x: torch.ops.convert_test.scale(x, model.weight)
        want, fast = model(x).detach(), onnxtrt.convert(model, x)
        model.weight.data.zero_()
        assert "torch" in [segment.backend for segment in fast.report.segments]
        torch.testing.assert_close(fast(x), want)


def test_conversions_in_two_threads_take_turns_and_leave_logging_as_it_was():
    steps, both = [], threading.Barrier(2)

    def convert(name):
        both.wait()
        options = Options(progress=lambda step: steps.append(name))
        return convert_with(proto("(float[3] x) => (float[3] y) { y = Relu(x) }"), None, None, options)

    before = logging.root.manager.disable
    with ThreadPoolExecutor(2) as pool:
        assert all(fast.report.passed for fast in pool.map(convert, "ab"))
    assert steps == sorted(steps, key=steps.index) and logging.root.manager.disable == before


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about machines without a GPU")
def test_without_a_gpu_it_warns_once():
    fast = onnxtrt.convert(proto("(float[3] x) => (float[3] y) { y = Relu(x) }"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fast(normal(3))
        fast(normal(3))
    assert ["ONNX Runtime" in str(warning.message) for warning in caught] == [True]
    assert caught[0].filename == __file__


def test_a_changed_type_is_listed_and_hidden_from_the_caller():
    fast = onnxtrt.convert(proto("(double[3] x) => (double[3] y) { y = Neg(x) }"))
    assert [(b.dtype, b.engine_dtype) for b in fast.report.inputs + fast.report.outputs] == [("float64", "float32")] * 2
    assert fast(np.ones(3))["y"].dtype == np.float64


def test_random_operators_are_validated_on_pinned_draws_but_stay_random():
    fast = onnxtrt.convert(proto("(float[500] x) => (float[500] y) { n = RandomNormalLike(x)  y = Add(x, n) }"))
    assert fast.report.passed and fast.report.stages[0].checked
    first, second = (fast(np.zeros(500, np.float32))["y"] for _ in range(2))
    assert 0.8 < first.std() < 1.2 and not np.array_equal(first, second)


@pytest.mark.parametrize(
    "options", [{"precision": "int3"}, {"tolerance": -1}, {"tolerance": {"y": "tight"}}, {"shapes": [1]}, {"inputs": 3}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(onnxtrt.InputError, match=next(iter(options))):
        onnxtrt.convert(proto("(float[3] x) => (float[3] y) { y = Relu(x) }"), **options)


def test_an_engine_that_repeats_its_draws_says_so():
    model = proto("(float[500] x) => (float[500] y) { n = RandomNormalLike(x)  y = Add(x, n) }")
    report = onnxtrt.convert(model, fallback=False).report
    assert [segment.backend for segment in report.segments] == ["tensorrt"]
    assert any("same random numbers" in note for note in report.notes)


def test_an_input_that_is_an_output_too_comes_back_as_a_copy():
    fast, x = onnxtrt.convert(proto("(float[3] x) => (float[3] x, float[3] y) { y = Neg(x) }")), torch.randn(3)
    result = fast(x)["x"]
    assert torch.equal(result, x) and result.data_ptr() != x.data_ptr()


def test_what_a_fourier_round_trip_leaves_of_zero_padding_is_no_fault():
    class RoundTrip(nn.Module):
        def forward(self, x):
            return torch.fft.irfft(torch.fft.rfft(x, n=2 * x.size(1), dim=1), dim=1)

    torch.manual_seed(0)
    shapes = {"x": ((1, 2, 4), (2, 6, 4), (4, 20, 4))}
    assert onnxtrt.convert(RoundTrip().eval(), torch.randn(2, 6, 4), shapes=shapes).report.passed


@pytest.mark.skipif(Target(0).flavour != RTX, reason="is about TensorRT-RTX")
@pytest.mark.parametrize(
    ("gpu", "precision", "warned"),
    [("NVIDIA H200", None, True), ("NVIDIA H200", "fp16", False), ("NVIDIA GeForce RTX 4090", None, False)],
)
def test_fp32_convolutions_on_a_card_that_can_spoil_them_come_with_a_note(monkeypatch, gpu, precision, warned):
    monkeypatch.setattr("onnxtrt.pipeline.job.find_target", lambda home: Target(gpu=gpu))
    model = proto("(float[1,8,4,4] x) => (float[1,8,4,4] y) { y = Conv(x, w) }", w=normal(8, 8, 1, 1))
    notes = onnxtrt.convert(model, precision=precision).report.notes
    assert any("CUDA_LAUNCH_BLOCKING" in note for note in notes) == warned
