import numpy as np
import pytest
import torch

from onnxtrt import ConversionError
from onnxtrt.core.tensors import to_numpy
from onnxtrt.reference.runner import Reference
from onnxtrt.runtime.fallback import OnnxRuntimeRunner
from onnxtrt.runtime.kernel_runner import open_kernels
from onnxtrt.runtime.runner import Buffers
from tests.graphs import integers, network, normal

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
CPU = torch.device("cpu")

# Its sizes come from shapes. Some are needed as numbers, and some as data.
POOLING = network(
    """(float[n,4] x, int64[e,1] i, float[e,4] u) => (float[n,4] y, float[n,4] z) {
        rows = Shape<end=1>(x)  shape = Concat<axis=0>(rows, width)  zeros = ConstantOfShape(shape)
        s = Shape(u)  wide = Expand(i, s)  y = ScatterElements<reduction="add">(zeros, wide, u)
        count = Cast<to=1>(rows)  mean = Div(y, count)  z = Clip(mean, , limit) }""",
    width=np.array([4]),
    limit=np.float32(0.1),
)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


def edges(nodes, count, seed=0):
    return {"x": normal(nodes, 4), "i": integers(0, nodes, count, 1, seed=seed), "u": normal(count, 4, seed=seed)}


def run(runner, device, feed):
    buffers = Buffers({name: torch.as_tensor(value, device=device) for name, value in feed.items()}, device)
    runner.bind(buffers)(0)
    return buffers.values


def assert_right(graph, values, feed):
    for name, want in Reference(graph).run(feed).items():
        np.testing.assert_allclose(to_numpy(values[name]), want, atol=1e-5, strict=True)


def test_sizes_follow_each_call_s_shapes(device):
    runner = open_kernels(POOLING, device)
    for feed in (edges(5, 9), edges(3, 20), edges(5, 9, seed=1), edges(2, 0)):
        assert_right(POOLING, run(runner, device, feed), feed)
    assert runner.capturable


@pytest.mark.gpu
def test_a_cuda_graph_repeats_the_work_on_new_data():
    device, graph = torch.device("cuda:0"), torch.cuda.CUDAGraph()
    runner = open_kernels(POOLING, device)
    inputs = {name: torch.tensor(value, device=device) for name, value in edges(5, 9).items()}
    run(runner, device, inputs)
    with torch.cuda.graph(graph):
        values = run(runner, device, inputs)
    for name, value in (later := edges(5, 9, seed=1)).items():
        inputs[name].copy_(torch.tensor(value))
    graph.replay()
    assert_right(POOLING, values, later)


@pytest.mark.parametrize("nodes", ["y = NonZero(x)", "y = Reshape(x, s)", "y = RandomNormalLike<dtype=1>(x)"])
def test_work_that_waits_for_the_host_or_is_random_is_not_offered_for_capture(nodes):
    assert not open_kernels(network(f"(int64[6] x, int64[2] s) => (y) {{ {nodes} }}"), CPU).capturable


def test_results_share_memory_with_nothing(device):
    graph = network(
        """(float[2,3] x) => (float[2,3] a, float[2,3] b, float[3,2] c, float[2,3] d, float[2,3] e) {
            a = Identity(x)  b = Neg(x)  c = Transpose(b)  d = Identity(b)  e = Identity(w) }""",
        w=normal(2, 3, seed=1),
    )
    runner = open_kernels(graph, device)
    tensors = [tensor for _ in range(2) for tensor in run(runner, device, {"x": normal(2, 3)}).values()]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 12
    assert all(tensor.is_contiguous() for tensor in tensors)


def test_the_caller_s_autocast_changes_nothing(device):
    graph, feed = network("(float[8,8] x) => (float[8,8] y) { y = MatMul(x, x) }"), {"x": normal(8, 8)}
    with torch.autocast(device.type):
        assert_right(graph, run(open_kernels(graph, device), device, feed), feed)


def test_what_a_kernel_cannot_do_runs_on_the_cpu_with_a_warning(device):
    graph = network("(float[1,1,2,2,2,2] x) => (y) { [deep] y = Conv(x, x) }")
    feed = {"x": normal(1, 1, 2, 2, 2, 2)}
    with pytest.warns(RuntimeWarning, match="on the CPU, because PyTorch failed on Conv 'deep'"):
        assert_right(graph, run(open_kernels(graph, device), device, feed), feed)


def test_a_bad_input_is_an_error_that_costs_later_calls_nothing(device):
    graph = network("(float[6] x, int64[2] s) => (y) { [fold] y = Reshape(x, s) }")
    runner = open_kernels(graph, device)
    with pytest.raises(ConversionError, match="Reshape 'fold'"):
        run(runner, device, {"x": normal(6), "s": [4, 2]})
    assert run(runner, device, {"x": normal(6), "s": [3, 2]})["y"].shape == (3, 2)


def test_a_saved_segment_whose_kernel_is_missing_here_opens_in_onnx_runtime():
    with pytest.warns(RuntimeWarning, match="no kernel here for Hardmax"):
        runner = open_kernels(network("(float[3] x) => (float[3] y) { y = Hardmax(x) }"), CPU)
    assert isinstance(runner, OnnxRuntimeRunner)
