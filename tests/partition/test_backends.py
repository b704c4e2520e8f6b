"""Where the nodes outside TensorRT go, and that they give the original's results there."""

import warnings

import numpy as np
import pytest
import torch

import onnxtrt
from onnxtrt import surgery
from onnxtrt.kernels import indexing
from onnxtrt.partition.schedule import Schedule
from onnxtrt.pipeline.job import Job
from onnxtrt.runtime import executor, fallback
from onnxtrt.runtime.kernel_runner import KernelRunner, open_kernels
from onnxtrt.tensorrt_api import Target
from tests.graphs import integers, network, normal, proto
from tests.partition.test_partitioning import assert_right, backends

pytestmark = pytest.mark.filterwarnings("error:onnxtrt. a segment", "ignore:.*slower than the original")


def groups(text, *outside, **constants):
    schedule = Schedule(surgery.operate(network(text, **constants), []).network, outside)
    return [(backend, [schedule.nodes[index].op_type for index in group]) for backend, group in schedule.groups]


@pytest.fixture
def kernels_run(monkeypatch):
    """Without a GPU, the segments of kernels run on the CPU and are checked as they would be on one."""
    if torch.cuda.is_available():
        return
    usual = executor.open_runner

    def runner(segment, calls, device, engines):
        if segment.backend == "torch" and checked_as_built:
            return open_kernels(segment.network, device)
        return usual(segment, calls, device, engines)

    def built(*args, **kwargs):
        checked_as_built.append(True)
        try:
            return executor.Executor(*args, **kwargs)
        finally:
            checked_as_built.clear()

    checked_as_built = []
    monkeypatch.setattr("onnxtrt.pipeline.checking.Executor", built)
    monkeypatch.setattr(executor, "open_runner", runner)
    monkeypatch.setattr(Job, "has_gpu", True)
    monkeypatch.setattr("onnxtrt.pipeline.job.find_target", lambda home: Target())


@pytest.mark.parametrize(
    ("kind", "node", "backend"),
    [
        ("float", "Unique(x)", "torch"),
        ("uint32", "Unique(x)", "onnxruntime"),
        ("string", "Unique(x)", "onnxruntime"),
        ("int64", "MatMul(x, x)", "onnxruntime"),
        ("float", "Hardmax(x)", "onnxruntime"),
        ("float", "Add(x, no_kernel)", "onnxruntime"),
    ],
)
def test_onnx_runtime_gets_only_what_has_no_kernel(kind, node, backend):
    text = f"({kind}[3] x) => (y) <float[3] no_kernel> {{ no_kernel = Hardmax(w)  [out] y = {node} }}"
    assert [name for name, _ in groups(text, "out", w=normal(3))] == [backend]


@pytest.mark.parametrize(("between", "count"), [("Neg", 1), ("Hardmax", 3)])
def test_a_light_node_between_two_kernels_joins_them_if_it_has_one(between, count):
    text = f"""(float[3] x) => (y) <float[n] a, float[n] b> {{
        [first] a = Unique(x)  b = {between}(a)  [second] y = Unique(b) }}"""
    assert len(groups(text, "first", "second")) == count


