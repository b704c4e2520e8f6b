import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxtrt import InputError
from onnxtrt.report import Report, environment
from onnxtrt.report.data import OutputError, PrecisionInfo, SegmentInfo, StageInfo
from onnxtrt.report.page import page
from tests.report.examples import full_report, with_every_text


def test_a_report_survives_json_and_keys_from_a_later_release(tmp_path):
    full_report().save(tmp_path / "r.JSON")
    data = json.loads((tmp_path / "r.JSON").read_text())
    assert (data["passed"], data["engine_checked"], data["tensorrt_share"]) == (False, False, 0.75)
    data["segments"][0]["novelty"] = data["novelty"] = [1]
    assert Report.from_dict(data) == full_report()


def test_numpy_values_and_infinities_become_strict_json():
    report = full_report()
    output = report.stages[0].outputs[0]
    output.passed, output.error, output.cosine, output.histogram = np.False_, np.float32("inf"), math.nan, np.arange(2)
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    saved = data["stages"][0]["outputs"][0]
    assert (saved["passed"], saved["error"], saved["cosine"], saved["histogram"]) == (False, None, None, [0, 1])
    assert Report.from_dict(data).stages[0].outputs[0].error == math.inf


def places(value):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, item in items for place in [(value, key), *places(item)]]


@settings(max_examples=300)
@given(st.data(), st.sampled_from([None, True, -1, 0, 10**30, 10**400, -1e308, 5e-324, math.nan, "x", [], [0], {}]))
def test_a_damaged_report_is_refused_or_can_be_shown(choices, junk):
    data = full_report(2).to_dict()
    every = places(data)
    holder, key = every[choices.draw(st.integers(0, len(every) - 1))]
    holder[key] = junk
    try:
        report = Report.from_dict(data)
    except InputError:
        return
    assert "Checks" in str(report) or not report.stages
    assert page(report).rstrip().endswith("</html>")


def test_an_unknown_suffix_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"\.json or \.html"):
        full_report().save(tmp_path / "r.pdf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("engine", "failure", "verdict"),
    [
        ({}, "", "Passed, with the engine checked on the GPU"),
        ({"checked": False}, "", "Passed on the CPU; no engine was checked"),
        (None, "", "Passed on the CPU; no engine was checked"),
        ({"passed": False}, "", "Failed the engine check"),
        (None, "the builder crashed", "Failed"),
    ],
)
def test_the_verdict_never_claims_more_than_was_checked(engine, failure, verdict):
    stages = [StageInfo("surgery", "a", "b")] + ([] if engine is None else [StageInfo("engine", "b", "c", **engine)])
    report = Report("m", failure, segments=[SegmentInfo("tensorrt")], stages=stages)
    assert str(report).splitlines()[0] == f"m: {verdict}"
    assert f"<h1>{verdict}</h1>" in page(report)


def test_the_summary_has_every_part_and_stays_short():
    text = str(full_report(10_000))
    assert len(text.splitlines()) < 60
    for part in (
        "engine: NOT CHECKED",
        "there is no GPU",
        "error 3.1e-01  limit 3.0e-02  FAILED",
        "in blocks.5000.fc (net.py:5000: y = self.fc(x))",
        "float32 in the engine",
        "state: takes 'h2'",
        "75% of the arithmetic in TensorRT",
        "(net.py:1: y = self.fc(x)): TensorRT has no such layer",
        "85% of the matrix arithmetic is in fp16",
        "and 9,995 more",
        "Doubles become floats.",
        "build 1.2 s",
    ):
        assert part in text


def test_names_cannot_steer_a_terminal():
    text = str(with_every_text(full_report(), "é[red]\x1b[2J\x9b\r\u202e\ud800\nm: Passed"))
    assert all(line.isprintable() and not line.startswith("m: Passed") for line in text.split("\n"))
    assert r"net.onnxé[red]\x1b[2J" in text


def test_the_environment_names_versions_and_hardware():
    found = environment.describe("tensorrt_rtx", "NVIDIA H200")
    assert found["GPU"] == "NVIDIA H200"
    assert all(found[name][0].isdigit() for name in ("onnxtrt", "TensorRT-RTX", "ONNX", "ONNX Runtime", "PyTorch"))


def test_an_excuse_is_shown_with_its_count_and_raw_error_however_many_outputs_there_are():
    plain = [OutputError(f"plain{number}", "sample", True, 1e-3, 1e-2, relative_l2=4e-4) for number in range(9)]
    excused = [OutputError(f"ids{n}", "sample", True, 0.0, 1e-2, excused=n, raw_error=0.75) for n in range(2, 10)]
    report = Report("m", stages=[StageInfo("call", "the original", "the result", outputs=plain + excused)])
    assert Report.from_dict(json.loads(json.dumps(report.to_dict()))) == report
    assert "excused" in str(report).splitlines()[1]
    for text in (str(report), page(report)):
        assert all(f"{count} elements excused, raw error 7.5e-01" in text for count in range(2, 10))
    report.stages[0].outputs = plain
    assert "relative L2 4.0e-04" in str(report) and "4.0e-04" in page(report) and "excused" not in str(report)


def test_a_report_from_before_excuses_were_counted_loads():
    data = full_report().to_dict()
    for key in ("excused", "raw_error", "relative_l2"):
        del data["stages"][0]["outputs"][0][key]
    assert Report.from_dict(data) == full_report()


@pytest.mark.parametrize("flops", [0.0, 1.0])
def test_the_fraction_in_tensorrt_is_never_rounded_up_to_everything(flops):
    report = Report(segments=[SegmentInfo("tensorrt", flops=1e18), SegmentInfo("torch", flops=flops)])
    assert report.tensorrt_share < 1 and "over 99.9% of the arithmetic" in str(report)


@pytest.mark.parametrize(
    ("matrix_share", "in_python", "said"), [(0.1, 0, "only 10%"), (1.0, 300, "only 25%"), (0.9, 10, None)]
)
def test_little_half_precision_is_said_at_the_top(matrix_share, in_python, said):
    segments = [SegmentInfo("torch", flops=in_python), SegmentInfo("tensorrt", "block", flops=100)]
    report = Report("m", segments=segments, precision=[PrecisionInfo("fp16", "block", matrix_share)])
    for top in (str(report).splitlines()[1], page(report).partition("</header>")[0]):
        assert f"fp16 was asked for, but {said}" in top if said else "asked for" not in top
    assert "<dd>100%</dd>" not in page(report).partition("of the matrix arithmetic in fp16")[2]


def test_a_mended_divergence_is_not_shown_as_the_passing_model_s_own():
    report = full_report()
    assert "First divergence" in str(report) and "first goes wrong" in page(report) and "large dot" in page(report)
    del report.stages[1]
    for text in (str(report), page(report)):
        assert "Mended in earlier attempts" in text and "was off by" in text
        assert not any(words in text for words in ("First divergence", "first goes wrong", "is off by", "large dot"))
