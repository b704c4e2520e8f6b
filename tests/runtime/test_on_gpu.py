import dataclasses
import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import onnxtrt
from onnxtrt.build import Builder
from onnxtrt.core.network import Network
from onnxtrt.core.segments import TENSORRT, Profile, Segment
from onnxtrt.runtime.devices import find_target
from onnxtrt.runtime.engine import LoadedEngine
from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.launcher import CALLS_BEFORE_CAPTURE, MAX_GRAPHS
from tests.graphs import from_proto, normal, proto

pytestmark = pytest.mark.gpu
needs_graphs = pytest.mark.skipif(os.environ.get("CUDA_LAUNCH_BLOCKING", "0") != "0", reason="launches are blocking")

WEIGHTS = normal(64, 64) / 8
RANGE = {"x": ((1, 64), (8, 64), (512, 64))}


def graph(weights=WEIGHTS):
    return proto("(float[n,64] x) => (float[n,64] y) { a = MatMul(x, w)  y = Tanh(a) }", w=weights)


def assert_right(result, x, weights=WEIGHTS):
    want = torch.tanh(x.detach().cpu() @ torch.from_numpy(weights))
    torch.testing.assert_close(result["y"].cpu(), want, rtol=0, atol=1e-2)


def graph_count(launcher):
    return len(launcher.recordings)


def launcher_of(fast):
    (launcher,) = fast._runners[0].executor.lanes[0].launchers
    return launcher


def general_executor():
    """One with no fixed profiles, which is ready to capture more graphs."""
    network, profile = from_proto(graph()), Profile(RANGE)
    with Builder(target := find_target()) as builder:
        segment = Segment(TENSORRT, network, [profile], builder.build(network, profile))
    executor = Executor([segment], {}, {"y": torch.float32}, target)
    executor.warm_up([{"x": normal(rows, 64)} for rows in (8, 1, 512)])
    time.sleep(1)  # nothing is captured soon after another thread has called a model
    return executor


def free_memory():
    gc.collect()
    torch.cuda.synchronize()
    return torch.cuda.memory_allocated()


@pytest.fixture(scope="module", params=["static", "dynamic"])
def fast(request):
    return onnxtrt.convert(graph(), normal(8, 64), shapes=RANGE if request.param == "dynamic" else None)


@needs_graphs
def test_the_engine_is_checked_and_replayed_as_a_graph(fast):
    assert fast.report.engine_checked
    assert graph_count(launcher_of(fast)) >= 1


def test_results_stay_on_the_gpu_and_never_alias(fast):
    inputs = [torch.randn(8, 64, device="cuda") for _ in range(3)]
    results = [fast(x) for x in inputs]
    for result, x in zip(results, inputs, strict=True):
        assert result["y"].is_cuda
        assert_right(result, x)


@pytest.mark.parametrize("rows", [8, 5])
def test_awkward_tensors_are_taken(fast, rows):
    rows = rows if launcher_of(fast).runners[0].engine.is_dynamic else 8
    strided, shifted = torch.randn(64, rows).cuda().t(), torch.randn(rows * 64 + 1).cuda()[1:].view(rows, 64)
    for x in (strided, shifted, torch.randn(rows, 64), torch.randn(rows, 64).cuda().requires_grad_()):
        result = fast(x)
        assert result["y"].device == x.device and not result["y"].requires_grad
        assert_right(result, x)
    with torch.inference_mode():
        assert_right(fast(strided), strided)


def test_work_is_ordered_on_the_callers_stream(fast):
    source, x = torch.randn(8, 64).cuda(), torch.zeros(8, 64).cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        result = fast(x.copy_(source))
        assert_right(result, source)


def test_eight_threads_on_their_own_streams_share_one_model(fast):
    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            rows = 8 + seed % 2 if launcher_of(fast).runners[0].engine.is_dynamic else 8
            inputs = [torch.randn(rows, 64, device="cuda") for _ in range(100)]
            for result, x in zip([fast(x) for x in inputs], inputs, strict=True):
                assert_right(result, x)
        return True

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_two_models_run_side_by_side(fast):
    other, x = onnxtrt.convert(graph(-WEIGHTS), normal(8, 64)), torch.randn(8, 64).cuda()
    for first, second in [(fast(x), other(x)) for _ in range(20)]:
        assert_right(first, x)
        assert_right(second, x, -WEIGHTS)


@needs_graphs
def test_it_can_be_recorded_in_the_callers_own_graph(fast):
    x, recording = torch.randn(8, 64).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(recording):
        result = fast(x)
    x.normal_()
    recording.replay()
    assert_right(result, x)


@needs_graphs
def test_graphs_and_memory_stay_bounded_while_shapes_change():
    executor, pool = general_executor(), torch.randn(512, 64).cuda()
    for _ in range(CALLS_BEFORE_CAPTURE + 2):
        for rows in range(1, MAX_GRAPHS + 5):
            assert_right(executor({"x": pool[rows : 2 * rows]}), pool[rows : 2 * rows])
    assert graph_count(executor.lanes[0].launchers[0]) == MAX_GRAPHS
    before = free_memory()
    for rows in np.random.default_rng(0).integers(1, 513, 10_000).tolist():
        executor({"x": pool[:rows]})
    assert free_memory() == before


@needs_graphs
def test_a_graph_that_fails_its_trial_never_serves():
    executor, x = general_executor(), torch.randn(20, 64).cuda()
    (launcher,) = executor.lanes[0].launchers
    for rows in (20, 20, 7, 7):
        executor({"x": x[:rows]})
    launcher._on_trial[(x.shape,)].replay._launch = lambda graph, stream: 0
    x = -x
    for _ in range(4):
        assert_right(executor({"x": x}), x)
    assert graph_count(launcher) == 1


