"""Files as ONNX Runtime's quantisation tools write them."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import onnxtrt
from tests.graphs import from_proto, normal, proto
from tests.quantisation.support import builds
from tests.surgery.contrib.models import run

FEEDS = [{"x": normal(n, 3, 6, 6)} for n in (1, 4)]
UINT8, INT8, INT16 = quantization.QuantType.QUInt8, quantization.QuantType.QInt8, quantization.QuantType.QInt16


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter(FEEDS)

    def get_next(self):
        return next(self.feeds, None)


@pytest.fixture
def source(tmp_path):
    text = """(float[n,3,6,6] x) => (float[n,5] y) {
        c = Conv<pads=[1,1,1,1]>(x, w, b) r = Relu(c) a = Add(r, x) s = Sigmoid(a) m = Mul(a, s)
        j = Concat<axis=1>(m, r) p = MaxPool<kernel_shape=[2,2]>(j) g = GlobalAveragePool(p) f = Flatten(g)
        h = MatMul(f, u) y = Gemm<transB=1>(h, v, k) }"""
    weights = {"w": normal(3, 3, 3, 3) / 4, "b": normal(3), "u": normal(6, 4), "v": normal(5, 4), "k": normal(5)}
    onnx.save(proto(text, opset=17, **weights), path := tmp_path / "float.onnx")
    return path


def assert_converts(path):
    fast = onnxtrt.convert(path, FEEDS[0], shapes={"x": ((1, 3, 6, 6), (1, 3, 6, 6), (4, 3, 6, 6))}, fallback=False)
    (want,) = run(from_proto(onnx.load(path)), FEEDS[1])
    np.testing.assert_allclose(fast(**FEEDS[1])["y"], want, atol=1e-2 * np.abs(want).max())
    return fast.report


def assert_keeps(report, kept):
    """Where the quantisation of a layer is lost, the first lines of the summary say so, and how to get it."""
    wanted = [kept and builds(operator) for operator in ("Conv", "MatMul", "MatMul")]
    assert [layer.precision == "int8" for layer in report.quantisation[0].layers] == wanted
    top = str(report).partition("\n\n")[0]
    assert ("imitated in floats" in top) != all(wanted) and (kept or "--int8 and --inputs" in top)


@pytest.mark.parametrize(
    ("form", "activations", "per_channel"),
    [("QDQ", UINT8, True), ("QDQ", INT8, False), ("QDQ", INT16, False), ("QOperator", UINT8, True)],
)
def test_statically_quantised_files_convert(source, form, activations, per_channel):
    options = {
        "quant_format": quantization.QuantFormat[form],
        "activation_type": activations,
        "per_channel": per_channel,
    }
    quantization.quantize_static(source, path := source.with_name("static.onnx"), Calibration(), **options)
    assert_keeps(assert_converts(path), kept=activations != INT16)


@pytest.mark.parametrize("weights", [UINT8, INT8])
def test_dynamically_quantised_files_convert(source, weights):
    quantization.quantize_dynamic(source, path := source.with_name("dynamic.onnx"), weight_type=weights)
    assert_keeps(assert_converts(path), kept=weights == INT8)


def test_a_quantised_file_needs_no_data_for_int8_and_gets_the_rest_in_fp16(source):
    options = {"ActivationSymmetric": True}
    quantization.quantize_static(source, path := source.with_name("static.onnx"), Calibration(), extra_options=options)
    report = onnxtrt.convert(path, FEEDS[1], precision="int8").report
    assert_keeps(report, kept=True)
    assert report.precision[0].requested == "fp16" and any("quantised already" in note for note in report.notes)