class Messages(torch.nn.Module):
    """The largest of each node's messages, and their mean weighted by a softmax over its edges."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encode = torch.nn.Linear(4, 32)

    def forward(self, x, edges):
        x, (source, target) = self.encode(x), edges
        messages, zeros = x[source], torch.zeros_like(x)
        largest = zeros.scatter_reduce(0, target[:, None].expand(-1, 32), messages, "amax", include_self=False)
        weights = (messages - largest[target]).exp()
        totals = zeros.index_add(0, target, weights) + 1e-3
        return largest + zeros.index_add(0, target, weights * messages) / totals


def graph(nodes, edges, seed=0):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    arrays = normal(nodes, 4, seed=seed), integers(0, nodes, 2, edges, seed=seed)
    return [torch.tensor(array, device=device) for array in arrays]


def test_a_graph_network_s_scatters_run_in_pytorch_with_one_index_for_each_edge(kernels_run, tmp_path):
    sample = graph(1000, 3000)
    model = Messages().eval().to(sample[0].device)
    shapes = {"x": ((500, 4), (1000, 4), (2000, 4)), "edges": ((2, 1000), (2, 3000), (2, 4000))}
    fast = onnxtrt.convert(model, tuple(sample), shapes=shapes)
    assert backends(fast) == ["tensorrt", "torch", "tensorrt"]
    for segment in fast._runners[0].part.segments[1::2]:
        runner = open_kernels(segment.network, sample[0].device)
        assert isinstance(runner, KernelRunner) and runner.capturable
        made = {name: node.op_type for node in segment.network.nodes for name in node.output}
        assert {made[node.input[1]] for node in segment.network.nodes if "Scatter" in node.op_type} == {"Expand"}
    fast.save(tmp_path / "graph.onnxtrt")
    for converted in (fast, onnxtrt.load(tmp_path / "graph.onnxtrt")):
        for seed in range(5):  # the later calls are replays of a CUDA graph
            call = graph(700, 3500, seed)
            torch.testing.assert_close(converted(*call).to(call[0].device), model(*call), rtol=0, atol=2e-2)
    x, edges = graph(700, 3500)
    edges[1, 5] = 700
    if x.is_cuda:
        assert fast(x, edges).isnan().all()
    else:
        with pytest.raises(onnxtrt.InputError, match="outside the table"):
            fast(x, edges)


def test_a_detector_s_tail_runs_in_pytorch(kernels_run):
    model = proto(
        """(float[1,60,4] boxes, float[1,3,60] scores, float[1,2,9,9] image) => (float[n,2,2,2] y) {
            distinct, first = Unique<axis=1>(boxes)  theirs = Gather<axis=2>(scores, first)
            picked = NonMaxSuppression(distinct, theirs, most, overlap, least)
            which = Gather<axis=1>(picked, two)  images = Gather<axis=1>(picked, zero)
            flat = Gather(distinct, zero)  rois = Gather(flat, which)
            y = RoiAlign<output_height=2, output_width=2>(image, rois, images) }""",
        most=[5],
        overlap=np.float32([0.4]),
        least=np.float32([0.5]),
        two=2,
        zero=0,
    )
    corners = [np.sort(abs(normal(1, 60, 2, 2, seed=seed)) * 4, 2).reshape(1, 60, 4) for seed in (0, 1)]
    feeds = [
        {"boxes": boxes, "scores": normal(1, 3, 60) + shift, "image": normal(1, 2, 9, 9)}
        for boxes, shift in zip(corners, (0, -1), strict=True)
    ]
    converted = onnxtrt.convert(model, feeds[0])
    assert "torch" in backends(converted) and "onnxruntime" not in backends(converted)
    assert_right(converted, model, *feeds)


@pytest.mark.filterwarnings("ignore:.*ONNX Runtime")
@pytest.mark.parametrize("after", ["Neg(u)", "Identity(u)"])
def test_a_wrong_kernel_fails_validation_and_leaves_its_node_to_onnx_runtime(kernels_run, monkeypatch, after):
    monkeypatch.setitem(indexing._REDUCTIONS, "add", "amax")
    model = proto(
        f"""(float[20000] x) => (float[20000] y) {{
            u = ScatterElements<reduction="add">(x, i, x)  y = {after} }}""",
        i=integers(0, 20000, 20000),
    )
    feed = {"x": normal(20000)}
    converted = onnxtrt.convert(model, feed)
    (segment,) = [segment for segment in converted.report.segments if segment.backend != "tensorrt"]
    assert segment.backend == "onnxruntime" and "validation failed with it in PyTorch" in segment.reason
    assert converted.report.engine_checked == ("tensorrt" in backends(converted))
    assert_right(converted, model, feed)


@pytest.mark.gpu
def test_the_cpu_beside_a_gpu_is_announced_in_the_summary_and_by_one_warning(monkeypatch):
    monkeypatch.setattr(fallback, "has_cuda_provider", lambda: False)
    model = proto("(float[4] x) => (float[n] y) { y, i, c = com.microsoft.Unique(x) }")
    converted = onnxtrt.convert(model, {"x": normal(4)})
    with warnings.catch_warnings(record=True, action="always") as caught:
        converted(normal(4)), converted(normal(4))
    assert ["run on the CPU" in str(warning.message) for warning in caught] == [True]
    assert "run on the CPU" in " ".join(str(converted.report).split())
