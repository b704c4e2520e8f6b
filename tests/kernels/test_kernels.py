import numpy as np
import onnxruntime
import pytest
import torch
from onnx import helper

from onnxtrt.core.tensors import to_numpy
from onnxtrt.kernels import Unsupported, kernel_for
from tests.graphs import normal
from tests.kernels.table import CASES, CUBE, IMAGE, case

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def name_of(item):
    return item[0].op_type


def in_onnx_runtime(node, opset, arrays):
    feed = {name: array for name, array in zip(node.input, arrays, strict=True) if name}
    inputs = [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), None) for n, a in feed.items()]
    graph = helper.make_graph([node], "test", inputs, [helper.make_empty_tensor_value_info(n) for n in node.output])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(None, feed)


def in_pytorch(node, opset, arrays, device="cpu", checked=True):
    """Only the first input is put on the device, so the kernel has to move the others."""
    tensors = [None if a is None else torch.tensor(a, device="cpu" if i else device) for i, a in enumerate(arrays)]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        results = [to_numpy(result) for result in kernel_for(node, opset, checked)(*tensors)]
    for tensor, array in zip(tensors, arrays, strict=True):
        if array is not None:
            np.testing.assert_array_equal(to_numpy(tensor), array, "an input was written to")
    return results


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("item", CASES, ids=name_of)
def test_a_kernel_computes_what_onnx_runtime_does(item, device):
    expected = in_onnx_runtime(*item)
    for checked in (True, False):
        for got, want in zip(in_pytorch(*item, device, checked), expected, strict=True):
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, rtol=2e-5, atol=1e-5, strict=True)
            else:
                np.testing.assert_array_equal(got, want, strict=True)


OUTSIDE = [
    case("Gather", CUBE, [0, 3]),
    case("Gather", CUBE, [-4]),
    case("GatherElements", normal(3), [2**40]),
    case("GatherND", CUBE, [[0, 4]]),
    case("ScatterElements", normal(3), [3], [1.0], reduction="add"),
    case("ScatterND", normal(3), [[-4]], [1.0]),
    case("RotaryEmbedding", normal(1, 1, 1, 4), normal(3, 2), normal(3, 2), [[3]], opset=23),
    case("RoiAlign", IMAGE, [[0.0, 0.0, 2.0, 2.0]], [2]),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("item", OUTSIDE, ids=name_of)
def test_an_index_outside_its_table_raises_or_stays_within_the_table(item, device):
    with pytest.raises(IndexError):
        in_pytorch(*item, device)
    assert np.isfinite(in_pytorch(*item, device, checked=False)[0]).all()


@pytest.mark.parametrize("device", DEVICES)
def test_dividing_an_integer_by_zero_raises(device):
    with pytest.raises(ZeroDivisionError):
        in_pytorch(*case("Div", [1], [0]), device)


@pytest.mark.parametrize(
    "item",
    [
        case("Relu", CUBE, domain="other"),
        case("Relu", CUBE, unheard_of=1),
        case("Resize", IMAGE, None, [1.0, 1.0, 0.5, 0.5], mode="linear", antialias=1),
        case("Resize", IMAGE, [1.0, 1.0, 2.0, 2.0], opset=10),
        case("LayerNormalization", CUBE, normal(5), outputs=3),
        case("Cast", CUBE, to=8),
        case("RandomNormalLike", CUBE, seed=1.0),
    ],
    ids=name_of,
)
def test_a_form_that_is_not_implemented_has_no_kernel(item):
    assert kernel_for(*item[:2]) is None


@pytest.mark.parametrize(
    "item",
    [case("Max", *np.ones((2, 3), np.uint32)), case("MatMul", [1], [1]), case("Conv", *normal(2, 1, 1, 1, 1, 1, 1))],
    ids=name_of,
)
def test_a_type_or_rank_that_pytorch_lacks_is_unsupported(item):
    with pytest.raises(Unsupported):
        in_pytorch(*item)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("item", "dtype", "mean", "deviation"),
    [
        (case("RandomNormal", shape=[40000], mean=2.0, scale=3.0), np.float32, 2, 3),
        (case("RandomNormalLike", np.zeros(40000, np.int64), dtype=11), np.float64, 0, 1),
        (case("RandomUniform", shape=[40000], low=-3.0, high=3.0), np.float32, 0, 3**0.5),
        (case("RandomUniformLike", np.zeros(40000, np.float16)), np.float16, 0.5, 12**-0.5),
        (case("Bernoulli", [0.2] * 40000), np.float32, 0.2, 0.4),
        (case("Multinomial", [[-np.inf, 0.0, -np.inf, np.log(4)]], sample_size=40000), np.int32, 2.6, 0.8),
    ],
)
def test_random_numbers_have_their_distribution_and_leave_the_user_s_generator(item, dtype, mean, deviation, device):
    state = torch.get_rng_state()
    (first,), (second,) = in_pytorch(*item, device), in_pytorch(*item, device)
    assert first.dtype == dtype and (first != second).any() and torch.equal(state, torch.get_rng_state())
    assert [first.mean(dtype=float), first.std(dtype=float)] == pytest.approx([mean, deviation], abs=0.04 * deviation)
