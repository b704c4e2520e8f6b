import os
import signal
import subprocess
import sys
import time

import pytest

from onnxtrt import ConversionError
from onnxtrt.build import TIMEOUT_VARIABLE, Builder, Refusal
from onnxtrt.building.worker import WorkerLost, shared_worker
from onnxtrt.core.segments import Plan, Profile
from onnxtrt.tensorrt_api import CLASSIC, RTX, Library, Target, card_advice, choose_flavour
from tests.graphs import network, normal

RELU = "(float[3] x) => (float[3] y) { y = Relu(x) }"


@pytest.fixture
def builder():
    with Builder() as made:
        yield made


def worker():
    return shared_worker(Target().flavour, None)


def test_a_plan_is_built_without_a_gpu(builder):
    plan = builder.build(
        network("(float[n,64] x) => (float[n,64] y) { y = MatMul(x, w) }", w=normal(64, 64)),
        Profile({"x": ((1, 64), (2, 64), (4, 64))}),
    )
    assert plan.data[1:4] == b"trt"
    assert plan.types == {"x": "float32", "y": "float32"}


def test_a_started_build_of_fixed_shapes_is_found_without_its_empty_profile(builder):
    builder.start(graph := network(RELU), Profile())
    assert isinstance(builder.build(graph), Plan)
    builder.abandon()
    assert builder.builds == 1


def test_a_warm_up_leaves_no_reply_or_error_for_the_next_request(builder):
    builder.start_all_workers()
    refusal = builder.build(network("(float[2,2] x) => (float y) { [det] y = Det(x) }"))
    assert list(refusal.nodes) == ["det"] and isinstance(builder.build(network(RELU)), Plan)


def test_a_refused_node_is_named(builder):
    refusal = builder.build(network("(float[2,2] x) => (float y) { a = Relu(x)  [det] y = Det(a) }"))
    assert list(refusal.nodes) == ["det"]
    assert refusal.nodes["det"] != "false"


def test_a_size_that_comes_from_data_is_refused(builder):
    refusal = builder.parse(network("(float[6] x, int64[2] s) => (float[a,b] y) { y = Reshape(x, s) }"))
    assert "depends on the values of 's'" in refusal.message


def test_the_worker_is_reused_and_comes_back_after_it_died(builder):
    builder.build(network(RELU))
    first = worker().pid
    builder.build(network(RELU))
    assert worker().pid == first
    os.kill(first, signal.SIGSEGV)
    os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT)
    assert isinstance(builder.build(network(RELU)), Plan)
    assert worker().pid != first


def test_a_hung_builder_costs_one_request(builder, monkeypatch):
    builder.build(network(RELU))
    os.kill(worker().pid, signal.SIGSTOP)
    monkeypatch.setenv(TIMEOUT_VARIABLE, "0.2")
    refusal = builder.build(network(RELU))
    assert isinstance(refusal, Refusal) and refusal.crashed and "no answer" in refusal.message
    monkeypatch.delenv(TIMEOUT_VARIABLE)
    assert isinstance(builder.build(network(RELU)), Plan)


@pytest.mark.parametrize(("number", "blames_the_graph"), [(signal.SIGKILL, False), (signal.SIGSEGV, True)])
def test_a_crash_is_put_down_to_the_graph_and_a_kill_is_not(builder, number, blames_the_graph):
    builder.build(network(RELU))
    pid = worker().pid
    os.kill(pid, signal.SIGSTOP)
    with subprocess.Popen(["sh", "-c", f"sleep 0.5; kill -{int(number)} {pid}; kill -CONT {pid} 2>/dev/null"]):
        if blames_the_graph:
            assert builder.build(network(RELU)).crashed
        else:
            with pytest.raises(ConversionError, match="killed") as caught:
                builder.build(network(RELU))
            assert isinstance(caught.value.__cause__, WorkerLost)


def test_the_worker_does_without_torch():
    code = "import sys, onnxtrt.building.serve; sys.exit('torch' in sys.modules or 'onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_folder_named_tensorrt_is_not_classic_tensorrt(tmp_path, monkeypatch):
    (tmp_path / CLASSIC).mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, CLASSIC, raising=False)
    assert choose_flavour(has_gpu=True) == RTX


def test_a_release_before_10_is_refused(tmp_path, monkeypatch):
    (tmp_path / "old_tensorrt.py").write_text("__version__ = '8.6.1'")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConversionError, match=r"8\.6\.1 is too old"):
        Library("old_tensorrt")


def test_a_temporary_folder_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(ConversionError, match=r"absent.*TMPDIR"):
        Builder()


def test_a_refused_card_says_what_to_install():
    message = "Target GPU SM 90 has an unsupported compute capability"
    assert "pip install tensorrt" in card_advice(RTX, message)
    assert "release" in card_advice(CLASSIC, message)
    assert card_advice(RTX, "Could not find any implementation for node") is None


def test_a_missing_plugin_library_is_named(tmp_path):
    with Builder(Target(plugins=(str(tmp_path / "gone.so"),))) as builder, pytest.raises(ConversionError, match="gone"):
        builder.build(network(RELU))


def test_the_parser_takes_large_weights_of_different_sizes():
    text = "(float[1,2048] x) => (float[1,512] y) { a = MatMul(x, v)  y = MatMul(a, w) }"
    with Builder() as builder:
        assert builder.parse(network(text, v=normal(2048, 2048), w=normal(2048, 512))) is None


def test_the_worker_removes_the_folder_of_a_parent_that_died(tmp_path):
    script = "import os; from onnxtrt.build import Builder; kept = Builder().__enter__(); os.kill(os.getpid(), 9)"
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(tmp_path)}, check=False)
    assert done.returncode == -9
    deadline = time.monotonic() + 60
    while list(tmp_path.glob("onnxtrt-*")) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not list(tmp_path.glob("onnxtrt-*"))
