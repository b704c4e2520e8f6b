import ml_dtypes
import numpy as np
import pytest

from onnxtrt import ConversionError
from onnxtrt.reference.runner import Reference
from tests.graphs import network, normal


def test_any_inner_tensor_can_be_asked_for():
    graph = network("(float[3] x) => (float[3] y) { a = Neg(x)  y = Relu(a) }")
    x = normal(3)
    np.testing.assert_array_equal(Reference(graph, outputs=["a"]).run({"x": x})["a"], -x)


def test_an_operator_that_onnx_runtime_lacks_runs_in_the_evaluator_and_says_so():
    graph = network(
        "(double[1,1,4] x) => (double[1,1,4] y) { a = Neg(x)  b = Conv(a, w)  y = Neg(b) }", w=np.full((1, 1, 1), 2.0)
    )
    x, reference = normal(1, 1, 4, dtype=np.float64), Reference(graph)
    np.testing.assert_allclose(reference.run({"x": x})["y"], 2 * x, rtol=1e-12)
    assert "Conv in onnx's evaluator" in reference.method


def test_bfloat16_is_widened_and_says_so():
    w, x = (normal(*shape).astype(ml_dtypes.bfloat16) for shape in ((64, 64), (1, 64)))
    reference = Reference(network("(bfloat16[1,64] x) => (bfloat16[1,64] y) { y = MatMul(x, w) }", w=w))
    y = reference.run({"x": x})["y"]
    assert y.dtype == x.dtype and "widened" in reference.method
    np.testing.assert_allclose(y.astype(np.float32), x.astype(np.float32) @ w.astype(np.float32), rtol=1e-2)


def test_a_node_that_cannot_run_is_named():
    graph = network("(float[3] x) => (float[3] y) { a = Neg(x)  [odd] y = my.ops.Strange(a) }")
    with pytest.raises(ConversionError, match="Strange 'odd'"):
        Reference(graph).run({"x": normal(3)})


def test_products_of_unsigned_and_signed_bytes_do_not_saturate():
    net = network("(uint8[2,64] a) => (int32[2,99] y) { y = MatMulInteger(a, b) }", b=np.full((64, 99), 127, np.int8))
    assert (Reference(net).run({"a": np.full((2, 64), 255, np.uint8)})["y"] == 255 * 127 * 64).all()