@pytest.mark.parametrize("size", [15, 4096, 100_001])
def test_every_byte_is_copied_in_and_out(size):
    network = from_proto(proto(f"(bool[{size}] x) => (bool[{size}] y) {{ y = Not(x) }}"))
    with Builder(target := find_target()) as builder:
        segment = Segment(TENSORRT, network, [Profile()], builder.build(network))
    executor, bits = Executor([segment], {}, {"y": torch.bool}, target), torch.rand(size + 32, device="cuda") < 0.5
    results = {start: executor({"x": bits[start : start + size]})["y"] for start in (0, 16, 3, 32)}
    assert all(torch.equal(result, ~bits[start : start + size]) for start, result in results.items())


def test_running_out_of_memory_raises_and_leaves_the_model_usable():
    wide = proto("(float[4096,1] x) => (float[4096,4096] y) { t = Transpose(x)  y = Add(x, t) }")
    fast, x = onnxtrt.convert(wide, normal(4096, 1)), torch.randn(4096, 1).cuda()
    free_memory()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**20) / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            _ = [fast(x) for _ in range(8)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    torch.testing.assert_close(fast(x)["y"], x + x.t())


def test_deleting_a_model_frees_its_memory():
    before = free_memory()
    fast = onnxtrt.convert(graph(), normal(512, 64))
    assert torch.cuda.memory_allocated() > before
    del fast
    assert free_memory() == before


def test_a_model_on_another_gpu_stays_there():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = torch.randn(8, 64, device="cuda:1")
    result = onnxtrt.convert(graph(), x)(x)
    assert result["y"].device == x.device and torch.cuda.current_device() == 0
    assert_right(result, x)


def test_an_engine_built_from_other_weights_fails_the_engine_check(monkeypatch):
    build = Builder.build

    def with_other_weights(builder, network, *profiles):
        return build(builder, Network(network.model, {name: -w for name, w in network.weights.items()}), *profiles)

    monkeypatch.setattr(Builder, "build", with_other_weights)
    with pytest.raises(onnxtrt.AccuracyError, match="engine") as caught:
        onnxtrt.convert(graph(), normal(8, 64), fallback=False)
    stages = caught.value.report.stages
    assert [(stage.name, stage.passed) for stage in stages] == [("surgery", True), ("engine", False)]

    fast, x = onnxtrt.convert(graph(), normal(8, 64)), torch.randn(8, 64).cuda()
    (divergence,) = map(dataclasses.asdict, fast.report.divergences)
    assert divergence["first"]["node"]["op"] == "MatMul" and "outside TensorRT" in divergence["remedy"]
    assert [segment.backend for segment in fast.report.segments] == ["torch", "tensorrt"]
    assert_right(fast(x), x)


def test_a_saved_model_loads_without_a_rebuild(fast, tmp_path):
    fast.save(tmp_path / "net.onnxtrt")
    loaded, x = onnxtrt.load(tmp_path / "net.onnxtrt"), torch.randn(8, 64).cuda()
    assert loaded.report.notes == fast.report.notes
    assert torch.equal(loaded(x)["y"], fast(x)["y"])


def test_a_size_beyond_the_engine_s_range_runs_in_onnx_runtime_and_takes_no_graph():
    model = proto("(float[64] x) => (float[n] y) { u = Unique(x)  y = Tanh(u) }")
    few, many = torch.arange(64.0).cuda() % 2, torch.arange(64.0).cuda() / 64
    network = from_proto(proto("(float[n] x) => (float[n] y) { y = Tanh(x) }"))
    profile = Profile({"x": ((1,), (2,), (8,))})
    with Builder(target := find_target()) as builder:
        segment = Segment(TENSORRT, network, [profile], builder.build(network, profile))
    executor = Executor([segment], {}, {"y": torch.float32}, target)
    with pytest.warns(RuntimeWarning, match="larger than an engine was built for"):
        torch.testing.assert_close(executor({"x": many})["y"], many.tanh())
    assert graph_count(executor.lanes[0].launchers[0]) == 0
    fast = onnxtrt.convert(model, few)
    for x in (few, many, few):
        torch.testing.assert_close(fast(x)["y"], x.unique().tanh(), rtol=0, atol=1e-3)


@torch.library.custom_op("on_gpu_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)


@needs_graphs
def test_engines_around_a_pytorch_call_can_be_recorded_in_the_callers_own_graph():
    class Mixed(torch.nn.Module):
        def forward(self, x):
            return doubled(x.sin()).cos()

    x, recording = torch.randn(8, 64).cuda(), torch.cuda.CUDAGraph()
    fast = onnxtrt.convert(Mixed().eval(), x)
    assert [segment.backend for segment in fast.report.segments] == ["tensorrt", "torch", "tensorrt"]
    with torch.cuda.graph(recording):
        result = fast(x)
    x.normal_()
    recording.replay()
    torch.testing.assert_close(result, Mixed()(x), rtol=0, atol=1e-3)


@needs_graphs
def test_no_call_after_load_makes_a_context(tmp_path, monkeypatch):
    onnxtrt.convert(graph(), normal(8, 64), shapes=RANGE).save(tmp_path / "net.onnxtrt")
    loaded = onnxtrt.load(tmp_path / "net.onnxtrt")
    monkeypatch.delattr(LoadedEngine, "open_context")
    time.sleep(1)
    for rows in range(1, 513, 17):
        for x in torch.randn(CALLS_BEFORE_CAPTURE + 1, rows, 64).cuda():
            assert_right(loaded(x), x)


def test_a_thread_s_first_use_of_cuda_can_be_a_call(fast):
    x = torch.randn(8, 64).cuda()
    for _ in range(3):
        with ThreadPoolExecutor(1) as pool:
            assert_right(pool.submit(fast, x).result(), x)
