import ast
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
import torch

import onnxtrt
from onnxtrt import ConversionError, InputError
from onnxtrt.reference import open_reference
from onnxtrt.reference.runner import MissingKernel
from tests.graphs import network, normal


def test_any_inner_tensor_can_be_asked_for():
    graph = network("(float[3] x) => (float[3] y) { a = Neg(x)  y = Relu(a) }")
    x = normal(3)
    np.testing.assert_array_equal(open_reference(graph, outputs=["a"]).run({"x": x})["a"], -x)


def test_an_operator_that_onnx_runtime_lacks_runs_in_the_evaluator_and_says_so():
    graph = network(
        "(double[1,1,4] x) => (double[1,1,4] y) { a = Neg(x)  b = Conv(a, w)  y = Neg(b) }", w=np.full((1, 1, 1), 2.0)
    )
    x, reference = normal(1, 1, 4, dtype=np.float64), open_reference(graph)
    np.testing.assert_allclose(reference.run({"x": x})["y"], 2 * x, rtol=1e-12)
    assert "Conv in onnx's evaluator" in reference.method


def test_bfloat16_is_widened_and_says_so():
    w, x = (normal(*shape).astype(ml_dtypes.bfloat16) for shape in ((64, 64), (1, 64)))
    reference = open_reference(network("(bfloat16[1,64] x) => (bfloat16[1,64] y) { y = MatMul(x, w) }", w=w))
    y = reference.run({"x": x})["y"]
    assert y.dtype == x.dtype and "widened" in reference.method
    np.testing.assert_allclose(y.astype(np.float32), x.astype(np.float32) @ w.astype(np.float32), rtol=1e-2)


def test_a_node_that_cannot_run_is_named():
    graph = network("(float[3] x) => (float[3] y) { a = Neg(x)  [odd] y = my.ops.Strange(a) }")
    with pytest.raises(MissingKernel, match="Strange 'odd'"):
        open_reference(graph).run({"x": normal(3)})


def test_products_of_unsigned_and_signed_bytes_do_not_saturate():
    net = network("(uint8[2,64] a) => (int32[2,99] y) { y = MatMulInteger(a, b) }", b=np.full((64, 99), 127, np.int8))
    assert (open_reference(net).run({"a": np.full((2, 64), 255, np.uint8)})["y"] == 255 * 127 * 64).all()


def test_a_failure_on_one_input_is_not_a_missing_kernel():
    graph = network("(float[n] x) => (float[2] y) { y = Reshape(x, two) }", two=[2])
    with pytest.raises(ConversionError, match="does not run on the CPU") as caught:
        open_reference(graph).run({"x": normal(3)})
    assert not isinstance(caught.value, MissingKernel)


def run_with_a_call(device):
    """Returns the reference's method, and the device on which its PyTorch call found its argument."""
    graph = network('(float[3] x) => (float[3] y) { a = Neg(x)  y = onnxtrt.torch.Call<key="twice">(a) }')
    seen, x = [], normal(3)

    def twice(tensor):
        seen.append(str(tensor.device))
        return [2 * tensor]

    reference = open_reference(graph, {"twice": twice}, device=device)
    np.testing.assert_array_equal(reference.run({"x": x})["y"], -2 * x)
    return reference.method, *seen


def test_the_default_device_is_the_cpu_and_goes_unsaid():
    assert run_with_a_call("cpu") == ("ONNX Runtime", "cpu")


def test_a_gpu_that_is_not_there_is_replaced_by_the_cpu_and_says_so():
    absent = f"cuda:{torch.cuda.device_count()}"
    assert run_with_a_call(absent) == ("ONNX Runtime on cpu, with PyTorch's operators on cpu", "cpu")


@pytest.mark.gpu
def test_each_library_runs_on_the_gpu_if_it_can():
    model = network("(float[3] x) => (float[3] y) { y = Neg(x) }").model.SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
    place = "cuda:0" if "CUDAExecutionProvider" in session.get_providers() else "cpu"
    assert run_with_a_call("cuda:0") == (f"ONNX Runtime on {place}, with PyTorch's operators on cuda:0", "cuda:0")


def test_an_unknown_device_is_refused():
    with pytest.raises(InputError, match="such as 'cuda:0'"):
        run_with_a_call("gpu")


def test_only_the_factories_make_a_reference():
    root = Path(onnxtrt.__file__).parent
    makers = [
        path.relative_to(root).as_posix()
        for path in root.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call) and "Reference" in (getattr(node.func, "id", ""), getattr(node.func, "attr", ""))
    ]
    assert makers and all(path.startswith("reference/") for path in makers)
